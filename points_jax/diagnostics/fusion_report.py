"""The fusion's weights, its preservation of neighbors, and its displacement from a previous model."""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.runtime import arrays, threads
from points_jax.runtime.ops import compute_squared_distances
from points_jax.serialization.records import StoredAs
from points_jax.stats import procrustes

_NEIGHBOR_COUNT = 10
_QUERY_COUNT = 256
_HOLDOUT_STRIDE = 5  # every fifth shared node is held out of the rotation's fit
_TIE_RTOL = 1e-4


class Movement(NamedTuple):
    """Medians over the nodes that a refit shares with the previous model.

    Attributes:
      node_count: the number of shared nodes.
      distance: between a node's two fused vectors, divided by the median distance between two nodes.
      cosine: between those vectors, after centering.
      held_out_cosine: the same, for nodes that are held out of the rotation's fit.
    """

    node_count: Annotated[int, StoredAs("shared_nodes")]
    distance: Annotated[float, StoredAs("distance")]
    cosine: Annotated[float, StoredAs("cosine")]
    held_out_cosine: Annotated[float, StoredAs("held_out_cosine")]

    def __str__(self) -> str:
        return (
            f"The {self.node_count:,} nodes shared with the previous model moved by {self.distance:.0%} "
            f"of the median distance between nodes (median cosine {self.cosine:.2f})."
        )


class FusionReport(NamedTuple):
    """The default method's fusion weights, after scaling by `strength`.

    Attributes:
      smoothing: from 0 for the unchanged embeddings, to 1 for the mean of each node's neighbors.
      attributes: the attributes' fraction of the fused vectors' variance.
      neighbors_kept: the mean overlap of a node's ten nearest neighbors before and after fusion.
      movement: None without a previous model.
    """

    strength: Annotated[float, StoredAs("strength")]
    smoothing: Annotated[float, StoredAs("smoothing")]
    attributes: Annotated[float, StoredAs("attribute_share")]
    neighbors_kept: Annotated[float, StoredAs("neighbors_kept")]
    movement: Annotated[Movement | None, StoredAs("/report/movement", flag="/report/has_movement")]

    def format_lines(self) -> list[str]:
        """Returns the report as one sentence per line."""
        return [
            f"Fusion at strength {self.strength:g}: the embeddings are {self.smoothing:.0%} smoothed, and "
            f"attributes are {self.attributes:.0%} of the variance.",
            f"Nodes keep {self.neighbors_kept:.1f} of their {_NEIGHBOR_COUNT} nearest neighbours.",
            *([str(self.movement)] if self.movement else []),
        ]

    def __str__(self) -> str:
        return "\n".join(self.format_lines())


def compute_neighbor_overlap(embeddings: np.ndarray, fused: np.ndarray) -> float:
    """Computes how many of a node's ten nearest neighbors in `fused` are also so in `embeddings`.

    Args:
      embeddings: (n, d), a shuffled sample of nodes. The first 256 are the queries.
      fused: (n, e), the same nodes after fusion.

    Returns:
      The mean over the queries, from 0 to 10. A tie with the last neighbor counts as a neighbor.
    """
    k = min(_NEIGHBOR_COUNT, len(fused) - 1)
    if k < 1:
        return float(_NEIGHBOR_COUNT)
    distances, fused_distances = threads.thread_map(_compute_query_distances, [embeddings, fused])
    radii = np.partition(distances, k - 1, axis=1)[:, k - 1 : k] * (1 + _TIE_RTOL) + 1e-12
    neighbor_indices = np.argpartition(fused_distances, k - 1, axis=1)[:, :k]
    return _NEIGHBOR_COUNT * float(np.mean(np.take_along_axis(distances, neighbor_indices, 1) <= radii))


def compute_movement(
    unaligned: np.ndarray, aligned: np.ndarray, previous: np.ndarray, node_count: int
) -> Movement:
    """Measures how far a refit moved the fused vectors of a sample of the shared nodes.

    Args:
      unaligned: (n, d), their new vectors before alignment to the previous model.
      aligned: (n, e), the same after alignment.
      previous: (n, e), their vectors in the previous model.
      node_count: the number of shared nodes, sampled or not.
    """
    center = np.median(previous, axis=0)
    displacements = np.linalg.norm(previous - aligned, axis=1)
    pair_distances = np.linalg.norm(previous - np.roll(previous, 1, 0), axis=1)
    distance = float(np.median(displacements) / (np.median(pair_distances) or pair_distances.mean() or 1))
    holdout_mask = np.arange(len(unaligned)) % _HOLDOUT_STRIDE == 0
    alignment = procrustes.fit_procrustes(unaligned[~holdout_mask], previous[~holdout_mask])
    held_out = alignment(unaligned[holdout_mask])
    cosine = _compute_median_cosine(aligned - center, previous - center)
    held_out_cosine = _compute_median_cosine(held_out - center, previous[holdout_mask] - center)
    return Movement(node_count, distance, cosine, held_out_cosine)


def _compute_median_cosine(left: np.ndarray, right: np.ndarray) -> float:
    """Computes the median cosine between corresponding rows. A zero row gives 1."""
    norm_products = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return float(np.median(((left * right).sum(1) + 1e-12) / (norm_products + 1e-12)))


def _compute_query_distances(points: np.ndarray) -> np.ndarray:
    """Computes float64 squared distances from the first rows to all rows, with infinity on the diagonal."""
    queries = points[:_QUERY_COUNT].astype(np.float64)
    blocks = (points[span].astype(np.float64) for span in arrays.split_rows(*points.shape))
    distances = np.hstack([compute_squared_distances(queries, block) for block in blocks])
    np.fill_diagonal(distances, np.inf)
    return distances
