"""Acceptance of imputed cells at a required precision."""

import dataclasses
import datetime
import pathlib

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.decisions.error_histogram import ErrorHistogram, ThresholdTest

ROW_COUNT, KNOWN_COUNT = 2400, 900


@pytest.fixture(scope="module")
def data():
    """Embeddings, and a table whose columns they predict with noise."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(ROW_COUNT, 6))
    noisy = vectors + 0.4 * rng.normal(size=vectors.shape)
    ids = pd.Index([f"u{index}" for index in range(ROW_COUNT)], name="id")
    columns = {
        "color": np.array(["red", "green", "blue"])[noisy[:, :3].argmax(1)],
        "active": noisy[:, 3] > 0,
        "size": 10 * noisy[:, 4],
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta((100 * noisy[:, 5]).round(), "D"),
        "topics": [["all", *np.array(["art", "film"])[row[4:] > 0].tolist()] for row in noisy],
        "noise": rng.choice(list("abc"), ROW_COUNT),
    }
    return pd.DataFrame(vectors, ids), pd.DataFrame(columns, ids)


@pytest.fixture(scope="module")
def result(data):
    return pj.fuse_tables(data[0], data[1][:KNOWN_COUNT])


def make_test(uncertainty, errors, precision, cell_uncertainty=None, weights=None):
    weights = np.ones(len(errors)) if weights is None else weights
    histogram = ErrorHistogram.from_rows(uncertainty, errors.astype(float), weights, 25)
    expected_rates = (histogram.edges * histogram.weights).cumsum() / histogram.weights.cumsum()
    cell_counts = None if cell_uncertainty is None else (cell_uncertainty[:, None] <= histogram.edges).sum(0)
    rates = histogram.compute_error_rates(0)
    return histogram.edges, ThresholdTest(
        histogram.effective_counts, rates, expected_rates, cell_counts, 1 - precision, 0.1
    )


@pytest.mark.parametrize("cell_count", [100, 3000])
def test_threshold_meets_precision_with_overconfident_probabilities(cell_count):
    rng, precisions = np.random.default_rng(0), []
    for _ in range(100):
        uncertainty = rng.random(600 + cell_count) ** 2 / 4
        errors = rng.random(len(uncertainty)) < 2 * uncertainty
        edges, test = make_test(uncertainty[:600], errors[:600], 0.9, uncertainty[600:])
        if (index := test.select_threshold()) is not None:
            precisions.append(1 - errors[600:][uncertainty[600:] <= edges[index]].mean())
    assert len(precisions) > 30
    assert np.sum(np.less(precisions, 0.9)) <= 15


@pytest.mark.parametrize(("row_count", "is_shown"), [(44, False), (45, True)])
def test_error_free_rows_need_the_binomial_minimum(row_count, is_shown):
    _, test = make_test(np.zeros(row_count), np.zeros(row_count), 0.95)
    assert (test.select_threshold() is not None) == is_shown


def test_unequal_weights_reduce_the_sample_size():
    _, test = make_test(np.zeros(60), np.zeros(60), 0.95, weights=np.repeat([1.0, 10.0], [50, 10]))
    assert test.select_threshold() is None


def test_histogram_rounds_tolerance_down():
    errors = np.random.default_rng(0).exponential(size=2000)
    histogram = ErrorHistogram.from_rows(np.zeros(2000), errors, np.ones(2000), 16)
    for tolerance in (0, 0.5, 3, 100):
        assert 0 <= histogram.compute_error_rates(tolerance)[0] - np.mean(errors > tolerance) < 0.03


@pytest.mark.parametrize("column", ["color", "active", "topics"])
def test_accepted_classes_meet_precision(result, data, column):
    accepted = result.select_accepted(column, precision=0.9)
    correct = result.completed[column].map(str) == data[1][column].map(str)
    assert not accepted[:KNOWN_COUNT].any()
    assert 0.3 < accepted[KNOWN_COUNT:].mean() < 1
    assert correct[accepted].mean() >= 0.9 > correct[KNOWN_COUNT:].mean()


def test_boolean_is_accepted_on_both_sides(result):
    acceptance = result.compute_acceptance("active", 0.95)
    completed = result.completed[acceptance.accepted]
    assert 0.3 < completed["active"].mean() < 0.7
    assert (completed["active_probability"] - 0.5).abs().min() + 0.5 == pytest.approx(
        acceptance.threshold, abs=0.005
    )
    assert acceptance.accepted_count + acceptance.review_count == ROW_COUNT - KNOWN_COUNT


def test_number_is_accepted_within_tolerance(result, data):
    accepted = result.select_accepted("size", 0.9, tolerance=8)
    assert accepted.sum() > 1000
    assert ((result.completed["size"] - data[1]["size"])[accepted].abs() <= 8).mean() >= 0.9
    assert result.compute_acceptance("size", 0.9, tolerance=4).accepted_count == 0


def test_date_tolerance_is_days_or_timedelta(result):
    counts = [
        result.compute_acceptance("joined", 0.9, tolerance=x).accepted_count
        for x in (40, 80, datetime.timedelta(80))
    ]
    assert counts[0] == 0 and counts[1] == counts[2] > 1000


def test_tag_tolerance_allows_wrong_tags(result):
    exact, inexact = (result.compute_acceptance("topics", 0.95, tolerance=x) for x in (None, 1))
    assert exact.accepted_count < inexact.accepted_count


def test_unpredictable_column_warns_and_needs_no_labels(result):
    with pytest.warns(UserWarning, match="0 of 1,500 .* more labels are unlikely"):
        assert not result.select_accepted("noise", 0.8).any()


def test_few_labels_give_a_sufficient_label_count(data):
    embeddings = data[0][:700]
    table = (embeddings[[0]] > 0).set_axis(["positive"], axis=1)
    acceptance = pj.fuse_tables(embeddings, table[:30]).compute_acceptance("positive", 0.95)
    assert acceptance.accepted_count == 0 and 15 <= acceptance.needed_label_count <= 400
    larger = pj.fuse_tables(embeddings, table[: 30 + acceptance.needed_label_count])
    assert larger.compute_acceptance("positive", 0.95).accepted_count > 200


def test_rows_selected_by_outcome_are_not_accepted(data):
    table = data[1][["size"]][:400].query("size > 5")
    acceptance = pj.fuse_tables(data[0][:400], table).compute_acceptance("size", 0.8, tolerance=15)
    assert acceptance.accepted_count == 0 and "cannot be validated" in acceptance.reason


def test_untrusted_rows_are_not_accepted(result):
    familiarity = result.arrays.familiarity.copy()
    familiarity[::2] = 0
    changed = dataclasses.replace(result, arrays=result.arrays._replace(familiarity=familiarity))
    accepted = changed.select_accepted("color", 0.8)
    assert accepted[1::2].any() and not accepted[::2].any()


def test_saved_model_accepts_independently_of_the_batch(result, data, tmp_path):
    pj.save(result.model, tmp_path / "model.npz")
    embeddings = data[0][KNOWN_COUNT:].rename(lambda name: f"new {name}")
    whole, part = (pj.predict_tables(tmp_path / "model.npz", embeddings[:count]) for count in (1500, 10))
    accepted = whole.select_accepted("color", 0.9)
    correct_mask = whole.completed["color"].to_numpy() == data[1]["color"][KNOWN_COUNT:].to_numpy()
    assert accepted.mean() > 0.3 and correct_mask[accepted].mean() >= 0.9
    pd.testing.assert_series_equal(part.select_accepted("color", 0.9), accepted[:10])


def test_model_of_earlier_release_is_rejected():
    fixtures = pathlib.Path(__file__).parents[1] / "fixtures"
    old = pj.predict_tables(fixtures / "format_1_table.npz", fixtures / "format_1_new.csv")
    name = old.columns.index[old.columns["kind"] == "category"][0]
    with pytest.raises(pj.InputError, match=r"earlier release.*Fit it again"):
        old.select_accepted(name)


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("color", {"precision": 95}, "`precision` must be above 0 and below 1"),
        ("color", {"confidence": 1}, "`confidence` must be"),
        ("color", {"tolerance": 1}, "takes no tolerance"),
        ("size", {}, "pass `tolerance`"),
        ("size", {"tolerance": -1}, "at least 0, not -1"),
        ("colour", {}, "no column 'colour'"),
    ],
)
def test_invalid_argument_is_rejected(result, column, options, message):
    with pytest.raises(pj.InputError, match=message):
        result.select_accepted(column, **options)


def test_review_lists_the_cells_that_are_not_accepted(result):
    color, size = result.compute_acceptance("color", 0.9), result.compute_acceptance("size", tolerance=1)
    marked = result.mark_accepted(color, size)
    completed, review = marked.completed, marked.review
    assert review["column"].value_counts().to_dict() == {"size": 1500, "color": color.review_count}
    assert review["answer"].isna().all()
    review = review[review["column"] == "color"]
    assert review.index.equals(completed.index[completed["color_filled"] & ~completed["color_accepted"]])
    assert review["likeliest"].str.fullmatch(r"(\w+ \(\d+%\)(; |$)){3}").all()
    assert (review["likeliest"].str.split().str[0] == review["imputed"]).all()
