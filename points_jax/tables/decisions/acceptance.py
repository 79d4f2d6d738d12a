"""Selects the imputed cells that meet a required precision, and lists the others for review."""

import dataclasses
import datetime
import numbers
from collections.abc import Sequence

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_column
from points_jax.tables import completion
from points_jax.tables.completion import TableImputer
from points_jax.tables.decisions import cell_errors
from points_jax.tables.decisions.cell_errors import ScorableEncoder
from points_jax.tables.decisions.common import compute_copy_factor, get_encoder, validate_probability
from points_jax.tables.decisions.error_histogram import ErrorHistogram, ThresholdTest
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.date import DateEncoder
from points_jax.tables.encoders.date_formats import SECONDS_PER_DAY
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.evaluation.column_scores import is_validated
from points_jax.tables.node_table import NodeTable

type Tolerance = float | datetime.timedelta | None
_REVIEW_VALUE_COUNT = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Acceptance:
    """The imputed cells of one `column` that can be accepted at a `precision`, with a `confidence`.

    Attributes:
      accepted: bool by id; false for observed cells.
      imputed_count: the number of imputed cells.
      threshold: the lowest accepted probability of a class. For tags, the highest accepted expected number
        of errors, and for numbers and dates half the widest accepted 90% interval. None if there is none.
      needed_label_count: if nothing is accepted, about how many more random labels would change that; None
        if the held-out errors suggest that no practical number would.
      reason: a sentence that says why nothing is accepted, or "".
    """

    column: str
    precision: float
    confidence: float
    accepted: pd.Series
    imputed_count: int
    threshold: float | None = None
    needed_label_count: int | None = None
    reason: str = ""

    @property
    def accepted_count(self) -> int:
        return int(self.accepted.sum())

    @property
    def review_count(self) -> int:
        """The number of imputed cells that are not accepted."""
        return self.imputed_count - self.accepted_count

    def __repr__(self) -> str:
        return (
            f"{self.column!r}: {self.accepted_count:,} of {self.imputed_count:,} imputed cells accepted at "
            f"{100 * self.precision:g}% precision, {self.review_count:,} left to review. {self.reason}"
        ).rstrip()


def compute_acceptance(
    table: NodeTable,
    imputer: TableImputer,
    trusted_mask: np.ndarray,
    column: str,
    *,
    precision: float,
    confidence: float,
    tolerance: Tolerance,
) -> Acceptance:
    """Implements `TableResult.compute_acceptance`. Only rows in the (node_count,) `trusted_mask` qualify."""
    validate_probability(precision, "precision")
    validate_probability(confidence, "confidence")
    encoder, report = get_encoder(table.schema, column), table.model.report
    if not isinstance(encoder, ScorableEncoder):
        raise InputError(
            f"Column {encoder.name!r} is of kind {encoder.description!r}, so it has no cells to accept. "
            "Name a category, a boolean, tags, a number or a date."
        )
    max_error, missing_mask = _parse_tolerance(encoder, tolerance), imputer.get_missing_mask(encoder)
    nothing = Acceptance(
        column=encoder.name,
        precision=precision,
        confidence=confidence,
        accepted=pd.Series(False, table.ids, name=f"{encoder.name}_accepted"),
        imputed_count=int(missing_mask.sum()),
    )
    assert report is not None
    if not missing_mask.any():
        return nothing
    if not is_validated(encoder, table.schema.spans[encoder.name], report):
        return dataclasses.replace(
            nothing, reason="The column cannot be validated. Label more rows at random."
        )
    if encoder.error_bins is None or encoder.error_tolerances is None:
        raise InputError(
            "This model is from an earlier release, and lacks the held-out errors that "
            f"{format_option('precision')} needs. Fit it again."
        )
    if not (candidate_mask := trusted_mask[missing_mask]).any():
        return dataclasses.replace(nothing, reason="No row with an imputed cell is trusted.")

    histogram = ErrorHistogram(encoder.error_tolerances, encoder.error_bins)
    uncertainty = cell_errors.compute_uncertainty(imputer, encoder, imputer.predict_missing(encoder))
    bin_indices = np.searchsorted(histogram.edges, uncertainty)
    probabilities = cell_errors.compute_error_probability(encoder, histogram.edges, max_error)
    test = ThresholdTest(
        counts=histogram.effective_counts,
        error_rates=histogram.compute_error_rates(max_error),
        expected_rates=_compute_running_mean(probabilities, histogram.weights),
        cell_counts=None,
        max_error_rate=1 - precision,
        significance=1 - confidence,
    )
    if not table.is_out_of_sample:  # a new node's result must not depend on the rest of its batch
        counts = np.bincount(bin_indices[candidate_mask], minlength=len(probabilities) + 1)[:-1]
        # Up to one threshold, the imputed cells may be less certain than the validation rows.
        shift = np.maximum(_compute_running_mean(probabilities, counts) - test.expected_rates, 0)
        cell_counts = counts.cumsum() / compute_copy_factor(table)
        test = test._replace(error_rates=test.error_rates + shift, cell_counts=cell_counts)
    if (index := test.select_threshold()) is None:
        observed_count = report.observed_counts[table.schema.spans[encoder.name].start]
        return _add_failure_reason(nothing, test.estimate_sample_size_factor(), observed_count)
    accepted_mask, edge = missing_mask.copy(), float(histogram.edges[index])
    accepted_mask[missing_mask] = candidate_mask & (bin_indices <= index)
    return dataclasses.replace(
        nothing,
        accepted=nothing.accepted | accepted_mask,
        threshold=1 - edge if isinstance(encoder, CategoricalEncoder) else edge / _get_unit(encoder),
        reason="" if accepted_mask.any() else "No trusted row is certain enough.",
    )


def build_review_table(
    imputer: TableImputer, completed: pd.DataFrame, acceptances: Sequence[Acceptance]
) -> pd.DataFrame:
    """Lists the imputed cells that are not accepted, in node order.

    Args:
      completed: the completed table.
      acceptances: of the columns to list.

    Returns:
      Text by id: `column`, an empty `answer`, the `imputed` value, and the `likeliest` classes or tags.
    """
    if not acceptances:
        raise InputError("No column has been tested for acceptance. Call `mark_accepted` first.")
    top_k, frames = completion.build_top_k_table(imputer), []
    for acceptance in acceptances:
        missing_mask = imputer.get_missing_mask(get_encoder(imputer.schema, acceptance.column))
        rows = np.flatnonzero(missing_mask & ~acceptance.accepted.to_numpy())
        values = top_k[(top_k["column"] == acceptance.column) & top_k.index.isin(rows)]
        values = values.groupby(level=0).head(_REVIEW_VALUE_COUNT)
        labels = values["value"] + values["probability"].map(" ({:.0%})".format).astype(str)
        imputed = format_column(completed[acceptance.column].iloc[rows]).set_axis(rows)
        fields = {"column": acceptance.column, "answer": None, "imputed": imputed}
        frames.append(pd.DataFrame(fields | {"likeliest": labels.groupby(level=0).agg("; ".join)}, rows))
    review = pd.concat(frames).sort_index(kind="stable").astype(str)
    ids = completed.index[review.index]
    return review.set_axis(ids.rename(f"{ids.name}_") if ids.name in review else ids)


def _parse_tolerance(encoder: ScorableEncoder, tolerance: Tolerance) -> float:
    """Converts `tolerance` to the unit of the column's errors."""
    if tolerance is None and isinstance(encoder, ContinuousEncoder):
        raise InputError(
            f"Column {encoder.name!r} is a {encoder.KIND}, so pass `tolerance`: the largest error that "
            f"counts as right{', in days' * isinstance(encoder, DateEncoder)}."
        )
    if tolerance is None:
        return 0.0
    if isinstance(encoder, CategoricalEncoder):
        raise InputError(f"Column {encoder.name!r} is a {encoder.KIND}, so it takes no tolerance.")
    if isinstance(encoder, DateEncoder) and isinstance(tolerance, datetime.timedelta):
        tolerance = tolerance.total_seconds() / SECONDS_PER_DAY
    if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < np.inf:
        raise InputError(
            f"The tolerance of {encoder.name!r} must be a finite number of at least 0, not {tolerance!r}."
        )
    return float(tolerance) * _get_unit(encoder)


def _get_unit(encoder: ScorableEncoder) -> float:
    """Returns the size of a tolerance of 1, in the unit of the column's errors."""
    return SECONDS_PER_DAY if isinstance(encoder, DateEncoder) else 1.0


def _compute_running_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (values * weights).cumsum() / np.maximum(weights.cumsum(), 1e-30)


def _add_failure_reason(acceptance: Acceptance, factor: float | None, observed_count: int) -> Acceptance:
    """Says how many labels would make `observed_count` validation rows `factor` times as many."""
    if factor is None:
        reason = "The held-out rows do not show that precision, and more labels are unlikely to. Lower it."
        return dataclasses.replace(acceptance, reason=reason)
    count = int(float(f"{np.ceil((factor - 1) * observed_count):.2g}"))
    reason = f"About {count:,} more random labels would show that precision."
    return dataclasses.replace(acceptance, needed_label_count=count, reason=reason)
