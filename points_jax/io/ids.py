"""Node ids: detection of their column, validation, normalization and matching."""

import re
import uuid
from collections.abc import Hashable

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_column, sniff_vector
from points_jax.io.files import format_examples
from points_jax.io.numbers import MAX_EXACT_INTEGER

UNNAMED = "Unnamed: 0"  # pandas' name for a first column without a header

_ID_NAME = re.compile(
    r"ids?|uu?id|(node|vertex|user|entity|item|key|word)([ _-]?(id|name))?|.+[ _.-]id"
    r"|(?-i:.*[a-z]I[dD]|.*:ID(\(.*\))?)",  # recordId, and Neo4j's name:ID(group)
    re.IGNORECASE,
)
_PRIMARY_ID_NAME = re.compile(r"id|(node|user)([ _-]?id)?", re.IGNORECASE)
_CALLER_ID_NAME = "custom_id"  # batch APIs add their own `id` to each response, and put the caller's here
_MIN_DISTINCT_FRACTION = 0.9
_SAMPLE_SIZE = 1000
_HEXADECIMAL = r"\\x[0-9a-f]+|(0x)?[0-9a-f]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_TEXT_DTYPE = pd.api.types.pandas_dtype("str")
# An id that `normalize_ids` does not change.
_NORMALIZED_ID = re.compile(rf"(?!({_HEXADECIMAL})$|-?[0-9]+[.e])[\w-][\w.:/@-]*", re.ASCII | re.IGNORECASE)


def is_id_name(name: Hashable) -> bool:
    """Returns whether the column name `name` suggests ids, as `node`, `user_id` and `recordId` do."""
    return _ID_NAME.fullmatch(str(name)) is not None


def is_primary_id_name(name: Hashable) -> bool:
    """Returns whether `name` suggests a row's own id, and not a reference such as `parent_id`."""
    return _PRIMARY_ID_NAME.fullmatch(str(name)) is not None


def find_column(frame: pd.DataFrame, name: str) -> Hashable | None:
    """Finds the column `name`, or else the only column that differs from it in letter case."""
    exact = [label for label in frame.columns if str(label) == name]
    matches = exact or [label for label in frame.columns if str(label).casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def select_id_column(frame: pd.DataFrame, name: str | None, ids_first: bool | None) -> Hashable | None:
    """Returns the column `name`; no column if `name` is ""; or the detected column if it is None."""
    if not name:
        return _detect_id_column(frame, ids_first) if name is None else None
    if (column := find_column(frame, name)) is None:
        choices = format_examples(frame.columns, 20)
        raise InputError(f"there is no column {name!r}. The columns are {choices}.")
    return column


def list_value_columns(frame: pd.DataFrame, id_column: Hashable | None) -> list[Hashable]:
    """Lists all columns except `id_column` and unnamed row numbers."""
    return [name for name in frame.columns if name not in (id_column, UNNAMED)]


def _detect_id_column(frame: pd.DataFrame, ids_first: bool | None) -> Hashable | None:
    """Detects the id column by name, then by `ids_first`, then by the values of the first column."""
    first, *rest = frame.columns
    if is_id_name(first) or (ids_first and first != UNNAMED):
        return first
    # Row numbers that pandas or R wrote precede the real ids.
    candidates = [name for name in rest[:1] if first == UNNAMED and is_id_name(name)]
    candidates += [name for name in rest if is_primary_id_name(name)]
    if first != UNNAMED or has_only_digits(frame[first]):
        for name in candidates:
            if _has_distinct_ids(frame[name]):
                return name
    if ids_first is None:
        column = frame[first]
        ids_first = first == UNNAMED or (is_id_candidate(column) and column.nunique() > len(column) / 2)
    return first if ids_first else None


def detect_id_in_metadata(frame: pd.DataFrame, ids_first: bool | None) -> Hashable | None:
    """Detects the ids among the columns that accompany a vector column. Any of them is eligible."""
    if frame.columns.empty:
        return None
    first = frame.columns[0]
    if (ids_first and first != UNNAMED) or (first == UNNAMED and not has_only_digits(frame[first])):
        return first
    if _CALLER_ID_NAME in frame.columns:
        return _CALLER_ID_NAME
    distinct = [name for name in frame.columns if _has_distinct_ids(frame[name])]
    named = [name for name in distinct if is_primary_id_name(name)]
    named += [name for name in distinct if is_id_name(name) and "." not in str(name)]
    if is_id_name(first) and (first in distinct or not named):
        return first
    if not named and first == UNNAMED:
        for name in distinct[1:]:
            if frame[name].is_unique and has_only_digits(frame[name]):
                option = format_option("embedding_id_column")
                raise InputError(f"the ids may be in {UNNAMED!r} or in {name!r}. Name one with {option}.")
    return next(iter(named + distinct), None)


def _has_distinct_ids(column: pd.Series) -> bool:
    """Tests for text or integer values, nearly all of them distinct."""
    is_eligible = (column.dtype.kind == "f" and (column % 1 == 0).all()) or is_id_candidate(column)
    return bool(is_eligible and column.nunique() > _MIN_DISTINCT_FRACTION * len(column))


def is_id_candidate(column: pd.Series) -> bool:
    """Returns whether `column` contains text or integers, as opposed to measurements or vectors."""
    if pd.api.types.is_integer_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return True
    sample = column.iloc[:_SAMPLE_SIZE]
    kind = pd.api.types.infer_dtype(sample)
    first_value = next(iter(sample.dropna()), "")
    if kind == "bytes" or isinstance(first_value, uuid.UUID):
        return True
    if kind not in ("string", "integer", "mixed-integer", "decimal"):
        return False
    if any(number % 1 for number in sniff_vector(first_value) or ()):
        return False
    text = format_column(sample)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").dropna()
    has_digit_groups = kind != "decimal" and text.str.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})*").all()
    return bool(has_digit_groups or len(numbers) < len(sample) / 2 or (numbers % 1 == 0).all())


def has_only_digits(ids: pd.Series | pd.Index) -> bool:
    """Returns whether each of `ids`, as text, is a non-negative integer of at most 15 digits."""
    return bool(format_ids(ids).str.fullmatch(r"[0-9]{1,15}").all())


def format_ids(ids: pd.Series | pd.Index) -> pd.Index:
    """Converts ids of any dtype to the `str` by which they are compared, without a copy if they are text."""
    if ids.dtype == _TEXT_DTYPE:
        return ids if isinstance(ids, pd.Index) else pd.Index(ids.array, name=ids.name, copy=False)
    return pd.Index(format_column(pd.Series(pd.Index(ids).to_flat_index())))


def normalize_ids(ids: pd.Index) -> pd.Index:
    """Removes differences in surrounding spaces and quotes, Unicode form, and numeric or UUID notation.

    Args:
      ids: (id_count,) of any dtype.

    Returns:
      (id_count,) of dtype `str`, which may have duplicates: both "1.0" and " 1" become "1".
    """
    if all(map(_NORMALIZED_ID.fullmatch, (ids := format_ids(ids)).tolist())):
        return ids
    text = pd.Series(ids).str.strip().str.normalize("NFC")
    quoted = text[text.str.fullmatch("\".+\"|'.+'")]
    text[quoted.index] = quoted.str[1:-1]
    hexadecimal = text[text.str.fullmatch(f"(?i){_HEXADECIMAL}")]
    text[hexadecimal.index] = hexadecimal.str.lower().str.replace(r"^[\\0]x|-", "", regex=True)
    floats = text[text.str.fullmatch(r"-?(0|[1-9][0-9]*)(\.0+|(\.[0-9]+)?[eE]\+[0-9]+|\.[0-9]+[eE][0-9]+)")]
    numbers = floats.astype("float64")
    integers = numbers[(numbers % 1 == 0) & (numbers.abs() < MAX_EXACT_INTEGER)]  # larger ones may be rounded
    text[integers.index] = integers.astype("int64").astype("str")
    return pd.Index(text)


def match_ids(ids: pd.Index, node_ids: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Finds each id among the nodes: by its text, or else by `normalize_ids` where that is unambiguous.

    Args:
      ids: (id_count,) the ids to look up.
      node_ids: (node_count,) unique ids.

    Returns:
      (id_count,) indices into `node_ids`, with -1 for no match; and an (id_count,) mask of the ids that
      matched only after normalization.
    """
    indices = format_ids(node_ids).get_indexer(format_ids(ids))
    unmatched_mask = indices < 0
    if not unmatched_mask.any():
        return indices, unmatched_mask
    node_keys, keys = normalize_ids(node_ids), normalize_ids(ids)
    unique_indices = np.flatnonzero(~node_keys.duplicated(keep=False))
    fallback_indices = np.append(unique_indices, -1)[node_keys[unique_indices].get_indexer(keys)]
    normalized_mask = unmatched_mask & (fallback_indices >= 0) & ~keys.duplicated(keep=False)
    return np.where(normalized_mask, fallback_indices, indices), normalized_mask


def concatenate_ids(ids: pd.Index, extra_ids: pd.Index) -> pd.Index:
    """Appends `extra_ids` to `ids`, as text if their dtypes differ. The result has the name of `ids`."""
    if extra_ids.empty:
        return ids
    if ids.dtype != extra_ids.dtype:
        ids, extra_ids = format_ids(ids).rename(ids.name), format_ids(extra_ids)
    return pd.Index(ids.append(extra_ids).array, name=ids.name)


def drop_duplicate_rows[Rows: (np.ndarray, pd.DataFrame)](
    ids: pd.Series, rows: Rows, parameter: str, notes: list[str]
) -> tuple[pd.Series, Rows]:
    """Drops each row that repeats the id and the values of an earlier row.

    Args:
      ids: (row_count,), indexed by line or row number.
      rows: (row_count, column_count).
      parameter: the option that names the id column, for messages.
      notes: receives a note if rows are dropped.

    Raises:
      InputError: an id is blank, or occurs in rows with different values.
    """
    text, unit = format_ids(ids), ids.index.name
    column = hint = ""
    if ids.name not in (None, UNNAMED):
        column = f" in column {ids.name!r}"
        option, no_ids = format_option(parameter), format_option(parameter, "")
        hint = f" If another column contains the ids, name it with {option}; if none does, pass {no_ids}."
    blank_mask = np.array([not isinstance(value, str) or not value.strip(" \t") for value in text.tolist()])
    if blank_mask.any():
        cause = f"{unit} {ids.index[blank_mask.argmax()]} has no id{column}"
        raise InputError(f"{cause}. Add one, or remove the row if it contains units or totals.{hint}")
    if len(text) == 1 or text.is_unique:
        return ids, rows
    repeated_mask = text.duplicated(keep=False)
    cells = pd.DataFrame(rows[repeated_mask]).apply(format_column).set_axis(text[repeated_mask])
    cells = cells.reset_index(allow_duplicates=True)
    variant_ids = text[repeated_mask][~cells.set_axis(range(cells.shape[1]), axis=1).duplicated().to_numpy()]
    if len(conflicts := variant_ids[variant_ids.duplicated()].unique()):
        lines = " and ".join(map(str, ids.index[text == conflicts[0]][:3]))
        others = f" So are {format_examples(conflicts[1:])}." if len(conflicts) > 1 else ""
        cause = f"the id {conflicts[0]!r}{column} is repeated with different values, in {unit}s {lines}"
        raise InputError(f"{cause}.{others} Keep one row for each id.{hint}")
    duplicate_mask = text.duplicated()
    notes.append(f"Rows left out as identical repeats: {duplicate_mask.sum():,}.")
    return ids[~duplicate_mask], rows[~duplicate_mask]
