"""The paper's objective and its gradients."""

import jax.numpy as jnp
from jax import lax

from points_jax.config import Config
from points_jax.neighbors.distances import compute_edge_distances
from points_jax.paper.state import Problem, State
from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, RowSharded
from points_jax.runtime.device_spec import DeviceSpec, call_with_auto_axes


def prepare_embeddings(problem: Problem, config: Config) -> Array:
    """Returns U with zeros for padding, and with unit-norm rows for the cosine distance."""
    embeddings = jnp.where(problem.node_mask, problem.embeddings, 0)
    if config.distance == "euclidean":
        return embeddings
    squared_norms = jnp.square(embeddings).sum(1, keepdims=True)
    return embeddings * lax.rsqrt(jnp.where(squared_norms > 0, squared_norms, 1))


def predict_linear(embeddings: Array, state: State) -> Array:
    """Computes UW plus the intercept."""
    return jnp.matmul(embeddings, state.weights, precision="highest") + state.intercept[None]


def compute_residuals(problem: Problem, state: State, config: Config) -> Array:
    """Computes the (n, m) residuals UW − F, with zeros in the cells that `config.method` does not fit."""
    fitted_mask = problem.node_mask & problem.observed if config.method == "inductive" else problem.node_mask
    return jnp.where(
        fitted_mask, predict_linear(prepare_embeddings(problem, config), state) - state.attributes, 0
    )


def objective(problem: Problem, state: State, config: Config, spec: DeviceSpec | None = None) -> Array:
    """Computes J = ‖UW − F‖² + (α/2) Σᵢⱼ Sᵢⱼ‖fᵢ − fⱼ‖² + (β/2) Σᵢⱼ Sᵢⱼ‖uᵢ − uⱼ‖².

    For "inductive" it is the first term alone, over the observed cells.

    Args:
      problem: U and the masks.
      state: W, F and S.
      config: α, β, the method and the distance.
      spec: the hardware to tune for. None is JAX's default device.

    Returns:
      A scalar, differentiable in `state.weights`, `state.intercept` and `state.attributes`.
    """
    return call_with_auto_axes(_compute_objective, problem, state, config, spec or DeviceSpec.from_mesh())


def _compute_objective(problem: Problem, state: State, config: Config, spec: DeviceSpec) -> Array:
    value = jnp.square(compute_residuals(problem, state, config)).sum()
    if config.method == "inductive":
        return value
    for weight, rows in (
        (config.alpha, state.attributes),
        (config.beta, prepare_embeddings(problem, config)),
    ):
        distances = spec.map_shards(
            compute_edge_distances, rows, state.neighbors, table=RowSharded(rows), spec=spec
        )
        value += weight / 2 * jnp.where(problem.node_mask, distances, 0).sum()
    return value


def apply_laplacian(problem: Problem, state: State, spec: DeviceSpec) -> tuple[Array, Array]:
    """Computes LF and the (n, 1) diagonal of D, where L = D − (S + Sᵀ)/2."""

    def apply_to_shard(attributes: Array, neighbors: Array, node_mask: Array) -> tuple[Array, Array]:
        ones, destinations = node_mask.astype(attributes.dtype), jnp.where(node_mask, neighbors, -1)
        degrees = (ones * neighbors.shape[1] + ring.scatter_sum(ones, destinations)) / 2
        sums = ones * ring.gather_sum(RowSharded(attributes), neighbors) + ring.scatter_sum(
            attributes, destinations
        )
        return degrees * attributes - sums / 2, degrees

    return spec.map_shards(apply_to_shard, state.attributes, state.neighbors, problem.node_mask)


def compute_weight_gradient(embeddings: Array, residuals: Array) -> tuple[Array, Array]:
    """Computes ∂J/∂W = 2Uᵀ(UW − F), (d, m), and the intercept's gradient, (m,), from `compute_residuals`."""
    return 2 * jnp.matmul(embeddings.T, residuals, precision="highest"), 2 * residuals.sum(0)


def compute_attribute_gradient(
    problem: Problem, state: State, config: Config, spec: DeviceSpec
) -> tuple[Array, Array]:
    """Computes ∂J/∂F = 2(F − UW) + 2αLF, (n, m), and its Hessian's diagonal 2(1 + αD), (n, 1)."""
    laplacian, degrees = apply_laplacian(problem, state, spec)
    return 2 * (config.alpha * laplacian - compute_residuals(problem, state, config)), 2 * (
        1 + config.alpha * degrees
    )
