"""The settings of a run, and their validation."""

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from points_jax.errors import InputError
from points_jax.runtime.arrays import Array, pytree, static_field

if TYPE_CHECKING:
    import optax

METHODS = ("auto", "inductive", "fixed", "points", "light")
DISTANCES = ("euclidean", "cosine")


@pytree
class Config:
    """Settings. `alpha`, `beta` and `tolerance` are traced, so changing them compiles nothing.

    Method "auto" tunes its own weights and sizes, and reads only `distance`, `exact`, `seed` and `strength`.

    Attributes:
      alpha: α, the weight of the attributes' smoothness over the graph.
      beta: β, the weight of the embeddings in choosing the graph.
      tolerance: the solver stops once ‖ΔF‖ < tolerance · ‖F‖.
      neighbors: k, the number of edges of each node.
      candidates: k*, the number of nearest nodes by embedding from which "light" selects them.
      iterations: the maximum number of iterations.
      distance: "euclidean", or "cosine" to make the embeddings unit length on entry.
      optimizer: an optax optimizer to replace the preconditioned steps.
      method: one of `METHODS`. `init`, `step` and `solve` run "auto" as "points".
      exact: whether neighbors are exact; None chooses by size and device.
      seed: fixes the folds, samples and landmarks.
      strength: scales the smoothing and the attributes in the fused vectors of "auto". At 0 they
        are the embeddings. None is 1, or in a refit the previous model's value.
    """

    alpha: float | Array = 1.0
    beta: float | Array = 1.0
    tolerance: float | Array = 1e-3
    neighbors: int = static_field(5)
    candidates: int = static_field(100)
    iterations: int = static_field(20)
    distance: str = static_field("euclidean")
    optimizer: "optax.GradientTransformation | None" = static_field(None)
    method: str = static_field("auto")
    exact: bool | None = static_field(None)
    seed: int = static_field(0)
    strength: float | None = static_field(None)


DEFAULT_CONFIG = Config()


def validate_config(config: Config) -> None:
    """Raises an InputError that names the first invalid field of `config`. Traced fields are not checked."""
    for name, choices in (("method", METHODS), ("distance", DISTANCES), ("exact", (None, True, False))):
        validate_choice(getattr(config, name), name, choices)
    for name, minimum in (("neighbors", 1), ("candidates", 1), ("iterations", 0), ("seed", 0)):
        validate_integer(getattr(config, name), name, minimum)
    for name in ("alpha", "beta", "tolerance", *["strength"] * (config.strength is not None)):
        if not isinstance(value := getattr(config, name), jax.core.Tracer):
            scalar = np.asarray(value)  # bfloat16 has the kind "V"
            if scalar.ndim or scalar.dtype.kind not in "iufV" or not 0 <= scalar < np.inf:
                raise InputError(f"`{name}` must be a finite number of at least 0, not {value!r}.")


def validate_integer(value: object, name: str, minimum: int) -> None:
    """Raises InputError, naming the parameter `name`, unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")


def validate_choice(value: object, name: str, choices: Sequence[object]) -> None:
    """Raises InputError, naming the parameter `name`, unless `value` is one of `choices`."""
    if getattr(value, "ndim", 0) or value not in choices:
        raise InputError(f"`{name}` must be one of {choices}, not {value!r}.")
