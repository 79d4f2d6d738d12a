"""Jobs whose results are cached on disk, so that an interrupted run can resume."""

import contextlib
import dataclasses
import multiprocessing
import os
import pathlib
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from multiprocessing import connection
from typing import Any

import numpy as np
import threadpoolctl
import tqdm

from points_jax.errors import InputError
from points_jax.io.atomic import write_atomically


@dataclasses.dataclass(frozen=True)
class Directories:
    data: pathlib.Path
    cache: pathlib.Path


class Job:
    """A call of `function(directories, **arguments)`, which returns named numbers or arrays.

    The cache key is `stage` and the values of `arguments`.
    """

    def __init__(
        self, stage: str, function: Callable[..., Mapping[str, Any]], **arguments: str | float
    ) -> None:
        self.stage, self.function, self.arguments = stage, function, arguments

    def get_cache_path(self, directories: Directories) -> pathlib.Path:
        name = "-".join(map(str, self.arguments.values()))
        return directories.cache / self.stage / f"{name}.npz"

    def load_or_compute(self, directories: Directories) -> dict[str, Any]:
        """Returns the cached result, which it first computes if it is absent."""
        path = self.get_cache_path(directories)
        if not path.exists():
            result = self.function(directories, **self.arguments)
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, allow_pickle=False, **result)
        with np.load(path) as archive:
            return {name: values[()] for name, values in archive.items()}


@dataclasses.dataclass(frozen=True)
class Phase:
    """Independent batches. A batch runs in one process, so that its jobs share in-memory caches.

    A `serial` phase runs in the main process, while the workers are idle.
    """

    title: str
    batches: Sequence[Sequence[Job]]
    serial: bool = False


def run_phases(phases: Sequence[Phase], directories: Directories, worker_count: int) -> None:
    """Runs the jobs that are not in the cache, under one progress bar."""
    paths = {job.get_cache_path(directories) for phase in phases for batch in phase.batches for job in batch}
    pending = {path for path in paths if not path.exists()}
    if cached_count := len(paths) - len(pending):
        message = f"Reusing {cached_count} of {len(paths)} results from {directories.cache}; see --redo."
        print(message, file=sys.stderr)
    bar = tqdm.tqdm(total=len(paths), initial=cached_count, unit="job", smoothing=0.05, mininterval=1)
    with bar, _open_process_pool(worker_count) as pool:
        for phase in phases:
            bar.set_description(phase.title)
            batches = []
            for batch in phase.batches:
                if jobs := [job for job in batch if job.get_cache_path(directories) in pending]:
                    pending -= {job.get_cache_path(directories) for job in jobs}
                    batches.append(jobs)
            if phase.serial or worker_count == 1:
                job_counts = (_run_batch(batch, directories, thread_count=None) for batch in batches)
            else:
                running = [pool.submit(_run_batch, batch, directories, thread_count=1) for batch in batches]
                job_counts = (future.result() for future in futures.as_completed(running))
            for job_count in job_counts:
                bar.update(job_count)


def invalidate_cache(names: Collection[str], directories: Directories) -> None:
    """Deletes the result of every job whose stage, or one of whose arguments, is in `names`."""
    keys = {path: {path.parent.name, *path.stem.split("-")} for path in directories.cache.glob("*/*.npz")}
    if unknown := set(names).difference(*keys.values()):
        raise InputError(f"--redo={min(unknown)!r} matches nothing in {directories.cache}. Correct it.")
    for path, key in keys.items():
        if key.intersection(names):
            path.unlink()


def _run_batch(batch: Sequence[Job], directories: Directories, thread_count: int | None) -> int:
    with threadpoolctl.threadpool_limits(thread_count):
        for job in batch:
            job.load_or_compute(directories)
    return len(batch)


@contextlib.contextmanager
def _open_process_pool(worker_count: int) -> Iterator[futures.Executor]:
    """Starts workers that keep their compiled programs for the whole run, and exit if it fails.

    joblib's pool is unsuitable: it treats the memory growth from compiling as a leak, and restarts workers.
    """
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with futures.ProcessPoolExecutor(worker_count, context, _initialize_worker, (reader,)) as pool:
        try:
            yield pool
        except BaseException:
            writer.close()
            raise


def _initialize_worker(reader: connection.Connection) -> None:
    def exit_on_pipe_close() -> None:
        connection.wait([reader])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
    threading.Thread(target=exit_on_pipe_close, daemon=True).start()
