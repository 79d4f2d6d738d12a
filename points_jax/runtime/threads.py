"""A thread map, and the limit on BLAS's own threads that goes with it."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import threadpoolctl

from points_jax.runtime import progress
from points_jax.runtime.resources import count_threads

_blas_limit_lock = threading.Lock()


def thread_map[T](
    function: Callable[[Any], T], jobs: Sequence[Any], worker_count: int | None = None
) -> list[T]:
    """Returns `[function(job) for job in jobs]`, computed on threads. The first exception stops them all.

    Args:
      worker_count: the number of threads, the caller's included; by default `count_threads()`.
    """
    if len(jobs) < 2:
        return [function(job) for job in jobs]
    results: list[Any] = [None] * len(jobs)
    counter, stop_event = itertools.count(), threading.Event()
    device = jax.default_device.value  # which is thread-local

    def run_jobs() -> None:
        try:
            with jax.default_device(device):
                while not stop_event.is_set() and (index := next(counter)) < len(jobs):
                    results[index] = function(jobs[index])
                    progress.advance_stage((index + 1) / len(jobs))  # only the caller's thread has a callback
        finally:
            stop_event.set()

    thread_count = min(worker_count or count_threads(), len(jobs))
    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(run_jobs) for _ in range(thread_count - 1)]
        run_jobs()
    for future in futures:
        future.result()
    return results


def bind_default_device[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wraps `function` so that another thread runs it on this thread's `jax.default_device`."""
    device = jax.default_device.value

    def run_on_device(*arguments: object) -> T:
        with jax.default_device(device):
            return function(*arguments)

    return run_on_device


@functools.cache
def _get_blas_controller() -> threadpoolctl.ThreadpoolController:
    import scipy.linalg  # noqa: F401  (JAX's LAPACK, which JAX itself would load only later)

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limits BLAS to one thread, since after each call its others would spin on the cores that XLA needs."""
    # Only the thread that set a limit can lift it, so of calls that overlap, the first does both.
    if not _blas_limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _blas_limit_lock.release()
