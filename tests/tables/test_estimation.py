"""Estimates of means and shares, and their intervals."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.decisions.common import compute_copy_factor
from points_jax.tables.decisions.prediction_powered import Group, LabeledSample, estimate_missing_mean

ROW_COUNT, KNOWN_COUNT, DRAW_COUNT = 2000, 400, 400


def estimate_draws(targets, predictions, labeled_count, is_binary=False):
    """Treats each column as an independent draw. Returns the coverage and the median width."""
    ones = np.ones(labeled_count)
    sample = LabeledSample(targets[:labeled_count], predictions[:labeled_count], ones, is_binary)
    group = Group(ones > 0, ones, predictions[labeled_count:].mean(0), len(targets) - labeled_count)
    _, low, high = estimate_missing_mean(sample, sample.fit_slopes(), group, 0.95)
    truth = targets[labeled_count:].mean(0)
    return np.mean((low <= truth) & (truth <= high)), np.median(high - low)


@pytest.mark.parametrize("labeled_count", [8, 200, 900])
def test_interval_covers_despite_biased_predictions(labeled_count):
    signal, noise = np.random.default_rng(0).normal(size=(2, 1000, DRAW_COUNT))
    coverage, width = estimate_draws(signal + 0.5 * noise, signal + 3, labeled_count)
    assert 0.92 <= coverage <= 0.995
    assert width < 0.6 * estimate_draws(signal + 0.5 * noise, 0 * signal, labeled_count)[1]


@pytest.mark.parametrize("rate", [0.004, 0.01, 0.03])
def test_interval_covers_rare_class(rate):
    targets = (np.random.default_rng(0).random((1500, DRAW_COUNT)) < rate).astype(float)
    assert estimate_draws(targets, 0 * targets, 200, is_binary=True)[0] >= 0.93


def test_interval_scales_with_huge_values():
    signal, noise = np.random.default_rng(0).normal(size=(2, 100, 3))
    small, huge = (estimate_draws(unit * (signal + noise), unit * signal, 30)[1] for unit in (1, 1e200))
    assert huge == pytest.approx(1e200 * small)


def test_interval_covers_heavy_tail():
    targets = np.random.default_rng(0).lognormal(0, 2, (1500, DRAW_COUNT))
    assert estimate_draws(targets, 0 * targets, 200)[0] >= 0.9


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(ROW_COUNT, 6))
    noisy = vectors + 0.7 * rng.normal(size=vectors.shape)
    ids = pd.Index([f"u{index}" for index in range(ROW_COUNT)], name="id")
    color = np.array(["red", "green", "blue"])[noisy[:, :3].argmax(1)]
    columns = {
        "color": color,
        "churned": noisy[:, 3] > 1.3,
        "spend": 5 * noisy[:, 4] + 20 * (color == "red"),
        "topics": [["all", *np.array(["art", "film"])[row[4:] > 1].tolist()] for row in noisy],
    }
    return pd.DataFrame(vectors, ids), pd.DataFrame(columns, ids)


@pytest.fixture(scope="module")
def result(data):
    return pj.fuse_tables(data[0], data[1][:KNOWN_COUNT])


def assert_covered(estimates, truth, max_width):
    assert set(estimates.index) == set(truth.index)
    assert truth.reindex(estimates.index).between(estimates["low"], estimates["high"]).all(), (
        estimates,
        truth,
    )
    assert (estimates["high"] - estimates["low"]).max() < max_width


def test_share_is_covered_where_counting_imputed_values_is_biased(result, data):
    estimates = result.estimate_mean("churned")
    assert_covered(estimates, data[1][["churned"]].mean(), 0.07)
    assert result.completed["churned"].mean() < estimates["low"].item()


def test_class_and_tag_shares_are_covered(result, data):
    assert_covered(
        result.estimate_mean("color", confidence=0.99), data[1]["color"].value_counts(normalize=True), 0.1
    )
    shares = data[1]["topics"].explode().value_counts() / ROW_COUNT
    assert_covered(result.estimate_mean("topics", confidence=0.99), shares, 0.1)


@pytest.mark.parametrize("by", ["color", "churned"])
def test_means_by_imputed_group_are_covered(result, data, by):
    assert_covered(result.estimate_mean("spend", by, 0.99), data[1].groupby(by)["spend"].mean(), 8)


def test_shares_by_series_have_a_row_per_group_and_class(result, data):
    side = (data[0][0] > 0).map({False: "left", True: "right"}).rename("side")
    truth = data[1].groupby(side)["color"].value_counts(normalize=True)
    assert_covered(result.estimate_mean("color", side[::-1], 0.99), truth, 0.15)


def test_means_by_fully_observed_column_are_covered(data):
    embeddings, truth = data[0][:500], data[1][:500]
    table = truth[["color", "spend"]].assign(spend=truth["spend"][:200])
    estimates = pj.fuse_tables(embeddings, table).estimate_mean("spend", "color", 0.99)
    assert_covered(estimates, truth.groupby("color")["spend"].mean(), 3)


def test_small_group_is_nan_and_observed_group_is_exact(result, data):
    groups = pd.Series("rest", data[0].index)
    groups.iloc[:2], groups.iloc[KNOWN_COUNT - 4 : KNOWN_COUNT + 50] = "observed", "small"
    estimates = result.estimate_mean("spend", groups)
    assert estimates.loc["small"].isna().all()
    np.testing.assert_allclose(estimates.loc["observed"], data[1]["spend"][:2].mean())


def test_rows_selected_by_outcome_are_rejected(data):
    biased = pj.fuse_tables(data[0][:400], data[1][:400][data[0][4][:400] > 0.5][["spend"]])
    with pytest.raises(pj.InputError, match="'spend' cannot be validated"):
        biased.estimate_mean("spend")


def test_incomplete_number_is_rejected_as_groups(result):
    with pytest.raises(pj.InputError, match=r"'spend' has missing cells.*'category'"):
        result.estimate_mean("color", "spend")


def test_new_nodes_are_rejected(result, data):
    with pytest.raises(pj.InputError, match="Fit on all the nodes together"):
        pj.predict_tables(result.model, data[0][-5:]).estimate_mean("spend")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confidence": 95}, "`confidence` must be"),
        ({"by": "country"}, "no column 'country'"),
        ({"by": "spend"}, "grouped by itself"),
        ({"by": "topics"}, "holds lists"),
        ({"by": pd.Series([1, 2])}, "must hold the ids"),
    ],
)
def test_invalid_argument_is_rejected(result, options, message):
    with pytest.raises(pj.InputError, match=message):
        result.estimate_mean("spend", **options)


@pytest.mark.parametrize("labeled_size", [1, 4])
def test_copy_factor_counts_missing_cells_per_unknown_group(data, labeled_size):
    rng = np.random.default_rng(0)
    vectors = data[0].to_numpy()[:300].repeat(4, 0) + 0.01 * rng.normal(size=(1200, 6))
    known_mask = (rng.random(1200 // labeled_size) < 0.3).repeat(labeled_size)
    table = pd.DataFrame({"spend": np.where(known_mask, data[1]["spend"][:300].repeat(4), np.nan)})
    expected = (~known_mask).sum() / (~known_mask).reshape(-1, 4).all(1).sum()
    assert compute_copy_factor(pj.fuse_tables(vectors, table)) == pytest.approx(expected, rel=0.3)
