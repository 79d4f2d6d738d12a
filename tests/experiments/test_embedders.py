import functools
import itertools

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.preprocessing import normalize

from experiments import embedders, protocol
from experiments.data import Network, links_from
from experiments.embedders import EMBEDDERS, graphgan, skip_gram, walks

# A triangle 0-1-2, with a path 1-3-4 and a leaf 2-5.
SMALL_GRAPH = Network(
    links_from([(0, 1), (0, 2), (1, 2), (1, 3), (3, 4), (2, 5)], 6), None, None
).build_adjacency()
PATHS_FROM_ZERO = {1: [0, 1], 2: [0, 2], 3: [0, 1, 3], 4: [0, 1, 3, 4], 5: [0, 2, 5]}
BFS_TREE_OF_ZERO = {0: [1, 2], 1: [0, 3], 2: [0, 5], 3: [1, 4], 4: [3], 5: [2]}


@pytest.fixture(scope="module")
def get_embeddings(planted_network):
    run_trainer = functools.cache(lambda train: train(planted_network.build_adjacency(), 0))
    return lambda name: run_trainer(EMBEDDERS[name].train)[EMBEDDERS[name].output_names.index(name)]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedder_returns_128_dimensions_for_each_node(name, get_embeddings):
    assert get_embeddings(name).shape == (150, 128)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedder_recovers_planted_communities(name, get_embeddings, planted_network):
    scores = [
        protocol.score_classifier(get_embeddings(name), planted_network.labels, 0.3, seed)
        for seed in range(3)
    ]
    assert np.mean([score["micro_f1_tuned"] for score in scores]) > 0.8  # a random classifier scores 1/3


def test_only_second_order_line_groups_nodes_with_the_same_neighbors():
    left_mask = np.arange(20) < 10
    bipartite = sparse.csr_array(left_mask[:, None] != left_mask, dtype=np.float32)

    def compute_explained_variance(order):
        vectors = embedders.compute_line(bipartite, 16, 0, order)
        within_variance = (vectors[left_mask].var(axis=0) + vectors[~left_mask].var(axis=0)).sum() / 2
        return 1 - within_variance / vectors.var(axis=0).sum()

    assert compute_explained_variance(order=2) > 0.9
    assert compute_explained_variance(order=1) < 0.1


def test_sgd_step_sums_the_word2vec_updates_of_all_unpadded_pairs():
    table = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    inputs = np.array([[0, 1, skip_gram.PADDING_INDEX], [1, 1, 2]])
    contexts = np.array([[4, 5, 6, 7, 5, 3], [7, 3, 4, 5, 6, 7]])
    expected = table.copy()
    for sample_inputs, sample_contexts in zip(inputs, contexts, strict=True):
        for node in sample_inputs[sample_inputs != skip_gram.PADDING_INDEX]:
            for label, context in zip([1, 0, 0, 0, 0, 0], sample_contexts, strict=True):
                step = 0.1 * (label - special.expit(table[node] @ table[context]))
                expected[node] += step * table[context]
                expected[context] += step * table[node]
    actual = skip_gram._run_sgd_steps(table, inputs[None], contexts[None], np.float32([0.1]))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("position", [0, 12, 29])
def test_window_includes_nodes_of_its_walk_with_linearly_decaying_probability(position):
    corpus = np.arange(90).reshape(3, 30)
    windows = walks.sample_windows(corpus, np.full(20_000, 30 + position), np.random.default_rng(0))
    frequencies = np.bincount(windows[windows != skip_gram.PADDING_INDEX], minlength=90) / 20_000
    distances = abs(np.arange(30) - position)
    expected = np.where(distances > 0, np.maximum(11 - distances, 0) / 10, 0)
    np.testing.assert_allclose(frequencies, np.pad(expected, 30), atol=0.015)


def test_embed_walks_is_deterministic():
    corpus = walks.sample_walks(SMALL_GRAPH, walks_per_node=2, length=8, seed=0)
    np.testing.assert_array_equal(walks.embed_walks(corpus, 4, seed=0), walks.embed_walks(corpus, 4, seed=0))


@pytest.mark.parametrize(("p", "q"), [(1, 1), (0.25, 2), (4, 0.5)])
def test_walks_follow_edges_with_node2vec_transition_probabilities(p, q):
    corpus = walks.sample_walks(SMALL_GRAPH, walks_per_node=2000, length=8, seed=0, p=p, q=q)
    assert SMALL_GRAPH[corpus[:, :-1].ravel(), corpus[:, 1:].ravel()].all()
    next_nodes = corpus[:, 2:][(corpus[:, :-2] == 0) & (corpus[:, 1:-1] == 1)]
    weights = np.array([1 / p, 0, 1, 1 / q])
    np.testing.assert_allclose(np.bincount(next_nodes) / len(next_nodes), weights / weights.sum(), atol=0.025)


def test_grarep_factorizes_the_log_transition_matrices():
    vectors = embedders.compute_grarep(SMALL_GRAPH, dimensions=12, seed=0, step_count=2)
    for step, block in enumerate(np.hsplit(vectors, 2), 1):
        power = np.linalg.matrix_power(normalize(SMALL_GRAPH.toarray(), "l1"), step)
        left, values, _ = np.linalg.svd(np.log(np.maximum(6 * power / power.sum(axis=0), 1)))
        np.testing.assert_allclose(block @ block.T, left * values @ left.T, atol=1e-5)


def compute_graph_softmax(generator):
    """Computes G(· | 0) by its definition: the tree's path to the node, and then one step back."""

    def compute_probability(node, next_node):
        neighbors = BFS_TREE_OF_ZERO[node]
        return special.softmax(generator[neighbors] @ generator[node])[neighbors.index(next_node)]

    paths = (itertools.pairwise([*path, path[-2]]) for path in PATHS_FROM_ZERO.values())
    return np.array([0] + [np.prod([compute_probability(*edge) for edge in path]) for path in paths])


@pytest.fixture(scope="module")
def graphgan_sample():
    rng = np.random.default_rng(0)
    generator, direction = rng.normal(size=(2, 6, 2))
    return (
        generator,
        direction,
        *graphgan.BfsForest(SMALL_GRAPH).sample_nodes(generator, np.zeros(20_000, int), rng),
    )


def test_graphgan_samples_from_the_graph_softmax(graphgan_sample):
    generator, _, nodes, _ = graphgan_sample
    np.testing.assert_allclose(np.bincount(nodes) / len(nodes), compute_graph_softmax(generator), atol=0.01)


def test_graphgan_jacobian_matches_finite_differences(graphgan_sample):
    generator, direction, nodes, jacobian = graphgan_sample
    logit_tangents = (generator @ direction.T + direction @ generator.T)[SMALL_GRAPH.nonzero()]
    upper, lower = (compute_graph_softmax(generator + step * direction)[nodes] for step in (1e-6, -1e-6))
    np.testing.assert_allclose(jacobian @ logit_tangents, np.log(upper / lower) / 2e-6, atol=1e-6)


@pytest.fixture(scope="module")
def graphgan_round(planted_network):
    """The initial embeddings, the trained discriminator, and edges: true, and generated before and after."""
    adjacency = planted_network.build_adjacency()
    initial = np.random.default_rng(0).normal(scale=0.2, size=(150, 32))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphgan, "LEARNING_RATE", 0.01)  # a random initialization needs larger steps
        patch.setattr(graphgan, "ROUND_COUNT", 1)  # each model then trains against one fixed adversary
        generator, discriminator = graphgan.train_graphgan(adjacency, initial, seed=0)
    forest = graphgan.BfsForest(adjacency)
    roots = np.repeat(forest.sources, 20)
    edges = {"true": adjacency.nonzero()}
    for name, vectors in {"before": initial, "after": generator}.items():
        edges[name] = roots, forest.sample_nodes(vectors, roots, np.random.default_rng(0))[0]
    return initial, discriminator, edges


def compute_mean_probability(vectors, edges):
    return special.expit(np.vecdot(vectors[edges[0]], vectors[edges[1]])).mean()


def test_graphgan_discriminator_learns_to_separate_true_and_generated_edges(graphgan_round):
    initial, discriminator, edges = graphgan_round
    initial_margin, trained_margin = (
        compute_mean_probability(vectors, edges["true"]) - compute_mean_probability(vectors, edges["after"])
        for vectors in (initial, discriminator)
    )
    assert trained_margin > initial_margin + 0.01


def test_graphgan_generator_learns_edges_that_the_discriminator_accepts(graphgan_round):
    initial, _, edges = graphgan_round
    before, after = (compute_mean_probability(initial, edges[name]) for name in ("before", "after"))
    assert after > before + 0.01
