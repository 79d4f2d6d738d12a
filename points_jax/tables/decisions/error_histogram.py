"""A histogram of held-out errors by uncertainty, and the test that selects an acceptance threshold from it.

The test is a fixed-sequence procedure (Learn then Test, Angelopoulos et al. 2021). It starts at a threshold
that is chosen without the errors, and relaxes it until a test fails, so it needs no multiplicity correction.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy

_MAX_TOLERANCE_COUNT = 64
_PRIOR_COUNT = 3
_SAMPLE_SIZE_FACTORS = np.geomspace(1.25, 100, 16)


class ErrorHistogram(NamedTuple):
    """Sums over the validation rows in each of b bins of uncertainty. It identifies no row.

    Attributes:
      tolerances: (t,) ascending, from 0.
      bins: (b, 3 + t). A bin's upper edge; its rows' total weight and total squared weight; and for each
        tolerance, the weight of the rows whose error exceeds it.
    """

    tolerances: np.ndarray
    bins: np.ndarray

    @classmethod
    def from_rows(
        cls, uncertainty: np.ndarray, errors: np.ndarray, weights: np.ndarray, bin_count: int
    ) -> Self:
        """Sums (n,) rows into at most `bin_count` bins of equal size. Needs n ≥ 1 and positive `weights`."""
        edges = np.unique(np.quantile(uncertainty, np.linspace(0, 1, bin_count + 1)[1:], method="higher"))
        tolerances = np.union1d(errors, 0)
        if len(tolerances) > _MAX_TOLERANCE_COUNT:  # denser in the upper tail, where precisions are high
            levels = 1 - np.square(np.linspace(1, 0, _MAX_TOLERANCE_COUNT - 1))
            tolerances = np.union1d(np.quantile(errors, levels, method="higher"), 0)
        bin_indices = np.searchsorted(edges, uncertainty)
        by_error = np.zeros((len(edges), len(tolerances) + 1))
        np.add.at(by_error, (bin_indices, np.searchsorted(tolerances, errors)), weights)
        at_least = by_error[:, ::-1].cumsum(1)[:, ::-1]
        squares = np.bincount(bin_indices, np.square(weights), len(edges))
        return cls(tolerances, np.column_stack([edges, at_least[:, 0], squares, at_least[:, 1:]]))

    @property
    def edges(self) -> np.ndarray:
        return self.bins[:, 0]

    @property
    def weights(self) -> np.ndarray:
        return self.bins[:, 1]

    @property
    def effective_counts(self) -> np.ndarray:
        """(b,) Kish's effective number of validation rows up to each edge."""
        return np.square(self.weights.cumsum()) / self.bins[:, 2].cumsum()

    def compute_error_rates(self, tolerance: float) -> np.ndarray:
        """Returns the (b,) error rates up to each edge, for `tolerance` rounded down to a stored one."""
        index = np.searchsorted(self.tolerances, tolerance * (1 + 1e-9), "right") - 1
        return self.bins[:, 3 + index].cumsum() / self.weights.cumsum()


class ThresholdTest(NamedTuple):
    """Tests b ascending thresholds for an error rate of at most `max_error_rate` among the accepted cells.

    Attributes:
      counts, error_rates: (b,), of the validation rows up to each threshold.
      expected_rates: (b,), the error rates that the model's uncertainty implies.
      cell_counts: (b,), the independent imputed cells up to each threshold. None tests the long-run rate.
      significance: the allowed probability of exceeding `max_error_rate`.
    """

    counts: np.ndarray
    error_rates: np.ndarray
    expected_rates: np.ndarray
    cell_counts: np.ndarray | None
    max_error_rate: float
    significance: float

    def select_threshold(self) -> int | None:
        """Returns the index of the highest threshold that is shown to be safe, if there is one."""
        feasible = np.flatnonzero(self._compute_p_values(0 * self.counts) <= self.significance)
        if not len(feasible):
            return None
        margins = self.max_error_rate - np.minimum(self.expected_rates, self.max_error_rate)
        sizes = self.counts if self.cell_counts is None else 1 / (1 / self.counts + 1 / self._cell_counts)
        # The start has the most power under the model. If none has any, it has twice the minimum size.
        fallback = feasible[np.abs(sizes[feasible] - 2 * sizes[feasible[0]]).argmin()]
        power = (margins * np.sqrt(sizes))[feasible]
        start = feasible[power.argmax()] if power.any() else fallback
        passed_count = np.cumprod(self._compute_p_values(self.error_rates)[start:] <= self.significance).sum()
        return int(start + passed_count - 1) if passed_count else None

    def estimate_sample_size_factor(self) -> float | None:
        """Returns how many times more validation rows would pass a test at the present error rates."""
        # Shrinking toward the model keeps a few rows without an error from suggesting that there are none.
        rates = (self.counts * self.error_rates + _PRIOR_COUNT * self.expected_rates) / (
            self.counts + _PRIOR_COUNT
        )
        for factor in _SAMPLE_SIZE_FACTORS:
            if self._replace(counts=factor * self.counts)._compute_p_values(rates).min() <= self.significance:
                return float(factor)
        return None

    @property
    def _cell_counts(self) -> np.ndarray:
        assert self.cell_counts is not None
        return np.maximum(np.ceil(self.cell_counts), 1)

    def _compute_p_values(self, error_rates: np.ndarray) -> np.ndarray:
        """Computes the exact binomial p-values, or the hypergeometric ones for a finite number of cells."""
        error_counts = np.minimum(error_rates, 1) * self.counts
        shapes = error_counts + 1, self.counts - error_counts + 1e-9
        if self.cell_counts is None:
            return scipy.special.betaincc(*shapes, self.max_error_rate)
        # The tail of a beta-binomial count, integrated over the quantiles of its rate, so that the cost
        # does not grow with the number of cells.
        rates = scipy.special.betaincinv(*shapes, (np.arange(200)[:, None] + 0.5) / 200)
        allowed_counts = np.floor(self.max_error_rate * self._cell_counts + 1e-9)
        return scipy.special.betainc(allowed_counts + 1, self._cell_counts - allowed_counts, rates).mean(0)
