"""Constraints from observed rows hold in imputed rows; skewed columns get zeros and unbiased means."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from points_jax.tables.completion import TableImputer, build_completed_table
from points_jax.tables.constraints.constraint_set import ConstraintSet
from points_jax.tables.constraints.continuous import SumConstraint, find_orders, find_sums
from points_jax.tables.constraints.groups import find_groups
from points_jax.tables.encoders.detection import fit_encoders
from points_jax.tables.schema import Schema
from tests.tables.one_column import encode_values, fit_stored_encoder, make_predictions

ROW_COUNT = 400
RNG = np.random.default_rng(0)


def complete_table(truth):
    """Imputes `truth` from noisy predictions, with half of the rows observed and a quarter partly observed.

    Checks that observed cells are unchanged and that intervals contain their values. Returns the completed
    table and the descriptions of its constraints.
    """
    rng, row = np.random.default_rng(1), np.arange(ROW_COUNT)[:, None]
    observed_mask = (row < ROW_COUNT / 2) | ((row < 0.75 * ROW_COUNT) & (rng.random(truth.shape) < 0.5))
    schema = Schema(fit_encoders(truth[: ROW_COUNT // 2], {}))
    discovered = ConstraintSet.from_table(schema.encoders, schema.normalize_cells(truth[: ROW_COUNT // 2]))
    schema.constraints = ConstraintSet.from_settings(json.loads(json.dumps(discovered.to_settings())))
    exact = schema.encode(schema.normalize_cells(truth))
    noisy = 0.5 * exact + 0.7 * rng.normal(size=exact.shape)
    for encoder, span in schema:
        features, estimates = (encoder.unscale_features(block[:, span]) for block in (exact, noisy))
        encoder.fit_calibration(truth=features, estimates=estimates, weights=np.ones(ROW_COUNT))
    estimates = TableImputer(
        schema=schema,
        cells=schema.normalize_cells(truth.where(observed_mask)),
        node_indices=np.arange(ROW_COUNT),
        known_mask=observed_mask.any(1),
        get_predictions=lambda encoder, span: make_predictions(encoder.unscale_features(noisy[:, span])),
    )
    table = build_completed_table(
        estimates,
        pd.RangeIndex(ROW_COUNT),
        trusted_mask=np.ones(ROW_COUNT, bool),
        interval_scale=np.ones(ROW_COUNT),
    )
    assert (table[list(truth)] == truth).to_numpy()[observed_mask].all()
    for name in truth:
        assert (
            f"{name}_low" not in table
            or table[name].between(table[f"{name}_low"], table[f"{name}_high"]).all()
        )
    return table, schema.constraints.format_constraints(schema.encoders)


def test_chain_of_dates_keeps_its_order():
    days = RNG.integers(0, 900, (ROW_COUNT, 1)) + RNG.integers(1, 30, (ROW_COUNT, 3)).cumsum(1)
    dates = np.datetime64("2020-01-01") + days.astype("timedelta64[D]")
    table, descriptions = complete_table(
        pd.DataFrame({"end": dates[:, 2].astype(str), "start": dates[:, 0], "paid": dates[:, 1]})
    )
    assert descriptions == ["start ≤ paid", "paid ≤ end"]
    assert ((table["start"] < table["paid"]) & (table["paid"] < pd.to_datetime(table["end"]))).all()


def test_order_survives_rounding_to_different_steps():
    low = RNG.uniform(0, 9, ROW_COUNT).round(2)
    middle = np.ceil(low) + RNG.integers(0, 2, ROW_COUNT)
    table, _ = complete_table(pd.DataFrame({"a": low, "b": middle, "c": middle + RNG.random(ROW_COUNT)}))
    assert ((table["a"] <= table["b"]) & (table["b"] <= table["c"])).all()
    assert table["b"].dtype == np.int64


@pytest.mark.parametrize("decimals", [0, 2, 12])
def test_non_negative_terms_sum_to_their_totals(decimals):
    net, tax, post = (RNG.lognormal([5, 3, 2], [1.2, 0.5, 0.5], (ROW_COUNT, 3)).round(decimals)).T
    truth = pd.DataFrame(
        {"total": net + tax + post, "net": net, "tax": tax, "gross": net + tax, "post": post}
    )
    table, _ = complete_table(truth.round(decimals))
    totals = [table["net"] + table["tax"], table["gross"] + table["post"]]
    np.testing.assert_allclose(totals, [table["gross"], table["total"]], rtol=1e-9)
    assert (table[list(truth)] >= 0).all(axis=None)


def test_rounded_fractions_sum_to_one():
    truth = pd.DataFrame(RNG.dirichlet(np.ones(5), ROW_COUNT).round(3), columns=list("abcde"))
    table, descriptions = complete_table(truth)
    assert descriptions == ["a + b + c + d + e = 1"]
    np.testing.assert_allclose(table[list(truth)][300:].sum(axis=1), 1)
    assert (table[list(truth)] >= 0).all(axis=None)


@pytest.mark.parametrize(("class_count", "min_true_count"), [(4, 1), (5, 0)])
def test_exclusive_booleans_are_imputed_consistently(class_count, min_true_count):
    truth = pd.DataFrame(
        np.eye(class_count, dtype=int)[RNG.integers(class_count, size=ROW_COUNT), :4], columns=list("abcd")
    )
    table, descriptions = complete_table(truth.assign(other=RNG.random(ROW_COUNT) < 0.3))
    assert descriptions == [f"{'exactly' if min_true_count else 'at most'} one of a, b, c, d"]
    assert table[list(truth)].sum(axis=1).between(min_true_count, 1).all()
    assert (
        table[[f"{name}_probability" for name in truth]]
        .sum(axis=1)
        .between(min_true_count - 1e-5, 1 + 1e-5)
        .all()
    )


@pytest.mark.parametrize("row_count", [25, 400])
def test_no_constraint_is_found_among_independent_columns(row_count):
    numbers = RNG.normal(RNG.uniform(0, 9, 150), 1, (row_count, 150)).round(1)
    numbers = np.hstack([numbers, RNG.poisson(0.03, (row_count, 50))])
    assert not find_orders(numbers, [""] * 200)
    assert not find_sums(numbers)
    assert not find_groups(1.0 * (RNG.random((row_count, 200)) < RNG.uniform(0, 0.1, 200)))


def test_sum_is_found_among_many_columns_with_missing_values():
    values = RNG.normal(size=(ROW_COUNT, 200))
    values[:, 103] = values[:, 100] + values[:, 101]
    values[RNG.random(values.shape) < 0.1] = np.nan
    assert find_sums(values) == [SumConstraint([100, 101, 103], [1, 1, -1], 0)]


def fit_skewed_column(seed, sigma, zero_fraction):
    """Returns a calibrated encoder of log-normal values, predictions for other rows, and their truth."""
    rng = np.random.default_rng(seed)
    signal, other, noise = rng.normal(size=(3, 20_000))
    values = np.exp(3 + sigma * (0.8 * signal + 0.6 * noise)).round(2)
    if zero_fraction:
        propensity = signal + other + rng.normal(size=len(values))
        values *= propensity > np.quantile(propensity, zero_fraction)
    encoder = fit_stored_encoder(values[:4000])
    truth, design = (
        encode_values(encoder, values[:4000]),
        np.column_stack([np.ones(len(values)), signal, other]),
    )
    estimates = design @ np.linalg.lstsq(design[:4000], truth)[0]
    encoder.fit_calibration(truth=truth, estimates=estimates[:4000], weights=np.ones(4000))
    return encoder, make_predictions(estimates[4000:]), values[4000:]


@pytest.mark.parametrize(
    ("sigma", "zero_fraction"), [(0.2, 0.7), *itertools.product([0.8, 1.2, 1.6], [0, 0.3, 0.7])]
)
def test_means_sum_to_the_true_total(sigma, zero_fraction):
    for seed in range(3):
        encoder, predictions, truth = fit_skewed_column(seed, sigma, zero_fraction)
        assert encoder.predict_means(predictions).sum() == pytest.approx(truth.sum(), rel=0.15)


def test_zero_inflated_column_is_imputed_with_zeros_in_the_right_rows():
    encoder, predictions, truth = fit_skewed_column(0, 1, 0.7)
    zero_mask = encoder.impute(predictions) == 0
    assert 0.65 < zero_mask.mean() < 0.85
    assert (zero_mask == (truth == 0)).mean() > 0.78


def test_interval_contains_an_imputed_zero():
    encoder, predictions, truth = fit_skewed_column(0, 1, 0.7)
    low, _ = encoder.predict_interval(predictions, np.ones(len(truth)))
    assert (low <= encoder.impute(predictions)).all()
