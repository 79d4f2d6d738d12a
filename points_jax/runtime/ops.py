"""Operations and loops for kernels that run on both NumPy and JAX arrays."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, PyTree, count_rows, get_namespace, pad_rows


def is_jax(arrays: PyTree) -> bool:
    """Returns whether any leaf of `arrays` is a JAX array or tracer."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))


def cond[T](condition: Array | np.bool_, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, or a Python conditional for a NumPy `condition`."""
    if isinstance(condition, jax.Array):
        return lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def fori_loop[T](iteration_count: int, body: Callable[[Array | int, T], T], carry: T) -> T:
    """`lax.fori_loop` from 0, or a Python loop for a NumPy `carry`."""
    if is_jax(carry):
        return lax.fori_loop(0, iteration_count, body, carry)
    for iteration in range(iteration_count):
        carry = body(iteration, carry)
    return carry


def map_sequentially(function: Callable[..., Array], *rows: Array) -> Array:
    """Applies `function` to one row of each array at a time, and stacks the results."""
    if is_jax(rows):
        return lax.map(lambda row: function(*row), rows)
    return np.stack([function(*(part[index] for part in rows)) for index in range(count_rows(rows))])


def map_blocks[T](function: Callable[..., T], *rows: PyTree, block_size: int) -> T:
    """Computes `function(*rows)` on `size` rows at a time, which bounds its temporary memory."""
    row_count = count_rows(rows)
    block_count = -(-row_count // block_size)
    if block_count <= 1:
        return function(*rows)
    if not is_jax(rows):
        slices = (slice(start, start + block_size) for start in range(0, row_count, block_size))
        results = [function(*jax.tree.map(operator.itemgetter(block), rows)) for block in slices]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)
    blocks = jax.tree.map(
        lambda x: pad_rows(x, block_count * block_size).reshape(block_count, block_size, *x.shape[1:]), rows
    )
    results = lax.map(lambda block: function(*block), blocks)
    return jax.tree.map(lambda x: x.reshape(block_count * block_size, *x.shape[2:])[:row_count], results)


def recompute_masked_rows[T](
    function: Callable[[jax.Array, T], T],
    mask: Array,
    values: T,
    block_size: int,
    *,
    synchronize: bool = False,
) -> T:
    """Replaces the masked rows of `values`, in time proportional to their number. JAX arrays only.

    Args:
      function: maps the (size,) indices of a block of masked rows, and their old values, to new values.
      needed: (n,) bool, the rows to recompute.
      values: a pytree of arrays with n rows.
      size: the rows in one call of `function`.
      in_step: makes all devices run equally many blocks, which a `function` that communicates requires.
    """
    row_count = len(mask)
    if row_count == 1 and not synchronize:  # XLA would hoist the work out of a loop, and so always do it
        return lax.cond(mask[0], lambda: function(jnp.zeros(1, jnp.int32), values), lambda: values)
    block_size = min(block_size, row_count)
    positions = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, row_count + block_size)
    queue = jnp.full(row_count + block_size, row_count, jnp.int32)
    queue = queue.at[positions].set(jnp.arange(row_count, dtype=jnp.int32), mode="drop")
    block_count = (jnp.sum(mask, dtype=jnp.int32) + block_size - 1) // block_size

    def update_block(block: jax.Array, values: T) -> T:
        indices = lax.dynamic_slice_in_dim(queue, block * block_size, block_size)
        clipped = jnp.minimum(indices, row_count - 1)
        updates = function(clipped, jax.tree.map(lambda old: old[clipped], values))
        return jax.tree.map(lambda old, new: old.at[indices].set(new, mode="drop"), values, updates)

    return lax.fori_loop(
        0, ring.all_reduce_max(block_count) if synchronize else block_count, update_block, values
    )


def scatter_rows[T](arrays: T, indices: slice | np.ndarray, values: T) -> T:
    """Sets the rows `indices` of each array to `values`: in place for NumPy, and in a copy for JAX."""

    def set_rows(array: Array, rows: Array) -> Array:
        if isinstance(array, jax.Array):
            return jax.device_put(array.at[indices].set(rows), array.sharding)
        array[indices] = rows
        return array

    return jax.tree.map(set_rows, arrays, values)


def compute_squared_norms(rows: Array) -> Array:
    """Returns the (n,) squared norms of (n, d) `rows`. `jnp.vecdot` would be a slow batched product."""
    return jnp.square(rows).sum(1) if isinstance(rows, jax.Array) else np.vecdot(rows, rows)


def compute_squared_distances(points: Array, others: Array) -> Array:
    """Returns the (n, l) squared distances between (n, d) `points` and (l, d) `others`.

    The expansion ‖x‖² − 2x·y + ‖y‖² cancels far from the origin, so both should be centered.
    """
    distances = points @ others.T
    distances *= -2  # if a sum followed the product directly, XLA would copy `others` for a single point
    distances += compute_squared_norms(others)[None]
    distances += compute_squared_norms(points)[:, None]
    return get_namespace(distances).maximum(distances, 0)


def top_k(values: Array, k: int) -> tuple[Array, Array]:
    """Returns the `k` largest of each row of float32 `values`, and their indices. The lower wins a tie."""
    if isinstance(values, jax.Array):
        largest, indices = lax.top_k(values, k)
        return largest, indices
    bits = (0 - values).astype(np.float32, copy=False).view(np.int32)
    columns = sort_pairs(bits ^ (bits >> 31 & 0x7FFFFFFF), np.arange(values.shape[1]), k).astype(np.int32)
    return np.take_along_axis(values, columns, axis=1), columns


def sort_pairs(keys: np.ndarray, payloads: Array, k: int) -> np.ndarray:
    """Returns the `k` smallest (key, payload) pairs of each row, packed as the halves of (n, k) int64.

    NumPy's integer sort is vectorized, and several times as fast as a stable `argsort`.
    """
    pairs = keys.astype(np.int64) << 32 | np.asarray(payloads)
    pairs.sort(axis=1)
    return pairs[:, :k]


def row_bincount(bins: Array, weights: Array, count: int) -> Array:
    """Sums (n, k) `weights` by their (n, k) `bins` into (n, count). Entries with bin −1 are ignored."""
    rows, width = np.arange(len(bins))[:, None], count + 1
    if isinstance(bins, jax.Array):
        return jnp.zeros((len(bins), width), weights.dtype).at[rows, bins].add(weights)[:, :-1]
    totals = np.bincount((rows * width + bins % width).ravel(), weights.ravel(), len(bins) * width)
    return totals.reshape(-1, width)[:, :-1].astype(weights.dtype)
