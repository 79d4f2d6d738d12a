"""How wrong a column's imputed cells are expected to be, as a count of cells or in the column's unit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.tables.decisions.error_histogram import ErrorHistogram
from points_jax.tables.encoders.base import ImputableEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.date import DateEncoder
from points_jax.tables.encoders.date_formats import SECONDS_PER_DAY
from points_jax.tables.metrics import ACCURACY
from points_jax.tables.node_table import NodeTable

_SECONDS_BY_UNIT = {"day": SECONDS_PER_DAY, "hour": 3600, "minute": 60, "second": 1}


class ExpectedError(NamedTuple):
    """A column's number of imputed cells and, if it is validated, one of two measures of their error.

    Attributes:
      wrong_count: for classes and tags, the expected number of cells that differ from the truth.
      median_error: for numbers and dates, the median absolute held-out error, formatted with its unit.
    """

    imputed_count: int
    wrong_count: int | None = None
    median_error: str | None = None


def compute_expected_errors(table: NodeTable, columns: pd.DataFrame) -> dict[str, ExpectedError]:
    """Returns the expected error of each imputable column by name, given `TableResult.columns`."""
    return {
        name: _compute_error(encoder, len(table.ids), row)
        for encoder, (name, row) in zip(table.schema.encoders, columns.to_dict("index").items(), strict=True)
        if isinstance(encoder, ImputableEncoder)
    }


def format_difference(encoder: ContinuousEncoder, difference: float) -> str:
    """Formats a non-negative `difference` of the encoder's floats, to two significant digits."""
    unit = encoder.comparison_unit
    if isinstance(encoder, DateEncoder):
        unit = next((name for name, size in _SECONDS_BY_UNIT.items() if difference >= size), "second")
        difference /= _SECONDS_BY_UNIT[unit]
        unit += "s" * (f"{difference:.2g}" != "1")
    return f"{float(f'{difference:.2g}'):,.12g} {unit}".rstrip()


def _compute_error(encoder: ImputableEncoder, node_count: int, row: dict) -> ExpectedError:
    """Computes the expected error from the column's `row` of scores, or else from its held-out errors."""
    imputed_count = node_count - int(row["given"])
    if not imputed_count or pd.isna(row["score"]):
        return ExpectedError(imputed_count)
    if row["metric"] == ACCURACY:
        return ExpectedError(imputed_count, round((1 - row["score"]) * imputed_count))
    if encoder.error_tolerances is None or encoder.error_bins is None:
        return ExpectedError(imputed_count)
    histogram = ErrorHistogram(encoder.error_tolerances, encoder.error_bins)
    if not isinstance(encoder, ContinuousEncoder):
        return ExpectedError(imputed_count, round(histogram.compute_error_rates(0)[-1] * imputed_count))
    error_rates = np.array([histogram.compute_error_rates(x)[-1] for x in histogram.tolerances])
    median, last_decile = (histogram.tolerances[np.argmax(error_rates <= rate)] for rate in (0.5, 0.1))
    text = format_difference(encoder, median)
    if last_decile and not median:  # as in a column of mostly zeros
        text += f" (1 in 10: {format_difference(encoder, last_decile)})"
    return ExpectedError(imputed_count, median_error=text)
