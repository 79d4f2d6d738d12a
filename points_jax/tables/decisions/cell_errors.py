"""The uncertainty and the error of an imputed cell, for each kind of column.

| kind | uncertainty | error |
|---|---|---|
| boolean, category | 1 − the imputed value's probability | 0 or 1 |
| tags | the expected number of wrong and omitted tags | their number |
| number, date | half the width of the 90% interval | the absolute difference |
"""

import numpy as np
import pandas as pd
import scipy

from points_jax.diagnostics.report import Report
from points_jax.tables.completion import TableImputer
from points_jax.tables.decisions.error_histogram import ErrorHistogram
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.schema import Schema

ScorableEncoder = CategoricalEncoder | TagsEncoder | ContinuousEncoder
_DISCRETE_BIN_COUNT, _CONTINUOUS_BIN_COUNT = 100, 16  # a bin of a number has many tolerances
_INTERVAL_Z_SCORE = 1.645


def fit_error_histograms(
    schema: Schema, arrays: NodeArrays, report: Report, cells: dict[str, pd.Series], node_indices: np.ndarray
) -> None:
    """Stores each column's `ErrorHistogram` in its calibrated encoder.

    The validation rows are imputed as new nodes would be, under the constraints of `schema`.
    """
    imputer = TableImputer(
        schema,
        cells=dict.fromkeys(cells, pd.Series([], dtype=float)),
        node_indices=np.zeros(0, int),
        known_mask=np.zeros(len(report.rows), bool),
        get_predictions=lambda encoder, span: arrays.get_held_out_predictions(encoder, span, report.rows),
    )
    validation_rows = np.searchsorted(node_indices, report.rows)
    for encoder, span in schema.imputable:
        weights = report.importance_weights[report.groups[span.start]]
        mask = arrays.observed[report.rows, span.start] & (weights > 0)
        if isinstance(encoder, ScorableEncoder) and mask.any():
            predictions = imputer.predict_missing(encoder)
            errors = _compute_errors(
                imputer, encoder, predictions, cells[encoder.name].iloc[validation_rows], mask
            )
            uncertainty = compute_uncertainty(imputer, encoder, predictions)[mask]
            bin_count = (
                _CONTINUOUS_BIN_COUNT if isinstance(encoder, ContinuousEncoder) else _DISCRETE_BIN_COUNT
            )
            histogram = ErrorHistogram.from_rows(uncertainty, errors, weights[mask], bin_count)
            encoder.error_tolerances, encoder.error_bins = histogram


def compute_uncertainty(
    imputer: TableImputer, encoder: ScorableEncoder, predictions: Predictions
) -> np.ndarray:
    """Returns the uncertainty of a column's missing cells, given their `predictions`."""
    if isinstance(encoder, ContinuousEncoder):
        low, high = encoder.predict_bounds(predictions, np.ones(len(predictions.features)))
        # Rounding to float32 ties the widths that differ only by cancellation.
        mantissas, exponents = np.frexp((high - low) / 2)
        return np.ldexp(mantissas.astype(np.float32).astype(float), exponents)
    if isinstance(encoder, CategoricalEncoder):
        return 1 - _impute_classes(imputer, encoder, predictions)[1]
    expected_errors = []
    for _, probabilities in map(encoder.predict_candidates, predictions.split_blocks(encoder.width)):
        imputed_mask = probabilities >= encoder.threshold
        imputed_mask[np.arange(len(imputed_mask)), probabilities.argmax(1)] |= not encoder.allow_empty
        expected_errors.append(np.where(imputed_mask, 1 - probabilities, probabilities).sum(1))
    return np.concatenate(expected_errors)


def compute_error_probability(
    encoder: ImputableEncoder, uncertainty: np.ndarray, tolerance: float
) -> np.ndarray:
    """Approximates the probability of an error above `tolerance`, by a normal or a Poisson distribution."""
    if isinstance(encoder, ContinuousEncoder):
        return 2 * scipy.special.ndtr(
            -_INTERVAL_Z_SCORE * (tolerance + encoder.step / 2) / (uncertainty + 1e-30)
        )
    return scipy.special.pdtrc(tolerance, uncertainty) if isinstance(encoder, TagsEncoder) else uncertainty


def _impute_classes(
    imputer: TableImputer, encoder: CategoricalEncoder, predictions: Predictions
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the class index of each missing cell, and the probability of that class."""
    if encoder.name not in imputer.constrained_booleans:
        return encoder.predict_top_class(predictions)
    codes, probabilities = imputer.constrained_booleans[encoder.name]
    return codes, np.where(codes, probabilities, 1 - probabilities)


def _compute_errors(
    imputer: TableImputer,
    encoder: ScorableEncoder,
    predictions: Predictions,
    truth: pd.Series,
    mask: np.ndarray,
) -> np.ndarray:
    """Computes the errors of the rows in `mask`. `predictions` and `truth` have every row."""
    truth = truth[mask]
    if isinstance(encoder, ContinuousEncoder):
        return np.abs(imputer.impute_values(encoder, predictions)[mask] - encoder.to_floats(truth))
    if isinstance(encoder, CategoricalEncoder):
        return (_impute_classes(imputer, encoder, predictions)[0][mask] != encoder.to_codes(truth)).astype(
            float
        )
    imputed = encoder.encode_sparse(encoder.impute(predictions.select_rows(mask)))
    return (imputed != encoder.encode_sparse(truth)).sum(1).astype(float)
