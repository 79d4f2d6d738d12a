"""A refit inherits the selection of columns, and its model keeps no value that its table lacks."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.column_selection import ColumnSelection
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.schema import Schema

RNG = np.random.default_rng(0)
EMBEDDINGS = pd.DataFrame(RNG.normal(size=(80, 3)), [f"n{index}" for index in range(80)])
TABLE = pd.DataFrame(
    {
        "height": EMBEDDINGS[0],
        "city": ["Ouagadougou", *np.where(EMBEDDINGS[1][1:] > 0, "Oslo", "Lima")],
        "tags": [["falconry"], *[["chess", "golf"], ["golf"]] * 39, ["chess"]],
        "bio": ["keeps axolotls at home"] * 2 + ["works at home", "rows at sea"] * 39,
        "illness": np.where(EMBEDDINGS[2] > 0, "measles", "mumps"),
        "salary": 7654321.5 + np.tile([-1.0, 1.0], 40),
        "email": EMBEDDINGS.index + "@mail.example",
    }
)[:60]
NUMBERS = TABLE[["height", "salary"]]


@pytest.fixture(scope="module")
def first():
    return pj.fuse_tables(EMBEDDINGS, TABLE, drop=["email"], kinds={"bio": "text"})


@pytest.fixture(scope="module")
def refitted(first, tmp_path_factory):
    """A refit without two rows and two more columns, from a saved model."""
    pj.save(first.model, path := tmp_path_factory.mktemp("refit") / "model.npz")
    return pj.fuse_tables(EMBEDDINGS[2:], TABLE[2:], drop=["illness", "salary"], previous=path)


def test_refit_inherits_drop_and_reports_it(refitted):
    assert list(refitted.columns.index) == ["height", "city", "tags", "bio"]
    assert "Left out as in the previous model (`include` restores a column): 'email'." in str(refitted)


@pytest.mark.parametrize("value", ["Ouagadougou", "falconry", "axolotls", "measles", "7654321"])
def test_refitted_model_lacks_removed_values(first, refitted, value, tmp_path):
    pj.save(first.model, tmp_path / "first.npz")
    pj.save(refitted.model, tmp_path / "refitted.npz")
    assert value.encode() in (tmp_path / "first.npz").read_bytes()
    assert value.encode() not in (tmp_path / "refitted.npz").read_bytes()


def test_removed_features_keep_their_positions(first, refitted):
    renamed = {old: new for old, new in zip(first.held_out, refitted.held_out, strict=True) if old != new}
    assert renamed == {
        "city=Ouagadougou": "city=(removed 2)",
        "tags=falconry": "tags=(removed 1)",
        "illness=measles": "illness=(removed 0)",
        "illness=mumps": "illness=(removed 1)",
    }
    assert not refitted.held_out[["illness=(removed 0)", "salary"]].to_numpy().any()


def test_column_that_returns_is_standardized_again():
    height, salary = (fit_encoder(column) for _, column in NUMBERS.items())
    without, returned = Schema([height]), Schema([height, salary])
    without.inherit_layout(returned.layout)
    returned.inherit_layout(without.output_layout)
    assert returned.output_layout == returned.layout


def test_refit_on_text_without_any_previous_word_has_no_vocabulary():
    encoder = fit_encoder(pd.Series(["quite new"], name="bio"), previous=fit_encoder(TABLE.bio, "text"))
    assert encoder.words == []
    assert np.isnan(encoder.encode(TABLE.bio)).all()


@pytest.mark.parametrize(
    ("previous", "requested", "include", "expected"),
    [
        (ColumnSelection(drop=["a"]), ColumnSelection(drop=["b"]), [], "c"),
        (ColumnSelection(drop=["a", "b"]), ColumnSelection(), ["a"], "ac"),
        (ColumnSelection(drop=["a"]), ColumnSelection(columns=["a", "b"]), [], "ab"),
        (ColumnSelection(columns=["a"]), ColumnSelection(), [], "a"),
        (ColumnSelection(columns=["a"]), ColumnSelection(), ["c"], "ac"),
        (ColumnSelection(columns=["a"], label="b"), ColumnSelection(), [], "ab"),
        (ColumnSelection(columns=["a"], label="b"), ColumnSelection(label=""), [], "a"),
    ],
)
def test_options_combine_with_the_previous_selection(previous, requested, include, expected):
    assert previous.apply_overrides(requested, include, {}).select_names("abc") == list(expected)


def test_options_name_the_columns_that_remain_after_the_join():
    table = NUMBERS.reset_index(names="sku").rename_axis("task_id")
    embeddings = EMBEDDINGS.rename_axis("sku")
    completed = pj.fuse_tables(embeddings, table, drop=["task_id"], marks=False).completed
    assert (completed.index.name, list(completed)) == ("sku", ["height", "salary"])
    with pytest.raises(pj.InputError, match="'sku', which is not an attribute column"):
        pj.fuse_tables(embeddings, table, drop=["sku"])


def test_label_is_inherited_until_it_is_included(monkeypatch):
    monkeypatch.setattr("points_jax.tables.pipeline.evaluate_label", lambda target, *rest: target.encoder)
    model = pj.fuse_tables(EMBEDDINGS, NUMBERS, label="salary", kinds={"salary": "category"}).model
    inherited = pj.fuse_tables(EMBEDDINGS, NUMBERS, previous=model)
    included = pj.fuse_tables(EMBEDDINGS, NUMBERS, previous=model, include=["salary"])
    assert (inherited.label.KIND, inherited.columns.kind["salary"]) == ("category", "kept")
    assert (included.label, included.columns.kind["salary"]) == (None, "number")


def test_model_without_a_selection_needs_new_columns_to_be_named(refitted):
    section = refitted.model.table
    meta = {key: value for key, value in section.meta.items() if key != "selection"}
    model = dataclasses.replace(refitted.model, table=section._replace(meta=meta))
    with pytest.raises(pj.InputError, match=r"columns 'illness', 'email'.*`drop`.*`include`"):
        pj.fuse_tables(EMBEDDINGS, TABLE, previous=model, include=["salary"])
    result = pj.fuse_tables(EMBEDDINGS, TABLE, previous=model, include=["salary"], drop=["illness", "email"])
    assert list(result.columns.index) == ["height", "city", "tags", "bio", "salary"]
