"""Types that warehouses, nullable frames and other keyboards produce."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import points_jax as pj
from points_jax.api.validation import to_matrix
from points_jax.io.read import read_attributes
from points_jax.io.write import write_frame
from tests.tables.one_column import complete_column, fit_and_encode, fit_stored_encoder


@pytest.mark.parametrize(
    "array",
    [
        pa.array([datetime.date(2020, 1, day) for day in range(1, 9)]),
        pa.array([Decimal(index) / 4 for index in range(8)], pa.decimal128(12, 3)),
    ],
    ids=["date32", "decimal"],
)
def test_completed_column_keeps_its_parquet_type(tmp_path, array):
    cells = read_attributes(pa.table({"id": list("abcdefgh"), "x": array})).cells.x
    write_frame(complete_column(cells).to_frame(), tmp_path / "t.parquet")
    assert pq.read_table(tmp_path / "t.parquet")["x"].equals(pa.chunked_array([array, array]))


def test_full_width_digits_in_a_frame_are_numbers():
    assert fit_and_encode(["１２", "３．５", "7"]).ravel().tolist() == [12, 3.5, 7]


def test_note_names_minus_one_among_small_integers():
    assert "-1 counts as a value" in fit_stored_encoder([-1, 0, 1] * 20).note


def test_na_in_a_nullable_frame_is_missing():
    frame = pd.DataFrame({"x": [0.5, None], "n": [None, 2], "ok": [True, None]}).convert_dtypes()
    np.testing.assert_array_equal(to_matrix(frame, "attributes"), [[0.5, np.nan, 1], [np.nan, 2, np.nan]])


def test_error_for_one_flat_vector_names_its_shape():
    vectors = np.random.default_rng(0).normal(size=(30, 4))
    model = pj.fuse_tables(vectors, vectors[:, :1]).model
    with pytest.raises(pj.InputError, match=r"shape \(4,\)"):
        pj.predict_tables(model, vectors[0])
