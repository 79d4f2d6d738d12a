"""Overrides a table's cells with answers: filled-in forms, and reviewed lists of cells.

A form has a row for each id. A list has a row for each cell, which its column `column` names.
"""

import dataclasses
import os
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.io.cells import format_column
from points_jax.io.files import format_examples, prefix_errors
from points_jax.io.ids import find_column, format_ids, match_ids
from points_jax.io.numbers import is_number
from points_jax.io.read import AttributeTable, Source, read_attributes
from points_jax.tables.encoders import lists, parsing
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.join import JoinedTable, make_node_ids
from points_jax.tables.marks import unmark_table
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.suspects import SUSPECT_THRESHOLD, SuspectScores

type AnswersInput = Source | Sequence[Source] | None
type CellSet = dict[str, set[int]]  # node indices by column name
ANSWER_COLUMN = "answer"
_VALUE_COLUMNS = (ANSWER_COLUMN, "given")  # of a list, by priority; `suspects()` has only the second
_INDEX_COLUMN = "(index)"


class AnswerTable(NamedTuple):
    """One source of answers. `cells` includes the id column, in which a list repeats ids."""

    name: str
    cells: pd.DataFrame
    decimal: str

    @property
    def value_column(self) -> str | None:
        """The column that holds a list's answers; None for a form."""
        return next((x for x in _VALUE_COLUMNS if x in self.cells and "column" in self.cells), None)


def read_answers(
    answers: AnswersInput, table: AttributeTable, *, encoding: str, decimal: str | None
) -> list[AnswerTable]:
    """Reads one or several paths or frames. Columns that are text in `table` are not parsed as numbers."""
    sources = answers if isinstance(answers, list | tuple) else [] if answers is None else [answers]
    text_names = [str(name) for name, x in table.cells.items() if x.count() and not parsing.is_numeric(x)]
    verbatim, answer_tables = [*text_names, *_VALUE_COLUMNS, "column", table.id_name], []
    for index, source in enumerate(sources):
        if isinstance(source, pd.DataFrame) and source.empty:  # as `suspects()` may be
            continue
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"answers[{index}]"
        answer_tables.append(
            _read_table(name, source, table.id_name, encoding=encoding, decimal=decimal, verbatim=verbatim)
        )
    return answer_tables


def apply_answers(
    joined: JoinedTable, answer_tables: Sequence[AnswerTable], id_name: str
) -> tuple[JoinedTable, CellSet]:
    """Writes each non-empty answer into its cell. A later table overrides an earlier one.

    Args:
      joined: gains a row for an answered node that has none, and a form's columns that it lacks.
      id_name: that of the embeddings' id column.

    Returns:
      The table, and the cells that a list confirmed by repeating their value.

    Raises:
      InputError: if no id of a table is a node, a table contradicts itself, or an answer has the wrong type.
    """
    if not answer_tables:
        return joined, {}
    ids = make_node_ids(joined.ids, joined.report.node_count, joined.report.id_name or id_name, id_name)
    original = joined.cells.rename(columns=str).set_axis(joined.node_indices)
    columns, notes = {str(name): column for name, column in original.items()}, []
    confirmed: CellSet = {}
    for answers in answer_tables:
        with prefix_errors(answers.name):
            notes.append(_apply_table(answers, ids, original, columns, confirmed))
    cells = pd.concat(columns, axis=1)
    report = dataclasses.replace(joined.report, notes=(*joined.report.notes, *notes))
    return JoinedTable(cells.reset_index(drop=True), cells.index.to_numpy(), joined.ids, report), confirmed


def clear_confirmed(table: NodeTable, suspect_scores: SuspectScores, confirmed: CellSet) -> SuspectScores:
    """Gives the `confirmed` cells a score of 0, so that nobody is asked about them again."""
    if not any(confirmed.values()):
        return suspect_scores
    scores = suspect_scores.scores.copy()
    for row, encoder in zip(scores, table.schema.encoders, strict=True):
        row[np.isin(table.node_indices, list(confirmed.get(encoder.name, ())))] *= 0  # NaN stays unscored
    return suspect_scores._replace(scores=scores, suspect_count=int((scores >= SUSPECT_THRESHOLD).sum()))


def _read_table(name: str, source: Source, id_name: str, **options: Any) -> AnswerTable:
    """Reads `source` with its ids as a column: the one named `id_name` if there is one, or else the first."""
    if is_pandas := isinstance(source, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(source)
        has_id_column = any(find_column(frame, column) is not None for column in (id_name, "id"))
        if has_id_column and frame.index.name in (None, *frame.columns):
            source = frame.reset_index(drop=True)
        else:
            source = frame.rename_axis(frame.index.name or _INDEX_COLUMN).reset_index()
    table = unmark_table(read_attributes(source, id_column="", **options))
    answers = AnswerTable(name, table.cells.rename(columns=str), table.decimal)
    if is_pandas or answers.value_column or find_column(answers.cells, id_name) is not None:
        return answers
    table = unmark_table(read_attributes(source, **options))  # which also finds an id column without a header
    if table.ids is None:
        return answers
    ids = pd.Series(table.ids.array, name=table.ids.name or _INDEX_COLUMN)
    return answers._replace(cells=pd.concat([ids, table.cells], axis=1).rename(columns=str))


def _apply_table(
    answers: AnswerTable,
    ids: pd.Index,
    original: pd.DataFrame,
    columns: dict[str, pd.Series],
    confirmed: CellSet,
) -> str:
    """Updates `columns`, indexed by node as `original` is, and `confirmed`. Returns a line of the summary."""
    id_names = (
        find_column(answers.cells, name) for name in (str(ids.name), "id" * bool(answers.value_column))
    )
    id_column = next(filter(None, id_names), answers.cells.columns[0])
    answer_ids = format_ids(answers.cells[id_column]).fillna("")
    distinct_ids = answer_ids.unique()
    node_indices = match_ids(distinct_ids, ids)[0][distinct_ids.get_indexer(answer_ids)]
    if (node_indices < 0).all():
        raise InputError(
            f"its ids ({format_examples(distinct_ids)}) are not those of the nodes ({format_examples(ids)}). "
            f"Put the ids in the first column, or in a column named {ids.name!r}."
        )
    cell_count, new_names = 0, []
    for name, values in _split_columns(answers, id_column, node_indices, list(columns)):
        may_be_prefilled = name in original and answers.value_column != ANSWER_COLUMN
        values = _drop_unchanged(values, original[name]) if may_be_prefilled else values
        cast = _cast_answers(values.set_axis(ids[values.index]), columns.get(name), answers.decimal)
        values = _drop_repeats(cast.set_axis(values.index), ids)
        values = _drop_unchanged(values, original[name]) if may_be_prefilled else values  # as TRUE for True
        if name in columns:
            changed_indices = _drop_unchanged(values, columns[name]).index
            repeated_indices = values.index if answers.value_column == ANSWER_COLUMN else ()
            confirmed[name] = confirmed.get(name, set()).union(repeated_indices).difference(changed_indices)
        if len(values):
            new_names += [name] * (name not in columns)
            columns[name] = _override_cells(columns.get(name, values[:0]), values)
            cell_count += len(values)
    note = f"Answers in {answers.name}: {cell_count:,} cells."
    if not cell_count and answers.value_column:
        note += f" Write them in its column {answers.value_column!r}."
    if new_names:
        note += f" New columns: {format_examples(new_names)}."
    if len(unmatched_ids := answer_ids[node_indices < 0].unique()):
        note += (
            f" Ids that are not nodes, left out: {len(unmatched_ids):,} ({format_examples(unmatched_ids)})."
        )
    return note


def _split_columns(
    answers: AnswerTable, id_column: Hashable, node_indices: np.ndarray, table_names: list[str]
) -> Iterator[tuple[str, pd.Series]]:
    """Yields the name of each answered column, and its non-empty answers indexed by node."""
    cells = answers.cells.drop(columns=id_column).set_axis(node_indices)[node_indices >= 0]
    by_name = dict(cells.items())
    if answers.value_column:
        by_name = dict(
            iter(cells[answers.value_column].groupby(parsing.to_keys(cells["column"]), sort=False))
        )
    for name, values in by_name.items():
        values = values[_to_keys(values).fillna("").ne("").to_numpy()].rename(str(name))
        if answers.value_column and len(values) and name not in table_names:
            raise InputError(
                f"it names the column {name!r}, but the table has {format_examples(table_names, 10)}."
            )
        if len(values):
            yield str(name), values


def _to_keys(cells: pd.Series) -> pd.Series:
    """Converts `cells` of any type to comparable strings."""
    return parsing.to_keys(format_column(cells))


def _drop_unchanged(values: pd.Series, column: pd.Series) -> pd.Series:
    """Drops the `values` that print as the cell of `column` with the same index does."""
    cells = _to_keys(column[column.index.isin(values.index)]).reindex(values.index)
    return values[(_to_keys(values) != cells).to_numpy()]


def _cast_answers(values: pd.Series, column: pd.Series | None, decimal: str) -> pd.Series:
    """Converts `values`, indexed by id, to the type of the cells in `column`. Markers become null."""
    if column is None or values.empty or (observed := column.dropna()).empty:
        return values
    if isinstance(observed.dtype, pd.CategoricalDtype):
        observed = observed.cat.categories.to_series()
    cell_type, texts = pd.api.types.infer_dtype(observed), _to_keys(values)
    if cell_type == "string":
        return _match_spelling(texts, pd.Series(parsing.to_keys(observed).unique())).rename(values.name)
    if parsing.is_nested(observed):
        if parsing.is_nested(values):
            return values
        kind, parsed = 'list, such as ["a", "b"]', values.astype(object).map(lists.parse_items)
    elif cell_type == "boolean":
        kind, parsed = "boolean", _parse_booleans(values).astype("boolean")
    elif parsing.is_numeric(observed) or cell_type == "decimal":
        is_text = pd.api.types.infer_dtype(values) == "string"
        kind, parsed = "number", parsing.parse_number_cells(texts, decimal if is_text else ".")
        parsed = (
            parsed.map(lambda x: Decimal(str(x)), na_action="ignore") if cell_type == "decimal" else parsed
        )
    elif cell_type in ("datetime64", "datetime", "date"):
        kind, parsed = "date, such as 2025-06-30", pd.to_datetime(texts, errors="coerce", format="ISO8601")
        if zone := getattr(observed.dtype, "tz", None):
            parsed = parsed.dt.tz_convert(zone) if parsed.dt.tz else parsed.dt.tz_localize(zone)
        parsed = parsed.dt.date if cell_type == "date" else parsed
    else:  # other objects, such as UUIDs, are matched by their text
        matches = texts.map(dict(zip(_to_keys(observed), observed, strict=True)))
        return matches.where(matches.notna(), values)
    if len(invalid := parsing.mask_markers(texts[parsed.isna().to_numpy()]).dropna()):
        raise InputError(
            f"the answer {invalid.iloc[0][:60]!r} for node {str(invalid.index[0])!r} in column "
            f"{values.name!r} is not a {kind}. Correct it, or leave it empty."
        )
    return parsed.rename(values.name)


def _match_spelling(texts: pd.Series, observed: pd.Series) -> pd.Series:
    """Spells booleans and bare numbers like the distinct `observed` strings, to keep the column's kind."""
    if not (booleans := _parse_booleans(observed)).hasnans:
        return (
            _parse_booleans(texts).map(dict(zip(booleans, observed, strict=True))).astype(str).fillna(texts)
        )
    unit = parsing.find_common_unit(observed)
    if (
        unit
        and parsing.match_number_like(parsing.mask_markers(observed).dropna(), allow_any_unit=False).all()
    ):
        return texts.mask(texts.map(is_number), texts + f" {unit}")
    return texts


def _parse_booleans(cells: pd.Series) -> pd.Series:
    """Returns 1.0 for true, 0.0 for false, and NaN for anything else."""
    return pd.Series(BooleanEncoder(name="", levels=[False, True]).encode(cells)[:, 0], cells.index)


def _drop_repeats(values: pd.Series, ids: pd.Index) -> pd.Series:
    """Keeps one of each node's equal `values`, and raises InputError if a node has different ones."""
    values = values[~pd.MultiIndex.from_arrays([values.index, _to_keys(values)]).duplicated()]
    if len(conflicts := values.index[values.index.duplicated()]):
        raise InputError(
            f"it has different answers for node {str(ids[conflicts[0]])!r} in column {values.name!r}."
            " Keep one."
        )
    return values


def _override_cells(column: pd.Series, values: pd.Series) -> pd.Series:
    """Returns `column` with `values`, by index. Its dtype is widened where it cannot hold them."""
    kept = column[~column.index.isin(values.index)]
    if column.isna().all():
        return values.reindex(kept.index.append(values.index))
    if kept.dtype.kind in "iub":  # nullable, since other answers may add rows
        return pd.concat([kept.convert_dtypes(), values.convert_dtypes()])
    if isinstance(kept.dtype, pd.CategoricalDtype):
        new_levels = pd.Index(values.dropna().convert_dtypes().tolist()).difference(kept.cat.categories)
        if len(new_levels) and kept.cat.ordered:
            raise InputError(
                f"the ordered column {values.name!r} has no level {format_examples(new_levels)}."
            )
        kept = kept.cat.add_categories(new_levels)
    return pd.concat([kept, values.astype(kept.dtype)])
