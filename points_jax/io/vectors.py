"""Extracts the embeddings from a table, which has one vector column or one column for each dimension."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar

from points_jax.errors import InputError, format_option
from points_jax.io import cells, files, ids, packed
from points_jax.io.files import LabeledMatrix, RawTable, VectorBlock, concatenate_blocks, format_examples
from points_jax.io.formats import frames
from points_jax.io.numbers import COMPLEX_REMEDY, TEXT_REMEDY, is_number, parse_matrix

_VECTOR_NAME = re.compile(r"emb|vec|feature", re.IGNORECASE)
_COMPLEX = re.compile(r"[\[( ]*-?[\d.]+(e[-+]?\d+)? *[-+][\d.]+(e[-+]?\d+)?[ij]\b")
_SAMPLE_SIZE = 8


def read_float_frame(source: object, id_name: str | None) -> LabeledMatrix | None:
    """Reads a pandas frame of floats indexed by id without any detection; returns None for other input."""
    if id_name is not None or not isinstance(source, pd.DataFrame) or source.empty:
        return None
    index, names = source.index, tuple(map(str, source.columns.tolist()))
    if index.nlevels > 1 or frames.is_default_index(index) or not _has_no_id_name(names, str(index.name)):
        return None
    if set(source.dtypes.tolist()) not in ({np.dtype(np.float32)}, {np.dtype(np.float64)}):
        return None
    labels = pd.Series(index.array, files.make_row_numbers(len(index)), name=index.name, copy=False)
    if (values := source.to_numpy()).dtype != np.float32:
        values = concatenate_blocks([(None, values)]).values
    return LabeledMatrix(labels, np.ascontiguousarray(values), names)


@functools.lru_cache(maxsize=16)
def _has_no_id_name(names: tuple[str, ...], index_name: str) -> bool:
    """Tests that the column names are unique, and that none may name the ids."""
    has_id_name = any(name in (ids.UNNAMED, index_name) or ids.is_id_name(name) for name in names)
    return not has_id_name and len(set(names)) == len(names)


def extract_vectors(table: RawTable, id_name: str | None, allow_missing_rows: bool) -> LabeledMatrix:
    """Finds the ids and the vectors. With `allow_missing_rows`, an empty vector cell gives a row of NaN."""
    head = _flatten_records(next(table.blocks))
    blocks = itertools.chain([head], map(_flatten_records, table.blocks))
    sample = _select_complete_rows(head) if allow_missing_rows else head.iloc[:_SAMPLE_SIZE]
    requested_column = ids.find_column(head, id_name) if id_name else None
    if (vector_column := _detect_vector_column(sample, requested_column, table.has_header)) is None:
        id_column = ids.select_id_column(head, id_name, _infer_ids_first(head, table.ids_first))
        if id_name is None and id_column is not None:
            _reject_mixed_delimiters(head[id_column].iloc[:_SAMPLE_SIZE])
        names = ids.list_value_columns(head, id_column)
        matrix = concatenate_blocks(_parse_dimension_columns(blocks, id_column, names, table.delimiter))
        columns = [str(name) for name in names] if table.has_header else None
        return dataclasses.replace(matrix, columns=columns, notes=table.notes)
    metadata = head.drop(columns=[vector_column])
    if id_name is None:
        id_column = ids.detect_id_in_metadata(metadata, table.ids_first)
    else:
        id_column = ids.select_id_column(metadata, id_name, None)
    notes = list(table.notes)
    if ignored := format_examples(ids.list_value_columns(metadata, id_column), 20):
        id_source = "there are no ids" if id_column is None else f"the ids in {id_column!r}"
        notes.append(f"The vectors are in column {vector_column!r}, and {id_source}. Left out: {ignored}.")
    template = None
    if allow_missing_rows:
        column = sample[vector_column]
        template = cells.parse_vector_column(column[~cells.compute_missing_mask(column)])
    parts = ((_copy_ids(block, id_column), _parse_block(block, vector_column, template)) for block in blocks)
    return dataclasses.replace(concatenate_blocks(parts), notes=notes)


def _select_complete_rows(head: pd.DataFrame) -> pd.DataFrame:
    """Samples the rows with the fewest missing values in columns that may contain vectors."""
    names = [name for name, dtype in head.dtypes.items() if dtype.kind == "O"]
    masks = (cells.compute_missing_mask(head[name]) for name in names)
    return head.iloc[np.argsort(sum(masks, np.zeros(len(head))), stable=True)[:_SAMPLE_SIZE]]


def _parse_block(block: pd.DataFrame, name: Hashable, template: np.ndarray | None) -> np.ndarray:
    """Parses the column `name`. A `template` allows missing cells, and gives an all-missing block's width."""
    column = _get_column(block, name)
    if template is None:
        return cells.parse_vector_column(column)
    present_mask = ~cells.compute_missing_mask(column).to_numpy()
    vectors = cells.parse_vector_column(column[present_mask]) if present_mask.any() else template[:0]
    matrix = np.full((len(column), vectors.shape[1]), np.nan, np.result_type(vectors, np.float32))
    matrix[present_mask] = vectors
    return matrix


def _flatten_records(block: pd.DataFrame) -> pd.DataFrame:
    """Expands nested records, as embedding APIs return them, into columns such as `data.embedding`."""
    for name in [name for name, dtype in block.dtypes.items() if dtype.kind == "O" and dtype != "str"]:
        if any(map(_to_record, block[name].dropna().iloc[:1])):
            fields = pd.DataFrame(list(map(_to_record, block[name].tolist())), block.index, dtype=object)
            fields = _flatten_records(fields.add_prefix(f"{name}."))
            block = pd.concat([block.drop(columns=[name]), fields], axis=1)
    return block


def _to_record(cell: object) -> object:
    """Returns the record in `cell`, which may be wrapped in a one-element list; or an empty record."""
    if isinstance(cell, list | np.ndarray) and len(cell) == 1:
        cell = cell[0]
    return cell if cells.is_record(cell) else {}


def _detect_vector_column(sample: pd.DataFrame, id_column: Hashable, has_header: bool) -> Hashable | None:
    """Detects the column of embeddings, if any. Lists of integers rank last: they may be tokens or ids."""
    widths, fractional, scalar_count = {}, [], 0
    for name, column in zip(sample.columns, sample.to_numpy(object).T, strict=True):
        present = [cell for cell in column if not is_scalar(cell) or (pd.notna(cell) and cell != "")]
        vectors = list(filter(None, map(cells.sniff_vector, present)))
        if name != id_column and len(vectors) > len(present) / 2:
            widths[name] = max(map(len, vectors))
            fractional += [name] * any(number % 1 > 0 for vector in vectors for number in vector)
        else:
            scalar_count += any(map(_is_fractional, present))
    named = [name for name in widths if _VECTOR_NAME.search(str(name))]
    if not fractional and not named:
        _reject_unreadable_vectors(sample, named_only=bool(widths))
    if not widths:
        return None
    candidates = [name for name in named if name in fractional] or fractional or named or list(widths)
    if len(ambiguous := candidates if has_header else widths) > 1:
        raise InputError(f"the columns {format_examples(ambiguous)} all contain vectors. Keep only one.")
    if candidates[0] in named or widths[candidates[0]] > scalar_count:
        return candidates[0]
    if candidates[0] == sample.columns[0] and not fractional:  # ids such as (3, 4)
        return None
    raise InputError(
        f"the embedding may be the vectors in column {candidates[0]!r}, or the {scalar_count} columns of "
        "numbers. Rename that column to 'embedding' if it is the embedding, and remove it otherwise."
    )


def _is_fractional(cell: object) -> bool:
    """Tests for a number, or its text, that is not an integer."""
    if isinstance(cell, str):
        return is_number(cell) and re.search(r"[.,]\d*[1-9]", cell) is not None
    return isinstance(cell, float | np.floating | Decimal) and float(cell) % 1 > 0


def _infer_ids_first(head: pd.DataFrame, ids_first: bool | None) -> bool | None:
    """Detects integer ids stored as floats, as R stores them, which would be mistaken for a dimension."""
    first = head.iloc[:, 0]
    if ids_first is None and first.dtype.kind == "f" and first.is_unique and (first % 1 == 0).all():
        has_fractions = any(map(_is_fractional, head.iloc[:_SAMPLE_SIZE, 1:].to_numpy(object).flat))
        return (has_fractions and len(head) > _SAMPLE_SIZE) or None
    return ids_first


def _reject_unreadable_vectors(sample: pd.DataFrame, named_only: bool) -> None:
    """Names the cause if the first row has vectors in a form that is not read."""
    for name, cell in zip(sample.columns, sample.iloc[:1].to_numpy(object).flat, strict=True):
        is_named = _VECTOR_NAME.search(str(name)) and not ids.is_id_name(name)
        if isinstance(cell, int | float | np.integer | np.floating) or (named_only and not is_named):
            continue
        if is_named and (isinstance(cell, bytes) or packed.BASE64_PATTERN.fullmatch(str(cell))):
            raise InputError(f"column {name!r} is bytes or base64, but not float32. Export lists of numbers.")
        items = list(cell) if isinstance(cell, list | np.ndarray) else re.findall(r"\[[^][]*]", str(cell))
        fields = (item.values() if cells.is_record(item) else [item] for item in items)
        if (count := sum(any(map(cells.sniff_vector, values)) for values in fields)) > 1:
            raise InputError(
                f"column {name!r} has {count:,} vectors in {sample.index.name} {sample.index[0]}. Write one "
                "record for each vector, or average them if they describe one node."
            )
        if _COMPLEX.match(str(cell)) and not ids.is_id_name(name):
            raise InputError(f"column {name!r} contains complex numbers. {COMPLEX_REMEDY}")


def _reject_mixed_delimiters(id_sample: pd.Series) -> None:
    """Raises InputError if every id ends in a delimiter and a number."""
    if id_sample.dtype == "str" and id_sample.str.contains(r"[,;|] ?-?\d+\.\d+$").all():
        raise InputError(
            f"ids such as {id_sample.iloc[0]!r} seem to end in the first number of their vector. Use one "
            f"delimiter, or confirm the id column with {format_option('embedding_id_column')}."
        )


def _get_column(block: pd.DataFrame, name: Hashable) -> pd.Series:
    """Returns the column `name`, or nulls if this block's records lack a field of earlier ones."""
    return block[name] if name in block else pd.Series(None, block.index, object, name)


def _copy_ids(block: pd.DataFrame, name: Hashable | None) -> pd.Series | None:
    """Copies the ids with `take`, because `copy` of Arrow strings would keep the whole block in memory."""
    if name is None:
        return None
    column = _get_column(block, name)
    return pd.Series(column.array.take(np.arange(len(column))), column.index, column.dtype, name)


def _parse_dimension_columns(
    blocks: Iterable[pd.DataFrame], id_column: Hashable | None, names: Sequence[Hashable], delimiter: str
) -> Iterator[VectorBlock]:
    """Converts the columns `names` of each block to a matrix."""
    if not names:
        raise InputError(f"it has one column, and no vectors such as [0.1, 0.2]. {TEXT_REMEDY}")
    for block in blocks:
        if extra := set(ids.list_value_columns(block, id_column)).difference(names):
            raise InputError(f"only later rows have {format_examples(extra)}. Give every row these columns.")
        frame = block.reindex(columns=names)
        dtypes = set(frame.dtypes)
        if all(dtype.kind in "biuf" for dtype in dtypes):
            is_float32 = dtypes == {np.dtype("float32")}
            vectors = frame.to_numpy(np.float32 if is_float32 else float, na_value=np.nan)
        else:
            text = frame if all(dtype == "str" for dtype in dtypes) else frame.apply(cells.format_column)
            vectors = parse_matrix(text, delimiter)
        yield _copy_ids(block, id_column), vectors
