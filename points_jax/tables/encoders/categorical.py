"""Encoders for booleans, ordered categories and unordered categories."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError, format_option
from points_jax.io.numbers import is_number
from points_jax.method import TopKClasses
from points_jax.serialization.records import StoredAs
from points_jax.stats.discriminant import is_one_shot
from points_jax.tables.encoders import identifiers, parsing
from points_jax.tables.encoders.base import ColumnEncoder, ColumnProfile, FitOptions, Predictions
from points_jax.tables.encoders.discrete import CategoricalEncoder, Level, from_level, select_levels, to_level
from points_jax.tables.metrics import MetricScore, compute_auc, compute_expected_auc

MAX_CLASS_FEATURES = 200
_MAX_ORDINAL_LEVELS = 200
_MIN_STACKING_ROW_COUNT = 50
_TIE_ROW_COUNT, _MAX_TIE_DEVIATION = 3, 0.2
_BOOLEAN_PAIRS = (
    *(("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("0", "1")),
    *(("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero")),  # localized spreadsheets
)
_BOOLEAN_VALUES = {word: float(value) for pair in _BOOLEAN_PAIRS for value, word in enumerate(pair)}


@dataclass(kw_only=True)
class BooleanEncoder(CategoricalEncoder):
    """One 0/1 feature. `levels` is the user's spelling of false and true. NAME_probability is P(true)."""

    KIND = "boolean"
    NAMES = ("boolean",)

    coerce_invalid: Annotated[bool, StoredAs("strays_are_gaps")] = False  # to null, instead of raising

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.cell_type == "number":
            values = profile.integers
            is_binary = values is not None and values.min() == 0 and values.max() == 1
            return is_binary and not parsing.is_decimal(profile.observed)
        if profile.cell_type != "string" or len(profile.unique_texts) > identifiers.MAX_LOW_CARDINALITY:
            return False
        words = set(profile.unique_texts.str.lower())
        if words and words <= {"false", "true"}:
            return True
        # Next to yes and no, "None" may be a third answer, and "NA" a country code.
        has_markers = len(profile.cell_texts) < len(profile.observed)
        return any(words == {no, yes} and not (has_markers and yes[0] == "y") for no, yes in _BOOLEAN_PAIRS)

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        values = _parse_booleans(cells)
        if np.isnan(values).all():
            return None
        encoder = cls(name=str(cells.name), levels=[False, True], dtype="bool")
        encoder.coerce_invalid = bool(options.kind)
        encoder.note = parsing.format_unparsable_note(cells, np.isnan(values), cls.KIND)
        levels = [to_level(cells[values == bit].mode().iloc[0]) for bit in (0, 1) if (values == bit).any()]
        if len(levels) == 2 and str(levels[1]).strip().lower() != "true":  # the string "False" is truthy
            encoder.levels = levels
            encoder.dtype = "int64" if parsing.is_numeric(cells) else str(cells.dtype)
        return encoder

    @property
    def requested_kind(self) -> str:
        return "boolean" if self.coerce_invalid else ""

    def get_feature_names(self) -> list[str]:
        return [self.name]

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        values = _parse_booleans(cells)
        if not self.coerce_invalid:
            parsing.validate_parsed(cells, np.isnan(values), self.KIND)
        if self.dtype == "bool":
            cells = pd.Series(values == 1, index=cells.index, dtype="boolean", name=cells.name)
        return cells.mask(np.isnan(values))

    def encode(self, cells: pd.Series) -> np.ndarray:
        return _parse_booleans(cells)[:, None]

    def to_codes(self, cells: pd.Series) -> np.ndarray:
        return np.nan_to_num(_parse_booleans(cells), nan=-1).astype(int)

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        probabilities = self.predict_output_probability(_tie_near_mean(predictions, self.center))
        return compute_auc(_parse_booleans(cells) == 1, probabilities, weights)

    def estimate_score(self, predictions: Predictions, weights: np.ndarray, mse: float) -> float:
        return compute_expected_auc(self.predict_output_probability(predictions), weights)

    def to_class_scores(self, features: np.ndarray) -> np.ndarray:
        return np.hstack([1 - features, features])

    def predict_output(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        probabilities = self.predict_probabilities(predictions)
        return probabilities.argmax(1), probabilities[:, 1]

    def get_observed_probability(self, observed: pd.Series) -> np.ndarray:
        return _parse_booleans(observed)


def _tie_near_mean(held_out: Predictions, center: list[float]) -> Predictions:
    """Sets the predictions of 0/1 features to their mean, `center`, if they are within a few rows of it.

    The mean without a row is lowest for that row's class, so a model that predicts the mean would score 0.
    """
    deviations = held_out.features - center
    is_tied = np.abs(deviations) <= min(_TIE_ROW_COUNT / max(len(deviations), 1), _MAX_TIE_DEVIATION)
    return held_out._replace(features=np.where(is_tied, center, held_out.features))


def _parse_booleans(cells: pd.Series) -> np.ndarray:
    """Returns 1.0 for true, 0.0 for false, and NaN for anything else."""
    if parsing.is_numeric(cells) or pd.api.types.is_bool_dtype(cells.dtype):
        values = cells.to_numpy(np.float64, na_value=np.nan)
        return np.where((values == 0) | (values == 1), values, np.nan)
    return parsing.to_keys(cells).str.lower().map(_BOOLEAN_VALUES).to_numpy(np.float64, na_value=np.nan)


@dataclass(kw_only=True)
class OrdinalEncoder(CategoricalEncoder):
    """Thermometer encoding of an ordered categorical dtype. `levels` is the observed subset of `order`."""

    KIND = "ordered category"
    NAMES = ()
    VERBATIM = IS_ORDERED = True

    order: Annotated[list[Level], StoredAs("order")]

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        ordered = _to_ordered_categorical(profile.observed)
        if ordered is None or not 1 < ordered.nunique() <= _MAX_ORDINAL_LEVELS:
            return False
        return parsing.to_level_keys(ordered.cat.categories.to_series()).is_unique

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        """A refit keeps the previous levels, and uses the previous order if `cells` have no ordered dtype."""
        previous: Self | None = options.previous
        if (ordered := _to_ordered_categorical(cells.dropna())) is not None:
            order = [to_level(category) for category in ordered.cat.categories]
        elif previous:
            order = previous.order
        else:
            return None
        keys, observed_keys = _to_key_index(order), parsing.to_level_keys(cells.dropna())
        if len(unknown := observed_keys[~observed_keys.isin(keys)]):
            raise InputError(
                f"Column {str(cells.name)!r} has {unknown.iloc[0]!r}, which has no rank in the previous "
                "model's category order. Pass the column as an ordered categorical, or pass "
                f"{parsing.format_kind_option(cells.name, 'category')}."
            )
        used_mask = keys.isin(observed_keys) | keys.isin(_to_key_index(previous.levels if previous else []))
        levels = list(itertools.compress(order, used_mask))
        return cls(name=str(cells.name), levels=levels, order=order, dtype="category")

    def get_feature_names(self) -> list[str]:
        return [f"{self.name}>={level}" for level in self.classes[1:]]

    def to_codes(self, cells: pd.Series) -> np.ndarray:
        return _to_key_index(self.levels).get_indexer(parsing.to_level_keys(cells))

    def from_codes(self, codes: np.ndarray) -> pd.Series:
        dtype = pd.CategoricalDtype([from_level(level) for level in self.order], ordered=True)
        return super().from_codes(codes).astype(dtype)

    def encode(self, cells: pd.Series) -> np.ndarray:
        codes = self.to_codes(cells)[:, None]
        return np.where(codes < 0, np.nan, codes >= np.arange(1, len(self.levels)))

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        return super().score(cells, _tie_near_mean(predictions, self.center), weights)

    def to_class_scores(self, features: np.ndarray) -> np.ndarray:
        return -np.diff(features, axis=1, prepend=1, append=0)


def _to_key_index(levels: list[Level]) -> pd.Index:
    return pd.Index(parsing.to_level_keys(pd.Series([from_level(level) for level in levels], dtype=object)))


def _to_ordered_categorical(cells: pd.Series) -> pd.Series | None:
    """Returns `cells` as an ordered pandas categorical, or None if their dtype has no order."""
    if isinstance(cells.dtype, pd.ArrowDtype) and pa.types.is_dictionary(cells.dtype.pyarrow_dtype):
        cells = pa.array(cells).to_pandas()
    return cells if isinstance(cells.dtype, pd.CategoricalDtype) and cells.dtype.ordered else None


class SparseProbabilities(NamedTuple):
    """Class probabilities that are explicit only for each row's top k classes.

    Attributes:
      classes: (row_count, k) class indices, padded with −1.
      top_probabilities: (row_count, k) their probabilities.
      tail_factor: (row_count,). Any other class has this factor times its base rate.
      base_rates: (class_count,) class frequencies.
    """

    classes: np.ndarray
    top_probabilities: np.ndarray
    tail_factor: np.ndarray
    base_rates: np.ndarray

    @classmethod
    def from_top_classes(cls, top_k: TopKClasses, familiarity: np.ndarray, counts: list[int]) -> Self:
        """Shrinks a classifier's output to the base rates out of domain.

        Args:
          top_k: the classifier's (row_count, k) classes and probabilities.
          familiarity: (row_count,) in-domain weights. At 0 the result is the base rates.
          counts: the number of observed cells in each class.
        """
        classes, base_rates = np.asarray(top_k.classes), np.divide(counts, sum(counts))
        top_rates = np.where(classes < 0, 0, base_rates[classes])
        shrunk = top_rates + familiarity[:, None] * (np.asarray(top_k.probabilities) - top_rates)
        tail_rate = 1 - top_rates.sum(1)
        factor = np.maximum(1 - shrunk.sum(1), 0) / np.where(tail_rate > 1e-9, tail_rate, np.inf)
        return cls(classes, shrunk, factor, base_rates)

    def to_dense(self) -> np.ndarray:
        """Returns the (row_count, class_count) probabilities."""
        dense = np.outer(self.tail_factor, self.base_rates)
        rows, ranks = np.nonzero(self.classes >= 0)
        dense[rows, self.classes[rows, ranks]] = self.top_probabilities[rows, ranks]
        return dense

    def find_top_class(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the most probable class and its probability, both (row_count,)."""
        mode = self.base_rates.argmax()  # the only candidate outside the top k
        mode_probability = self.tail_factor * self.base_rates[mode] * (self.classes != mode).all(1)
        best_class = self.classes[np.arange(len(self.classes)), self.top_probabilities.argmax(1)]
        best = self.top_probabilities.max(1)
        return np.where(best > mode_probability, best_class, mode), np.maximum(best, mode_probability)


@dataclass(kw_only=True)
class NominalEncoder(CategoricalEncoder):
    """One-hot encoding. If `pooled`, the levels beyond `MAX_CLASS_FEATURES` share one last feature.

    The features enter the fusion. Where `classifier_index` names one of the default method's classifiers,
    that classifier imputes instead, and can predict every level.
    """

    KIND = "category"
    NAMES = ("category",)
    VERBATIM = True

    pooled: Annotated[bool, StoredAs("pooled")] = False
    counts: Annotated[list[int], StoredAs("counts")] = field(default_factory=list)  # cells in each level
    classifier_index: Annotated[int | None, StoredAs("classifier")] = None
    merge_spellings: Annotated[bool, StoredAs("merges_spellings")] = False  # "Basic" equals "basic."
    sentinels: Annotated[list[float], StoredAs("sentinels")] = field(default_factory=list)

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        return True

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self:
        encoder = cls(name=str(cells.name), levels=[], merge_spellings=not options.kind)
        profile, notes = ColumnProfile(cells.dropna()), []
        if _is_all_numbers(profile.unique_texts):
            cells = parsing.mask_markers(cells)
        if profile.integers is not None:
            encoder.sentinels = identifiers.find_sentinels(profile.integers).tolist()
        if profile.cell_type == "number" and not options.kind:
            option = parsing.format_kind_option(cells.name, "count")
            notes.append(f"its numbers are treated as codes (if they are amounts, pass {option})")
        notes += encoder._fit_levels(cells[cells.notna() & ~encoder._is_sentinel(cells)], options.previous)
        encoder.note = "; ".join(notes)
        return encoder

    def _fit_levels(self, cells: pd.Series, previous: Self | None) -> list[str]:
        """Sets `levels`, `counts`, `pooled` and `dtype` from valid `cells`, and returns any notes."""
        spellings = parsing.to_level_keys(cells)
        # Sorting first makes ties independent of the row order.
        counts = spellings.value_counts().sort_index().sort_values(ascending=False, kind="stable")
        keys = self._to_match_keys(counts.index.to_series())  # indexed by spelling
        canonical = counts.index[~keys.duplicated()]  # each key's most frequent spelling
        values = cells.set_axis(spellings)[~spellings.duplicated().to_numpy()].loc[canonical].tolist()
        key_counts = counts.groupby(keys.to_numpy(), sort=False).sum()
        levels = dict(zip(key_counts.index, map(to_level, values), strict=True))
        levels = select_levels(levels, previous._get_feature_levels() if previous else {}, MAX_CLASS_FEATURES)
        self.levels = list(levels.values())
        self.counts = key_counts.loc[list(levels)].tolist()
        self.pooled = len(canonical) > MAX_CLASS_FEATURES
        is_integer = parsing.is_numeric(cells) and all(isinstance(level, int) for level in self.levels)
        self.dtype = "int64" if is_integer else str(cells.dtype)
        notes = []
        if len(variants := keys[keys.duplicated()]):
            notes.append(f"{variants.index[0]!r} counts as {(keys == variants.iloc[0]).idxmax()!r}")
        if len(markers := canonical[canonical.str.lower().isin(parsing.MISSING_MARKERS)]):
            notes.append(f"{markers[0]!r} is kept as a value (to mask it, pass {format_option('missing')})")
        return notes

    @property
    def requested_kind(self) -> str:
        return "" if self.merge_spellings else "category"

    @property
    def needs_classifier(self) -> bool:
        """Two classes are one feature, which the ensemble predicts as well, given enough rows to stack."""
        return len(self.levels) > 2 or (len(self.levels) == 2 and sum(self.counts) < _MIN_STACKING_ROW_COUNT)

    def get_feature_names(self) -> list[str]:
        labels = [*self.classes[:MAX_CLASS_FEATURES], "(other)"]
        return [f"{self.name}={label}" for label in labels[: self.width]]

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        is_numeric_text = not parsing.is_numeric(cells) and _is_all_numbers(self.classes)
        return parsing.mask_markers(cells) if is_numeric_text else cells

    def find_ignored_values(self, cells: pd.Series) -> pd.Series:
        return cells[self._is_sentinel(cells)]

    def to_codes(self, cells: pd.Series) -> np.ndarray:
        level_keys = self._to_match_keys(pd.Series(self.classes, dtype=object))
        return pd.Index(level_keys).get_indexer(self._to_match_keys(cells))

    def encode(self, cells: pd.Series) -> np.ndarray:
        codes, unpooled_count = self.to_codes(cells), min(len(self.levels), MAX_CLASS_FEATURES)
        features = np.zeros((len(codes), unpooled_count + self.pooled), np.float32)
        features[np.arange(len(codes)), np.minimum(codes, unpooled_count)] = 1  # −1 also indexes the pool
        features[cells.isna().to_numpy() | self._is_sentinel(cells) if self.pooled else codes < 0] = np.nan
        return features

    def fit_calibration(self, *, truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> None:
        if self.classifier_index is None:
            super().fit_calibration(truth=truth, estimates=estimates, weights=weights)

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        if is_one_shot_category(self):
            return None
        return super().score(cells, _tie_near_mean(predictions, self.center), weights)

    def predict_probabilities(self, predictions: Predictions) -> np.ndarray:
        if predictions.top_classes is not None:
            return self._to_sparse(predictions).to_dense()
        unpooled = super().predict_probabilities(predictions)[:, :MAX_CLASS_FEATURES]
        return np.pad(unpooled, [(0, 0), (0, len(self.levels) - unpooled.shape[1])])

    def predict_top_class(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """With a classifier, the probability is discounted by that of a class never observed."""
        if predictions.top_classes is None:
            return super().predict_top_class(predictions)
        blocks = predictions.split_blocks(predictions.top_classes.classes.shape[1])
        by_block = (self._to_sparse(block).find_top_class() for block in blocks)
        codes, probabilities = map(np.concatenate, zip(*by_block, strict=True))
        return codes, probabilities * (1 - np.asarray(predictions.top_classes.unseen_probability))

    def _to_sparse(self, predictions: Predictions) -> SparseProbabilities:
        top_k = cast(TopKClasses, predictions.top_classes)
        return SparseProbabilities.from_top_classes(top_k, predictions.familiarity, self.counts)

    def _get_feature_levels(self) -> dict[str, Level]:
        """Returns the levels that have their own feature, by match key."""
        keys = self._to_match_keys(pd.Series(self.classes[:MAX_CLASS_FEATURES], dtype=object))
        return dict(zip(keys, self.levels, strict=False))

    def _is_sentinel(self, cells: pd.Series) -> np.ndarray:
        if not self.sentinels:
            return np.zeros(len(cells), bool)
        return pd.to_numeric(parsing.to_keys(cells), errors="coerce").isin(self.sentinels).to_numpy()

    def _to_match_keys(self, cells: pd.Series) -> pd.Series:
        """Converts `cells` to strings that are equal exactly where the cells are the same level."""
        keys = parsing.to_level_keys(cells)
        if not self.merge_spellings:
            return keys
        folded = keys.str.normalize("NFKC").str.lower().str.rstrip(".")
        return keys.where(keys.str.len() < parsing.MIN_CASE_FOLD_LENGTH, folded)


def is_one_shot_category(encoder: ColumnEncoder) -> bool:
    """Tests for a category with one row in nearly every class, which held-out rows cannot validate."""
    return isinstance(encoder, NominalEncoder) and is_one_shot(np.asarray(encoder.counts))


def _is_all_numbers(values: Collection[object]) -> bool:
    """Tests that `values` is non-empty and all print as numbers, in which case "NA" means missing."""
    return len(values) > 0 and all(is_number(str(value)) for value in values)
