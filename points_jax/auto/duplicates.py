"""Finds known nodes that are copies of each other, such as product variants, for group-aware validation.

Leave-one-out lets a copy reveal a held-out row. So one node of each group, its representative, is validated
with its copies held out too. The others are validated as what they are: nodes that have a known copy.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from points_jax.auto.graph import IDENTICAL_DISTANCE, GraphFit, sample_neighbors
from points_jax.method import Dataset
from points_jax.neighbors.order import Neighbors
from points_jax.runtime.arrays import Array, get_namespace, pad_rows
from points_jax.runtime.backend import Backend

_SAMPLE_SIZE = 4096
_MIN_Z_SCORE = 5.0  # of the gap at the nearest neighbor; groups make the nodes less than independent
_FAR_RANKS, _MAX_FAR_GAP_RATIO = slice(-4, None), 0.25
_MIN_COPY_FRACTION = 0.15
_RADIUS_MARGIN = 0.4  # per unit of the ratio: the looser the copies, the more lie among other neighbors


class KnownNeighbors(NamedTuple):
    """The nearest known nodes of n nodes. The radii are (n,) squared distances.

    Attributes:
      copy_radii: within which a neighbor is a copy.
      hold_out_radii: within which a node must not see its neighbors, or −1; None if no node has any.
    """

    neighbors: Neighbors
    copy_radii: Array
    hold_out_radii: Array | None = None

    def hold_out(self) -> tuple[Neighbors, Array | None]:
        """Moves the held-out neighbors to the end, at infinite distance. Also returns their (n, k) mask."""
        if self.hold_out_radii is None:
            return self.neighbors, None
        xp, k = get_namespace(self.copy_radii), self.neighbors.indices.shape[1]
        counts = (self.neighbors.distances <= self.hold_out_radii[:, None]).sum(1, dtype=np.int32)
        columns = xp.arange(k, dtype=np.int32)[None] + counts[:, None]
        indices, distances = (xp.take_along_axis(part, columns % k, axis=1) for part in self.neighbors)
        return Neighbors(indices, xp.where(columns < k, distances, xp.inf)), columns >= k

    def find_copies(self, neighbors: Neighbors) -> Array:
        """Returns the (n, k) mask of the copies among the `neighbors` that `hold_out` left."""
        return neighbors.distances <= self.copy_radii[:, None]


class DuplicateGroups(NamedTuple):
    """The groups among n fitted nodes. Only `known` is padded, and in the backend's memory.

    Attributes:
      representatives: (n,), the node that stands for each known node's group. Others stand for themselves.
      isolated_mask: (n,) bool, the known nodes that are predicted without any copy.
      copied_mask: (n,) bool, the nodes that are predicted with a known copy.
      radii: (n,), the squared distance within which neighbors count as one group.
    """

    representatives: np.ndarray
    isolated_mask: np.ndarray
    copied_mask: np.ndarray
    radii: np.ndarray
    known: KnownNeighbors

    @property
    def has_copies(self) -> bool:
        """Whether nodes with a copy get their own weights. Always so on a device, to share programs."""
        return self.known.hold_out_radii is not None

    def is_representative(self, indices: np.ndarray) -> np.ndarray:
        return self.representatives[indices] == indices

    def draw_members(self, backend: Backend, graph: GraphFit, indices: np.ndarray) -> np.ndarray:
        """Returns one node from the group of each node at `indices`, at random, but the same for a group.

        Unlike a representative, it is no more likely to be known if the group is large.
        """
        neighbors = sample_neighbors(backend, graph, indices)
        copies = np.where(
            neighbors.distances <= self.radii[indices, None], neighbors.indices, indices[:, None]
        )
        members = np.column_stack([indices, copies])
        keys = np.random.default_rng(0).permutation(len(self.radii))[members]
        # The neighbors in a larger group of identical nodes are those with the lowest indices.
        keys = np.where(neighbors.distances[:, -1:] <= IDENTICAL_DISTANCE, members, keys)
        return members[np.arange(len(indices)), keys.argmin(1)]

    def order_for_validation(self, known_indices: np.ndarray, size: int) -> tuple[np.ndarray, int, int]:
        """Moves up to `size` validation rows to the front: isolated ones, and then some that have a copy.

        Returns:
          The reordered `known_indices`, the number of isolated validation rows, and the number of all.
        """
        isolated = known_indices[self.isolated_mask[known_indices]]
        copied = known_indices[self.copied_mask[known_indices]]
        copied = copied[: size * len(copied) // (len(isolated) + len(copied))]
        first, later = np.split(isolated, [size - len(copied)])
        leading = np.concatenate([first, copied])
        others = known_indices[~self.isolated_mask[known_indices] & ~np.isin(known_indices, leading)]
        return np.concatenate([leading, later, others]), len(first), len(leading)


def find_duplicate_groups(
    backend: Backend, graph: GraphFit, neighbors: Neighbors, data: Dataset
) -> DuplicateGroups:
    """Groups the known nodes, given every node's nearest known `neighbors`."""
    node_count, observed_counts = data.counts.node_count, data.counts.by_node
    summary_backend = backend.output_backend
    distances = summary_backend.shard_rows((graph.distances, neighbors.distances))
    summaries = backend.to_host(
        (graph.copy_radii, *summary_backend.map_elementwise(_summarize_distances, *distances))
    )
    copy_radii, scales, nearest, median, farthest = (array[:node_count] for array in summaries)
    # At least half of the known neighbors remain, however loose the groups are.
    radii = np.maximum(
        copy_radii, np.minimum(_fit_sampling_ratio(backend, graph, observed_counts) * scales, median)
    )
    known_mask = np.isin(np.arange(node_count), data.known_indices, kind="table")
    # A node whose known neighbors are all copies may have more, so it cannot be isolated from them.
    isolable_mask = known_mask & (farthest > copy_radii)
    representatives = np.arange(node_count)
    if len(grouped := np.flatnonzero(isolable_mask & (nearest <= radii))):
        copies = backend.gather_to_host(neighbors, grouped)
        rows, columns = np.nonzero(copies.distances <= radii[grouped, None])
        # Rows with more observed cells come first, and then those in sparse regions, which absorb fewer.
        representatives = _select_representatives(
            grouped[rows], copies.indices[rows, columns], (-scales, -observed_counts)
        )
    is_representative = representatives == np.arange(node_count)
    isolated_mask = isolable_mask & is_representative
    hold_out_radii = pad_rows(np.where(isolated_mask, radii, -1), len(neighbors.indices), -1)
    if not isolated_mask.any():  # as when the embeddings take a few discrete values
        isolated_mask = known_mask & is_representative
    has_copies = not backend.is_host or (known_mask & ~isolated_mask).any()
    known = KnownNeighbors(
        neighbors, graph.copy_radii, backend.shard_rows(hold_out_radii) if has_copies else None
    )
    return DuplicateGroups(
        representatives, isolated_mask, (nearest <= copy_radii) & ~isolated_mask, radii, known
    )


def _summarize_distances(distances: Array, known_distances: Array) -> tuple[Array, ...]:
    """Returns the distance to the last neighbor or else 0, and to the first, middle and last known ones."""
    scales = get_namespace(distances).nan_to_num(distances[:, -1], posinf=0)
    return scales, *(known_distances[:, rank] for rank in (0, known_distances.shape[1] // 2, -1))


def _select_representatives(left: np.ndarray, right: np.ndarray, keys: tuple[np.ndarray, ...]) -> np.ndarray:
    """Selects a maximal independent set of the pairs (`left`, `right`), greedily by `np.lexsort(keys)`.

    Returns:
      (n,), for each node itself or a selected neighbor.
    """
    representatives, is_assigned = np.arange(len(keys[0])), np.zeros(len(keys[0]), bool)
    pairs = scipy.sparse.csr_array((np.ones(len(left), bool), (left, right)), (len(representatives),) * 2)
    pairs = pairs + pairs.T
    paired = np.flatnonzero(np.diff(pairs.indptr))
    for node in paired[np.lexsort([key[paired] for key in keys])].tolist():
        if not is_assigned[node]:
            copies = pairs.indices[pairs.indptr[node] : pairs.indptr[node + 1]]
            representatives[copies[~is_assigned[copies]]] = node
            is_assigned[copies] = is_assigned[node] = True
    return representatives


def _fit_sampling_ratio(backend: Backend, graph: GraphFit, observed_counts: np.ndarray) -> float:
    """Returns the squared distance, relative to the last neighbor's, within which nodes are labeled together.

    That reveals copies that are too loose for distances alone: labeled and unlabeled nodes then differ in
    whether their nearest neighbors are labeled. Unlike a covariate shift, it fades within a few neighbors.
    Without such evidence, the result is 0.
    """
    is_labeled = observed_counts > observed_counts.min()
    order = np.random.default_rng(0).permutation(len(is_labeled))
    samples = [order[mask[order]][:_SAMPLE_SIZE] for mask in (is_labeled, ~is_labeled)]
    if not is_labeled.any() or len(is_labeled) <= graph.params.neighbor_count:
        return 0.0
    labeled, unlabeled = (sample_neighbors(backend, graph, indices) for indices in samples)
    has_labels = is_labeled[labeled.indices]
    gaps = has_labels.mean(0) - is_labeled[unlabeled.indices].mean(0)
    standard_error = np.sqrt(is_labeled.var() * sum(1 / len(indices) for indices in samples))
    if gaps[0] < _MIN_Z_SCORE * standard_error or gaps[_FAR_RANKS].mean() > _MAX_FAR_GAP_RATIO * gaps[0]:
        return 0.0
    # The radius ends where the fraction of neighbors that are copies falls below a minimum.
    far_rate = has_labels[:, _FAR_RANKS].mean()
    gains = (has_labels - far_rate - _MIN_COPY_FRACTION * (1 - far_rate)).ravel()
    ratios = (labeled.distances / (labeled.distances[:, -1:] + 1e-30)).ravel()
    order = np.argsort(ratios)
    ratio = float(ratios[order[gains[order].cumsum().argmax()]])
    return (1 + _RADIUS_MARGIN * ratio) * ratio
