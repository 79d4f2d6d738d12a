"""The posterior probability that a value is wrong, for numbers, dates, vectors, tags and text.

Every model is a contamination mixture. A value follows its held-out predictive distribution p, or is an error
drawn from q:

    P(value) = (1 − ε) p(value) + ε q(value)

Each kind has several candidates for p. A candidate gets its most probable error rate ε, and is weighted by
its posterior at that rate. A cell's score is the probability of the second term: one minus its local false
discovery rate. `label_noise` fits the same mixture to classes.
"""

import itertools
import math

import numpy as np
import pandas as pd
import scipy

from points_jax.runtime.arrays import split_rows
from points_jax.tables.encoders.base import Predictions
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.tags import TagsEncoder

# The mixture.
_MIN_ROW_COUNT = 30  # to estimate a column's residual distribution
_ERROR_RATES = np.geomspace(0.001, 0.5, 25)
_PRIOR_MEDIAN_RATE, _PRIOR_LOG_STD = 0.015, 1.2  # a log-normal prior on ε
_MAX_ERROR_RATE = 0.08
_SAMPLE_SIZE = 4_000
_MIN_CANDIDATE_WEIGHT = 1e-4
_MAX_LOG_RATIO = 30.0

# Numbers, dates and vectors.
_T_CANDIDATES = tuple(itertools.product((4.0, 2.0, 8.0), (1.0, 0.65, 0.8, 1.25)))  # degrees of freedom, scale
_T_QUANTILE_90, _T_QUANTILE_95 = 1.533, 2.132  # with 4 degrees of freedom
_ROWS_PER_BIN, _MAX_BIN_COUNT = 200, 12
_POINT_MASS_FRACTION = 0.4  # a value this frequent, such as zero, is not a noisy measurement

# Tags and text.
_INVERSE_TEMPERATURES = np.geomspace(0.25, 8, 9).tolist()  # per standard deviation of the similarities
_SIMILARITY_CAP_QUANTILE = 0.08  # in half of the candidates, a higher similarity is no more probable
_NEGATIVE_COUNT = 64
_VOTE_WEIGHT = 0.4  # a vote misses many true rare tags, so its log odds ratios overstate the evidence


def compute_error_posterior(log_ratios: np.ndarray) -> np.ndarray:
    """Fits the mixture, and returns each cell's probability of being an error.

    Natural outliers look like errors. Above `_MAX_ERROR_RATE`, the excess is attributed to them.

    Args:
      log_ratios: (candidate_count, cell_count) log(p / q). A cell with NaN is not scored, and gets 0.

    >>> compute_error_posterior(np.array([[2.0] * 97 + [-8.0] * 3 + [np.nan]]))[[0, -2, -1]].round(2).tolist()
    [0.0, 0.99, 0.0]
    """
    indices = np.flatnonzero(~np.isnan(log_ratios[0]))
    ratios = np.exp(log_ratios[:, indices].clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
    log_prior = -np.square(np.log(_ERROR_RATES / _PRIOR_MEDIAN_RATE) / _PRIOR_LOG_STD) / 2
    scores = np.zeros(log_ratios.shape[1])
    for candidate, weight, rate in fit_mixture(ratios, _ERROR_RATES, log_prior):
        scores[indices] += weight * min(rate, _MAX_ERROR_RATE) / (rate + (1 - rate) * ratios[candidate])
    return scores


def fit_mixture(
    ratios: np.ndarray, rates: np.ndarray, log_prior: np.ndarray
) -> list[tuple[int, float, float]]:
    """Fits ε for each candidate p. With too few cells to compare candidates, only the first is used.

    Args:
      ratios: (candidate_count, cell_count) p / q.
      rates, log_prior: (rate_count,) the grid of ε, and the log prior of each value.

    Returns:
      The index, the posterior weight and the most probable ε of each candidate that is not negligible.
    """
    candidate_count = 1 if ratios.shape[1] < _MIN_ROW_COUNT else len(ratios)
    sample = ratios[:candidate_count, :: 1 + ratios.shape[1] // _SAMPLE_SIZE].astype(np.float32)
    log_likelihoods = [np.log((1 - rate) * sample + rate).sum(1, dtype=float) for rate in rates.tolist()]
    log_posterior = np.column_stack(log_likelihoods) + log_prior
    weights = np.exp(log_posterior.max(1) - log_posterior.max())
    indices = np.flatnonzero(weights > _MIN_CANDIDATE_WEIGHT)
    return [(i, weights[i] / weights.sum(), rates[log_posterior[i].argmax()]) for i in indices.tolist()]


def score_continuous(encoder: ContinuousEncoder, values: np.ndarray, predictions: Predictions) -> np.ndarray:
    """Returns the (n,) error probabilities of observed numbers or dates.

    p is Student's t around the prediction, with a separate scale on each side. The scales come from the
    residuals, or from the column's intervals if n is small. q is Cauchy, over the column's range.

    Args:
      values: (n,) the column's one feature, unstandardized.
      predictions: held-out, for the same rows.
    """
    estimates, scored_mask = predictions.features[:, 0], np.ones(len(values), bool)
    residuals = (values - estimates) / predictions.error_scale
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(values) >= _MIN_ROW_COUNT and counts.max() >= _POINT_MASS_FRACTION * len(values):
        scored_mask = values != distinct_values[counts.argmax()]
    if scored_mask.sum() >= _MIN_ROW_COUNT:
        knots, lower, median, upper = _compute_bin_quantiles(residuals[scored_mask], estimates[scored_mask])
        residuals = residuals - np.interp(estimates, knots, median)
        side_scales = np.array([median - lower, upper - median]) / _T_QUANTILE_90
    elif encoder.margins and scored_mask.all() and encoder.hurdle is None:
        knots, side_scales = np.transpose(encoder.margins)[0], np.abs(encoder.margins).T[1:] / _T_QUANTILE_95
    else:
        return np.zeros(len(values))
    scales = np.where(residuals < 0, *(np.interp(estimates, knots, side) for side in side_scales))
    # A residual of one grid step is not an error, however well the column is predicted.
    steps = encoder.step / (1 if encoder.log_shift is None else np.exp(values))
    scales = np.hypot(predictions.error_scale * scales, np.maximum(steps / 2, 1e-3 * encoder.scale))
    log_p = _compute_candidate_log_pdfs(predictions.error_scale * residuals, scales)
    log_q = _compute_t_log_pdf(values - encoder.center[0], max(encoder.scale, 2 * np.median(scales)), 1)
    return compute_error_posterior(np.where(scored_mask, log_p - log_q, np.nan))


def score_vectors(values: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns the (n,) error probabilities of (n, width) `values`, by their log distance from `predictions`.

    q is the distribution of that distance after shuffling the rows.
    """
    if len(values) < _MIN_ROW_COUNT:
        return np.zeros(len(values))
    shuffled = np.random.default_rng(0).permutation(values)
    distances = np.log(np.linalg.norm(values - predictions, axis=1) + 0.1)
    null_distances = np.log(np.linalg.norm(shuffled - predictions, axis=1) + 0.1)
    (center, scale), (null_center, null_scale) = _fit_upper_tail(distances), _fit_upper_tail(null_distances)
    distances = np.maximum(distances, center)  # a small distance is no evidence of an error
    log_q = _compute_t_log_pdf(distances - null_center, max(null_scale, scale), 1)
    return compute_error_posterior(_compute_candidate_log_pdfs(distances - center, scale) - log_q)


def _compute_bin_quantiles(residuals: np.ndarray, estimates: np.ndarray) -> np.ndarray:
    """Computes (4, bin_count): each bin's median estimate, and its residuals' 10%, 50% and 90% quantiles."""
    levels = 0.1, 0.5, 0.9
    bins = np.array_split(np.argsort(estimates), np.clip(len(residuals) // _ROWS_PER_BIN, 1, _MAX_BIN_COUNT))
    return np.transpose([[np.median(estimates[b]), *np.quantile(residuals[b], levels)] for b in bins])


def _fit_upper_tail(values: np.ndarray) -> tuple[float, float]:
    """Fits the location and scale of a t distribution to the median and the 90% quantile."""
    median, upper = np.quantile(values, (0.5, 0.9))
    return median, max((upper - median) / _T_QUANTILE_90, 0.05)


def _compute_candidate_log_pdfs(residuals: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
    """Computes log p as (candidate_count, n)."""
    return np.stack([_compute_t_log_pdf(residuals, factor * scales, df) for df, factor in _T_CANDIDATES])


def _compute_t_log_pdf(residuals: np.ndarray, scales: np.ndarray | float, df: float) -> np.ndarray:
    """Computes Student's log density with `df` degrees of freedom. `scipy.stats` is slow to import."""
    log_normalizer = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
    return log_normalizer - np.log(scales) - (df + 1) / 2 * np.log1p(np.square(residuals / scales) / df)


def score_contrastively(features: np.ndarray, feature_weights: np.ndarray) -> np.ndarray:
    """Returns the (n,) error probabilities of tags or texts, by comparing each with other rows' cells.

    q draws any cell of the column, and p tilts q by exp(similarity / temperature). Real cells normalize p, as
    in contrastive learning, so correlated tags or words do not count twice.

    Args:
      features: (n, width) features of the observed cells. Both arguments may be sparse arrays.
      feature_weights: (n, width) how much each row's held-out prediction favors each feature.
    """
    row_count, mean = features.shape[0], features.mean(0)
    if row_count < _MIN_ROW_COUNT:
        return np.zeros(row_count)
    indices = np.random.default_rng(0).choice(row_count, min(_NEGATIVE_COUNT, row_count), replace=False)
    negatives = features[indices] - mean
    scale = float((feature_weights[:: 1 + row_count // 1000] @ negatives.T).std(1).mean()) or 1.0
    positives = ((feature_weights * features).sum(1) - feature_weights @ mean) / scale
    caps = np.inf, float(np.quantile(positives, _SIMILARITY_CAP_QUANTILE))
    log_ratios = np.empty((len(caps), len(_INVERSE_TEMPERATURES), row_count))
    for rows, (cap_index, cap) in itertools.product(split_rows(row_count, _NEGATIVE_COUNT), enumerate(caps)):
        similarities = np.column_stack([positives[rows], feature_weights[rows] @ negatives.T / scale])
        similarities = np.minimum(similarities.astype(np.float32), cap)
        similarities -= similarities.max(1, keepdims=True)
        for index, logits in enumerate(beta * similarities for beta in _INVERSE_TEMPERATURES):
            log_ratios[cap_index, index, rows] = logits[:, 0] - np.log(np.exp(logits).mean(1))
    return compute_error_posterior(log_ratios.reshape(-1, row_count))


def score_tags(encoder: TagsEncoder, cells: pd.Series, predictions: Predictions) -> np.ndarray:
    """Calls `score_contrastively` on non-null `cells`, weighting tags by their log odds ratio.

    A tag with a feature is weighted by its estimate, since a vote gives all improbable tags the same score.
    """

    def compute_logit(probabilities: np.ndarray) -> np.ndarray:
        return np.log((probabilities + 1e-6) / (1 - probabilities + 1e-6))

    base_logits, blocks = compute_logit(encoder.base_rates), []
    for block in predictions.split_blocks(encoder.width):
        codes, probabilities = encoder.predict_candidates(block._replace(top_classes=None))
        if block.top_classes is not None:
            voted_codes, voted = encoder.predict_candidates(block)
            codes = np.hstack([codes, np.where(voted_codes < encoder.width, -1, voted_codes)])
            probabilities = np.hstack([probabilities, voted])
        ratios = (compute_logit(probabilities) - base_logits[codes]).astype(np.float32)
        ratios[:, encoder.width :] *= _VOTE_WEIGHT
        rows, ranks = np.nonzero(codes >= 0)
        entries = ratios[rows, ranks], (rows, codes[rows, ranks])
        blocks.append(scipy.sparse.csr_array(entries, (len(codes), len(encoder.levels))))
    return score_contrastively(encoder.encode_sparse(cells), scipy.sparse.vstack(blocks))
