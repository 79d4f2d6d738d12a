"""The learners that are stacked. Each module here with a `LEARNERS` tuple adds those to every new fit."""

import importlib
import pkgutil
from typing import Any

from points_jax.auto.base_learners.base import BaseLearner
from points_jax.errors import InputError


def find_learners() -> tuple[BaseLearner, ...]:
    """Returns the `LEARNERS` of all modules in this package."""
    modules = (importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__))
    return tuple(learner for module in modules for learner in getattr(module, "LEARNERS", ()))


def describe_learners(learners: tuple[BaseLearner, ...]) -> dict[str, Any]:
    """Converts `learners` to their entry in a model file's manifest."""
    return {learner.name: {"kind": learner.kind, "settings": learner.settings} for learner in learners}


def build_learners(entries: dict[str, Any]) -> tuple[BaseLearner, ...]:
    """Inverts `describe_learners`. Raises InputError for a kind that this release lacks."""
    classes = {learner.kind: type(learner) for learner in find_learners()}
    if unknown := {entry["kind"] for entry in entries.values()} - set(classes):
        raise InputError(
            f"The model has base learners of the unknown kinds {sorted(unknown)}. Upgrade points_jax."
        )
    return tuple(classes[entry["kind"]](name, **entry["settings"]) for name, entry in entries.items())
