"""Predictions for new nodes."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import points_jax as pj
from tests.api.conftest import CLUSTERS, EMBEDDINGS, KNOWN, NEW, OLD, TRUTH
from tests.cases import NODE_COUNT, compute_r2, mask_rows


def test_new_nodes_are_imputed_as_accurately_as_fitted_ones(fitted):
    attributes = np.concatenate([fitted.attributes, fitted.model.predict(EMBEDDINGS[NEW]).attributes])
    known_mask = np.concatenate([KNOWN, np.zeros(200, bool)])
    assert compute_r2(attributes, TRUTH, known_mask) > compute_r2(fitted.attributes, TRUTH[OLD], KNOWN) - 0.02


def test_new_nodes_are_fused_in_the_space_of_fitted_ones(fitted):
    classifier = LogisticRegression(max_iter=500).fit(fitted.fused[:300], CLUSTERS[:300])
    baseline = classifier.score(fitted.fused[301::2], CLUSTERS[301:NODE_COUNT:2])
    assert classifier.score(fitted.model.predict(EMBEDDINGS[NEW]).fused, CLUSTERS[NEW]) > baseline - 0.05


def test_predictions_do_not_depend_on_batch_size_or_order(fitted):
    batch = fitted.model.predict(EMBEDDINGS[NEW])
    np.testing.assert_allclose(
        fitted.model.predict(EMBEDDINGS[NEW][::-1]).fused[::-1], batch.fused, atol=1e-4
    )
    few = fitted.model.predict(EMBEDDINGS[NEW][:5])
    np.testing.assert_allclose(few.fused, batch.fused[:5], atol=1e-4)
    for row in range(3):
        alone = fitted.model.predict(EMBEDDINGS[NEW][row : row + 1])
        np.testing.assert_allclose(alone.fused[0], batch.fused[row], atol=1e-4)
        np.testing.assert_allclose(alone.attributes[0], batch.attributes[row], atol=1e-4)


def test_observed_attributes_of_new_nodes_are_kept_and_reduce_the_error():
    truth = TRUTH + np.random.default_rng(0).standard_normal((len(TRUTH), 1))
    model = pj.fuse(EMBEDDINGS[OLD], mask_rows(truth[OLD], KNOWN)).model
    without, partial = (
        model.predict(EMBEDDINGS[NEW]),
        model.predict(EMBEDDINGS[NEW], truth[NEW] * [1, 1, np.nan, np.nan]),
    )
    np.testing.assert_array_equal(partial.attributes[:, :2], truth[NEW, :2])
    errors = [np.square(result.attributes - truth[NEW])[:, 2:].sum(1).mean() for result in (without, partial)]
    assert errors[1] < 0.6 * errors[0]
    assert partial.expected_error.mean() == pytest.approx(errors[1], rel=0.4)


def test_a_node_far_from_all_has_a_high_expected_error():
    model = pj.fuse(EMBEDDINGS[OLD], mask_rows(TRUTH[OLD], KNOWN)).model
    typical, far = (model.predict(EMBEDDINGS[NEW] * factor) for factor in (1, 30))
    assert np.isfinite(far.fused).all()
    assert far.expected_error.min() > 2 * np.median(typical.expected_error)


def test_sources_returns_known_nodes(fitted):
    indices, _ = fitted.model.sources(EMBEDDINGS[NEW], 3)
    assert (indices >= 0).all()
    assert KNOWN[indices].all()


def test_sources_are_sorted_by_weight(fitted):
    assert (np.diff(fitted.model.sources(EMBEDDINGS[NEW], 3).weights) <= 0).all()


def test_the_first_source_is_usually_in_the_same_cluster(fitted):
    indices, _ = fitted.model.sources(EMBEDDINGS[NEW], 3)
    assert np.mean(CLUSTERS[indices[:, 0]] == CLUSTERS[NEW]) > 0.8


def test_a_single_source_model_has_no_source_names(fitted):
    assert fitted.model.source_names == ()


def test_embeddings_of_another_width_raise(fitted):
    with pytest.raises(ValueError, match="fitted on 8 dimensions"):
        fitted.model.predict(EMBEDDINGS[:2, :5])


def test_attributes_of_another_width_raise(fitted):
    with pytest.raises(ValueError, match="4 attribute columns"):
        fitted.model.predict(EMBEDDINGS[:2], TRUTH[:2, :3])


def test_inductive_predicts_the_same_for_fitted_and_new_nodes():
    result = pj.fuse(EMBEDDINGS[OLD], mask_rows(TRUTH[OLD], KNOWN), method="inductive")
    again = result.model.predict(EMBEDDINGS[OLD][~KNOWN][:200])
    np.testing.assert_allclose(again.attributes, result.attributes[~KNOWN][:200], atol=1e-4)


def test_batches_of_any_size_compile_nothing_after_a_single_node(fitted, caplog):
    fitted.model.predict(EMBEDDINGS[:1])
    with jax.log_compiles():
        for count in (1, 2, 7, 24, 25, 129, 300):
            fitted.model.predict(EMBEDDINGS[:count])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text
