"""`fuse_tables` and `predict_tables`, on the demo's synthetic users."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

import points_jax as pj
from points_jax.errors import InputError, TooLargeError
from points_jax.tables import pipeline, read_sources
from points_jax.tables.evaluation import label_evaluation

NUMERIC_COLUMNS = ["age", "lucky_number"]


@pytest.fixture(scope="module")
def truth(example, fitted):
    """The true attributes of the users who have no row."""
    return example.truth[~fitted.known]


@pytest.fixture(scope="module")
def imputed(fitted):
    """The completed table for the users who have no row."""
    return fitted.completed[~fitted.known]


@pytest.mark.parametrize("frame_name", ["fused", "completed", "held_out"])
def test_rows_follow_the_embeddings(example, fitted, frame_name):
    index = getattr(fitted, frame_name).index
    assert (index.name, index.tolist()) == ("user", example.embeddings.index.tolist())


def test_observed_cells_are_unchanged(example, fitted):
    assert list(fitted.completed)[:7] == list(example.table)
    for name, cells in example.table.items():
        assert fitted.completed[name][cells.dropna().index].tolist() == cells.dropna().tolist()


def test_column_kinds_are_detected(fitted):
    expected = ["count", "heavy-tailed count", "category", "date", "boolean", "count", "text"]
    assert fitted.columns["kind"].tolist() == expected


def test_imputed_counts_are_integers_in_the_observed_range(example, imputed):
    observed = example.table["sessions"]
    assert imputed["sessions"].dtype == np.int64
    assert imputed["sessions"].between(observed.min(), observed.max()).all()


@pytest.mark.parametrize(
    ("name", "transform", "min_r2"),
    [
        ("sessions", np.log1p, 0.4),
        ("age", np.asarray, 0.4),
        ("joined", lambda dates: np.array(list(dates), "datetime64[D]").astype(int), 0.2),
    ],
)
def test_continuous_columns_are_predicted(truth, imputed, name, transform, min_r2):
    assert r2_score(transform(truth[name]), transform(imputed[name])) > min_r2


def test_categories_are_predicted(truth, imputed):
    assert (imputed["interest"] == truth["interest"]).mean() > 0.65


def test_booleans_are_predicted(truth, imputed):
    assert roc_auc_score(truth["subscriber"], imputed["subscriber_probability"]) > 0.75


def test_text_is_not_imputed(imputed):
    assert imputed["review"].isna().all()


def test_imputed_cells_are_marked_individually(example, fitted):
    observed_mask = example.table.reindex(fitted.ids).notna()
    assert observed_mask["sessions"].sum() > observed_mask["age"].sum()
    for name in observed_mask.columns.drop("review"):
        np.testing.assert_array_equal(fitted.completed[f"{name}_filled"], ~observed_mask[name])


def test_only_user_columns_remain_without_marks_and_intervals(example, fitted):
    assert list(dataclasses.replace(fitted, marks=False, intervals=False).completed) == list(example.table)


def test_probabilities_are_calibrated(truth, imputed):
    accuracy = (imputed["interest"] == truth["interest"]).mean()
    assert imputed["interest_probability"].mean() == pytest.approx(accuracy, abs=0.06)
    assert imputed["subscriber_probability"].mean() == pytest.approx(truth["subscriber"].mean(), abs=0.05)


@pytest.mark.parametrize("name", ["age", "sessions", "joined", "lucky_number"])
def test_intervals_cover_the_imputed_value_and_90_percent_of_true_values(truth, imputed, name):
    low, high = imputed[f"{name}_low"], imputed[f"{name}_high"]
    assert 0.84 < truth[name].between(low, high).mean() < 0.96
    assert imputed[name].between(low, high).all()


def test_verdicts_distinguish_signal_from_noise(fitted):
    assert fitted.columns.loc["sessions", "verdict"] == "well predicted"
    assert fitted.columns.loc["lucky_number", "verdict"] == "no better than the average"


def test_summary_shows_verdicts(fitted):
    assert "no better than the average" in next(line for line in str(fitted).split("\n") if "lucky" in line)


def test_reordered_frames_give_the_result_of_files_and_are_not_modified(example, fitted):
    table = example.table[::-1].replace({"interest": {"food": " food "}}).fillna({"age": -999})
    table["lucky_number"] = table["lucky_number"].astype(float).astype("Sparse[float]")
    original = table.copy()
    result = pj.fuse_tables(example.embeddings, table, missing=[-999])
    np.testing.assert_allclose(result.fused, fitted.fused, atol=1e-4)
    pd.testing.assert_frame_equal(table, original)


@pytest.fixture(scope="module")
def result_with_unused_columns(example):
    table = example.table.assign(age_filled=7, blank=np.nan, junk=1.0)
    return pj.fuse_tables(example.embeddings, table, drop=["junk"], kinds={"age_filled": "keep"})


def test_unused_columns_do_not_affect_the_fusion(result_with_unused_columns, fitted):
    np.testing.assert_allclose(result_with_unused_columns.fused, fitted.fused, atol=1e-4)


def test_dropped_column_is_omitted(result_with_unused_columns):
    assert "junk" not in result_with_unused_columns.completed


def test_empty_column_stays_empty_and_is_reported(result_with_unused_columns):
    assert result_with_unused_columns.completed["blank"].isna().all()
    assert "blank: it has no value, and is left empty" in str(result_with_unused_columns)


def test_added_column_is_renamed_on_a_name_collision(result_with_unused_columns, example, fitted):
    completed = result_with_unused_columns.completed
    assert completed["age_filled"].dropna().tolist() == [7] * len(example.table)
    assert completed["age_filled_"].equals(fitted.completed["age_filled"])


def test_paper_methods_concatenate_in_original_units(example):
    result = pj.fuse_tables(example.embeddings, example.table, columns=NUMERIC_COLUMNS, method="inductive")
    fused, attributes = result.fused.to_numpy(), result.completed[NUMERIC_COLUMNS]
    assert list(result.completed) == [*NUMERIC_COLUMNS, "age_filled", "lucky_number_filled", "trusted"]
    np.testing.assert_array_equal(fused[:, :-2], example.embeddings)
    np.testing.assert_array_equal(fused[result.known, -1], attributes["lucky_number"][result.known])
    assert np.median(np.abs(fused[:, -2:] - attributes)) <= 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["agee"]}, "`columns` names 'agee'.*has 'age'"),
        ({"kinds": {"town": "category"}}, "`kinds` names 'town'"),
        ({"columns": ["age"], "drop": ["age"]}, "No attribute column is left"),
        ({"columns": ["age"], "label": "age"}, "No column can be fused"),
        ({"label": "review"}, "is text, which cannot be scored"),
        ({"nodes": "some"}, "`nodes` must be 'embedded' or 'all'"),
    ],
)
def test_invalid_options_are_rejected(example, options, message):
    with pytest.raises(InputError, match=message):
        pj.fuse_tables(example.embeddings, example.table, **options)


def test_oversized_job_is_rejected_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(read_sources, "read_embedding_shape", lambda path: (2_000_000_000, 512))
    with pytest.raises(TooLargeError, match="GiB"):
        pj.fuse_tables(tmp_path / "absent.emb", tmp_path / "absent.csv")


def test_every_size_check_receives_the_mesh(files, monkeypatch):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("nodes",))
    check_size, received_meshes = pipeline.check_size, []

    def record_mesh(*shape, **options):
        received_meshes.append(options.get("mesh"))
        check_size(*shape, **options)

    def stop_before_fit(*arguments, **options):
        raise InterruptedError

    monkeypatch.setattr(pipeline, "check_size", record_mesh)
    monkeypatch.setattr(pipeline, "fuse_arrays", stop_before_fit)
    with pytest.raises(InterruptedError):
        pj.fuse_tables(files / "users.emb", files / "users.csv", mesh=mesh)
    assert received_meshes == [mesh] * 3  # after the header, the attributes, and the encoders


@pytest.fixture(scope="module")
def new_rows(example):
    cells = {"age": [71, None], "interest": [None, "opera"], "review": ["vinyl guitar", None], "shoe": [1, 2]}
    return pd.DataFrame(cells, example.new_embeddings.index[:2].tolist())


@pytest.fixture(scope="module")
def prediction(example, fitted, new_rows, tmp_path_factory):
    """The result of a saved model for new nodes, two of which have rows."""
    path = tmp_path_factory.mktemp("model") / "model.npz"
    pj.save(fitted.model, path)
    return pj.predict_tables(path, example.new_embeddings, new_rows, intervals=True)


def test_saved_model_gives_the_same_fused_vectors(example, fitted, new_rows, prediction):
    expected = pj.predict_tables(fitted.model, example.new_embeddings, new_rows).fused
    pd.testing.assert_frame_equal(prediction.fused, expected)


def test_prediction_has_the_columns_of_the_fit(fitted, prediction):
    assert list(prediction.completed) == list(fitted.completed)
    assert list(prediction.fused) == list(fitted.fused)


def test_prediction_keeps_observed_cells(new_rows, prediction):
    first, second = (prediction.completed.loc[node] for node in new_rows.index)
    assert first[["age", "age_filled", "review"]].tolist() == [71, False, "vinyl guitar"]
    assert second[["interest", "interest_filled", "age_filled"]].tolist() == ["opera", False, True]


def test_prediction_imputes_every_cell_except_text(prediction):
    assert prediction.completed.drop(columns="review").notna().all(axis=None)


def test_prediction_reports_unknown_columns(prediction):
    assert "left out: 'shoe'" in str(prediction)


def test_prediction_without_attributes_has_the_dtypes_and_accuracy_of_the_fit(example, fitted, truth):
    truth = truth[: len(example.new_embeddings)]
    completed = pj.predict_tables(fitted.model, example.embeddings.loc[truth.index], intervals=True).completed
    pd.testing.assert_series_equal(completed.dtypes.drop("review"), fitted.completed.dtypes.drop("review"))
    assert r2_score(truth["age"], completed["age"]) > 0.3


@pytest.fixture(scope="module")
def barely_overlapping(example):
    """Embeddings of three fitted nodes, and many new ones."""
    return pd.concat([example.embeddings[:3], example.new_embeddings[3:]])


def test_rounded_embeddings_do_not_count_as_retrained(fitted, barely_overlapping):
    assert len(pj.predict_tables(fitted.model, barely_overlapping.round(2)).fused) == len(barely_overlapping)


def test_retrained_embeddings_with_too_few_shared_ids_are_rejected(fitted, barely_overlapping):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    with pytest.raises(InputError, match=r"share only 3 nodes.*at least 50.*previous"):
        pj.predict_tables(fitted.model, barely_overlapping @ rotation)


def test_rescaled_embeddings_do_not_count_as_retrained_under_cosine_distance(example):
    config = pj.Config(method="inductive", distance="cosine")
    model = pj.fuse_tables(example.embeddings, example.table, columns=NUMERIC_COLUMNS, config=config).model
    original, scaled = (pj.predict_tables(model, scale * example.embeddings[:9]) for scale in (1, 8))
    pd.testing.assert_frame_equal(scaled.completed, original.completed)


def test_prediction_rejects_another_dimension_count(example, fitted):
    with pytest.raises(InputError, match="16 dimensions, but these embeddings have 5"):
        pj.predict_tables(fitted.model, example.new_embeddings.iloc[:, :5])


def test_prediction_rejects_a_table_without_any_fitted_column(example, fitted):
    table = pd.DataFrame({"shoe": [41]}, example.new_embeddings.index[:1])
    with pytest.raises(InputError, match="none of the model's columns"):
        pj.predict_tables(fitted.model, example.new_embeddings, table)


def test_prediction_rejects_a_model_fitted_on_arrays(example, fitted):
    with pytest.raises(InputError, match="fitted on arrays"):
        pj.predict_tables(dataclasses.replace(fitted.model, table=None), example.new_embeddings)


def test_prediction_rejects_a_damaged_table_section(example, fitted):
    damaged = pj.Section(meta=fitted.model.table.meta, arrays={})
    with pytest.raises(InputError, match="damaged"):
        pj.predict_tables(dataclasses.replace(fitted.model, table=damaged), example.new_embeddings)


@pytest.fixture(scope="module")
def named_dimension_model(example):
    return pj.fuse_tables(example.embeddings, example.table).model


@pytest.mark.parametrize(
    "transform",
    [lambda frame: frame.iloc[:, ::-1], lambda frame: frame.add_prefix("other_")],
    ids=["reordered", "renamed"],
)
def test_dimensions_are_matched_by_name_or_else_by_position(
    example, named_dimension_model, tmp_path, transform
):
    pj.save(named_dimension_model, tmp_path / "model.npz")
    actual = pj.predict_tables(tmp_path / "model.npz", transform(example.new_embeddings)).completed
    pd.testing.assert_frame_equal(
        actual, pj.predict_tables(named_dimension_model, example.new_embeddings).completed
    )


def test_array_dimensions_are_matched_by_position(example, named_dimension_model):
    expected = pj.predict_tables(named_dimension_model, example.new_embeddings).completed
    actual = pj.predict_tables(named_dimension_model, example.new_embeddings.to_numpy()).completed
    pd.testing.assert_frame_equal(actual.set_axis(expected.index), expected, check_exact=True)


def test_partly_matching_dimension_names_are_rejected(example, named_dimension_model):
    with pytest.raises(InputError, match="they lack 'v3' and the model lacks 'tokens'"):
        pj.predict_tables(named_dimension_model, example.new_embeddings.rename(columns={"v3": "tokens"}))


CODES = ["1", "1.5", "2.50", "3", "4", "5"]
CODED_COLUMNS = ["age", "interest", "lot", "shelf"]


@pytest.fixture(scope="module")
def coded_table(example):
    """The example with codes that look like numbers, and a sentinel for missing ages."""
    codes = dict(zip(sorted(set(example.table["interest"])), CODES, strict=True))
    return example.table.replace({"interest": codes}).fillna({"age": -999}).assign(lot="1.50", shelf=7)


@pytest.fixture(scope="module")
def coded_result(example, coded_table, tmp_path_factory):
    path = tmp_path_factory.mktemp("coded") / "users.csv"
    coded_table.to_csv(path)
    return pj.fuse_tables(
        example.embeddings, path, kinds={"interest": "category", "lot": "keep", "shelf": "keep"}
    )


def test_text_file_keeps_its_codes_and_sentinels(coded_table, coded_result):
    actual = coded_result.completed.loc[coded_table.index, CODED_COLUMNS]
    assert actual.to_dict() == coded_table[CODED_COLUMNS].to_dict()


def test_sentinels_are_ignored_and_reported(example, coded_result):
    assert coded_result.completed["age"][~coded_result.known].min() >= example.table["age"].min()
    assert f"not used: -999 ({example.table['age'].isna().sum()}×)" in str(coded_result)


def test_prediction_keeps_codes_and_reports_sentinels_of_a_text_file(example, coded_result, tmp_path):
    node = example.new_embeddings.index[0]
    (tmp_path / "new.csv").write_text(f"user,age,interest,lot,shelf\n{node},9999,2.50,2.50,8\n")
    result = pj.predict_tables(coded_result.model, example.new_embeddings, tmp_path / "new.csv")
    assert result.completed.loc[node, CODED_COLUMNS].tolist() == [9999, "2.50", "2.50", 8]
    assert set(result.completed["interest"]) <= set(CODES)
    assert "not used: 9999 (1×)" in str(result)


@pytest.fixture(scope="module")
def labeled_result(example):
    """The label thresholds a column of noise, so only the attributes can predict it."""
    table = example.table.assign(lucky=example.table["lucky_number"] > 50)
    return pj.fuse_tables(example.embeddings, table, label="lucky")


def test_label_is_neither_fused_nor_imputed(example, fitted, labeled_result):
    np.testing.assert_allclose(labeled_result.fused, fitted.fused, atol=1e-4)
    assert labeled_result.completed["lucky"].count() == len(example.table)


def test_label_evaluation_detects_the_gain_from_attributes(labeled_result):
    scores = labeled_result.label.scores[label_evaluation.UNMASKED]
    assert scores[[label_evaluation.NAIVE, label_evaluation.FUSED]].min() > 0.9
    assert scores[label_evaluation.EMBEDDINGS] < 0.6
    assert labeled_result.label.describe_gain(label_evaluation.UNMASKED).startswith("better")


def test_masked_attributes_do_not_leak_into_the_label_evaluation(labeled_result):
    assert labeled_result.label.scores[label_evaluation.MASKED].max() < 0.6


def test_summary_shows_the_label_evaluation(labeled_result):
    assert "AUC from" in str(labeled_result)


def test_label_is_evaluated_on_a_sample_of_a_large_input(example, monkeypatch):
    monkeypatch.setattr(label_evaluation, "_MAX_NODE_COUNT", 880)
    monkeypatch.setattr(label_evaluation, "_FOLD_COUNT", 2)
    table = example.table.assign(years=example.truth["age"])
    evaluation = pj.fuse_tables(example.embeddings, table, label="years").label
    assert evaluation.is_sampled
    assert 440 <= evaluation.labeled_count < len(table)
    assert evaluation.metric == "R²"
    assert evaluation.scores.loc[label_evaluation.FUSED, label_evaluation.UNMASKED] > 0.8
