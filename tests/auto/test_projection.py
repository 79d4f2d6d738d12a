"""The PCA projection of wide embeddings, scaled down so that it reduces 16 dimensions to 8."""

import copy

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import points_jax as pj
from points_jax.api.model import recompute_fused
from points_jax.auto import preprocessing
from tests import cases
from tests.cases import NODE_COUNT, compute_r2, mask_rows

RNG = np.random.default_rng(0)
NARROW, TRUTH, _ = cases.make_clustered_data()
WEAK_DIMENSIONS = RNG.normal(size=(NODE_COUNT, 8))
ROTATION = np.linalg.qr(RNG.normal(size=(16, 16)))[0]
WIDE = np.hstack([NARROW, 0.1 * WEAK_DIMENSIONS]) @ ROTATION + 1
KNOWN_MASK = cases.make_alternating_mask()
ATTRIBUTES = mask_rows(TRUTH, KNOWN_MASK)


@pytest.fixture(scope="module", autouse=True)
def lower_projection_thresholds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocessing, "MIN_PROJECTED_NODE_COUNT", NODE_COUNT)
        patch.setattr(preprocessing, "_PROJECTION_WIDTHS", (8,))
        yield


@pytest.fixture(scope="module")
def result():
    return pj.fuse(WIDE, ATTRIBUTES)


@pytest.fixture(scope="module")
def loaded_model(result, tmp_path_factory):
    return save_and_load(result.model, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def read_only_fit():
    embeddings = WIDE.copy()
    embeddings.flags.writeable = False
    return embeddings, pj.fuse(embeddings, ATTRIBUTES)


def save_and_load(model, directory):
    pj.save(model, directory / "model.npz")
    return pj.load(directory / "model.npz")


def get_projection(result):
    return result.model.predictor.preprocessing.projection


def assert_models_equal(model, expected):
    np.testing.assert_array_equal(model.embeddings, expected.embeddings)
    np.testing.assert_array_equal(model.predict(WIDE[:5]).fused, expected.predict(WIDE[:5]).fused)


def test_wide_embeddings_are_projected(result):
    assert get_projection(result).axes.shape == (16, 8)


def test_projection_preserves_imputation_r2(result):
    expected = compute_r2(pj.fuse(NARROW, ATTRIBUTES).attributes, TRUTH, KNOWN_MASK)
    assert compute_r2(result.attributes, TRUTH, KNOWN_MASK) == pytest.approx(expected, abs=0.01)


def test_fused_vectors_contain_the_discarded_dimensions(result):
    design = np.column_stack([result.fused, np.ones(NODE_COUNT)])
    assert np.linalg.lstsq(design, WEAK_DIMENSIONS)[1].max() < 0.1 * NODE_COUNT


def test_loaded_model_returns_the_full_embeddings(loaded_model):
    np.testing.assert_allclose(loaded_model.embeddings, WIDE, atol=1e-5)


def test_loaded_model_reproduces_the_fused_vectors(result, loaded_model):
    np.testing.assert_allclose(recompute_fused(loaded_model, np.arange(NODE_COUNT)), result.fused, atol=1e-3)


def test_refit_aligns_with_the_loaded_model(result, loaded_model):
    refit = pj.fuse(WIDE, ATTRIBUTES, previous=loaded_model)
    assert np.square(refit.fused - result.fused).mean() < 1e-3 * result.fused.var(0).mean()


def test_read_only_embeddings_are_not_copied(read_only_fit):
    embeddings, shared = read_only_fit
    assert get_projection(shared).full_embeddings.rows.source is embeddings


def test_read_only_embeddings_give_the_same_fused_vectors(read_only_fit, result):
    np.testing.assert_array_equal(read_only_fit[1].fused, result.fused)


def test_model_with_shared_embeddings_equals_one_with_a_copy(read_only_fit, result, tmp_path):
    shared = read_only_fit[1].model
    for model in (shared, save_and_load(shared, tmp_path), copy.deepcopy(shared)):
        assert_models_equal(model, result.model)


def test_model_with_shared_embeddings_predicts_a_single_row(read_only_fit, result):
    expected = result.model.predict(WIDE[:1]).fused
    np.testing.assert_allclose(read_only_fit[1].model.predict(WIDE[:1]).fused, expected)


def test_read_only_view_of_a_writable_array_is_copied(result):
    base = WIDE.copy()
    view = base.view()
    view.flags.writeable = False
    model = pj.fuse(view, ATTRIBUTES).model
    base[:] = 0
    assert_models_equal(model, result.model)


def test_zero_strength_preserves_cosine_distances():
    fused = pj.fuse(WIDE, ATTRIBUTES, config=pj.Config(strength=0)).fused
    np.testing.assert_allclose(pdist(fused, "cosine"), pdist(WIDE, "cosine"), atol=1e-4)


@pytest.mark.parametrize("needs_weak_dimension", [False, True])
def test_projection_is_skipped_only_if_a_column_needs_a_weak_dimension(needs_weak_dimension):
    attributes = np.hstack([TRUTH[:, :3], WEAK_DIMENSIONS[:, :1]]) if needs_weak_dimension else TRUTH
    result = pj.fuse(np.hstack([NARROW, 0.5 * WEAK_DIMENSIONS]) @ ROTATION, attributes)
    assert (get_projection(result).axes is None) == needs_weak_dimension
