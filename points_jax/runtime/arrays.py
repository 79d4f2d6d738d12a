"""Array types, pytrees, and allocation and padding for both NumPy and JAX arrays."""

import dataclasses
import math
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, Protocol, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from points_jax.runtime import threads

type Array = jax.Array | np.ndarray
type PyTree = Any

_ALIGNMENT_BYTES = 64  # JAX on a CPU reads an array with this alignment without copying it
_CELLS_PER_SLICE = 1 << 18


class Rows(Protocol):
    """An array, or any other object that returns a NumPy array for a slice of its rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, row_slice: slice, /) -> Array: ...


def static_field(default: Any = dataclasses.MISSING) -> Any:
    """Declares a field of a `pytree` that is part of the compiled program, not an input to it."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Makes `cls` a frozen dataclass and registers it with JAX."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@pytree
class RowSharded[T]:
    """Marks lookup tables with one row per fitted node.

    Over a mesh each device holds only its shard, so kernels read them through `ring`.
    """

    rows: T


@pytree
class KernelPartial[T]:
    """A function with bound keyword arguments, as an input to a compiled program."""

    traced_arguments: dict[str, PyTree]
    function: Callable[..., T] = static_field()
    static_arguments: tuple[tuple[str, object], ...] = static_field()

    @staticmethod
    def bind[R](function: Callable[..., R], arguments: dict[str, PyTree]) -> "KernelPartial[R]":
        """Binds `arguments`. Python scalars, strings, dtypes and functions are static; the rest is traced."""
        constants = {name: value for name, value in arguments.items() if _is_static(value)}
        traced = {name: value for name, value in arguments.items() if name not in constants}
        return KernelPartial(traced, function, tuple(constants.items()))

    def __call__(self, *rows: PyTree) -> T:
        return self.function(*rows, **self.traced_arguments, **dict(self.static_arguments))


def _is_static(value: object) -> bool:
    return type(value) in (bool, int, float, str) or isinstance(value, FunctionType | np.dtype)


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """The rows of `transform(source)`, padded with zeros to `size` and computed only when read.

    Attributes:
      source: on the host, where samples are read.
      device_source: a copy on the device, if there is one. `map_elementwise` then transforms it there.
    """

    source: np.ndarray
    transform: KernelPartial[Array]
    size: int
    device_source: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.source.shape[1]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, rows: slice | np.ndarray) -> Array:
        values = self.transform(self.source[rows])
        return pad_rows(values, len(range(self.size)[rows])) if isinstance(rows, slice) else values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        result = allocate_zeros(self.shape, dtype or self[:0].dtype)
        threads.thread_map(lambda rows: np.copyto(result[rows], self[rows]), split_rows(*self.shape))
        return result


def is_row_sharded(value: object) -> bool:
    return isinstance(value, RowSharded)


def count_rows(rows: PyTree) -> int:
    """Returns the number of rows in each array of the pytree `rows`."""
    return len(jax.tree.leaves(rows)[0])


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def get_namespace(array: Array) -> ModuleType:
    """Returns `numpy` or `jax.numpy`, whichever `array` belongs to."""
    return jnp if isinstance(array, jax.Array) else np


def cast_array(array: Array, dtype: DTypeLike) -> Array:
    """Converts `array` to `dtype`, or to the nearest dtype that JAX has enabled."""
    if isinstance(array, jax.Array):
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))
    return array.astype(dtype, copy=False)


def allocate_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Allocates a host array that JAX on a CPU reads without copying it."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def pad_rows(array: Any, row_count: int, value: float = 0) -> Any:
    """Appends rows of `value` to a NumPy or JAX `array`, up to `rows` in all. No padding makes no copy."""
    if len(array) == row_count:
        return array
    if isinstance(array, jax.Array):
        return jnp.pad(
            array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1), constant_values=value
        )
    result = allocate_zeros((row_count, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    if value:
        result[len(array) :] = value
    return result


def split_rows(row_count: int, width: int) -> list[slice]:
    """Splits `rows` rows of `width` floats into slices of about a megabyte."""
    step = max(1, _CELLS_PER_SLICE // max(width, 1))
    return [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
