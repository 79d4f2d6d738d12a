"""Fitted and new nodes run through the same stages, and one new module adds a base learner."""

import contextlib
import json
import pathlib
import sys

import jax
import numpy as np
import pytest

import points_jax as pj
from points_jax.auto import base_learners, pipeline
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.stats.masked_matrix import MaskedMatrix
from tests import cases
from tests.cases import NODE_COUNT, compute_r2, mask_rows

EMBEDDINGS, TRUTH, _ = cases.make_clustered_data()
KNOWN_MASK = cases.make_alternating_mask()


@pytest.fixture(scope="module")
def result():
    return pj.fuse(EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK))


@pytest.fixture(scope="module")
def predicted(result):
    """The compiled `predict_block` of the fitted nodes, each excluded from its own neighbors."""
    model = result.model
    embeddings = model.embedding_scaling.transform(EMBEDDINGS)
    values = model.attribute_scaling.transform(mask_rows(TRUTH, KNOWN_MASK))
    rows = embeddings, MaskedMatrix(values, KNOWN_MASK[:, None]), np.arange(NODE_COUNT, dtype=np.int32)
    return jax.device_get(jax.jit(pipeline.predict_block)(*rows, model.predictor, DeviceSpec.from_mesh()))


def test_predict_reproduces_the_fitted_attributes(result, predicted):
    attributes = result.model.attribute_scaling.inverse_transform(predicted.completed, np.float64)
    np.testing.assert_allclose(attributes, result.attributes, atol=1e-4)


def test_predict_reproduces_the_fitted_fused_vectors(result, predicted):
    np.testing.assert_allclose(predicted.fused, result.fused, atol=1e-4)


def test_predict_reproduces_the_fitted_expected_error(result, predicted):
    model, diagnostics = result.model, predicted.diagnostics
    errors = model.error_model(
        diagnostics.features, predicted.residual_variance_ratio, diagnostics.familiarity
    )
    np.testing.assert_allclose(
        errors * model.attribute_scaling.scale.max() ** 2, result.expected_error, rtol=1e-3
    )


def test_predict_reproduces_the_fitted_support(result, predicted):
    np.testing.assert_allclose(predicted.diagnostics.support, result.support, atol=1e-4)


SINE_LEARNER_SOURCE = """
import numpy as np

from points_jax.auto.base_learners.base import BaseLearner, LearnerFit, Prediction
from points_jax.runtime.arrays import get_namespace


class Sine(BaseLearner):
    kind = "sine"

    def fit(self, sample):
        return LearnerFit({"phases": np.arange(sample.attributes.values.shape[1], dtype=np.float32)})

    def predict(self, arrays, query):
        first = query.views["embeddings"][:, :1]
        return Prediction(get_namespace(first).sin(self.settings["frequency"] * first + arrays["phases"]))


LEARNERS = (Sine("fast_sine", frequency=60.0),)
"""
FIRST_DIMENSION = (EMBEDDINGS[:, :1] - EMBEDDINGS[:, :1].mean()) / np.sqrt(EMBEDDINGS.var(0).sum())
SINE_TRUTH = np.sin(60 * FIRST_DIMENSION + np.arange(cases.COLUMN_COUNT))


@contextlib.contextmanager
def install_sine_learner(directory):
    """Adds the module `sine` to the `base_learners` package, from a file in `directory`."""
    (directory / "sine.py").write_text(SINE_LEARNER_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base_learners, "__path__", [*base_learners.__path__, str(directory)])
        try:
            yield
        finally:
            sys.modules.pop(f"{base_learners.__name__}.sine", None)


@pytest.fixture(scope="module")
def sine_result(tmp_path_factory):
    with install_sine_learner(tmp_path_factory.mktemp("learners")):
        return pj.fuse(EMBEDDINGS, mask_rows(SINE_TRUTH, KNOWN_MASK))


@pytest.fixture(scope="module")
def sine_model_path(sine_result, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.npz"
    pj.save(sine_result.model, path)
    return path


def test_added_learner_fits_a_target_that_the_builtin_learners_cannot(sine_result):
    baseline = pj.fuse(EMBEDDINGS, mask_rows(SINE_TRUTH, KNOWN_MASK))
    assert compute_r2(baseline.attributes, SINE_TRUTH, KNOWN_MASK) < 0.2
    assert compute_r2(sine_result.attributes, SINE_TRUTH, KNOWN_MASK) > 0.95


def test_added_learner_predicts_after_save_and_load(sine_model_path, tmp_path):
    with install_sine_learner(tmp_path):
        attributes = pj.load(sine_model_path).predict(EMBEDDINGS[:200] + 0.001).attributes
    assert compute_r2(attributes, SINE_TRUTH[:200], KNOWN_MASK[:200]) > 0.95


def test_added_learner_does_not_change_an_older_model(tmp_path):
    with install_sine_learner(tmp_path):
        model = pj.load(pathlib.Path(__file__).parents[1] / "fixtures" / "format_1_auto.npz")
        expected = model.table.arrays
        np.testing.assert_allclose(model.predict(expected["embeddings"]).fused, expected["fused"], atol=1e-3)


def test_model_file_stores_the_settings_and_arrays_of_an_added_learner(sine_model_path):
    with np.load(sine_model_path) as archive:
        manifest = json.loads(archive["manifest"].tobytes())
        assert manifest["members"]["fast_sine"]["settings"] == {"frequency": 60}
        np.testing.assert_array_equal(archive["members/fast_sine/phases"], [0, 1, 2, 3])


def test_loading_an_unknown_learner_kind_raises(sine_model_path):
    with pytest.raises(pj.InputError, match=r"unknown kinds.*sine"):
        pj.load(sine_model_path)
