"""Exact search on a GPU or TPU, in one program whose shape does not depend on the corpus mask.

1. Compute the minimum distance from each query to each group of adjacent corpus rows.
2. Select the nearest segments of adjacent groups, the nearest groups in those, and the nearest rows in those
   by explicit differences. The m nearest groups lie in the m nearest segments, so nothing is lost.
3. Certify a query if its kth distance is below that of all unselected groups by more than rounding error.

Uncertified queries are repeated with more precise group minima: half precision on tensor cores, then
float32, then explicit differences. The three passes share the code of steps 2 and 3, so it compiles once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from points_jax.neighbors.distances import (
    MASKED_DISTANCE,
    Corpus,
    compute_dot_products,
    compute_rounding_error_bound,
    sum_squares,
)
from points_jax.neighbors.order import Neighbors, make_empty_neighbors, select_top_k
from points_jax.runtime import arrays, ops
from points_jax.runtime.arrays import Array, round_up
from points_jax.runtime.device_spec import DeviceSpec

_MAX_CHUNK_SIZE = 1 << 14
_MAX_BLOCK_SIZE = 1 << 15
_QUERY_TILE = 256
_DIFFERENCE_QUERY_TILE = 16

type MinimaFunction = Callable[[jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The static sizes of a search.

    Attributes:
      candidate_count: segments, and then groups, to select for each query.
      group_size: rows in a group.
      segment_size: groups in a segment.
      chunk_size: rows in one step of the loop over the corpus; a whole number of segments.
      block_size: queries whose group minima are in memory together.
      dtype: the operand type of the first pass.
    """

    candidate_count: int
    group_size: int
    segment_size: int
    chunk_size: int
    block_size: int
    dtype: str


def _choose_plan(query_count: int, corpus_shape: tuple[int, ...], k: int, spec: DeviceSpec) -> Plan:
    """Balances the memory traffic of the group minima, the selections and the re-ranking."""
    row_count, dimension_count = corpus_shape
    candidate_count = k + 12 + k // 4  # the spare groups leave a margin for half-precision rounding
    group_size = round_to_power_of_two(math.sqrt(2 * row_count / (candidate_count * dimension_count)), 32)
    segment_size = round_to_power_of_two(math.sqrt(row_count / (group_size * candidate_count)), 64)
    chunk_size = max(round_to_power_of_two(row_count / 16, _MAX_CHUNK_SIZE), 64 * group_size)
    floats_per_query = max(row_count // group_size, candidate_count * group_size * dimension_count) // 4
    block_size = min(spec.get_block_size(floats_per_query), _MAX_BLOCK_SIZE, query_count)
    dtype = "bfloat16" if spec.platform == "tpu" else "float16"
    return Plan(
        candidate_count, group_size, segment_size, chunk_size, round_up(block_size, _QUERY_TILE), dtype
    )


def round_to_power_of_two(value: float, maximum: int) -> int:
    return min(1 << max(round(math.log2(value)), 0), maximum)


def search_shard(
    queries: Array, self_indices: Array, query_mask: Array, corpus: Corpus, k: int, spec: DeviceSpec
) -> Neighbors:
    """Finds the `k` nearest rows of a `corpus` on this device, for the queries in `query_mask`."""
    plan = _choose_plan(len(queries), corpus.points.shape, k, spec)
    # Valid rows move to the front in order, so the loops over the corpus can stop after `chunk_count`.
    valid_mask, capacity = (
        corpus.squared_norms < MASKED_DISTANCE,
        round_up(len(corpus.points), plan.chunk_size),
    )
    destinations = jnp.where(valid_mask, jnp.cumsum(valid_mask, dtype=jnp.int32) - 1, capacity)
    row_indices = jnp.full(capacity, len(valid_mask), jnp.int32)
    row_indices = row_indices.at[destinations].set(jnp.arange(len(valid_mask), dtype=jnp.int32), mode="drop")
    compacted = Corpus(
        jnp.take(corpus.points, row_indices, axis=0, fill_value=0),
        jnp.take(corpus.squared_norms, row_indices, fill_value=MASKED_DISTANCE),
    )
    chunk_count = -(-valid_mask.sum(dtype=jnp.int32) // plan.chunk_size)
    passes = _make_passes(compacted, chunk_count, plan)

    def search_block(
        pass_index: jax.Array, query_indices: jax.Array, _: object
    ) -> tuple[Neighbors, jax.Array]:
        block = queries[query_indices]
        # The indices ascend, and a partial block repeats the largest possible one.
        active_count = jnp.minimum((query_indices < len(queries) - 1).sum(dtype=jnp.int32) + 1, len(block))
        minima = lax.switch(pass_index, passes, arrays.pad_rows(block, plan.block_size), active_count)
        groups = _select_groups(minima[:, : len(block)], chunk_count, plan)
        members = compacted.points.reshape(-1, plan.group_size, block.shape[1])[groups.indices]
        indices = row_indices.reshape(-1, plan.group_size)[groups.indices]
        usable_mask = (indices < len(valid_mask)) & (groups.distances < jnp.inf)[:, :, None]
        usable_mask &= indices != self_indices[query_indices, None, None]
        distances = jnp.where(usable_mask, sum_squares(members - block[:, None, None]), jnp.inf)
        neighbors = select_top_k(k, indices.reshape(len(block), -1), distances.reshape(len(block), -1))

        radii = neighbors.distances[:, -1]
        errors = [compute_rounding_error_bound(block, radii, dtype) for dtype in (plan.dtype, "float32")]
        lower_bounds = groups.distances[:, -1] + ops.compute_squared_norms(block)
        certified_mask = radii + jnp.where(pass_index == 0, *errors) < lower_bounds
        return neighbors, ~certified_mask & (lower_bounds < MASKED_DISTANCE / 2)

    def run_pass(pass_index: jax.Array, state: tuple[Neighbors, Array]) -> tuple[Neighbors, Array]:
        return ops.recompute_masked_rows(
            functools.partial(search_block, pass_index), state[1], state, plan.block_size
        )

    return lax.fori_loop(0, len(passes), run_pass, (make_empty_neighbors(len(queries), k), query_mask))[0]


def _select_groups(minima: jax.Array, chunk_count: jax.Array, plan: Plan) -> Neighbors:
    """Selects each query's nearest groups from (groups, queries) `minima`, with ties in index order."""
    query_count, segment_size = minima.shape[1], plan.segment_size
    segment_minima = minima.reshape(-1, segment_size, query_count).min(1).T
    indices = lax.broadcasted_iota(jnp.int32, segment_minima.shape, 1)
    computed_mask = indices < chunk_count * (plan.chunk_size // (plan.group_size * segment_size))
    segments = select_top_k(plan.candidate_count, indices, jnp.where(computed_mask, segment_minima, jnp.inf))
    indices = (
        segments.indices[:, :, None] * segment_size + jnp.arange(segment_size, dtype=jnp.int32)[None, None]
    )
    distances = minima[indices, jnp.arange(query_count, dtype=jnp.int32)[:, None, None]]
    distances = jnp.where((segments.distances < jnp.inf)[:, :, None], distances, jnp.inf)
    return select_top_k(plan.candidate_count, *(x.reshape(query_count, -1) for x in (indices, distances)))


def _make_passes(corpus: Corpus, chunk_count: jax.Array, plan: Plan) -> list[MinimaFunction]:
    """Builds the functions from (queries, active query count) to group minima, least precise first.

    The first two omit the query's squared norm, which does not affect the order.
    """
    width, largest = round_up(corpus.points.shape[1], 64), float(jnp.finfo(plan.dtype).max)

    def to_half_precision(rows: Array) -> jax.Array:
        # An infinite operand would turn its whole group's minimum into NaN.
        rows = jnp.clip(rows, -largest, largest).astype(plan.dtype)
        return jnp.pad(rows, [(0, 0), (0, width - rows.shape[1])])

    def make_pass(compute_tile: Callable[[Corpus, Array], Array], rows: Array, tile: int) -> MinimaFunction:
        def compute_minima(queries: jax.Array, active_count: jax.Array) -> jax.Array:
            def reduce_tile(step: jax.Array, minima: jax.Array) -> jax.Array:
                row_start, query_start = step % chunk_count * plan.chunk_size, step // chunk_count * tile
                slice_rows = functools.partial(lax.dynamic_slice_in_dim, slice_size=plan.chunk_size)
                chunk = Corpus(slice_rows(rows, row_start), slice_rows(corpus.squared_norms, row_start))
                distances = compute_tile(chunk, lax.dynamic_slice_in_dim(queries, query_start, tile))
                tile_minima = distances.reshape(-1, plan.group_size, tile).min(1)
                return lax.dynamic_update_slice(
                    minima, tile_minima, (row_start // plan.group_size, query_start)
                )

            minima = jnp.zeros((len(rows) // plan.group_size, len(queries)), jnp.float32)
            return lax.fori_loop(0, chunk_count * -(-active_count // tile), reduce_tile, minima)

        return compute_minima

    def expand_half(chunk: Corpus, queries: Array) -> Array:
        return chunk.squared_norms[:, None] + compute_dot_products(chunk.points, to_half_precision(queries))

    def expand_float32(chunk: Corpus, queries: Array) -> Array:
        return chunk.squared_norms[:, None] - 2 * compute_dot_products(chunk.points, queries)

    def subtract_rows(chunk: Corpus, queries: Array) -> Array:
        distances = sum_squares(chunk.points[:, None] - queries[None])
        return jnp.where(chunk.squared_norms[:, None] < MASKED_DISTANCE, distances, jnp.inf)

    return [
        make_pass(expand_half, to_half_precision(-2 * corpus.points), plan.block_size),
        make_pass(expand_float32, corpus.points, math.gcd(plan.block_size, 4 * _QUERY_TILE)),
        make_pass(subtract_rows, corpus.points, _DIFFERENCE_QUERY_TILE),
    ]
