"""Moves each batch of a table's nodes into the space of the reference batch, in every source."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from points_jax.api.model import Section
from points_jax.errors import InputError, format_option
from points_jax.io.files import format_examples
from points_jax.runtime import threads
from points_jax.tables.batches.mixture import MIN_BATCH_SIZE, ReferenceMixture
from points_jax.tables.encoders import parsing
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.read_sources import LoadedSources
from points_jax.tables.schema import Schema


class SourceShifts(NamedTuple):
    """One source's `mixture`, and the (batch_count, d) `shifts` of the fitted batches."""

    mixture: ReferenceMixture
    shifts: np.ndarray


@dataclasses.dataclass(frozen=True)
class BatchCorrection:
    """The shifts of the batches `batch_names`, which are the values of the table's `column`."""

    column: str
    batch_names: list[str]
    by_source: dict[str, SourceShifts]

    @classmethod
    def fit(
        cls,
        sources: LoadedSources,
        batches: pd.Series,
        known_indices: np.ndarray,
        class_codes: np.ndarray,
    ) -> Self:
        """Estimates the shift of every batch.

        Args:
          batches: (node_count,) from `read_batches`.
          known_indices: the nodes that have attributes. The batch with the most is the reference.
          class_codes: (node_count,) from `select_class_codes`.

        Raises:
          InputError: no batch is large enough in some source.
        """
        batch_codes, batch_names = pd.factorize(batches, sort=True)
        known_mask, by_source = np.isin(np.arange(len(batches)), known_indices), {}
        for name, source in sources.by_name.items():
            indices = sources.node_indices[name]
            codes = _get_row_batches(source.values, batch_codes[indices])
            if np.bincount(codes + 1, minlength=2)[1:].max() < MIN_BATCH_SIZE:
                raise InputError(
                    f"{format_option('batch')} names {batches.name!r}, but no batch has {MIN_BATCH_SIZE} "
                    f"nodes in the source {name!r}. Name a column of few values, such as the donor."
                )
            by_source[name] = _fit_shifts(
                source.values, codes, len(batch_names), known_mask[indices], class_codes[indices]
            )
        return cls(str(batches.name), batch_names.tolist(), by_source)

    def correct_sources(self, sources: LoadedSources, batches: pd.Series) -> tuple[LoadedSources, str]:
        """Subtracts the shifts. That of a batch that the fit lacked is estimated from its rows in `sources`.

        Returns:
          The corrected sources, and a sentence that names the batches that moved.
        """
        batch_codes, batch_names = pd.factorize(batches, sort=True)
        fitted_indices = pd.Index(self.batch_names).get_indexer(batch_names)
        by_name, shifted_mask = {}, np.zeros(len(batch_names), bool)
        for name, source in sources.by_name.items():
            mixture, shifts = self.by_source[name if len(self.by_source) > 1 else next(iter(self.by_source))]
            codes = _get_row_batches(source.values, batch_codes[sources.node_indices[name]])
            values = source.values.astype(np.result_type(source.values, np.float32))
            for code, fitted_index in enumerate(fitted_indices):
                with threads.limit_blas_threads():
                    shift = (
                        shifts[fitted_index]
                        if fitted_index >= 0
                        else mixture.estimate_shift(values[codes == code])
                    )
                values[codes == code] -= shift
                shifted_mask[code] |= shift.any()
            by_name[name] = dataclasses.replace(source, values=values)
        examples = f" ({format_examples(batch_names[shifted_mask])})" if shifted_mask.any() else ""
        note = (
            f"Batches of {self.column!r} corrected: {shifted_mask.sum():,} of {len(batch_names):,}{examples}."
        )
        if unassigned_count := np.count_nonzero(batch_codes < 0):
            note += f" Nodes without a batch, left unchanged: {unassigned_count:,}."
        return dataclasses.replace(sources, by_name=by_name), note

    def to_section(self) -> Section:
        """Converts to the entry `batch` and the arrays `batch/SOURCE_INDEX/NAME` of a model's table."""
        arrays = {
            f"batch/{index}/{key}": array
            for index, (mixture, shifts) in enumerate(self.by_source.values())
            for key, array in {"means": mixture.means, "whitener": mixture.whitener, "shifts": shifts}.items()
        }
        return Section(
            {"batch": {"column": self.column, "names": self.batch_names, "sources": list(self.by_source)}},
            arrays,
        )

    @classmethod
    def from_section(cls, section: Section) -> Self:
        """Inverts `to_section`."""
        meta, by_source = section.meta["batch"], {}
        for index, name in enumerate(meta["sources"]):
            means, whitener, shifts = (
                section.arrays[f"batch/{index}/{key}"] for key in ("means", "whitener", "shifts")
            )
            by_source[name] = SourceShifts(ReferenceMixture(means, whitener), shifts)
        return cls(meta["column"], meta["names"], by_source)


def read_batches(cells: pd.Series, node_indices: np.ndarray, node_count: int) -> pd.Series:
    """Returns each node's batch as a string, or a missing value. `cells` are those of `node_indices`."""
    keys = parsing.to_level_keys(cells).mask(cells.isna())
    return keys.set_axis(node_indices).reindex(range(node_count)).rename(cells.name)


def select_class_codes(
    schema: Schema, cells: Mapping[str, pd.Series], node_indices: np.ndarray, node_count: int
) -> np.ndarray:
    """Returns each node's class in the category that has the most classes; −1 where there is none."""
    codes = np.full(node_count, -1)
    if encoders := [encoder for encoder in schema.encoders if isinstance(encoder, CategoricalEncoder)]:
        encoder = max(encoders, key=lambda encoder: len(encoder.levels))
        codes[node_indices] = encoder.to_codes(cells[encoder.name])
    return codes


def _get_row_batches(values: np.ndarray, batch_codes: np.ndarray) -> np.ndarray:
    """Returns `batch_codes`, with −1 for the rows of NaN or zeros, which stand for no embedding."""
    return np.where(np.isnan(values[:, 0]) | ~values.any(1), -1, batch_codes)


def _fit_shifts(
    values: np.ndarray,
    batch_codes: np.ndarray,
    batch_count: int,
    known_mask: np.ndarray,
    class_codes: np.ndarray,
) -> SourceShifts:
    """Moves the batches that have known rows to the reference, and then the others to all of those.

    A row whose class the reference lacks does not count toward its batch's shift.
    """
    sizes, known_counts = (
        np.bincount(codes[codes >= 0], minlength=batch_count)
        for codes in (batch_codes, batch_codes[known_mask])
    )
    reference_code = np.lexsort((sizes, known_counts, sizes >= MIN_BATCH_SIZE))[-1]
    reference_mask, shifts = batch_codes == reference_code, np.zeros((batch_count, values.shape[1]))
    shared_mask = (class_codes < 0) | np.isin(class_codes, class_codes[reference_mask])
    labeled_codes = np.setdiff1d(np.flatnonzero(known_counts), reference_code)
    with threads.limit_blas_threads():
        mixture = ReferenceMixture.fit(values[reference_mask], class_codes[reference_mask])
        for code in labeled_codes:
            shifts[code] = mixture.estimate_shift(values[shared_mask & (batch_codes == code)])
        if len(labeled_codes):
            mask = reference_mask | np.isin(batch_codes, labeled_codes)
            mixture = ReferenceMixture.fit(values[mask] - shifts[batch_codes[mask]], class_codes[mask])
        for code in np.setdiff1d(np.flatnonzero(known_counts == 0), reference_code):
            shifts[code] = mixture.estimate_shift(values[batch_codes == code])
    return SourceShifts(mixture, shifts)
