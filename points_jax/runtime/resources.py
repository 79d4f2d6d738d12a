"""The cores and the memory that this process may use."""

import functools
import math
import os
import pathlib
from collections.abc import Iterator

import psutil

_PROC_SELF = pathlib.Path("/proc/self")
_THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "PYTHON_CPU_COUNT")  # joblib sets the first in its workers


def count_cores() -> int:
    """Returns the number of cores that CPU affinity and cgroup quotas allow."""
    process = psutil.Process()
    allowed_count = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    return math.ceil(min(allowed_count, _read_cpu_quota()))


def count_threads() -> int:
    """Returns the number of threads to run: `count_cores()`, unless the environment sets a lower limit."""
    # OpenMP lists a count for each level of nesting.
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_LIMIT_VARIABLES)
    return min([count_cores(), *(int(value) for value in values if value.isdecimal() and int(value))])


def get_available_memory() -> int:
    """Returns the bytes still available: the minimum over the machine, cgroups and resource limits."""
    process, available = psutil.Process(), [psutil.virtual_memory().available]
    usage = process.memory_info()
    for directory in _find_cgroup_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            for limit in _read_limits(directory / name):
                available.append(limit - max(_read_unreclaimable_bytes(directory), usage.rss))
    if hasattr(process, "rlimit"):
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available.append(limit - used)
    return max(min(available), 0)


@functools.cache
def _read_cpu_quota() -> float:
    """Returns the quota in cores. Version 2 of cgroups has the quota and its period in one file."""
    quotas = [math.inf]
    for directory in _find_cgroup_directories("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        values = [value for name in names for value in _read_limits(directory / name)]
        if len(values) == 2:
            quotas.append(values[0] / values[1])
    return min(quotas)


def _find_cgroup_directories(controller: str) -> Iterator[pathlib.Path]:
    """Yields the directories of this process's cgroups and their ancestors, since any may set the limit."""
    paths = {}
    for line in _read_lines(_PROC_SELF / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = pathlib.PurePosixPath(path)
    for fields in map(str.split, _read_lines(_PROC_SELF / "mountinfo")):
        root, mount_point, filesystem = fields[3], pathlib.Path(fields[4]), fields[fields.index("-") + 1]
        if filesystem in paths and paths[filesystem].is_relative_to(root):
            relative_path = paths[filesystem].relative_to(root)
            yield from (mount_point / part for part in (relative_path, *relative_path.parents))


def _read_unreclaimable_bytes(directory: pathlib.Path) -> int:
    """Returns the cgroup's anonymous and shared memory, tmpfs included. The page cache can be reclaimed."""
    statistics = dict(line.split() for line in _read_lines(directory / "memory.stat"))
    names = ("anon", "shmem") if "anon" in statistics else ("total_rss", "total_shmem")  # version 2, or 1
    return sum(int(statistics.get(name, 0)) for name in names)


def _read_limits(path: pathlib.Path) -> list[int]:
    """Returns the file's integers, without "max" and −1, which mean no limit."""
    return [int(word) for line in _read_lines(path) for word in line.split() if word.isdigit()]


def _read_lines(path: pathlib.Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:  # another operating system, or another version of cgroups
        return []
