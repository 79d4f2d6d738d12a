"""The command on the sample datasets, where they are available."""

import pathlib

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from points_jax import cli

SAMPLES = pathlib.Path(__file__).parents[3] / "shared" / "data" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not in ../shared")


def test_cora_keeps_its_ids_and_observed_values(points):
    inputs = SAMPLES / "cora.emb", SAMPLES / "cora_topics.csv"
    assert points("fuse", *inputs, "-o", "fused.csv", "--completed", "completed.csv")[0] == 0
    ids = [int(line.split()[0]) for line in inputs[0].read_text().splitlines()[1:]]
    observed, completed, fused = (
        pd.read_csv(path, index_col=0) for path in (inputs[1], "completed.csv", "fused.csv")
    )
    assert len(ids) == 2708
    assert fused.index.tolist() == completed.index.tolist() == ids
    pd.testing.assert_frame_equal(completed.loc[observed.index, observed.columns], observed, check_exact=True)


@pytest.fixture(scope="module")
def twitch(tmp_path_factory):
    """The observed rows, and the true and the imputed rows of all other users."""
    directory = tmp_path_factory.mktemp("twitch")
    inputs = SAMPLES / "twitch.emb", SAMPLES / "twitch_users.csv"
    outputs = "-o", directory / "fused.parquet", "--completed", directory / "users.csv", "--intervals"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("points_jax.cli.cache.enable_compilation_cache", lambda: None)
        assert cli.main(["fuse", *map(str, inputs + outputs)]) == 0
    observed = pd.read_csv(inputs[1], index_col=0)
    truth = pd.read_csv(SAMPLES / "twitch_truth.csv", index_col=0).drop(observed.index)
    return observed, truth, pd.read_csv(directory / "users.csv", index_col=0).loc[truth.index]


def test_twitch_numbers_reach_the_documented_r2(twitch):
    _, truth, completed = twitch
    assert r2_score(np.log1p(truth["views"]), np.log1p(completed["views"])) >= 0.58
    assert r2_score(truth["days"], completed["days"]) >= 0.19


@pytest.mark.parametrize(("name", "min_auc"), [("mature", 0.69), ("partner", 0.90)])
def test_twitch_booleans_reach_the_documented_auc(twitch, name, min_auc):
    _, truth, completed = twitch
    assert roc_auc_score(truth[name], completed[f"{name}_probability"]) >= min_auc


@pytest.mark.parametrize("name", ["mature", "partner"])
def test_twitch_mean_probability_matches_the_true_rate(twitch, name):
    _, truth, completed = twitch
    assert completed[f"{name}_probability"].mean() == pytest.approx(truth[name].mean(), abs=0.03)


@pytest.mark.parametrize("name", ["days", "views"])
def test_twitch_intervals_have_nominal_coverage(twitch, name):
    _, truth, completed = twitch
    assert 0.86 <= truth[name].between(completed[f"{name}_low"], completed[f"{name}_high"]).mean() <= 0.94


def test_twitch_intervals_are_narrower_than_the_marginal_interval(twitch):
    observed, _, completed = twitch
    width = (np.log1p(completed["views_high"]) - np.log1p(completed["views_low"])).mean()
    assert width <= 0.75 * np.ptp(np.log1p(observed["views"]).quantile([0.05, 0.95]))
