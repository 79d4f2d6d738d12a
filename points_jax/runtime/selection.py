"""The one policy for choosing a backend. Entry points call it, and pass the result on as an argument."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from points_jax.errors import InputError, TooLargeError
from points_jax.runtime.backend import Backend
from points_jax.runtime.device import DeviceBackend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.host import HostBackend

# Up to these sizes, NumPy finishes before programs for a CPU or an accelerator would be compiled.
_MAX_EAGER_NODES_ON_CPU = 1 << 16
_MAX_EAGER_NODES_BESIDE_ACCELERATOR = 1 << 15


def select_backend(
    node_count: int | None = None, inputs: object = None, mesh: Mesh | None = None, *, fitted_count: int = 0
) -> Backend:
    """Returns the fastest backend for a job.

    Args:
      node_count: the rows to process; None chooses as for a large job.
      inputs: the caller's embeddings. A JAX array stays on its accelerator, however small.
      mesh: the devices to shard the nodes over, or None for JAX's default device.
      fitted_count: in a prediction, the nodes of the model, which every new node is compared with.

    Raises:
      InputError: in a process that was forked after its parent had used JAX.
    """
    if os.getpid() != _get_first_pid():  # JAX's threads do not survive a fork, and it would wait for them
        raise InputError(
            "This process was forked from one that had already used JAX, and would hang. Start workers with "
            "`multiprocessing.get_context('spawn')`, or fit and predict only after the fork."
        )
    spec, size = DeviceSpec.from_mesh(mesh), math.inf if node_count is None else node_count
    if spec.is_cpu and mesh is None:  # single nodes come to a server repeatedly, which repays compiling
        return HostBackend(eager=1 < size <= _MAX_EAGER_NODES_ON_CPU)
    if mesh or isinstance(inputs, jax.Array):
        return DeviceBackend(spec)
    if max(size, fitted_count) <= _MAX_EAGER_NODES_BESIDE_ACCELERATOR:
        return HostBackend(eager=True)
    return DeviceBackend(spec, returns_numpy=True)


@functools.cache
def _get_first_pid() -> int:
    return os.getpid()


@contextlib.contextmanager
def translate_oom_error() -> Iterator[None]:
    """Translates a device's out-of-memory error into a `TooLargeError` that gives the remedy."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).splitlines()[0].rstrip(".")
        raise TooLargeError(
            f"The device ran out of memory ({cause}). Use fewer columns or fewer nodes at a time, free the "
            "device, or use a mesh or the CPU (JAX_PLATFORMS=cpu)."
        ) from error
