"""The expected errors of imputed cells, compared with the truth."""

import pandas as pd
import pytest

from points_jax.tables.decisions.expected_errors import compute_expected_errors, format_difference
from points_jax.tables.encoders.detection import fit_encoder


@pytest.mark.parametrize("name", ["interest", "subscriber"])
def test_wrong_count_is_near_the_true_count(fitted, example, name):
    error = compute_expected_errors(fitted, fitted.columns)[name]
    true_count = (fitted.completed[name] != example.truth[name]).sum()
    assert error.wrong_count == pytest.approx(true_count, abs=0.06 * error.imputed_count)
    assert f"{error.wrong_count} wrong" in str(fitted)


def test_median_error_of_a_heavy_tail_is_in_the_column_unit(fitted, example):
    error = compute_expected_errors(fitted, fitted.columns)["sessions"]
    errors = (fitted.completed["sessions"] - example.truth["sessions"])[~fitted.known].abs()
    assert float(error.median_error) == pytest.approx(errors.median(), rel=0.3)


@pytest.mark.parametrize(
    ("cells", "difference", "expected"),
    [
        (["3 kg", "4.5 kg"], 1234, "1,200 kg"),
        ([0.1, 0.25], 0.01234, "0.012"),
        (["2020-01-01", "2021-01-01"], 86_400, "1 day"),
        (["2020-01-01 02:00", "2020-01-01 12:00"], 5_400, "1.5 hours"),
    ],
)
def test_difference_has_two_digits_and_a_unit(cells, difference, expected):
    assert (
        format_difference(fit_encoder(pd.Series(cells, name="x"), None, decimal="."), difference) == expected
    )
