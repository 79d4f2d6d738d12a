"""Parses cells as missing-value markers, numbers with units, or comparable strings."""

import re
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError, format_option
from points_jax.io.numbers import (
    MAX_EXACT_INTEGER,
    MISSING_NUMBER_MARKERS,
    convert_full_width,
    is_number,
    parse_numbers,
)

# These mark a missing number, date or boolean. In a category they are ordinary values.
MISSING_MARKERS = frozenset((*MISSING_NUMBER_MARKERS, "nat"))
MIN_CASE_FOLD_LENGTH = 3  # case is significant in shorter codes, such as the genotypes AA and Aa
_CURRENCY = "[$€£¥₹]"
_UNIT = rf"^{_CURRENCY} ?| ?(?:{_CURRENCY}|%)$| [^\d\s]{{1,12}}$"
_DIGITS = r"(?:\d+(?:[.,' ]\d{3})*(?:[.,]\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER_LIKE = rf"[-+−(]?(?:{_CURRENCY} ?)?[-−]?{_DIGITS}[-)]?(?: ?(?:{_CURRENCY}|%))?"
_UNIT_PREFIX = rf"[A-Z]{{0,3}}{_CURRENCY}|[A-Z]{{3}}|[^\w\s.,(+−-]"
_NUMBER_WITH_UNIT = rf"^[-+−]?({_UNIT_PREFIX})? ?[-−]?{_DIGITS} ?([^\d\s.,)-][^\d\s]{{0,11}})?$"


def is_numeric(cells: pd.Series) -> bool:
    """Returns whether `cells` has an integer or floating-point dtype."""
    return pd.api.types.is_any_real_numeric_dtype(cells.dtype)


def is_decimal(cells: pd.Series) -> bool:
    """Returns whether the non-null `cells` are `Decimal` objects."""
    return cells.dtype.kind == "O" and pd.api.types.infer_dtype(cells) == "decimal"


def is_binary(cells: pd.Series) -> bool:
    """Returns whether the non-null `cells` are `bytes`."""
    return cells.dtype.kind in "OS" and pd.api.types.infer_dtype(cells) == "bytes"


def is_nested(cells: pd.Series) -> bool:
    """Returns whether any of `cells` is a list or a struct."""
    if isinstance(cells.dtype, pd.ArrowDtype):
        return pa.types.is_nested(cells.dtype.pyarrow_dtype)
    nested = list | tuple | set | frozenset | dict | np.ndarray
    return cells.dtype == object and any(issubclass(cell_type, nested) for cell_type in set(map(type, cells)))


def to_strings(cells: pd.Series) -> pd.Series:
    """Converts `cells` of any dtype to strings. Nulls stay null."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        names = to_strings(pd.Series(cells.dtype.categories, dtype=object)).array
        codes = cells.cat.codes.to_numpy()
        return pd.Series(names.take(codes, allow_fill=True), cells.index, name=cells.name)
    is_mixed = cells.dtype == object and pd.api.types.infer_dtype(cells) != "string"
    if is_mixed or is_binary(cells) or is_nested(cells):  # `astype(str)` would decode bytes
        cells = cells.astype(object).map(str, na_action="ignore")
    return cells.astype(str)


def to_keys(cells: pd.Series) -> pd.Series:
    """Converts `cells` to comparable strings: " a" becomes "a", and 1.0 becomes "1". Nulls stay null."""
    return to_strings(cells).str.strip().str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)


def to_level_keys(cells: pd.Series) -> pd.Series:
    """Applies `to_keys` to each cell as a scalar, since pandas formats date and float arrays differently."""
    return to_keys(cells.astype(object) if cells.dtype.kind in "mMf" else cells)


def mask_markers(cells: pd.Series) -> pd.Series:
    """Replaces `MISSING_MARKERS`, in any case, by null."""
    return cells.mask(to_keys(cells).str.lower().isin(MISSING_MARKERS))


def find_common_unit(texts: pd.Series) -> str:
    """Returns the currency symbol, percent sign or word that all the stripped `texts` have, or ""."""
    units = set()
    for text in texts.dropna().unique():
        if text.lower() not in MISSING_MARKERS:
            if not (match := re.search(_UNIT, text)):
                return ""
            units.add(match[0].strip())
    return units.pop() if len(units) == 1 else ""


def strip_fitted_unit(cells: pd.Series, fitted_unit: str) -> pd.Series:
    """Returns `cells` as strings without `fitted_unit`, and raises InputError for any other unit."""
    texts = convert_full_width(to_keys(cells))
    affixes = texts.dropna().str.extract(_NUMBER_WITH_UNIT)
    units = affixes[0].fillna(affixes[1]).dropna()
    for unit in units.unique():
        if _normalize_unit(unit) != _normalize_unit(fitted_unit):
            expected = f"in {fitted_unit!r}" if fitted_unit else "on numbers without a unit"
            raise InputError(
                f"Column {cells.name!r} is in {unit!r} for node {str((units == unit).idxmax())!r}, but the "
                f"model was fitted {expected}. Convert the values."
            )
        texts = texts.str.replace(f"{re.escape(unit)}(?![^\\W\\d])", "", regex=True).str.strip()
    return texts


def _normalize_unit(unit: str) -> str:
    """Equates "Days" with "day" and "KG" with "kg", but not "mW" with "MW" or "ms" with "m"."""
    return unit if unit[:1] in "mM" and len(unit) <= 3 else re.sub("(?<=..)s$", "", unit.lower())


def _strip_common_unit(texts: pd.Series) -> pd.Series:
    unit = find_common_unit(texts := convert_full_width(texts))
    return texts.str.replace(unit, "", regex=False).str.strip() if unit else texts


def _parse_series(texts: pd.Series, decimal_mark: str, *, exact: bool) -> pd.Series:
    return parse_numbers(texts.to_frame(), decimal_mark, exact=exact)[0].iloc[:, 0].rename(texts.name)


def parse_number_cells(cells: pd.Series, decimal_mark: str) -> pd.Series:
    """Parses `cells` as float64, or as `Decimal` if float64 would lose digits. Invalid cells become NaN."""
    texts = _strip_common_unit(to_keys(cells))
    texts = texts.where(texts.isin([text for text in texts.dropna().unique() if is_number(text)]))
    floats = pd.to_numeric(_parse_series(texts, decimal_mark, exact=False), errors="coerce").astype(float)
    if not texts.str.len().max() > sys.float_info.dig:  # the maximum is NaN if all are null
        return floats
    if (floats.abs() >= MAX_EXACT_INTEGER).any() and texts.dropna().str.fullmatch("-?[0-9]+").all():
        return texts.astype(object).map(Decimal, na_action="ignore")
    return exact if is_decimal(exact := _parse_series(texts, decimal_mark, exact=True)) else floats


def is_lossy_as_numbers(texts: pd.Series) -> bool:
    """Returns whether `texts` parse as numbers but lose information, as 007 does, or 3.10 next to 3.1."""
    if not is_numeric(_parse_series(texts, ".", exact=False)):
        return False
    return isinstance(_parse_series(texts, ".", exact=True).dtype, pd.StringDtype)


def parse_lossless_numbers(cells: pd.Series) -> pd.Series:
    """Converts string `cells` to numbers if every number prints as its string; otherwise returns `cells`."""
    if not isinstance(cells.dtype, pd.StringDtype):
        return cells
    texts = mask_markers(cells)
    if not texts.dropna().str.fullmatch(r"-?[0-9][0-9.]{0,14}").all():
        return cells
    numbers = pd.to_numeric(texts, errors="coerce")
    printed = numbers.astype(str).str.removesuffix(".0")
    return numbers if texts.notna().any() and printed.equals(texts) else cells


def match_number_like(texts: pd.Series, *, allow_any_unit: bool) -> pd.Series:
    """Returns a mask of the `texts` that resemble numbers.

    It includes formats that `parse_number_cells` rejects, so that they raise an error instead of making the
    column free text.
    """
    return _strip_common_unit(texts).str.fullmatch(_NUMBER_LIKE + "(?: ?[A-Za-z]{1,6})?" * allow_any_unit)


def _find_unparsable_values(cells: pd.Series, unparsed_mask: np.ndarray) -> pd.Series:
    """Selects the cells in `unparsed_mask` that are neither null nor missing-value markers."""
    unparsed = cells[unparsed_mask & cells.notna().to_numpy()]
    return mask_markers(unparsed).dropna() if len(unparsed) else unparsed


def validate_parsed(cells: pd.Series, unparsed_mask: np.ndarray, kind: str) -> None:
    """Raises InputError if a cell in `unparsed_mask` is neither null nor a missing-value marker."""
    if len(invalid := _find_unparsable_values(cells, unparsed_mask)):
        raise InputError(
            f"Column {cells.name!r} seems to hold {kind}s, but {str(invalid.iloc[0])[:60]!r} for node "
            f"{str(invalid.index[0])!r} is not one (invalid cells: {len(invalid):,}). Correct them, or fit "
            f"with {format_kind_option(cells.name, kind)} to treat them as missing, or with "
            f"{format_kind_option(cells.name, 'category')}."
        )


def format_unparsable_note(cells: pd.Series, unparsed_mask: np.ndarray, kind: str) -> str:
    """Describes the cells that `validate_parsed` would reject, or returns "" if there are none."""
    if not len(invalid := _find_unparsable_values(cells, unparsed_mask)):
        return ""
    return f"invalid {kind}s are treated as missing: {len(invalid):,}, such as {str(invalid.iloc[0])[:30]!r}"


def format_kind_option(column_name: object, kind: str) -> str:
    """Formats the option that requests `kind` for one column."""
    return format_option("kinds", {str(column_name): kind})
