"""Reads embeddings and attribute tables from files, frames or arrays, and validates their ids."""

import contextlib
import dataclasses
import os
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io import formats, layout, packed
from points_jax.io.files import LabeledMatrix, Path, RawTable, ReadOptions, compute_block_size, prefix_errors
from points_jax.io.formats import frames
from points_jax.io.ids import UNNAMED, drop_duplicate_rows, list_value_columns, select_id_column
from points_jax.io.numbers import parse_numbers
from points_jax.io.vectors import extract_vectors, read_float_frame

type Source = Any  # a path, an array, or a pandas, Polars or Arrow frame


@dataclasses.dataclass(frozen=True)
class Embeddings:
    """One vector for each node."""

    ids: pd.Index | None  # (node_count,), verbatim from text, and in their own dtype from a typed source
    id_name: str
    values: np.ndarray  # (node_count, d)
    notes: tuple[str, ...] = ()  # the reader's decisions, for the summary
    dimension_names: tuple[str, ...] | None = None  # if the source has a named column for each dimension


@dataclasses.dataclass(frozen=True)
class AttributeTable:
    """One row of attributes for each id."""

    ids: pd.Index | None  # (row_count,)
    id_name: str
    cells: pd.DataFrame  # (row_count, column_count), without the ids
    decimal: str = "."
    notes: tuple[str, ...] = ()
    ids_inferred: bool = False  # whether `id_column` was None
    # For a source with empty rows and no ids: which of its rows are in `cells`.
    nonempty_row_mask: np.ndarray | None = None


def read_embeddings(
    source: Source, *, id_column: str | None = None, encoding: str = "utf-8", allow_missing: bool = False
) -> Embeddings:
    """Reads one vector for each node, and drops duplicate rows and a final total row.

    Args:
      source: a path, a (node_count, d) array, or a frame.
      id_column: the name of the id column. None detects it, and "" means that there are no ids.
      encoding: the encoding of a text file.
      allow_missing: whether a vector may be missing. Its row is then all NaN.

    Returns:
      The embeddings. Their `values` may be read-only, or a view of a `source` in memory.

    Raises:
      InputError: `source` is unreadable or ambiguous, or has non-finite values or conflicting ids.
    """
    options = ReadOptions("embeddings", encoding, id_column)
    with _translate_read_errors(source, options):
        matrix = read_float_frame(source, id_column) or _read_source(source, options)
        if isinstance(matrix, RawTable):
            matrix = extract_vectors(matrix, id_column, allow_missing)
        ids, values, notes = matrix.ids, matrix.values, list(matrix.notes)
        _validate_finite(values, ids, allow_missing)
        if packed.has_packed_bits(values):
            raise InputError(
                "its values seem to be bits packed into bytes, whose distances are meaningless. Pass "
                "`np.unpackbits(values.astype('uint8'), axis=1)`; or, if they are amounts, `values / 256`."
            )
        if values.dtype == np.uint8 and values.max() > 127:  # uncorrelated bits cannot be recognized
            notes.append("Bytes are read as amounts. If they are packed bits, apply `np.unpackbits` first.")
        if ids is not None:
            if layout.is_total_label(ids.array[-1]) and layout.find_summed_columns(values).mean() >= 0.5:
                ids, values, notes = ids.iloc[:-1], values[:-1], [*notes, layout.TOTAL_ROW_NOTE]
            ids, values = drop_duplicate_rows(ids, values, "embedding_id_column", notes)
    index, id_name = _to_index_and_name(ids)
    if index is None and isinstance(source, pd.DataFrame):
        index = pd.RangeIndex(len(values))
    return Embeddings(index, id_name, values, tuple(notes), tuple(matrix.columns or ()) or None)


def read_attributes(
    source: Source,
    *,
    id_column: str | None = None,
    encoding: str = "utf-8",
    decimal: str | None = None,
    verbatim: Collection[str] = (),
    non_id_columns: Collection[str] = (),
) -> AttributeTable:
    """Reads an attribute table, and drops duplicate rows and a final total row.

    Args:
      source: a path, a (row_count, column_count) array, or a frame.
      id_column: the name of the id column. None detects it, and "" means that there are no ids.
      encoding: the encoding of a text file.
      decimal: "." or ",". None detects it.
      verbatim: the names of columns whose text is not converted.
      non_id_columns: the names of columns that are never detected as the ids.

    Returns:
      The table. From a text file or a workbook, columns of numbers and missing-value markers are numeric.

    Raises:
      InputError: `source` is unreadable or ambiguous, or has no attributes, or blank or conflicting ids.
    """
    options = ReadOptions("attributes", encoding, id_column)
    with _translate_read_errors(source, options):
        contents = _read_source(source, options)
        notes, row_mask = list(contents.notes), None
        if isinstance(contents, RawTable):
            frame = pd.concat(contents.blocks)
            if layout.has_total_row(frame, contents, decimal):
                frame, notes = frame.iloc[:-1], [*notes, layout.TOTAL_ROW_NOTE]
            column = select_id_column(frame, id_column, contents.ids_first)
            if id_column is None and column in non_id_columns:
                others = frame.drop(columns=list(non_id_columns), errors="ignore")
                column = None if others.empty else select_id_column(others, None, ids_first=False)
            ids, cells = None if column is None else frame[column], frame[list_value_columns(frame, column)]
            row_mask = _find_nonempty_rows(cells, contents) if ids is None else None
            if not contents.is_typed:
                cells, decimal = parse_numbers(cells, decimal, contents.delimiter, verbatim, exact=True)
        else:
            names = contents.columns or [str(index) for index in range(contents.values.shape[1])]
            ids, cells = contents.ids, pd.DataFrame(contents.values, columns=names, copy=False)
        if cells.empty:
            raise InputError(
                "it has no attribute column. Separate cells by commas, semicolons or tabs; "
                f"if the only column does not contain ids, pass {format_option('id_column', '')}."
            )
        if ids is not None:
            ids, cells = drop_duplicate_rows(ids, cells, "id_column", notes)
    index, id_name = _to_index_and_name(ids)
    cells = cells.reset_index(drop=True)
    return AttributeTable(index, id_name, cells, decimal or ".", tuple(notes), id_column is None, row_mask)


def read_embedding_shape(path: Path) -> tuple[int, int] | None:
    """Reads only the metadata of an embedding file.

    Args:
      path: a file, or a directory of Parquet parts.

    Returns:
      (node_count, d), or None if the file declares no shape or is unreadable.
    """
    with contextlib.suppress(InputError), _translate_read_errors(path, ReadOptions("embeddings")):
        return formats.select_input_format(path).read_shape(path)
    return None


@contextlib.contextmanager
def _translate_read_errors(source: Source, options: ReadOptions) -> Iterator[None]:
    """Converts decoding and I/O errors to InputError, and names `source` in every message."""
    name = source if isinstance(source, str | os.PathLike) else f"The {options.role}"
    try:
        with prefix_errors(name):
            yield
    except UnicodeError as error:
        remedy = f"Name its encoding with {format_option('encoding')} (such as cp1252 or utf-16)"
        raise InputError(f"{name} is not {options.encoding} text. {remedy}, or save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or truncated ({error})"
        raise InputError(f"{name} cannot be read: {cause}.") from error


def _read_source(source: Source, options: ReadOptions) -> RawTable | LabeledMatrix:
    """Dispatches to the reader of a file format, or of objects in memory."""
    if isinstance(source, str | os.PathLike):
        return formats.select_input_format(source).read(source, options)
    return frames.read(source, options)


def _find_nonempty_rows(cells: pd.DataFrame, table: RawTable) -> np.ndarray | None:
    """Masks the non-empty rows among those that may represent a node. Returns None if none is empty."""
    empty_lines = [line for line, width in table.empty_rows if width >= cells.shape[1]]
    is_double_spaced = cells.shape[1] > 1 and (np.diff(cells.index) == 2).all()
    if not empty_lines and not is_double_spaced:
        empty_lines = [line for line, _ in table.empty_rows]
    return np.isin(np.union1d(cells.index, empty_lines), cells.index) if empty_lines else None


def _to_index_and_name(ids: pd.Series | None) -> tuple[pd.Index | None, str]:
    """Converts the id column to an index and its name in outputs, which is "id" unless the source has one."""
    if ids is None:
        return None, "id"
    name = None if ids.name in (UNNAMED, "column_1") else ids.name
    return pd.Index(ids.array, name=name), "id" if name is None else str(name)


def _validate_finite(values: np.ndarray, ids: pd.Series | None, allow_missing_rows: bool) -> None:
    """Rejects the first row with NaN or infinity, unless it is all NaN and `allow_missing_rows` is set."""
    block_size = compute_block_size(values.shape[1])
    for start in range(0, len(values), block_size):
        block = values[start : start + block_size]
        valid_mask = np.isfinite(block).all(axis=1) | (allow_missing_rows and np.isnan(block).all(axis=1))
        if not valid_mask.all():
            index = start + int(valid_mask.argmin())
            row = f"row {index + 1}"
            if ids is not None:
                row = f"{ids.index.name} {ids.index[index]} (id '{ids.iloc[index]}')"
            raise InputError(f"{row} has a missing value, NaN or infinity. Correct or remove that row.")
