"""Order and sum constraints between numbers or dates."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from points_jax.tables.calibration import round_to_grid

MIN_ROW_COUNT = 20  # jointly observed rows needed as evidence of a constraint
MAX_P_VALUE = 0.05  # for each type of constraint, before the Bonferroni correction
_SAMPLE_SIZE = 2_000
_HEAD_ROW_COUNT = 32  # enough rows to refute most candidate orders
_MAX_RESIDUAL_VARIANCE = 1e-3  # the unexplained fraction below which a column may be a sum of others
_ROUNDING_TOLERANCE = 0.02  # of the terms' smallest spread, so that rounded fractions still sum to 1
_FLOAT32_TOLERANCE = 2e-7
_MIN_VARYING_ROW_COUNT = 5  # rows in which some term differs from its median


class ColumnBounds(NamedTuple):
    """The (column_count,) observed ranges, and the spacing of imputed values, which is 0 for none."""

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray

    def remove_limits(self) -> Self:
        """Returns infinite ranges, except that non-negative columns stay non-negative."""
        return self._replace(low=np.where(self.low >= 0, 0, -np.inf), high=np.full(len(self.high), np.inf))


class OrderConstraint(NamedTuple):
    """values[:, lower] + gap <= values[:, upper]."""

    lower: int
    upper: int
    gap: float


class SumConstraint(NamedTuple):
    """values[:, terms] @ signs == constant, where each sign is 1 or −1."""

    terms: list[int]
    signs: list[int]
    constant: float


def sample_rows(values: np.ndarray) -> np.ndarray:
    """Returns evenly spaced rows. Candidates are found in these, and then verified in all rows."""
    return values[:: 1 + len(values) // _SAMPLE_SIZE]


def drop_nan_rows(values: np.ndarray) -> np.ndarray:
    """Returns the rows of `values` that have no NaN."""
    return values[~np.isnan(values).any(1)]


def find_orders(values: np.ndarray, units: Sequence[str]) -> list[OrderConstraint]:
    """Finds the transitive reduction of the significant orders between columns of equal `units`.

    `values` is (row_count, column_count), with NaN for missing values.
    """
    sample, column_count, unit_array = sample_rows(values), values.shape[1], np.array(units)
    observed_mask = ~np.isnan(sample)
    pair_counts = observed_mask.T.astype(np.float32) @ observed_mask
    ascending = [np.sort(column[~np.isnan(column)]) for column in sample.T]
    order_mask = np.zeros((column_count, column_count), bool)
    for lower in range(column_count):
        uppers = np.flatnonzero((pair_counts[lower] >= MIN_ROW_COUNT) & (unit_array == units[lower]))
        for rows in (sample[:_HEAD_ROW_COUNT], sample):
            uppers = uppers[~(rows[:, [lower]] > rows[:, uppers]).any(0)]
        for upper in uppers[uppers != lower]:
            if ascending[lower][-1] > ascending[upper][0]:  # otherwise clipping to the ranges enforces it
                # The mean relative rank is P(lower <= upper) in one row, for independent columns.
                ranks = np.searchsorted(ascending[lower], ascending[upper], "right")
                p_value = (ranks.mean() / len(ascending[lower])) ** pair_counts[lower, upper]
                order_mask[lower, upper] = p_value < MAX_P_VALUE / (column_count * (column_count - 1))
    strict = (order_mask & ~order_mask.T).astype(np.float32)
    pairs = np.argwhere(order_mask & (strict @ strict == 0)).tolist()
    pairs.sort(key=lambda pair: order_mask[:, pair[0]].sum())  # topologically, so one pass enforces a chain
    orders = [OrderConstraint(i, j, float(np.nanmin(values[:, j] - values[:, i]))) for i, j in pairs]
    return [order for order in orders if order.gap >= 0]


def enforce_orders(
    orders: Sequence[OrderConstraint], values: np.ndarray, free_mask: np.ndarray, bounds: ColumnBounds
) -> np.ndarray:
    """Returns (row_count, column_count) `values` with the cells in `free_mask` moved to satisfy `orders`.

    Two free cells in the wrong order move to their midpoint. Where observed cells make a `gap` infeasible,
    the order is enforced without it.
    """
    for active in (orders, remove_gaps(orders)):
        violations = (free_mask[:, [i, j]][values[:, i] + gap > values[:, j]] for i, j, gap in active)
        if not any(free_cells.any() for free_cells in violations):
            continue
        up, down = (_propagate_orders(active, values, free_mask, bounds.step, sign) for sign in (1, -1))
        midpoints = np.column_stack(list(map(round_to_grid, ((up + down) / 2).T, bounds.step)))
        midpoints = np.where(midpoints == values, values, np.clip(midpoints, bounds.low, bounds.high))
        maxima = _propagate_orders(active, np.where(free_mask, np.inf, values), free_mask, bounds.step, -1)
        values = np.where(free_mask, np.minimum(midpoints, maxima), values)
        values = _propagate_orders(active, values, free_mask, bounds.step, 1)
    return values


def remove_gaps(orders: Sequence[OrderConstraint]) -> list[OrderConstraint]:
    """Returns `orders` with each `gap` set to 0."""
    return [order._replace(gap=0.0) for order in orders]


def _propagate_orders(
    orders: Sequence[OrderConstraint], values: np.ndarray, free_mask: np.ndarray, steps: np.ndarray, sign: int
) -> np.ndarray:
    """Raises free cells, or lowers them if `sign` is −1, by the least amount that `orders` require."""
    values = values.copy()
    extremum: Callable[[np.ndarray, np.ndarray], np.ndarray] = np.maximum if sign > 0 else np.minimum
    for _ in orders:
        previous = values.copy()
        for lower, upper, gap in orders[::sign]:
            source, target = (lower, upper)[::sign]
            bound = round_to_grid(values[:, source] + sign * gap, steps[target], sign)
            np.copyto(values[:, target], extremum(values[:, target], bound), where=free_mask[:, target])
        if np.array_equal(previous, values):
            break
    return values


def find_sums(values: np.ndarray) -> list[SumConstraint]:
    """Finds signed sums of columns that are constant in (row_count, column_count) `values`, NaN aside."""
    sample = sample_rows(values)
    sums: dict[frozenset[int], SumConstraint] = {}
    for columns in _select_column_subsets(~np.isnan(sample)):
        for signs in _find_linear_dependencies(drop_nan_rows(sample[:, columns])):
            terms = columns[signs != 0]
            if frozenset(terms) not in sums and (constraint := _verify_sum(values, terms, signs[signs != 0])):
                sums[frozenset(terms)] = constraint
    return list(sums.values())


def _select_column_subsets(observed_mask: np.ndarray) -> Iterator[np.ndarray]:
    """Yields column sets with enough complete rows: the most observed columns, then runs of adjacent ones."""

    def select_prefix(columns: np.ndarray) -> np.ndarray:
        complete_counts = np.logical_and.accumulate(observed_mask[:, columns], 1).sum(0)
        return columns[complete_counts >= MIN_ROW_COUNT + np.arange(len(columns))]

    column_count = observed_mask.shape[1]
    if len(most_observed := select_prefix(np.argsort(-observed_mask.sum(0), kind="stable"))) < column_count:
        yield np.sort(most_observed)
    start = end = 0
    while max(start, end) < column_count:
        run = select_prefix(np.arange(start, column_count))
        if start + len(run) > end:
            end = start + len(run)
            yield run
        start += 1 + len(run) // 4


def _find_linear_dependencies(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields each candidate sum's signs. The sweep operator regresses each column on the preceding ones."""
    if values.shape[1] < 2:
        return
    ranges = np.ptp(values, axis=0)
    centered = (values - values.mean(0)) / np.where(ranges > 0, ranges, 1)
    norms = np.linalg.norm(centered, axis=0)
    centered /= np.where(norms > 0, norms, 1)
    gram, scales, swept_mask = centered.T @ centered, ranges * norms, np.zeros(len(ranges), bool)
    for column in np.flatnonzero(scales):
        unexplained = max(gram[column, column], 0)
        if unexplained < _MAX_RESIDUAL_VARIANCE:
            slopes = gram[:, column] * (swept_mask & (np.abs(gram[:, column]) > unexplained**0.5 + 1e-9))
            signs = np.rint(slopes * scales[column] / np.where(swept_mask, scales, 1))
            signs[column] = -1
            if np.abs(signs).max() == 1 and _is_constant_sum(values[:, signs != 0], signs[signs != 0]):
                yield -signs if (signs <= 0).all() else signs
                continue
        if unexplained > 1e-12:
            pivot_row = gram[column] / unexplained
            gram -= np.outer(gram[:, column], pivot_row)
            gram[column], swept_mask[column] = pivot_row, True


def _is_constant_sum(values: np.ndarray, signs: np.ndarray) -> bool:
    """Tests whether `values @ signs` is constant, up to decimal or float32 rounding."""
    spread = np.abs(values - values.mean(0)).mean(0).min()
    float32_error = min(_FLOAT32_TOLERANCE * np.abs(values).sum(1).max(), spread / 10)
    return len(signs) > 1 and np.ptp(values @ signs) <= 2 * max(_ROUNDING_TOLERANCE * spread, float32_error)


def _verify_sum(values: np.ndarray, terms: np.ndarray, signs: np.ndarray) -> SumConstraint | None:
    """Checks a candidate on all complete rows, and rounds its constant to the fewest decimals that fit."""
    rows = drop_nan_rows(values[:, terms])
    # Two columns that are zero in all rows but one could agree by chance.
    varying_count = (rows != np.median(rows, axis=0)).any(1).sum()
    if varying_count < _MIN_VARYING_ROW_COUNT or not _is_constant_sum(rows, signs):
        return None
    totals = rows @ signs
    median, tolerance = float(np.median(totals)), np.ptp(totals) / 2
    roundings = (round(median, decimals) for decimals in range(16))
    constant = next((rounded for rounded in roundings if abs(rounded - median) <= tolerance), median)
    return SumConstraint(terms.tolist(), signs.astype(int).tolist(), constant + 0.0)


def enforce_sum(
    constraint: SumConstraint,
    values: np.ndarray,
    free_mask: np.ndarray,
    weights: np.ndarray,
    bounds: ColumnBounds,
    iteration: int,
) -> np.ndarray:
    """Distributes each row's residual over its free cells, in proportion to `weights`.

    `values`, `free_mask`, `weights` and the result are (row_count, column_count). `iteration` rotates the
    order in which terms of equal step are rounded.
    """
    terms, signs = np.array(constraint.terms), np.array(constraint.signs)
    residuals = constraint.constant - values[:, terms] @ signs
    block = np.ix_(np.flatnonzero(np.abs(residuals) > 1e-13 * np.abs(values[:, terms]).sum(1)), terms)
    cells, free_mask, weights = values[block], free_mask[block], weights[block]
    floors, steps = bounds.remove_limits().low[terms], bounds.step[terms]
    # Cells leave the observed range only if the sum is infeasible inside it.
    for low, high in ((bounds.low[terms], bounds.high[terms]), (floors, np.inf)):
        for _ in terms:
            residuals = (constraint.constant - cells @ signs)[:, None]
            directions = np.sign(residuals) * signs
            slack = np.where(free_mask, np.where(directions > 0, high - cells, cells - low), 0).clip(0)
            row_weights = weights * (slack > 0)
            updates = np.abs(residuals) * row_weights / np.maximum(row_weights.sum(1, keepdims=True), 1e-300)
            cells += directions * np.minimum(updates, slack)
            if (updates <= slack).all():
                break
    carry = np.zeros(len(cells))  # error diffusion, from the coarsest step to the finest
    for term in sorted(np.roll(np.arange(len(terms)), iteration), key=lambda term: -steps[term]):
        unrounded = cells[:, term] + signs[term] * carry
        rounded = np.maximum(round_to_grid(unrounded, steps[term]), floors[term])
        cells[:, term] = np.where(free_mask[:, term], rounded, cells[:, term])
        carry = signs[term] * (unrounded - cells[:, term])
    values = values.copy()
    values[block] = cells
    return values
