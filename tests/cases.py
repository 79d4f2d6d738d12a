"""Small generated problems. They have one shape, so that they reuse compiled programs."""

import numpy as np

NODE_COUNT, DIMENSION_COUNT, COLUMN_COUNT = 500, 8, 4


def make_clustered_data(seed=0, node_count=NODE_COUNT, noise=0.3):
    """Returns clustered embeddings, attributes that depend on them nonlinearly, and the clusters."""
    rng = np.random.default_rng(seed)
    clusters = rng.integers(12, size=node_count)
    centers = 1.5 * rng.standard_normal((12, DIMENSION_COUNT))
    embeddings = centers[clusters] + rng.standard_normal((node_count, DIMENSION_COUNT))
    signal = rng.standard_normal((12, COLUMN_COUNT))[clusters] + np.sin(embeddings[:, :COLUMN_COUNT])
    return embeddings, signal + noise * rng.standard_normal(signal.shape), clusters


def mask_rows(attributes, known_mask):
    """Sets the rows outside `known_mask` to NaN."""
    return np.where(known_mask[:, None], attributes, np.nan)


def make_alternating_mask(node_count=NODE_COUNT):
    return np.arange(node_count) % 2 == 0


def compute_r2(estimates, truth, known_mask):
    """Scores the unknown rows, against the mean of the known ones."""
    targets, mean = truth[~known_mask], truth[known_mask].mean(0)
    return 1 - np.square(estimates[~known_mask] - targets).sum() / np.square(mean - targets).sum()
