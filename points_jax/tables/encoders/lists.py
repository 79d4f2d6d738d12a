"""Parses and formats list-valued cells, either native containers or lists serialized as text."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.tables.encoders import parsing

# The names of list formats are stored in the model file.
DELIMITED = "delimited"  # tags joined by a separator
_NATIVE_FORMATS = ("list", "tuple", "set", "frozenset", "ndarray")
_FORMATTERS: dict[str, Callable[[list[Any]], object]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "ndarray": lambda items: np.array(items, dtype=object),
    "json": lambda items: json.dumps(items, ensure_ascii=False),
    "tight json": lambda items: json.dumps(items, ensure_ascii=False, separators=(",", ":")),
    "python": repr,
    "python set": lambda items: f"{{{repr(items)[1:-1]}}}" if items else "set()",
    "postgres": lambda items: f"{{{','.join(map(_quote_postgres_item, items))}}}",
    "unquoted": lambda items: f"[{', '.join(map(str, items))}]",  # as Spark and Java print a list
}
# The prefixes of the formats {"KEY": [...]}, and the same with a single item written bare. KEY follows.
_OBJECT, _OBJECT_OR_ITEM = "object:", "object or item:"
_OBJECT_PATTERN = re.compile(r'\{\s*"(?P<key>[^"\\]*)"\s*:\s*(?P<items>\[.*\])\s*\}', re.DOTALL)
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_POSTGRES_ITEM = re.compile(rf'{_QUOTED}|[^\s,"{{}}][^,"{{}}]*+')
_POSTGRES_ARRAY = re.compile(rf"\{{(?:\s*(?:{_POSTGRES_ITEM.pattern})\s*(?:,|(?=\}})))*+\}}")
_UNQUOTED_LIST = re.compile(r"""\[(?!['"])[^][{}]*\]""")
_HEAD_ROW_COUNT = 64
_OBJECT_SAMPLE_SIZE = 5_000  # most cells may be bare items


def detect_format(observed: pd.Series) -> str | None:
    """Returns the list format of the first `observed` cells, or None if they are not lists."""
    head = observed.iloc[:_HEAD_ROW_COUNT]
    if parsing.is_nested(head):
        type_names = (type(cell).__name__ for cell in head.tolist())
        return next((name for name in type_names if name in _FORMATTERS), None)
    if key_match := _find_object(observed):
        is_all_objects = parsing.to_keys(parsing.mask_markers(observed).dropna()).str.startswith("{").all()
        return (_OBJECT if is_all_objects else _OBJECT_OR_ITEM) + key_match["key"]
    if not any(isinstance(cell, str) and ("[" in cell or "{" in cell) for cell in head.tolist()):
        return None
    texts = [str(cell).strip() for cell in parsing.mask_markers(head).dropna().tolist()]
    if not texts or any(parse_items(text) is None for text in texts):
        return None
    if any(_parse_list_literal(text) is None for text in texts):
        if not any("," in text for text in texts):  # single items such as [deleted] or {GUID}
            return None
        if any(text.startswith("{'") for text in texts):
            return "python set"
        return "postgres" if texts[0].startswith("{") else "unquoted"
    if any(text.lstrip("[ ").startswith("'") for text in texts):
        return "python"
    return "tight json" if any("," in text and ", " not in text for text in texts) else "json"


def _find_object(observed: pd.Series) -> re.Match[str] | None:
    """Matches the first cell that begins with a brace against {"KEY": [...]}."""
    cells = observed.iloc[:_OBJECT_SAMPLE_SIZE].tolist()
    text = next((cell.strip() for cell in cells if isinstance(cell, str) and cell.startswith("{")), "")
    return _OBJECT_PATTERN.fullmatch(text) if parse_items(text) else None


def parse_items(cell: object, list_format: str = "") -> list[Any] | None:
    """Returns the items of `cell`, or None if it is not a list. `list_format` is the column's, if known."""
    if isinstance(cell, str):
        text = cell.strip()
        cell = _parse_list_literal(text)
        if cell is None and list_format != DELIMITED:  # there, brackets may be part of a tag
            cell = _parse_other_notations(text)
        if cell is None and list_format.startswith(_OBJECT_OR_ITEM) and not text.startswith("{"):
            cell = [text]
    if isinstance(cell, np.ndarray):
        return cell.tolist() if cell.ndim else None
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    return list(cell) if isinstance(cell, list | tuple) else None


def split_tags(text: str, separator: str) -> list[str]:
    r"""Splits `text` at each `separator` that is not escaped, quoted or in brackets. Tags stay verbatim.

    >>> split_tags(r'a\, b, "c, d", e (f, g), 5" nail', ", ")
    ['a\\, b', '"c, d"', 'e (f, g)', '5" nail']
    """
    tokens = _compile_tag_pattern(separator.strip()).findall(text)
    return [tag for token in tokens if (tag := token.strip())]


@functools.lru_cache
def _compile_tag_pattern(delimiter: str) -> re.Pattern[str]:
    """Compiles the pattern of one tag and the `delimiter` after it. An empty `delimiter` means whitespace."""
    end = re.escape(delimiter) or r"\s"
    brackets = r"\([^()]*\)|\[[^][]*\]|\{[^{}]*\}"
    return re.compile(rf'(\s*(?:"[^"]*")?(?:\\{end}|{brackets}|(?!{end}).)*)(?:{end}|$)', re.DOTALL)


def mask_markers(cells: pd.Series) -> pd.Series:
    """Replaces markers such as "NA" by null, if `cells` are serialized lists."""
    return cells if parsing.is_nested(cells) or cells.isna().all() else parsing.mask_markers(cells)


def format_rows(rows: Iterable[Sequence[object]], list_format: str, separator: str = "") -> pd.Series:
    """Returns one cell in `list_format` for each of `rows`. `separator` applies only to `DELIMITED`."""
    if list_format == DELIMITED:
        return pd.Series([separator.join(map(str, row)) for row in rows], dtype=str)
    format_items = _FORMATTERS.get(list_format) or functools.partial(_format_object, list_format=list_format)
    cells = pd.Series([format_items(list(row)) for row in rows], dtype=object)
    return cells if list_format in _NATIVE_FORMATS else cells.astype(str)


def match_format(cells: pd.Series, list_format: str, convert: Callable[[pd.Series], pd.Series]) -> pd.Series:
    """Applies `convert` to the non-null `cells` unless they and `list_format` are both native or both text.

    Observed and imputed cells share one output column, so they must have one type.
    """
    observed_mask = cells.notna().to_numpy()
    if not observed_mask.any() or parsing.is_nested(cells) == (list_format in _NATIVE_FORMATS):
        return cells
    converted = convert(cells[observed_mask]).set_axis(np.flatnonzero(observed_mask))
    return converted.reindex(range(len(cells))).set_axis(cells.index).rename(cells.name)


def make_cell_error(cells: pd.Series, row: int, expected: str) -> InputError:
    """Builds the error for a cell at position `row` that does not match the description `expected`."""
    return InputError(
        f"Column {cells.name!r} holds {expected}, but {str(cells.iloc[row])[:60]!r} for node "
        f"{str(cells.index[row])!r} is not one. Correct it, or fit with "
        f"{parsing.format_kind_option(cells.name, 'keep')}."
    )


def _parse_list_literal(text: str) -> object:
    """Parses a JSON or Python list literal, or returns None."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            # NumPy prints no commas, and Python would concatenate the adjacent strings.
            return ast.literal_eval(text.replace("' '", "', '"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _parse_other_notations(text: str) -> object:
    """Parses {"KEY": [...]}, a Python set, a PostgreSQL array or a list without quotes, or returns None."""
    if match := _OBJECT_PATTERN.fullmatch(text):
        return _parse_list_literal(match["items"])
    if text == "set()":
        return []
    if text.startswith("{'") and text.endswith("}"):
        return _parse_list_literal(f"[{text[1:-1]}]")
    if _POSTGRES_ARRAY.fullmatch(text):
        return list(map(_parse_bare_item, _POSTGRES_ITEM.findall(text)))
    return (
        list(map(_parse_bare_item, split_tags(text[1:-1], ","))) if _UNQUOTED_LIST.fullmatch(text) else None
    )


def _parse_bare_item(text: str) -> object:
    """Parses a quoted string, NULL or a number that prints as `text`. Anything else is a string."""
    if re.fullmatch(_QUOTED, text := text.strip()):
        return re.sub(r"\\(.)", r"\1", text[1:-1])
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+][0-9]+)?", text):
        return json.loads(text)
    return None if text == "NULL" else text


def _quote_postgres_item(item: object) -> str:
    """Formats one element of a PostgreSQL array."""
    text = "NULL" if item is None else str(item)
    needs_quotes = isinstance(item, str) and re.search(r'(?i)[\s,"{}\\]|^(null)?$', item)
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", text)) if needs_quotes else text


def _format_object(items: list[Any], list_format: str) -> str:
    """Formats `items` in `_OBJECT` or `_OBJECT_OR_ITEM` format."""
    if len(items) == 1 and list_format.startswith(_OBJECT_OR_ITEM):
        return str(items[0])
    return json.dumps({list_format.partition(":")[2]: items}, ensure_ascii=False)
