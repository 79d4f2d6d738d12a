"""The public nearest-neighbor search."""

import jax
import numpy as np

from points_jax.api.methods import validate_memory
from points_jax.api.validation import Matrix, to_matrix, validate_finite
from points_jax.config import validate_choice, validate_integer
from points_jax.errors import InputError
from points_jax.neighbors import search
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import threads
from points_jax.runtime.arrays import Array, cast_array
from points_jax.runtime.selection import select_backend, translate_oom_error

_MEDIAN_SAMPLE_SIZE = 64


@translate_oom_error()
def nearest_neighbors(points: Matrix, k: int, exact: bool | None = None) -> Neighbors:
    """Finds each row's `k` nearest other rows by squared Euclidean distance.

    Args:
      points: (n, d).
      k: clipped to n − 1.
      exact: False allows a recall of 95%. None chooses by size and device.

    Returns:
      `indices` and squared `distances`, both (n, k), sorted by distance and then by index.

    >>> nearest_neighbors([[0.0], [1.0], [3.0], [7.0]], 2).indices.tolist()
    [[1, 2], [0, 2], [1, 0], [2, 1]]
    """
    backend = select_backend(inputs=points)
    array = validate_finite(to_matrix(points, "points", backend), "points")
    validate_integer(k, "k", 1)
    validate_choice(exact, "exact", (None, True, False))
    count, width = array.shape
    if count < 2:
        raise InputError("`points` has one row, which has no neighbors. Pass at least two.")
    k = min(int(k), count - 1)
    byte_count = 4 * count * (3 * width + 12 * k + 320)
    validate_memory(byte_count, backend.spec, f"Finding {k:,} neighbors of {count:,} rows", "Lower `k`.")
    # Subtracting one of the data's own values and scaling by a power of two preserves tied distances.
    dtype = np.result_type(array.dtype, np.float32)
    sample = np.sort(np.asarray(array[:: max(count // _MEDIAN_SAMPLE_SIZE, 1)]), axis=0).astype(dtype)
    center, low, high = sample[len(sample) // 2], np.asarray(array.min(0)), np.asarray(array.max(0))
    exponent = int(np.frexp(np.maximum(high - center, center - low).max())[1])
    factor = np.ldexp(dtype.type(1), -max(exponent, np.finfo(dtype).minexp))
    backend = select_backend(count, points)
    size = backend.get_bucket_size(count)
    scaled = backend.map_elementwise(_scale_rows, array, center=center, factor=factor, size=size)
    with threads.limit_blas_threads():
        neighbors, _ = search.build_knn_graph(backend, scaled, count, k, recall_k=k, exact=exact)
    indices, distances = neighbors if isinstance(points, jax.Array) else backend.to_host(neighbors)
    neighbors = Neighbors(indices[:count], distances[:count] / factor / factor)
    return jax.device_put(neighbors) if isinstance(points, jax.Array) else neighbors


def _scale_rows(rows: Array, center: Array, factor: Array) -> Array:
    return cast_array((rows - center) * factor, np.float32)
