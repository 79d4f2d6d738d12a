"""Calibrates and scores each column on its held-out predictions."""

import numpy as np
import pandas as pd

from points_jax.diagnostics.report import Report
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.schema import Schema

_ERROR_THRESHOLD_QUANTILE = 0.95  # the fraction of fitted nodes whose intervals are not widened


def calibrate_encoders(
    schema: Schema, arrays: NodeArrays, report: Report, cells: dict[str, pd.Series], node_indices: np.ndarray
) -> None:
    """Fits each column's probabilities or intervals to its held-out errors, and scores it, in place."""
    validation_rows, known_mask = np.searchsorted(node_indices, report.rows), arrays.observed.any(1)
    for encoder, span in schema.imputable:
        column = cells[encoder.name].iloc[validation_rows]
        targets = encoder.encode(column)
        observed_mask = ~np.isnan(targets[:, 0])
        targets = targets[observed_mask]
        weights = report.importance_weights[report.groups[span.start]][observed_mask]
        predictions = arrays.get_held_out_predictions(encoder, span, report.rows[observed_mask])
        encoder.fit_calibration(truth=targets, estimates=predictions.features, weights=weights)
        if isinstance(encoder, ContinuousEncoder) and arrays.error_scale:
            encoder.refit_margins(truth=targets, predictions=predictions, weights=weights)
        score = encoder.score(column[observed_mask], predictions, weights) if weights.any() else None
        encoder.validation_score = score and list(score)
        if weights.any():
            mse = report.mean_squared_errors[span] @ np.square(report.column_scales[span])
            encoder.validation_estimate = encoder.estimate_score(predictions, weights, mse)
        if isinstance(encoder, ContinuousEncoder) and encoder.mean_curve:
            estimates = arrays.get_predictions(encoder, span).features[:, 0]
            encoder.calibrate_partial_rows(estimates[known_mask & ~arrays.observed[:, span.start]])
    errors = arrays.normalized_error
    if (errors > 0).any():
        schema.error_threshold = float(np.quantile(errors[errors > 0], _ERROR_THRESHOLD_QUANTILE))
