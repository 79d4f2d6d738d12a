"""Columns that have one observed value and missing cells, such as a checkbox that is true or empty.

A missing cell there may mean "unknown" or "not this value", and the data cannot tell which.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder, PassthroughEncoder
from points_jax.tables.encoders.discrete import DiscreteEncoder

_NOTE = (
    "it has only one value, so its empty cells may mean that value or its opposite, and stay empty "
    "(give some rows the other value, such as false, or fill in the column yourself)"
)


@dataclass(kw_only=True)
class SingleValueEncoder(PassthroughEncoder):
    """An ambiguous column, which is copied to the output. Users cannot request this kind."""

    KIND = "one value"


def replace_ambiguous_encoders(
    columns: Iterable[tuple[ColumnEncoder, slice]], features: np.ndarray, node_count: int
) -> list[ColumnEncoder]:
    """Returns the encoders, with a `SingleValueEncoder` for each ambiguous column.

    A constant column is ambiguous if a known row lacks it. If no column varies, the table may list only the
    members of a class, so a node without a row makes a constant class, or the number 1, ambiguous too.

    Args:
      columns: each encoder, with its slice of `features`.
      features: (known_count, width) standardized features of the rows that have any.
      node_count: the number of nodes, known or not.
    """
    varying_mask = np.fmax.reduce(features, initial=-np.inf) > np.fmin.reduce(features, initial=np.inf)
    is_member_list = not varying_mask.any() and 1 < len(features) < node_count

    def is_ambiguous(encoder: ColumnEncoder, span: slice) -> bool:
        if not isinstance(encoder, ImputableEncoder) or varying_mask[span].any():
            return False
        is_indicator = isinstance(encoder, DiscreteEncoder) or encoder.center == [1]
        return bool(np.isnan(features[:, span]).any()) or (is_member_list and is_indicator)

    return [
        SingleValueEncoder(name=e.name, note=_NOTE) if is_ambiguous(e, span) else e for e, span in columns
    ]
