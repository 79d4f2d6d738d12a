"""Converts table cells: any value to text, and lists, Spark structs or printed vectors to numbers."""

import decimal
import json
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from points_jax.errors import InputError
from points_jax.io import packed
from points_jax.io.numbers import FLOAT_PATTERN, find_invalid_float, has_substring, is_number

_BRACKETS = "[]{}() \t\r\n"
_SEPARATORS = ",;|"
_REPR_SYNTAX = r""", *(dtype|device|grad_fn)=.*|[A-Za-z_][\w.]*\(|["')]"""  # as in [np.float32(0.5), ...]
_TRUNCATED = r"\.\.\.|…|^\s*[\[{][^\]}]*$"
_PGVECTOR_SPARSE = re.compile(r"\{(?P<pairs>(\d+:[^,:}]++,?)*+)\}/(?P<size>\d+)")
_SPARK_SPARSE = re.compile(r"\((?P<size>\d+), ?\[(?P<indices>[\d, ]*)\], ?\[(?P<values>[^]]*)\]\)")
_BIT_STRING = re.compile("[01]{16,}")
_MAX_SPARSE_SIZE = 100_000
_ROW_REMEDY = "Correct or remove that row"


def format_cell(value: object) -> str:
    r"""Converts one value to text, without truncation.

    Args:
      value: a cell of any type.

    Returns:
      JSON for a list or struct, hexadecimal (`\xff00`) for unprintable bytes, and otherwise plain text.
    """
    if isinstance(value, bytes):
        text = value.decode(errors="surrogateescape")
        return text if text.isprintable() else f"\\x{value.hex()}"
    if isinstance(value, list | np.ndarray | Mapping):
        return json.dumps(_to_json_value(value), ensure_ascii=False)
    return f"{value:f}" if isinstance(value, decimal.Decimal) else str(value)


def format_column(column: pd.Series) -> pd.Series:
    """Converts a column to text, as `format_cell` does.

    Args:
      column: (row_count,) of any dtype.

    Returns:
      (row_count,) of dtype `str`, with the same index and the same missing values.
    """
    if column.dtype.kind in "biufmM" or pd.api.types.infer_dtype(column) == "string":
        return column.astype("str")  # pandas chooses one date format for the whole column
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = format_column(column.cat.categories.to_series()).array
        return pd.Series(categories.take(column.cat.codes.to_numpy(), allow_fill=True), column.index)
    cells = zip(column.tolist(), column.isna(), strict=True)
    return pd.Series([None if missing else format_cell(cell) for cell, missing in cells], column.index, "str")


def _to_json_value(value: object) -> object:
    """Converts `value` recursively to the types that JSON has."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.tolist()
    if isinstance(value, Mapping):
        return {format_cell(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_json_value(item) for item in value]
    return value if isinstance(value, int | float | None) else format_cell(value)


def sniff_vector(cell: object) -> Sequence[float] | None:
    """Returns the readable numbers in `cell` if it looks like a vector, even a malformed one.

    >>> sniff_vector("{0.5,2}"), sniff_vector("1;2"), sniff_vector("1,5"), sniff_vector("[see 2]")
    ([0.5, 2.0], [1.0, 2.0], None, None)
    """
    if is_record(cell):
        return None
    if packed.is_packed_floats(cell):
        return _to_vector(cell).tolist()
    if isinstance(cell, bytes):
        return None
    if not isinstance(cell, str) or _is_encoded_vector(cell):
        try:
            return _to_vector(cell).tolist() or None
        except (TypeError, ValueError):  # `parse_vector_column` reports a malformed sparse vector
            return [np.nan] if isinstance(cell, str | Mapping) else None
    if is_number(cell):
        return None
    bare = re.sub(_REPR_SYNTAX, "", cell).strip(_BRACKETS)
    fields = re.split(rf"[{_SEPARATORS} \r\n]|-?\.\.\.|…", bare)
    numbers = [float(field) for field in fields if FLOAT_PATTERN.fullmatch(field)]
    words = {field.lower() for field in fields if not FLOAT_PATTERN.fullmatch(field)}
    min_length = 1 if cell.startswith(("[", "{")) else 2
    return numbers if len(numbers) >= min_length and words <= {"", "null", "none", "-"} else None


def is_record(cell: object) -> bool:
    """Returns whether `cell` is a mapping other than a Spark ML vector struct."""
    spark_fields = {"type", "size", "indices", "values"}
    return isinstance(cell, Mapping) and not {"type", "values"} <= cell.keys() <= spark_fields


def compute_missing_mask(column: pd.Series) -> pd.Series:
    """Returns a mask of the cells that are null or empty text."""
    return column.isna() | (column.dtype == "str" and column == "")


def parse_vector_column(column: pd.Series) -> np.ndarray:
    """Converts a column of vectors to a (row_count, d) matrix. Errors cite its index as line numbers."""
    if (missing_mask := compute_missing_mask(column)).any():
        cause = "is missing, or its record has several vectors" if "." in str(column.name) else "is missing"
        raise _make_vector_error(column, missing_mask.argmax(), cause)
    # Spark chooses between sparse and dense for each row, so the first cell is not representative.
    is_text = pd.api.types.infer_dtype(column) == "string"
    is_encoded = is_text and (
        _is_encoded_vector(first := column.iloc[0]) or packed.BASE64_PATTERN.fullmatch(first)
    )
    if is_text and not is_encoded and not column.str.match(r"\(\d+, ?\[").any():
        return _parse_printed_vectors(column)
    vectors = []
    for index, cell in enumerate(column.tolist()):
        try:
            vectors.append(_to_vector(cell))
        except (TypeError, ValueError) as error:
            raise _make_vector_error(column, index, f"cannot be read ({error})") from None
    _validate_lengths(column, np.array([len(vector) for vector in vectors]))
    return np.array(vectors)


def _is_encoded_vector(text: str) -> bool:
    """Detects a sparse vector or a bit string."""
    return any(pattern.fullmatch(text) for pattern in (_PGVECTOR_SPARSE, _SPARK_SPARSE, _BIT_STRING))


def _to_vector(cell: object) -> np.ndarray:
    """Converts one cell to a 1-D array. Raises TypeError or ValueError if it is not a vector."""
    if isinstance(cell, bytes) or (isinstance(cell, str) and packed.BASE64_PATTERN.fullmatch(cell)):
        return packed.decode_floats(cell)
    if isinstance(cell, str):
        return _decode_vector(cell)
    if isinstance(cell, Mapping) and not is_record(cell):
        if cell.get("indices") is None:
            return _to_vector(cell["values"])
        return _densify_vector(int(cell.get("size", 0)), cell["indices"], cell["values"])
    array = np.asarray(cell)
    if array.ndim == 1 and len(array) and is_record(array[0]) and array[0].keys() <= {"element", "item"}:
        return _to_vector([value for item in array for value in item.values()])  # as BigQuery exports a list
    if array.dtype.kind == "O" and array.shape == (1,) and np.ndim(array[0]):
        return _to_vector(array[0])
    if not array.ndim or array.size != array.shape[-1] or array.dtype.kind == "c":
        raise ValueError("it is not one list of real numbers")
    return array.ravel() if array.dtype.kind in "biuf" else array.ravel().astype(float)


def _decode_vector(text: str) -> np.ndarray:
    """Parses a pgvector or Spark sparse vector, a bit string, or a comma-separated list."""
    if match := _PGVECTOR_SPARSE.fullmatch(text):
        fields = re.findall("[^,:]+", match["pairs"])
        return _densify_vector(int(match["size"]), [int(index) - 1 for index in fields[::2]], fields[1::2])
    if match := _SPARK_SPARSE.fullmatch(text):
        indices, values = (match[group].replace(",", " ").split() for group in ("indices", "values"))
        return _densify_vector(int(match["size"]), indices, values)
    return np.array(list(text) if _BIT_STRING.fullmatch(text) else text.strip(_BRACKETS).split(","), float)


def _densify_vector(size: int, indices: Sequence[object], values: Sequence[object]) -> np.ndarray:
    """Scatters `values` into `size` zeros, at zero-based `indices`."""
    if size > _MAX_SPARSE_SIZE:
        raise ValueError(f"its {size:,} dimensions exceed the limit of {_MAX_SPARSE_SIZE:,}")
    index_array = np.array(indices, int)
    if len(index_array) != len(values) or ((index_array < 0) | (index_array >= size)).any():
        raise ValueError(f"its indices do not match its values or its size of {size}")
    vector = np.zeros(size)
    vector[index_array] = np.array(values, float)
    return vector


def _parse_printed_vectors(column: pd.Series) -> np.ndarray:
    """Parses dense vectors in text form, with vectorized Arrow kernels."""
    text = pa.array(column.astype("str"))
    if (truncated_index := pc.index(pc.match_substring_regex(text, _TRUNCATED), True).as_py()) >= 0:
        remedy = "Export the vectors again, as Parquet or as lists (`vector.tolist()`)"
        raise _make_vector_error(column, truncated_index, "was truncated when it was printed", remedy)
    if any(has_substring(text, character) for character in "(\"'"):
        text = pc.replace_substring_regex(text, f"(?s){_REPR_SYNTAX}", "")
    separators = [separator for separator in _SEPARATORS if has_substring(text, separator)]
    has_other_separator = len(separators) > 1 or re.search(r"\d +[-+]?\d", column.iloc[0])
    if "," in separators and has_other_separator and not has_substring(text, "."):
        text = pc.replace_substring(text, ",", ".")  # the commas are decimal separators
    for separator in separators:
        text = pc.replace_substring(text, separator, " ")
    vectors = pc.ascii_split_whitespace(pc.utf8_trim(text, _BRACKETS))
    _validate_lengths(column, np.asarray(pc.list_value_length(vectors)))
    fields = pc.list_flatten(vectors)
    try:
        return np.asarray(fields.cast(pa.float64())).reshape(len(column), -1)
    except pa.ArrowInvalid:
        field_index, field = find_invalid_float(fields)
        row_index = field_index // (len(fields) // len(column))
        raise _make_vector_error(column, row_index, f"has {field[:60]!r} among its numbers") from None


def _validate_lengths(column: pd.Series, lengths: np.ndarray) -> None:
    """Rejects the first vector whose length is not the most common one."""
    expected = np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax() + 1
    if (lengths != expected).any():
        index = int(np.argmax(lengths != expected))
        raise _make_vector_error(column, index, f"has {lengths[index]} numbers, but others have {expected}")


def _make_vector_error(column: pd.Series, index: int, cause: str, remedy: str = _ROW_REMEDY) -> InputError:
    """Builds an error that names the column and the line of the cell at `index`."""
    location = f"{column.index.name} {column.index[index]}"
    return InputError(f"the vector in column {column.name!r}, {location}, {cause}. {remedy}.")
