"""Approximate search: each query probes its nearest lists, as many as reach the target recall on a sample.

Queries that probe the same tile are batched into dense blocks. There is no pass over neighbors' neighbors,
because more Lloyd iterations gain more recall at a lower cost.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.neighbors.distances import MASKED_DISTANCE, Corpus, compute_edge_distances
from points_jax.neighbors.exact import host, scan
from points_jax.neighbors.ivf import lists
from points_jax.neighbors.ivf.lists import TILE_SIZE, IvfIndex
from points_jax.neighbors.order import Neighbors, make_empty_neighbors, merge_top_k
from points_jax.runtime import ops, resources, ring, threads
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, round_up
from points_jax.runtime.backend import ROW_MULTIPLE, Backend
from points_jax.runtime.device_spec import DeviceSpec

_TARGET_RECALL, _MIN_RECALL = 0.965, 0.96  # on the sample, so that sampling error leaves 95% on all rows
_SAMPLE_SIZE = 1024
_MAX_PROBED_FRACTION = 0.2  # of the lists; beyond it, exact search is as fast
_RANKED_COUNT_STEP = 16
_TILE_BUDGET_QUANTILE = 0.98  # the fraction of queries whose probed lists fit in the tile budget
_MAX_GROUP_SIZE = 8
_FLOATS_PER_GROUP = 1024
_QUERY_BLOCK_SIZE = 32  # queries that are compared with a tile together
_MAX_PAIR_COUNT = 1 << 24  # (query, group) pairs in one call on a CPU
_GATHER_CHUNK_SIZE = 1 << 11


class ProbeState(NamedTuple):
    """An IVF index, every row's lists (nearest first), and the recall that was measured on a sample."""

    ivf: IvfIndex
    ranked_lists: Array
    recall: float = 0.0


class _TiledCorpus(NamedTuple):
    """The corpus in list order, and the original index of each of its rows."""

    corpus: Corpus
    row_indices: Array


class _Schedule(NamedTuple):
    """The (query, tile) pairs to compare, packed into blocks of one tile each.

    Attributes:
      probed_tiles: (queries, tile_budget), padded with −1.
      positions: the flat index of each of those pairs in `block_queries`.
      block_queries: (blocks, `_QUERY_BLOCK_SIZE`).
      block_tiles: (blocks,), ascending.
    """

    probed_tiles: Array
    positions: Array
    block_queries: Array
    block_tiles: Array


def search_approximately(
    backend: Backend,
    corpus: Corpus,
    members: np.ndarray,
    node_count: int,
    k: int,
    recall_k: int,
    seed: int,
    previous: ProbeState | None,
) -> tuple[Neighbors, ProbeState] | None:
    """Finds neighbors among `members` for the first `node_count` rows, or None if exact search is as fast.

    Recall is tuned for the `recall_k` nearest. The centroids of a `previous` search may be reused.
    """
    if len(members) < 8 * max(k, TILE_SIZE):
        return None
    rng = np.random.default_rng(seed)
    points = corpus.points[:node_count] if backend.is_host else corpus.points  # a device keeps its padding
    sample = rng.choice(node_count, min(node_count, _SAMPLE_SIZE), replace=False)
    truth = _search_rows_exactly(backend, corpus, sample, recall_k)
    if previous and len(members) >= node_count // 3:
        centroids, ranked_lists = previous.ivf.lists.centroids, previous.ranked_lists
        list_count = len(centroids.points)
    else:
        list_count = lists.choose_list_count(len(members))
        centroids = lists.train_centroids(backend, points, members, list_count, rng)
        estimate = _estimate_probe_count(backend, points, sample, truth, centroids)
        if estimate > max(2 * _MAX_PROBED_FRACTION * list_count, 1):  # refinement rarely more than halves it
            return None
        ranked_count = min(round_up(-(-3 * estimate // 2), _RANKED_COUNT_STEP), list_count)
        ranked_lists = lists.rank_lists(backend, points, centroids, ranked_count)
        centroids, ranked_lists = lists.refine_centroids(backend, points, members, ranked_lists, list_count)
    # Only part of the last list may be needed, unless its rest serves neighbors beyond `recall_k`.
    probe_count, trim_budget = 0, recall_k == k
    while True:
        assignments = lists.get_cluster_assignments(backend, ranked_lists)
        sample_lists = np.asarray(backend.gather_to_host(ranked_lists, sample))
        probe_count = max(probe_count, _count_required_probes(sample_lists, assignments[truth.indices]))
        if probe_count > max(_MAX_PROBED_FRACTION * list_count, 1):
            return None
        if probe_count > ranked_lists.shape[1]:
            ranked_lists = lists.rank_lists(backend, points, centroids, min(2 * probe_count, list_count))
            continue
        inverted = lists.build_inverted_lists(centroids, members, assignments[members])
        probed_lists = sample_lists[:, :probe_count]
        tile_budget = int(np.quantile(inverted.spans[probed_lists, 1].sum(1), _TILE_BUDGET_QUANTILE))
        if trim_budget:
            probed_tiles = np.asarray(inverted.find_tiles(probed_lists, tile_budget))
            true_tiles = inverted.find_positions(len(assignments))[truth.indices] // TILE_SIZE
            tile_budget = min(tile_budget, _count_required_probes(probed_tiles, true_tiles))
        tile_budget = max(tile_budget, -(-2 * max(k, 32) * _MAX_GROUP_SIZE // TILE_SIZE))
        state = ProbeState(IvfIndex(inverted, probe_count, tile_budget), ranked_lists)
        neighbors = search_probed_tiles(backend, corpus, state, k)
        sample_distances = backend.gather_to_host(neighbors.distances, sample)[:, :recall_k]
        recall = float((sample_distances <= truth.distances[:, -1:] * (1 + 1e-6)).mean())
        if recall >= _MIN_RECALL:
            break
        probe_count, trim_budget = -(-3 * probe_count // 2), False
    incomplete = np.flatnonzero(backend.to_host(neighbors.distances[:, -1] == np.inf)[:node_count])
    if len(incomplete):
        exact_neighbors = _search_rows_exactly(backend, corpus, incomplete, k)
        neighbors = ops.scatter_rows(neighbors, incomplete, exact_neighbors)
    return neighbors, state._replace(recall=recall)


def _search_rows_exactly(backend: Backend, corpus: Corpus, row_indices: np.ndarray, k: int) -> Neighbors:
    """Returns the true neighbors of some corpus rows, on the host."""
    if backend.is_host:
        return host.search_rows(corpus, row_indices, k)
    rows = backend.gather_to_host(corpus.points, row_indices), row_indices.astype(np.int32)
    return backend.map_rows(scan.search_corpus, *rows, corpus=RowSharded(corpus), k=k, spec=backend.spec)


def _estimate_probe_count(
    backend: Backend, points: Array, sample: np.ndarray, truth: Neighbors, centroids: Corpus
) -> int:
    """Computes `_count_required_probes` by ranking lists only for the `sample` and its true neighbors."""
    true_neighbors = backend.gather_to_host(points, np.ravel(truth.indices))
    assignments = lists.rank_lists(backend, true_neighbors, centroids, 1)
    distances = centroids.squared_norms - 2 * backend.gather_to_host(points, sample) @ centroids.points.T
    return _count_required_probes(np.argsort(distances, 1), np.reshape(assignments, truth.indices.shape))


def _count_required_probes(ranked_lists: np.ndarray, true_lists: np.ndarray) -> int:
    """Counts the leading `ranked_lists` that contain `_TARGET_RECALL` of the true neighbors."""
    recall_by_rank = np.mean([(ranked_lists == column[:, None]).mean(0) for column in true_lists.T], axis=0)
    return int(np.searchsorted(recall_by_rank.cumsum(), _TARGET_RECALL)) + 1


def query_lists(
    queries: Array,
    self_indices: Array,
    routing: Array,
    points: Array,
    ivf: IvfIndex,
    k: int,
    spec: DeviceSpec,
) -> Neighbors:
    """Re-ranks all `points` in the lists nearest to `routing`, which suits a few `queries`."""
    xp = get_namespace(queries)
    tiles = ivf.find_tiles(lists.find_nearest_lists(routing, ivf.lists.centroids, ivf.probe_count))
    indices = xp.where((tiles < 0)[:, :, None], -1, ivf.lists.members[tiles]).reshape(len(queries), -1)
    usable_mask = (indices >= 0) & (indices != self_indices[:, None])
    indices = xp.maximum(indices, 0)
    distances = compute_edge_distances(queries, indices, RowSharded(points), spec)
    return merge_top_k(k, Neighbors(indices, xp.where(usable_mask, distances, xp.inf)))


def search_probed_tiles(backend: Backend, corpus: Corpus, state: ProbeState, k: int) -> Neighbors:
    """Finds each corpus row's `k` nearest rows in the tiles that it probes."""
    ivf, spec, members = state.ivf, backend.spec, np.asarray(state.ivf.lists.members)
    row_indices = backend.shard_rows(pad_rows(members, round_up(len(members), spec.device_count), -1).ravel())
    gather_backend = dataclasses.replace(backend, eager=backend.is_host)  # not worth compiling on a CPU
    tiles = gather_backend.map_rows(
        _gather_tiles, row_indices, corpus=RowSharded(corpus), chunk_size=_GATHER_CHUNK_SIZE
    )
    tiles, self_indices = backend.to_device(RowSharded(tiles)), ivf.lists.find_positions(len(corpus.points))
    groups_per_query = ivf.tile_budget * TILE_SIZE // _choose_group_size(corpus.points.shape[1])
    if backend.is_host:
        points = np.asarray(corpus.points)
        return _search_on_host(backend, points, self_indices, state, tiles, k, groups_per_query)
    block_size = max(spec.get_block_size(groups_per_query), _MAX_PAIR_COUNT // groups_per_query)
    rows = corpus.points, self_indices, state.ranked_lists
    return backend.map_rows(
        _search_on_device, *rows, ivf=ivf, tiles=tiles, k=k, spec=spec, block_size=block_size
    )


def _choose_group_size(dimension_count: int) -> int:
    """Chooses smaller groups for wider rows, because every row of a selected group is re-ranked."""
    return int(np.clip(1 << (_FLOATS_PER_GROUP // dimension_count >> 1).bit_length(), 2, _MAX_GROUP_SIZE))


def _gather_tiles(row_indices: Array, corpus: RowSharded[Corpus]) -> _TiledCorpus:
    points, norms = ring.gather_rows(corpus, row_indices.clip(0))
    norms = get_namespace(row_indices).where(row_indices < 0, MASKED_DISTANCE, norms)
    return _TiledCorpus(Corpus(points, norms), row_indices.clip(0))


def _search_on_device(
    queries: Array,
    self_indices: Array,
    ranked_lists: Array,
    *,
    ivf: IvfIndex,
    tiles: RowSharded[_TiledCorpus],
    k: int,
    spec: DeviceSpec,
) -> Neighbors:
    tile_count = round_up(len(ivf.lists.members), spec.device_count)
    schedule = _build_schedule(ivf.find_tiles(ranked_lists), tile_count)
    return _run_schedule(queries, self_indices, schedule, tiles, k, spec)


def _search_on_host(
    backend: Backend,
    points: np.ndarray,
    self_indices: np.ndarray,
    state: ProbeState,
    tiles: RowSharded[_TiledCorpus],
    k: int,
    groups_per_query: int,
) -> Neighbors:
    """Builds the schedules in NumPy, because XLA's sort on a CPU would cost as much as the products."""
    neighbors = make_empty_neighbors(len(points), k, np)
    # Queries from one list probe mostly the same tiles, so they are batched together.
    order = np.argsort(lists.get_cluster_assignments(backend, state.ranked_lists), kind="stable")
    batch_count = round_up(-(-len(order) * groups_per_query // _MAX_PAIR_COUNT), resources.count_cores())
    batch_size = round_up(-(-len(order) // batch_count), ROW_MULTIPLE)

    def search_batch(start: int) -> None:
        indices = order[start : start + batch_size]
        probed_tiles = np.asarray(state.ivf.find_tiles(np.asarray(state.ranked_lists)[indices]))
        schedule = _build_schedule(pad_rows(probed_tiles, batch_size, -1), len(state.ivf.lists.members))
        queries = backend.map_elementwise(lambda rows: points[rows], pad_rows(indices, batch_size))
        skipped = pad_rows(self_indices[indices], batch_size)
        batch = _run_schedule(queries, skipped, schedule, tiles, k, backend.spec)
        ops.scatter_rows(neighbors, indices, jax.tree.map(lambda x: np.asarray(x)[: len(indices)], batch))

    threads.thread_map(search_batch, range(0, len(order), batch_size))
    return neighbors


def _build_schedule(probed_tiles: Array, tile_count: int) -> _Schedule:
    """Sorts the pairs by tile. Padding goes last, with the out-of-range tile `tile_count`."""
    xp, capacity = get_namespace(probed_tiles), probed_tiles.size // _QUERY_BLOCK_SIZE + tile_count + 1
    keys = xp.where(probed_tiles < 0, tile_count, probed_tiles).ravel()
    positions, block_counts = lists.pack_by_key(keys, tile_count + 1, _QUERY_BLOCK_SIZE)
    query_indices = xp.repeat(xp.arange(len(probed_tiles), dtype=np.int32), probed_tiles.shape[1])
    return _Schedule(
        probed_tiles,
        positions.reshape(probed_tiles.shape),
        lists.scatter_integers(query_indices, positions, capacity * _QUERY_BLOCK_SIZE).reshape(capacity, -1),
        xp.searchsorted(xp.cumsum(block_counts), xp.arange(capacity), side="right").astype(np.int32),
    )


@functools.partial(jax.jit, static_argnums=4)
def _run_schedule(
    queries: Array,
    self_indices: Array,
    schedule: _Schedule,
    tiles: RowSharded[_TiledCorpus],
    k: int,
    spec: DeviceSpec,
) -> Neighbors:
    block_size, corpus = ROW_MULTIPLE if spec.is_cpu else 1 << 14, RowSharded(tiles.rows.corpus)
    group_size = _choose_group_size(queries.shape[1])
    groups_per_tile = TILE_SIZE // group_size
    minima = _compute_scheduled_minima(queries, schedule, corpus, group_size, spec)

    def select_groups(probed_tiles: jax.Array, positions: jax.Array) -> jax.Array:
        distances = jnp.where((probed_tiles < 0)[:, :, None], MASKED_DISTANCE, minima[positions])
        columns = lax.top_k(-distances.reshape(len(probed_tiles), -1), k + 1)[1]
        selected_tiles = jnp.take_along_axis(probed_tiles, columns // groups_per_tile, axis=1)
        return selected_tiles * groups_per_tile + columns % groups_per_tile

    def rerank_shard(shard: Corpus, offset: jax.Array | int) -> Neighbors:
        local_groups = groups - offset // group_size
        local_groups = jnp.where(local_groups < len(shard.points) // group_size, local_groups, -1)
        rerank = functools.partial(scan.rerank_groups, corpus=shard, group_size=group_size, k=k, spec=spec)
        return ops.map_blocks(rerank, queries, self_indices - offset, local_groups, block_size=block_size)

    groups = ops.map_blocks(select_groups, schedule.probed_tiles, schedule.positions, block_size=block_size)
    positions, distances = scan.merge_over_shards(rerank_shard, corpus, len(queries), k)
    return Neighbors(ring.gather_rows(RowSharded(tiles.rows.row_indices), positions), distances)


def _compute_scheduled_minima(
    queries: Array, schedule: _Schedule, corpus: RowSharded[Corpus], group_size: int, spec: DeviceSpec
) -> jax.Array:
    """Computes the minimum distance of each group in the tile, for every position in the `schedule`."""
    batch_size = min(16 if spec.is_cpu else 4096, len(schedule.block_tiles))

    def visit_shard(shard: Corpus, offset: jax.Array | int, minima: jax.Array) -> jax.Array:
        points, norms = shard.split_tiles(TILE_SIZE)
        local_tiles = jnp.asarray(schedule.block_tiles - offset // TILE_SIZE)
        start, stop = (local_tiles < 0).sum(dtype=jnp.int32), (local_tiles < len(points)).sum(dtype=jnp.int32)

        def compute_block(query_indices: jax.Array, tile: jax.Array, previous: jax.Array) -> Array:
            rows = Corpus(points[tile], norms[tile])
            result = scan.compute_group_minima(queries[query_indices], rows, group_size).T
            # A batch may extend into another shard's tiles. Without shards, that is harmless.
            is_local = (tile >= 0) & (tile < len(points))
            return jnp.where(is_local, result, previous) if ring.is_sharded() else result

        def compute_batch(index: jax.Array, minima: jax.Array) -> jax.Array:
            first_block, operands = start + index * batch_size, (schedule.block_queries, local_tiles, minima)
            batch = (lax.dynamic_slice_in_dim(operand, first_block, batch_size) for operand in operands)
            return lax.dynamic_update_slice_in_dim(minima, jax.vmap(compute_block)(*batch), first_block, 0)

        return lax.fori_loop(0, -(-(stop - start) // batch_size), compute_batch, minima)

    minima = jnp.zeros((*schedule.block_queries.shape, TILE_SIZE // group_size), jnp.float32)
    return ring.fold_shards(visit_shard, corpus, minima).reshape(-1, TILE_SIZE // group_size)
