"""A completed table that is given again, and columns that have only one observed value."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.io.read import read_attributes
from points_jax.io.write import write_frame
from points_jax.tables.marks import unmark_table

RNG = np.random.default_rng(0)
EMBEDDINGS = pd.DataFrame(RNG.normal(size=(80, 3)), pd.Index([f"n{index}" for index in range(80)], name="id"))
TABLE = pd.DataFrame(
    {
        "order": np.exp(2 * EMBEDDINGS[0] + 3).round().astype(int),
        "order_filled": EMBEDDINGS[1] > 0,
        "order_high": EMBEDDINGS[2].round(3),
        "city": np.where(EMBEDDINGS[1] > 0.5, "Oslo", "Lima"),
        "since": pd.date_range("2024-01-01", periods=80),
        "trusted": EMBEDDINGS[2] > 0,
    }
)[:50]
CHECKBOX = pd.Series(True, TABLE.index[:20], object)


@pytest.fixture(scope="module")
def first():
    return pj.fuse_tables(EMBEDDINGS, TABLE, intervals=True)


def unmark_cells(source, user_names=()):
    return unmark_table(read_attributes(source), user_names).cells


def test_user_columns_with_the_names_of_marks_are_attributes(first):
    assert first.columns.given.to_dict() == dict.fromkeys(TABLE, 50)


@pytest.mark.parametrize("extension", [".csv", ".parquet", ".xlsx"])
def test_completed_file_is_read_as_the_table_that_it_was_made_from(first, extension, tmp_path):
    write_frame(first.completed, path := tmp_path / f"completed{extension}")
    cells = unmark_cells(path)
    assert list(cells) == list(TABLE)
    assert cells[:50].notna().all(axis=None) and cells[50:].isna().all(axis=None)


def test_second_fit_on_the_completed_table_equals_the_first(first):
    second = pj.fuse_tables(EMBEDDINGS, first.completed, intervals=True)
    pd.testing.assert_frame_equal(second.completed, first.completed, check_dtype=False)
    assert "180 cells marked as filled" in str(second)


def test_prediction_reads_filled_cells_as_missing(first):
    assert pj.predict_tables(first.model, EMBEDDINGS, first.completed).known.sum() == 50


@pytest.mark.parametrize(
    "names", [["city", "city_filled", "city_probability"], ["since", "since_filled", "city", "city_filled"]]
)
def test_subset_of_a_completed_table_is_recognized(first, names):
    assert unmark_cells(first.completed[names]).city.count() == 50


def test_confirmed_cells_and_appended_rows_and_columns_are_observed(first):
    edited = first.completed.assign(since_mean=1.5)
    edited.loc["n79", "city_filled"] = False
    cells = unmark_cells(pd.concat([edited, pd.DataFrame({"city": "Rome"}, ["n80"])]))
    assert (cells.city.count(), cells.since_mean.count()) == (52, 80)


def test_kind_makes_a_mark_an_attribute(first):
    assert unmark_cells(first.completed, ["city_filled"])[["city", "city_filled"]].notna().all(axis=None)


def test_single_value_columns_with_gaps_stay_empty_until_a_refit_has_another_value(tmp_path):
    table = TABLE[["order"]].assign(
        flag=CHECKBOX, one=CHECKBOX.map({True: 1}), cross=CHECKBOX.map({True: "x"})
    )
    result = pj.fuse_tables(EMBEDDINGS, table.assign(country="US"))
    assert result.completed[["flag", "one", "cross", "country"]].count().tolist() == [20, 20, 20, 80]
    assert "the other value, such as false" in result.columns.note["flag"]
    pj.save(result.model, tmp_path / "model.npz")
    table["flag"] = table.flag.notna()
    refitted = pj.fuse_tables(EMBEDDINGS, table, previous=tmp_path / "model.npz")
    assert refitted.columns.kind[["flag", "one"]].tolist() == ["boolean", "one value"]


@pytest.mark.parametrize("value", [True, 1, "fraud"])
def test_table_that_lists_only_one_class_is_rejected(value):
    with pytest.raises(pj.InputError, match="flag: it has only one value"):
        pj.fuse_tables(EMBEDDINGS, pd.DataFrame({"flag": value}, CHECKBOX.index))
