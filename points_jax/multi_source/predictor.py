"""The predictor of a model that was fitted on several sources."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Protocol, cast

import jax
import numpy as np

from points_jax.auto import pipeline
from points_jax.auto.pipeline import FusionPredictor
from points_jax.config import Config
from points_jax.diagnostics.error_model import ErrorModel
from points_jax.diagnostics.report import Report, ValidationSet
from points_jax.method import Dataset, ImputedAttributes, MethodFit, MethodOutput, Predictor, TopKClasses
from points_jax.multi_source.blending import Blend, BlendOutput, SourcePrediction, SourcePredictions
from points_jax.multi_source.ensemble import SourceEnsemble, SourceFit
from points_jax.multi_source.merging import Merger
from points_jax.multi_source.sources import EmbeddingSource, EmbeddingSources, invert_indices
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.paper.fit import PaperPredictor
from points_jax.runtime import ops
from points_jax.runtime.arrays import Array, pad_rows
from points_jax.runtime.backend import Backend
from points_jax.runtime.host import HostBackend
from points_jax.serialization.records import StoredAs
from points_jax.stats import imputation
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.scaling import Scaling

type MethodPredictor = (
    Annotated[pipeline.AutoPredictor, StoredAs(tag=("predictor", "auto"))]
    | Annotated[pipeline.ImputationPredictor, StoredAs(tag=("predictor", "completer"))]
    | Annotated[FusionPredictor, StoredAs(tag=("predictor", "fuser"))]
    | Annotated[PaperPredictor, StoredAs(tag=("predictor", "paper"))]
)


class SourceModel(Protocol):
    """The members of a single-source `Model` that this package reads."""

    @property
    def attribute_scaling(self) -> Scaling: ...
    @property
    def error_model(self) -> ErrorModel | None: ...
    @property
    def report(self) -> Report | None: ...


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MultiSourcePredictor[M: SourceModel](Predictor):
    """A `Predictor` whose embeddings are the merged sources.

    The paper's methods impute from the merged embeddings. The default method blends the predictions of the
    `source_models`, and its `merged_predictor` only fuses.

    Attributes:
      zero_is_missing: for each source, whether an all-zero row means that the node lacks that source.
    """

    merged_predictor: Annotated[Predictor, StoredAs(as_type=MethodPredictor)]
    names: Annotated[tuple[str, ...], StoredAs("sources/names")]
    zero_is_missing: Annotated[tuple[bool, ...], StoredAs("sources/blanks")]
    source_models: Annotated[tuple[M, ...], StoredAs("experts", is_root=True)]
    imputer: Annotated[imputation.Imputer, StoredAs("blend_imputer/imputer")]
    merger: Annotated[Merger, StoredAs("merger")]
    blend: Annotated[Blend, StoredAs("blend")]

    @property
    def blends_sources(self) -> bool:
        return isinstance(self.merged_predictor, FusionPredictor)

    def predict(
        self, backend: Backend, embeddings: Array, attributes: MaskedMatrix, self_indices: Array
    ) -> MethodOutput:
        """Predicts from merged embeddings alone. If it `blends_sources`, `attributes` must be complete."""
        if not isinstance(self.merged_predictor, FusionPredictor):
            return self.merged_predictor.predict(backend, embeddings, attributes, self_indices)
        # The fusion stores the held-out estimates of fitted nodes, so it does not read those given here.
        imputed = ImputedAttributes(attributes.values, attributes.values)
        fused = self.merged_predictor.fuse_batch(backend, embeddings, imputed, self_indices)
        return MethodOutput(attributes.values, np.zeros((len(embeddings), 1), np.float32), fused)

    def find_influences(self, backend: Backend, embeddings: Array) -> WeightedEdges:
        return self.merged_predictor.find_influences(backend, embeddings)

    def get_embeddings(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        return self.merged_predictor.get_embeddings(backend, node_indices)

    def get_attributes(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        return self.merged_predictor.get_attributes(backend, node_indices)

    def get_known_indices(self, backend: Backend) -> np.ndarray:
        return self.merged_predictor.get_known_indices(backend)

    def merge_sources(self, sources: EmbeddingSources) -> EmbeddingSource:
        """Returns the merged embeddings of the nodes that have any of the `sources`."""
        indices, renumbered = sources.embedded_indices, sources.renumber_embedded(self.names)
        return EmbeddingSource(self.merger.transform(renumbered, len(indices)), indices)

    def get_weight_indices(self, sources: EmbeddingSources) -> np.ndarray:
        """Returns the (node_count,) index of each node's `BlendWeights`."""
        return self.blend.weight_indices[sources.compute_bitmasks(self.names)]

    def blend_and_fuse(
        self,
        backend: Backend,
        predictions: SourcePredictions,
        weight_indices: np.ndarray,
        embeddings: Array,
        attributes: MaskedMatrix,
        self_indices: Array,
    ) -> MethodOutput:
        """Imputes n nodes from the sources' `predictions`, and fuses them.

        Args:
          weight_indices: (n,), the index of each node's `BlendWeights`.
          embeddings, attributes, self_indices: scaled and on the host, as for `predict`.
        """
        blended = self.blend.predict(predictions, np.arange(len(weight_indices)), weight_indices)
        host_backend = backend if backend.is_host else HostBackend(eager=True)
        output = _impute_from_blend(host_backend, blended, attributes, self.imputer)
        predictor = cast(FusionPredictor, self.merged_predictor)
        imputed = ImputedAttributes.from_output(output)
        return output._replace(fused=predictor.fuse_batch(backend, embeddings, imputed, self_indices))

    def blend_influences(
        self, influences: Mapping[int, WeightedEdges], sources: EmbeddingSources
    ) -> WeightedEdges:
        """Concatenates each source's (node_count, k) `influences`, weighted as in the blend."""
        source_weights = self.blend.source_weights[self.get_weight_indices(sources)]
        weighted = [edges.weights * source_weights[:, index, None] for index, edges in influences.items()]
        return WeightedEdges(np.hstack([edges.indices for edges in influences.values()]), np.hstack(weighted))


def to_source_prediction(
    model: SourceModel, output: MethodOutput, node_indices: np.ndarray, node_count: int, scaling: Scaling
) -> SourcePrediction:
    """Converts a source `model`'s host `output` for `node_indices` to the shared attribute `scaling`.

    The model's own scaling differs in its center, which is the mean of the known nodes with that source.
    """
    padded = output.diagnostics, output.rankings
    diagnostics, rankings = jax.tree.map(lambda array: array[: len(node_indices)], padded)
    assert model.error_model is not None
    return SourcePrediction(
        row_indices=invert_indices(node_indices, node_count),
        estimates=diagnostics.estimates + scaling.transform(model.attribute_scaling.center),
        errors=np.asarray(model.error_model.predict_row_errors(diagnostics.features)),
        support=diagnostics.support,
        familiarity=diagnostics.familiarity,
        familiarity_limit=diagnostics.familiarity_limit,
        rankings=rankings,
    )


def to_source_fit(
    backend: Backend,
    model: SourceModel,
    fit: MethodFit,
    node_indices: np.ndarray,
    known_mask: np.ndarray,
    scaling: Scaling,
) -> SourceFit:
    """Converts a source's `fit` on `node_indices` to the nodes of `known_mask` and the shared `scaling`."""
    validation = cast(ValidationSet, fit.validation)
    offset = scaling.transform(model.attribute_scaling.center)
    baselines = {name: estimates + offset for name, estimates in validation.baselines.items()}
    diagnostics, rankings = backend.to_host((fit.output.diagnostics, fit.output.rankings))
    output = fit.output._replace(diagnostics=diagnostics, rankings=rankings)
    r2, standard_error = cast(Report, model.report).overall.score
    return SourceFit(
        to_source_prediction(model, output, node_indices, len(known_mask), scaling),
        validation._replace(node_indices=node_indices[validation.node_indices], baselines=baselines),
        sampling_rate=float(len(validation.node_indices) / np.count_nonzero(known_mask[node_indices])),
        r2=r2 * (r2 > 2 * standard_error),
    )


def fit_blended_fusion(
    backend: Backend, dataset: Dataset, config: Config, ensemble: SourceEnsemble, recall: float | None
) -> MethodFit:
    """Fits the default method's fusion of the merged `dataset` with the imputations of `ensemble`."""
    blend, indices = ensemble.blend, ensemble.rows.node_indices
    blended = blend.predict(ensemble.predictions, np.arange(len(ensemble.bitmasks)), ensemble.weight_indices)
    output = _impute_from_blend(backend.output_backend, blended, dataset.attributes, ensemble.imputer)
    imputed = ImputedAttributes.from_output(output)
    predictor, fused, report = pipeline.fit_fusion_only(backend, dataset, config, imputed)

    # Validation rows get the held-out estimates that they are scored with. Their missing values keep the
    # imputations from all of their sources.
    scored, scored_rankings = blend.predict(ensemble.predictions, indices, ensemble.validation_weight_indices)
    estimates = ops.scatter_rows(imputed.estimates, indices, scored.estimates)
    rankings = []
    for ranking, replacement, labels in zip(output.rankings, scored_rankings, dataset.labels, strict=True):
        mask = labels.codes[indices] >= 0
        labeled = TopKClasses._make(array[mask] for array in replacement)
        rankings.append(ops.scatter_rows(ranking, indices[mask], labeled))
    diagnostics = output.diagnostics and output.diagnostics._replace(estimates=estimates)
    output = output._replace(fused=fused, diagnostics=diagnostics, rankings=tuple(rankings))
    return MethodFit(cast(Predictor, predictor), output, ensemble.validation, recall, fusion=report)


def _impute_from_blend(
    backend: Backend, blended: BlendOutput, attributes: MaskedMatrix, imputer: imputation.Imputer
) -> MethodOutput:
    """Conditions the blended estimates on each row's observed `attributes`."""
    size = len(attributes.values)
    diagnostics, rankings = backend.shard_rows(jax.tree.map(lambda array: pad_rows(array, size), blended))
    imputed = imputation.impute_all_rows(backend, diagnostics.estimates, attributes, imputer)
    return MethodOutput(imputed.values, imputed.residual_variance_ratio, None, diagnostics, rankings)
