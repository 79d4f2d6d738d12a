"""Recognizes a completed table that is given as input, and restores the table that it was made from.

A name is not enough, since a user's `order_filled` may stand beside `order`. The columns that
`completion.build_completed_table` adds also agree with each other, which a user's columns do not.
"""

import dataclasses
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from points_jax.errors import format_option
from points_jax.io.files import format_examples
from points_jax.io.read import AttributeTable
from points_jax.tables.encoders import parsing

DETAIL_SUFFIXES = ("probability", "mean", "low", "high", "trusted", "accepted")  # beside NAME_filled
_OBSERVED_VALUES = {"probability": ["1", "0"], "trusted": ["1", "true"], "accepted": ["0", "false"]}
_FLAG_VALUES = {"true": 1.0, "1": 1.0, "false": 0.0, "0": 0.0}
_SAMPLE_SIZE = 1000
_MIN_AGREEMENT = 0.9  # of the observed cells; the user may have corrected the others


def unmark_table(table: AttributeTable, user_names: Collection[str] = ()) -> AttributeTable:
    """Masks the imputed cells of a completed table, and removes the added columns. Other tables are kept.

    Args:
      user_names: columns that are attributes, whatever their names and values.
    """
    if not any("_filled" in str(name) for name in table.cells):
        return table
    cells = table.cells.rename(columns=str)
    candidates = set(cells).difference(user_names)
    indicators = {name: _find_added_name(f"{name}_filled", cells, candidates) for name in cells}
    flags = {name: _parse_flags(cells[indicator]) for name, indicator in indicators.items() if indicator}
    flags = {name: values for name, values in flags.items() if values is not None}
    # A column that has an indicator was imputed, so it is the user's.
    flags = {name: values for name, values in flags.items() if indicators[name] not in flags}
    if not flags:
        return table
    candidates.difference_update(flags)
    details = [
        detail
        for name, values in flags.items()
        for suffix in DETAIL_SUFFIXES
        if (detail := _find_added_name(f"{name}_{suffix}", cells, candidates))
        and _is_detail(suffix, cells[detail], cells[name], values == 0)
    ]
    trusted = _find_added_name("trusted", cells, candidates)
    trusted_flags = _parse_flags(cells[trusted]) if trusted else None
    # A row without an imputed cell is trusted.
    is_consistent = trusted_flags is not None and _is_implied(trusted_flags == 0, flags.values())
    if not (details or is_consistent or len(flags) > 1):
        return table
    added_names = [*(indicators[name] for name in flags), *details, *[trusted] * (trusted_flags is not None)]
    cells = cells.drop(columns=added_names)
    for name, values in flags.items():
        observed = cells[name][values != 1]
        cells[name] = observed.convert_dtypes() if observed.dtype.kind in "iub" else observed
    imputed_count = sum(np.count_nonzero(values == 1) for values in flags.values())
    note = (
        f"This is a completed table, so the {imputed_count:,} cells marked as filled are read as missing, "
        f"and {format_examples(added_names, 3)} are left out. To confirm a cell, set its mark to false; to "
        f"use such a column as an attribute, name it in {format_option('kinds')}."
    )
    return dataclasses.replace(table, cells=cells, notes=(*table.notes, note))


def _find_added_name(name: str, cells: pd.DataFrame, candidates: Collection[str]) -> str | None:
    """Finds the last of `name`, `name_`, and so on, since an added name gets underscores until it is free."""
    while name in cells and f"{name}_" in cells:
        name += "_"
    return name if name in candidates else None


def _parse_flags(column: pd.Series) -> np.ndarray | None:
    """Returns 1 for true, 0 for false and NaN for an empty cell; or None if `column` has other values."""
    keys = parsing.to_keys(column).str.lower()
    values = keys.map(_FLAG_VALUES).to_numpy(float, na_value=np.nan)
    empty_mask = np.isnan(values)
    return None if empty_mask.all() or keys[empty_mask].fillna("").ne("").any() else values


def _is_implied(untrusted_mask: np.ndarray, flags: Iterable[np.ndarray]) -> bool:
    """Tests whether every untrusted row has an imputed cell."""
    return all(np.any([values[untrusted_mask] != 0 for values in flags], axis=0))


def _is_detail(suffix: str, detail: pd.Series, column: pd.Series, observed_mask: np.ndarray) -> bool:
    """Tests whether `detail` has the values of a `suffix` column beside the observed cells of `column`."""
    indices = np.flatnonzero(observed_mask)[:_SAMPLE_SIZE]
    detail, column = parsing.to_keys(detail.iloc[indices]), parsing.to_keys(column.iloc[indices])
    if suffix in _OBSERVED_VALUES:
        agreement_mask = detail.str.lower().isin(_OBSERVED_VALUES[suffix])
    else:
        numbers = (pd.to_numeric(keys.str.replace(",", "."), errors="coerce") for keys in (detail, column))
        agreement_mask = (detail == column) | np.isclose(*numbers)
    return bool(agreement_mask.sum() >= _MIN_AGREEMENT * len(indices))
