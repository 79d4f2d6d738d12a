"""The evidence for a predicted cell: the known rows near its node that have a value in its column."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.auto.pipeline import AutoPredictor, FusionPredictor
from points_jax.config import validate_integer
from points_jax.errors import InputError
from points_jax.io.files import format_examples
from points_jax.io.ids import match_ids
from points_jax.runtime.arrays import split_rows
from points_jax.stats.knn_regression import compute_kriging_weights
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.suspects import to_object_cells

_NEIGHBOR_COUNT, _DECAY, _NUGGET = 32, 2.5, 0.3  # as in the default method's vote of known neighbors


class Evidence(NamedTuple):
    """The `node_indices` of known nodes by descending `weights`, which are positive and sum to 1."""

    node_indices: np.ndarray
    weights: np.ndarray


def explain_cell(table: NodeTable, node_id: object, name: str, count: int) -> pd.DataFrame:
    """Builds `TableResult.explain`."""
    validate_integer(count, "count", 1)
    if table.is_out_of_sample:
        raise InputError(
            "A model does not store the table's cells, so `explain` needs a result of `fuse_tables`. "
            "Add the new nodes to its embeddings."
        )
    if name not in table.schema.used_names:
        raise InputError(
            f"{name!r} is not a fused column. Use {format_examples(table.schema.used_names, 10)}."
        )
    node_indices = match_ids(pd.Index([node_id], tupleize_cols=False), table.ids)[0]
    if node_indices[0] < 0:
        raise InputError(f"No node has the id {node_id!r}. The ids are {format_examples(table.ids)}.")
    return build_evidence_table(table, name, find_evidence(table, name, node_indices)[0], count)


def build_evidence_table(table: NodeTable, name: str, evidence: Evidence, count: int) -> pd.DataFrame:
    """Returns `id`, `value` in the column `name`, and `weight` of the first `count` nodes of `evidence`."""
    indices, weights = (array[:count] for array in evidence)
    values = to_object_cells(table.cells[name].iloc[np.searchsorted(table.node_indices, indices)])
    return pd.DataFrame({"id": table.ids[indices], "value": values.to_numpy(), "weight": weights})


def find_evidence(table: NodeTable, name: str, node_indices: np.ndarray) -> list[Evidence]:
    """Weighs the nearest nodes that have a usable cell in the column `name`, for each of `node_indices`.

    The weights are kriging weights, so similar neighbors share theirs. As in a held-out prediction, a known
    node and its copies are no evidence for it.
    """
    observed_mask = table.arrays.observed[:, table.schema.spans[name].start]
    known_indices = np.flatnonzero(observed_mask & (table.model.row_indices >= 0))
    queries, groups = _compute_points(table, node_indices), table.arrays.representatives
    distances = np.empty((len(queries), len(known_indices)), np.float32)
    for rows in split_rows(len(known_indices), queries.shape[1]):
        points = _compute_points(table, known_indices[rows])
        distances[:, rows] = np.square(points).sum(1) - 2 * queries @ points.T
    evidence = []
    for node_index, query, row in zip(node_indices, queries, distances, strict=True):
        own_group = groups[node_index] if observed_mask[node_index] else -1
        allowed_mask = groups[known_indices] != own_group
        indices = known_indices[allowed_mask][np.argsort(row[allowed_mask], stable=True)[:_NEIGHBOR_COUNT]]
        evidence.append(_weigh_neighbors(indices, _compute_points(table, indices) - query))
    return evidence


def _compute_points(table: NodeTable, node_indices: np.ndarray) -> np.ndarray:
    """Scales and normalizes the embeddings of some nodes, as the model does for its neighbor search."""
    points = np.asarray(table.model.embedding_scaling.transform(table.vectors[node_indices]), np.float64)
    predictor = table.model.method_predictor
    if (
        isinstance(predictor, AutoPredictor | FusionPredictor)
        and predictor.preprocessing.normalization.use_unit_norm
    ):
        points /= np.linalg.norm(points, axis=1, keepdims=True) + 1e-12
    return points


def _weigh_neighbors(indices: np.ndarray, offsets: np.ndarray) -> Evidence:
    """Keeps those of the nodes at `indices`, with (k, d) `offsets` from a query, whose weight is positive."""
    if not len(indices):
        return Evidence(indices, np.zeros(0))
    weights = compute_kriging_weights(offsets[None], np.square(offsets).sum(1)[None], _DECAY, _NUGGET)[0]
    order = np.argsort(-weights, stable=True)[: np.count_nonzero(weights > 0)]
    return Evidence(indices[order], np.asarray(weights[order] / weights[order].sum()))
