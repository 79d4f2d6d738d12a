"""Chooses the scalings, converts the user's rows to a method's inputs, and converts its output back."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from points_jax.api.validation import ObservedAttributes
from points_jax.auto.preprocessing import select_normalization
from points_jax.diagnostics.error_model import ErrorModel
from points_jax.method import Labels, MethodOutput, OneHot
from points_jax.runtime.arrays import Array, KernelPartial, LazyRows, cast_array, get_namespace, pad_rows
from points_jax.runtime.backend import Backend, reduce_slices
from points_jax.runtime.host import map_on_host
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.scaling import Ball, ColumnStatistics, Scaling, compute_column_statistics

_SAMPLE_SIZE = 1024
_RADIUS_QUANTILE = 0.6  # defines the typical distance of a row from the median
_MAX_DEVIATION_RADII = 3.0  # a total deviation of more typical radii shows that there are outliers
_OUTLIER_RADII = 10.0
_MAX_DEVIATION_RATIO = 5.0  # to the median dimension's; beyond it the dimensions may be in different units
_MIN_UNIT_RATIO = 4.0  # between consecutive sorted deviations, for them to count as different units
_ERROR_TOLERANCE = 0.02  # of the attributes' variance; scalings whose errors differ by less are tied
_MIN_ZERO_ROW_LIFT = 3.0  # frequency of all-zero rows over that under independence, for them to mean missing
_MAX_DEVICE_MAGNITUDE = 1e15  # beyond it or its inverse, squares would overflow or underflow in float32


class UploadedEmbeddings(NamedTuple):
    """The user's `points`, which samples are read from, and their device copy, or else the same array."""

    points: Array
    uploaded: Array

    def compute_statistics(self, cosine: bool) -> ColumnStatistics:
        """Computes the column statistics on the device, unless unsampled outliers may overflow there."""
        statistics = compute_column_statistics(self.uploaded, cosine=cosine)
        if self.uploaded is self.points or np.abs(statistics.means).max() < _MAX_DEVICE_MAGNITUDE:
            return statistics
        return compute_column_statistics(self.points, cosine=cosine)


def upload_embeddings(backend: Backend, points: Array) -> UploadedEmbeddings:
    """Copies NumPy `points` to the backend's one device, if they can be measured and scaled there.

    A device computes in float32, so other dtypes and extreme magnitudes are scaled on the host.
    """
    is_single_device = not backend.is_host and not backend.spec.mesh
    if is_single_device and isinstance(points, np.ndarray) and points.dtype == np.float32:
        magnitude = np.abs(_sample_rows(points)).max()
        if 1 / _MAX_DEVICE_MAGNITUDE < magnitude < _MAX_DEVICE_MAGNITUDE:
            return UploadedEmbeddings(points, jax.device_put(points))
    return UploadedEmbeddings(points, points)


def select_scaling(
    embeddings: UploadedEmbeddings, attributes: ObservedAttributes, attribute_scaling: Scaling, cosine: bool
) -> Scaling:
    """Ignores outlier rows, and equalizes the dimensions if that predicts the known `attributes` better."""
    statistics = _compute_inlier_statistics(embeddings, cosine)
    candidates = list(map(statistics.to_scaling, _propose_proportions(statistics.deviations)))
    if len(candidates) == 1:
        return candidates[0]
    known_indices = _subsample(np.flatnonzero(attributes.counts))
    rows = np.asarray(embeddings.points[known_indices])
    values = np.asarray(attributes.select_nodes(known_indices)[:])
    sample = MaskedMatrix(attribute_scaling.transform(values), ~np.isnan(values))
    errors = [select_normalization(scaling.transform(rows), sample).knn_error for scaling in candidates]
    limit = min(errors) + _ERROR_TOLERANCE
    return next(scaling for scaling, error in zip(candidates, errors, strict=True) if error <= limit)


def is_zero_missing(points: Array) -> bool:
    """Tests whether an all-zero row means a missing embedding. On a line or a grid it is a valid value."""
    zero_mask = _sample_rows(points) == 0
    log_expected = np.log((zero_mask.sum(0) + 1) / (len(zero_mask) + 1)).sum()
    log_observed = np.log((zero_mask.all(1).sum() + 1) / (len(zero_mask) + 1))
    return bool(log_observed > log_expected + np.log(_MIN_ZERO_ROW_LIFT))


def recenter_scaling(scaling: Scaling, attributes: ObservedAttributes) -> Scaling:
    """Returns `scaling` with the mean and the counts of these `attributes`, which may lack some columns."""
    rows = attributes.select_known().to_rows()
    sums, counts = np.array(reduce_slices(_sum_and_count, rows, scaling=scaling), np.float64).sum(0)
    center = scaling.center + scaling.scale * sums / np.maximum(counts, 1)
    return dataclasses.replace(scaling, center=center, counts=counts.astype(np.int64))


def _subsample(indices: np.ndarray) -> np.ndarray:
    """Selects at most `_SAMPLE_SIZE` evenly spaced entries."""
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _SAMPLE_SIZE)).astype(int)]


def _sample_rows(points: Array) -> np.ndarray:
    return np.asarray(points[_subsample(np.arange(len(points)))])


def _compute_inlier_statistics(embeddings: UploadedEmbeddings, cosine: bool) -> ColumnStatistics:
    """Computes the column statistics without the outlier rows, if those dominate the variance."""
    statistics = embeddings.compute_statistics(cosine)
    if cosine:  # unit-norm rows are never outliers
        return statistics
    sample = _sample_rows(embeddings.points).astype(np.float64)
    center, total = np.median(sample, axis=0), np.hypot.reduce(statistics.deviations)
    radii = np.linalg.norm((sample - center) / (total or 1), axis=1)
    radius = np.quantile(radii[radii > 0], _RADIUS_QUANTILE) if radii.any() else np.inf
    if _MAX_DEVIATION_RADII * radius > 1:
        return statistics
    ball = Ball(center, _OUTLIER_RADII * radius * total)
    inliers = compute_column_statistics(embeddings.uploaded, within=ball)
    # A dimension in which only the outliers vary must still distinguish them.
    fallback = inliers.deviations[inliers.deviations > 0].min(initial=total) * (statistics.deviations > 0)
    return inliers._replace(deviations=np.where(inliers.deviations > 0, inliers.deviations, fallback))


def _propose_proportions(deviations: np.ndarray) -> list[np.ndarray]:
    """Lists candidate proportions of the dimensions, in order of preference."""
    ordered, ratio = np.sort(deviations[deviations > 0]), _MAX_DEVIATION_RATIO
    middle = (len(ordered) - 1) // 2
    median = ordered[middle] if len(ordered) else 0
    if len(ordered) < 2 or (ordered[-1] < ratio * median and median < ratio**3 * ordered[0]):
        return [deviations]
    candidates = [deviations, np.sign(deviations)]
    if len(jumps := np.flatnonzero(ordered[middle + 1 :] > _MIN_UNIT_RATIO * ordered[middle:-1])):
        typical = ordered[: middle + jumps[0] + 1]
        root_mean_square = np.hypot.reduce(typical) / len(typical) ** 0.5
        candidates.insert(0, np.where(deviations > typical[-1], root_mean_square, deviations))
    return candidates


def _is_immutable(array: Array) -> bool:
    """Tests whether `array` and all of its bases are read-only. A memory-mapped file may still change."""
    base: object = array
    while isinstance(base, np.ndarray) and not base.flags.writeable:
        base = base.base
    return base is None or (isinstance(base, memoryview) and base.readonly and type(base.obj) is bytearray)


def scale_embeddings(backend: Backend, embeddings: UploadedEmbeddings, scaling: Scaling) -> Array | LazyRows:
    """Returns the scaled `embeddings`, padded to the backend's bucket size."""
    points, uploaded = embeddings
    size = backend.get_bucket_size(len(points))
    # A scaled copy would be a quarter of a fit's memory on the host, and a program of its own on a device.
    if isinstance(points, np.ndarray) and (not backend.is_host or _is_immutable(points)):
        transform = KernelPartial.bind(_apply_scaling, {"scaling": scaling})
        return LazyRows(points, transform, size, uploaded if isinstance(uploaded, jax.Array) else None)
    return backend.map_elementwise(_apply_scaling, points, scaling=scaling, size=size)


def scale_attributes(
    backend: Backend, attributes: ObservedAttributes, scaling: Scaling, size: int
) -> MaskedMatrix:
    """Returns the scaled `attributes`, padded to `size`. The mask has one column if no row is partial."""
    rows = attributes.to_rows()
    values = backend.map_elementwise(_apply_scaling, rows, scaling=scaling, size=size)
    if attributes.has_partial_rows:
        return MaskedMatrix(values, backend.map_elementwise(_is_observed, rows, size=size))
    return MaskedMatrix(values, backend.shard_rows(pad_rows(attributes.known_mask[:, None], size)))


def scale_labels(labels: Labels, scaling: Scaling) -> Labels:
    """Scales the values of a category's one-hot encoding."""
    if (one_hot := labels.one_hot) is None:
        return labels
    rows = np.zeros((2, scaling.width))
    rows[:, one_hot.columns] = one_hot.off, one_hot.on
    off, on = scaling.transform(rows)[:, one_hot.columns]
    return labels._replace(one_hot=OneHot(off, on, one_hot.first_column))


class ResultArrays(NamedTuple):
    """The per-node fields of a `Result`."""

    fused: Array
    attributes: Array
    observed: Array
    held_out: Array | None = None
    expected_error: Array | None = None
    support: Array | None = None
    familiarity: Array | None = None
    node_familiarity: Array | None = None


def unscale_output(
    backend: Backend,
    output: MethodOutput,
    points: Array,
    attributes: ObservedAttributes,
    scaling: Scaling,
    error_model: ErrorModel | None,
) -> ResultArrays:
    """Converts `output` to the user's units, in the backend's memory. Over a mesh the padding remains."""
    rows, dtype, diagnostics = attributes.to_rows(), attributes.dtype, output.diagnostics
    size = len(output.completed) if backend.spec.mesh else len(points)
    evaluate = functools.partial(backend.map_elementwise, size=size)
    unscale = functools.partial(evaluate, scaling=scaling, dtype=dtype)
    imputed = unscale(_fill_missing, rows, output.completed)
    observed_mask = evaluate(_is_observed, rows)
    if output.fused is None:
        fused = evaluate(_concatenate_columns, points, imputed)
    else:
        fused = output.fused if len(output.fused) == size else output.fused[:size]
    if diagnostics is None or error_model is None:
        return ResultArrays(fused, imputed, observed_mask)
    estimates, features, support, familiarity, _, limits = diagnostics
    held_out = unscale(_replace_observed, observed_mask, estimates, imputed, reuse=estimates)
    ratios = output.residual_variance_ratio
    errors = evaluate(_predict_errors, features, ratios, familiarity, model=error_model, scaling=scaling)
    limited = evaluate(_limit_familiarity, familiarity, limits)
    return ResultArrays(
        fused, imputed, observed_mask, held_out, errors, support[:size], limited, familiarity[:size]
    )


def to_jax_arrays(
    arrays: ResultArrays, output: MethodOutput, attributes: ObservedAttributes, scaling: Scaling
) -> ResultArrays:
    """Converts `arrays` to JAX, except 64-bit attributes, which it would round without jax_enable_x64."""
    if attributes.values.dtype.itemsize < 8 or jax.config.values["jax_enable_x64"]:
        return jax.device_put(arrays)
    imputed = arrays.attributes
    if isinstance(imputed, jax.Array):
        rows, estimates = attributes.to_rows(), np.asarray(output.completed)
        imputed = map_on_host(_fill_missing, rows, estimates, scaling=scaling, dtype=attributes.dtype)
    return jax.device_put(arrays._replace(attributes=np.zeros(0)))._replace(attributes=imputed)


def _apply_scaling(rows: Array, scaling: Scaling) -> Array:
    return scaling.transform(rows)


def _is_observed(rows: Array) -> Array:
    return ~get_namespace(rows).isnan(rows)


def _sum_and_count(rows: Array, scaling: Scaling) -> Array:
    return get_namespace(rows).stack([scaling.transform(rows).sum(0), _is_observed(rows).sum(0)])


def _fill_missing(rows: Array, estimates: Array, scaling: Scaling, dtype: np.dtype) -> Array:
    return get_namespace(rows).where(_is_observed(rows), rows, scaling.inverse_transform(estimates, dtype))


def _replace_observed(
    mask: Array, estimates: Array, imputed: Array, scaling: Scaling, dtype: np.dtype
) -> Array:
    return get_namespace(mask).where(mask, scaling.inverse_transform(estimates, dtype), imputed)


def _limit_familiarity(familiarity: Array, limits: Array) -> Array:
    return get_namespace(limits).minimum(familiarity, limits[:, None])


def _concatenate_columns(points: Array, imputed: Array) -> Array:
    dtype = np.result_type(points.dtype, imputed.dtype, np.float32)
    return get_namespace(points).hstack([cast_array(points, dtype), cast_array(imputed, dtype)])


def _predict_errors(
    features: Array, ratios: Array, familiarity: Array, model: ErrorModel, scaling: Scaling
) -> Array:
    with np.errstate(over="ignore"):
        return model(features, ratios, familiarity) * scaling.scale.max() * scaling.scale.max()
