"""Class probabilities from the embeddings of class names, and their combination with a classifier's.

The prototypes are fitted without labels, so they cannot leak a label into its own held-out prediction. Labels
set only the four scalars of `PoolWeights`.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

_KMEANS_STEP_COUNT = 5
_KMEANS_SHARPNESS = 30.0  # of the soft assignments, per unit of cosine
_NAME_ROW_COUNT, _NAME_WEIGHT_FRACTION = (
    3.0,
    0.3,
)  # a name weighs this many rows, plus this much of its cluster
_CENTER_PRIOR_ROW_COUNT = 20  # of the names' mean in the center, so that a small table is not forced apart
_PRIOR_SHARPNESS, _SHARPNESS_DEVIATION = 12.0, 6.0  # the normal prior on `PoolWeights.sharpness`
_CLASSIFIER_WEIGHT_DEVIATION, _NAME_WEIGHT_DEVIATION = 0.3, 3.0
_FADE_CLASS_SIZE = 4  # with this many other labels in a row's class, the names' prior weight is halved
_FEW_SHOT_WEIGHT = 0.75  # of the classifier and of the names, whose evidence overlaps
_CONFIDENCE_WEIGHT = 1.0  # of the classifier's log-odds against a class without labels
_PROBABILITY_FLOOR = 1e-5
_PRIOR_ACCURACY, _PRIOR_ROW_COUNT = 0.7, 5  # of the nearest prototype, before any label
_MAX_BIAS = 12.0


class PoolWeights(NamedTuple):
    """The parameters of `pool_probabilities`.

    Attributes:
      sharpness: the names' own probabilities are softmax(`sharpness` × cosines).
      classifier_weight, name_weight: of the classifier's log probabilities and of the cosines.
      unlabeled_bias: is added to the names' log-odds that a row's class has no label.
    """

    sharpness: float = _PRIOR_SHARPNESS
    classifier_weight: float = 0.0
    name_weight: float = _PRIOR_SHARPNESS
    unlabeled_bias: float = 0.0


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each row to unit norm. A row of zeros stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def compute_cosines(points: np.ndarray, center: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Returns (n, class_count) cosines about `center`. A row of zeros has no embedding, and gets zeros."""
    return normalize_rows(points - center) @ prototypes.T * points.any(1, keepdims=True)


def fit_prototypes(points: np.ndarray, name_vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Runs spherical soft k-means on (n, d) unit `points`, with each name as an anchor of its cluster.

    Returns:
      The (d,) center of the points, and the (class_count, d) unit prototypes about it.
    """
    name_vectors = normalize_rows(name_vectors)
    name_mean = name_vectors.mean(0)
    center = (points.sum(0) + _CENTER_PRIOR_ROW_COUNT * name_mean) / (len(points) + _CENTER_PRIOR_ROW_COUNT)
    points, anchors = normalize_rows(points - center), normalize_rows(name_vectors - name_mean)
    prototypes = anchors
    for _ in range(_KMEANS_STEP_COUNT):
        assignments = special.softmax(_KMEANS_SHARPNESS * points @ prototypes.T, axis=1)
        anchor_weights = _NAME_ROW_COUNT + _NAME_WEIGHT_FRACTION * assignments.sum(0)
        prototypes = normalize_rows(anchor_weights[:, None] * anchors + assignments.T @ points)
    return center, prototypes


def pool_probabilities(
    cosines: np.ndarray, probabilities: np.ndarray, labeled_mask: np.ndarray, weights: PoolWeights
) -> np.ndarray:
    """Combines the (n, class_count) `cosines` with a classifier's `probabilities` of the same shape.

    The names rank the classes outside `labeled_mask`. The labeled classes share the remaining probability in
    proportion to probabilities ** classifier_weight × exp(name_weight × cosines).
    """
    pooled = special.softmax(weights.sharpness * cosines, axis=1)
    if labeled_mask.any():
        if not labeled_mask.all():
            log_odds = _compute_unlabeled_log_odds(cosines, probabilities, labeled_mask, weights.sharpness)
            mass = special.expit(log_odds + weights.unlabeled_bias)[:, None]
            pooled[:, ~labeled_mask] *= mass / pooled[:, ~labeled_mask].sum(1, keepdims=True)
        scores = _stack_scores(cosines, probabilities)[:, labeled_mask]
        fractions = special.softmax(scores @ [weights.classifier_weight, weights.name_weight], axis=1)
        pooled[:, labeled_mask] = (1 - pooled[:, ~labeled_mask].sum(1, keepdims=True)).clip(0) * fractions
    return pooled


def fit_pool_weights(
    cosines: np.ndarray,
    held_out: np.ndarray,
    codes: np.ndarray,
    class_counts: np.ndarray,
    unknown_cosines: np.ndarray,
    unknown_probabilities: np.ndarray,
) -> PoolWeights:
    """Fits the weights on a sample of labeled rows. Without any, they keep their defaults.

    Args:
      cosines, held_out: (n, class_count), the latter the classifier's held-out probabilities.
      codes: (n,) class indices.
      class_counts: (class_count,) labels in the whole table.
      unknown_cosines, unknown_probabilities: (m, class_count), for a sample of the rows to impute.
    """
    if not len(codes):
        return PoolWeights()
    labeled_mask = class_counts > 0
    labeled_codes = (np.cumsum(labeled_mask) - 1)[codes]
    scores = _stack_scores(cosines, held_out)[:, labeled_mask]
    [sharpness] = _fit_softmax(scores[:, :, 1:], labeled_codes, [_PRIOR_SHARPNESS], [_SHARPNESS_DEVIATION])
    other_counts = class_counts[codes] - 1  # no held-out prediction can name the class of a row that has 0
    fade = _FADE_CLASS_SIZE / (_FADE_CLASS_SIZE + other_counts.mean())
    prior = [1 - fade * (1 - _FEW_SHOT_WEIGHT), fade * _FEW_SHOT_WEIGHT * sharpness]
    deviations = [_CLASSIFIER_WEIGHT_DEVIATION, _NAME_WEIGHT_DEVIATION]
    pool = _fit_softmax(scores[other_counts > 0], labeled_codes[other_counts > 0], prior, deviations)
    if labeled_mask.all() or not len(unknown_cosines):
        return PoolWeights(sharpness, *pool)
    fraction = _estimate_unlabeled_fraction(cosines, class_counts, unknown_cosines)
    log_odds = _compute_unlabeled_log_odds(unknown_cosines, unknown_probabilities, labeled_mask, sharpness)
    biases = np.linspace(-_MAX_BIAS, _MAX_BIAS, 49)
    bias = np.interp(fraction, special.expit(log_odds + biases[:, None]).mean(1), biases)
    return PoolWeights(sharpness, pool[0], pool[1], float(bias))


def _compute_unlabeled_log_odds(
    cosines: np.ndarray, probabilities: np.ndarray, labeled_mask: np.ndarray, sharpness: float
) -> np.ndarray:
    """Returns the names' (n,) log-odds of an unlabeled class, lowered where the classifier is confident."""
    unlabeled, labeled = (
        special.logsumexp(sharpness * cosines[:, mask], 1) for mask in (~labeled_mask, labeled_mask)
    )
    confidence = special.logit(probabilities.max(1).clip(0.01, 0.99))
    return unlabeled - labeled - _CONFIDENCE_WEIGHT * confidence


def _stack_scores(cosines: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Returns the (n, class_count, 2) scores that `classifier_weight` and `name_weight` multiply."""
    return np.stack([np.log(probabilities + _PROBABILITY_FLOOR), cosines], axis=2)


def _fit_softmax(
    scores: np.ndarray, codes: np.ndarray, prior: list[float], deviations: list[float]
) -> list[float]:
    """Returns the nonnegative MAP weights of (n, class_count, k) `scores`, under a normal prior."""
    true_scores = scores[np.arange(len(codes)), codes].sum(0)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, z_scores = scores @ weights, (weights - prior) / deviations
        normalizers = special.logsumexp(logits, axis=1, keepdims=True)
        gradient = np.tensordot(np.exp(logits - normalizers), scores, 2) - true_scores
        loss = normalizers.sum() - true_scores @ weights + z_scores @ z_scores / 2
        return loss, gradient + z_scores / deviations

    return optimize.minimize(compute_loss, prior, jac=True, bounds=[(0, None)] * len(prior)).x.tolist()


def _estimate_unlabeled_fraction(
    cosines: np.ndarray, class_counts: np.ndarray, unknown_cosines: np.ndarray
) -> float:
    """Estimates the fraction of the unknown rows whose class has no label.

    Rows of labeled classes are nearest to such a class at a false positive rate that the labeled rows show.
    The unknown rows' excess over that rate is a lower bound. So is the Good-Turing estimate, which holds for
    labels drawn at random.
    """
    nearest, row_count = cosines.argmax(1), len(cosines) + _PRIOR_ROW_COUNT
    positive_rate = np.mean(class_counts[unknown_cosines.argmax(1)] == 0)
    prior_false_count = _PRIOR_ROW_COUNT * (1 - _PRIOR_ACCURACY) * positive_rate
    false_rate = (np.sum(class_counts[nearest] == 0) + prior_false_count) / row_count
    excess = (positive_rate - false_rate) / (1 - false_rate)
    unseen_fraction = min((np.sum(class_counts == 1) + 1) / (class_counts.sum() + 2), positive_rate)
    return float(max(excess, unseen_fraction))
