"""Reads one or several sources of embeddings. The nodes are their union, in order of first occurrence."""

import dataclasses
import os
from collections.abc import Mapping

import numpy as np
import pandas as pd

from points_jax.api.validation import count_observed
from points_jax.errors import InputError
from points_jax.io.files import format_examples, prefix_errors
from points_jax.io.ids import concatenate_ids, match_ids
from points_jax.io.read import Embeddings, Source, read_embedding_shape, read_embeddings
from points_jax.multi_source import sources

type EmbeddingsInput = Source | Mapping[str, Source] | None


@dataclasses.dataclass(frozen=True)
class LoadedSources:
    """Embeddings in memory, with their rows mapped to nodes.

    Attributes:
      by_name: each source as it was read.
      node_indices: for each source, the node of each of its rows.
      ids: (node_count,) node ids, or None if no source has any.
      is_named: whether the sources were passed as a mapping.
    """

    by_name: dict[str, Embeddings]
    node_indices: dict[str, np.ndarray]
    ids: pd.Index | None
    node_count: int
    is_named: bool

    @property
    def id_name(self) -> str:
        return next((source.id_name for source in self.by_name.values() if source.id_name != "id"), "id")

    @property
    def notes(self) -> tuple[str, ...]:
        notes = ((name, note) for name, source in self.by_name.items() for note in source.notes)
        return tuple(f"Embeddings{f' {name!r}' * self.is_named}: {note}" for name, note in notes)

    @property
    def dimension_names(self) -> list[str] | dict[str, list[str] | None] | None:
        """The names of the embedding dimensions; by source, if there are several."""
        names = {name: list(source.dimension_names or ()) or None for name, source in self.by_name.items()}
        return names if len(names) > 1 else next(iter(names.values()))

    def to_model_input(self, node_count: int) -> sources.EmbeddingSources:
        """Returns the sources for `node_count` nodes, of which the last may have no embedding."""
        by_name = {}
        for name, embeddings in self.by_name.items():
            source = sources.EmbeddingSource(embeddings.values, self.node_indices[name])
            by_name[name] = source.select_rows(count_observed(source.points) > 0) if self.is_named else source
        return sources.EmbeddingSources(by_name, node_count)


def read_largest_shape(embeddings: EmbeddingsInput) -> tuple[int, int] | None:
    """Returns the largest shape that a file's header declares, if any does, without loading the values."""
    inputs = embeddings.values() if isinstance(embeddings, Mapping) else [embeddings]
    shapes = (read_embedding_shape(source) for source in inputs if isinstance(source, str | os.PathLike))
    return max(filter(None, shapes), key=np.prod, default=None)


def read_sources(
    embeddings: EmbeddingsInput, *, id_column: str | None = None, encoding: str = "utf-8"
) -> LoadedSources:
    """Reads `embeddings`, and matches the rows of several sources by id, or by position if none has ids."""
    if embeddings is None:
        return LoadedSources({}, {}, None, 0, is_named=True)
    if not isinstance(embeddings, Mapping):
        source = read_embeddings(embeddings, id_column=id_column, encoding=encoding)
        return _match_by_position({sources.DEFAULT_SOURCE_NAME: source}, is_named=False)
    sources.validate_source_count(len(embeddings))
    by_name = {}
    for name, data in embeddings.items():
        with prefix_errors(f"Source {str(name)!r}"):
            source = read_embeddings(data, id_column=id_column, encoding=encoding, allow_missing=True)
        by_name[str(name)] = source
    ids_by_name = {name: source.ids for name, source in by_name.items() if source.ids is not None}
    if all(isinstance(ids, pd.RangeIndex) for ids in ids_by_name.values()):
        return _match_by_position(by_name, is_named=True)
    if names_without_ids := [name for name in by_name if name not in ids_by_name]:
        raise InputError(
            f"The sources {format_examples(names_without_ids)} have no ids, so their rows cannot be matched "
            "with those of the other sources. Add ids (a first column, or 'ids' in a .npz file)."
        )
    (first_name, ids), *other_sources = ids_by_name.items()
    node_indices = {first_name: np.arange(len(ids))}
    for name, source_ids in other_sources:
        node_indices[name], ids = append_unmatched(source_ids, match_ids(source_ids, ids)[0], ids)
    return LoadedSources(by_name, node_indices, ids, len(ids), is_named=True)


def append_unmatched(ids: pd.Index, indices: np.ndarray, node_ids: pd.Index) -> tuple[np.ndarray, pd.Index]:
    """Adds a node for each of `ids` whose index into `node_ids` is −1. Returns all indices and node ids."""
    new_mask = indices < 0
    indices = np.where(new_mask, len(node_ids) + np.cumsum(new_mask) - 1, indices)
    return indices, concatenate_ids(node_ids, ids[new_mask])


def _match_by_position(by_name: dict[str, Embeddings], *, is_named: bool) -> LoadedSources:
    """Maps row i of every source to node i."""
    row_counts = {name: len(source.values) for name, source in by_name.items()}
    node_count = max(row_counts.values())
    if min(row_counts.values()) != node_count:
        raise InputError(
            f"The sources have no ids, so they are matched by position, but have row counts {row_counts}. "
            "Add ids, or a row of NaN for each node that a source lacks."
        )
    ids = next((source.ids for source in by_name.values() if source.ids is not None), None)
    return LoadedSources(by_name, dict.fromkeys(by_name, np.arange(node_count)), ids, node_count, is_named)
