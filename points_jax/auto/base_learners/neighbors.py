"""Learners that average nearby known nodes."""

import numpy as np

from points_jax.auto.base_learners import base
from points_jax.auto.base_learners.base import BaseLearner, LearnerFit, NamedArrays, Prediction, Query
from points_jax.auto.graph import compute_neighbor_weights
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import RowSharded, get_namespace
from points_jax.stats.masked_matrix import MaskedMatrix


class NeighborMean(BaseLearner):
    """k-NN regression, which is also a baseline in the report. Setting: the number of `neighbors`."""

    kind = "neighbor_mean"

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        xp, k = get_namespace(query.mean), self.settings["neighbors"]
        weights = xp.isfinite(query.known_neighbors.distances[:, :k]).astype(query.mean.dtype)
        attributes = MaskedMatrix(*(part[:, :k] for part in query.neighbor_attributes))
        total, counts = query.sum_deviations(weights, attributes)
        influences = WeightedEdges(query.known_neighbors.indices[:, :k], weights).normalize_weights()
        return Prediction(total / xp.maximum(counts, 1), influences)


class Kriging(BaseLearner):
    """Kriging on the nearest known nodes, in which similar neighbors share their weight.

    Settings: the kernel's `decay`, and the `damping` of the correction for the neighbors' missing values.
    """

    kind = "kriging"

    def fit(self, sample: base.TrainingSample) -> LearnerFit:
        return LearnerFit({"nugget": np.asarray(np.clip(0.8 * sample.knn_error, 0.02, 0.7), np.float32)})

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        decay, damping, neighbors = self.settings["decay"], self.settings["damping"], query.known_neighbors
        points, nugget = query.nodes.points, arrays["nugget"]
        weights = compute_neighbor_weights(points, neighbors, query.reference_points, decay, nugget)
        total, observed_weight = query.sum_deviations(weights, query.neighbor_attributes)
        total_weight = get_namespace(weights).abs(weights).sum(1, keepdims=True)
        values = total * (1 + damping) * total_weight / (observed_weight + damping * total_weight + 1e-12)
        return Prediction(values, WeightedEdges(neighbors.indices, weights))


class RandomWalk(BaseLearner):
    """The mean over the endpoints of a short random walk, whose paths may pass through unknown nodes.

    Settings: 1 or 2 `steps`, the maximum number of `ends` for 2, and the `damping` toward the mean.
    """

    kind = "walk"

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        walk = query.edges
        if self.settings["steps"] != 1:
            walk = _find_two_step_endpoints(query, self.settings["ends"])
        if query.held_out_indices is not None:
            is_held_out = (walk.indices[:, :, None] == query.held_out_indices[:, None]).any(2)
            walk = walk._replace(weights=walk.weights * ~is_held_out)
        attributes, coverage = query.reference.gather_attributes(walk.indices), query.reference.coverage[None]
        total, observed_weight = query.sum_deviations(walk.weights, attributes)
        denominator = observed_weight + self.settings["damping"] * coverage
        weights = walk.weights * attributes.mask.any(-1) / denominator.mean(1, keepdims=True)
        support = (observed_weight / coverage).mean(1)
        return Prediction(total / denominator, WeightedEdges(walk.indices, weights), support)


def _find_two_step_endpoints(query: Query, count: int) -> WeightedEdges:
    """Returns the `count` most probable known endpoints, other than the start."""
    start = query.nodes.self_indices
    second_edges = ring.gather_rows(query.reference.edges, query.edges.indices)
    endpoints = second_edges.indices.reshape(len(start), -1)
    weights = (query.edges.weights[:, :, None] * second_edges.weights).reshape(endpoints.shape)
    is_known = ring.gather_rows(RowSharded(query.reference.attributes.rows.mask), endpoints).any(-1)
    xp = get_namespace(weights)
    weights, columns = ops.top_k(xp.where(is_known & (endpoints != start[:, None]), weights, 0), count)
    return WeightedEdges(xp.take_along_axis(endpoints, columns, axis=1), weights)


LEARNERS = (
    Kriging("kriging", decay=2.5, damping=0.1),
    *(NeighborMean(f"mean_of_{k}", neighbors=k) for k in (4, 12, 32)),
    RandomWalk("walk", steps=1, damping=0.15),
    RandomWalk("long_walk", steps=2, ends=32, damping=0.15),
)
