"""Detects date formats, and converts between dates and seconds since the Unix epoch."""

import datetime
import re

import numpy as np
import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError
from points_jax.tables.encoders import identifiers, parsing

SECONDS_PER_DAY = 86_400
# The formats of natively typed cells, as stored in the model file. Any other is a strftime format.
TIMESTAMP, CALENDAR_DATE, DURATION = "timestamp", "calendar date", "duration"
_NATIVE_FORMATS = {"datetime": TIMESTAMP, "date": CALENDAR_DATE, "timedelta": DURATION}  # by inferred dtype
# The formats that make a date one integer, and their digit counts.
INTEGER_FORMATS = {"%Y%m%d": 8, "%d%m%Y": 8, "%m%d%Y": 8, "%Y%m": 6, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
DATE_PATTERN = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    r"|\d\d?[ -][A-Za-z]{3,9}[ -]\d\d(?:\d\d)?|[A-Za-z]{3,9} \d\d?,? \d{4}|(?:19|20)\d\d-(?:0\d|1[0-2]))"
    r"(?:[T ]\d\d?:\d\d.{0,20})?"
)
_UTC_OFFSET_PATTERN = r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_DAY_FORMATS = (
    *("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *(f"%{a}{mark}%{b}{mark}%{year}" for mark in "/-" for year in "Yy" for a, b in ("dm", "md")),
    *(day.replace("%b", month) for day in ("%d %b %Y", "%b %d, %Y", "%b %d %Y") for month in ("%b", "%B")),
    *("%d-%b-%Y", "%d-%b-%y", "%m.%d.%Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_VALID_RANGE = np.array(["1850", "2150"], "datetime64[s]").astype(float)
_MIN_VALID_FRACTION = 0.9
_SAMPLE_SIZE = 50  # cells on which each format is tried
_MAX_NANOSECOND_RANGE = 1e6  # seconds; beyond it float64 does not resolve nanoseconds


def is_temporal(cells: pd.Series) -> bool:
    """Returns whether `cells` are natively typed dates, timestamps or durations."""
    return pd.api.types.infer_dtype(cells).startswith(("date", "timedelta"))


def get_time_zone_name(timestamp: datetime.datetime) -> str | None:
    """Returns a name that pandas accepts for the zone of `timestamp`, from any library; None if naive."""
    if timestamp.tzinfo is None:
        return None
    offset = timestamp.tzinfo.utcoffset(None)  # None unless the offset is fixed
    zone = timestamp.tzinfo if offset is None else datetime.timezone(offset)
    try:
        name = pa.scalar(datetime.datetime(2000, 1, 1, tzinfo=zone)).type.tz
        pd.Timestamp(0, tz=name)
    except (pa.ArrowException, TypeError, ValueError, KeyError):
        return "UTC"
    return name


def find_integer_formats(name: str, integers: np.ndarray) -> list[str]:
    """Returns the formats in which nearly all `integers`, such as 20240131, are plausible dates."""
    unique = np.unique(integers[integers >= 10 ** (min(INTEGER_FORMATS.values()) - 1)])
    if len(unique) < 2 or 2 * len(unique) < len(np.unique(integers)):
        return []
    sample = pd.Series(unique[:: 1 + len(unique) // _SAMPLE_SIZE].astype(np.int64))
    sample = sample[~sample.astype(str).str.contains("^9999|9999$|^10101$|0001$")]  # sentinel years
    has_non_date_name = identifiers.is_code_name(name) or identifiers.is_amount_name(name)
    return [
        date_format
        for date_format, length in INTEGER_FORMATS.items()
        if not (date_format == "%Y%m" and has_non_date_name)  # six digits match it too easily
        and sample.astype(str).str.len().isin((length - 1, length)).any()
        and pd.Series(to_seconds(sample, date_format)).between(*_VALID_RANGE).mean() >= _MIN_VALID_FRACTION
    ]


def detect_format(observed: pd.Series, integers: np.ndarray | None) -> str:
    """Returns the format of the non-null cells `observed`, whose values are `integers` if not None.

    Raises:
      InputError: no format matches, or the order of day and month is ambiguous.
    """
    if native_format := _NATIVE_FORMATS.get(pd.api.types.infer_dtype(observed).removesuffix("64")):
        return native_format
    texts = pd.Series(parsing.to_keys(observed).unique(), name=observed.name)
    if texts.str.match(r"\d{4}-").mean() > 0.5:
        return _detect_iso_format(texts)
    sample = texts.iloc[:: max(1, len(texts) // _SAMPLE_SIZE)]
    formats = [] if integers is None else find_integer_formats(str(texts.name), integers)
    formats = formats or [day + time for day in _DAY_FORMATS for time in _TIME_FORMATS]
    parsed = {key: to_seconds(texts, key) for key in formats if not np.isnan(to_seconds(sample, key)).all()}
    if not parsed:
        raise InputError(
            f"Column {texts.name!r} holds {texts.iloc[0]!r}, which matches no date format. Pass the format, "
            f"as in {parsing.format_kind_option(texts.name, 'date:%d/%m/%Y')}, or make it a category."
        )
    failure_counts = {date_format: np.isnan(seconds).sum() for date_format, seconds in parsed.items()}
    best, *tied = (key for key, count in failure_counts.items() if count == min(failure_counts.values()))
    for other in tied:
        mismatch_mask = ~np.isclose(parsed[best], parsed[other], rtol=0, equal_nan=True)
        if mismatch_mask.any() and not best.startswith("%d."):  # by convention, dotted dates are day-first
            first, second = (parsing.format_kind_option(texts.name, f"date:{key}") for key in (best, other))
            raise InputError(
                f"Column {texts.name!r} holds dates such as {texts[mismatch_mask].iloc[0]!r}, where the day "
                f"or the month may come first. Pass {first} or {second}."
            )
    return best


def _detect_iso_format(texts: pd.Series) -> str:
    """Derives a strftime format from the longest of the ISO 8601 `texts`."""
    longest = texts.iloc[texts.str.len().argmax()]
    time_match = re.search(r"([T ])\d\d?:\d\d(:\d\d)?", longest)
    if time_match is None:
        return "%Y-%m-%d" if longest.count("-") > 1 else "%Y-%m"
    zone = ("Z" if longest.endswith("Z") else "+00:00") if re.search(_UTC_OFFSET_PATTERN, longest) else ""
    return f"%Y-%m-%d{time_match[1]}%H:%M{':%S' if time_match[2] else ''}{zone}"


def to_seconds(cells: pd.Series, date_format: str) -> np.ndarray:
    """Converts `cells` to seconds since 1970, in UTC if they have a zone. Null or invalid cells give NaN."""
    if date_format == DURATION:
        return pd.to_timedelta(cells, errors="coerce").dt.total_seconds().to_numpy(float, na_value=np.nan)
    pandas_format = None
    if not is_temporal(cells):
        if date_format in INTEGER_FORMATS:
            cells = parsing.to_keys(cells).str.zfill(INTEGER_FORMATS[date_format])
        else:  # truncates to microseconds, since nanosecond timestamps cannot represent the year 9999
            cells = parsing.to_strings(cells).str.strip().str.replace(r"(\.\d{6})\d+", r"\1", regex=True)
        is_iso = "%" not in date_format or date_format == "%Y-%m" or date_format.startswith("%Y-%m-%d")
        pandas_format = "ISO8601" if is_iso else date_format
    try:
        times = pd.to_datetime(cells, format=pandas_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(f"Column {cells.name!r}: bad strftime format {date_format!r} ({error}).") from None
    return (times - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy(float, na_value=np.nan)


def from_seconds(seconds: np.ndarray, date_format: str, time_zone: str | None) -> pd.Series:
    """Inverts `to_seconds`. `time_zone` applies only to the format `TIMESTAMP`."""
    unit, ticks_per_second = "s", 1.0
    if (seconds % 1).any():
        unit, ticks_per_second = ("ns", 1e9) if np.abs(seconds).max() < _MAX_NANOSECOND_RANGE else ("us", 1e6)
    ticks = np.rint(seconds * ticks_per_second).astype(np.int64)
    if date_format == DURATION:
        return pd.Series(ticks.astype(f"timedelta64[{unit}]"))
    times = pd.Series(ticks.astype(f"datetime64[{unit}]"))
    if date_format == CALENDAR_DATE:
        return times.dt.date
    if date_format == TIMESTAMP and time_zone is None:
        return times
    times = times.dt.tz_localize(datetime.UTC)
    return times.dt.tz_convert(time_zone) if date_format == TIMESTAMP else times.dt.strftime(date_format)
