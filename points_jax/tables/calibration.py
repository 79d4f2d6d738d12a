"""Turns regression predictions into probabilities, intervals, means and values on a column's grid.

Every `fit_*` function takes held-out predictions, and returns plain lists, which the model file stores.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy  # its submodules are slow to import, and load on first use

INTERVAL_COVERAGE = 0.9
_ROWS_PER_BIN = 250  # enough to estimate a 5% quantile
_MAX_BIN_COUNT = 8
_OFFSET_L2_PENALTY = 0.1  # keeps the softmax finite where the classes are separable
_SLOPE_L2_PENALTY = 10.0  # toward the identity calibration, on which a few rows cannot improve
# Stacking has already shrunk the predictions on the same rows, so shrinking again counts their noise twice.
_SHRINKAGE_L2_PENALTY = 100.0
_PSEUDO_COUNT = 0.5  # per class, in the base rates
_SCORE_FLOOR = 0.05  # relative to 1 / class_count; keeps the logarithm finite
_ODDS_FLOOR = 0.01
_MAX_CELL_COUNT = 500_000
_KNOT_COUNT = 33
_MIN_POSITIVE_COUNT = 10

type _Link = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def fit_softmax_calibration(
    scores: np.ndarray, classes: np.ndarray, weights: np.ndarray, ordered: bool = False
) -> list[float]:
    """Fits the parameters of `apply_softmax_calibration` by penalized maximum likelihood.

    Args:
      scores: (n, class_count) predictions of the one-hot classes.
      classes: (n,) true class indices.
      weights: (n,) row weights.
      ordered: whether the classes are ordinal.

    Returns:
      Two slopes (three if `ordered`), then one offset per class.
    """
    class_count = scores.shape[1]
    targets = np.eye(class_count)[classes]
    base_logits = np.log((weights @ targets + _PSEUDO_COUNT) / (weights.sum() + _PSEUDO_COUNT * class_count))

    def apply_link(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_probabilities = scipy.special.log_softmax(logits, axis=1)
        return np.exp(log_probabilities), -(targets * log_probabilities).sum(1)

    return _fit_glm(_make_softmax_features(scores, ordered), targets, weights, base_logits, apply_link)


def apply_softmax_calibration(
    scores: np.ndarray, parameters: list[float], ordered: bool = False
) -> np.ndarray:
    """Computes softmax(a·score + b·log(score) + offset), plus c·rank·(mean rank) inside if `ordered`.

    Args:
      scores: (n, class_count) predictions of the one-hot classes.
      parameters: from `fit_softmax_calibration` with the same `ordered`.

    Returns:
      (n, class_count) probabilities.
    """
    return scipy.special.softmax(_compute_logits(_make_softmax_features(scores, ordered), parameters), axis=1)


def fit_sigmoid_calibration(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> list[float]:
    """Fits the parameters of `apply_sigmoid_calibration` by penalized maximum likelihood.

    Args:
      scores: (n, label_count) predictions of `targets`.
      targets: (n, label_count) of 0 and 1.
      weights: (n,) row weights.

    Returns:
      Two slopes, then one offset per label.
    """
    base_rates = (weights @ targets + _PSEUDO_COUNT) / (weights.sum() + 2 * _PSEUDO_COUNT)
    base_logits = scipy.special.logit(base_rates)
    stride = 1 + targets.size // _MAX_CELL_COUNT
    scores, targets, weights = scores[::stride], targets[::stride], weights[::stride]

    def apply_link(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scipy.special.expit(logits), (np.logaddexp(0, logits) - targets * logits).sum(1)

    return _fit_glm(_make_sigmoid_features(scores), targets, weights, base_logits, apply_link)


def apply_sigmoid_calibration(scores: np.ndarray, parameters: list[float]) -> np.ndarray:
    """Computes sigmoid(a·score + b·logit(score) + offset), for labels that are not mutually exclusive.

    Args:
      scores: (n, label_count) predictions.
      parameters: from `fit_sigmoid_calibration`.

    Returns:
      (n, label_count) probabilities.
    """
    return scipy.special.expit(_compute_logits(_make_sigmoid_features(scores), parameters))


def _fit_glm(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, base_logits: np.ndarray, link: _Link
) -> list[float]:
    """Fits slopes, then offsets. `link` maps logits to probabilities and per-row losses.

    The slopes are nonnegative, so enough rows without signal give every node the base rates.
    """
    slope_count, row_count, class_count = features.shape
    feature_means = features.mean(1) if row_count else np.zeros((slope_count, class_count))
    features = features - feature_means[:, None]
    identity = np.eye(1, slope_count + class_count, 1)[0]
    penalties = np.repeat([_SLOPE_L2_PENALTY, _OFFSET_L2_PENALTY], [slope_count, class_count])

    def compute_objective(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        fitted, losses = link(base_logits + _compute_logits(features, parameters))
        residuals = weights[:, None] * (fitted - targets)
        gradient = np.concatenate([np.tensordot(features, residuals, 2), residuals.sum(0)])
        change = parameters - identity
        penalty_gradient = np.where((identity > 0) & (change < 0), _SHRINKAGE_L2_PENALTY, penalties) * change
        return weights @ losses + penalty_gradient @ change / 2, gradient + penalty_gradient

    bounds = [(0, None)] * slope_count + [(None, None)] * class_count
    fit = scipy.optimize.minimize(compute_objective, identity, jac=True, bounds=bounds, method="L-BFGS-B")
    slopes, offsets = np.split(fit.x, [slope_count])
    return [*slopes.tolist(), *(base_logits + offsets - slopes @ feature_means).tolist()]


def _compute_logits(features: np.ndarray, parameters: list[float] | np.ndarray) -> np.ndarray:
    """Applies the slopes and offsets to (slope_count, n, class_count) `features`."""
    return np.tensordot(parameters[: len(features)], features, 1) + parameters[len(features) :]


def _make_softmax_features(scores: np.ndarray, ordered: bool) -> np.ndarray:
    """Stacks the scores and their logarithm. The linear term keeps the order of scores outside [0, 1]."""
    features = [np.clip(scores, -1, 2), np.log(np.clip(scores, 0, 1) + _SCORE_FLOOR / scores.shape[1])]
    if ordered:  # the adjacent-categories model, in which neighboring levels share evidence
        ranks = np.linspace(-2, 2, scores.shape[1])
        features.append(np.outer(features[0] @ ranks, ranks))
    return np.stack(features)


def _make_sigmoid_features(scores: np.ndarray) -> np.ndarray:
    """Stacks the scores and their log odds."""
    clipped = np.clip(scores, 0, 1)
    return np.stack([np.clip(scores, -1, 2), np.log((clipped + _ODDS_FLOOR) / (1 - clipped + _ODDS_FLOOR))])


def fit_interval_margins(
    predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> list[list[float]]:
    """Computes weighted conformal quantiles of the residuals, in bins of the prediction.

    Args:
      predictions, targets, weights: (n,) each.

    Returns:
      [median prediction, lower residual, upper residual] per bin; no bins if n is too small for the tails.
    """
    tail = (1 - INTERVAL_COVERAGE) / 2
    if (len(targets) + 1) * tail < 1 - 1e-9:
        return []
    bin_count = np.clip(len(targets) // _ROWS_PER_BIN, 1, _MAX_BIN_COUNT)
    margins = []
    for rows in np.array_split(np.argsort(predictions, kind="stable"), bin_count):
        residuals = targets[rows] - predictions[rows]
        order = np.argsort(residuals)
        sorted_weights = weights[rows][order]
        # The extra mean weight in the denominator is that of the test point.
        levels = np.cumsum(sorted_weights) / (sorted_weights.sum() + sorted_weights.mean())
        quantiles = np.interp([tail, 1 - tail], levels, residuals[order])
        margins.append([float(np.median(predictions[rows])), *quantiles.tolist()])
    return margins


def compute_interval(
    predictions: np.ndarray, margins: list[list[float]], scale: np.ndarray
) -> list[np.ndarray]:
    """Computes prediction intervals, which always contain the prediction.

    Args:
      predictions: (n,).
      margins: from `fit_interval_margins`. Without any, the intervals are infinite.
      scale: (n,) factors on the margins.

    Returns:
      The (n,) lower and upper bounds.
    """
    if not margins:
        return [np.full(len(predictions), bound) for bound in (-np.inf, np.inf)]
    centers, lower, upper = np.transpose(margins)
    low = predictions + scale * np.minimum(np.interp(predictions, centers, lower), 0)
    high = predictions + scale * np.maximum(np.interp(predictions, centers, upper), 0)
    return [low, high]


def fit_zero_threshold(magnitudes: np.ndarray, zero_mask: np.ndarray, weights: np.ndarray) -> float:
    """Finds the predicted magnitude up to which a true value of zero is more probable than not.

    Args:
      magnitudes: (n,) absolute predictions.
      zero_mask: (n,) bool, the rows whose true value is zero.
      weights: (n,) row weights.
    """
    order = np.argsort(magnitudes, kind="stable")
    zero_excess = np.cumsum(np.where(zero_mask, weights, -weights)[order])
    return float(magnitudes[order[zero_excess.argmax()]]) if zero_excess.max(initial=0) > 0 else 0.0


class MeanCurve(NamedTuple):
    """The conditional mean of a skewed column as a function of the prediction. Stored in field order.

    Attributes:
      knots, log_means: the logarithm of the mean is piecewise linear through these points.
      marginal_mean: the mean over all held-out rows.
      partial_row_factor: a row's other observed cells make its prediction sharper than the held-out ones, so
        the curve would overshoot. For such rows, the mean is the point prediction times this factor.
    """

    knots: list[float]
    log_means: list[float]
    marginal_mean: float
    partial_row_factor: float | None = None

    def __call__(self, predictions: np.ndarray) -> np.ndarray:
        return np.exp(np.interp(predictions, self.knots, self.log_means))


def fit_mean_curve(predictions: np.ndarray, values: np.ndarray, weights: np.ndarray) -> MeanCurve | None:
    """Fits a two-part model: P(value > 0) · exp(a + b · prediction) · Duan's smearing factor.

    Args:
      predictions: (n,) in feature space.
      values: (n,) nonnegative true values, in the column's unit.
      weights: (n,) row weights.

    Returns:
      The curve, or None if no positive value has weight.
    """
    positive_mask = values > 0
    if not weights @ positive_mask:
        return None
    inputs, input_weights = predictions[positive_mask], weights[positive_mask]
    if len(inputs) < _MIN_POSITIVE_COUNT or not np.ptp(inputs):
        mean = float(np.average(values, weights=weights))
        return MeanCurve([0.0], [float(np.log(mean))], mean)
    knots = np.unique(np.quantile(predictions, np.linspace(0, 1, _KNOT_COUNT)))
    log_values = np.log(values[positive_mask])
    covariance = np.cov(inputs, log_values, aweights=input_weights)
    slope = max(covariance[0, 1] / covariance[0, 0], 0)
    center = np.average(inputs, weights=input_weights)
    smearing = np.average(np.exp(log_values - slope * (inputs - center)), weights=input_weights)
    log_means = np.log(smearing) + slope * (knots - center)
    if not positive_mask.all():
        low, extent = predictions.min(), np.ptp(predictions)
        scores = (predictions[:, None] - low) / extent
        parameters = fit_sigmoid_calibration(scores, positive_mask[:, None], weights)
        log_means += np.log(apply_sigmoid_calibration((knots[:, None] - low) / extent, parameters)[:, 0])
    means = np.exp(np.interp(predictions, knots, log_means))
    correction = _compute_bias_correction(means, values, weights)
    # This has less variance than the sample mean of a heavy-tailed column.
    marginal_mean = correction * float(np.average(means, weights=weights))
    return MeanCurve(knots.tolist(), (log_means + np.log(correction)).tolist(), marginal_mean)


def _compute_bias_correction(means: np.ndarray, values: np.ndarray, weights: np.ndarray) -> float:
    """Computes the ratio of the true to the predicted sum, shrunk toward 1 by its sampling variance."""
    log_ratio = np.log(weights @ values / (weights @ means))
    variance = np.square(weights * (values - means * np.exp(log_ratio))).sum() / np.square(weights @ values)
    return float(np.exp(log_ratio * log_ratio**2 / (log_ratio**2 + variance + 1e-12)))


def round_to_grid(values: np.ndarray, step: float, direction: int = 0) -> np.ndarray:
    """Rounds `values` to multiples of `step`.

    Args:
      step: the grid's spacing. With 0, `values` are returned unchanged.
      direction: 0 rounds to the nearest multiple, 1 rounds up, and −1 rounds down.
    """
    if not step:
        return values
    ratios = values / step
    multiples = direction * np.ceil(direction * ratios - 1e-6) if direction else np.rint(ratios)
    # Dividing by an integer gives the float that is nearest to the decimal.
    return multiples * step if step >= 1 else multiples / round(1 / step)
