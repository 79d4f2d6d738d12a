"""The description of the hardware that a program is tuned for. Tuning never changes results."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from points_jax.runtime import ring
from points_jax.runtime.arrays import KernelPartial, PyTree, is_row_sharded

_ROW_SHARDED, _REPLICATED = PartitionSpec(ring.AXIS), PartitionSpec()
_CPU_CACHE_BYTES = 1 << 21  # per core
_DEFAULT_MEMORY_BYTES = 16 << 30  # for a device that reports no limit
_BLOCKS_PER_MEMORY = 64


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class DeviceSpec:
    """A static argument of the kernels that choose their own block sizes.

    Attributes:
      platform: "cpu", "gpu" or "tpu".
      memory: the bytes of one device.
      mesh: the devices that the nodes are sharded over, along one axis; None for one device.
    """

    platform: str
    memory_bytes: int = _DEFAULT_MEMORY_BYTES
    mesh: Mesh | None = None

    @classmethod
    def from_mesh(cls, mesh: Mesh | None = None) -> "DeviceSpec":
        """Describes all the devices of `mesh`, whatever its shape; or JAX's default device for None."""
        if mesh is None:
            return cls(*_describe_device(get_default_device()))
        flat_mesh = Mesh(mesh.devices.ravel(), (ring.AXIS,), axis_types=(AxisType.Auto,))
        return cls(*_describe_device(mesh.local_devices[0]), flat_mesh)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def device_count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def get_block_size(self, floats_per_row: int) -> int:
        """Returns the power of two of rows that fits a CPU's cache, or 1/64 of an accelerator's memory."""
        budget = _CPU_CACHE_BYTES if self.is_cpu else self.memory_bytes // _BLOCKS_PER_MEMORY
        return 1 << max(2, (budget // (4 * max(floats_per_row, 1))).bit_length() - 1)

    def get_sharding(self, *, by_row: bool) -> jax.sharding.Sharding:
        """Returns the sharding that splits rows over the devices if `by_row`, and else replicates them."""
        if self.mesh is None:
            return jax.sharding.make_single_device_sharding(get_default_device())
        return NamedSharding(self.mesh, _ROW_SHARDED if by_row else _REPLICATED)

    def map_shards[T](self, function: Callable[..., T], /, *rows: PyTree, **arguments: PyTree) -> T:
        """Computes `function(*rows, **arguments)` on each device's shard of `rows` and any `RowSharded`."""
        if self.mesh is None:
            return function(*rows, **arguments)
        kernel = KernelPartial.bind(function, arguments)
        specs = jax.tree.map(
            lambda x: _ROW_SHARDED if is_row_sharded(x) else _REPLICATED, kernel, is_leaf=is_row_sharded
        )
        return jax.shard_map(
            lambda kernel, rows: kernel(*rows),
            mesh=self.mesh,
            in_specs=(specs, _ROW_SHARDED),
            out_specs=_ROW_SHARDED,
            check_vma=False,
        )(kernel, rows)


def call_with_auto_axes[T](function: Callable[..., T], /, *arguments: PyTree, **keywords: PyTree) -> T:
    """Calls `function`, leaving the sharding to XLA if the arrays are on `jax.make_mesh`'s explicit axes."""
    arrays = (x for x in jax.tree.leaves((arguments, keywords)) if isinstance(x, jax.Array))
    mesh = next((mesh for x in arrays if (mesh := jax.typeof(x).sharding.mesh).explicit_axes), None)
    if mesh is None:
        return function(*arguments, **keywords)
    with jax.sharding.use_abstract_mesh(mesh):
        wrapped = jax.sharding.auto_axes(
            lambda rows, named: function(*rows, **named), out_sharding=_REPLICATED
        )
        return wrapped(arguments, keywords)


def get_default_device() -> Any:
    """Returns the device of `jax.default_device`, which is thread-local and may name only a platform."""
    setting = jax.default_device.value
    return jax.local_devices(backend=setting)[0] if setting is None or isinstance(setting, str) else setting


@functools.cache
def _describe_device(device: Any) -> tuple[str, int]:
    return device.platform, (device.memory_stats() or {}).get("bytes_limit", _DEFAULT_MEMORY_BYTES)
