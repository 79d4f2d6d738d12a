"""Imputes node attributes from embeddings, and fuses both into better embeddings.

Names are imported on first use, so that the command can answer `--help` without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from points_jax.anndata import fuse_anndata as fuse_anndata
    from points_jax.api.alignment import Alignment as Alignment
    from points_jax.api.alignment import align as align
    from points_jax.api.fuse import fuse as fuse
    from points_jax.api.methods import check_size as check_size
    from points_jax.api.model import Model as Model
    from points_jax.api.model import Result as Result
    from points_jax.api.model import Section as Section
    from points_jax.api.model_file import load as load
    from points_jax.api.model_file import save as save
    from points_jax.api.nearest import nearest_neighbors as nearest_neighbors
    from points_jax.config import METHODS as METHODS
    from points_jax.config import Config as Config
    from points_jax.diagnostics.report import Report as Report
    from points_jax.errors import DivergedError as DivergedError
    from points_jax.errors import InputError as InputError
    from points_jax.errors import TooLargeError as TooLargeError
    from points_jax.paper.objective import objective as objective
    from points_jax.paper.solver import init as init
    from points_jax.paper.solver import solve as solve
    from points_jax.paper.solver import step as step
    from points_jax.paper.state import Problem as Problem
    from points_jax.paper.state import Solution as Solution
    from points_jax.paper.state import State as State
    from points_jax.paper.state import Status as Status
    from points_jax.tables import fuse_tables as fuse_tables
    from points_jax.tables import predict_tables as predict_tables
    from points_jax.tables.review.first_rows import suggest_rows as suggest_rows
    from points_jax.text.embedder import embed_texts as embed_texts

_EXPORTS = {
    "anndata": ("fuse_anndata",),
    "api.alignment": ("Alignment", "align"),
    "api.fuse": ("fuse",),
    "api.methods": ("check_size",),
    "api.model": ("Model", "Result", "Section"),
    "api.model_file": ("load", "save"),
    "api.nearest": ("nearest_neighbors",),
    "config": ("METHODS", "Config"),
    "diagnostics.report": ("Report",),
    "errors": ("DivergedError", "InputError", "TooLargeError"),
    "paper.objective": ("objective",),
    "paper.solver": ("init", "solve", "step"),
    "paper.state": ("Problem", "Solution", "State", "Status"),
    "tables": ("fuse_tables", "predict_tables"),
    "tables.review.first_rows": ("suggest_rows",),
    "text.embedder": ("embed_texts",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
