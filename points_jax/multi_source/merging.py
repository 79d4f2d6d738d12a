"""Merges the sources into one embedding: weighted principal components, with missing sources imputed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from points_jax.diagnostics.covariate_shift import MIN_SAMPLE_SIZE
from points_jax.multi_source.sources import EmbeddingSource, invert_indices
from points_jax.runtime import arrays
from points_jax.runtime.host import map_on_host
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca, procrustes, ridge
from points_jax.stats.scaling import Scaling

_SAMPLE_SIZE = 4096
_LEADING_COUNT = 64  # components through which one source predicts another
_MIN_WIDTH_LIMIT = 256  # the merged width is limited to this, or to that of the widest useful source
_MIN_CROSS_R2 = 0.02  # on another source's components; below it a source counts as noise
_MIN_RELATIVE_WEIGHT = 0.25  # of a source that is not noise, relative to the best
_RESIDUAL_FREQUENCY = 20.0  # nodes further apart than about its inverse get uncorrelated residuals


class CrossSourceRegressions(NamedTuple):
    """Ridge regressions between the k leading components of s sources, indexed by (input, target).

    Attributes:
      weights: (s, s, k + 1, k), with the intercept last.
      component_r2: (s, s, k), the held-out R² of each component.
      total_r2: (s, s), the R² of all the components, or 0 if it is not significant.
    """

    weights: Annotated[np.ndarray, StoredAs("weights")]
    component_r2: Annotated[np.ndarray, StoredAs("explained")]
    total_r2: Annotated[np.ndarray, StoredAs("strengths")]


class SourceProjection(NamedTuple):
    """One source's block of the merged columns: `len(variances)` components, multiplied by `weight`.

    `axes` has at least `_LEADING_COUNT` columns.
    """

    scaling: Annotated[Scaling, StoredAs("scaling")]
    axes: Annotated[np.ndarray, StoredAs("axes")]
    variances: Annotated[np.ndarray, StoredAs("variances")]
    weight: Annotated[float, StoredAs("weight")]

    def transform(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(self.scaling.transform(points) @ self.axes)


class Merger(NamedTuple):
    """`fourier_features` holds the frequencies of the imputed residuals, and then a row of their phases."""

    projections: Annotated[tuple[SourceProjection, ...], StoredAs("blocks")]
    regressions: Annotated[CrossSourceRegressions, StoredAs("bridges")]
    fourier_features: Annotated[np.ndarray, StoredAs("waves")]

    @property
    def variance_fractions(self) -> np.ndarray:
        """(s,), each source's fraction of the merged variance."""
        variances = np.array([block.weight**2 * block.variances.sum() for block in self.projections])
        return variances / (variances.sum() or 1)

    def transform(self, sources: Mapping[int, EmbeddingSource], node_count: int) -> np.ndarray:
        """Returns the (node_count, width) merged embeddings. Every node must be in one of the `sources`."""
        widths = [len(projection.variances) for projection in self.projections]
        merged = arrays.allocate_zeros((node_count, sum(widths)))
        blocks = np.split(merged, np.cumsum(widths)[:-1], axis=1)
        present_mask = np.zeros((node_count, len(widths)), bool)
        leading = np.zeros((node_count, len(widths), _LEADING_COUNT), np.float32)
        for index, (points, node_indices) in sources.items():
            scores = map_on_host(self.projections[index].transform, points)
            blocks[index][node_indices] = scores[:, : widths[index]]
            leading[node_indices, index] = scores[:, :_LEADING_COUNT]
            present_mask[node_indices, index] = True
        for index, block in enumerate(blocks):
            if len(absent := np.flatnonzero(~present_mask[:, index])):
                inputs = leading[absent], present_mask[absent]
                block[absent] = map_on_host(self._impute_block, *inputs, target=index)
            block *= self.projections[index].weight
        return merged

    def _impute_block(self, leading: np.ndarray, present_mask: np.ndarray, target: int) -> np.ndarray:
        """Imputes source `target` by stochastic regression on the (n, s, k) `leading` components.

        Without a residual, the nodes that lack a source would form a cluster. The residual is a
        high-frequency function of the node's own components, so that it is deterministic.
        """
        weights, component_r2, total_r2 = (array[:, target] for array in self.regressions)
        variances = np.tile(self.projections[target].variances, (len(leading), 1))
        width = variances.shape[1]
        mixture = present_mask * total_r2 / (present_mask @ total_r2 + 1e-30)[:, None]
        mean = np.tensordot(leading * mixture[:, :, None], weights[:, :-1]) + mixture @ weights[:, -1]
        variances[:, :_LEADING_COUNT] *= 1 - (mixture @ component_r2)[:, :width]
        angles = leading.sum(1) @ self.fourier_features[:-1, :width] + self.fourier_features[-1, :width]
        imputed = np.sqrt(2 * variances) * np.sin(angles)
        imputed[:, :_LEADING_COUNT] += mean[:, :width]
        return imputed


def fit_merger(
    sources: Sequence[EmbeddingSource], scalings: Sequence[Scaling], r2: np.ndarray, node_count: int
) -> Merger:
    """Fits a merger in which each source's variance is proportional to its R² on the attributes.

    Args:
      sources: s sources that together cover the nodes 0 to `node_count` − 1.
      scalings: that of each source.
      r2: (s,), with 0 where it is not significant.
    """
    rng, projections = np.random.default_rng(0), []
    for (points, _), scaling in zip(sources, scalings, strict=True):
        sample = np.asarray(scaling.transform(points[rng.permutation(len(points))[:_SAMPLE_SIZE]]))
        variances, axes = pca.fit_pca(procrustes.clip_outlier_norms(sample), sample.shape[1])
        axes = np.pad(axes, [(0, 0), (0, max(_LEADING_COUNT - len(axes), 0))])
        projections.append(SourceProjection(scaling, axes, variances.astype(np.float32), weight=1.0))
    regressions = _fit_regressions(sources, projections, rng.permutation(node_count))
    evidence = np.maximum(r2, _MIN_RELATIVE_WEIGHT * r2.max() * regressions.total_r2.any(1))
    weights = evidence / evidence.max() if evidence.any() else np.ones(len(sources))
    widths = _select_widths(projections, weights)
    for index, (scaling, axes, variances, _) in enumerate(projections):
        axes = axes[:, : max(widths[index], _LEADING_COUNT)].copy()
        weight = float(weights[index] ** 0.5)
        projections[index] = SourceProjection(scaling, axes, variances[: widths[index]], weight)
    features = _RESIDUAL_FREQUENCY * rng.standard_normal((_LEADING_COUNT + 1, max(widths)), np.float32)
    return Merger(tuple(projections), regressions, features)


def _fit_regressions(
    sources: Sequence[EmbeddingSource], projections: Sequence[SourceProjection], node_order: np.ndarray
) -> CrossSourceRegressions:
    """Fits each pair of sources on the first nodes in `node_order` that have both."""
    count = len(sources)
    row_indices = [invert_indices(source.node_indices, len(node_order))[node_order] for source in sources]
    shapes = ((_LEADING_COUNT + 1, _LEADING_COUNT), (_LEADING_COUNT,), ())
    regressions = CrossSourceRegressions(*(np.zeros((count, count, *shape), np.float32) for shape in shapes))
    for pair in itertools.combinations(range(count), 2):
        shared = np.flatnonzero((row_indices[pair[0]] >= 0) & (row_indices[pair[1]] >= 0))[:_SAMPLE_SIZE]
        if len(shared) < MIN_SAMPLE_SIZE:
            continue
        scores = {}
        for index in pair:
            leading = projections[index]._replace(axes=projections[index].axes[:, :_LEADING_COUNT])
            points = np.asarray(sources[index].points[row_indices[index][shared]])
            scores[index] = procrustes.clip_outlier_norms(leading.transform(points))
        for direction in (pair, pair[::-1]):
            design, targets = (scores[index] for index in direction)
            weights, intercept, held_out = ridge.fit_dense_ridge(design, targets)
            errors, variances = np.square(held_out - targets).mean(0) + 1e-12, targets.var(0) + 1e-12
            r2 = 1 - errors.sum() / variances.sum()
            regressions.weights[direction] = np.vstack([weights, intercept])
            regressions.total_r2[direction] = r2 * (r2 >= _MIN_CROSS_R2)
            regressions.component_r2[direction] = np.maximum(1 - errors / variances, 0)
    return regressions


def _select_widths(projections: Sequence[SourceProjection], weights: np.ndarray) -> np.ndarray:
    """Counts each source's components among those of the largest weighted variance."""
    variances = [
        weight * projection.variances if weight else np.zeros(0)
        for projection, weight in zip(projections, weights, strict=True)
    ]
    sizes = list(map(len, variances))
    largest = np.argsort(-np.concatenate(variances), kind="stable")[: max(*sizes, _MIN_WIDTH_LIMIT)]
    return np.bincount(np.repeat(np.arange(len(sizes)), sizes)[largest], minlength=len(sizes))
