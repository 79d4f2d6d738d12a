"""The posterior probability that an observed class is wrong.

Calibrated held-out probabilities describe the noisy labels, so they fit the labels equally well at any error
rate from zero to the true one. Anchor rows identify the rate. These are the most confident rows of each
predicted class, whose labels disagree with the prediction almost only by error.

A cell's score is the higher of two posteriors: that of uniform noise, which is the mixture of `error_models`,
and that of a transition from one particular class to the observed one.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy  # its submodules are slow to import, and load on first use

from points_jax.method import TopKClasses
from points_jax.runtime.arrays import split_rows
from points_jax.tables.encoders.base import Predictions
from points_jax.tables.encoders.categorical import MAX_CLASS_FEATURES, NominalEncoder, SparseProbabilities
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.error_models import fit_mixture

# The predictive distribution.
_RATIO_FLOORS = (0, 0.05, 0.1, 0.2, 0.3, 0.45, 0.7)  # of p / q
_EXPONENT_COUNT = 3
_MIN_PROBABILITY = 1e-9
_TYPO_RATE = 0.003  # the prior fraction of cells that form a class of their own by mistake
_CENTROID_SHARPNESS = 2.0  # logits per standard deviation of a node's cosines to the class centroids
_MIN_CENTROID_FACTOR = 0.4  # a scattered class has an uninformative centroid
_MAX_CENTROID_ROW_COUNT = 50_000

# The anchors.
_MAX_ANCHOR_FRACTION = 0.4  # of a class's rows; it is scaled by the column's squared mean confidence
_AMBIGUITY_FRACTION = 0.27  # the anchors' natural disagreement, relative to 1 − the mean confidence
_RELIABLE_MARGIN = 0.4  # a class whose rows have this mean margin is predicted well enough to be checked

# Uniform noise. The log-normal prior on ε is narrower below its mode, where the likelihood is flat.
_ERROR_RATES = np.square(np.linspace(0.001**0.5, 0.7**0.5, 32))
_MIN_PRIOR_RATE, _ANCHOR_RATE_FACTOR = 0.005, 2.0  # the anchors' rate is only a lower bound
_PRIOR_LOG_STDS = 0.55, 2.5
_MAX_ERROR_CONCENTRATION = 6.0  # a class's error rate, relative to the column's

# Transitions.
_TRANSITION_SHARPNESS = 2.5  # logits of an error per logit of the prediction
_BOUNDARY_FRACTION = 0.4  # the boundary between two classes, relative to the label's typical log odds


class _LabelProbabilities(NamedTuple):
    """(n,) held-out probabilities of each row's label, and of its rival: the most probable other class."""

    labels: np.ndarray
    rivals: np.ndarray
    label_probabilities: np.ndarray
    rival_probabilities: np.ndarray


def score_classes(
    table: NodeTable, encoder: CategoricalEncoder, codes: np.ndarray, node_indices: np.ndarray
) -> np.ndarray:
    """Returns the (n,) error probabilities of observed classes.

    Args:
      codes: (n,) class indices of the nodes at `node_indices`; −1 for a class that the model lacks.
    """
    span = table.schema.spans[encoder.name]
    predictions = table.arrays.get_held_out_predictions(encoder, span, node_indices)
    top_k, novel_mask = predictions.top_classes, codes < 0
    factors = compute_unlisted_factors(len(encoder.levels), codes, top_k, table.vectors, node_indices)
    if isinstance(encoder, NominalEncoder) and any(encoder.counts):
        counts = np.array(encoder.counts)
        base_rates, unseen_probability = counts / counts.sum(), _estimate_unseen_probability(counts, top_k)
        novel_mask |= (counts[codes] == 1) & (not table.is_out_of_sample)  # the counts include fitted cells
    else:
        base_rates = encoder.to_class_scores(np.array([encoder.center]))[0]
        unseen_probability = np.array(_TYPO_RATE)
    # No held-out prediction can name a class that only this row has. It is either new or a typo.
    scores = np.where(novel_mask, _TYPO_RATE / (_TYPO_RATE + unseen_probability), 0)
    if novel_mask.all():
        return scores
    base_rates = np.maximum(base_rates, _MIN_PROBABILITY)
    error_rates = _compute_error_distribution(base_rates)
    codes, factors, blocks, start = codes[~novel_mask], factors[~novel_mask], [], 0
    width = len(base_rates) if top_k is None else top_k.classes.shape[1]
    for block in predictions.select_rows(~novel_mask).split_blocks(width):
        rows = slice(start, start := start + len(block.familiarity))
        ranked = _rank_classes(encoder, block, base_rates)
        label_rows = _get_label_probabilities(ranked, codes[rows], factors[rows])
        blocks.append((_compute_candidates(ranked, label_rows, error_rates), *label_rows))
    candidates, *fields = map(np.hstack, zip(*blocks, strict=True))
    # The last candidate is the base rates, which fit best where the predictions are only noise.
    candidates = np.vstack([candidates, base_rates[codes]], dtype=np.float32)
    scores[~novel_mask] = _compute_posterior(_LabelProbabilities(*fields), candidates, error_rates)
    return scores


def _compute_posterior(
    rows: _LabelProbabilities, candidates: np.ndarray, error_rates: np.ndarray
) -> np.ndarray:
    """Computes (n,) error probabilities from (candidate_count, n) p of the labels, and (class_count,) q."""
    labels, rivals, class_count = rows.labels, rows.rivals, len(error_rates)

    def sum_by_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values, class_count)

    margins = rows.label_probabilities - rows.rival_probabilities
    confidence, disagree_mask = np.maximum(rows.label_probabilities, rows.rival_probabilities), margins <= 0
    predicted = np.where(disagree_mask, rivals, labels)
    ranks = pd.Series(-confidence).groupby(predicted).rank(method="first", pct=True).to_numpy()
    anchor_mask = ranks <= _MAX_ANCHOR_FRACTION * confidence.mean() ** 2
    natural_rate = _AMBIGUITY_FRACTION * (1 - confidence.mean())
    # The labels of a class that is never predicted disagree with every anchor, whether or not they are right.
    mean_margins = sum_by_group(labels, margins.clip(0))[labels] / np.bincount(labels)[labels]
    reliability = np.minimum(mean_margins / _RELIABLE_MARGIN, 1)

    anchor_rate = reliability @ (anchor_mask & disagree_mask) / max(anchor_mask.sum(), 1)
    # An error that is drawn from q is the true class in one case of `class_count`.
    anchor_rate = max(anchor_rate - natural_rate, 0) * class_count / max(class_count - 1, 1)
    deviations = np.log(_ERROR_RATES / (_MIN_PRIOR_RATE + _ANCHOR_RATE_FACTOR * anchor_rate))
    log_prior = -np.square(deviations / np.where(deviations < 0, *_PRIOR_LOG_STDS)) / 2
    q, uniform_scores, uniform_rate = error_rates[labels].astype(np.float32), np.zeros(len(labels)), 0.0
    for index, weight, rate in fit_mixture(candidates / q, _ERROR_RATES, log_prior):
        p = candidates[index]
        uniform_scores += weight * rate * q * (1 - p).clip(0) / ((1 - rate) * p + rate * q)
        uniform_rate += weight * rate

    # A transition's rate is the lower confidence bound of its excess among the anchors of the rival class.
    pairs = pd.factorize(rivals * class_count + labels)[0]
    anchor_counts = sum_by_group(predicted, anchor_mask)[rivals]
    expected_counts = (uniform_rate * q + natural_rate) * anchor_counts
    excess_counts = sum_by_group(pairs, anchor_mask & disagree_mask)[pairs] - expected_counts
    rates = reliability * (excess_counts - np.sqrt(expected_counts + 1)).clip(0) / (anchor_counts + 1)
    # Errors into one class inflate the uniform rate, but not that which the other labels show.
    error_counts = sum_by_group(labels, anchor_mask & disagree_mask)
    other_rates = (error_counts.sum() - error_counts[labels] + 1) / (anchor_mask.sum() + 1)
    null_counts = (np.minimum(uniform_rate * q, other_rates) + natural_rate) * anchor_counts
    false_rates = _estimate_false_discovery_rates(
        pairs, anchor_mask & disagree_mask, null_counts, class_count
    )
    # A transition raises the label's probability in the rival class, and so moves the decision boundary.
    log_odds = np.log(rows.label_probabilities / rows.rival_probabilities)
    typical_log_odds = sum_by_group(labels, log_odds.clip(0)) / (sum_by_group(labels, ~disagree_mask) + 1)
    true_odds = np.exp(_TRANSITION_SHARPNESS * (log_odds - _BOUNDARY_FRACTION * typical_log_odds[labels]))
    return np.maximum(uniform_scores, rates / (rates + true_odds) / (1 + np.square(false_rates)))


def _estimate_false_discovery_rates(
    pairs: np.ndarray, error_mask: np.ndarray, null_counts: np.ndarray, class_count: int
) -> np.ndarray:
    """Tests each row's pair of classes for more errors than its Poisson mean, among all such pairs."""
    counts = np.bincount(pairs, error_mask)[pairs]
    p_values = np.where(counts > 0, scipy.special.pdtrc(np.maximum(counts - 1, 0), null_counts), 1)
    by_pair = np.sort(p_values[~pd.Index(pairs).duplicated()])
    return p_values * class_count * (class_count - 1) / np.searchsorted(by_pair, p_values, "right")


def compute_unlisted_factors(
    class_count: int, codes: np.ndarray, top_k: TopKClasses | None, vectors: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Reweights the classes outside a classifier's top k by the node's similarity to their centroids.

    The classifier leaves those classes at their base rates, which ignore how near a class is.

    Args:
      codes: (n,) observed class indices of the nodes at `indices`, or −1.
      top_k: the classifier's output for those nodes.
      vectors: (node_count, d) embeddings.

    Returns:
      (n,) factors on the probability of the observed class. Over a node's unlisted classes, they average 1.
    """
    factors = np.ones(len(codes))
    if top_k is None or top_k.classes.shape[1] >= class_count:
        return factors
    top_classes = np.asarray(top_k.classes)
    unlisted_mask = (top_classes != codes[:, None]).all(1) & (codes >= 0)
    # The centroids exclude the unlisted rows, so that no row attracts its own class's centroid.
    listed_rows = np.flatnonzero(~unlisted_mask & (codes >= 0))
    listed_rows = listed_rows[:: 1 + len(listed_rows) // _MAX_CENTROID_ROW_COUNT]
    if len(listed_rows) < class_count:
        return factors
    points = vectors[indices[listed_rows]].astype(np.float64)
    center, scale = points.mean(0), points.std(0) + 1e-300
    centroids = np.zeros((class_count, points.shape[1]))
    np.add.at(centroids, codes[listed_rows], (points - center) / scale)
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-300
    unlisted_rows = np.flatnonzero(unlisted_mask & np.any(centroids, axis=1)[codes])
    for rows in (unlisted_rows[span] for span in split_rows(len(unlisted_rows), class_count)):
        similarities = ((vectors[indices[rows]] - center) / scale).clip(-1e9, 1e9) @ centroids.T
        similarities -= similarities.mean(1, keepdims=True)
        weights = np.exp(_CENTROID_SHARPNESS * (similarities / (similarities.std(1, keepdims=True) + 1e-9)))
        other_mask = np.ones((len(rows), class_count + 1), bool)
        np.put_along_axis(other_mask, top_classes[rows], False, axis=1)  # padding (−1) hits the extra column
        factors[rows] = weights[np.arange(len(rows)), codes[rows]] / weights.mean(1, where=other_mask[:, :-1])
    return _MIN_CENTROID_FACTOR + (1 - _MIN_CENTROID_FACTOR) * factors


def _estimate_unseen_probability(counts: np.ndarray, top_k: TopKClasses | None) -> np.ndarray:
    """Estimates the probability of a true new class, by Good-Turing and by the classifier.

    Both count typos as new classes. A true tail of rare classes also has classes with two or three rows.
    """
    singleton_count, rare_count = (counts == 1).sum() + 0.5, np.isin(counts, (2, 3)).sum()
    good_turing = singleton_count / (counts.sum() + 1)
    estimate = good_turing if top_k is None else (good_turing + top_k.unseen_probability) / 2
    return min(1, (3 * rare_count + 0.3) / singleton_count) * estimate


def _compute_error_distribution(base_rates: np.ndarray) -> np.ndarray:
    """Computes q by water-filling: as uniform as each class's cap allows.

    >>> _compute_error_distribution(np.array([0.7, 0.25, 0.05])).round(2).tolist()
    [0.35, 0.35, 0.3]
    """
    caps = np.sort(_MAX_ERROR_CONCENTRATION * base_rates)
    totals = np.cumsum(caps) + caps * np.arange(len(caps))[::-1]
    return np.minimum(_MAX_ERROR_CONCENTRATION * base_rates, np.interp(1, np.r_[0, totals], np.r_[0, caps]))


def _rank_classes(
    encoder: CategoricalEncoder, predictions: Predictions, base_rates: np.ndarray
) -> SparseProbabilities:
    """Converts `predictions` to listed class probabilities, and a factor on the other classes' base rates."""
    top_k = predictions.top_classes
    if isinstance(encoder, NominalEncoder) and top_k is not None and any(encoder.counts):
        return SparseProbabilities.from_top_classes(top_k, predictions.familiarity, encoder.counts)
    listed = encoder.predict_probabilities(predictions)[:, :MAX_CLASS_FEATURES]  # the rest share one feature
    remainder = (1 - listed.sum(1)) / (base_rates[MAX_CLASS_FEATURES:].sum() or np.inf)
    classes = np.broadcast_to(np.arange(listed.shape[1]), listed.shape)
    return SparseProbabilities(classes, listed, remainder, base_rates)


def _get_label_probabilities(
    ranked: SparseProbabilities, codes: np.ndarray, unlisted_factors: np.ndarray
) -> _LabelProbabilities:
    """Looks up the probability of each label in `codes`, and finds its rival."""
    match_mask = ranked.classes == codes[:, None]
    unlisted = ranked.tail_factor * ranked.base_rates[codes] * unlisted_factors
    probabilities = np.where(match_mask.any(1), (ranked.top_probabilities * match_mask).sum(1), unlisted)
    others = np.where(match_mask | (ranked.classes < 0), 0, ranked.top_probabilities)
    rivals = ranked.classes[np.arange(len(codes)), others.argmax(1)].clip(0).astype(np.int64)
    return _LabelProbabilities(codes, rivals, *np.maximum([probabilities, others.max(1)], _MIN_PROBABILITY))


def _compute_candidates(
    ranked: SparseProbabilities, rows: _LabelProbabilities, error_rates: np.ndarray
) -> np.ndarray:
    """Computes p of each label as (candidate_count, n). In the normalization, unlisted classes count as one.

    Calibration has absorbed the errors, as a floor under the improbable classes and as a higher temperature.
    Each candidate removes the mass under one of `_RATIO_FLOORS`, and sharpens by an exponent of 1, 2 or 4.
    """
    valid_mask = ranked.classes >= 0
    p, q = (
        np.column_stack([label, listed, 1 - listed.sum(1)]).clip(_MIN_PROBABILITY).astype(np.float32)
        for label, listed in (
            (rows.label_probabilities, ranked.top_probabilities * valid_mask),
            (error_rates[rows.labels], error_rates[ranked.classes] * valid_mask),
        )
    )
    inverse_squares, candidates = np.square(q / p), []
    for floor in _RATIO_FLOORS:
        denoised = p / (1 + floor**2 * inverse_squares)
        for _ in range(_EXPONENT_COUNT):
            candidates.append(denoised[:, 0] / denoised[:, 1:].sum(1))
            denoised = np.square(denoised.clip(_MIN_PROBABILITY))
    return np.stack(candidates)
