"""Several sources as arrays. Each has the width of `cases.world`, so that their models reuse its programs."""

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import NearestNeighbors

import points_jax as pj
from points_jax.method import TopKClasses
from points_jax.multi_source.blending import pool_classes
from tests import cases
from tests.cases import NODE_COUNT, compute_r2, mask_rows

RNG = np.random.default_rng(0)
COUNT, OLD, NEW, KNOWN = (
    NODE_COUNT + 400,
    slice(NODE_COUNT),
    slice(NODE_COUNT, None),
    cases.make_alternating_mask(),
)
SHARED, PRIVATE_A, PRIVATE_B = RNG.normal(size=(3, COUNT, 1))
A, B = (
    np.hstack([SHARED, private]) @ RNG.normal(size=(2, 8)) + RNG.normal(0, 0.2, (COUNT, 8))
    for private in (PRIVATE_A, PRIVATE_B)
)
# One column for each source, one for what they share, and one that needs both.
TRUTH = np.hstack([PRIVATE_A, PRIVATE_B, SHARED, PRIVATE_A + PRIVATE_B]) + RNG.normal(0, 0.2, (COUNT, 4))
PATTERN = RNG.choice(["a", "b", "ab"], COUNT, p=[0.25, 0.25, 0.5])
PARTIAL = {"a": mask_rows(A, PATTERN != "b"), "b": mask_rows(B, PATTERN != "a")}
ATTRIBUTES = mask_rows(TRUTH[OLD], KNOWN)
COLD, CONCATENATED = np.arange(NODE_COUNT) % 10 < 2, np.hstack([A[OLD, :4], B[OLD, :4]])


def select_rows(sources, span):
    return {name: matrix[span] for name, matrix in sources.items()}


@pytest.fixture(scope="module")
def partial():
    return pj.fuse(select_rows(PARTIAL, OLD), ATTRIBUTES)


def test_each_column_is_imputed_from_the_sources_that_predict_it(partial):
    mask = ~KNOWN & (PATTERN[OLD] == "ab")
    assert np.square(partial.attributes - TRUTH[OLD])[mask].mean(0).max() < 0.2


def test_observed_values_are_unchanged(partial):
    np.testing.assert_array_equal(partial.attributes[KNOWN], TRUTH[OLD][KNOWN])


def test_the_model_lists_its_source_names(partial):
    assert partial.model.source_names == ("a", "b")


def test_the_report_counts_the_nodes_of_each_source(partial):
    a, _ = partial.report.sources
    assert (a.name, a.nodes, a.only) == ("a", (PATTERN[OLD] != "b").sum(), (PATTERN[OLD] == "a").sum())


def test_the_report_attributes_each_column_to_its_source(partial):
    a, b = partial.report.sources
    assert a.compute_r2([0])[1] > 0.7 > 0.05 > abs(a.compute_r2([1])[1])
    assert b.compute_r2([1])[0] > 0.8 > 0.1 > b.compute_r2([0])[0]


def test_expected_errors_are_calibrated_for_each_subset_of_sources(partial):
    predicted = partial.model.predict(select_rows(PARTIAL, NEW))
    errors = np.square(predicted.attributes - TRUTH[NEW]).sum(1)
    for pattern in ("a", "b", "ab"):
        mask = PATTERN[NEW] == pattern
        assert predicted.expected_error[mask].mean() == pytest.approx(errors[mask].mean(), rel=0.35)
    assert errors[PATTERN[NEW] == "a"].mean() > 4 * errors[PATTERN[NEW] == "ab"].mean()


def test_nodes_that_lack_a_source_do_not_form_a_cluster(partial):
    neighbors, pattern = NearestNeighbors(n_neighbors=10).fit(partial.points).kneighbors()[1], PATTERN[OLD]
    for name in "ab":
        assert (pattern[neighbors[pattern == name]] == name).mean() < 0.35
    probe = LinearRegression().fit(partial.fused[pattern == "a"], SHARED[OLD][pattern == "a"])
    assert (
        np.corrcoef(probe.predict(partial.fused[pattern == "b"]).T, SHARED[OLD][pattern == "b"].T)[0, 1] > 0.7
    )


def test_a_loaded_model_predicts_the_same_from_a_subset_of_the_sources(partial, tmp_path):
    pj.save(partial.model, tmp_path / "model.npz")
    together, only = partial.model.predict(select_rows(PARTIAL, NEW)), PATTERN[NEW] == "b"
    loaded = pj.load(tmp_path / "model.npz")
    alone = loaded.predict({"b": B[NEW][only]})
    for field in ("attributes", "fused", "expected_error"):
        np.testing.assert_allclose(getattr(alone, field), getattr(together, field)[only], atol=2e-3)
    assert str(loaded.report) == str(partial.report)


def test_scores_are_for_the_sources_that_the_unknown_nodes_have():
    result = pj.fuse({"a": A[OLD], "b": mask_rows(B[OLD], KNOWN)}, ATTRIBUTES)
    assert result.report.validity == "reweighted"
    assert result.report.r2 == pytest.approx(compute_r2(result.attributes, TRUTH[OLD], KNOWN), abs=0.1)
    assert result.report.r2 < 0.7


@pytest.fixture(scope="module")
def single_source():
    return pj.fuse(A[OLD], ATTRIBUTES)


def test_a_noise_source_is_ignored(single_source):
    noisy = pj.fuse({"noise": 1e4 * RNG.normal(size=(NODE_COUNT, 8)), "a": A[OLD]}, ATTRIBUTES)
    assert (
        compute_r2(noisy.attributes, TRUTH[OLD], KNOWN)
        > compute_r2(single_source.attributes, TRUTH[OLD], KNOWN) - 0.01
    )
    assert [source.share for source in noisy.report.sources] == [0, 1]


def test_a_mapping_of_one_source_equals_a_plain_matrix(single_source):
    np.testing.assert_array_equal(pj.fuse({"a": A[OLD]}, ATTRIBUTES).fused, single_source.fused)


def test_a_refit_keeps_the_fused_space(partial):
    again = pj.fuse(
        {"b": B[OLD] @ np.linalg.qr(RNG.normal(size=(8, 8)))[0], "a": A[OLD]},
        ATTRIBUTES,
        previous=partial.model,
    )
    both = PATTERN[OLD] == "ab"
    assert np.square(again.fused - partial.fused)[both].mean() < 0.25 * partial.fused.var(0).mean()


@pytest.fixture(scope="module")
def inductive():
    return pj.fuse(select_rows(PARTIAL, OLD), ATTRIBUTES, method="inductive")


def test_a_paper_method_imputes_from_the_merged_sources(inductive):
    np.testing.assert_allclose(
        inductive.attributes, pj.fuse(inductive.points, ATTRIBUTES, method="inductive").attributes
    )
    assert compute_r2(inductive.attributes, TRUTH[OLD], KNOWN) > 0.4


def test_a_paper_method_keeps_the_merged_embeddings_in_a_refit(inductive):
    attributes = mask_rows(ATTRIBUTES, np.arange(NODE_COUNT) > 40)
    refitted = pj.fuse(select_rows(PARTIAL, OLD), attributes, method="inductive", previous=inductive.model)
    np.testing.assert_array_equal(refitted.fused[:, :16], inductive.fused[:, :16])


@pytest.fixture(scope="module")
def cold_start():
    return pj.fuse({"both": mask_rows(CONCATENATED, ~COLD)}, ATTRIBUTES)


def test_cold_nodes_keep_observed_values_and_otherwise_get_the_mean(cold_start):
    np.testing.assert_array_equal(cold_start.attributes[KNOWN], TRUTH[OLD][KNOWN])
    mean = TRUTH[OLD][KNOWN & ~COLD].mean(0)
    np.testing.assert_allclose(cold_start.attributes[COLD & ~KNOWN] - mean, 0, atol=1e-5)


def test_cold_nodes_are_neither_trusted_nor_validated(cold_start):
    assert (cold_start.familiarity[COLD] < 0.5).all()
    assert not COLD[cold_start.report.rows].any()


def test_cold_nodes_are_fused_near_similar_nodes(cold_start):
    index = NearestNeighbors(n_neighbors=3).fit(cold_start.fused[~COLD])
    neighbors = CONCATENATED[~COLD][index.kneighbors(cold_start.fused[COLD & KNOWN])[1]]
    assert np.square(neighbors - CONCATENATED[COLD & KNOWN, None]).mean() < 0.2 * CONCATENATED.var(0).mean()


def test_model_embeddings_are_nan_for_cold_nodes_only(cold_start):
    np.testing.assert_allclose(cold_start.model.embeddings, mask_rows(CONCATENATED, ~COLD), atol=1e-4)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (B[:40], "different numbers of rows"),
        (B[OLD] * np.nan, "'b' is empty"),
        (mask_rows(B[OLD], ~KNOWN), "None of the 250 nodes of source 'b' has attributes"),
        (mask_rows(B[OLD], PATTERN[OLD] == "b"), r"\['a'\] have no node in common with \['b'\]"),
        (np.where(np.eye(NODE_COUNT, 8, -3), np.nan, B[OLD]), "Row 3 of the embeddings 'b' has NaN"),
    ],
)
def test_an_invalid_source_raises_with_its_name(b, message):
    with pytest.raises(pj.InputError, match=message):
        pj.fuse({"a": PARTIAL["a"][OLD], "b": b}, ATTRIBUTES)


@pytest.mark.parametrize(
    ("new", "message"),
    [(A, "have no name"), ({"c": A}, "the name 'c'"), ({"a": A[:, :3]}, "'a' have 3"), ({}, "from 1 to 12")],
)
def test_new_nodes_must_name_the_models_sources(partial, new, message):
    with pytest.raises(pj.InputError, match=message):
        partial.model.predict(new)


def test_pooling_top_k_rankings_matches_pooling_dense_probabilities():
    rates, weights, rankings, logits = RNG.dirichlet(np.full(9, 5.0)), np.array([0.7, 0.4]), [], 0
    for weight in weights:
        ranked, table = np.argsort(RNG.random((50, 9)))[:, :4], np.tile(rates, (50, 1)) * RNG.random((50, 1))
        np.put_along_axis(table, ranked, np.take_along_axis(table, ranked, 1) + RNG.random((50, 4)), 1)
        table /= table.sum(1, keepdims=True)
        rankings.append(TopKClasses(ranked, np.take_along_axis(table, ranked, 1), np.zeros(50)))
        logits += weight * np.log(table / rates + 0.01)
    pooled, dense = pool_classes(rankings, rates, weights), special.softmax(logits + np.log(rates), axis=1)
    np.testing.assert_allclose(pooled.probabilities, np.take_along_axis(dense, pooled.classes, 1), atol=1e-4)
    np.testing.assert_array_equal(pooled.classes[:, 0], dense.argmax(1))
