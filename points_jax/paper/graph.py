"""The graph update (the paper's Theorem 1): each node's k nearest in α‖fᵢ − fⱼ‖² + β‖uᵢ − uⱼ‖².

`find_best_graph` computes it directly. `update_pruned` gives the same graph over a run of iterations from
far fewer distances. U never changes, and by the triangle inequality ‖fᵢ − fⱼ‖ shrinks by no more than the
two rows have moved. So each node computes distances only to a shortlist, and keeps lower bounds for all
other nodes. It recomputes the members of its pool whose bounds are inconclusive, and searches all nodes if
the bound outside its pool is.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from points_jax.config import Config
from points_jax.neighbors import order, search
from points_jax.neighbors.distances import Corpus, compute_edge_distances
from points_jax.neighbors.exact import scan
from points_jax.neighbors.order import Neighbors, make_empty_neighbors, merge_top_k
from points_jax.paper.objective import prepare_embeddings
from points_jax.paper.state import Problem
from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, round_up
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.host import HostBackend

_POINTS_CANDIDATE_COUNT = 96  # for "points" they only save searches, and more would cost more than they save
_MAX_UNPRUNED_NODES = 1 << 18  # on an accelerator, where a full search is faster than many small steps
_SHORTLIST_MARGIN = 3  # shortlist entries beyond k
_SEARCH_MARGIN = 24  # search results beyond k; the farther the last one, the longer its bound stays useful
_SEGMENT_SIZE = 8  # adjacent pool members that are recomputed together
_DRIFT_WINDOW = 8  # updates


def get_candidate_count(config: Config, node_count: int) -> int:
    """Returns how many nearest nodes in U `config.method` needs for each of `node_count` nodes."""
    count = {"fixed": 0, "light": config.candidates}.get(config.method, _POINTS_CANDIDATE_COUNT)
    return 0 if config.method == "inductive" else min(max(count, config.neighbors), node_count - 1)


def find_candidates(problem: Problem, config: Config, spec: DeviceSpec) -> Neighbors:
    """Finds each node's nearest nodes in U, inside the solver's program."""
    points = prepare_embeddings(problem, config).astype(jnp.float32)
    if not (k := get_candidate_count(config, len(points))):
        return make_empty_neighbors(len(points), 0)
    return spec.map_shards(scan.search_self, points, problem.node_mask[:, 0], k=k, spec=spec)[0]


def find_candidates_on_host(problem: Problem, config: Config, spec: DeviceSpec) -> Neighbors | None:
    """Computes `find_candidates` faster in NumPy. Returns None unless U is concrete, on one CPU device."""
    k = get_candidate_count(config, len(problem.embeddings))
    if not k or not spec.is_cpu or spec.mesh:
        return None
    points = prepare_embeddings(problem, config)
    if isinstance(points, jax.core.Tracer) or len(jnp.asarray(points).devices()) > 1:
        return None
    points, node_mask = np.asarray(points, np.float32), np.asarray(problem.node_mask)[:, 0]
    backend = HostBackend(eager=True)
    if node_mask[: (node_count := int(node_mask.sum()))].all():
        return search.build_knn_graph(backend, points, node_count, k, exact=True)[0]
    return search.build_knn_graph(backend, points, len(points), k, corpus_mask=node_mask, exact=True)[0]


def recompute_distances(candidates: Neighbors, points: Array, spec: DeviceSpec) -> Neighbors:
    """Applies the program's own rounding, so that a candidate ties with a duplicate that is found later."""
    rows, indices = points.astype(jnp.float32), candidates.indices
    distances = spec.map_shards(compute_edge_distances, rows, indices, table=RowSharded(rows), spec=spec)
    return Neighbors(indices, jnp.where(jnp.isinf(candidates.distances), jnp.inf, distances))


def find_best_graph(
    embeddings: Array,
    attributes: Array,
    node_mask: Array,
    candidates: Neighbors,
    *,
    config: Config,
    k: int,
    spec: DeviceSpec,
) -> Neighbors:
    """Returns the best graph and its joint distances: among all nodes, or `candidates` for "light"."""
    if config.method != "light":
        return scan.search_self(_to_joint_space(embeddings, attributes, config), node_mask, k=k, spec=spec)[0]
    joint = compute_joint_distances(attributes, candidates, RowSharded(attributes), config, spec)
    return merge_top_k(k, joint) if spec.is_cpu else order.select_top_k(k, *joint)


def compute_joint_distances(
    attributes: Array, candidates: Neighbors, table: RowSharded[Array], config: Config, spec: DeviceSpec
) -> Neighbors:
    """Replaces the squared distances in U of the `candidates` by their joint distances."""
    attribute_terms = config.alpha * compute_edge_distances(attributes, candidates.indices, table, spec)
    return Neighbors(candidates.indices, attribute_terms + _scale_by_beta(candidates.distances, config))


def _scale_by_beta(distances: Array, config: Config) -> Array:
    """Computes β‖uᵢ − uⱼ‖². Empty entries stay infinite even if β is 0."""
    return get_namespace(distances).where(distances == jnp.inf, jnp.inf, config.beta * distances)


def _to_joint_space(embeddings: Array, attributes: Array, config: Config) -> jax.Array:
    """Builds rows whose squared Euclidean distances are the joint distances."""
    return jnp.concatenate([jnp.sqrt(config.alpha) * attributes, jnp.sqrt(config.beta) * embeddings], axis=1)


class Bounds(NamedTuple):
    """The state between pruned updates. `pool` and `shortlist` hold squared distances in U.

    Attributes:
      pool: the candidates, followed by the best of the other nodes.
      shortlist: the pool's best members at their last recomputation.
      pool_bounds: lower bounds on √α‖fᵢ − fⱼ‖ for the pool; infinite for members of the shortlist.
      outside_bounds: the same for all other nodes, assuming the last candidate's distance in U.
      age: the number of updates since `outside_bounds` was set.
      cumulative_drift: each row's path length over the last 1, 2, … updates. The row that moves most
        varies, so the longest path is much shorter than the sum of the longest steps.
    """

    pool: Neighbors
    shortlist: Neighbors
    pool_bounds: Array
    outside_bounds: Array
    age: Array
    cumulative_drift: Array


def init_bounds(candidates: Neighbors, config: Config, k: int, spec: DeviceSpec) -> Bounds | None:
    """Returns trivial bounds, or None where `find_best_graph` is faster than pruning."""
    node_count, width = candidates.indices.shape
    if not spec.is_cpu and (config.method == "light" or node_count <= _MAX_UNPRUNED_NODES):
        return None
    pool_size = round_up(width if config.method == "light" else width + k, _SEGMENT_SIZE)
    shortlist_mask = jnp.arange(pool_size) < min(k + _SHORTLIST_MARGIN, width)
    return Bounds(
        order.concatenate_neighbors(candidates, make_empty_neighbors(node_count, pool_size - width)),
        Neighbors(*(part[:, : k + _SHORTLIST_MARGIN] for part in candidates)),
        jnp.broadcast_to(jnp.where(shortlist_mask, jnp.float32(jnp.inf), 0), (node_count, pool_size)),
        jnp.zeros(node_count, jnp.float32),
        jnp.zeros(node_count, jnp.int32),
        jnp.zeros((node_count, _DRIFT_WINDOW), jnp.float32),
    )


def update_pruned(
    embeddings: Array,
    attributes: Array,
    node_mask: Array,
    candidates: Neighbors,
    step_norms: Array,
    bounds: Bounds,
    *,
    config: Config,
    k: int,
    spec: DeviceSpec,
) -> tuple[Neighbors, Bounds]:
    """Computes `find_best_graph` and new `bounds`, after the rows of F have moved by `step_norms`."""
    update = _PrunedUpdate(embeddings, attributes, node_mask, candidates, config, k, spec)
    drift = jnp.sqrt(config.alpha) * step_norms * update.rounding_factor
    best, bounds = update.search_pools(drift, bounds)
    return (best, bounds) if config.method == "light" else update.search_outside_pools(drift, best, bounds)


class _PoolResult(NamedTuple):
    best: Neighbors
    shortlist: Neighbors
    pool_bounds: Array


@dataclasses.dataclass(frozen=True)
class _PrunedUpdate:
    """The inputs of one update, on one device. `radii` are upper bounds on the kth joint distance."""

    embeddings: Array
    attributes: Array
    node_mask: Array
    candidates: Neighbors
    config: Config
    k: int
    spec: DeviceSpec

    @property
    def rounding_factor(self) -> float:
        """The margin that every bound leaves for the rounding of a float32 sum over all dimensions."""
        return 1 + (self.attributes.shape[1] + self.embeddings.shape[1] + 16) * 2.0**-23

    def search_pools(self, drift: Array, bounds: Bounds) -> tuple[Neighbors, Bounds]:
        pool, table = bounds.pool, RowSharded(self.attributes)
        pool_bounds = bounds.pool_bounds / self.rounding_factor - drift[:, None]
        pool_bounds = jnp.maximum(pool_bounds - ring.gather_rows(RowSharded(drift), pool.indices), 0)
        joint = compute_joint_distances(self.attributes, bounds.shortlist, table, self.config, self.spec)
        best = merge_top_k(self.k, joint)
        radii = best.distances[:, -1]
        joint_bounds = jnp.square(pool_bounds) + _scale_by_beta(pool.distances, self.config)

        def recompute_pools(rows: Array, old: _PoolResult) -> _PoolResult:
            return self._recompute_pools(rows, pool.select_rows(rows), old.pool_bounds, radii[rows])

        row_mask = self.node_mask & self._needs_recompute(radii, joint_bounds.min(1))
        initial = _PoolResult(best, bounds.shortlist, pool_bounds)
        result = self._recompute_rows(recompute_pools, row_mask, initial)
        return result.best, bounds._replace(shortlist=result.shortlist, pool_bounds=result.pool_bounds)

    def search_outside_pools(self, drift: Array, best: Neighbors, bounds: Bounds) -> tuple[Neighbors, Bounds]:
        cumulative_drift = drift[:, None] + jnp.pad(bounds.cumulative_drift[:, :-1], [(0, 0), (1, 0)])
        pair_drift = cumulative_drift + ring.all_reduce_max(cumulative_drift.max(0))[None]
        pair_drift = jnp.take_along_axis(pair_drift, bounds.age[:, None], axis=1)[:, 0]
        current_bounds = jnp.maximum(bounds.outside_bounds / self.rounding_factor - pair_drift, 0)
        age = (bounds.age + 1) % _DRIFT_WINDOW
        outside_bounds = jnp.where(age == 0, current_bounds, bounds.outside_bounds)
        bounds = bounds._replace(outside_bounds=outside_bounds, age=age, cumulative_drift=cumulative_drift)
        joint_points = _to_joint_space(self.embeddings, self.attributes, self.config)
        corpus, radii = Corpus.from_points(joint_points, self.node_mask), best.distances[:, -1]
        # A lower bound on β‖uᵢ − uⱼ‖² for every node that is not a candidate.
        u_bounds = _scale_by_beta(self.candidates.distances[:, -1], self.config) / self.rounding_factor
        return self._recompute_rows(
            lambda rows, old: self._search_all_nodes(rows, corpus, old[1], radii[rows], u_bounds[rows]),
            self.node_mask & self._needs_recompute(radii, u_bounds + jnp.square(current_bounds)),
            (best, bounds),
        )

    def _needs_recompute(self, radii: Array, lower_bounds: Array) -> Array:
        return ~(radii * self.rounding_factor < lower_bounds)

    def _recompute_rows[T](
        self, function: Callable[[jax.Array, T], T], row_mask: Array, values: T, rows_per_node: int = 1
    ) -> T:
        block_size = 128 if self.spec.is_cpu else 8192
        if ring.is_sharded():  # each block costs a pass around the ring
            block_size = rows_per_node * (len(self.node_mask) // 16 + 1)
        return ops.recompute_masked_rows(function, row_mask, values, block_size, synchronize=True)

    def _recompute_pools(self, rows: Array, pool: Neighbors, pool_bounds: Array, radii: Array) -> _PoolResult:
        """Computes the distances from `rows` to the pool members whose bounds do not exclude them."""
        embedding_terms, table = _scale_by_beta(pool.distances, self.config), RowSharded(self.attributes)
        attribute_terms = jnp.where(jnp.isinf(pool_bounds), 0, jnp.square(pool_bounds))
        stale_mask = self._needs_recompute(radii[:, None], attribute_terms + embedding_terms)
        segments = pool.indices.reshape(-1, _SEGMENT_SIZE)
        segments_per_row = pool_bounds.shape[1] // _SEGMENT_SIZE

        def compute_segments(indices: jax.Array, _: Array) -> jax.Array:
            attributes = self.attributes[rows[indices // segments_per_row]]
            distances = compute_edge_distances(attributes, segments[indices], table, self.spec)
            return jnp.multiply(distances, self.config.alpha)

        segment_mask = jnp.any((stale_mask | jnp.isinf(pool_bounds)).reshape(segments.shape), 1)
        attribute_terms = self._recompute_rows(
            compute_segments, segment_mask, attribute_terms.reshape(segments.shape), rows_per_node=4
        ).reshape(pool_bounds.shape)
        joint = Neighbors(pool.indices, attribute_terms + embedding_terms)
        columns = order.arg_top_k(min(self.k + _SHORTLIST_MARGIN, self.candidates.indices.shape[1]), joint)
        pool_bounds = jnp.sqrt(attribute_terms) / self.rounding_factor
        pool_bounds = jnp.put_along_axis(pool_bounds, columns, jnp.inf, axis=1, inplace=False)
        best = joint.select_columns(columns[:, : self.k])
        return _PoolResult(best, pool.select_columns(columns), pool_bounds)

    def _search_all_nodes(
        self, rows: Array, corpus: Corpus, bounds: Bounds, radii: Array, embedding_bounds: Array
    ) -> tuple[Neighbors, Bounds]:
        """Searches the whole `corpus` for `rows`, and gives them new pools and bounds."""
        self_indices = rows + ring.get_shard_offset(len(self.node_mask))
        candidates = self.candidates.select_rows(rows)
        width = candidates.indices.shape[1]
        extra_count = bounds.pool_bounds.shape[1] - width
        indices, joint_distances = scan.search_corpus(
            corpus.points[rows], self_indices, RowSharded(corpus), self.k + _SEARCH_MARGIN, self.spec
        )
        matches = indices[:, :, None] == candidates.indices[:, None]
        is_candidate = (matches & jnp.isfinite(candidates.distances)[:, None]).any(2)
        other_distances = jnp.where(is_candidate, jnp.inf, joint_distances)
        others = merge_top_k(extra_count + 1, Neighbors(indices, other_distances))
        extra_indices, table = others.indices[:, :extra_count], RowSharded(self.embeddings)
        distances = compute_edge_distances(self.embeddings[rows], extra_indices, table, self.spec)
        distances = jnp.where(jnp.isinf(others.distances[:, :extra_count]), jnp.inf, distances)
        pool = order.concatenate_neighbors(candidates, Neighbors(extra_indices, distances))
        pool_bounds = jnp.asarray(bounds.pool_bounds).at[:, width:].set(jnp.inf)
        best, shortlist, pool_bounds = self._recompute_pools(rows, pool, pool_bounds, radii)
        last_distances = jnp.minimum(others.distances[:, -1], joint_distances[:, -1])
        joint_bounds = jnp.sqrt(last_distances) / self.rounding_factor
        # Scaling the rows into the joint space rounded them, by an amount proportional to their norm.
        joint_bounds = jnp.maximum(joint_bounds - 2.0**-22 * jnp.sqrt(corpus.squared_norms[rows]), 0)
        outside_bounds = jnp.sqrt(jnp.fmax(jnp.square(joint_bounds) - embedding_bounds, 0))
        age = jnp.zeros_like(rows)
        return best, Bounds(pool, shortlist, pool_bounds, outside_bounds, age, bounds.cumulative_drift)
