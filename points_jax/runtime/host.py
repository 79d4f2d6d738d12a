"""The backend for a CPU: rows stay in NumPy, and kernels process chunks of them on every core.

Chunks run on threads because NumPy uses only one core, as do XLA's `top_k`, sorts, scatters and small solves.
"""

import dataclasses
import math
import threading
from collections.abc import Callable

import jax
import numpy as np

from points_jax.runtime import arrays, ops, threads
from points_jax.runtime.arrays import Array, KernelPartial, PyTree, Rows, allocate_zeros
from points_jax.runtime.backend import ROW_MULTIPLE, Backend, Selector, map_kernel
from points_jax.runtime.device_spec import DeviceSpec

_EAGER_CHUNK_SIZE, _COMPILED_CHUNK_SIZE = 256, 1024
_BLOCKS_PER_EAGER_CHUNK = 16  # which amortizes Python's overhead for each operation


@dataclasses.dataclass(frozen=True)
class HostBackend(Backend):
    """Runs kernels on chunks of NumPy rows: eagerly, or as one small program for every chunk."""

    spec: DeviceSpec = DeviceSpec("cpu")  # noqa: RUF009  (immutable)

    @property
    def is_host(self) -> bool:
        return True

    def shard_rows[T](self, rows: T) -> T:
        return self.to_host(rows)

    def gather_to_host[T](self, rows: T, indices: np.ndarray) -> T:
        return jax.tree.map(lambda x: np.asarray(x[indices]), rows)

    def map_elementwise[T](
        self,
        function: Callable[..., T],
        /,
        *rows: Rows,
        size: int | None = None,
        reuse: Array | None = None,
        **arguments: PyTree,
    ) -> T:
        size = len(rows[0]) if size is None else size
        if size == 1:  # one new node, where the overhead would dominate
            return function(*(part[:1] for part in rows), **arguments)
        return compute_row_range(KernelPartial.bind(function, arguments), rows, range(size), reuse)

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
        row_count, block_size = arrays.count_rows(rows), block_size or ROW_MULTIPLE
        if self.eager:
            chunk_size = chunk_size or min(_BLOCKS_PER_EAGER_CHUNK * block_size, _EAGER_CHUNK_SIZE)
        chunk_size = 1 if row_count == 1 else chunk_size or _COMPILED_CHUNK_SIZE
        bound = KernelPartial.bind(kernel, arguments)
        bound = self.to_device(bound) if row_count > chunk_size else bound

        def compute_chunk(chunk: slice) -> PyTree:
            inputs = jax.tree.map(lambda x: np.asarray(x[chunk]), rows)
            if self.eager:
                result = self.run_kernel(bound, *inputs)
            else:
                inputs = jax.tree.map(lambda x: arrays.pad_rows(x, chunk_size), inputs)
                result = self.run_kernel(map_kernel, bound, inputs, spec=self.spec, block_size=block_size)
            # `keep` stays outside the program, so that one program serves whatever is kept.
            result = keep(result) if keep else result
            return jax.tree.map(lambda x: np.asarray(x)[: row_count - chunk.start], result)

        if row_count == 1:
            return jax.tree.map(np.array, compute_chunk(slice(0, 1)))
        chunks = [slice(start, start + chunk_size) for start in range(0, row_count, chunk_size)]
        with threads.limit_blas_threads():
            return _map_slices(compute_chunk, chunks, row_count, reuse)


def map_on_host[T](function: Callable[..., T], /, *rows: Rows, **arguments: PyTree) -> T:
    """Runs `map_elementwise` in NumPy, for rows that are on the host whatever the job's backend."""
    return HostBackend().map_elementwise(function, *rows, **arguments)


def compute_row_range[T](
    function: KernelPartial[T], rows: tuple[Rows, ...], row_range: range, reuse: Array | None = None
) -> T:
    """Computes rows `row_range` of `function(*rows)` in NumPy on every core, with zeros past `rows[0]`."""

    def compute_slice(output_slice: slice) -> T:
        input_slice = slice(row_range.start + output_slice.start, row_range.start + output_slice.stop)
        return function(*(part[input_slice] for part in rows))

    width = max(math.prod(x.shape[1:]) for x in jax.tree.leaves((compute_slice(slice(0, 0)), rows[0][:0])))
    slices = arrays.split_rows(min(row_range.stop, len(rows[0])) - row_range.start, width)
    return _map_slices(compute_slice, slices, len(row_range), reuse)


def _map_slices[T](compute: Callable[[slice], T], slices: list[slice], size: int, reuse: Array | None) -> T:
    """Stores `compute` of each slice, on threads, in arrays of `size` rows. The first may be `reuse`."""
    outputs: list[T] = []
    lock = threading.Lock()

    def allocate_outputs(template: T) -> T:
        leaves, structure = jax.tree.flatten(template)
        is_usable = isinstance(reuse, np.ndarray) and reuse.flags.writeable and reuse.dtype == leaves[0].dtype
        reused = [reuse[:size]] if reuse is not None and is_usable else []
        allocated = [allocate_zeros((size, *leaf.shape[1:]), leaf.dtype) for leaf in leaves[len(reused) :]]
        return jax.tree.unflatten(structure, reused + allocated)

    def store_slice(row_slice: slice) -> None:
        result = compute(row_slice)
        with lock:  # the first slice to finish shows the shapes of the outputs
            if not outputs:
                outputs.append(allocate_outputs(result))
        ops.scatter_rows(outputs[0], row_slice, result)

    threads.thread_map(store_slice, slices or [slice(0, 0)])
    return outputs[0]
