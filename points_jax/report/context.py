"""What the report says about its run: the input's name, and the files and commands of the next steps."""

from collections.abc import Callable
from typing import NamedTuple

DEFAULT_PATHS = {"suspects": "check.csv", "suggest": "form.csv", "review": "review.csv"}
DEFAULT_BUDGET = 100


class Step(NamedTuple):
    """A file to fill in, the command that writes it ("" if this run did), and the one that reads it."""

    path: str
    write_command: str
    refit_command: str


def make_python_step(output: str, precision: float | None = None) -> Step:
    """Spells the step for `output`, a key of `DEFAULT_PATHS`, in Python. A review needs a `precision`."""
    path = DEFAULT_PATHS[output]
    write_commands = {
        "suspects": f'result.suspects().assign(answer="").to_csv("{path}", index=False)',
        "suggest": f'result.form({DEFAULT_BUDGET}).to_csv("{path}")',
        "review": f"acceptance = result.compute_acceptance(column, {precision})\n"
        f'result.mark_accepted(acceptance).review.to_csv("{path}")',
    }
    return Step(
        path, write_commands[output], f'result = pj.fuse_tables(embeddings, table, answers=["{path}"])'
    )


class RunContext(NamedTuple):
    """The run that a report describes.

    Attributes:
      table_name: the name of the input, for the title. If it is empty, the title names the columns.
      budget: the number of rows in the form.
      make_step: has the signature of `make_python_step`.
    """

    table_name: str = ""
    budget: int = DEFAULT_BUDGET
    make_step: Callable[[str, float | None], Step] = make_python_step
