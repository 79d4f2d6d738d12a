"""Checks and sample sizes that acceptance and estimation share."""

import numbers

import numpy as np

from points_jax.errors import InputError, format_option
from points_jax.io.files import format_examples
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.node_table import NodeTable
from points_jax.tables.schema import Schema


def validate_probability(value: object, name: str) -> None:
    """Raises InputError, naming the parameter `name`, unless `value` is a number strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise InputError(f"{format_option(name)} must be above 0 and below 1, such as 0.95, not {value!r}.")


def get_encoder(schema: Schema, column: object) -> ColumnEncoder:
    """Returns the encoder of `column`, or raises an InputError that lists the columns."""
    encoders = {encoder.name: encoder for encoder in schema.encoders}
    if str(column) not in encoders:
        raise InputError(
            f"There is no column {column!r}. Choose one of {format_examples(list(encoders), 10)}."
        )
    return encoders[str(column)]


def compute_copy_factor(table: NodeTable) -> float:
    """Estimates the number of missing cells per independent error, which is 1 without near-duplicates.

    Copies share one error, and a copy of a known node adds none.
    Only the known copies are grouped. Unknown ones are inferred as far as missing cells have known copies:
    not at all if groups are labeled whole, and in proportion to the unknown nodes if rows are labeled singly.
    """
    report, representatives, known_mask = (
        table.model.report,
        table.arrays.representatives,
        table.arrays.observed.any(1),
    )
    sizes = np.bincount(representatives[known_mask])
    if report is None or not (copy_count := sizes @ sizes / sizes.sum() - 1):
        return 1.0
    copied_fraction = np.average(representatives[report.rows] != report.rows, weights=report.weights)
    mixing = min(copied_fraction / -np.expm1(-copy_count), 1)
    group_size = 1 + copy_count * (1 + mixing * (1 / known_mask.mean() - 1))
    return float(group_size / (1 - copied_fraction))
