"""Blends the sources' predictions into one, with separate weights for each source bitmask.

Classes are blended by a logarithmic opinion pool, which never allocates a (nodes, classes) array: a class's
odds are its base rate times Π (a source's probability / the base rate) ^ the source's weight.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import jax
import numpy as np

from points_jax.diagnostics import error_model
from points_jax.method import NodeDiagnostics, TopKClasses
from points_jax.multi_source.sources import get_source_indices
from points_jax.runtime import ops
from points_jax.runtime.arrays import Array
from points_jax.serialization.records import StoredAs

type BaseRates = tuple[np.ndarray, ...]  # the class frequencies of each category
type BlendOutput = tuple[NodeDiagnostics, tuple[TopKClasses, ...]]

_BLOCK_SIZE = 4096
_MIN_FAMILIARITY = 0.05  # or a source of negligible weight could set the geometric mean to zero
_PROBABILITY_RATIO_OFFSET = 0.01  # a source's known nodes may lack a class
_CLASS_WEIGHT_L2_PENALTY = 10.0


class ErrorScale(NamedTuple):
    """Node i's errors are `factors[indices[i]]` times those of the validation set as a whole.

    Attributes:
      factors: (number of `BlendWeights`, m).
      held_out_indices: (n,), the same for the held-out estimates, which may ignore some sources.
    """

    factors: np.ndarray
    indices: np.ndarray
    held_out_indices: np.ndarray


class SourcePrediction(NamedTuple):
    """One source's predictions on the host, made without each node's own attributes.

    Attributes:
      row_indices: (n,), each node's row in the other fields, or −1 if it lacks this source.
      errors: (l,), the expected squared error of each row of `estimates`.
      estimates, support, familiarity, familiarity_limit: as in `NodeDiagnostics`.
    """

    row_indices: np.ndarray
    estimates: np.ndarray
    errors: np.ndarray
    support: np.ndarray
    familiarity: np.ndarray
    familiarity_limit: np.ndarray
    rankings: tuple[TopKClasses, ...]

    def select_nodes(self, node_indices: np.ndarray) -> "SourcePrediction":
        """Returns the rows of those nodes, which must have this source."""
        rows = self.row_indices[node_indices]
        return SourcePrediction(np.arange(len(rows)), *jax.tree.map(lambda array: array[rows], self[1:]))


type SourcePredictions = Mapping[int, SourcePrediction]  # by the index of the source


def select_predictions(
    predictions: SourcePredictions, bitmask: int, node_indices: np.ndarray
) -> list[SourcePrediction]:
    """Returns the predictions of the sources in `bitmask`, for nodes that have all those sources."""
    return [predictions[index].select_nodes(node_indices) for index in get_source_indices(bitmask)]


class BlendWeights(NamedTuple):
    """The blend of the s sources in one `source_bitmask`.

    Attributes:
      column_weights, offset: (s, m) and (m,), for the estimates.
      source_weights: (s,), each source's weight over all the columns.
      class_weights: (categories, s).
      error_ratio: the blend's squared error, over the geometric mean of the sources' expected errors.
      error_scale: (m,), the size of its errors relative to those of the whole validation set.
      validated_mask: (m,), whether enough known nodes had the column and any of these sources.
    """

    source_bitmask: Annotated[int, StoredAs("sources")]
    column_weights: Annotated[np.ndarray, StoredAs("weights")]
    offset: Annotated[np.ndarray, StoredAs("offset")]
    source_weights: Annotated[np.ndarray, StoredAs("shares")]
    class_weights: Annotated[np.ndarray, StoredAs("class_weights")]
    error_ratio: Annotated[float, StoredAs("error_ratio")]
    error_scale: Annotated[np.ndarray, StoredAs("spread")]
    validated_mask: Annotated[np.ndarray, StoredAs("validated")]

    def predict(self, predictions: Sequence[SourcePrediction], base_rates: BaseRates) -> BlendOutput:
        support = self.source_weights @ [prediction.support for prediction in predictions]
        features = error_model.encode_errors_as_features(self.error_ratio * self.blend_errors(predictions))
        estimates = self.blend_estimates(predictions) + self.offset
        log_distances = np.zeros((len(support), 1))  # each source has already applied its own
        familiarity = self._blend_familiarity([prediction.familiarity for prediction in predictions])
        familiarity *= self.validated_mask[: familiarity.shape[1]]
        limits = self._blend_familiarity([prediction.familiarity_limit for prediction in predictions])
        diagnostics = NodeDiagnostics(estimates, features, support, familiarity, log_distances, limits)
        rankings = zip(*(prediction.rankings for prediction in predictions), strict=True)
        return diagnostics, tuple(map(pool_classes, rankings, base_rates, self.class_weights))

    def blend_estimates(self, predictions: Sequence[SourcePrediction]) -> np.ndarray:
        """Returns the (n, m) weighted sum of the estimates, without the offset."""
        estimates = [prediction.estimates for prediction in predictions]
        return np.einsum("sm,snm->nm", self.column_weights, estimates)

    def blend_errors(self, predictions: Sequence[SourcePrediction]) -> np.ndarray:
        """Returns the (n,) weighted geometric mean of the expected errors."""
        return np.exp(self.source_weights @ np.log([prediction.errors + 1e-30 for prediction in predictions]))

    def _blend_familiarity(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """Takes a geometric mean, so that weak sources cannot offset a low value of the leading one."""
        geometric = np.exp(np.tensordot(self.source_weights, np.log(np.maximum(values, _MIN_FAMILIARITY)), 1))
        arithmetic = np.tensordot(self.source_weights, values, 1)
        return np.minimum(geometric, arithmetic)


class Blend(NamedTuple):
    """The fitted weights for all source bitmasks.

    Attributes:
      weight_indices: (2 ** sources,), each bitmask's index in `weights`: its own, or its best subset's.
    """

    weights: Annotated[tuple[BlendWeights, ...], StoredAs("recipes")]
    weight_indices: Annotated[np.ndarray, StoredAs("recipe_of_pattern")]
    base_rates: Annotated[BaseRates, StoredAs("base_rates")]

    @property
    def source_weights(self) -> np.ndarray:
        """(len(weights), sources), with 0 for a source that is not in a bitmask."""
        table = np.zeros((len(self.weights), len(self.weight_indices).bit_length() - 1))
        for row, weights in zip(table, self.weights, strict=True):
            row[get_source_indices(weights.source_bitmask)] = weights.source_weights
        return table

    @property
    def error_scales(self) -> np.ndarray:
        """(len(weights), m)."""
        return np.array([weights.error_scale for weights in self.weights])

    def predict(
        self, predictions: SourcePredictions, node_indices: np.ndarray, weight_indices: np.ndarray
    ) -> BlendOutput:
        """Blends the `predictions` for node `node_indices[i]` with `weights[weight_indices[i]]`."""
        widths = [prediction.familiarity.shape[1] for prediction in predictions.values()]
        widths += [len(weights.offset) for weights in self.weights if not weights.validated_mask.all()]
        predictions = dict(predictions)
        for source, prediction in predictions.items():
            familiarity = np.broadcast_to(prediction.familiarity, (len(prediction.errors), max(widths)))
            predictions[source] = prediction._replace(familiarity=familiarity)
        output = None
        for index in np.unique(weight_indices):
            weights, rows = self.weights[index], np.flatnonzero(weight_indices == index)
            for block in np.array_split(rows, -(-len(rows) // _BLOCK_SIZE)):
                selected = select_predictions(predictions, weights.source_bitmask, node_indices[block])
                blended = weights.predict(selected, self.base_rates)
                output = output or _allocate_like(blended, len(node_indices))
                ops.scatter_rows(output, block, blended)
        assert output is not None
        return output


def _allocate_like(template: BlendOutput, row_count: int) -> BlendOutput:
    """Allocates `row_count` rows like those of each array of `template`, with floats in float32."""

    def allocate_array(array: np.ndarray) -> np.ndarray:
        return np.zeros((row_count, *array.shape[1:]), np.float32 if array.dtype.kind == "f" else array.dtype)

    return jax.tree.map(allocate_array, template)


class _CandidateClasses(NamedTuple):
    """The (n, c) `classes` that any source ranks for each node, padded with −1.

    The other fields have one more column, for all the unranked classes together.

    Attributes:
      rates: (n, c + 1), the base rates.
      log_ratios: (n, c + 1, s), log(probability / base rate), less that of the source's unranked classes.
    """

    classes: np.ndarray
    rates: np.ndarray
    log_ratios: np.ndarray

    def compute_probabilities(self, weights: np.ndarray) -> np.ndarray:
        logits = self.log_ratios @ weights
        odds = self.rates * np.exp(logits - logits.max(1, keepdims=True))
        return odds / odds.sum(1, keepdims=True)


def pool_classes(rankings: Sequence[TopKClasses], base_rates: np.ndarray, weights: np.ndarray) -> TopKClasses:
    """Pools the (n, k) `rankings` of s sources, with (s,) `weights`, into one (n, k) ranking."""
    if len(rankings) == 1:
        return rankings[0]
    candidates = _find_candidates(rankings, base_rates)
    probabilities = candidates.compute_probabilities(weights)[:, :-1]
    best = np.argsort(-probabilities, axis=1)[:, : rankings[0].classes.shape[1]]
    unseen = np.average([ranking.unseen_probability for ranking in rankings], 0, weights + 1e-9)
    classes = np.take_along_axis(candidates.classes, best, 1)
    return TopKClasses(classes, np.take_along_axis(probabilities, best, 1), unseen)


def fit_class_weights(
    rankings: Sequence[TopKClasses], base_rates: np.ndarray, true_classes: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Returns (s,) weights near `prior` that minimize the log loss of the rows with `true_classes` ≥ 0."""
    from scipy import optimize  # slow to import, and unused without categories

    if len(rankings) == 1:
        return prior
    labeled_mask = true_classes >= 0
    candidates = jax.tree.map(lambda array: array[labeled_mask], _find_candidates(rankings, base_rates))
    true_mask = candidates.classes == true_classes[labeled_mask, None]
    true_mask = np.column_stack([true_mask, ~true_mask.any(1)])

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities, deviation = candidates.compute_probabilities(weights), weights - prior
        gradient = np.tensordot(probabilities - true_mask, candidates.log_ratios, 2)
        log_likelihood = np.log(probabilities[true_mask] + 1e-300).sum()
        loss = _CLASS_WEIGHT_L2_PENALTY * deviation @ deviation - log_likelihood
        return loss, gradient + 2 * _CLASS_WEIGHT_L2_PENALTY * deviation

    return optimize.minimize(compute_loss, prior, jac=True, method="L-BFGS-B", bounds=[(0, 2)] * len(prior)).x


def _find_candidates(rankings: Sequence[TopKClasses], base_rates: np.ndarray) -> _CandidateClasses:
    """Takes the union of each node's ranked classes."""
    ranked = np.hstack([ranking.classes for ranking in rankings])
    rows, order = np.arange(len(ranked))[:, None], np.argsort(ranked, axis=1)
    # Every occurrence of a class maps to the column of its first occurrence in sorted order.
    first_mask = np.diff(ranked[rows, order], axis=1, prepend=-2) != 0
    column_indices = np.empty_like(order)
    column_indices[rows, order] = np.maximum.accumulate(first_mask * np.arange(ranked.shape[1]), axis=1)
    classes = np.where(first_mask, ranked[rows, order], -1)
    log_ratios = np.zeros((len(ranked), ranked.shape[1] + 1, len(rankings)), np.float32)
    for source, columns in enumerate(np.split(column_indices, len(rankings), axis=1)):
        probabilities = rankings[source].probabilities
        rates = _gather_rates(rankings[source].classes, base_rates)
        unranked = np.maximum(1 - probabilities.sum(1, keepdims=True), 0) / (rates[:, -1:] + 1e-6)
        ratios = probabilities / (rates[:, :-1] + 1e-12) + _PROBABILITY_RATIO_OFFSET
        unranked_ratios = np.minimum(unranked, 1) + _PROBABILITY_RATIO_OFFSET
        log_ratios[rows, columns, source] = np.log(ratios / unranked_ratios)
    return _CandidateClasses(classes, _gather_rates(classes, base_rates), log_ratios)


def _gather_rates(classes: Array, base_rates: np.ndarray) -> np.ndarray:
    """Looks up the base rates of `classes`, and appends a column for all other classes."""
    rates = np.where(classes < 0, 0, base_rates[classes])
    remainder = 1 - rates.sum(1)
    return np.column_stack([rates, np.where(remainder > 1e-9, remainder, 0)])
