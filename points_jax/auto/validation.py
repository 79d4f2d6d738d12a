"""Decides where the ensemble's held-out errors hold, and weighs them to describe the imputed nodes."""

import numpy as np

from points_jax.auto.covariate_shift import detect_covariate_shift
from points_jax.auto.duplicates import DuplicateGroups, KnownNeighbors
from points_jax.auto.graph import GraphFit
from points_jax.auto.training import MAX_VALIDATION_SIZE, EnsembleFit
from points_jax.diagnostics import applicability_domain
from points_jax.diagnostics.applicability_domain import MIN_TRUSTED_FAMILIARITY, ApplicabilityDomain
from points_jax.diagnostics.report import ValidationSet
from points_jax.method import Dataset
from points_jax.runtime.backend import Backend

_SPACING_RANK = 12  # a node is in the domain if known nodes are as near as the median neighbor of this rank
_SAMPLE_SIZE = 4096
_PRIOR_COPIED_COUNT, _PRIOR_ISOLATED_COUNT = 0.2, 10  # imputed cells, for a fit that imputes few or none
_MAX_WEIGHT_RATIO = 4.0  # between validation rows with and without a copy


def fit_domain(backend: Backend, fitted: EnsembleFit, data: Dataset) -> ApplicabilityDomain:
    """Fits the domain to the isolated validation rows. Nodes with a known copy are nearer than those."""
    validation = fitted.validation.reweight_rows(fitted.isolated_count, np.zeros(0))
    features, unknown_features = (
        backend.gather_to_host(fitted.estimate, indices).domain_features
        for indices in (validation.node_indices, fitted.unknown_indices)
    )
    zero_indices = np.flatnonzero(data.zero_embedding_mask & (data.counts.by_node > 0))[:MAX_VALIDATION_SIZE]
    values, mask = backend.gather_to_host(data.attributes, zero_indices)
    distances = fitted.validation_distances[: fitted.isolated_count, :_SPACING_RANK]
    spacing = float(np.log(np.median(np.where(np.isfinite(distances), distances, 0).max(1)) + 1e-6))
    zero_rows = np.where(mask, values, np.nan)
    return applicability_domain.fit_applicability_domain(
        features, validation.observed_mask, unknown_features, validation.shifts, zero_rows, spacing
    )


def weigh_validation_set(
    backend: Backend,
    graph: GraphFit,
    groups: DuplicateGroups,
    data: Dataset,
    fitted: EnsembleFit,
    domain: ApplicabilityDomain,
) -> ValidationSet:
    """Returns the leading validation rows, weighted so that their scores are those of the imputed nodes."""
    validation, isolated_count = fitted.validation, fitted.isolated_count
    if validation.shifts.by_group[0].validity == "unvalidated":
        # If the domain excludes a minority of nodes that caused the shift, the scores hold for the rest.
        features = backend.gather_to_host(fitted.estimate, fitted.unknown_indices).domain_features
        is_trusted = domain.compute_familiarity(features).max(1) >= MIN_TRUSTED_FAMILIARITY
        if is_trusted.mean() > 0.5:
            samples = validation.node_indices[:isolated_count], fitted.unknown_indices[is_trusted]
            shifts = detect_covariate_shift(fitted.sample, graph, groups, data, *samples)
            validation = validation._replace(shifts=shifts)
    weights = np.zeros(0)
    if copied_count := len(validation.node_indices) - isolated_count:
        total_weight = isolated_count * _estimate_copy_odds(backend, groups.known, data)
        count = min(copied_count, int(np.ceil(total_weight * _MAX_WEIGHT_RATIO)))
        weights = np.full(count, min(total_weight / count, _MAX_WEIGHT_RATIO))
    return validation.reweight_rows(isolated_count, weights)


def _estimate_copy_odds(backend: Backend, known: KnownNeighbors, data: Dataset) -> float:
    """Returns the odds that a missing cell is observed in a copy, in the column where they are lowest."""
    incomplete = np.flatnonzero(data.counts.by_node < len(data.counts.by_column))
    indices = np.random.default_rng(0).permutation(incomplete)[:_SAMPLE_SIZE]
    sample, observed_mask = backend.gather_to_host((known, data.attributes.mask), indices)
    copied_mask = np.zeros_like(observed_mask)
    neighbors, _ = sample.hold_out()
    for is_copy, copies in zip(sample.find_copies(neighbors).T, neighbors.indices.T, strict=True):
        copied_mask[is_copy] |= backend.gather_to_host(data.attributes.mask, copies[is_copy])
    copied, missing = (copied_mask & ~observed_mask).sum(0), (~observed_mask).sum(0)
    odds = (copied + _PRIOR_COPIED_COUNT) / (missing - copied + _PRIOR_ISOLATED_COUNT)
    return float(odds[2 * missing >= missing.max()].min())  # a column with few such cells gives no evidence
