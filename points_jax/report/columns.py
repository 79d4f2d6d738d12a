"""A card for each column: how many cells were imputed, how wrong they are, what to do, and the evidence."""

from typing import Any

import pandas as pd

from points_jax.report import decisions, plots
from points_jax.report.context import RunContext
from points_jax.report.markup import Markup, join_markup, make_overflow, make_tag
from points_jax.tables.decisions.expected_errors import ExpectedError
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import DiscreteEncoder
from points_jax.tables.evaluation.learning_curve import LearningCurve, compute_learning_curves
from points_jax.tables.formatting import format_number, format_value_counts
from points_jax.tables.metrics import R2, VERDICTS
from points_jax.tables.result import TableResult

MAX_PLOTTED_COLUMNS = 500
_MAX_EXPANDED_CARDS, _MAX_VISIBLE_CARDS = 8, 20
_MAX_GOOD_ERROR_RATE = 0.05  # above it, a column is not shown in green
# A CSS class and the advice for each verdict. Classes and tags that have a score get advice by precision.
_ADVICE = {
    "well predicted": ("weak", "Use them as estimates, not as facts."),
    "weakly predicted": ("weak", "Do not rely on single values."),
    "no better than the average": ("poor", "Do not use them: one constant answer is as good."),
    "cannot be validated": ("poor", "Their errors cannot be measured. Label more rows at random."),
    "constant": ("plain", "All given values are equal, and so are the filled ones."),
    "not filled": ("plain", "Text is never generated. Its topics enter the fusion."),
    "not used": ("plain", "It is copied unchanged."),
}


def render_columns(result: TableResult, errors: dict[str, ExpectedError], context: RunContext) -> Markup:
    """Renders the choice of precision and the cards. A wide table gets a summary and collapsed cards."""
    table, curves, cards = result.columns, compute_learning_curves(result), []
    is_wide = len(table) > _MAX_VISIBLE_CARDS
    for index, (encoder, row) in enumerate(
        zip(result.schema.encoders, table.to_dict("records"), strict=True)
    ):
        error = errors.get(encoder.name, ExpectedError(0))
        advice, tables = (
            _render_decisions(result, encoder, row, error) if index < _MAX_VISIBLE_CARDS else ("", [])
        )
        figures = []
        if isinstance(encoder, ImputableEncoder) and pd.notna(row["score"]) and index < MAX_PLOTTED_COLUMNS:
            figures = plots.plot_predictions(result, encoder, result.schema.spans[encoder.name])
            if encoder.name in curves:
                figures.append(plots.plot_learning_curve(curves[encoder.name], row["metric"]))
        content = [
            _render_headline(encoder.name, row, error, advice),
            make_tag("div", *tables, class_="decisions"),
            _render_score(encoder, row),
            make_tag("div", *figures, class_="plots"),
        ]
        is_expanded = index < (1 if is_wide else _MAX_EXPANDED_CARDS)
        style = f"column {_select_style(row, error)}"
        cards.append(make_tag("details", *content, class_=style, **({"open": ""} if is_expanded else {})))
    has_choice = any(error.wrong_count is not None for error in errors.values())
    return join_markup(
        make_tag("p", _summarize_verdicts(table, curves)) if is_wide else "",
        decisions.render_precision_picker(context) if has_choice else "",
        *cards[:_MAX_VISIBLE_CARDS],
        make_overflow(len(cards) - _MAX_VISIBLE_CARDS, *cards[_MAX_VISIBLE_CARDS:]),
    )


def _summarize_verdicts(table: pd.DataFrame, curves: dict[str, LearningCurve]) -> str:
    """Counts the verdicts, and the columns whose learning curve still rises."""
    scored_names = table.index[table["score"].notna()]
    rising_count = sum(bool(curves[name].is_improving) for name in scored_names if name in curves)
    text = f"In all: {format_value_counts(table['verdict'])}."
    text += f" More labels would help {rising_count:,} of them." * bool(curves)
    text += f" The first {_MAX_VISIBLE_CARDS} have estimates and counts to accept."
    return text + f" The first {MAX_PLOTTED_COLUMNS} have plots." * (len(table) > MAX_PLOTTED_COLUMNS)


def _select_style(row: dict[str, Any], error: ExpectedError) -> str:
    """Returns the CSS class of a card, given its `row` of `TableResult.columns`."""
    if not error.imputed_count:
        return "plain"
    is_accurate = (
        error.wrong_count is not None and error.wrong_count <= _MAX_GOOD_ERROR_RATE * error.imputed_count
    )
    return "good" if is_accurate and row["verdict"] == VERDICTS[-1] else _ADVICE[row["verdict"]][0]


def _render_decisions(
    result: TableResult, encoder: ColumnEncoder, row: dict[str, Any], error: ExpectedError
) -> tuple[str, list[Markup]]:
    """Renders the advice by precision, if the column has any, and its tables of acceptance and estimates."""
    if not error.imputed_count or pd.isna(row["score"]):
        return "", []
    estimates = decisions.render_estimates(result, encoder)
    if (
        not isinstance(encoder, DiscreteEncoder)
        or encoder.error_bins is None
        or row["verdict"] == VERDICTS[0]
    ):
        return "", [estimates]
    acceptances = [result.compute_acceptance(encoder.name, x) for x in decisions.PRECISIONS]
    table = decisions.render_acceptance_table(encoder, acceptances)
    return decisions.render_acceptance_advice(acceptances), [table, estimates]


def _render_headline(name: str, row: dict[str, Any], error: ExpectedError, advice: str) -> Markup:
    """Renders the visible part of a collapsed card. An empty `advice` selects that of the verdict."""
    subtitle = "; ".join(filter(None, [f"{row['kind']}, {row['given']:,} given", row["note"]]))
    outcome = f"{error.imputed_count:,} filled" if error.imputed_count else "None filled"
    if error.wrong_count is not None:
        outcome += f", about {error.wrong_count:,} wrong ({error.wrong_count / error.imputed_count:.0%})"
    elif error.median_error is not None:
        outcome += f", typically off by {error.median_error}"
    is_complete = not error.imputed_count and row["verdict"] not in ("not filled", "not used")
    advice = "Every row has a value." if is_complete else advice or _ADVICE[row["verdict"]][1]
    title = make_tag("span", make_tag("b", name), make_tag("small", subtitle), class_="name")
    return make_tag("summary", title, make_tag("span", make_tag("b", outcome), advice, class_="outcome"))


def _render_score(encoder: ColumnEncoder, row: dict[str, Any]) -> Markup:
    """Renders the verdict and the score, and compares them with those of simpler methods."""
    verdict = "Verdict: ", make_tag("b", row["verdict"]), "."
    if pd.isna(row["score"]):
        return make_tag("p", *verdict)
    is_logarithmic = isinstance(encoder, ContinuousEncoder) and encoder.log_shift is not None
    metric = (
        make_tag("a", row["metric"], href="#terms"),
        " of the logarithm" * (is_logarithmic and row["metric"] == R2),
    )
    score, margin, naive = (format_number(row[name]) for name in ("score", "score_error", "naive"))
    text = f" is {score} ± {margin}, against {naive} for one constant answer."
    if (baseline_error := 1 - max(row["ridge"], row["neighbors"])) > 0:
        change = (1 - row["r2"]) / baseline_error - 1
        comparison = f"{abs(change):.0%} {'larger' if change > 0 else 'smaller'} than"
        comparison = "the same as" if abs(change) <= 0.005 else comparison
        text += f" Its squared errors are {comparison} with the better of ridge regression and "
        text += "nearest neighbors."
    return make_tag("p", *verdict, " Its ", *metric, text)
