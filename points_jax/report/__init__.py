"""The validation report of a completed table, as one HTML page that loads no external resource."""

import base64
import datetime
import hashlib
import importlib.resources
from collections.abc import Mapping

import pandas as pd

from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.report import node_map, review
from points_jax.report.columns import render_columns
from points_jax.report.context import RunContext
from points_jax.report.map_script import SCRIPT
from points_jax.report.markup import Markup, join_markup, make_list, make_table, make_tag, truncate_text
from points_jax.report.terms import render_terms
from points_jax.tables.decisions.expected_errors import ExpectedError, compute_expected_errors
from points_jax.tables.evaluation.label_evaluation import LabelEvaluation
from points_jax.tables.formatting import format_number
from points_jax.tables.result import TableResult
from points_jax.tables.review.suspects import (
    find_unchecked_columns,
)
from points_jax.tables.summary import VALIDITY_WARNINGS, format_trusted_count

_SUGGESTION_COUNT, _MAX_CONSTRAINTS = 20, 20
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
_META_TAGS = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    f"""content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{_SCRIPT_HASH}'">"""
)


def render(result: TableResult, context: RunContext | None = None) -> str:
    """Renders the report.

    Args:
      result: of `fuse_tables`.
      context: the input's name, and the spelling of the next steps. By default they are in Python.

    Returns:
      An HTML document. It contains ids and observed values.
    """
    context, errors = context or RunContext(), compute_expected_errors(result, result.columns)
    style = Markup(importlib.resources.files(__name__).joinpath("style.css").read_text("utf-8"))
    suggested_indices = result.ids.get_indexer(result.suggest(context.budget)[:_SUGGESTION_COUNT])
    map_figure = node_map.render_map(result, suggested_indices)
    sections = {
        "columns": ("Filled values", render_columns(result, errors, context)),
        "suspects": ("Suspected errors", review.render_suspects(result, context)),
        "suggestions": ("Rows to label next", review.render_suggestions(result, suggested_indices, context)),
        "rows": ("Map of the rows", join_markup(_render_coverage(result), map_figure)),
        "sources": ("Embedding sources", result.report.sources and render_sources(result)),
        "constraints": ("Rules between columns", result.rules and _render_constraints(result.rules)),
        "fusion": ("Effect of the fusion", result.fusion and _render_fusion(result.fusion)),
        "label": ("Test of the fusion", result.label and _render_label_scores(result.label)),
        "join": ("Inputs", make_list("ul", [*result.match.format_lines(), *result.notes])),
        "terms": ("Terms", render_terms()),
    }
    sections = {key: section for key, section in sections.items() if section[1]}
    content = [
        make_tag("section", make_tag("h2", title), body, id=key) for key, (title, body) in sections.items()
    ]
    links = make_tag("nav", *(make_tag("a", title, href=f"#{key}") for key, (title, _) in sections.items()))
    name, date = (
        context.table_name or truncate_text(", ".join(result.schema.used_names)),
        datetime.date.today(),
    )
    heading = make_tag("h1", name, make_tag("small", f"Imputation report, {date}"))
    main = make_tag(
        "main", heading, _render_overview(result, errors), links, *content, _render_footer(result)
    )
    title = make_tag("title", f"{name}: imputation report, {date}")
    head = make_tag("head", _META_TAGS, title, make_tag("style", style))
    return f"<!doctype html>\n{make_tag('html', head, make_tag('body', main), lang='en')}\n"


def _render_tile(value: str, label: str, section_id: str = "") -> Markup:
    """Renders `value` in large type above its `label`, as a link if there is a `section_id`."""
    link = {"href": f"#{section_id}"} if section_id else {}
    return make_tag("a" if link else "div", make_tag("b", value), label, **link)


def _render_overview(result: TableResult, errors: Mapping[str, ExpectedError]) -> Markup:
    """Renders the headline counts of cells, and any warning about covariate shift."""
    suspect_count = result.suspect_scores.suspect_count
    is_count_unknown = not suspect_count and find_unchecked_columns(result.suspect_scores, result.columns)
    given_count = result.columns["given"][result.schema.used_names].sum()
    tiles = [
        _render_tile(f"{len(result.ids):,}", f"rows, {result.known.sum():,} with given values", "rows"),
        _render_tile(f"{sum(x.imputed_count for x in errors.values()):,}", "cells filled", "columns"),
    ]
    if counted := [x for x in errors.values() if x.wrong_count is not None]:
        label = f"likely wrong, of {sum(x.imputed_count for x in counted):,} filled categories"
        tiles.append(_render_tile(f"{sum(x.wrong_count or 0 for x in counted):,}", label, "columns"))
    suspects = "unknown" if is_count_unknown else f"{suspect_count:,}"
    tiles.append(_render_tile(suspects, f"suspected errors in {given_count:,} given cells", "suspects"))
    warning = VALIDITY_WARNINGS[result.report.validity]
    return join_markup(
        make_tag("div", *tiles, class_="statistics"), warning and make_tag("p", warning, class_="warning")
    )


def render_sources(result: TableResult) -> Markup:
    """Renders each source's coverage, and the R² that it adds to each column."""
    sources, scores = result.report.sources, result.sources
    coverage_rows = [
        [truncate_text(x.name), *(f"{count:,}" for count in (x.nodes, x.known, x.only)), f"{x.share:.0%}"]
        for x in sources
    ]
    rows = [
        [truncate_text(column), *(_render_ablation(scores.loc[source.name, column]) for source in sources)]
        for column in scores.index.unique("column")
    ]
    header = ["Column", *(truncate_text(source.name, 20) for source in sources)]
    coverage = make_table(
        ["Source", "Nodes", "Known", "Only this source", "Part of the fusion"], coverage_rows
    )
    caption = make_tag("p", "The R² that each source adds to the others, on the held-out nodes that have it:")
    return join_markup(coverage, caption, make_table(header, rows))


def _render_ablation(scores: pd.Series) -> str:
    """Renders the R² that a source adds, above the R² that it reaches alone."""
    if scores.isna().any():
        return format_number(scores["added"])
    alone = make_tag("small", f"{format_number(scores['alone'])} alone")
    return join_markup(make_tag("b", f"{scores['added']:+z.2f}"), alone)


def _render_coverage(result: TableResult) -> Markup:
    """Renders the counts of trusted rows, and of nodes with few known neighbors."""
    sparse_count = int(result.sparse.sum())
    warning = (
        f"Known rows are too sparse around {sparse_count:,} of the {(~result.known).sum():,} rows without "
        "given values (under a quarter of the average density), so the figures above may not hold for them."
    )
    trust = make_tag("p", format_trusted_count(result.trusted), id="trusted")
    return join_markup(trust, make_tag("p", warning, id="sparse") if sparse_count else "")


def _render_constraints(constraints: list[str]) -> Markup:
    """Renders the first `_MAX_CONSTRAINTS` constraints, and counts the others."""
    hidden_count = len(constraints) - _MAX_CONSTRAINTS
    items = constraints[:_MAX_CONSTRAINTS] + [f"and {hidden_count:,} more"] * (hidden_count > 0)
    text = "These hold in every known row, and are enforced on the imputed values."
    return join_markup(make_tag("p", text), make_list("ul", items))


def _render_fusion(fusion: FusionReport) -> Markup:
    """Renders the tuned fusion weights, and the displacement from a previous model."""
    statistics = {
        "of a row's 10 most similar rows are unchanged": f"{fusion.neighbors_kept:.1f}",
        "of an embedding comes from similar rows": f"{fusion.smoothing:.0%}",
        "of the differences come from the table": f"{fusion.attributes:.0%}",
    }
    text = (
        "The fused embeddings combine the given embeddings with the table, in proportions that were tuned to "
        "predict held-out columns. "
        f"The strength was {fusion.strength:g}; a lower one stays closer to the embeddings."
    )
    tiles = make_tag("div", *(_render_tile(x, label) for label, x in statistics.items()), class_="statistics")
    movement = make_tag("p", str(fusion.movement)) if fusion.movement else ""
    return join_markup(tiles, make_tag("p", text), movement)


def _render_label_scores(label: LabelEvaluation) -> Markup:
    """Renders the cross-validated scores for predicting the label from each feature set."""
    rows = [[name, *(format_number(score, 3) for score in row)] for name, row in label.scores.iterrows()]
    sample = ", in a sample of the nodes" if label.is_sampled else ""
    text = (
        " was kept out of the fusion. A linear model was trained to predict it from each feature set, and "
        f"scored on held-out labels ({label.labeled_count:,}{sample}). Higher is better."
    )
    table = make_table([f"{label.metric} from", *(f"Nodes {case}" for case in label.scores)], rows)
    gains = [f"For nodes {case}, the fused vectors are {label.describe_gain(case)}." for case in label.scores]
    introduction = make_tag("p", make_tag("b", label.name), text)
    return join_markup(introduction, table, *(make_tag("p", gain) for gain in gains))


def _render_footer(result: TableResult) -> Markup:
    """Renders the method, the size of the validation set, and the recall of an approximate search."""
    recall = result.report.recall
    recall_text = "" if recall is None else f" The search found {recall:.0%} of the most similar rows."
    text = (
        f"Generated by points with the method “{result.model.method}”. Scores come from "
        f"{len(result.report.rows):,} held-out rows.{recall_text} "
        "This page shows ids and observed values."
    )
    return make_tag("footer", text)
