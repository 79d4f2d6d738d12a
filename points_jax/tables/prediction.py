"""`predict_tables`: reads, joins and encodes new rows, runs a model, and wraps its result."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd

from points_jax.api.alignment import AlignedModel
from points_jax.api.model import Model
from points_jax.api.model_file import resolve_model
from points_jax.errors import InputError, format_option
from points_jax.io.files import format_examples
from points_jax.io.read import Source
from points_jax.multi_source.sources import EmbeddingSources
from points_jax.runtime.progress import ProgressCallback
from points_jax.tables import fitted_table, text_sources
from points_jax.tables.batches.correction import read_batches
from points_jax.tables.class_names import imputation as class_priors
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder
from points_jax.tables.join import JoinReport, join_table, make_node_ids, normalize_rows
from points_jax.tables.marks import unmark_table
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.options import (
    EMBEDDING_PROGRESS_FRACTION,
    describe_difference,
    parse_nodes_option,
    read_table,
    rescale_progress,
)
from points_jax.tables.read_sources import EmbeddingsInput, LoadedSources, read_sources
from points_jax.tables.result import TableResult
from points_jax.tables.schema import Schema
from points_jax.tables.tag_vote import predict_tag_votes
from points_jax.text.embedder import TextEmbedder
from points_jax.text.model_files import ModelName, locate_stored_model

_NO_CELLS = pd.Series([], dtype=float)


def predict_tables(
    model: Model | AlignedModel | str | os.PathLike[str],
    embeddings: EmbeddingsInput,
    attributes: Source | None = None,
    *,
    id_column: str | None = None,
    embedding_id_column: str | None = None,
    nodes: str = "embedded",
    marks: bool = True,
    intervals: bool = False,
    encoding: str = "utf-8",
    decimal: str | None = None,
    embedding_model: ModelName | None = None,
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> TableResult:
    """Imputes and fuses new nodes with a model from `fuse_tables`, whose keyword options these are too.

    Args:
      model: a model or its path; or an earlier result's `alignment`, for later embeddings of the same run.
      embeddings: as for `fuse_tables`. A multi-source model takes a mapping of any of its sources. Retrained
        embeddings are aligned through the ids that they share with the model.
      attributes: any observed cells of the new nodes. Columns that the fit embedded are embedded again, and
        `embeddings` may then be None. The fit's `batch` column has the embeddings corrected; for a new batch,
        by an estimate from all its rows here.
      embedding_model: the location of the fit's embedding model, if it has moved.

    Returns:
      The same frames as `fuse_tables`, for the new nodes.

    Raises:
      InputError: if the embeddings or the attributes do not match the model.
    """
    alignment = model if isinstance(model, AlignedModel) else None
    model = model.model if isinstance(model, AlignedModel) else resolve_model(model)
    fitted = fitted_table.get_fitted_table(model)
    schema, id_name = fitted.schema, fitted.ids.name
    keep_unmatched = parse_nodes_option(nodes)
    sources = read_sources(embeddings, id_column=embedding_id_column, encoding=encoding)
    correction, batches = fitted.batch_correction, None
    notes: tuple[str, ...] = ()
    if attributes is None:
        _require_embeddings(sources, fitted.text_columns)
        join_report, features = JoinReport(sources.node_count, matched_count=0), None
        ids = make_node_ids(sources.ids, sources.node_count, id_name, sources.id_name)
        cells, node_indices = dict.fromkeys(schema.spans, _NO_CELLS), np.zeros(0, int)
    else:
        verbatim = [encoder.name for encoder in schema.encoders if encoder.VERBATIM]
        numeric = [encoder.name for encoder in schema.encoders if encoder.VERBATIM and _is_numeric(encoder)]
        options = {"id_column": id_column, "encoding": encoding, "decimal": decimal}
        embed = [name for name in fitted.text_columns if name not in sources.by_name]
        batch_columns = [correction.column] if correction else []
        non_id_columns = [name for name in embed + batch_columns if name != id_name]
        table = read_table(
            attributes, verbatim + embed + batch_columns, numeric, non_id_columns=non_id_columns, **options
        )
        table = unmark_table(table, schema.spans)
        if embed := [name for name in embed if name in (*map(str, table.cells), table.id_name)]:
            joined = text_sources.join_text_table(sources, table, validate_ids=not keep_unmatched)
        else:
            _require_embeddings(sources, fitted.text_columns)
            joined = join_table(
                sources, table, keep_unmatched=keep_unmatched, validate_ids=not keep_unmatched
            )
        table_names = list(map(str, joined.cells))
        batch_columns = [name for name in batch_columns if name in table_names]
        join_report, notes = joined.report, _compare_columns(schema, table_names, embed + batch_columns)
        schema = schema.with_decimal(table.decimal)
        ids = make_node_ids(joined.ids, join_report.node_count, id_name, sources.id_name)
        rows, node_indices = normalize_rows(joined, ids, schema.missing_markers)
        if embed and fitted.embedding_model:
            embedder = TextEmbedder(
                locate_stored_model(fitted.embedding_model, embedding_model), use_cache=cache
            )
            text_progress = rescale_progress(progress, 0, EMBEDDING_PROGRESS_FRACTION)
            sources = text_sources.add_text_sources(
                sources, rows, node_indices, embed, embedder, text_progress
            )
            join_report = text_sources.report_unembedded_nodes(join_report, sources, ids)
        if batch_columns:
            batches = read_batches(rows[batch_columns[0]], node_indices, len(ids))
        cells = schema.normalize_cells(rows)
        features = np.full((len(ids), schema.width), np.nan, np.float32)
        features[node_indices] = schema.encode(cells)
    if correction and batches is not None:
        sources, batch_note = correction.correct_sources(
            fitted_table.order_dimensions(model, sources), batches
        )
        notes += (batch_note,)
    elif correction:
        notes += (f"The batch column {correction.column!r} is absent, so the embeddings are not corrected.",)
    if alignment is None:
        sources, alignment = fitted_table.align_sources(model, sources)
    if alignment and batches is not None:
        raise InputError(
            f"The embeddings were retrained, so the model cannot correct them for {batches.name!r}. Refit it "
            f"with {format_option('previous')}."
        )
    model_input = sources.to_model_input(len(ids))
    result = (alignment or model).predict(model_input, features)
    arrays = predict_tag_votes(schema, NodeArrays.from_result(result, len(ids)), result)
    if class_priors.find_named_categories(schema):
        arrays = class_priors.apply_class_priors(schema, arrays, _to_model_space(model_input, alignment))
    return TableResult(
        model=model,
        schema=schema,
        arrays=arrays,
        ids=ids,
        vectors=np.asarray(result.points),
        cells=cells,
        node_indices=node_indices,
        is_out_of_sample=True,
        match=join_report,
        marks=marks,
        intervals=intervals,
        notes=(*notes, str(alignment)) if alignment else notes,
        alignment=alignment,
    )


def _require_embeddings(sources: LoadedSources, text_columns: Sequence[str]) -> None:
    """Raises InputError if a prediction without any of the model's `text_columns` has no `sources` either."""
    if not sources.by_name:
        remedy = f", or a table with the text column {format_examples(text_columns)}" if text_columns else ""
        raise InputError(f"The new nodes have no embeddings. Pass their embeddings{remedy}.")


def _to_model_space(sources: EmbeddingSources, alignment: AlignedModel | None) -> EmbeddingSources:
    """Applies any `alignment` to `sources`."""
    if alignment is None:
        return sources
    by_name = {
        name: source._replace(points=alignment.transform_source(name, source.points))
        for name, source in sources.by_name.items()
    }
    return EmbeddingSources(by_name, sources.node_count)


def _is_numeric(encoder: ColumnEncoder) -> bool:
    """Tests whether observed cells may be parsed as numbers. They must have the imputed cells' type."""
    return not isinstance(encoder, ImputableEncoder) or encoder.dtype.lower().startswith(("int64", "float"))


def _compare_columns(schema: Schema, names: list[str], input_names: list[str]) -> tuple[str, ...]:
    """Describes how the column `names` of a new table differ from the model's.

    Raises InputError if none is shared, unless the table supplies `input_names`, such as text to embed.
    """
    if not input_names and set(names).isdisjoint(schema.used_names):
        raise InputError(
            f"The table has none of the model's columns: it has {format_examples(names)}, and the model has "
            f"{format_examples(schema.used_names)}. Use the model's column names, or omit the table."
        )
    absent = describe_difference("Not in the table, so treated as missing", schema.used_names, set(names))
    return absent + describe_difference("Not in the model, so left out", names, {*schema.spans, *input_names})
