"""The paper's Algorithm 1, as pure functions that work under `jit` and `vmap`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import lax

from points_jax.config import Config, validate_config
from points_jax.errors import InputError
from points_jax.neighbors.order import Neighbors
from points_jax.paper import graph
from points_jax.paper.objective import (
    compute_attribute_gradient,
    compute_residuals,
    compute_weight_gradient,
    objective,
    prepare_embeddings,
)
from points_jax.paper.state import Problem, Solution, State, Status
from points_jax.runtime.arrays import Array, PyTree
from points_jax.runtime.device_spec import DeviceSpec, call_with_auto_axes
from points_jax.stats import ridge

_DIVERGENCE_FACTOR = 1e3  # of the initial objective


def init(
    problem: Problem, config: Config, candidates: Neighbors | None = None, spec: DeviceSpec | None = None
) -> State:
    """Initializes W and F from a ridge fit, and S from the neighbors in U.

    Args:
      problem: the inputs.
      config: the settings.
      candidates: each node's nearest nodes in U, if they are already known.
      spec: the hardware to tune for. None is JAX's default device.

    Returns:
      The first iterate.

    Raises:
      InputError: a shape in `problem` or a concrete setting in `config` is invalid.

    >>> import points_jax as pj
    >>> embeddings = jnp.array([[0.0], [1.0], [3.0], [7.0]])
    >>> problem = pj.Problem(embeddings, 2 * embeddings, jnp.array([[True], [False], [True], [True]]))
    >>> pj.init(problem, pj.Config(neighbors=1)).neighbors.ravel().tolist()
    [1, 0, 1, 2]
    """
    _validate_inputs(problem, config)
    spec = spec or DeviceSpec.from_mesh()
    candidates = candidates or graph.find_candidates_on_host(problem, config, spec)
    return _init_state(problem, config, candidates, spec)


def step(problem: Problem, state: State, config: Config, spec: DeviceSpec | None = None) -> State:
    """Runs one iteration: updates W, updates F, resets the observed cells, and finds the best S.

    Without an optimizer the updates are W ← W − (2UᵀU)⁺ ∂J/∂W and F ← F − ∂J/∂F / 2(1 + αD), so the
    objective never increases. "inductive" is solved by `init`, and its step changes nothing.

    Args:
      problem: the inputs.
      state: from `init` or `step`.
      config: the settings.
      spec: the hardware to tune for. None is JAX's default device.

    Returns:
      The next iterate.

    Raises:
      InputError: a shape in `problem` or a concrete setting in `config` is invalid.
    """
    _validate_inputs(problem, config)
    return _run_step(problem, state, config, spec or DeviceSpec.from_mesh())


def solve(
    problem: Problem, config: Config, candidates: Neighbors | None = None, spec: DeviceSpec | None = None
) -> Solution:
    """Runs `step` from `init` until ‖ΔF‖ < tolerance · ‖F‖, or for `config.iterations` iterations.

    Args:
      problem: the inputs.
      config: the settings.
      candidates: each node's nearest nodes in U, if they are already known.
      spec: the hardware to tune for. None is JAX's default device.

    Returns:
      The last iterate, the objective's history and the status.

    Raises:
      InputError: a shape in `problem` or a concrete setting in `config` is invalid.
    """
    _validate_inputs(problem, config)
    spec = spec or DeviceSpec.from_mesh()
    candidates = candidates or graph.find_candidates_on_host(problem, config, spec)
    return _run_iterations(problem, config, candidates, spec)


def _validate_inputs(problem: Problem, config: Config) -> None:
    """Checks the shapes, and the settings that are not traced."""
    validate_config(config)
    try:
        chex.assert_rank([problem.embeddings, problem.attributes], 2)
        chex.assert_equal_shape_prefix([problem.embeddings, problem.attributes], 1)
        chex.assert_shape(problem.observed, (len(problem.attributes), {1, problem.attributes.shape[1]}))
        chex.assert_type(problem.observed, bool)
    except AssertionError as error:
        raise InputError(f"A Problem takes (n, d), (n, m) and a boolean (n, m) or (n, 1). {error}") from error


def _jit_in_float32[T](function: Callable[..., T]) -> Callable[..., T]:
    """Compiles `function` with full-precision matrix products, which accelerators would otherwise round."""

    @functools.wraps(function)
    def run_in_float32(*arguments: PyTree) -> T:
        with jax.default_matmul_precision("highest"):
            return call_with_auto_axes(function, *arguments)

    return jax.jit(run_in_float32)


@_jit_in_float32
def _init_state(problem: Problem, config: Config, candidates: Neighbors | None, spec: DeviceSpec) -> State:
    embeddings, observed_mask = prepare_embeddings(problem, config), problem.observed & problem.node_mask
    weights, intercept, _ = ridge.fit_ridge(embeddings, problem.attributes, observed_mask)
    attributes = jnp.where(observed_mask, problem.attributes, embeddings @ weights + intercept[None])
    if candidates is None:
        candidates = graph.find_candidates(problem, config, spec)
    elif config.method == "points":
        candidates = graph.recompute_distances(candidates, embeddings, spec)
    optimizer = config.optimizer
    optimizer_state = optimizer and (optimizer.init((weights, intercept)), optimizer.init(attributes))
    neighbors = candidates.indices[:, : config.neighbors]
    return State(weights, intercept, attributes, neighbors, candidates, optimizer_state)


class _Preconditioner(NamedTuple):
    """The pseudo-inverse of W's Hessian 2UᵀU, with the intercept eliminated."""

    inverse_hessian: Array
    mean: Array
    node_count: Array

    @classmethod
    def from_problem(cls, problem: Problem, config: Config) -> Self:
        embeddings, node_count = prepare_embeddings(problem, config), problem.node_mask.sum(dtype=jnp.float32)
        mean = embeddings.sum(0) / node_count
        centered = jnp.where(problem.node_mask, embeddings - mean[None], 0)
        eigenvalues, eigenvectors = jnp.linalg.eigh(centered.T @ centered, symmetrize_input=False)
        inverses = jnp.where(eigenvalues > 1e-6 * eigenvalues[-1], 0.5 / eigenvalues, 0)
        return cls(eigenvectors * inverses[None] @ eigenvectors.T, mean, node_count)

    def compute_newton_step(self, gradient: Array, intercept_gradient: Array) -> tuple[Array, Array]:
        """Returns the updates of W and the intercept that minimize J."""
        update = -self.inverse_hessian @ (gradient - self.mean[:, None] * intercept_gradient[None])
        return update, -intercept_gradient / (2 * self.node_count) - self.mean @ update


def _update_parameters(
    problem: Problem,
    state: State,
    config: Config,
    preconditioner: _Preconditioner,
    residuals: Array,
    spec: DeviceSpec,
) -> State:
    """Updates W and then F, and resets the observed cells. `residuals` are those of `state`."""
    optimizer, linear = config.optimizer, (state.weights, state.intercept)
    gradients = compute_weight_gradient(prepare_embeddings(problem, config), residuals)
    if optimizer:
        updates, linear_state = optimizer.update(gradients, state.optimizer[0], linear)
    else:
        updates = preconditioner.compute_newton_step(*gradients)
    state = dataclasses.replace(state, weights=linear[0] + updates[0], intercept=linear[1] + updates[1])

    gradient, curvature = compute_attribute_gradient(problem, state, config, spec)
    gradient = jnp.where(problem.observed, 0, gradient)
    if optimizer:
        update, attribute_state = optimizer.update(gradient, state.optimizer[1], state.attributes)
        state = dataclasses.replace(state, optimizer=(linear_state, attribute_state))
    else:
        update = -gradient / curvature
    observed_mask = problem.observed & problem.node_mask
    attributes = jnp.where(observed_mask, problem.attributes, state.attributes + update)
    return dataclasses.replace(state, attributes=attributes)


@_jit_in_float32
def _run_step(problem: Problem, state: State, config: Config, spec: DeviceSpec) -> State:
    if not (k := state.neighbors.shape[1]):
        return state
    preconditioner = _Preconditioner.from_problem(problem, config)
    residuals = compute_residuals(problem, state, config)
    state = _update_parameters(problem, state, config, preconditioner, residuals, spec)
    if config.method == "fixed":
        return state
    rows = prepare_embeddings(problem, config), state.attributes, problem.node_mask[:, 0], state.candidates
    best = spec.map_shards(graph.find_best_graph, *rows, config=config, k=k, spec=spec)
    return dataclasses.replace(state, neighbors=best.indices)


class _LoopState(NamedTuple):
    """The current solution, and the intermediate results that the next iteration reuses."""

    solution: Solution
    residuals: Array
    bounds: graph.Bounds | None


@_jit_in_float32
def _run_iterations(
    problem: Problem, config: Config, candidates: Neighbors | None, spec: DeviceSpec
) -> Solution:
    state = _init_state(problem, config, candidates, spec)
    history = jnp.full(config.iterations + 1, objective(problem, state, config, spec))
    if not (k := state.neighbors.shape[1]):
        return Solution(state, history, jnp.int32(0), jnp.int32(Status.CONVERGED))
    running = jnp.int32(Status.OUT_OF_ITERATIONS)
    preconditioner = _Preconditioner.from_problem(problem, config)
    iterate = functools.partial(_run_iteration, problem, config, preconditioner, spec)

    def iterate_if_running(_: jax.Array, loop: _LoopState) -> _LoopState:
        return lax.cond(loop.solution.status == running, iterate, lambda finished: finished, loop)

    bounds = graph.init_bounds(state.candidates, config, k, spec)
    residuals = compute_residuals(problem, state, config)
    start = _LoopState(Solution(state, history, jnp.int32(0), running), residuals, bounds)
    return lax.fori_loop(0, config.iterations, iterate_if_running, start).solution


def _run_iteration(
    problem: Problem, config: Config, preconditioner: _Preconditioner, spec: DeviceSpec, loop: _LoopState
) -> _LoopState:
    """Computes `step` with a pruned graph update, and records the objective and the status."""
    previous, bounds, node_mask = loop.solution, loop.bounds, problem.node_mask[:, 0]
    state = _update_parameters(problem, previous.state, config, preconditioner, loop.residuals, spec)
    residuals = compute_residuals(problem, state, config)
    step_norms, row_norms = (
        jnp.where(node_mask, jnp.linalg.norm(rows, axis=1), 0)
        for rows in (state.attributes - previous.state.attributes, state.attributes)
    )
    if config.method == "fixed":
        value = objective(problem, state, config, spec)
    else:
        rows = prepare_embeddings(problem, config), state.attributes, node_mask, state.candidates
        settings = {"config": config, "k": state.neighbors.shape[1], "spec": spec}
        if bounds is None:
            best = spec.map_shards(graph.find_best_graph, *rows, **settings)
        else:
            best, bounds = spec.map_shards(graph.update_pruned, *rows, step_norms, bounds, **settings)
        value = jnp.square(residuals).sum() + jnp.where(problem.node_mask, best.distances, 0).sum() / 2
        state = dataclasses.replace(state, neighbors=best.indices)
    has_converged = jnp.linalg.norm(step_norms) < config.tolerance * jnp.linalg.norm(row_norms)
    is_bounded = value <= _DIVERGENCE_FACTOR * previous.history[0] + 1e-6
    status = jnp.where(has_converged, jnp.int32(Status.CONVERGED), previous.status)
    status = jnp.where(is_bounded, status, jnp.int32(Status.DIVERGED))
    future_mask = jnp.arange(len(previous.history), dtype=jnp.int32) > previous.iterations
    history = jnp.where(future_mask, value, previous.history)
    return _LoopState(Solution(state, history, previous.iterations + 1, status), residuals, bounds)
