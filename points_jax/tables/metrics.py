"""Held-out metrics for discrete columns, each compared with the best constant prediction."""

from typing import NamedTuple

import numpy as np

R2, ACCURACY, AUC, F1 = "R²", "accuracy", "AUC", "F1"
VERDICTS = ("no better than the average", "weakly predicted", "well predicted")
# Gains are relative to 1 − naive. With balanced classes, each threshold is near an R² of 0.3.
_MIN_RELATIVE_GAIN = 0.01
_WELL_PREDICTED_GAIN = {R2: 0.3, ACCURACY: 0.5, AUC: 0.6, F1: 0.5}

type _Ratio = tuple[np.ndarray, np.ndarray]  # each row's contribution to the numerator and the denominator


class MetricScore(NamedTuple):
    """A `score`, that of the `naive` baseline, and the standard `error` of their difference."""

    metric: str
    score: float
    naive: float
    error: float

    @property
    def verdict(self) -> str:
        gain = self.score - self.naive
        if gain < max(2 * self.error, _MIN_RELATIVE_GAIN * (1 - self.naive)) or gain <= 0:
            return VERDICTS[0]
        return VERDICTS[2 if gain >= _WELL_PREDICTED_GAIN[self.metric] * (1 - self.naive) else 1]


def compute_accuracy(
    true_classes: np.ndarray, predicted_classes: np.ndarray, weights: np.ndarray
) -> MetricScore:
    """Computes the weighted accuracy, with the majority class as the baseline.

    Args:
      true_classes: (n,) class indices. −1 is a class that is never predicted.
      predicted_classes, weights: (n,) each.
    """
    majority = np.bincount(true_classes + 1, weights, minlength=2)[1:].argmax()
    ones = np.ones(len(true_classes))
    baseline = true_classes == majority, ones
    return _compare_ratios(ACCURACY, (predicted_classes == true_classes, ones), baseline, weights)


def compute_auc(true_mask: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> MetricScore | None:
    """Computes the weighted ROC AUC, with the Mann-Whitney standard error, which holds for small n too.

    Args:
      true_mask: (n,) bool.
      probabilities, weights: (n,) each.

    Returns:
      The score, or None unless both classes occur.
    """
    if true_mask.all() or not true_mask.any():
        return None
    ranks, class_masks = np.unique(probabilities, return_inverse=True)[1], (~true_mask, true_mask)
    variance = sum(np.square(weights[mask] / weights[mask].sum()).sum() for mask in class_masks) / 12
    area = _compute_area(ranks, weights * ~true_mask, weights * true_mask)
    return MetricScore(AUC, area, 0.5, float(np.sqrt(variance)))


def compute_expected_auc(probabilities: np.ndarray, weights: np.ndarray) -> float:
    """Computes the weighted ROC AUC that (n,) `probabilities` would have if they were calibrated."""
    ranks = np.unique(probabilities, return_inverse=True)[1]
    return _compute_area(ranks, weights * (1 - probabilities) + 1e-12, weights * probabilities + 1e-12)


def _compute_area(ranks: np.ndarray, negative_weights: np.ndarray, positive_weights: np.ndarray) -> float:
    negatives, positives = (np.bincount(ranks, x) / x.sum() for x in (negative_weights, positive_weights))
    return float(positives @ (np.cumsum(negatives) - negatives / 2))


def compute_micro_f1(
    true_mask: np.ndarray, predicted_mask: np.ndarray, tag_counts: np.ndarray, weights: np.ndarray
) -> MetricScore | None:
    """Computes the weighted micro-averaged F1, with the best constant set of tags as the baseline.

    Args:
      true_mask, predicted_mask: (n, tag_count) bool, dense or sparse.
      tag_counts: (n,) true tags per row, including those that have no column in the masks.
      weights: (n,) row weights.

    Returns:
      The score, or None if no row has a tag.
    """
    if not weights @ tag_counts:
        return None
    frequencies = weights @ true_mask
    order = np.argsort(-frequencies, kind="stable")
    denominators = weights @ tag_counts + weights.sum() * np.arange(1, len(order) + 1)
    best_tags = order[: (np.cumsum(frequencies[order]) / denominators).argmax() + 1]
    model = 2 * (true_mask * predicted_mask).sum(1), tag_counts + predicted_mask.sum(1)
    baseline = 2 * true_mask[:, best_tags].sum(1), tag_counts + len(best_tags)
    return _compare_ratios(F1, model, baseline, weights)


def _compare_ratios(metric: str, model: _Ratio, baseline: _Ratio, weights: np.ndarray) -> MetricScore:
    """Scores two ratios of weighted sums, with the delta method's standard error of their difference."""
    scores, influences = [], []
    for numerators, denominators in (model, baseline):
        scores.append(float(weights @ numerators / (weights @ denominators)))
        influences.append(weights * (numerators - scores[-1] * denominators) / (weights @ denominators))
    # Neighbors predict each other, so each random agreement counts twice.
    variance = 2 * np.square(influences[0] - influences[1]).sum()
    return MetricScore(metric, scores[0], scores[1], float(np.sqrt(variance)))
