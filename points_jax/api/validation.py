"""Validates the user's arguments. Host arrays are read in slices, and device arrays stay on the device."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from points_jax.errors import InputError
from points_jax.multi_source import sources
from points_jax.multi_source.sources import EmbeddingSource, EmbeddingSources, invert_indices
from points_jax.runtime.arrays import Array, Rows, cast_array, get_namespace
from points_jax.runtime.backend import Backend, reduce_slices

type Matrix = Any  # an array, nested lists, a data frame, or a masked or sparse matrix
type Shape = tuple[int, ...]


def validate_finite(array: Array, name: str, row_mask: np.ndarray | bool = True) -> Array:
    """Returns `array`, or raises InputError if a row in `row_mask` has NaN or infinity."""
    if len(invalid := np.flatnonzero(reduce_rows(_has_nonfinite, array) & row_mask)):
        raise InputError(f"Row {invalid[0]} of the {name} has NaN or infinity. Fix or drop that node.")
    return array


def to_matrix(values: Matrix, name: str, backend: Backend | None = None) -> Array:
    """Returns `values` as a non-empty 2-D array of real numbers, or raises an InputError that has `name`.

    A JAX array stays on the device if the `backend` keeps rows there, and else becomes a NumPy array.
    """
    if isinstance(values, jax.core.Tracer):
        raise InputError(f"The {name} are validated on the host. Under jit or vmap, use `solve` or `step`.")
    if isinstance(values, jax.Array) and not values.is_fully_addressable:
        raise InputError(f"The {name} span several machines. Pass the same NumPy array in every process.")
    if hasattr(values, "toarray"):
        values = values.toarray()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    try:
        array = _move_to_backend(values, backend)
        if array.dtype.kind == "O" and hasattr(values, "isna"):  # pandas' NA cannot be cast to a float
            array = np.where(values.isna(), np.nan, array)
        if array.dtype.kind in "OV":  # lists with None; bfloat16
            array = array.astype(np.float64 if array.dtype.kind == "O" else np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be rows of numbers, all of one length: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"The {name} must be real numbers, not {array.dtype}. `fuse_tables` reads mixed columns."
        )
    if array.ndim == 1 and name == "attributes":
        array = array[:, None]
    if array.ndim != 2 or 0 in array.shape:
        raise InputError(f"The {name} have shape {array.shape}. Pass a non-empty matrix, a row per node.")
    return array


def _move_to_backend(values: Matrix, backend: Backend | None) -> Array:
    if backend is None or backend.is_host or not isinstance(values, jax.Array):
        return np.asarray(values)
    spec = backend.spec
    if spec.mesh and spec.mesh.is_multi_process:  # each process later copies only its own rows
        return np.asarray(values)
    by_row = values.ndim > 0 and len(values) % spec.device_count == 0
    return jax.device_put(values, spec.get_sharding(by_row=by_row))


def get_column_count(attributes: Matrix, backend: Backend | None = None) -> int:
    """Returns the width of `attributes` without densifying a sparse matrix."""
    shape = getattr(attributes, "shape", None) or to_matrix(attributes, "attributes", backend).shape
    return shape[-1] if len(shape) > 1 else 1


def count_observed(array: Array) -> np.ndarray:
    """Returns the (n,) number of values that are not NaN in each row of the (n, m) `array`."""
    return reduce_rows(_count_not_nan, array)


def parse_embeddings(
    embeddings: Matrix,
    backend: Backend | None = None,
    validate_shapes: Callable[[list[Shape]], None] = lambda shapes: None,
) -> EmbeddingSources:
    """Validates embeddings.

    Args:
      embeddings: a matrix, or a mapping of matrices in which a row of NaN is a node without that source.
      backend: where a single JAX matrix is read.
      validate_shapes: called before any value is read, and may raise.
    """
    if isinstance(embeddings, EmbeddingSources):
        validate_shapes([source.points.shape for source in embeddings.by_name.values()])
        return embeddings
    if not isinstance(embeddings, Mapping):
        points = to_matrix(embeddings, "embeddings", backend)
        validate_shapes([points.shape])
        return EmbeddingSources.from_matrix(validate_finite(points, "embeddings"))
    sources.validate_source_count(len(embeddings))
    matrices = {str(name): to_matrix(values, f"embeddings {name!r}") for name, values in embeddings.items()}
    validate_shapes([matrix.shape for matrix in matrices.values()])
    row_counts = {name: len(matrix) for name, matrix in matrices.items()}
    if len(set(row_counts.values())) > 1:
        raise InputError(
            f"The sources have different numbers of rows: {row_counts}. Pass a row for every node in each, "
            "with NaN where a node lacks the source, or join them by id with `fuse_tables`."
        )
    by_name = {}
    for name, matrix in matrices.items():
        present_mask = count_observed(matrix) > 0
        validate_finite(matrix, f"embeddings {name!r}", present_mask)
        by_name[name] = EmbeddingSource(matrix, np.arange(len(matrix))).select_rows(present_mask)
    return EmbeddingSources(by_name, max(row_counts.values()))


@dataclasses.dataclass(frozen=True)
class ObservedAttributes:
    """The user's attributes. As `Rows`, it has a float row for each node, with NaN for missing values.

    Attributes:
      values: (l, m), as passed. Rows are copied only when they are read.
      row_indices: (n,), each node's row in `values`, or −1.
      counts: (n,), each node's number of observed values.
    """

    values: Array
    row_indices: np.ndarray
    counts: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        """That of the imputed attributes, which are floats even where the observed ones are integers."""
        return self.values.dtype if self.values.dtype.kind == "f" else np.dtype(np.float64)

    @property
    def known_mask(self) -> np.ndarray:
        return self.counts > 0

    @property
    def has_partial_rows(self) -> bool:
        return bool((self.known_mask & (self.counts < self.values.shape[1])).any())

    def select_nodes(self, node_indices: np.ndarray) -> "ObservedAttributes":
        return ObservedAttributes(self.values, self.row_indices[node_indices], self.counts[node_indices])

    def select_known(self) -> "ObservedAttributes":
        return self.select_nodes(np.flatnonzero(self.counts))

    def to_rows(self) -> Rows:
        """Returns a lazy view on the host, or an array on a device."""
        return self[:] if isinstance(self.values, jax.Array) else self

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, span: slice) -> Array:
        indices = self.row_indices[span]
        rows = cast_array(self.values[indices], self.dtype)
        return get_namespace(rows).where(indices[:, None] < 0, np.nan, rows)


def parse_attributes(
    attributes: Matrix, known: Matrix | None, node_count: int, backend: Backend | None = None
) -> ObservedAttributes:
    """Validates the `attributes` and `known` arguments of `fuse`, for `node_count` nodes."""
    if hasattr(attributes, "toarray") and known is None:
        raise InputError("A sparse matrix cannot represent missing values. Pass its rows' nodes as `known=`.")
    indices = np.arange(node_count) if known is None else _parse_known(known, node_count)
    values = to_matrix(attributes, "attributes", backend)
    if len(invalid := np.flatnonzero(reduce_rows(_has_infinity, values))):
        raise InputError(f"Row {invalid[0]} of the attributes has infinity. Use NaN for a missing value.")
    if values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53:
        raise InputError("`attributes` has integers beyond 2**53, which floats cannot hold. Are they ids?")
    row_indices = invert_indices(indices, node_count)
    if len(values) != len(indices):
        if known is None:
            raise InputError(
                f"`attributes` has shape {values.shape}, but `embeddings` has {node_count} rows. Pass "
                f"{node_count} rows, with NaN for missing values, or pass the rows' nodes as `known=`."
            )
        if len(values) != node_count or np.asarray(known).dtype != bool:
            raise InputError(f"`known` names {len(indices)} nodes, but `attributes` has {len(values)} rows.")
        row_indices[indices] = indices
    counts = np.where(row_indices < 0, 0, count_observed(values)[row_indices])
    return ObservedAttributes(values, row_indices, counts)


def _parse_known(known: Matrix, node_count: int) -> np.ndarray:
    """Converts indices or a boolean mask to distinct indices."""
    known = np.asarray(known)
    if known.dtype == bool:
        if known.shape != (node_count,):
            raise InputError(f"As a mask, `known` must have shape ({node_count},), not {known.shape}.")
        known = np.flatnonzero(known)
    if known.size == 0:
        raise InputError("No node is known. Pass attributes for at least one.")
    if known.ndim != 1 or known.dtype.kind not in "iu":
        raise InputError("`known` must be a list of node indices, or a boolean mask.")
    if len(invalid := known[(known < 0) | (known >= node_count)]):
        raise InputError(f"`known` has index {invalid[0]}, which is out of range for {node_count} nodes.")
    distinct, counts = np.unique(known, return_counts=True)
    if counts.max() > 1:
        raise InputError(f"`known` has index {distinct[counts.argmax()]} repeated. Pass each node once.")
    return known


def reduce_rows(function: Callable[[Array], Array], rows: Rows) -> np.ndarray:
    """Applies a per-row reduction to the (n, m) `rows`, and returns its (n,) results on the host."""
    return np.concatenate(reduce_slices(function, rows))


def _has_nonfinite(rows: Array) -> Array:
    return ~get_namespace(rows).isfinite(rows).all(1)


def _has_infinity(rows: Array) -> Array:
    return get_namespace(rows).isinf(rows).any(1)


def _count_not_nan(rows: Array) -> Array:
    return rows.shape[1] - get_namespace(rows).isnan(rows).sum(1)
