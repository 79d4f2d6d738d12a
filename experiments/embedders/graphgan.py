"""GraphGAN (Wang et al., 2018): a graph softmax over breadth-first trees, against a logistic discriminator.

Every edge of a tree is an edge of the network, so all the trees share one logit for each edge.
"""

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

LEARNING_RATE = 1e-3
SAMPLES_PER_ROOT = 20
STEPS_PER_ROUND = 30  # of the generator, and then of the discriminator
ROUND_COUNT = 3


class BfsForest:
    """The breadth-first tree of every node, as `parents[root, node]`: memory is quadratic in the nodes."""

    def __init__(self, adjacency: sparse.csr_array) -> None:
        self.edge_offsets = adjacency.indptr
        self.degrees = np.diff(adjacency.indptr)
        self.sources, self.targets = adjacency.nonzero()
        self.parents = np.stack(
            [csgraph.breadth_first_order(adjacency, root)[1] for root in range(len(self.degrees))]
        )

    def sample_nodes(
        self, generator: np.ndarray, roots: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, sparse.coo_array]:
        """Descends each root's tree by a softmax of gᵢ·gⱼ, and stops where the walk selects the parent.

        Returns:
          A node for each root, and ∂ log G(node | root) / ∂ logits as a (root_count, edge_count) matrix.
        """
        logits = _compute_logits(generator, self.sources, self.targets)
        nodes, active, entries = roots.copy(), np.arange(len(roots)), []
        while len(active):
            walk_indices, edges = self._find_tree_edges(roots[active], nodes[active])
            starts = np.flatnonzero(np.diff(walk_indices, prepend=-1))
            weights = np.exp(logits[edges] - np.maximum.reduceat(logits[edges], starts)[walk_indices])
            probabilities = weights / np.add.reduceat(weights, starts)[walk_indices]
            # Each walk's probabilities sum to 1, so walk w covers (w, w + 1) of the cumulative sum.
            chosen = np.searchsorted(probabilities.cumsum(), np.arange(len(active)) + rng.random(len(active)))
            chosen = chosen.clip(starts, np.append(starts[1:], len(edges)) - 1)
            gradients = -probabilities
            gradients[chosen] += 1
            entries.append((gradients, active[walk_indices], edges))
            next_nodes = self.targets[edges[chosen]]
            descent_mask = next_nodes != self.parents[roots[active], nodes[active]]
            active = active[descent_mask]
            nodes[active] = next_nodes[descent_mask]
        gradients, rows, edges = map(np.concatenate, zip(*entries, strict=True))
        return nodes, sparse.coo_array((gradients, (rows, edges)), shape=(len(roots), len(logits)))

    def _find_tree_edges(self, roots: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns (index into `nodes`, edge index) for the parent and children in each root's tree."""
        degrees = self.degrees[nodes]
        rows = np.repeat(np.arange(len(nodes)), degrees)
        edges = np.arange(len(rows)) + (self.edge_offsets[nodes] - degrees.cumsum() + degrees)[rows]
        targets = self.targets[edges]
        child_mask = self.parents[roots[rows], targets] == nodes[rows]
        tree_mask = child_mask | (self.parents[roots, nodes][rows] == targets)
        return rows[tree_mask], edges[tree_mask]


def train_graphgan(
    adjacency: sparse.csr_array, initial_embeddings: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the generator's and the discriminator's embeddings, both shaped like `initial_embeddings`."""
    rng, forest = np.random.default_rng(seed), BfsForest(adjacency)
    generator, discriminator = initial_embeddings.copy(), initial_embeddings.copy()
    for _ in range(ROUND_COUNT):
        for _ in range(STEPS_PER_ROUND):
            generator -= LEARNING_RATE * _compute_generator_gradient(forest, generator, discriminator, rng)
        for _ in range(STEPS_PER_ROUND):
            gradient = _compute_discriminator_gradient(forest, generator, discriminator, rng)
            discriminator += LEARNING_RATE * gradient
    return generator, discriminator


def _compute_generator_gradient(
    forest: BfsForest, generator: np.ndarray, discriminator: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Estimates the policy gradient Σ log(1 − D(node, root)) ∇ log G(node | root)."""
    roots = np.repeat(np.flatnonzero(forest.degrees), SAMPLES_PER_ROOT)
    nodes, jacobian = forest.sample_nodes(generator, roots, rng)
    cotangents = special.log_expit(-_compute_logits(discriminator, roots, nodes)) @ jacobian
    return _compute_logits_vjp(generator, forest.sources, forest.targets, cotangents)


def _compute_discriminator_gradient(
    forest: BfsForest, generator: np.ndarray, discriminator: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Differentiates Σ log D over the true edges + Σ log(1 − D) over as many generated edges."""
    roots = np.tile(forest.sources, 2)
    nodes = np.concatenate([forest.targets, forest.sample_nodes(generator, forest.sources, rng)[0]])
    true_edge_mask = np.arange(len(roots)) < len(forest.sources)
    cotangents = true_edge_mask - special.expit(_compute_logits(discriminator, roots, nodes))
    return _compute_logits_vjp(discriminator, roots, nodes, cotangents)


def _compute_logits(vectors: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.vecdot(vectors[sources], vectors[targets]).astype(float)


def _compute_logits_vjp(
    vectors: np.ndarray, sources: np.ndarray, targets: np.ndarray, cotangents: np.ndarray
) -> np.ndarray:
    """Backpropagates `cotangents` through `_compute_logits` to `vectors`."""
    weights = sparse.csr_array((cotangents, (sources, targets)), shape=(len(vectors), len(vectors)))
    return (weights + weights.T) @ vectors
