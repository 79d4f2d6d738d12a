"""A table's observed cells and a model's outputs for its nodes: the input of evaluation and review."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from points_jax.api.model import Model, Result
from points_jax.method import TopKClasses
from points_jax.multi_source.blending import ErrorScale
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.categorical import NominalEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.schema import Schema


class NodeArrays(NamedTuple):
    """The fields of a `Result` on standardized features, as NumPy arrays without padding."""

    fused: np.ndarray
    attributes: np.ndarray
    observed: np.ndarray
    held_out: np.ndarray
    expected_error: np.ndarray
    support: np.ndarray
    familiarity: np.ndarray
    node_familiarity: np.ndarray
    representatives: np.ndarray
    top_k_classes: tuple[TopKClasses, ...]
    error_scale: ErrorScale | None = None

    @classmethod
    def from_result(cls, result: Result, node_count: int) -> Self:
        """Copies `result` to the host. Diagnostics that the paper's methods lack for new nodes are NaN."""

        def to_host(array: object, *row_shape: int) -> np.ndarray:
            if array is None:
                return np.full((node_count, *row_shape), np.nan)
            return np.asarray(array)[:node_count]

        return cls(
            fused=to_host(result.fused),
            attributes=to_host(result.attributes),
            observed=to_host(result.observed),
            held_out=to_host(result.held_out, result.attributes.shape[1]),
            expected_error=to_host(result.expected_error),
            support=to_host(result.support),
            familiarity=to_host(result.familiarity, 1),
            node_familiarity=to_host(result.node_familiarity, 1),
            representatives=np.arange(node_count)
            if result.representatives is None
            else result.representatives,
            top_k_classes=tuple(TopKClasses._make(map(to_host, top_k)) for top_k in result.rankings),
            error_scale=result.error_scale,
        )

    @property
    def normalized_error(self) -> np.ndarray:
        """(node_count,) expected error, divided by the part that `error_scale` accounts for."""
        if self.error_scale is None:
            return self.expected_error
        return self.expected_error / np.square(self.error_scale.factors).mean(1)[self.error_scale.indices]

    def hold_out_copies(self) -> Self:
        """Gives each known node the held-out predictions of its representative, which no copy informed."""
        rows = self.representatives
        if (rows == np.arange(len(rows))).all():
            return self
        top_k_classes = tuple(TopKClasses._make(array[rows] for array in x) for x in self.top_k_classes)
        return self._replace(held_out=self.held_out[rows], top_k_classes=top_k_classes)

    def get_familiarity(self, span: slice) -> np.ndarray:
        """Returns the (node_count,) familiarity of the column whose features are `span`."""
        return _select_column(self.familiarity, span)

    def get_predictions(self, encoder: ImputableEncoder, span: slice) -> Predictions:
        """Returns a column's predictions for every node. Unknown familiarity counts as 1."""
        familiarity, scale = (
            np.nan_to_num(_select_column(self.node_familiarity, span), nan=1),
            self.error_scale,
        )
        factors = 1.0 if scale is None else scale.factors[scale.indices, span.start]
        features = encoder.unscale_features(self.attributes[:, span])
        return Predictions(features, familiarity, self._get_top_k(encoder), factors)

    def get_held_out_predictions(
        self, encoder: ImputableEncoder, span: slice, node_indices: np.ndarray
    ) -> Predictions:
        """Returns a column's predictions for the nodes at `node_indices`, made without their own rows."""
        top_k, scale = self._get_top_k(encoder), self.error_scale
        top_k = top_k and TopKClasses._make(array[node_indices] for array in top_k)
        factors = 1.0 if scale is None else scale.factors[scale.held_out_indices[node_indices], span.start]
        features = encoder.unscale_features(self.held_out[node_indices, span])
        return Predictions(features, np.ones(len(features)), top_k, factors)

    def _get_top_k(self, encoder: ImputableEncoder) -> TopKClasses | None:
        """Returns the output of the column's classifier, if it has one."""
        if isinstance(encoder, NominalEncoder | TagsEncoder) and encoder.classifier_index is not None:
            return self.top_k_classes[encoder.classifier_index]
        return None


def _select_column(familiarity: np.ndarray, span: slice) -> np.ndarray:
    return familiarity[:, span.start if familiarity.shape[1] > 1 else 0]


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NodeTable:
    """The data behind a `TableResult`.

    Attributes:
      ids: (node_count,) node ids.
      vectors: (node_count, d) embeddings; merged, if there are several sources.
      cells: each column's normalized cells, with one row per entry of `node_indices`.
      node_indices: (row_count,) ascending indices of the nodes that have a row in the table.
      is_out_of_sample: whether the nodes come from `predict_tables`, and not from the fit.
    """

    model: Model
    schema: Schema
    arrays: NodeArrays
    ids: pd.Index
    vectors: np.ndarray
    cells: dict[str, pd.Series]
    node_indices: np.ndarray
    is_out_of_sample: bool = False
