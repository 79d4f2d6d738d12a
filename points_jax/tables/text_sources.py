"""Text columns as sources of embeddings. With any, every row of the table is a node."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.ids import format_ids
from points_jax.io.read import AttributeTable, Embeddings
from points_jax.multi_source.sources import validate_source_count
from points_jax.runtime.progress import ProgressCallback
from points_jax.tables.join import JoinedTable, JoinReport, join_table
from points_jax.tables.read_sources import LoadedSources
from points_jax.text.embedder import TextEmbedder


def join_text_table(sources: LoadedSources, table: AttributeTable, *, validate_ids: bool) -> JoinedTable:
    """Makes a node of every row of `table`, and joins it with the `sources`, of which there may be none."""
    if sources.by_name:
        return join_table(sources, table, keep_unmatched=True, validate_ids=validate_ids)
    row_count, row_mask = len(table.cells), table.nonempty_row_mask
    node_indices = np.arange(row_count) if row_mask is None else np.flatnonzero(row_mask)
    id_name, notes = None if table.ids is None else table.id_name, table.notes
    report = JoinReport(int(node_indices[-1]) + 1, row_count, id_name=id_name, notes=notes)
    return JoinedTable(table.cells, node_indices, table.ids, report)


def add_text_sources(
    sources: LoadedSources,
    rows: pd.DataFrame,
    node_indices: np.ndarray,
    names: Sequence[str],
    embedder: TextEmbedder,
    progress: ProgressCallback,
) -> LoadedSources:
    """Embeds columns of a table, and adds each as a source that has the column's name.

    Args:
      rows: the cells, indexed by id.
      node_indices: (row_count,) the node of each row.
      names: columns of `rows`, or the name of its index.
    """
    validate_source_count(len(sources.by_name) + len(names))
    by_name, indices_by_name = dict(sources.by_name), dict(sources.node_indices)
    for index, name in enumerate(names):
        if name in by_name:
            raise InputError(f"{name!r} names both a source of embeddings and a text column. Rename one.")

        def report_fraction(fraction: float, index: int = index) -> None:
            progress(f"embedding {names[index]}", (index + fraction) / len(names))

        vectors = embedder.embed_cells(
            rows[name] if name in rows else rows.index.to_series(), report_fraction
        )
        # It has no ids, so that a changed text is never mistaken for a retrained embedding.
        by_name[name], indices_by_name[name] = Embeddings(None, "id", vectors), node_indices
    return dataclasses.replace(sources, by_name=by_name, node_indices=indices_by_name, is_named=True)


def reject_blank_columns(sources: LoadedSources, names: Sequence[str]) -> None:
    """Raises InputError if one of the text sources `names` has no embedding at all."""
    for name in names:
        if np.isnan(sources.by_name[name].values[:, 0]).all():
            raise InputError(f"{format_option('embed')} names the column {name!r}, which has no text.")


def report_unembedded_nodes(report: JoinReport, sources: LoadedSources, ids: pd.Index) -> JoinReport:
    """Returns `report` with the nodes that lack text and every other source as its `unmatched_ids`."""
    embedded_mask = np.zeros(len(ids), bool)
    for name, source in sources.by_name.items():
        embedded_mask[sources.node_indices[name][~np.isnan(source.values[:, 0])]] = True
    unmatched_ids = tuple(format_ids(ids[~embedded_mask]))
    return dataclasses.replace(report, unmatched_ids=unmatched_ids, keeps_unmatched=True)
