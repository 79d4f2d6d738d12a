"""Imputed codes and dates are valid, sentinels and outliers are ignored, and amounts are unaffected."""

import datetime

import numpy as np
import pandas as pd
import pytest

from tests.tables.one_column import (
    complete_column,
    encode_values,
    fit_stored_encoder,
    impute_random_rows,
    make_predictions,
)

ROW_COUNT = 600


def sample_column(sampler, seed=0):
    return pd.Series(sampler(np.random.default_rng(seed)))


def sample_dates(rng):
    return pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(rng.integers(0, 900, ROW_COUNT), "D"))


def make_postal_codes(count_per_city):
    return np.add.outer([10001, 30301, 60601, 94101], np.arange(count_per_city)).ravel()


def find_ignored(encoder, values):
    return set(encoder.find_ignored_values(encoder.normalize_values(pd.Series(values, name=encoder.name))))


CODES = {
    "a few": lambda rng: rng.choice([20095, 50667, 80331, 60311], ROW_COUNT),
    "lost zeros": lambda rng: rng.choice([2134, 11201, 60614, 98103], ROW_COUNT),
    "area codes": lambda rng: rng.choice([212, 312, 415, 617], ROW_COUNT),
    "four digits": lambda rng: rng.choice(rng.integers(1000, 9999, 150), ROW_COUNT),
    "hundreds": lambda rng: rng.choice(rng.integers(10000, 99999, 300), ROW_COUNT),
    "thousands": lambda rng: rng.choice(rng.integers(10000, 99999, 4000), ROW_COUNT),
    "cities": lambda rng: rng.choice(make_postal_codes(25), ROW_COUNT),
    "large cities": lambda rng: rng.choice(make_postal_codes(800), ROW_COUNT),
    "with gaps": lambda rng: rng.choice([20095, 50667, 80331, np.nan], ROW_COUNT),
    "text": lambda rng: rng.choice(["20095", "50667", "80331"], ROW_COUNT),
    "padded text": lambda rng: [f"{code:05}" for code in rng.choice(rng.integers(0, 99999, 900), ROW_COUNT)],
}
AMOUNTS = {
    "counts": lambda rng: rng.poisson(4, ROW_COUNT),
    "hundreds": lambda rng: rng.poisson(400, ROW_COUNT),
    "narrow": lambda rng: rng.poisson(20_000, ROW_COUNT),
    "years": lambda rng: rng.choice([1987, 1998, 2003, 2011, 2024], ROW_COUNT),
    "ratings": lambda rng: rng.choice([1, 2, 3, 4, 5], ROW_COUNT, p=[0.01, 0.01, 0.03, 0.15, 0.8]),
    "prices": lambda rng: rng.choice([199, 249, 399, 999], ROW_COUNT),
    "cheap prices": lambda rng: rng.choice([4.99, 5.99, 6.99, 99.99], ROW_COUNT),
    "salaries": lambda rng: rng.choice([32_000, 45_500, 61_000, 88_000], ROW_COUNT),
    "limits": lambda rng: rng.choice([0, 10, 20, 30, 100_000], ROW_COUNT),
    "sizes": lambda rng: rng.choice([128, 256, 512], ROW_COUNT),
    "lognormal": lambda rng: rng.lognormal(3, 2.5, ROW_COUNT).round(),
    "pareto": lambda rng: rng.pareto(0.9, ROW_COUNT),
    "cauchy": lambda rng: rng.standard_cauchy(ROW_COUNT),
    "mostly zero": lambda rng: rng.lognormal(5, 1, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.04),
    "zero or large": lambda rng: rng.normal(5e4, 100, ROW_COUNT).round() * (rng.random(ROW_COUNT) < 0.7),
    "two modes": lambda rng: rng.normal(np.where(rng.random(ROW_COUNT) < 0.5, 2e4, 8e4), 2e3).round(),
    "a small far mode": lambda rng: rng.normal(np.where(rng.random(ROW_COUNT) < 0.04, 1e4, 10)),
    "signs": lambda rng: rng.integers(-1, 2, ROW_COUNT),
    "a scale": lambda rng: rng.integers(-3, 4, ROW_COUNT),
    "temperatures": lambda rng: rng.normal(6, 2.5, ROW_COUNT).round(),
    "up to 99": lambda rng: rng.integers(0, 100, ROW_COUNT),
}


@pytest.mark.parametrize("sampler", CODES.values(), ids=CODES)
def test_imputed_codes_are_observed_codes(sampler):
    values = sample_column(sampler)
    assert impute_random_rows(fit_stored_encoder(values)).isin(values.dropna()).all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "category") for name in ("zip", "PostalCode", "store_id", "region code")),
        *((name, "count") for name in ("lines_of_code", "users_per_zip", "zip_population", "paid")),
    ],
)
def test_column_name_distinguishes_codes_from_counts(name, kind):
    assert fit_stored_encoder(sample_column(AMOUNTS["counts"]), name=name).description == kind


def test_note_on_detected_codes_suggests_the_count_kind():
    assert "{'x': 'count'}" in fit_stored_encoder(sample_column(CODES["a few"])).note


@pytest.mark.parametrize("options", [{"name": "unitPrice"}, {"kind": "count"}], ids=["name", "kind"])
def test_column_name_or_requested_kind_overrides_code_detection(options):
    values = sample_column(CODES["a few"])
    assert not impute_random_rows(fit_stored_encoder(values, **options)).isin(values).all()


@pytest.mark.parametrize("sampler", AMOUNTS.values(), ids=AMOUNTS)
def test_ordinary_amounts_have_no_ignored_values(sampler):
    values = sample_column(sampler)
    encoder = fit_stored_encoder(values)
    assert (encoder.low, encoder.high) == (values.min(), values.max())
    assert not find_ignored(encoder, values)


@pytest.mark.parametrize("sampler", AMOUNTS.values(), ids=AMOUNTS)
def test_ordinary_amounts_are_imputed_with_small_quantization_error(sampler):
    values = sample_column(sampler)
    encoder = fit_stored_encoder(values)
    if encoder.log_shift is None:
        targets = np.linspace(encoder.low, encoder.high, 50)
        error = np.square(encoder.impute(make_predictions(targets[:, None])) - targets).mean()
        assert error <= max(0.25, 0.01 * values.var())


@pytest.mark.parametrize("date_format", ["%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%m", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("dtype", [int, float, str])
def test_integer_dates_are_imputed_as_valid_dates_in_the_same_format(date_format, dtype):
    truth = sample_column(sample_dates)
    imputed = impute_random_rows(fit_stored_encoder(truth.dt.strftime(date_format).astype(dtype)))
    assert imputed.dtype == ("str" if dtype is str else "int64")
    dates = pd.to_datetime(
        imputed.astype(str).str.zfill(len(truth[0].strftime(date_format))), format=date_format
    )
    assert dates.between(truth.min().replace(day=1), truth.max()).all()
    assert dates.nunique() > 20


@pytest.fixture(
    scope="module",
    params=[
        (lambda rng: rng.normal(40, 9, ROW_COUNT).round(), [-999], 30),
        (lambda rng: rng.normal(0, 9, ROW_COUNT), [-999.25], 400),
        (lambda rng: rng.normal(0, 9, ROW_COUNT).astype("float32"), [np.float32(-9999.9)], 30),
        (lambda rng: rng.normal(40, 9, ROW_COUNT).round(), [-1, 999], 20),
        (lambda rng: rng.normal(170, 9, ROW_COUNT), [1750.0], 1),
        (lambda rng: rng.normal(170, 9, ROW_COUNT), [-3e5, 1e300], 1),
        (lambda rng: rng.normal(170, 9, ROW_COUNT), [-12345.0], 40),
        (lambda rng: rng.lognormal(10, 1, ROW_COUNT).round(), [99999], 30),
        (lambda rng: rng.lognormal(3, 1.5, ROW_COUNT), [-1.0], 2),
        (lambda rng: rng.lognormal(3, 1, ROW_COUNT), [4e7], 1),
        (AMOUNTS["counts"], [-1], 30),
        (AMOUNTS["ratings"], [98, 99], 10),
        (AMOUNTS["ratings"], [-1], 1),
        (AMOUNTS["mostly zero"], [-999.0], 5),
        (CODES["a few"], [0, 99999], 30),
        (sample_dates, [pd.Timestamp("9999-12-31"), pd.Timestamp("1900-01-01")], 100),
        (sample_dates, [pd.Timestamp("2201-03-04")], 1),
        (lambda rng: sample_dates(rng).dt.date, [datetime.date(9999, 12, 31), datetime.date(1, 1, 1)], 9),
        (
            lambda rng: sample_dates(rng).dt.strftime("%Y-%m-%d"),
            ["9999-12-31", "0000-00-00", "1970-01-01"],
            9,
        ),
        (lambda rng: sample_dates(rng).dt.strftime("%d/%m/%Y"), ["31/12/9999"], 9),
        (
            lambda rng: sample_dates(rng).dt.strftime("%Y%m%d").astype(int),
            [0, 99991231, 99999999, 20210230],
            9,
        ),
    ],
    ids=lambda case: str(case[1][0]),
)
def contaminated(request):
    """A column that begins with sentinels or outliers, its encoder, those anomalies, and the other cells."""
    sampler, anomalies, repeat_count = request.param
    clean = sample_column(sampler)
    values = pd.concat([pd.Series(anomalies * repeat_count).astype(clean.dtype), clean], ignore_index=True)
    return values, fit_stored_encoder(values), anomalies, clean


def test_sentinels_and_outliers_are_ignored(contaminated):
    values, encoder, anomalies, _ = contaminated
    assert find_ignored(encoder, values) == set(anomalies)
    assert find_ignored(encoder, values[:1]) == {anomalies[0]}


def test_sentinels_and_outliers_stay_in_the_output(contaminated):
    values, *_ = contaminated
    assert complete_column(values)[: len(values)].tolist() == values.tolist()


def test_sentinels_and_outliers_do_not_affect_imputed_values(contaminated):
    _, encoder, _, clean = contaminated
    pd.testing.assert_series_equal(impute_random_rows(encoder), impute_random_rows(fit_stored_encoder(clean)))


def test_last_instant_of_year_9999_is_a_sentinel():
    last = "9999-12-31T23:59:59.9999999"
    values = [last, *sample_column(sample_dates).dt.strftime("%Y-%m-%dT%H:%M:%S")]
    assert find_ignored(fit_stored_encoder(values), values) == {last}


def test_number_sentinels_that_occur_only_in_new_rows_are_ignored():
    encoder = fit_stored_encoder(sample_column(lambda rng: rng.integers(18, 80, ROW_COUNT)))
    assert find_ignored(encoder, [-1, 17, 85, 99, 999, 4000]) == {-1, 999, 4000}
    np.testing.assert_array_equal(np.isnan(encode_values(encoder, [85, 999])[:, 0]), [False, True])


def test_date_sentinels_that_occur_only_in_new_rows_are_ignored():
    encoder = fit_stored_encoder(sample_column(sample_dates).dt.strftime("%Y-%m-%d"))
    assert find_ignored(encoder, ["2025-01-01", "1900-01-01", "9999-12-31"]) == {"1900-01-01", "9999-12-31"}
