"""The interface of a backend. A method is written once against it, and runs on any hardware."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from points_jax.runtime import arrays, ops, threads
from points_jax.runtime.arrays import Array, KernelPartial, PyTree, Rows
from points_jax.runtime.device_spec import DeviceSpec

type Selector = Callable[[PyTree], PyTree]

ROW_MULTIPLE = 512
MIN_BLOCK_SIZE = 32  # or reading a kernel's matrices would take longer than using them
_MAX_PADDING = 1 << 14
_MAX_RING_PASSES = 32  # over a mesh each block costs a pass round the ring
# Autotuning times candidate kernels on the device, which is most of the time that compiling takes there.
_COMPILER_OPTIONS = {"gpu": {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}}


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """Keeps the arrays of a run in one kind of memory, and runs functions of their rows there.

    Arrays with one row per node are padded to a bucket size, so that similar inputs share programs.

    Attributes:
      spec: the hardware.
      eager: whether kernels run on NumPy arrays, so that nothing is compiled.
    """

    spec: DeviceSpec
    eager: bool = False

    @property
    def is_host(self) -> bool:
        """Whether rows are kept in NumPy arrays."""
        return False

    @property
    def output_backend(self) -> "Backend":
        """The backend that holds the results that the caller receives."""
        return self

    def get_bucket_size(self, row_count: int) -> int:
        """Returns the padded size for `nodes` rows: past a few thousand, at most an eighth more."""
        if self.spec.mesh:
            return arrays.round_up(row_count, self.spec.device_count)
        return arrays.round_up(
            row_count, min(max(ROW_MULTIPLE, 1 << max(row_count.bit_length() - 4, 0)), _MAX_PADDING)
        )

    @abc.abstractmethod
    def shard_rows[T](self, rows: T) -> T:
        """Moves arrays of bucket size to where this backend keeps rows."""

    def to_host[T](self, tree: T) -> T:
        """Returns whole NumPy arrays, on every process."""
        return jax.tree.map(np.asarray, tree)

    def to_device[T](self, tree: T) -> T:
        """Converts, once, kernel arguments that many calls will read. Shared arrays stay shared."""
        if self.spec.mesh:
            return tree
        # NumPy would copy an unaligned or strided table, as in an old model file, at each lookup.
        convert = (
            functools.partial(np.require, requirements=["A", "C", "E"]) if self.eager else jax.device_put
        )
        leaves = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray | jax.Array)}
        converted = {key: convert(array) for key, array in leaves.items()}
        return jax.tree.map(lambda x: converted.get(id(x), x), tree)

    @abc.abstractmethod
    def gather_to_host[T](self, rows: T, indices: np.ndarray) -> T:
        """Returns `array[indices]` for each array of `rows`, in NumPy, on every process."""

    @abc.abstractmethod
    def map_elementwise[T](
        self,
        function: Callable[..., T],
        /,
        *rows: Rows,
        size: int | None = None,
        reuse: Array | None = None,
        **arguments: PyTree,
    ) -> T:
        """Computes `function(*rows, **arguments)` for a cheap, row-wise function that reads no other node.

        On the host it compiles nothing, keeps float64, and reads one slice of the rows at a time.

        Args:
          size: the rows of the result, which is cut or padded with zeros; None for those of `rows[0]`.
          reuse: an array that the first array of the result may overwrite.
        """

    @abc.abstractmethod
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
        """Computes `kernel(*rows, **arguments)` in blocks of rows. NumPy rows give NumPy results.

        Args:
          block_size: about how many rows the kernel processes at once.
          chunk_size: on the host, how many rows a thread takes at once.
          keep: selects the part of the kernel's result to store.
          reuse: an array that the first array of the result may overwrite.
        """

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
        """Returns the `rows` at `indices` and the kernel's whole result for them, both in NumPy.

        It runs the program of the `map_rows` call that has the same `block_size` and `keep`.
        """
        sample = self.gather_to_host(rows, indices)
        return sample, self.map_rows(kernel, *sample, block_size=block_size, **arguments)

    def run_kernel[T](self, kernel: Callable[..., T], /, *inputs: PyTree, **arguments: PyTree) -> T:
        """Computes `kernel(*inputs, **arguments)` on whole, unsharded arrays, such as samples."""
        if not self.eager:
            return run_compiled(self.spec, kernel, *inputs, **arguments)
        with np.errstate(all="ignore"):  # as in JAX, where a kernel computes both sides of a `where`
            return jax.tree.map(_to_32_bits, kernel(*inputs, **arguments))


def run_compiled[T](
    spec: DeviceSpec, function: Callable[..., T], /, *inputs: PyTree, **arguments: PyTree
) -> T:
    """Runs `function(*inputs, **arguments)` as one compiled program, with float32 matrix products.

    Python scalars and functions among the `arguments` are static, as in `KernelPartial`.
    """
    return _get_jitted(spec.platform)(KernelPartial.bind(function, arguments), *inputs)


@functools.cache
def _get_jitted(platform: str) -> Callable[..., PyTree]:
    def run_program(function: KernelPartial[PyTree], *inputs: PyTree) -> PyTree:
        with jax.default_matmul_precision("highest"):  # accelerators would round the operands
            return function(*inputs)

    return jax.jit(run_program, compiler_options=_COMPILER_OPTIONS.get(platform))


def map_kernel(
    kernel: KernelPartial[PyTree],
    rows: PyTree,
    *,
    spec: DeviceSpec,
    block_size: int,
    keep: Selector | None = None,
) -> PyTree:
    """Applies `kernel` to each device's shard of `rows`, block by block, inside a program."""

    def map_shard(*rows: PyTree, kernel: KernelPartial[PyTree]) -> PyTree:
        ring_block_size = -(-arrays.count_rows(rows) // _MAX_RING_PASSES) if spec.mesh else 0
        size = max(block_size, MIN_BLOCK_SIZE, ring_block_size)
        return ops.map_blocks(
            lambda *block: keep(kernel(*block)) if keep else kernel(*block), *rows, block_size=size
        )

    return spec.map_shards(map_shard, *rows, kernel=kernel)


def reduce_slices[T](function: Callable[..., T], rows: Rows, **arguments: PyTree) -> list[T]:
    """Returns `function(part, **arguments)` in NumPy for each slice of host `rows`, or for a whole JAX array."""
    if isinstance(rows, jax.Array):
        return [jax.device_get(run_compiled(DeviceSpec.from_mesh(), function, rows, **arguments))]
    slices = arrays.split_rows(len(rows), math.prod(rows[:0].shape[1:]))
    return threads.thread_map(lambda row_slice: function(rows[row_slice], **arguments), slices)


def _to_32_bits(array: np.ndarray) -> np.ndarray:
    """Narrows the results that NumPy widens and JAX does not."""
    return array.astype(f"{array.dtype.kind}4") if array.dtype.itemsize > 4 else array
