"""The inputs and outputs that all methods share. All arrays are scaled, and padded by the backend.

n is the number of nodes, d that of embedding dimensions, and m that of attribute columns.
"""

from typing import Annotated, NamedTuple, Protocol, Self

import numpy as np

from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.diagnostics.report import ValidationSet
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime.arrays import Array, LazyRows, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs
from points_jax.stats.masked_matrix import MaskedMatrix


class ObservationCounts(NamedTuple):
    """The numbers of observed attribute values, on the host.

    Attributes:
      by_node: (n,), without padding.
      by_column: (m,).
      error_weights: (m,), which weigh squared errors in the scaled columns as the user's units do.
    """

    by_node: np.ndarray
    by_column: np.ndarray
    error_weights: np.ndarray

    @property
    def node_count(self) -> int:
        return len(self.by_node)


@pytree
class OneHot:
    """The columns, from `first_column` on, that encode a category: `on` for a node's class, else `off`."""

    off: Annotated[Array, StoredAs("off")]
    on: Annotated[Array, StoredAs("on")]
    first_column: Annotated[int, StoredAs("first_column")] = static_field()

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + len(self.off))

    def to_fractions(self, values: Array) -> Array:
        """Rescales (n, classes) `values` so that `off` is 0 and `on` is 1."""
        steps = self.on - self.off  # which is 0 for a class that no row has
        return (values - self.off[None]) / (steps + (steps == 0))[None]


class Labels(NamedTuple):
    """A category among the attributes.

    Attributes:
      codes: (n,), each node's class from 0, or −1 where it is missing.
      column: the first of the attribute columns that encode it.
      one_hot: those columns, if every class has one.
    """

    codes: np.ndarray
    class_count: int
    column: int
    one_hot: OneHot | None


class TopKClasses(NamedTuple):
    """Each node's most probable classes of one category, predicted without its own label.

    Attributes:
      classes: (n, k), padded with −1.
      probabilities: (n, k), given that the class was seen in the fit. The remainder is for unlisted classes.
      unseen_probability: (n,), that the class was not seen in the fit.
    """

    classes: Array
    probabilities: Array
    unseen_probability: Array


class Anchors(NamedTuple):
    """A sample of the `shared_count` nodes shared with a previous model, and its fused `vectors`."""

    node_indices: np.ndarray
    vectors: np.ndarray
    shared_count: int


class OutputSpace(NamedTuple):
    """What fixes the coordinate system of the fused vectors.

    Attributes:
      origin: (d,), the user's origin among the scaled embeddings.
      proportions: (d,), the factors that restore the user's relative scales of the dimensions.
      keys: (m,) integers that identify each attribute column from one fit to the next.
      anchors: in a refit, the vectors to align with.
    """

    origin: np.ndarray
    proportions: np.ndarray
    keys: np.ndarray
    anchors: Anchors | None


class Dataset(NamedTuple):
    """The input of a fit. A method may overwrite its NumPy arrays.

    Attributes:
      embeddings: (n, d).
      attributes: (n, m), with zeros for missing values.
      zero_embedding: (1, d), the scaled vector of zeros, if that stands for "no data".
      zero_embedding_mask: (n,) bool, without padding: the nodes that have that embedding.
      known_indices: the known nodes in sampling order. It is empty until the default method shuffles them.
    """

    embeddings: Array | LazyRows
    attributes: MaskedMatrix
    counts: ObservationCounts
    zero_embedding: Array | None
    zero_embedding_mask: np.ndarray
    labels: tuple[Labels, ...]
    output_space: OutputSpace
    known_indices: np.ndarray = np.zeros(0, np.intp)


class NodeDiagnostics(NamedTuple):
    """What is known of the reliability of each node's estimates.

    Attributes:
      estimates: (n, m), predicted without the node's own attributes.
      features: (n, ·), the inputs of the error model.
      support: (n,), the density of known nodes around it; 1 is average.
      familiarity: (n, m) or (n, 1), from 0 to 1: how far it is within the validation set's distribution.
      log_distances: (n, 2), to the nearest known nodes and to the center.
      familiarity_limit: (n,), below 1 for a new node that is an outlier, or is in a batch from another space.
        It lowers the trust in the node's values, and changes none of them.
    """

    estimates: Array
    features: Array
    support: Array
    familiarity: Array
    log_distances: Array
    familiarity_limit: Array


class MethodOutput(NamedTuple):
    """A method's output for some nodes.

    Attributes:
      completed: (n, m).
      residual_variance_ratio: (n, m), or (n, 1) for whole rows: the fraction of each value's squared error
        that is left once its row's observed values are used.
      fused: None for a plain concatenation.
      diagnostics: None without validation.
      rankings: one for each of the dataset's `labels`, if the method classifies.
    """

    completed: Array
    residual_variance_ratio: Array
    fused: Array | None = None
    diagnostics: NodeDiagnostics | None = None
    rankings: tuple[TopKClasses, ...] = ()


class ImputedAttributes(NamedTuple):
    """(n, m) completed attributes, and the `estimates` that were predicted without each node's own."""

    values: Array
    estimates: Array

    @classmethod
    def from_output(cls, output: MethodOutput) -> Self:
        assert output.diagnostics is not None
        return cls(output.completed, output.diagnostics.estimates)


class Predictor(Protocol):
    """A fitted method, as a pytree. A new node has edges to fitted nodes, and changes none of them."""

    def predict(
        self, backend: Backend, embeddings: Array, attributes: MaskedMatrix, self_indices: Array
    ) -> MethodOutput:
        """Completes and fuses host rows. A row whose `self_indices` entry is not −1 is that fitted node."""

    def find_influences(self, backend: Backend, embeddings: Array) -> WeightedEdges:
        """Returns the known nodes that each prediction averages. A node may occur more than once."""

    def get_embeddings(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        """Returns the scaled embeddings of some fitted nodes, on the host."""

    def get_attributes(self, backend: Backend, node_indices: np.ndarray) -> np.ndarray:
        """Returns the completed, scaled attributes of some fitted nodes, on the host."""

    def get_known_indices(self, backend: Backend) -> np.ndarray:
        """Returns the indices of the fitted nodes that had any observed attribute."""


class MethodFit(NamedTuple):
    """The result of fitting a method.

    Attributes:
      recall: that of its searches, or None if they were exact.
      representatives: (n,) without padding. For each known node, one of its copies, or else itself, whose
        estimates were predicted without any of them. None if the method does not look for copies.
    """

    predictor: Predictor
    output: MethodOutput
    validation: ValidationSet | None
    recall: float | None
    history: np.ndarray | None = None
    fusion: FusionReport | None = None
    representatives: np.ndarray | None = None
