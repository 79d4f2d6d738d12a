"""Regression on a point's nearest neighbors: with equal weights, by rank, or by kriging."""

import numpy as np
import scipy.sparse

from points_jax.runtime import ops, threads
from points_jax.runtime.arrays import Array, get_namespace
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.solvers import solve_batched

NEIGHBOR_COUNT = 10
_BLOCK_SIZE = 256


def build_neighbor_matrix(distances: np.ndarray, k: int, *, by_rank: bool = False) -> scipy.sparse.csr_array:
    """Returns a sparse matrix, shaped like `distances`, that selects the `k` smallest entries of each row.

    Each weighs 1, or with `by_rank` the jth smallest weighs 1/j.
    """
    nearest = np.argpartition(distances, k - 1, axis=1)[:, :k]
    weights = np.ones(nearest.shape, np.float32)
    if by_rank:
        weights /= 1 + np.take_along_axis(distances, nearest, 1).argsort(1).argsort(1)
    row_starts = np.arange(0, nearest.size + 1, k)
    return scipy.sparse.csr_array((weights.ravel(), nearest.ravel(), row_starts), distances.shape)


def predict_knn(
    queries: np.ndarray, points: np.ndarray, targets: MaskedMatrix, *, exclude_self: bool
) -> np.ndarray:
    """Averages the observed `targets` of each query's `NEIGHBOR_COUNT` nearest `points`.

    Args:
      queries: (q, d).
      points: (n, d), with their (n, m) `targets`, which are zero where missing.
      exclude_self: whether query i is point i, and must not be its own neighbor.

    Returns:
      (q, m) predictions.
    """
    values, mask = np.asarray(targets.values), np.asarray(targets.mask, np.float32)
    squared_norms, k = ops.compute_squared_norms(points), min(NEIGHBOR_COUNT, len(points) - exclude_self)

    def predict_block(indices: np.ndarray) -> np.ndarray:
        distances = -2 * queries[indices] @ points.T  # the query's own norm does not change the order
        distances += squared_norms
        if exclude_self:
            distances[np.arange(len(indices)), indices] = np.inf
        neighbors = build_neighbor_matrix(distances, k)
        return neighbors @ values / np.maximum(neighbors @ mask, 1)

    blocks = np.array_split(np.arange(len(queries)), -(-len(queries) // _BLOCK_SIZE))
    return np.concatenate(threads.thread_map(predict_block, blocks))


def compute_explained_squares(predictions: np.ndarray, targets: np.ndarray) -> float:
    """Returns the sum of squares of `targets` that `predictions` explain at their best non-negative scale."""
    product = max(float(np.vdot(predictions, targets)), 0)
    return product**2 / (float(np.vdot(predictions, predictions)) + 1e-30)


def compute_kriging_weights(offsets: Array, distances: Array, decay: float, nugget: Array | float) -> Array:
    """Computes the simple-kriging weights (K + nugget · I)⁻¹ k, which similar neighbors share.

    Args:
      offsets: (n, k, d), from each point to its neighbors.
      distances: (n, k), their squared norms; infinite where there is no neighbor.
      decay: the Gaussian kernel is exp(−decay) at the farthest neighbor.
      nugget: the variance of the noise.

    Returns:
      (n, k) weights, which may be negative.
    """
    xp = get_namespace(offsets)
    is_present = xp.isfinite(distances)
    distances = xp.where(is_present, distances, 0)
    pairwise = distances[:, :, None] + distances[:, None] - 2 * (offsets @ offsets.swapaxes(1, 2))
    rate = decay / xp.maximum(distances.max(1, keepdims=True), 1e-12)
    pair_mask = is_present[:, :, None] & is_present[:, None]
    covariance = xp.where(pair_mask, xp.exp(-rate[:, None] * xp.maximum(pairwise, 0)), 0)
    noise = nugget * xp.eye(distances.shape[1], dtype=covariance.dtype)[None]
    return solve_batched(covariance + noise, xp.where(is_present, xp.exp(-rate * distances), 0))
