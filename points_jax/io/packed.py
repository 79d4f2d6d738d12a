"""Recognizes packed vectors: float32 values as bytes or base64, and bits packed into 8-bit integers."""

import base64
import re

import numpy as np

BASE64_PATTERN = re.compile(r"(?=.*[A-Za-z])[A-Za-z0-9+/]{32,}={0,2}")

_MIN_FLOAT_COUNT = 6  # fewer random bytes may pass for floats
_MAX_MAGNITUDE = 1e4  # of a vector's largest element, or of its reciprocal
_MAX_MAGNITUDE_RATIO = 1e3  # of the largest element to the lower quartile
_SAMPLE_SHAPE = 2048, 128
_MIN_Z_SCORE = 6


def decode_floats(cell: str | bytes) -> np.ndarray:
    """Decodes little-endian float32 values. Raises ValueError for invalid base64 or a partial value."""
    return np.frombuffer(base64.b64decode(cell, validate=True) if isinstance(cell, str) else cell, "<f4")


def is_packed_floats(cell: object) -> bool:
    """Returns whether `cell` decodes to a plausible embedding. Hashes and other dtypes give wild values."""
    if not (isinstance(cell, bytes) or (isinstance(cell, str) and BASE64_PATTERN.fullmatch(cell))):
        return False
    try:
        values = decode_floats(cell)
    except ValueError:
        return False
    # Pairs of bfloat16 are plausible as float32 too, but then so are their lower halves.
    return _is_plausible(values) and not _is_plausible((values.view("<u4") << 16).view("<f4"))


def _is_plausible(values: np.ndarray) -> bool:
    """Tests that the nonzero `values` have moderate and similar magnitudes."""
    if len(values) < _MIN_FLOAT_COUNT or not np.isfinite(values).all() or not values.any():
        return False
    quartile, largest = np.quantile(np.abs(values[values != 0]).astype(float), [0.25, 1])
    return bool(1 / _MAX_MAGNITUDE < largest < min(_MAX_MAGNITUDE, _MAX_MAGNITUDE_RATIO * quartile))


def has_packed_bits(values: np.ndarray) -> bool:
    """Returns whether the (row_count, d) `values` are bytes that each hold eight binary dimensions.

    Such bytes use their whole range evenly, and their lowest bits correlate across columns as their highest
    do. In a quantized number or a pixel, the lowest bit is noise.
    """
    sample = values[:: 1 + len(values) // _SAMPLE_SHAPE[0], : _SAMPLE_SHAPE[1]]
    is_in_range = any(low <= sample.min() <= sample.max() < low + 256 for low in (0, -128))
    if not is_in_range or (sample[0] % 1).any() or (sample % 1).any():
        return False
    codes = np.unique(sample.astype(int) % 256, axis=0)
    if np.bincount(codes.ravel() >> 6, minlength=4).min() < codes.size / 8:
        return False
    return _score_correlation(codes & 1) > max(_MIN_Z_SCORE, _score_correlation(codes >> 7) / 3)


def _score_correlation(bits: np.ndarray) -> float:
    """Computes the z-score of the chi-squared test that the columns of `bits` are independent."""
    bits = bits[:, bits.std(0) > 0]
    if bits.shape[1] < 2:
        return 0.0
    correlations = np.corrcoef(bits.T)[np.triu_indices(bits.shape[1], 1)]
    return float(((len(bits) - 1) * correlations**2 - 1).sum() / np.sqrt(2 * len(correlations)))
