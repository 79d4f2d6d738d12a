"""A refit keeps a table's kinds and features, and prediction aligns retrained embeddings by id."""

import pathlib

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax import report
from points_jax.tables.encoders import categorical
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.schema import Schema
from tests.tables.one_column import fit_stored_encoder

RNG = np.random.default_rng(0)
REMOVED_CLASS = {"interest=food": "interest=(removed 1)"}


def simulate_retraining(embeddings, noise):
    noisy = embeddings + RNG.normal(0, noise, embeddings.shape)
    return (noisy @ np.linalg.qr(RNG.normal(size=(16, 16)))[0]).sample(frac=1, random_state=0)


def compute_cosines(before, after):
    before, after = before.align(after, join="inner")
    return (before * after).sum(axis=1) / np.linalg.norm(before, axis=1) / np.linalg.norm(after, axis=1)


@pytest.fixture(scope="module")
def refitted(example, fitted):
    """A refit in which nodes, a class and a column are each removed and added."""
    embeddings = simulate_retraining(pd.concat([example.embeddings[60:], example.new_embeddings]), 0.1)
    table = example.truth.loc[example.table.index.intersection(embeddings.index)].iloc[:, ::-1]
    table = table.assign(
        interest=table.interest.replace("food", "baking"), height=RNG.normal(size=len(table))
    )
    return pj.fuse_tables(embeddings, table.drop(columns="lucky_number"), previous=fitted.model)


@pytest.mark.parametrize("frame_name", ["fused", "held_out"])
def test_refit_keeps_the_previous_space(fitted, refitted, frame_name):
    before, after = getattr(fitted, frame_name), getattr(refitted, frame_name)
    before = before.rename(columns=REMOVED_CLASS)
    assert list(after) == list(before)
    assert compute_cosines(before, after).median() > 0.9


def test_removed_column_is_held_at_its_mean(refitted):
    assert (refitted.held_out["lucky_number"].abs() < 1e-6).all()


def test_added_class_is_imputed(refitted):
    assert (refitted.completed.interest[~refitted.known] == "baking").any()


@pytest.mark.parametrize(
    "expected", ["840 nodes shared with the previous model moved", "model: 'height'", "model: 'lucky_number'"]
)
def test_summary_describes_the_refit(refitted, expected):
    assert expected in str(refitted)


def test_report_describes_the_refit(refitted, monkeypatch):
    # Learning curves are slow, and the report's tests cover them.
    monkeypatch.setattr("points_jax.report.columns.compute_learning_curves", lambda result: {})
    assert "840 nodes shared" in report.render(refitted)


def test_saved_refit_keeps_the_previous_features(fitted, refitted, tmp_path):
    pj.save(refitted.model, tmp_path / "model.npz")
    result = pj.predict_tables(tmp_path / "model.npz", refitted.embeddings[:2])
    assert list(result.held_out) == list(fitted.held_out.rename(columns=REMOVED_CLASS))


def test_refit_without_shared_ids_is_rejected(example, fitted):
    embeddings, table = (frame.rename(index="x{}".format) for frame in (example.embeddings, example.table))
    with pytest.raises(pj.InputError, match="they share 0"):
        pj.fuse_tables(embeddings, table, previous=fitted.model)


def test_refit_without_ids_is_rejected_if_the_model_has_ids(example, fitted):
    table = example.truth[:900].reset_index(drop=True)
    with pytest.raises(pj.InputError, match="only row numbers"):
        pj.fuse_tables(example.embeddings.to_numpy(), table, previous=fitted.model)


def test_output_may_not_overwrite_the_previous_model(files, points):
    pathlib.Path("model.npz").write_text("original")
    status, _, stderr = points(
        "fuse", files / "users.emb", files / "users.csv", "-o", "model.npz", "--previous", "model.npz"
    )
    assert (status, pathlib.Path("model.npz").read_text()) == (2, "original")
    assert "is also an input" in stderr


HEAVY_TAILED = np.exp(np.random.default_rng(0).normal(3, 1.5, 300)).round(2)
ORDERED = pd.CategoricalDtype(["low", "mid", "high", "top"], ordered=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (HEAVY_TAILED, HEAVY_TAILED[HEAVY_TAILED < 40].round()),
        (
            HEAVY_TAILED[HEAVY_TAILED < 40],
            np.append(np.tile(HEAVY_TAILED[HEAVY_TAILED < 8], 9), np.arange(9, 70)),
        ),
        (["25/03/2024", "01/02/2024"], ["01/02/2024", "03/04/2024"]),
        (["Basic", "Basic", "basic", "Pro", "Pro"], ["basic", "basic", "Basic", "Pro", "Pro", "Pro", "Max"]),
        (
            ["art|bio", "bio", "code|art", "bio|code", "art", "code|bio|art", "bio|art"] * 5,
            ["code", "art", "code", "dance"],
        ),
        (pd.Series(["low", "high", "top"], dtype=ORDERED), ["top", "mid", "high"]),
        (
            ["the red fox runs far away", "a red hen runs back home", "some fox eats the hen"],
            ["the red fox runs far away"],
        ),
    ],
)
def test_refit_keeps_the_features_of_a_cell(before, after):
    previous = fit_stored_encoder(before)
    encoder = fit_encoder(pd.Series(after, name="x"), previous=previous)
    assert encoder.description == previous.description
    cells = pd.DataFrame({"x": [cell for cell in after if cell not in ("Max", "dance", "mid")]})
    old = Schema([previous])
    new = Schema([encoder], inherited_layout=old.output_layout)
    actual = new.to_output_layout(new.encode(new.normalize_cells(cells)))
    np.testing.assert_allclose(actual, old.encode(old.normalize_cells(cells)), atol=1e-5)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (["1.5 kg", "2.5 kg"], ["3.5 lb", "4.5 lb"], "'lb'.*'kg'"),
        (pd.Series(["low", "high"], dtype=ORDERED), ["low", "huge"], "'huge', which has no rank"),
    ],
)
def test_cells_that_the_previous_encoder_cannot_encode_are_rejected(before, after, message):
    with pytest.raises(pj.InputError, match=message):
        fit_encoder(pd.Series(after, name="x"), previous=fit_stored_encoder(before))


def test_explicit_kind_overrides_the_previous_kind():
    assert (
        fit_encoder(pd.Series([1, 2, 3], name="x"), "category", previous=fit_stored_encoder([1, 2, 3])).KIND
        == "category"
    )


def test_class_frequencies_do_not_reorder_features():
    assert (
        fit_stored_encoder(list("aabbbc")).get_feature_names()
        == fit_stored_encoder(list("aaabbcccc")).get_feature_names()
    )
    assert (
        fit_stored_encoder(["a|b", "b", "c|b"], "tags").get_feature_names()
        == fit_stored_encoder(["c|b", "c|a"], "tags").get_feature_names()
    )


def test_refit_keeps_the_classes_that_had_features(monkeypatch):
    monkeypatch.setattr(categorical, "MAX_CLASS_FEATURES", 2)
    encoder = fit_encoder(pd.Series(list("abccddd"), name="x"), previous=fit_stored_encoder(list("aabbc")))
    assert encoder.get_feature_names() == ["x=a", "x=b", "x=(other)"]


@pytest.fixture(scope="module")
def unaligned(example, fitted):
    return pj.predict_tables(fitted.model, example.embeddings, intervals=True)


@pytest.fixture(scope="module")
def aligned(example, fitted):
    return pj.predict_tables(fitted.model, simulate_retraining(example.embeddings, 0.4), intervals=True)


@pytest.fixture(scope="module")
def unknown_ids(example):
    return example.embeddings.index.difference(example.table.index)


def test_unchanged_embeddings_are_not_aligned(unaligned):
    assert unaligned.alignment is None


def test_retrained_embeddings_are_aligned_by_id(aligned, unaligned, unknown_ids):
    assert "aligned through 900 shared nodes" in str(aligned)
    assert compute_cosines(unaligned.fused, aligned.fused)[unknown_ids].median() > 0.8


def test_alignment_widens_intervals_and_keeps_their_coverage(example, aligned, unaligned, unknown_ids):
    after, before = aligned.completed.loc[unknown_ids], unaligned.completed.loc[unknown_ids]
    assert example.truth.age[unknown_ids].between(after.age_low, after.age_high).mean() > 0.85
    assert (after.age_high - after.age_low).mean() > 1.03 * (before.age_high - before.age_low).mean()


def test_aligned_nodes_are_trusted(aligned, unknown_ids):
    assert aligned.completed.trusted[unknown_ids].mean() > 0.9
