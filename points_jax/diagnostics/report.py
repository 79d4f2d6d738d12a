"""The report: held-out scores of the method and of simple baselines, overall, by column and by source."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import jax
import numpy as np

from points_jax.diagnostics.covariate_shift import GroupedShifts
from points_jax.diagnostics.error_model import ErrorModel, fit_error_model
from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.serialization.records import StoredAs

BASELINES = ("mean", "ridge", "neighbors")
_METHOD_INDEX, _MEAN_INDEX = 0, 1  # along the predictor axis, which has the method and then `BASELINES`
_BATCH_COUNT = 40  # errors are summed by batch of rows, so any set of columns has a standard error
_MIN_STRONG_R2 = 0.3
_MIN_WEAK_R2 = 0.01
_MIN_OBSERVED_COUNT = 5
_MAX_SELECTION_R2 = 0.1
_MAX_DISPLAYED_COLUMNS = 20
_VALIDITY_MESSAGES = {
    "representative": "The known nodes resemble the others",
    "reweighted": "The known nodes differ from the others, so the scores are weighted towards those",
    "unvalidated": "The known nodes differ so much from the others that these scores do not carry over",
}


class Score(NamedTuple):
    """R² relative to predicting the mean of the known rows, and its standard error."""

    r2: float
    standard_error: float

    def __str__(self) -> str:
        return f"{self.r2:6.3f} ± {self.standard_error:.3f}"


class Assessment(NamedTuple):
    """The method's score, the baselines' scores on the same rows, and a one-phrase summary."""

    score: Score
    baselines: dict[str, Score]
    verdict: str


class SourceAblation(NamedTuple):
    """Each column's sum of squared errors, (m,), over the validation rows that have one source.

    The predictors are the `mean`, that source `alone`, a row's `others`, and all its sources `together`.
    """

    mean: Annotated[np.ndarray, StoredAs("errors_of_mean")]
    alone: Annotated[np.ndarray, StoredAs("errors_alone")]
    others: Annotated[np.ndarray, StoredAs("errors_of_others")]
    together: Annotated[np.ndarray, StoredAs("errors_together")]


class SourceReport(NamedTuple):
    """The coverage and the contribution of one embedding source.

    Attributes:
      nodes: the number of nodes that have it.
      known, only: the number of those that have attributes, and that have no other source.
      share: its fraction of the merged embeddings' variance.
      ablation: the held-out errors with and without it.
    """

    name: Annotated[str, StoredAs("name")]
    dimensions: Annotated[int, StoredAs("dimensions")]
    nodes: Annotated[int, StoredAs("nodes")]
    known: Annotated[int, StoredAs("known")]
    only: Annotated[int, StoredAs("only")]
    share: Annotated[float, StoredAs("share")]
    ablation: Annotated[SourceAblation, StoredAs()]

    def compute_r2(self, columns: Sequence[int] | np.ndarray | slice = slice(None)) -> tuple[float, float]:
        """Returns the R² of `columns` from this source alone, and the R² that it adds to the others."""
        mean, alone, others, together = (errors[columns].sum() for errors in self.ablation)
        return (float(1 - alone / mean), float((others - together) / mean)) if mean else (np.nan, np.nan)

    def __str__(self) -> str:
        alone, added = self.compute_r2()
        suffix = "" if self.share else " It shows no signal, so it is left out of the fused vectors."
        return (
            f"Source {self.name!r} covers {self.nodes:,} nodes, {self.known:,} of them known. "
            f"Alone its R² is {alone:z.2f}, and it adds {added:z.2f} to the others.{suffix}"
        )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Held-out scores of n validation rows and m columns. `print(report)` shows them as a table.

    Attributes:
      validities: `validity`, and then the same for each group of columns with its own missing-value pattern.
      shift_auc: the AUC of a classifier that separates known from unknown nodes; 0.5 means no shift.
      rows: (n,), the indices of the known nodes that were scored.
      importance_weights: (len(validities), n), their weights for each group.
      groups: (m,), each column's index into `validities`.
      recall: the lowest recall of the approximate neighbor graphs, or None if all were exact.
      squared_errors: (predictors, batches, m), in units of `column_scales`, summed over each batch of rows.
      column_scales: (m,), the standardized columns' units.
      observed_counts: (m,), the number of scored cells.
      selection_r2: (m,), the squared correlation of each column with the log-odds of being known.
      fusion: the default method's fusion weights.
      sources: each source's coverage and contribution, if there are several.
    """

    validities: Annotated[tuple[str, ...], StoredAs("validities")]
    shift_auc: Annotated[float, StoredAs("shift_auc")]
    rows: Annotated[np.ndarray, StoredAs("nodes")]
    importance_weights: Annotated[np.ndarray, StoredAs("importance_weights")]
    groups: Annotated[np.ndarray, StoredAs("groups")]
    recall: Annotated[float | None, StoredAs("recall")]
    squared_errors: Annotated[np.ndarray, StoredAs("errors")]
    column_scales: Annotated[np.ndarray, StoredAs("scale")]
    observed_counts: Annotated[np.ndarray, StoredAs("counts")]
    selection_r2: Annotated[np.ndarray, StoredAs("selection")]
    fusion: Annotated[FusionReport | None, StoredAs("fusion", flag="has_fusion")] = None
    sources: Annotated[tuple[SourceReport, ...], StoredAs("sources")] = ()

    @property
    def validity(self) -> str:
        """Whether the known nodes are "representative" of the unknown ones.

        If not, the scores are "reweighted" by importance, or "unvalidated" where the overlap is too small.
        """
        return self.validities[0]

    @property
    def weights(self) -> np.ndarray:
        """(n,), the importance weights of `rows`, with mean 1."""
        return self.importance_weights[0]

    @property
    def mean_squared_errors(self) -> np.ndarray:
        """(m,), the method's, in units of `column_scales`."""
        return self.squared_errors[_METHOD_INDEX].sum(0) / max(len(self.rows), 1)

    @functools.cached_property
    def overall(self) -> Assessment:
        return self.assess(np.arange(len(self.column_scales)))

    @functools.cached_property
    def columns(self) -> list[Assessment]:
        return [self.assess([column]) for column in range(len(self.column_scales))]

    @property
    def r2(self) -> float:
        return self.overall.score.r2

    def is_validated(self, columns: Sequence[int] | np.ndarray) -> bool:
        """Tests whether the scores of these column indices hold for nodes in the applicability domain."""
        scales = self.column_scales[columns] / (self.column_scales[columns].max() or 1)
        variances = self.squared_errors[_MEAN_INDEX][:, columns].sum(0) * np.square(scales)
        unvalidated_mask = np.array([False, *(validity == "unvalidated" for validity in self.validities[1:])])
        selection_r2 = np.maximum(self.selection_r2[columns], unvalidated_mask[self.groups[columns]])
        is_unbiased = variances @ selection_r2 <= _MAX_SELECTION_R2 * variances.sum()
        return bool(
            is_unbiased
            and self.validity != "unvalidated"
            and self.observed_counts[columns].max() >= _MIN_OBSERVED_COUNT
        )

    def assess(self, columns: Sequence[int] | np.ndarray) -> Assessment:
        """Scores a set of columns together, each weighted by its variance in the user's units.

        Args:
          columns: column indices, at least one.
        """
        columns = np.asarray(columns)
        scales = self.column_scales[columns]
        if not scales.any():
            verdict = "constant" if self.observed_counts[columns].max() > 1 else "cannot be validated"
            return Assessment(Score(0.0, 0.0), dict.fromkeys(BASELINES, Score(0.0, 0.0)), verdict)
        errors = self.squared_errors[:, :, columns] @ np.square(scales / scales.max())
        score, *baselines = _compute_r2_scores(errors)
        if not self.is_validated(columns):
            verdict = "cannot be validated"
        elif score.r2 < max(2 * score.standard_error, _MIN_WEAK_R2):
            verdict = "no better than the average"
        else:
            verdict = "well predicted" if score.r2 >= _MIN_STRONG_R2 else "weakly predicted"
        return Assessment(score, dict(zip(BASELINES, baselines, strict=True)), verdict)

    def _format_table(self, score_header: str) -> list[list[str]]:
        """Formats a header, the overall assessment and those of the first columns as rows of cells."""
        column_count = min(len(self.column_scales), _MAX_DISPLAYED_COLUMNS)
        assessments = {"all": self.overall} | {str(j): self.assess([j]) for j in range(column_count)}
        return [["column", score_header, *BASELINES, "verdict"]] + [
            [name, *map(str, [score, *baselines.values()]), verdict]
            for name, (score, baselines, verdict) in assessments.items()
        ]

    def _repr_html_(self) -> str:
        rows = ("".join(f"<td>{cell}</td>" for cell in row) for row in self._format_table("held-out R²"))
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def __repr__(self) -> str:
        lines = [f"Held-out R² on {len(self.rows):,} known nodes, ± its standard error"]
        for name, *scores, verdict in self._format_table("ours"):
            lines.append(f"{name:8}{''.join(score.rjust(16) for score in scores)}  {verdict}")
        if (omitted_count := len(self.column_scales) - _MAX_DISPLAYED_COLUMNS) > 0:
            lines.append(f"… and {omitted_count:,} more in `report.columns`")
        lines.append(f"{_VALIDITY_MESSAGES[self.validity]} (AUC {self.shift_auc:.2f}).")
        if self.recall is not None:
            lines.append(f"Neighbours were approximate, with a measured recall of {self.recall:.1%}.")
        lines += map(str, self.sources)
        return "\n".join(lines + (self.fusion.format_lines() if self.fusion else []))


def _compute_r2_scores(errors: np.ndarray) -> list[Score]:
    """Computes each predictor's R² and its standard error from (predictors, batches) squared `errors`."""
    batch_count = errors.shape[1]
    total = max(errors[_MEAN_INDEX].sum(), 1e-300)
    ratios = errors.sum(1) / total
    # Neighbors predict each other, so their errors are correlated in pairs, which doubles the variance.
    variances = 2 * np.square(errors - ratios[:, None] * errors[_MEAN_INDEX]).sum(1)
    standard_errors = np.sqrt(variances * batch_count / max(batch_count - 1, 1)) / total
    return list(map(Score, (1 - ratios).tolist(), standard_errors.tolist()))


class ValidationSet(NamedTuple):
    """A sample of n known nodes, each predicted without its own attributes.

    Attributes:
      node_indices: (n,).
      targets: (n, m), their standardized attributes.
      observed_mask: (n, m) or (n, 1) bool.
      baselines: the (n, m) predictions of each of `BASELINES`.
      features: (n, f), the inputs of the error model.
      shifts: the covariate shift from them to the unknown nodes.
    """

    node_indices: np.ndarray
    targets: np.ndarray
    observed_mask: np.ndarray
    baselines: dict[str, np.ndarray]
    features: np.ndarray
    shifts: GroupedShifts

    def reweight_rows(self, start: int, weights: np.ndarray) -> "ValidationSet":
        """Gives the rows from index `start` on these relative `weights`, and drops those beyond them."""
        arrays = jax.tree.map(lambda array: array[: start + len(weights)], self[:-1])
        return ValidationSet._make([*arrays, self.shifts.append_rows(weights, start)])


def evaluate_predictions(
    validation: ValidationSet,
    predictions: np.ndarray,
    column_scales: np.ndarray,
    column_weights: np.ndarray,
    recall: float | None,
) -> tuple[Report, ErrorModel]:
    """Scores a method's held-out predictions, and fits its error model.

    Args:
      validation: the n validation rows.
      predictions: (n, m), standardized like `validation.targets`.
      column_scales: (m,), the standardized columns' units.
      column_weights: (m,), the weight of each column's squared error in the error model.
      recall: the lowest recall of the approximate neighbor graphs, or None if all were exact.

    Returns:
      The report, without `fusion` and `sources`, and the error model.
    """
    shifts = validation.shifts
    residuals = validation.targets - np.stack([predictions, *(validation.baselines[x] for x in BASELINES)])
    errors = np.square(residuals)
    observed_mask = np.broadcast_to(validation.observed_mask, predictions.shape)
    counts = np.maximum(observed_mask.sum(0), 1)
    importance_weights = np.array([shift.weights for shift in shifts.by_group], np.float32)
    cell_weights = observed_mask * importance_weights[shifts.column_groups].T * len(predictions) / counts
    weighted_errors = errors * cell_weights.astype(np.float32)
    batch_count = min(_BATCH_COUNT, len(predictions))
    batch_errors = [weighted_errors[:, start::batch_count].sum(1) for start in range(batch_count)]
    report = Report(
        validities=tuple(shift.validity for shift in shifts.by_group),
        shift_auc=shifts.by_group[0].auc,
        rows=validation.node_indices,
        importance_weights=importance_weights.astype(np.float64),
        groups=shifts.column_groups,
        recall=recall,
        squared_errors=np.stack(batch_errors, 1).astype(np.float64),
        column_scales=column_scales,
        observed_counts=observed_mask.sum(0),
        selection_r2=_compute_selection_r2(residuals[_MEAN_INDEX] * observed_mask, observed_mask, shifts),
    )
    baseline_mse = float((errors[_MEAN_INDEX] * observed_mask).sum(0) / counts @ column_weights)
    cell_errors = errors[_METHOD_INDEX] * column_weights
    weights = shifts.by_group[0].weights
    return report, fit_error_model(validation.features, cell_errors, observed_mask, weights, baseline_mse)


def _compute_selection_r2(values: np.ndarray, observed_mask: np.ndarray, shifts: GroupedShifts) -> np.ndarray:
    """Computes each centered column's squared correlation with the log-odds of being known."""
    # If it is high, the column may be missing not at random, which no importance weights can correct.
    log_odds = np.array([shift.log_odds for shift in shifts.by_group], np.float32)
    log_odds = log_odds[shifts.column_groups].T * observed_mask
    log_odds -= observed_mask * log_odds.sum(0) / np.maximum(observed_mask.sum(0), 1)
    covariances = (log_odds * values).sum(0)
    return np.square(covariances) / (np.square(log_odds).sum(0) * np.square(values).sum(0) + 1e-30)
