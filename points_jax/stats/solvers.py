"""Solvers for many small linear systems and least-squares problems at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime import ops
from points_jax.runtime.arrays import Array, get_namespace

_MAX_PIVOT_STEPS, _BLOCK_PIVOT_STEPS = 200, 8


def solve_conjugate_gradients(
    apply_matrix: Callable[[Array], Array], rhs: Array, diagonal: Array, iteration_count: int
) -> Array:
    """Solves one positive definite system for each column of `rhs`, preconditioned by its `diagonal`."""
    xp = get_namespace(rhs)

    def safe_divide(numerator: Array, denominator: Array) -> Array:
        return xp.where(denominator > 1e-30, numerator / denominator, 0)

    def dot_columns(left: Array, right: Array) -> Array:
        return (left * right).sum(0, keepdims=True)

    def run_iteration(_: Array | int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        solution, residual, direction = carry
        product, squared_norm = apply_matrix(direction), dot_columns(residual, residual / diagonal)
        step = safe_divide(squared_norm, dot_columns(direction, product))
        residual = residual - step * product
        momentum = safe_divide(dot_columns(residual, residual / diagonal), squared_norm)
        return solution + step * direction, residual, residual / diagonal + momentum * direction

    return ops.fori_loop(iteration_count, run_iteration, (xp.zeros_like(rhs), rhs, rhs / diagonal))[0]


def solve_batched(matrices: Array, rhs: Array) -> Array:
    """Solves (b, k, k) positive definite systems for `rhs` of shape (b, k) or (b, k, r).

    Compiled, it eliminates across the whole batch: XLA's LAPACK can deadlock on batches from two threads.
    """
    size = rhs.shape[1]
    if isinstance(matrices, np.ndarray):
        return np.linalg.solve(matrices, rhs.reshape(len(rhs), size, -1)).reshape(rhs.shape)
    if len(rhs) == 1:
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrices[0]), rhs[0])[None]
    system = jnp.concatenate([matrices, rhs.reshape(len(rhs), size, -1)], axis=2).transpose(1, 2, 0)

    def eliminate_column(pivot: jax.Array, system: jax.Array) -> jax.Array:
        row, column = lax.optimization_barrier((system[pivot] / system[pivot, pivot][None], system[:, pivot]))
        return (system - column[:, None] * row[None]).at[pivot].set(row)

    return lax.fori_loop(0, size, eliminate_column, system)[:, size:].transpose(2, 0, 1).reshape(rhs.shape)


def solve_nnls(gram: np.ndarray, rhs: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Minimizes wᵀ(gram + penalty · I)w − 2·rhsᵀw over w ≥ 0, by block principal pivoting.

    SciPy's solver takes one problem at a time, and here there may be thousands.

    Args:
      gram: (..., k, k).
      rhs: (..., k), the shape of the result.
      penalty: (...).
    """
    identity = np.eye(rhs.shape[-1])
    jitter = 1e-6 * np.diagonal(gram, axis1=-2, axis2=-1)[..., None] * identity
    gram = gram + jitter + (penalty[..., None, None] + 1e-20) * identity
    is_free = np.ones(rhs.shape, bool)
    for step in range(_MAX_PIVOT_STEPS):
        system = np.where(is_free[..., None] & is_free[..., None, :], gram, identity)
        weights = np.linalg.solve(system, (rhs * is_free)[..., None])[..., 0]
        negative_gradient = rhs - (gram @ weights[..., None])[..., 0]
        is_violated = np.where(is_free, weights < 0, negative_gradient > 1e-9 * np.abs(rhs))
        if not is_violated.any():
            break
        # Swapping all violations at once is fast but can cycle; swapping only the first cannot.
        is_free ^= is_violated if step < _BLOCK_PIVOT_STEPS else is_violated & (is_violated.cumsum(-1) == 1)
    return np.maximum(weights, 0)
