"""A test of whether one new node is unlike all the fitted ones, as a node of a new class is.

The score is the node's distance to its nearest fitted nodes, over the root of those nodes' own distance: a
compromise between the k-NN distance and the local outlier factor.
"""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.auto.graph import GraphFit, sample_neighbors
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs

_NEIGHBOR_COUNT = 4
_FALSE_POSITIVE_RATE = 0.06
_SAMPLE_SIZE = 8192


class OutlierModel(NamedTuple):
    """The fitted nodes' (n,) mean squared distances to their nearest, and the largest inlier's score."""

    spacings: Annotated[RowSharded[Array], StoredAs("spacings")]
    threshold: Annotated[Array, StoredAs("threshold")]

    def find_outliers(self, neighbors: Neighbors) -> Array:
        """Returns (n,) bool for new nodes that have these fitted `neighbors`."""
        indices, distances = (part[:, :_NEIGHBOR_COUNT] for part in neighbors)
        return _compute_scores(distances, ring.gather_rows(self.spacings, indices)) > self.threshold


def fit_outlier_model(backend: Backend, graph: GraphFit, copy_radii: np.ndarray) -> OutlierModel:
    """Fits to the neighbors of the fitted nodes, except those within their (n,) `copy_radii`."""
    output_backend, radii = backend.output_backend, pad_rows(copy_radii, len(graph.distances))
    rows = output_backend.shard_rows((graph.distances, radii))
    spacings = output_backend.map_elementwise(_compute_spacings, *rows)
    indices = np.random.default_rng(0).permutation(len(copy_radii))[:_SAMPLE_SIZE]
    neighbors = sample_neighbors(backend, graph, indices)
    columns = _select_columns(neighbors.distances, copy_radii[indices])
    nearest, distances = (np.take_along_axis(part, columns, axis=1) for part in neighbors)
    scores = _compute_scores(distances, backend.to_host(spacings)[nearest])
    # The infinite score stands for the new node, as in conformal prediction.
    threshold = np.quantile(
        np.append(scores, np.float32("inf")), 1 - _FALSE_POSITIVE_RATE, method="inverted_cdf"
    )
    return OutlierModel(RowSharded(backend.shard_rows(spacings)), np.asarray(threshold, np.float32))


def _select_columns(distances: Array, copy_radii: Array) -> Array:
    """Returns the columns of the nearest neighbors that are not copies."""
    xp, copy_counts = get_namespace(distances), (distances <= copy_radii[:, None]).sum(1, keepdims=True)
    return xp.minimum(copy_counts + xp.arange(_NEIGHBOR_COUNT)[None], distances.shape[1] - 1)


def _compute_spacings(distances: Array, copy_radii: Array) -> Array:
    xp = get_namespace(distances)
    nearest = xp.take_along_axis(distances, _select_columns(distances, copy_radii), axis=1)
    return xp.nan_to_num(nearest, posinf=0).mean(1)


def _compute_scores(distances: Array, neighbor_spacings: Array) -> Array:
    return distances.mean(1) / get_namespace(distances).sqrt(neighbor_spacings.mean(1) + 1e-12)
