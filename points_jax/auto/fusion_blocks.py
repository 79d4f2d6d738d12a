"""The five blocks that the fused vectors are a sum of: their scaling, and their projection to the output."""

import functools
from typing import Annotated, NamedTuple, Self

import numpy as np

from points_jax.auto.joint_graph import AttributeComponents
from points_jax.method import OutputSpace
from points_jax.runtime.arrays import Array
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca, procrustes

MAX_SMOOTHING = 0.75  # the unsmoothed embeddings always keep a part
# Among the attribute blocks. Results hardly depend on them.
_ATTRIBUTE_WEIGHT, _POOLED_WEIGHT, _PREDICTED_WEIGHT = 1.0, 0.6, 0.35
# The fractions of `MAX_SMOOTHING` over which restoring variances is phased out.
_RESTORATION_RANGE = (0.75, 1.0)
_WHITENING_EXPONENT = 0.4
_WHITENING_FLOOR = 0.1  # the fraction of the mean variance below which whitening stops
_MIN_VARIANCE = 1e-5
_SCALE_SAMPLE_SIZE = 2048


class Blocks[T](NamedTuple):
    """One value for each block.

    Attributes:
      plain, smoothed: the embeddings as they are, and after steps on their own graph and on the joint graph.
      attributes: the node's completed attributes.
      pooled: the attributes after steps on the embeddings' graph, the joint graph, and the first again.
      predicted: the attributes as predicted without the node's own.
    """

    plain: Annotated[T, StoredAs("embeddings")]
    smoothed: Annotated[T, StoredAs("smoothed_embeddings")]
    attributes: Annotated[T, StoredAs("attributes")]
    pooled: Annotated[T, StoredAs("pooled_attributes")]
    predicted: Annotated[T, StoredAs("predicted_attributes")]


class BlockScaler(NamedTuple):
    """Centers a block, and divides each row by √(unit_norm_weight · its squared norm + floor).

    `projection` then maps it to the fused columns.
    """

    center: Annotated[Array, StoredAs("centre")]
    unit_norm_weight: Annotated[Array, StoredAs("stiffness")]
    floor: Annotated[Array, StoredAs("floor")]
    projection: Annotated[Array, StoredAs("projection")]

    @classmethod
    def fit(cls, block: np.ndarray, unit_norm_weight: float) -> Self:
        """Scales to a total variance of about 1. The projection is left empty."""
        floor = (1.001 - unit_norm_weight) * block.var(0).sum() + 1e-12
        weight = np.asarray(unit_norm_weight, np.float32)
        return cls(block.mean(0), weight, np.asarray(floor, np.float32), block[:0])

    def transform(self, block: Array) -> Array:
        centered = block - self.center[None]
        squared_norms = (centered * centered).sum(1, keepdims=True)
        return centered / (self.unit_norm_weight * squared_norms + self.floor) ** 0.5


class FusionWeights(NamedTuple):
    """`smoothing` is from 0 to 1. `attribute_weight` is the attributes' std divided by the embeddings'."""

    smoothing: float
    attribute_weight: float


class Spectra(NamedTuple):
    """The principal axes of both inputs, and the normalized effective rank of the attributes."""

    embeddings: pca.PrincipalAxes
    attributes: AttributeComponents
    attribute_rank: float

    @property
    def unit_norm_weights(self) -> Blocks[float]:
        """Smoothing shortens rows unevenly. Unit norms correct that, but would destroy a few coordinates."""
        embedding_rank = pca.compute_normalized_rank(self.embeddings.variances)
        return Blocks(
            plain=0.0, smoothed=embedding_rank, attributes=0.0, pooled=0.0, predicted=self.attribute_rank
        )


def project_blocks(scalers: Blocks[BlockScaler], blocks: Blocks[Array]) -> Array:
    """Returns the sum of the scaled and projected `blocks`."""
    pairs = zip(scalers, blocks, strict=True)
    first, *others = (scaler.transform(block) @ scaler.projection for scaler, block in pairs)
    return sum(others, first)


def replace_projections(scalers: Blocks[BlockScaler], projections: Blocks[np.ndarray]) -> Blocks[BlockScaler]:
    pairs = zip(scalers, projections, strict=True)
    return Blocks(*(scaler._replace(projection=matrix.astype(np.float32)) for scaler, matrix in pairs))


def make_placeholder_scalers(
    dimension_count: int, components: AttributeComponents, output_width: int
) -> Blocks[BlockScaler]:
    """Returns scalers of the final shapes, with which samples can run the final program before the fit."""
    weighted_count, leading_count = components.weighted.shape[1], components.leading.shape[1]
    widths = dimension_count, dimension_count, weighted_count, leading_count, leading_count
    one, zeros = np.ones((), np.float32), functools.partial(np.zeros, dtype=np.float32)
    return Blocks(*(BlockScaler(zeros(width), one, one, zeros((width, output_width))) for width in widths))


def fit_block_scalers(
    sample: Blocks[np.ndarray], weights: FusionWeights, strength: float, space: OutputSpace, spectra: Spectra
) -> Blocks[BlockScaler]:
    """Lays out the fused columns: one for each embedding dimension, and then the attribute components."""
    scalers = Blocks(*map(BlockScaler.fit, sample, spectra.unit_norm_weights))
    plain, smoothed, attributes, pooled, predicted = map(BlockScaler.transform, scalers, sample)

    # As `strength` falls to 0, the user's own origin and proportions return.
    restored_fraction, leading_count = max(1 - strength, 0), pooled.shape[1]
    center = scalers.plain.center + np.float32(restored_fraction) * (space.origin - scalers.plain.center)
    scalers = scalers._replace(plain=scalers.plain._replace(center=center))
    embeddings = (1 - weights.smoothing) * plain + weights.smoothing * smoothed
    sharpening = _fit_sharpening(plain, embeddings, weights.smoothing, spectra)
    embedding_map = (sharpening * space.proportions**restored_fraction).astype(np.float32)
    embedding_map = embedding_map / _compute_total_std(embeddings[:_SCALE_SAMPLE_SIZE] @ embedding_map)
    embedding_map = np.pad(embedding_map, [(0, 0), (0, attributes.shape[1])])

    mixed = _ATTRIBUTE_WEIGHT * attributes
    mixed[:, :leading_count] += _POOLED_WEIGHT * pooled + _PREDICTED_WEIGHT * predicted
    loadings = np.asarray(spectra.attributes.weighted) * attributes.std(0)
    attribute_map = procrustes.compute_canonical_rotation(loadings, space.keys)
    attribute_map *= weights.attribute_weight / _compute_total_std(mixed)
    attribute_map = np.pad(attribute_map, [(0, 0), (plain.shape[1], 0)])
    projections = Blocks(
        plain=(1 - weights.smoothing) * embedding_map,
        smoothed=weights.smoothing * embedding_map,
        attributes=_ATTRIBUTE_WEIGHT * attribute_map,
        pooled=_POOLED_WEIGHT * attribute_map[:leading_count],
        predicted=_PREDICTED_WEIGHT * attribute_map[:leading_count],
    )
    return replace_projections(scalers, projections)


def _fit_sharpening(plain: Array, mixed: Array, smoothing: float, spectra: Spectra) -> np.ndarray:
    """Fits a linear map of the `mixed` embeddings that restores the detail that smoothing shrinks.

    Each principal axis regains its variance, unless validation chose the maximum smoothing: then the detail
    is noise. Weak axes, which have lost some of their noise, are partly whitened as well.
    """
    axes = spectra.embeddings.axes

    def compute_variances(block: Array) -> np.ndarray:
        """Returns those along each axis, and then that of all other directions together."""
        along_axes = (block @ axes).var(0)
        return np.append(along_axes, abs(block.var(0).sum() - along_axes.sum())) + _MIN_VARIANCE

    before = compute_variances(plain)
    restoration = np.interp(smoothing / MAX_SMOOTHING, _RESTORATION_RANGE, (1, 0))
    floored = np.append(before[:-1], before[-2]) + _WHITENING_FLOOR * before[:-1].mean()
    whitening = floored ** (-_WHITENING_EXPONENT * smoothing * spectra.unit_norm_weights.smoothed)
    factors = (before / compute_variances(mixed)) ** (restoration / 2) * whitening
    return axes * (factors[:-1] - factors[-1]) @ axes.T + factors[-1] * np.eye(len(axes))


def _compute_total_std(block: Array) -> float:
    return float(np.sqrt(block.var(0).sum() + 1e-12))
