"""`suggest_rows`: the nodes to label first, chosen from the embeddings alone."""

import numpy as np
import pandas as pd

from points_jax.api.nearest import nearest_neighbors
from points_jax.stats import pca
from points_jax.tables.join import make_node_ids
from points_jax.tables.read_sources import EmbeddingsInput, LoadedSources, read_sources
from points_jax.tables.review import suggestion
from points_jax.tables.review.facility_location import select_facilities

_NEIGHBOR_COUNT, _SMOOTHING_STEP_COUNT = 10, 2
_MAX_SPATIAL_WIDTH = 8  # up to here, rows are coordinates, whose norms matter


def suggest_rows(
    embeddings: EmbeddingsInput,
    count: int,
    *,
    embedding_id_column: str | None = None,
    encoding: str = "utf-8",
) -> pd.Index:
    """Chooses the nodes to label where none has a label yet. Later rounds use `TableResult.suggest`.

    Every second node is random. The others are centers of the clusters that those leave uncovered.

    Args:
      embeddings, embedding_id_column, encoding: as for `fuse_tables`.
      count: the number of nodes, or all if there are fewer.

    Returns:
      Their ids, in the order in which to label them.
    """
    sources = read_sources(embeddings, id_column=embedding_id_column, encoding=encoding)
    vectors = _concatenate_sources(sources)

    def select_centers(
        count: int, sample: np.ndarray, multiplicities: np.ndarray, covered_indices: np.ndarray
    ) -> np.ndarray:
        smoothed = _smooth_rows(suggestion.gather_reduced(vectors, np.concatenate([sample, covered_indices])))
        points, existing = np.split(smoothed, [len(sample)])
        existing = existing if len(existing) else points[:1]
        return select_facilities(count, points, existing, np.ones(len(sample)), multiplicities)

    unknown_mask, fraction = np.ones(len(vectors), bool), suggestion.REGRESSION_RANDOM_FRACTION
    indices = suggestion.mix_suggestions(count, vectors, unknown_mask, fraction, select_centers)
    return make_node_ids(sources.ids, sources.node_count, sources.id_name, sources.id_name)[indices]


def _concatenate_sources(sources: LoadedSources) -> np.ndarray:
    """Returns one source as it is. Several are standardized, so a node that lacks one gets its mean."""
    if not sources.is_named:
        return next(iter(sources.by_name.values())).values
    blocks = []
    for name, source in sources.by_name.items():
        row_mask = np.nan_to_num(source.values).any(1)
        blocks.append(np.zeros((sources.node_count, source.values.shape[1]), np.float32))
        if row_mask.any():
            blocks[-1][sources.node_indices[name][row_mask]] = pca.scale_to_unit_variance(
                source.values[row_mask]
            )
    return np.hstack(blocks)


def _smooth_rows(rows: np.ndarray) -> np.ndarray:
    """Averages each row with its nearest neighbors, which tightens the clusters."""
    points = pca.scale_to_unit_variance(rows).astype(np.float32)
    if points.shape[1] > _MAX_SPATIAL_WIDTH:
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
    if len(points) > _NEIGHBOR_COUNT:
        neighbor_indices = nearest_neighbors(points, _NEIGHBOR_COUNT).indices
        for _ in range(_SMOOTHING_STEP_COUNT):
            points = (points + sum(points[indices] for indices in neighbor_indices.T) / _NEIGHBOR_COUNT) / 2
    return points
