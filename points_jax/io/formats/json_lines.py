"""JSON Lines, and JSON documents that contain the same records.

Python's parser is used because Arrow's converts large integers to floats, and strings to timestamps.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

import pandas as pd

from points_jax.errors import InputError
from points_jax.io.cells import format_column
from points_jax.io.files import CODE_FENCE, Path, RawTable, ReadOptions, compute_block_size, read_lines
from points_jax.io.numbers import is_exact_float

type NumberedValue = tuple[int, object]

_CHARACTERS_PER_NUMBER = 10
_NON_WHITESPACE = re.compile(r"\S")


def read(path: Path, options: ReadOptions) -> RawTable:
    """Reads embeddings in blocks, and attributes as one block so that each column has one dtype."""
    decoder = json.JSONDecoder(parse_float=None if options.for_embeddings else _parse_exact_float)
    lines = ("\n" if CODE_FENCE.fullmatch(line) else line for line in read_lines(path, options.encoding))
    values = _decode_values(enumerate(lines, 1), decoder)
    if not (head := list(itertools.islice(values, 2))):
        raise InputError("it is empty.")
    values, unit = itertools.chain(head, values), "line"
    if len(head) == 1 and (records := _extract_records(head[0][1], options)) is not None:
        values, unit = enumerate(records, 1), "record"
    size = None
    if options.for_embeddings:
        size = compute_block_size(len(str(head[0][1])) // _CHARACTERS_PER_NUMBER)
    return RawTable(_to_frame(rows, unit) for rows in iter(lambda: list(itertools.islice(values, size)), []))


def _parse_exact_float(text: str) -> float | Decimal:
    """Parses a float, or a Decimal if float64 would lose digits."""
    return float(text) if is_exact_float(text) else Decimal(text)


def _decode_values(lines: Iterator[tuple[int, str]], decoder: json.JSONDecoder) -> Iterator[NumberedValue]:
    """Yields each JSON value and its line number. A multi-line value loads the rest of the file at once."""
    for first_line, text in lines:
        line, start, has_all_lines = first_line, 0, False
        while token := _NON_WHITESPACE.search(text, start):
            try:
                value, end = decoder.raw_decode(text, token.start())
            except json.JSONDecodeError as error:
                if has_all_lines or text[error.pos :].strip():
                    raise InputError(
                        f"line {first_line + error.lineno - 1} is not valid JSON ({error.msg}, at character "
                        f"{error.colno}). If the file is truncated, export it again."
                    ) from None
                text, has_all_lines = text + "".join(rest for _, rest in lines), True
            except (RecursionError, ValueError) as error:
                raise InputError(f"line {first_line} cannot be read ({error}).") from None
            else:
                yield line + text.count("\n", start, token.start()), value
                line, start = line + text.count("\n", start, end), end


def _extract_records(document: object, options: ReadOptions) -> list[object] | None:
    """Extracts the rows of a file with one JSON value. Returns None if that value is itself a row."""
    if not document:
        raise InputError("it has no rows.")
    if not isinstance(document, dict):
        return document if isinstance(document, list) and isinstance(document[0], dict | list) else None
    inner = [pair for value in document.values() if isinstance(value, dict) for pair in value.items()]
    lists = {key: value for key, value in [*inner, *document.items()] if isinstance(value, list) and value}
    nested = [value for value in lists.values() if isinstance(value[0], dict | list)]
    if nested and len(nested[0]) > 1:  # records under one key, as in API responses, or one key per column
        columns = {key: value for key, value in lists.items() if len(value) == len(nested[0])}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return nested[0] if len(columns) == 1 else list(rows)
    if options.for_embeddings and lists == document and len(lists) > 1:
        return [{"id": key, "vector": vector} for key, vector in lists.items()]
    if all(isinstance(value, dict) for value in document.values()):
        example = "in pandas, `to_json(orient='records', lines=True)`"
        raise InputError(f"its keys may name rows or columns. Write one record on each line ({example}).")
    return None


def _to_record(value: object) -> Mapping[str, object]:
    """Names the fields of a row that is not a JSON object."""
    if isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        return {f"column_{number}": item for number, item in enumerate(value, 1)}
    return value if isinstance(value, dict) else {"values": value}


def _to_frame(rows: Sequence[NumberedValue], unit: str) -> pd.DataFrame:
    """Converts rows to a block that is indexed by their numbers."""
    index = pd.Index([number for number, _ in rows], name=unit)
    frame = pd.DataFrame([_to_record(value) for _, value in rows], index, dtype=object)
    if frame.empty:
        raise InputError("its records have no fields.")
    return pd.DataFrame({name: _infer_column_dtype(column) for name, column in frame.items()})


def _infer_column_dtype(column: pd.Series) -> pd.Series:
    """Converts an object column to the narrowest dtype that loses nothing."""
    types = set(map(type, column.dropna()))
    if types in ({int}, {bool}):  # missing values must not turn them into floats
        values = column.dropna().convert_dtypes() if column.hasnans else column.infer_objects()
        return values.reindex(column.index)
    if types <= {int, float}:
        return column.astype(float)
    if types <= {int, float, Decimal}:
        return column.map(lambda number: Decimal(str(number)), na_action="ignore")
    return column if types & {list, dict} else format_column(column)
