"""The default method's four stages in order: preprocessing, graph, imputation and fusion.

A fit is plain Python that chooses sizes and models on the host. A prediction is one pure, row-wise kernel,
made of the same kernels that gave the fit its output.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated

import numpy as np

from points_jax.auto.fusion import FusionParams, fit_fusion, fuse_features
from points_jax.auto.graph import GraphParams, find_neighborhood, fit_graph
from points_jax.auto.imputation import ImputationParams, find_influences, fit_imputation, impute_attributes
from points_jax.auto.joint_graph import compute_embedding_weight
from points_jax.auto.preprocessing import PreprocessingParams, apply_preprocessing, fit_preprocessing
from points_jax.auto.training import MAX_VALIDATION_SIZE
from points_jax.config import Config
from points_jax.diagnostics.applicability_domain import (
    MIN_SHIFT_BATCH_SIZE,
)
from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.method import Dataset, ImputedAttributes, MethodFit, MethodOutput
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime.arrays import Array, PyTree, get_namespace, pytree
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats.masked_matrix import MaskedMatrix

_MAX_NEIGHBOR_COUNT = 32  # the fitted nodes that a new one looks up in any stage


@pytree
class _GraphStages:
    """The parameters of the two stages that every predictor starts with."""

    preprocessing: Annotated[PreprocessingParams, StoredAs()]
    graph: Annotated[GraphParams, StoredAs("/sources/embeddings")]

    def get_embeddings(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        projection, normalization = self.preprocessing
        if projection.full_embeddings:
            return np.asarray(backend.gather_to_host(projection.full_embeddings.rows, node_indices))
        assert normalization.divisors is not None
        tables = self.graph.points.rows, normalization.divisors.rows
        points, divisors = backend.gather_to_host(tables, node_indices)
        return np.asarray(points * divisors)

    def _map_batch(
        self, backend: Backend, kernel: Callable[..., PyTree], *rows: PyTree, width: int
    ) -> PyTree:
        """Runs `kernel` on blocks of `rows`, which have `width` attribute columns."""
        projection = dataclasses.replace(self.preprocessing.projection, full_embeddings=None)  # never read
        params = dataclasses.replace(self, preprocessing=self.preprocessing._replace(projection=projection))
        floats_per_row = _MAX_NEIGHBOR_COUNT * (self.graph.points.rows.shape[1] + width)
        block_size = backend.spec.get_block_size(floats_per_row)
        return backend.map_rows(kernel, *rows, params=params, spec=backend.spec, block_size=block_size)


@pytree
class ImputationPredictor(_GraphStages):
    """The stages that complete the attributes. Each of several sources has its own."""

    imputation: Annotated[ImputationParams, StoredAs()]

    def predict(
        self, backend: Backend, embeddings: Array, attributes: MaskedMatrix, self_indices: Array
    ) -> MethodOutput:
        rows = embeddings, attributes, self_indices
        output = self._map_batch(backend, predict_block, *rows, width=attributes.values.shape[1])
        diagnostics = output.diagnostics
        if len(embeddings) >= MIN_SHIFT_BATCH_SIZE and self.imputation.domain.is_foreign(
            diagnostics.log_distances
        ):
            return output._replace(
                diagnostics=diagnostics._replace(familiarity_limit=0 * diagnostics.support)
            )
        return output

    def find_influences(self, backend: Backend, embeddings: Array) -> WeightedEdges:
        return self._map_batch(backend, _find_block_influences, embeddings, width=0)

    def get_attributes(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        completed = self.imputation.ensemble.reference.attributes.rows.values
        return np.asarray(backend.gather_to_host(completed, node_indices))

    def get_known_indices(self, backend: Backend) -> np.ndarray:
        return np.flatnonzero(backend.to_host(self.imputation.ensemble.reference.attributes.rows.mask).any(1))


@pytree
class AutoPredictor(ImputationPredictor):
    """All four stages, for one source."""

    fusion: Annotated[FusionParams, StoredAs("fusion")]


@pytree
class FusionPredictor(_GraphStages):
    """The stages that fuse embeddings with attributes that several sources have completed."""

    fusion: Annotated[FusionParams, StoredAs("fusion")]

    def fuse_batch(
        self, backend: Backend, embeddings: Array, imputed: ImputedAttributes, self_indices: Array
    ) -> Array:
        rows = embeddings, imputed, self_indices
        return self._map_batch(backend, _fuse_block, *rows, width=imputed.values.shape[1])

    def get_attributes(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        return np.asarray(backend.gather_to_host(self.fusion.joint_graph.space.completed.rows, node_indices))


def fit_auto(backend: Backend, data: Dataset, config: Config, *, with_fusion: bool = True) -> MethodFit:
    """Fits the default method. It may overwrite the NumPy arrays of `data`.

    Args:
      with_fusion: False skips the last stage, and returns an `ImputationPredictor` and no fused vectors.
    """
    data = data._replace(known_indices=_shuffle_known_nodes(backend, data, config.seed))
    preprocessing, nodes, knn_error = fit_preprocessing(backend, data, config)
    graph = fit_graph(backend, nodes, data, config)
    imputation, output, validation, held_out, recall, representatives = fit_imputation(
        backend, graph, data, config, knn_error
    )
    if not with_fusion:
        predictor = ImputationPredictor(preprocessing, graph.params, imputation)
        return MethodFit(predictor, output, validation, recall, representatives=representatives)
    targets = MaskedMatrix(validation.targets, validation.observed_mask)
    weight = compute_embedding_weight(targets, held_out, imputation.ensemble.stacking.by_band.axes)
    imputed = ImputedAttributes.from_output(output)
    fusion, fused, report = fit_fusion(backend, preprocessing, graph, imputed, data, config, weight)
    predictor = AutoPredictor(preprocessing, graph.params, imputation, fusion)
    return MethodFit(
        predictor,
        output._replace(fused=fused),
        validation,
        recall,
        fusion=report,
        representatives=representatives,
    )


def fit_fusion_only(
    backend: Backend, data: Dataset, config: Config, imputed: ImputedAttributes
) -> tuple[FusionPredictor, Array, FusionReport]:
    """Fits all stages except the imputation, whose (n, m) result is `imputed`.

    Returns:
      The predictor, the fused vectors of all nodes, and the fusion's report.
    """
    data = data._replace(known_indices=_shuffle_known_nodes(backend, data, config.seed))
    indices = data.known_indices[:MAX_VALIDATION_SIZE]
    weight = compute_embedding_weight(*backend.gather_to_host((data.attributes, imputed.estimates), indices))
    preprocessing, nodes, _ = fit_preprocessing(backend, data, config)
    graph = fit_graph(backend, nodes, data, config)
    imputed = backend.shard_rows(imputed)
    fusion, fused, report = fit_fusion(backend, preprocessing, graph, imputed, data, config, weight)
    return FusionPredictor(preprocessing, graph.params, fusion), fused, report


def predict_block(
    embeddings: Array,
    attributes: MaskedMatrix,
    self_indices: Array,
    params: ImputationPredictor,
    spec: DeviceSpec,
) -> MethodOutput:
    """Runs the stages on a block of nodes. No output depends on another row of the block."""
    nodes = apply_preprocessing(params.preprocessing, embeddings, self_indices)
    neighborhood = find_neighborhood(params.graph, nodes, spec)
    output = impute_attributes(params.imputation, params.graph, nodes, neighborhood, attributes, spec)
    if not isinstance(params, AutoPredictor):
        return output
    imputed = ImputedAttributes.from_output(output)
    fused = fuse_features(params.fusion, params.graph, embeddings, nodes, neighborhood.edges, imputed, spec)
    return output._replace(fused=fused)


def _fuse_block(
    embeddings: Array,
    imputed: ImputedAttributes,
    self_indices: Array,
    params: FusionPredictor,
    spec: DeviceSpec,
) -> Array:
    nodes = apply_preprocessing(params.preprocessing, embeddings, self_indices)
    edges = find_neighborhood(params.graph, nodes, spec).edges
    return fuse_features(params.fusion, params.graph, embeddings, nodes, edges, imputed, spec)


def _find_block_influences(embeddings: Array, params: ImputationPredictor, spec: DeviceSpec) -> WeightedEdges:
    self_indices = get_namespace(embeddings).full(len(embeddings), -1, np.int32)
    nodes = apply_preprocessing(params.preprocessing, embeddings, self_indices)
    neighborhood = find_neighborhood(params.graph, nodes, spec)
    return find_influences(params.imputation, params.graph, nodes, neighborhood, spec)


def _shuffle_known_nodes(backend: Backend, data: Dataset, seed: int) -> np.ndarray:
    """Orders the known nodes that have an embedding for sampling, favoring rows with rare columns.

    The order depends on a node's index and the seed, so it is stable under rounding and a few more rows.
    """
    counts, zero_mask = data.counts, data.zero_embedding_mask
    indices = np.flatnonzero(counts.by_node)
    indices = indices if zero_mask[indices].all() else indices[~zero_mask[indices]]
    keys = np.random.default_rng(seed).random(counts.node_count)[indices]
    if data.attributes.mask.shape[1] > 1 and len(indices) > MAX_VALIDATION_SIZE:
        backend = backend.output_backend
        mask = backend.shard_rows(data.attributes.mask)
        rarest_counts = backend.map_elementwise(_count_rarest_column, mask, counts=counts.by_column)
        keys *= backend.to_host(rarest_counts)[indices]
    return indices[np.argsort(keys)]


def _count_rarest_column(mask: Array, counts: Array) -> Array:
    return get_namespace(mask).where(mask, counts[None], counts.max()).min(1)
