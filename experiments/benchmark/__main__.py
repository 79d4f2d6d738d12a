"""Times the library and the command, against the peer libraries that are installed.

python -m experiments.benchmark [--groups=exact,methods] [--n=20000,5000] [--out_dir=OUT]

The first value of each of --n, --d, --m and --k is the base. The others vary it, one size at a time.
"""

import json
import os
import pathlib
import platform
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import pandas as pd
import tqdm
from absl import app, flags, logging

from experiments import synthetic
from experiments.benchmark import output, sharding
from experiments.benchmark.measure import measure_call, measure_matmul_peak
from experiments.benchmark.workloads import GROUPS, LIBRARY, ProblemSize
from points_jax.io.atomic import write_atomically
from points_jax.runtime import resources

_GROUP_NAMES = (*GROUPS, "sharding")
_GROUPS = flags.DEFINE_list("groups", list(_GROUP_NAMES), "The workload groups to run.")
_PEERS = flags.DEFINE_list("peers", None, "The peers to time, by tool name (default: all).")
_DATA = flags.DEFINE_enum("data", "network", list(synthetic.ARRAY_GENERATORS), "The synthetic data.")
_OUT_DIR = flags.DEFINE_string("out_dir", "out/benchmark", "Directory for benchmark.json, .md and .png.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Warm calls; the fastest is reported.", lower_bound=1)
_SIZES = {
    "n": flags.DEFINE_list("n", "10000,2500,40000", "Nodes."),
    "d": flags.DEFINE_list("d", "128,32", "Embedding dimensions."),
    "m": flags.DEFINE_list("m", "128,16", "Attribute columns."),
    "k": flags.DEFINE_list("k", "10,30", "Neighbors."),
}
flags.register_validator(_GROUPS, set(_GROUP_NAMES).issuperset, f"Choose among {_GROUP_NAMES}.")
for _flag in _SIZES.values():
    flags.register_validator(_flag, lambda sizes: sizes and all(map(str.isdigit, sizes)), "Pass integers.")


def _measure_group(group: str, size: ProblemSize, peak_flops: float) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as directory:
        for workload in GROUPS[group][0](size, pathlib.Path(directory)):
            library = workload.tool.partition(" (")[0]  # "PyTorch" selects both of its dtypes
            if _PEERS.value is not None and {library, workload.tool}.isdisjoint([LIBRARY, *_PEERS.value]):
                continue
            timing, result = measure_call(workload.run, _REPEATS.value)
            scores = {
                "share_of_peak": workload.flop_count and workload.flop_count / timing.seconds / peak_flops,
                "recall": workload.recall and workload.recall(result),
                "r2": workload.r2 and workload.r2(result),
            }
            labels = {"group": group, "job": workload.name, "tool": workload.tool}
            yield labels | size._asdict() | timing._asdict() | scores


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.", exitcode=2)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # peers and commands share the device
    output_directory = pathlib.Path(_OUT_DIR.value)
    output_directory.mkdir(parents=True, exist_ok=True)
    sweeps = {name: [int(value) for value in flag.value] for name, flag in _SIZES.items()}
    base = ProblemSize._make([*(values[0] for values in sweeps.values()), _DATA.value])
    peak_flops = measure_matmul_peak()
    device_kind = jax.devices()[0].device_kind
    machine = f"{device_kind} ({platform.machine()}, {resources.count_cores()} cores), JAX {jax.__version__}"
    title = f"{machine}; float32 matmul peak {peak_flops / 1e9:,.0f} GFLOP/s"
    cases = dict.fromkeys(
        (group, ProblemSize._make((base._asdict() | {name: value}).values()))
        for group in _GROUPS.value
        if group in GROUPS
        for name in GROUPS[group][1]
        for value in sweeps[name]
    )
    record: dict[str, Any] = {"machine": machine, "matmul_peak": peak_flops, "timings": [], "sharding": []}

    def append_rows(section: str, rows: Iterable[dict[str, Any]]) -> None:
        """Saves after every case, so that an interrupted run keeps its measurements."""
        record[section] += rows
        with write_atomically(output_directory / "benchmark.json") as temporary_path:
            temporary_path.write_text(json.dumps(record, indent=1))

    for group, size in tqdm.tqdm(cases, unit="case"):
        append_rows("timings", _measure_group(group, size, peak_flops))
    if "sharding" in _GROUPS.value:
        append_rows("sharding", sharding.measure_memory_by_device_count(base._replace(n=max(sweeps["n"]))))

    sections = [title + "\n"]
    if record["timings"]:
        results = output.add_time_ratios(pd.DataFrame(record["timings"]))
        sections.append(output.format_table(results.drop(columns="group")))
        output.plot_timings(results, base, title, output_directory / "benchmark.png")
    if record["sharding"]:
        sections.append(output.format_table(pd.DataFrame(record["sharding"])))
    (output_directory / "benchmark.md").write_text("\n".join(sections), encoding="utf-8")
    print("\n".join(sections))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
