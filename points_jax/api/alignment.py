"""Maps embeddings from another training run to a model's space, through the nodes that both runs have."""

import abc
import dataclasses

import jax
import numpy as np

from points_jax.api.conversion import is_zero_missing
from points_jax.api.model import Model, Result, get_scaled_embeddings, predict_as_unknown, predict_nodes
from points_jax.api.validation import Matrix, parse_embeddings, to_matrix, validate_finite
from points_jax.errors import InputError, format_option
from points_jax.multi_source.blending import ErrorScale
from points_jax.multi_source.sources import DEFAULT_SOURCE_NAME, EmbeddingSource, EmbeddingSources
from points_jax.runtime.arrays import Array
from points_jax.runtime.host import map_on_host
from points_jax.stats.procrustes import compute_huber_weights
from points_jax.stats.scaling import Scaling, compute_column_statistics
from points_jax.stats.transfer import Transfer, fit_transfer

MIN_SHARED_COUNT = 50  # shared nodes
_TRAINING_SAMPLE_SIZE = 1 << 14
_VALIDATION_SAMPLE_SIZE = 2048
_MIN_R2 = 0.3
_MIN_AGREEMENT = 0.7
_SUFFICIENT_NODES_PER_DIMENSION = 8  # more would not improve a poor fit
_VARIANCE_OFFSET = 0.02  # of the attributes' variance, so that nearly constant estimates count as agreeing
_MAX_SQUARED_DRIFT = 0.1  # relative to the mean squared distance from the center; a rotation gives about 2


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class AlignedModel(abc.ABC):
    """A `model` behind a map from another run's embeddings to its own. The scores are on held-out nodes.

    Attributes:
      shrinkage: the slope of the original estimates on the mapped ones, which multiplies familiarity.
      excess_error: (m,), the mean squared difference between those, in the model's scaled units.
    """

    model: Model
    shrinkage: float
    excess_error: np.ndarray

    @abc.abstractmethod
    def transform_source(self, name: str, points: Array) -> Array:
        """Maps the (n, d) `points` of the source `name` to the model's space."""

    @property
    def error_factors(self) -> np.ndarray:
        """(m,), the factor by which the alignment increases each column's error."""
        report = self.model.report
        mse = np.inf if report is None else report.mean_squared_errors + 1e-12
        return np.sqrt(1 + self.excess_error / mse)

    def predict(self, embeddings: Matrix, attributes: Matrix | None = None) -> Result:
        """Like `Model.predict`, with the alignment's own error added to `expected_error`."""
        sources = parse_embeddings(embeddings)
        by_name = {
            name: EmbeddingSource(self.transform_source(name, points), indices)
            for name, (points, indices) in sources.by_name.items()
        }
        sources = EmbeddingSources(by_name, sources.node_count)
        result = predict_nodes(self.model, sources, attributes, as_jax=isinstance(embeddings, jax.Array))
        zeros = np.zeros(sources.node_count, int)
        factors, *indices = result.error_scale or (np.ones((1, 1)), zeros, zeros)
        result = dataclasses.replace(result, error_scale=ErrorScale(factors * self.error_factors, *indices))
        if result.expected_error is None or result.familiarity is None or result.node_familiarity is None:
            return result
        excess = self.excess_error * np.square(self.model.attribute_scaling.scale)
        errors = result.expected_error + ~np.asarray(result.observed) @ excess
        familiarity, by_node = (x * self.shrinkage for x in (result.familiarity, result.node_familiarity))
        return dataclasses.replace(
            result, expected_error=errors, familiarity=familiarity, node_familiarity=by_node
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Alignment(AlignedModel):
    """The alignment of one source.

    Attributes:
      zero_is_missing: whether an all-zero row means a missing embedding, and so stays zero.
      shared_count: the number of nodes that both runs have.
      r2: of the model's embeddings, as the map predicts them.
      agreement: the concordance correlation of the estimates from the mapped and the original embeddings.
    """

    scaling: Scaling
    regression: Transfer
    zero_is_missing: bool
    shared_count: int
    r2: float
    agreement: float

    def transform(self, embeddings: Matrix) -> np.ndarray:
        """Maps the other run's (n, d) `embeddings` to the model's space."""
        points = validate_finite(to_matrix(embeddings, "embeddings"), "embeddings")
        return np.asarray(self.transform_source(DEFAULT_SOURCE_NAME, points))

    def transform_source(self, name: str, points: Array) -> Array:
        if (width := points.shape[1]) != self.scaling.width:
            raise InputError(f"The alignment takes {self.scaling.width} dimensions, but these have {width}.")
        return map_on_host(self._transform_rows, points)

    def _transform_rows(self, points: Array) -> Array:
        scaled = self.regression(self.scaling.transform(points))
        mapped = self.model.embedding_scaling.inverse_transform(scaled, np.float64)
        return mapped * points.any(1, keepdims=True) if self.zero_is_missing else mapped

    def __repr__(self) -> str:
        return (
            f"These embeddings are from another run, and were aligned through {self.shared_count:,} shared "
            f"nodes. On held-out ones, R² is {self.r2:.2f} and estimates correlate at "
            f"{self.agreement:.2f} with those from the model's own. "
            f"Intervals are up to {self.error_factors.max() - 1:.0%} wider."
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class MultiSourceAlignment(AlignedModel):
    """The alignments of `each` retrained source, by name. The worst of them determines the errors."""

    each: dict[str, Alignment]

    def transform_source(self, name: str, points: Array) -> Array:
        return self.each[name].transform_source(name, points) if name in self.each else points

    def __repr__(self) -> str:
        return " ".join(f"Source {name!r}: {alignment}" for name, alignment in self.each.items())


def align(model: Model, embeddings: Matrix, nodes: Matrix | None = None) -> AlignedModel:
    """Aligns a retrained embedder's output, of any width, with a model. Then call the result's `predict`.

    Args:
      model: a fitted model.
      embeddings: (l, d), the new run's vectors for some of the model's nodes; with several sources, a
        mapping of those that were retrained.
      nodes: (l,), their indices among the fitted nodes; by default, the first l.

    Raises:
      InputError: if the nodes are too few, or the fit is poor. The message says how many are needed.
    """
    sources = parse_embeddings(embeddings)
    count = sources.node_count
    nodes = np.arange(count) if nodes is None else np.asarray(nodes)
    if nodes.shape != (count,) or nodes.dtype.kind not in "iu" or len(np.unique(nodes)) < count:
        raise InputError(f"`nodes` must be {count:,} different indices, one for each row of `embeddings`.")
    if not 0 <= nodes.min() <= nodes.max() < model.node_count:
        raise InputError(f"`nodes` must be among the model's own nodes, 0 to {model.node_count - 1:,}.")
    alignments = {}
    for name, source_model in model.get_source_models(list(sources.by_name)).items():
        points, indices = sources.by_name[name]
        shared = select_embedded_pairs(source_model, nodes[indices], np.arange(len(indices)))
        alignments[name] = fit_alignment(source_model, points, *shared)
    return combine_alignments(model, alignments)


def combine_alignments(model: Model, alignments: dict[str, Alignment]) -> AlignedModel:
    """Returns the alignment of `model`, given the `alignments` of its source models by name."""
    if not model.source_names:
        return next(iter(alignments.values()))
    shrinkage = min(alignment.shrinkage for alignment in alignments.values())
    excess_error = np.max([alignment.excess_error for alignment in alignments.values()], 0)
    return MultiSourceAlignment(model, shrinkage, excess_error, alignments)


def select_embedded_pairs(
    model: Model, old_indices: np.ndarray, new_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Drops the pairs of indices whose old node had no embedding in `model`, or whose new index is −1."""
    mask = (model.row_indices[old_indices] >= 0) & (new_indices >= 0)
    return old_indices[mask], new_indices[mask]


def has_embedding_drift(
    model: Model, embeddings: Array, old_indices: np.ndarray, new_indices: np.ndarray
) -> bool:
    """Tests whether `embeddings[new_indices]` are from another run than the model's nodes `old_indices`."""
    if embeddings.shape[1] != model.embedding_scaling.width:
        return True
    if not len(new_indices):
        return False
    step = 1 + len(new_indices) // _VALIDATION_SAMPLE_SIZE
    drift = model.embedding_scaling.transform(np.asarray(embeddings[new_indices[::step]]))
    drift -= get_scaled_embeddings(model, old_indices[::step])
    return bool(np.median(np.square(drift, dtype=np.float64).sum(1)) > _MAX_SQUARED_DRIFT)


def fit_alignment(
    model: Model, embeddings: Array, old_indices: np.ndarray, new_indices: np.ndarray
) -> Alignment:
    """Fits the alignment of one source.

    Args:
      model: a single-source model.
      embeddings: (n, d), from the other run.
      old_indices, new_indices: (l,), the shared nodes, among the fitted ones and among `embeddings`.

    Raises:
      InputError: if l is too small, or the fit is poor.
    """
    count, width = len(new_indices), embeddings.shape[1]
    if count < MIN_SHARED_COUNT:
        raise _make_alignment_error(f"they share only {count:,} nodes with it", count, width)
    sample = np.argsort(old_indices)[np.random.default_rng(0).permutation(count)[:_TRAINING_SAMPLE_SIZE]]
    old_indices, points = old_indices[sample], np.asarray(embeddings[new_indices[sample]])
    targets, zero_is_missing = get_scaled_embeddings(model, old_indices), is_zero_missing(points)
    inlier_mask = points.any(1) | (not zero_is_missing)
    inlier_mask &= (compute_huber_weights(points) == 1) & (compute_huber_weights(targets) == 1)
    if inlier_mask.sum() >= MIN_SHARED_COUNT:
        old_indices, points, targets = (array[inlier_mask] for array in (old_indices, points, targets))
    scaling = compute_column_statistics(points, cosine=model.embedding_scaling.cosine).to_scaling()
    regression, held_out = fit_transfer(np.asarray(scaling.transform(points)), targets)
    r2 = float(1 - np.square(held_out - targets).mean(0).sum() / (targets.var(0).sum() + 1e-12))
    if not r2 >= _MIN_R2:
        cause = f"on the {count:,} shared nodes they predict its embeddings poorly (R² {r2:.2f})"
        raise _make_alignment_error(cause, count, width)
    head = slice(_VALIDATION_SAMPLE_SIZE)
    original = predict_as_unknown(model, old_indices[head], targets[head])
    mapped = predict_as_unknown(model, old_indices[head], held_out[head])
    excess_error = np.square(mapped - original).mean(0)
    variance = original.var(0).sum() + mapped.var(0).sum() + _VARIANCE_OFFSET
    agreement = float(1 - excess_error.sum() / variance)
    if not agreement >= _MIN_AGREEMENT:
        cause = f"on the {count:,} shared nodes they give different estimates (correlation {agreement:.2f})"
        raise _make_alignment_error(cause, count, width)
    shrinkage = float(np.clip((np.vdot(original, mapped) + 1e-12) / (np.vdot(mapped, mapped) + 1e-12), 0, 1))
    return Alignment(
        model, shrinkage, excess_error, scaling, regression, zero_is_missing, count, r2, agreement
    )


def _make_alignment_error(cause: str, shared_count: int, width: int) -> InputError:
    """Builds an error that says how many shared nodes are needed, if more would help."""
    nodes_per_dimension = 2 if shared_count < 2 * width else _SUFFICIENT_NODES_PER_DIMENSION
    remedy = "More shared nodes would not help. Fit"
    if shared_count < (needed := max(MIN_SHARED_COUNT, nodes_per_dimension * width)):
        nodes = f"about {needed:,} of the fitted nodes (at least {MIN_SHARED_COUNT})"
        remedy = f"Include the new embeddings of {nodes}, or fit"
    return InputError(
        f"These embeddings are not in the model's space, and cannot be aligned with it: {cause}. {remedy} "
        f"again on them with {format_option('previous')}. If the shared ids are other nodes, rename them."
    )
