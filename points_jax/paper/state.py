"""The pytrees that the solver reads and writes."""

import enum

import jax.numpy as jnp

from points_jax.neighbors.order import Neighbors
from points_jax.runtime.arrays import Array, PyTree, pytree


@pytree
class Problem:
    """The inputs, used as they are: center both blocks and scale them alike, as `fuse` does.

    Attributes:
      embeddings: U, (n, d).
      attributes: A, (n, m). Cells that are not observed may have any value, even NaN.
      observed: which cells are observed, (n, m); or (n, 1) for whole rows, which is faster.
      valid: which rows are nodes rather than padding, (n,); None for all.
    """

    embeddings: Array
    attributes: Array
    observed: Array
    valid: Array | None = None

    @property
    def node_mask(self) -> Array:
        """`valid` as an (n, 1) mask."""
        return jnp.ones((len(self.embeddings), 1), bool) if self.valid is None else self.valid[:, None]


@pytree
class State:
    """One iterate.

    Attributes:
      weights: W, (d, m).
      intercept: added to UW, (m,).
      attributes: F, (n, m), equal to A where that is observed.
      neighbors: S, as each node's k neighbors, (n, k).
      candidates: each node's nearest nodes in U, which never change.
      optimizer: the optax state, if there is an optimizer.
    """

    weights: Array
    intercept: Array
    attributes: Array
    neighbors: Array
    candidates: Neighbors
    optimizer: PyTree = None


class Status(enum.IntEnum):
    """Why the solver stopped."""

    CONVERGED = 0
    OUT_OF_ITERATIONS = 1
    DIVERGED = 2


@pytree
class Solution:
    """The last state, and the record of the run.

    Attributes:
      history: the objective at the start and after each iteration; the last value fills the rest.
      iterations: the number of iterations that ran.
      status: a `Status`, as an integer array.
    """

    state: State
    history: Array
    iterations: Array
    status: Array
