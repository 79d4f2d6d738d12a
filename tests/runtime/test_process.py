"""The process around a run: its threads, devices, resource limits and children."""

import os
import pathlib
import pickle
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import points_jax as pj
from points_jax.runtime import backend, resources, selection, threads
from tests import cases

EMBEDDINGS, TRUTH, _ = cases.make_clustered_data()
ATTRIBUTES = cases.mask_rows(TRUTH, cases.make_alternating_mask())


def run_python(program, **environment):
    process = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        cwd=pathlib.Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_overlapping_runs_restore_blas_thread_counts():
    program = """
import threading, scipy.linalg, threadpoolctl
from points_jax.runtime import threads

def get_thread_counts():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}

def hold_limit(entered, released):
    with threads.limit_blas_threads():
        entered.set()
        released.wait(20)

initial_counts = get_thread_counts()
for order in (1, -1):
    runs = []
    for _ in range(2):
        entered, released = threading.Event(), threading.Event()
        runs.append((threading.Thread(target=hold_limit, args=(entered, released)), released))
        runs[-1][0].start()
        entered.wait(20)
    print(get_thread_counts() == {1})
    for thread, released in runs[::order]:
        released.set()
        thread.join()
    print(get_thread_counts() == initial_counts)
"""
    assert run_python(program, OPENBLAS_NUM_THREADS="2").split() == ["True"] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_is_told_to_spawn():
    program = """
import os, points_jax as pj

pj.check_size(1, 1, 1)
if not os.fork():
    try:
        pj.load("tests/fixtures/format_1_light.npz").predict([[0] * 8])
    except pj.InputError as error:
        print(error, flush=True)
    os._exit(0)
"""
    assert "spawn" in run_python(program)


def test_worker_threads_keep_the_default_device(monkeypatch):
    monkeypatch.setattr(threads, "count_threads", lambda: 2)
    barrier, device = threading.Barrier(2, timeout=20), jax.devices()[0]
    with jax.default_device(device):
        devices = threads.thread_map(lambda job: (barrier.wait(), jax.default_device.value)[1], range(2))
    assert devices == [device, device]


@pytest.mark.parametrize(
    ("omp_limit", "python_limit", "expected"),
    [("", "default", 8), ("3,1", "", 3), ("4", "2", 2), ("64", "", 8), ("0", "-1", 8)],
)
def test_environment_limits_the_thread_count(omp_limit, python_limit, expected, monkeypatch):
    monkeypatch.setattr(resources, "count_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_limit)
    monkeypatch.setenv("PYTHON_CPU_COUNT", python_limit)
    assert resources.count_threads() == expected


def test_pure_functions_accept_arrays_on_explicit_axes():
    rows = jax.NamedSharding(jax.make_mesh((1,), ("nodes",)), jax.P("nodes"))
    problem = pj.Problem(
        np.float32(EMBEDDINGS), np.float32(ATTRIBUTES), cases.make_alternating_mask()[:, None]
    )
    config, sharded = pj.Config(method="fixed", iterations=2), jax.device_put(problem, rows)
    solution = pj.solve(sharded, config)
    assert solution.history[-1] < solution.history[0]
    assert float(pj.objective(sharded, solution.state, config)) == pytest.approx(
        float(solution.history[-1]), rel=1e-4
    )


def test_out_of_memory_error_gives_the_remedy(monkeypatch):
    def raise_oom_error(*arguments, **keywords):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 GiB.")

    model = pj.fuse(EMBEDDINGS, ATTRIBUTES).model
    monkeypatch.setattr(selection, "_MAX_EAGER_NODES_ON_CPU", 1)
    monkeypatch.setattr(backend, "run_compiled", raise_oom_error)
    for run in (lambda: pj.fuse(EMBEDDINGS, ATTRIBUTES), lambda: model.predict(EMBEDDINGS)):
        with pytest.raises(pj.TooLargeError, match=r"ran out of memory.*8 GiB.*Use fewer"):
            run()


def test_pickled_model_does_not_grow_with_use():
    model = pj.fuse(EMBEDDINGS, ATTRIBUTES).model
    before = pickle.dumps(model)
    expected = model.predict(model.embeddings[:100]).attributes
    assert len(pickle.dumps(model)) == len(before)
    np.testing.assert_array_equal(pickle.loads(before).predict(model.embeddings[:100]).attributes, expected)


@pytest.mark.parametrize(
    ("membership", "filesystem", "files"),
    [
        (
            "0::/host/slurm/job/step",
            "cgroup2",
            {
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/cpu.max": "max 100000",
                "slurm/job/memory.max": 1 << 40,
                "slurm/job/memory.stat": f"anon {(1 << 39) - (1 << 20)}\nfile 999\nshmem {1 << 39}",
                "slurm/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/host/user/app\n3:cpu,cpuacct:/host/user/app\n2:pids:/",
            "cgroup",
            {
                "user/app/memory.limit_in_bytes": 1 << 62,
                "user/app/cpu.cfs_quota_us": -1,
                "user/app/cpu.cfs_period_us": 100000,
                "user/memory.limit_in_bytes": 1 << 40,
                "user/memory.stat": f"total_rss {(1 << 39) - (1 << 20)}\ntotal_shmem {1 << 39}",
                "user/cpu.cfs_quota_us": 100000,
                "user/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_limits_of_ancestor_cgroups_apply(membership, filesystem, files, tmp_path, monkeypatch):
    mount = f"37 36 0:33 /host {tmp_path} rw shared:9 - {filesystem} {filesystem} rw"
    for name, content in (files | {"cgroup": membership, "mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(resources, "_PROC_SELF", tmp_path)
    monkeypatch.setattr(resources, "_read_cpu_quota", resources._read_cpu_quota.__wrapped__)
    assert (resources.count_cores(), resources.get_available_memory()) == (1, 1 << 20)
