"""Learners that average known rows similar to the first level's prediction, since attributes cluster."""

import numpy as np

from points_jax.auto.base_learners import base
from points_jax.auto.base_learners.base import BaseLearner, LearnerFit, NamedArrays, Prediction, Query
from points_jax.runtime.arrays import Array, get_namespace, pad_rows


class AgreeingNeighbors(BaseLearner):
    """Weighs each nearest known node by exp(`sharpness` · cosine)."""

    kind = "agreeing_neighbors"
    level = 2

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        assert query.first_level is not None
        direction, values = _normalize_rows(query.first_level), query.neighbor_attributes.values
        cosines = (values @ direction[:, :, None])[:, :, 0] * _compute_inverse_norms(values)
        weights = get_namespace(values).exp(self.settings["sharpness"] * cosines)
        total, observed_weight = query.sum_deviations(weights, query.neighbor_attributes)
        return Prediction(total / (observed_weight + 1e-6))


class Prototypes(BaseLearner):
    """Stores `count` known rows from anywhere, and weighs each by exp(`sharpness` · cosine)."""

    kind = "prototypes"
    level = 2

    def fit(self, sample: base.TrainingSample) -> LearnerFit:
        count, (values, mask) = self.settings["count"], sample.distinct_attributes
        arrays = {"values": values, "given": mask, "nodes": sample.indices.astype(np.int32)}
        return LearnerFit({name: pad_rows(np.array(array[:count]), count) for name, array in arrays.items()})

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        first_level, values = query.first_level, arrays["values"]
        assert first_level is not None
        xp = get_namespace(first_level)
        direction, prototypes = _normalize_rows(first_level), _normalize_rows(values)
        is_other = arrays["nodes"][None] != query.nodes.self_indices[:, None]
        weights = xp.where(is_other, xp.exp(self.settings["sharpness"] * direction @ prototypes.T), 0)
        observed_weight = weights @ arrays["given"].astype(weights.dtype)
        average = (weights @ values - observed_weight * query.mean) / (observed_weight + 1e-6)
        return Prediction(average * xp.linalg.norm(first_level, axis=1, keepdims=True))


def _normalize_rows(rows: Array) -> Array:
    return rows * _compute_inverse_norms(rows)[:, None]


def _compute_inverse_norms(vectors: Array) -> Array:
    """Works along the last axis, and is finite for a vector of zeros."""
    return ((vectors * vectors).sum(-1) + 1e-20) ** -0.5


LEARNERS = (
    AgreeingNeighbors("agreeing_neighbors", sharpness=6.0),
    Prototypes("prototypes", count=1024, sharpness=8.0),
)
