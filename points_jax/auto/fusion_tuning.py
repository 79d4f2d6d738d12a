"""Chooses the smoothing of the embeddings and the weight of the attributes by validation, without labels.

Observed attributes are a proxy for a downstream task's labels. A change is applied as far as it improves k-NN
regression of the columns that took no part in it.
"""

from typing import NamedTuple, Self

import numpy as np

from points_jax.auto.fusion_blocks import MAX_SMOOTHING, BlockScaler, FusionWeights
from points_jax.runtime import threads
from points_jax.runtime.ops import compute_squared_distances
from points_jax.stats.knn_regression import NEIGHBOR_COUNT, build_neighbor_matrix, compute_explained_squares
from points_jax.stats.masked_matrix import MaskedMatrix

TUNING_SAMPLE_SIZE = 1280  # known nodes, of which the first form the reference sets of the k-NN regressions
_REFERENCE_SET_COUNT, _REFERENCE_SET_SIZE = 2, 256
_FOLD_COUNT, _MAX_COLUMN_COUNT = 4, 512
_WEIGHT_FRACTIONS = 0.5 ** np.arange(5)  # of the maximum weight
_MAX_WEIGHT = 2.5  # in radii of a neighborhood of the embeddings, for attributes of full rank
_R2_OFFSET = 0.02  # an R² too small to show what helps
_NEUTRAL_SMOOTHING = 0.35  # where it neither helps nor harms, for embeddings of full rank
_FULL_SMOOTHING_GAIN = 0.25  # the relative gain in R² that adds a smoothing of 1
_TEMPERATURE = 0.02  # the relative loss in R² at which a weight is e times less probable, with a full sample


class TuningSample(NamedTuple):
    """Known nodes: their embeddings both ways, centered attributes, and held-out `estimates` of those.

    Only the rows in `visible_mask` keep their observed values, to match the known fraction of all nodes.
    """

    plain: np.ndarray
    smoothed: np.ndarray
    attributes: MaskedMatrix
    estimates: np.ndarray
    visible_mask: np.ndarray


class _InnerProducts(NamedTuple):
    """Of each row with each reference row, and with itself. Those of concatenated blocks add."""

    cross: np.ndarray
    squared_norms: np.ndarray

    @classmethod
    def from_block(cls, block: np.ndarray) -> Self:
        return cls(block @ block[: _REFERENCE_SET_COUNT * _REFERENCE_SET_SIZE].T, np.square(block).sum(1))

    def add_block(self, other: Self, weight: float) -> Self:
        scale = np.float32(weight**2)
        return type(self)(self.cross + scale * other.cross, self.squared_norms + scale * other.squared_norms)

    def compute_distances(self, unit_norm_weight: float = 0.0) -> np.ndarray:
        """Ranks the reference rows for each row, other than itself, with norms scaled as in `BlockScaler`."""
        norms, count = self.squared_norms, self.cross.shape[1]
        scales = unit_norm_weight * norms + (1.001 - unit_norm_weight) * norms.mean() + 1e-12
        roots = scales**0.5
        distances = (norms / scales)[:count] - self.cross * (2 / roots[:count]) / roots[:, None]
        np.fill_diagonal(distances, np.inf)
        return distances


def select_fusion_weights(
    sample: TuningSample, attribute_rank: float, unit_norm_weight: float
) -> FusionWeights:
    """Both weights are smooth functions of the scores, so that a few more rows change them little.

    Args:
      attribute_rank: the attributes' normalized effective rank.
      unit_norm_weight: from 0 to 1, how far the embeddings count by their direction alone.
    """
    # Attributes that outweighed a neighborhood would scatter it, and a few columns do so sooner.
    max_weight = _MAX_WEIGHT * attribute_rank**0.25
    if len(sample.plain) <= 2 * NEIGHBOR_COUNT:
        return FusionWeights(0.0, max_weight * float(_WEIGHT_FRACTIONS[-1]))
    column_squares = np.square(sample.attributes.values).sum(0)
    columns = np.sort(np.argsort(-column_squares, kind="stable")[:_MAX_COLUMN_COUNT])
    values, mask, estimates = (
        np.broadcast_to(x, sample.estimates.shape)[:, columns] for x in (*sample.attributes, sample.estimates)
    )
    plain, smoothed = (_scale_block(block, unit_norm_weight) for block in (sample.plain, sample.smoothed))
    # Smoothing shows in the very nearest neighbors: a small class may have only one or two reference rows.
    distances = (_InnerProducts.from_block(block).compute_distances() for block in (plain, smoothed))
    targets = [MaskedMatrix(values, mask)]
    plain_r2, smoothed_r2 = (_compute_knn_r2([x], targets, by_rank=True) for x in distances)
    gain = (smoothed_r2 / plain_r2 - 1) / _FULL_SMOOTHING_GAIN
    smoothing = float(np.clip(_NEUTRAL_SMOOTHING * unit_norm_weight + gain, 0, MAX_SMOOTHING))

    weights = max_weight * _compute_neighborhood_radius(plain) * _WEIGHT_FRACTIONS
    if len(columns) == 1:  # none can be held out
        return FusionWeights(smoothing, float(np.median(weights)))

    embeddings = _InnerProducts.from_block(_scale_block((1 - smoothing) * plain + smoothing * smoothed))
    inputs = np.where(mask & sample.visible_mask[:, None], values, estimates) + estimates
    folds = np.arange(len(columns)) % _FOLD_COUNT
    test_masks = [folds == fold for fold in np.unique(folds)]
    fold_inputs = [_InnerProducts.from_block(_scale_block(inputs[:, ~is_test])) for is_test in test_masks]
    fold_targets = [MaskedMatrix(values[:, is_test], mask[:, is_test]) for is_test in test_masks]

    def score_weight(weight: float) -> float:
        distances = [embeddings.add_block(x, weight).compute_distances(unit_norm_weight) for x in fold_inputs]
        return _compute_knn_r2(distances, fold_targets)

    scores = np.array(threads.thread_map(score_weight, list(weights)))
    temperature = _TEMPERATURE * TUNING_SAMPLE_SIZE / len(plain)
    # A few columns cost a downstream model little, so the prior favors a large weight for them.
    posterior = _WEIGHT_FRACTIONS ** (1 - attribute_rank) * np.exp((scores / scores.max() - 1) / temperature)
    return FusionWeights(smoothing, float(posterior @ weights / posterior.sum()))


def _scale_block(block: np.ndarray, unit_norm_weight: float = 0.0) -> np.ndarray:
    return np.asarray(BlockScaler.fit(block, unit_norm_weight).transform(block))


def _compute_neighborhood_radius(block: np.ndarray) -> float:
    """Returns the median distance to the last neighbor, not counting duplicates of the row, and at most 1."""
    distances = np.asarray(compute_squared_distances(block[:_REFERENCE_SET_SIZE], block))
    distances[distances <= 1e-5] = np.inf
    radii = np.partition(distances, NEIGHBOR_COUNT - 1, axis=1)[:, NEIGHBOR_COUNT - 1]
    return float(np.minimum(np.median(radii), 1) ** 0.5)


def _compute_knn_r2(matrices: list[np.ndarray], targets: list[MaskedMatrix], by_rank: bool = False) -> float:
    """Returns the offset R² of k-NN regression, at the best scale for each of the distance `matrices`."""
    explained = total = 1e-30
    for distances, (values, mask) in zip(matrices, targets, strict=True):
        for start in range(0, max(distances.shape[1] - NEIGHBOR_COUNT, 1), _REFERENCE_SET_SIZE):
            rows = slice(start, start + _REFERENCE_SET_SIZE)
            neighbors = build_neighbor_matrix(distances[:, rows], NEIGHBOR_COUNT, by_rank=by_rank)
            explained += compute_explained_squares(mask * (neighbors @ values[rows]), np.asarray(values))
            total += float(np.vdot(values, values))
    return explained / total + _R2_OFFSET
