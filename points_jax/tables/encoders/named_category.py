"""The encoder of a category whose classes the user has named."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self, cast

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_cell
from points_jax.io.files import format_examples
from points_jax.method import TopKClasses
from points_jax.serialization.records import StoredAs
from points_jax.tables.encoders.base import FitOptions, Predictions
from points_jax.tables.encoders.categorical import NominalEncoder, SparseProbabilities
from points_jax.tables.encoders.discrete import Level, from_level, to_level


class ClassList(NamedTuple):
    """The user's classes.

    Attributes:
      names: (class_count,) cell values.
      descriptions: one for each name; "" for none.
      vectors: (class_count, d) embeddings of the classes, or None if the names are to be embedded.
    """

    names: pd.Series
    descriptions: list[str]
    vectors: np.ndarray | None = None


def _make_empty_array() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass(kw_only=True)
class NamedCategoryEncoder(NominalEncoder):
    """A category whose `levels` include classes without a label. Their `counts` are 0.

    Attributes:
      class_names, descriptions, class_vectors: the user's `ClassList`, for a refit. The last may be empty.
      source_names: the sources that are in the space of the names; none if the model has only one.
      embedding_center, prototypes: (d,) and (level_count, d), from `prior.fit_prototypes`.
      pool_weights: the fields of `prior.PoolWeights`.
    """

    KIND = "named category"

    class_names: Annotated[list[Level], StoredAs("class_names")] = field(default_factory=list)
    descriptions: Annotated[list[str], StoredAs("descriptions")] = field(default_factory=list)
    class_vectors: Annotated[np.ndarray, StoredAs("class_vectors")] = field(default_factory=_make_empty_array)
    source_names: Annotated[list[str], StoredAs("sources")] = field(default_factory=list)
    embedding_center: Annotated[np.ndarray, StoredAs("origin")] = field(default_factory=_make_empty_array)
    prototypes: Annotated[np.ndarray, StoredAs("prototypes")] = field(default_factory=_make_empty_array)
    pool_weights: Annotated[list[float], StoredAs("pool")] = field(default_factory=list)

    @classmethod
    def from_classes(cls, cells: pd.Series, classes: ClassList, previous: object = None) -> Self:
        """Fits the levels of raw `cells` and `classes` together, and the scaling of the cells."""
        values = pd.Series([*cells.dropna(), *classes.names], name=cells.name)
        encoder = cls.fit(
            values, FitOptions(previous=previous if isinstance(previous, NominalEncoder) else None)
        )
        name_codes, codes = encoder.to_codes(classes.names), encoder.to_codes(cells)
        if len(repeats := classes.names[pd.Index(name_codes).duplicated()]):
            raise InputError(
                f"{format_option('classes')} for {encoder.name!r} repeats {format_examples(repeats)}."
            )
        encoder.counts = np.bincount(codes[codes >= 0], minlength=len(encoder.levels)).tolist()
        encoder.class_names, encoder.descriptions = list(map(to_level, classes.names)), classes.descriptions
        encoder.class_vectors = _make_empty_array() if classes.vectors is None else classes.vectors
        encoder.center = [0.0] * encoder.encode(values.iloc[:1]).shape[1]
        encoder.fit_scaling(cells)
        encoder.note = f"its {len(classes.names):,} class names act as a prior"
        if unlabeled_count := encoder.counts.count(0):
            encoder.note += f", and alone predict the {unlabeled_count:,} without a label"
        return encoder

    @property
    def description(self) -> str:
        return NominalEncoder.KIND

    @property
    def labeled_mask(self) -> np.ndarray:
        """(level_count,), the classes that have a label."""
        return np.array(self.counts) > 0

    @property
    def needs_classifier(self) -> bool:
        return bool(self.labeled_mask.sum() > 1)

    def get_class_list(self) -> ClassList:
        """Returns the classes that the user passed."""
        names = pd.Series([from_level(name) for name in self.class_names])
        return ClassList(names, self.descriptions, self.class_vectors if self.class_vectors.size else None)

    def format_level_texts(self) -> pd.Series:
        """Returns the text to embed for each level: its name without underscores, and its description."""
        descriptions = dict(zip(self.to_codes(self.get_class_list().names), self.descriptions, strict=True))
        names = (format_cell(value).replace("_", " ") for value in self.classes)
        return pd.Series(
            [": ".join(filter(None, [name, descriptions.get(i)])) for i, name in enumerate(names)]
        )

    def get_level_vectors(self) -> np.ndarray:
        """Returns `class_vectors` in the order of `levels`, or raises InputError if a level has none."""
        codes = self.to_codes(self.get_class_list().names)
        if absent := [self.classes[code] for code in np.setdiff1d(np.arange(len(self.levels)), codes)]:
            option = format_option("classes")
            raise InputError(f"{option} for {self.name!r} has no vector for {format_examples(absent)}.")
        return self.class_vectors[np.argsort(codes)[np.sort(codes) >= 0]]

    def _to_sparse(self, predictions: Predictions) -> SparseProbabilities:
        """Shrinks to equal probabilities out of domain, since base rates omit the unlabeled classes."""
        top_k = cast(TopKClasses, predictions.top_classes)
        return SparseProbabilities.from_top_classes(top_k, predictions.familiarity, [1] * len(self.levels))
