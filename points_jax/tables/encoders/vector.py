"""The encoder for cells that are fixed-length lists of numbers."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import pandas as pd

from points_jax.serialization.records import StoredAs
from points_jax.tables.encoders import lists
from points_jax.tables.encoders.base import ColumnProfile, FitOptions, ImputableEncoder, Predictions


@dataclass(kw_only=True)
class VectorEncoder(ImputableEncoder):
    """One feature per element. `dtype` is the elements', and `low` and `high` are their observed ranges."""

    KIND = "vector"
    NAMES = ("vector",)
    ACCEPTS_NESTED = True

    list_format: Annotated[str, StoredAs("form")]
    low: Annotated[np.ndarray, StoredAs("low")]
    high: Annotated[np.ndarray, StoredAs("high")]

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        rows = [row for row in profile.item_lists or () if row]
        if len({len(row) for row in rows}) != 1 or not all(map(_is_number_list, rows)):
            return False
        values = np.array(rows, float)
        # Integers from 2^53 are ids, which float64 would change.
        return not (np.abs(values) >= 2.0**53).any() and not np.isnan(values).any(1).all()

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        observed = lists.mask_markers(cells).dropna()
        rows = [row for cell in observed.tolist() if (row := lists.parse_items(cell))]
        if not rows or (list_format := lists.detect_format(observed)) is None:
            return None
        values = _parse_vectors(observed, len(rows[0]))
        if not len(values := values[~np.isnan(values[:, 0])]):
            return None
        if isinstance(first := observed.iloc[0], np.ndarray) and first.dtype.kind in "iuf":
            dtype = str(first.dtype)
        else:
            is_integer = all(isinstance(item, int | np.integer | None) for row in rows for item in row)
            dtype = "int64" if is_integer else "float64"
        low, high = values.min(0), values.max(0)
        return cls(name=str(cells.name), list_format=list_format, low=low, high=high, dtype=dtype)

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        return lists.match_format(lists.mask_markers(cells), self.list_format, self._convert_format)

    def encode(self, cells: pd.Series) -> np.ndarray:
        return _parse_vectors(cells, len(self.low))

    def impute(self, predictions: Predictions) -> pd.Series:
        values = np.clip(predictions.features, self.low, self.high)
        values = (values if np.dtype(self.dtype).kind == "f" else np.rint(values)).astype(self.dtype)
        if self.list_format == "ndarray":
            return pd.Series(list(values), dtype=object)
        return lists.format_rows(values.tolist(), self.list_format)

    def _convert_format(self, observed: pd.Series) -> pd.Series:
        self.encode(observed)  # validates the cells
        rows = [lists.parse_items(cell) or [] for cell in observed.tolist()]
        if self.list_format == "ndarray":
            return pd.Series([np.array(row) for row in rows], dtype=object)
        return lists.format_rows(rows, self.list_format)


def _parse_vectors(cells: pd.Series, length: int) -> np.ndarray:
    """Returns (row_count, length) values. A row is all NaN if its cell is null, empty or contains a null."""
    vectors, observed_indices = np.full((len(cells), length), np.nan), np.flatnonzero(cells.notna())
    for row, cell in zip(observed_indices, cells.iloc[observed_indices].tolist(), strict=True):
        if (items := lists.parse_items(cell)) == []:
            continue
        is_valid = items is not None and len(items) == length and _is_number_list(items)
        if not is_valid or np.isinf(values := np.array(items, float)).any():
            raise lists.make_cell_error(cells, int(row), f"lists of {length:,} finite numbers")
        vectors[row] = np.nan if np.isnan(values).any() else values
    return vectors


def _is_number_list(items: list[object]) -> bool:
    allowed = int | float | np.integer | np.floating | None
    return all(cls is not bool and issubclass(cls, allowed) for cls in set(map(type, items)))
