"""Each node's expected squared error: a log-linear model, fitted to the errors of the validation rows."""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.diagnostics.applicability_domain import compute_novelty_weight
from points_jax.runtime.arrays import Array, get_namespace
from points_jax.serialization.records import StoredAs
from points_jax.stats import glm

# Columns of `features`: the estimate's squared norm, the log distance to known nodes, and the log support.
SQUARED_NORM_FEATURE, DISTANCE_FEATURE, SUPPORT_FEATURE = 0, 1, 4
_CLIP_QUANTILE = 0.005
_MAX_LOG_ERROR = 70.0


class ErrorModel(NamedTuple):
    """A Poisson regression of a row's squared error on its f features.

    Attributes:
      coefficients: (f + 1,), the slopes and then the intercept.
      feature_min, feature_max: (f,), the range to which features are clipped.
      column_fractions: (m,), each column's fraction of a row's error.
      mean_baseline_mse: the error of predicting the mean.
      max_log_distance: the log distance to known nodes that almost no validation row exceeds.
    """

    coefficients: Annotated[np.ndarray, StoredAs("coefficients")]
    feature_min: Annotated[np.ndarray, StoredAs("low")]
    feature_max: Annotated[np.ndarray, StoredAs("high")]
    column_fractions: Annotated[np.ndarray, StoredAs("shares")]
    mean_baseline_mse: Annotated[float, StoredAs("ignorance")]
    max_log_distance: Annotated[float, StoredAs("reach")]

    def __call__(self, features: Array, residual_variance_ratio: Array, familiarity: Array) -> Array:
        """Predicts the squared errors of rows that may be partly observed.

        Args:
          features: (n, f).
          residual_variance_ratio: (n, m) or (n, 1), the fraction of each cell's error that is left
            after conditioning on the row's observed cells.
          familiarity: (n, m) or (n, 1).

        Returns:
          (n,) expected squared errors.
        """
        min_errors = compute_novelty_weight(familiarity) * self.mean_baseline_mse
        errors = get_namespace(features).maximum(self.predict_row_errors(features)[:, None], min_errors)
        errors = errors * residual_variance_ratio
        return errors[:, 0] if errors.shape[1] == 1 else errors @ self.column_fractions

    def predict_row_errors(self, features: Array) -> Array:
        """Returns the (n,) expected squared errors of unobserved rows with these (n, f) `features`."""
        xp = get_namespace(features)
        clipped = features.clip(self.feature_min, self.feature_max)
        errors = xp.exp(clipped @ self.coefficients[:-1] + self.coefficients[-1])
        # Beyond `max_log_distance`, the error tends to that of an estimate independent of the true value.
        weight = 1 - xp.exp(xp.minimum(self.max_log_distance - features[:, DISTANCE_FEATURE], 0))
        max_errors = xp.maximum(errors, self.mean_baseline_mse) + features[:, SQUARED_NORM_FEATURE]
        return errors + weight * (max_errors + self.mean_baseline_mse - errors)


def encode_errors_as_features(errors: np.ndarray) -> np.ndarray:
    """Encodes (n,) expected `errors`, such as a multi-source blend computes, as (n, 3) features."""
    return np.pad(np.log(errors + 1e-30)[:, None], [(0, 0), (DISTANCE_FEATURE + 1, 0)])


def make_passthrough_model(model: ErrorModel) -> ErrorModel:
    """Returns a copy of `model` that predicts the errors that `encode_errors_as_features` encoded."""
    bounds = np.full(DISTANCE_FEATURE + 2, _MAX_LOG_ERROR)
    coefficients = np.eye(DISTANCE_FEATURE + 3)[DISTANCE_FEATURE + 1]
    return ErrorModel(coefficients, -bounds, bounds, model.column_fractions, model.mean_baseline_mse, 0.0)


def fit_error_model(
    features: np.ndarray, errors: np.ndarray, mask: np.ndarray, weights: np.ndarray, baseline_mse: float
) -> ErrorModel:
    """Fits the model to the validation rows.

    Args:
      features: (n, f).
      errors: (n, m), the squared held-out errors.
      mask: (n, m) bool, the observed cells.
      weights: (n,), importance weights.
      baseline_mse: the error of predicting the mean, in the units of `errors`.
    """
    features = features.astype(np.float64)
    errors = errors * mask
    column_mse = errors.sum(0, np.float64) / np.maximum(mask.sum(0), 1) + 1e-30
    total_mse = column_mse.sum()
    column_fractions = column_mse / total_mse
    exposure = mask @ column_fractions
    rates = errors.sum(1) / (exposure * total_mse)
    low, high = np.quantile(features, [_CLIP_QUANTILE, 1 - _CLIP_QUANTILE], axis=0)
    penalty = 50 * rates.var() + 1  # noisier errors need more rows to support a slope
    features = features.clip(low, high)
    slopes, intercept = glm.fit_glm(features, rates, weights * exposure, family="poisson", penalty=penalty)
    coefficients = np.append(slopes, intercept + np.log(total_mse))
    return ErrorModel(coefficients, low, high, column_fractions, baseline_mse, float(high[DISTANCE_FEATURE]))
