import dataclasses

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

import points_jax as pj
from experiments import protocol
from experiments.methods import METHODS, Case, EmbeddedNetwork

IMPUTERS = ["ridge", "knn", "smoothed", "propagation"]


@pytest.mark.parametrize(("rate", "expected_count"), [(0.1, 20), (0.7, 140)])
def test_known_mask_has_the_requested_rate(rate, expected_count):
    assert protocol.sample_known_mask(200, rate, seed=1).sum() == expected_count


def test_known_mask_at_a_higher_rate_is_a_superset():
    assert protocol.sample_known_mask(200, 0.7, seed=1)[protocol.sample_known_mask(200, 0.1, seed=1)].all()


def test_known_mask_depends_on_the_seed():
    assert (
        protocol.sample_known_mask(200, 0.1, seed=1) != protocol.sample_known_mask(200, 0.1, seed=2)
    ).any()


def test_hidden_r2_is_relative_to_the_mean_of_known_rows():
    truth, known_mask = np.array([[0.0], [2.0], [3.0], [5.0]]), np.array([True, True, False, False])
    assert protocol.compute_hidden_r2(np.array([[9.0], [9.0], [1.0], [1.0]]), truth, known_mask) == 0
    assert protocol.compute_hidden_r2(np.array([[0.0], [2.0], [2.0], [3.0]]), truth, known_mask) == 0.75


def test_classifier_matches_one_vs_rest_with_a_penalized_intercept():
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 1, 2, 3, 4], 400, p=[0.01, 0.4, 0.3, 0.2, 0.09])
    vectors = (np.eye(5)[labels] + rng.normal(scale=0.6, size=(400, 5))) * rng.lognormal(size=(400, 1))
    train, test = np.split(np.random.default_rng([3, 2]).permutation(400), [40])
    features = np.column_stack([normalize(vectors), np.ones(400)])
    model = OneVsRestClassifier(LogisticRegression(fit_intercept=False, tol=1e-8))
    predicted = model.fit(features[train], labels[train]).predict(features[test])
    scores = protocol.score_classifier(vectors, labels, 0.1, seed=3)
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(f1_score(labels[test], predicted, average=average))


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [([[1, 1, 0, 0], [0, 0, 1, 1]], [0, 0, 0, 0]), ([[0, 0, 0, 0], [1, 1, 1, 0]], [1, 1, 1, 0])],
)
def test_cross_tuning_selects_each_half_by_the_other(predictions, expected):
    np.testing.assert_array_equal(protocol.select_cross_tuned(np.array(predictions), np.ones(4)), expected)


@pytest.fixture(scope="module")
def case(planted_network):
    rng = np.random.default_rng(0)
    classes = (planted_network.labels[:, None] == ["a", "b", "c"]).astype(float)
    embeddings, attributes = (
        (classes @ rng.normal(size=(3, 128)) + rng.normal(size=(150, 128))).astype(np.float32)
        for _ in range(2)
    )
    return Case(
        EmbeddedNetwork(embeddings, attributes, planted_network.build_adjacency()),
        protocol.sample_known_mask(150, 0.5, 0),
    )


# All library methods get their input from `Case.run_fusion`, so only the fastest to compile is tested.
@pytest.mark.parametrize("name", sorted({*METHODS} - {"all_known", *pj.METHODS} | {"inductive"}))
def test_no_method_reads_the_hidden_attributes(name, case):
    altered = Case(dataclasses.replace(case.network, attributes=case.completed(7.0)), case.known_mask)
    np.testing.assert_allclose(METHODS[name].run(altered).fused, METHODS[name].run(case).fused, atol=1e-5)


@pytest.mark.parametrize("name", IMPUTERS)
def test_imputer_preserves_observed_rows(name, case):
    np.testing.assert_array_equal(METHODS[name].run(case).attributes[case.known_mask], case.given)


@pytest.mark.parametrize("name", IMPUTERS)
def test_imputer_predicts_hidden_rows(name, case):
    completed = METHODS[name].run(case).attributes
    assert protocol.compute_hidden_r2(completed, case.network.attributes, case.known_mask) > 0.15


def test_paper_baselines_pad_with_zeros(case):
    padded = case.network.attributes * case.known_mask[:, None]
    np.testing.assert_array_equal(METHODS["attributes"].run(case).fused, padded)
    np.testing.assert_array_equal(METHODS["naive"].run(case).fused, np.hstack([case.embeddings, padded]))
