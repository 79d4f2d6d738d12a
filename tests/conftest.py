"""Shared settings and fixtures. Compilation dominates the run time, so all processes share one cache."""

import gzip
import os
import shutil
import tempfile

import pytest

import points_jax as pj
from points_jax import cli
from points_jax.cli import cache

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "2")  # it also limits our thread pool, which the tests must exercise
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: depends on the rounding of fully optimized XLA programs")
    config.addinivalue_line("markers", "slow: repeats a whole fit for another platform or for two processes")
    if config.option.markexpr.startswith("not optimized"):
        # Unoptimized programs compile in a quarter of the time.
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        directory = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="points-jax-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.fixture(scope="session")
def example():
    """A small version of the demo's dataset."""
    from points_jax.cli import demo  # imports JAX, which must follow the settings above

    return demo.make_example(user_count=900, width=16, known_fraction=0.5)


@pytest.fixture(scope="session")
def files(example, tmp_path_factory):
    """A directory with the files of `example`."""
    from points_jax.cli import demo

    directory = tmp_path_factory.mktemp("example")
    demo.write_example(example, directory)
    return directory


@pytest.fixture(scope="session")
def fitted(files):
    """The `TableResult` of `example`."""
    return pj.fuse_tables(files / "users.emb", files / "users.csv", intervals=True)


@pytest.fixture
def points(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty directory. Returns (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "enable_compilation_cache", lambda: None)  # it is process-wide

    def run_command(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a temporary file, gzipped if its name ends in .gz. Returns the path."""

    def write_file(name, content):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return write_file
