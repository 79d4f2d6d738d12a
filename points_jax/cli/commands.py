"""Runs a request: validates the paths, fits or predicts, writes all outputs or none, and prints a summary."""

import contextlib
import dataclasses
import functools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import pandas as pd
import tqdm
from absl import flags

from points_jax import anndata
from points_jax.api import model_file
from points_jax.cli import cache, decisions, next_command, options, sources, suggest
from points_jax.config import Config
from points_jax.errors import InputError
from points_jax.io import atomic
from points_jax.io.formats import h5ad
from points_jax.io.write import validate_output_format, validate_output_paths, write_frame
from points_jax.runtime.progress import ProgressCallback
from points_jax.tables import TableResult, fuse_tables, predict_tables
from points_jax.tables.review.suspects import format_suspects

_RESULT_ATTRIBUTES = {"output": "fused", "completed": "completed", "probabilities": "likeliest"}
_COMMON_FLAGS = (
    "id-column",
    "embedding-id-column",
    "encoding",
    "decimal",
    "marks",
    "intervals",
    "nodes",
    "embedding-model",
    "cache",
)
_FIT_FLAGS = (
    "answers",
    "method",
    "columns",
    "drop",
    "include",
    "missing",
    "label",
    "previous",
    "embed",
    "batch",
)
_BAR_FORMAT = "{desc:28.28} {percentage:3.0f}%|{bar}| {elapsed}"


def run_request(request: options.Request) -> None:
    """Runs `points fuse`, `points predict`, `points suggest` or `points demo`."""
    cache.enable_compilation_cache()
    if request.command == "demo":
        from points_jax.cli import demo

        demo.run_demo(pathlib.Path(request.files[0] if request.files else "points-demo"), _run_table_command)
    elif request.command == "suggest":
        suggest.run_suggest(request)
    else:
        _run_table_command(request)


def _run_table_command(request: options.Request) -> TableResult:
    """Runs `points fuse` or `points predict`."""
    values = request.flags.flag_values_dict()
    outputs = {
        name: pathlib.Path(values[name]) for name in options.OUTPUT_FLAG_NAMES if values.get(name) is not None
    }
    input_paths = [sources.parse_path(file) for file in request.files]
    class_paths = _parse_class_paths(values.get("classes", []))
    previous_paths = [values["previous"]] if values.get("previous") else []
    auxiliary_paths = [*values.get("answers", []), *class_paths.values()]
    validate_output_paths(list(outputs.values()), input_paths + auxiliary_paths)
    # Only --model may overwrite --previous.
    validate_output_paths([path for name, path in outputs.items() if name != "model"], previous_paths)
    _validate_formats(outputs)
    if values["intervals"] and "completed" not in outputs:
        raise InputError("--intervals adds columns to the completed table, so give --completed FILE too.")
    if request.flags["budget"].present and "suggest" not in outputs:
        raise InputError("--budget is the number of nodes in the form, so give --suggest FILE too.")
    decisions.validate_flags(values)
    if h5ad.has_h5ad_extension(input_paths[-1]) and input_paths[-1] in input_paths[:-1]:
        anndata.reject_id_column(values["id-column"])
    kwargs = {name.replace("-", "_"): values[name] for name in _COMMON_FLAGS}
    with _show_progress() as progress:
        if request.command == "fuse":
            kwargs |= _build_fit_kwargs(request.flags) | {"classes": class_paths}
            inputs = sources.resolve_fit_inputs(
                request.files, values["use-rep"], embeds_text=bool(values["embed"])
            )
            validate_ids = functools.partial(_validate_formats, outputs)
            result = fuse_tables(*inputs, **kwargs, progress=progress, check_ids=validate_ids)
        else:
            progress("predicting", 0.0)
            model = model_file.load(request.files[0])
            inputs = sources.resolve_predict_inputs(model, request.files[1:], values["use-rep"])
            result = predict_tables(model, *inputs, **kwargs, progress=progress)
        result = decisions.apply_precision(result, values)
        estimates = decisions.build_estimate_table(result, values["by"]) if "estimates" in outputs else None
        summary = str(result) + decisions.format_decisions(result, estimates)
        forms = _build_forms(result, request)
        frames = forms if estimates is None else forms | {"estimates": estimates}
        empty_outputs = [name for name in forms if forms[name].empty]
        command = next_command.format_next_command(request, empty_outputs)
        with contextlib.ExitStack() as stack:  # renames the temporary files once all are complete
            for index, (name, path) in enumerate(outputs.items()):
                progress(f"writing {path.name}", 0.95 + 0.05 * index / len(outputs))
                max_mode = atomic.compute_max_mode(path, input_paths + auxiliary_paths + previous_paths)
                temporary_path = stack.enter_context(atomic.write_atomically(path, max_mode=max_mode))
                if name in frames:
                    write_frame(frames[name], path, temporary_path=temporary_path)
                else:
                    _write_output(result, request, name, temporary_path, empty_outputs)
    print(f"{summary}\n\nWrote {', '.join(map(str, outputs.values()))}.", file=sys.stderr)
    if command:
        print(f"To use your answers, run:\n  {command}", file=sys.stderr)
    return result


def _validate_formats(outputs: dict[str, pathlib.Path], ids: pd.Index | None = None) -> None:
    """Raises InputError if an output's file format cannot hold its contents or `ids`."""
    for name, path in outputs.items():
        if name == "report" and path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--report writes an HTML page, so its path must end in .html, unlike {path}.")
        if name == "output" and h5ad.has_h5ad_extension(path):
            h5ad.import_anndata()
        elif name in _RESULT_ATTRIBUTES:
            validate_output_format(path, numeric=name == "output", ids=ids)
        elif name in ("suspects", "suggest", "review", "estimates"):  # these hold at most a subset of `ids`
            validate_output_format(path, numeric=False)


def _parse_class_paths(pairs: list[str]) -> dict[str, str]:
    """Parses the values of --classes into paths by column name."""
    paths = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not (name and path):
            raise InputError(
                f"--classes takes a column and a file, as in --classes topic=topics.txt, not {pair!r}."
            )
        paths[name] = path
    return paths


def _build_fit_kwargs(flag_values: flags.FlagValues) -> dict[str, Any]:
    """Builds the keyword arguments of `fuse_tables` that `predict_tables` lacks."""
    kinds = {}
    for pair in flag_values.kind:
        name, _, kind = pair.rpartition("=")
        if not name:
            raise InputError(f"--kind takes a column and a kind, as in --kind zip=category, not {pair!r}.")
        kinds[name] = kind
    fields: dict[str, Any] = {x.name: flag_values[x.name].value for x in dataclasses.fields(Config)}
    learning_rate = flag_values["learning-rate"].value
    if flag_values.optimizer or learning_rate is not None:
        if not (flag_values.optimizer and learning_rate is not None and learning_rate > 0):
            raise InputError("--optimizer and a positive --learning-rate go together. Give both, or neither.")
        import optax

        fields["optimizer"] = getattr(optax, flag_values.optimizer)(learning_rate)
    kwargs = {name: flag_values[name].value for name in _FIT_FLAGS}
    return kwargs | {"kinds": kinds, "config": Config(**fields)}


def _build_forms(result: TableResult, request: options.Request) -> dict[str, pd.DataFrame]:
    """Builds the requested outputs that the user fills in, by flag name."""
    forms = {}
    if request.flags.suspects:
        suspects = format_suspects(result.suspects(), result.ids.name)
        forms["suspects"] = suspects.assign(answer=pd.array([None] * len(suspects), str))
    if request.flags.suggest:
        forms["suggest"] = result.form(request.flags.budget)
    if request.flags.review:
        forms["review"] = result.review
    return forms


def _write_output(
    result: TableResult, request: options.Request, name: str, target: pathlib.Path, empty_outputs: list[str]
) -> None:
    """Writes the output of the flag `name` to `target`, in the format that the flag's own path selects."""
    path = pathlib.Path(getattr(request.flags, name))
    if name == "model":
        model_file.write_model(result.model, target)
    elif name == "report":
        from points_jax import report
        from points_jax.cli.report_context import build_run_context

        target.write_text(report.render(result, build_run_context(request, empty_outputs)), encoding="utf-8")
    elif h5ad.has_h5ad_extension(path):
        h5ad_inputs = list(filter(h5ad.has_h5ad_extension, map(sources.parse_path, request.files)))
        anndata.write_result(result, target, h5ad_inputs)
    else:
        write_frame(getattr(result, _RESULT_ATTRIBUTES[name]), path, temporary_path=target)


class _LogProgressBar(tqdm.tqdm):
    """Prints each update as a complete line, since a log cannot erase a line with a carriage return."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # tqdm passes "" to erase the bar
            print(self, file=sys.stderr, flush=True)
        return False


@contextlib.contextmanager
def _show_progress() -> Iterator[ProgressCallback]:
    """Yields a callback that shows progress after 1 s on a terminal, or every 10 s in a log."""
    bar_type, delay, period = (tqdm.tqdm, 1, 0.1) if sys.stderr.isatty() else (_LogProgressBar, 10, 10)
    bar = bar_type(total=1, delay=delay, mininterval=period, miniters=0, leave=False, bar_format=_BAR_FORMAT)

    def update_bar(stage: str, fraction: float) -> None:
        bar.set_description_str(stage, refresh=False)
        bar.update(max(0, min(fraction, 1) - bar.n))

    with bar:
        yield update_bar
