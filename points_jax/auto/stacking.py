"""Stacking (Wolpert 1992): non-negative weights for the base learners, fitted on held-out predictions.

The first level has weights for each column. The second has them for bands of the attributes' principal
components, since the leading ones are the smoothest over the network. Both are themselves cross-validated.
"""

import itertools
from typing import Annotated, NamedTuple, Self

import numpy as np

from points_jax.runtime.arrays import Array, pytree, static_field
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca
from points_jax.stats.solvers import solve_nnls

FOLD_COUNT = 5  # the fold with this index holds nothing out, and serves all rows outside the validation set
FIRST_LEVEL = "first_level"  # the name of its prediction among the second level's inputs
_BAND_EDGES = (0, 1, 2, 4, 8, 16, 32, 64)
_COMPONENT_COUNT = _BAND_EDGES[-1]
_MAX_VARIANCE_RATIO = 1.2  # of a band to the previous one; a smaller increase may be sampling noise
_SHARED_PRIOR_STD = 0.2  # of a weight that all columns share
_GROUP_PRIOR_STD = 0.12  # of a column's or band's weights around the shared ones
_NO_SIGNAL_PRECISION_FACTOR = 8.0  # the extra evidence that a group needs when the whole shows no signal
_NOISE_T_SQUARED = 6.0  # the squared t-statistic that fitting weights to noise tends to reach
_COPY_PRIOR_COUNT = (
    32  # with so many rows that have copies, a quarter of the others help to fit their weights
)
_MIN_R2_GAIN, _MIN_COLUMN_R2_GAIN = 0.001, 0.005  # either of which justifies a costly learner


class BandWeights(NamedTuple):
    """(inputs, a + 1) `weights` along the (m, a) `axes`. The last column is for their complement."""

    weights: Annotated[Array, StoredAs("band_weights")]
    axes: Annotated[Array, StoredAs("axes")]

    def combine_predictions(self, predictions: Array) -> Array:
        """Reduces (n, inputs, m) `predictions` to (n, m)."""
        complement_weights = self.weights[None, :, -1:]
        flat = predictions.reshape(-1, predictions.shape[2])
        projected = (flat @ self.axes).reshape(*predictions.shape[:2], -1)
        corrections = (projected * (self.weights[None, :, :-1] - complement_weights)).sum(1)
        return (predictions * complement_weights).sum(1) + corrections @ self.axes.T


@pytree
class Stacking:
    """The weights of both levels, with a row for each of the level's names. `by_column` is (learners, m)."""

    by_column: Annotated[Array, StoredAs("column_weights")]
    by_band: Annotated[BandWeights, StoredAs()]
    first_names: Annotated[tuple[str, ...], StoredAs("first_level")] = static_field()
    second_names: Annotated[tuple[str, ...], StoredAs("second_level")] = static_field()

    @classmethod
    def from_names(
        cls, first_names: tuple[str, ...], later_names: tuple[str, ...], column_count: int
    ) -> Self:
        """Returns zero weights for the learners of the first level, and for those that join at the second."""
        second_names = (*first_names, FIRST_LEVEL, *later_names)
        axes = np.zeros((column_count, min(column_count, _COMPONENT_COUNT)), np.float32)
        by_band = BandWeights(np.zeros((len(second_names), axes.shape[1] + 1), np.float32), axes)
        return cls(np.zeros((len(first_names), column_count), np.float32), by_band, first_names, second_names)

    def compute_learner_weights(self) -> dict[str, Array]:
        """Returns each learner's weight through both levels, averaged over the attributes."""
        weights = dict(zip(self.second_names, self.by_band.weights[:, :-1].mean(1), strict=True))
        for name, weight in zip(self.first_names, self.by_column.mean(1), strict=True):
            weights[name] += weights[FIRST_LEVEL] * weight
        return weights


class StackingSample(NamedTuple):
    """Held-out rows, with zeros for missing values. Row i is in fold i mod `FOLD_COUNT`.

    Attributes:
      predictions: (n, inputs, m), of the learners with those `names`, as deviations from the mean.
      targets: (n, m), the observed values, as the same deviations.
      weights: (n,), the rows' importance weights.
      copied_mask: (n, m) or (n, 1) bool, the cells that were predicted with a copy.
    """

    names: tuple[str, ...]
    predictions: np.ndarray
    targets: np.ndarray
    mask: np.ndarray
    weights: np.ndarray
    copied_mask: np.ndarray

    def select_rows(self, rows: slice) -> "StackingSample":
        return StackingSample(self.names, *(array[rows] for array in self[1:]))

    def get_prediction(self, name: str) -> np.ndarray:
        return self.predictions[:, self.names.index(name)]

    def build_design(self, names: tuple[str, ...]) -> np.ndarray:
        """Returns those learners' predictions and then the target, (n, inputs + 1, m), for least squares."""
        design = np.stack([*map(self.get_prediction, names), self.targets], axis=1)
        design *= (self.mask * np.sqrt(self.weights)[:, None]).astype(np.float32)[:, None]
        return design


def split_by_copies(isolated_count: int, row_count: int, has_copies: bool) -> list[slice]:
    """Returns the rows that fit the weights for nodes without a known copy, and any for the rest.

    The former come first among the validation rows. Some of them also serve as a prior for the latter.
    """
    if not has_copies:
        return [slice(row_count)]
    prior_fraction = (_COPY_PRIOR_COUNT / (_COPY_PRIOR_COUNT + row_count - isolated_count)) ** 2
    start = int(isolated_count * (1 - prior_fraction)) // FOLD_COUNT * FOLD_COUNT
    return [slice(isolated_count), slice(start, row_count)]


def eliminate_learners(sample: StackingSample, names: tuple[str, ...], candidates: list[str]) -> list[str]:
    """Returns those of the `candidates` that a least-squares stack of `names` can do without."""
    design = sample.build_design(names).transpose(2, 1, 0).copy()
    grams = (design @ design.swapaxes(1, 2)).astype(np.float64)
    target_squares = grams[:, -1, -1]

    def compute_errors(excluded: list[str]) -> np.ndarray:
        kept = [index for index, name in enumerate(names) if name not in excluded]
        return _compute_residual_squares(grams[:, kept][:, :, kept], grams[:, kept, -1], target_squares)

    full_errors, eliminated = compute_errors([]), list[str]()
    for name in sorted(candidates, key=lambda name: compute_errors([name]).sum()):
        losses = compute_errors([*eliminated, name]) - full_errors
        is_negligible = losses.sum() <= _MIN_R2_GAIN * target_squares.sum()
        if (
            is_negligible
            and (losses <= _MIN_COLUMN_R2_GAIN * np.maximum(target_squares, target_squares.mean())).all()
        ):
            eliminated.append(name)
    return eliminated


def fit_column_weights(sample: StackingSample, names: tuple[str, ...]) -> np.ndarray:
    """Returns the first level's (folds + 1, learners, m) weights: without each fold, and then with all."""
    design = sample.build_design(names)
    by_column = (design[fold::FOLD_COUNT].transpose(2, 1, 0).copy() for fold in range(FOLD_COUNT))
    grams = np.stack([part @ part.swapaxes(1, 2) for part in by_column])
    observed_counts = np.broadcast_to(sample.mask, sample.targets.shape).sum(0)
    return _fit_group_weights(design, grams, observed_counts).swapaxes(1, 2)


def fit_band_weights(sample: StackingSample) -> list[BandWeights]:
    """Returns the second level's weights and axes: without each fold, and then with all.

    Axes fitted with a row would be biased toward it, and the leading bands would seem better than they are.
    """
    design = sample.build_design(sample.names)
    row_count, input_count, column_count = design.shape
    folds = np.arange(row_count) % FOLD_COUNT
    axes = [pca.fit_pca(design[folds != fold, -1], _COMPONENT_COUNT).axes for fold in range(FOLD_COUNT + 1)]
    edges = [edge for edge in _BAND_EDGES if edge < axes[0].shape[1]] + [axes[0].shape[1]]

    def compute_grams(fold: int) -> list[np.ndarray]:
        flat = design[fold::FOLD_COUNT].reshape(-1, column_count)
        leading = flat @ axes[fold]
        bands = [leading[:, start:stop] for start, stop in itertools.pairwise(edges)]
        bands = [x.reshape(-1, input_count, x.shape[1]) for x in (*bands, flat - leading @ axes[fold].T)]
        return [(band @ band.swapaxes(1, 2)).sum(0, np.float64) for band in bands]

    widths = np.diff([*edges, max(column_count, edges[-1] + 1)])
    grams = np.array([compute_grams(fold) for fold in range(FOLD_COUNT)])
    starts = _merge_unordered_bands(grams[..., -1, -1].sum(0), widths)
    observed_counts = np.add.reduceat(widths, starts) * row_count * sample.mask.mean()
    weights = _fit_group_weights(design, np.add.reduceat(grams, starts, axis=1), observed_counts)
    axis_counts = np.add.reduceat([*widths[:-1], 1], starts)
    weights = np.repeat(weights, axis_counts, axis=1).swapaxes(1, 2)
    return [BandWeights(*pair) for pair in zip(weights, axes, strict=True)]


def combine_out_of_fold(by_fold: list[BandWeights], predictions: np.ndarray) -> np.ndarray:
    """Reduces (n, inputs, m) `predictions` to (n, m), each row by the weights that lack its fold."""
    held_out = np.zeros_like(predictions[:, 0])
    for fold in range(min(FOLD_COUNT, len(predictions))):
        held_out[fold::FOLD_COUNT] = by_fold[fold].combine_predictions(predictions[fold::FOLD_COUNT])
    return held_out


def _merge_unordered_bands(target_squares: np.ndarray, widths: np.ndarray) -> list[int]:
    """Pools adjacent bands whose held-out variance per axis increases. Returns each run's first index.

    Where the variances are tied, the order of the axes reveals the held-out fold: with equally large classes,
    the leading axes are the classes that have no row in it. Separate weights would learn to exclude those.
    """
    starts = list(range(len(widths)))
    while True:
        variances = np.add.reduceat(target_squares, starts) / np.add.reduceat(widths, starts)
        if not len(violations := np.flatnonzero(variances[1:] >= _MAX_VARIANCE_RATIO * variances[:-1])):
            return starts
        del starts[violations[0] + 1]


def _fit_group_weights(design: np.ndarray, grams: np.ndarray, observed_counts: np.ndarray) -> np.ndarray:
    """Fits (folds + 1, groups, learners) weights, shrunk toward shared ones, from the folds' `grams`."""
    total = grams.sum(0, np.float64)
    grams = np.concatenate([total - grams, total[None]])
    gram, rhs, target_squares = grams[..., :-1, :-1], grams[..., :-1, -1], grams[..., -1, -1]
    learner_count = rhs.shape[-1]

    training_mask = np.arange(len(design))[:, None] % FOLD_COUNT != np.arange(FOLD_COUNT + 1)
    # The values in a row are far from independent.
    effective_count = np.maximum(training_mask.sum(0), 1) * design.shape[2] ** 0.5
    pooled = gram.sum(1), rhs.sum(1)
    noise = _compute_residual_squares(*pooled, target_squares.sum(1)) / effective_count
    shared = solve_nnls(*pooled, noise / _SHARED_PRIOR_STD**2)
    combined = shared.astype(np.float32) @ design[:, :-1]
    products = np.einsum("bfm,bm->bf", combined, design[:, -1])
    scores = products - np.einsum("bfm,bfm->bf", combined, combined)
    # Weights that did no better than chance shrink to zero, which leaves the mean.
    signal = np.maximum((products * training_mask).sum(0) ** 2, 1e-30)
    noise_ratio = _NOISE_T_SQUARED * np.square(scores * training_mask).sum(0) / signal
    size_factor = np.clip((effective_count - 2) / learner_count, 0, 1) * (training_mask.sum(0) > 2)
    shrinkage_factor = (np.clip(1 - noise_ratio, 0, 1) * size_factor)[:, None]
    shared *= shrinkage_factor

    degrees_of_freedom = np.maximum(observed_counts - learner_count, 1)
    variance = _compute_residual_squares(gram, rhs, target_squares) / degrees_of_freedom
    precision = np.where(observed_counts > 2 * learner_count, variance, target_squares) / _GROUP_PRIOR_STD**2
    precision = precision * (1 + _NO_SIGNAL_PRECISION_FACTOR * (1 - shrinkage_factor)) + 1e-12
    return solve_nnls(gram, rhs + precision[..., None] * shared[:, None], precision).astype(np.float32)


def _compute_residual_squares(gram: np.ndarray, rhs: np.ndarray, target_squares: np.ndarray) -> np.ndarray:
    weights = solve_nnls(gram, rhs, 1e-5 * target_squares)
    return np.maximum(target_squares - (weights * rhs).sum(-1), 1e-5 * target_squares)
