"""Parses numbers from text, with missing-value markers, decimal commas and thousands separators."""

import contextlib
import re
from collections.abc import Collection
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import ChunkedArray

from points_jax.errors import InputError, format_option

_MISSING_WORDS = ("", "na", "n/a", "n.a.", "<na>", "nan", "null", "none")
_MISSING_SYMBOLS = ("\\n", "?", ".", "-", "--", "–", "—")
_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")
MISSING_NUMBER_MARKERS = (*_MISSING_WORDS, *_MISSING_SYMBOLS, *_SPREADSHEET_ERRORS)
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this
FLOAT_PATTERN = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE | re.ASCII)
COMPLEX_REMEDY = "Split complex numbers into two dimensions each, as `np.hstack([z.real, z.imag])` does."
TEXT_REMEDY = "Embed the text first, with a model such as a sentence transformer, and pass its vectors."

# The thousands separators, and the syntax of a number, for each decimal separator.
_THOUSANDS_PATTERNS = {".": "[, \u00a0\u202f'’]", ",": "[. \u00a0\u202f'’]"}
_NUMBER_PATTERNS = {
    decimal: rf"^[-+]?(([0-9]+|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)([{decimal}][0-9]*)?"
    rf"|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"
    for decimal, thousands in _THOUSANDS_PATTERNS.items()
}
_ANY_NUMBER = re.compile("|".join(_NUMBER_PATTERNS.values()))
# The minus sign, and the full-width forms that East Asian keyboards type.
_ASCII_FORMS = {ord("−"): ord("-")} | {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_DIGIT_CODE = r"^(0[0-9]+|\+[0-9]{7,})$"  # postal codes and telephone numbers
_EXPONENT_CODE = r"^([0-9]{2,}e|[0-9]+E)[0-9]+$"  # 12E3: a printed float would have a sign or a point
_MAX_CODE_COUNT = 200
_FLOAT_DIGITS = 15  # float64 preserves every decimal number of this many digits
_LONG_SAMPLE_SIZE = 12  # this many of the first and of the longest cells are tested for loss of digits
_HEAD_SIZE = 64  # most non-numeric columns are recognized from this many cells


def is_number(text: str) -> bool:
    """Returns whether `text` is a finite number with either decimal separator."""
    return _ANY_NUMBER.match(text.strip().translate(_ASCII_FORMS)) is not None


def is_word(text: str) -> bool:
    """Returns whether `text` is neither a number nor a missing-value marker."""
    return not is_number(text) and text.strip().lower() not in MISSING_NUMBER_MARKERS


def is_exact_float(text: str) -> bool:
    """Returns whether `text` is a float64, printed in its shortest form or to that many digits.

    >>> is_exact_float("0.1"), is_exact_float("0.10000000000000001"), is_exact_float("0.10000000000000000001")
    (True, True, False)
    """
    if len(text) <= _FLOAT_DIGITS:
        return True
    number, nearest = Decimal(text), float(text)
    precision = max(len(number.as_tuple().digits) - 1, 0)
    return number in (Decimal(repr(nearest)), Decimal(f"{nearest:.{precision}e}"))


def parse_numbers(
    cells: pd.DataFrame,
    decimal: str | None = None,
    delimiter: str = ",",
    verbatim: Collection[str] = (),
    *,
    exact: bool = False,
) -> tuple[pd.DataFrame, str]:
    """Converts each text column that contains only numbers and missing-value markers.

    Args:
      cells: (row_count, column_count). Error messages cite its index as line numbers.
      decimal: "." or ",". With None, an ambiguous column (1,234) follows the unambiguous ones.
      delimiter: the file's delimiter. A semicolon is evidence of decimal commas.
      verbatim: the names of columns that stay text.
      exact: whether to choose int64, Decimal or text where float64 would not reproduce the cells.

    Returns:
      The converted frame, in which blank text is missing, and its decimal separator.

    Raises:
      InputError: `decimal` is invalid, or is None and the other columns do not resolve an ambiguous one.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"{format_option('decimal')} must be '.' or ',', not {decimal!r}.")

    def to_series(column: pd.Series, text: ChunkedArray, separator: str, floats: ChunkedArray) -> pd.Series:
        values = pd.Series(floats.to_numpy(), column.index)
        return _to_lossless_dtype(column, text, separator, values) if exact else values

    columns, ambiguous, evidence = dict(cells.items()), {}, set[str]()
    for name, column in cells.select_dtypes("str").items():
        text = _mask_missing_markers(pa.chunked_array(pa.array(column)))
        separators = "" if name in verbatim else decimal or ".,"
        parses = {sep: floats for sep in separators if (floats := _parse_floats(text, sep)) is not None}
        if not parses:
            columns[name] = column.where(column.str.strip() != "")
        elif len(parses) == 2 and not parses["."].equals(parses[","]):
            ambiguous[name] = text, parses
        else:
            evidence.update(parses if len(parses) == 1 else ())
            columns[name] = to_series(column, text, *parses.popitem())
    for name, (text, parses) in ambiguous.items():
        separator = _resolve_decimal(cells[name], evidence, delimiter)
        columns[name] = to_series(cells[name], text, separator, parses[separator])
    has_decimal_commas = evidence == {","} or (not evidence and delimiter == ";")
    return pd.DataFrame(columns, cells.index), decimal or ("," if has_decimal_commas else ".")


def parse_matrix(cells: pd.DataFrame, delimiter: str) -> np.ndarray:
    """Converts text cells that must all be numbers to a float64 matrix, with NaN for missing values."""
    columns = (pa.chunked_array(pa.array(column)) for _, column in cells.items())
    text = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    with contextlib.suppress(pa.ArrowInvalid):  # most files need no normalization
        return text.cast(pa.float64()).to_numpy().reshape(cells.shape[::-1]).T
    text = _mask_missing_markers(text)
    for decimal in ",." if has_substring(text, ",") and delimiter != "," else ".,":
        if (floats := _parse_floats(text, decimal)) is not None:
            return floats.to_numpy().reshape(cells.shape[::-1]).T
    for name, column in cells.items():
        for line, cell in (pair for pair in column.dropna().items() if is_word(pair[1])):
            cause = f"column {name!r} contains {cell[:60]!r} in {cells.index.name} {line}"
            if any(map(is_number, column.dropna())):
                raise InputError(f"{cause}, which is not a number. Correct that cell or remove the column.")
            raise InputError(
                f"{cause}, which is text and not a vector such as [0.1, 0.2]. {TEXT_REMEDY} Beside "
                f"vectors, remove the column, or name it with {format_option('embedding_id_column')}."
            )
    raise InputError("its numbers mix decimal points and decimal commas. Use only one of them.")


def convert_full_width(texts: pd.Series) -> pd.Series:
    """Converts the `texts` that have full-width digits to ASCII. NFKC would also turn 10² into 102."""
    full_width_mask = texts.str.contains("[０-９]")
    return texts.mask(full_width_mask, texts.str.translate(_ASCII_FORMS)) if full_width_mask.any() else texts


def has_substring(text: pa.Array | ChunkedArray, substring: str) -> bool:
    """Returns whether any cell of `text` contains `substring`."""
    return bool(pc.any(pc.match_substring(text, substring)).as_py())


def find_invalid_float(fields: pa.Array) -> tuple[int, str]:
    """Returns the index and the text of the first of `fields` that is not a float. There must be one."""
    return next(pair for pair in enumerate(fields.to_pylist()) if not FLOAT_PATTERN.fullmatch(pair[1]))


def _mask_missing_markers(text: ChunkedArray) -> ChunkedArray:
    """Trims whitespace, converts full-width forms, and replaces missing-value markers by null."""
    text = pc.utf8_trim_whitespace(text)
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pa.chunked_array(pa.array(convert_full_width(pd.Series(text, dtype="str"))))
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(MISSING_NUMBER_MARKERS, text.type)), None, text)


def _has_only_matches(text: ChunkedArray, pattern: str) -> bool:
    """Tests every non-null cell against `pattern`, the first few first so as to fail early."""
    parts = (text[:_HEAD_SIZE], text)
    return all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in parts)


def _parse_floats(text: ChunkedArray, decimal: str) -> ChunkedArray | None:
    """Converts `text` to float64; returns None unless every cell is a number with this `decimal`."""
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    if len(text) > _HEAD_SIZE and _parse_floats(text[:_HEAD_SIZE], decimal) is None:
        return None
    text = _normalize_signs(text)
    is_numeric = _has_only_matches(text, _NUMBER_PATTERNS[decimal])
    return _normalize_separators(text, decimal).cast(pa.float64()) if is_numeric else None


def _normalize_signs(text: ChunkedArray) -> ChunkedArray:
    """Rewrites −1, (1) and 1- as -1."""
    return pc.replace_substring_regex(text, r"^(?:−(.*)|\((.*)\)|(.*)-)$", r"-\1\2\3")


def _normalize_separators(text: ChunkedArray, decimal: str) -> ChunkedArray:
    """Removes thousands separators, and replaces `decimal` by a point."""
    ungrouped = pc.replace_substring_regex(text, _THOUSANDS_PATTERNS[decimal], "")
    return pc.replace_substring(ungrouped, decimal, ".")


def _to_lossless_dtype(column: pd.Series, text: ChunkedArray, decimal: str, values: pd.Series) -> pd.Series:
    """Returns `values` as int64, float64 or Decimal, whichever reproduces `text`; codes stay text."""
    if not values.count():
        return values
    if not (values.dropna() % 1 > 0).any():
        large_mask = pa.array(values.abs() >= MAX_EXACT_INTEGER)
        inexact_mask = pc.and_(pc.match_substring_regex(text, "^[^eEnN]*$"), large_mask)
        code_mask = pc.match_substring_regex(text, f"{_DIGIT_CODE}|{_EXPONENT_CODE}")
        if pc.any(pc.or_(code_mask, inexact_mask)).as_py():
            return column.where(values.notna())
        if _has_only_matches(text, f"^[^{decimal}eEnN]*$"):
            return values if values.hasnans else values.astype("int64")
    if _has_dotted_codes(text, decimal):
        return column.where(values.notna())
    if _has_excess_digits(text, decimal):
        cells = _normalize_separators(_normalize_signs(text), decimal).to_pylist()
        return pd.Series([cell and Decimal(cell) for cell in cells], column.index, object)
    return values


def _has_dotted_codes(text: ChunkedArray, decimal: str) -> bool:
    """Detects a few recurring strings that no float format produces together, such as 3.9 and 3.10."""
    if any(pc.count_distinct(part).as_py() > _MAX_CODE_COUNT for part in (text[: 2 * _MAX_CODE_COUNT], text)):
        return False
    distinct = set(pc.unique(text).drop_null().to_pylist())
    is_recurring = 2 * len(distinct) <= len(text) - text.null_count
    parts = [match.groups() for cell in distinct if (match := re.fullmatch(rf"(\d+)[{decimal}](\d+)", cell))]
    min_lengths = {head: len(tail) for head, tail in sorted(parts, key=lambda part: -len(part[1]))}
    padded = [(head, tail) for head, tail in parts if tail.endswith("0") and len(tail) > min_lengths[head]]
    has_collision = any(f"{head}{decimal}{tail[:-1]}" in distinct for head, tail in padded)
    has_code_syntax = any(re.match(rf"0\d|{_EXPONENT_CODE}", cell) for cell in distinct)
    return has_collision or (is_recurring and (bool(padded) or has_code_syntax))


def _has_excess_digits(text: ChunkedArray, decimal: str) -> bool:
    """Tests a sample of the long cells for digits that float64 would lose."""
    lengths = pc.binary_length(text).fill_null(0).to_numpy()
    long_indices = np.flatnonzero(lengths > _FLOAT_DIGITS + 1)
    if len(long_indices) > 2 * _LONG_SAMPLE_SIZE:
        longest = np.argpartition(lengths[long_indices], -_LONG_SAMPLE_SIZE)[-_LONG_SAMPLE_SIZE:]
        long_indices = np.append(long_indices[:_LONG_SAMPLE_SIZE], long_indices[longest])
    cells = [text[int(index)].as_py() for index in long_indices]
    if cells and (decimal != "." or not all(map(FLOAT_PATTERN.fullmatch, cells))):
        cells = _normalize_separators(_normalize_signs(pa.array(cells)), decimal).to_pylist()
    return not all(map(is_exact_float, cells))


def _resolve_decimal(column: pd.Series, evidence: set[str], delimiter: str) -> str:
    """Chooses the decimal separator of an ambiguous column, given those of the unambiguous columns."""
    line, cell = next(column[convert_full_width(column).str.contains("[0-9][.,]")].items())
    if evidence == {"."} or (not evidence and "." in cell.translate(_ASCII_FORMS) and delimiter != ";"):
        return "."
    if evidence == {","} and ("," in cell or delimiter == ";"):
        return ","
    raise InputError(
        f"{cell!r} in column {column.name!r}, {column.index.name} {line}, may contain a decimal or a "
        f"thousands separator. Pass {format_option('decimal', '.')} or {format_option('decimal', ',')}"
    )
