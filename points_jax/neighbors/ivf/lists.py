"""Inverted lists: k-means centroids, and the rows nearest to each one, in tiles of a fixed size."""

import functools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from points_jax.neighbors.distances import (
    MASKED_DISTANCE,
    MIN_TAGGED_DISTANCE,
    Corpus,
    compute_dot_products,
    get_tag_mask,
    read_tags,
    sum_squares,
    write_tags,
)
from points_jax.runtime import ops
from points_jax.runtime.arrays import Array, PyTree, get_namespace, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs

TILE_SIZE = 128
_MEAN_LIST_LENGTH = 256
_MAX_LIST_COUNT = 8192  # with more, ranking the lists would cost more than searching them
_TRAINING_ROWS_PER_CENTROID = 32
_TRAINING_ITERATIONS, _REFINEMENT_ITERATIONS = 4, 2
_MIN_BIN_COUNT = 128
_HOST_CHUNK_SIZE = 2048


class InvertedLists(NamedTuple):
    """List c has `spans[c, 1]` tiles, starting at tile `spans[c, 0]`. `members` is padded with −1."""

    centroids: Annotated[Corpus, StoredAs("centres")]
    spans: Annotated[Array, StoredAs("spans")]
    members: Annotated[Array, StoredAs("nodes")]

    def find_positions(self, row_count: int) -> np.ndarray:
        """Returns the flat index of each row in `members`, or −1."""
        positions, members = np.full(row_count, -1, np.int32), self.members.ravel()
        positions[members[members >= 0]] = np.flatnonzero(members >= 0)
        return positions

    def find_tiles(self, probed_lists: Array, tile_budget: int) -> Array:
        """Returns the first `tile_budget` tiles of each query's `probed_lists`, padded with −1."""
        xp, starts, counts = (
            get_namespace(probed_lists),
            self.spans[probed_lists, 0],
            self.spans[probed_lists, 1],
        )
        ends, columns = (
            xp.cumsum(counts, axis=1, dtype=np.int32),
            xp.arange(tile_budget, dtype=np.int32)[None],
        )
        # A column's tile is its own index plus an offset, which changes at the first column of each list.
        first_columns = ends - counts
        changes = xp.diff(starts - first_columns, axis=1, prepend=np.int32(0))
        steps = ops.row_bincount(
            xp.where(first_columns < tile_budget, first_columns, -1), changes, tile_budget
        )
        return xp.where(columns < ends[:, -1:], xp.cumsum(steps, axis=1, dtype=np.int32) + columns, -1)


@pytree
class IvfIndex:
    """A query searches its `probe_count` nearest `lists`, and at most `tile_budget` of their tiles."""

    lists: Annotated[InvertedLists, StoredAs("lists")]
    probe_count: Annotated[int, StoredAs("probes")] = static_field()
    tile_budget: Annotated[int, StoredAs("tiles")] = static_field()

    def find_tiles(self, ranked_lists: Array) -> Array:
        """Returns the (n, tile_budget) tiles to search, padded with −1."""
        return self.lists.find_tiles(ranked_lists[:, : self.probe_count], self.tile_budget)


def choose_list_count(row_count: int) -> int:
    return int(np.clip(row_count // _MEAN_LIST_LENGTH, 1, _MAX_LIST_COUNT))


def build_inverted_lists(centroids: Corpus, members: np.ndarray, assignments: np.ndarray) -> InvertedLists:
    positions, tile_counts = map(np.asarray, pack_by_key(assignments, len(centroids.points), TILE_SIZE))
    layout = np.full(tile_counts.sum() * TILE_SIZE, -1, np.int32)
    layout[positions] = members
    spans = np.stack([np.cumsum(tile_counts) - tile_counts, tile_counts], axis=1).astype(np.int32)
    return InvertedLists(centroids, spans, layout.reshape(-1, TILE_SIZE))


def pack_by_key(keys: Array, key_count: int, block_size: int) -> tuple[Array, Array]:
    """Packs items into blocks of one key each. Returns each item's position, and each key's block count."""
    xp = get_namespace(keys)
    order = xp.argsort(keys.astype(np.min_scalar_type(key_count)), stable=True)  # a radix sort for short keys
    counts = jnp.bincount(keys, length=key_count) if xp is jnp else np.bincount(keys, minlength=key_count)
    block_counts = -(-counts // block_size)
    padding = (block_counts * block_size - counts).astype(np.int32)
    ranks = scatter_integers(xp.arange(len(keys), dtype=np.int32), order, len(keys))
    return ranks + (xp.cumsum(padding, dtype=np.int32) - padding)[keys], block_counts


def scatter_integers(values: Array, indices: Array, size: int) -> Array:
    """Returns `size` int32 zeros, with `values` at `indices`."""
    if isinstance(indices, jax.Array):
        return jnp.zeros(size, jnp.int32).at[indices].set(values.astype(jnp.int32))
    result = np.zeros(size, np.int32)
    result[indices] = values
    return result


def train_centroids(
    backend: Backend, points: Array, members: np.ndarray, list_count: int, rng: np.random.Generator
) -> Corpus:
    """Runs Lloyd iterations on fresh samples. Centroids start at rows, so dense regions get more of them."""

    def sample_members(size: int) -> np.ndarray:
        return rng.choice(members, min(len(members), size), replace=False)

    initial_rows = np.asarray(backend.gather_to_host(points, sample_members(list_count)))
    centroids = _make_centroids(initial_rows, np.ones(list_count))
    for _ in range(_TRAINING_ITERATIONS):
        indices = sample_members(list_count * _TRAINING_ROWS_PER_CENTROID)
        sample = backend.gather_to_host(points, indices)
        ranked_lists = rank_lists(backend, sample, centroids, 1)
        centroids = _compute_centroids(backend, sample, ranked_lists, np.arange(len(indices)), list_count)
    return centroids


def refine_centroids(
    backend: Backend, points: Array, members: np.ndarray, ranked_lists: Array, list_count: int
) -> tuple[Corpus, Array]:
    """Runs Lloyd iterations on all rows, each of which considers only its `ranked_lists`."""
    count = ranked_lists.shape[1]
    block_size = backend.spec.get_block_size(count * points.shape[1])
    for _ in range(_REFINEMENT_ITERATIONS):
        centroids = _compute_centroids(backend, points, ranked_lists, members, list_count)
        ranked_lists = _map_ranking(
            backend, _compute_ranked_keys, (points, ranked_lists), centroids, count, block_size=block_size
        )
    return centroids, ranked_lists


def _compute_centroids(
    backend: Backend, points: Array, ranked_lists: Array, members: np.ndarray, list_count: int
) -> Corpus:
    """Averages the `members` that are assigned to each list."""
    assignments = np.full(len(points), list_count, np.int16)  # out of range, and so ignored
    assignments[members] = get_cluster_assignments(backend, ranked_lists)[members]
    sums = backend.to_host(_sum_segments(points, assignments, list_count))
    return _make_centroids(sums, np.bincount(assignments, minlength=list_count)[:list_count])


_sum_segments = jax.jit(jax.ops.segment_sum, static_argnums=2)


def _make_centroids(sums: np.ndarray, counts: np.ndarray) -> Corpus:
    means = sums / np.maximum(counts, 1)[:, None].astype(np.float32)
    return Corpus(means, np.where(counts > 0, np.square(means).sum(1), np.float32(MASKED_DISTANCE)))


def get_cluster_assignments(backend: Backend, ranked_lists: Array) -> np.ndarray:
    """Returns each row's nearest list, on the host."""
    return np.asarray(backend.to_host(ranked_lists[:, 0]))


def find_nearest_lists(points: Array, centroids: Corpus, count: int) -> Array:
    """Returns each row's `count` nearest lists, nearest first."""
    bin_count = max(_MIN_BIN_COUNT, 8 * count)
    return _select_lists(
        points, compute_keys=_compute_binned_keys, count=count, centroids=centroids, bin_count=bin_count
    )


def rank_lists(backend: Backend, points: Array, centroids: Corpus, count: int) -> Array:
    """Computes `find_nearest_lists` for many rows."""
    bin_count = max(_MIN_BIN_COUNT, 8 * count)
    return _map_ranking(backend, _compute_binned_keys, (points,), centroids, count, bin_count=bin_count)


def _map_ranking(
    backend: Backend,
    compute_keys: Callable[..., Array],
    rows: tuple[Array, ...],
    centroids: Corpus,
    count: int,
    **settings: PyTree,
) -> Array:
    """Selects the `count` lists with the smallest keys, for all `rows`."""
    if not backend.is_host:
        return backend.map_rows(
            _select_lists, *rows, compute_keys=compute_keys, count=count, centroids=centroids, **settings
        )

    def sort_keys(keys: Array) -> Array:  # NumPy's sort is ten times as fast as `top_k` on a CPU
        bits = np.asarray(keys).view(np.int32)
        bits = bits.min(1, keepdims=True) if count == 1 else np.sort(bits, axis=1)[:, :count]
        return _read_list_indices(bits, centroids)

    return backend.map_rows(
        compute_keys, *rows, centroids=centroids, keep=sort_keys, chunk_size=_HOST_CHUNK_SIZE, **settings
    )


def _select_lists(
    *rows: Array, compute_keys: Callable[..., Array], count: int, centroids: Corpus, **settings: int
) -> Array:
    keys = compute_keys(*rows, centroids=centroids, **settings)
    return _read_list_indices(-ops.top_k(-keys, count)[0], centroids)


def _compute_binned_keys(points: Array, *, centroids: Corpus, bin_count: int) -> Array:
    """Keeps the nearest centroid of each bin. A few near centroids are lost to a nearer one in their bin."""
    xp, list_count = get_namespace(points), len(centroids.points)
    distances = centroids.squared_norms[None] - 2 * compute_dot_products(points, centroids.points)
    distances += ops.compute_squared_norms(points)[:, None]
    keys = _make_keys(distances, xp.arange(list_count, dtype=np.int32)[None], centroids)
    keys = xp.pad(keys, [(0, 0), (0, -list_count % bin_count)], constant_values=np.inf)
    return functools.reduce(xp.minimum, xp.split(keys, keys.shape[1] // bin_count, axis=1))


def _compute_ranked_keys(points: Array, ranked_lists: Array, *, centroids: Corpus) -> Array:
    xp, indices = get_namespace(points), ranked_lists.astype(np.int32)
    distances = sum_squares(centroids.points[indices] - points[:, None])
    distances = xp.where(centroids.squared_norms[indices] < MASKED_DISTANCE, distances, MASKED_DISTANCE)
    return _make_keys(distances, indices, centroids)


def _make_keys(distances: Array, list_indices: Array, centroids: Corpus) -> Array:
    """Tags `distances` with `list_indices`, so that they sort together."""
    distances = distances.clip(MIN_TAGGED_DISTANCE, 2 * MASKED_DISTANCE)
    return write_tags(distances, list_indices, get_tag_mask(len(centroids.points)))


def _read_list_indices(keys: Array, centroids: Corpus) -> Array:
    return read_tags(keys, get_tag_mask(len(centroids.points))).astype(np.int16)
