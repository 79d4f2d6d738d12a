"""Linear discriminant analysis by cosine: a point's similarity to each class mean, after whitening."""

from typing import Annotated, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from points_jax.runtime.arrays import Array, get_namespace
from points_jax.serialization.records import StoredAs

_VARIANCE_FLOOR = 0.1  # of the mean variance within classes, added in every direction
_MAX_STRATIFIED_CLASS_SIZE = 10  # a larger class hardly differs without one row
_MIN_REPEATED_ROW_COUNT = 10


class Discriminant(NamedTuple):
    """The (d, d) `whitener` of the scatter within classes, and the (classes, d) whitened `means`."""

    whitener: Annotated[Array, StoredAs("whitener")]
    means: Annotated[Array, StoredAs("means")]

    def compute_cosines(self, points: Array, true_class: Array, class_counts: Array) -> Array:
        """Returns the (n, classes) cosines of (n, d) `points` to the class means.

        A point whose `true_class` is not −1 was in the fit. It is first removed from its class's mean, and by
        the Sherman-Morrison formula from the scatter.
        """

        def dot_rows(left: Array, right: Array) -> Array:
            return xp.sum(left * right, 1, keepdims=True)

        xp = get_namespace(points)
        points, class_size = points @ self.whitener, class_counts[true_class][:, None]
        residuals = xp.where(true_class[:, None] < 0, 0, points - self.means[true_class])
        held_out_mean = self.means[true_class] - residuals / xp.maximum(class_size - 1, 1)
        is_true = true_class[:, None] == xp.arange(len(self.means), dtype=true_class.dtype)[None]
        point_dots, residual_dots = (
            xp.where(is_true, dot_rows(x, held_out_mean), x @ self.means.T) for x in (points, residuals)
        )
        class_squares = dot_rows(self.means, self.means).T
        mean_squares = xp.where(is_true, dot_rows(held_out_mean, held_out_mean), class_squares)
        gain = class_size / xp.maximum(class_size - 1, 1)
        gain = gain / xp.maximum(1 - gain * dot_rows(residuals, residuals), 1e-4)
        overlap = dot_rows(residuals, points)
        point_squares = dot_rows(points, points) + gain * xp.square(overlap)
        squared_norms = (mean_squares + gain * xp.square(residual_dots)) * point_squares
        return (point_dots + gain * overlap * residual_dots) / xp.sqrt(squared_norms + 1e-12)


def fit_discriminant(
    points: np.ndarray, classes: np.ndarray, class_counts: np.ndarray, shrinkage: float
) -> Discriminant:
    """Fits centered (n, d) `points` with (n,) `classes`.

    Args:
      class_counts: the rows of each class.
      shrinkage: the weight of a spherical prior on the scatter, in rows per dimension.
    """
    row_count, dimension_count = points.shape
    entries = np.ones(row_count, np.float32), (classes, np.arange(row_count))
    membership = scipy.sparse.csr_array(entries, (len(class_counts), row_count))
    means = membership @ points / np.maximum(class_counts, 1)[:, None]
    residuals = points - means[classes]
    scatter = (residuals.T @ residuals).astype(np.float64)
    # One point's squared norm is added, for when every class is a single point.
    trace = np.trace(scatter) + np.square(points).sum() / max(row_count, 1) + 1e-12
    degrees_of_freedom = max(row_count - np.count_nonzero(class_counts), 1)
    penalty = trace * (_VARIANCE_FLOOR / dimension_count + shrinkage / degrees_of_freedom)
    identity = np.eye(dimension_count)
    factor = np.linalg.cholesky(scatter + penalty * identity)
    whitener = scipy.linalg.solve_triangular(factor, identity, lower=True).T.astype(np.float32)
    return Discriminant(whitener, means @ whitener)


def compute_stratified_cosines(
    points: np.ndarray, classes: np.ndarray, class_count: int, shrinkage: float
) -> np.ndarray:
    """Returns each point's (n, `class_count`) cosines from a fit that lacks one row of every class."""
    order, folds = np.argsort(classes, kind="stable"), np.empty_like(classes)
    folds[order] = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    cosines = np.empty((len(points), class_count), np.float32)
    for fold in range(folds.max() + 1):
        test_mask = folds == fold
        counts = np.bincount(classes[~test_mask], minlength=class_count).astype(np.float32)
        discriminant = fit_discriminant(points[~test_mask], classes[~test_mask], counts, shrinkage)
        no_classes = np.full(test_mask.sum(), -1)
        cosines[test_mask] = discriminant.compute_cosines(points[test_mask], no_classes, counts)
    return cosines


def is_balanced_few_shot(class_counts: np.ndarray) -> bool:
    """Tests whether most classes have the same few rows, as when each was labeled up to a quota.

    Leave-one-out is then pessimistic: unlike a new row's class, the held-out row's is smaller than the rest.
    """
    quota = class_counts.max(initial=0)
    return bool(1 < quota <= _MAX_STRATIFIED_CLASS_SIZE and (class_counts == quota).mean() > 0.5)


def is_one_shot(class_counts: np.ndarray) -> bool:
    """Tests whether the rows are one example of each class, with too few repeats to validate a classifier."""
    singleton_count = np.count_nonzero(class_counts == 1)
    return bool(class_counts.sum() - singleton_count < min(singleton_count, _MIN_REPEATED_ROW_COUNT))
