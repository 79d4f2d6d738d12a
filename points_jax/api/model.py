"""`Model` and `Result`, and the functions that predict with a model."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from points_jax.api import conversion, validation
from points_jax.api.cold_start import EmbeddingRegression, Prediction, interleave_predictions, mark_untrusted
from points_jax.api.validation import Matrix, ObservedAttributes
from points_jax.config import validate_integer
from points_jax.diagnostics.error_model import ErrorModel
from points_jax.diagnostics.report import Report
from points_jax.errors import InputError
from points_jax.method import MethodOutput, Predictor, TopKClasses
from points_jax.multi_source.blending import ErrorScale
from points_jax.multi_source.predictor import MethodPredictor, MultiSourcePredictor, to_source_prediction
from points_jax.multi_source.sources import (
    DEFAULT_SOURCE_NAME,
    EmbeddingSource,
    EmbeddingSources,
    invert_indices,
)
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime.arrays import Array
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import get_default_device
from points_jax.runtime.host import HostBackend, map_on_host
from points_jax.runtime.selection import select_backend, translate_oom_error
from points_jax.serialization.records import StoredAs
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.scaling import Scaling

type _Batch = tuple[Array, MaskedMatrix, Array]
# A multi-source predictor also stores the tag of its merged predictor, so its own tag is tested first.
type _StoredPredictor = (
    Annotated[MultiSourcePredictor[Model], StoredAs(tag=("kind", "several sources"))] | MethodPredictor
)


class Section(NamedTuple):
    """JSON values and arrays that a higher layer stores in the model file."""

    meta: Annotated[dict[str, Any], StoredAs("meta")]
    arrays: Annotated[dict[str, np.ndarray], StoredAs()]


class InfluentialNodes(NamedTuple):
    """(n, count) known fitted nodes by decreasing weight, padded with index −1 and weight 0."""

    indices: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model:
    """The fitted state that `predict` needs. It contains the embeddings and the observed attributes.

    Attributes:
      dtype: the name of the imputed attributes' dtype.
      embedded_indices: the node of each of the predictor's rows, or None if every node had an embedding.
      mesh: holds the fitted nodes, if they are sharded.
    """

    method: Annotated[str, StoredAs("method")]
    node_count: Annotated[int, StoredAs("nodes")]
    embedding_scaling: Annotated[Scaling, StoredAs("sources/embeddings/scaling")]
    attribute_scaling: Annotated[Scaling, StoredAs("attributes/scaling")]
    dtype: Annotated[str, StoredAs("attributes/dtype")]
    predictor: Annotated[Predictor, StoredAs(as_type=_StoredPredictor)]
    report: Annotated[Report | None, StoredAs("report", flag="validated")] = None
    error_model: Annotated[ErrorModel | None, StoredAs("error_model", flag="validated")] = None
    table: Annotated[Section | None, StoredAs("table", flag="has_table")] = None
    embedded_indices: Annotated[np.ndarray | None, StoredAs("embedded_nodes", flag="partly_embedded")] = None
    mesh: Annotated[jax.sharding.Mesh | None, StoredAs(None)] = None

    def predict(self, embeddings: Matrix, attributes: Matrix | None = None) -> "Result":
        """Imputes and fuses new nodes, in the space of the fitted ones.

        A node's values do not depend on the batch, but an out-of-distribution batch lowers its familiarity.

        Args:
          embeddings: (n, d), or a mapping of any of the fitted sources.
          attributes: (n, m), any attributes that the nodes have, with NaN for missing values.
        """
        return predict_nodes(self, embeddings, attributes, as_jax=isinstance(embeddings, jax.Array))

    @translate_oom_error()
    def sources(self, embeddings: Matrix, count: int = 5) -> InfluentialNodes:
        """Finds the `count` known nodes with the most weight in each prediction for these `embeddings`.

        The weights are approximate: they omit the regressions, which depend slightly on every known node,
        and for the paper's methods the nearest known nodes replace unknown neighbors.
        """
        validate_integer(count, "count", 1)
        backend, sources = _parse_batch(self, embeddings)
        if not len(sources.embedded_indices):
            raise InputError("No node in `embeddings` has an embedding, so no known node influences them.")
        return _select_top_influences(_find_influences(self, backend, sources), count)

    @functools.cached_property
    def embeddings(self) -> np.ndarray:
        """The (n, d) fitted embeddings, to float32 precision; of unit norm if the distance is cosine.

        Several sources are merged, and a node that had none has a row of NaN.
        """
        scaled = get_scaled_embeddings(self, slice(None))
        points = self.embedding_scaling.inverse_transform(scaled, np.float64)
        return np.where(self.row_indices[:, None] < 0, np.nan, points)

    @property
    def source_names(self) -> tuple[str, ...]:
        """The names of the fitted sources, or an empty tuple if there was only one."""
        return self.predictor.names if isinstance(self.predictor, MultiSourcePredictor) else ()

    @property
    def method_predictor(self) -> Predictor:
        """The method's own predictor: with several sources, that of their merged embeddings."""
        predictor = self.predictor
        return predictor.merged_predictor if isinstance(predictor, MultiSourcePredictor) else predictor

    @functools.cached_property
    def row_indices(self) -> np.ndarray:
        """(n,), each node's row in the predictor, or −1 if it had no embedding."""
        if self.embedded_indices is None:
            return np.arange(self.node_count)
        return invert_indices(self.embedded_indices, self.node_count)

    def get_source_models(self, names: Sequence[str]) -> dict[str, "Model"]:
        """Returns the single-source model of each of the sources `names`, or raises InputError."""
        if not isinstance(self.predictor, MultiSourcePredictor):
            if len(names) > 1:
                raise InputError(f"The model was fitted on one source, not on {list(names)}. Pass one.")
            return dict.fromkeys(names, self)
        models = dict(zip(self.source_names, self.predictor.source_models, strict=True))
        if unknown := [name for name in names if name not in models]:
            problem = "no name" if unknown[0] == DEFAULT_SOURCE_NAME else f"the name {unknown[0]!r}"
            example = self.source_names[0]
            raise InputError(
                f"The model's sources are {list(models)}, but these embeddings have {problem}. Pass any of "
                f"its sources by name, as in {{{example!r}: ...}}, or {example}=FILE."
            )
        return {name: models[name] for name in names}

    @functools.cached_property
    def _embedding_regression(self) -> EmbeddingRegression:
        return EmbeddingRegression.fit(select_backend(mesh=self.mesh), self.predictor)

    @functools.cached_property
    def _device_predictors(self) -> dict[object, Predictor]:
        return {}

    def __getstate__(self) -> dict[str, object]:
        """Omits the cached properties, which would double the size of a pickle."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return f"<Model of {self.method}, fitted on {self.node_count:,} nodes>"


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The imputed attributes and the fused embeddings. The paper's methods validate only on request.

    Attributes:
      fused: (n, ·), the new embeddings.
      attributes: (n, m), imputed. Observed values are unchanged.
      observed: (n, m), the mask of the observed values.
      held_out: (n, m), like `attributes`, with out-of-fold predictions in place of observed values.
      expected_error: (n,), the expected squared error of each row of `attributes`; 0 if fully observed.
      support: (n,), the density of known nodes around each node: 1 is average, and 0 is none nearby.
      familiarity: (n, m), or (n, 1) if the columns agree: from 1 inside the distribution of the validation
        set to 0 outside it. It is below 0.5 for a new outlier, and for a batch from another space.
      node_familiarity: the same without those two tests. Errors and probabilities depend only on this.
      model: predicts for new nodes.
      points: (n, d), the input of the fusion: with sources merged, and missing embeddings inferred.
      error_scale: of each node's errors, where those depend on its sources.
      history: the objective at the start and after each iteration of the paper's solver.
      rankings: the top classes of a table's categories. They may have rows of padding.
      representatives: in a fit, (n,): for each known node, one of its copies, or else itself, whose
        `held_out` row was predicted without any of them.
    """

    fused: Array
    attributes: Array
    observed: Array
    held_out: Array | None
    expected_error: Array | None
    support: Array | None
    familiarity: Array | None
    node_familiarity: Array | None
    model: Model
    points: Array
    error_scale: ErrorScale | None = None
    history: np.ndarray | None = None
    rankings: tuple[TopKClasses, ...] = ()
    representatives: np.ndarray | None = None

    @property
    def report(self) -> Report | None:
        """The fit's scores on its held-out known rows."""
        return self.model.report

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_() if self.report else None

    def __repr__(self) -> str:
        score = "" if self.report is None else f", held-out R² {self.report.r2:.3f}"
        shapes = f"attributes {self.attributes.shape}, fused {self.fused.shape}"
        return f"<Result of {self.model.method}: {shapes}{score}>"


@translate_oom_error()
def predict_nodes(model: Model, embeddings: Matrix, attributes: Matrix | None, *, as_jax: bool) -> Result:
    """Implements `Model.predict`. `as_jax` selects JAX arrays for the result."""
    backend, sources = _parse_batch(model, embeddings)
    node_count, width = sources.node_count, model.attribute_scaling.width
    if attributes is None:
        no_values = np.zeros((1, width), model.dtype)
        observed = ObservedAttributes(no_values, np.full(node_count, -1), np.zeros(node_count, int))
    else:
        observed = validation.parse_attributes(attributes, None, node_count)
    if (column_count := observed.values.shape[1]) != width:
        raise InputError(f"The model has {width} attribute columns, but `attributes` has {column_count}.")
    has_embeddings = len(sources.embedded_indices) > 0
    prediction = _predict_embedded(model, backend, sources, observed) if has_embeddings else None
    return build_result(model, backend, prediction, observed, as_jax=as_jax)


def build_result(
    model: Model, backend: Backend, prediction: Prediction | None, observed: ObservedAttributes, as_jax: bool
) -> Result:
    """Adds the nodes without embeddings to `prediction`, and converts it to the user's units."""
    if prediction is None or len(prediction.node_indices) < len(observed):
        prediction = _add_cold_nodes(model, prediction, observed)
    _, points, output, error_scale = prediction
    # A fit's output may be on a device. A prediction's is on the host, so that no batch size needs a program.
    output_backend = backend.output_backend if isinstance(output.completed, jax.Array) else HostBackend()
    if output_backend.is_host:
        output, points = backend.to_host((output, points))
        observed = dataclasses.replace(observed, values=backend.to_host(observed.values))
    scaling = model.attribute_scaling
    arrays = conversion.unscale_output(output_backend, output, points, observed, scaling, model.error_model)
    if as_jax:
        arrays = conversion.to_jax_arrays(arrays, output, observed, scaling)
    return Result(*arrays, model, points, error_scale, rankings=output.rankings)


def validate_widths(model: Model, sources: EmbeddingSources) -> None:
    """Raises InputError unless `model` has each of the `sources`, with the same number of dimensions."""
    for name, source_model in model.get_source_models(list(sources.by_name)).items():
        width, expected = sources.by_name[name].points.shape[1], source_model.embedding_scaling.width
        if width != expected:
            subject = "these embeddings" if name == DEFAULT_SOURCE_NAME else f"the embeddings {name!r}"
            remedy = "If they were retrained, include some of the fitted nodes by id, or use `align`."
            if sources.by_name[name].points.shape == (expected, 1):
                remedy = f"An array of shape ({expected},) is read as a column. For one node, pass `x[None]`."
            raise InputError(
                f"The model was fitted on {expected} dimensions, but {subject} have {width}. {remedy}"
            )


def get_scaled_embeddings(model: Model, node_indices: np.ndarray | slice) -> np.ndarray:
    """Returns the embeddings of some fitted nodes, as the method received them."""
    return model.predictor.get_embeddings(select_backend(mesh=model.mesh), model.row_indices[node_indices])


def recompute_fused(model: Model, node_indices: np.ndarray) -> np.ndarray:
    """Returns the default method's fused vectors for some fitted nodes."""
    imputed = model.predictor.get_attributes(select_backend(mesh=model.mesh), model.row_indices[node_indices])
    attributes = MaskedMatrix(imputed, np.ones((len(node_indices), 1), bool))
    output = _predict_fitted(model, node_indices, get_scaled_embeddings(model, node_indices), attributes)
    return np.asarray(output.fused)


def predict_as_unknown(model: Model, node_indices: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Returns the scaled attributes that some fitted nodes would get from these scaled `embeddings` alone."""
    zeros = np.zeros((len(node_indices), model.attribute_scaling.width), np.float32)
    attributes = MaskedMatrix(zeros, np.zeros((len(node_indices), 1), bool))
    return np.asarray(_predict_fitted(model, node_indices, embeddings, attributes).completed)


@translate_oom_error()
def _predict_fitted(
    model: Model, node_indices: np.ndarray, embeddings: np.ndarray, attributes: MaskedMatrix
) -> MethodOutput:
    """Predicts for fitted nodes. As in the fit, no node is its own neighbor."""
    backend = _select_prediction_backend(model, len(node_indices))
    self_indices = model.row_indices[node_indices].astype(np.int32)
    return _get_device_predictor(model, backend).predict(backend, embeddings, attributes, self_indices)


def _parse_batch(model: Model, embeddings: Matrix) -> tuple[Backend, EmbeddingSources]:
    """Returns the backend of a prediction, and the validated sources on the host."""
    sources = validation.parse_embeddings(embeddings)
    validate_widths(model, sources)
    if isinstance(predictor := model.predictor, MultiSourcePredictor):
        sources = sources.drop_zero_rows(predictor.names, predictor.zero_is_missing)
    return _select_prediction_backend(model, sources.node_count), sources


def _select_prediction_backend(model: Model, node_count: int) -> Backend:
    return select_backend(node_count, mesh=model.mesh, fitted_count=model.node_count)


def _get_device_predictor(model: Model, backend: Backend) -> Predictor:
    """Returns the predictor with its arrays on the backend's device, to which they are copied once."""
    if (key := (backend, get_default_device())) not in model._device_predictors:
        predictor = backend.to_device(model.method_predictor)
        if isinstance(model.predictor, MultiSourcePredictor):
            predictor = dataclasses.replace(model.predictor, merged_predictor=predictor)
        model._device_predictors[key] = predictor
    return model._device_predictors[key]


def _scale_batch(model: Model, source: EmbeddingSource, attributes: ObservedAttributes) -> _Batch:
    """Builds, on the host, the embeddings, attributes and self indices that `Predictor.predict` takes."""
    row_count, attributes = len(source.node_indices), attributes.select_nodes(source.node_indices)
    return (
        map_on_host(model.embedding_scaling.transform, source.points),
        conversion.scale_attributes(HostBackend(), attributes, model.attribute_scaling, row_count),
        np.full(row_count, -1, np.int32),
    )


def _predict_source(
    model: Model, backend: Backend, source: EmbeddingSource, attributes: ObservedAttributes
) -> MethodOutput:
    """Predicts from one matrix of embeddings."""
    batch = _scale_batch(model, source, attributes)
    return _get_device_predictor(model, backend).predict(backend, *batch)


def _predict_embedded(
    model: Model, backend: Backend, sources: EmbeddingSources, attributes: ObservedAttributes
) -> Prediction:
    """Predicts for the new nodes that have an embedding."""
    predictor, indices = _get_device_predictor(model, backend), sources.embedded_indices
    if not isinstance(predictor, MultiSourcePredictor):
        points, indices = sources.single_source
        return Prediction(indices, points, _predict_source(model, backend, sources.single_source, attributes))
    merged, weight_indices = predictor.merge_sources(sources), predictor.get_weight_indices(sources)[indices]
    if predictor.blends_sources:
        predictions, scaling = {}, model.attribute_scaling
        for index, source in sources.renumber_embedded(predictor.names).items():
            source_model = predictor.source_models[index]
            output = _predict_source(source_model, backend, source, attributes.select_nodes(indices))
            rows = source.node_indices
            predictions[index] = to_source_prediction(source_model, output, rows, len(indices), scaling)
        batch = _scale_batch(model, merged, attributes)
        output = predictor.blend_and_fuse(backend, predictions, weight_indices, *batch)
    else:
        output = _predict_source(model, backend, merged, attributes)
    error_scale = ErrorScale(predictor.blend.error_scales, weight_indices, weight_indices)
    return Prediction(indices, merged.points, output, error_scale)


def _add_cold_nodes(model: Model, embedded: Prediction | None, attributes: ObservedAttributes) -> Prediction:
    """Predicts for the nodes that `embedded` lacks, from embeddings inferred from their attributes."""
    backend, indices = _select_prediction_backend(model, len(attributes)), np.arange(len(attributes))
    if embedded is not None:
        indices = np.setdiff1d(indices, embedded.node_indices, assume_unique=True)
    attributes, by_name = attributes.select_nodes(indices), {}
    for name, source_model in model.get_source_models(model.source_names or [DEFAULT_SOURCE_NAME]).items():
        scaled = map_on_host(source_model.attribute_scaling.transform, attributes.to_rows())
        inferred = map_on_host(source_model._embedding_regression.predict, scaled)
        points = source_model.embedding_scaling.inverse_transform(inferred, np.float64)
        by_name[name] = EmbeddingSource(points, np.arange(len(indices)))
    cold = _predict_embedded(model, backend, EmbeddingSources(by_name, len(indices)), attributes)
    error_model = None if (embedded or cold).output.diagnostics is None else model.error_model
    cold = mark_untrusted(cold._replace(node_indices=indices), attributes.known_mask, error_model)
    return cold if embedded is None else interleave_predictions(backend.to_host(embedded), cold)


def _find_influences(model: Model, backend: Backend, sources: EmbeddingSources) -> WeightedEdges:
    """Finds the weighted known nodes behind each node's prediction, on the host."""
    predictor = model.predictor
    if not isinstance(predictor, MultiSourcePredictor):
        points, node_indices = sources.single_source
    elif not predictor.blends_sources:
        points, node_indices = predictor.merge_sources(sources)
    else:
        influences = {}
        for index, name in enumerate(predictor.names):
            if (source := sources.by_name.get(name)) and len(source.node_indices):
                single = EmbeddingSources({name: source}, sources.node_count)
                influences[index] = _find_influences(predictor.source_models[index], backend, single)
        return predictor.blend_influences(influences, sources)
    scaled = map_on_host(model.embedding_scaling.transform, points)
    indices, weights = _get_device_predictor(model, backend).find_influences(backend, scaled)
    if model.embedded_indices is not None:
        indices = model.embedded_indices.take(indices, mode="clip")
    rows = invert_indices(node_indices, sources.node_count)
    return WeightedEdges(indices[rows], weights[rows] * (rows >= 0)[:, None])


def _select_top_influences(influences: WeightedEdges, count: int) -> InfluentialNodes:
    """Sums the weights of repeated nodes in each row, and keeps the `count` largest sums."""
    indices, weights = (np.pad(array, [(0, 0), (0, count)]) for array in influences)
    order = np.argsort(indices, axis=1)
    indices, weights = (np.take_along_axis(array, order, 1) for array in (indices, weights))
    starts = np.flatnonzero(np.diff(indices, axis=1, prepend=-1))
    totals = np.zeros(weights.shape, np.float32)
    totals.ravel()[starts] = np.add.reduceat(weights.ravel(), starts)
    top = np.argsort(-totals, axis=1, kind="stable")[:, :count]
    totals = np.maximum(np.take_along_axis(totals, top, 1), 0)
    return InfluentialNodes(np.where(totals > 0, np.take_along_axis(indices, top, 1), -1), totals)
