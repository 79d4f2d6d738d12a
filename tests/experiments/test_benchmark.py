import itertools
import json
import pathlib
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from experiments.benchmark import output, peers
from experiments.benchmark.workloads import ProblemSize

SMALL_SIZE = ProblemSize(n=500, d=12, m=4, k=6)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark")
    options = ["--n=2600", "--d=12", "--m=4", "--k=6,3", "--repeats=1", "--groups=exact,files,sharding"]
    command = [sys.executable, "-m", "experiments.benchmark", *options, f"--out_dir={directory}"]
    subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], check=True)
    return directory


@pytest.fixture(scope="module")
def record(output_directory):
    return json.loads((output_directory / "benchmark.json").read_text())


def test_benchmark_times_each_tool_at_each_swept_size(record):
    searches = {(row["tool"], row["k"]) for row in record["timings"] if row["group"] == "exact"}
    assert searches >= {("points_jax", 6), ("points_jax", 3), ("scikit-learn", 6)}


def test_exact_searches_report_full_recall(record):
    assert min(row["recall"] for row in record["timings"] if row["group"] == "exact") > 0.999


def test_memory_per_device_decreases_with_the_device_count(record):
    memory = [row["mib_per_device"] for row in record["sharding"]]
    assert len(memory) == 3
    assert all(current < 0.8 * previous for previous, current in itertools.pairwise(memory))


def test_benchmark_writes_a_markdown_table(output_directory):
    assert "| write CSV | pandas |" in (output_directory / "benchmark.md").read_text()


def test_benchmark_writes_a_plot(output_directory):
    assert (output_directory / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_recall_ignores_the_match_of_a_row_with_itself():
    points = np.array([[0.0], [1.0], [3.0], [7.0]])
    indices = np.array([[0, 1], [1, 0], [2, 3], [3, 0]])
    assert peers.compute_recall(indices, points, points, 1, skip_self=True) == 0.5


@pytest.mark.parametrize(
    ("float16_seconds", "float16_recall", "expected"),
    [(4.0, 0.99, [np.nan, 2]), (4.0, 0.98, [3, np.nan]), (8.0, 1.0, [3, np.nan])],
)
def test_time_ratio_uses_the_fastest_torch_dtype_with_sufficient_recall(
    float16_seconds, float16_recall, expected
):
    results = pd.DataFrame(
        {
            "tool": ["points_jax", "FAISS", "PyTorch (float32)", "PyTorch (float16)"],
            "seconds": [2.0, 10.0, 6.0, float16_seconds],
            "recall": [None, 0.9, 1.0, float16_recall],
        }
    ).assign(job="search", **SMALL_SIZE._asdict())
    np.testing.assert_array_equal(output.add_time_ratios(results).times_ours, [np.nan, 5, *expected])


@pytest.fixture
def torch_peer():
    pytest.importorskip("torch")
    from experiments.benchmark import torch_peer

    return torch_peer


@pytest.mark.parametrize("dtype", peers.TORCH_DTYPES.values())
def test_torch_search_finds_neighbors_in_several_blocks(torch_peer, dtype, monkeypatch):
    monkeypatch.setattr(torch_peer, "_BLOCK_BYTES", 1 << 17)
    points = 1000 * SMALL_SIZE.make_inputs()[0]  # unscaled squared norms would overflow float16
    indices = torch_peer.search_neighbors(points, points, 7, dtype=dtype, device="cpu")
    assert peers.compute_recall(indices, points, points, 6, skip_self=True) > 0.999


@pytest.mark.parametrize("dtype", peers.TORCH_DTYPES.values())
@pytest.mark.parametrize("method", ["light", "points"])
def test_torch_solver_matches_the_faiss_solver(torch_peer, method, dtype):
    pytest.importorskip("faiss")
    arguments = *SMALL_SIZE.make_inputs(), pj.Config(method=method, iterations=3)
    actual = torch_peer.solve_points(*arguments, dtype=dtype, device="cpu")
    np.testing.assert_allclose(actual, peers.solve_with_faiss(*arguments), atol=1e-4)
