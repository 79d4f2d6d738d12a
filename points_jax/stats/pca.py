"""Principal component analysis of a sample, in time linear in its width.

scikit-learn's would add a second of imports to every first call.
"""

from typing import NamedTuple

import numpy as np

_MAX_DIRECT_WIDTH = 512  # up to here, the full eigendecomposition is faster
_OVERSAMPLING, _POWER_ITERATION_COUNT = 16, 3
_FULL_EFFECTIVE_RANK = 16  # from which a block behaves as a space of directions, not as a few numbers


class PrincipalAxes(NamedTuple):
    """The (width, count) `axes`, strongest first, and the mean square along each."""

    variances: np.ndarray
    axes: np.ndarray


def scale_to_unit_variance(rows: np.ndarray) -> np.ndarray:
    """Returns (n, d) `rows` centered, in float64, and scaled to a total variance of 1."""
    centered = rows - rows.mean(0, dtype=np.float64)
    centered /= np.abs(centered).max() or 1.0  # so that the squares do not overflow
    return centered / (np.sqrt(centered.var(0).sum()) or 1.0)


def compute_normalized_rank(variances: np.ndarray) -> float:
    """Returns the effective rank of a spectrum, scaled from near 0 for a few dimensions to at most 1."""
    return float(min(1.0, variances.sum() ** 2 / (_FULL_EFFECTIVE_RANK * np.square(variances).sum() + 1e-30)))


def fit_pca(sample: np.ndarray, count: int) -> PrincipalAxes:
    """Finds at most `count` leading axes of a centered (n, width) `sample`, by randomized SVD if wide."""
    width = sample.shape[1]
    count = min(count, width)
    if width <= max(4 * count, _MAX_DIRECT_WIDTH):
        eigenvalues, axes = np.linalg.eigh((sample.T @ sample).astype(np.float64))
        variances, axes = np.maximum(eigenvalues[::-1], 0) / max(len(sample), 1), axes[:, ::-1]
    else:
        basis = np.random.default_rng(0).standard_normal((width, count + _OVERSAMPLING), np.float32)
        for _ in range(_POWER_ITERATION_COUNT):
            basis = np.linalg.qr(sample.T @ (sample @ basis))[0]
        reduced = fit_pca(sample @ basis, count + _OVERSAMPLING)
        variances, axes = reduced.variances, basis @ reduced.axes
    axes = axes[:, :count]
    signs = np.where(axes[np.abs(axes).argmax(0), np.arange(count)] < 0, -1, 1)
    return PrincipalAxes(variances[:count], (axes * signs).astype(np.float32))
