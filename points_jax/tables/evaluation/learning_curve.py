"""Learning curves: each column's score after fits on a quarter, a half and all of the known rows.

All three fits are scored on the same rows, which neither of the smaller fits has seen.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from points_jax.api.fuse import fuse_arrays
from points_jax.api.model import Model
from points_jax.config import Config
from points_jax.paper.fit import PaperPredictor
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.discrete import DiscreteEncoder
from points_jax.tables.node_table import NodeArrays, NodeTable
from points_jax.tables.schema import Schema
from points_jax.tables.tag_vote import fit_tag_votes

_MIN_TRAIN_COUNT, _MAX_TRAIN_COUNT = 5, 40_000
_MIN_TEST_COUNT, _MAX_TEST_COUNT = 20, 4_000
_MAX_UNKNOWN_COUNT = 40_000
_MIN_GAIN = 0.01
_CRITICAL_Z = 1.65  # one-sided, at 5%


class LearningCurve(NamedTuple):
    """A column's `scores` by `row_counts`, and whether the last fit's errors are significantly smaller."""

    row_counts: list[int]
    scores: list[float]
    is_significant: bool
    naive: float = 0.0

    @property
    def gain(self) -> float:
        """The gain per doubling of the rows between the last two fits. Scores below `naive` count as it."""
        before, after = np.maximum(self.scores[-2:], self.naive)
        return float((after - before) / np.log2(self.row_counts[-1] / self.row_counts[-2]))

    @property
    def is_improving(self) -> bool | None:
        """Whether more rows improve the score; None if there is a gain that is not significant."""
        return False if self.gain < _MIN_GAIN else self.is_significant or None


class _SubsetFit(NamedTuple):
    """A fit to the sorted `node_indices`, with attributes for the shuffled `train_indices`."""

    arrays: NodeArrays
    node_indices: np.ndarray
    train_indices: np.ndarray

    def predict_held_out(self, encoder: ImputableEncoder, span: slice, indices: np.ndarray) -> Predictions:
        """Returns a column's held-out predictions for the whole table's nodes at `indices`."""
        local_indices = np.searchsorted(self.node_indices, indices)
        return self.arrays.get_held_out_predictions(encoder, span, local_indices)


def compute_learning_curves(table: NodeTable) -> dict[str, LearningCurve]:
    """Refits a result of `fuse_tables` on subsets of its known rows.

    Returns:
      The curves of the imputable columns that have enough rows, by name; none for new nodes.
    """
    if table.is_out_of_sample:
        return {}
    embedded_indices = np.random.default_rng(0).permutation(np.flatnonzero(table.model.row_indices >= 0))
    known_indices = embedded_indices[np.any(table.arrays.observed, axis=1)[embedded_indices]]
    half_size = min(len(known_indices) // 2, _MAX_TRAIN_COUNT)
    test_indices = known_indices[half_size : half_size + _MAX_TEST_COUNT]
    columns = [
        (encoder, span)
        for encoder, span in table.schema.imputable
        if encoder.width and len(_select_observed(table, span, test_indices)) >= _MIN_TEST_COUNT
        if len(_select_observed(table, span, known_indices[: half_size // 2])) >= _MIN_TRAIN_COUNT
    ]
    if not columns:
        return {}
    # A small job keeps all its nodes, and so reuses its compiled programs.
    used_indices = known_indices[: 2 * half_size + 1]
    other_indices = embedded_indices[~np.isin(embedded_indices, used_indices)][:_MAX_UNKNOWN_COUNT]
    node_indices = np.union1d(used_indices, other_indices)
    fits = [_fit_subset(table, node_indices, known_indices[:count]) for count in (half_size // 2, half_size)]
    if table.model.report and table.model.report.sources:
        # The refits see the merged sources, so the original fit is not comparable with them.
        fits.append(_fit_subset(table, node_indices, used_indices))
    else:
        fits.append(_SubsetFit(table.arrays, np.arange(len(table.ids)), known_indices))
    curves = {e.name: _score_fits(table, e, span, fits, test_indices) for e, span in columns}
    return {name: curve for name, curve in curves.items() if curve}


def _select_observed(table: NodeTable, span: slice, node_indices: np.ndarray) -> np.ndarray:
    """Returns the `node_indices` at which the column with features `span` is observed."""
    return node_indices[table.arrays.observed[node_indices, span.start]]


def _fit_subset(table: NodeTable, node_indices: np.ndarray, train_indices: np.ndarray) -> _SubsetFit:
    """Fits the nodes at `node_indices`, with the whole table's encoders but only the training rows."""
    known_indices = np.sort(train_indices)
    rows = np.searchsorted(table.node_indices, known_indices)
    cells = {name: column.iloc[rows] for name, column in table.cells.items()}
    features = np.where(table.arrays.observed[known_indices], table.arrays.attributes[known_indices], np.nan)
    features[:2, np.isnan(features).all(0)] = 0  # every feature needs observed values, and 0 is its mean
    schema = Schema([dataclasses.replace(encoder) for encoder in table.schema.encoders])
    local_indices = np.searchsorted(node_indices, known_indices)
    result = fuse_arrays(
        table.vectors if len(node_indices) == len(table.ids) else table.vectors[node_indices],
        features,
        known=local_indices,
        labels=schema.assign_classifier_heads(cells, local_indices, len(node_indices), table.model.method),
        feature_keys=schema.feature_keys,
        config=_recover_config(table.model),
        validate=True,
        progress=None,
        mesh=None,
        previous=None,
    )
    arrays = fit_tag_votes(
        schema, NodeArrays.from_result(result, len(node_indices)), result, cells, local_indices
    )
    return _SubsetFit(arrays, node_indices, train_indices)


def _recover_config(model: Model) -> Config:
    """Rebuilds the settings that `model` stores."""
    config = Config(method=model.method, distance="cosine" if model.embedding_scaling.cosine else "euclidean")
    predictor = model.method_predictor
    if not isinstance(predictor, PaperPredictor) or not predictor.neighbor_count:
        return config
    alpha, beta = float(predictor.alpha), float(predictor.beta)
    neighbors, candidates = predictor.neighbor_count, predictor.candidate_count
    return dataclasses.replace(config, alpha=alpha, beta=beta, neighbors=neighbors, candidates=candidates)


def _score_fits(
    table: NodeTable, encoder: ImputableEncoder, span: slice, fits: list[_SubsetFit], test_indices: np.ndarray
) -> LearningCurve | None:
    """Scores one column in each of `fits`. Returns None if its test values are constant."""
    test_indices = _select_observed(table, span, test_indices)
    cells = table.cells[encoder.name].iloc[np.searchsorted(table.node_indices, test_indices)]
    targets = encoder.encode(cells)
    if not np.ptp(targets, axis=0).any():
        return None
    targets = encoder.scale_features(targets)
    row_counts, scores, errors = [], [], []
    for fit in fits:
        train_indices = _select_observed(table, span, fit.train_indices)
        predictions = fit.predict_held_out(encoder, span, test_indices)
        if isinstance(encoder, DiscreteEncoder):  # each fit gets its own calibration
            encoder, sample = dataclasses.replace(encoder), train_indices[:_MAX_TEST_COUNT]
            truth = encoder.unscale_features(table.arrays.attributes[sample, span]).round()
            estimates = fit.predict_held_out(encoder, span, sample).features
            encoder.fit_calibration(truth=truth, estimates=estimates, weights=np.ones(len(sample)))
        errors.append(np.square(targets - encoder.scale_features(predictions.features)).sum(1))
        score = encoder.score(cells, predictions, np.ones(len(cells)))
        scores.append(score.score if score else 1 - errors[-1].mean() / targets.var(0).sum())
        row_counts.append(len(train_indices))
    gains = errors[-2] - errors[-1]
    is_significant = bool(gains.mean() > _CRITICAL_Z * gains.std() / np.sqrt(len(gains)))
    return LearningCurve(row_counts, scores, is_significant, score.naive if score else 0.0)
