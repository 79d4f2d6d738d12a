"""Runs the paper's whole study, resuming from any results that are cached in the output directory.

python -m experiments.reproduce --data_dir=DIR --out_dir=OUT [--quick]
"""

import dataclasses
import os
import pathlib
import sys
from collections.abc import Sequence

import joblib
from absl import app, flags, logging

from experiments import figures, jobs, summaries
from experiments.plan import QUICK_PLAN, Plan
from points_jax.errors import InputError
from points_jax.io.atomic import write_atomically

_DATA_DIR = flags.DEFINE_string("data_dir", "out/data", "Data set directory; missing files are downloaded.")
_OUT_DIR = flags.DEFINE_string("out_dir", "out/study", "Directory for tables, figures and the cache.")
_QUICK = flags.DEFINE_bool("quick", False, "Run a reduced plan that includes every stage.")
_SEEDS = flags.DEFINE_integer("seeds", None, "Seeds for each case (default: 5; quick: 2).", lower_bound=1)
_RATES = flags.DEFINE_multi_float("rate", None, "An attribute rate to study; repeatable.", 0.01, 0.99)
_WORKERS = flags.DEFINE_integer("workers", None, "Processes (default: CPU count, up to 8).", lower_bound=1)
_REDO = flags.DEFINE_list("redo", [], "Methods, embedders, data sets or stages to recompute.")


def run_study(
    plan: Plan, directories: jobs.Directories, output_directory: pathlib.Path, worker_count: int
) -> None:
    """Runs the uncached jobs of `plan`, and writes its tables and figures to `output_directory`."""

    def write_output(name: str, content: bytes) -> None:
        with write_atomically(output_directory / name) as temporary_path:
            temporary_path.write_bytes(content)

    jobs.run_phases(plan.build_phases(), directories, worker_count)
    results = plan.load_results(directories)
    tables = {
        "results": results.scores,
        "summary": summaries.aggregate_scores(results),
        "sensitivity": results.sensitivity,
        "convergence": results.convergence,
        "timing": results.timing,
    }
    for name, table in tables.items():
        write_output(f"{name}.csv", table.to_csv(index=False).encode())
    write_output("table1.md", summaries.format_dataset_table(results).encode())
    write_output("claims.md", summaries.format_claims(results).encode())
    for name in figures.FIGURES:
        write_output(f"{name}.png", figures.render_png(name, results))


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}: use --data_dir and --out_dir.", exitcode=2)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one accelerator
    plan = QUICK_PLAN if _QUICK.value else Plan()
    plan = dataclasses.replace(plan, seed_count=_SEEDS.value or plan.seed_count)
    plan = dataclasses.replace(plan, rates=_RATES.value or plan.rates)
    output_directory = pathlib.Path(_OUT_DIR.value).expanduser()
    directories = jobs.Directories(pathlib.Path(_DATA_DIR.value).expanduser(), output_directory / "cache")
    try:
        directories.cache.mkdir(parents=True, exist_ok=True)
        jobs.invalidate_cache(_REDO.value, directories)
        run_study(plan, directories, output_directory, _WORKERS.value or min(joblib.cpu_count(), 8))
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    print(f"Wrote tables and figures to {output_directory}; start with claims.md.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # JAX reports every backend that it does not find
    app.run(main)
