"""A regression to embeddings, from another training run of their embedder or from attributes."""

from typing import NamedTuple

import numpy as np

from points_jax.runtime.arrays import Array, get_namespace
from points_jax.stats import pca, ridge
from points_jax.stats.kernel_ridge import LANDMARK_COUNT, compute_gaussian_kernel, compute_nystrom_whitener

_VARIANCE_FLOOR = 0.1  # of the mean variance, added in every direction before whitening
_KERNEL_DECAY = 0.5
_LINEAR_FEATURE_SCALE = 0.3  # relative to the kernel features


class FeatureMap(NamedTuple):
    """Maps a point to itself, its norm, and its Nyström features for a Gaussian kernel times `whitener`.

    The kernel sees points through `metric`, which whitens them halfway, so that weak directions count too.
    """

    metric: Array
    landmarks: Array
    whitener: Array

    def __call__(self, points: Array) -> Array:
        kernel = compute_gaussian_kernel(points @ self.metric, self.landmarks, _KERNEL_DECAY)
        blocks = [_LINEAR_FEATURE_SCALE * points, _compute_norms(points), kernel @ self.whitener]
        return get_namespace(points).hstack(blocks)


class Transfer(NamedTuple):
    """Predicts a vector and, in a last column, its norm, which is applied only if `restores_norms`."""

    feature_map: FeatureMap
    weights: Array
    intercept: Array
    restores_norms: bool

    def __call__(self, points: Array) -> Array:
        return self.to_vectors(self.predict_unscaled(points))

    def predict_unscaled(self, points: Array) -> Array:
        """Returns the (n, e + 1) least-squares vectors and their predicted norms."""
        return self.feature_map(points) @ self.weights + self.intercept[None]

    def to_vectors(self, predictions: Array) -> Array:
        """Rescales predictions: least squares shortens uncertain ones, and norms often encode popularity."""
        vectors, norms = predictions[:, :-1], predictions[:, -1:]
        if not self.restores_norms:
            return vectors
        return vectors * (norms / (_compute_norms(vectors) + 1e-12)).clip(0.5, 2)


def fit_transfer(source: np.ndarray, target: np.ndarray) -> tuple[Transfer, np.ndarray]:
    """Fits (n, e) `target` on (n, d) `source`, both centered and with a total variance of about 1.

    Returns:
      The regression, and its (n, e) leave-one-out predictions.
    """
    variances, axes = pca.fit_pca(source, source.shape[1])
    metric = axes * (variances + _VARIANCE_FLOOR * variances.mean() + 1e-12) ** -0.25
    metric = (metric / np.sqrt(np.square(source @ metric).sum(1).mean() + 1e-12)).astype(np.float32)
    landmarks = np.resize(source[:LANDMARK_COUNT] @ metric, (LANDMARK_COUNT, metric.shape[1]))
    whitener = np.asarray(compute_nystrom_whitener(landmarks, _KERNEL_DECAY))
    targets = np.hstack([target, _compute_norms(target)])
    candidates = []
    for is_nonlinear in (False, True):  # a linear map is matched best by a linear model
        feature_map = FeatureMap(metric, landmarks, is_nonlinear * whitener)
        weights, intercept, held_out = ridge.fit_dense_ridge(np.asarray(feature_map(source)), targets)
        transfer = Transfer(feature_map, weights, intercept, restores_norms=is_nonlinear)
        candidates.append((transfer, np.asarray(transfer.to_vectors(held_out))))
    return min(candidates, key=lambda pair: np.nan_to_num(np.square(pair[1] - target).sum(), nan=np.inf))


def _compute_norms(points: Array) -> Array:
    return get_namespace(points).linalg.norm(points, axis=1, keepdims=True)
