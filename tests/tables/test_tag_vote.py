"""Columns with more tags than features. The limit is lowered to 8, so that small tables exceed it."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.encoders import tags as tags_module
from points_jax.tables.evaluation.learning_curve import compute_learning_curves

NODE_COUNT, KNOWN_COUNT, TAG_COUNT = 700, 300, 60
RNG = np.random.default_rng(0)
VECTORS = pd.DataFrame(RNG.normal(size=(NODE_COUNT, 4)), [f"n{index}" for index in range(NODE_COUNT)])
DIRECTIONS = RNG.normal(size=(4, TAG_COUNT))
TOP_CODES = np.argsort(-VECTORS.to_numpy() @ (DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=0)))[:, :2]
TAGS = [[f"tag {code}" for code in codes] for codes in TOP_CODES]


@pytest.fixture(scope="module", autouse=True)
def few_features():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tags_module, "MAX_TAG_FEATURES", 8)
        yield


def fuse_tags(rows, vectors=VECTORS, **options):
    table = pd.DataFrame({"tags": rows[:KNOWN_COUNT]}, vectors.index[:KNOWN_COUNT])
    return pj.fuse_tables(vectors, table, kinds={"tags": "tags"}, **options)


def compute_f1(predicted_rows, true_rows):
    pairs = list(zip(map(set, predicted_rows), map(set, true_rows), strict=True))
    return 2 * sum(len(left & right) for left, right in pairs) / sum(len(x) for pair in pairs for x in pair)


@pytest.fixture(scope="module")
def result():
    return fuse_tags(TAGS)


def test_tags_without_a_feature_are_imputed(result):
    imputed = result.completed["tags"].iloc[KNOWN_COUNT:]
    assert len(set(imputed.sum())) > 0.8 * TAG_COUNT
    assert compute_f1(imputed, TAGS[KNOWN_COUNT:]) > 0.6


def test_score_describes_all_tags(result):
    f1 = compute_f1(result.completed["tags"].iloc[KNOWN_COUNT:], TAGS[KNOWN_COUNT:])
    assert result.columns["score"]["tags"] == pytest.approx(f1, abs=0.05)


def test_probabilities_sum_to_the_tags_per_row(result):
    assert result.probabilities("tags").iloc[KNOWN_COUNT:].sum(axis=1).mean() == pytest.approx(2, abs=0.15)


def test_stored_model_predicts_each_node_as_the_fit_did(result, tmp_path):
    pj.save(result.model, tmp_path / "model.npz")
    predicted = pj.predict_tables(tmp_path / "model.npz", VECTORS.iloc[-3:])
    np.testing.assert_allclose(predicted.probabilities("tags"), result.probabilities("tags")[-3:], atol=1e-3)


def test_learning_curve_rises_to_the_score(result):
    scores = compute_learning_curves(result)["tags"].scores
    assert scores == sorted(scores)
    assert scores[0] > 0.35


def test_copies_do_not_vote_for_held_out_rows():
    sources = np.arange(NODE_COUNT) // 3
    random_tags = [[f"tag {code}"] for code in RNG.integers(TAG_COUNT, size=NODE_COUNT)[sources]]
    copies = VECTORS.iloc[sources].set_axis(VECTORS.index) + 1e-3 * RNG.normal(size=VECTORS.shape)
    assert fuse_tags(random_tags, copies).columns["score"]["tags"] < 0.15


def test_refit_imputes_a_new_tag(result):
    new_mask = VECTORS[0].to_numpy() > 0.5
    rows = [[*row, "new"] if has_tag else row for row, has_tag in zip(TAGS, new_mask, strict=True)]
    imputed = fuse_tags(rows, previous=result.model).completed["tags"].iloc[KNOWN_COUNT:]
    assert np.mean([("new" in row) for row in imputed] == new_mask[KNOWN_COUNT:]) > 0.9


def test_wrong_tags_without_a_feature_are_suspects(result):
    rare_tags = set(result.schema.encoders[0].levels[8:])
    rare_indices = np.flatnonzero([set(row) <= rare_tags for row in TAGS[:KNOWN_COUNT]])
    ordered = rare_indices[np.argsort(VECTORS.to_numpy()[rare_indices, 0])]
    error_indices, rows = np.concatenate([ordered[:4], ordered[-4:]]), list(TAGS)
    for index, source in zip(error_indices, error_indices[::-1], strict=True):
        rows[index] = TAGS[source]
    assert fuse_tags(rows).suspects(24)["id"].isin(VECTORS.index[error_indices]).sum() >= 5
