"""The backend for an accelerator or a mesh: arrays are uploaded once, and stay until results are ready."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import (
    Array,
    KernelPartial,
    LazyRows,
    PyTree,
    Rows,
    count_rows,
    pad_rows,
    round_up,
)
from points_jax.runtime.backend import MIN_BLOCK_SIZE, Backend, Selector, map_kernel
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.host import HostBackend, compute_row_range

_BATCH_SIZES = (1, 128, 4096)  # rows from the host go through a kernel in these, so it has three programs
_DEFAULT_FLOATS_PER_ROW = 1 << 13  # what a kernel is assumed to hold, if its caller gives no block size
_MAX_SAMPLE_BLOCK_SIZE = 1 << 13  # a sample is computed and downloaded in whole blocks


@dataclasses.dataclass(frozen=True)
class DeviceBackend(Backend):
    """Each kernel is one program over all the rows. Over a mesh, the rows are sharded."""

    @property
    def output_backend(self) -> Backend:
        return HostBackend(eager=True) if self.returns_numpy else self

    def shard_rows[T](self, rows: T) -> T:
        return jax.tree.map(lambda x: self._upload_rows(x, len(x)), rows)

    def to_host[T](self, tree: T) -> T:
        def replicate_array(array: Array) -> Array:
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                return jax.device_put(array, self.spec.get_sharding(by_row=False))
            return array

        return super().to_host(jax.device_get(jax.tree.map(replicate_array, tree)))

    def gather_to_host[T](self, rows: T, indices: np.ndarray) -> T:
        def gather_array(array: Array) -> Array:
            if not isinstance(array, jax.Array):
                return array[indices]
            if self.returns_numpy:
                return np.asarray(array)[indices]
            padded = pad_rows(indices.astype(np.int32), self.get_bucket_size(max(len(indices), 1)))
            return self.to_host(self.run_kernel(_gather_rows, array, padded, spec=self.spec))[: len(indices)]

        return jax.tree.map(gather_array, rows)

    def map_elementwise[T](
        self,
        function: Callable[..., T],
        /,
        *rows: Rows,
        size: int | None = None,
        reuse: Array | None = None,
        **arguments: PyTree,
    ) -> T:
        bound, size = KernelPartial.bind(function, arguments), len(rows[0]) if size is None else size
        if not any(isinstance(part, jax.Array | LazyRows) for part in rows):
            return self._upload_result(bound, rows, size)
        inputs = [
            (part.transform, part.device_source)
            if isinstance(part, LazyRows) and part.device_source is not None
            else (_IDENTITY, self._upload_rows(part, size))
            for part in rows
        ]
        return self.run_kernel(_map_padded, bound, inputs, np.int32(len(rows[0])), size=size, spec=self.spec)

    def map_rows(
        self,
        kernel: Callable[..., PyTree],
        /,
        *rows: PyTree,
        block_size: int | None = None,
        chunk_size: int | None = None,
        keep: Selector | None = None,
        reuse: Array | None = None,
        **arguments: PyTree,
    ) -> PyTree:
        spec, row_count, bound = self.spec, count_rows(rows), KernelPartial.bind(kernel, arguments)
        block_size = block_size or spec.get_block_size(_DEFAULT_FLOATS_PER_ROW)

        def run_batch(batch: PyTree) -> PyTree:
            batch = self.shard_rows(batch)
            return self.run_kernel(map_kernel, bound, batch, spec=spec, block_size=block_size, keep=keep)

        if not ops.is_jax(rows):
            batch_size = next((size for size in _BATCH_SIZES if size >= row_count), _BATCH_SIZES[-1])
            bound = self.to_device(bound) if row_count > batch_size else bound
            return self._map_batches(run_batch, rows, round_up(batch_size, spec.device_count))
        if keep is None or spec.mesh:
            return run_batch(rows)
        indices = np.arange(_get_sample_block_size(block_size, row_count), dtype=np.int32)
        block_count = np.int32(-(-row_count // len(indices)))
        return self.run_kernel(_map_indexed, bound, self.shard_rows(rows), indices, block_count, keep=keep)[0]

    def map_sample(
        self,
        kernel: Callable[..., PyTree],
        /,
        *rows: PyTree,
        indices: np.ndarray,
        block_size: int,
        keep: Selector,
        **arguments: PyTree,
    ) -> tuple[PyTree, PyTree]:
        if self.spec.mesh:
            sample = self.gather_to_host(rows, indices)
            return sample, self.map_rows(kernel, *sample, block_size=block_size, **arguments)
        bound = KernelPartial.bind(kernel, arguments)
        rows, batch_size = self.shard_rows(rows), _get_sample_block_size(block_size, count_rows(rows))

        def run_batch(batch: np.ndarray) -> PyTree:
            return self.run_kernel(_map_indexed, bound, rows, batch, np.int32(1), keep=keep)[1]

        return self._map_batches(run_batch, indices.astype(np.int32), batch_size)

    def _map_batches(self, function: Callable[[PyTree], PyTree], rows: PyTree, batch_size: int) -> PyTree:
        """Applies `function` to host `rows` in padded batches, and concatenates the results on the host."""
        row_count, results = count_rows(rows), []
        for start in range(0, max(row_count, 1), batch_size):
            batch = jax.tree.map(operator.itemgetter(slice(start, start + batch_size)), rows)
            results.append(self.to_host(function(jax.tree.map(lambda x: pad_rows(x, batch_size), batch))))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:row_count], *results)

    def _upload_rows(self, rows: Rows, size: int) -> jax.Array:
        if isinstance(rows, jax.Array):
            return rows
        if isinstance(rows, LazyRows) and rows.device_source is not None:
            return self.map_elementwise(_return_rows, rows)
        if isinstance(rows, np.ndarray) and len(rows) == size and not self.spec.mesh:
            return jax.device_put(rows)
        return self._upload_result(_IDENTITY, (rows,), size)

    def _upload_result(self, function: KernelPartial[PyTree], rows: tuple[Rows, ...], size: int) -> PyTree:
        """Uploads the array `function(*rows)`. Each process computes only the rows of its own devices."""
        shape = (size, *function(*(part[:0] for part in rows)).shape[1:])
        return jax.make_array_from_callback(
            shape,
            self.spec.get_sharding(by_row=True),
            lambda index: compute_row_range(function, rows, range(size)[index[0]]),  # type: ignore[index]
        )


def _get_sample_block_size(block_size: int, row_count: int) -> int:
    return min(max(block_size, MIN_BLOCK_SIZE), _MAX_SAMPLE_BLOCK_SIZE, row_count)


def _return_rows(rows: jax.Array) -> jax.Array:
    return rows


_IDENTITY = KernelPartial.bind(_return_rows, {})


def _map_padded[T](
    function: KernelPartial[T], inputs: PyTree, row_count: jax.Array, *, size: int, spec: DeviceSpec
) -> T:
    """Applies `function` to `size` rows of each (transform, source), and zeroes rows from `row_count` on."""

    def mask_padding(result: jax.Array) -> jax.Array:
        is_valid = jnp.expand_dims(jnp.arange(size) < row_count, range(1, result.ndim))
        result = jnp.where(is_valid, result, jnp.zeros((), result.dtype))
        return lax.with_sharding_constraint(result, spec.get_sharding(by_row=True)) if spec.mesh else result

    rows = (pad_rows(transform(source)[:size], size) for transform, source in inputs)
    return jax.tree.map(mask_padding, function(*rows))


def _map_indexed(
    kernel: KernelPartial[PyTree], rows: PyTree, indices: jax.Array, block_count: jax.Array, *, keep: Selector
) -> tuple[PyTree, PyTree]:
    """Runs `kernel` on the rows at `indices`, and then at each of `block_count` − 1 shifts by their number.

    So one program serves both a pass over all rows, from consecutive `indices`, and a block of a sample.

    Returns:
      What `keep` selects, with as many rows as `rows`; and the last block's rows and whole result.
    """
    row_count, block_size = count_rows(rows), len(indices)

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def compute_block(kernel: KernelPartial[PyTree], rows: PyTree, indices: jax.Array) -> PyTree:
        block = jax.tree.map(lambda x: ring.gather_from_shard(x, 0, indices), rows)
        return block, kernel(*block)

    def store_block(index: jax.Array, carry: PyTree) -> PyTree:
        start = jnp.minimum(index * block_size, row_count - block_size)  # the last may overlap the one before
        block, result = compute_block(kernel, rows, indices + start)
        store_rows = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(store_rows, carry[0], keep(result)), (block, result)

    shapes = jax.eval_shape(compute_block, kernel, rows, indices)
    outputs = jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), keep(shapes[1]))
    last_block = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return lax.fori_loop(jnp.int32(0), block_count, store_block, (outputs, last_block))


def _gather_rows(array: Array, indices: Array, *, spec: DeviceSpec) -> jax.Array:
    def gather_shard(shard: Array, indices: Array) -> Array:
        return ring.gather_from_shard(shard, ring.get_shard_offset(len(shard)), indices)[None]

    return spec.map_shards(gather_shard, array, indices=indices).sum(0, array.dtype)
