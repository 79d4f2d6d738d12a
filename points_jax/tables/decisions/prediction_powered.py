"""Prediction-powered inference (PPI++, Angelopoulos et al. 2023) for the mean of a group's missing cells.

The estimate is the labeled rows' mean, plus a slope times the difference between the mean predictions of the
missing cells and of the labeled rows. It is unbiased however poor the predictions are.
"""

from typing import NamedTuple

import numpy as np
import scipy

MIN_LABELED_COUNT = 5
_PRIOR_WEIGHT, _PRIOR_DECAY_COUNT = 0.5, 4.0  # that of Jeffreys' prior, which fades as large residuals occur
_FINITE_VARIANCE_INDEX = 0.5  # a Pareto tail with a higher extreme value index has no variance
_EXTRAPOLATION_SLOPE = 2.5


class LabeledSample(NamedTuple):
    """n rows with k targets and their held-out predictions.

    Attributes:
      targets, predictions: (n, k).
      weights: (n,), which make the rows representative of the missing cells.
      is_binary: whether the targets are 0 or 1.
    """

    targets: np.ndarray
    predictions: np.ndarray
    weights: np.ndarray
    is_binary: bool

    def fit_slopes(self) -> np.ndarray:
        """Returns the (k,) slopes in [0, 1] that minimize the variance. Useless predictions get 0."""
        targets, predictions = (x - np.average(x, 0, self.weights) for x in (self.targets, self.predictions))
        unit = np.abs(targets).max() or 1  # so that the squares do not overflow
        targets, predictions = targets / unit, predictions / unit
        variances = self.weights @ np.square(predictions)
        return np.clip(self.weights @ (targets * predictions) / np.where(variances, variances, 1), 0, 1)


class Group(NamedTuple):
    """A group of rows, whose members may be known only by their probabilities.

    Attributes:
      member_mask: (n,) bool, the labeled rows in it.
      probabilities: (n,), the labeled rows' membership as it would be predicted if they were not labeled.
      mean_predictions: (k,), over the missing cells, weighted by their probabilities of membership.
      missing_count: the number of independent missing cells in it; positive.
    """

    member_mask: np.ndarray
    probabilities: np.ndarray
    mean_predictions: np.ndarray
    missing_count: float


def estimate_missing_mean(
    sample: LabeledSample, slopes: np.ndarray, group: Group, confidence: float
) -> np.ndarray:
    """Returns (3, k): the estimate and its two bounds; NaN if the group has too few labeled rows."""
    rows = np.flatnonzero(group.member_mask | (group.probabilities > 0))
    targets, predictions, member_mask = (
        sample.targets[rows],
        sample.predictions[rows],
        group.member_mask[rows],
    )
    target_weights, prediction_weights = (
        sample.weights[rows] * x for x in (member_mask, group.probabilities[rows])
    )
    if member_mask.sum() < MIN_LABELED_COUNT or not prediction_weights.any():
        return np.full((3, len(slopes)), np.nan)
    target_weights, prediction_weights = (x / x.sum() for x in (target_weights, prediction_weights))
    target_mean, prediction_mean = target_weights @ targets, prediction_weights @ predictions
    estimate = target_mean + slopes * (group.mean_predictions - prediction_mean)
    influences = target_weights[:, None] * (targets - target_mean)
    influences -= prediction_weights[:, None] * slopes * (predictions - prediction_mean)
    count = 1 / np.square(target_weights).sum()
    # Student's quantile allows for the error of the variance, and the missing cells have errors of their own.
    level, degrees_of_freedom = (1 + confidence) / 2, max(count - 2, 1)
    scale = scipy.special.stdtrit(degrees_of_freedom, level) / scipy.special.ndtri(level)
    scale *= np.sqrt(count / degrees_of_freedom * (1 + count / group.missing_count))
    bounds = [estimate]
    for sign in (-1, 1):
        if sample.is_binary:
            extremes = np.full(len(slopes), 1 / count)
        else:
            # In a heavy tail, the missing cells have larger values than any labeled row.
            excess = np.maximum(_estimate_tail_index(sign * sample.targets) - _FINITE_VARIANCE_INDEX, 0)
            growth = (1 + group.missing_count / count) ** (_EXTRAPOLATION_SLOPE * excess)
            extremes = growth * (sign * influences).max(0)
        bounds.append(estimate + sign * scale * _compute_upper_margin(sign * influences, extremes, level))
    return np.stack(bounds)


def _compute_upper_margin(influences: np.ndarray, extremes: np.ndarray, level: float) -> np.ndarray:
    """Returns the (k,) quantiles at `level` of the Bayesian bootstrap of the sum of (n, k) `influences`.

    They are those of a gamma distribution with the same three moments.
    A pseudo-observation at `extremes` stands for the rare large residuals that a sample tends to lack.
    """
    units = np.maximum(np.abs(influences).max(0), extremes)
    influences, extremes = (x / np.where(units, units, 1) for x in (influences, extremes))
    squares = np.square(influences).sum(0)
    weights = _PRIOR_WEIGHT / (1 + squares / _PRIOR_DECAY_COUNT)
    variances = squares + weights * extremes**2 + 1e-30
    third_moments = 2 * ((influences**3).sum(0) + weights * extremes**3)
    quantiles = scipy.stats.pearson3.ppf(level, third_moments / variances**1.5)
    return units * np.maximum(weights * extremes + np.sqrt(variances) * quantiles, 0)


def _estimate_tail_index(values: np.ndarray) -> np.ndarray:
    """Returns Hill's (k,) estimates, at most 1, from the √n largest of (n, k) `values` less their median."""
    excesses = np.sort(values - np.median(values, 0), 0)[-1 - int(np.sqrt(len(values))) :]
    with np.errstate(divide="ignore", invalid="ignore"):  # a tail with few distinct rows counts as heavy
        return np.fmin(np.log(excesses[1:] / excesses[0]).mean(0), 1)
