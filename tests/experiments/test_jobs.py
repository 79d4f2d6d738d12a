import importlib
import multiprocessing
import os

import pytest

from experiments import jobs
from points_jax.errors import InputError


@pytest.fixture
def directories(tmp_path):
    return jobs.Directories(tmp_path / "data", tmp_path / "cache")


def test_interrupted_run_resumes_without_repeating_jobs(directories):
    calls = []

    def compute_square(directories, number):
        calls.append(number)
        if calls == [1, 2, 3]:
            raise KeyboardInterrupt
        return {"value": number**2}

    job_list = [jobs.Job("square", compute_square, number=number) for number in (1, 2, 3, 4)]
    phases = [jobs.Phase("squares", [job_list[:3], job_list[1:]])]
    with pytest.raises(KeyboardInterrupt):
        jobs.run_phases(phases, directories, worker_count=1)
    jobs.run_phases(phases, directories, worker_count=1)
    assert [job.load_or_compute(directories)["value"] for job in job_list] == [1, 4, 9, 16]
    assert calls == [1, 2, 3, 3, 4]


@pytest.fixture
def worker_function(tmp_path, monkeypatch):
    """A job function that a worker process can import."""
    (tmp_path / "worker_stage.py").write_text(
        "import os, threading\n"
        "def get_process_id(directories, name):\n"
        "    if name == 'blocking': threading.Event().wait()\n"
        "    if name == 'failing': raise ValueError(name)\n"
        "    return {'id': os.getpid()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("worker_stage").get_process_id


def test_serial_phase_runs_in_the_main_process(directories, worker_function):
    parallel, serial = (jobs.Job("process", worker_function, name=name) for name in ("parallel", "serial"))
    jobs.run_phases(
        [jobs.Phase("", [[parallel]]), jobs.Phase("", [[serial]], serial=True)], directories, worker_count=2
    )
    assert (
        serial.load_or_compute(directories)["id"]
        == os.getpid()
        != parallel.load_or_compute(directories)["id"]
    )


def test_failing_job_terminates_the_other_workers(directories, worker_function):
    batches = [[jobs.Job("process", worker_function, name=name)] for name in ("blocking", "failing")]
    with pytest.raises(ValueError, match="failing"):
        jobs.run_phases([jobs.Phase("", batches)], directories, worker_count=2)
    assert not multiprocessing.active_children()


@pytest.fixture
def cached_paths(directories):
    batch = [
        jobs.Job("score", lambda *_, **__: {"f1": 1.0}, dataset="cora", method=name)
        for name in ("auto", "auto2")
    ]
    jobs.run_phases([jobs.Phase("", [batch])], directories, worker_count=1)
    return [job.get_cache_path(directories) for job in batch]


@pytest.mark.parametrize(("name", "expected"), [("auto", [False, True]), ("score", [False, False])])
def test_invalidate_cache_deletes_only_matching_results(directories, cached_paths, name, expected):
    jobs.invalidate_cache([name], directories)
    assert [path.exists() for path in cached_paths] == expected


def test_invalidate_cache_deletes_nothing_if_a_name_is_unknown(directories, cached_paths):
    with pytest.raises(InputError, match="'atuo'"):
        jobs.invalidate_cache(["auto2", "atuo"], directories)
    assert all(path.exists() for path in cached_paths)
