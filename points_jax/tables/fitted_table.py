"""What a model stores about its table, and how later embeddings and tables are matched with it.

In the model file, `meta` lists each column as {"kind": ..., "settings": {...}}. A setting that is an array is
stored among the arrays instead, as `columns/INDEX/SETTING`. The array `ids` is a JSON list, as bytes.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from points_jax.api import alignment
from points_jax.api.alignment import AlignedModel
from points_jax.api.model import Model, Section, validate_widths
from points_jax.api.refit import PreviousFit
from points_jax.errors import InputError
from points_jax.io.files import format_examples, prefix_errors
from points_jax.io.ids import format_ids, normalize_ids
from points_jax.io.read import Embeddings
from points_jax.serialization.records import from_stored_values, to_stored_values
from points_jax.tables.batches.correction import BatchCorrection
from points_jax.tables.column_selection import ColumnSelection
from points_jax.tables.constraints.constraint_set import ConstraintSet
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.detection import ENCODER_TYPES
from points_jax.tables.encoders.named_category import NamedCategoryEncoder
from points_jax.tables.encoders.single_value import SingleValueEncoder
from points_jax.tables.read_sources import LoadedSources
from points_jax.tables.schema import ColumnFeatures, FeatureLayout, Schema
from points_jax.text.model_files import ModelReference

type DimensionNames = Sequence[str] | None
_LAYOUT_KEYS = ("column", "features", "centre", "scale")  # the stored names of `ColumnFeatures`' fields


@dataclasses.dataclass(frozen=True, kw_only=True)
class FittedTable:
    """The table and the embeddings that a model was fitted on.

    Attributes:
      ids: the node ids. Row numbers are stored as an empty list, since every batch of new nodes has a row 0.
      dimension_names: the names of the embedding dimensions; by source, if there are several.
      selection: the options that selected the columns. None for formats 1 to 3, which did not store them.
      text_columns: the columns that were embedded, each as a source of its name.
      embedding_model: the model that embedded them, or any class names.
      batch_correction: what was subtracted from the embeddings of each batch.
    """

    schema: Schema
    ids: pd.Index
    dimension_names: DimensionNames | Mapping[str, DimensionNames] = None
    selection: ColumnSelection | None = None
    text_columns: Sequence[str] = ()
    embedding_model: ModelReference | None = None
    batch_correction: BatchCorrection | None = None

    @functools.cached_property
    def _normalized_ids(self) -> pd.Index:
        return normalize_ids(self.ids)

    def find_shared_nodes(self, ids: pd.Index | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the common ids among the fitted nodes, and among `ids`."""
        if ids is None or isinstance(ids, pd.RangeIndex) or self.ids.empty:
            return np.zeros(0, int), np.zeros(0, int)
        if self._normalized_ids.is_unique:
            fitted_indices = self._normalized_ids.get_indexer(normalize_ids(ids))
        else:  # "1" and "1.0" are different nodes
            fitted_indices = self.ids.get_indexer(format_ids(ids))
        new_indices = np.flatnonzero(fitted_indices >= 0)
        return fitted_indices[new_indices], new_indices


_TABLE_CACHE: weakref.WeakKeyDictionary[Model, FittedTable] = weakref.WeakKeyDictionary()


def get_fitted_table(model: Model) -> FittedTable:
    """Returns the table of `model`. It is cached, since a server predicts with one model many times."""
    if model not in _TABLE_CACHE:
        _TABLE_CACHE[model] = deserialize_table(model.table)
    return _TABLE_CACHE[model]


def serialize_table(table: FittedTable) -> Section:
    """Converts `table` to JSON values and arrays for the model file."""
    ids = [] if isinstance(table.ids, pd.RangeIndex) else format_ids(table.ids).tolist()
    arrays = {"ids": np.frombuffer(json.dumps(ids).encode(), np.uint8)}  # a string array would be padded
    columns = []
    for index, encoder in enumerate(table.schema.encoders):
        settings = encoder.to_settings()
        for name in [name for name, value in settings.items() if isinstance(value, np.ndarray)]:
            arrays[f"columns/{index}/{name}"] = settings.pop(name)
        columns.append({"kind": encoder.KIND, "settings": settings})
    layout = table.schema.inherited_layout
    meta = {
        "columns": columns,
        "missing": table.schema.missing_markers,
        "usual_error": table.schema.error_threshold,
        "rules": table.schema.constraints.to_settings(),
        "shown_features": layout and [dict(zip(_LAYOUT_KEYS, col, strict=True)) for col in layout.columns],
        "id_name": table.ids.name,
        "dimensions": table.dimension_names,
        "selection": table.selection and to_stored_values(table.selection),
    }
    if table.embedding_model:
        meta["text_columns"] = list(table.text_columns)
        meta["embedding_model"] = to_stored_values(table.embedding_model)
    if table.batch_correction:
        batch_meta, batch_arrays = table.batch_correction.to_section()
        meta, arrays = meta | batch_meta, arrays | batch_arrays
    return Section(meta=meta, arrays=arrays)


def deserialize_table(section: Section | None) -> FittedTable:
    """Inverts `serialize_table`.

    Raises:
      InputError: if `section` is None or damaged, or has an unknown column kind.
    """
    if section is None:
        raise InputError(
            "This model was fitted on arrays, so it has no column names or ids. Call its `predict`, or "
            "fit a model with `points fuse` or `fuse_tables`."
        )
    meta = section.meta
    encoder_types: list[type[ColumnEncoder]] = [*ENCODER_TYPES, SingleValueEncoder, NamedCategoryEncoder]
    types_by_kind = {encoder_type.KIND: encoder_type for encoder_type in encoder_types}
    array_groups: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, array in section.arrays.items():
        prefix, _, name = key.rpartition("/")
        array_groups[prefix][name] = array
    try:
        encoders = [
            types_by_kind[column["kind"]].from_settings(column["settings"] | array_groups[f"columns/{index}"])
            for index, column in enumerate(meta["columns"])
        ]
        constraints = ConstraintSet.from_settings(meta["rules"])
        schema = Schema(encoders, meta["missing"], meta["usual_error"], constraints)
        if layout := meta["shown_features"]:
            columns = [ColumnFeatures._make(column[key] for key in _LAYOUT_KEYS) for column in layout]
            schema.inherited_layout = FeatureLayout(columns)
        ids = pd.Index(json.loads(section.arrays["ids"].tobytes()), dtype=str, name=meta["id_name"])
        selection = from_stored_values(ColumnSelection, meta["selection"]) if meta.get("selection") else None
        embedding_model = meta.get("embedding_model")
        return FittedTable(
            schema=schema,
            ids=ids,
            dimension_names=meta["dimensions"],
            selection=selection,
            text_columns=meta.get("text_columns", ()),
            embedding_model=embedding_model and from_stored_values(ModelReference, embedding_model),
            batch_correction=BatchCorrection.from_section(section) if "batch" in meta else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"This model's columns are damaged, or come from a newer release ({error!r}). Fit it again."
        ) from None


def match_previous_nodes(model: Model, ids: pd.Index) -> PreviousFit:
    """Matches a refit's `ids` with the nodes of `model`. If neither has ids, the leading rows are shared."""
    table = get_fitted_table(model)
    if table.ids.empty != isinstance(ids, pd.RangeIndex):
        raise InputError(
            f"{'These nodes have' if table.ids.empty else 'The previous model has'} ids, but the other side "
            "has only row numbers, so the nodes cannot be matched. Use ids in both fits, or in neither."
        )
    return PreviousFit(model) if table.ids.empty else PreviousFit(model, *table.find_shared_nodes(ids))


def align_sources(model: Model, sources: LoadedSources) -> tuple[LoadedSources, AlignedModel | None]:
    """Matches new embeddings with those of `model`, by dimension name and node id.

    Returns:
      `sources` with the dimensions in the model's order; and an alignment if the shared nodes show that a
      source was retrained, or else None.
    """
    table = get_fitted_table(model)
    reordered, alignments = {}, {}
    for name, source_model in model.get_source_models(list(sources.by_name)).items():
        source = sources.by_name[name]
        fitted_indices, new_indices = table.find_shared_nodes(source.ids)
        new_indices = np.where(np.isnan(source.values[new_indices, 0]), -1, new_indices)
        index_pairs = alignment.select_embedded_pairs(source_model, fitted_indices, new_indices)
        shared_count, fitted_width = len(index_pairs[0]), source_model.embedding_scaling.width
        if shared_count < alignment.MIN_SHARED_COUNT or source.values.shape[1] == fitted_width:
            names = table.dimension_names
            source = _reorder_dimensions(source, names[name] if isinstance(names, Mapping) else names)
        if shared_count and alignment.has_embedding_drift(source_model, source.values, *index_pairs):
            with prefix_errors(f"Source {name!r}") if sources.is_named else contextlib.nullcontext():
                alignments[name] = alignment.fit_alignment(source_model, source.values, *index_pairs)
        reordered[name] = source
    sources = dataclasses.replace(sources, by_name=reordered)
    return sources, alignment.combine_alignments(model, alignments) if alignments else None


def order_dimensions(model: Model, sources: LoadedSources) -> LoadedSources:
    """Returns `sources` with the dimensions in the model's order, or raises InputError."""
    names, by_name = get_fitted_table(model).dimension_names, {}
    for name in model.get_source_models(list(sources.by_name)):
        by_name[name] = _reorder_dimensions(
            sources.by_name[name], names[name] if isinstance(names, Mapping) else names
        )
    sources = dataclasses.replace(sources, by_name=by_name)
    validate_widths(model, sources.to_model_input(sources.node_count))
    return sources


def _reorder_dimensions(source: Embeddings, fitted_names: DimensionNames) -> Embeddings:
    """Orders the dimensions as `fitted_names`. If no name is shared, they are matched by position."""
    names = source.dimension_names
    if not fitted_names or not names or tuple(fitted_names) == names or set(fitted_names).isdisjoint(names):
        return source
    if sorted(fitted_names) == sorted(names):
        values = source.values[:, pd.Index(names).get_indexer(fitted_names)]
        return dataclasses.replace(source, values=values, dimension_names=tuple(fitted_names))
    sides = ("they lack", fitted_names, names), ("the model lacks", names, fitted_names)
    differences = []
    for side, expected, actual in sides:
        if len(absent := pd.Index(expected).difference(actual, sort=False)):
            differences.append(f"{side} {format_examples(absent)}")
    details = " and ".join(differences)
    raise InputError(
        f"The model was fitted on {len(fitted_names):,} dimensions, but these embeddings have {len(names):,} "
        f"whose names match only in part: {details}. Pass the model's columns, in any order. To align "
        f"retrained embeddings, include at least {alignment.MIN_SHARED_COUNT} of the fitted nodes."
    )
