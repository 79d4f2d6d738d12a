import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from points_jax.config import Config
from points_jax.errors import InputError
from points_jax.sklearn import PointsImputer


@pytest.fixture(scope="module")
def dataset():
    """2-D coordinates, and a periodic function of them that is the target and is half missing."""
    coordinates = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    trait = np.sin(5 * coordinates[:, 0]) * np.cos(4 * coordinates[:, 1])
    frame = pd.DataFrame({"x": coordinates[:, 0], "trait": np.where(np.arange(400) % 2, trait, np.nan)})
    return frame.assign(y=coordinates[:, 1]).set_axis(np.arange(400) + 1000), trait


@parametrize_with_checks([PointsImputer()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_cross_validated_pipeline_beats_mean_imputation(dataset):
    points_score, mean_score = (
        cross_val_score(make_pipeline(imputer, Ridge(0.01)), *dataset, cv=2).mean()
        for imputer in (PointsImputer(), SimpleImputer())
    )
    assert points_score > mean_score + 0.25


@pytest.fixture(scope="module")
def imputer(dataset):
    return PointsImputer(["x", "y"]).set_output(transform="pandas").fit(dataset[0][:200])


def test_pandas_output_imputes_and_keeps_names_index_and_observed_values(dataset, imputer):
    test = dataset[0][200:]
    completed = imputer.transform(test)
    assert completed.notna().all(axis=None)
    pd.testing.assert_frame_equal(completed.mask(test.isna()), test)


def test_fit_exposes_the_validation_report(imputer):
    assert imputer.report_.r2 > 0.5


def test_fused_output_equals_the_model_prediction(dataset, imputer):
    test = dataset[0][200:]
    fused = copy.copy(imputer).set_params(output="fused").transform(test)
    expected = imputer.model_.predict(test[["x", "y"]].to_numpy(), test[["trait"]].to_numpy()).fused
    np.testing.assert_array_equal(fused, expected)
    assert fused.columns[0] == "fused_0"


def test_transform_rejects_missing_values_in_the_embeddings(dataset):
    with pytest.raises(InputError, match=r"Column 1 has missing values.*embedding_columns"):
        PointsImputer().fit(dataset[0].dropna()).transform(dataset[0])


@pytest.mark.parametrize("embedding_columns", [["x", "z"], 4, 0])
def test_fit_rejects_invalid_embedding_columns(dataset, embedding_columns):
    with pytest.raises(InputError, match="does not fit X"):
        PointsImputer(embedding_columns).fit(dataset[0])


def test_method_defaults_to_that_of_the_config(dataset):
    assert PointsImputer(config=Config(method="inductive")).fit(dataset[0]).model_.method == "inductive"
