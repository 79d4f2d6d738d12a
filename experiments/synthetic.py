"""Synthetic inputs for timing."""

import numpy as np
import pandas as pd
from scipy import sparse

from points_jax.runtime import arrays, threads

_SUBJECT_COUNT = 24
_TEXT_NOISE_SCALE = 0.9
_DIFFUSION_STEPS = 8


def mask_alternate_rows(attributes: np.ndarray) -> np.ndarray:
    """Returns a copy of `attributes` with NaN in the even rows."""
    return np.where(np.arange(len(attributes))[:, None] % 2, attributes, np.float32(np.nan))


def make_clusters(node_count: int, dimensions: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns embeddings and attributes that share latent clusters of about 50 nodes."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((node_count // 50 + 1, 16), np.float32)
    latent = centers[rng.integers(len(centers), size=node_count)]
    latent += rng.standard_normal(latent.shape, np.float32) / 2

    def make_view(width: int) -> np.ndarray:
        signal = np.tanh(latent @ rng.standard_normal((16, width), np.float32) / 4)
        return signal + 0.3 * rng.standard_normal((node_count, width), np.float32)

    return make_view(dimensions), make_view(column_count)


def make_network(node_count: int, dimensions: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns embeddings and attributes that are random vectors diffused over a small-world ring.

    A few hubs have most of the edges. The attributes have a signal-to-noise ratio of 1.
    """
    rng = np.random.default_rng(0)
    sources = np.repeat(np.arange(node_count), np.minimum(rng.zipf(2.2, node_count), 200) + 2)
    offsets = np.ceil(8 * rng.pareto(0.5, len(sources))).clip(1, node_count).astype(int)
    targets = (sources + offsets) % node_count
    edges = sparse.csr_array((np.ones_like(sources, np.float32), (sources, targets)), (node_count,) * 2)
    edges += edges.T
    degrees, permutation = edges.sum(1)[:, None], rng.permutation(node_count)

    def make_view(width: int, noise: float) -> np.ndarray:
        rows = rng.standard_normal((node_count, width), np.float32)
        for _ in range(_DIFFUSION_STEPS):
            rows = 0.4 * rows + 0.6 * (edges @ rows) / degrees
        rows = rows / rows.std() + noise * rng.standard_normal(rows.shape, np.float32)
        return (rows / np.linalg.norm(rows, axis=1, keepdims=True))[permutation]

    return make_view(dimensions, 0.15), make_view(column_count, 1.0)


def make_texts(node_count: int, dimensions: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns unit vectors like a text model's, and a complete table: a category, a number and a boolean.

    Subjects branch into discussions of about 150 texts, and those into exchanges of about 6. As in real
    models, the covariance spectrum decays slowly, and the mean vector is far from zero.
    """
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((dimensions, dimensions)))[0]
    mixing = (rotation * np.arange(8, dimensions + 8)[:, None] ** -0.45).astype(np.float32)

    def sample_children(parents: np.ndarray, count: int, noise_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns `count` noisy copies of random `parents`, and the index of each parent."""
        parent_indices = rng.choice(len(parents), count, p=rng.dirichlet(np.full(len(parents), 2.0)))
        children, spans = parents[parent_indices], arrays.split_rows(count, dimensions)

        def add_noise(job: tuple[slice, np.random.Generator]) -> None:
            span, block_rng = job
            noise = block_rng.standard_normal(children[span].shape, np.float32)
            children[span] += noise_scale * noise @ mixing

        with threads.limit_blas_threads():
            threads.thread_map(add_noise, list(zip(spans, rng.spawn(len(spans)), strict=True)))
        return children, parent_indices

    mean = rng.standard_normal((1, dimensions), np.float32) @ mixing
    subjects, _ = sample_children(mean, _SUBJECT_COUNT, 0.6)
    discussions, subject_indices = sample_children(subjects, node_count // 150 + 1, 0.7)
    exchanges, discussion_indices = sample_children(discussions, node_count // 6 + 1, 0.6)
    vectors, exchange_indices = sample_children(exchanges, node_count, _TEXT_NOISE_SCALE)
    trend = vectors @ mixing[0]
    text_discussions = discussion_indices[exchange_indices]
    discussion_effects = rng.normal(0, 0.8, len(discussions))
    score = trend / trend.std() + discussion_effects[text_discussions] + rng.normal(0, 0.5, node_count)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    ids = pd.Index([f"text {number}" for number in range(node_count)], name="id")
    subject_names = np.array([f"subject {number}" for number in range(_SUBJECT_COUNT)], object)
    table = {
        "subject": subject_names[subject_indices[text_discussions]],
        "score": score,
        "flagged": score + rng.logistic(size=node_count) > np.median(score) + 1,
    }
    return pd.DataFrame(vectors, ids, copy=False), pd.DataFrame(table, ids)


def make_text_arrays(node_count: int, dimensions: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vectors of `make_texts`, and noisy nonlinear functions of them as attributes."""
    rng = np.random.default_rng(0)
    vectors = make_texts(node_count, dimensions)[0].to_numpy()
    signal = np.tanh(vectors @ rng.standard_normal((dimensions, column_count), np.float32))
    return vectors, signal + 0.3 * rng.standard_normal(signal.shape, np.float32)


ARRAY_GENERATORS = {"network": make_network, "clusters": make_clusters, "texts": make_text_arrays}
