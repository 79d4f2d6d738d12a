"""The applicability domain: the region of the embedding space in which the validation scores hold.

A node's *in-domain weight* decays from 1 to 0 as its distance to the known nodes exceeds those of the
validation rows, and its estimate shrinks to the mean by that weight.

Nodes of a class without labels are near known nodes, but in regions where those are sparse. They appear as
an excess of high *novelty scores* among the unknown nodes, relative to the validation rows. The local false
discovery rate at a node's score is the probability that it is not part of that excess.

A node's *familiarity* is the minimum of the two. Class probabilities and intervals depend on it.
"""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.diagnostics.covariate_shift import GroupedShifts
from points_jax.runtime.arrays import Array, get_namespace, pytree, static_field
from points_jax.serialization.records import StoredAs
from points_jax.stats import glm

MIN_TRUSTED_FAMILIARITY = 0.5  # the minimum familiarity of a trusted imputed value
NOVEL_FAMILIARITY = 0.4  # the familiarity above the novelty threshold
MIN_INLIER_FAMILIARITY = 0.6  # the lowest familiarity that the novelty model gives below its threshold
MIN_SHIFT_BATCH_SIZE = 20  # the smallest batch of new nodes that is tested for a shift

_FALSE_DISCOVERY_RATE = 0.15
_MIN_EXCESS_Z_SQUARED = 2.0  # an excess with a lower squared z-score is treated as noise
_KNOT_QUANTILES = (0.5, 0.6, 0.7, 0.8, 0.88, 0.93, 0.97, 0.99, 1.0)
_SCORE_ATOL = 1e-3

_TAIL_FRACTION, _TAIL_ROW_COUNT = 0.005, 2  # of the validation rows, that may exceed a threshold
# Quantiles of the fitted nodes' two log distances that bound the medians of a batch from the same space.
_NEIGHBOR_DISTANCE_QUANTILE, _CENTER_DISTANCE_QUANTILE = 0.9, 0.01
_MIN_DECAY_WIDTH, _MAX_DECAY_WIDTH = 0.05, 1.0  # in log squared distance
_MIN_MEAN_ROW_COUNT, _MIN_MEAN_T_SQUARED = 5, 9.0  # for a nonzero shrunk mean


class DomainFeatures(NamedTuple):
    """The position of n nodes relative to the known ones.

    Attributes:
      log_distances: (n, 2), the log squared distances to the nearest known nodes, and to the center.
      support: (n,), the log density of known nodes at each.
      observed_fractions: (n, g), the fraction of its known neighbors that have each shifted column group.
      is_zero_embedding: (n,) bool, whether its embedding means "no data".
    """

    log_distances: Array
    support: Array
    observed_fractions: Array
    is_zero_embedding: Array

    @property
    def novelty_features(self) -> Array:
        """(n, 2) features that grow as known nodes get sparser."""
        return get_namespace(self.support).stack([self.log_distances[:, 0], -self.support], axis=1)


class NoveltyModel(NamedTuple):
    """Familiarity as a piecewise linear function of the novelty score.

    Attributes:
      slopes: (2,). The score is `novelty_features @ slopes`.
      knots: increasing scores.
      knot_familiarity: the familiarity at each knot.
      threshold: the score above which familiarity is `NOVEL_FAMILIARITY`.
    """

    slopes: Annotated[Array, StoredAs("slopes")]
    knots: Annotated[Array, StoredAs("scores")]
    knot_familiarity: Annotated[Array, StoredAs("familiarity")]
    threshold: Annotated[Array, StoredAs("threshold")]

    def compute_familiarity(self, novelty_features: Array) -> Array:
        """Returns the (n,) familiarity of nodes with these (n, 2) `novelty_features`."""
        xp = get_namespace(novelty_features)
        scores = novelty_features @ self.slopes
        inlier_familiarity = xp.interp(scores, self.knots, self.knot_familiarity)
        return xp.where(scores > self.threshold, NOVEL_FAMILIARITY, inlier_familiarity)


def compute_novelty_weight(familiarity: Array) -> Array:
    """Maps `familiarity` elementwise to the weight, from 0 to 1, of the mean baseline's error."""
    return ((MIN_INLIER_FAMILIARITY - familiarity) / (MIN_INLIER_FAMILIARITY - NOVEL_FAMILIARITY)).clip(0, 1)


def fit_novelty_model(validation_features: Array, unknown_features: Array) -> NoveltyModel:
    """Fits the model to the (n, 2) novelty features of the validation rows and of sampled unknown nodes."""
    slopes = 1 / (np.std(validation_features, axis=0) + 0.01)
    null_scores = np.sort(validation_features @ slopes)
    unknown_scores = np.sort(unknown_features @ slopes)
    # The offsets separate the knots, so that a score that ties with most others keeps familiarity 1.
    knots = np.quantile(null_scores, _KNOT_QUANTILES) + _SCORE_ATOL * np.arange(1, len(_KNOT_QUANTILES) + 1)
    decay_rate = _fit_log_odds_slope(null_scores - knots[0], unknown_scores - knots[0])
    knot_familiarity = np.exp(-decay_rate * (knots - knots[0])).clip(MIN_INLIER_FAMILIARITY, 1)
    threshold = _find_novelty_threshold(null_scores, unknown_scores)
    return NoveltyModel._make(np.asarray(x, np.float32) for x in (slopes, knots, knot_familiarity, threshold))


def _fit_log_odds_slope(null_scores: np.ndarray, unknown_scores: np.ndarray) -> float:
    """Fits the slope of the log-odds of being unknown on positive scores, shrunk by its significance."""
    if not len(unknown_scores):
        return 0.0
    scores = np.concatenate([null_scores, unknown_scores]).clip(0, 1.5 * max(null_scores[-1], 0))
    labels = np.arange(len(scores)) >= len(null_scores)
    variance = scores.var() * (1 / len(null_scores) + 1 / len(unknown_scores))
    excess = scores[labels].mean() - scores[~labels].mean()
    shrinkage_factor = 1 - _MIN_EXCESS_Z_SQUARED * variance / (np.square(excess) + 1e-30)
    slopes, _ = glm.fit_glm(scores[:, None], labels, np.ones(len(scores)), family="binomial", penalty=1.0)
    return max(slopes[0], 0) * max(shrinkage_factor, 0)


def _find_novelty_threshold(null_scores: np.ndarray, scores: np.ndarray) -> float:
    """Finds the Benjamini-Hochberg threshold of the sorted `scores`, or infinity if none is significant."""
    null_count = len(null_scores)
    p_values = (null_count - np.searchsorted(null_scores, scores - _SCORE_ATOL) + 1) / (null_count + 1)
    significant = scores[p_values * len(scores) <= _FALSE_DISCOVERY_RATE * np.arange(len(scores), 0, -1)]
    return significant[0] - _SCORE_ATOL if len(significant) else np.inf


@pytree
class ApplicabilityDomain:
    """The fitted domain, for m columns in g shifted groups.

    Attributes:
      thresholds: (2,), the log distances above which the in-domain weight decays.
      decay_widths: (2,), the excess log distance at which it is 1/e.
      novelty_model: the bound on familiarity where known nodes are sparse.
      column_groups: (m,), each column's shifted group from 1, or 0 if it has no shift of its own.
      min_observed_fractions: (g,), the observed fraction below which a group's weight falls linearly.
      zero_embedding_mean: (m,), the estimate for nodes with a zero embedding.
      median_bounds: (2, 2), the minimum and maximum median log distances of a batch from the same space.
      shrinks_estimates: whether `shrink_to_mean` changes the estimates.
    """

    thresholds: Annotated[Array, StoredAs("limits")]
    decay_widths: Annotated[Array, StoredAs("ramps")]
    novelty_model: Annotated[NoveltyModel, StoredAs("/isolation")]
    column_groups: Annotated[Array, StoredAs("groups")]
    min_observed_fractions: Annotated[Array, StoredAs("usual_shares")]
    zero_embedding_mean: Annotated[Array, StoredAs("blank_mean")]
    median_bounds: Annotated[Array, StoredAs("usual_medians")]
    shrinks_estimates: Annotated[bool, StoredAs("falls_back")] = static_field(True)

    def compute_in_domain_weight(self, features: DomainFeatures) -> Array:
        """Computes exp(−excess²), where excess = max((log_distances − thresholds) / decay_widths, 0).

        Returns:
          (n, m) weights from 0 to 1, or (n, 1) if no column group is shifted.
        """
        xp = get_namespace(features.log_distances)
        excess = xp.maximum(features.log_distances - self.thresholds[None], 0) / self.decay_widths[None]
        weights = xp.where(features.is_zero_embedding, 0, xp.exp(-xp.square(excess.max(1))))[:, None]
        if not len(self.min_observed_fractions):
            return weights
        ratios = (features.observed_fractions + 1e-6) / (self.min_observed_fractions[None] + 1e-6)
        group_weights = xp.pad(xp.minimum(ratios, 1), [(0, 0), (1, 0)], constant_values=1)
        return weights * group_weights[:, self.column_groups]

    def compute_familiarity(self, features: DomainFeatures) -> Array:
        """Returns the in-domain weights, (n, m) or (n, 1), capped by the novelty model's familiarity."""
        caps = self.novelty_model.compute_familiarity(features.novelty_features)
        return get_namespace(caps).minimum(self.compute_in_domain_weight(features), caps[:, None])

    def shrink_to_mean(self, estimates: Array, features: DomainFeatures) -> Array:
        """Returns the (n, m) centered `estimates` times their in-domain weights."""
        if not self.shrinks_estimates:
            return estimates
        shrunk = estimates * self.compute_in_domain_weight(features)
        xp = get_namespace(shrunk)
        return xp.where(features.is_zero_embedding[:, None], self.zero_embedding_mean[None], shrunk)

    def is_foreign(self, log_distances: np.ndarray) -> bool:
        """Tests whether the medians of a batch's (n, 2) `log_distances` are outside `median_bounds`."""
        medians = np.median(log_distances, axis=0)
        low, high = np.asarray(self.median_bounds)
        return bool(((medians < low) | (medians > high)).any())


def fit_applicability_domain(
    validation: DomainFeatures,
    observed_mask: np.ndarray,
    unknown: DomainFeatures,
    shifts: GroupedShifts,
    zero_embedding_attributes: np.ndarray,
    min_threshold: float,
) -> ApplicabilityDomain:
    """Fits the domain to the validation rows.

    Args:
      validation: the features of the n validation rows.
      observed_mask: (n, m) bool, their observed cells.
      unknown: the features of a sample of unknown nodes, which may be empty.
      shifts: defines the shifted column groups.
      zero_embedding_attributes: (z, m), of the known nodes with a zero embedding. NaN is missing.
      min_threshold: a log distance to known nodes that is always in the domain. On a regular grid, the
        boundary nodes would otherwise exceed the threshold.
    """
    log_distances = np.asarray(validation.log_distances)
    thresholds = np.maximum(_compute_upper_quantile(log_distances), [min_threshold, -np.inf])
    decay_widths = (thresholds - np.median(log_distances, axis=0)) / 2
    samples = [np.asarray(x.log_distances) for x in (validation, unknown) if len(x.support)]
    low = np.array([-np.inf, min(np.quantile(x[:, 1], _CENTER_DISTANCE_QUANTILE) for x in samples)])
    quantiles = list(enumerate([_NEIGHBOR_DISTANCE_QUANTILE, 1 - _CENTER_DISTANCE_QUANTILE]))
    high = np.max([[np.quantile(x[:, column], q) for column, q in quantiles] for x in samples], axis=0)
    fractions = np.asarray(validation.observed_fractions)
    group_masks = observed_mask[:, shifts.first_column_indices].T
    min_fractions = [-_compute_upper_quantile(-fractions[mask, g]) / 2 for g, mask in enumerate(group_masks)]
    return ApplicabilityDomain(
        thresholds=thresholds.astype(np.float32),
        decay_widths=decay_widths.clip(_MIN_DECAY_WIDTH, _MAX_DECAY_WIDTH).astype(np.float32),
        novelty_model=fit_novelty_model(validation.novelty_features, unknown.novelty_features),
        column_groups=shifts.column_groups.astype(np.int32),
        min_observed_fractions=np.array(min_fractions, np.float32),
        zero_embedding_mean=compute_shrunk_mean(zero_embedding_attributes).astype(np.float32),
        median_bounds=np.array([low - _MIN_DECAY_WIDTH, high + _MIN_DECAY_WIDTH], np.float32),
    )


def _compute_upper_quantile(values: np.ndarray) -> np.ndarray:
    """Computes a quantile that a few rows exceed, so that a single outlier does not set it."""
    tail_fraction = np.clip(_TAIL_ROW_COUNT / len(values), _TAIL_FRACTION, 10 * _TAIL_FRACTION)
    return np.quantile(values, 1 - tail_fraction, axis=0)


def compute_shrunk_mean(values: np.ndarray) -> np.ndarray:
    """Returns the (m,) column means of (n, m) `values`, with James-Stein shrinkage to 0. NaN is missing."""
    counts = (~np.isnan(values)).sum(0)
    mean = np.nansum(values, axis=0) / np.maximum(counts, 1)
    variance = np.nansum(np.square(values - mean), axis=0) / np.maximum(counts * (counts - 1), 1)
    shrinkage_factor = np.maximum(1 - _MIN_MEAN_T_SQUARED * variance / (mean**2 + 1e-30), 0)
    return mean * (counts >= _MIN_MEAN_ROW_COUNT) * shrinkage_factor
