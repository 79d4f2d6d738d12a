"""The table of methods, the validation of their settings, and their memory and time limits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from points_jax.api.validation import Shape
from points_jax.auto import pipeline, training
from points_jax.config import DEFAULT_CONFIG, METHODS, Config, validate_choice, validate_config
from points_jax.errors import InputError, TooLargeError
from points_jax.method import Dataset, MethodFit
from points_jax.paper import fit as paper
from points_jax.paper import graph
from points_jax.runtime import resources
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.selection import select_backend

type _DatasetBuilder = Callable[[], Dataset]

_OVERHEAD_BYTES = 1 << 29  # compiled programs, samples and blocks in flight
_CORE_FLOPS = 4e10
_ACCELERATOR_FLOPS = 2e13
_MAX_SECONDS = 2 * 3600
_FEWER_NODES_REMEDY = "fit on fewer nodes and `predict` the rest"


class Method(NamedTuple):
    """What the array interface needs from a method.

    Attributes:
      fit: takes the backend, a function that builds the dataset, the config, and whether to validate.
      estimate_memory: takes the node, dimension and column counts and the config, and returns the peak bytes.
      learns_fusion: whether it chooses its own scalings and fused space, and blends sources. Otherwise it
        keeps the proportions of the user's units, and concatenates embeddings and attributes.
      is_quadratic: whether it compares all pairs of nodes in each iteration.
    """

    fit: Callable[[Backend, _DatasetBuilder, Config, bool], MethodFit]
    estimate_memory: Callable[[int, int, int, Config], int]
    learns_fusion: bool = False
    is_quadratic: bool = False


def _fit_auto(backend: Backend, build_dataset: _DatasetBuilder, config: Config, validate: bool) -> MethodFit:
    """Fits the default method, which always validates."""
    return pipeline.fit_auto(backend, build_dataset(), config)


def _fit_paper(backend: Backend, build_dataset: _DatasetBuilder, config: Config, validate: bool) -> MethodFit:
    """Fits one of the paper's methods. The default method supplies its baselines and error features."""
    dataset = build_dataset()
    predictor, output, history, recall, held_out = paper.fit(backend, dataset, config, validate)
    if held_out is None:
        return MethodFit(predictor, output, None, recall, history)
    dataset = build_dataset() if backend.is_host else dataset  # a fit on the host may overwrite its dataset
    baseline = pipeline.fit_auto(backend, dataset, config, with_fusion=False)
    diagnostics = baseline.output.diagnostics and baseline.output.diagnostics._replace(estimates=held_out)
    output = output._replace(diagnostics=diagnostics)
    return MethodFit(predictor, output, baseline.validation, recall, history)


def _estimate_auto_memory(node_count: int, width: int, column_count: int, config: Config) -> int:
    floats = 3.2 * width + 4.3 * column_count + 2 * min(column_count, 256) + min(column_count, 64) + 260
    held_out_rows = 2 * min(node_count, training.MAX_TRAINING_SIZE) + 70 * min(node_count, 1024)
    return int(4 * (node_count * floats + held_out_rows * column_count))


def _estimate_paper_memory(node_count: int, width: int, column_count: int, config: Config) -> int:
    candidate_count = graph.get_candidate_count(config, node_count)
    return 4 * node_count * (4 * width + 9 * column_count + 11 * candidate_count)


METHODS_BY_NAME = {
    "auto": Method(_fit_auto, _estimate_auto_memory, learns_fusion=True),
    "inductive": Method(_fit_paper, _estimate_paper_memory),
    "fixed": Method(_fit_paper, _estimate_paper_memory),
    "points": Method(_fit_paper, _estimate_paper_memory, is_quadratic=True),
    "light": Method(_fit_paper, _estimate_paper_memory),
}


def get_method(name: str) -> Method:
    """Returns the method of that `name`, or raises InputError."""
    validate_choice(name, "method", METHODS)
    return METHODS_BY_NAME[name]


def validate_method_config(config: Config) -> None:
    """Raises an InputError if a field of `config` is invalid, or is set for a method that ignores it."""
    validate_config(config)
    if config.strength is not None and not get_method(config.method).learns_fusion:
        raise InputError(f"`strength` is for the default method: `{config.method}` only concatenates.")


def check_size(
    nodes: int,
    dimensions: int,
    columns: int,
    method: str | None = None,
    config: Config = DEFAULT_CONFIG,
    *,
    mesh: Mesh | None = None,
) -> None:
    """Checks that `fuse` could do a job of this size here.

    Args:
      nodes, dimensions: the shape of the embeddings.
      columns: the width of the attributes.
      method, config, mesh: as for `fuse`.

    Raises:
      TooLargeError: with the estimated memory or time, and a remedy.
    """
    config = dataclasses.replace(config, method=method or config.method)
    validate_size(columns, config, select_backend(mesh=mesh).spec, [(nodes, dimensions)])


def validate_size(column_count: int, config: Config, spec: DeviceSpec, shapes: Sequence[Shape]) -> None:
    """Raises TooLargeError if sources of these `shapes` exceed the memory of `spec`, or the time limit."""
    method = get_method(config.method)
    node_count, width = map(max, zip(*shapes, strict=True))
    if method.is_quadratic:
        cpu_flops = _CORE_FLOPS * resources.count_cores() * jax.process_count()
        flops = cpu_flops if spec.is_cpu else _ACCELERATOR_FLOPS * spec.device_count
        # The first search, and about two more scans for the rows that the bounds do not prune.
        seconds = node_count**2 * (5 * width + 4 * column_count) / flops
        if seconds > _MAX_SECONDS:
            raise TooLargeError(
                f"Method `{config.method}` compares all pairs of {node_count:,} nodes, which would take "
                f"about {seconds / 3600:,.0f} hours here. Use `light`, which scores alike, or the default."
            )
    byte_count = method.estimate_memory(node_count, width, column_count, config) + _OVERHEAD_BYTES
    columns, remedy = "even one column", "You could"
    if column_count > 1:
        columns = f"{column_count:,} columns"
        remedy = "Use fewer columns (an SVD to a few hundred loses little). Or"
    hardware = "more or larger machines" if spec.mesh else "a larger machine or a mesh"
    job = f"Fusing {node_count:,} nodes of {width:,} dimensions with {columns}"
    validate_memory(byte_count, spec, job, f"{remedy} {_FEWER_NODES_REMEDY}, or use {hardware}.")
    if len(shapes) > 1:  # each source also has a fit of its own
        byte_count += sum(_estimate_auto_memory(shape[0], shape[1], column_count, config) for shape in shapes)
        job = f"Fusing {len(shapes)} sources of up to {node_count:,} nodes"
        validate_memory(byte_count, spec, job, f"Use fewer sources, or {_FEWER_NODES_REMEDY}.")


def validate_memory(byte_count: int, spec: DeviceSpec, job: str, remedy: str) -> None:
    """Raises a TooLargeError that states `job` and `remedy`, if `spec` has less than `byte_count` free."""
    available = resources.get_available_memory() * jax.process_count()
    if not spec.is_cpu:
        available = min(available, spec.memory_bytes * spec.device_count)
    if byte_count > available:
        raise TooLargeError(
            f"{job} needs about {byte_count / 2**30:,.1f} GiB of memory, "
            f"but {available / 2**30:,.1f} GiB is free. {remedy}"
        )
