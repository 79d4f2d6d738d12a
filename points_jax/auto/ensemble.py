"""The stacked base learners: one predictor of a node's attributes from everything except its own."""

import dataclasses
from typing import Annotated, NamedTuple, Self

import jax
import numpy as np

from points_jax.auto.base_learners import build_learners, describe_learners
from points_jax.auto.base_learners.base import (
    BaseLearner,
    NamedArrays,
    Prediction,
    Query,
    ReferenceNodes,
    select_held_out,
)
from points_jax.auto.duplicates import KnownNeighbors
from points_jax.auto.graph import GraphParams, compute_views
from points_jax.auto.preprocessing import NodeBatch
from points_jax.auto.stacking import FIRST_LEVEL, FOLD_COUNT, Stacking
from points_jax.diagnostics.applicability_domain import DomainFeatures
from points_jax.diagnostics.error_model import DISTANCE_FEATURE, SUPPORT_FEATURE
from points_jax.neighbors.diffusion import WeightedEdges, compute_weighted_sum
from points_jax.runtime.arrays import Array, get_namespace, pytree, static_field
from points_jax.serialization.records import StoredAs
from points_jax.stats.masked_matrix import MaskedMatrix

_DISTANCE_NEIGHBOR_COUNT = 4  # the known nodes whose mean distance is a feature of the error model
_SUPPORT_OFFSET = 0.2


@pytree
class Ensemble:
    """The parameters of the stacked learners.

    Attributes:
      learner_arrays: each learner's fitted arrays, by its name.
      observed_counts, error_weights: (m,), as in `ObservationCounts`.
      shifted_columns: one column from each group that is observed in a region of its own.
      copy_stacking: replaces `stacking` for the cells that a known copy of the node has.
    """

    learner_arrays: Annotated[dict[str, NamedArrays], StoredAs("/members")]
    stacking: Annotated[Stacking, StoredAs("/stacking")]
    reference: Annotated[ReferenceNodes, StoredAs()]
    observed_counts: Annotated[Array, StoredAs("/attributes/given_counts")]
    error_weights: Annotated[Array, StoredAs("/attributes/error_weights")]
    shifted_columns: Annotated[Array, StoredAs("/attributes/shifted")]
    learners: Annotated[
        tuple[BaseLearner, ...], StoredAs("/members", converters=(describe_learners, build_learners))
    ] = static_field()
    copy_stacking: Annotated[Stacking | None, StoredAs("/copy_stacking", flag="/has_copy_stacking")] = None

    @property
    def stackings(self) -> tuple[Stacking, ...]:
        return (self.stacking,) if self.copy_stacking is None else (self.stacking, self.copy_stacking)

    def replace_stackings(self, stacking: Stacking, copy_stacking: Stacking | None = None) -> Self:
        return dataclasses.replace(self, stacking=stacking, copy_stacking=copy_stacking)


class EnsembleInputs(NamedTuple):
    """A block of nodes. Their own `attributes` serve only to remove them from the column means."""

    nodes: NodeBatch
    edges: WeightedEdges
    known: KnownNeighbors
    attributes: MaskedMatrix


class OutOfFold(NamedTuple):
    """Each training row's predictions by fits that excluded it, indexed by its position in the sample.

    Attributes:
      by_learner: the predictions of the learners that were trained on the sample.
      column_weights: the first level's weights, without each fold and then with all, for each stacking.
      stacked: the second level's predictions for the first `validation_count` rows.
    """

    by_learner: NamedArrays
    column_weights: tuple[Array, ...]
    stacked: Array
    validation_count: np.int32


class Estimate(NamedTuple):
    """(n, m) predicted `values`, with the inputs of the error model and of the applicability domain."""

    values: Array
    error_features: Array
    support: Array
    domain_features: DomainFeatures


class StackedPrediction(NamedTuple):
    """The estimate, and the (n, inputs, m) `predictions` that the second level weighed, minus the `mean`.

    `copied_mask` is (n, m) or (n, 1) bool, the cells that a known copy of the node has.
    """

    estimate: Estimate
    predictions: Array
    mean: Array
    copied_mask: Array


def predict_stacked(
    inputs: EnsembleInputs,
    sample_positions: Array | None = None,
    *,
    ensemble: Ensemble,
    graph: GraphParams,
    out_of_fold: OutOfFold | None = None,
) -> StackedPrediction:
    """Runs both levels on a block of nodes.

    Args:
      sample_positions: in a fit, each node's (n,) position in `out_of_fold`, or −1.
    """
    xp, stacking = get_namespace(inputs.nodes.points), ensemble.stacking
    query = _build_query(inputs, ensemble, graph)
    first_level = _predict_level(ensemble, query, 1)
    values = {name: prediction.values for name, prediction in first_level.items()}
    column_weights = [x.by_column[None] for x in ensemble.stackings]
    copied_mask = (
        inputs.known.find_copies(query.known_neighbors)[:, :, None] & query.neighbor_attributes.mask
    ).any(1)

    def select_stacking(by_stacking: list[Array]) -> Array:
        return xp.where(copied_mask, by_stacking[-1], by_stacking[0])

    if sample_positions is not None and out_of_fold is not None:
        is_validated = (sample_positions >= 0) & (sample_positions < out_of_fold.validation_count)
        folds = xp.where(is_validated, sample_positions % FOLD_COUNT, FOLD_COUNT)
        column_weights = [weights[folds] for weights in out_of_fold.column_weights]
        for name, held_out in out_of_fold.by_learner.items():
            values[name] = select_held_out(held_out, sample_positions, values[name] + query.mean) - query.mean
    first_values = xp.stack([values[name] for name in stacking.first_names], axis=1)
    values[FIRST_LEVEL] = select_stacking([(first_values * weights).sum(1) for weights in column_weights])
    second_level = _predict_level(ensemble, query._replace(first_level=values[FIRST_LEVEL]), 2)
    values |= {name: prediction.values for name, prediction in second_level.items()}
    predictions = xp.stack([values[name] for name in stacking.second_names], axis=1)
    combined = select_stacking([x.by_band.combine_predictions(predictions) for x in ensemble.stackings])
    if sample_positions is not None and out_of_fold is not None:
        held_out = out_of_fold.stacked.take(sample_positions, 0, mode="clip")
        combined = xp.where(is_validated[:, None], held_out, combined)
    estimate = _describe_estimate(query.mean + combined, query, first_level, first_values, ensemble)
    return StackedPrediction(estimate, predictions, query.mean, copied_mask)


def compute_influences(inputs: EnsembleInputs, ensemble: Ensemble, graph: GraphParams) -> WeightedEdges:
    """Returns the known nodes that the learners average, each weighted by its learner's stacking weight."""
    learner_weights = ensemble.stacking.compute_learner_weights()
    parts = [
        WeightedEdges(prediction.influences.indices, learner_weights[name] * prediction.influences.weights)
        for name, prediction in _predict_level(ensemble, _build_query(inputs, ensemble, graph), 1).items()
        if prediction.influences
    ]
    return jax.tree.map(lambda *columns: get_namespace(columns[0]).concatenate(columns, axis=1), *parts)


def _build_query(inputs: EnsembleInputs, ensemble: Ensemble, graph: GraphParams) -> Query:
    nodes, edges, known, attributes = inputs
    xp, is_in_mean = get_namespace(nodes.points), attributes.mask & (nodes.self_indices >= 0)[:, None]
    neighbors, held_out_mask = known.hold_out()
    values, mask = ensemble.reference.gather_attributes(neighbors.indices)
    total, count = xp.where(is_in_mean, attributes.values, 0), is_in_mean.astype(np.float32)
    if held_out_mask is not None:
        weights = held_out_mask.astype(np.float32)
        total, count = (
            total + compute_weighted_sum(weights, values),
            count + compute_weighted_sum(weights, mask),
        )
    is_present = xp.isfinite(neighbors.distances)[:, :, None]
    return Query(
        nodes=nodes,
        views=compute_views(graph, nodes, edges),
        edges=edges,
        known_neighbors=neighbors,
        neighbor_attributes=MaskedMatrix(xp.where(is_present, values, 0), mask & is_present),
        held_out_indices=None if held_out_mask is None else xp.where(held_out_mask, neighbors.indices, -1),
        mean=-total / xp.maximum(ensemble.observed_counts[None] - count, 1),
        reference=ensemble.reference,
        reference_points=graph.points,
    )


def _predict_level(ensemble: Ensemble, query: Query, level: int) -> dict[str, Prediction]:
    learners = (x for x in ensemble.learners if x.level == level)
    return {x.name: x.predict(ensemble.learner_arrays[x.name], query) for x in learners}


def _describe_estimate(
    estimates: Array,
    query: Query,
    first_level: dict[str, Prediction],
    first_values: Array,
    ensemble: Ensemble,
) -> Estimate:
    """Adds the features that predict a node's error, in the order that the error model expects."""
    distances = query.known_neighbors.distances[:, :_DISTANCE_NEIGHBOR_COUNT]
    xp, error_weights = get_namespace(distances), ensemble.error_weights
    values, mask = query.neighbor_attributes
    is_present = xp.isfinite(distances)
    present_counts = xp.maximum(is_present.sum(1, dtype=distances.dtype), 1)
    distance = xp.where(is_present, distances, 0).sum(1) / present_counts
    kriging = first_level["kriging"].influences
    assert kriging is not None
    weights = xp.abs(kriging.weights)
    squared_deviations = xp.where(mask, xp.square(values - estimates[:, None]), 0) @ error_weights
    observed_weight = (weights * mask.mean(-1, dtype=weights.dtype)).sum(1)
    neighbor_variance = (weights * squared_deviations).sum(1) / (observed_weight + 1e-12)
    learner_variance = xp.square(first_values - estimates[:, None]).mean(1) @ error_weights
    support = xp.stack([x.support for x in first_level.values() if x.support is not None]).mean(0)
    positive_features = distance, neighbor_variance, learner_variance, support + _SUPPORT_OFFSET
    logs = [xp.log(x + 1e-6) for x in positive_features]
    features = xp.stack([xp.square(estimates) @ error_weights, *logs, neighbor_variance], axis=1)
    log_squared_norms = xp.log(xp.square(query.nodes.norms[:, 0]) + 1e-6)
    domain_features = DomainFeatures(
        log_distances=xp.stack([features[:, DISTANCE_FEATURE], log_squared_norms], axis=1),
        support=features[:, SUPPORT_FEATURE],
        observed_fractions=xp.take(mask, ensemble.shifted_columns, axis=2).mean(1, dtype=weights.dtype),
        is_zero_embedding=query.nodes.is_zero_embedding,
    )
    return Estimate(estimates, features, support, domain_features)
