"""The classifier of one category: five scores for each candidate class, combined by logarithmic pooling.

No score depends on the node's own label.
"""

from typing import Annotated, NamedTuple, Self

import numpy as np

from points_jax.auto.graph import Views
from points_jax.method import TopKClasses
from points_jax.runtime import ops
from points_jax.runtime.arrays import Array, get_namespace, pytree, static_field
from points_jax.serialization.records import StoredAs
from points_jax.stats import glm
from points_jax.stats.discriminant import Discriminant, is_one_shot

SCORE_COUNT = 5  # the estimate, the kernel's, a cosine in each of two views, and the class's size
_POOL_L2_PENALTY = 0.15  # toward the prior weights
_FEW_SHOT_WEIGHTS = np.array([0, 0, 0, 8, 0])  # the cosine in the smoothed view alone
_FEW_SHOT_CLASS_SIZE = 4  # with this many other rows in a row's class, the prior is halfway to those weights
_UNLISTED_PRIOR = 0.1
_UNLISTED_L2_PENALTY = 3.0
_MASKED_LOGIT = -1e4


class CandidateClasses(NamedTuple):
    """Each node's (n, k) top `classes`, padded with −1, and their (n, k, `SCORE_COUNT`) `scores`."""

    classes: Array
    scores: Array


@pytree
class ClassScorer:
    """`class_counts` are the rows of each class among those that the discriminants were fitted on."""

    class_counts: Annotated[Array, StoredAs("counts")]
    plain: Annotated[Discriminant, StoredAs("embeddings")]
    smoothed: Annotated[Discriminant, StoredAs("smoothed_embeddings")]
    candidate_count: Annotated[int, StoredAs("places")] = static_field(32)
    estimate_floor: Annotated[float, StoredAs("estimate_floor")] = static_field(0.01)
    kernel_floor: Annotated[float, StoredAs("kernel_floor")] = static_field(0.03)

    def __call__(
        self,
        views: Views,
        true_class: Array,
        estimate: Array,
        kernel: Array | None,
        held_out_cosines: Array | None,
    ) -> CandidateClasses:
        """Selects and scores each node's candidates.

        Args:
          true_class: (n,), that in the fit, or −1.
          estimate, kernel: (n, classes) fractions.
          held_out_cosines: (n, 2, classes), to replace the leave-one-out cosines of nodes in the fit.
        """
        xp, class_count = get_namespace(estimate), len(self.class_counts)
        is_true = true_class[:, None] == xp.arange(class_count, dtype=true_class.dtype)[None]
        other_counts = self.class_counts[None] - is_true.astype(estimate.dtype)
        plain = self.plain.compute_cosines(views["points"], true_class, self.class_counts)
        smoothed = self.smoothed.compute_cosines(views["smoothed"], true_class, self.class_counts)
        if held_out_cosines is not None:
            plain = xp.where(true_class[:, None] < 0, plain, held_out_cosines[:, 0])
            smoothed = xp.where(true_class[:, None] < 0, smoothed, held_out_cosines[:, 1])
        priority = xp.where(other_counts > 0, estimate + (plain + smoothed) / 4, -xp.inf)
        classes = ops.top_k(priority, min(self.candidate_count, class_count))[1]

        def select_candidates(table: Array) -> Array:
            return xp.take_along_axis(table, classes, axis=1)

        def compute_logs(fractions: Array, floor: float) -> Array:
            return xp.log(xp.maximum(select_candidates(fractions), 0) + floor)

        log_estimate, counts = compute_logs(estimate, self.estimate_floor), select_candidates(other_counts)
        log_kernel = 0 * log_estimate if kernel is None else compute_logs(kernel, self.kernel_floor)
        cosines = map(select_candidates, (plain, smoothed))
        scores = [log_estimate, log_kernel, *cosines, xp.log(xp.maximum(counts, 1))]
        return CandidateClasses(xp.where(counts > 0, classes, -1), xp.stack(scores, axis=2))


class LogPool(NamedTuple):
    """A softmax over the weighted scores, and a logistic model of whether the true class is unlisted.

    Attributes:
      weights: (`SCORE_COUNT`,).
      unlisted_coefficients: slopes on the top log probability and the top class's scores, and the intercept.
      unseen_fraction: the part of that probability that is for classes without a label.
    """

    weights: Annotated[Array, StoredAs("weights")]
    unlisted_coefficients: Annotated[Array, StoredAs("unlisted")]
    unseen_fraction: Annotated[Array, StoredAs("unseen")]

    @classmethod
    def make_initial(cls) -> Self:
        weights = np.eye(SCORE_COUNT, dtype=np.float32)[0]
        return cls(weights, np.zeros(SCORE_COUNT + 2, np.float32), np.zeros((), np.float32))

    def __call__(self, candidates: CandidateClasses, class_count: int) -> TopKClasses:
        xp, coefficients = get_namespace(candidates.scores), self.unlisted_coefficients
        probabilities = xp.exp(_compute_log_softmax(candidates, self.weights))
        features = _compute_top_features(candidates, probabilities)
        unlisted = 1 / (1 + xp.exp(-features @ coefficients[:-1] - coefficients[-1]))
        unseen = unlisted * self.unseen_fraction
        if candidates.classes.shape[1] < class_count:
            probabilities *= ((1 - unlisted) / xp.maximum(1 - unseen, 1e-6))[:, None]
        return TopKClasses(candidates.classes, xp.where(candidates.classes < 0, 0, probabilities), unseen)


def fit_log_pool(
    candidates: CandidateClasses,
    true_class: np.ndarray,
    is_singleton: np.ndarray,
    class_counts: np.ndarray,
    sample_weights: np.ndarray,
) -> LogPool:
    """Minimizes the log loss on n held-out rows.

    Args:
      is_singleton: (n,) bool, the rows whose class had no row left when they were held out.
      class_counts: the labeled rows of each class.
    """
    from scipy import optimize  # slow to import, and plain arrays have no categories

    if is_one_shot(class_counts):  # the singletons are by design, and no evidence of classes without a label
        sample_weights = sample_weights * ~is_singleton
    is_true, prior = np.asarray(candidates.classes == true_class[:, None]), _compute_pool_prior(class_counts)
    is_listed = is_true.any(1)
    listed = CandidateClasses(candidates.classes[is_listed], candidates.scores[is_listed].astype(np.float64))
    targets, row_weights = is_true[is_listed], sample_weights[is_listed, None]

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs, deviation = _compute_log_softmax(listed, weights), weights - prior
        gradient = np.tensordot(row_weights * (np.exp(logs) - targets), listed.scores, 2)
        loss = _POOL_L2_PENALTY * deviation @ deviation - (row_weights * logs)[targets].sum()
        return loss, gradient + 2 * _POOL_L2_PENALTY * deviation

    # Without the row, its own class is one smaller: a negative weight on the size would exploit that.
    bounds = [(0, None)] * SCORE_COUNT
    weights = optimize.minimize(compute_loss, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
    features = _compute_top_features(candidates, np.exp(_compute_log_softmax(candidates, weights)))
    mean = features.mean(0, keepdims=True) if len(features) else np.zeros((1, SCORE_COUNT + 1))
    # One row with the prior outcome keeps the fit finite. Singletons show how often a class is new.
    features, is_unlisted = np.vstack([features, mean, mean]), np.append(~is_listed, [0, 1])
    rows = features, is_unlisted, np.append(sample_weights, [1 - _UNLISTED_PRIOR, _UNLISTED_PRIOR])
    slopes, intercept = glm.fit_glm(*rows, family="binomial", penalty=_UNLISTED_L2_PENALTY)
    unseen_fraction = sample_weights @ is_singleton / max(sample_weights @ ~is_listed, 1e-9)
    arrays = weights, np.append(slopes, intercept), unseen_fraction
    return LogPool._make(np.asarray(x, np.float32) for x in arrays)


def _compute_pool_prior(class_counts: np.ndarray) -> np.ndarray:
    """Favors the estimate for large classes, and the class means for those too small to fit a regression."""
    other_count = class_counts @ (class_counts - 1) / max(class_counts.sum(), 1)
    estimate_weight = other_count**2 / (other_count**2 + _FEW_SHOT_CLASS_SIZE**2)
    return estimate_weight * LogPool.make_initial().weights + (1 - estimate_weight) * _FEW_SHOT_WEIGHTS


def _compute_log_softmax(candidates: CandidateClasses, weights: Array) -> Array:
    xp = get_namespace(candidates.scores)
    logits = xp.where(candidates.classes < 0, _MASKED_LOGIT, candidates.scores @ weights)
    logits -= logits.max(1, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))


def _compute_top_features(candidates: CandidateClasses, probabilities: Array) -> Array:
    xp = get_namespace(candidates.scores)
    top_scores = xp.take_along_axis(candidates.scores, probabilities.argmax(1)[:, None, None], axis=1)[:, 0]
    return xp.concatenate([xp.log(probabilities.max(1, keepdims=True)), top_scores], axis=1)
