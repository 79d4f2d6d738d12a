"""The encoder for real numbers and counts."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, Self

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.numbers import MAX_EXACT_INTEGER
from points_jax.serialization.records import StoredAs
from points_jax.tables.encoders import identifiers, parsing
from points_jax.tables.encoders.base import ColumnProfile, FitOptions
from points_jax.tables.encoders.continuous import ContinuousEncoder

_SAMPLE_SIZE = 20_000  # rows from which precision and skewness are estimated
_HEAVY_TAIL_SKEWNESS = 2.0  # that of an exponential distribution
_MAX_DECIMAL_PLACES = 8
_EXTRA_DECIMAL_PLACES = 2  # in imputed values: readable, with negligible rounding error


@dataclass(kw_only=True)
class NumberEncoder(ContinuousEncoder):
    """Numbers, typed or as text with an optional `unit`.

    `decimal_places` is set if the cells are `Decimal` objects. `allowed_values` is set if they may be codes,
    and then holds the only values that can be imputed.
    """

    KIND = "number"
    NAMES = ("number", "count")

    is_integer: Annotated[bool, StoredAs("whole")] = False
    decimal: Annotated[str, StoredAs("decimal_mark")] = "."
    unit: Annotated[str, StoredAs("unit")] = ""
    decimal_places: Annotated[int | None, StoredAs("decimal_places")] = None
    allowed_values: Annotated[np.ndarray | None, StoredAs("codes")] = None

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.integers is not None and identifiers.is_categorical(profile.name, profile.integers):
            return False
        if profile.cell_type != "string":
            return profile.cell_type == "number"
        if profile.unique_texts.str.fullmatch(r"0\d+|\d{16,}|\+\d{7,}").any():  # padded codes, ids, phones
            return False
        texts = profile.cell_texts
        is_low_cardinality = len(profile.unique_texts) <= identifiers.MAX_LOW_CARDINALITY
        number_mask = parsing.match_number_like(texts, allow_any_unit=not is_low_cardinality)  # not 4G, 5G
        is_scale = is_low_cardinality and (texts[~number_mask].value_counts() > 1).any()  # 1, 2, "3 or more"
        return number_mask.mean() > 0.5 and not is_scale and not parsing.is_lossy_as_numbers(texts)

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        encoder = cls(name=str(cells.name), coerce_invalid=bool(options.kind), decimal=options.decimal)
        previous: Self | None = options.previous
        if previous:
            replace(previous, decimal=options.decimal).normalize_values(cells)  # rejects another unit
            encoder.unit = previous.unit
        if _is_unparsed(cells):
            encoder.unit = encoder.unit or parsing.find_common_unit(parsing.to_keys(cells))
            numbers = encoder._parse_cells(cells)
            unit_note = encoder.unit and f"read and written without its {encoder.unit!r}"
            invalid_note = parsing.format_unparsable_note(cells, numbers.isna().to_numpy(), cls.KIND)
            encoder.note = "; ".join(filter(None, [unit_note, invalid_note]))
            cells = numbers
        if (values := encoder.fit_range(encoder.normalize_values(cells))) is None:
            return None
        sample = values[:: 1 + len(values) // _SAMPLE_SIZE]
        magnitude = max(-encoder.low, encoder.high)
        is_integral = bool((values == np.rint(values)).all()) and magnitude < 2.0**63
        if options.kind == "count" and not is_integral and not previous:
            option = parsing.format_kind_option(cells.name, "number")
            raise InputError(f"Column {encoder.name!r} holds fractions, so it is not a count. Pass {option}.")
        encoder.is_integer = is_integral and (previous.is_integer if previous else options.kind != "number")
        if encoder.is_integer:
            encoder.step = 1.0
            encoder.dtype = str(cells.dtype) if cells.dtype.kind in "iu" else "int64"
            if not options.kind and not encoder.unit and identifiers.is_possible_code(encoder.name, values):
                encoder.allowed_values = np.unique(values)
            if encoder.low == -1 and 0 < encoder.high <= identifiers.MAX_LOW_CARDINALITY and not options.kind:
                note = f"-1 counts as a value (if it marks unlabeled rows, pass {format_option('missing')})"
                encoder.note = "; ".join(filter(None, [encoder.note, note]))
        else:
            encoder.step = _fit_step(sample) if magnitude < MAX_EXACT_INTEGER else 0.0
            encoder.dtype = str(cells.dtype) if cells.dtype.kind == "f" else "float64"
        if parsing.is_decimal(cells):
            encoder.dtype = "object"
            encoder.decimal_places = max(0, *(-cell.as_tuple().exponent for cell in cells.dropna()))
        if previous:
            encoder.log_shift = previous.log_shift
        elif encoder.low >= 0 and not options.in_vector:
            encoder.log_shift = _fit_log_shift(sample, is_integral=is_integral)
        return encoder

    @property
    def requested_kind(self) -> str:
        return ("count" if self.is_integer else "number") if self.coerce_invalid else ""

    @property
    def description(self) -> str:
        return "heavy-tailed " * (self.log_shift is not None) + ("count" if self.is_integer else "number")

    @property
    def comparison_unit(self) -> str:
        return self.unit

    @property
    def output_step(self) -> float:
        return self.step if self.decimal_places is None else max(self.step, 10.0**-self.decimal_places)

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        if _is_unparsed(cells):
            # With `coerce_invalid` and no fitted unit, a unit on only some cells makes those invalid.
            if not self.coerce_invalid or self.unit or parsing.find_common_unit(parsing.to_keys(cells)):
                cells = parsing.strip_fitted_unit(cells, self.unit)
            cells = self._parse_cells(cells)
        if self.decimal_places is not None and not parsing.is_decimal(cells):
            cells = parsing.to_strings(cells).astype(object).map(Decimal, na_action="ignore")
        if cells.dtype.kind in "fO" and (infinite_mask := np.isinf(self.to_floats(cells))).any():
            raise InputError(
                f"Column {self.name!r} is infinite for node {str(cells.index[infinite_mask.argmax()])!r}. "
                "Pass a finite value, or leave the cell empty."
            )
        return cells

    def to_floats(self, cells: pd.Series) -> np.ndarray:
        return cells.to_numpy(np.float64, na_value=np.nan)

    def from_floats(self, values: np.ndarray) -> pd.Series:
        if self.decimal_places is None:
            # A constraint can move a value out of the observed range, where a narrow dtype may overflow.
            may_overflow = self.is_integer and ((values < self.low) | (values > self.high)).any()
            dtype = "int64" if may_overflow else self.dtype
            return pd.Series(values) if dtype == "float64" else pd.Series(values).astype(dtype)
        decimals = (Decimal(repr(value)) for value in values.tolist())
        return pd.Series([Decimal(f"{value:.{self.decimal_places}f}") for value in decimals], dtype=object)

    def find_outliers(self, values: np.ndarray) -> np.ndarray:
        is_postal = identifiers.is_postal_name(self.name)
        return identifiers.find_sentinels(values) if is_postal else super().find_outliers(values)

    def _parse_cells(self, cells: pd.Series) -> pd.Series:
        numbers = parsing.parse_number_cells(cells, self.decimal)
        if not self.coerce_invalid:
            parsing.validate_parsed(cells, numbers.isna().to_numpy(), self.KIND)
        return numbers

    def _to_feasible_values(self, features: np.ndarray) -> np.ndarray:
        values, codes = super()._to_feasible_values(features), self.allowed_values
        return values if codes is None else codes[np.searchsorted((codes[:-1] + codes[1:]) / 2, values)]


def _is_unparsed(cells: pd.Series) -> bool:
    return not parsing.is_numeric(cells) and not parsing.is_decimal(cells)


def _fit_step(values: np.ndarray) -> float:
    """Returns a step `_EXTRA_DECIMAL_PLACES` finer than the precision of `values`, or 0 if unrounded."""
    for decimals in range(_MAX_DECIMAL_PLACES + 1):
        if (values == values.round(decimals)).all():
            return 10.0 ** -(decimals + _EXTRA_DECIMAL_PLACES)
    return 0.0


def _fit_log_shift(values: np.ndarray, *, is_integral: bool) -> float | None:
    """Returns the shift for log(values + shift), if the tail is heavy and the log halves the skewness."""
    if (skewness := _compute_skewness(values)) <= _HEAVY_TAIL_SKEWNESS:
        return None
    offset = 1.0 if is_integral else float(np.quantile(values[values > 0], 0.05))
    return offset if abs(_compute_skewness(np.log(values + offset))) < skewness / 2 else None


def _compute_skewness(values: np.ndarray) -> float:
    """Replaces `scipy.stats.skew`, which is slow to import and underflows for tiny values."""
    if not np.ptp(values):
        return 0.0
    centered = (values - values.mean()) / np.ptp(values)
    return float((centered**3).mean() / centered.std() ** 3)
