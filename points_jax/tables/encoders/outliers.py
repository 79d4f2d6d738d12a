"""Finds sentinels such as -999, and isolated outliers.

Thresholds scale with the column's estimated tail index, so heavy tails and second modes are kept.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.tables.encoders.date_formats import SECONDS_PER_DAY

_NINES = [10**digits - 1 for digits in range(2, 16)]
_MAGNITUDES = np.r_[
    [nines - offset for nines in _NINES for offset in range(4)],  # surveys code nonresponse as 96 to 99
    [nines // 9 * digit for nines in _NINES for digit in (7, 8)],
    [float(f"{nines}.{decimals}") for nines in _NINES[:6] for decimals in (9, 99, 999, 9999, 25)],
    [2**bits - 1 for bits in (15, 16, 31, 32, 63)],
    [1e20, 1e30, 1e36, 9.96921e36, np.finfo(np.float32).max],
]
# The same in float32, except for the nines that round to a power of ten.
_FLOAT32_VALUES = [value for value in _MAGNITUDES.astype(np.float32).tolist() if value % 10 or value > 2**63]
_SENTINELS = np.r_[-9:0, -(2**15), -(2**31), np.outer((-1, 1), [*_MAGNITUDES, *_FLOAT32_VALUES]).ravel()]
# The epochs and the last dates of databases, spreadsheets and operating systems.
_SENTINEL_DATES = """0001-01-01 1000-01-01 1601-01-01 1753-01-01 1800-01-01 1899-12-30 1900-01-01
    1901-01-01 1904-01-01 1970-01-01 2038-01-19 2079-06-06 2099-12-31 2199-12-31 2262-04-11 2999-12-31
    4712-12-31 9999-01-01 9999-09-09 9999-12-31"""
_SENTINEL_DAYS = np.array(_SENTINEL_DATES.split(), "datetime64[D]").astype(float)

_MAX_TAIL_SIZE, _MIN_TAIL_SIZE = 20, 4  # rows from which the tail index is estimated
_MIN_RATIO = 5  # of an anomalous gap or count to the ordinary ones
_MAX_RATIO = 1_000  # a value this many times as distant as the next is an outlier under any tail
# In multiples of the tail index. The false positive rates are about exp(-9) and exp(-5).
_OUTLIER_THRESHOLD, _SENTINEL_THRESHOLD = 9, 5
_MAX_OUTLIER_FRACTION = 0.01  # of the rows; more are a separate mode
_MAX_RARE_COUNT = 3  # rows
_MIN_SPIKE_MAGNITUDE = 999  # a spike at 99 inside the range is a cap or a price


class _Histogram(NamedTuple):
    values: np.ndarray  # unique and ascending
    counts: np.ndarray

    def select_values(self, mask: np.ndarray) -> "_Histogram":
        return _Histogram(self.values[mask], self.counts[mask])

    def orient_tail(self, sign: int) -> "_Histogram":
        """Multiplies the values by `sign`, so that −1 makes the lower tail the upper one."""
        return _Histogram(sign * self.values[::sign], self.counts[::sign])

    @property
    def median(self) -> float:
        return self.values[np.searchsorted(self.counts.cumsum(), self.counts.sum() / 2)]

    @property
    def tail_spacing(self) -> float:
        """The median gap between the largest values."""
        return float(np.median(np.diff(self.values[-_MAX_TAIL_SIZE // 2 :])))

    def compute_tail_distances(self) -> np.ndarray:
        """Returns descending distances from the median: of the rows above it, or of all if those are few."""
        offsets = np.repeat(self.values - self.median, self.counts)[::-1]
        above = offsets[offsets > 0]
        return above if len(above) > 3 * _MIN_TAIL_SIZE else np.sort(np.abs(offsets[offsets != 0]))[::-1]


def is_number_sentinel(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the `values` that conventionally mean "unknown"."""
    return pd.Index(values).isin(_SENTINELS)


def is_date_sentinel(seconds: np.ndarray) -> np.ndarray:
    """Returns a mask of the dates that conventionally mean "unknown", in any time zone."""
    return np.isin(np.floor(seconds / SECONDS_PER_DAY), np.add.outer(_SENTINEL_DAYS, (-1, 0, 1)))


def find_number_outliers(numbers: np.ndarray) -> np.ndarray:
    """Returns the unique sentinels and outliers among finite `numbers`."""
    values, counts = histogram = _Histogram(*np.unique(numbers, return_counts=True))
    candidate_mask = is_number_sentinel(values)
    if (negative_mask := ~candidate_mask & (values < 0)).sum() == 1:  # a single negative value that repeats
        candidate_mask |= negative_mask & (counts > _MAX_RARE_COUNT)
    if _has_price_endings(values[~candidate_mask & (values > 0)]):
        candidate_mask &= values < 0
    outlier_mask, bulk = _find_tail_outliers(histogram, candidate_mask)
    spike_mask = _is_spike(counts, bulk.select_values(bulk.values != 0))
    outlier_mask |= candidate_mask & spike_mask & (np.abs(values) >= _MIN_SPIKE_MAGNITUDE)
    if len(bulk.values) > 1 and bulk.values[0] >= 0:
        negative_mask = candidate_mask & (values < 0) & ~outlier_mask
        small_mask = negative_mask & (values > -_NINES[0])
        if _is_lower_tail(histogram.select_values(small_mask), bulk):
            negative_mask &= ~small_mask
        outlier_mask |= negative_mask
    return values[outlier_mask]


def find_date_outliers(seconds: np.ndarray) -> np.ndarray:
    """Returns the unique sentinels and outliers among finite `seconds` since 1970."""
    histogram = _Histogram(*np.unique(seconds, return_counts=True))
    candidate_mask = is_date_sentinel(histogram.values)
    outlier_mask, bulk = _find_tail_outliers(histogram, candidate_mask)
    return histogram.values[outlier_mask | (candidate_mask & _is_spike(histogram.counts, bulk))]


def compute_fences(values: np.ndarray) -> list[float] | None:
    """Returns the bounds beyond which a new value is an outlier, or None if `values` are too few."""
    histogram, fences = _Histogram(*np.unique(values, return_counts=True)), []
    for sign in (-1, 1):
        tail = histogram.orient_tail(sign)
        if len(distances := tail.compute_tail_distances()) < 2 * _MIN_TAIL_SIZE:
            return None
        bound = float(tail.median) + float(distances[0]) * _compute_outlier_ratio(distances)
        fences.append(sign * min(bound, float(np.finfo(float).max)))
    return fences


def _find_tail_outliers(histogram: _Histogram, candidate_mask: np.ndarray) -> tuple[np.ndarray, _Histogram]:
    """Returns a mask of outliers and isolated sentinel candidates, and the bulk: neither of the two."""
    values, counts = histogram
    outlier_mask = np.zeros(len(values), bool)
    bulk = histogram.select_values(~candidate_mask)
    if len(bulk.values) < 2:
        return outlier_mask, bulk
    for sign in (-1, 1):
        outlier_mask |= ~candidate_mask & (sign * values >= _find_outlier_cutoff(bulk.orient_tail(sign)))
    bulk = histogram.select_values(~candidate_mask & ~outlier_mask)
    for sign in (-1, 1):
        for index in np.flatnonzero(candidate_mask & (sign * values > (sign * bulk.values).max())):
            outlier_mask[index] = _is_isolated(sign * values[index], counts[index], bulk.orient_tail(sign))
    return outlier_mask, bulk


def _estimate_tail_index(distances: np.ndarray) -> float:
    """Computes Hill's estimator. log(distances[0] / distances[1]) is exponential with this mean."""
    logs = np.log(distances[: min(_MAX_TAIL_SIZE, len(distances) // 2) + 1])
    return float((logs[:-1] - logs[-1]).mean()) if len(logs) > 1 else 0.0


def _compute_outlier_ratio(distances: np.ndarray) -> float:
    """Returns the multiple of `distances[0]` beyond which a value is an outlier."""
    log_ratio = _OUTLIER_THRESHOLD * _estimate_tail_index(distances)
    return float(np.exp(np.clip(log_ratio, np.log(_MIN_RATIO), np.log(_MAX_RATIO))))


def _find_outlier_cutoff(histogram: _Histogram) -> float:
    """Returns the value from which the upper tail consists of outliers, or infinity."""
    distances = histogram.compute_tail_distances()
    max_count = max(2, int(_MAX_OUTLIER_FRACTION * histogram.counts.sum()))
    max_count = max(0, min(max_count, len(distances) - 2 * _MIN_TAIL_SIZE))
    ratios = distances[:max_count] / distances[1 : max_count + 1]
    for index in np.flatnonzero(ratios > _MIN_RATIO)[::-1]:
        if ratios[index] > _compute_outlier_ratio(distances[index + 1 :]):
            return histogram.median + distances[index] / 2
    return np.inf


def _is_isolated(value: float, count: int, bulk: _Histogram) -> bool:
    """Tests whether `count` rows at `value` are improbable under the upper tail of `bulk`."""
    if len(bulk.values) < 2 or value - bulk.values[-1] <= _MIN_RATIO * bulk.tail_spacing:
        return False
    distances = bulk.compute_tail_distances()
    log_ratio = np.log(value - bulk.median) - np.log(distances[0])
    return count * log_ratio > _SENTINEL_THRESHOLD * _estimate_tail_index(distances)


def _is_spike(counts: np.ndarray, bulk: _Histogram) -> np.ndarray:
    """Masks the `counts` that far exceed every count in `bulk`, if `bulk` has many unique values."""
    return counts >= (_MIN_RATIO * bulk.counts.max() if len(bulk.values) > _MAX_TAIL_SIZE else np.inf)


def _has_price_endings(values: np.ndarray) -> bool:
    """Tests whether most `values` end in 9, in which case 999 is an ordinary price."""
    sample = values[:: 1 + len(values) // _MAX_TAIL_SIZE]
    return 2 * sum(f"{value:g}".endswith("9") for value in sample) > len(sample)


def _is_lower_tail(negative: _Histogram, bulk: _Histogram) -> bool:
    """Tests whether small `negative` values continue `bulk`, as in temperatures or a scale from −2 to 2."""
    if not len(negative.values) or (bulk.values % 1).any():
        return False
    if -2 * negative.values[0] >= bulk.values[-1]:
        return True
    nearest, count, low_count = negative.values[-1], negative.counts[-1], bulk.counts[0]
    is_decaying = 2 * low_count <= bulk.counts.max() if bulk.values[0] == 0 else low_count <= _MAX_RARE_COUNT
    if nearest == -1 and bulk.values[0] == 0:
        expected_count = count * (count - 1) / low_count  # of −2, under a geometric tail
        return -2 in negative.values or (is_decaying and expected_count < _MAX_RARE_COUNT)
    is_adjacent = bulk.values[0] - nearest <= _MIN_RATIO * bulk.orient_tail(-1).tail_spacing
    return is_decaying and count <= _MAX_RARE_COUNT and is_adjacent
