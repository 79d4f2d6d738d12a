"""POINTS as a scikit-learn transformer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from points_jax.api.fuse import fuse
from points_jax.config import DEFAULT_CONFIG, Config
from points_jax.errors import InputError


class PointsImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Imputes NaNs in the attribute columns of X from its embedding columns.

    Args:
      embedding_columns: the number of leading columns that hold the embeddings, or their names or indices.
        None selects every column without a missing value in `fit`.
      output: "completed" returns X with missing values imputed; "fused" returns the fused embeddings.
      method: as for `points_jax.fuse`.
      config: as for `points_jax.fuse`.

    Attributes:
      embedding_mask_: (n_features,) bool, true for the embedding columns.
      model_: the fitted `Model`, or None if X had no attribute column.
      report_: its validation report, or None likewise.
    """

    def __init__(
        self,
        embedding_columns: int | Sequence[int] | Sequence[str] | None = None,
        *,
        output: str = "completed",
        method: str | None = None,
        config: Config | None = None,
    ) -> None:
        self.embedding_columns = embedding_columns
        self.output = output
        self.method = method
        self.config = config

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fits on X of shape (n_samples, n_features). `y` is ignored, so labels cannot leak."""
        if self.output not in ("completed", "fused"):
            raise InputError(f"`output` must be 'completed' or 'fused', not {self.output!r}.")
        X = self._validate_input(X, reset=True)
        self.embedding_mask_ = self._find_embedding_mask(X)
        self.model_ = self.report_ = None
        self.n_fused_ = X.shape[1]
        if not self.embedding_mask_.all():
            result = fuse(*self._split_columns(X), method=self.method, config=self.config or DEFAULT_CONFIG)
            self.model_, self.report_, self.n_fused_ = result.model, result.report, result.fused.shape[1]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Applies `Model.predict` to X, and returns the array that `output` selects."""
        check_is_fitted(self)
        X = self._validate_input(X, reset=False)
        if (missing_mask := np.isnan(X).any(0) & self.embedding_mask_).any():
            raise InputError(
                f"Column {missing_mask.argmax()} has missing values, but was fitted as an embedding column, "
                "which must be complete. Select the embedding columns with `embedding_columns`."
            )
        if self.model_ is None:
            return X
        result = self.model_.predict(*self._split_columns(X))
        if self.output == "fused":
            return np.asarray(result.fused, X.dtype)
        X[:, ~self.embedding_mask_] = result.attributes
        return X

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        names = super().get_feature_names_out(input_features)
        if self.output == "fused":
            return np.array([f"fused_{index}" for index in range(self.n_fused_)], object)
        return names

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_input(self, X: Any, reset: bool) -> np.ndarray:
        """Converts X to a float array. `transform` gets a copy, which it overwrites."""
        dtype = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, dtype=dtype, ensure_all_finite="allow-nan", copy=not reset)

    def _find_embedding_mask(self, X: np.ndarray) -> np.ndarray:
        """Resolves `embedding_columns` to a boolean mask over the columns of X."""
        selection = self.embedding_columns
        if selection is None:
            return ~np.isnan(X).any(0)
        names = list(getattr(self, "feature_names_in_", ()))
        columns = range(selection) if isinstance(selection, int | np.integer) else selection
        mask = np.zeros(X.shape[1], bool)
        try:
            mask[[names.index(column) if isinstance(column, str) else column for column in columns]] = True
        except (IndexError, ValueError):
            mask[:] = False
        if not mask.any():
            raise InputError(f"embedding_columns={selection!r} does not fit X with n_features={X.shape[1]}.")
        return mask

    def _split_columns(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits X into embeddings and attributes."""
        mask = self.embedding_mask_
        # If no column is complete, the embeddings are constant and only observed values distinguish rows.
        return X[:, mask] if mask.any() else np.zeros((len(X), 1), X.dtype), X[:, ~mask]
