"""Random walks, and skip-gram over them, for DeepWalk and node2vec."""

import numpy as np
from scipy import sparse

from experiments.embedders import skip_gram

WINDOW_RADIUS = 10


def sample_walks(
    adjacency: sparse.csr_array, walks_per_node: int, length: int, seed: int, p: float = 1.0, q: float = 1.0
) -> np.ndarray:
    """Returns (walks_per_node * node_count, length) node indices. An isolated node gets a self-loop.

    A transition has weight 1/p to the previous node, 1 to that node's neighbors, and 1/q to any other.
    Rejection sampling from uniform proposals avoids an alias table for each edge.
    """
    rng = np.random.default_rng(seed)
    graph = sparse.csr_array(adjacency + sparse.diags_array(adjacency.sum(axis=1) == 0, dtype=float))
    degrees = np.diff(graph.indptr)

    def sample_neighbors(nodes: np.ndarray) -> np.ndarray:
        return graph.indices[graph.indptr[nodes] + rng.integers(degrees[nodes])]

    starts = np.concatenate([rng.permutation(len(degrees)) for _ in range(walks_per_node)])
    steps = [starts, sample_neighbors(starts)]
    while len(steps) < length:
        next_nodes, pending = np.empty_like(starts), np.arange(len(starts))
        while len(pending):
            previous, proposed = steps[-2][pending], sample_neighbors(steps[-1][pending])
            weights = np.select([proposed == previous, graph[previous, proposed] > 0], [1 / p, 1], 1 / q)
            next_nodes[pending] = proposed
            pending = pending[rng.uniform(0, max(1 / p, 1, 1 / q), len(pending)) >= weights]
        steps.append(next_nodes)
    return np.column_stack(steps)


def sample_windows(walks: np.ndarray, token_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the nodes around each flat index of `walks`, along a new axis of length 2 * WINDOW_RADIUS.

    As in word2vec, each window's radius is uniform in [1, WINDOW_RADIUS]. Positions beyond that radius or
    outside the walk hold `skip_gram.PADDING_INDEX`.
    """
    offsets = np.r_[-WINDOW_RADIUS:0, 1 : WINDOW_RADIUS + 1]
    centers = token_indices[..., None]
    positions = centers % walks.shape[1] + offsets
    radii = rng.integers(1, WINDOW_RADIUS, centers.shape, endpoint=True)
    window_mask = (abs(offsets) <= radii) & (positions >= 0) & (positions < walks.shape[1])
    return np.where(window_mask, walks.take(centers + offsets, mode="clip"), skip_gram.PADDING_INDEX)


def embed_walks(walks: np.ndarray, dimensions: int, seed: int) -> np.ndarray:
    """Returns (node_count, dimensions) embeddings from one epoch of skip-gram, without subsampling."""
    rng = np.random.default_rng([seed, 1])  # independent of the stream that sampled the walks
    # Shuffling keeps a batch from summing many updates of the few nodes in one walk.
    order = rng.permutation(walks.size)

    def sample_chunk(chunk_index: int) -> tuple[np.ndarray, np.ndarray]:
        chunk = np.arange(skip_gram.CHUNK_SIZE).reshape(skip_gram.CHUNK_SHAPE)
        token_indices = order.take(chunk_index * skip_gram.CHUNK_SIZE + chunk, mode="wrap")
        return sample_windows(walks, token_indices, rng), walks.take(token_indices)

    return skip_gram.train_embeddings(sample_chunk, walks.size, np.bincount(walks.ravel()), dimensions, rng)
