"""Finds, enforces, describes and serializes all the constraints of a table."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeGuard

import numpy as np
import pandas as pd

from points_jax.tables.constraints import continuous
from points_jax.tables.constraints.continuous import ColumnBounds, OrderConstraint, SumConstraint, enforce_sum
from points_jax.tables.constraints.groups import GroupConstraint, find_groups
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.identifiers import is_code_name

type _IndexMap = Sequence[int] | Mapping[int, int]

_BATCH_SIZE = 500  # columns compared with each other, so that the time is linear in wider tables
_MAX_ITERATIONS = 30  # for each relaxation stage


@dataclass(frozen=True)
class ConstraintSet:
    """The constraints between a table's columns.

    Attributes:
      continuous_indices: the schema indices of the columns that are in any order or sum.
      orders, sums: constraints whose column numbers index `continuous_indices`.
      exclusive_groups: constraints whose members are schema indices.
    """

    continuous_indices: list[int] = field(default_factory=list)
    orders: list[OrderConstraint] = field(default_factory=list)
    sums: list[SumConstraint] = field(default_factory=list)
    exclusive_groups: list[GroupConstraint] = field(default_factory=list)

    @classmethod
    def from_table(cls, encoders: Sequence[ColumnEncoder], cells: Mapping[str, pd.Series]) -> Self:
        """Finds the constraints that hold in every observed row.

        Args:
          encoders: the schema's encoders, in order.
          cells: each column's normalized cells, by name.
        """
        orders, sums, groups = [], [], []
        amounts = {index: encoder for index, encoder in enumerate(encoders) if _is_amount(encoder)}
        for indices in _split_batches(list(amounts)):
            batch = [amounts[index] for index in indices]
            values = np.column_stack([encoder.to_valid_floats(cells[encoder.name]) for encoder in batch])
            units = [encoder.comparison_unit for encoder in batch]
            orders += _reindex_orders(continuous.find_orders(values, units), indices)
            sums += _reindex_sums(continuous.find_sums(values), indices)
        booleans = [index for index, encoder in enumerate(encoders) if isinstance(encoder, BooleanEncoder)]
        for indices in _split_batches(booleans):
            values = np.hstack([encoders[index].encode(cells[encoders[index].name]) for index in indices])
            for members, is_exhaustive in find_groups(values):
                groups.append(GroupConstraint([indices[member] for member in members], is_exhaustive))
        used_indices = sorted(set().union(*(order[:2] for order in orders), *(total.terms for total in sums)))
        positions = {index: position for position, index in enumerate(used_indices)}
        return cls(used_indices, _reindex_orders(orders, positions), _reindex_sums(sums, positions), groups)

    def enforce_constraints(
        self, values: np.ndarray, free_mask: np.ndarray, uncertainty: np.ndarray, bounds: ColumnBounds
    ) -> np.ndarray:
        """Adjusts imputed values until the orders and sums hold, by alternating projections.

        For rows that do not converge, it relaxes the weighting by `uncertainty` first, then the observed
        ranges and gaps, and last the orders, which observed cells may make inconsistent with a sum.

        Args:
          values: (row_count, len(continuous_indices)) observed and imputed values.
          free_mask: bool of the same shape, the cells that may change.
          uncertainty: positive, of the same shape. A sum's residual is distributed in proportion to it.
          bounds: the range and step of each column.

        Returns:
          The adjusted values, as a new array without −0.0.
        """
        if not self.sums:
            return continuous.enforce_orders(self.orders, values, free_mask, bounds) + 0.0
        values, rows = values.copy(), np.flatnonzero(free_mask.any(1))
        uniform = np.broadcast_to(1.0, uncertainty.shape)
        stages = [
            (uncertainty, bounds, self.orders),
            (uniform, bounds, self.orders),
            *[(uniform, bounds.remove_limits(), continuous.remove_gaps(self.orders))] * 3,
            (uniform, bounds.remove_limits(), []),
        ]
        # Shared by all rows. Without it, rounding would break a tie the same way in every iteration.
        jitter = np.random.default_rng(0).uniform(0.9, 1.1, (_MAX_ITERATIONS, values.shape[1]))
        jitter[0] = 1
        for (weights, limits, orders), iteration in itertools.product(stages, range(_MAX_ITERATIONS)):
            row_weights = weights[rows] * jitter[iteration]
            current, changed_mask = values[rows], np.zeros(len(rows), bool)
            for total in self.sums:
                updated = enforce_sum(total, current, free_mask[rows], row_weights, limits, iteration)
                changed_mask |= (updated != current).any(1)
                current = updated
            values[rows] = continuous.enforce_orders(orders, current, free_mask[rows], limits)
            rows = rows[changed_mask | (values[rows] != current).any(1)]
            if not len(rows):
                break
        return values + 0.0

    def format_constraints(self, encoders: Sequence[ColumnEncoder]) -> list[str]:
        """Returns one line for each constraint, such as "start ≤ end", given the schema's `encoders`."""
        names = [encoders[index].name for index in self.continuous_indices]
        lines = [f"{names[lower]} ≤ {names[upper]}" for lower, upper, _ in self.orders]
        for terms, signs, constant in self.sums:
            left = [names[term] for term, sign in zip(terms, signs, strict=True) if sign == 1]
            right = [names[term] for term, sign in zip(terms, signs, strict=True) if sign == -1]
            if constant or not right:
                right.append(f"{constant:g}")
            lines.append(f"{' + '.join(left)} = {' + '.join(right)}")
        for members, is_exhaustive in self.exclusive_groups:
            member_names = ", ".join(encoders[index].name for index in members)
            lines.append(f"{'exactly' if is_exhaustive else 'at most'} one of {member_names}")
        return lines

    def to_settings(self) -> dict[str, object]:
        """Returns the JSON value that the model file stores."""
        by_key: dict[str, Any] = {"orders": self.orders, "sums": self.sums, "groups": self.exclusive_groups}
        as_lists = {key: list(map(list, records)) for key, records in by_key.items()}
        return {"measured": self.continuous_indices, **as_lists}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Inverts `to_settings`."""
        orders = [OrderConstraint(*fields) for fields in settings["orders"]]
        sums = [SumConstraint(*fields) for fields in settings["sums"]]
        groups = [GroupConstraint(*fields) for fields in settings["groups"]]
        return cls(settings["measured"], orders, sums, groups)


def _is_amount(encoder: ColumnEncoder) -> TypeGuard[ContinuousEncoder]:
    """Tests for a number or date that is neither constant nor named as a code."""
    is_varying = isinstance(encoder, ContinuousEncoder) and encoder.low < encoder.high
    return is_varying and not is_code_name(encoder.name)


def _split_batches(indices: list[int]) -> Iterator[list[int]]:
    """Yields batches of 2 to `_BATCH_SIZE` column indices."""
    return (indices[start : start + _BATCH_SIZE] for start in range(0, len(indices) - 1, _BATCH_SIZE))


def _reindex_orders(orders: list[OrderConstraint], index_map: _IndexMap) -> list[OrderConstraint]:
    return [OrderConstraint(index_map[lower], index_map[upper], gap) for lower, upper, gap in orders]


def _reindex_sums(sums: list[SumConstraint], index_map: _IndexMap) -> list[SumConstraint]:
    return [total._replace(terms=[index_map[term] for term in total.terms]) for total in sums]
