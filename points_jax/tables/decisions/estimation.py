"""Estimates a column's mean or class shares over all nodes, overall or by group."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from points_jax.errors import InputError, format_option
from points_jax.stats.ridge import fit_dense_ridge
from points_jax.tables.completion import TableImputer
from points_jax.tables.decisions.common import compute_copy_factor, get_encoder, validate_probability
from points_jax.tables.decisions.prediction_powered import (
    MIN_LABELED_COUNT,
    Group,
    LabeledSample,
    estimate_missing_mean,
)
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder, DiscreteEncoder
from points_jax.tables.encoders.number import NumberEncoder
from points_jax.tables.evaluation.column_scores import is_validated
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.suspects import to_object_cells

type _Predictor = Callable[[np.ndarray], np.ndarray]
EstimableEncoder = DiscreteEncoder | NumberEncoder
ESTIMATE_FIELDS = ("estimate", "low", "high")
_MAX_GROUP_COUNT = 1000
_MAX_ELEMENT_COUNT = 1 << 23  # of a dense array of rows by classes


class _Column(NamedTuple):
    """A column as k numbers per node: a value, or the indicators of classes or groups.

    Attributes:
      labels: (k,).
      observed_mask: (node_count,) bool.
      values: (node_count, k), zero where not observed.
      is_binary: whether the values are 0 or 1.
      predict: maps node indices to (row_count, k) predictions that those nodes' cells did not inform.
      weights: the importance weights of the report's validation rows, or None if the column is not predicted.
    """

    labels: pd.Index
    observed_mask: np.ndarray
    values: "scipy.sparse.csr_array"
    is_binary: bool = True
    predict: _Predictor | None = None
    weights: np.ndarray | None = None


def estimate_mean(
    table: NodeTable, imputer: TableImputer, column: str, by: str | pd.Series | None, confidence: float
) -> pd.DataFrame:
    """Implements `TableResult.estimate_mean`."""
    validate_probability(confidence, "confidence")
    encoder = get_encoder(table.schema, column)
    if not isinstance(encoder, EstimableEncoder):
        raise InputError(
            f"Column {encoder.name!r} is of kind {encoder.description!r}, so it has no mean. Name a number, "
            "a boolean, a category or tags."
        )
    if not isinstance(by, pd.Series | None) and str(by) == encoder.name:
        raise InputError(f"Column {encoder.name!r} cannot be grouped by itself.")
    target, groups = _encode_column(table, imputer, encoder), _encode_groups(table, imputer, by)
    complete_mask = target.observed_mask & groups.observed_mask
    members = groups.values[complete_mask]
    totals = np.tile((members.T @ target.values[complete_mask]).toarray(), (3, 1, 1))
    counts = members.sum(0)
    is_signed = isinstance(encoder, NumberEncoder) and encoder.low < 0
    for means, missing_counts in _estimate_missing_cells(table, target, groups, confidence):
        means = means.clip(-np.inf if is_signed else 0, 1 if target.is_binary else np.inf)
        totals, counts = totals + means * missing_counts[:, None], counts + missing_counts
    fields = dict(
        zip(ESTIMATE_FIELDS, (totals / np.where(counts, counts, np.nan)[:, None]).reshape(3, -1), strict=True)
    )
    if by is None:
        return pd.DataFrame(fields, target.labels)
    if not has_classes(encoder):
        return pd.DataFrame(fields, groups.labels)
    return pd.DataFrame(fields, pd.MultiIndex.from_product([groups.labels, target.labels]))


def has_classes(encoder: ColumnEncoder) -> bool:
    """Tests whether `estimate_mean` gives a row for each class or tag of this column."""
    return isinstance(encoder, DiscreteEncoder) and not isinstance(encoder, BooleanEncoder)


def _estimate_missing_cells(
    table: NodeTable, target: _Column, groups: _Column, confidence: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Estimates the nodes that lack the target or the group: first the unknown ones, and then the others.

    Yields:
      Their (3, group_count, k) means with bounds, and their (group_count,) expected number.
    """
    complete_mask, known_mask = target.observed_mask & groups.observed_mask, table.arrays.observed.any(1)
    if complete_mask.all():
        return
    block_size = 1 + _MAX_ELEMENT_COUNT // max(len(target.labels), len(groups.labels), table.vectors.shape[1])
    sparser = min((target, groups), key=lambda column: column.observed_mask.sum())
    rows, weights = (
        part[:block_size] for part in _select_labeled_rows(table, sparser.weights, complete_mask)
    )
    if len(rows) < MIN_LABELED_COUNT:
        raise InputError(
            f"An estimate needs {MIN_LABELED_COUNT} rows with a value and a group, not {len(rows)}."
        )
    member_masks, copy_factor = groups.values[rows].toarray().T > 0, compute_copy_factor(table)
    for is_known in (False, True):
        if not len(indices := np.flatnonzero(~complete_mask & (known_mask == is_known))):
            continue
        predict_target, predict_groups = (_get_predictor(table, x, rows, is_known) for x in (target, groups))
        sums, counts = np.zeros((len(groups.labels), len(target.labels))), np.zeros(len(groups.labels))
        for block in np.split(indices, range(block_size, len(indices), block_size)):
            probabilities = predict_groups(block)
            sums, counts = sums + probabilities.T @ predict_target(block), counts + probabilities.sum(0)
        sample = LabeledSample(target.values[rows].toarray(), predict_target(rows), weights, target.is_binary)
        means, slopes, memberships = np.zeros((3, *sums.shape)), sample.fit_slopes(), predict_groups(rows).T
        for index in np.flatnonzero(counts):
            independent_count = max(counts[index] / copy_factor, 1)
            group = Group(
                member_masks[index], memberships[index], sums[index] / counts[index], independent_count
            )
            means[:, index] = estimate_missing_mean(sample, slopes, group, confidence)
        yield means, counts


def _select_labeled_rows(
    table: NodeTable, weights: np.ndarray | None, complete_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the nodes that stand for the missing cells, shuffled, and their weights."""
    report, rng = table.model.report, np.random.default_rng(0)
    assert report is not None and weights is not None
    if not np.ptp(weights) and compute_copy_factor(table) == 1:  # then all known nodes are alike
        return rng.permutation(np.flatnonzero(complete_mask)), np.ones(complete_mask.sum())
    order = rng.permutation(np.flatnonzero(complete_mask[report.rows] & (weights > 0)))
    return report.rows[order], weights[order]


def _get_predictor(table: NodeTable, column: _Column, rows: np.ndarray, is_known: bool) -> _Predictor:
    """Returns one function that predicts both the labeled `rows` and the nodes that lack a cell.

    If those nodes are known, the model's predictions use their other cells, unlike its held-out ones, so the
    two are not comparable. A ridge regression on the embeddings and the complete columns then replaces it.
    """
    if column.observed_mask.all() or column.predict is None:
        return lambda indices: column.values[indices].toarray()
    if not is_known:
        return column.predict
    complete_features = np.flatnonzero(table.arrays.observed.all(0))
    center = table.vectors[rows].mean(0, dtype=float)
    scale = np.sqrt(np.square(table.vectors[rows] - center).sum(1).mean()) or 1

    def build_design(indices: np.ndarray) -> np.ndarray:
        features = table.arrays.attributes[np.ix_(indices, complete_features)]
        return np.hstack([(table.vectors[indices] - center) / scale, features])

    targets = column.values[rows].toarray()
    offset, unit = targets.mean(0), np.ptp(targets) or 1  # the fit is in float32
    coefficients, intercept, held_out = fit_dense_ridge(build_design(rows), (targets - offset) / unit)

    def predict_ridge(indices: np.ndarray) -> np.ndarray:
        positions = pd.Index(rows).get_indexer(indices)
        fitted = build_design(indices) @ coefficients + intercept
        values = offset + unit * np.where(positions[:, None] < 0, fitted, held_out[positions])
        return values.clip(0, 1) if column.is_binary else values

    return predict_ridge


def _encode_column(table: NodeTable, imputer: TableImputer, encoder: EstimableEncoder) -> _Column:
    """Encodes a column. Sentinels and outliers count as missing. Raises InputError if it is not validated."""
    span, report, node_count = table.schema.spans[encoder.name], table.model.report, len(table.ids)
    node_indices, observed = imputer.get_observed(encoder)
    observed_mask = ~imputer.get_missing_mask(encoder)
    observed_mask[node_indices[observed.index.isin(encoder.find_ignored_values(observed).index)]] = False
    assert report is not None
    if table.is_out_of_sample:
        raise InputError(
            "An estimate needs the held-out errors of a random sample of these nodes, which a prediction "
            "lacks. Fit on all the nodes together."
        )
    if not observed_mask.all() and not is_validated(encoder, span, report):
        raise InputError(
            f"Column {encoder.name!r} cannot be validated: its known rows are too few, or unlike the rest, "
            "so an estimate would be biased. Label more rows at random."
        )
    labels = pd.Index([encoder.name])
    if isinstance(encoder, NumberEncoder):
        numbers, codes = encoder.to_floats(observed), np.zeros(len(observed), int)
    elif isinstance(encoder, BooleanEncoder):
        numbers, codes = encoder.to_codes(observed), np.zeros(len(observed), int)
    else:
        rows, codes, _ = encoder.find_memberships(observed)
        node_indices, numbers = node_indices[rows], np.ones(len(rows))
        labels = pd.Index(encoder.classes, name=encoder.name, tupleize_cols=False)
    mask = observed_mask[node_indices] & (codes >= 0)
    entries = numbers[mask].astype(float), (node_indices[mask], codes[mask])

    def predict_held_out(indices: np.ndarray) -> np.ndarray:
        predictions = table.arrays.get_held_out_predictions(encoder, span, indices)
        if isinstance(encoder, NumberEncoder):
            return encoder.predict_means(predictions)[:, None]
        return encoder.predict_probabilities(predictions)[:, -len(labels) :]

    values = scipy.sparse.csr_array(entries, (node_count, len(labels)))
    weights = report.importance_weights[report.groups[span.start]]
    return _Column(
        labels, observed_mask, values, isinstance(encoder, DiscreteEncoder), predict_held_out, weights
    )


def _encode_groups(table: NodeTable, imputer: TableImputer, by: str | pd.Series | None) -> _Column:
    """Encodes the groups. A missing class is predicted; nulls that are never imputed form a group."""
    if by is None:
        return _encode_fixed_groups(pd.Series(0, table.ids))
    if isinstance(by, pd.Series):
        if not by.index.is_unique or not table.ids.isin(by.index).any():
            raise InputError("The index of `by` must hold the ids of the nodes, each at most once.")
        return _encode_fixed_groups(to_object_cells(by).reindex(table.ids))
    encoder = get_encoder(table.schema, by)
    node_indices, observed = imputer.get_observed(encoder)
    if not isinstance(encoder, CategoricalEncoder):
        if isinstance(encoder, ContinuousEncoder) and len(observed) < len(table.ids):
            raise InputError(
                f"Column {encoder.name!r} has missing cells, which only a category's groups allow for. Pass "
                f"{format_option('kinds', {encoder.name: 'category'})}."
            )
        cells = to_object_cells(observed).set_axis(node_indices).reindex(range(len(table.ids)))
        return _encode_fixed_groups(cells.rename(encoder.name))
    groups = _encode_column(table, imputer, encoder)
    if isinstance(encoder, BooleanEncoder):
        true, predict_true = groups.values.toarray(), groups.predict
        assert predict_true is not None
        groups = groups._replace(
            labels=pd.Index(encoder.classes, name=encoder.name),
            values=scipy.sparse.csr_array(np.hstack([groups.observed_mask[:, None] - true, true])),
            predict=lambda indices: [1, 0] + predict_true(indices) * [-1, 1],
        )
    _validate_group_count(groups.labels)
    return groups


def _encode_fixed_groups(cells: pd.Series) -> _Column:
    """Encodes a group for each distinct value among the (node_count,) `cells`."""
    if not all(map(pd.api.types.is_hashable, cells.dropna().iloc[:1])):
        raise InputError(f"{format_option('by')} needs one value per row, but {cells.name!r} holds lists.")
    codes, labels = pd.factorize(cells, use_na_sentinel=False)
    _validate_group_count(labels := pd.Index(labels, name=cells.name))
    values = scipy.sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
    return _Column(labels, np.ones(len(codes), bool), values)


def _validate_group_count(labels: pd.Index) -> None:
    if len(labels) > _MAX_GROUP_COUNT:
        raise InputError(
            f"{format_option('by')} takes at most {_MAX_GROUP_COUNT:,} groups, but {labels.name!r} has "
            f"{len(labels):,} values."
        )
