"""Groups of mutually exclusive boolean columns."""

import math
from typing import NamedTuple

import numpy as np

from points_jax.tables.constraints.continuous import MAX_P_VALUE, MIN_ROW_COUNT, drop_nan_rows, sample_rows


class GroupConstraint(NamedTuple):
    """At most one of the columns `members` is true in each row; exactly one if `is_exhaustive`."""

    members: list[int]
    is_exhaustive: bool


def find_groups(values: np.ndarray) -> list[GroupConstraint]:
    """Finds disjoint groups in (row_count, column_count) `values`, which are 0, 1 or NaN."""
    is_true, is_observed = (values == 1).astype(np.float32), (~np.isnan(values)).astype(np.float32)
    pair_counts = is_observed.T @ is_observed
    rates = is_true.sum(0, dtype=float) / np.maximum(is_observed.sum(0), 1)
    exclusive_mask = (is_true.T @ is_true == 0) & (pair_counts >= MIN_ROW_COUNT)
    available_mask, groups = (rates > 0) & (rates < 1), []
    by_rate = np.argsort(-rates, kind="stable")
    for is_exhaustive, order in ((True, np.arange(len(rates))), (True, by_rate), (False, by_rate)):
        for start, seed in enumerate(order):
            candidates = order[start:][available_mask[order[start:]]]
            members = _find_greedy_clique(exclusive_mask, candidates) if available_mask[seed] else []
            if len(members) < 2 or (is_exhaustive and not _is_exhaustive(values, members)):
                continue
            row_count = pair_counts[np.ix_(members, members)].min()
            log_p_value = row_count * _compute_null_log_probability(rates[members], is_exhaustive)
            if log_p_value + math.log(math.comb(len(rates), len(members))) < math.log(MAX_P_VALUE):
                groups.append(GroupConstraint(sorted(members), is_exhaustive))
                available_mask[members] = False
    return groups


def _is_exhaustive(values: np.ndarray, members: list[int]) -> bool:
    """Tests whether every complete row has a true member, first in a sample and then in all rows."""
    subsets = (drop_nan_rows(rows[:, members]) for rows in (sample_rows(values), values))
    return all(len(rows) >= MIN_ROW_COUNT and rows.any(1).all() for rows in subsets)


def _compute_null_log_probability(rates: np.ndarray, is_exhaustive: bool) -> float:
    """Returns log P(the constraint holds in one row) for independent columns with these `rates`."""
    return float(np.log1p(-rates).sum() + np.log((rates / (1 - rates)).sum() + (not is_exhaustive)))


def _find_greedy_clique(adjacency: np.ndarray, candidates: np.ndarray) -> list[int]:
    """Selects, in order, each of `candidates` that is adjacent to all those selected before it."""
    members = []
    while len(candidates):
        members.append(int(candidates[0]))
        candidates = candidates[1:][adjacency[candidates[0], candidates[1:]]]
    return members


def enforce_group(
    group: GroupConstraint, probabilities: np.ndarray, free_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Renormalizes the probabilities of the free cells, and imputes at most one true member in each row.

    Args:
      group: the constraint.
      probabilities: (row_count, member_count) P(true), which is 0 or 1 for observed cells.
      free_mask: (row_count, member_count) bool, the missing cells.

    Returns:
      The consistent probabilities and the boolean values, both (row_count, member_count).
    """
    decided_mask = ((probabilities == 1) & ~free_mask).any(1, keepdims=True)
    posterior = np.where(free_mask & ~decided_mask, np.maximum(probabilities, 1e-12), 0)
    posterior /= np.maximum(posterior.sum(1, keepdims=True), 1e-300 if group.is_exhaustive else 1)
    true_mask = np.arange(posterior.shape[1]) == posterior.argmax(1)[:, None]
    true_mask &= posterior > 1 - posterior.sum(1, keepdims=True)  # more probable than no true member
    return np.where(free_mask, posterior, probabilities), np.where(free_mask, true_mask, probabilities == 1)
