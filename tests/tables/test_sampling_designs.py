"""Scores describe the imputed rows, however the known rows were chosen."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.auto import training
from points_jax.auto.base_learners import regression
from tests import cases

ITEM_COUNT = 240


def make_variants(seed, copy_counts, jitter):
    """Returns near copies of items, a table of noise that the copies share, and each row's item."""
    rng = np.random.default_rng(seed)
    items = np.repeat(np.arange(ITEM_COUNT), copy_counts)
    vectors = rng.normal(size=(ITEM_COUNT, 16))[items] + rng.normal(0, jitter, (len(items), 16))
    columns = {"noise": rng.normal(size=ITEM_COUNT), "label": rng.choice(list("abcd"), ITEM_COUNT)}
    table = pd.DataFrame(columns).iloc[items].set_axis([f"n{index}" for index in range(len(items))])
    return pd.DataFrame(vectors, table.index), table, items


def compute_scores(completed, truth):
    """Returns the R² of `noise` about its known mean of 0, and the accuracy of `label`."""
    completed = completed.loc[truth.index]
    r2 = 1 - np.square(completed["noise"] - truth["noise"]).sum() / np.square(truth["noise"]).sum()
    return np.array([r2, (completed["label"] == truth["label"]).mean()])


@pytest.mark.parametrize(("copy_count", "jitter"), [(4, 0.0), (3, 0.35)])
def test_independent_labels_of_whole_groups_score_at_chance(copy_count, jitter):
    reported, actual = [], []
    for seed in range(3):
        embeddings, table, items = make_variants(seed, copy_count, jitter)
        result = pj.fuse_tables(embeddings, table[items % 2 == 0])
        reported.append(result.columns["score"])
        actual.append(compute_scores(result.completed, table[items % 2 == 1]))
    np.testing.assert_allclose(np.mean(reported, axis=0), [0, 0.25], atol=0.07)
    np.testing.assert_allclose(np.mean(actual, axis=0), [0, 0.25], atol=0.07)


def test_independent_labels_of_suggested_rows_score_at_chance():
    scores = []
    for seed in range(3):
        embeddings, table, _ = make_variants(seed, 1, 0.0)
        ids = table.index[:60]
        ids = ids.append(pj.fuse_tables(embeddings, table.loc[ids]).suggest(80))
        scores.append(pj.fuse_tables(embeddings, table.loc[ids]).columns["score"])
    np.testing.assert_allclose(np.mean(scores, axis=0), [0, 0.25], atol=0.07)


def test_only_rows_with_a_known_copy_follow_it():
    embeddings, table, items = make_variants(0, 4, 0.02)
    known_mask = (items % 3 > 0) & (np.arange(len(items)) % 4 > 0)
    result = pj.fuse_tables(embeddings, table[known_mask])
    assert compute_scores(result.completed, table[~known_mask & (items % 3 > 0)]).min() > 0.95
    assert compute_scores(result.completed, table[items % 3 == 0])[0] > -0.05
    actual = compute_scores(result.completed, table[~known_mask])
    np.testing.assert_allclose(result.columns["score"], actual, atol=0.1)


def test_new_rows_get_the_score_of_their_own_batch():
    embeddings, table, items = make_variants(0, np.where(np.arange(ITEM_COUNT) % 4, 1, 6), 0.02)
    is_last_copy = (items % 4 == 0) & (np.diff(items, append=-1) != 0)
    fitted_mask = (items < 160) & ~is_last_copy
    result = pj.fuse_tables(embeddings[fitted_mask], table[fitted_mask])
    assert result.columns["score"]["noise"] < 0.1
    new_mask, copy_mask = items >= 160, (items < 160) & is_last_copy
    new, copies = (pj.predict_tables(result.model, embeddings[mask]) for mask in (new_mask, copy_mask))
    np.testing.assert_allclose(compute_scores(new.completed, table[new_mask]), [0, 0.25], atol=0.15)
    np.testing.assert_allclose(new.columns["score"], [0, 0.25], atol=0.15)
    assert compute_scores(copies.completed, table[copy_mask]).min() > 0.9
    assert set(copies.columns["verdict"]) == {"well predicted"}


def test_score_after_suggestions_is_that_of_the_imputed_rows():
    rng = np.random.default_rng(0)
    clusters = rng.zipf(1.3, 1500) % 150
    embeddings = rng.normal(size=(150, 16))[clusters] + rng.normal(0, 0.5, (1500, 16))
    truth = pd.DataFrame({"cluster": [f"c{cluster}" for cluster in clusters]}).rename(index="n{}".format)
    embeddings, ids = pd.DataFrame(embeddings, truth.index), truth.index[:100]
    for _ in range(2):
        ids = ids.append(pj.fuse_tables(embeddings, truth.loc[ids]).suggest(100))
    result = pj.fuse_tables(embeddings, truth.loc[ids])
    accuracy = (result.completed["cluster"] == truth["cluster"]).drop(ids).mean()
    assert result.columns["held_out_score"].item() < accuracy - 0.05
    assert result.columns["score"].item() == pytest.approx(accuracy, abs=0.04)


def test_copy_does_not_hide_a_wrong_label():
    rng, clusters = np.random.default_rng(0), np.arange(300) % 3
    vectors, labels = 6 * np.eye(3, 8)[clusters] + rng.normal(size=(300, 8)), np.array(list("abc"))[clusters]
    vectors[3:9], labels[:9] = np.tile(vectors[:3], (2, 1)) + rng.normal(0, 0.02, (6, 8)), list("bca" * 3)
    table = pd.DataFrame({"label": labels}).rename(index="n{}".format)
    suspects = pj.fuse_tables(pd.DataFrame(vectors, table.index), table[:240]).suspects(9)
    assert set(suspects["id"]) == set(table.index[:9])
    assert suspects["expected"].tolist() == ["abc"[int(name[1:]) % 3] for name in suspects["id"]]


@pytest.mark.parametrize("is_nonlinear", [False, True])
def test_large_fit_keeps_the_exact_kernel_only_if_it_helps(monkeypatch, is_nonlinear):
    monkeypatch.setattr(training, "_MAX_UNPRUNED_COUNT", 500)
    monkeypatch.setattr(regression, "MAX_CENTER_COUNT", 1024)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1500, 16))
    features = np.cos(0.4 * vectors @ rng.normal(size=(16, 30))) if is_nonlinear else vectors
    values = features @ rng.normal(size=(features.shape[1], 1))
    result = pj.fuse(vectors, values[:1200], known=np.arange(1200))
    learners = result.model.predictor.imputation.ensemble.learners
    assert any(learner.is_costly for learner in learners) == is_nonlinear
    actual = cases.compute_r2(result.attributes, values, np.arange(1500) < 1200)
    assert result.report.r2 == pytest.approx(actual, abs=0.08)


@pytest.mark.parametrize("has_whole_column", [False, True])
def test_copies_in_one_region_are_no_covariate_shift(has_whole_column):
    rng = np.random.default_rng(0)
    coordinates = rng.uniform(-1, 1, (800, 2))
    coordinates = coordinates.repeat(np.where(coordinates[:, 0] > 0, 6, 1), axis=0)
    known_mask = rng.random(len(coordinates)) < 0.25
    table = pd.DataFrame({"x": np.where(known_mask, coordinates[:, 0], np.nan)})
    if has_whole_column:
        table["y"] = coordinates[:, 1]
    result = pj.fuse_tables(coordinates, table)
    assert set(result.report.validities) == {"representative"}
    assert result.trusted.mean() > 0.97
