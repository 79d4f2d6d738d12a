"""Fits and validates the blend of the per-source models. The embedded nodes are numbered from 0 here.

A known node is a training example for every subset of its sources, since the others can be ignored.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from points_jax.diagnostics import applicability_domain
from points_jax.diagnostics.covariate_shift import MIN_SAMPLE_SIZE, CovariateShift, GroupedShifts
from points_jax.diagnostics.report import SourceAblation, SourceReport, ValidationSet
from points_jax.method import Labels
from points_jax.multi_source import blending
from points_jax.multi_source.blending import Blend, BlendWeights, SourcePrediction, SourcePredictions
from points_jax.multi_source.sources import EmbeddingSources, get_source_indices, has_sources
from points_jax.stats import imputation
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.solvers import solve_nnls

type _ColumnScores = tuple[np.ndarray, np.ndarray, np.ndarray]

_MAX_BITMASK_COUNT = 32
_MIN_SHARED_COUNT = 20  # known nodes that must have all the sources of a bitmask, for it to be fitted
_WEIGHT_PRIOR_DEVIATION = 0.3  # of a column's weights
_MAX_SUPERSET_WEIGHT = 300  # total weight of the nodes with extra sources, in estimating a bitmask's errors
_ERROR_QUANTILE = 0.9
_NORMAL_ERROR_QUANTILE = 1.645  # the same quantile of a standard normal's absolute value
_VALIDITIES = ("representative", "reweighted", "unvalidated")
_MIN_SHIFT_ROW_FRACTION = 0.1  # of the validation rows that a source must supply for its shift test to count
_SIGNIFICANT_Z_SCORE = 3.5


class SourceFit(NamedTuple):
    """The results of the default method's imputation on one source.

    Attributes:
      sampling_rate: the fraction of the source's known nodes that are in `validation`.
      r2: the held-out R², or 0 if it is not significant.
    """

    prediction: SourcePrediction
    validation: ValidationSet
    sampling_rate: float
    r2: float


class ValidationRows(NamedTuple):
    """l known nodes, with their (l, m) scaled attributes and the columns' (m,) `error_weights`."""

    node_indices: np.ndarray
    bitmasks: np.ndarray
    targets: np.ndarray
    observed_mask: np.ndarray
    error_weights: np.ndarray

    def select_with_sources(self, bitmask: int) -> "ValidationRows":
        mask = has_sources(self.bitmasks, bitmask)
        return ValidationRows._make([*(array[mask] for array in self[:-1]), self.error_weights])

    def compute_mse(self, residuals: np.ndarray) -> np.ndarray:
        """Returns the (m,) mean squares of the (l, m) `residuals` of the observed values."""
        return np.square(residuals * self.observed_mask).sum(0) / np.maximum(self.observed_mask.sum(0), 1)


class SourceEnsemble(NamedTuple):
    """The fitted `blend` and its validation.

    Attributes:
      bitmasks: (n,), those of all the embedded nodes.
      rows: the rows on which the blend was fitted and validated.
      validation_weight_indices: (l,), the index of the `BlendWeights` with which each of those is scored.
    """

    predictions: SourcePredictions
    bitmasks: np.ndarray
    blend: Blend
    imputer: imputation.Imputer
    rows: ValidationRows
    validation: ValidationSet
    validation_weight_indices: np.ndarray

    @property
    def weight_indices(self) -> np.ndarray:
        """(n,), the index of each node's `BlendWeights`."""
        return self.blend.weight_indices[self.bitmasks]


def fit_ensemble(
    fits: Sequence[SourceFit],
    bitmasks: np.ndarray,
    known_mask: np.ndarray,
    gather_attributes: Callable[[np.ndarray], MaskedMatrix],
    error_weights: np.ndarray,
    labels: Sequence[Labels],
) -> SourceEnsemble:
    """Fits the blend on a pooled sample of the sources' validation rows.

    Args:
      fits: one for each source.
      bitmasks, known_mask: (n,), each node's sources, and whether it has any attribute.
      gather_attributes: returns the scaled attributes of some nodes, on the host.
      error_weights: (m,), as in `Scaling`.
      labels: the categories among the attributes.
    """
    predictions = {index: fit.prediction for index, fit in enumerate(fits)}
    indices, baselines, shifts = _pool_validations(fits, bitmasks)
    targets, mask = map(np.asarray, gather_attributes(indices))
    observed_mask = np.broadcast_to(mask, targets.shape)
    rows = ValidationRows(indices, bitmasks[indices], targets, observed_mask, error_weights)
    blend = _fit_blend(predictions, bitmasks, rows, labels)
    held_out, _ = blend.predict(predictions, indices, blend.weight_indices[rows.bitmasks])
    weight_indices, shifts = _match_unknown_bitmasks(blend, rows.bitmasks, bitmasks[~known_mask], shifts)
    validation = ValidationSet(indices, targets, mask, baselines, np.asarray(held_out.features), shifts)
    imputer = imputation.fit_imputer(held_out.estimates, MaskedMatrix(targets, mask))
    return SourceEnsemble(predictions, bitmasks, blend, imputer, rows, validation, weight_indices)


def build_source_reports(
    ensemble: SourceEnsemble, sources: EmbeddingSources, known_mask: np.ndarray, fractions: np.ndarray
) -> tuple[SourceReport, ...]:
    """Reports each source's coverage and ablation.

    Args:
      known_mask: (n,), for all the nodes, embedded or not.
      fractions: (s,), each source's fraction of the merged variance.
    """
    return tuple(
        SourceReport(
            name=name,
            dimensions=source.points.shape[1],
            nodes=len(source.node_indices),
            known=int(np.count_nonzero(known_mask[source.node_indices])),
            only=int((ensemble.bitmasks == 1 << index).sum()),
            share=float(fractions[index]),
            ablation=_compute_source_ablation(ensemble, 1 << index),
        )
        for index, (name, source) in enumerate(sources.by_name.items())
    )


def _compute_source_ablation(ensemble: SourceEnsemble, source_bit: int) -> SourceAblation:
    """Sums the squared errors with and without a source, on the validation rows that have it."""
    blend, rows = ensemble.blend, ensemble.rows.select_with_sources(source_bit)

    def sum_errors(bitmasks: np.ndarray) -> np.ndarray:
        estimates = np.zeros_like(rows.targets)
        for bitmask in np.unique(bitmasks[bitmasks > 0]):
            weights, mask = blend.weights[blend.weight_indices[bitmask]], bitmasks == bitmask
            indices = rows.node_indices[mask]
            selected = blending.select_predictions(ensemble.predictions, weights.source_bitmask, indices)
            estimates[mask] = weights.blend_estimates(selected)
        return np.square((rows.targets - estimates) * rows.observed_mask).sum(0, np.float64)

    return SourceAblation(
        mean=sum_errors(0 * rows.bitmasks),
        alone=sum_errors(rows.bitmasks & source_bit),
        others=sum_errors(rows.bitmasks ^ source_bit),
        together=sum_errors(rows.bitmasks),
    )


def _score_source(prediction: SourcePrediction, rows: ValidationRows) -> _ColumnScores:
    """Returns, for each column, the MSE that one source removes, the MSE that remains, and the count."""
    residuals = rows.targets - prediction.select_nodes(rows.node_indices).estimates
    counts = rows.observed_mask.sum(0)
    baseline, errors = rows.compute_mse(rows.targets), rows.compute_mse(residuals)
    gains = np.maximum(baseline - errors, 0)
    # With too few values the error is taken to be the mean variance. The columns' variances sum to 1.
    return gains, np.where(counts < MIN_SAMPLE_SIZE, 1 / len(counts), errors), counts


def _fit_blend(
    predictions: SourcePredictions, bitmasks: np.ndarray, known: ValidationRows, labels: Sequence[Labels]
) -> Blend:
    """Fits weights for the most useful bitmasks, and assigns every other bitmask its best fitted subset."""
    base_rates, true_classes = [], []
    for category in labels:
        counts = np.bincount(category.codes[category.codes >= 0], minlength=category.class_count)
        base_rates.append(counts / counts.sum())
        # The only row of a class says nothing about the accuracy on the classes in the training set.
        true_classes.append(np.where(counts[category.codes] > 1, category.codes, -1))
    scores = [_score_source(predictions[bit], known.select_with_sources(1 << bit)) for bit in predictions]
    fitted_bitmasks = _select_bitmasks(bitmasks, known.bitmasks, len(predictions))
    fitted, errors = [], []
    for bitmask in fitted_bitmasks.tolist():
        rows = known.select_with_sources(bitmask)
        selected = blending.select_predictions(predictions, bitmask, rows.node_indices)
        source_scores = [scores[index] for index in get_source_indices(bitmask)]
        weights, error = _fit_weights(bitmask, selected, rows, source_scores)
        rankings = zip(*(prediction.rankings for prediction in selected), strict=True)
        class_weights = [
            blending.fit_class_weights(ranked, rates, classes[rows.node_indices], weights.source_weights)
            for ranked, rates, classes in zip(rankings, base_rates, true_classes, strict=True)
        ]
        fitted.append(weights._replace(class_weights=np.reshape(class_weights, (len(labels), len(selected)))))
        errors.append(error)
    all_bitmasks = np.arange(1 << len(predictions))[:, None]
    costs = np.where(has_sources(all_bitmasks, fitted_bitmasks), errors, np.inf)
    weight_indices = np.where(all_bitmasks == fitted_bitmasks, -1, costs).argmin(1)
    variances = [fitted[index].error_scale ** 2 for index in weight_indices[known.bitmasks]]
    scale = np.sqrt(np.mean(variances, axis=0))
    normalized = tuple(weights._replace(error_scale=weights.error_scale / scale) for weights in fitted)
    return Blend(normalized, weight_indices, tuple(base_rates))


def _select_bitmasks(bitmasks: np.ndarray, known_bitmasks: np.ndarray, source_count: int) -> np.ndarray:
    """Selects each single source, then the most frequent bitmasks, then the largest that may occur later."""
    candidates = np.arange(1, 1 << source_count)
    counts = np.bincount(bitmasks, minlength=1 << source_count)[1:]
    sizes = np.bitwise_count(candidates).astype(int)
    distinct, known_counts = np.unique(known_bitmasks, return_counts=True)
    shared_counts = known_counts @ has_sources(distinct[:, None], candidates)
    feasible_mask = (sizes == 1) | (shared_counts >= _MIN_SHARED_COUNT)
    order = np.lexsort((-sizes, -counts, sizes > 1))
    return candidates[order][feasible_mask[order]][:_MAX_BITMASK_COUNT]


def _fit_weights(
    bitmask: int, predictions: Sequence[SourcePrediction], rows: ValidationRows, scores: list[_ColumnScores]
) -> tuple[BlendWeights, float]:
    """Returns weights without class weights and with an absolute error scale, and their squared error.

    `scores` has the result of `_score_source` for each source. A column with too few values for this bitmask
    gets the error of its best single source.
    """
    gains, errors, counts = map(np.array, zip(*scores, strict=True))
    prior = np.square(gains, dtype=np.float64) + 1e-30 * (1 + counts)
    column_weights = prior / prior.sum(0)
    if len(predictions) > 1:
        estimates = np.array([prediction.estimates * rows.observed_mask for prediction in predictions])
        column_weights = _fit_column_weights(estimates, rows, column_weights)
    source_weights = column_weights * gains @ rows.error_weights + 1e-12
    zeros, best_errors = np.zeros(len(rows.error_weights), np.float32), errors.min(0)
    scale = _NORMAL_ERROR_QUANTILE * np.sqrt(best_errors) + 1e-9
    weights = BlendWeights(
        bitmask,
        column_weights.astype(np.float32),
        offset=zeros,
        source_weights=source_weights / source_weights.sum(),
        class_weights=zeros,
        error_ratio=1.0,
        error_scale=scale,
        validated_mask=counts.max(0) >= MIN_SAMPLE_SIZE,
    )
    if len(rows.node_indices) < MIN_SAMPLE_SIZE:
        return weights, float(best_errors @ rows.error_weights)

    # The absence of a source may be informative, as when a product has never been bought.
    residuals = np.where(rows.observed_mask, rows.targets - weights.blend_estimates(predictions), np.nan)
    exact_mask = rows.bitmasks == bitmask
    offset = applicability_domain.compute_shrunk_mean(residuals[exact_mask]).astype(np.float32)
    residuals = np.abs(np.nan_to_num(residuals - np.outer(exact_mask, offset)))
    row_weights = np.where(exact_mask, 1, min(1, _MAX_SUPERSET_WEIGHT / max((~exact_mask).sum(), 1)))
    cell_weights = row_weights[:, None] * rows.observed_mask + 1e-12
    sufficient_mask = rows.observed_mask.sum(0) >= MIN_SAMPLE_SIZE
    mse = np.where(sufficient_mask, np.average(np.square(residuals), 0, cell_weights), best_errors)
    quantiles = np.quantile(residuals, _ERROR_QUANTILE, 0, weights=cell_weights, method="inverted_cdf")
    scale = np.where(sufficient_mask, np.maximum(quantiles, scale / 10), scale)
    error = float(mse @ rows.error_weights)
    ratio = error / float(np.average(weights.blend_errors(predictions), weights=row_weights))
    return weights._replace(offset=offset, error_ratio=ratio, error_scale=scale), error


def _fit_column_weights(estimates: np.ndarray, rows: ValidationRows, prior: np.ndarray) -> np.ndarray:
    """Solves non-negative least squares for each column, with an L2 penalty toward the (s, m) `prior`."""
    by_column = estimates.transpose(2, 0, 1).astype(np.float64)
    mse = rows.compute_mse(rows.targets - np.einsum("sm,snm->nm", prior, estimates))
    penalty = mse / _WEIGHT_PRIOR_DEVIATION**2 + 1e-12
    rhs = np.einsum("msn,nm->ms", by_column, rows.targets) + (penalty * prior).T
    return solve_nnls(by_column @ by_column.swapaxes(1, 2), rhs, penalty).T


def _pool_validations(
    fits: Sequence[SourceFit], bitmasks: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray], GroupedShifts]:
    """Samples the known nodes uniformly, each with the baselines and the shift test of its best source."""
    min_rate, better_bitmask = min(fit.sampling_rate for fit in fits), 0
    validations, samples = [], []
    for index, fit in sorted(enumerate(fits), key=lambda item: -item[1].r2):
        rows = np.flatnonzero(bitmasks[fit.validation.node_indices] & better_bitmask == 0)
        samples.append(rows[: int(np.ceil(len(rows) * min_rate / fit.sampling_rate))])
        validations.append(fit.validation)
        better_bitmask |= 1 << index
    order = np.random.default_rng(0).permutation(sum(map(len, samples)))
    min_size = min(_MIN_SHIFT_ROW_FRACTION * len(order), max(map(len, samples)))

    def pool_rows(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([array[rows] for array, rows in zip(arrays, samples, strict=True)])[order]

    def pool_shifts(groups: np.ndarray) -> CovariateShift:
        shifts = [source.shifts.by_group[group] for source, group in zip(validations, groups, strict=True)]
        eligible = [shift for shift, rows in zip(shifts, samples, strict=True) if len(rows) >= min_size]
        worst = max(eligible, key=lambda shift: (_VALIDITIES.index(shift.validity), shift.auc))
        log_odds = pool_rows([shift.log_odds for shift in shifts])
        return worst._replace(log_odds=log_odds, weights=pool_rows([shift.weights for shift in shifts]))

    # The padding makes pooled group 0 the combination of every source's group 0.
    by_column = np.pad([validation.shifts.column_groups for validation in validations], [(0, 0), (1, 0)])
    distinct, groups = np.unique(by_column.T, axis=0, return_inverse=True)
    names = validations[0].baselines
    baselines = {name: pool_rows([source.baselines[name] for source in validations]) for name in names}
    node_indices = pool_rows([validation.node_indices for validation in validations])
    return node_indices, baselines, GroupedShifts(tuple(map(pool_shifts, distinct)), groups[1:])


def _match_unknown_bitmasks(
    blend: Blend, known_bitmasks: np.ndarray, unknown_bitmasks: np.ndarray, shifts: GroupedShifts
) -> tuple[np.ndarray, GroupedShifts]:
    """Chooses the blend weights of each validation row, so that the scores hold for the unknown nodes.

    If the two distributions of bitmasks differ significantly, rows ignore sources and are reweighted.
    """
    count, known_indices = len(blend.weights), blend.weight_indices[known_bitmasks]
    if not len(unknown_bitmasks):
        return known_indices, shifts
    known = np.bincount(known_indices, minlength=count) / len(known_bitmasks)
    unknown = np.bincount(blend.weight_indices[unknown_bitmasks], minlength=count) / len(unknown_bitmasks)
    variances = np.maximum(known * (1 - known), unknown * (1 - unknown))
    variances *= 1 / len(known_bitmasks) + 1 / len(unknown_bitmasks)
    if (np.square(known - unknown) <= _SIGNIFICANT_Z_SCORE**2 * variances).all():
        return known_indices, shifts
    fitted_bitmasks = np.array([weights.source_bitmask for weights in blend.weights])
    usable_mask = has_sources(known_bitmasks[:, None], fitted_bitmasks)
    mass = usable_mask * unknown / np.maximum(usable_mask.sum(0), 1) + 1e-9 * np.eye(count)[known_indices]
    cumulative = np.cumsum(mass, axis=1)
    draws = np.random.default_rng(0).random((len(known_bitmasks), 1)) * cumulative[:, -1:]

    def reweight_shift(shift: CovariateShift) -> CovariateShift:
        weights = shift.weights * cumulative[:, -1]
        return shift._replace(weights=weights * np.count_nonzero(weights) / (weights.sum() or 1))

    first, *others = map(reweight_shift, shifts.by_group)
    first = first._replace(validity=max(first.validity, "reweighted", key=_VALIDITIES.index))
    return (cumulative < draws).sum(1), shifts._replace(by_group=(first, *others))
