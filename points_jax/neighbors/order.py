"""Top-k selection in the canonical order of neighbors: by distance, then by index."""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime import arrays, ops
from points_jax.runtime.arrays import Array, get_namespace

_MAX_PAIRWISE_WIDTH = 16  # up to this width, comparing every pair is faster than sorting


class Neighbors(NamedTuple):
    """Each row's nearest rows, nearest first, and the squared distances to them, as (n, k) arrays.

    Inside the library, an infinite distance marks an empty entry.
    """

    indices: Array
    distances: Array

    def select_columns(self, columns: Array) -> "Neighbors":
        """Gathers the (n, j) `columns` of each row."""
        return Neighbors(*(jnp.take_along_axis(part, columns, axis=1, mode="clip") for part in self))

    def select_rows(self, row_indices: Array) -> "Neighbors":
        return Neighbors(self.indices[row_indices], self.distances[row_indices])


def make_empty_neighbors(row_count: int, k: int, xp: ModuleType = jnp) -> Neighbors:
    zeros = arrays.allocate_zeros if xp is np else jnp.zeros
    distances = zeros((row_count, k), np.float32)
    distances += np.inf
    return Neighbors(zeros((row_count, k), np.int32), distances)


def concatenate_neighbors(*lists: Neighbors) -> Neighbors:
    xp = get_namespace(lists[0].distances)
    return Neighbors(*(xp.concatenate(parts, axis=1) for parts in zip(*lists, strict=True)))


def compute_top_k(values: Array, k: int) -> tuple[Array, Array]:
    """Calls `lax.top_k` behind barriers, because XLA turns it into a full sort if its result is sliced.

    One barrier around both results crashes the compiler on a mesh.
    """
    largest, columns = lax.top_k(values, k)
    return lax.optimization_barrier(largest), lax.optimization_barrier(columns)


def select_top_k(k: int, indices: Array, distances: Array) -> Neighbors:
    """Selects each row's first `k` candidates by `k` reductions, which suits an accelerator.

    Finite candidates must have distinct `indices`.
    """

    def select_first(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, ...]:
        is_left = (left[1] < right[1]) | ((left[1] == right[1]) & (left[0] < right[0]))
        return tuple(jnp.where(is_left, *pair) for pair in zip(left, right, strict=True))

    def select_next(last: Neighbors, _: None) -> tuple[Neighbors, Neighbors]:
        index, distance = last.indices[:, None], last.distances[:, None]
        later_mask = (distances > distance) | ((distances == distance) & (indices > index))
        operands = indices, jnp.where(later_mask, distances, jnp.inf)
        first = Neighbors(*lax.reduce(operands, (np.int32(0), np.float32(np.inf)), select_first, [1]))
        return first, first

    start = Neighbors(jnp.zeros(len(indices), jnp.int32), jnp.full(len(indices), -jnp.inf, jnp.float32))
    return jax.tree.map(jnp.transpose, lax.scan(select_next, start, length=k)[1])


def merge_top_k(k: int, *lists: Neighbors) -> Neighbors:
    """Merges candidate lists.

    Args:
      k: the number of candidates to keep.
      *lists: (n, any width) candidates, in any order.

    Returns:
      (n, k) neighbors, padded with empty entries.
    """
    missing_count = max(k - sum(part.indices.shape[1] for part in lists), 0)
    padding = make_empty_neighbors(len(lists[0].indices), missing_count, get_namespace(lists[0].distances))
    candidates = concatenate_neighbors(*lists, padding)
    if isinstance(candidates.distances, np.ndarray):
        # Nonnegative floats have the order of their bits.
        bits = candidates.distances.astype(np.float32, copy=False).view(np.int32)
        keys = ops.sort_pairs(bits, candidates.indices, k)
        return Neighbors(keys.astype(np.int32), (keys >> 32).astype(np.int32).view(np.float32))
    return candidates.select_columns(arg_top_k(k, candidates))


def arg_top_k(k: int, candidates: Neighbors) -> Array:
    """Returns the (n, k) columns of each row's first `k` `candidates`."""
    indices, distances = candidates
    width = indices.shape[1]
    if width <= _MAX_PAIRWISE_WIDTH:
        return _arg_top_k_pairwise(k, indices.T, distances.T).T

    def sort_columns(columns: Array, entries: Neighbors) -> Array:
        keys = [jnp.asarray(part) for part in (entries.distances, entries.indices, columns)]
        return lax.sort(keys, num_keys=2, is_stable=False)[2][:, :k]

    def sort_all() -> Array:
        return sort_columns(lax.broadcasted_iota(jnp.int32, indices.shape, 1), candidates)

    negated, columns = compute_top_k(-distances, min(k + 1, width))
    tie_mask = (negated[:, 1:] == negated[:, :-1]) & jnp.isfinite(negated[:, 1:])
    if k <= _MAX_PAIRWISE_WIDTH:
        return lax.cond(tie_mask.any(), sort_all, lambda: columns[:, :k])
    # Long lists often contain a random tie, but only a tie at rank k involves the unselected candidates.
    selected = candidates.select_columns(columns)
    return lax.cond(tie_mask[:, -1].any(), sort_all, lambda: sort_columns(columns, selected))


def _arg_top_k_pairwise(k: int, indices: Array, distances: Array) -> Array:
    """Computes a transposed `arg_top_k` by counting the entries that precede each entry."""
    positions = jnp.arange(len(indices), dtype=jnp.int32)[:, None]
    ranks = jnp.zeros_like(indices)
    for position, (index, distance) in enumerate(zip(indices[:, None], distances[:, None], strict=True)):
        earlier_mask = (index < indices) | ((index == indices) & (position < positions))
        ranks += ((distance < distances) | ((distance == distances) & earlier_mask)).astype(ranks.dtype)
    return jnp.where(ranks[:, None] == positions[None, :k], positions[:, None], 0).max(0)
