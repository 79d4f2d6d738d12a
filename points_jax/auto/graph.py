"""Stage 2: the weighted k-NN graph of the embeddings, and the points smoothed over it."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from points_jax.auto.preprocessing import NodeBatch
from points_jax.config import Config
from points_jax.method import Dataset
from points_jax.neighbors import diffusion, search
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import progress, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats.knn_regression import compute_kriging_weights

IDENTICAL_DISTANCE = 1e-10  # squared; points that are so near differ only by rounding
_SMOOTHING_STEP_COUNT = 2
_MAX_COPY_RATIO = 0.1  # of a copy's squared distance to that of the last neighbor
_MAX_COPY_VOLUME_RATIO = 1e-3  # which is the lower limit in few dimensions, where near pairs occur by chance

type Views = dict[str, Array]


@pytree
class Smoothing:
    """A lazy random walk, with the (n, r) `table` of the fitted nodes' points after its earlier steps."""

    table: Annotated[RowSharded[Array], StoredAs("smoothed")]
    self_loop_weight: Annotated[float, StoredAs("laziness")] = static_field(0.25)

    def apply_step(self, rows: Array, edges: WeightedEdges) -> Array:
        """Averages `rows` with the table's rows at the ends of their `edges`."""
        return diffusion.smooth_rows(rows, edges, self.table, self.self_loop_weight)


@pytree
class GraphParams:
    """Edges have kriging weights, with that `decay` and `nugget`, so that redundant neighbors drop out.

    If it `skips_identical` points, a node has the same edges whether or not it was in the fit.
    """

    index: Annotated[search.Index, StoredAs("index")]
    smoothing: Annotated[Smoothing, StoredAs()]
    neighbor_count: Annotated[int, StoredAs("graph/neighbors")] = static_field(16)
    decay: Annotated[float, StoredAs("graph/decay")] = static_field(1.0)
    nugget: Annotated[float, StoredAs("graph/nugget")] = static_field(0.1)
    skips_identical: Annotated[bool, StoredAs("graph/skips_identical")] = static_field(False)

    @property
    def points(self) -> RowSharded[Array]:
        return RowSharded(self.index.corpus.rows.points)


class Neighborhood(NamedTuple):
    """The links from n nodes to the fitted ones.

    Attributes:
      distances: (n, k), squared, along the `edges`.
      copy_radii: (n,), the squared distance within which another node is a copy.
      is_fitted: (n,) bool, whether a fitted node has the same embedding.
    """

    edges: WeightedEdges
    distances: Array
    copy_radii: Array
    is_fitted: Array

    @property
    def neighbors(self) -> Neighbors:
        return Neighbors(self.edges.indices, self.distances)


class GraphFit(NamedTuple):
    """The graph's parameters, all fitted nodes with their edges, and the search that later ones can reuse.

    `distances` and `copy_radii` are as in `Neighborhood`.
    """

    params: GraphParams
    nodes: NodeBatch
    edges: WeightedEdges
    distances: Array
    copy_radii: Array
    search_state: search.SearchState


class NodeSample(NamedTuple):
    """Some fitted nodes, on the host, with their edges and `compute_views`."""

    nodes: NodeBatch
    edges: WeightedEdges
    views: Views


def fit_graph(backend: Backend, nodes: NodeBatch, data: Dataset, config: Config) -> GraphFit:
    """Finds and weighs the edges of all `nodes`, and smooths their points over them."""
    progress.start_stage("finding neighbors", 0.2)
    k = GraphParams.neighbor_count
    neighbors, state = search.build_knn_graph(
        backend, nodes.points, data.counts.node_count, k, exact=config.exact, seed=config.seed
    )
    progress.start_stage("smoothing", 0.27)
    options = _get_smoothing_options(backend, nodes)
    edges, copy_radii, table = backend.map_rows(
        _start_graph, nodes, neighbors, table=RowSharded(nodes.points), block_size=options["block_size"]
    )
    for _ in range(_SMOOTHING_STEP_COUNT):
        smoothing = Smoothing(RowSharded(table))
        table = backend.map_rows(_smooth_points, nodes, edges, smoothing=smoothing, **options)
    params = GraphParams(state.index, Smoothing(RowSharded(table)), skips_identical=True)
    return GraphFit(params, nodes, edges, neighbors.distances, copy_radii, state)


def find_neighborhood(params: GraphParams, nodes: NodeBatch, spec: DeviceSpec) -> Neighborhood:
    """Links a block of `nodes` to the fitted nodes."""
    xp, k, skips_identical = get_namespace(nodes.points), params.neighbor_count, params.skips_identical
    neighbors = search.query_index(nodes.points, nodes.self_indices, params.index, k + skips_identical, spec)
    is_fitted = neighbors.distances[:, 0] <= IDENTICAL_DISTANCE
    if skips_identical:  # a fitted node that is passed again finds itself first
        has_self = (is_fitted & (nodes.self_indices < 0))[:, None]
        neighbors = Neighbors._make(xp.where(has_self, part[:, 1:], part[:, :k]) for part in neighbors)
    edges, radii = _weigh_edges(
        nodes.points, neighbors, params.points, params.decay, params.nugget, skips_identical
    )
    return Neighborhood(edges, neighbors.distances, radii, is_fitted)


def sample_nodes(backend: Backend, graph: GraphFit, indices: np.ndarray) -> NodeSample:
    """Gathers the fitted nodes at `indices` to the host."""
    options = _get_smoothing_options(backend, graph.nodes)
    (nodes, edges), smoothed = backend.map_sample(
        _smooth_points, graph.nodes, graph.edges, indices=indices, smoothing=graph.params.smoothing, **options
    )
    return NodeSample(nodes, edges, _name_views(nodes, smoothed))


def sample_neighbors(backend: Backend, graph: GraphFit, indices: np.ndarray) -> Neighbors:
    """Gathers the neighbors of the fitted nodes at `indices` to the host."""
    return Neighbors(*backend.gather_to_host((graph.edges.indices, graph.distances), indices))


def compute_views(params: GraphParams, nodes: NodeBatch, edges: WeightedEdges) -> Views:
    """Returns the (n, r) inputs that a regression may use: "embeddings", "points" and "smoothed"."""
    return _name_views(nodes, _smooth_points(nodes, edges, params.smoothing))


def compute_neighbor_weights(
    points: Array, neighbors: Neighbors, table: RowSharded[Array], decay: float, nugget: Array | float
) -> Array:
    """Returns the (n, k) kriging weights of the `neighbors` of `points`, which are rows of `table`."""
    offsets = ring.gather_rows(table, neighbors.indices)
    offsets -= points[:, None]
    return compute_kriging_weights(offsets, neighbors.distances, decay, nugget)


def _keep_all(rows: Array) -> Array:
    return rows


def _get_smoothing_options(backend: Backend, nodes: NodeBatch) -> dict[str, Any]:
    """Returns the arguments with which all nodes and samples of them share one program."""
    block_size = backend.spec.get_block_size(GraphParams.neighbor_count * nodes.points.shape[1])
    return {"block_size": block_size, "keep": _keep_all}


def _name_views(nodes: NodeBatch, smoothed: Array) -> Views:
    return {"embeddings": nodes.clipped_embeddings, "points": nodes.clipped_points, "smoothed": smoothed}


def _smooth_points(nodes: NodeBatch, edges: WeightedEdges, smoothing: Smoothing) -> Array:
    return smoothing.apply_step(nodes.clipped_points, edges)


def _start_graph(
    nodes: NodeBatch, neighbors: Neighbors, table: RowSharded[Array]
) -> tuple[WeightedEdges, Array, Array]:
    """Returns the edges, the copy radii, and the rows from which smoothing starts."""
    edges, radii = _weigh_edges(nodes.points, neighbors, table, GraphParams.decay, GraphParams.nugget, True)
    return edges, radii, nodes.clipped_points


def _weigh_edges(
    points: Array,
    neighbors: Neighbors,
    table: RowSharded[Array],
    decay: float,
    nugget: float,
    skips_identical: bool,
) -> tuple[WeightedEdges, Array]:
    """Returns the edges to the `neighbors`, and the copy radii."""
    xp, (indices, distances) = get_namespace(points), neighbors
    ratio = min(_MAX_COPY_RATIO, _MAX_COPY_VOLUME_RATIO ** (2 / points.shape[1]))
    copy_radii = ratio * xp.where(xp.isfinite(distances[:, -1]), distances[:, -1], 0) + IDENTICAL_DISTANCE
    if skips_identical:
        distances = xp.where(distances > IDENTICAL_DISTANCE, distances, xp.inf)
    weights = compute_neighbor_weights(points, Neighbors(indices, distances), table, decay, nugget)
    return WeightedEdges(indices, xp.maximum(weights, 0)).normalize_weights(), copy_radii
