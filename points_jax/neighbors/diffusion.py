"""Random walks on a weighted neighbor graph."""

from typing import Annotated, NamedTuple

from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, RowSharded, cast_array, get_namespace
from points_jax.serialization.records import StoredAs


class WeightedEdges(NamedTuple):
    """Weighted edges from each of n nodes to k fitted nodes, as two (n, k) arrays."""

    indices: Annotated[Array, StoredAs("nodes")]
    weights: Annotated[Array, StoredAs("weights")]

    def normalize_weights(self) -> "WeightedEdges":
        """Scales each node's weights to sum to one, which makes them transition probabilities."""
        totals = self.weights.sum(1, keepdims=True)
        return WeightedEdges(self.indices, self.weights / get_namespace(totals).maximum(totals, 1e-12))


def compute_weighted_sum(weights: Array, rows: Array) -> Array:
    """Computes Σⱼ weights[i, j] · rows[i, j].

    Args:
      weights: (n, k).
      rows: (n, k, width).

    Returns:
      (n, width), in the dtype of `weights`.
    """
    return (weights[:, None] @ cast_array(rows, weights.dtype))[:, 0]


def smooth_rows(
    node_values: Array, edges: WeightedEdges, table: RowSharded[Array], self_loop_weight: float
) -> Array:
    """Takes one step of a lazy random walk.

    Args:
      node_values: (n, width), each node's own row.
      edges: (n, k), with weights that sum to one, or to zero for a node that keeps its row.
      table: (node_count, width), the rows of the fitted nodes.
      self_loop_weight: the weight of `node_values`. The neighbors share the rest.

    Returns:
      (n, width) smoothed rows.
    """
    neighbor_means = compute_weighted_sum(edges.weights, ring.gather_rows(table, edges.indices))
    has_edges = edges.weights.any(1, keepdims=True)
    own_weights = get_namespace(has_edges).where(has_edges, self_loop_weight, 1).astype(edges.weights.dtype)
    return (1 - self_loop_weight) * neighbor_means + own_weights * node_values
