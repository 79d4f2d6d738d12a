"""The encoder interface: cells to features, and predicted features back to cells."""

import abc
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from points_jax.io.numbers import MAX_EXACT_INTEGER
from points_jax.method import TopKClasses
from points_jax.serialization.records import StoredAs, from_stored_values, to_stored_values
from points_jax.tables.encoders import date_formats, lists, parsing
from points_jax.tables.metrics import MetricScore

_BLOCK_ELEMENT_COUNT = 2_000_000
_HEAD_ROW_COUNT = 64  # most non-integer columns have a fraction in their first rows


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `ColumnEncoder.fit` other than the cells."""

    kind: str = ""  # the kind that the user requested, if any
    argument: str = ""  # the text after the kind's colon, as in date:FORMAT
    decimal: str = "."
    in_vector: bool = False  # whether the column is one of a run of numbered columns
    previous: Any = None  # in a refit, the previous encoder, which has the same type


@dataclass(frozen=True)
class ColumnProfile:
    """Lazily computed properties of a column, shared by every encoder's `can_encode`."""

    observed: pd.Series  # the non-null cells

    @property
    def name(self) -> str:
        return str(self.observed.name)

    @functools.cached_property
    def cell_type(self) -> Literal["number", "categorical", "date", "bytes", "nested", "string"]:
        """The type of the cells. Only "string" needs parsing."""
        if parsing.is_numeric(self.observed) or parsing.is_decimal(self.observed):
            return "number"
        if isinstance(self.observed.dtype, pd.CategoricalDtype):
            return "categorical"
        if parsing.is_binary(self.observed):
            return "bytes"
        if parsing.is_nested(self.observed):
            return "nested"
        return "date" if date_formats.is_temporal(self.observed) else "string"

    @functools.cached_property
    def cell_texts(self) -> pd.Series:
        """The cells as stripped strings, without missing-value markers."""
        return parsing.to_keys(parsing.mask_markers(self.observed).dropna())

    @functools.cached_property
    def unique_texts(self) -> pd.Series:
        return pd.Series(self.cell_texts.unique())

    @functools.cached_property
    def item_lists(self) -> list[list[Any]] | None:
        """Each cell's items, or None unless every cell is a list, native or serialized."""
        if self.cell_type not in ("nested", "string") or not (name := lists.detect_format(self.observed)):
            return None
        rows = [lists.parse_items(cell, name) for cell in lists.mask_markers(self.observed).dropna().tolist()]
        return None if None in rows else [row for row in rows if row is not None]

    @functools.cached_property
    def integers(self) -> np.ndarray | None:
        """The cells as float64, or None unless all are integers that float64 represents exactly."""
        if self.cell_type == "number":
            values = self.observed.to_numpy(np.float64)
        elif self.cell_type == "string" and self.unique_texts.str.fullmatch(r"-?[0-9]{1,15}").all():
            values = self.cell_texts.to_numpy(np.float64)
        else:
            return None
        for subset in (values[:_HEAD_ROW_COUNT], values):
            if not ((subset == np.rint(subset)) & (np.abs(subset) < MAX_EXACT_INTEGER)).all():
                return None
        return values if len(values) else None


class Predictions(NamedTuple):
    """The model's output for one column.

    Attributes:
      features: (row_count, width) predicted features, not standardized.
      familiarity: (row_count,) in [0, 1], each row's in-domain weight under the validation distribution.
      top_classes: the classifier's output, for a category that has a classifier.
      error_scale: scalar or (row_count,), the ratio of these predictions' errors to the validation errors.
    """

    features: np.ndarray
    familiarity: np.ndarray
    top_classes: TopKClasses | None = None
    error_scale: np.ndarray | float = 1.0

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """Returns the predictions for `rows`, an index array, a mask or a slice."""
        classes = self.top_classes and TopKClasses._make(array[rows] for array in self.top_classes)
        scale = self.error_scale[rows] if isinstance(self.error_scale, np.ndarray) else self.error_scale
        return type(self)(self.features[rows], self.familiarity[rows], classes, scale)

    def split_blocks(self, width: int) -> Iterator[Self]:
        """Yields at least one block of rows, each small enough for a (rows, `width`) temporary array."""
        block_size = 1 + _BLOCK_ELEMENT_COUNT // max(width, 1)
        for start in range(0, len(self.familiarity) or 1, block_size):
            yield self.select_rows(slice(start, start + block_size))

    def shrink_to_prior(self, values: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Interpolates from `prior` at familiarity 0 to the (row_count, k) `values` at familiarity 1."""
        return prior + self.familiarity[:, None] * (values - prior)


@dataclass(kw_only=True)
class ColumnEncoder(abc.ABC):
    """The fitted encoding of one column. Each kind is a subclass listed in `detection.ENCODER_TYPES`.

    Every field needs a `StoredAs` annotation. A field added after a release also needs a default.
    """

    KIND: ClassVar[str]  # the name in the model file
    NAMES: ClassVar[tuple[str, ...]]  # the names that users may request; "date:" accepts an argument
    VERBATIM: ClassVar[bool] = False  # whether text such as 3.10 must not be parsed as a number
    ACCEPTS_NESTED: ClassVar[bool] = False  # whether cells may be lists or structs

    name: Annotated[str, StoredAs("name")]
    note: Annotated[str, StoredAs("note")] = ""  # a fitting decision to report to the user
    center: Annotated[list[float], StoredAs("centre")] = field(default_factory=list)  # the feature means
    scale: Annotated[float, StoredAs("scale")] = 1.0

    @classmethod
    @abc.abstractmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        """Returns whether the column is of this kind. A few of its cells may still be invalid."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> "ColumnEncoder | None":
        """Fits an encoder to raw `cells`, or returns None if no cell can be parsed."""

    @abc.abstractmethod
    def encode(self, cells: pd.Series) -> np.ndarray:
        """Returns (row_count, width) features of normalized `cells`, NaN for missing or ignored ones."""

    @property
    def requested_kind(self) -> str:
        """The kind that the user requested, if the request changed how cells are parsed; otherwise ""."""
        return ""

    @property
    def description(self) -> str:
        """The kind, as the summary prints it."""
        return self.KIND

    @property
    def width(self) -> int:
        """The number of features."""
        return len(self.center)

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        """Returns raw `cells` as the completed table shows them, with missing-value markers masked.

        Raises:
          InputError: a cell is invalid for this kind.
        """
        return cells

    def find_ignored_values(self, cells: pd.Series) -> pd.Series:
        """Returns the normalized `cells` that are sentinels or outliers: kept in the output, but not used."""
        return cells.iloc[:0]

    def get_feature_names(self) -> list[str]:
        """Returns `width` names."""
        return [f"{self.name}[{index}]" for index in range(self.width)]

    def fit_scaling(self, cells: pd.Series) -> None:
        """Sets `center` and `scale` for a total variance of 1, so that every column has the same weight."""
        features = self.encode(self.normalize_values(cells))
        features = features[~np.isnan(features[:, :1]).any(1)]
        if not features.size:  # a passthrough column, or a refit on text that is all out of vocabulary
            return
        self.center = features.mean(0).tolist()
        span = float(np.ptp(features, axis=0).max())  # prevents overflow and underflow in the squares
        self.scale = span * float(np.sqrt((features / span).var(0).sum())) if span else 1.0

    def scale_features(self, features: np.ndarray) -> np.ndarray:
        """Standardizes (row_count, width) `features`."""
        return (features - self.center) / self.scale

    def unscale_features(self, standardized: np.ndarray) -> np.ndarray:
        """Inverts `scale_features`, in float64."""
        return standardized.astype(np.float64) * self.scale + self.center

    def to_settings(self) -> dict[str, object]:
        """Returns every field by its stored key, as a JSON value or an array."""
        return to_stored_values(self)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Inverts `to_settings`. A field whose key is absent from `settings` takes its default.

        Raises:
          KeyError: a field without a default is absent.
        """
        return from_stored_values(cls, settings)


@dataclass(kw_only=True)
class ImputableEncoder(ColumnEncoder):
    """An encoder that can impute missing cells."""

    dtype: Annotated[str, StoredAs("dtype")] = "object"
    validation_score: Annotated[list[Any] | None, StoredAs("skill")] = None  # the fields of `score`'s result
    # The result of `estimate_score` on the validation rows.
    validation_estimate: Annotated[float | None, StoredAs("estimated_skill")] = None
    # The fields of the `ErrorHistogram` of the validation rows.
    error_tolerances: Annotated[np.ndarray | None, StoredAs("error_tolerances")] = field(
        default=None, compare=False
    )
    error_bins: Annotated[np.ndarray | None, StoredAs("error_bins")] = field(default=None, compare=False)

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        """Scores held-out predictions.

        Args:
          cells: (row_count,) normalized true values.
          predictions: held-out predictions for the same rows.
          weights: (row_count,) sample weights.

        Returns:
          The kind's own metric, or None where the report's R² decides the verdict.
        """
        return None

    def estimate_score(self, predictions: Predictions, weights: np.ndarray, mse: float) -> float:
        """Returns the score that `predictions` would have if they were calibrated. It needs no true value.

        Args:
          predictions, weights: as for `score`.
          mse: their expected squared error, summed over the standardized features.
        """
        squares = np.square(self.scale_features(predictions.features)).sum(1)
        explained = np.average(squares, weights=weights)
        return float(explained / (explained + mse + 1e-12))

    def fit_calibration(self, *, truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> None:
        """Fits the map from predicted features to probabilities or intervals, in place, if the kind has any.

        Args:
          truth: (row_count, width) true features of held-out rows, not standardized.
          estimates: (row_count, width) their held-out predictions.
          weights: (row_count,) sample weights.
        """

    @abc.abstractmethod
    def impute(self, predictions: Predictions) -> pd.Series:
        """Returns one imputed cell for each row of `predictions`. The index has no meaning."""


@dataclass(kw_only=True)
class PassthroughEncoder(ColumnEncoder):
    """A column that has no features, and is copied to the output unchanged."""

    KIND = "kept"
    NAMES = ("keep",)
    VERBATIM = ACCEPTS_NESTED = True

    is_empty: Annotated[bool, StoredAs("empty")] = False

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.cell_type == "bytes":
            return len(profile.unique_texts) > len(profile.observed) / 2
        return profile.observed.empty or profile.cell_type == "nested"

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self:
        if options.kind not in cls.NAMES and cells.isna().all():
            return cls(name=str(cells.name), is_empty=True, note="it has no value, and is left empty")
        return cls(name=str(cells.name), note="excluded from the fusion, and copied to the output unchanged")

    @property
    def requested_kind(self) -> str:
        return "" if self.is_empty else "keep"

    @property
    def description(self) -> str:
        return "empty" if self.is_empty else self.KIND

    def encode(self, cells: pd.Series) -> np.ndarray:
        return np.empty((len(cells), 0))
