"""The sections that ask for answers: suspects with their evidence, and the rows to label next."""

import re

import numpy as np
import pandas as pd

from points_jax.io.cells import format_cell
from points_jax.report.context import RunContext, Step
from points_jax.report.markup import Markup, join_markup, make_list, make_table, make_tag, shorten_text
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.fitted_table import get_fitted_table
from points_jax.tables.result import TableResult
from points_jax.tables.review.explanation import build_evidence_table, find_evidence
from points_jax.tables.review.suspects import SUSPECT_THRESHOLD, format_suspect_summary

_MAX_SUSPECTS, _MAX_VISIBLE_ROWS, _MAX_VALUE_LENGTH = 100, 10, 120
# If no cell reaches the threshold of `suspects()`, this many are listed if they have this score.
_FALLBACK_SUSPECT_COUNT, _MIN_SUSPECT_SCORE = 5, 0.2
_EVIDENCE_COUNT, _MAX_GUESSED_COLUMNS = 3, 3


def render_step(step: Step, task: str) -> Markup:
    """Renders the numbered actions of `step`. `task` says what to enter, and precedes the file's name."""
    items = [
        step.write_command and join_markup("Write the file:", _render_command(step.write_command)),
        join_markup(f"{task} ", make_tag("b", step.path), "."),
        join_markup("Fill the table again, with your answers:", _render_command(step.refit_command)),
    ]
    return make_list("ol", [item for item in items if item], class_="steps")


def render_suspects(result: TableResult, context: RunContext) -> Markup:
    """Renders the observed values with the highest probability of being errors, and their evidence."""
    suspect_count = result.suspect_scores.suspect_count
    suspects = result.suspects(min(suspect_count, _MAX_SUSPECTS) or _FALLBACK_SUSPECT_COUNT)
    suspects = suspects[suspects["score"] >= _MIN_SUSPECT_SCORE]
    node_indices = result.ids.get_indexer(pd.Index(suspects["id"], tupleize_cols=False))
    evidence = _render_evidence(result, suspects["column"].to_numpy(object), node_indices)
    rows = []
    for node, similar, (_, column, *values, score) in zip(
        _render_nodes(result, node_indices), evidence, suspects.itertuples(index=False), strict=True
    ):
        texts = ("–" if value is None else shorten_text(value, _MAX_VALUE_LENGTH) for value in values)
        rows.append([node, shorten_text(column), *texts, similar, f"{min(score, 0.99):.0%}"])
    text = (
        "Each disagrees with what the other rows predict. None was changed, since a rare value may be right."
    )
    if not suspect_count:
        text = f"No value is wrong with a probability of {SUSPECT_THRESHOLD:.0%} or more."
        text += " These come closest." * bool(rows)
    elif suspect_count > len(rows):
        text += f" These are the first {len(rows)}."
    header = [
        str(result.ids.name or "id"),
        "Column",
        "Given",
        "Expected",
        "Similar rows have",
        "Chance wrong",
    ]
    table = make_table(header, rows, _MAX_VISIBLE_ROWS, 5, class_="suspects stacked")
    headline = format_suspect_summary(result.suspect_scores, result.columns)
    task = "Check each value at its source, and write the right one under “answer” in"
    step = render_step(context.make_step("suspects", None), task) if suspect_count else ""
    return join_markup(make_tag("p", make_tag("b", headline), " ", text), step, table if rows else "")


def render_suggestions(result: TableResult, node_indices: np.ndarray, context: RunContext) -> Markup:
    """Renders the nodes to label next, with their present predictions."""
    if not len(node_indices):
        return make_tag("p", "No row is left to label.")
    text = (
        "Labels for these rows help most. Some stand for many rows with doubtful values, and the others are "
        f"random, which keeps the figures on this page fair. These are the form's first {len(node_indices)}, "
        "with their present values."
    )
    encoders = [encoder for encoder, _ in result.schema.imputable][:_MAX_GUESSED_COLUMNS]
    columns = [_render_nodes(result, node_indices)]
    for encoder in encoders:
        values = result.completed[encoder.name].iloc[node_indices].tolist()
        cells = [shorten_text(f"{x:,.6g}" if isinstance(x, float) else x) for x in values]
        if isinstance(encoder, CategoricalEncoder):
            span = result.schema.spans[encoder.name]
            predictions = result.arrays.get_predictions(encoder, span).select_rows(node_indices)
            notes = [f"{min(x, 0.99):.0%} sure" for x in encoder.predict_top_class(predictions)[1]]
            notes = np.where(result.arrays.observed[node_indices, span.start], "given", notes).tolist()
            cells = [
                join_markup(cell, make_tag("small", note)) for cell, note in zip(cells, notes, strict=True)
            ]
        columns.append(cells)
    header = [str(result.ids.name or "id"), *(encoder.name for encoder in encoders)]
    rows = [list(row) for row in zip(*columns, strict=True)]
    table = make_table(header, rows, _MAX_VISIBLE_ROWS, len(header), class_="suggestions stacked")
    step = render_step(context.make_step("suggest", None), "From the top, fill in the cells that you can in")
    return join_markup(make_tag("p", text), step, table)


def _render_command(command: str) -> Markup:
    """Renders a command that one click selects. Each word is a box, so that no line breaks inside a flag."""
    words = (make_tag("span", part) if part.strip() else part for part in re.split(r"(\s+)", command))
    return make_tag("pre", make_tag("code", *words))


def _render_nodes(result: TableResult, node_indices: np.ndarray) -> list[Markup]:
    """Renders whole ids, each above the node's text if a column was embedded."""
    ids = result.ids[node_indices]
    names = [name for name in get_fitted_table(result.model).text_columns if name in result.cells]
    texts = result.cells[names[0]].reindex(ids) if names else [None] * len(ids)
    notes = (
        "" if pd.isna(text) else make_tag("small", shorten_text(text, _MAX_VALUE_LENGTH)) for text in texts
    )
    return [join_markup(format_cell(node_id), note) for node_id, note in zip(ids, notes, strict=True)]


def _render_evidence(result: TableResult, names: np.ndarray, node_indices: np.ndarray) -> list[Markup]:
    """Renders the known rows behind each cell, which is given by its column's name and its node."""
    rendered = [Markup("–")] * len(names)
    for name in () if result.is_out_of_sample else pd.unique(names):
        positions = np.flatnonzero(names == name)
        for position, evidence in zip(
            positions, find_evidence(result, name, node_indices[positions]), strict=True
        ):
            rows = build_evidence_table(result, name, evidence, _EVIDENCE_COUNT).itertuples(index=False)
            items = [
                join_markup(
                    shorten_text(value),
                    " ",
                    make_tag("small", f"({format_cell(node_id)}, weight {weight:.0%})"),
                )
                for node_id, value, weight in rows
            ]
            rendered[position] = make_list("ul", items, class_="evidence")
    return rendered
