"""The base class for numbers and dates: one real-valued feature, imputed with a prediction interval."""

import abc
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import pandas as pd

from points_jax.diagnostics import applicability_domain
from points_jax.serialization.records import StoredAs
from points_jax.tables import calibration
from points_jax.tables.calibration import round_to_grid
from points_jax.tables.encoders import outliers
from points_jax.tables.encoders.base import ImputableEncoder, Predictions

_CENTRAL_QUANTILES = (0.025, 0.975)
_MIN_PARTIAL_ROW_COUNT = 30
_MIN_ZERO_INFLATION = 0.4  # the fraction of zeros from which a hurdle model is fitted


@dataclass(kw_only=True)
class ContinuousEncoder(ImputableEncoder):
    """An encoder whose cells map to real numbers.

    Attributes:
      coerce_invalid: whether an unparsable cell becomes null instead of raising an error.
      low, high: the observed range, to which imputed values are clipped.
      step: imputed values are multiples of it, unless it is 0.
      log_shift: for a heavy tail, the feature is log(value + log_shift). None means the identity.
      margins: the calibrated parameters of the prediction intervals.
      sentinels: the sentinels and outliers found in fitting, which are ignored.
      fences: the bounds beyond which a new value is ignored as an outlier.
      central_range: the `_CENTRAL_QUANTILES` of the feature.
      hurdle: for a zero-inflated column, predictions up to this magnitude are imputed as 0.
      mean_curve: the fields of a `MeanCurve`, for a column whose mean differs from its point prediction.
    """

    coerce_invalid: Annotated[bool, StoredAs("strays_are_gaps")] = False
    low: Annotated[float, StoredAs("low")] = 0.0
    high: Annotated[float, StoredAs("high")] = 0.0
    step: Annotated[float, StoredAs("step")] = 0.0
    log_shift: Annotated[float | None, StoredAs("log_shift")] = None
    margins: Annotated[list[list[float]], StoredAs("margins")] = field(default_factory=list)
    sentinels: Annotated[list[float], StoredAs("sentinels")] = field(default_factory=list)
    fences: Annotated[list[float] | None, StoredAs("fences")] = None
    central_range: Annotated[list[float] | None, StoredAs("usual_range")] = None
    hurdle: Annotated[float | None, StoredAs("hurdle")] = None
    mean_curve: Annotated[list[Any] | None, StoredAs("mean_curve")] = None

    @property
    @abc.abstractmethod
    def comparison_unit(self) -> str:
        """An order constraint can relate only columns that have the same unit."""

    @property
    def output_step(self) -> float:
        """The spacing of the values that `from_floats` can represent."""
        return self.step

    @abc.abstractmethod
    def to_floats(self, cells: pd.Series) -> np.ndarray:
        """Converts normalized `cells` to (row_count,) float64, with NaN for nulls."""

    @abc.abstractmethod
    def from_floats(self, values: np.ndarray) -> pd.Series:
        """Inverts `to_floats`."""

    def find_outliers(self, values: np.ndarray) -> np.ndarray:
        """Returns the unique sentinels and outliers among finite `values`."""
        return outliers.find_number_outliers(values)

    def is_common_sentinel(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the `values` that conventionally mean "unknown"."""
        return outliers.is_number_sentinel(values)

    def fit_range(self, cells: pd.Series) -> np.ndarray | None:
        """Sets `sentinels`, `low`, `high` and `fences` from normalized `cells`.

        Returns:
          The inliers, or None if no cell has a value.
        """
        values = self.to_floats(cells)
        if not len(values := values[~np.isnan(values)]):
            return None
        self.sentinels = self.find_outliers(values).tolist()
        inliers = values[~np.isin(values, self.sentinels)]
        self.low, self.high = float(inliers.min()), float(inliers.max())
        self.fences = outliers.compute_fences(inliers)
        return inliers

    def find_ignored_values(self, cells: pd.Series) -> pd.Series:
        return cells[cells.notna().to_numpy() & np.isnan(self.to_valid_floats(cells))]

    def to_valid_floats(self, cells: pd.Series) -> np.ndarray:
        """Returns `to_floats(cells)` with NaN for sentinels and outliers."""
        values = self.to_floats(cells)
        ignored_mask = np.isin(values, self.sentinels)
        if self.fences and (outside_mask := (values < self.low) | (values > self.high)).any():
            implausible_mask = np.abs(values - np.clip(values, self.low, self.high)) > self.high - self.low
            implausible_mask |= (values < 0) & (self.low >= 0)
            ignored_mask |= outside_mask & implausible_mask & self.is_common_sentinel(values)
            ignored_mask |= (values < self.fences[0]) | (values > self.fences[1])
        return np.where(ignored_mask, np.nan, values)

    def get_feature_names(self) -> list[str]:
        return [self.name if self.log_shift is None else f"log({self.name})"]

    def encode(self, cells: pd.Series) -> np.ndarray:
        return self._to_features(self.to_valid_floats(cells)[:, None])

    def fit_calibration(self, *, truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> None:
        truth, estimates = truth[:, 0], estimates[:, 0]
        self.margins = calibration.fit_interval_margins(estimates, truth, weights)
        self.central_range = np.quantile(truth, _CENTRAL_QUANTILES).tolist() if len(truth) else None
        zero_mask = truth == self._to_features(np.zeros(1))
        has_hurdle = len(truth) and self.low < self.high and zero_mask.mean() >= _MIN_ZERO_INFLATION
        if has_hurdle:
            magnitudes = np.abs(self._to_values(estimates))
            self.hurdle = calibration.fit_zero_threshold(magnitudes, zero_mask, weights)
        if self.log_shift is not None or (has_hurdle and self.low >= 0):
            true_values = np.where(zero_mask, 0, self._to_values(truth))
            curve = calibration.fit_mean_curve(estimates, true_values, weights)
            self.mean_curve = curve and list(curve)

    def refit_margins(self, *, truth: np.ndarray, predictions: Predictions, weights: np.ndarray) -> None:
        """Refits `margins` on residuals divided by their `error_scale`, which makes them homoscedastic.

        Args:
          truth: (row_count, 1) true features of held-out rows.
          predictions: their held-out predictions.
          weights: (row_count,) sample weights.
        """
        estimates = predictions.features[:, 0]
        rescaled_truth = estimates + (truth[:, 0] - estimates) / predictions.error_scale
        self.margins = calibration.fit_interval_margins(estimates, rescaled_truth, weights)

    def calibrate_partial_rows(self, estimates: np.ndarray) -> None:
        """Fits the mean's correction factor for partially observed rows.

        Args:
          estimates: (row_count,) predicted features of missing cells in rows that have other observed cells.
        """
        if self.mean_curve is not None and len(estimates) >= _MIN_PARTIAL_ROW_COUNT:
            curve = calibration.MeanCurve(*self.mean_curve)
            # Recentered on the observed cells, since the rows with missing cells may have another mean.
            mean = self._to_values(estimates - estimates.mean() + self.center[0]).clip(0, self.high).mean()
            factor = float(curve.marginal_mean / mean) if mean else None
            self.mean_curve = list(curve._replace(partial_row_factor=factor))

    def impute(self, predictions: Predictions) -> pd.Series:
        return self.from_floats(self.predict_values(predictions))

    def predict_values(self, predictions: Predictions) -> np.ndarray:
        """Returns the (row_count,) point predictions that `impute` converts to cells."""
        estimates = predictions.features[:, 0]
        values = self._to_feasible_values(estimates)
        if self.hurdle is None:
            return values
        return np.where(np.abs(self._to_values(estimates)) <= self.hurdle, 0.0, values)

    def predict_means(self, predictions: Predictions, partial_mask: np.ndarray | bool = False) -> np.ndarray:
        """Predicts conditional means, whose sum is unbiased, unlike that of `predict_values`.

        Args:
          predictions: the model's output for row_count rows.
          partial_mask: scalar or (row_count,), true for rows that have other observed cells.

        Returns:
          (row_count,) values in [`low`, `high`].
        """
        if self.mean_curve is None:
            return self.predict_values(predictions)
        curve, estimates = calibration.MeanCurve(*self.mean_curve), predictions.features[:, 0]
        means = predictions.shrink_to_prior(curve(estimates)[:, None], np.array(curve.marginal_mean))[:, 0]
        if curve.partial_row_factor is not None:
            means = np.where(partial_mask, curve.partial_row_factor * self._to_values(estimates), means)
        return np.clip(means, self.low, self.high)

    def predict_interval(
        self, predictions: Predictions, width_scale: np.ndarray, imputed: np.ndarray | None = None
    ) -> list[pd.Series]:
        """Returns `predict_bounds` as cells, extended to contain the imputed values.

        Args:
          predictions: the model's output for row_count rows.
          width_scale: (row_count,) factors on the interval's width.
          imputed: (row_count,) values after constraints were enforced. The default is `predict_values`.
        """
        imputed = self.predict_values(predictions) if imputed is None else imputed
        low, high = self.predict_bounds(predictions, width_scale)
        return [self.from_floats(np.minimum(low, imputed)), self.from_floats(np.maximum(high, imputed))]

    def predict_bounds(self, predictions: Predictions, width_scale: np.ndarray) -> list[np.ndarray]:
        """Returns the (row_count,) lower and upper bounds, which widen to `central_range` out of domain."""
        width_scale = width_scale * predictions.error_scale
        low, high = calibration.compute_interval(predictions.features[:, 0], self.margins, width_scale)
        if self.margins:
            prior_low, prior_high = self.central_range or self._to_features(np.array([self.low, self.high]))
            prior_weight = np.asarray(applicability_domain.compute_novelty_weight(predictions.familiarity))
            low = low + prior_weight * np.minimum(prior_low - low, 0)
            high = high + prior_weight * np.maximum(prior_high - high, 0)
        return [self._to_feasible_values(bound) for bound in (low, high)]

    def _to_features(self, values: np.ndarray) -> np.ndarray:
        return values if self.log_shift is None else np.log(np.maximum(values, 0) + self.log_shift)

    def _to_values(self, features: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return features if self.log_shift is None else np.exp(features) - self.log_shift

    def _to_feasible_values(self, features: np.ndarray) -> np.ndarray:
        """Applies `_to_values`, rounds to `step` and clips to the range. Adding 0.0 removes −0.0."""
        return np.clip(round_to_grid(self._to_values(features), self.step), self.low, self.high) + 0.0
