"""Stage 1: an optional PCA projection of the embeddings, and then their normalization.

Both are chosen by validation on the known nodes. Later stages work on the projection, until the fusion adds
the remaining dimensions back.
"""

import dataclasses
import operator
from typing import Annotated, NamedTuple

import numpy as np

from points_jax.config import Config
from points_jax.method import Dataset
from points_jax.runtime import threads
from points_jax.runtime.arrays import Array, LazyRows, RowSharded, get_namespace, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca, procrustes
from points_jax.stats.knn_regression import compute_explained_squares, predict_knn
from points_jax.stats.masked_matrix import MaskedMatrix

MIN_PROJECTED_NODE_COUNT = 1 << 14  # fewer nodes are fast at any width
_MIN_PROJECTED_KNOWN_COUNT = 200
_PROJECTION_WIDTHS = (128, 192, 256, 384, 512, 768)  # of which those up to half the input width are tried
_PCA_SAMPLE_SIZE, _PROBE_TRAINING_SIZE, _PROBE_TEST_SIZE = 8192, 8192, 2048
_PROBE_L2_PENALTIES = (0.1, 1.0, 10.0)  # in rows' worth of variance, for each dimension
_MIN_VARIANCE_FRACTION = 0.5
_MIN_VARIANCE_FRACTION_FOR_MANY_CLASSES = 0.95  # the probe cannot score classes that have no column
_MAX_R2_LOSS, _MAX_COLUMN_R2_LOSS = 0.005, 0.02
_STANDARD_ERROR_COUNT = 3.0  # of a column's loss, which are attributed to chance
_NORM_SAMPLE_SIZE, _NORM_QUERY_COUNT = 3072, 768
_CLIP_RADIUS = 6.0  # in root-mean-square norms


class NodeBatch(NamedTuple):
    """Preprocessed nodes. Searches use `points`; all else clips large norms, to limit outliers.

    Attributes:
      self_indices: (n,), each one's index among the fitted nodes, or −1.
      points: (n, r), projected, and of unit norm if that was chosen.
      norms: (n, 1), before any normalization.
      point_scale, embedding_scale: (n, 1), the factors that give `clipped_points` and `clipped_embeddings`.
      is_zero_embedding: (n,), whether the embedding stands for "no data".
    """

    self_indices: Array
    points: Array
    norms: Array
    point_scale: Array
    embedding_scale: Array
    is_zero_embedding: Array

    @property
    def clipped_points(self) -> Array:
        return self.points * self.point_scale

    @property
    def clipped_embeddings(self) -> Array:
        """Like `clipped_points`, but with their norms even where `points` have unit norm."""
        return self.points * self.embedding_scale


@pytree
class Projection:
    """A PCA projection. All fields are None where every dimension is kept.

    Attributes:
      axes: (d, r).
      full_embeddings: (n, d), the fitted nodes' embeddings before the projection.
      zero_embedding, projected_zero: the embedding that stands for "no data", and exactly what it maps to.
    """

    axes: Annotated[Array | None, StoredAs("axes", flag="used")] = None
    full_embeddings: Annotated[
        RowSharded[Array | LazyRows] | None, StoredAs("/sources/embeddings/whole", flag="used")
    ] = None
    zero_embedding: Annotated[Array | None, StoredAs("blank", flag="has_blanks")] = None
    projected_zero: Annotated[Array | None, StoredAs("/sources/embeddings/blank", flag="has_blanks")] = None


@pytree
class Normalization:
    """Whether points are scaled to unit norm, and how large norms are clipped.

    Attributes:
      zero_embedding: the projected embedding that stands for "no data", if any does.
      divisors: (n, 1), what the fitted nodes' points were divided by.
      clip_radius: past which norms grow only logarithmically; None for no clipping.
    """

    zero_embedding: Annotated[Array | None, StoredAs("blank", flag="has_blanks")]
    use_unit_norm: Annotated[bool, StoredAs("directions")]
    divisors: Annotated[RowSharded[Array] | None, StoredAs("divisors")] = None
    clip_radius: Annotated[float | None, StoredAs("radius")] = static_field(_CLIP_RADIUS)


class PreprocessingParams(NamedTuple):
    projection: Annotated[Projection, StoredAs("/projection")]
    normalization: Annotated[Normalization, StoredAs("/sources/embeddings")]


class NormChoice(NamedTuple):
    """The better normalization, and the fraction of the attributes' variance that k-NN then leaves."""

    knn_error: float
    use_unit_norm: bool


def fit_preprocessing(
    backend: Backend, data: Dataset, config: Config
) -> tuple[PreprocessingParams, NodeBatch, float]:
    """Chooses the projection and the normalization, and applies them to all nodes.

    Without a projection, the points overwrite `data.embeddings` if that is a NumPy array.

    Returns:
      The parameters, the nodes, and the `knn_error` of the `NormChoice`.
    """
    axes, zero = _select_axes(backend, data, config.seed), data.zero_embedding
    projection = Projection()
    if axes is not None:
        projection = Projection(axes, None, zero, None if zero is None else zero @ axes)
        zero = projection.projected_zero
    sample_indices = data.known_indices[:_NORM_SAMPLE_SIZE]
    sample, attributes = backend.gather_to_host((data.embeddings, data.attributes), sample_indices)
    choice = select_normalization(_project_embeddings(np.asarray(sample), projection), attributes)
    params = PreprocessingParams(projection, Normalization(zero, choice.use_unit_norm))
    points, nodes, divisors, uploaded = backend.map_elementwise(
        _preprocess_fitted_nodes,
        data.embeddings,
        np.arange(len(data.embeddings), dtype=np.int32),
        params=params,
        # A lazy array has to be materialized on a device, where the fusion reads it.
        keep_input=axes is not None and not backend.is_host,
        reuse=data.embeddings if axes is None and isinstance(data.embeddings, np.ndarray) else None,
    )
    if axes is not None:
        full_embeddings = RowSharded(data.embeddings if uploaded is None else uploaded)
        projection = dataclasses.replace(projection, full_embeddings=full_embeddings)
    normalization = dataclasses.replace(params.normalization, divisors=RowSharded(divisors))
    return PreprocessingParams(projection, normalization), nodes._replace(points=points), choice.knn_error


def apply_preprocessing(params: PreprocessingParams, embeddings: Array, self_indices: Array) -> NodeBatch:
    """Projects and normalizes (n, d) scaled `embeddings`."""
    xp, normalization = get_namespace(embeddings), params.normalization
    embeddings = _project_embeddings(embeddings, params.projection)
    norms = xp.sqrt(xp.einsum("ij,ij->i", embeddings, embeddings))[:, None] + np.float32(1e-20)
    clipped_norms, zero = norms, normalization.zero_embedding
    if (radius := normalization.clip_radius) is not None:
        clipped_norms = xp.minimum(norms, radius) + xp.log1p(2 * xp.maximum(norms - radius, 0)) / 2
    return NodeBatch(
        self_indices=self_indices,
        points=embeddings / _compute_divisors(norms, normalization),
        norms=norms,
        point_scale=xp.where(normalization.use_unit_norm, 1, clipped_norms / norms),
        embedding_scale=xp.where(normalization.use_unit_norm, clipped_norms, clipped_norms / norms),
        is_zero_embedding=xp.zeros(len(norms), bool) if zero is None else _is_close_to(embeddings, zero),
    )


def select_normalization(embeddings: np.ndarray, attributes: MaskedMatrix) -> NormChoice:
    """Compares k-NN regression with and without unit norms, on known nodes' (n, d) and (n, m) rows."""
    if len(embeddings) < 3:
        return NormChoice(1.0, use_unit_norm=False)
    targets, mask = (np.asarray(part[:_NORM_QUERY_COUNT]) for part in attributes)
    total_squares = float(np.square(targets).sum()) + 1e-30

    def score_choice(use_unit_norm: bool) -> NormChoice:
        params = PreprocessingParams(Projection(), Normalization(None, use_unit_norm))
        points = apply_preprocessing(params, embeddings, np.arange(len(embeddings))).clipped_points
        predictions = mask * predict_knn(points[:_NORM_QUERY_COUNT], points, attributes, exclude_self=True)
        return NormChoice(1 - compute_explained_squares(predictions, targets) / total_squares, use_unit_norm)

    return min(score_choice(False), score_choice(True))


def _preprocess_fitted_nodes(
    embeddings: Array, self_indices: Array, params: PreprocessingParams, keep_input: bool
) -> tuple[Array, NodeBatch, Array, Array | None]:
    """Returns the points first and apart from the rest, so that they can overwrite the embeddings."""
    nodes = apply_preprocessing(params, embeddings, self_indices)
    divisors = _compute_divisors(nodes.norms, params.normalization)
    other_fields = nodes._replace(points=nodes.points[:, :0])
    return nodes.points, other_fields, divisors, embeddings if keep_input else None


def _compute_divisors(norms: Array, normalization: Normalization) -> Array:
    return get_namespace(norms).where(normalization.use_unit_norm, norms, 1)


def _is_close_to(embeddings: Array, target: Array) -> Array:
    """Compares each row with `target`, to within the rounding of their scaling."""
    xp = get_namespace(embeddings)
    return xp.all(xp.abs(embeddings - target) <= 1e-6 * xp.abs(target), axis=1)


def _project_embeddings[A: Array](embeddings: A, projection: Projection) -> A | Array:
    if projection.axes is None:
        return embeddings
    points = embeddings @ projection.axes
    if projection.zero_embedding is None:
        return points
    is_zero = _is_close_to(embeddings, projection.zero_embedding)
    return get_namespace(points).where(is_zero[:, None], projection.projected_zero, points)


def _select_axes(backend: Backend, data: Dataset, seed: int) -> np.ndarray | None:
    """Returns the fewest principal axes on which the probe predicts as well as on all dimensions, or None."""
    node_count, proportions = data.counts.node_count, data.output_space.proportions
    widths = [width for width in _PROJECTION_WIDTHS if 2 * width <= data.embeddings.shape[1]]
    is_small = node_count < MIN_PROJECTED_NODE_COUNT or len(data.known_indices) < _MIN_PROJECTED_KNOWN_COUNT
    has_mixed_units = not np.allclose(proportions[proportions > 0], 1)
    if is_small or not widths or has_mixed_units:
        return None
    sample_indices = np.random.default_rng(seed).permutation(node_count)[:_PCA_SAMPLE_SIZE]
    sample = np.asarray(backend.gather_to_host(data.embeddings, sample_indices))
    probe_indices = data.known_indices[: _PROBE_TEST_SIZE + _PROBE_TRAINING_SIZE]
    points, attributes = backend.gather_to_host((data.embeddings, data.attributes), probe_indices)
    points = procrustes.clip_outlier_norms(np.asarray(points))
    jobs = (lambda: _fit_axes(sample, widths[-1]), lambda: _compute_probe_errors(points, attributes))
    (variance_fractions, axes), full_errors = threads.thread_map(operator.call, jobs)
    is_scored = all(labels.one_hot for labels in data.labels)
    min_fraction = _MIN_VARIANCE_FRACTION if is_scored else _MIN_VARIANCE_FRACTION_FOR_MANY_CLASSES
    variances = np.square(attributes.values).mean(0) + 1e-12
    for width in (width for width in widths if variance_fractions[width - 1] >= min_fraction):
        losses = _compute_probe_errors(points @ axes[:, :width], attributes) - full_errors
        significant_losses = losses.mean(0) - _STANDARD_ERROR_COUNT * losses.std(0) / len(losses) ** 0.5
        r2_loss = losses.mean(0).sum() / variances.sum()
        if r2_loss <= _MAX_R2_LOSS and (significant_losses <= _MAX_COLUMN_R2_LOSS * variances).all():
            return np.ascontiguousarray(axes[:, :width])
    return None


def _fit_axes(sample: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cumulative fractions of the variance that the leading axes explain, and those axes."""
    sample = procrustes.clip_outlier_norms(sample)
    variances, axes = pca.fit_pca(sample, count)
    return np.cumsum(variances) / (np.vecdot(sample, sample).mean() + 1e-12), axes


def _compute_probe_errors(points: np.ndarray, attributes: MaskedMatrix) -> np.ndarray:
    """Returns the first rows' squared errors under the best blend of k-NN and ridge, fitted on the rest."""
    test_count = min(_PROBE_TEST_SIZE, len(points) // 4)
    (test_points, training_points), (test_values, values), (test_mask, mask) = (
        np.split(np.asarray(x), [test_count]) for x in (points, *attributes)
    )
    knn = predict_knn(test_points, training_points, MaskedMatrix(values, mask), exclude_self=False)
    gram, rhs = training_points.T @ training_points, training_points.T @ values / mask.mean(0).clip(1e-6)
    identity = np.eye(len(gram), dtype=np.float32)
    ridges = (test_points @ np.linalg.solve(gram + l2 * identity, rhs) for l2 in _PROBE_L2_PENALTIES)
    ridge = min(ridges, key=lambda prediction: np.square((test_values - prediction) * test_mask).sum())
    residuals, differences = (test_values - knn) * test_mask, (ridge - knn) * test_mask
    ridge_weights = np.clip((residuals * differences).sum(0) / (np.square(differences).sum(0) + 1e-30), 0, 1)
    return np.square(residuals - ridge_weights * differences)
