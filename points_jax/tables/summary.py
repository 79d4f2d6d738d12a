"""The summary of a `TableResult`, as plain text and for a notebook."""

import textwrap
from typing import NamedTuple

import pandas as pd

from points_jax.diagnostics.report import Report
from points_jax.errors import format_option
from points_jax.tables.decisions.expected_errors import ExpectedError, compute_expected_errors
from points_jax.tables.evaluation.label_evaluation import LabelEvaluation
from points_jax.tables.formatting import format_number, format_text_table, format_value_counts
from points_jax.tables.join import JoinReport
from points_jax.tables.metrics import VERDICTS
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.suspects import SuspectScores, format_suspect_summary
from points_jax.tables.schema import Schema

VALIDITY_WARNINGS = {
    "representative": "",
    "reweighted": "The known nodes differ from the rest, so the scores are reweighted toward the rest.",
    "unvalidated": "The known nodes are too few, or too unlike the rest, to validate the imputed values.",
}
_FOREIGN_WARNING = (
    "Most of these nodes are outside the validation set's distribution. Check that their embeddings come "
    "from the same training run, with the dimensions in the same order."
)
_TABLE_LEGEND = "'off by' is the median error. A score of 1 is perfect; naive is that of one constant answer."
_MAX_EXAMPLES = 5  # constraints in one sentence
_MAX_TEXT_ROWS = 15
_MAX_HTML_ROWS = 60


class Findings(NamedTuple):
    """The attributes of a `TableResult` that its summary states, apart from those of a `NodeTable`."""

    match: JoinReport
    notes: tuple[str, ...]
    columns: pd.DataFrame
    trusted: pd.Series
    foreign: bool
    suspect_scores: SuspectScores
    label: LabelEvaluation | None


def format_summary(table: NodeTable, result: Findings) -> str:
    """Formats a result as plain text. Control characters are escaped, since names and ids come from files."""
    match, report, schema = result.match, table.model.report, table.schema
    assert report is not None
    rules = schema.constraints.format_constraints(schema.encoders)
    lines = [_format_cell_counts(table), *(match.format_lines() if match.matched_count else ())]
    errors = compute_expected_errors(table, result.columns)
    lines += [*result.notes, "", *format_column_lines(result.columns, errors, rules), ""]
    lines.append(format_overall_score(schema, report, result.columns, result.foreign))
    warnings = VALIDITY_WARNINGS[report.validity], _FOREIGN_WARNING * result.foreign
    lines += [*filter(None, warnings), format_trusted_count(result.trusted)]
    if result.suspect_scores.scored_count:
        remedy = f" {format_option('suspects')} lists them." if result.suspect_scores.suspect_count else ""
        lines.append(format_suspect_summary(result.suspect_scores, result.columns) + remedy)
    if report.sources:
        lines += ["", *map(str, report.sources)]
    if report.fusion and not table.is_out_of_sample:
        lines += ["", *report.fusion.format_lines()]
    if result.label:
        lines += ["", *result.label.format_lines()]
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)


def format_column_html(table: NodeTable, columns: pd.DataFrame, trusted: pd.Series) -> str:
    """Formats `TableResult.columns` for a notebook. The CSS classes stop MathJax from parsing `$`."""
    errors = compute_expected_errors(table, columns)
    shown = columns[["kind", "given", "verdict", "metric", "score", "naive", "note"]].rename_axis(None)
    shown.insert(3, "filled", [errors[name].imputed_count if name in errors else 0 for name in shown.index])
    shown.insert(4, "expect", [_format_error(errors[name]) if name in errors else "" for name in shown.index])
    with pd.option_context("display.max_colwidth", None):  # `to_html` escapes every name
        html = shown.to_html(na_rep="", float_format="{:z.2f}".format, max_rows=_MAX_HTML_ROWS, border=0)
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}<p>{format_trusted_count(trusted)}</p></div>'


def format_column_lines(
    columns: pd.DataFrame, errors: dict[str, ExpectedError], rules: list[str]
) -> list[str]:
    """Formats `TableResult.columns` and `TableResult.rules` as lines of the summary."""
    if len(columns) > _MAX_TEXT_ROWS:
        lines = [f"{name.title()}s: {format_value_counts(columns[name])}." for name in ("kind", "verdict")]
        if counted := [error for error in errors.values() if error.wrong_count is not None]:
            wrong_count, count = (
                sum(x.wrong_count or 0 for x in counted),
                sum(x.imputed_count for x in counted),
            )
            lines.append(f"Expect {wrong_count:,} of the {count:,} imputed classes and tags to be wrong.")
    else:
        rows = [["column", "kind", "verdict", "filled", "expect", "metric", "score", "naive"]]
        for name, row in columns.iterrows():
            kind, verdict, metric = row[["kind", "verdict", "metric"]].fillna("")
            error, scores = (
                errors.get(str(name), ExpectedError(0)),
                map(format_number, row[["score", "naive"]]),
            )
            rows.append(
                [
                    str(name)[:30],
                    kind,
                    verdict,
                    f"{error.imputed_count:,}",
                    _format_error(error),
                    metric,
                    *scores,
                ]
            )
        lines = [
            *format_text_table(rows, left_aligned_count=3),
            *[_TABLE_LEGEND] * bool(columns["score"].count()),
        ]
    notes = columns["note"][columns["note"] != ""]
    lines += [f"{name}: {note}." for name, note in notes.iloc[:_MAX_TEXT_ROWS].items()]
    if (omitted_count := len(notes) - _MAX_TEXT_ROWS) > 0:
        lines.append(f"{omitted_count:,} more columns have such notes; {format_option('report')} lists them.")
    if rules:
        rest = f"; and {len(rules) - _MAX_EXAMPLES:,} more" * (len(rules) > _MAX_EXAMPLES)
        shown = "; ".join(textwrap.shorten(rule, 100, placeholder=" …") for rule in rules[:_MAX_EXAMPLES])
        lines.append(f"Imputed values satisfy the constraints found in the known rows: {shown}{rest}.")
    return lines


def format_overall_score(schema: Schema, report: Report, columns: pd.DataFrame, is_foreign: bool) -> str:
    """Formats the R² of the imputable columns, with a verdict clipped to the range of their own verdicts."""
    if not schema.imputable:
        return "Overall: no column can be imputed."
    feature_indices = [index for _, span in schema.imputable for index in range(span.start, span.stop)]
    score, baselines, verdict = report.assess(feature_indices)
    verdict = "cannot be validated" if is_foreign else verdict
    ranks = [VERDICTS.index(name) for name in columns["verdict"] if name in VERDICTS]
    if not ranks or verdict not in VERDICTS:
        return f"Overall: {verdict}."
    verdict = VERDICTS[min(max(VERDICTS.index(verdict), min(ranks)), max(ranks))]
    comparison = ", ".join(f"{name} {format_number(baselines[name].r2)}" for name in ("ridge", "neighbors"))
    r2 = format_number(score.r2)
    return f"Overall: {verdict}. R² on held-out rows is {r2} (simpler methods: {comparison})."


def format_trusted_count(trusted: pd.Series) -> str:
    """Formats a sentence that counts the true and false values of `TableResult.trusted`."""
    line = f"Trusted rows: {trusted.sum():,} of {len(trusted):,}."
    line += " Trusted means similar to the known rows, not right."
    if untrusted_count := (~trusted).sum():
        line += f" The other {untrusted_count:,} are unlike the known rows in a filled column."
    return line


def _format_error(error: ExpectedError) -> str:
    """Formats the expected number of wrong cells, or the median error."""
    if error.wrong_count is not None:
        return f"{error.wrong_count:,} wrong"
    return "–" if error.median_error is None else f"off by {error.median_error}"


def _format_cell_counts(table: NodeTable) -> str:
    """Counts the known nodes, the observed cells of the used columns, and the imputed cells."""
    schema, known = table.schema, table.arrays.observed.any(1)
    observed_count = sum(table.cells[name].count() for name in schema.used_names)
    imputed_count = sum(len(known) - table.cells[encoder.name].count() for encoder, _ in schema.imputable)
    return (
        f"{known.sum():,} of {len(known):,} nodes have attributes. "
        f"Cells: {observed_count:,} given, {imputed_count:,} imputed."
    )
