"""Measures a function's first call, fastest warm call and peak memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil

_TIME_BUDGET_SECONDS = 5.0  # no further warm call starts after this total


class Timing(NamedTuple):
    """`compile_seconds` is the first call's time minus a warm call's. `peak_mib` excludes prior usage."""

    seconds: float
    compile_seconds: float
    peak_mib: float


def _get_bytes_in_use(process: psutil.Process) -> int:
    """Reads JAX's usage on an accelerator, or else the RSS of `process` and its children."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_in_use"]
    total = 0
    for member in (process, *process.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total


@contextlib.contextmanager
def _sample_memory() -> Iterator[list[int]]:
    process, finished = psutil.Process(), threading.Event()
    samples = [_get_bytes_in_use(process)]

    def poll_memory() -> None:
        while not finished.wait(0.02):
            samples.append(_get_bytes_in_use(process))

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield samples
        samples.append(_get_bytes_in_use(process))
    finally:
        finished.set()
        thread.join()


def measure_call(function: Callable[[], Any], repeat_count: int) -> tuple[Timing, Any]:
    """Returns the timing and the first call's result. Calls under 20 ms get 10 times `repeat_count`."""

    def time_call() -> tuple[float, Any]:
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        return time.perf_counter() - start, result

    jax.clear_caches()
    with _sample_memory() as samples:
        first_seconds, result = time_call()
    warm_seconds = [time_call()[0]]
    call_count = repeat_count * (10 if warm_seconds[0] < 0.02 else 1)
    while len(warm_seconds) < call_count and sum(warm_seconds) < _TIME_BUDGET_SECONDS:
        warm_seconds.append(time_call()[0])
    seconds = min(warm_seconds)
    return Timing(seconds, max(first_seconds - seconds, 0), (max(samples) - samples[0]) / 2**20), result


def measure_matmul_peak() -> float:
    """Returns the device's float32 FLOP/s on a large matrix product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jnp.ones((size, size))
    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return 2 * size**3 / measure_call(lambda: multiply(matrix), 5)[0].seconds
