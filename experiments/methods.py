"""The method registry. To add one, decorate a function from a `Case` to a `Fusion` with `@method`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy import sparse
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import points_jax as pj

NEIGHBOR_COUNTS = (3, 5, 10, 20, 40, 80)
PROPAGATION_STEPS = 40


@dataclasses.dataclass(frozen=True, eq=False)
class EmbeddedNetwork:
    """A network without its labels. Only an oracle method may read `attributes` or `adjacency`."""

    embeddings: np.ndarray
    attributes: np.ndarray
    adjacency: sparse.csr_array


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """A method's input. `settings` holds the fields of `pj.Config` that differ from its defaults."""

    network: EmbeddedNetwork
    known_mask: np.ndarray
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def embeddings(self) -> np.ndarray:
        return self.network.embeddings

    @property
    def given(self) -> np.ndarray:
        """The observed attributes, (known_count, column_count)."""
        return self.network.attributes[self.known_mask]

    def completed(self, imputed: np.ndarray | float) -> np.ndarray:
        """Returns the attribute matrix with `imputed` in the rows outside `known_mask`."""
        attributes = self.network.attributes.copy()
        attributes[~self.known_mask] = imputed
        return attributes

    def run_fusion(self, method: str) -> pj.Result:
        config = pj.Config(**self.settings)
        return pj.fuse(self.embeddings, self.completed(np.nan), method=method, config=config)


@dataclasses.dataclass(frozen=True)
class Fusion:
    """The vectors to classify, and the completed attributes if the method predicts any."""

    fused: np.ndarray
    attributes: np.ndarray | None = None


type MethodFunction = Callable[[Case], Fusion]
type Origin = Literal["paper", "library", "baseline", "oracle"]


@dataclasses.dataclass(frozen=True)
class Method:
    title: str
    origin: Origin
    uses_rate: bool
    run: MethodFunction


METHODS: dict[str, Method] = {}


def method(
    title: str, origin: Origin = "baseline", uses_rate: bool = True
) -> Callable[[MethodFunction], MethodFunction]:
    """Registers a method under its function name, without any `run_` prefix.

    Args:
      title: the name in tables and figures.
      origin: the paper's comparison, the library's default, an added baseline, or an oracle.
      uses_rate: False if the method ignores which nodes are known, so that it runs once for each seed.
    """

    def register_method(run: MethodFunction) -> MethodFunction:
        METHODS[run.__name__.removeprefix("run_")] = Method(title, origin, uses_rate, run)
        return run

    return register_method


@method("Embeddings", "paper", uses_rate=False)
def run_embeddings(case: Case) -> Fusion:
    return Fusion(case.embeddings)


@method("Attributes", "paper")
def run_attributes(case: Case) -> Fusion:
    return Fusion(case.completed(0), case.completed(0))


@method("NaiveCombine", "paper")
def run_naive(case: Case) -> Fusion:
    return _concatenate_blocks(case.embeddings, case.completed(0))


@method("POINTS inductive", "paper")
def run_inductive(case: Case) -> Fusion:
    return _run_library_method(case, "inductive")


@method("POINTS", "paper")
def run_points(case: Case) -> Fusion:
    return _run_library_method(case, "points")


@method("POINTS light", "paper")
def run_light(case: Case) -> Fusion:
    return _run_library_method(case, "light")


@method("auto", "library")
def run_auto(case: Case) -> Fusion:
    return _run_library_method(case, "auto")


@method("POINTS, fixed graph")
def run_fixed(case: Case) -> Fusion:
    return _run_library_method(case, "fixed")


@method("Ridge")
def run_ridge(case: Case) -> Fusion:
    model = RidgeCV(alphas=np.logspace(-2, 3, 11)).fit(case.embeddings[case.known_mask], case.given)
    imputed = model.predict(case.embeddings[~case.known_mask])
    return _concatenate_blocks(case.embeddings, case.completed(imputed))


@method("Neighbor regression")
def run_knn(case: Case) -> Fusion:
    return _concatenate_blocks(case.embeddings, _impute_by_knn(case))


@method("Smoothed embeddings")
def run_smoothed(case: Case) -> Fusion:
    """Concatenates the k-NN imputation and embeddings that are smoothed without using the attributes."""
    return _concatenate_blocks(_smooth_embeddings(case.network), _impute_by_knn(case))


@method("Propagation (true links)", "oracle")
def run_propagation(case: Case) -> Fusion:
    """Runs feature propagation, X ← D^-½ A D^-½ X, with the known rows held fixed."""
    adjacency = case.network.adjacency
    scale = sparse.diags_array(np.maximum(adjacency.sum(axis=1), 1) ** -0.5)
    hidden_transition = sparse.csr_array(scale @ adjacency @ scale)[~case.known_mask]
    completed = case.completed(0)
    for _ in range(PROPAGATION_STEPS):
        completed[~case.known_mask] = hidden_transition @ completed
    return _concatenate_blocks(case.embeddings, completed)


@method("All attributes known", "oracle", uses_rate=False)
def run_all_known(case: Case) -> Fusion:
    return Fusion(np.hstack([case.embeddings, case.network.attributes]))


def _concatenate_blocks(embeddings: np.ndarray, completed: np.ndarray) -> Fusion:
    return Fusion(np.hstack([embeddings, completed]), completed)


def _run_library_method(case: Case, method: str) -> Fusion:
    result = case.run_fusion(method)
    return Fusion(np.asarray(result.fused), np.asarray(result.attributes))


@functools.lru_cache(maxsize=1)
def _impute_by_knn(case: Case) -> np.ndarray:
    """Imputes the mean of the k nearest known nodes, with k selected by leave-one-out error."""
    observed = case.given
    index = NearestNeighbors(n_neighbors=min(max(NEIGHBOR_COUNTS), len(observed) - 1))
    loo_neighbors = index.fit(case.embeddings[case.known_mask]).kneighbors(return_distance=False)

    def average_neighbors(neighbors: np.ndarray) -> np.ndarray:
        return functools.reduce(np.add, (observed[column] for column in neighbors.T)) / neighbors.shape[1]

    errors = [np.linalg.norm(average_neighbors(loo_neighbors[:, :k]) - observed) for k in NEIGHBOR_COUNTS]
    best_k = NEIGHBOR_COUNTS[np.argmin(errors)]
    _, neighbors = index.kneighbors(case.embeddings[~case.known_mask], min(best_k, len(observed)))
    return case.completed(average_neighbors(neighbors))


@functools.lru_cache(maxsize=1)
def _smooth_embeddings(network: EmbeddedNetwork) -> np.ndarray:
    """Takes two lazy random-walk steps on the symmetrized 10-NN graph of the embeddings."""
    graph = NearestNeighbors(n_neighbors=10).fit(network.embeddings).kneighbors_graph()
    transition = normalize(graph + graph.T, "l1")
    smoothed = network.embeddings
    for _ in range(2):
        smoothed = 0.25 * smoothed + 0.75 * (transition @ smoothed)
    return normalize(smoothed - smoothed.mean(axis=0))
