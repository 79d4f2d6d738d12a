"""The encoders of a table's columns, and the layout of their features."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from points_jax.method import Labels, OneHot
from points_jax.tables.constraints.constraint_set import ConstraintSet
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder
from points_jax.tables.encoders.categorical import MAX_CLASS_FEATURES, NominalEncoder
from points_jax.tables.encoders.discrete import DiscreteEncoder
from points_jax.tables.encoders.named_category import NamedCategoryEncoder
from points_jax.tables.encoders.number import NumberEncoder

# Each head costs a fit and a longer program. Other categories are imputed from their one-hot features.
_MAX_HEAD_COUNT = 12


class ColumnFeatures(NamedTuple):
    """The names of a column's features, and their standardization. A `scale` of 0 marks it as erased."""

    name: str
    feature_names: list[str]
    center: list[float]
    scale: float


@dataclasses.dataclass(frozen=True)
class FeatureLayout:
    """The order and standardization of the features in a matrix."""

    columns: list[ColumnFeatures]

    @property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    @property
    def center(self) -> np.ndarray:
        return np.concatenate([column.center for column in self.columns])

    @property
    def scale(self) -> np.ndarray:
        return np.concatenate([[column.scale or 1.0] * len(column.center) for column in self.columns])

    def reindex_features(self, features: np.ndarray, source: "FeatureLayout") -> np.ndarray:
        """Converts unstandardized `features` from the `source` layout to this one.

        A class that `source` lacks becomes 0, and a column that it lacks becomes its `center`.
        """
        keys = ((column.name, name) for column in source.columns for name in column.feature_names)
        index_by_key = {key: index for index, key in enumerate(keys)}
        blocks = []
        for column in self.columns:
            indices = np.array([index_by_key.get((column.name, name), -1) for name in column.feature_names])
            default = np.array(column.center, features.dtype) * (indices < 0).all()
            blocks.append(np.where(indices < 0, default, features[:, indices]))
        return np.hstack(blocks)


@dataclasses.dataclass
class Schema:
    """Everything that encodes a table's cells as features.

    Attributes:
      encoders: one per column. That of an unused column has width 0.
      missing_markers: the user's additional markers of a missing value.
      error_threshold: the expected error above which a node's intervals are widened; 0 for never.
      constraints: the relations between columns that imputed values must satisfy.
      inherited_layout: after a refit, the first fit's layout, in which results are returned.
    """

    encoders: list[ColumnEncoder]
    missing_markers: list[str] = dataclasses.field(default_factory=list)
    error_threshold: float = 0.0
    constraints: ConstraintSet = dataclasses.field(default_factory=ConstraintSet)
    inherited_layout: FeatureLayout | None = None

    @property
    def layout(self) -> FeatureLayout:
        """The layout of the features that `encode` returns."""
        used = (encoder for encoder in self.encoders if encoder.width)
        return FeatureLayout([ColumnFeatures(e.name, e.get_feature_names(), e.center, e.scale) for e in used])

    @property
    def output_layout(self) -> FeatureLayout:
        return self.inherited_layout or self.layout

    @property
    def feature_keys(self) -> np.ndarray:
        """(width,) hashes of each feature's column index and its class or tag."""
        columns = enumerate(self.layout.columns)
        names = [f"{i}{name.replace(col.name, '', 1)}" for i, col in columns for name in col.feature_names]
        return pd.util.hash_array(np.array(names, object))

    @functools.cached_property
    def spans(self) -> dict[str, slice]:
        """Each column's slice of the feature matrix, by name."""
        ends = itertools.accumulate(encoder.width for encoder in self.encoders)
        return {e.name: slice(end - e.width, end) for e, end in zip(self.encoders, ends, strict=True)}

    @property
    def width(self) -> int:
        return sum(encoder.width for encoder in self.encoders)

    @property
    def used_names(self) -> list[str]:
        """The names of the columns that have features."""
        return [encoder.name for encoder in self.encoders if encoder.width]

    @property
    def imputable(self) -> list[tuple[ImputableEncoder, slice]]:
        """The encoders and spans of the columns that can be imputed."""
        return [(encoder, span) for encoder, span in self if isinstance(encoder, ImputableEncoder)]

    def __iter__(self) -> Iterator[tuple[ColumnEncoder, slice]]:
        """Yields each encoder with its slice of the feature matrix."""
        return ((encoder, self.spans[encoder.name]) for encoder in self.encoders)

    def inherit_layout(self, previous: FeatureLayout) -> None:
        """Sets `inherited_layout` to `previous`, without any class, tag or column mean that this table lacks.

        Every feature keeps its position, for the sake of models that were trained on it.
        """
        encoders = {encoder.name: encoder for encoder in self.encoders if encoder.width}
        columns = [_erase_absent_values(column, encoders.get(column.name)) for column in previous.columns]
        self.inherited_layout = FeatureLayout(columns)

    def with_decimal(self, decimal: str) -> Self:
        """Returns a copy that parses numbers with the decimal separator `decimal`."""
        set_decimal = functools.partial(dataclasses.replace, decimal=decimal)
        encoders = [set_decimal(e) if isinstance(e, NumberEncoder) else e for e in self.encoders]
        return dataclasses.replace(self, encoders=encoders)

    def normalize_cells(self, table: pd.DataFrame) -> dict[str, pd.Series]:
        """Returns every column's normalized cells, by name. A column that `table` lacks is all NaN."""
        cells = dict.fromkeys(self.spans, pd.Series(np.nan, table.index))
        return cells | {e.name: e.normalize_values(table[e.name]) for e in self.encoders if e.name in table}

    def encode(self, cells: Mapping[str, pd.Series]) -> np.ndarray:
        """Returns the (row_count, width) float32 standardized features of normalized `cells`."""
        features = np.empty((len(next(iter(cells.values()))), self.width), np.float32)
        for encoder, span in self:
            features[:, span] = encoder.scale_features(encoder.encode(cells[encoder.name]))
        return features

    def to_output_layout(self, features: np.ndarray) -> np.ndarray:
        """Converts (n, width) standardized `features` to `output_layout`."""
        if self.inherited_layout is None:
            return features
        source, target = self.layout, self.inherited_layout
        unscaled = target.reindex_features(features * source.scale + source.center, source)
        return ((unscaled - target.center) / target.scale).astype(features.dtype)

    def assign_classifier_heads(
        self, cells: Mapping[str, pd.Series], node_indices: np.ndarray, node_count: int, method: str
    ) -> list[Labels]:
        """Chooses the categories that get a classifier, and stores its index in their encoders.

        Those are the categories with the most classes, and all that have class names or more classes than
        features.

        Args:
          cells: normalized cells by column, for the nodes at `node_indices`.
          method: only "auto" has classifiers. With others, the encoders of pooled categories get a note.

        Returns:
          Each classifier's training labels, with −1 for the unlabeled nodes.
        """
        categories = [(encoder, span) for encoder, span in self if isinstance(encoder, NominalEncoder)]
        labels: list[Labels] = []
        for encoder, span in sorted(categories, key=lambda pair: -len(pair[0].levels)):
            if isinstance(encoder, NamedCategoryEncoder):
                needs_head = encoder.needs_classifier
            else:
                needs_head = encoder.pooled or (encoder.needs_classifier and len(labels) < _MAX_HEAD_COUNT)
            if method != "auto":
                note = f"the paper's methods impute only its {MAX_CLASS_FEATURES} most frequent values"
                encoder.note = "; ".join(filter(None, [encoder.note, note * encoder.pooled]))
            elif needs_head:
                codes = np.full(node_count, -1, np.int32)
                codes[node_indices] = encoder.to_codes(cells[encoder.name])
                off, on = encoder.scale_features(np.repeat([[0], [1]], encoder.width, axis=1))
                one_hot = None if encoder.pooled else OneHot(off, on, span.start)
                encoder.classifier_index = len(labels)
                labels.append(Labels(codes, len(encoder.levels), span.start, one_hot))
        return labels


def _erase_absent_values(column: ColumnFeatures, encoder: ColumnEncoder | None) -> ColumnFeatures:
    """Anonymizes the classes that `encoder` lacks, and erases the standardization if no feature is left."""
    centers = dict(zip(encoder.get_feature_names(), encoder.center, strict=True)) if encoder else {}
    classes = {"(other)", *map(str, encoder.classes if isinstance(encoder, DiscreteEncoder) else ())}
    names = []
    for index, name in enumerate(column.feature_names):
        match = None if name in centers else re.fullmatch(rf"(?s){re.escape(column.name)}>?=(.*)", name)
        names.append(f"{column.name}=(removed {index})" if match and match[1] not in classes else name)
    if encoder is None or centers.keys().isdisjoint(names):
        return ColumnFeatures(column.name, names, [0.0] * len(names), 0.0)
    if not column.scale:  # the column has returned
        return ColumnFeatures(column.name, names, [centers.get(name, 0.0) for name in names], encoder.scale)
    return column._replace(feature_names=names)
