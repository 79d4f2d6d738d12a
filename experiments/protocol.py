"""The evaluation protocol. For one seed, every method gets the same known nodes and labeled nodes."""

import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import add_dummy_feature, normalize

L2_PENALTIES = (1.0, 0.1, 0.01)  # 1 / C; the first is the untuned classifier's


def sample_known_mask(node_count: int, rate: float, seed: int) -> np.ndarray:
    """Returns a uniformly random (node_count,) mask. For one seed, a higher `rate` gives a superset."""
    return np.random.default_rng([seed, 1]).permutation(node_count) < round(rate * node_count)


def compute_hidden_r2(completed: np.ndarray, truth: np.ndarray, known_mask: np.ndarray) -> float:
    """Returns R² on the rows outside `known_mask`, where predicting the known rows' mean scores 0."""
    hidden = truth[~known_mask]
    error = np.square(completed[~known_mask] - hidden).sum(dtype=float)
    return float(1 - error / np.square(truth[known_mask].mean(axis=0) - hidden).sum(dtype=float))


def score_classifier(
    vectors: np.ndarray, labels: np.ndarray, label_rate: float, seed: int
) -> dict[str, float]:
    """Scores one-vs-rest logistic regression on the unit-norm rows of `vectors`.

    Args:
      vectors: (node_count, d) features.
      labels: (node_count,) classes.
      label_rate: the fraction of nodes to train on. The others are the test set.
      seed: selects the training nodes.

    Returns:
      `micro_f1` and `macro_f1` with C = 1, and `micro_f1_tuned` and `macro_f1_tuned` with C cross-tuned.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    order = np.random.default_rng([seed, 2]).permutation(len(classes))
    train, test = np.split(order, [round(label_rate * len(classes))])
    predictions = _predict_one_vs_rest(normalize(vectors), train, classes[train])[:, test]
    scores = _compute_f1(classes[test], predictions[0])
    tuned_scores = _compute_f1(classes[test], select_cross_tuned(predictions, classes[test]))
    return scores | {f"{name}_tuned": score for name, score in tuned_scores.items()}


def select_cross_tuned(predictions: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Gives each half of the nodes the row of `predictions` that is most accurate on the other half."""
    halves = np.array_split(np.arange(len(truth)), 2)
    best_rows = [(predictions[:, half] == truth[half]).sum(axis=1).argmax() for half in halves]
    return np.concatenate([predictions[best_rows[1], halves[0]], predictions[best_rows[0], halves[1]]])


def _compute_f1(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Computes scikit-learn's `f1_score` without its input validation, which costs more than a fit."""
    totals = np.bincount(np.concatenate([truth, predicted]))
    true_positives = np.bincount(truth[truth == predicted], minlength=len(totals))
    class_f1 = 2 * true_positives[totals > 0] / totals[totals > 0]
    return {"micro_f1": float(true_positives.sum() / len(truth)), "macro_f1": float(class_f1.mean())}


def _predict_one_vs_rest(vectors: np.ndarray, train_indices: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Predicts every node's class under each of `L2_PENALTIES`, with one product for all binary models."""
    # The intercept is the weight of a constant feature, so that it is penalized, as in LIBLINEAR.
    features = add_dummy_feature(vectors)
    train_features, train_classes = features[train_indices].astype(float), np.unique(classes)
    with sklearn.config_context(skip_parameter_validation=True):
        weights = [
            LogisticRegression(alpha=penalty, fit_intercept=False, solver="newton-cg", tol=1e-6)
            .fit(train_features, classes == positive_class)
            .coef_
            for penalty in L2_PENALTIES
            for positive_class in train_classes
        ]
    logits = np.vstack(weights).astype(features.dtype) @ features.T
    return train_classes[logits.reshape(len(L2_PENALTIES), len(train_classes), -1).argmax(axis=1)]
