"""Kernel ridge regression with closed-form leave-one-out predictions.

It is exact on a few thousand rows, by LAPACK on the host, and else in the Nyström approximation (Williams and
Seeger 2001).
"""

from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from points_jax.runtime.arrays import Array, get_namespace
from points_jax.runtime.ops import compute_squared_distances
from points_jax.stats import ridge
from points_jax.stats.masked_matrix import MaskedMatrix

LANDMARK_COUNT = 512
MAX_CENTER_COUNT = 4096  # rows in an exact fit
_BANDWIDTH_SAMPLE_SIZE = 64
_JITTER = 2e-5
_MIN_RELATIVE_BANDWIDTH = 0.01  # of the largest squared norm, or rounding would dominate the kernel
_MAX_FACTORIZATION_COST = 1.5 * MAX_CENTER_COUNT**3  # for all the patterns of missing values together
_MAX_PATTERN_COUNT = 64
_MAX_DIRECT_DIMENSIONS = 8  # in so few, a matrix product's rounding would exceed the distances of neighbors


def compute_bandwidth(landmarks: np.ndarray) -> float:
    """Returns the median squared distance between (l, d) `landmarks`, the unit of a kernel's bandwidth."""
    median = np.median(compute_squared_distances(landmarks[:_BANDWIDTH_SAMPLE_SIZE], landmarks))
    return float(max(median, _MIN_RELATIVE_BANDWIDTH * np.square(landmarks).sum(1).max(), 1e-6))


def compute_gaussian_kernel(points: Array, landmarks: Array, decay: Array | float) -> Array:
    """Returns exp(−decay · ‖x − z‖²) for (n, d) `points` x and (l, d) `landmarks` z, as (n, l)."""
    return get_namespace(points).exp(-decay * compute_squared_distances(points, landmarks))


def compute_nystrom_whitener(landmarks: Array, decay: Array | float) -> Array:
    """Returns the (l, l) map of kernel features after which a ridge penalty is the kernel's norm."""
    xp, gram = get_namespace(landmarks), compute_gaussian_kernel(landmarks, landmarks, decay)
    identity = xp.eye(len(gram), dtype=gram.dtype)
    factor = xp.linalg.cholesky(gram + _JITTER * gram.sum(1).max() * identity)
    linalg = scipy.linalg if xp is np else jax.scipy.linalg
    return linalg.solve_triangular(factor, identity, lower=True, check_finite=False).T


def fit_nystrom(points: Array, targets: MaskedMatrix, landmarks: Array, decay: Array) -> ridge.RidgeFit:
    """Fits (n, m) `targets`. The weights apply to `compute_gaussian_kernel(points, landmarks, decay)`."""
    whitener = compute_nystrom_whitener(landmarks, decay)
    features = compute_gaussian_kernel(points, landmarks, decay) @ whitener
    fitted = ridge.fit_ridge(features, *targets, by_column=True)
    return fitted._replace(weights=whitener @ fitted.weights)


class RadialKernel(NamedTuple):
    """The Gaussian kernel exp(−decay · ‖x − z‖²), or if `is_laplace`, exp(−(decay · ‖x − z‖²)^½)."""

    decay: Array | float
    is_laplace: bool

    def __call__(self, points: Array, centers: Array) -> Array:
        xp, is_direct = get_namespace(points), points.shape[1] <= _MAX_DIRECT_DIMENSIONS
        if is_direct:
            axes = range(points.shape[1])
            distances = sum(xp.square(points[:, None, axis] - centers[None, :, axis]) for axis in axes)
        else:
            distances = compute_squared_distances(points, centers)
        if not self.is_laplace:
            distances *= -self.decay
            return xp.exp(distances)
        distances += (1e-12 if is_direct else 1e-4) / self.decay  # at zero, the root would magnify rounding
        distances = xp.sqrt(distances)
        distances *= -(self.decay**0.5)
        return xp.exp(distances)


def fit_exact_kernel_ridge(
    points: np.ndarray,
    targets: MaskedMatrix,
    kernel: RadialKernel,
    penalty: float,
    copies: np.ndarray | None = None,
) -> ridge.RidgeFit | None:
    """Solves α = Gy with G = (1 + K + λI)⁻¹, for each missingness pattern. Row i's residual is αᵢ / Gᵢᵢ.

    Args:
      points: (n, d), the centers.
      targets: (n, m).
      penalty: λ.
      copies: (n, c), the rows to hold out together with each row, padded with −1.

    Returns:
      Weights for `kernel(points, centers)`, and held-out predictions. None if there are too many patterns, or
      the kernel is numerically singular.
    """
    values, mask = map(np.asarray, targets)
    _, first_columns, patterns = np.unique(np.packbits(mask, 0), True, True, axis=1)
    if len(first_columns) > _MAX_PATTERN_COUNT:
        return None
    max_row_count = int((_MAX_FACTORIZATION_COST / len(first_columns)) ** (1 / 3))
    gram, weights = np.asarray(kernel(points, points)), np.zeros(values.shape, np.float32)
    residuals = []
    for pattern, column in enumerate(first_columns):
        rows = np.flatnonzero(mask[:, column])[:max_row_count]
        if not len(rows):
            continue
        if (root := _invert_cholesky_factor(gram, rows, penalty)) is None:
            return None
        block = np.ix_(rows, np.flatnonzero(np.broadcast_to(patterns == pattern, values.shape[1:])))
        weights[block] = root.T @ (root @ values[block])
        residual = weights[block] / np.einsum("ij,ij->j", root, root)[:, None]
        if copies is not None:
            positions = np.full(len(points) + 1, -1)
            positions[rows] = np.arange(len(rows))
            _hold_out_groups(residual, root, weights[block], positions[copies[rows]])
        residuals.append((block, residual))
    intercept = weights.sum(0, np.float64).astype(np.float32)
    held_out = gram @ weights + intercept
    for block, residual in residuals:
        held_out[block] = values[block] - residual
    return ridge.RidgeFit(weights, intercept, held_out)


def _hold_out_groups(
    residuals: np.ndarray, root: np.ndarray, weights: np.ndarray, copies: np.ndarray
) -> None:
    """Overwrites the `residuals` of rows that have `copies`. Without the set S, those are (G_SS)⁻¹ α_S."""
    groups = np.column_stack([np.arange(len(copies)), -np.sort(-copies)])
    sizes = (groups >= 0).sum(1)
    members = np.unique(groups[(groups >= 0) & (sizes[:, None] > 1)])
    columns = root[:, members]
    inverse = columns.T @ columns
    for size in np.unique(sizes[sizes > 1]):
        rows = groups[sizes == size, :size]
        positions = np.searchsorted(members, rows)
        blocks = inverse[positions[:, :, None], positions[:, None]].astype(np.float64)
        factors = np.linalg.solve(blocks, np.eye(size)[0])
        residuals[rows[:, 0]] = sum(
            factors[:, index, None] * weights[rows[:, index]] for index in range(size)
        )


def _invert_cholesky_factor(gram: np.ndarray, rows: np.ndarray, penalty: float) -> np.ndarray | None:
    """Returns L⁻¹, where LLᵀ = 1 + K + λI over `rows`."""
    system = 1 + (gram[: len(rows), : len(rows)] if rows[-1] == len(rows) - 1 else gram[rows][:, rows])
    system[np.diag_indices(len(rows))] += penalty
    factor, error_code = lapack.spotrf(system.T, lower=True, overwrite_a=True)
    return None if error_code else lapack.strtri(factor, lower=True, overwrite_c=True)[0]
