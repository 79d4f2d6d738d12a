"""The interface of a base learner, what it is fitted on, and what it sees of a node.

No learner lets a node see its own attributes. So every known node is a held-out row at no extra cost, and
fitted and new nodes are the same case.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import numpy as np

from points_jax.auto.graph import Views
from points_jax.auto.preprocessing import NodeBatch
from points_jax.neighbors.diffusion import WeightedEdges, compute_weighted_sum
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, RowSharded, allocate_zeros, get_namespace, pad_rows, round_up
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.ridge import RidgeFit

type NamedArrays = dict[str, Array]

_COLUMN_BLOCK_SIZE = 512
_MIN_COLUMN_COUNT = 8  # on a device, so that the tests for covariate shift share the learners' program


class LearnerFit(NamedTuple):
    """The `arrays` that a learner fitted, by their names in the model file.

    If those depend on the training rows' attributes, `held_out` is each row's (n, m) prediction without it.
    It may be NaN for a row that the fit did not use, or end before that row.
    """

    arrays: NamedArrays
    held_out: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class SampleFitter:
    """Runs regressions on samples, padded so that they share programs.

    On a device the shapes depend only on those of the dataset, since compiling costs more there than padding.

    Attributes:
      max_row_count: the most rows that a sample of this dataset can have.
      column_count, has_missing_values: of the dataset's attributes.
    """

    backend: Backend
    max_row_count: int
    column_count: int
    has_missing_values: bool

    def get_padded_count(self, row_count: int, max_row_count: int | None = None) -> int:
        """Returns the padded size of a sample that has `row_count` rows, and at most `max_row_count`."""
        if not self.backend.is_host:
            row_count = max(row_count, min(self.max_row_count, max_row_count or self.max_row_count))
        step = 512 if row_count <= 512 else 1 << max((row_count - 1).bit_length() - 3, 10)
        return round_up(max(row_count, 1), step)

    def pad_rows(self, sample: Array, max_row_count: int | None = None) -> np.ndarray:
        return pad_rows(np.asarray(sample), self.get_padded_count(len(sample), max_row_count))

    def fit(
        self, fit_block: Callable[..., RidgeFit], points: Array, targets: MaskedMatrix, **arguments: Array
    ) -> LearnerFit | None:
        """Runs `fit_block(points, targets, **arguments)` on blocks of columns, to bound its memory.

        Returns:
          The "weights" and "intercept", with padded `held_out` rows; or None if the fit fails numerically.
        """
        points, (values, mask) = self.pad_rows(points), map(np.asarray, targets)
        weights, intercepts, held_out = [], [], allocate_zeros((len(points), values.shape[1]))
        for start in range(0, values.shape[1], _COLUMN_BLOCK_SIZE):
            columns = slice(start, start + _COLUMN_BLOCK_SIZE)
            block_values, block_mask = values[:, columns], mask[:, columns] if mask.shape[1] > 1 else mask
            try:
                block = self._pad_targets(block_values, block_mask)
                fitted = jax.device_get(self.backend.run_kernel(fit_block, points, block, **arguments))
            except np.linalg.LinAlgError:  # where JAX returns NaN
                return None
            if not all(np.isfinite(part).all() for part in fitted):
                return None
            width = block_values.shape[1]
            weights.append(fitted.weights[:, :width])
            intercepts.append(fitted.intercept[:width])
            held_out[:, columns] = fitted.held_out[:, :width]
        held_out[: len(mask)][~mask.any(1)] = np.nan
        return LearnerFit({"weights": np.hstack(weights), "intercept": np.hstack(intercepts)}, held_out)

    def _pad_targets(self, values: np.ndarray, mask: np.ndarray) -> MaskedMatrix:
        if not self.backend.is_host:
            width = max(values.shape[1], min(max(self.column_count, _MIN_COLUMN_COUNT), _COLUMN_BLOCK_SIZE))
            values = np.pad(values, [(0, 0), (0, width - values.shape[1])])
            if self.has_missing_values:
                mask = np.pad(mask, [(0, 0), (0, width - mask.shape[1])], mode="edge")
        return MaskedMatrix(self.pad_rows(values), self.pad_rows(mask))


class TrainingSample(NamedTuple):
    """A sample of the known nodes, on the host.

    Attributes:
      indices: (n,), among the fitted nodes.
      views: their (n, r) "embeddings", "points" and "smoothed" points.
      landmarks: the same views of a random sample of all nodes.
      attributes: (n, m), centered.
      knn_error: the fraction of the attributes' variance that k-NN regression leaves.
      fitter: for a fit that is worth compiling on a large job.
      distinct_mask: (n,) bool, one row of each group of copies.
      copies: (n, c), the positions of the rows to hold out together with each row, padded with −1; or None.
    """

    indices: np.ndarray
    views: dict[str, np.ndarray]
    landmarks: dict[str, np.ndarray]
    attributes: MaskedMatrix
    knn_error: float
    fitter: SampleFitter
    distinct_mask: np.ndarray
    copies: np.ndarray | None

    @property
    def distinct_attributes(self) -> MaskedMatrix:
        """The attributes without those of copies, so that leaving out a row leaves out its group."""
        return MaskedMatrix._make(part * self.distinct_mask[:, None] for part in self.attributes)


class ReferenceNodes(NamedTuple):
    """The fitted nodes' edges and attributes, and the (m,) fraction of them that has each column observed."""

    edges: Annotated[RowSharded[WeightedEdges], StoredAs("/sources/embeddings/graph")]
    attributes: Annotated[RowSharded[MaskedMatrix], StoredAs("/attributes")]
    coverage: Annotated[Array, StoredAs("/attributes/coverage")]

    def gather_attributes(self, indices: Array) -> MaskedMatrix:
        """Returns the observed attributes at `indices`, with zeros for missing values."""
        values, mask = ring.gather_rows(self.attributes, indices)
        return MaskedMatrix(get_namespace(values).where(mask, values, 0), mask)


class Query(NamedTuple):
    """A block of nodes to predict.

    Attributes:
      views: as in `TrainingSample`.
      edges: to the fitted nodes, in the graph of the embeddings.
      known_neighbors, neighbor_attributes: their nearest known nodes, and those nodes' (n, k, m) attributes.
      held_out_indices: (n, k) known nodes whose attributes they must not see, padded with −1; or None.
      mean: (n, m), each column's mean without the node itself and those.
      reference, reference_points: the fitted nodes.
      first_level: the first level's stacked prediction minus `mean`; None for learners of that level.
    """

    nodes: NodeBatch
    views: Views
    edges: WeightedEdges
    known_neighbors: Neighbors
    neighbor_attributes: MaskedMatrix
    held_out_indices: Array | None
    mean: Array
    reference: ReferenceNodes
    reference_points: RowSharded[Array]
    first_level: Array | None = None

    def sum_deviations(self, weights: Array, attributes: MaskedMatrix) -> tuple[Array, Array]:
        """Returns the weighted sums of the observed deviations from `mean`, and of their absolute weights."""
        values, mask = attributes
        total = compute_weighted_sum(weights, values) - compute_weighted_sum(weights, mask) * self.mean
        return total, compute_weighted_sum(get_namespace(weights).abs(weights), mask)


class Prediction(NamedTuple):
    """A learner's output.

    Attributes:
      values: (n, m), as deviations from the query's `mean`.
      influences: the known nodes that it averaged, if it works that way.
      support: (n,), the density of known nodes nearby, where 1 is average, if it can tell.
    """

    values: Array
    influences: WeightedEdges | None = None
    support: Array | None = None


def select_held_out(held_out: Array, positions: Array, predictions: Array) -> Array:
    """Returns the rows of a `LearnerFit.held_out` at the (n,) `positions`, or else the `predictions`."""
    xp, rows = get_namespace(predictions), held_out.take(positions, 0, mode="clip")
    is_sampled = (positions >= 0) & (positions < len(held_out))
    return xp.where(is_sampled[:, None] & ~xp.isnan(rows), rows, predictions)


class BaseLearner(abc.ABC):
    """A predictor to stack. The model file stores its `kind`, `name` and `settings`, and its fitted arrays.

    A learner of `level` 2 also sees the stacked prediction of those of level 1. A large fit keeps one that
    `is_costly` only if it improves the stack.
    """

    kind: ClassVar[str]
    level: ClassVar[int] = 1
    is_costly: ClassVar[bool] = False

    def __init__(self, name: str, **settings: float | str) -> None:
        self.name = name
        self.settings: dict[str, Any] = settings

    def fit(self, sample: TrainingSample) -> LearnerFit | None:
        """Runs on the host. Returns None to be left out of this ensemble."""
        return LearnerFit({})

    @abc.abstractmethod
    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        """A pure kernel, on NumPy or JAX arrays, that must not read the query nodes' own attributes."""

    def __eq__(self, other: object) -> bool:  # learners are static arguments of compiled programs
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((self.kind, self.name))
