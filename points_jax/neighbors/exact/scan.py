"""Exact search as pure JAX functions: the entry points for any device or mesh, and the CPU implementation.

On a CPU, a `top_k` for each tile of dot products would cost more than the product. So a tile is reduced to
the minimum distance of each group of adjacent rows. Group b of every tile competes for bin b, which keeps
its best few in order, and one elementwise step inserts a whole tile. The tile's index is a tag in the low
bits of the distance. The best groups are re-ranked by explicit differences, and a query whose result
cannot be certified against rounding error is repeated by brute force.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.neighbors.distances import (
    MASKED_DISTANCE,
    MIN_TAGGED_DISTANCE,
    Corpus,
    compute_dot_products,
    compute_rounding_error_bound,
    get_tag_mask,
    read_tags,
    sum_squares,
    write_tags,
)
from points_jax.neighbors.exact import accelerator
from points_jax.neighbors.order import Neighbors, compute_top_k, make_empty_neighbors, merge_top_k
from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import Array, RowSharded
from points_jax.runtime.device_spec import DeviceSpec

_BRUTE_FORCE_BLOCK_SIZE = 4
_MAX_BIN_OVERFLOW_RATE = 3e-4  # the fraction of queries that a full bin may leave uncertified


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static sizes of a search on a CPU.

    Attributes:
      tile_size: corpus rows in one matrix product.
      group_size: adjacent rows that are represented by their minimum distance.
      bin_depth: groups that each bin keeps.
      block_size: queries in one matrix product.
    """

    tile_size: int
    group_size: int
    bin_depth: int
    block_size: int = 256

    @property
    def bin_count(self) -> int:
        return self.tile_size // self.group_size


def _choose_plan(query_count: int, corpus_shape: tuple[int, ...], k: int) -> Plan:
    row_count, dimension_count = corpus_shape
    if query_count == 1:  # tiles would gain nothing
        return Plan(row_count, group_size=1, bin_depth=1)
    # Larger groups make the selection cheaper and the re-ranking more expensive.
    optimal_group_size = math.sqrt(24 * row_count / ((k + 4) * (dimension_count + 32)))
    group_size = accelerator.round_to_power_of_two(optimal_group_size, 16)
    tile_size = 1024 if row_count > 1 << 13 else 512
    while tile_size // group_size < k // 4:
        tile_size *= 2
    bin_depth = min(_choose_bin_depth(k + 1, tile_size // group_size), -(-row_count // tile_size))
    return Plan(tile_size, group_size, bin_depth)


def _choose_bin_depth(group_count: int, bin_count: int) -> int:
    """Finds the smallest depth that `group_count` randomly assigned groups are unlikely to fill."""
    depth, cdf = 0, 0.0
    while depth <= group_count and bin_count * (1 - cdf) > _MAX_BIN_OVERFLOW_RATE:
        probability = bin_count**-depth * (1 - 1 / bin_count) ** (group_count - depth)
        cdf += math.comb(group_count, depth) * probability
        depth += 1
    return depth


def search_self(points: Array, corpus_mask: Array, *, k: int, spec: DeviceSpec) -> tuple[Neighbors, Array]:
    """Finds each row's `k` nearest other rows among those in `corpus_mask`.

    Args:
      points: (n, d) float32, this device's shard of the rows.
      corpus_mask: (n,) bool.
      k: the number of neighbors.
      spec: the device to tune for.

    Returns:
      (n, k) neighbors, and the (n,) squared norms of the `Corpus` that was searched.
    """
    corpus = Corpus.from_points(points, corpus_mask & ~_find_surplus_mask(points, corpus_mask, k))
    self_indices = ring.get_shard_offset(len(points)) + jnp.arange(len(points), dtype=jnp.int32)
    return search_corpus(points, self_indices, RowSharded(corpus), k, spec), corpus.squared_norms


def hash_rows(points: Array) -> Array:
    """Computes a uint32 hash of each float32 row."""
    # Whole words would hash poorly: a round number's low half is zero, and a product's high half is lost.
    factors = np.random.default_rng(0).integers(1 << 32, size=2 * points.shape[1], dtype=np.uint32)
    if isinstance(points, np.ndarray):
        return np.einsum("ij,j->i", points.view(np.uint16), factors)
    return (points.view(np.uint16).astype(np.uint32) * factors[None]).sum(1, dtype=np.uint32)


def _find_surplus_mask(points: Array, valid_mask: Array, k: int) -> jax.Array:
    """Marks rows that follow k + 1 identical ones. Their ties would defeat certification."""
    hashes, indices = jnp.where(valid_mask, hash_rows(points), 0), jnp.arange(len(points), dtype=jnp.int32)
    order = lax.sort((hashes, indices), num_keys=1)[1]
    rows, valid_mask = jnp.asarray(points)[order], jnp.asarray(valid_mask)[order]
    repeat_mask = jnp.pad((rows[1:] == rows[:-1]).all(1) & valid_mask[:-1], (k + 1, 0))
    surplus_mask = lax.reduce_window(repeat_mask, True, lax.bitwise_and, (k + 1,))
    return jnp.zeros_like(valid_mask).at[order].set(surplus_mask, unique_indices=True)


def search_corpus(
    queries: Array, self_indices: Array, corpus: RowSharded[Corpus], k: int, spec: DeviceSpec
) -> Neighbors:
    """Finds each query's `k` nearest rows.

    Args:
      queries: (n, d) float32.
      self_indices: (n,), the corpus row that each query must skip, or −1.
      corpus: the rows, which may be sharded.
      k: the number of neighbors.
      spec: the device to tune for.

    Returns:
      (n, k) neighbors.
    """

    def search_at_offset(shard: Corpus, offset: ring.Offset) -> Neighbors:
        return search_shard(queries, self_indices - offset, shard, k, spec)

    return merge_over_shards(search_at_offset, corpus, len(queries), k)


def merge_over_shards(
    search: Callable[[Corpus, ring.Offset], Neighbors], corpus: RowSharded[Corpus], query_count: int, k: int
) -> Neighbors:
    """Merges the results of `search(shard, index of its first row)` on every shard of `corpus`."""
    if not ring.is_sharded():
        return search(corpus.rows, 0)

    def visit_shard(shard: Corpus, offset: jax.Array | int, best: Neighbors) -> Neighbors:
        indices, distances = search(shard, offset)
        return merge_top_k(k, best, Neighbors(indices + offset, distances))

    return ring.fold_shards(visit_shard, corpus, make_empty_neighbors(query_count, k))


def search_shard(
    queries: Array, self_indices: Array, corpus: Corpus, k: int, spec: DeviceSpec, plan: Plan | None = None
) -> Neighbors:
    """Finds each query's `k` nearest rows of a `corpus` on this device."""
    queries, self_indices = jnp.asarray(queries), jnp.asarray(self_indices)
    corpus = jax.tree.map(jnp.asarray, corpus)
    if not spec.is_cpu and len(queries) > 1:
        unique_mask, source_indices = _find_query_runs(queries, self_indices, corpus)
        neighbors = accelerator.search_shard(queries, self_indices, unique_mask, corpus, k, spec)
        return neighbors.select_rows(source_indices)
    plan = plan or _choose_plan(len(queries), corpus.points.shape, k)
    tiles = corpus.split_tiles(plan.tile_size)
    tag_mask = jnp.int32(get_tag_mask(len(tiles.points)))

    def search_block(queries: Array, self_indices: Array) -> Neighbors:
        bins = _compute_bin_minima(queries, tiles, tag_mask, plan)
        groups, lower_bounds = _select_groups(bins, tag_mask, k, plan)
        neighbors = rerank_groups(queries, self_indices, groups, tiles, plan.group_size, k, spec)
        radii = neighbors.distances[:, -1]
        certified_mask = radii + compute_rounding_error_bound(queries, radii) < lower_bounds
        certified_mask |= lower_bounds > MASKED_DISTANCE / 2  # every row was re-ranked
        unique_mask, source_indices = _find_query_runs(queries, self_indices, corpus)
        return ops.recompute_masked_rows(
            lambda rows, _: _search_brute_force(queries[rows], self_indices[rows], corpus, k, spec),
            ~certified_mask & unique_mask,
            neighbors,
            _BRUTE_FORCE_BLOCK_SIZE,
        ).select_rows(source_indices)

    return ops.map_blocks(search_block, queries, self_indices, block_size=plan.block_size)


def _find_query_runs(queries: Array, self_indices: Array, corpus: Corpus) -> tuple[Array, Array]:
    """Finds runs of equivalent queries: the mask of run starts, and the start of each query's run.

    Padding is a run of zeros, which tie with every row of unit norm and would each need brute force.
    """
    valid_mask = (self_indices >= 0) & (self_indices < len(corpus.squared_norms))
    valid_mask &= corpus.squared_norms[self_indices] < MASKED_DISTANCE
    self_indices = jnp.where(valid_mask, self_indices, -1)
    repeat_mask = (queries[1:] == queries[:-1]).all(1) & (self_indices[1:] == self_indices[:-1])
    start_mask = ~jnp.pad(repeat_mask, (1, 0))
    return start_mask, lax.cummax(jnp.where(start_mask, jnp.arange(len(queries), dtype=jnp.int32), 0))


def compute_group_minima(queries: Array, tile: Corpus, group_size: int) -> Array:
    """Computes (groups, queries) minimum distances, without the queries' squared norms."""
    products = compute_dot_products(tile.points, queries).reshape(-1, group_size, len(queries))
    norms = tile.squared_norms.reshape(-1, group_size, 1)
    # Unrolled, because XLA's reduction over a middle axis is several times slower on a CPU.
    members = (norms[:, member] - 2 * products[:, member] for member in range(group_size))
    return functools.reduce(jnp.minimum, members)


def _compute_bin_minima(queries: Array, tiles: Corpus, tag_mask: Array, plan: Plan) -> Array:
    """Computes (queries, bin_depth, bin_count) negated and tagged distances, nearest first."""
    query_norms, tile_count = ops.compute_squared_norms(queries), len(tiles.points)

    def insert_pending(bins: Array, pending: Array) -> Array:
        shifted = lax.pad(bins, jnp.float32(0), [(0, 0, 0), (1, -1, 0), (0, 0, 0)])
        return jnp.maximum(bins, jnp.minimum(shifted, pending[:, None]))

    def process_tile(index: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        # A tile is inserted one iteration late. Otherwise XLA would fuse the two steps and recompute the
        # minima for each depth, which optimization barriers do not prevent on a CPU.
        tile = Corpus(tiles.points[index], tiles.squared_norms[index])
        minima = compute_group_minima(queries, tile, plan.group_size) + query_norms[None]
        negated = -jnp.clip(minima.T, MIN_TAGGED_DISTANCE, MASKED_DISTANCE)
        return insert_pending(*state), write_tags(negated, jnp.int32(index), tag_mask)

    bins = jnp.full((len(queries), plan.bin_depth, plan.bin_count), -2 * MASKED_DISTANCE, jnp.float32)
    state = bins, bins[:, 0]
    state = process_tile(0, state) if tile_count == 1 else lax.fori_loop(0, tile_count, process_tile, state)
    return insert_pending(*state)


def _select_groups(bins: Array, tag_mask: Array, k: int, plan: Plan) -> tuple[Array, Array]:
    """Selects each query's best groups (−1 for none), with a lower bound on the distance to all others."""
    # One for the query's own row, and spare ones that leave a margin for rounding.
    group_count = min(k + 3 + k // 12, plan.bin_count * plan.bin_depth)
    negated, columns = compute_top_k(bins.reshape(len(bins), -1), group_count)
    groups = read_tags(negated, tag_mask) * plan.bin_count + columns % plan.bin_count
    # A full bin may have dropped groups, but none that is nearer than its last.
    dropped_bounds = jnp.where(tag_mask < plan.bin_depth, MASKED_DISTANCE, -bins[:, -1].max(1))
    lower_bounds = write_tags(jnp.minimum(-negated[:, -1], dropped_bounds), 0, tag_mask)
    return jnp.where(-negated < MASKED_DISTANCE / 2, groups, -1), lower_bounds


def rerank_groups(
    queries: Array,
    self_indices: Array,
    groups: Array,
    corpus: Corpus,
    group_size: int,
    k: int,
    spec: DeviceSpec,
) -> Neighbors:
    """Finds the `k` nearest rows in each query's `groups` of adjacent rows. Negative groups are empty."""
    points = jnp.reshape(corpus.points, (-1, group_size, queries.shape[1]))
    norms = corpus.squared_norms.reshape(-1, group_size)

    def compute_block(queries: Array, groups: Array) -> Array:
        members = points.at[groups].get(mode="clip", wrap_negative_indices=False)
        return sum_squares(members - queries[:, None, None])

    block_size = spec.get_block_size(groups.shape[1] * points[0].size)
    distances = ops.map_blocks(compute_block, queries, groups, block_size=block_size)
    indices = groups[:, :, None] * group_size + jnp.arange(group_size, dtype=jnp.int32)[None, None]
    usable_mask = (indices >= 0) & (indices != self_indices[:, None, None])
    usable_mask &= norms[groups] < MASKED_DISTANCE
    candidates = jnp.maximum(indices, 0), jnp.where(usable_mask, distances, jnp.inf)
    return merge_top_k(k, Neighbors(*(part.reshape(len(queries), -1) for part in candidates)))


def _search_brute_force(
    queries: Array, self_indices: Array, corpus: Corpus, k: int, spec: DeviceSpec
) -> Neighbors:
    """Computes explicit differences to every row."""
    row_count = len(corpus.points)
    tile_size = min(row_count, max(spec.get_block_size(queries.size), k))

    def process_tile(index: Array, best: Neighbors) -> Neighbors:
        first_new = jnp.int32(index) * tile_size
        start = jnp.minimum(first_new, row_count - tile_size)  # the last tile overlaps the previous one
        points, norms = (lax.dynamic_slice_in_dim(part, start, tile_size) for part in corpus)
        indices = (start + jnp.arange(tile_size, dtype=jnp.int32))[None]
        usable_mask = (indices >= first_new) & (indices != self_indices[:, None])
        usable_mask &= (norms < MASKED_DISTANCE)[None]
        distances = jnp.where(usable_mask, sum_squares(queries[:, None] - points[None]), jnp.inf)
        # `top_k` breaks ties by column, which here is by index.
        negated, columns = lax.top_k(-jnp.concatenate([best.distances, distances], axis=1), k)
        previous = jnp.take_along_axis(best.indices, jnp.minimum(columns, k - 1), axis=1)
        return Neighbors(jnp.where(columns < k, previous, start + columns - k), -negated)

    return lax.fori_loop(0, -(-row_count // tile_size), process_tile, make_empty_neighbors(len(queries), k))
