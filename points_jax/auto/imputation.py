"""Stage 3: estimates each node's attributes and classes, and corrects them by its own observed values."""

import dataclasses
from typing import Annotated, NamedTuple

import numpy as np

from points_jax.auto.classification import ClassifierParams, classify_nodes, fit_classifiers
from points_jax.auto.duplicates import (
    KnownNeighbors,
    find_duplicate_groups,
)
from points_jax.auto.ensemble import Ensemble, EnsembleInputs, Estimate, compute_influences, predict_stacked
from points_jax.auto.graph import IDENTICAL_DISTANCE, GraphFit, GraphParams, Neighborhood, sample_nodes
from points_jax.auto.outliers import OutlierModel, fit_outlier_model
from points_jax.auto.preprocessing import NodeBatch
from points_jax.auto.training import fit_ensemble
from points_jax.auto.validation import fit_domain, weigh_validation_set
from points_jax.config import Config
from points_jax.diagnostics.applicability_domain import (
    NOVEL_FAMILIARITY,
    ApplicabilityDomain,
)
from points_jax.diagnostics.error_model import SQUARED_NORM_FEATURE
from points_jax.diagnostics.report import ValidationSet
from points_jax.method import Dataset, MethodOutput, NodeDiagnostics
from points_jax.neighbors import search
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import ops, progress, ring
from points_jax.runtime.arrays import RowSharded, get_namespace, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats import imputation
from points_jax.stats.masked_matrix import MaskedMatrix

_VALUE_TOLERANCE = 1e-5


@pytree
class ImputationParams:
    """`known_index` finds a node's `neighbor_count` nearest known nodes."""

    known_index: Annotated[search.Index, StoredAs("/sources/embeddings/known/index")]
    ensemble: Annotated[Ensemble, StoredAs()]
    domain: Annotated[ApplicabilityDomain, StoredAs("/reach")]
    imputer: Annotated[imputation.Imputer, StoredAs("/imputer")]
    classifiers: Annotated[ClassifierParams, StoredAs("/categories")]
    outlier_model: Annotated[OutlierModel | None, StoredAs("/outliers", flag="/has_outliers")] = None
    neighbor_count: Annotated[int, StoredAs("/sources/embeddings/known/neighbors")] = static_field(32)

    def find_known_neighbors(self, nodes: NodeBatch, spec: DeviceSpec) -> Neighbors:
        return search.query_index(
            nodes.points, nodes.self_indices, self.known_index, self.neighbor_count, spec
        )


class ImputationFit(NamedTuple):
    """The stage's parameters and its output for all the fitted nodes.

    Attributes:
      held_out: (validation rows, m), the estimates for the validation set.
      recall: the lowest that the searches measured; None if they were exact.
      representatives: as in `DuplicateGroups`.
    """

    params: ImputationParams
    output: MethodOutput
    validation: ValidationSet
    held_out: np.ndarray
    recall: float | None
    representatives: np.ndarray


def fit_imputation(
    backend: Backend, graph: GraphFit, data: Dataset, config: Config, knn_error: float
) -> ImputationFit:
    """Fits the ensemble, its applicability domain and the classifiers, and completes all nodes.

    If rows are observed whole, the completed rows overwrite `data.attributes` on the host, whose known rows
    keep their values.
    """
    progress.start_stage("finding known neighbors", 0.45)
    node_count = data.counts.node_count
    neighbors, state = search.build_knn_graph(
        backend,
        graph.nodes.points,
        node_count,
        ImputationParams.neighbor_count,
        corpus_mask=np.isin(np.arange(node_count), data.known_indices, kind="table"),
        reuse_centroids_from=graph.search_state,
        exact=config.exact,
        seed=config.seed,
    )
    groups = find_duplicate_groups(backend, graph, neighbors, data)
    fitted = fit_ensemble(backend, graph, groups, data, knn_error=knn_error, seed=config.seed)
    validation, attributes = fitted.validation, fitted.ensemble.reference.attributes.rows
    domain = fit_domain(backend, fitted, data)
    scored = weigh_validation_set(backend, graph, groups, data, fitted, domain)
    validated = backend.gather_to_host(fitted.estimate, scored.node_indices)
    held_out = np.asarray(_compute_diagnostics(validated, domain).estimates, np.float32)
    imputer = imputation.fit_imputer(held_out, MaskedMatrix(scored.targets, scored.observed_mask))
    has_missing_values = attributes.mask.shape[1] > 1
    block_size = backend.spec.get_block_size(imputation.MAX_FACTOR_COUNT**2)
    output = backend.map_rows(
        _complete_rows,
        fitted.estimate,
        attributes,
        domain=domain,
        imputer=imputer if has_missing_values else None,
        block_size=block_size if has_missing_values else None,
        reuse=None if has_missing_values else attributes.values,
    )
    # The completed rows replace the observed ones, so that the model need not store both.
    completed = RowSharded(MaskedMatrix(output.completed, attributes.mask))
    reference = fitted.ensemble.reference._replace(attributes=completed)
    ensemble, sample = dataclasses.replace(fitted.ensemble, reference=reference), fitted.sample
    del fitted, attributes  # which frees the raw estimates
    classifiers, rankings = fit_classifiers(
        backend, graph, groups, output, data, sample, validation, ensemble
    )
    if len(scored.node_indices) < len(validation.node_indices):  # so few imputed nodes have a known copy
        output = _hold_out_groups(backend, output, groups.representatives, scored.node_indices)
    recall = min((x.recall for x in (graph.search_state, state) if x.recall), default=None)
    index = state.index
    is_masked = index.node_indices is None and index.ivf is None and not backend.spec.mesh
    if is_masked and 2 * len(data.known_indices) <= node_count:
        # A device masks the unknown nodes, which a CPU that loads the model would have to scan.
        indices = np.sort(data.known_indices)
        index = search.build_subset_index(sample_nodes(backend, graph, indices).nodes.points, indices)
    outlier_model = fit_outlier_model(backend, graph, groups.radii)
    params = ImputationParams(index, ensemble, domain, imputer, classifiers, outlier_model)
    return ImputationFit(
        params, output._replace(rankings=rankings), scored, held_out, recall, groups.representatives
    )


def impute_attributes(
    params: ImputationParams,
    graph: GraphParams,
    nodes: NodeBatch,
    neighborhood: Neighborhood,
    attributes: MaskedMatrix,
    spec: DeviceSpec,
) -> MethodOutput:
    """Completes the (n, m) `attributes` of a block of nodes, and ranks their classes."""
    xp, edges = get_namespace(nodes.points), neighborhood.edges
    known, stored = KnownNeighbors(params.find_known_neighbors(nodes, spec), neighborhood.copy_radii), None
    if graph.skips_identical and attributes.mask.shape[1] > 1:
        stored = _find_stored_rows(known.neighbors, attributes, params.ensemble.reference.attributes)
        known = known._replace(hold_out_radii=xp.where(stored.mask[:, 0], IDENTICAL_DISTANCE, -1))
    inputs = EnsembleInputs(nodes, edges, known, attributes)
    estimate = predict_stacked(inputs, ensemble=params.ensemble, graph=graph).estimate
    output = _complete_rows(estimate, attributes, params.domain, params.imputer)
    if stored is not None:
        output = output._replace(completed=xp.where(stored.mask, stored.values, output.completed))
    if params.outlier_model is not None and output.diagnostics is not None:
        is_outlier = params.outlier_model.find_outliers(neighborhood.neighbors) & ~neighborhood.is_fitted
        limits = xp.where(is_outlier, NOVEL_FAMILIARITY, output.diagnostics.familiarity_limit)
        output = output._replace(diagnostics=output.diagnostics._replace(familiarity_limit=limits))
    rankings = classify_nodes(params.classifiers, graph, nodes, edges, known, output)
    return output._replace(rankings=rankings)


def find_influences(
    params: ImputationParams,
    graph: GraphParams,
    nodes: NodeBatch,
    neighborhood: Neighborhood,
    spec: DeviceSpec,
) -> WeightedEdges:
    """Returns the known nodes that the estimates for a block of new nodes average, with their weights."""
    xp, shape = get_namespace(nodes.points), (len(nodes.points), 1)
    unobserved = MaskedMatrix(xp.zeros(shape, xp.float32), xp.zeros(shape, bool))
    known = KnownNeighbors(params.find_known_neighbors(nodes, spec), neighborhood.copy_radii)
    inputs = EnsembleInputs(nodes, neighborhood.edges, known, unobserved)
    return compute_influences(inputs, params.ensemble, graph)


def _find_stored_rows(
    neighbors: Neighbors, attributes: MaskedMatrix, fitted: RowSharded[MaskedMatrix]
) -> MaskedMatrix:
    """Returns the fit's completed row for each node that repeats a known one, with an (n, 1) mask of those.

    The regressions were trained on its observed cells, so only the fit could hold those out.
    """
    xp, (values, mask) = get_namespace(neighbors.distances), ring.gather_rows(fitted, neighbors.indices)
    is_equal = xp.abs(values - attributes.values[:, None]) < _VALUE_TOLERANCE
    is_same = ((mask == attributes.mask[:, None]) & (is_equal | ~mask)).all(2)
    is_same &= neighbors.distances <= IDENTICAL_DISTANCE
    rows = xp.take_along_axis(values, is_same.argmax(1)[:, None, None], axis=1)[:, 0]
    return MaskedMatrix(rows, is_same.any(1, keepdims=True))


def _hold_out_groups(
    backend: Backend, output: MethodOutput, representatives: np.ndarray, kept_indices: np.ndarray
) -> MethodOutput:
    """Gives the known nodes their `representatives`' estimates, except those at `kept_indices`."""
    assert output.diagnostics is not None
    indices = np.setdiff1d(np.flatnonzero(representatives != np.arange(len(representatives))), kept_indices)
    held_out = backend.gather_to_host(output.diagnostics.estimates, representatives[indices])
    estimates = ops.scatter_rows(output.diagnostics.estimates, indices, held_out)
    return output._replace(diagnostics=output.diagnostics._replace(estimates=estimates))


def _complete_rows(
    estimate: Estimate,
    attributes: MaskedMatrix,
    domain: ApplicabilityDomain,
    imputer: imputation.Imputer | None,
) -> MethodOutput:
    diagnostics = _compute_diagnostics(estimate, domain)
    imputed = imputation.impute_missing(diagnostics.estimates, attributes, imputer)
    return MethodOutput(*imputed, diagnostics=diagnostics)


def _compute_diagnostics(estimate: Estimate, domain: ApplicabilityDomain) -> NodeDiagnostics:
    """Shrinks the estimates, and their squared norm among the error features, outside the `domain`."""
    values, error_features, support, features = estimate
    if domain.shrinks_estimates:
        squared_weight = (domain.compute_in_domain_weight(features) ** 2).mean(1, keepdims=True)
        is_norm_feature = np.arange(error_features.shape[1])[None] == SQUARED_NORM_FEATURE
        error_features = error_features * get_namespace(values).where(is_norm_feature, squared_weight, 1)
    estimates, familiarity = domain.shrink_to_mean(values, features), domain.compute_familiarity(features)
    return NodeDiagnostics(
        estimates,
        error_features,
        support,
        familiarity,
        features.log_distances,
        get_namespace(support).ones_like(support),
    )
