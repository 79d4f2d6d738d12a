"""The embedder registry. To add one, decorate a function of (adjacency, seed) with `@embedder`."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from experiments.data import DIMENSIONS
from experiments.embedders import graphgan, skip_gram, walks

LINE_SAMPLES_PER_EDGE = 200

type Trainer = Callable[[sparse.csr_array, int], Sequence[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Embedder:
    """`train` returns one (node_count, dimensions) array for each of `output_names`."""

    title: str
    train: Trainer
    output_names: tuple[str, ...]


EMBEDDERS: dict[str, Embedder] = {}


def embedder(**titles: str) -> Callable[[Trainer], Trainer]:
    """Registers a trainer, with a `name="Title"` for each embedding matrix that it returns."""

    def register_embedder(train: Trainer) -> Trainer:
        EMBEDDERS.update({name: Embedder(title, train, tuple(titles)) for name, title in titles.items()})
        return train

    return register_embedder


def compute_line(adjacency: sparse.csr_array, dimensions: int, seed: int, order: int) -> np.ndarray:
    """Runs LINE (Tang et al., 2015): skip-gram over sampled edges, with tied weights if `order` is 1."""
    rng = np.random.default_rng(seed)
    sources, targets = adjacency.nonzero()

    def sample_edges(_chunk_index: int) -> tuple[np.ndarray, np.ndarray]:
        edge_indices = rng.integers(len(sources), size=skip_gram.CHUNK_SHAPE)
        return sources[edge_indices, None], targets[edge_indices]

    degrees = adjacency.sum(axis=1, dtype=float)
    return skip_gram.train_embeddings(
        sample_edges, LINE_SAMPLES_PER_EDGE * len(sources), degrees, dimensions, rng, tie_weights=order == 1
    )


def compute_grarep(adjacency: sparse.csr_array, dimensions: int, seed: int, step_count: int) -> np.ndarray:
    """Runs GraRep (Cao, Lu and Xu, 2015), an SVD of the log transition probabilities for each walk length.

    The result concatenates U√Σ of max(log(Aᵏᵢⱼ / Σₜ Aᵏₜⱼ) − log(1/n), 0) for k = 1 … `step_count`.
    """
    node_count = adjacency.shape[0]
    transition = normalize(adjacency, "l1")
    transition_power = sparse.eye_array(node_count, format="csr")
    blocks = []
    for _ in range(step_count):
        transition_power = transition_power @ transition
        log_ratios = normalize(transition_power, "l1", axis=0)
        log_ratios.data = np.log(np.maximum(node_count * log_ratios.data, 1))
        left, values, _ = randomized_svd(log_ratios, dimensions // step_count, n_iter=10, random_state=seed)
        blocks.append(left * np.sqrt(values))
    return np.hstack(blocks)


@embedder(line1="LINE (1st)")
def train_first_order_line(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    return [compute_line(adjacency, DIMENSIONS, seed, order=1)]


@embedder(line2="LINE (2nd)")
def train_second_order_line(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    return [compute_line(adjacency, DIMENSIONS, seed, order=2)]


@embedder(deepwalk="DeepWalk")
def train_deepwalk(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    """Embeds uniform walks (Perozzi et al., 2014). Negative sampling replaces their hierarchical softmax."""
    corpus = walks.sample_walks(adjacency, walks_per_node=30, length=40, seed=seed)
    return [walks.embed_walks(corpus, DIMENSIONS, seed)]


@embedder(node2vec="node2vec")
def train_node2vec(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    """Embeds second-order walks with a depth-first bias (Grover and Leskovec, 2016)."""
    corpus = walks.sample_walks(adjacency, walks_per_node=10, length=80, seed=seed, p=1.0, q=0.5)
    return [walks.embed_walks(corpus, DIMENSIONS, seed)]


@embedder(grarep="GraRep")
def train_grarep(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    return [compute_grarep(adjacency, DIMENSIONS, seed, step_count=4)]


@embedder(graphgan_g="GraphGAN (G)", graphgan_d="GraphGAN (D)")
def train_pretrained_graphgan(adjacency: sparse.csr_array, seed: int) -> Sequence[np.ndarray]:
    """Pre-trains both models by first-order LINE, which is the discriminator's model against fixed noise."""
    return graphgan.train_graphgan(adjacency, compute_line(adjacency, DIMENSIONS, seed, order=1), seed)
