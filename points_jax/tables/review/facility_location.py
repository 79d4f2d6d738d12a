"""Greedy facility location: the points that most reduce the weighted squared distances to a facility.

Partitions of the points are solved independently, so the time is about linear in the number of points.
All distances in this module are squared.
"""

import heapq
import itertools
from collections.abc import Iterator

import numpy as np

from points_jax.runtime.arrays import split_rows
from points_jax.stats import pca

_MIN_PARTITION_SIZE, _MAX_PARTITION_SIZE = 256, 4096
_FACILITIES_PER_PARTITION = 128
_QUOTA_FACTOR = 4  # on a partition's proportional number of facilities
_MAX_DISTANCE_RATIO = 9.0  # to the median distance; the gain from a farther point is capped there
_ISOLATION_RATIO = 0.25  # a far point is isolated if no other is within this fraction of its distance


def select_facilities(
    count: int, points: np.ndarray, existing: np.ndarray, weights: np.ndarray, multiplicities: np.ndarray
) -> np.ndarray:
    """Selects up to `count` new facilities among `points`.

    A point gains nothing by serving itself or an isolated outlier, so those come last.

    Args:
      points: (n, d) distinct candidates, which are also the clients.
      existing: (m, d) existing facilities, at least one.
      weights: (n,) the weight of one copy of each point.
      multiplicities: (n,) the number of copies of each point.

    Returns:
      Indices into `points`, by descending gain.

    >>> line = np.array([[1.0], [2], [3], [20], [21], [22], [-90]])
    >>> select_facilities(2, line, np.zeros((1, 1)), np.ones(7), np.ones(7)).tolist()
    [3, 0]
    """
    blocks = split_rows(len(points), 256)
    costs = np.concatenate([_compute_squared_distances(points[rows], existing).min(1) for rows in blocks])
    excess = np.maximum(costs / (_MAX_DISTANCE_RATIO * np.median(costs) + 1e-30), 1)
    weights = weights * multiplicities / excess
    target_size = _FACILITIES_PER_PARTITION * len(points) // count
    max_size = np.clip(target_size, _MIN_PARTITION_SIZE, _MAX_PARTITION_SIZE)
    ranked = []
    for rows in _partition_rows(points, np.arange(len(points)), max_size):
        distances = _compute_squared_distances(points[rows], points[rows])
        np.fill_diagonal(distances, costs[rows] / multiplicities[rows])
        outlier_mask = (excess[rows] > 1) & (multiplicities[rows] == 1)
        isolated_mask = outlier_mask & (distances.min(1) > _ISOLATION_RATIO * costs[rows])
        quota = _QUOTA_FACTOR * (1 + count * len(rows) // len(points))
        client_weights = (weights[rows] * ~isolated_mask).astype(distances.dtype)
        greedy = _select_greedily(distances, costs[rows], client_weights)
        ranked += [(-gain, costs[rows[i]], rows[i]) for gain, i in itertools.islice(greedy, quota)]
    return np.array([row for *_, row in sorted(ranked)[:count]])


def _compute_squared_distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Computes all pairs, after centering, since the expansion cancels far from the origin."""
    center = points.mean(0)
    points, others = points - center, others - center
    distances = -2 * points @ others.T
    distances += np.square(points).sum(1)[:, None]
    distances += np.square(others).sum(1)
    return np.maximum(distances, 0, out=distances)


def _partition_rows(points: np.ndarray, rows: np.ndarray, max_size: int) -> Iterator[np.ndarray]:
    """Bisects `rows` along the principal axis, until each partition has at most `max_size`."""
    if len(rows) <= max_size:
        yield rows
        return
    sample = points[rows[:: 1 + len(rows) // _MIN_PARTITION_SIZE]]
    axis = pca.fit_pca(sample - sample.mean(0), 1).axes[:, 0]
    for half in np.array_split(rows[np.argsort(points[rows] @ axis)], 2):
        yield from _partition_rows(points, half, max_size)


def _select_greedily(
    distances: np.ndarray, costs: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[float, int]]:
    """Yields gains and rows by Minoux's lazy greedy: gains only fall, so only the best is recomputed."""
    remaining_costs = costs.copy()

    def make_entry(row: int) -> tuple[float, float, int]:
        return -float(np.maximum(remaining_costs - distances[row], 0) @ weights), float(costs[row]), row

    heap = sorted(map(make_entry, range(len(costs))))
    while heap:
        negative_gain, _, row = entry = make_entry(heapq.heappop(heap)[2])
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
            continue
        np.minimum(remaining_costs, distances[row], out=remaining_costs)
        remaining_costs[row] = 0
        yield -negative_gain, row
