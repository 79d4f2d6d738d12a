"""`fuse_tables`: encodes a table's rows, fits a model, and wraps its result."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from points_jax.api.fuse import fuse_arrays
from points_jax.api.methods import check_size
from points_jax.api.model import Model
from points_jax.api.model_file import resolve_model
from points_jax.config import Config
from points_jax.errors import InputError, format_option
from points_jax.io.read import Source
from points_jax.runtime.progress import ProgressCallback
from points_jax.tables import fitted_table, text_sources
from points_jax.tables.batches.correction import BatchCorrection, read_batches, select_class_codes
from points_jax.tables.class_names import imputation as class_priors
from points_jax.tables.class_names.reading import ClassesInput
from points_jax.tables.column_selection import ColumnSelection
from points_jax.tables.constraints.constraint_set import ConstraintSet
from points_jax.tables.decisions.cell_errors import fit_error_histograms
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.detection import fit_encoder, fit_encoders
from points_jax.tables.encoders.named_category import ClassList, NamedCategoryEncoder
from points_jax.tables.encoders.single_value import replace_ambiguous_encoders
from points_jax.tables.evaluation.column_calibration import calibrate_encoders
from points_jax.tables.evaluation.label_evaluation import encode_label, evaluate_label
from points_jax.tables.fit_inputs import read_fit_rows, resolve_column_options
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.options import (
    EMBEDDING_PROGRESS_FRACTION,
    describe_difference,
    rescale_progress,
)
from points_jax.tables.read_sources import EmbeddingsInput, LoadedSources
from points_jax.tables.result import TableResult
from points_jax.tables.review.answers import AnswersInput
from points_jax.tables.schema import Schema
from points_jax.tables.tag_vote import fit_tag_votes
from points_jax.text.embedder import TextEmbedder
from points_jax.text.model_files import ModelName, locate_model


def fuse_tables(
    embeddings: EmbeddingsInput,
    attributes: Source,
    *,
    answers: AnswersInput = None,
    method: str | None = None,
    config: Config | None = None,
    id_column: str | None = None,
    embedding_id_column: str | None = None,
    columns: Iterable[str] | None = None,
    drop: Iterable[str] = (),
    include: Iterable[str] = (),
    kinds: Mapping[str, str] | None = None,
    missing: Iterable[object] = (),
    label: str | None = None,
    embed: Iterable[str] | None = None,
    classes: Mapping[str, ClassesInput] | None = None,
    batch: str | None = None,
    embedding_model: ModelName | None = None,
    cache: bool = True,
    nodes: str = "embedded",
    marks: bool = True,
    intervals: bool = False,
    encoding: str = "utf-8",
    decimal: str | None = None,
    progress: ProgressCallback | None = None,
    mesh: Mesh | None = None,
    previous: Model | str | os.PathLike[str] | None = None,
    check_ids: Callable[[pd.Index], None] | None = None,
) -> TableResult:
    """Joins a table of mixed columns to embeddings by id, imputes its missing cells, and fuses the two.

    Args:
      embeddings, attributes: paths, frames (pandas, Polars or Arrow) or arrays. `embeddings` may be a
        mapping from names to several sources, each of which covers any subset of the nodes. With `embed`,
        it may be None.
      answers: filled-in forms, review files or lists of suspects, as paths or frames. Their non-empty cells
        override the table's, and those of earlier entries.
      method, config, progress, mesh: as for `fuse`.
      id_column, embedding_id_column: the id columns, if not the first (in a DataFrame, the index).
      columns, drop: the only columns to use, and columns to exclude.
      include: columns to fuse although `previous` excluded them.
      kinds: {column: kind} to override detection: number, count, boolean, category, date, date:FORMAT,
        tags, tags:SEPARATOR, vector, text, or keep (not used, and returned unchanged).
      missing: additional markers of a missing value, such as -999.
      label: a column to exclude from the fusion and to evaluate it on; see `TableResult.label`.
      embed: text columns to embed, each as a source. Every row of the table is then a node.
      classes: {column: its classes}, as a prior for a category, which may then have no label or be absent.
        The classes are a file, a list of names, or a mapping or frame from names to descriptions or vectors.
      batch: a column that names each node's batch. The embeddings are corrected for it before the fit.
      embedding_model, cache: as `model` and `cache` of `embed_texts`.
      nodes: "all" also makes a node of each row that has attributes but no embedding.
      marks: whether the completed table marks the imputed cells, and gives their probabilities.
      intervals: whether it gives a 90% interval for each number and date.
      encoding, decimal: the character encoding and decimal separator of text files.
      previous: a model or its path. The result keeps its fused space, column kinds and `held_out` features,
        and inherits its `columns`, `drop`, `label`, `embed`, `classes`, `batch` and `embedding_model`.
      check_ids: called with the node ids before the fit starts, and may raise.

    Returns:
      The completed table, the fused embeddings, their diagnostics and the model.

    Raises:
      InputError: for input that cannot be used; its subclass `TooLargeError` if the job exceeds a limit.
    """
    config = config or Config()
    config = dataclasses.replace(config, method=config.method if method is None else method)
    progress = progress or (lambda stage, fraction: None)
    progress("reading", 0.0)
    previous = None if previous is None else resolve_model(previous)
    previous_table = fitted_table.get_fitted_table(previous) if previous else None
    options = resolve_column_options(
        previous_table,
        columns=columns,
        drop=drop,
        include=include,
        kinds=kinds,
        label=label,
        embed=embed,
        classes=classes,
        batch=batch,
    )
    check_job_size = functools.partial(check_size, config=config, mesh=mesh)
    inputs = read_fit_rows(
        embeddings,
        attributes,
        options,
        previous_table,
        check_job_size,
        answers=answers,
        id_column=id_column,
        embedding_id_column=embedding_id_column,
        missing=missing,
        nodes=nodes,
        encoding=encoding,
        decimal=decimal,
    )
    sources, ids, rows, node_indices, names, label, class_lists, markers, decimal, join_report, _ = inputs
    if class_lists and config.method != "auto":
        raise InputError(f"{format_option('classes')} needs {format_option('method', 'auto')}.")
    if check_ids:
        check_ids(ids)

    embed, selection = options.embed, options.selection
    embedder = None
    if embed or any(class_list.vectors is None for class_list in class_lists.values()):
        stored_model = previous_table.embedding_model if previous_table else None
        embedder = TextEmbedder(locate_model(embedding_model, stored_model), use_cache=cache)
    elif embedding_model is not None:
        raise InputError(f"{format_option('embedding_model')} has no text column and no class name to embed.")
    if embedder and embed:
        text_progress = rescale_progress(progress, 0, EMBEDDING_PROGRESS_FRACTION)
        progress = rescale_progress(progress, EMBEDDING_PROGRESS_FRACTION, 1)
        sources = text_sources.add_text_sources(sources, rows, node_indices, embed, embedder, text_progress)
        text_sources.reject_blank_columns(sources, embed)
        join_report = text_sources.report_unembedded_nodes(join_report, sources, ids)

    progress("encoding", 0.05)
    kinds = options.fusion_kinds | ({} if label is None else {label: "keep"})
    schema = Schema(
        _fit_columns(rows[names], kinds, class_lists, decimal, options.previous_encoders), markers
    )
    dimension_count = max(source.values.shape[1] for source in sources.by_name.values())
    check_job_size(len(ids), dimension_count, schema.width or 1)
    target = None
    if label is not None:
        label_encoder = fit_encoder(rows[label], selection.label_kind, decimal=decimal)
        target = encode_label(label_encoder, rows[label], node_indices)
    schema, cells, features, known_mask = _encode_rows(schema, rows, len(ids))
    notes: tuple[str, ...] = ()
    if previous_table:
        schema.inherit_layout(previous_table.schema.output_layout)
        notes = _describe_column_changes(previous_table.schema.used_names, schema.used_names)
        notes += _describe_inherited_exclusions(list(rows), names, options.requested)

    known_indices, correction = node_indices[known_mask], None
    if options.batch_columns:
        progress("correcting batches", 0.07)
        batches = read_batches(rows[options.batch_columns[0]], node_indices, len(ids))
        class_codes = select_class_codes(schema, cells, node_indices, len(ids))
        correction = BatchCorrection.fit(sources, batches, known_indices, class_codes)
        sources, batch_note = correction.correct_sources(sources, batches)
        notes += (batch_note,)

    model_input = sources.to_model_input(len(ids))
    for encoder, _ in class_priors.find_named_categories(schema):
        if previous and encoder.name not in options.classes and encoder.class_vectors.size:
            _reject_stale_class_vectors(encoder.name, previous, sources)
        class_priors.fit_class_prototypes(encoder, model_input, embed, embedder)
    if class_lists:
        if target is not None and not len(known_indices):
            raise InputError(f"{format_option('label')} needs values in another column, but there are none.")
        features, known_indices = class_priors.add_placeholders(schema, features, known_indices, model_input)

    fit_fraction = 0.85 if target is None else 0.3  # of the progress
    fit = fuse_arrays(
        model_input,
        features,
        known=known_indices,
        labels=schema.assign_classifier_heads(cells, node_indices, len(ids), config.method),
        feature_keys=schema.feature_keys,
        previous=fitted_table.match_previous_nodes(previous, ids) if previous else None,
        config=config,
        validate=True,
        progress=rescale_progress(progress, 0.1, 0.1 + fit_fraction),
        mesh=mesh,
    )
    assert fit.report is not None
    arrays = fit_tag_votes(schema, NodeArrays.from_result(fit, len(ids)), fit, cells, node_indices)
    arrays, report = class_priors.fit_class_priors(
        schema, arrays, fit.report, model_input, cells, node_indices
    )
    calibrate_encoders(schema, arrays, report, cells, node_indices)
    schema.constraints = ConstraintSet.from_table(schema.encoders, cells)
    fit_error_histograms(schema, arrays, fit.report, cells, node_indices)
    fitted = fitted_table.FittedTable(
        schema=schema,
        ids=ids,
        dimension_names=sources.dimension_names,
        selection=selection,
        text_columns=embed,
        embedding_model=embedder.files.reference if embedder else None,
        batch_correction=correction,
    )
    result = TableResult(
        model=dataclasses.replace(fit.model, report=report, table=fitted_table.serialize_table(fitted)),
        schema=schema,
        arrays=arrays,
        ids=ids,
        vectors=np.asarray(fit.points),
        cells=cells,
        node_indices=node_indices,
        match=join_report,
        confirmed=inputs.confirmed,
        marks=marks,
        intervals=intervals,
        notes=notes,
    )
    if target is None:
        return result
    config = dataclasses.replace(config, strength=fit.report.fusion and fit.report.fusion.strength)
    evaluation = evaluate_label(target, result, config, lambda done: progress("label", 0.4 + 0.55 * done))
    return dataclasses.replace(result, label=evaluation)


def _reject_stale_class_vectors(name: str, previous: Model, sources: LoadedSources) -> None:
    """Raises InputError if the embeddings were retrained since column `name` got its class vectors."""
    if fitted_table.align_sources(previous, sources)[1]:
        raise InputError(
            f"The embeddings were retrained, so the previous class vectors for {name!r} are in another "
            f"space. Pass new ones as {format_option('classes')}."
        )


def _fit_columns(
    rows: pd.DataFrame,
    kinds: Mapping[str, str],
    class_lists: Mapping[str, ClassList],
    decimal: str,
    previous: list[ColumnEncoder],
) -> list[ColumnEncoder]:
    """Fits each column's encoder. Only a column in `class_lists` gets a `NamedCategoryEncoder`."""
    previous_by_name = {encoder.name: encoder for encoder in previous}
    encoders: dict[str, ColumnEncoder] = {
        name: NamedCategoryEncoder.from_classes(rows[name], class_list, previous_by_name.get(name))
        for name, class_list in class_lists.items()
    }
    previous = [encoder for encoder in previous if not isinstance(encoder, NamedCategoryEncoder)]
    others = fit_encoders(rows.drop(columns=list(encoders)), kinds, decimal=decimal, previous=previous)
    encoders |= {encoder.name: encoder for encoder in others}
    return [encoders[name] for name in rows]


def _encode_rows(
    schema: Schema, rows: pd.DataFrame, node_count: int
) -> tuple[Schema, dict[str, pd.Series], np.ndarray, np.ndarray]:
    """Encodes the `rows` of a fit, without the ambiguous columns.

    Returns:
      The schema that was used, the normalized cells, the (known_count, width) features of the rows that have
      any, and the (row_count,) mask of those rows.
    """
    if not schema.width:
        reasons = "; ".join(f"{encoder.name}: {encoder.note}" for encoder in schema.encoders[:5])
        raise InputError(f"No column can be fused ({reasons}). Include at least one other that has values.")
    cells = schema.normalize_cells(rows)
    features = schema.encode(cells)
    known_mask = ~np.isnan(features).all(1)
    features = features if known_mask.all() else features[known_mask]
    pairs = zip(schema.encoders, replace_ambiguous_encoders(schema, features, node_count), strict=True)
    encoders = [old if isinstance(old, NamedCategoryEncoder) else new for old, new in pairs]
    reduced = dataclasses.replace(schema, encoders=encoders)
    if reduced.width < schema.width:
        return _encode_rows(reduced, rows, node_count)
    return schema, cells, features, known_mask


def _describe_column_changes(previous_names: list[str], names: list[str]) -> tuple[str, ...]:
    """Describes the columns that a refit added or removed."""
    added = describe_difference("Added since the previous model", names, set(previous_names))
    return added + describe_difference("Removed since the previous model", previous_names, set(names))


def _describe_inherited_exclusions(
    table_names: list[str], names: list[str], requested: ColumnSelection
) -> tuple[str, ...]:
    """Describes the columns that are not in `names`, although the `requested` options allow them."""
    heading = f"Left out as in the previous model ({format_option('include')} restores a column)"
    allowed_names = table_names if requested.columns is None else requested.columns
    return describe_difference(heading, allowed_names, {*names, *requested.drop})
