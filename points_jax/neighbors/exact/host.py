"""Exact search in NumPy. XLA's matrix products are no faster on a CPU, and its sorts are slower.

`search_queries` assigns rows to bins, whose kth smallest minimum bounds the kth distance from above. It
re-ranks every row that a matrix product puts within that bound, or within rounding error of it.

`search_self_join` shuffles the rows into tiles, so the tiles that a row has been compared with are a random
sample of the corpus. From that sample it sets a threshold that almost surely exceeds its kth distance. A
tile of distances then needs only a comparison, and the sort sees the few pairs that pass. Each tile of
distances serves both of its sides, which halves the arithmetic. The thresholds are statistical, but every
row's result is verified.
"""

import functools
import itertools
import math

import numpy as np

from points_jax.neighbors.distances import (
    MASKED_DISTANCE,
    Corpus,
    compute_edge_distances,
    compute_rounding_error_bound,
    sum_squares,
)
from points_jax.neighbors.order import Neighbors, make_empty_neighbors, merge_top_k
from points_jax.runtime import arrays, ops, threads
from points_jax.runtime.arrays import RowSharded
from points_jax.runtime.host import HostBackend

_QUERY_BLOCK_SIZE = 256
_MAX_PAIR_COUNT = 1 << 22  # distances in memory at once
_MIN_BIN_COUNT = 512

_MAX_TILE_SIZE, _TILE_ALIGNMENT = 1024, 16
_THRESHOLD_Z_SCORE = 4.5  # about one row in a million sets its threshold too low, and is searched again
_SAMPLE_GROWTH_FACTOR = 3  # between updates of the thresholds

# A hit sorts as one int64: the query's index in its tile, the distance's leading bits, the neighbor's index.
_QUERY_SHIFT, _DISTANCE_SHIFT, _TRUNCATED_BITS = 53, 31, 9


def search_queries(queries: np.ndarray, self_indices: np.ndarray, corpus: Corpus, k: int) -> Neighbors:
    """Finds each query's `k` nearest rows, skipping the row in `self_indices` (−1 for none)."""
    search_block = functools.partial(_search_query_block, corpus=corpus, k=k)
    return ops.map_blocks(search_block, queries, self_indices, block_size=_QUERY_BLOCK_SIZE)


def search_rows(corpus: Corpus, row_indices: np.ndarray, k: int) -> Neighbors:
    """Runs `search_queries` for some of the corpus's own rows, on every core."""
    return HostBackend(eager=True).map_rows(
        search_queries, np.asarray(corpus.points)[row_indices], row_indices, corpus=corpus, k=k
    )


def _search_query_block(queries: np.ndarray, self_indices: np.ndarray, corpus: Corpus, k: int) -> Neighbors:
    best = make_empty_neighbors(len(queries), k, np)
    tile_size, query_norms = _MAX_PAIR_COUNT // len(queries), sum_squares(queries)
    for start in range(0, len(corpus.points), tile_size):
        points, norms = (np.asarray(part[start : start + tile_size]) for part in corpus)
        distances = -2 * queries @ points.T  # without `query_norms`
        distances += norms
        in_tile_mask = (self_indices >= start) & (self_indices < start + tile_size)
        distances[in_tile_mask, self_indices[in_tile_mask] - start] = MASKED_DISTANCE
        radii = np.minimum(_find_kth_bin_minimum(distances, k) + query_norms, best.distances[:, -1]).clip(0)
        thresholds = radii - query_norms + 3 * compute_rounding_error_bound(queries, radii)
        pairs = _find_sparse_nonzero(distances <= np.fmin(thresholds, MASKED_DISTANCE / 2)[:, None])
        candidates = _compute_pair_distances(queries, points, *np.divmod(pairs, len(points)))
        best = merge_top_k(k, best, candidates._replace(indices=candidates.indices + start))
    return best


def _find_sparse_nonzero(mask: np.ndarray) -> np.ndarray:
    """Computes `np.flatnonzero` of a mostly false `mask`, by testing eight elements at a time."""
    if mask.size % 8:
        return np.flatnonzero(mask)
    words = mask.ravel().view(np.uint64)
    word_indices = np.flatnonzero(words != 0)
    byte_indices = np.flatnonzero(words.take(word_indices).view(bool))
    return word_indices.take(byte_indices >> 3) << 3 | byte_indices & 7


def _find_kth_bin_minimum(distances: np.ndarray, k: int) -> np.ndarray:
    bins = np.full((len(distances), max(_MIN_BIN_COUNT, 8 * k)), MASKED_DISTANCE, np.float32)
    for start in range(0, distances.shape[1], bins.shape[1]):
        columns = distances[:, start : start + bins.shape[1]]
        np.minimum(bins[:, : columns.shape[1]], columns, out=bins[:, : columns.shape[1]])
    bins.partition(k - 1, axis=1)
    return bins[:, k - 1]


def _compute_pair_distances(
    queries: np.ndarray, points: np.ndarray, query_indices: np.ndarray, point_indices: np.ndarray
) -> Neighbors:
    """Converts pairs, sorted by `query_indices`, to a padded candidate list for each query."""
    pair_counts = np.bincount(query_indices, minlength=len(queries))
    columns = np.arange(len(query_indices)) - (pair_counts.cumsum() - pair_counts)[query_indices]
    candidates = make_empty_neighbors(len(queries), pair_counts.max(), np)
    candidates.indices[query_indices, columns] = point_indices
    for span in arrays.split_rows(len(query_indices), 4 * points.shape[1]):
        differences = points.take(point_indices[span], 0)
        differences -= queries.take(query_indices[span], 0)
        candidates.distances[query_indices[span], columns[span]] = sum_squares(differences)
    return candidates


class _Tile:
    """Some rows of a self-join, their distance thresholds, and the hits: pairs below the thresholds.

    Each row is augmented with its squared norm and a one, so that a matrix product gives squared distances.
    """

    def __init__(self, corpus: Corpus, row_indices: np.ndarray) -> None:
        size = arrays.round_up(len(row_indices), _TILE_ALIGNMENT)
        self.row_indices = row_indices
        self.augmented = arrays.allocate_zeros((size, corpus.points.shape[1] + 2))
        self.augmented[: len(row_indices), :-2] = corpus.points[row_indices]
        self.augmented[:, -2] = arrays.pad_rows(
            np.asarray(corpus.squared_norms)[row_indices], size, MASKED_DISTANCE
        )
        self.augmented[:, -1] = 1
        self.thresholds = np.full(size, -np.inf, np.float32)
        self.hits: list[np.ndarray] = []

    def compare_self(self, rank: int) -> None:
        """Compares the tile with itself, and sets each threshold beyond the `rank` nearest rows."""
        distances = self._compute_distances(self)
        # The minima of small groups have nearly the same low ranks as all rows, and sort faster.
        max_group_size = 1 << max((len(self.row_indices) // (4 * rank)).bit_length() - 1, 0)
        grouped = distances.reshape(math.gcd(_TILE_ALIGNMENT, max_group_size), -1, len(distances))
        minima = np.sort(grouped.min(0).T, axis=1)
        self._set_thresholds(minima[:, rank] if rank < minima.shape[1] else MASKED_DISTANCE)
        rows, columns, hit_distances = _find_hits(distances, self.thresholds)
        self._add_hits(columns, self.row_indices.take(rows), hit_distances)

    def compare_tile(self, other: "_Tile") -> None:
        distances = self._compute_distances(other)
        rows, columns, hit_distances = _find_hits(distances, self.thresholds[:, None])
        self._add_hits(rows, other.row_indices.take(columns), hit_distances)
        rows, columns, hit_distances = _find_hits(distances, other.thresholds)
        other._add_hits(columns, self.row_indices.take(rows), hit_distances)

    def update_thresholds(self, rank: int) -> np.ndarray:
        """Keeps each row's first `rank` hits, and returns them padded with −1."""
        hits = np.concatenate([*self.hits, [np.iinfo(np.int64).max]])
        hits.sort()
        starts = np.searchsorted(hits, np.arange(len(self.thresholds)) << _QUERY_SHIFT)
        positions, stops = starts[:, None] + np.arange(rank + 1), np.append(starts[1:], len(hits) - 1)
        nearest = np.where(positions < stops[:, None], hits.take(positions, mode="clip"), -1)
        kept, first_dropped = nearest[:, :-1], nearest[:, -1]
        bits = (first_dropped % (1 << _QUERY_SHIFT) >> _DISTANCE_SHIFT << _TRUNCATED_BITS).astype(np.int32)
        self._set_thresholds(np.where(first_dropped < 0, self.thresholds, bits.view(np.float32)))
        self.hits = [kept[kept >= 0]]
        return kept

    def rerank_and_verify(self, points: np.ndarray, rank: int, k: int) -> tuple[Neighbors, np.ndarray]:
        """Returns the `k` best of `rank` hits, and the mask of rows whose threshold is safely beyond them."""
        hits = self.update_thresholds(rank)[: len(self.row_indices)]
        queries, thresholds = points[self.row_indices], self.thresholds[: len(self.row_indices)]
        indices = (hits % (1 << _DISTANCE_SHIFT)).astype(np.int32)
        distances = compute_edge_distances(queries, indices, RowSharded(points), HostBackend.spec)
        usable_mask = (hits >= 0) & (indices != self.row_indices[:, None])
        neighbors = merge_top_k(k, Neighbors(indices * usable_mask, np.where(usable_mask, distances, np.inf)))
        # The squared norms are rounded twice: in their own sum, and in the product.
        error = 2 * compute_rounding_error_bound(queries, thresholds.clip(0))
        certified_mask = np.asarray(neighbors.distances[:, -1] + error < thresholds)
        return neighbors, certified_mask | (thresholds >= MASKED_DISTANCE / 2)

    def _compute_distances(self, other: "_Tile") -> np.ndarray:
        left = -2 * self.augmented
        left[:, -2], left[:, -1] = 1, self.augmented[:, -2]
        return left @ other.augmented.T

    def _set_thresholds(self, thresholds: np.ndarray | float) -> None:
        # At a threshold of zero, rounding alone could admit any number of hits.
        usable_mask = (thresholds > 0) & (np.arange(len(self.thresholds)) < len(self.row_indices))
        capped = np.minimum(thresholds, MASKED_DISTANCE / 2)
        self.thresholds = np.where(usable_mask, capped, -np.inf).astype(np.float32)

    def _add_hits(self, query_indices: np.ndarray, row_indices: np.ndarray, distances: np.ndarray) -> None:
        bits = np.maximum(distances.view(np.int32), 0) >> _TRUNCATED_BITS
        keys = query_indices << _QUERY_SHIFT - _DISTANCE_SHIFT | bits
        self.hits.append(keys << _DISTANCE_SHIFT | row_indices)


def _find_hits(distances: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, column and value of each of the `distances` below its threshold."""
    flat_indices = _find_sparse_nonzero(distances < thresholds)
    rows = flat_indices // distances.shape[1]
    return rows, flat_indices - rows * distances.shape[1], distances.take(flat_indices)


def search_self_join(corpus: Corpus, k: int) -> Neighbors:
    """Finds the `k` nearest other unmasked rows of each unmasked row."""
    members, points = np.flatnonzero(corpus.squared_norms < MASKED_DISTANCE), np.asarray(corpus.points)
    # One for the row itself, and spare ones that leave a margin for rounding.
    candidate_count = min(k + 4 + k // 16, len(members))
    tile_count = -(-len(members) // _MAX_TILE_SIZE)
    tile_count += tile_count % 2 if tile_count > 1 else 0  # an even count balances the threads
    neighbors = make_empty_neighbors(len(points), k, np)

    def finish_tile(tile: _Tile) -> np.ndarray:
        tile_neighbors, certified_mask = tile.rerank_and_verify(points, candidate_count, k)
        ops.scatter_rows(neighbors, tile.row_indices, tile_neighbors)
        return tile.row_indices[~certified_mask]

    partition = np.array_split(np.random.default_rng(0).permutation(members), tile_count)
    with threads.limit_blas_threads():
        tiles = threads.thread_map(lambda row_indices: _Tile(corpus, row_indices), partition)
        _compare_all_tiles(tiles, candidate_count)
        uncertified_indices = np.concatenate(threads.thread_map(finish_tile, tiles))
    if len(uncertified_indices):
        ops.scatter_rows(neighbors, uncertified_indices, search_rows(corpus, uncertified_indices, k))
    return neighbors


def _compare_all_tiles(tiles: list[_Tile], candidate_count: int) -> None:
    """Compares every pair of tiles once: tile t with tile t + offset, for growing offsets."""
    tile_count = len(tiles)

    def compute_rank(compared_count: int) -> int:
        """Bounds how many of a row's candidates lie in `compared_count` tiles, by a binomial tail."""
        fraction = min(compared_count / tile_count, 1)
        mean = candidate_count * fraction
        bound = mean + _THRESHOLD_Z_SCORE * math.sqrt(mean * (1 - fraction)) + _THRESHOLD_Z_SCORE**2 / 6
        return min(math.ceil(bound), candidate_count)

    threads.thread_map(lambda tile: tile.compare_self(compute_rank(1)), tiles)
    start, end = 1, tile_count // 2 + 1
    while start < end:
        stop = _SAMPLE_GROWTH_FACTOR * start if 2 * _SAMPLE_GROWTH_FACTOR * start <= end else end
        pairs = [
            (tiles[index], tiles[(index + offset) % tile_count])
            for index, offset in itertools.product(range(tile_count), range(start, stop))
            if 2 * offset != tile_count or index < offset  # opposite tiles would be compared twice
        ]
        threads.thread_map(lambda pair: pair[0].compare_tile(pair[1]), pairs)
        if (start := stop) < end:
            threads.thread_map(lambda tile: tile.update_thresholds(compute_rank(2 * start - 1)), tiles)
