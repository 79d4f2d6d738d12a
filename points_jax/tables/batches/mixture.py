"""Estimates a batch's shift from a mixture model of the reference embeddings.

A batch is modeled as the reference mixture, with its own weights and a shift. Since the weights are free, the
batch may have any class proportions, which centering each batch would mistake for a shift.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from points_jax.stats import pca

MIN_BATCH_SIZE = 30
_SAMPLE_SIZE = 8192
_MAX_AXIS_COUNT = 64
_MIN_STRATUM_SIZE = 5
_MIN_COMPONENT_SIZE = 20
_LABELED_SPLIT_COUNT, _UNLABELED_SPLIT_COUNT = 8, 32  # the components of a stratum that has every row
_VARIANCE_FLOOR = 0.05  # of the mean variance within a component
_EM_STEP_COUNT = 20
_WEIGHT_PSEUDOCOUNT = 0.1
_DEGREES_OF_FREEDOM = 10.0  # of the Student's t components, which limit the influence of outlying rows
_MIN_GAIN, _MIN_Z_SCORE = 0.25, 3.0  # of the held-out log likelihood, per row
_MIN_SPREAD_RATIO = 0.25


class _BatchFit(NamedTuple):
    """A batch's (d,) `shift` and its (k,) `weights` of the components."""

    shift: np.ndarray
    weights: np.ndarray


class ReferenceMixture(NamedTuple):
    """A mixture of k components that share one covariance.

    Attributes:
      means: (k, d).
      whitener: (d, r), which maps the leading principal axes to unit variance within a component.
    """

    means: np.ndarray
    whitener: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, codes: np.ndarray) -> Self:
        """Fits on (n, d) `points`, whose (n,) classes are `codes`, or −1.

        No component mixes two classes, so that other class proportions change only the weights.
        """
        points, codes = _sample_rows(points).astype(np.float64), _sample_rows(codes)
        centered = points - points.mean(0)
        axes = pca.fit_pca(centered, min(_MAX_AXIS_COUNT, 1 + len(points) // 4)).axes.astype(np.float64)
        reduced = centered @ axes
        components = _cluster_classes(reduced, codes)
        means = np.array([points[components == index].mean(0) for index in range(components.max() + 1)])
        residuals = (points - means[components]) @ axes
        variances, rotation = np.linalg.eigh(residuals.T @ residuals / len(points))
        floor = _VARIANCE_FLOOR * variances.mean() + 1e-6 * reduced.var(0).mean()
        return cls(means, axes @ rotation / np.sqrt(variances.clip(0) + (floor or 1)))

    def estimate_shift(self, points: np.ndarray) -> np.ndarray:
        """Returns the (d,) shift of the batch of (n, d) `points`.

        It is zero unless it raises the likelihood of held-out rows. It is also zero for a batch that is too
        small, or so homogeneous that a shift cannot be told from a class that the reference lacks.
        """
        no_shift = np.zeros(points.shape[1])
        if len(points) < MIN_BATCH_SIZE:
            return no_shift
        points = _sample_rows(points).astype(np.float64)
        training, held_out = points[::2], points[1::2]

        def score_fit(fit: _BatchFit) -> np.ndarray:
            return special.logsumexp(self._compute_log_joint(held_out, fit)[0], axis=1)

        starts = no_shift, training.mean(0) - self.means.mean(0)
        shifted = max(
            (self._run_em(training, start) for start in starts), key=lambda fit: score_fit(fit).sum()
        )
        gains = score_fit(shifted) - score_fit(self._run_em(training, no_shift, fits_shift=False))
        if gains.mean() <= max(_MIN_GAIN, _MIN_Z_SCORE * gains.std() / np.sqrt(len(gains))):
            return no_shift
        shift, weights = self._run_em(points, shifted.shift)
        means = self.means @ self.whitener
        spread = weights @ np.square(means - weights @ means).sum(1)
        return shift if spread >= _MIN_SPREAD_RATIO * means.var(0).sum() else no_shift

    def _compute_log_joint(self, points: np.ndarray, fit: _BatchFit) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (n, k) joint log densities, up to a constant, and the (n, k) robust weights."""
        origin = self.means.mean(0)
        rows, means = (points - fit.shift - origin) @ self.whitener, (self.means - origin) @ self.whitener
        squared_distances = np.square(rows).sum(1)[:, None] - 2 * rows @ means.T + np.square(means).sum(1)
        scales = _DEGREES_OF_FREEDOM + squared_distances.clip(0)
        return np.log(fit.weights) - (_DEGREES_OF_FREEDOM + rows.shape[1]) / 2 * np.log(scales), 1 / scales

    def _run_em(self, points: np.ndarray, shift: np.ndarray, *, fits_shift: bool = True) -> _BatchFit:
        """Fits the weights, and the shift if `fits_shift`, by expectation maximization from `shift`."""
        fit = _BatchFit(shift, np.ones(len(self.means)))
        for _ in range(_EM_STEP_COUNT):
            log_joint, robust_weights = self._compute_log_joint(points, fit)
            memberships = special.softmax(log_joint, axis=1)
            counts, pair_weights = memberships.sum(0) + _WEIGHT_PSEUDOCOUNT, memberships * robust_weights
            if fits_shift:
                shift = (pair_weights.sum(1) @ points - pair_weights.sum(0) @ self.means) / pair_weights.sum()
            fit = _BatchFit(shift, counts / counts.sum())
        return fit


def _cluster_classes(points: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Returns each row's component, from k-means within its class. Small classes count as unlabeled."""
    from sklearn.cluster import KMeans  # slow to import

    _, inverse, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    codes, components = (
        np.where(sizes[inverse] < _MIN_STRATUM_SIZE, -1, codes),
        np.empty(len(points), np.int64),
    )
    for code in np.unique(codes).tolist():
        rows = points[codes == code]
        split_count = _UNLABELED_SPLIT_COUNT if code < 0 else _LABELED_SPLIT_COUNT
        count = min(
            len(rows) // max(_MIN_COMPONENT_SIZE, len(points) // split_count), len(np.unique(rows, axis=0))
        )
        clusters = KMeans(count, random_state=0).fit_predict(rows).astype(np.int64) if count > 1 else 0
        components[codes == code] = code * len(points) + clusters
    return np.unique(components, return_inverse=True)[1]


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    """Returns at most `_SAMPLE_SIZE` rows, in a random order that depends only on their number."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLE_SIZE]]
