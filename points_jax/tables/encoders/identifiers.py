"""Distinguishes integer codes, such as postal codes, from amounts, by column name and by distribution."""

import re

import numpy as np

MAX_LOW_CARDINALITY = 20  # any column with at most this many unique values may be a category

_POSTAL_NAME = re.compile(
    r"\b(zip ?(code)?|post(al)? ?code|postal|plz|postleitzahl|postnummer|cep|pin ?code|zcta|fips)( cd| no)?$"
)
_CODE_NAME = re.compile(r"\b(code|cd|id|sku|isbn|ean|upc|gtin|naics|sic|mcc|geoid|tract|phone)$|^id\b")
_RELATION_NAME = re.compile(r"\b(of|per|by|in|n|num)\b")  # "lines of code", "income by zip"
_AMOUNT_NAME = re.compile(
    r"\b(count|total|sum|mean|avg|average|median|amount|qty|quantity|price|cost|fee|rent|salary|wage|pay"
    r"|income|revenue|sale|spend|budget|balance|value|usd|eur|gbp|cent|year|age|day|hour|minute|second"
    r"|time|timestamp|duration|score|rating|point|view|visit|population|size|byte|weight|height|length"
    r"|width|depth|distance|elevation|altitude|capacity|volume|power|kg|km)s?\b"
)
_MIN_YEAR, _MAX_YEAR = 1000, 2100
_MIN_CODE_DIGITS = 3
_POSTAL_DIGITS = 5
_MIN_REPEATED_FRACTION = 1 / 3  # of the unique values
_MAX_DENSITY = 0.25  # unique values per integer in their range; amounts that repeat are denser
_MIN_ROUND_FRACTION = 0.9  # of the unique values end in 0, 5 or 9, as prices and quotas do
_MAX_QUANTIZATION_ERROR = 0.02  # relative to the variance
_MAX_ZERO_FRACTION = 0.2  # more zeros are a real amount, not a sentinel
_MIN_EMPTY_FRACTION = 0.8  # of the range, for values to count as clustered


def match_name(pattern: re.Pattern[str], name: str) -> bool:
    """Searches for `pattern` in the lowercase words of a camelCase or snake_case column `name`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return pattern.search(" ".join(words).lower()) is not None


def is_postal_name(name: str) -> bool:
    """Returns whether the column `name` denotes a postal code, as "zip" does but "income by zip" does not."""
    return match_name(_POSTAL_NAME, name) and not match_name(_RELATION_NAME, name)


def is_code_name(name: str) -> bool:
    """Returns whether the column `name` denotes a postal code or another identifier, such as "sku"."""
    return is_postal_name(name) or (match_name(_CODE_NAME, name) and not match_name(_RELATION_NAME, name))


def is_amount_name(name: str) -> bool:
    """Returns whether the column `name` denotes a quantity, such as "price", and not a code."""
    return match_name(_AMOUNT_NAME, name) and not is_code_name(name)


def find_sentinels(values: np.ndarray) -> np.ndarray:
    """Returns the unique `values` that mean "unknown" among long codes: 0, negatives, and all nines."""
    unique = np.unique(values)
    nines_mask = np.isin(unique + 1, 10.0 ** np.arange(_MIN_CODE_DIGITS, 16)) & ~np.isin(unique - 1, unique)
    sentinel_mask = (unique <= 0) | nines_mask
    has_long_codes = not sentinel_mask.all() and unique[~sentinel_mask][0] >= 10 ** (_MIN_CODE_DIGITS - 1)
    return unique[sentinel_mask & has_long_codes]


def is_categorical(name: str, values: np.ndarray) -> bool:
    """Returns whether integer `values` are clearly codes, and repeat enough to be learned as classes."""
    unique, counts = np.unique(values[~np.isin(values, find_sentinels(values))], return_counts=True)
    is_low_cardinality = len(unique) <= MAX_LOW_CARDINALITY
    has_repeats = (counts > 1).mean() >= _MIN_REPEATED_FRACTION
    if is_code_name(name):
        return is_low_cardinality or has_repeats
    if not has_repeats or not _has_code_format(name, values, unique) or _is_mostly_round(unique):
        return False
    gaps = np.diff(unique)
    if is_low_cardinality:
        return len(unique) < _MAX_DENSITY * gaps.sum() and gaps.max() > MAX_LOW_CARDINALITY
    span = gaps.sum() - gaps.max()  # a single wide gap may only separate two modes
    return unique[-1] >= 10 ** (_POSTAL_DIGITS - 1) and len(unique) < _MAX_DENSITY * span


def is_possible_code(name: str, values: np.ndarray) -> bool:
    """Returns whether to impute only observed `values`: they may be codes, or amounts would lose little."""
    if is_code_name(name):
        return True
    unique = np.unique(values)
    if not _has_code_format(name, values, unique[unique != 0]):
        return False
    gaps = np.diff(unique) / np.ptp(unique)
    quantization_error = (gaps**3).sum() / 12  # mean squared distance from a uniform draw to the next value
    if quantization_error <= _MAX_QUANTIZATION_ERROR * (unique / np.ptp(unique)).var():
        return True
    is_gapped = gaps[gaps > MAX_LOW_CARDINALITY * np.median(gaps)].sum() > _MIN_EMPTY_FRACTION
    return is_gapped and len(unique) > MAX_LOW_CARDINALITY and unique[0] > 0 and not _is_mostly_round(unique)


def _has_code_format(name: str, values: np.ndarray, unique: np.ndarray) -> bool:
    """Tests for one digit count (lost leading zeros aside) and few zeros, excluding years and amounts."""
    if len(unique) < 2 or unique[0] < 10 ** (_MIN_CODE_DIGITS - 1) or is_amount_name(name):
        return False
    if (values == 0).mean() > _MAX_ZERO_FRACTION or _MIN_YEAR <= unique[0] <= unique[-1] <= _MAX_YEAR:
        return False
    digits = np.floor(np.log10(unique)) + 1
    return digits[0] == digits[-1] or (digits[-1] >= _POSTAL_DIGITS and (digits == digits[-1]).mean() > 0.5)


def _is_mostly_round(unique: np.ndarray) -> bool:
    """Tests for the final digits of prices, or for a large common divisor, as of sizes in bytes."""
    integers = unique.astype(np.int64)
    return np.isin(integers % 10, (0, 5, 9)).mean() >= _MIN_ROUND_FRACTION or np.gcd.reduce(integers) >= 8
