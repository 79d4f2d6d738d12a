"""Each column's held-out scores and verdict."""

import itertools

import numpy as np
import pandas as pd

from points_jax.diagnostics.report import Report
from points_jax.tables.encoders import parsing
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder
from points_jax.tables.encoders.categorical import is_one_shot_category
from points_jax.tables.metrics import R2, VERDICTS, MetricScore
from points_jax.tables.node_table import NodeTable
from points_jax.tables.schema import Schema

_COVARIATE_SHIFT_NOTES = {
    "reweighted": "it is observed more often for some kinds of node, so its score is reweighted",
    "unvalidated": "it is observed only for nodes that are unlike those that lack it",
}
_GENERAL_FIELDS = ("kind", "given", "verdict", "r2", "error", "mean", "ridge", "neighbors", "note")
_METRIC_FIELDS = ("metric", "score", "naive", "score_error")
_MIN_IMPUTED_COUNT = 20  # for a score of their own
_MAX_SAMPLE_SIZE = 1 << 15
_MAX_EXAMPLES = 5  # ignored values in one sentence


def build_column_table(table: NodeTable, report: Report, *, is_foreign: bool) -> pd.DataFrame:
    """Builds `TableResult.columns`. With `is_foreign`, no column counts as validated."""
    rows = {}
    for encoder, span in table.schema:
        cells = table.cells[encoder.name]
        group = report.groups[span.start] if encoder.width else 0
        shift_note = _COVARIATE_SHIFT_NOTES.get(report.validities[group]) if group else None
        ignored_note = _describe_ignored(encoder.find_ignored_values(cells))
        note = "; ".join(filter(None, [encoder.note, ignored_note, shift_note]))
        scores = _get_scores(table, encoder, span, report, is_foreign)
        rows[encoder.name] = {"kind": encoder.description, "given": cells.count(), "note": note} | scores
    frame = pd.DataFrame.from_dict(rows, orient="index")
    return frame.reindex(columns=[*_GENERAL_FIELDS, *_METRIC_FIELDS, "held_out_score"]).rename_axis("column")


def is_validated(encoder: ColumnEncoder, span: slice, report: Report) -> bool:
    """Tests whether held-out rows say anything about the imputed cells of the column with features `span`."""
    return report.is_validated(np.arange(span.start, span.stop)) and not is_one_shot_category(encoder)


def build_source_table(schema: Schema, report: Report) -> pd.DataFrame:
    """Builds `TableResult.sources`."""
    pairs = itertools.product(report.sources, schema.used_names)
    rows = [(source.name, name, *source.compute_r2(schema.spans[name])) for source, name in pairs]
    return pd.DataFrame(rows, columns=["source", "column", "alone", "added"]).set_index(["source", "column"])


def _get_scores(
    table: NodeTable, encoder: ColumnEncoder, span: slice, report: Report, is_foreign: bool
) -> dict[str, object]:
    """Returns a column's verdict, with its scores unless they would mislead."""
    if not encoder.width:
        return {"verdict": "not used"}
    score, baselines, verdict = report.assess(range(span.start, span.stop))
    verdict = "cannot be validated" if is_foreign or is_one_shot_category(encoder) else verdict
    if verdict not in VERDICTS:
        return {"verdict": verdict if isinstance(encoder, ImputableEncoder) else "not filled"}
    r2_fields = score._asdict() | {name: baseline.r2 for name, baseline in baselines.items()}
    if not isinstance(encoder, ImputableEncoder):
        return {"verdict": "not filled"} | r2_fields
    metric_score = MetricScore(R2, score.r2, 0.0, score.standard_error)
    if encoder.validation_score:
        metric_score = MetricScore(*encoder.validation_score)
    held_out_score = metric_score.score
    expected_score = held_out_score + _estimate_score_shift(table, encoder, span, report)
    metric_score = metric_score._replace(score=float(np.clip(expected_score, min(held_out_score, 0), 1)))
    fields = {"verdict": metric_score.verdict, "held_out_score": held_out_score} | r2_fields
    return fields | dict(zip(_METRIC_FIELDS, metric_score, strict=True))


def _estimate_score_shift(table: NodeTable, encoder: ImputableEncoder, span: slice, report: Report) -> float:
    """Estimates how much better the imputed cells score than the validation rows, from their confidence."""
    arrays = table.arrays
    rows = np.flatnonzero(~arrays.observed[:, span.start])
    if encoder.validation_estimate is None or len(rows) < _MIN_IMPUTED_COUNT:
        return 0.0
    rows = rows[:: 1 + len(rows) // _MAX_SAMPLE_SIZE]
    errors = report.mean_squared_errors * np.square(report.column_scales)
    error_ratio = arrays.expected_error[rows].sum() / ((~arrays.observed[rows]).sum(0) @ errors + 1e-12)
    mse = np.nan_to_num(error_ratio, nan=1) * errors[span].sum()
    predictions = arrays.get_predictions(encoder, span).select_rows(rows)
    return encoder.estimate_score(predictions, np.ones(len(rows)), mse) - encoder.validation_estimate


def _describe_ignored(cells: pd.Series) -> str:
    """Describes the most frequent of a column's ignored `cells`."""
    if cells.empty:
        return ""
    counts = parsing.to_keys(cells).value_counts()
    examples = [f"{value} ({count:,}×)" for value, count in counts.iloc[:_MAX_EXAMPLES].items()]
    rest = f" and {len(counts) - _MAX_EXAMPLES:,} more" * (len(counts) > _MAX_EXAMPLES)
    return f"treated as sentinels or outliers, so returned but not used: {', '.join(examples)}{rest}"
