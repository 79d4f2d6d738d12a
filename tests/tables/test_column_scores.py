"""Each kind's own metric, and the probabilities of classes and tags."""

import functools

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn_metrics

import points_jax as pj
from points_jax import report
from points_jax.tables import metrics
from points_jax.tables.encoders import base
from tests import cases
from tests.cases import NODE_COUNT
from tests.tables.one_column import fit_stored_encoder, make_predictions

EMBEDDINGS, SIGNAL, CLUSTERS = cases.make_clustered_data(3)
EMBEDDINGS = pd.DataFrame(EMBEDDINGS).rename(index="n{}".format)
OBSERVED_MASK = cases.make_alternating_mask()
RNG = np.random.default_rng(0)
TRUTH = pd.DataFrame(
    {
        "tags": np.array(["red", "blue", "blue|red"])[CLUSTERS % 3],
        "rare": SIGNAL[:, 0] + RNG.normal(0, 1, NODE_COUNT) > 2,
        "size": pd.cut(SIGNAL[:, 1], [-9, 0, 9], labels=["S", "L"]),
    },
    EMBEDDINGS.index,
)


@pytest.fixture(scope="module")
def result():
    return pj.fuse_tables(EMBEDDINGS, TRUTH[OBSERVED_MASK])


@pytest.fixture(scope="module")
def scored_labels():
    """Multi-label truth, noisy scores with ties, and sample weights."""
    weights, truth = RNG.exponential(size=300), RNG.random((300, 4)) < [0.6, 0.3, 0.2, 0.1]
    return truth, (truth + RNG.normal(size=truth.shape)).round(1), weights


def test_auc_matches_scikit_learn(scored_labels):
    truth, scores, weights = scored_labels
    expected = sklearn_metrics.roc_auc_score(truth[:, 3], scores[:, 3], sample_weight=weights)
    assert metrics.compute_auc(truth[:, 3], scores[:, 3], weights).score == pytest.approx(expected)


def test_micro_f1_matches_scikit_learn(scored_labels):
    truth, scores, weights = scored_labels
    expected = sklearn_metrics.f1_score(truth, scores > 0.5, average="micro", sample_weight=weights)
    assert metrics.compute_micro_f1(truth, scores > 0.5, truth.sum(1), weights).score == pytest.approx(
        expected
    )


def test_unseen_class_counts_as_an_error():
    truth = np.tile([-1, -1, -1, 0, 1], 100)
    metric = metrics.compute_accuracy(truth, truth.clip(0), np.ones(500))
    assert (metric.score, metric.naive, metric.verdict) == (0.4, 0.2, "weakly predicted")


def test_auc_verdict_separates_signal_from_noise_for_a_rare_boolean():
    truth, noise, weights = np.arange(1000) < 20, RNG.normal(size=(40, 1000)), np.ones(1000)
    assert all(
        metrics.compute_auc(truth, 1.3 * truth + row, weights).verdict != metrics.VERDICTS[0] for row in noise
    )
    assert sum(metrics.compute_auc(truth, row, weights).verdict != metrics.VERDICTS[0] for row in noise) <= 3


def test_each_kind_has_its_own_metric(result):
    assert result.columns["metric"].tolist() == ["F1", "AUC", "accuracy"]


def test_validation_scores_estimate_the_scores_of_imputed_cells(result):
    imputed, truth = result.completed[~OBSERVED_MASK], TRUTH[~OBSERVED_MASK]
    true_tags, imputed_tags = (table["tags"].str.get_dummies() for table in (truth, imputed))
    actual = [
        sklearn_metrics.f1_score(true_tags, imputed_tags, average="micro"),
        sklearn_metrics.roc_auc_score(truth["rare"], imputed["rare_probability"]),
        (truth["size"] == imputed["size"]).mean(),
    ]
    np.testing.assert_allclose(result.columns["score"], actual, atol=0.1)


def test_summary_names_the_metric(result):
    assert "AUC" in str(result)


def test_report_explains_the_auc(result, monkeypatch):
    monkeypatch.setattr(
        "points_jax.report.columns.compute_learning_curves", lambda result: {}
    )  # tested elsewhere
    assert "ranked above" in report.render(result)


@pytest.fixture(scope="module")
def reloaded_result(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("scores") / "model.npz"
    pj.save(result.model, path)
    return pj.predict_tables(path, EMBEDDINGS)


def test_model_file_keeps_the_scores(result, reloaded_result):
    batch_fields = ["given", "score"]
    expected = result.columns.drop(columns=batch_fields)
    pd.testing.assert_frame_equal(reloaded_result.columns.drop(columns=batch_fields), expected)


def test_model_file_keeps_an_ordered_dtype(reloaded_result):
    assert reloaded_result.completed["size"].dtype == TRUTH["size"].dtype


def test_observed_tags_have_probability_zero_or_one(result):
    probabilities = result.probabilities("tags")[OBSERVED_MASK]
    expected = TRUTH["tags"][OBSERVED_MASK].str.get_dummies()[list(probabilities)]
    np.testing.assert_array_equal(probabilities, expected)


def test_most_probable_class_is_the_completed_value(result):
    assert result.probabilities("size").idxmax(axis=1).tolist() == result.completed["size"].tolist()


def test_class_probabilities_sum_to_one(result):
    np.testing.assert_allclose(result.probabilities("size").sum(axis=1), 1)


def test_boolean_probability_column_is_the_probability_of_true(result):
    expected = result.completed["rare_probability"]
    np.testing.assert_allclose(result.probabilities("rare").iloc[:, 1], expected, atol=1e-6)


def test_probabilities_of_an_unknown_column_raise(result):
    with pytest.raises(pj.InputError, match=r"'color' names no.*'tags'"):
        result.probabilities("color")


def test_observed_class_that_the_model_lacks_has_probability_one(result):
    new = pj.predict_tables(result.model, EMBEDDINGS, pd.DataFrame({"size": ["XL"]}, ["n1"]))
    assert new.probabilities("size").loc["n1"].to_dict() == {"S": 0, "L": 0, "XL": 1}


def test_block_size_does_not_change_imputed_values(monkeypatch):
    encoder, predictions = fit_stored_encoder(list("abcabd")), make_predictions(RNG.random((50, 4)))
    expected = encoder.impute(predictions)
    monkeypatch.setattr(base, "_BLOCK_ELEMENT_COUNT", 30)
    pd.testing.assert_series_equal(encoder.impute(predictions), expected)


@pytest.mark.parametrize("name", ["likely.csv", "likely.parquet", "likely.xlsx"])
def test_command_writes_the_top_classes_in_descending_probability(name, probabilities):
    assert probabilities(name) == 0
    read_excel = functools.partial(pd.read_excel, engine="openpyxl")
    written = {"csv": pd.read_csv, "parquet": pd.read_parquet, "xlsx": read_excel}[name.split(".")[1]](name)
    first_node = written[:6]
    assert list(written)[-3:] == ["column", "value", "probability"]
    assert len(written) == 6 * NODE_COUNT
    assert first_node["column"].tolist() == ["tags", "tags", "rare", "rare", "size", "size"]
    assert (first_node["probability"].diff()[1::2] <= 0).all()


@pytest.mark.parametrize("name", ["new.csv", "likely.npy"], ids=["an input", "not a table"])
def test_command_rejects_an_unsuitable_probabilities_path(name, probabilities):
    assert probabilities(name) == 2


@pytest.fixture
def probabilities(result, points):
    """A function that runs `points predict --probabilities PATH`, and returns the exit status."""
    pj.save(result.model, "model.npz")
    EMBEDDINGS.rename_axis("id").add_prefix("d").to_csv("new.csv")
    return lambda path: points("predict", "model.npz", "new.csv", "-o", "fused.npy", "--probabilities", path)[
        0
    ]


@pytest.fixture(scope="module")
def constrained():
    """A table with an order constraint and a log-normal column, and the fit to part of its cells."""
    start, rng = SIGNAL[:, 0].round(2), np.random.default_rng(2)
    covariate = rng.normal(size=NODE_COUNT)
    spend = np.exp(1.2 * covariate + rng.normal(0, 0.2, NODE_COUNT)).round(2)
    end = start + rng.integers(9, size=NODE_COUNT) / 100
    truth = pd.DataFrame(
        {"start": start, "end": end, "covariate": covariate, "spend": spend}, EMBEDDINGS.index
    )
    end_mask = CLUSTERS % 2 + OBSERVED_MASK > 0
    observed = truth.assign(spend=truth["spend"].where(OBSERVED_MASK), end=truth["end"].where(end_mask))
    return truth, pj.fuse_tables(EMBEDDINGS, observed)


def test_summary_lists_the_constraint(constrained):
    assert "start ≤ end" in str(constrained[1])


def test_order_holds_for_fitted_and_new_nodes(constrained):
    truth, result = constrained
    new_result = pj.predict_tables(result.model, EMBEDDINGS, truth[["start"]] + 5)
    for table in (result.completed, new_result.completed):
        assert (table["start"] <= table["end"]).all()


def test_mean_of_an_observed_cell_is_its_value(constrained):
    truth, result = constrained
    np.testing.assert_array_equal(
        result.completed["spend_mean"][OBSERVED_MASK], truth["spend"][OBSERVED_MASK]
    )


def test_means_of_missing_cells_sum_to_the_true_total(constrained):
    truth, result = constrained
    expected = truth["spend"][~OBSERVED_MASK].sum()
    assert result.completed["spend_mean"][~OBSERVED_MASK].sum() == pytest.approx(expected, rel=0.15)


def test_means_use_the_observed_cells_of_their_row(constrained):
    truth, result = constrained
    assert np.corrcoef(np.log(result.completed["spend_mean"]), truth["covariate"])[0, 1] > 0.9


def test_text_has_no_score(fitted):
    text = fitted.columns[fitted.columns["kind"] == "text"]
    assert text["verdict"].tolist() == ["not filled"]
    assert text["score"].isna().all()
