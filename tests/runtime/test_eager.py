"""Small jobs on a CPU run the kernels on NumPy arrays. Large ones compile the same kernels."""

import jax
import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.runtime import ops, selection
from tests import cases
from tests.runtime.comparisons import assert_mostly_close, record_compilations

NODE_COUNT, NEW_COUNT = 2400, 40


def make_inputs():
    """Has missing values, and categories with and without a column for each class."""
    embeddings, numbers, clusters = cases.make_clustered_data(node_count=NODE_COUNT + NEW_COUNT)
    rng, ids = np.random.default_rng(0), pd.Index([f"node {i}" for i in range(len(embeddings))])
    table = pd.DataFrame(numbers, ids, list("abcd")).assign(
        group=[f"group {i}" for i in clusters],
        shelf=[f"shelf {i}" for i in 20 * clusters + pd.qcut(embeddings[:, 0], 100, labels=False) % 20],
    )
    return pd.DataFrame(embeddings, ids), table.mask(rng.random(table.shape) < 0.2)


def fit_and_predict():
    """Returns both results, and the programs that were compiled."""
    embeddings, table = make_inputs()
    with record_compilations() as programs:
        fitted = pj.fuse_tables(embeddings[:NODE_COUNT], table[:NODE_COUNT:2])
        predicted = pj.predict_tables(fitted.model, embeddings[NODE_COUNT:], table[NODE_COUNT::2])
        fitted.model.sources(embeddings.to_numpy()[:9])
    return (fitted, predicted), programs


def to_dense(ranking):
    probabilities = np.zeros((len(ranking.classes), 256))
    np.put_along_axis(probabilities, ranking.classes, ranking.probabilities, axis=1)
    return probabilities


@pytest.fixture(scope="module")
def eager_run():
    return fit_and_predict()


def test_small_job_compiles_nothing(eager_run):
    assert eager_run[1] == []


def test_compiled_job_matches_eager_job(eager_run, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_EAGER_NODES_ON_CPU", 1)
    results, programs = fit_and_predict()
    assert programs
    assert {head.one_hot is None for head in results[0].model.predictor.imputation.classifiers.heads} == {
        True,
        False,
    }
    for compiled, eager in zip(results, eager_run[0], strict=True):
        for actual, expected in zip(
            jax.tree.leaves(compiled.arrays), jax.tree.leaves(eager.arrays), strict=True
        ):
            assert actual.dtype == expected.dtype
            assert_mostly_close(actual, expected, min_fraction=0.995)
        for actual, expected in zip(compiled.arrays.top_k_classes, eager.arrays.top_k_classes, strict=True):
            assert_mostly_close(to_dense(actual), to_dense(expected), min_fraction=0.995)


@pytest.mark.parametrize("method", ["auto", "light"])
def test_eager_batch_probes_inverted_lists_like_a_compiled_single_row(method):
    points = np.random.default_rng(0).uniform(-2, 2, (4 * NODE_COUNT, 2))
    attributes = cases.mask_rows(np.sin(3 * points), cases.make_alternating_mask(len(points)))
    config = pj.Config(exact=False, candidates=20)
    model = pj.fuse(points[NEW_COUNT:], attributes[NEW_COUNT:], method=method, config=config).model
    assert getattr(model.predictor, "graph", model.predictor).index.ivf
    with record_compilations() as programs:
        batch = model.predict(points[:NEW_COUNT]).fused
    assert programs == []
    single_rows = np.vstack([model.predict(row[None]).fused for row in points[:NEW_COUNT]])
    np.testing.assert_allclose(batch, single_rows, atol=2e-3)


def test_numpy_top_k_breaks_ties_like_jax():
    values = np.random.default_rng(0).choice(np.float32([-np.inf, -2, -0.5, 0, 1e-3, 7, np.inf]), (50, 30))
    for actual, expected in zip(ops.top_k(values, 12), jax.lax.top_k(values, 12), strict=True):
        np.testing.assert_array_equal(actual, expected)
