"""Nodes without an embedding: one is inferred from their attributes, and the results are untrusted."""

from typing import NamedTuple, Self

import jax
import numpy as np

from points_jax.diagnostics.applicability_domain import NOVEL_FAMILIARITY
from points_jax.diagnostics.error_model import ErrorModel
from points_jax.method import MethodOutput, NodeDiagnostics, Predictor
from points_jax.multi_source.blending import ErrorScale
from points_jax.runtime import threads
from points_jax.runtime.arrays import Array
from points_jax.runtime.backend import Backend
from points_jax.stats import pca, transfer
from points_jax.stats.transfer import Transfer

_SAMPLE_SIZE = 1 << 14
_ATTRIBUTE_COMPONENT_COUNT = 256
_EMBEDDING_COMPONENT_COUNT = 64
_MAX_NORM_RATIO = 4.0


class Prediction(NamedTuple):
    """A method's scaled `output` for the nodes at `node_indices`, whose embeddings are `points`."""

    node_indices: np.ndarray
    points: Array
    output: MethodOutput
    error_scale: ErrorScale | None = None


class EmbeddingRegression(NamedTuple):
    """A regression from scaled attributes, through their principal `axes`, to scaled embeddings.

    A conditional mean has a small norm, and so is near every node. Its norm is restored to the degree that
    the embeddings are directions, as measured by their normalized `effective_rank`.
    """

    axes: np.ndarray
    regression: Transfer
    effective_rank: float

    @classmethod
    def fit(cls, backend: Backend, predictor: Predictor) -> Self:
        """Fits on a sample of the predictor's known nodes."""
        indices = np.random.default_rng(0).permutation(predictor.get_known_indices(backend))[:_SAMPLE_SIZE]
        with threads.limit_blas_threads():
            attributes = predictor.get_attributes(backend, indices)
            embeddings = predictor.get_embeddings(backend, indices)
            axes = pca.fit_pca(attributes, _ATTRIBUTE_COMPONENT_COUNT).axes
            variances = pca.fit_pca(embeddings, _EMBEDDING_COMPONENT_COUNT).variances
            effective_rank = pca.compute_normalized_rank(variances)
            return cls(axes, transfer.fit_transfer(attributes @ axes, embeddings)[0], effective_rank)

    def predict(self, attributes: np.ndarray) -> np.ndarray:
        vectors, norms = np.split(self.regression.predict_unscaled(attributes @ self.axes), [-1], axis=1)
        ratios = norms / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
        return vectors * ratios.clip(1, _MAX_NORM_RATIO) ** self.effective_rank


def mark_untrusted(
    prediction: Prediction, known_mask: np.ndarray, error_model: ErrorModel | None
) -> Prediction:
    """Replaces the diagnostics of nodes whose embeddings were inferred from their attributes.

    Without its attributes such a node has no data, so its held-out estimate is the mean. So is the imputation
    of a node outside the (n,) `known_mask`.
    """
    output, count = prediction.output, len(known_mask)
    imputed = output.completed * known_mask[:, None]
    diagnostics = error_model and NodeDiagnostics(
        estimates=np.zeros_like(imputed),
        features=np.tile(error_model.feature_min, (count, 1)),
        support=np.zeros(count, np.float32),
        familiarity=np.float32(NOVEL_FAMILIARITY) * known_mask[:, None],
        log_distances=np.zeros((count, 1), np.float32),
        familiarity_limit=np.ones(count, np.float32),
    )
    return prediction._replace(output=output._replace(completed=imputed, diagnostics=diagnostics))


def interleave_predictions(embedded: Prediction, cold: Prediction) -> Prediction:
    """Combines host predictions for complementary nodes. An array of one column is broadcast."""
    node_count = len(embedded.node_indices) + len(cold.node_indices)

    def interleave_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        rows = np.empty((node_count, *np.broadcast_shapes(first.shape[1:], second.shape[1:])), first.dtype)
        rows[embedded.node_indices] = first[: len(embedded.node_indices)]
        rows[cold.node_indices] = second
        return rows

    points = embedded.points.astype(np.result_type(embedded.points, np.float32), copy=False)
    points, output = jax.tree.map(interleave_rows, (points, embedded.output), (cold.points, cold.output))
    if error_scale := embedded.error_scale:
        factors, *indices = error_scale
        largest = np.array([factors.mean(1).argmax()])
        error_scale = ErrorScale(factors, *(interleave_rows(array, largest) for array in indices))
    return Prediction(np.arange(node_count), points, output, error_scale)
