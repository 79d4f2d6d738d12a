"""Tags, vectors and ordered categories, and the distinction between categories and text."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from points_jax.errors import InputError
from points_jax.tables.encoders import tags
from tests.tables.one_column import (
    complete_column,
    encode_values,
    fit_stored_encoder,
    impute_random_rows,
    make_predictions,
)

RNG = np.random.default_rng(0)
GENRES = np.array(["Action", "Comedy", "Drama", "Film Noir", "Sci-Fi & Fantasy"])
TAG_SETS = [sorted(RNG.choice(GENRES, RNG.integers(1, 4), replace=False).tolist()) for _ in range(60)]


def make_words(count):
    return ["".join(letters).title() for letters in RNG.choice(list("abcdeghiklmnoprstu"), (count, 6))]


def sample_phrases(row_count, *pools, separator=" "):
    return [
        separator.join(parts) for parts in zip(*(RNG.choice(pool, row_count) for pool in pools), strict=True)
    ]


BRANDS = sample_phrases(1500, make_words(900), ["Tools", "Labs", "Foods", "Trading Co."])
LONG_BRANDS = sample_phrases(400, make_words(400), ["and"], make_words(400), ["Holdings", "Group Ltd"])
REMARKS = sample_phrases(200, *[make_words(30)] * 6)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("category", sample_phrases(300, BRANDS)),
        ("category", sample_phrases(100, make_words(500))),
        ("category", sample_phrases(150, LONG_BRANDS)),
        ("category", sample_phrases(2000, LONG_BRANDS)),
        ("category", sample_phrases(200, [f"brand {number}" for number in range(900)])),
        ("category", sample_phrases(200, make_words(5), make_words(4), separator=", ")),
        (
            "category",
            sample_phrases(200, ["Home|Garden", "Home|Garden|Tools", "Home|Kitchen", "Toys|Cars", "Toys"]),
        ),
        ("category", sample_phrases(90, ["Yes, often", "Yes, at times", "No, never", "No"])),
        ("category", sample_phrases(90, ["Acme, Inc.", "Bolt, Inc.", "Acme", "Crane", "Dyno, LLC"])),
        ("text", sample_phrases(300, make_words(40), make_words(60))),
        ("text", sample_phrases(300, make_words(60), make_words(40), separator=", ")),
        (
            "text",
            sample_phrases(
                200, [f"{n} Elm St" for n in range(9000)], make_words(9), ["IL", "OH"], separator=", "
            ),
        ),
        ("text", REMARKS + ["ok", "fine", "thanks"] * 10),
        ("text", sample_phrases(200, ["the"], make_words(20), ["is"], make_words(20))),
        ("kept", [f"SN{number:05}x" for number in range(300)]),
        ("text", [f"SN{number:05}x" for number in [*range(300), 1, 2, 3]]),
        ("tags", sample_phrases(90, ["1;2", "2;3", "3", "1", "2", "1;2;3"])),
        ("tags", ["|".join(RNG.choice(GENRES, 2, replace=False)) for _ in range(90)]),
        ("tags", [*GENRES] * 20 + ["Action|Drama"]),
        ("kept", [[1.0], [1.0, 2.0]]),
        ("kept", [[f"photo{number}.png"] for number in range(50)]),
    ],
    ids=lambda case: case if isinstance(case, str) else str(case[0])[:20],
)
def test_categories_tags_and_text_are_distinguished(kind, values):
    assert fit_stored_encoder(values).description == kind


def test_decimal_commas_are_not_tag_delimiters():
    assert (
        fit_stored_encoder(
            sample_phrases(200, list("12345"), list("12345"), separator=","), decimal=","
        ).description
        == "number"
    )


@pytest.mark.parametrize(
    "format_row", ["|".join, ", ".join, ";".join, " | ".join, json.dumps, repr, list, tuple, set]
)
def test_imputed_tags_have_the_input_format(format_row):
    values = [format_row(row) for row in TAG_SETS]
    assert fit_stored_encoder(values).width == len(GENRES)
    assert complete_column(values).tolist() == values * 2


@pytest.mark.parametrize(
    "values",
    [
        pd.Series(TAG_SETS, dtype=pd.ArrowDtype(pa.list_(pa.string()))),
        pd.Series([[], *TAG_SETS]),
        pd.Series([[0.5, 2.0], [1.5, -4.0]], dtype=pd.ArrowDtype(pa.list_(pa.float32(), 2))),
        pd.Series([[1, 20], [3, 5]]),
        pd.Series(["[1, 20]", "[3, 5]"]),
        pd.Series(list(np.array([[1, 20], [3, 5]], np.int16))),
        pd.Series(pd.cut([1, 5, 9, 5], [0, 3, 6, 10, 20])),
        pd.Series(
            pa.DictionaryArray.from_arrays([2, 0, 1], ["S", "M", "L"], ordered=True),
            dtype=pd.ArrowDtype(pa.dictionary(pa.int64(), pa.string(), ordered=True)),
        ),
    ],
    ids=lambda values: str(values.dtype)[:20],
)
def test_lists_and_ordered_categories_round_trip_with_their_dtype(values):
    completed = complete_column(values)
    assert fit_stored_encoder(values).description in ("tags", "vector", "ordered category")
    assert completed.dtype == values.dtype
    assert list(map(repr, completed.tolist())) == list(map(repr, values.tolist())) * 2


def test_imputed_tag_set_is_empty_only_if_one_was_observed():
    zeros = make_predictions(np.zeros((1, len(GENRES))))
    assert len(fit_stored_encoder(TAG_SETS).impute(zeros)[0]) == 1
    assert len(fit_stored_encoder([[], *TAG_SETS]).impute(zeros)[0]) == 0


@pytest.fixture(scope="module")
def calibrated_tags():
    """An encoder that is calibrated on true probabilities, those probabilities, and the sampled tags."""
    probabilities = RNG.beta(1, 4, (2000, len(GENRES)))
    truth = RNG.random(probabilities.shape) < probabilities
    encoder = fit_stored_encoder([[], *TAG_SETS])
    encoder.fit_calibration(truth=truth.astype(float), estimates=probabilities, weights=np.ones(2000))
    return encoder, probabilities, truth


def test_calibration_preserves_true_tag_probabilities(calibrated_tags):
    encoder, probabilities, _ = calibrated_tags
    assert (
        np.abs(encoder.predict_probabilities(make_predictions(probabilities)) - probabilities).mean() < 0.02
    )


def test_fitted_tag_threshold_has_a_higher_f1_than_one_half(calibrated_tags):
    encoder, probabilities, truth = calibrated_tags

    def compute_f1(tag_mask):
        return 2 * (tag_mask * truth).sum() / (tag_mask.sum() + truth.sum())

    imputed = encoder.impute(make_predictions(probabilities))
    assert compute_f1(encode_values(encoder, imputed)) > compute_f1(probabilities > 0.5) + 0.15


@pytest.fixture
def rare_tags(monkeypatch):
    """An encoder with features for two of four tags and no vote, its cells, and exact predictions."""
    monkeypatch.setattr(tags, "MAX_TAG_FEATURES", 2)
    values = pd.Series([["a", "b"]] * 6 + [["a", "c"], ["a", "d"]] * 2)
    encoder = fit_stored_encoder(values)
    return encoder, values, make_predictions(encode_values(encoder, values))


def test_rare_tags_are_reported_in_the_note(rare_tags):
    assert "all 4 tags are imputed, and 2 enter the fusion" in rare_tags[0].note


def test_rare_tags_have_their_base_rate_without_a_vote(rare_tags):
    encoder, _, exact = rare_tags
    np.testing.assert_array_equal(encoder.predict_probabilities(exact)[0].round(1), [1, 1, 0.2, 0.2])


def test_rare_tags_are_not_imputed_without_a_vote(rare_tags):
    assert set(impute_random_rows(rare_tags[0]).sum()) == {"a", "b"}


def test_rare_tags_count_as_false_negatives(rare_tags):
    encoder, values, exact = rare_tags
    metric = encoder.score(values, exact, np.ones(10))
    assert metric.score == pytest.approx(2 * 16 / (20 + 16))


def test_new_tags_are_encoded_in_any_format_and_case():
    encoder = fit_stored_encoder(TAG_SETS)
    expected = encode_values(encoder, [["Drama"], ["Drama"]])
    np.testing.assert_array_equal(encode_values(encoder, ['["drama", "Opera"]', "Drama"]), expected)


def test_new_delimited_tags_are_converted_to_the_fitted_lists():
    encoder = fit_stored_encoder(TAG_SETS)
    assert encoder.normalize_values(pd.Series([None, "Drama|Opera"]))[1] == ["Drama", "Opera"]


def test_new_serialized_vectors_are_converted_to_the_fitted_lists():
    encoder = fit_stored_encoder([[1, 2], [3, 4]])
    assert encoder.normalize_values(pd.Series(["[5, 6]", "NA"])).dropna().tolist() == [[5, 6]]


def test_requested_delimiter_splits_tags():
    assert fit_stored_encoder(["a/b", "b"], "tags:/").levels == ["a", "b"]


@pytest.mark.parametrize(
    ("fitted", "cell"), [(TAG_SETS, {"a": 1}), ([[1, 2], [3, 4]], [1, 2, 3]), ([[1, 2], [3, 4]], [1, np.inf])]
)
def test_cell_of_another_shape_raises_with_its_node(fitted, cell):
    with pytest.raises(InputError, match=r"holds lists of .* for node '0'"):
        encode_values(fit_stored_encoder(fitted), [cell])


@pytest.fixture(scope="module")
def quantile_bins():
    """A signal, and its noisy values in 12 ordered bins."""
    signal = RNG.normal(size=3000)
    return signal, pd.Series(pd.qcut(signal + 0.5 * RNG.normal(size=3000), 12))


def test_ordinal_encoding_has_a_lower_log_loss_than_one_hot(quantile_bins):
    signal, values = quantile_bins
    design, losses = np.vander(signal, 6), []
    for kind in (None, "category"):
        encoder = fit_stored_encoder(values, kind)
        truth = encode_values(encoder, values)
        estimates = design @ np.linalg.lstsq(design, truth)[0]
        estimates += RNG.normal(0, 0.15, estimates.shape)
        encoder.fit_calibration(truth=truth, estimates=estimates, weights=np.ones(3000))
        probabilities = encoder.predict_probabilities(make_predictions(estimates))
        losses.append(-np.log(probabilities[range(3000), encoder.to_codes(values)]).mean())
    assert losses[0] < losses[1] - 0.1


def test_imputed_ordered_categories_keep_their_dtype(quantile_bins):
    _, values = quantile_bins
    assert impute_random_rows(fit_stored_encoder(values)).dtype == values.dtype
