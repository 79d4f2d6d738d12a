"""Finds observed cells that disagree with their held-out predictions."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.config import validate_integer
from points_jax.diagnostics.applicability_domain import compute_novelty_weight
from points_jax.io.cells import format_cell
from points_jax.io.files import format_examples
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.encoders.text import TextEncoder
from points_jax.tables.metrics import VERDICTS
from points_jax.tables.node_table import NodeArrays, NodeTable
from points_jax.tables.review import error_models, label_noise

SUSPECT_THRESHOLD = 0.7  # the minimum score in the default list
_MANY_ERRORS_FRACTION = 0.04  # of a column's cells
_MIN_TEXT_R2 = 0.05  # to check a column that is not imputed, and so has no verdict
_TOPIC_WORD_COUNT = 4


class SuspectScores(NamedTuple):
    """The probability that each observed cell is wrong.

    Attributes:
      scores: (column_count, row_count) float32; NaN for the cells that were not scored.
      scored_count: the number of scores that are not NaN.
      suspect_count: the number of scores of at least `SUSPECT_THRESHOLD`.
    """

    scores: np.ndarray
    scored_count: int
    suspect_count: int


def score_cells(table: NodeTable) -> SuspectScores:
    """Scores every observed cell in the used columns of `table`."""
    scores = np.full((len(table.schema.encoders), len(table.node_indices)), np.nan, np.float32)
    for index, (encoder, span) in enumerate(table.schema):
        observed_mask = table.cells[encoder.name].notna().to_numpy()
        if encoder.width and observed_mask.any():
            scores[index, observed_mask] = _score_column(table, encoder, span, observed_mask)
    return SuspectScores(scores, int((scores >= 0).sum()), int((scores >= SUSPECT_THRESHOLD).sum()))


def list_suspects(table: NodeTable, suspect_scores: SuspectScores, count: int | None) -> pd.DataFrame:
    """Builds `TableResult.suspects(count)` from the result of `score_cells`."""
    scores, scored_count, suspect_count = suspect_scores
    count = suspect_count if count is None else count
    validate_integer(count, "count", 0)
    flat_indices = _arg_top_k(scores.ravel(), min(count, scored_count))
    column_indices, rows = np.unravel_index(flat_indices, scores.shape)
    observed, expected = np.empty((2, len(rows)), object)
    for index, (encoder, span) in enumerate(table.schema):
        if (mask := column_indices == index).any():
            observed[mask] = to_object_cells(table.cells[encoder.name].iloc[rows[mask]]).to_numpy()
            expected[mask] = _predict_cells(table.arrays, encoder, span, table.node_indices[rows[mask]])
    columns = {
        "id": table.ids[table.node_indices[rows]],
        "column": pd.array([encoder.name for encoder in table.schema.encoders], str)[column_indices],
        "given": pd.Series(observed, dtype=object),
        "expected": pd.Series(expected, dtype=object),
        "score": scores[column_indices, rows].astype(float),
    }
    return pd.DataFrame(columns)


def format_suspects(suspects: pd.DataFrame, id_name: object) -> pd.DataFrame:
    """Prepares `TableResult.suspects()` for a file or a page.

    Returns:
      A frame indexed by id under `id_name`, with `given` and `expected`, which mix types, as strings.
    """
    suspects = suspects.assign(score=suspects["score"].round(4))
    for name in ("given", "expected"):
        suspects[name] = suspects[name].map(format_cell, na_action="ignore").astype(str)
    return suspects.set_index("id").rename_axis([id_name])


def find_unchecked_columns(suspect_scores: SuspectScores, columns: pd.DataFrame) -> list[str]:
    """Lists the scored columns whose few suspects are no evidence that they have few errors.

    Either the column is weakly predicted, or its scores imply many errors without locating them.

    Args:
      columns: `TableResult.columns`.
    """
    scores = suspect_scores.scores
    cell_counts = (scores >= 0).sum(1)
    limits = _MANY_ERRORS_FRACTION * cell_counts
    has_no_verdict = columns["verdict"] == "not filled"
    is_predictable = (columns["verdict"] == VERDICTS[-1]) | has_no_verdict & (columns["r2"] >= _MIN_TEXT_R2)
    is_weak = ~is_predictable.to_numpy() | (np.nansum(scores, axis=1) >= limits)
    return columns.index[is_weak & ((scores >= SUSPECT_THRESHOLD).sum(1) < limits)].tolist()


def format_suspect_summary(suspect_scores: SuspectScores, columns: pd.DataFrame) -> str:
    """Names the unchecked `columns`, and counts the suspects. A count of 0 covers only checked columns."""
    scores, scored_count, suspect_count = suspect_scores
    sentences, names = [], find_unchecked_columns(suspect_scores, columns)
    if names:
        sentences.append(f"Too weakly predicted to check for wrong values: {format_examples(names)}.")
    if suspect_count or not names:
        sentences.append(f"Given values that look wrong: {suspect_count:,} of {scored_count:,}.")
    elif checked_count := (scores[~columns.index.isin(names)] >= 0).sum():
        sentences.append(f"None of the other {checked_count:,} given values looks wrong.")
    return " ".join(sentences)


def to_object_cells(cells: pd.Series) -> pd.Series:
    """Converts `cells` to objects, and restores integers that missing values had turned into floats."""
    return (cells.convert_dtypes() if cells.dtype.kind == "f" else cells).astype(object)


def _score_column(
    table: NodeTable, encoder: ColumnEncoder, span: slice, observed_mask: np.ndarray
) -> np.ndarray:
    """Scores a column's observed cells. Sentinels and outliers that the encoder ignores get 1."""
    cells, node_indices = table.cells[encoder.name][observed_mask], table.node_indices[observed_mask]
    ignored_mask = cells.index.isin(encoder.find_ignored_values(cells).index)
    # Outside the validation set's distribution, a disagreement is no evidence against the observed value.
    weights = 1 - compute_novelty_weight(table.arrays.get_familiarity(span)[node_indices])
    # A class that the model lacks has no features, but may be a typo.
    encoded_mask = table.arrays.observed[node_indices, span.start]
    usable_mask = ~ignored_mask if isinstance(encoder, CategoricalEncoder) else encoded_mask
    scores = np.where(ignored_mask, 1, 0 * weights)  # NaN where there is no held-out prediction
    if (mask := usable_mask & (weights > 0)).any():
        scores[mask] = weights[mask] * _score_by_kind(table, encoder, span, cells[mask], node_indices[mask])
    return scores


def _score_by_kind(
    table: NodeTable, encoder: ColumnEncoder, span: slice, cells: pd.Series, node_indices: np.ndarray
) -> np.ndarray:
    """Scores the `cells` of the nodes at `node_indices` with the error model for the column's kind."""
    features, held_out = table.arrays.attributes[:, span], table.arrays.held_out[:, span]
    if isinstance(encoder, TextEncoder):
        return error_models.score_contrastively(features[node_indices], held_out[node_indices])
    if not isinstance(encoder, CategoricalEncoder | TagsEncoder | ContinuousEncoder):
        return error_models.score_vectors(features[node_indices], held_out[node_indices])
    if isinstance(encoder, CategoricalEncoder):
        return label_noise.score_classes(table, encoder, encoder.to_codes(cells), node_indices)
    predictions = table.arrays.get_held_out_predictions(encoder, span, node_indices)
    if isinstance(encoder, ContinuousEncoder):
        return error_models.score_continuous(encoder, encoder.encode(cells)[:, 0], predictions)
    return error_models.score_tags(encoder, cells, predictions)


def _predict_cells(
    arrays: NodeArrays, encoder: ColumnEncoder, span: slice, node_indices: np.ndarray
) -> np.ndarray:
    """Decodes held-out predictions as cells. The paper's methods have none for new nodes, which get None."""
    features = arrays.held_out[node_indices, span]
    if np.isnan(features).any():
        return np.full(len(node_indices), None)
    if isinstance(encoder, ImputableEncoder):
        return encoder.impute(arrays.get_held_out_predictions(encoder, span, node_indices)).to_numpy(object)
    assert isinstance(encoder, TextEncoder)
    return np.array([_describe_topic(encoder, row) for row in features], object)


def _arg_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the indices of the `k` highest scores in descending order, without a full sort or any NaN."""
    threshold = -np.partition(-scores, k - 1)[k - 1] if k else np.inf
    indices = np.flatnonzero(scores >= threshold)
    return indices[np.argsort(-scores[indices], kind="stable")[:k]]


def _describe_topic(encoder: TextEncoder, features: np.ndarray) -> str:
    """Lists the words that the predicted `features` weight highest, since text is never generated."""
    weights, k = encoder.components @ features, min(_TOPIC_WORD_COUNT, len(encoder.words))
    top_k = np.argpartition(-weights, k - 1)[:k]
    return "words such as " + ", ".join(encoder.words[index] for index in top_k[np.argsort(-weights[top_k])])
