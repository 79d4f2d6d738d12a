"""The detection of wrong observed values. Most tests supply their own held-out predictions."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.cli import demo
from points_jax.errors import InputError
from points_jax.method import TopKClasses
from points_jax.tables.encoders.base import ImputableEncoder
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.node_table import NodeArrays, NodeTable
from points_jax.tables.review.label_noise import compute_unlisted_factors
from points_jax.tables.review.suspects import list_suspects, score_cells
from points_jax.tables.schema import Schema

ROW_COUNT = 1000
RNG = np.random.default_rng(0)
SIGNAL, NOISE = RNG.normal(size=(2, ROW_COUNT))
GROUPS = RNG.integers(5, size=ROW_COUNT)
ERROR_MASK = np.arange(ROW_COUNT) < 15
SWAPPED = np.where(ERROR_MASK, (GROUPS + 2) % 5, GROUPS)
NAMES = np.array(["red", "green", "blue", "pink", "grey"])
AGES = np.clip(50 + 12 * SIGNAL, 15, 95)
WORDS = [[f"{name}{letter}" for letter in "abcd"] for name in NAMES]


def make_table(observed_cells, predicted=None, familiarity=1.0):
    """Builds one column, whose held-out predictions are the `predicted` cells, if any, plus small noise."""
    cells = pd.Series(list(observed_cells), name="x")
    column = fit_encoder(cells, None, decimal=".")
    schema, cells = Schema([column]), {"x": column.normalize_values(cells)}
    values = schema.encode(cells)
    estimates = np.random.default_rng(1).normal(0, 0.05 / column.width**0.5, values.shape)
    if predicted is not None:
        estimates += np.nan_to_num(
            schema.encode({"x": column.normalize_values(pd.Series(list(predicted), name="x"))})
        )
    observed, ones = ~np.isnan(values), np.ones(len(values))
    if isinstance(column, ImputableEncoder):
        observed_mask = observed[:, 0]
        truth = column.encode(cells["x"])[observed_mask]
        predictions = column.unscale_features(estimates)[observed_mask]
        column.fit_calibration(truth=truth, estimates=predictions, weights=ones[observed_mask])
    familiarity, nodes = (familiarity * ones)[:, None], np.arange(len(ones))
    arrays = NodeArrays(values, values, observed, estimates, ones, ones, familiarity, familiarity, nodes, ())
    ids = pd.RangeIndex(len(values))
    return NodeTable(
        model=None,
        schema=schema,
        arrays=arrays,
        ids=ids,
        vectors=values,
        cells=cells,
        node_indices=ids.to_numpy(),
    )


def find_suspects(table, count=None):
    return list_suspects(table, score_cells(table), count)


def make_dates(numbers):
    return (np.datetime64("2020-01-01") + numbers.astype("timedelta64[D]")).astype(str)


def make_texts(groups):
    return [" ".join([*RNG.choice(WORDS[group], 8), f"number {row}"]) for row, group in enumerate(groups)]


def test_swapped_digits_are_listed_with_the_expected_value():
    true_ages = (AGES + NOISE).round().astype(int)
    swapped_ages = np.array([int(str(age)[::-1]) for age in true_ages])
    error_indices = np.flatnonzero(np.abs(swapped_ages - true_ages) >= 18)[:15]
    suspects = find_suspects(
        make_table(np.where(np.isin(np.arange(ROW_COUNT), error_indices), swapped_ages, true_ages), AGES)
    )
    assert sorted(suspects["id"]) == error_indices.tolist()
    assert suspects["given"].tolist() == swapped_ages[suspects["id"]].tolist()
    assert np.abs(suspects["expected"] - true_ages[suspects["id"]]).max() <= 5
    assert suspects["score"].is_monotonic_decreasing


@pytest.mark.parametrize(
    ("observed_cells", "predicted"),
    [
        pytest.param(
            (170 + 9 * SIGNAL + NOISE) / np.where(ERROR_MASK, 2.54, 1), 170 + 9 * SIGNAL, id="inches"
        ),
        pytest.param(
            np.exp(3 + SIGNAL + NOISE / 10) * np.where(ERROR_MASK, 100, 1), np.exp(3 + SIGNAL), id="cents"
        ),
        pytest.param(
            make_dates(300 * SIGNAL + 10 * NOISE - 365 * ERROR_MASK), make_dates(300 * SIGNAL), id="year"
        ),
        pytest.param((SIGNAL > 0) ^ ERROR_MASK, SIGNAL > 0, id="boolean"),
        pytest.param(NAMES[SWAPPED], NAMES[GROUPS], id="class"),
        pytest.param([[NAMES[x], "all"] for x in SWAPPED], [[NAMES[x], "all"] for x in GROUPS], id="tags"),
        pytest.param(
            np.eye(5)[SWAPPED] + RNG.normal(0, 0.05, (ROW_COUNT, 5)), np.eye(5)[GROUPS], id="vector"
        ),
        pytest.param(make_texts(SWAPPED), [" ".join(WORDS[x]) for x in GROUPS], id="text"),
    ],
)
def test_errors_of_every_kind_are_listed_first(observed_cells, predicted):
    table = make_table(observed_cells, predicted)
    assert set(find_suspects(table, 15)["id"]) == set(range(15))
    assert 12 <= len(find_suspects(table)) <= 16
    assert find_suspects(table, 15)["expected"].notna().all()


@pytest.mark.parametrize(
    ("observed_cells", "predicted"),
    [
        pytest.param(SIGNAL + NOISE / 3, SIGNAL, id="normal"),
        pytest.param(SIGNAL + RNG.standard_t(3, ROW_COUNT) / 3, SIGNAL, id="heavy tails"),
        pytest.param(SIGNAL + RNG.exponential(size=ROW_COUNT), SIGNAL, id="skewed"),
        pytest.param(SIGNAL + np.exp(SIGNAL / 2) * NOISE / 4, SIGNAL, id="heteroscedastic"),
        pytest.param(
            (3 + SIGNAL + NOISE / 20).round().clip(1, 5), (3 + SIGNAL).round().clip(1, 5), id="stars"
        ),
        pytest.param(np.where(RNG.random(ROW_COUNT) < 0.05, np.exp(3 + NOISE), 0), None, id="mostly zero"),
        pytest.param(RNG.random(ROW_COUNT) < 0.01, None, id="rare"),
        pytest.param([f"c{x % 150}" for x in RNG.zipf(1.7, ROW_COUNT)], None, id="long tail"),
        pytest.param([f"c{x % 210}" for x in range(ROW_COUNT)], None, id="more classes than features"),
    ],
)
def test_natural_outliers_are_rarely_listed(observed_cells, predicted):
    assert len(find_suspects(make_table(observed_cells, predicted))) < 0.005 * ROW_COUNT


def test_typo_is_listed():
    table = make_table(["gren", *NAMES[GROUPS[1:]]], NAMES[GROUPS])
    assert find_suspects(table)["given"].tolist() == ["gren"]


def test_sentinel_is_listed_with_score_1():
    suspects = find_suspects(make_table([-999, None, *AGES[2:].round()]))
    assert (repr(suspects["given"][0]), suspects["score"].tolist()) == ("-999", [1])


def test_out_of_distribution_nodes_score_zero():
    familiarity = np.where(np.arange(ROW_COUNT) < 5, 0.4, 1)
    table = make_table(NAMES[SWAPPED], NAMES[GROUPS], familiarity)
    assert set(find_suspects(table, 10)["id"]) == set(range(5, 15))
    assert not score_cells(table).scores[0, :5].any()


def test_count_sets_the_number_of_listed_cells():
    table = make_table([None, *AGES[1:]], AGES)
    assert [len(find_suspects(table, count)) for count in (0, 7, 10**9)] == [0, 7, ROW_COUNT - 1]
    assert list(find_suspects(table, 0)) == ["id", "column", "given", "expected", "score"]


@pytest.mark.parametrize("count", [-1, 2.5])
def test_invalid_count_is_rejected(count):
    with pytest.raises(InputError, match="whole number"):
        find_suspects(make_table([None, *AGES[1:]], AGES), count)


def test_unlisted_class_is_more_probable_near_its_centroid():
    codes = np.arange(400) % 20
    circle = np.column_stack([np.cos(codes * np.pi / 10), np.sin(codes * np.pi / 10)])
    top_k = TopKClasses(codes[:, None].copy(), np.ones((400, 1)), np.zeros(400))
    codes[[0, 20]] = 1, 10
    factors = compute_unlisted_factors(20, codes, top_k, circle, np.arange(400))
    assert factors[0] > 2 > 0.5 > factors[20]
    np.testing.assert_allclose(np.delete(factors, [0, 20]), 1)


def test_columns_without_errors_have_few_suspects(fitted):
    """The example draws 20% of `interest` at random, and has no other errors."""
    assert (fitted.suspects()["column"] != "interest").sum() < 0.005 * fitted.suspect_scores.scored_count


def test_summary_counts_the_suspects(example, fitted):
    assert f"look wrong: {len(fitted.suspects())} of {example.table.count().sum():,}." in str(fitted)


def test_few_new_rows_are_scored_with_the_fitted_model(example, fitted):
    rows = pd.DataFrame({"age": [35, 110], "interest": ["music", "musci"]}, example.new_embeddings.index[:2])
    suspects = pj.predict_tables(fitted.model, example.new_embeddings, rows).suspects()
    assert sorted(map(str, suspects["given"])) == ["110", "musci"]


def test_summary_omits_suspects_without_observed_cells(example, fitted):
    assert "look wrong" not in str(pj.predict_tables(fitted.model, example.new_embeddings))


@pytest.fixture(scope="module")
def corrupted_table(example):
    return demo.inject_errors(example).table


@pytest.fixture(scope="module")
def paper_result(example, corrupted_table):
    return pj.fuse_tables(
        example.embeddings, corrupted_table, columns=["age", "lucky_number"], method="inductive"
    )


@pytest.fixture(scope="module")
def paper_prediction(example, paper_result):
    rows = pd.DataFrame({"age": [35, -999]}, example.new_embeddings.index[:2])
    return pj.predict_tables(paper_result.model, example.new_embeddings, rows)


def test_paper_methods_list_the_corrupted_cells(example, corrupted_table, paper_result):
    corrupted_mask = corrupted_table["age"].ne(example.table["age"]).fillna(False)
    assert set(paper_result.suspects(2)["id"]) == set(corrupted_table.index[corrupted_mask])


def test_suspect_cells_are_not_replaced(corrupted_table, paper_result):
    suspects = paper_result.suspects(2).set_index("id")["given"]
    assert suspects.tolist() == corrupted_table["age"][suspects.index].tolist()
    assert suspects.tolist() == paper_result.completed["age"][suspects.index].tolist()


def test_paper_methods_list_only_sentinels_for_new_nodes(paper_prediction):
    assert paper_prediction.suspects(2)[["given", "expected"]].to_numpy().tolist() == [[-999, None]]


def test_paper_methods_suggest_unknown_new_nodes(example, paper_prediction):
    assert paper_prediction.suggest(88).isin(example.new_embeddings.index[1:]).all()
