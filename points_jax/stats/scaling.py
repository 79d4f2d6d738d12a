"""Converts between the user's units and the centered, unit-variance float32 that the methods work in.

The arithmetic is float64 on the host, and the widest float type that JAX has enabled on a device.
"""

from typing import Annotated, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from points_jax.errors import InputError
from points_jax.runtime.arrays import Array, Rows, cast_array, get_namespace, pytree, static_field
from points_jax.runtime.backend import reduce_slices
from points_jax.serialization.records import StoredAs

_MAX_DEVIATION_RATIO = 3.0  # balancing keeps a column's deviation if it is within this factor of the median
_MAX_SCALED_VALUE = 1e9  # a new node may be at any distance, and its squared norm must still fit a float32


@pytree
class Scaling:
    """The map x ↦ (x − center) / scale, after normalizing rows to unit norm if `cosine`.

    Attributes:
      center, scale: (m,). A constant column has scale 0, so the inverse returns exactly that constant.
      counts: (m,), the number of observed values in each column.
    """

    center: Annotated[np.ndarray, StoredAs("centre")]
    scale: Annotated[np.ndarray, StoredAs("scale")]
    counts: Annotated[np.ndarray, StoredAs("counts")]
    cosine: Annotated[bool, StoredAs("cosine")] = static_field(False)

    @property
    def width(self) -> int:
        return len(self.scale)

    @property
    def error_weights(self) -> np.ndarray:
        """(m,), weights under which squared errors of scaled columns are proportional to the user's."""
        return np.square(self.scale / max(self.scale.max(), 1e-300)).astype(np.float32)

    def transform(self, values: Array) -> Array:
        """Scales (n, m) `values` to float32. NaN becomes 0, which is the mean."""
        xp = get_namespace(values)
        scaled = (_normalize_rows(values) if self.cosine else values) - self.center
        scaled *= 1 / xp.where(self.scale > 0, self.scale, np.inf)
        with np.errstate(over="ignore"):
            scaled = cast_array(scaled, np.float32)
        if xp is np and np.abs(scaled).max(initial=0) <= _MAX_SCALED_VALUE:  # no NaN, and nothing to clip
            return scaled
        return xp.where(xp.isnan(scaled), 0, scaled.clip(-_MAX_SCALED_VALUE, _MAX_SCALED_VALUE))

    def inverse_transform(self, scaled: Array, dtype: DTypeLike) -> Array:
        """Converts (n, m) `scaled` values to the user's units, clipped to the range of `dtype`."""
        values = scaled * self.scale
        values += self.center
        limit = min(float(jnp.finfo(float_type).max) for float_type in (dtype, values.dtype))
        return cast_array(values.clip(-limit, limit), dtype)


class Ball(NamedTuple):
    center: np.ndarray
    radius: float


class ColumnStatistics(NamedTuple):
    """Each column's mean, standard deviation and number of observed values."""

    means: np.ndarray
    deviations: np.ndarray
    counts: np.ndarray
    cosine: bool

    def to_scaling(self, proportions: np.ndarray | None = None) -> Scaling:
        """Scales to a root-mean-square norm of 1, with deviations in these `proportions`, or in their own."""
        varying_mask = self.deviations > 0
        proportions = (self.deviations if proportions is None else proportions)[varying_mask]
        scale = np.zeros(len(varying_mask))
        scale[varying_mask] = self.deviations[varying_mask] / proportions * np.hypot.reduce(proportions)
        return Scaling(self.means, scale, self.counts, self.cosine)

    def to_balanced_scaling(self) -> Scaling:
        """Like `to_scaling`, but brings columns in very different units to similar deviations."""
        varying = self.deviations[self.deviations > 0]
        median = np.exp(np.median(np.log(varying))) if len(varying) else 1.0
        low, high = median / _MAX_DEVIATION_RATIO, median * _MAX_DEVIATION_RATIO
        return self.to_scaling(self.deviations.clip(low, high))


def compute_column_statistics(
    rows: Rows, *, cosine: bool = False, within: Ball | None = None
) -> ColumnStatistics:
    """Computes the statistics of each column, one slice of the rows at a time.

    Args:
      rows: (n, m), with NaN for missing values.
      cosine: whether to normalize the rows to unit norm first.
      within: restricts the statistics to the rows inside this ball.

    Raises:
      InputError: if a column has no value.
    """
    moments = zip(*reduce_slices(_compute_moments, rows, cosine=cosine, within=within), strict=True)
    counts, minima, maxima, means, deviations = (np.array(values, np.float64) for values in moments)
    totals = counts.sum(0).astype(np.int64)
    if not totals.all():
        raise InputError(f"Column {totals.argmin()} of `attributes` has no value. Drop it, or give it one.")
    low, high, weights = np.fmin.reduce(minima), np.fmax.reduce(maxima), counts / totals
    center = low + np.nansum(weights * (means - low), axis=0)
    unit = np.where(high > low, high - low, 1)
    variances = np.nansum(weights * (((means - center) / unit) ** 2 + (deviations / unit) ** 2), axis=0)
    return ColumnStatistics(center, unit * np.sqrt(variances), totals, cosine)


def _normalize_rows(values: Array) -> Array:
    """Scales each row to unit norm without overflow or underflow."""
    xp, values = get_namespace(values), cast_array(values, np.float64)
    tiny = xp.finfo(values.dtype).tiny
    values = values / xp.maximum(xp.abs(values).max(1, keepdims=True), tiny)
    return values / xp.maximum(xp.linalg.norm(values, axis=1, keepdims=True), tiny)


def _compute_moments(rows: Array, cosine: bool, within: Ball | None) -> tuple[Array, ...]:
    """Computes each column's count, minimum, maximum, mean and deviation; NaN where it has no value."""
    xp, rows = get_namespace(rows), _normalize_rows(rows) if cosine else rows
    if within is not None:
        with np.errstate(over="ignore"):
            inside_mask = xp.square((rows - within.center) / within.radius).sum(1, keepdims=True) <= 1
        rows = xp.where(inside_mask, rows, np.nan)
    reducers = (np.fmin.reduce, np.fmax.reduce) if xp is np else (xp.nanmin, xp.nanmax)  # np.nanmin warns
    low, high = (cast_array(reducer(rows, 0), np.float64) for reducer in reducers)
    # In units of the range, so that squaring neither overflows nor underflows.
    unit, missing_mask = xp.where(high > low, high - low, 1), xp.isnan(rows)
    rows = rows - low
    rows /= unit
    counts: Array = np.full(rows.shape[1], len(rows))
    if xp is not np or missing_mask.any():
        rows, counts = xp.where(missing_mask, 0, rows), counts - missing_mask.sum(0)
    mean = rows.sum(0) / xp.maximum(counts, 1)
    if rows.dtype == np.float64:
        variance = xp.maximum(xp.einsum("ij,ij->j", rows, rows) / xp.maximum(counts, 1) - mean**2, 0)
    else:  # in which that difference would cancel
        variance = xp.square(xp.where(missing_mask, 0, rows - mean)).sum(0) / xp.maximum(counts, 1)
    return counts, low, high, low + mean * unit, xp.sqrt(variance) * unit
