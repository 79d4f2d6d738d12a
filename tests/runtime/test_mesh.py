"""A mesh of CPU devices, in one process and in two, against a single device."""

import functools
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest

import points_jax as pj
from tests.runtime.run_on_mesh import (
    ATTRIBUTES,
    EMBEDDINGS,
    NEW_EMBEDDINGS,
    NODE_COUNT,
    SEARCH_POINTS,
    SOURCES,
    K,
)

LAYOUTS = ["four devices", *(pytest.param(f"process {index}", marks=pytest.mark.slow) for index in range(2))]


def pair_layouts(*methods):
    slow = [
        pytest.param(f"process {i}", method, marks=pytest.mark.slow) for i in range(2) for method in methods
    ]
    return [*(("four devices", method) for method in methods), *slow]


def start_process(*arguments, device_count):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    environment = {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.runtime.run_on_mesh", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, cwd=pathlib.Path(__file__).parents[2])


def wait_for_success(*processes):
    try:
        assert [process.wait(400) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@functools.cache
def fuse_on_one_device(method):
    return pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method)


@pytest.fixture(scope="module")
def get_outputs(tmp_path_factory):
    """Runs a layout once, and returns its saved arrays."""
    directory = tmp_path_factory.mktemp("mesh")

    @functools.cache
    def get_outputs(layout):
        if layout == "four devices":
            wait_for_success(start_process(directory / f"{layout}.npz", "auto,light,points", device_count=4))
        elif not (directory / f"{layout}.npz").exists():
            with socket.socket() as unused:
                unused.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{unused.getsockname()[1]}"
            arguments = [(directory / f"process {i}.npz", "auto,light", address, i) for i in range(2)]
            wait_for_success(*(start_process(*each, device_count=1) for each in arguments))
        return dict(np.load(directory / f"{layout}.npz"))

    return get_outputs


@pytest.mark.parametrize("name", ["attributes", "fused"])
@pytest.mark.parametrize(("layout", "method"), [("four devices", "points"), *pair_layouts("auto", "light")])
def test_fit_matches_one_device(get_outputs, layout, method, name):
    expected = getattr(fuse_on_one_device(method), name)
    np.testing.assert_allclose(get_outputs(layout)[f"{method} {name}"][:NODE_COUNT], expected, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_validation_score_matches_one_device(get_outputs, layout):
    np.testing.assert_allclose(get_outputs(layout)["r2"], fuse_on_one_device("auto").report.r2, atol=1e-4)


@pytest.mark.parametrize(("layout", "method"), [("four devices", "auto"), *pair_layouts("light")])
def test_prediction_matches_one_device(get_outputs, layout, method):
    expected = fuse_on_one_device(method).model.predict(NEW_EMBEDDINGS).fused
    np.testing.assert_allclose(get_outputs(layout)[f"{method} predicted"], expected, atol=1e-3)


def test_several_sources_match_one_device(get_outputs):
    expected = pj.fuse(SOURCES, ATTRIBUTES).fused
    np.testing.assert_allclose(get_outputs("four devices")["sources"][:NODE_COUNT], expected, atol=1e-3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_approximate_search_reaches_its_recall(get_outputs, layout):
    queries = np.arange(0, len(SEARCH_POINTS), 20)
    expected = np.stack(
        [np.square(SEARCH_POINTS - SEARCH_POINTS[i]).sum(1).argsort()[1 : K + 1] for i in queries]
    )
    assert get_outputs(layout)["recall"] >= 0.95
    assert (expected[:, :, None] == get_outputs(layout)["indices"][queries, None]).any(2).mean() >= 0.95
