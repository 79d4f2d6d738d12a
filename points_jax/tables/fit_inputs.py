"""Resolves the options of `fuse_tables`, and reads and joins its inputs."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.read import Source
from points_jax.tables import text_sources
from points_jax.tables.class_names import imputation as class_priors
from points_jax.tables.class_names.reading import ClassesInput
from points_jax.tables.column_selection import ColumnSelection, reject_unnamed_columns, validate_option_names
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.detection import get_encoder_type
from points_jax.tables.encoders.named_category import ClassList
from points_jax.tables.encoders.single_value import SingleValueEncoder
from points_jax.tables.fitted_table import FittedTable
from points_jax.tables.join import JoinReport, join_table, make_node_ids, normalize_rows
from points_jax.tables.marks import unmark_table
from points_jax.tables.options import (
    parse_nodes_option,
    read_table,
    to_string_list,
)
from points_jax.tables.read_sources import EmbeddingsInput, LoadedSources, read_largest_shape, read_sources
from points_jax.tables.review.answers import AnswersInput, CellSet, apply_answers, read_answers
from points_jax.tables.schema import Schema


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnOptions:
    """The options of `fuse_tables` that name columns, with what a refit inherits.

    Attributes:
      requested: the selection that the arguments of this call make, without `include`.
      selection: the selection that applies.
      batch_columns: the column `batch`, if there is one.
      previous_encoders: those of the previous model that a refit reuses.
    """

    kinds: dict[str, str]
    requested: ColumnSelection
    include: list[str]
    selection: ColumnSelection
    embed: list[str]
    classes: dict[str, ClassesInput]
    batch_columns: list[str]
    previous_encoders: list[ColumnEncoder]

    @property
    def fusion_kinds(self) -> dict[str, str]:
        """The user's `kinds`, with the columns that give embeddings or batches kept out of the fusion."""
        return dict.fromkeys([*self.embed, *self.batch_columns], "keep") | self.kinds


class FitRows(NamedTuple):
    """The table of a fit, joined to its nodes.

    Attributes:
      rows: every column, for the nodes at `node_indices`.
      names: the selected columns.
      markers: the additional markers of a missing value.
      confirmed: the cells whose value an answer repeated.
    """

    sources: LoadedSources
    ids: pd.Index
    rows: pd.DataFrame
    node_indices: np.ndarray
    names: list[str]
    label: str | None
    class_lists: dict[str, ClassList]
    markers: list[str]
    decimal: str
    join_report: JoinReport
    confirmed: CellSet


def resolve_column_options(
    previous: FittedTable | None,
    *,
    columns: Iterable[str] | None,
    drop: Iterable[str],
    include: Iterable[str],
    kinds: Mapping[str, str] | None,
    label: str | None,
    embed: Iterable[str] | None,
    classes: Mapping[str, ClassesInput] | None,
    batch: str | None,
) -> ColumnOptions:
    """Normalizes these arguments of `fuse_tables`, and adds those that the `previous` fit passes on."""
    if classes is not None and not isinstance(classes, Mapping):
        raise InputError(f"{format_option('classes')} must map each column's name to its classes.")
    kinds, include = {str(name): kind for name, kind in (kinds or {}).items()}, to_string_list(include)
    columns, label = (
        None if columns is None else to_string_list(columns),
        None if label is None else str(label),
    )
    requested = ColumnSelection(columns, to_string_list(drop), label)
    inherited = (previous and previous.selection) or ColumnSelection()
    if embed is None and previous:
        embed = previous.text_columns
    if batch is None and previous and previous.batch_correction:
        batch = previous.batch_correction.column
    return ColumnOptions(
        kinds=kinds,
        requested=requested,
        include=include,
        selection=inherited.apply_overrides(requested, include, kinds),
        embed=list(dict.fromkeys(to_string_list(embed))),
        classes={str(name): source for name, source in (classes or {}).items()},
        batch_columns=[] if batch in (None, "") else [str(batch)],
        previous_encoders=_select_reusable_encoders(previous.schema, include) if previous else [],
    )


def read_fit_rows(
    embeddings: EmbeddingsInput,
    attributes: Source,
    options: ColumnOptions,
    previous: FittedTable | None,
    check_size: Callable[[int, int, int], None],
    *,
    answers: AnswersInput,
    id_column: str | None,
    embedding_id_column: str | None,
    missing: Iterable[object],
    nodes: str,
    encoding: str,
    decimal: str | None,
) -> FitRows:
    """Reads and joins the inputs of `fuse_tables`, whose arguments these are.

    Args:
      check_size: takes the node, dimension and column counts, before the embeddings are read, and may raise.
    """
    kinds, requested, selection = options.kinds, options.requested, options.selection
    embed, classes, batch_columns, include = (
        options.embed,
        options.classes,
        options.batch_columns,
        options.include,
    )
    previous_schema, keep_unmatched = previous.schema if previous else Schema([]), parse_nodes_option(nodes)
    if embeddings is None and not embed:
        raise InputError(f"There are no embeddings. Pass some, or a text column as {format_option('embed')}.")
    if declared_shape := read_largest_shape(embeddings):
        check_size(*declared_shape, 1)
    verbatim = [name for name, kind in options.fusion_kinds.items() if get_encoder_type(name, kind).VERBATIM]
    verbatim += [e.name for e in options.previous_encoders if e.VERBATIM and e.name not in kinds] + list(
        classes
    )
    table = read_table(
        attributes,
        verbatim,
        numeric=verbatim,
        non_id_columns=[*embed, *classes, *batch_columns],
        id_column=id_column,
        encoding=encoding,
        decimal=decimal,
    )
    class_lists = class_priors.select_classes(classes, previous_schema, list(map(str, table.cells)), encoding)
    absent_names = [name for name in class_lists if name not in (*map(str, table.cells), table.id_name)]
    table = dataclasses.replace(table, cells=table.cells.assign(**dict.fromkeys(absent_names, np.nan)))
    named = {"columns": requested.columns or [], "drop": requested.drop, "include": include}
    named |= {"kinds": list(kinds), "label": [requested.label] if requested.label else []}
    answer_tables = read_answers(answers, table, encoding=encoding, decimal=decimal)
    column_names = [*map(str, table.cells), table.id_name]  # the join may select another id column
    column_names += [name for form in answer_tables for name in form.cells if name not in column_names]
    validate_option_names(column_names, **named, embed=embed)
    table = unmark_table(table, {*kinds, *previous_schema.spans, *named["label"]})
    if declared_shape:
        column_count = len(selection.select_names(list(map(str, table.cells))))
        check_size(*declared_shape, column_count)
    sources = read_sources(embeddings, id_column=embedding_id_column, encoding=encoding)
    if embed:
        joined = text_sources.join_text_table(sources, table, validate_ids=True)
    else:
        joined = join_table(sources, table, keep_unmatched=keep_unmatched)
    joined, confirmed = apply_answers(joined, answer_tables, sources.id_name)
    join_report, table_names = joined.report, list(map(str, joined.cells))
    id_name = join_report.id_name or table.id_name
    validate_option_names([name for name in column_names if name != id_name or name in table_names], **named)
    validate_option_names(table_names, batch=batch_columns)
    names = selection.select_names(table_names)
    label = selection.label if selection.label in table_names else None
    category_names = [name for name in names if name != label and kinds.get(name, "category") == "category"]
    _validate_named_columns(classes, [name for name in category_names if name not in embed])
    class_lists = {
        name: class_list
        for name, class_list in class_lists.items()
        if name in classes or (name in category_names and name not in kinds)
    }
    if previous and previous.selection is None and requested.columns is None:
        reject_unnamed_columns(
            names, {*previous_schema.spans, *include, *kinds, *classes, *batch_columns, label}
        )
    ids = make_node_ids(joined.ids, join_report.node_count, id_name, sources.id_name)
    markers = sorted({*to_string_list(missing), *previous_schema.missing_markers})
    rows, node_indices = normalize_rows(joined, ids, markers)
    return FitRows(
        sources,
        ids,
        rows,
        node_indices,
        names,
        label,
        class_lists,
        markers,
        table.decimal,
        join_report,
        confirmed,
    )


def _select_reusable_encoders(previous: Schema, include: Container[str]) -> list[ColumnEncoder]:
    """Omits the encoders whose kind a refit detects again: those of ambiguous or newly included columns."""
    encoders = (encoder for encoder in previous.encoders if not isinstance(encoder, SingleValueEncoder))
    return [encoder for encoder in encoders if encoder.width or encoder.name not in include]


def _validate_named_columns(classes: Iterable[str], category_names: Container[str]) -> None:
    """Raises InputError unless every column in `classes` is among `category_names`."""
    for name in classes:
        if name not in category_names:
            raise InputError(
                f"{format_option('classes')} names {name!r}, which is the id column, or which another option "
                "excludes, embeds or gives another kind than category."
            )
