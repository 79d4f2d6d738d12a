"""Fits the paper's methods to a dataset, cross-validates them on request, and predicts for new nodes."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from points_jax.config import Config
from points_jax.errors import DivergedError
from points_jax.method import Dataset, MethodOutput
from points_jax.neighbors import search
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.neighbors.order import Neighbors, make_empty_neighbors, merge_top_k
from points_jax.neighbors.search import Index
from points_jax.paper import graph, solver
from points_jax.paper.objective import apply_laplacian, predict_linear
from points_jax.paper.state import Problem, Status
from points_jax.runtime import progress, ring, threads
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats import imputation
from points_jax.stats.masked_matrix import MaskedMatrix

_FOLD_COUNT = 5
_SMALL_SAMPLE_SIZE = 256  # rows for the imputer, when only new nodes can have partly observed rows


@pytree
class PaperPredictor:
    """A fitted method. A new node selects its neighbors, and minimizes its own terms of J.

    Attributes:
      index: U.
      completed: F.
      known_mask: the nodes with any observed attribute.
      weights: W.
      intercept: added to UW.
      alpha: α.
      beta: β.
      imputer: conditions an estimate on the observed cells of its row.
      neighbor_count: k.
      candidate_count: the nearest nodes in U among which a new node selects its k neighbors.
    """

    index: Annotated[Index, StoredAs("/sources/embeddings/index")]
    completed: Annotated[RowSharded[Array], StoredAs("attributes/completed")]
    known_mask: Annotated[RowSharded[Array], StoredAs("attributes/known")]
    weights: Annotated[Array, StoredAs("paper/weights")]
    intercept: Annotated[Array, StoredAs("paper/intercept")]
    alpha: Annotated[Array, StoredAs("paper/alpha")]
    beta: Annotated[Array, StoredAs("paper/beta")]
    imputer: Annotated[imputation.Imputer, StoredAs("imputer")]
    neighbor_count: Annotated[int, StoredAs("paper/neighbors")] = static_field()
    candidate_count: Annotated[int, StoredAs("paper/candidates")] = static_field()

    def predict(
        self, backend: Backend, embeddings: Array, attributes: MaskedMatrix, self_indices: Array
    ) -> MethodOutput:
        return backend.map_rows(
            _predict_rows, embeddings, attributes, self_indices, predictor=self, spec=backend.spec
        )

    def find_influences(self, backend: Backend, embeddings: Array) -> WeightedEdges:
        return backend.map_rows(_find_influences, embeddings, predictor=self, spec=backend.spec)

    def get_embeddings(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        return np.asarray(backend.to_host(self.index.corpus.rows.points)[node_indices])

    def get_attributes(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        return np.asarray(backend.to_host(self.completed.rows)[node_indices])

    def get_known_indices(self, backend: Backend) -> np.ndarray:
        return np.flatnonzero(backend.to_host(self.known_mask.rows))

    @property
    def neighbor_weight(self) -> Array:
        """The weight of each neighbor in a new node's attributes."""
        return self.alpha / (1 + self.alpha * self.neighbor_count)

    def estimate_attributes(self, points: Array, neighbor_indices: Array) -> Array:
        """Computes (uW + α Σⱼ fⱼ) / (1 + αk), over each point's `neighbor_indices`."""
        linear = (points @ self.weights + self.intercept[None]) / (1 + self.alpha * self.neighbor_count)
        return linear + self.neighbor_weight * ring.gather_sum(self.completed, neighbor_indices)

    def score_candidates(self, points: Array, self_indices: Array, spec: DeviceSpec) -> Neighbors:
        """Computes the candidates' joint distances from the estimate that the nearest nodes in U give."""
        if not self.neighbor_count:
            return make_empty_neighbors(len(points), 0, get_namespace(points))
        candidates = search.query_index(points, self_indices, self.index, self.candidate_count, spec)
        estimates = self.estimate_attributes(points, candidates.indices[:, : self.neighbor_count])
        config = Config(self.alpha, self.beta)
        return graph.compute_joint_distances(estimates, candidates, self.completed, config, spec)

    def select_neighbors(self, candidates: Neighbors) -> Neighbors:
        return merge_top_k(self.neighbor_count, candidates) if self.neighbor_count else candidates


def _predict_rows(
    points: Array, attributes: MaskedMatrix, self_indices: Array, predictor: PaperPredictor, spec: DeviceSpec
) -> MethodOutput:
    neighbors = predictor.select_neighbors(predictor.score_candidates(points, self_indices, spec))
    estimates = predictor.estimate_attributes(points, neighbors.indices)
    return MethodOutput(*imputation.impute_missing(estimates, attributes, predictor.imputer))


def _find_influences(points: Array, predictor: PaperPredictor, spec: DeviceSpec) -> WeightedEdges:
    # An unknown neighbor's attributes derive from known nodes, so the nearest known ones replace it.
    xp = get_namespace(points)
    indices, distances = predictor.score_candidates(points, xp.full(len(points), -1, xp.int32), spec)
    distances = xp.where(ring.gather_rows(predictor.known_mask, indices), distances, xp.inf)
    known = predictor.select_neighbors(Neighbors(indices, distances))
    tie_breakers = 1 - 1e-6 * xp.arange(predictor.neighbor_count, dtype=xp.float32)  # nearest first
    weights = predictor.neighbor_weight * tie_breakers
    return WeightedEdges(known.indices, xp.where(xp.isinf(known.distances), 0, weights[None]))


class PaperFit(NamedTuple):
    """`held_out` has the out-of-fold estimate of each known row, or is None without cross-validation."""

    predictor: PaperPredictor
    outcome: MethodOutput
    history: np.ndarray
    recall: float | None
    held_out: Array | None


class _SolverOutput(NamedTuple):
    """`estimates` is F, except that observed cells have the value of an update without clamping."""

    estimates: Array
    weights: Array
    intercept: Array
    history: Array
    iterations: Array
    status: Array


def fit(backend: Backend, dataset: Dataset, config: Config, cross_validate: bool) -> PaperFit:
    """Runs one of the paper's methods.

    Args:
      backend: where the arrays are kept.
      dataset: the scaled and padded inputs.
      config: the settings. Its `method` is not "auto".
      cross_validate: whether to compute `held_out`.

    Returns:
      The predictor, the completed attributes and the record of the run.

    Raises:
      DivergedError: `config.optimizer` increased the objective.
    """
    embeddings, attributes = backend.shard_rows((dataset.embeddings, dataset.attributes))
    counts, node_count = dataset.counts.by_node, dataset.counts.node_count
    valid_mask = np.arange(len(embeddings)) < node_count
    problem = Problem(embeddings, attributes.values, attributes.mask, backend.shard_rows(valid_mask))
    count = graph.get_candidate_count(config, node_count)
    # The rows are already normalized, and settings that the solver does not read must not recompile it.
    alpha, beta, tolerance = (
        np.asarray(x, np.float32) for x in (config.alpha, config.beta, config.tolerance)
    )
    solver_config = dataclasses.replace(
        config, alpha=alpha, beta=beta, tolerance=tolerance, distance="euclidean", exact=None, seed=0
    )
    if count:
        progress.start_stage("finding neighbors", 0.15 if cross_validate else 0.5)
        exact = True if config.method == "points" else config.exact  # its bounds need the true candidates
        recall_k, seed = 2 * config.neighbors, config.seed
        with ThreadPoolExecutor(1) as background:
            precompile = threads.bind_default_device(_precompile_solver)
            background.submit(precompile, problem, solver_config, count, backend.spec)
            candidates, search_state = search.build_knn_graph(
                backend, embeddings, node_count, count, recall_k=recall_k, exact=exact, seed=seed
            )
    else:
        corpus = search.build_corpus(backend, embeddings, valid_mask)
        candidates, search_state = None, search.SearchState(Index(RowSharded(corpus)))
        solver_config = dataclasses.replace(solver_config, method="inductive")
    progress.start_stage("solving", 0.2 if cross_validate else 0.98)
    output = _solve_or_raise(backend, problem, solver_config, candidates)

    known_indices = np.random.default_rng(config.seed).permutation(np.flatnonzero(counts))
    sample = known_indices[: imputation.SAMPLE_SIZE if attributes.mask.shape[1] > 1 else _SMALL_SAMPLE_SIZE]
    imputer = imputation.fit_imputer(*backend.gather_to_host((output.estimates, attributes), sample))
    imputed = imputation.impute_all_rows(backend, output.estimates, attributes, imputer)
    k = min(config.neighbors, count)
    predictor = PaperPredictor(
        index=search_state.index,
        completed=RowSharded(imputed.values),
        known_mask=RowSharded(backend.shard_rows(pad_rows(counts > 0, len(embeddings)))),
        weights=output.weights,
        intercept=output.intercept,
        alpha=alpha,
        beta=beta,
        imputer=imputer,
        neighbor_count=k,
        candidate_count=k if config.method == "fixed" else count,
    )
    history, held_out = np.asarray(output.history)[: output.iterations + 1], None
    if cross_validate:
        held_out = _predict_out_of_fold(backend, problem, solver_config, candidates, known_indices)
    return PaperFit(predictor, MethodOutput(*imputed), history, search_state.recall, held_out)


@jax.jit
def run_solver(
    problem: Problem, config: Config, candidates: Neighbors | None, spec: DeviceSpec
) -> _SolverOutput:
    solution = solver.solve(problem, config, candidates, spec)
    state = solution.state
    unclamped = predict_linear(problem.embeddings, state)
    if state.neighbors.shape[1]:
        laplacian, degrees = apply_laplacian(problem, state, spec)
        unclamped += config.alpha * (degrees * state.attributes - laplacian)
        unclamped /= 1 + config.alpha * degrees
    estimates = jnp.where(problem.observed, unclamped, state.attributes)
    return _SolverOutput(
        estimates, state.weights, state.intercept, solution.history, solution.iterations, solution.status
    )


def _precompile_solver(problem: Problem, config: Config, candidate_count: int, spec: DeviceSpec) -> None:
    """Compiles `run_solver`, which mostly uses one core and so can overlap the search."""
    if isinstance(problem.embeddings, np.ndarray):
        shapes = (
            jax.ShapeDtypeStruct((len(problem.embeddings), candidate_count), dtype) for dtype in ("i4", "f4")
        )
        run_solver.lower(problem, config, Neighbors._make(shapes), spec).compile()


def _solve_or_raise(
    backend: Backend, problem: Problem, config: Config, candidates: Neighbors | None
) -> _SolverOutput:
    estimates, *other_fields = run_solver(problem, config, candidates, backend.spec)
    output = _SolverOutput(backend.shard_rows(estimates), *backend.to_host(other_fields))
    initial, final = output.history[0], output.history[-1]
    if output.status == Status.DIVERGED or (config.optimizer and final > 1.01 * initial + 1e-6):
        raise DivergedError(
            f"The run diverged: the objective went from {initial:.3g} to {final:.3g}. "
            "Lower the optimizer's learning rate, or leave `optimizer` unset."
        )
    return output


def _predict_out_of_fold(
    backend: Backend,
    problem: Problem,
    config: Config,
    candidates: Neighbors | None,
    known_indices: np.ndarray,
) -> Array:
    folds = np.full((len(problem.embeddings), 1), -1)
    folds[known_indices, 0] = np.arange(len(known_indices)) % _FOLD_COUNT
    predictions = problem.attributes
    for fold in range(_FOLD_COUNT):
        progress.start_stage("validating", 0.2 + 0.28 * (fold + 1) / _FOLD_COUNT)
        fold_mask = backend.shard_rows(folds == fold)
        training = dataclasses.replace(
            problem, observed=backend.map_elementwise(_clear_mask, problem.observed, fold_mask)
        )
        estimates = _solve_or_raise(backend, training, config, candidates).estimates
        predictions = backend.map_elementwise(_select_where, fold_mask, estimates, predictions)
    return predictions


def _clear_mask(mask: Array, cleared_mask: Array) -> Array:
    return mask & ~cleared_mask


def _select_where(mask: Array, if_true: Array, if_false: Array) -> Array:
    return get_namespace(mask).where(mask, if_true, if_false)
