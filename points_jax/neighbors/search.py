"""The entry points: builds a k-nearest-neighbor graph and its index, and queries that index."""

import dataclasses
import functools
from typing import Annotated

import jax
import numpy as np

from points_jax.neighbors.distances import Corpus, compute_masked_norms
from points_jax.neighbors.exact import host, scan
from points_jax.neighbors.ivf import probing
from points_jax.neighbors.ivf.lists import TILE_SIZE, IvfIndex
from points_jax.neighbors.ivf.probing import ProbeState
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, pytree
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.host import HostBackend
from points_jax.serialization.records import StoredAs

_DEFAULT_RECALL_K = 10  # the nearest few neighbors carry most of any weight
_MAX_EXACT_NODES_ON_CPU, _MAX_EXACT_NODES_ON_ACCELERATOR = 50_000, 1 << 21


@pytree
class Index:
    """The rows that a search used, for later queries.

    Attributes:
      corpus: the rows.
      node_indices: the ascending node index of each row, if the corpus is a subset of the nodes.
      ivf: the inverted lists, or None for exact search.
    """

    corpus: Annotated[RowSharded[Corpus], StoredAs()]
    node_indices: Annotated[Array | None, StoredAs("nodes", flag="subset")] = None
    ivf: Annotated[IvfIndex | None, StoredAs(flag="approximate")] = None


@dataclasses.dataclass(frozen=True)
class SearchState:
    """The index of a search, and what later searches can reuse. `probe_state` is None if it was exact."""

    index: Index
    probe_state: ProbeState | None = None

    @property
    def recall(self) -> float | None:
        """The recall that was measured on a sample, or None if the search was exact."""
        return None if self.probe_state is None else self.probe_state.recall


def build_knn_graph(
    backend: Backend,
    points: Array,
    node_count: int,
    k: int,
    *,
    corpus_mask: np.ndarray | None = None,
    reuse_centroids_from: SearchState | None = None,
    recall_k: int = _DEFAULT_RECALL_K,
    exact: bool | None = None,
    seed: int = 0,
) -> tuple[Neighbors, SearchState]:
    """Finds each row's `k` nearest other rows by squared Euclidean distance.

    On a device, an exact search is one program, which depends only on `k` and the shape of `points`.

    Args:
      backend: where the arrays are kept.
      points: (padded_count, d) float32.
      node_count: rows from here on are padding.
      k: the number of neighbors.
      corpus_mask: (node_count,) bool, the rows that may be neighbors. None allows all.
      reuse_centroids_from: an earlier search of `points`, whose IVF centroids may be reused.
      recall_k: an approximate search reaches 96% recall@`recall_k` on a sample of rows.
      exact: whether the result must be exact. None chooses by size and device.
      seed: for the samples of an approximate search.

    Returns:
      (padded_count, k) neighbors, sorted by distance and then by index, and the state of the search.
    """
    row_count, spec, is_host = len(points), backend.spec, backend.is_host
    valid_mask = np.arange(row_count) < node_count
    if corpus_mask is not None:
        valid_mask[:node_count] = corpus_mask[:node_count]
    if exact is None:
        max_nodes = _MAX_EXACT_NODES_ON_CPU if spec.is_cpu else _MAX_EXACT_NODES_ON_ACCELERATOR
        exact = min(node_count, 2 * int(valid_mask.sum())) <= max_nodes
    if is_host or not exact:
        surplus_indices, original_indices = _find_surplus_duplicates(backend, points, valid_mask, k)
        valid_mask[surplus_indices] = False
        corpus = build_corpus(backend, points, valid_mask)
    if not exact:
        members, ivf_backend = np.flatnonzero(valid_mask), _get_ivf_backend(backend)
        previous = reuse_centroids_from.probe_state if reuse_centroids_from else None
        arguments = members, node_count, k, min(recall_k, k), seed, previous
        if result := probing.search_approximately(ivf_backend, corpus, *arguments):
            neighbors, state = result
            ivf = None if spec.mesh else state.ivf  # a later query would visit every device anyway
            return neighbors, SearchState(Index(RowSharded(corpus), ivf=ivf), state)
    if not is_host:
        neighbors, norms = backend.map_rows(
            scan.search_self, points, valid_mask, k=k, spec=spec, block_size=row_count
        )
        return neighbors, SearchState(Index(RowSharded(Corpus(points, norms))))
    if corpus_mask is None:
        neighbors = host.search_self_join(corpus, k)
        neighbors.indices[surplus_indices], neighbors.distances[surplus_indices] = original_indices, 0
        return neighbors, SearchState(Index(RowSharded(corpus)))
    members, self_indices = np.flatnonzero(valid_mask), np.arange(node_count, dtype=np.int32)
    index = build_subset_index(np.asarray(points)[members], members)
    indices, distances = dataclasses.replace(backend, eager=True).map_rows(
        query_index, points[:node_count], self_indices, index=index, k=k, spec=spec
    )
    return Neighbors(pad_rows(indices, row_count), pad_rows(distances, row_count, np.inf)), SearchState(index)


def search_with_shared_probes(
    backend: Backend, points: Array, node_count: int, k: int, base_search: SearchState
) -> tuple[Neighbors, Index]:
    """Finds neighbors in a second space, among the pairs that `base_search` compared in the first.

    Inverted lists of a noisy second space would be useless, and its search then quadratic.

    Args:
      backend: where the arrays are kept.
      points: (padded_count, d) float32, the same nodes in the second space.
      node_count: rows from here on are padding.
      k: the number of neighbors.
      base_search: the search of the first space. If it was exact, so is this one.

    Returns:
      (padded_count, k) neighbors, and an index whose queries need `routing_points`.
    """
    if base_search.probe_state is None:
        neighbors, state = build_knn_graph(backend, points, node_count, k, exact=True)
        return neighbors, state.index
    corpus = build_corpus(backend, points, np.arange(len(points)) < node_count)
    neighbors = probing.search_probed_tiles(_get_ivf_backend(backend), corpus, base_search.probe_state, k)
    return neighbors, Index(RowSharded(corpus), ivf=base_search.index.ivf)


def query_index(
    points: Array,
    self_indices: Array,
    index: Index,
    k: int,
    spec: DeviceSpec,
    routing_points: Array | None = None,
) -> Neighbors:
    """Finds each point's `k` nearest nodes in `index`. It is a kernel, for NumPy or JAX arrays.

    Args:
      points: (n, d) float32.
      self_indices: (n,), the node that each point must skip, or −1.
      index: from `build_knn_graph` or `search_with_shared_probes`.
      k: the number of neighbors.
      spec: the device to tune for.
      routing_points: the same points in the first space, for an index of `search_with_shared_probes`.

    Returns:
      (n, k) neighbors.
    """
    xp = get_namespace(points)
    if (ivf := index.ivf) is not None:
        return ops.map_blocks(
            functools.partial(probing.query_lists, points=index.corpus.rows.points, ivf=ivf, k=k, spec=spec),
            *(points, self_indices, points if routing_points is None else routing_points),
            block_size=spec.get_block_size(ivf.tile_budget * TILE_SIZE * points.shape[1]),
        )
    if index.node_indices is not None:
        positions = xp.searchsorted(index.node_indices[:-1], self_indices)
        self_positions = xp.where(index.node_indices[positions] == self_indices, positions, -1)
        indices, distances = query_index(points, self_positions, Index(index.corpus), k, spec)
        return Neighbors(xp.where(xp.isinf(distances), 0, index.node_indices[indices]), distances)
    if isinstance(points, np.ndarray):
        return host.search_queries(points, np.asarray(self_indices), index.corpus.rows, k)
    return scan.search_corpus(points, self_indices, index.corpus, k, spec)


def build_corpus(backend: Backend, points: Array, valid_mask: np.ndarray) -> Corpus:
    """Returns a corpus of the (n, d) `points`, in which rows outside the (n,) `valid_mask` are masked."""
    return Corpus(points, backend.map_elementwise(compute_masked_norms, points, valid_mask))


def build_subset_index(points: np.ndarray, node_indices: np.ndarray) -> Index:
    """Returns an exact host index of the (l, d) `points` of the nodes with ascending `node_indices`."""
    backend = HostBackend()
    size = backend.get_bucket_size(len(points))
    corpus = build_corpus(backend, pad_rows(points, size), np.arange(size) < len(points))
    return Index(RowSharded(corpus), pad_rows(node_indices.astype(np.int32), size, np.iinfo(np.int32).max))


def _get_ivf_backend(backend: Backend) -> Backend:
    """Returns `backend` set to compile its kernels and gathers, as an approximate search is large."""
    return dataclasses.replace(backend, eager=False, returns_numpy=False)


def _find_surplus_duplicates(
    backend: Backend, points: Array, valid_mask: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Finds the rows that follow k + 1 identical ones, and for each the first `k` of those.

    Such rows are never neighbors, and their ties would defeat certification.
    """
    hashes = np.asarray(backend.to_host(backend.map_elementwise(scan.hash_rows, points)))

    def find_runs(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        positions, sorted_hashes = np.arange(len(members)), hashes[members]
        starts = np.maximum.accumulate(np.where(sorted_hashes != np.roll(sorted_hashes, 1), positions, 0))
        return starts, positions - starts > k

    members = np.flatnonzero(valid_mask)
    members = members[np.argsort(hashes[members], kind="stable")]
    run_starts, surplus_mask = find_runs(members)
    if surplus_mask.any():  # exclude hash collisions
        positions = np.flatnonzero(np.isin(run_starts, run_starts[surplus_mask]))
        pairs = np.column_stack([members[positions], members[run_starts[positions]]]).astype(np.int32)
        members = members[positions[backend.map_rows(_are_rows_equal, pairs, points=RowSharded(points))]]
        run_starts, surplus_mask = find_runs(members)
    return members[surplus_mask], members[run_starts[surplus_mask, None] + np.arange(k)]


def _are_rows_equal(pairs: jax.Array, points: RowSharded[jax.Array]) -> jax.Array:
    rows = ring.gather_rows(points, pairs)
    return (rows[:, 0] == rows[:, 1]).all(1)
