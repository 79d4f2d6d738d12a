"""Spells the command that continues a labeling loop, so that the user can paste it."""

import itertools
import pathlib
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from absl import flags

from points_jax.cli import options

EDITABLE_OUTPUTS = ("suspects", "suggest", "review")


def format_fuse_command(files: Iterable[str], values: Mapping[str, object]) -> str:
    """Formats `points fuse` with positional `files` and the flags in `values`, quoted for a POSIX shell.

    A tuple repeats its flag, and a list is joined by commas.
    """
    words = ["points fuse", *map(shlex.quote, files)]
    for name, value in values.items():
        items = value if isinstance(value, tuple) else [value]
        words += [options.format_flag(name, item) for item in items]
    return " ".join(words)


def get_present_flags(
    request: options.Request, names: Collection[str] = options.FLAG_NAMES
) -> dict[str, Any]:
    """Returns the flags among `names` that are on the command line, as `format_fuse_command` takes them."""
    present = {
        name: request.flags[name] for name in request.flags if name in names and request.flags[name].present
    }
    return {
        name: tuple(x.value or ()) if type(x) is flags.MultiFlag else x.value for name, x in present.items()
    }


def format_next_command(request: options.Request, empty_outputs: Collection[str]) -> str:
    """Applies `format_refit_command` to a `points fuse` request. Other commands have no next one."""
    is_fit = request.command == "fuse"
    return format_refit_command(request.files, get_present_flags(request), empty_outputs) if is_fit else ""


def format_refit_command(
    files: Iterable[str], values: Mapping[str, Any], empty_outputs: Collection[str]
) -> str:
    """Repeats `points fuse` with its editable outputs as answers, and with new paths for those outputs.

    Args:
      files, values: as for `format_fuse_command`.
      empty_outputs: the names of the output flags whose files have no rows, and so nothing to fill in.

    Returns:
      "" if there is no file to fill in.
    """
    paths = {name: values[name] for name in EDITABLE_OUTPUTS if name in values and name not in empty_outputs}
    new_paths: dict[str, str] = {}
    for name, path in paths.items():
        new_paths[name] = number_path(path, [*paths.values(), *new_paths.values()])
    answers = (*values.get("answers", ()), *paths.values())
    return format_fuse_command(files, {**values, **new_paths, "answers": answers}) if paths else ""


def number_path(path: str, used_paths: Collection[str]) -> str:
    """Returns the first of NAME-2.EXT, NAME-3.EXT and so on that neither exists nor is in `used_paths`.

    >>> number_path("v1.0/ask-2.csv.gz", ["v1.0/ask-3.csv.gz"])
    'v1.0/ask-4.csv.gz'
    """
    match = re.fullmatch(r"(?s)(.*?)(?:-(\d{1,3}))?((?:\.\w+(?:\.gz)?)?)", path)
    assert match
    candidates = (f"{match[1]}-{number}{match[3]}" for number in itertools.count(int(match[2] or 1) + 1))
    return next(x for x in candidates if x not in used_paths and not pathlib.Path(x).exists())
