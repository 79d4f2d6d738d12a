"""Orthogonal Procrustes: the rotation that brings one set of vectors closest to another."""

from typing import NamedTuple

import numpy as np

_HUBER_THRESHOLD = 6.0  # in median norms
_MEDIAN_SAMPLE_SIZE = 1024
_SHRINKAGE = 0.01  # of the mean variance, added in every direction; more where rows are few


class Affine(NamedTuple):
    """The map x ↦ x · matrix + offset."""

    matrix: np.ndarray
    offset: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.matrix + self.offset


def solve_rotation(cross_products: np.ndarray) -> np.ndarray:
    """Returns UVᵀ, where UΣVᵀ = XᵀY = `cross_products`. If Y is narrower, it is also a projection."""
    left, _, right = np.linalg.svd(cross_products.astype(np.float64), full_matrices=False)
    return left @ right


def fit_procrustes(source: np.ndarray, target: np.ndarray) -> Affine:
    """Whitens (n, d) `source` and (n, e) `target`, rotates one onto the other, and undoes the whitening.

    The reverse fit inverts it. Least squares would shrink whatever the two do not share, again at each refit.
    """
    weights = np.minimum(compute_huber_weights(source), compute_huber_weights(target))
    source_mean, target_mean = (np.average(rows, 0, np.square(weights)) for rows in (source, target))
    source, target = (source - source_mean) * weights[:, None], (target - target_mean) * weights[:, None]
    shrinkage = _SHRINKAGE + (max(source.shape[1], target.shape[1]) / len(source)) ** 2
    source_whitener, _ = _compute_whitener(source, shrinkage)
    target_whitener, target_colorer = _compute_whitener(target, shrinkage)
    whitened_rotation = solve_rotation(source_whitener @ (source.T @ target) @ target_whitener)
    matrix = (source_whitener @ whitened_rotation @ target_colorer).astype(np.float32)
    matrix *= np.linalg.norm(target) / (np.linalg.norm(source @ matrix) or 1)
    return Affine(matrix, (target_mean - source_mean @ matrix).astype(np.float32))


def compute_canonical_rotation(loadings: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns a rotation of components that removes their arbitrary order and signs.

    It rotates their (features, components) `loadings` toward pseudo-random ones that depend only on each
    feature's integer in `keys`. So similar data give similar columns, even if a few features change.
    """
    odd = 2 * np.random.default_rng(0).integers(1 << 63, size=1 + loadings.shape[1], dtype=np.uint64) + 1
    hashes = (keys.astype(np.uint64)[:, None] + 1) * odd[0]
    hashes = (hashes ^ (hashes >> 32)) * odd[1:]
    return solve_rotation(loadings.T @ (hashes / 2.0**64 - 0.5))


def compute_huber_weights(rows: np.ndarray) -> np.ndarray:
    """Returns (n,) weights: 1 for most `rows`, and less for outliers, which would otherwise decide a fit."""
    norms = np.linalg.norm(rows - np.median(rows[:: 1 + len(rows) // _MEDIAN_SAMPLE_SIZE], axis=0), axis=1)
    limit = _HUBER_THRESHOLD * float(np.median(norms)) or float(norms.max()) or 1.0
    return limit / np.maximum(norms, limit)


def clip_outlier_norms(rows: np.ndarray) -> np.ndarray:
    """Scales each of the (n, d) `rows` by its Huber weight."""
    return rows * compute_huber_weights(rows)[:, None].astype(np.float32)


def _compute_whitener(rows: np.ndarray, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the whitening matrix and its inverse."""
    eigenvalues, axes = np.linalg.eigh((rows.T @ rows).astype(np.float64))
    roots = np.sqrt(np.maximum(eigenvalues, 0) + shrinkage * eigenvalues.mean() + 1e-20)
    return axes / roots @ axes.T, axes * roots @ axes.T
