"""Lookups of other nodes' rows from inside a kernel. A graph is an (n, k) array of node indices.

Over a mesh, shards are passed round a ring of devices, where plain indexing would copy the whole table to
every device. Without a mesh, each function is plain indexing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime.arrays import Array, RowSharded, count_rows, get_namespace

AXIS = "points_jax_nodes"

type Offset = jax.Array | int  # the global index of a shard's first row


def is_sharded() -> bool:
    """Returns whether the caller is being traced inside `DeviceSpec.map_shards`, over a mesh."""
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes


def get_shard_offset(row_count: int) -> Offset:
    """Returns the global index of this device's first row, where each shard has `rows` rows."""
    return lax.axis_index(AXIS) * row_count if is_sharded() else 0


def all_reduce_max(value: jax.Array) -> jax.Array:
    """Returns the maximum of `value` over the devices."""
    return lax.pmax(value, AXIS) if is_sharded() else value


def ring_scan[T, S](visit: Callable[[T, Offset, S], tuple[T, S]], shard: T, state: S) -> tuple[T, S]:
    """Passes each device's `shard` through all the devices and back to its owner.

    Each device runs `shard, state = visit(shard, offset, state)` on each shard. `state` stays on its device.
    """
    if not is_sharded():
        return visit(shard, 0, state)
    device_count, row_count = lax.axis_size(AXIS), count_rows(shard)
    permutation = [(device, (device + 1) % device_count) for device in range(device_count)]

    def visit_and_send(step: jax.Array, carry: tuple[T, S]) -> tuple[T, S]:
        owner = (lax.axis_index(AXIS) - step) % device_count
        shard, state = visit(carry[0], owner * row_count, carry[1])
        return lax.ppermute(shard, AXIS, permutation), state

    return lax.fori_loop(0, device_count, visit_and_send, (shard, state))


def fold_shards[T, S](visit: Callable[[T, Offset, S], S], table: RowSharded[T], start: S) -> S:
    """Runs `state = visit(shard, offset, state)` on each shard of `table`, and returns the last state."""
    return ring_scan(lambda shard, offset, state: (shard, visit(shard, offset, state)), table.rows, start)[1]


def gather_from_shard(shard: Array, offset: Offset, indices: Array) -> Array:
    """Returns the rows with the global `indices` that are in `shard`, and zeros for all others."""
    if isinstance(shard, np.ndarray) and isinstance(indices, np.ndarray):
        return shard.take(indices, 0, mode="clip")
    if not is_sharded():
        return jnp.asarray(shard).at[indices].get(mode="clip")
    return jnp.asarray(shard).at[indices - offset].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def gather_rows[T](table: RowSharded[T], indices: Array) -> T:
    """Returns `array[indices]` for each array of `table`. `indices` should be those of one block of rows."""
    if not is_sharded():
        return jax.tree.map(lambda array: gather_from_shard(array, 0, indices), table.rows)

    def add_shard(shard: T, offset: Offset, rows: T) -> T:
        return jax.tree.map(
            lambda total, array: total + gather_from_shard(array, offset, indices), rows, shard
        )

    initial = jax.tree.map(lambda x: jnp.zeros(indices.shape + x.shape[1:], x.dtype), table.rows)
    return fold_shards(add_shard, table, initial)


def gather_sum(table: RowSharded[Array], graph: Array) -> Array:
    """Computes S·table for the adjacency matrix S of `graph`: row i is Σⱼ table[graph[i, j]]."""

    def add_shard(shard: Array, offset: Offset, total: Array) -> Array:
        for column in range(graph.shape[1]):
            total += gather_from_shard(shard, offset, graph[:, column])
        return total

    return fold_shards(
        add_shard, table, get_namespace(graph).zeros((len(graph), table.rows.shape[1]), table.rows.dtype)
    )


def scatter_sum(rows: Array, graph: Array) -> jax.Array:
    """Computes Sᵀ·rows: row j is the sum of the rows of the nodes with an edge to j. Index −1 is no edge."""

    def add_rows(total: jax.Array, offset: Offset, _: None) -> tuple[jax.Array, None]:
        def add_column(total: jax.Array, column: Array) -> tuple[jax.Array, None]:
            return total.at[column - offset].add(rows, mode="drop", wrap_negative_indices=False), None

        return lax.scan(add_column, total, graph.T)

    return ring_scan(add_rows, jnp.zeros_like(rows), None)[0]
