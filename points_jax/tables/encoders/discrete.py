"""The base classes for booleans, categories and tags, and the JSON form of their levels."""

import abc
import datetime
import decimal
import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from points_jax.serialization.records import StoredAs
from points_jax.tables import calibration
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.date_formats import get_time_zone_name
from points_jax.tables.metrics import MetricScore, compute_accuracy

type Level = bool | int | float | str | dict[str, Any]  # a class or a tag, as a JSON value


class Memberships(NamedTuple):
    """One entry for each (row, value) pair: the row's position, the level index or −1, and the value."""

    rows: np.ndarray
    codes: np.ndarray
    values: np.ndarray


@dataclass(kw_only=True)
class DiscreteEncoder(ImputableEncoder):
    """An encoder whose cells each hold one or more of its `levels`."""

    TOP_K: ClassVar[int] = 5  # levels listed for each node in the table of probabilities

    levels: Annotated[list[Level], StoredAs("levels")]

    @property
    def classes(self) -> list[object]:
        """The levels, in the type of the cells."""
        return [from_level(level) for level in self.levels]

    @abc.abstractmethod
    def find_memberships(self, cells: pd.Series) -> Memberships:
        """Lists the values in normalized, non-null `cells`."""

    @abc.abstractmethod
    def predict_probabilities(self, predictions: Predictions) -> np.ndarray:
        """Returns (row_count, level_count) calibrated probabilities, shrunk to base rates out of domain."""


@dataclass(kw_only=True)
class CategoricalEncoder(DiscreteEncoder):
    """An encoder whose cells each hold exactly one level. `softmax` holds the calibration's parameters."""

    IS_ORDERED: ClassVar[bool] = False

    softmax: Annotated[list[float], StoredAs("softmax")] = field(default_factory=list)

    @abc.abstractmethod
    def to_codes(self, cells: pd.Series) -> np.ndarray:
        """Returns the (row_count,) level indices of normalized `cells`, −1 for null or unseen values."""

    def from_codes(self, codes: np.ndarray) -> pd.Series:
        """Inverts `to_codes`. The index has no meaning."""
        return self._class_series.take(codes)

    @functools.cached_property
    def _class_series(self) -> pd.Series:
        return pd.Series(self.classes)

    def find_memberships(self, cells: pd.Series) -> Memberships:
        return Memberships(np.arange(len(cells)), self.to_codes(cells), cells.to_numpy(object))

    def to_class_scores(self, features: np.ndarray) -> np.ndarray:
        """Maps true or predicted (row_count, width) `features` to (row_count, class_count) scores."""
        return features

    def fit_calibration(self, *, truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> None:
        scores, codes = self.to_class_scores(estimates), self.to_class_scores(truth).argmax(1)
        self.softmax = calibration.fit_softmax_calibration(scores, codes, weights, self.IS_ORDERED)

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        return compute_accuracy(self.to_codes(cells), self.predict_top_class(predictions)[0], weights)

    def estimate_score(self, predictions: Predictions, weights: np.ndarray, mse: float) -> float:
        return float(np.average(self.predict_top_class(predictions)[1], weights=weights))

    def predict_probabilities(self, predictions: Predictions) -> np.ndarray:
        scores = self.to_class_scores(predictions.features)
        calibrated = calibration.apply_softmax_calibration(scores, self.softmax, self.IS_ORDERED)
        base_rates = self.to_class_scores(np.array([self.center]))
        return predictions.shrink_to_prior(calibrated, base_rates)[:, : len(self.levels)]

    def predict_top_class(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Returns the most probable level's index and its probability, both (row_count,)."""
        blocks = map(self.predict_probabilities, predictions.split_blocks(len(self.levels)))
        codes, maxima = zip(*((block.argmax(1), block.max(1)) for block in blocks), strict=True)
        return np.concatenate(codes), np.concatenate(maxima)

    def predict_output(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Returns the imputed level's index and the value of NAME_probability, both (row_count,)."""
        return self.predict_top_class(predictions)

    def predict_output_probability(self, predictions: Predictions) -> np.ndarray:
        """Returns the (row_count,) values of NAME_probability for imputed cells."""
        return self.predict_output(predictions)[1]

    def get_observed_probability(self, observed: pd.Series) -> np.ndarray:
        """Returns the (row_count,) values of NAME_probability for `observed` cells."""
        return np.ones(len(observed))

    def impute(self, predictions: Predictions) -> pd.Series:
        return self.from_codes(self.predict_top_class(predictions)[0])


def select_levels(levels: dict[str, Level], previous: dict[str, Level], limit: int) -> dict[str, Level]:
    """Reorders `levels`, given by key in descending frequency, so that those that get a feature come first.

    The keys in `previous`, which had a feature before a refit, have priority for the `limit` features, and
    keep their spelling so that the features keep their names. The selected keys are sorted alphabetically, so
    that a change in frequencies cannot reorder the features.
    """
    keys = sorted(levels, key=lambda key: key not in previous)
    spellings = {key: level for key, level in previous.items() if isinstance(level, str)}
    return {
        key: spellings.get(key, levels[key]) if isinstance(levels[key], str) else levels[key]
        for key in sorted(keys[:limit]) + keys[limit:]
    }


def to_level(cell: object) -> Level:
    """Converts `cell` to a JSON value. Integral floats become integers, and strings are stripped."""
    level = _to_json(cell)
    if isinstance(level, float) and level.is_integer():
        return int(level)
    return level.strip() if isinstance(level, str) else level


def from_level(level: Level) -> object:
    """Inverts `to_level`."""
    return _CODECS[level["type"]][2](level["value"]) if isinstance(level, dict) else level


def _to_json(cell: object) -> Level:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, bool | int) or (isinstance(cell, float) and not np.isinf(cell)):
        return cell
    for name, (cell_type, serialize, _) in _CODECS.items():
        if isinstance(cell, cell_type):
            return {"type": name, "value": serialize(cell)}
    return str(cell)


# By stored type name: the type of the cell, its conversion to JSON, and the inverse.
_CODECS: dict[str, tuple[type, Callable[[Any], object], Callable[[Any], object]]] = {
    "interval": (
        pd.Interval,
        lambda cell: [_to_json(cell.left), _to_json(cell.right), cell.closed],
        lambda parts: pd.Interval(from_level(parts[0]), from_level(parts[1]), parts[2]),
    ),
    "timestamp": (
        datetime.datetime,
        lambda cell: [cell.isoformat(), get_time_zone_name(cell)],
        lambda parts: pd.Timestamp(parts[0], tz=parts[1]),
    ),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda cell: str(pd.Timedelta(cell)), pd.Timedelta),
    "period": (
        pd.Period,
        lambda cell: [cell.ordinal, cell.freqstr],
        lambda parts: pd.Period(ordinal=parts[0], freq=parts[1]),
    ),
    "float": (float, str, float),  # only infinities, which JSON lacks
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "uuid": (uuid.UUID, str, uuid.UUID),
}
