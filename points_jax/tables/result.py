"""The result of `fuse_tables` and `predict_tables`."""

import dataclasses
import functools
import warnings

import numpy as np
import pandas as pd

from points_jax.api.alignment import AlignedModel
from points_jax.api.methods import get_method
from points_jax.diagnostics.applicability_domain import MIN_TRUSTED_FAMILIARITY
from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.diagnostics.report import Report
from points_jax.tables import completion, summary
from points_jax.tables.decisions import acceptance, estimation
from points_jax.tables.evaluation import column_scores
from points_jax.tables.evaluation.label_evaluation import LabelEvaluation
from points_jax.tables.join import JoinReport
from points_jax.tables.node_table import NodeTable
from points_jax.tables.review.answers import CellSet, clear_confirmed
from points_jax.tables.review.explanation import explain_cell
from points_jax.tables.review.suggestion import build_form, suggest_nodes
from points_jax.tables.review.suspects import (
    SuspectScores,
    list_suspects,
    score_cells,
)

_SPARSE_SUPPORT = 0.25  # relative to the average density of known nodes


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TableResult(NodeTable):
    """The completed table and the fused embeddings, with their diagnostics.

    Per-node frames are indexed by id, in the order of the embeddings. They are built on first access, so a
    large job pays only for those that it uses.

    Attributes:
      model: the model, for `save` and `predict_tables`.
      match: how the table's rows matched the nodes.
      confirmed: the cells whose value an answer repeated. They are never suspects.
      marks, intervals: the options of those names, which select the columns of `completed`.
      notes: additional sentences for the summary.
      label: the evaluation on the `label` column, if one was named.
      alignment: the map into the model's space, if the embeddings were retrained.
      acceptances: those that `completed` marks as `NAME_accepted`; see `mark_accepted`.
    """

    match: JoinReport
    confirmed: CellSet = dataclasses.field(default_factory=dict)
    marks: bool = True
    intervals: bool = False
    notes: tuple[str, ...] = ()
    label: LabelEvaluation | None = None
    alignment: AlignedModel | None = None
    acceptances: tuple[acceptance.Acceptance, ...] = ()

    @property
    def report(self) -> Report:
        """The validation report of the fit."""
        assert self.model.report is not None  # tables are always validated
        return self.model.report

    @property
    def fusion(self) -> FusionReport | None:
        """The default method's fusion report; None for new nodes."""
        return None if self.is_out_of_sample else self.report.fusion

    @functools.cached_property
    def embeddings(self) -> pd.DataFrame:
        """The input embeddings; merged, if there are several sources."""
        return self._to_frame(self.vectors, [f"embedding_{i}" for i in range(self.vectors.shape[1])])

    @functools.cached_property
    def fused(self) -> pd.DataFrame:
        """The fused embeddings."""
        learns_fusion = get_method(self.model.method).learns_fusion
        fused = self.arrays.fused if learns_fusion else self._unstandardize_fused()
        return self._to_frame(fused, [f"fused_{i}" for i in range(fused.shape[1])])

    @functools.cached_property
    def completed(self) -> pd.DataFrame:
        """The user's columns with imputed values; then indicators, probabilities and intervals."""
        relative_error = self.arrays.normalized_error / (self.schema.error_threshold or np.inf)
        trusted_mask = self._trusted_mask.copy() if self.marks else None
        interval_scale = np.sqrt(np.fmax(relative_error, 1)) if self.intervals else None
        accepted = {item.column: item.accepted.to_numpy(copy=True) for item in self.acceptances}
        return completion.build_completed_table(
            self._imputer, self.ids, trusted_mask, interval_scale, accepted
        )

    def select_accepted(
        self,
        column: str,
        precision: float = 0.95,
        confidence: float = 0.9,
        *,
        tolerance: acceptance.Tolerance = None,
    ) -> pd.Series:
        """Selects imputed cells so that, with probability `confidence`, a fraction `precision` is right.

        Args:
          tolerance: the largest error that counts as right. A number needs one, and a date one in days. For
            tags it counts the wrong and the omitted ones, and is 0 by default.

        Returns:
          Bool by id, false for observed cells. If none is accepted, a warning says why.
        """
        result = self.compute_acceptance(column, precision, confidence, tolerance=tolerance)
        if result.reason:
            warnings.warn(str(result), stacklevel=2)
        return result.accepted

    def compute_acceptance(
        self,
        column: str,
        precision: float = 0.95,
        confidence: float = 0.9,
        *,
        tolerance: acceptance.Tolerance = None,
    ) -> acceptance.Acceptance:
        """Returns the cells of `select_accepted`, with their threshold and counts. It never warns."""
        return acceptance.compute_acceptance(
            self,
            self._imputer,
            self._trusted_mask,
            column,
            precision=precision,
            confidence=confidence,
            tolerance=tolerance,
        )

    def mark_accepted(self, *acceptances: acceptance.Acceptance) -> "TableResult":
        """Returns a copy whose `completed` and `review` show these results of `compute_acceptance`."""
        return dataclasses.replace(self, acceptances=acceptances)

    @functools.cached_property
    def review(self) -> pd.DataFrame:
        """After `mark_accepted`, the imputed cells that are not accepted, with an `answer` to fill in."""
        return acceptance.build_review_table(self._imputer, self.completed, self.acceptances)

    def estimate_mean(
        self, column: str, by: str | pd.Series | None = None, confidence: float = 0.95
    ) -> pd.DataFrame:
        """Estimates a column's mean, or the share of each class or tag, over all nodes.

        Args:
          by: the groups: a column's name, or a Series indexed by id.
          confidence: that of each interval.

        Returns:
          `estimate`, `low` and `high`, with a row per group and class; NaN for a group with under 5 labels.

        Raises:
          InputError: if the column cannot be validated, or these are new nodes.
        """
        return estimation.estimate_mean(self, self._imputer, column, by, confidence)

    def probabilities(self, column: str) -> pd.DataFrame:
        """Returns nodes × classes for a boolean or a category, or nodes × tags. Observed cells are 0 or 1."""
        return completion.build_probability_table(self._imputer, str(column)).set_axis(self.ids)

    @functools.cached_property
    def likeliest(self) -> pd.DataFrame:
        """Each node's top classes or tags, in rows of `column`, `value` and `probability`."""
        table = completion.build_top_k_table(self._imputer)
        ids = self.ids[table.index]
        return table.set_axis(ids.rename(f"{ids.name}_") if ids.name in table else ids)

    def suspects(self, count: int | None = None) -> pd.DataFrame:
        """Lists the observed cells that are most likely to be wrong.

        Args:
          count: how many to list; by default, those whose score is at least 0.7.

        Returns:
          `id`, `column`, `given`, `expected` and `score`, the probability of an error, in descending order.
        """
        return list_suspects(self._without_copies, self.suspect_scores, count)

    def explain(self, node_id: object, column: str, count: int = 5) -> pd.DataFrame:
        """Lists the known rows that are the evidence for an imputed cell, or for a suspect's expected value.

        Returns:
          `id`, `value` and `weight` of at most `count` rows, in descending weight. All weights sum to 1.
        """
        return explain_cell(self, node_id, str(column), count)

    def suggest(self, count: int) -> pd.Index:
        """Returns the ids of the `count` unknown nodes to label next: informative ones and random ones."""
        return self.ids[suggest_nodes(count, self.arrays, self.schema, self.vectors)]

    def form(self, count: int) -> pd.DataFrame:
        """Returns the nodes of `suggest(count)`, with the table's columns to fill in."""
        return build_form(self.suggest(count), self.cells)

    @functools.cached_property
    def suspect_scores(self) -> SuspectScores:
        """The error probability of every observed cell."""
        return clear_confirmed(self, score_cells(self._without_copies), self.confirmed)

    @property
    def rules(self) -> list[str]:
        """The constraints between columns that hold in every known row, and so in the imputed ones."""
        return self.schema.constraints.format_constraints(self.schema.encoders)

    @functools.cached_property
    def held_out(self) -> pd.DataFrame:
        """Standardized features to train on, with out-of-fold predictions in place of observed values."""
        features = self.schema.to_output_layout(self.arrays.held_out)
        return self._to_frame(features, self.schema.output_layout.feature_names)

    @functools.cached_property
    def expected_error(self) -> pd.Series:
        """Each node's expected squared error, summed over its imputed columns in units of their variance."""
        return pd.Series(self.arrays.expected_error, self.ids, name="expected_error")

    @functools.cached_property
    def known(self) -> pd.Series:
        """Whether a node has any observed attribute."""
        return pd.Series(self.arrays.observed.any(1), self.ids, name="known")

    @functools.cached_property
    def trusted(self) -> pd.Series:
        """False for a row with an imputed value that is outside the validation set's distribution."""
        return pd.Series(self._trusted_mask, self.ids, name="trusted")

    @functools.cached_property
    def foreign(self) -> bool:
        """Whether these are new nodes, of which most are outside the validation set's distribution."""
        if not self.is_out_of_sample:
            return False
        return bool(np.mean(self.arrays.familiarity.max(1) < MIN_TRUSTED_FAMILIARITY) > 0.5)

    @functools.cached_property
    def sparse(self) -> pd.Series:
        """Whether a node has no observed attribute, and lies in a region with few known nodes."""
        return (~self.known & (self.arrays.support < _SPARSE_SUPPORT)).rename("sparse")

    @functools.cached_property
    def columns(self) -> pd.DataFrame:
        """For each column: its kind, its number of observed cells, its verdict, and its held-out scores."""
        return column_scores.build_column_table(self, self.report, is_foreign=self.foreign)

    @functools.cached_property
    def sources(self) -> pd.DataFrame:
        """For each of several sources and each column: its R² `alone`, and the R² `added` to the others'."""
        return column_scores.build_source_table(self.schema, self.report)

    def __repr__(self) -> str:
        findings = summary.Findings._make(getattr(self, name) for name in summary.Findings._fields)
        return summary.format_summary(self, findings)

    def _repr_html_(self) -> str:
        return summary.format_column_html(self, self.columns, self.trusted)

    @property
    def _without_copies(self) -> NodeTable:
        """A copy of a wrong value would confirm it."""
        return dataclasses.replace(self, arrays=self.arrays.hold_out_copies())

    @functools.cached_property
    def _imputer(self) -> completion.TableImputer:
        known_mask, predict = self.arrays.observed.any(1), self.arrays.get_predictions
        return completion.TableImputer(self.schema, self.cells, self.node_indices, known_mask, predict)

    @functools.cached_property
    def _trusted_mask(self) -> np.ndarray:
        trusted_mask = np.ones(len(self.ids), bool)
        for encoder, span in self.schema.imputable:
            is_validated = column_scores.is_validated(encoder, span, self.report)
            in_domain_mask = (self.arrays.get_familiarity(span) >= MIN_TRUSTED_FAMILIARITY) & is_validated
            trusted_mask &= in_domain_mask | ~self._imputer.get_missing_mask(encoder)
        return trusted_mask

    def _to_frame(self, values: np.ndarray, names: list[str]) -> pd.DataFrame:
        """Wraps `values` in a writable frame indexed by id."""
        return pd.DataFrame(values, self.ids, names, copy=not values.flags.writeable)

    def _unstandardize_fused(self) -> np.ndarray:
        """Restores the attributes' units in the output of the paper's methods, which is a concatenation."""
        embeddings, features = np.split(self.arrays.fused.copy(), [-self.schema.width], axis=1)
        for encoder, span in self.schema:
            features[:, span] = encoder.unscale_features(features[:, span])
            observed = encoder.encode(self.cells[encoder.name])
            complete_mask = ~np.isnan(observed).any(1)
            features[self.node_indices[complete_mask], span] = observed[complete_mask]
        features = self.schema.output_layout.reindex_features(features, self.schema.layout)
        return np.hstack([embeddings, features])
