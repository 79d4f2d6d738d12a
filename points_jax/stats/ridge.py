"""Ridge regression with an unpenalized intercept, and a penalty chosen by cross-validation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from points_jax.runtime import ops
from points_jax.runtime.arrays import Array, get_namespace
from points_jax.stats.solvers import solve_conjugate_gradients

# In units of the design's mean eigenvalue.
_PENALTIES = np.array([1e-5, 1e-3, 0.01, 0.04, 0.15, 0.5, 1.5, 5, 20, 100, 1e4], np.float32)
_FOLD_COUNT = 5
_CG_ITERATION_COUNT = 12
_POOLING_ROW_COUNT = 200  # with this many rows, a column's own errors count as much as the average column's

type _PenaltySelector = Callable[[Array], Array]


class RidgeFit(NamedTuple):
    """(d, m) `weights`, an (m,) `intercept`, and (n, m) `held_out` predictions, each without its own row."""

    weights: Array
    intercept: Array
    held_out: Array


def fit_ridge(design: Array, targets: Array, observed: Array, *, by_column: bool = False) -> RidgeFit:
    """Minimizes ‖XW + b − Y‖² + λ‖W‖² over the observed entries of Y.

    Args:
      design: X, (n, d).
      targets: Y, (n, m).
      observed: (n, m) or (n, 1) bool.
      by_column: whether each column of Y gets its own λ.
    """
    xp = get_namespace(design)
    row_mask = xp.any(observed, 1, keepdims=True)
    row_count = xp.maximum(row_mask.sum(dtype=xp.float32), 1)
    center = xp.where(row_mask, design, 0).sum(0) / row_count
    centered = xp.where(row_mask, design - center[None], 0)
    eigenvalues, axes = xp.linalg.eigh(centered.T @ centered)
    eigenvalues = xp.maximum(eigenvalues, 0)
    penalties = _PENALTIES * xp.maximum(eigenvalues.mean(), 1e-20)
    basis, targets = centered @ axes, xp.where(observed, targets, 0)

    def select_penalties(errors: Array) -> Array:
        """Returns the index of each column's penalty, from the (penalties, m) held-out errors."""
        # The largest penalty wins a tie, as when a column has no row to be scored on.
        errors = (errors + 1e-20) * (1 - 1e-6 * xp.arange(len(errors), dtype=xp.float32))[:, None]
        if not by_column:
            return xp.full(errors.shape[1], errors.sum(1).argmin())
        relative = errors / xp.maximum(errors[-1:], 1e-30)
        # Errors are pooled before they are compared: a rare class's own ratio can be any size.
        pooled = errors.sum(1, keepdims=True) / errors[-1].sum()
        return (relative + _POOLING_ROW_COUNT / row_count * pooled).argmin(0)

    def fit_by_row() -> RidgeFit:
        return _fit_leave_one_out(basis, eigenvalues, targets, row_mask, penalties, select_penalties)

    def fit_by_entry() -> RidgeFit:
        return _fit_k_fold(basis, eigenvalues, targets, observed, penalties, select_penalties)

    has_whole_rows = np.True_ if observed.shape[1] == 1 else (observed == row_mask).all()
    rotated = ops.cond(has_whole_rows, fit_by_row, fit_by_entry)
    weights = axes @ rotated.weights
    return RidgeFit(weights, rotated.intercept - center @ weights, rotated.held_out)


def fit_dense_ridge(design: np.ndarray, targets: np.ndarray) -> RidgeFit:
    """Runs `fit_ridge` in float32 on the host, for (n, m) `targets` that are all observed."""
    design, targets = (part.astype(np.float32, copy=False) for part in (design, targets))
    return fit_ridge(design, targets, np.ones((len(design), 1), bool))


def _fit_leave_one_out(
    basis: Array,
    eigenvalues: Array,
    targets: Array,
    row_mask: Array,
    penalties: Array,
    select: _PenaltySelector,
) -> RidgeFit:
    """Uses the closed form: a row's held-out residual is its residual over one minus its leverage."""
    xp = get_namespace(basis)
    row_count = xp.maximum(row_mask.sum(dtype=xp.float32), 1)
    mean = targets.sum(0) / row_count
    centered = xp.where(row_mask, targets - mean[None], 0)
    projected = basis.T @ centered
    filters = 1 / (eigenvalues[:, None] + penalties[None])
    slack = xp.maximum(1 - 1 / row_count - xp.square(basis) @ filters, 1e-6)

    def compute_residuals(filters: Array, slack: Array) -> Array:
        return (centered - basis @ (filters * projected)) / slack

    errors = ops.map_sequentially(
        lambda *pair: xp.square(compute_residuals(*pair)).sum(0), filters.T[..., None], slack.T[..., None]
    )
    # Where the fit nearly interpolates a row, rounding dominates that row's formula.
    is_unstable = (slack.min(0) < 1e-3) & (penalties < penalties[-1])
    best = select(xp.where(is_unstable[:, None], xp.inf, errors))
    held_out = targets - compute_residuals(filters[:, best], slack[:, best])
    return RidgeFit(filters[:, best] * projected, mean, held_out)


def _fit_k_fold(
    basis: Array,
    eigenvalues: Array,
    targets: Array,
    observed: Array,
    penalties: Array,
    select: _PenaltySelector,
) -> RidgeFit:
    """Solves all columns at once by conjugate gradients, since each has its own observed rows."""
    xp, row_mask = get_namespace(basis), observed.any(1, keepdims=True)
    row_count = row_mask.sum(dtype=xp.float32)
    folds = xp.cumsum(row_mask, axis=0, dtype=xp.int32) % _FOLD_COUNT

    def fit_without(fold: Array | int, penalty: Array) -> RidgeFit:
        mask = (observed & (folds != fold)).astype(np.float32)
        counts = xp.maximum(mask.sum(0, keepdims=True), 1)

        def compute_means(values: Array) -> Array:
            return (mask * values).sum(0, keepdims=True) / counts

        def project_centered(values: Array) -> Array:
            return basis.T @ (mask * (values - compute_means(values)))

        weights = solve_conjugate_gradients(
            lambda weights: project_centered(basis @ weights) + penalty * weights,
            project_centered(targets),
            eigenvalues[:, None] * counts / row_count + penalty,
            _CG_ITERATION_COUNT,
        )
        intercept = compute_means(targets - basis @ weights)
        return RidgeFit(weights, intercept[0], basis @ weights + intercept)

    def compute_errors(penalty: Array) -> Array:
        residuals = fit_without(0, penalty).held_out - targets
        return xp.where(observed & (folds == 0), xp.square(residuals), 0).sum(0)

    penalty = penalties[select(ops.map_sequentially(compute_errors, penalties))][None]

    def fit_fold(fold: Array | int, previous: RidgeFit) -> RidgeFit:
        fitted = fit_without(fold, penalty)
        return fitted._replace(held_out=xp.where(folds == fold, fitted.held_out, previous.held_out))

    # No row is in fold `_FOLD_COUNT`, so the last iteration fits all of them.
    initial = RidgeFit(xp.zeros((basis.shape[1], targets.shape[1]), targets.dtype), targets[0], targets)
    return ops.fori_loop(_FOLD_COUNT + 1, fit_fold, initial)
