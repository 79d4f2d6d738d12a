"""Detects covariate shift with a domain classifier, which separates known nodes from unknown ones.

The classifier's odds are the importance weights that transfer a validation score to the unknown nodes.
"""

from typing import NamedTuple

import numpy as np

from points_jax.stats import glm

MIN_SAMPLE_SIZE = 5  # the smallest sample, of known or of unknown nodes, that can be compared
_MIN_AUC = 0.55  # below this, importance weights add more variance than they remove bias
_MIN_Z_SCORE = 3.5  # of the AUC, against 0.5
_MIN_EFFECTIVE_FRACTION = 0.2  # effective sample size after reweighting, per validation row
_MAX_OUTLYING_FRACTION = 0.2  # of the unknown nodes, that may score above 99% of the known ones


class CovariateShift(NamedTuple):
    """The covariate shift between the known and the unknown nodes.

    Attributes:
      validity: "representative", "reweighted" or "unvalidated".
      auc: of the domain classifier.
      log_odds: (n,), each validation row's log-odds of being unknown, up to a constant.
      weights: (n,), its importance weight. The mean over the observed rows is 1.
    """

    validity: str
    auc: float
    log_odds: np.ndarray
    weights: np.ndarray


class GroupedShifts(NamedTuple):
    """The covariate shift of each group of columns that are observed for the same nodes.

    Attributes:
      by_group: group 0 is the known nodes as a whole; the others have missing-value patterns of their own.
      column_groups: (m,), each column's index into `by_group`.
    """

    by_group: tuple[CovariateShift, ...]
    column_groups: np.ndarray

    @property
    def first_column_indices(self) -> np.ndarray:
        """(group_count - 1,) int32, the first column of each group from 1 on."""
        return np.array([np.argmax(self.column_groups == g) for g in range(1, len(self.by_group))], np.int32)

    def append_rows(self, weights: np.ndarray, start: int | None = None) -> "GroupedShifts":
        """Adds validation rows with these relative `weights`, in place of any from index `start` on."""

        def append_to_shift(shift: CovariateShift) -> CovariateShift:
            combined = np.append(shift.weights[:start], weights)
            log_odds = np.pad(shift.log_odds[:start], (0, len(weights)), "mean")
            return shift._replace(log_odds=log_odds, weights=combined * (combined > 0).sum() / combined.sum())

        return self._replace(by_group=tuple(map(append_to_shift, self.by_group)))


def make_zero_shift(row_count: int, auc: float = 0.5) -> CovariateShift:
    """Returns a "representative" shift, with a weight of 1 for each of `row_count` validation rows."""
    return CovariateShift("representative", auc, np.zeros(row_count), np.ones(row_count))


def detect_covariate_shift(
    validation: np.ndarray, known: np.ndarray, unknown: np.ndarray, mask: np.ndarray | slice = slice(None)
) -> CovariateShift:
    """Fits a logistic domain classifier to held-out domain scores, which are higher for unknown nodes.

    Args:
      validation: (n, s), the domain scores of the validation rows.
      known, unknown: (·, s), those of the samples to compare.
      mask: (n,) bool, the validation rows that have the group's columns. The others get weight 0.

    Returns:
      The shift, with uniform weights unless the AUC is significantly above 0.5.
    """
    domain_scores = np.concatenate([known, unknown]).astype(np.float64)
    labels = np.arange(len(domain_scores)) >= len(known)
    prevalence = labels.mean()
    class_weights = np.where(labels, 0.5 / prevalence, 0.5 / (1 - prevalence)) * min(prevalence, 0.5) * 2
    # A score that is lower for unknown nodes is an artifact of leave-one-out, so it is dropped.
    features = domain_scores * (unknown.mean(0) > known.mean(0))
    slopes = glm.fit_glm(features, labels, class_weights, family="binomial", penalty=1.0).slopes
    known_log_odds = np.sort(known @ slopes)
    left, right = (np.searchsorted(known_log_odds, unknown @ slopes, side) for side in ("left", "right"))
    ranks = (left + right) / (2 * len(known))
    auc = float(ranks.mean())
    if auc < max(_MIN_AUC, 0.5 + _MIN_Z_SCORE * np.sqrt((1 / len(known) + 1 / len(unknown)) / 12)):
        return make_zero_shift(len(validation), auc)
    log_odds = validation @ slopes
    odds = np.exp(log_odds[mask] - log_odds[mask].max())
    odds /= odds.mean()
    has_overlap = (ranks > 0.99).mean() < _MAX_OUTLYING_FRACTION
    can_reweight = has_overlap and 1 / np.square(odds).mean() > _MIN_EFFECTIVE_FRACTION
    odds = np.minimum(odds, len(odds) ** 0.25 + 3)
    weights = np.zeros(len(validation))
    weights[mask] = odds / odds.mean()
    return CovariateShift("reweighted" if can_reweight else "unvalidated", auc, log_odds, weights)
