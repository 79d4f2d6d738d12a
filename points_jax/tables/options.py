"""What `fuse_tables` and `predict_tables` share in handling their arguments."""

import dataclasses
import os
from collections.abc import Container, Iterable
from typing import Any

from points_jax.errors import InputError, format_option
from points_jax.io.files import format_examples, get_extension
from points_jax.io.read import AttributeTable, Source, read_attributes
from points_jax.runtime.progress import ProgressCallback
from points_jax.tables.encoders import parsing

_TEXT_EXTENSIONS = (".csv", ".tsv", ".tab", ".txt")
EMBEDDING_PROGRESS_FRACTION = 0.7  # of a fit that embeds text


def to_string_list(values: str | Iterable[object] | None) -> list[str]:
    """Converts an option that takes one string, several values or None to a list of strings."""
    return [values] if isinstance(values, str) else list(map(str, () if values is None else values))


def parse_nodes_option(nodes: str) -> bool:
    """Returns whether rows without an embedding become nodes."""
    if nodes not in ("embedded", "all"):
        raise InputError(f"{format_option('nodes')} must be 'embedded' or 'all', not {nodes!r}.")
    return nodes == "all"


def read_table(source: Source, verbatim: list[str], numeric: list[str], **options: Any) -> AttributeTable:
    """Reads the attributes. A text file has no types, so its `numeric` columns become numbers if lossless."""
    table = read_attributes(source, verbatim=verbatim, **options)
    if not isinstance(source, str | os.PathLike) or get_extension(source) not in _TEXT_EXTENSIONS:
        return table
    cells = table.cells.copy(deep=False)
    for name in set(numeric).intersection(cells):
        cells[name] = parsing.parse_lossless_numbers(cells[name])
    return dataclasses.replace(table, cells=cells)


def rescale_progress(progress: ProgressCallback | None, start: float, stop: float) -> ProgressCallback:
    """Returns a callback whose fractions from 0 to 1 reach `progress` as those from `start` to `stop`."""

    def report_progress(stage: str, fraction: float) -> None:
        if progress:
            progress(stage, start + (stop - start) * fraction)

    return report_progress


def describe_difference(heading: str, names: list[str], other_names: Container[str]) -> tuple[str, ...]:
    """Returns a sentence that lists the `names` not in `other_names`, if there are any."""
    difference = [name for name in names if name not in other_names]
    return (f"{heading}: {format_examples(difference)}.",) if difference else ()
