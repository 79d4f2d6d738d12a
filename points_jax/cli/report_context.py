"""Spells the report's next steps as whole commands, with the files and flags of the current run."""

import pathlib
from collections.abc import Collection

from points_jax.cli import next_command, options
from points_jax.report.context import DEFAULT_PATHS, RunContext, Step


def build_run_context(request: options.Request, empty_outputs: Collection[str]) -> RunContext:
    """Describes a `points fuse` request. `empty_outputs` is as for `format_next_command`."""
    values = next_command.get_present_flags(request)

    def select_free_path(path: str) -> str:
        is_used = path in values.values() or pathlib.Path(path).exists()
        return next_command.number_path(path, list(map(str, values.values()))) if is_used else path

    def make_step(output: str, precision: float | None) -> Step:
        if output in values and precision in (None, request.flags.precision):
            return Step(
                str(values[output]),
                "",
                next_command.format_refit_command(request.files, values, empty_outputs),
            )
        # The command must not overwrite a file that the user may be filling in.
        flags = {
            name: x for name, x in values.items() if name not in (*next_command.EDITABLE_OUTPUTS, "budget")
        }
        flags[output] = path = select_free_path(DEFAULT_PATHS[output])
        if precision:
            flags |= {
                "precision": precision,
                "completed": flags.get("completed") or select_free_path("completed.csv"),
            }
        refit_command = next_command.format_refit_command(request.files, flags, ())
        return Step(path, next_command.format_fuse_command(request.files, flags), refit_command)

    return RunContext(pathlib.Path(request.files[-1]).name, request.flags.budget, make_step)
