"""Refits in a previous model's space, and the alignment of retrained embeddings."""

import pathlib

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import points_jax as pj
from tests import cases
from tests.cases import DIMENSION_COUNT, NODE_COUNT, compute_r2, mask_rows

EMBEDDINGS, TRUTH, CLUSTERS = cases.make_clustered_data()
KNOWN, OLD = cases.make_alternating_mask(), 450
ATTRIBUTES = mask_rows(TRUTH, KNOWN)
SHUFFLED = np.random.default_rng(0).permutation(NODE_COUNT)


def simulate_retraining(seed, width=DIMENSION_COUNT, noise=0.4):
    rng = np.random.default_rng(seed)
    transform = np.linalg.qr(rng.standard_normal((width, DIMENSION_COUNT)))[0].T * rng.uniform(0.5, 2, width)
    return 30 * (EMBEDDINGS + rng.normal(0, noise, EMBEDDINGS.shape)) @ transform + 5


ROTATED = simulate_retraining(0, noise=0)


@pytest.fixture(scope="module")
def original():
    return pj.fuse(EMBEDDINGS[:OLD], ATTRIBUTES[:OLD])


def test_a_refit_from_a_file_on_the_same_data_gives_the_same_vectors(original, tmp_path):
    pj.save(original.model, tmp_path / "model.npz")
    again = pj.fuse(EMBEDDINGS[:OLD], ATTRIBUTES[:OLD], previous=tmp_path / "model.npz")
    np.testing.assert_allclose(again.fused, original.fused, atol=2e-3)
    assert again.report.fusion.movement[:3] == pytest.approx((OLD, 0, 1), abs=1e-3)


def test_a_chain_of_refits_on_retrained_embeddings_keeps_the_fused_space(original, tmp_path):
    classifier = LogisticRegression(alpha=0.1, max_iter=300).fit(original.fused[:200], CLUSTERS[:200])
    before, model = classifier.predict(original.fused), original.model
    for week in range(4):
        embeddings = simulate_retraining(week, noise=0.2)
        result = pj.fuse(
            embeddings, mask_rows(TRUTH, KNOWN | (np.arange(NODE_COUNT) < 10 * week)), previous=model
        )
        pj.save(result.model, model := tmp_path / "model.npz")
        assert classifier.score(result.fused[:OLD], before) > 0.95
    assert result.fused.std() == pytest.approx(original.fused.std(), rel=0.03)
    unknown = ~result.observed[:, 0]
    predicted = pj.load(model).predict(embeddings[unknown]).fused
    assert np.square(predicted - result.fused[unknown]).sum() < 0.05 * np.square(predicted).sum()
    assert pj.load(model).report.fusion == result.report.fusion


def test_a_model_of_format_1_can_be_the_previous_one():
    stored = pj.load(pathlib.Path(__file__).parents[1] / "fixtures" / "format_1_auto.npz")
    scaled, observed_mask = stored.predictor.imputation.ensemble.reference.attributes.rows
    attributes = np.where(
        observed_mask, stored.attribute_scaling.inverse_transform(scaled, np.float64), np.nan
    )[: stored.node_count]
    expected = stored.table.arrays
    models = [pj.fuse(stored.embeddings, attributes, previous=model).model for model in (stored, None)]
    aligned_error, unaligned_error = (
        np.square(model.predict(expected["embeddings"]).fused - expected["fused"]).sum() for model in models
    )
    assert aligned_error < unaligned_error / 4


@pytest.mark.parametrize(
    ("rows", "method", "message"),
    [
        (SHUFFLED, "auto", "leading rows, are the same nodes"),
        (slice(15), "auto", r"at least 20 nodes.*share 15"),
        (slice(None), "light", "Use the same method"),
    ],
)
def test_a_refit_that_cannot_keep_the_space_raises(original, rows, method, message):
    with pytest.raises(pj.InputError, match=message):
        pj.fuse(EMBEDDINGS[rows], ATTRIBUTES[rows], method=method, previous=original.model)


def test_a_result_as_the_previous_model_raises(original):
    with pytest.raises(pj.InputError, match=r"result\.model.*not a Result"):
        pj.fuse(EMBEDDINGS, ATTRIBUTES, previous=original)


@pytest.fixture(scope="module")
def inductive():
    return pj.fuse(EMBEDDINGS, ATTRIBUTES, method="inductive")


def test_a_paper_method_keeps_its_space_with_the_same_inputs(inductive):
    refitted = pj.fuse(EMBEDDINGS, ATTRIBUTES, method="inductive", previous=inductive.model)
    np.testing.assert_array_equal(refitted.fused, inductive.fused)


def test_a_paper_method_rejects_a_refit_on_retrained_embeddings(inductive):
    with pytest.raises(pj.InputError, match="Only the default method"):
        pj.fuse(simulate_retraining(0), ATTRIBUTES, method="inductive", previous=inductive.model)


def test_a_paper_method_rejects_a_refit_on_other_columns(inductive):
    with pytest.raises(pj.InputError, match="has 4 attribute columns, but these have 3"):
        pj.fuse(EMBEDDINGS, ATTRIBUTES[:, :3], method="inductive", previous=inductive.model)


@pytest.fixture(scope="module")
def exact_alignment(original):
    return pj.align(original.model, ROTATED[100:200], np.arange(100, 200))


def test_a_noiseless_affine_map_is_aligned_exactly(exact_alignment):
    np.testing.assert_allclose(exact_alignment.transform(ROTATED[OLD:]), EMBEDDINGS[OLD:], atol=0.01)
    assert (exact_alignment.r2, exact_alignment.error_factors.max()) == pytest.approx((1, 1), abs=0.01)


def test_zero_embeddings_have_zero_familiarity_after_alignment(exact_alignment):
    np.testing.assert_array_equal(exact_alignment.predict(np.zeros((2, DIMENSION_COUNT))).familiarity, 0)


@pytest.mark.parametrize(
    "field", ["fused", "attributes", "observed", "held_out", "expected_error", "support", "familiarity"]
)
def test_an_alignment_returns_jax_arrays_for_jax_inputs(exact_alignment, field):
    inputs = np.float32(ROTATED[OLD:]), np.float32(ATTRIBUTES[OLD:])
    actual = getattr(exact_alignment.predict(*map(jax.numpy.asarray, inputs)), field)
    assert isinstance(actual, jax.Array)
    np.testing.assert_allclose(actual, getattr(exact_alignment.predict(*inputs), field), atol=1e-5)


def test_an_alignment_estimates_its_own_error(original):
    embeddings = simulate_retraining(1, width=12, noise=0.7)
    alignment, truth = pj.align(original.model, embeddings[:300]), TRUTH[OLD:]
    residuals = alignment.transform(embeddings[300:]) - EMBEDDINGS[300:]
    assert alignment.r2 == pytest.approx(1 - np.mean(residuals**2) / EMBEDDINGS.var(0).mean(), abs=0.03)
    aligned, baseline = alignment.predict(embeddings[OLD:]), original.model.predict(EMBEDDINGS[OLD:])
    assert compute_r2(np.vstack([TRUTH[:OLD], aligned.attributes]), TRUTH, np.arange(NODE_COUNT) < OLD) > 0.4
    assert aligned.expected_error.mean() > 1.3 * baseline.expected_error.mean()
    assert aligned.expected_error.mean() == pytest.approx(
        np.square(aligned.attributes - truth).sum(1).mean(), rel=0.3
    )


@pytest.mark.parametrize(
    ("rows", "nodes", "message"),
    [
        (simulate_retraining(0)[:30], None, "share only 30 nodes.*about 64 of the fitted nodes"),
        (simulate_retraining(0)[:300], np.arange(300)[::-1], "poorly.*would not help"),
        (simulate_retraining(0), None, "0 to 449"),
        (simulate_retraining(0)[:60], np.zeros(60, int), "60 different indices"),
    ],
)
def test_an_invalid_or_inaccurate_alignment_raises(original, rows, nodes, message):
    with pytest.raises(pj.InputError, match=message):
        pj.align(original.model, rows, nodes)
