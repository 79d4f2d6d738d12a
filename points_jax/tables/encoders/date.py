"""The encoder for dates, timestamps and durations."""

import datetime
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import pandas as pd

from points_jax.serialization.records import StoredAs
from points_jax.tables.encoders import date_formats, outliers, parsing
from points_jax.tables.encoders.base import ColumnProfile, FitOptions
from points_jax.tables.encoders.continuous import ContinuousEncoder

_STEP_SECONDS = (float(date_formats.SECONDS_PER_DAY), 1.0, 1e-3, 1e-6, 1e-9)
_PLACEHOLDER_PATTERN = r"-?\d+|[0 :./T-]+"  # means "unknown", as in 0, 99999999 and 0000-00-00


@dataclass(kw_only=True)
class DateEncoder(ContinuousEncoder):
    """Encodes seconds since 1970. Imputed cells have the input's type and format."""

    KIND = "date"
    NAMES = ("date", "date:")

    date_format: Annotated[str, StoredAs("format")]
    time_zone: Annotated[str | None, StoredAs("zone")] = None
    is_integer: Annotated[bool, StoredAs("as_numbers")] = False  # cells such as 20240131

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.integers is not None:
            return bool(date_formats.find_integer_formats(profile.name, profile.integers))
        if profile.cell_type != "string":
            return profile.cell_type == "date"
        return profile.cell_texts.str.fullmatch(date_formats.DATE_PATTERN).mean() > 0.5

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        profile, date_format = ColumnProfile(cells.dropna()), options.argument
        previous: Self | None = options.previous
        if previous and "%" in previous.date_format and not date_formats.is_temporal(cells):
            date_format = date_format or previous.date_format
        date_format = date_format or date_formats.detect_format(profile.observed, profile.integers)
        encoder = cls(name=profile.name, date_format=date_format, coerce_invalid=bool(options.kind))
        encoder.is_integer = date_format in date_formats.INTEGER_FORMATS and parsing.is_numeric(cells)
        encoder.dtype = "int64" if encoder.is_integer and cells.dtype.kind not in "iu" else str(cells.dtype)
        if isinstance(first := profile.observed.iloc[0], datetime.datetime):
            encoder.time_zone = date_formats.get_time_zone_name(first)
        normalized = encoder.normalize_values(cells)
        encoder.note = parsing.format_unparsable_note(cells, normalized.isna().to_numpy(), cls.KIND)
        if (seconds := encoder.fit_range(normalized.dropna())) is None:
            return None
        steps = _STEP_SECONDS[:2] if "%" in date_format else _STEP_SECONDS  # text is imputed to the second
        encoder.step = next((step for step in steps if _is_multiple_of(seconds, step)), steps[-1])
        return encoder

    @property
    def requested_kind(self) -> str:
        return "date" if self.coerce_invalid else ""

    @property
    def comparison_unit(self) -> str:
        return "(duration)" if self._is_duration else "(date)"

    @property
    def _is_duration(self) -> bool:
        return self.date_format == date_formats.DURATION

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        """Placeholders such as 0000-00-00 stay, unless `cells` must be converted to the fitted type."""
        seconds = self.to_floats(cells)
        missing_mask = np.isnan(seconds)
        if not self.coerce_invalid and (invalid_mask := missing_mask & cells.notna().to_numpy()).any():
            texts = parsing.to_keys(cells[invalid_mask])
            placeholder_mask = texts.str.fullmatch(_PLACEHOLDER_PATTERN) & parsing.mask_markers(texts).notna()
            if self.date_format not in date_formats.INTEGER_FORMATS:
                placeholder_mask &= ~texts.str.contains("[1-9]")
            missing_mask[invalid_mask] = ~placeholder_mask
            parsing.validate_parsed(cells, missing_mask, self.KIND)
        if date_formats.is_temporal(cells) == ("%" in self.date_format):  # fitted on text, or the reverse
            missing_mask = np.isnan(seconds)
            cells = self._format_seconds(np.nan_to_num(seconds)).set_axis(cells.index).rename(cells.name)
        return cells.mask(missing_mask)

    def to_floats(self, cells: pd.Series) -> np.ndarray:
        return date_formats.to_seconds(cells, self.date_format)

    def from_floats(self, values: np.ndarray) -> pd.Series:
        return self._format_seconds(np.rint(values) if self.step >= 1 else values)

    def find_outliers(self, values: np.ndarray) -> np.ndarray:
        return super().find_outliers(values) if self._is_duration else outliers.find_date_outliers(values)

    def is_common_sentinel(self, values: np.ndarray) -> np.ndarray:
        return super().is_common_sentinel(values) if self._is_duration else outliers.is_date_sentinel(values)

    def _format_seconds(self, seconds: np.ndarray) -> pd.Series:
        cells = date_formats.from_seconds(seconds, self.date_format, self.time_zone)
        return cells.astype(np.int64) if self.is_integer else cells


def _is_multiple_of(values: np.ndarray, step: float) -> bool:
    """Tests whether all `values` are within 4 ulp of a multiple of `step`."""
    residuals = np.abs(values - np.rint(values / step) * step)
    return bool((residuals <= 4 * np.spacing(np.abs(values))).all())
