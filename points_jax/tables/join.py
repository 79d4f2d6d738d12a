"""Joins an attribute table to embeddings by node id, and reports how the ids matched."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io import layout
from points_jax.io.files import format_examples
from points_jax.io.ids import (
    find_column,
    format_ids,
    has_only_digits,
    is_id_candidate,
    is_id_name,
    is_primary_id_name,
    match_ids,
)
from points_jax.io.numbers import FLOAT_PATTERN
from points_jax.io.read import AttributeTable, read_attributes
from points_jax.tables.encoders import parsing
from points_jax.tables.read_sources import LoadedSources, append_unmatched

_MIN_ID_FRACTION = 0.9  # of a column's values that must be node ids, for it to be a candidate id column
_SAMPLE_ROW_COUNT = 10_000
_SMALL_TABLE_ROW_COUNT = 20  # up to here, any column of small integers may match the ids
_MAX_CLASS_COUNT = 50  # up to here, repeated text may be classes that are also node ids, such as words
_MIN_OVERLAP_FRACTION = 0.1  # of the smaller side; a smaller overlap is probably accidental


@dataclasses.dataclass(frozen=True)
class JoinReport:
    """How the rows of a table matched the nodes.

    Attributes:
      matched_count: the number of nodes that have a row.
      unmatched_ids: the ids that have attributes but no embedding.
      normalized_matches: (the table's id, the embeddings' id) for ids that matched only after normalization.
      id_name: the table's id column, or None if rows were matched by position.
      keeps_unmatched: whether `unmatched_ids` became nodes too.
    """

    node_count: int
    matched_count: int
    unmatched_ids: tuple[str, ...] = ()
    normalized_matches: tuple[tuple[str, str], ...] = ()
    id_name: str | None = None
    notes: tuple[str, ...] = ()
    keeps_unmatched: bool = False

    def format_lines(self) -> list[str]:
        """Returns the report as sentences."""
        key = "by position, as one side has no ids" if self.id_name is None else f"by {self.id_name!r}"
        counts = f"{self.matched_count:,} of {self.node_count:,}"
        lines = [f"The table has a row for {counts} nodes, matched {key}."]
        if self.normalized_matches:
            example = "{!r} with {!r}".format(*self.normalized_matches[0])
            lines.append(f"Ids normalized to match: {len(self.normalized_matches):,}, such as {example}.")
        if self.unmatched_ids:
            count, examples = len(self.unmatched_ids), format_examples(self.unmatched_ids, 10)
            action = "embedded from their attributes" if self.keeps_unmatched else "left out"
            remedy = "" if self.keeps_unmatched else f" To add them, pass {format_option('nodes', 'all')}."
            lines.append(f"Ids with attributes but no embedding, {action}: {count:,} ({examples}).{remedy}")
        return [*lines, *self.notes]


@dataclasses.dataclass(frozen=True)
class JoinedTable:
    """The matched rows of a table.

    Attributes:
      node_indices: (row_count,) the node of each row of `cells`.
      ids: (node_count,) the embeddings' ids, or else the table's, or else None.
    """

    cells: pd.DataFrame
    node_indices: np.ndarray
    ids: pd.Index | None
    report: JoinReport


def join_table(
    sources: LoadedSources, table: AttributeTable, *, keep_unmatched: bool = False, validate_ids: bool = True
) -> JoinedTable:
    """Matches the rows of `table` with nodes by id; by position if one side has no ids.

    Args:
      keep_unmatched: whether rows without an embedding are appended as nodes.
      validate_ids: whether to check that the id column is the right one.

    Raises:
      InputError: if the match is ambiguous or implausible.
    """
    node_ids, table = sources.ids, _drop_total_row(table, sources)
    has_default_index = isinstance(node_ids, pd.RangeIndex)  # serves as ids only if positions cannot
    if node_ids is not None and table.ids_inferred:
        table = _select_id_column(table, node_ids)
    if node_ids is None or table.ids is None:
        return _join_by_position(sources, table)
    node_indices, normalized_mask = match_ids(table.ids, node_ids)
    matched_mask = node_indices >= 0
    unmatched_ids, matched_count = table.ids[~matched_mask], int(matched_mask.sum())
    if has_default_index and len(node_ids) == len(table.ids) and len(unmatched_ids):
        return _join_by_position(sources, table)
    if table.ids_inferred and matched_count:
        _reject_rival_id_column(table, table.ids, node_ids, node_indices)
    if validate_ids:
        _validate_id_column(table, table.ids, node_ids, matched_count)
    table_spellings = format_ids(table.ids[normalized_mask])
    node_spellings = format_ids(node_ids[node_indices[normalized_mask]])
    added_count = len(unmatched_ids) if keep_unmatched else 0
    report = JoinReport(
        node_count=len(node_ids) + added_count,
        matched_count=matched_count + added_count,
        unmatched_ids=tuple(format_ids(unmatched_ids)),
        normalized_matches=tuple(zip(table_spellings, node_spellings, strict=True)),
        id_name=table.id_name,
        notes=_collect_notes(sources, table),
        keeps_unmatched=keep_unmatched,
    )
    if keep_unmatched:
        return JoinedTable(table.cells, *append_unmatched(table.ids, node_indices, node_ids), report)
    cells = table.cells if matched_mask.all() else table.cells[matched_mask].reset_index(drop=True)
    return JoinedTable(cells, node_indices[matched_mask], node_ids, report)


def make_node_ids(ids: pd.Index | None, node_count: int, name: Hashable, fallback_name: str) -> pd.Index:
    """Returns `ids` or row numbers, named `name`; or `fallback_name` if `name` is the default, "id"."""
    ids = pd.RangeIndex(node_count) if ids is None else ids
    name = fallback_name if name == "id" else name
    return ids if ids.name == name else ids.rename(name)


def normalize_rows(
    joined: JoinedTable, ids: pd.Index, markers: Sequence[str]
) -> tuple[pd.DataFrame, np.ndarray]:
    """Sorts the rows by node, so that the table's order cannot affect results, and masks missing values.

    Args:
      ids: (node_count,) node ids.
      markers: values to mask, in addition to blank strings.

    Returns:
      The cells indexed by id, and their (row_count,) ascending node indices.
    """
    cells, node_indices = joined.cells.rename(columns=str), joined.node_indices
    if (np.diff(node_indices) < 0).any():
        order = np.argsort(node_indices)
        cells, node_indices = cells.take(order), node_indices[order]
    cells = cells.set_axis(ids[node_indices])
    numeric_markers = pd.to_numeric(pd.Series(markers, dtype=object), errors="coerce").dropna()
    for name, dtype in cells.dtypes.items():
        if isinstance(dtype, pd.SparseDtype):
            cells[name] = cells[name].sparse.to_dense()
        missing_mask = None
        if parsing.is_numeric(cells[name]):
            missing_mask = cells[name].isin(numeric_markers) if len(numeric_markers) else None
        elif not parsing.is_nested(cells[name]):
            missing_mask = parsing.to_keys(cells[name]).isin(["", *markers])
        if missing_mask is not None and missing_mask.any():
            cells[name] = cells[name].mask(missing_mask)
    return cells, node_indices


def _drop_total_row(table: AttributeTable, sources: LoadedSources) -> AttributeTable:
    """Drops a last row that is labeled as a total, unless it has a node."""
    ids, cells, nonempty_mask = table.ids, table.cells, table.nonempty_row_mask
    if not (layout.has_total_label(cells) if ids is None else layout.is_total_label(ids[-1])):
        return table
    if ids is None or sources.ids is None or isinstance(sources.ids, pd.RangeIndex):
        last_index = len(cells) - 1 if nonempty_mask is None else np.flatnonzero(nonempty_mask)[-1]
        has_node = last_index < sources.node_count or sources.node_count == len(cells)
        nonempty_mask = None if nonempty_mask is None else nonempty_mask[:last_index]
    else:
        has_node = len(ids) <= 1 or match_ids(ids[-1:], sources.ids)[0][0] >= 0
    if has_node:
        return table
    ids, cells = None if ids is None else ids[:-1], cells.iloc[:-1]
    notes = (*table.notes, layout.TOTAL_ROW_NOTE)
    return dataclasses.replace(table, ids=ids, cells=cells, notes=notes, nonempty_row_mask=nonempty_mask)


def _collect_notes(sources: LoadedSources, table: AttributeTable) -> tuple[str, ...]:
    """Combines the readers' notes on both sides."""
    return (*sources.notes, *(f"Attributes: {note}" for note in table.notes))


def _compute_match_fraction(column: pd.Series, node_ids: pd.Index) -> float:
    """Returns the fraction of the distinct values of `column` that are node ids."""
    values = format_ids(column.iloc[:_SAMPLE_ROW_COUNT].dropna()).unique()
    return np.count_nonzero(match_ids(values, node_ids)[0] >= 0) / max(len(values), 1)


def _has_node_ids(column: pd.Series, node_ids: pd.Index) -> bool:
    """Tests whether `column` has no missing value, and nearly all of its values are node ids."""
    sample = column.iloc[:_SAMPLE_ROW_COUNT]
    return (
        is_id_candidate(sample)
        and not sample.hasnans
        and _compute_match_fraction(sample, node_ids) >= _MIN_ID_FRACTION
    )


def _is_id_column(column: pd.Series, node_ids: pd.Index) -> bool:
    """Tests whether nearly all values of `column` are node ids, and most are distinct."""
    sample = column.iloc[:_SAMPLE_ROW_COUNT]
    return _has_node_ids(sample, node_ids) and sample.nunique() > len(sample) / 2


def _find_candidate_id_column(table: AttributeTable, node_ids: pd.Index) -> Hashable | None:
    """Finds an attribute column that could serve as the ids."""
    name, first = next(table.cells.items())
    is_float = first.dtype.kind == "f"  # ids such as 0704.0001, or integer ids with a missing value
    if (is_float or first.dtype == "str") and first.is_unique:
        keys = pd.to_numeric(format_ids(node_ids), errors="coerce") if is_float else format_ids(node_ids)
        if first.isin(keys).mean() >= _MIN_ID_FRACTION:
            return name
    names = (name for name, column in table.cells.items() if is_id_candidate(column) and column.is_unique)
    return next((name for name in names if _is_id_column(table.cells[name], node_ids)), None)


def _select_id_column(table: AttributeTable, node_ids: pd.Index) -> AttributeTable:
    """Corrects the reader's choice of ids, which it made without the embeddings.

    The column that is named as `node_ids` wins. In a table without ids, a first column of node ids is next.
    """
    id_name = None if node_ids.name is None else str(node_ids.name)
    if id_name and table.ids is not None and str(table.ids.name).casefold() == id_name.casefold():
        return dataclasses.replace(table, ids_inferred=False)
    cells, name = table.cells, find_column(table.cells, id_name) if id_name else None
    if name is None or _compute_match_fraction(cells[name], node_ids) < _MIN_OVERLAP_FRACTION:
        name, first = next(cells.items())
        if table.ids is not None or isinstance(node_ids, pd.RangeIndex) or not _is_key(first, node_ids):
            return table
    if table.ids is not None and table.ids.name is not None:
        cells = pd.concat([table.ids.to_frame(index=False), cells], axis=1)
    if cells.shape[1] == 1:
        return table
    indexed = read_attributes(cells, id_column=str(name))
    return dataclasses.replace(indexed, decimal=table.decimal, notes=table.notes + indexed.notes)


def _is_key(column: pd.Series, node_ids: pd.Index) -> bool:
    """Tests whether `column` identifies its rows' nodes, even if it repeats, and is not an attribute."""
    if (
        _has_node_ids(column, node_ids)
        and column.nunique() > _MAX_CLASS_COUNT
        and not has_only_digits(column)
    ):
        return True
    return (column.is_unique or len(column) != len(node_ids)) and _is_id_column(column, node_ids)


def _reject_rival_id_column(
    table: AttributeTable, ids: pd.Index, node_ids: pd.Index, node_indices: np.ndarray
) -> None:
    """Raises `InputError` if a column that is named like an id would assign the rows to other nodes."""
    if not (names := list(filter(is_id_name, table.cells))):
        return
    # Integers match by accident, as a serial number does. Text does not.
    is_numeric, is_primary = has_only_digits(ids), is_primary_id_name(ids.name)
    if not is_numeric and (is_primary or ids.name is None):
        return
    min_fraction = _MIN_ID_FRACTION * np.mean(node_indices >= 0)
    for name in names:
        column = table.cells[name]
        distinct_count = format_ids(column).nunique()
        # Beside a serial number, the true ids may repeat, as they do with several annotators.
        may_repeat = (
            is_numeric and not is_primary and (is_primary_id_name(name) or distinct_count > len(ids) / 2)
        )
        if (
            (may_repeat or distinct_count == len(ids))
            and _compute_match_fraction(column, node_ids) >= min_fraction
            and not np.array_equal(match_ids(format_ids(column).fillna(""), node_ids)[0], node_indices)
        ):
            first = "The unnamed first column" if ids.name is None else f"Column {table.id_name!r}"
            raise InputError(
                f"{first} and column {name!r} of the attributes both match the embeddings' ids. Name the id "
                f"column with {format_option('id_column')}, or give it the name of the embeddings' id column."
            )


def _validate_id_column(table: AttributeTable, ids: pd.Index, node_ids: pd.Index, matched_count: int) -> None:
    """Raises `InputError` if `ids` hardly overlap `node_ids`, lost a row to the header, or count rows."""
    option = format_option("id_column")
    if not matched_count or matched_count < _MIN_OVERLAP_FRACTION * min(len(ids), len(node_ids)):
        candidate = _find_candidate_id_column(table, node_ids)
        hint = "" if candidate is None else f", as {candidate!r} seems to"
        raise InputError(
            f"The embeddings and the attributes have {matched_count} ids in common. The embeddings have "
            f"{format_examples(node_ids)}; the attributes have {format_examples(ids)} in column "
            f"{table.id_name!r}. Check that the files belong together. If another column holds the "
            f"ids{hint}, name it with {option} (for the embeddings, {format_option('embedding_id_column')})."
        )
    if _is_header_a_data_row(table) and table.id_name in format_ids(node_ids).difference(format_ids(ids)):
        raise InputError(
            f"The attributes seem to have no header: their first row begins with the id {table.id_name!r}. "
            "Add a row that names the columns."
        )
    # Row numbers match integer ids by accident.
    if table.ids_inferred and not is_id_name(ids.name) and has_only_digits(ids):
        is_row_counter = ids.name is None or (_is_row_numbering(ids) and _is_ascending(ids))
        is_checked = is_row_counter and len(ids) > _SMALL_TABLE_ROW_COUNT
        if is_checked and (candidate := _find_candidate_id_column(table, node_ids)) is not None:
            raise InputError(
                f"The attributes' first column may be row numbers, and column {candidate!r} also matches the "
                f"embeddings' ids. Name the id column with {option} (add a header for it if it has none)."
            )


def _is_header_a_data_row(table: AttributeTable) -> bool:
    """Tests whether the column names look like values. A name such as "word" may be a node id by accident."""
    for name, column in table.cells.items():
        is_number = column.dtype.kind in "iuf" and FLOAT_PATTERN.fullmatch(str(name))
        if (is_number and float(name) <= column.max()) or (column.dtype == "str" and (column == name).any()):
            return True
    return any(map(str.isdigit, table.id_name))


def _is_row_numbering(ids: pd.Index) -> bool:
    """Tests whether `ids` are a permutation of 0 to n − 1, or of 1 to n."""
    if not has_only_digits(ids):
        return False
    numbers = format_ids(ids).astype("int64").to_numpy()
    return bool(numbers.min() <= 1 and np.ptp(numbers) == len(ids) - 1)


def _is_ascending(ids: pd.Index) -> bool:
    """Tests whether integer `ids` are sorted."""
    return format_ids(ids).astype("int64").is_monotonic_increasing


def _join_by_position(sources: LoadedSources, table: AttributeTable) -> JoinedTable:
    """Matches row i with node i, where one side has no ids."""
    node_count, row_count, notes = sources.node_count, len(table.cells), _collect_notes(sources, table)
    hint = ""
    if sources.ids is None or isinstance(sources.ids, pd.RangeIndex):
        ids, side = table.ids, "embeddings"
        if ids is not None and table.ids_inferred:
            option = format_option("id_column", "")
            hint = f" If {table.id_name!r} holds no ids, pass {option}."
            if not is_id_name(table.id_name):
                notes += (f"Column {table.id_name!r} is taken as the ids. If it holds none, pass {option}.",)
    else:
        ids, side = sources.ids, "attributes"
        if table.ids_inferred and (candidate := _find_candidate_id_column(table, ids)) is not None:
            remedy = f"Name it with {format_option('id_column')}."
            raise InputError(f"Column {candidate!r} of the attributes seems to hold the ids. {remedy}")
        name, first = next(table.cells.items())
        if node_count != row_count and _has_node_ids(first, ids) and not first.is_unique:
            hint = f" If {name!r} holds the ids, they are repeated: keep one row for each."
    if node_count == (row_count if table.nonempty_row_mask is None else len(table.nonempty_row_mask)) + 1:
        hint += " If the attributes' first row is data, add a header above it."
    remedy = f"Add ids to the {side} (a first column, or 'ids' in a .npz file), or name their id column."
    node_indices, nonempty_mask = np.arange(row_count), table.nonempty_row_mask
    if node_count != row_count:
        if nonempty_mask is None or len(nonempty_mask) < node_count or nonempty_mask[node_count:].any():
            raise InputError(
                f"The {side} have no ids, so rows can only be matched by position, but there are "
                f"{node_count:,} embeddings and {row_count:,} rows of attributes. {remedy}{hint}"
            )
        node_indices = np.flatnonzero(nonempty_mask)  # empty rows are placeholders for unknown nodes
    if ids is not None and _is_row_numbering(ids) and not _is_ascending(ids):
        raise InputError(
            f"The {side} have no ids, and those of the other side ({format_examples(ids)}) are unsorted "
            f"row numbers, so rows could be matched by position or by number. {remedy}{hint}"
        )
    return JoinedTable(table.cells, node_indices, ids, JoinReport(node_count, row_count, notes=notes))
