"""Observed cells keep their value and type, and new cells are parsed in the model's unit."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz

from points_jax.errors import InputError
from points_jax.tables.encoders import parsing
from tests.tables.one_column import complete_column, encode_values, fit_stored_encoder, impute_random_rows

LONG_DECIMALS = ["1234567.123456789012345678", "1234568.500000000000000001"]
TIMESTAMPS = pd.Series(pd.to_datetime(["2024-01-31 08:00", "2024-07-01 09:30"], utc=True))


def make_arrow_series(values, dtype=None):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, dtype)))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pd.Series(["3.1", "3.10", "12E3"]), "category"),
        (pd.Series(["3.1", "3.10", "3.9"]), None),
        (pd.Series([0.1, 0.7], dtype="float32"), "category"),
        (pd.Series([Decimal("19.90"), Decimal("5.25")]), None),
        (pd.Series([Decimal(19), Decimal(5)]), None),
        (pd.Series([Decimal("1.50"), Decimal("2.50")]), "category"),
        (make_arrow_series([Decimal("19.90"), Decimal("5.25")], pa.decimal128(9, 2)), None),
        (pd.Series(pd.cut([1.0, 5.0, 9.0], 3)), None),
        (pd.Series(pd.cut([1, 5], [0, 2, np.inf], right=False)), None),
        (pd.Series(pd.interval_range(0, 2)), None),
        (pd.cut(TIMESTAMPS.dt.tz_convert("Europe/Paris"), 2), None),
        (pd.Series(pd.period_range("2024Q1", periods=2, freq="Q")), None),
        (pd.Series([datetime.time(8, 30), datetime.time(17)]), None),
        (pd.Series([uuid.UUID(int=1), uuid.UUID(int=2)]), None),
        (pd.Series([b"\xff\x00", b"ok"] * 2), None),
        (make_arrow_series([b"\xff\x00", b"ok"] * 2), None),
        (pd.Series(pd.to_datetime(["2024-01-31", "2024-02-01"])), "category"),
        (TIMESTAMPS.dt.tz_convert("dateutil/Asia/Tokyo"), None),
        (TIMESTAMPS.dt.tz_convert(tz.tzoffset("BRT", -10800)), None),
        (make_arrow_series(TIMESTAMPS.dt.tz_convert("Asia/Tokyo")), None),
        (pd.Series(pd.to_timedelta([250, 731], "ms")), None),
        (pd.Series(pd.to_timedelta([250, 731], "ns")), None),
        (make_arrow_series([250, 731], pa.duration("us")), None),
        (pd.Series([20240131, 20231201]), None),
        (pd.Series(["20240131", "20231201"]), None),
    ],
    ids=lambda case: f"{case.dtype}-{case[0]}" if isinstance(case, pd.Series) else str(case),
)
def test_observed_and_imputed_cells_keep_their_type_through_the_model_file(values, kind):
    completed, expected = complete_column(values, kind), pd.concat([values, values], ignore_index=True)
    assert completed.dtype == values.dtype
    assert list(map(repr, completed)) == list(map(repr, expected))


def test_imputed_timestamps_keep_a_dateutil_time_zone():
    assert (
        str(impute_random_rows(fit_stored_encoder(TIMESTAMPS.dt.tz_convert("dateutil/Asia/Tokyo"))).dt.tz)
        == "Asia/Tokyo"
    )


@pytest.mark.parametrize(
    "values",
    [list(map(Decimal, LONG_DECIMALS)), LONG_DECIMALS, [f"${amount}" for amount in LONG_DECIMALS]],
    ids=["typed", "text", "unit"],
)
def test_long_decimals_keep_every_digit(values):
    completed = complete_column(values)
    assert completed[:2].tolist() == list(map(Decimal, LONG_DECIMALS))
    assert [round(value, 1) for value in completed[2:]] == [Decimal("1234567.1"), Decimal("1234568.5")]


def test_long_integers_keep_every_digit_as_numbers():
    assert complete_column(["12345678901234567891", "5"], "number")[0] == 12345678901234567891


def test_floats_printed_at_full_precision_stay_floats():
    assert complete_column([f"{0.1:.18e}", f"{0.7:.18e}"]).dtype == np.float64


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([["a", 1.5], [], np.nan]),
        pd.Series([np.arange(2000.0), np.arange(3.0)]),
        pd.Series([{"a": 1}, {"a": [2]}]),
        pd.Series([b"\xff", b"\xfe", b"a"]),
        make_arrow_series([[1, 2], None, [3]]),
        make_arrow_series([{"a": 1}, {"a": 2}]),
    ],
    ids=["lists", "arrays", "structs", "bytes", "arrow lists", "arrow structs"],
)
def test_lists_structs_and_bytes_pass_through_unchanged(values):
    completed = complete_column(values)
    pd.testing.assert_series_equal(completed[: len(values)], values.rename("x"))
    assert completed[len(values) :].isna().all()


@pytest.fixture
def word_lists():
    return make_arrow_series([["drama", "crime"], ["drama"], ["crime"], ["news"]])


def test_lists_can_be_requested_as_text(word_lists):
    assert fit_stored_encoder(word_lists, "text").words == ["crime", "drama"]


def test_lists_requested_as_a_category_raise(word_lists):
    with pytest.raises(InputError, match="lists or structs"):
        fit_stored_encoder(word_lists, "category")


def test_markers_are_missing_among_numeric_codes():
    assert complete_column(["01", "02", "NA"], "category")[:3].isin(["01", "02"]).all()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["10115", "-3"], [10115, -3]),
        (["1.5", "2"], [1.5, 2]),
        (["3.1", "3.10"], None),
        (["2.0", "2.5"], None),
        (["007", "12"], None),
        (["1.2.3", "1"], None),
        (["12E3", "1"], None),
    ],
)
def test_text_becomes_numbers_only_if_the_conversion_is_lossless(texts, expected):
    assert parsing.parse_lossless_numbers(pd.Series(texts)).tolist() == (expected or texts)


@pytest.mark.parametrize("kind", [None, "number"])
@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        ("{} kg", ["154 lb"], "'lb'.*'kg'"),
        ("{} kg", ["70 kg", "154lb"], "'lb' for node '1'.*'kg'"),
        ("${}", ["€12"], r"'€'.*'\$'"),
        ("${}", ["R$ 12"], r"'R\$'.*'\$'"),
        ("{} €", ["12 USD"], "'USD'.*'€'"),
        ("{} ms", ["12 m"], "'m'.*'ms'"),
    ],
)
def test_new_cells_in_another_unit_raise(fitted, new, message, kind):
    with pytest.raises(InputError, match=message):
        encode_values(fit_stored_encoder([fitted.format(amount) for amount in (60, 75.5)], kind), new)


@pytest.mark.parametrize("kind", [None, "number"])
def test_unit_raises_if_the_model_has_none(kind):
    with pytest.raises(InputError, match=r"'%'.*without a unit"):
        encode_values(fit_stored_encoder([0.1, 0.25], kind), ["12%"])


def test_fitted_unit_may_be_respelled_or_omitted():
    assert encode_values(fit_stored_encoder(["2 days", "9 days"]), ["1 day", "3 Days", "4", "5days"])[
        :, 0
    ].tolist() == [
        1,
        3,
        4,
        5,
    ]
