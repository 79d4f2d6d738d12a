"""Active learning: selects the unknown nodes that are most informative to label.

They minimize the uncertainty-weighted distance from each unknown node to its nearest known one. Distances are
in the concatenation of the fused vectors, which have the clusters, and the embeddings, which have the detail.
Random nodes are interleaved, since a selection alone is biased as a sample of the nodes.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from points_jax.config import validate_integer
from points_jax.diagnostics.applicability_domain import compute_novelty_weight
from points_jax.runtime.arrays import split_rows
from points_jax.stats import pca
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.review.facility_location import select_facilities
from points_jax.tables.review.suspects import to_object_cells
from points_jax.tables.schema import Schema

_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_SUGGESTION = 8192, 32
_MAX_KNOWN_COUNT = 8192
_COMPONENT_COUNT = 64
_MAX_CATEGORICAL_COUNT = 20  # columns whose class probabilities enter the uncertainty
# A biased sample harms a regression more than a classifier.
CATEGORICAL_RANDOM_FRACTION, REGRESSION_RANDOM_FRACTION = 0.2, 0.5

# Maps a count, distinct candidates, their multiplicities and the covered nodes to candidate indices.
type Selector = Callable[[int, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def suggest_nodes(count: int, arrays: NodeArrays, schema: Schema, vectors: np.ndarray) -> np.ndarray:
    """Returns up to `count` indices of unknown nodes, in the order in which to label them."""

    def select_uncertain(
        count: int, sample: np.ndarray, multiplicities: np.ndarray, covered_indices: np.ndarray
    ) -> np.ndarray:
        node_indices = np.concatenate([sample, covered_indices])
        reduced = (gather_reduced(array, node_indices) for array in (arrays.fused, vectors))
        blocks = [pca.scale_to_unit_variance(block) for block in reduced]
        points, existing = np.split(np.hstack(blocks, dtype=np.float32), [len(sample)])
        existing = existing if len(existing) else np.zeros_like(points[:1])
        uncertainty = _compute_uncertainty(arrays, schema, sample)
        return select_facilities(count, points, existing, uncertainty, multiplicities)

    is_categorical = all(isinstance(encoder, CategoricalEncoder) for encoder, _ in schema.imputable)
    random_fraction = CATEGORICAL_RANDOM_FRACTION if is_categorical else REGRESSION_RANDOM_FRACTION
    return mix_suggestions(
        count, vectors, _find_unknown_nodes(arrays, schema), random_fraction, select_uncertain
    )


def mix_suggestions(
    count: int, vectors: np.ndarray, unknown_mask: np.ndarray, random_fraction: float, select: Selector
) -> np.ndarray:
    """Interleaves random unknown nodes with those of `select`, for which the random ones count as covered.

    Args:
      vectors: (node_count, d). Duplicate and zero rows come last.
      unknown_mask: (node_count,) bool, the candidates.
      random_fraction: of every prefix of the result, rounded down.

    Returns:
      Up to `count` distinct node indices.
    """
    validate_integer(count, "count", 0)
    rng = np.random.default_rng(0)
    candidates, hashes = rng.permutation(np.flatnonzero(unknown_mask)), _hash_rows(vectors)
    candidate_hashes, count = pd.Index(hashes[candidates]), min(count, len(candidates))
    informative_mask = (candidate_hashes != 0) & ~candidate_hashes.isin(hashes[~unknown_mask])
    distinct = candidates[informative_mask & ~candidate_hashes.duplicated()]
    random_mask = np.diff(np.floor(random_fraction * np.arange(min(count, len(distinct)) + 1))) > 0
    random_indices = distinct[: random_mask.sum()]
    sample = candidates[informative_mask & ~candidate_hashes.isin(hashes[random_indices])]
    sample = sample[: max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_SUGGESTION * count)]
    selected = sample[:0]
    if len(random_mask):
        _, first_indices, multiplicities = np.unique(hashes[sample], return_index=True, return_counts=True)
        sample, known_indices = sample[first_indices], np.flatnonzero(~unknown_mask)
        # If the covered nodes were denser than the sample, no sampled node would reduce any distance.
        covered_indices = rng.permutation(np.concatenate([known_indices, random_indices]))
        covered_indices = covered_indices[: min(_MAX_KNOWN_COUNT, len(sample))]
        selected = sample[
            select(len(random_mask) - len(random_indices), sample, multiplicities, covered_indices)
        ]
    positions = np.concatenate([np.flatnonzero(random_mask), np.flatnonzero(~random_mask)[: len(selected)]])
    mixed = np.concatenate([random_indices, selected])[np.argsort(positions)]
    return pd.unique(np.concatenate([mixed, distinct, candidates]))[:count]


def build_form(ids: pd.Index, cells: Mapping[str, pd.Series]) -> pd.DataFrame:
    """Returns the table's columns for `ids`, empty except for their observed `cells`, such as a name."""
    observed = {name: to_object_cells(column[column.index.isin(ids)]) for name, column in cells.items()}
    return pd.DataFrame({name: column.reindex(ids) for name, column in observed.items()}, ids)


def _find_unknown_nodes(arrays: NodeArrays, schema: Schema) -> np.ndarray:
    """Masks the nodes without attributes; if there are none, those that lack the least observed column."""
    unknown_mask = ~np.any(arrays.observed, axis=1)
    first_features = [span.start for _, span in schema.imputable]
    if unknown_mask.any() or not first_features:
        return unknown_mask
    return ~arrays.observed[:, first_features[arrays.observed[:, first_features].sum(0).argmin()]]


def gather_reduced(vectors: np.ndarray, node_indices: np.ndarray) -> np.ndarray:
    """Gathers rows, and projects them on their principal components if the sample is large."""
    if len(node_indices) <= _MIN_SAMPLE_SIZE + _MAX_KNOWN_COUNT or vectors.shape[1] <= _COMPONENT_COUNT:
        return vectors[node_indices]
    sample = vectors[node_indices[:: len(node_indices) // _MIN_SAMPLE_SIZE]]
    center = sample.mean(0)
    axes = pca.fit_pca(pca.scale_to_unit_variance(sample).astype(np.float32), _COMPONENT_COUNT).axes
    blocks = split_rows(len(node_indices), len(axes))
    return np.concatenate([(vectors[node_indices[rows]] - center) @ axes for rows in blocks])


def _hash_rows(vectors: np.ndarray) -> np.ndarray:
    """Hashes each row's bytes. A row of zeros gets 0."""
    factors = np.random.default_rng(0).integers(1 << 63, size=vectors[0].nbytes, dtype=np.uint64)
    blocks = (np.ascontiguousarray(vectors[rows] + 0) for rows in split_rows(*vectors.shape))  # −0 becomes 0
    return np.concatenate([np.einsum("ij,j->i", block.view(np.uint8), factors) for block in blocks])


def _compute_uncertainty(arrays: NodeArrays, schema: Schema, node_indices: np.ndarray) -> np.ndarray:
    """Averages over the columns, in [0, 1]: one minus the class margin, or else the expected error."""
    column_count = max(len(schema.imputable), 1)
    uncertainty = np.nan_to_num(arrays.expected_error[node_indices] / column_count, nan=1).clip(0, 1)
    if categorical := [(e, span) for e, span in schema if isinstance(e, CategoricalEncoder) and e.width]:
        columns = categorical[:_MAX_CATEGORICAL_COUNT]
        ambiguities = [_compute_ambiguity(arrays, encoder, span, node_indices) for encoder, span in columns]
        fraction = len(categorical) / column_count
        uncertainty = uncertainty + fraction * (np.mean(ambiguities, axis=0) - uncertainty)
    extrapolation = compute_novelty_weight(np.nan_to_num(arrays.familiarity[node_indices].min(1), nan=1))
    return np.maximum(uncertainty, extrapolation) + 1e-3


def _compute_ambiguity(
    arrays: NodeArrays, encoder: CategoricalEncoder, span: slice, indices: np.ndarray
) -> np.ndarray:
    """Computes one minus the margin between the top two classes of the nodes at `indices`."""
    predictions = arrays.get_held_out_predictions(encoder, span, indices)
    predictions = predictions._replace(features=encoder.unscale_features(arrays.attributes[indices, span]))
    ambiguities = []
    for block in predictions.split_blocks(len(encoder.levels)):
        top_k = block.top_classes
        probabilities = encoder.predict_probabilities(block) if top_k is None else top_k.probabilities
        ascending = np.sort(np.pad(probabilities, [(0, 0), (1, 0)]), axis=1)
        ambiguities.append(1 - ascending[:, -1] + ascending[:, -2])
    return np.concatenate(ambiguities)
