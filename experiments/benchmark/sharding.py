"""Per-device memory by device count. CPU devices are virtual, so time is not measured."""

import json
import os
import subprocess
import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import points_jax as pj
from experiments.benchmark.workloads import ProblemSize
from points_jax.runtime.device_spec import DeviceSpec

_VIRTUAL_DEVICE_COUNT = 8


def measure_memory_by_device_count(size: ProblemSize) -> list[dict[str, float]]:
    """Runs in a subprocess, since JAX fixes its device count at initialization."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(_VIRTUAL_DEVICE_COUNT)}
    command = [sys.executable, "-m", "experiments.benchmark.sharding", json.dumps(size)]
    return json.loads(subprocess.check_output(command, env=environment))


def _measure_solver_memory(size: ProblemSize, device_count: int) -> dict[str, float]:
    """Returns XLA's total allocation on one device for `light`, from the search to the last step."""
    padded_count = -(-size.n // device_count) * device_count
    spec = DeviceSpec.from_mesh(Mesh(np.array(jax.devices()[:device_count]), ("devices",)))
    arrays: list[Any] = [
        jax.ShapeDtypeStruct((padded_count, width), dtype, sharding=spec.get_sharding(by_row=True))
        for width, dtype in ((size.d, np.float32), (size.m, np.float32), (1, bool))
    ]
    problem = pj.Problem(*arrays)
    config = pj.Config(method="light", neighbors=size.k)
    memory = jax.jit(pj.solve).lower(problem, config, spec=spec).compile().memory_analysis()
    assert memory is not None
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {"devices": device_count, "n": size.n, "mib_per_device": total / 2**20}


if __name__ == "__main__":
    size = ProblemSize(*json.loads(sys.argv[1]))
    device_counts = [count for count in (2, 4, 8) if count <= jax.device_count()]
    print(json.dumps([_measure_solver_memory(size, count) for count in device_counts]))
