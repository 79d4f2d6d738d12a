"""Named embedding sources, each of which covers a subset of the nodes.

A *source bitmask* is a set of sources as an integer, in which bit s stands for source s.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from points_jax.errors import InputError
from points_jax.runtime.arrays import Array

MAX_SOURCE_COUNT = 12
DEFAULT_SOURCE_NAME = "embeddings"  # the name of a source that was passed as a plain matrix


class EmbeddingSource(NamedTuple):
    """The (l, d) embeddings of one source, and the (l,) index of each row's node."""

    points: Array
    node_indices: np.ndarray

    def select_rows(self, mask: np.ndarray) -> "EmbeddingSource":
        """Returns the rows where the (l,) `mask` is true, without a copy if that is all of them."""
        return self if mask.all() else EmbeddingSource(self.points[mask], self.node_indices[mask])


@dataclasses.dataclass(frozen=True)
class EmbeddingSources:
    """The sources of `node_count` nodes, some of which may have no embedding."""

    by_name: dict[str, EmbeddingSource]
    node_count: int

    @classmethod
    def from_matrix(cls, points: Array) -> "EmbeddingSources":
        return cls({DEFAULT_SOURCE_NAME: EmbeddingSource(points, np.arange(len(points)))}, len(points))

    @property
    def single_source(self) -> EmbeddingSource:
        """The source, where there is exactly one."""
        (source,) = self.by_name.values()
        return source

    @functools.cached_property
    def embedded_indices(self) -> np.ndarray:
        """The sorted indices of the nodes that have any source."""
        mask = np.zeros(self.node_count, bool)
        for source in self.by_name.values():
            mask[source.node_indices] = True
        return np.flatnonzero(mask)

    def drop_zero_rows(self, names: Sequence[str], zero_is_missing: Sequence[bool]) -> "EmbeddingSources":
        """Removes the all-zero rows of the source `names[s]` wherever `zero_is_missing[s]`."""
        by_name = dict(self.by_name)
        for name, source in self.by_name.items():
            if zero_is_missing[names.index(name)]:
                by_name[name] = source.select_rows(np.any(source.points, axis=1))
        return EmbeddingSources(by_name, self.node_count)

    def renumber_embedded(self, names: Sequence[str]) -> dict[int, EmbeddingSource]:
        """Returns the non-empty sources by index in `names`, with the embedded nodes numbered from 0."""
        new_indices = invert_indices(self.embedded_indices, self.node_count)
        return {
            index: EmbeddingSource(np.asarray(source.points), new_indices[source.node_indices])
            for index, name in enumerate(names)
            if (source := self.by_name.get(name)) and len(source.node_indices)
        }

    def compute_bitmasks(self, names: Sequence[str]) -> np.ndarray:
        """Returns the (node_count,) source bitmasks, in which bit s stands for `names[s]`."""
        bitmasks = np.zeros(self.node_count, int)
        for name, source in self.by_name.items():
            bitmasks[source.node_indices] |= 1 << names.index(name)
        return bitmasks


def invert_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Returns the (size,) position of each integer in the distinct `indices`, or −1 if it is absent."""
    positions = np.full(size, -1)
    positions[indices] = np.arange(len(indices))
    return positions


def get_source_indices(bitmask: int) -> list[int]:
    """Lists the sources in `bitmask`."""
    return [index for index in range(int(bitmask).bit_length()) if bitmask >> index & 1]


def has_sources(bitmasks: np.ndarray | int, required: np.ndarray | int) -> np.ndarray:
    """Tests, with broadcasting, whether `bitmasks` contain every source in the `required` bitmasks."""
    return np.asarray(bitmasks & required == required)


def validate_source_count(source_count: int) -> None:
    """Raises InputError unless `source_count` is from 1 to `MAX_SOURCE_COUNT`."""
    if not 0 < source_count <= MAX_SOURCE_COUNT:
        raise InputError(
            f"`embeddings` must have from 1 to {MAX_SOURCE_COUNT} sources, not {source_count}. Concatenate "
            "sources that cover the same nodes."
        )


def validate_sources(sources: EmbeddingSources, known_mask: np.ndarray) -> None:
    """Raises InputError if a source has no node in the (n,) `known_mask`, or the sources are disconnected."""
    from scipy.sparse.csgraph import connected_components  # slow to import, and unused with one source

    names = np.array(list(sources.by_name))
    for name, source in sources.by_name.items():
        if not known_mask[source.node_indices].any():
            raise InputError(
                f"None of the {len(source.node_indices):,} nodes of source {name!r} has attributes, so it "
                "cannot be validated. Check that its ids match the table's, or remove it."
            )
    bitmasks = np.unique(sources.compute_bitmasks(list(sources.by_name)))
    membership = has_sources(bitmasks, 1 << np.arange(len(names))[:, None])
    component_count, components = connected_components(membership @ membership.T)
    if component_count > 1:
        raise InputError(
            f"The sources {names[components == 0].tolist()} have no node in common with "
            f"{names[components > 0].tolist()}, so their spaces cannot be related. Check that the ids match. "
            "If they are different nodes, fuse them separately."
        )
