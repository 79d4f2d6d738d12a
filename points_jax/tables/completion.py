"""Imputes a table's missing cells under its constraints, and builds the output frames from them."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError
from points_jax.io.cells import format_cell
from points_jax.io.files import format_examples
from points_jax.tables.constraints import groups
from points_jax.tables.constraints.continuous import ColumnBounds
from points_jax.tables.encoders import parsing
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder, Predictions
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder, DiscreteEncoder
from points_jax.tables.schema import Schema

type _Dtype = str | np.dtype | pd.api.extensions.ExtensionDtype
type _Cells = pd.Series | np.ndarray
_PROBABILITY_DECIMALS = 6


@dataclasses.dataclass(frozen=True)
class TableImputer:
    """Computes imputed values on demand. Each result covers one column's missing cells, in node order.

    Attributes:
      cells: each column's normalized cells, for the nodes at the ascending `node_indices`.
      known_mask: (node_count,) bool, the nodes that have any observed feature.
      get_predictions: maps an encoder and its span to that column's predictions for every node.
    """

    schema: Schema
    cells: Mapping[str, pd.Series]
    node_indices: np.ndarray
    known_mask: np.ndarray
    get_predictions: Callable[[ImputableEncoder, slice], Predictions]

    @property
    def node_count(self) -> int:
        return len(self.known_mask)

    def get_observed(self, encoder: ColumnEncoder) -> tuple[np.ndarray, pd.Series]:
        """Returns the indices of the nodes that have a cell in this column, and those cells."""
        cells = self.cells[encoder.name]
        if not len(cells):  # pandas would dominate the latency of predicting one node
            return self.node_indices, cells
        observed_mask = pd.notna(cells.array)
        return self.node_indices[observed_mask], cells[observed_mask]

    def get_missing_mask(self, encoder: ColumnEncoder) -> np.ndarray:
        """Returns (node_count,) bool, the nodes that have no cell in this column."""
        missing_mask = np.ones(self.node_count, bool)
        missing_mask[self.node_indices[pd.notna(self.cells[encoder.name].array)]] = False
        return missing_mask

    def predict_missing(self, encoder: ImputableEncoder) -> Predictions:
        """Returns the predictions for the column's missing cells, before any constraint."""
        predictions = self.get_predictions(encoder, self.schema.spans[encoder.name])
        return predictions.select_rows(self.get_missing_mask(encoder))

    def impute_values(self, encoder: ContinuousEncoder, predictions: Predictions) -> np.ndarray:
        """Returns constrained point estimates, given the `predictions` for the missing cells."""
        if encoder.name in self._constrained_values:
            return self._constrained_values[encoder.name]
        return encoder.predict_values(predictions)

    def impute_means(self, encoder: ContinuousEncoder, predictions: Predictions) -> np.ndarray:
        """Returns constrained conditional means, given the `predictions` for the missing cells."""
        if encoder.name in self._constrained_values:
            return self._constrained_means[encoder.name]
        return encoder.predict_means(predictions, self.known_mask[self.get_missing_mask(encoder)])

    def encode_observed(self, encoder: DiscreteEncoder) -> tuple[np.ndarray, np.ndarray, list[object]]:
        """Returns each observed value's node and class index, and the classes, extended by unseen values."""
        node_indices, observed = self.get_observed(encoder)
        rows, codes, values = encoder.find_memberships(observed)
        unseen_codes, unseen_values = pd.factorize(values[codes < 0])
        codes[codes < 0] = len(encoder.levels) + unseen_codes
        return node_indices[rows], codes, [*encoder.classes, *unseen_values]

    def predict_in_blocks(self, encoder: DiscreteEncoder) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the node indices and class probabilities of the missing cells, in blocks of bounded size."""
        rows = np.flatnonzero(self.get_missing_mask(encoder))
        if encoder.name in self.constrained_booleans:
            _, probabilities = self.constrained_booleans[encoder.name]
            yield rows, np.column_stack([1 - probabilities, probabilities])
            return
        for block in self.predict_missing(encoder).split_blocks(len(encoder.levels)):
            yield rows[: len(block.familiarity)], encoder.predict_probabilities(block)
            rows = rows[len(block.familiarity) :]

    @functools.cached_property
    def constrained_booleans(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each boolean column in a group constraint: the imputed 0 or 1, and the probability of 1."""
        imputed = {}
        for group in self.schema.constraints.exclusive_groups:
            encoders = [cast(BooleanEncoder, self.schema.encoders[index]) for index in group.members]
            missing_mask = np.column_stack([self.get_missing_mask(encoder) for encoder in encoders])
            probabilities = np.empty(missing_mask.shape)
            for index, encoder in enumerate(encoders):
                rows = missing_mask[:, index]
                probabilities[rows, index] = encoder.predict_output_probability(self.predict_missing(encoder))
                node_indices, observed = self.get_observed(encoder)
                probabilities[node_indices, index] = encoder.get_observed_probability(observed)
            probabilities, values = groups.enforce_group(group, probabilities, missing_mask)
            for index, encoder in enumerate(encoders):
                rows = missing_mask[:, index]
                imputed[encoder.name] = values[rows, index].astype(int), probabilities[rows, index]
        return imputed

    @functools.cached_property
    def _constrained_values(self) -> dict[str, np.ndarray]:
        return self._enforce_constraints(use_means=False)

    @functools.cached_property
    def _constrained_means(self) -> dict[str, np.ndarray]:
        return self._enforce_constraints(use_means=True)

    def _enforce_constraints(self, *, use_means: bool) -> dict[str, np.ndarray]:
        """Imputes the continuous columns that are in a sum or order constraint."""
        indices = self.schema.constraints.continuous_indices
        encoders = [cast(ContinuousEncoder, self.schema.encoders[index]) for index in indices]
        if not encoders:
            return {}
        values, uncertainty = np.empty((2, self.node_count, len(encoders)))
        free_mask = np.ones(values.shape, bool)
        for index, encoder in enumerate(encoders):
            predictions = self.get_predictions(encoder, self.schema.spans[encoder.name])
            if use_means:
                values[:, index] = encoder.predict_means(predictions, self.known_mask)
            else:
                values[:, index] = encoder.predict_values(predictions)
            low, high = encoder.predict_bounds(predictions, np.ones(self.node_count))
            # A cell is adjusted in proportion to the width of its interval, but a zero is adjusted last.
            widths = high - low + 1e-6 * (encoder.high - encoder.low)
            uncertainty[:, index] = widths * np.where(values[:, index], 1, 1e-6)
            node_indices, observed = self.get_observed(encoder)
            if len(node_indices):
                usable = encoder.to_valid_floats(observed)  # NaN for a sentinel, which keeps its estimate
                rows = node_indices[~np.isnan(usable)]
                values[rows, index], free_mask[rows, index] = usable[~np.isnan(usable)], False
        grids = [(e.low, e.high, 0 if use_means else e.output_step) for e in encoders]
        bounds = ColumnBounds(*np.transpose(grids))
        values = self.schema.constraints.enforce_constraints(values, free_mask, uncertainty, bounds)
        return {encoder.name: values[self.get_missing_mask(encoder), i] for i, encoder in enumerate(encoders)}


def build_completed_table(
    imputer: TableImputer,
    ids: pd.Index,
    trusted_mask: np.ndarray | None,
    interval_scale: np.ndarray | None,
    accepted_masks: Mapping[str, np.ndarray] | None = None,
) -> pd.DataFrame:
    """Builds the user's columns with imputed values, followed by their indicators and intervals.

    Args:
      ids: (node_count,) the index of the result.
      trusted_mask: (node_count,) bool. None omits it, and the `_filled`, `_mean` and `_probability` columns.
      interval_scale: (node_count,) factors on the width of intervals. None omits `_low` and `_high`.
      accepted_masks: the (node_count,) `_accepted` column of some columns, by their name.
    """
    user_columns: dict[str, _Cells] = {}
    added_columns: dict[str, _Cells] = {}

    def add_column(name: str, values: _Cells) -> None:
        while name in imputer.cells or name in added_columns:
            name += "_"
        added_columns[name] = values

    for encoder in imputer.schema.encoders:
        name, observed = encoder.name, imputer.get_observed(encoder)[1]
        merger = _CellMerger(imputer.get_missing_mask(encoder))
        if not isinstance(encoder, ImputableEncoder):
            user_columns[name] = merger.pad_with_missing(observed)
            continue
        predictions = imputer.predict_missing(encoder)
        observed = _restore_dtype(encoder, observed) if len(observed) else observed
        if trusted_mask is not None:
            add_column(f"{name}_filled", merger.missing_mask)
        if accepted_masks and name in accepted_masks:
            add_column(f"{name}_accepted", accepted_masks[name])
        if isinstance(encoder, ContinuousEncoder):
            values = imputer.impute_values(encoder, predictions)
            imputed = encoder.from_floats(values)
            if trusted_mask is not None and encoder.mean_curve is not None:
                means = imputer.impute_means(encoder, predictions)
                add_column(f"{name}_mean", merger.merge_floats(encoder.to_floats, observed, means))
            if interval_scale is not None:
                low, high = encoder.predict_interval(predictions, interval_scale[merger.missing_mask], values)
                add_column(f"{name}_low", merger.merge_cells(observed, low))
                add_column(f"{name}_high", merger.merge_cells(observed, high))
        elif isinstance(encoder, CategoricalEncoder):
            constrained = imputer.constrained_booleans.get(name)
            codes, probabilities = constrained or encoder.predict_output(predictions)
            imputed = encoder.from_codes(codes)
            if trusted_mask is not None:
                rounded = _round_probabilities(probabilities)
                merged = merger.merge_floats(encoder.get_observed_probability, observed, rounded)
                add_column(f"{name}_probability", merged)
        else:
            imputed = encoder.impute(predictions)
        user_columns[name] = merger.merge_cells(observed, imputed)
    if trusted_mask is not None:
        add_column("trusted", trusted_mask)
    columns = {name: _strip_index(cells, ids) for name, cells in (user_columns | added_columns).items()}
    return pd.DataFrame(columns, ids, copy=False)


def build_probability_table(imputer: TableImputer, name: str) -> pd.DataFrame:
    """Returns nodes × classes for column `name`: the model's classes, then any other observed values."""
    encoders = {e.name: e for e in imputer.schema.encoders if isinstance(e, DiscreteEncoder)}
    if name not in encoders:
        choices = format_examples(list(encoders), 10)
        remedy = f"Choose one of {choices}." if encoders else "The table has no such column."
        raise InputError(f"{name!r} names no boolean, category or tags, so it has no probabilities. {remedy}")
    node_indices, codes, classes = imputer.encode_observed(encoders[name])
    table = np.zeros((imputer.node_count, len(classes)))
    table[node_indices, codes] = 1
    for rows, probabilities in imputer.predict_in_blocks(encoders[name]):
        table[rows, : probabilities.shape[1]] = probabilities
    return pd.DataFrame(table, columns=pd.Index(classes, name=name, tupleize_cols=False), copy=False)


def build_top_k_table(imputer: TableImputer) -> pd.DataFrame:
    """Returns `column`, `value` and `probability` of each node's top classes and tags, by node index."""

    def to_frame(rows: np.ndarray, name: str, values: np.ndarray, probabilities: np.ndarray) -> pd.DataFrame:
        frame = pd.DataFrame({"column": name, "value": values, "probability": probabilities}, rows)
        return frame.astype({"column": str, "value": str})

    frames = [to_frame(np.zeros(0, int), "", np.zeros(0, object), np.zeros(0))]
    for encoder in (encoder for encoder in imputer.schema.encoders if isinstance(encoder, DiscreteEncoder)):
        node_indices, codes, classes = imputer.encode_observed(encoder)
        class_names = np.array([format_cell(value) for value in classes], object)
        frames.append(to_frame(node_indices, encoder.name, class_names[codes], np.ones(len(codes))))
        for rows, block in imputer.predict_in_blocks(encoder):
            k = min(encoder.TOP_K, block.shape[1])
            top_k = np.sort(np.argpartition(-block, k - 1, axis=1)[:, :k], axis=1)
            order = np.argsort(-np.take_along_axis(block, top_k, 1), stable=True)
            top_k = np.take_along_axis(top_k, order, 1)
            probabilities = _round_probabilities(np.take_along_axis(block, top_k, 1)).ravel()
            frames.append(to_frame(rows.repeat(k), encoder.name, class_names[top_k.ravel()], probabilities))
    return pd.concat(frames).sort_index(kind="stable")


def _round_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Rounds, but never to 0 or 1, which mark observed cells."""
    resolution = 10.0**-_PROBABILITY_DECIMALS
    return np.clip(probabilities.round(_PROBABILITY_DECIMALS), resolution, 1 - resolution)


class _CellMerger:
    """Interleaves a column's observed and imputed cells in node order."""

    def __init__(self, missing_mask: np.ndarray) -> None:
        self.missing_mask = missing_mask
        self.order = np.empty(len(missing_mask), np.intp)  # indices into the observed, then the imputed cells
        self.order[np.argsort(missing_mask, stable=True)] = np.arange(len(missing_mask))

    def merge_cells(self, observed: pd.Series, imputed: pd.Series) -> pd.Series:
        if not len(observed):
            return imputed
        combined = pd.concat([observed, _cast_losslessly(imputed, observed.dtype)], ignore_index=True)
        return pd.Series(combined.array.take(self.order), copy=False)

    def merge_floats(
        self, to_floats: Callable[[pd.Series], np.ndarray], observed: pd.Series, imputed: np.ndarray
    ) -> np.ndarray:
        return np.concatenate([to_floats(observed) if len(observed) else [], imputed])[self.order]

    def pad_with_missing(self, observed: pd.Series) -> pd.Series:
        if observed.dtype.kind in "iub":  # NumPy's integer and boolean dtypes are not nullable
            observed = observed.convert_dtypes()
        return pd.Series(observed.array.take(np.where(self.missing_mask, -1, self.order), allow_fill=True))


def _strip_index(cells: _Cells, ids: pd.Index) -> _Cells | pd.api.extensions.ExtensionArray:
    """Prevents index alignment. Objects stay in a Series, or pandas would infer another dtype for them."""
    if isinstance(cells, np.ndarray):
        return cells
    return cells.set_axis(ids) if cells.dtype == object else cells.array


def _restore_dtype(encoder: ImputableEncoder, observed: pd.Series) -> pd.Series:
    """Restores the integer or boolean dtype that a column lost by having missing values."""
    is_integral = encoder.dtype == "bool" or re.match(r"(?i)u?int\d", encoder.dtype)
    if not is_integral or parsing.is_decimal(observed) or encoder.ACCEPTS_NESTED:
        return observed
    return _cast_losslessly(observed, encoder.dtype)


def _cast_losslessly(values: pd.Series, dtype: _Dtype) -> pd.Series:
    """Casts `values` to `dtype`, unless that would change one."""
    if values.dtype == dtype:
        return values
    if isinstance(dtype, pd.CategoricalDtype) and not values.isin(dtype.categories).all():
        return values
    with contextlib.suppress(TypeError, ValueError, OverflowError, NotImplementedError):
        arrow_type = dtype.pyarrow_dtype if isinstance(dtype, pd.ArrowDtype) else pa.null()
        if pa.types.is_nested(arrow_type) or pa.types.is_dictionary(arrow_type):  # pandas cannot cast these
            return pd.Series(pa.array(values.tolist(), arrow_type), dtype=dtype)
        with np.errstate(invalid="ignore"):
            converted = values.astype(dtype)
            if (converted.astype(values.dtype) == values).all():
                return converted
    return values
