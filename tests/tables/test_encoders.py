"""Kind detection, parsing, round trips and calibration of scalar columns, without the fusion."""

import dataclasses
import datetime
import re
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

from points_jax.errors import InputError
from points_jax.serialization.records import StoredAs
from points_jax.tables import calibration
from points_jax.tables.encoders import categorical
from points_jax.tables.encoders.detection import fit_encoder, fit_encoders
from points_jax.tables.encoders.number import NumberEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.schema import Schema
from tests.tables.one_column import complete_column, fit_and_encode, fit_stored_encoder, make_predictions

RNG = np.random.default_rng(0)
HEAVY_TAILED = RNG.lognormal(5, 2, 300)
AMBIGUOUS_DATES = ["01/02/2024", "03/04/2024"]
SPELLING_VARIANTS = ["Café", "Café", "cafe\u0301", "CAFÉ.", "AA", "Aa"]
SENTENCES = [f"the {a} is very {b} today" for a in ("app", "feed", "chat") for b in ("slow", "good", "loud")]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.5, -2.25, 3.0], "number"),
        (["1.5", "NA", " 2", "#DIV/0!"], "number"),
        ([3, 1, 4, np.nan], "count"),
        (HEAVY_TAILED, "heavy-tailed number"),
        (HEAVY_TAILED.round(), "heavy-tailed count"),
        ([0] * 95 + [1, 1, 1, 2, 2], "count"),
        ([True, False], "boolean"),
        ([0, 1, np.nan], "boolean"),
        (["TRUE", "false", "NA"], "boolean"),
        (["Yes", "no "], "boolean"),
        (["yes", "no", "None"], "category"),
        (["NO", "NA", "NO"], "category"),
        (["F", "M"], "category"),
        (["4G", "5G"], "category"),
        (["1.2.3", "1.10.0"], "category"),
        (["007", "012", "7"], "category"),
        (["1", "2", "3 or more", "1", "2", "3 or more"], "category"),
        (pd.Categorical([1, 2, 3]), "category"),
        (["Neither agree nor disagree", "I agree with all of it"] * 5, "category"),
        (["2024-01-31", "n/a", "2023-12-01"], "date"),
        (SENTENCES, "text"),
        (["这个应用很好", "这个应用很慢"] + [f"很好{chr(0x4E00 + i)}" for i in range(30)], "text"),
        ([f"k{index:04x}" for index in range(50)], "kept"),
        ([np.nan, np.nan], "empty"),
    ],
)
def test_kind_is_detected(values, kind):
    assert fit_stored_encoder(values).description == kind


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([1.25, -2.5, 30.75]),
        pd.Series([1.25, -2.5, 30.75], dtype="float32"),
        pd.Series([3, 1, 4], dtype="uint8"),
        pd.Series([3, 1, 4], dtype="Int64"),
        pd.Series([7, 7, 7]),
        pd.Series([1e-200, 3e-200]),
        pd.Series([True, False, True]),
        pd.Series([True, True]),
        pd.Series([1, 0, 1]),
        pd.Series(["Y", "N", "Y"]),
        pd.Series(["NA", "None", "DE", "de"]),
        pd.Series(["low", "high"], dtype=pd.CategoricalDtype(["low", "mid", "high"], ordered=True)),
        pd.Series(["2024-01-31", "1969-07-20"]),
        pd.Series(["31/01/2024", "01/02/2024"]),
        pd.Series(["2024-01-31T08:15:00Z", "2024-01-31T09:00:07Z"]),
        pd.Series([datetime.date(2024, 1, 31), datetime.date(2020, 2, 29)]),
        pd.Series(pd.to_datetime(["2024-01-31 08:00", "2024-02-01 09:30"])),
        pd.Series(pd.to_datetime(["2024-01-31 08:00", "2024-02-01 09:30"]).tz_localize("Europe/Paris")),
        pd.Series(pd.to_timedelta(["3 days", "36h"])),
    ],
    ids=lambda values: f"{values.dtype}-{values[0]}",
)
def test_cells_round_trip_with_their_dtype_and_spelling(values):
    pd.testing.assert_series_equal(
        complete_column(values), pd.concat([values, values], ignore_index=True).rename("x")
    )


def test_observed_integers_beyond_float_precision_stay_exact():
    assert complete_column([9007199254740993, 5]).tolist()[:2] == [9007199254740993, 5]


def test_true_and_false_strings_become_booleans():
    assert complete_column(["False", "TRUE"]).tolist() == [False, True, False, True]


def test_imputed_counts_are_integers_clipped_to_the_observed_range():
    counts = HEAVY_TAILED.round()
    imputed = fit_stored_encoder(counts).impute(make_predictions([[-1e4], [3.3], [1e4]]))
    assert imputed.dtype == np.int64
    assert imputed.tolist() == [counts.min(), 26, counts.max()]


@pytest.mark.parametrize(
    "texts",
    [
        ["31/01/2024", "01/02/2024"],
        ["1/31/2024", "2/1/2024"],
        ["1/31/24", "2/1/24"],
        ["31.01.2024", "01.02.2024"],
        ["2024/01/31", "2024/02/01"],
        ["31 Jan 2024", "1 Feb 2024"],
        ["January 31, 2024", "February 1, 2024"],
        ["31-Jan-24", "01-Feb-24"],
        ["1/31/2024 12:00 AM", "2/1/2024 12:00 AM"],
        ["2024-01-31 00:00:00", " 2024-02-01"],
        ["2024-01-31T05:30:00+05:30", "2024-01-31T20:00:00-0400"],
    ],
    ids=lambda texts: texts[0],
)
def test_date_formats_parse_to_the_same_seconds(texts):
    expected = np.array(["2024-01-31", "2024-02-01"], "datetime64[s]").astype(float)
    np.testing.assert_array_equal(fit_and_encode(texts)[:, 0], expected)


def test_ambiguous_day_and_month_raise_and_suggest_a_format():
    with pytest.raises(InputError, match=re.escape("{'x': 'date:%d/%m/%Y'}")):
        fit_stored_encoder(AMBIGUOUS_DATES)


def test_requested_date_format_resolves_ambiguous_day_and_month():
    expected = fit_and_encode(["2024-01-02", "2024-03-04"])
    np.testing.assert_array_equal(fit_and_encode(AMBIGUOUS_DATES, "date:%m/%d/%Y"), expected)


WITH_COMMON_UNIT = pytest.mark.parametrize(
    ("texts", "decimal"),
    [
        (["$1,200.50", "$3", "n/a"], "."),
        (["1.200,5 €", "3 €", "-"], ","),
        (["1200.5 kg", "3 kg", None], "."),
        (["1200.5%", "3%", "None"], "."),
    ],
)


@WITH_COMMON_UNIT
def test_common_unit_is_stripped(texts, decimal):
    np.testing.assert_array_equal(fit_and_encode(texts, decimal=decimal)[:, 0], [1200.5, 3, np.nan])


@WITH_COMMON_UNIT
def test_stripped_unit_is_reported_in_the_note(texts, decimal):
    assert "without its" in fit_stored_encoder(texts, decimal=decimal).note


WITH_INVALID_CELL = pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "2.5", "about 3", "4"], "number"),
        (["1", "2.5", "$3", "4"], "number"),
        (["2024-01-31", "2024-02-01", "2024-02-30", "2024-03-01"], "date"),
    ],
)


@WITH_INVALID_CELL
def test_invalid_cell_raises_with_its_value_node_and_remedy(values, kind):
    with pytest.raises(InputError, match=rf"'{re.escape(values[2])}' for node '2'.*'x': '{kind}'"):
        fit_stored_encoder(values)


@WITH_INVALID_CELL
def test_invalid_cell_is_missing_if_the_kind_is_requested(values, kind):
    np.testing.assert_array_equal(np.isnan(fit_and_encode(values, kind)[:, 0]), [False, False, True, False])


@WITH_INVALID_CELL
def test_coerced_cell_is_reported_in_the_note(values, kind):
    assert values[2] in fit_stored_encoder(values, kind).note


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([1.0, np.inf], None, "infinite for node '1'"),
        ([f"{amount} {'kg' if amount % 2 else 'g'}" for amount in range(30)], None, "seems to hold numbers"),
        ([1.5, 2], "count", "fractions"),
        (["a", "b"], "number", "holds no number"),
        (["a", "b"], "boolean", "holds no boolean"),
        (["a", "b"], "date", "no date"),
        (["NA", "NA"], "date", "no date"),
        (["a", "b"], "date:%Q", "strftime"),
        ([1, 2], "color", "The kinds are boolean, category, count, date, keep, number, tags, text, vector"),
    ],
)
def test_invalid_columns_raise(values, kind, message):
    with pytest.raises(InputError, match=message):
        fit_stored_encoder(values, kind)


def test_spelling_variants_are_one_level():
    assert complete_column(SPELLING_VARIANTS).tolist() == [*SPELLING_VARIANTS, *["Café"] * 4, "AA", "Aa"]


def test_merged_spelling_is_reported_in_the_note():
    assert "counts as 'Café'" in fit_stored_encoder(SPELLING_VARIANTS).note


def test_spelling_variants_stay_distinct_if_the_kind_is_requested():
    assert fit_stored_encoder(SPELLING_VARIANTS, "category").width == 5


def test_numeric_column_can_be_requested_as_a_category():
    assert complete_column([10115.0, 80331.0], "category").tolist() == [10115, 80331] * 2


def test_rarest_levels_share_one_feature(monkeypatch):
    monkeypatch.setattr(categorical, "MAX_CLASS_FEATURES", 2)
    assert fit_stored_encoder(list("aaaabbbcd")).width == 3


def test_pooled_levels_are_not_imputed_without_a_classifier(monkeypatch):
    monkeypatch.setattr(categorical, "MAX_CLASS_FEATURES", 2)
    values = list("aaaabbbcd")
    completed = complete_column(values).tolist()
    assert completed[:16] == [*values, *"aaaabbb"]
    assert set(completed[16:]) <= {"a", "b"}


def test_every_column_has_unit_total_variance():
    cells = pd.DataFrame(
        {
            "income": RNG.normal(5e4, 1e4, 90),
            "town": RNG.choice(list("abcdefghij"), 90),
            "review": SENTENCES * 10,
        }
    )
    schema = Schema(fit_encoders(cells, {"review": "text"}))
    features = schema.encode(schema.normalize_cells(cells))
    assert [encoder.width for encoder in schema.encoders] == [1, 10, 6]
    np.testing.assert_allclose([features[:, span].var(0).sum() for _, span in schema], 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("spreads", "is_shared"), [(np.linspace(1, 4, 8), True), (np.logspace(0, 7, 8), False)]
)
def test_numbered_columns_share_a_scale_only_if_their_scales_are_similar(spreads, is_shared):
    cells = pd.DataFrame(RNG.normal(size=(200, 1)) * spreads).add_prefix("topic_")
    schema = Schema(fit_encoders(cells, {}))
    encoded = schema.encode(schema.normalize_cells(cells)).std(0)
    np.testing.assert_allclose(encoded / encoded[0], spreads if is_shared else 1, rtol=1e-4)


def test_calibration_corrects_underconfident_scores():
    rng = np.random.default_rng(1)
    true_probability = rng.beta(0.5, 2, 4000)
    underconfident = 0.2 + 0.3 * (true_probability - 0.2)
    scores = np.column_stack([1 - underconfident, underconfident])
    parameters = calibration.fit_softmax_calibration(
        scores, (rng.random(4000) < true_probability).astype(int), np.ones(4000)
    )
    calibrated = calibration.apply_softmax_calibration(scores, parameters)[:, 1]
    assert np.abs(calibrated - true_probability).mean() < np.abs(underconfident - true_probability).mean() / 3


def test_calibration_of_misleading_scores_gives_the_weighted_base_rate():
    classes = np.arange(400) % 2
    misleading = np.eye(2)[1 - classes]
    parameters = calibration.fit_softmax_calibration(misleading, classes, np.where(classes, 1.5, 0.5))
    np.testing.assert_allclose(
        calibration.apply_softmax_calibration(misleading, parameters)[:, 1], 0.75, atol=0.01
    )


def test_intervals_cover_90_percent_under_heteroscedastic_errors():
    rng = np.random.default_rng(2)
    estimates = rng.uniform(1, 5, 6000)
    truth = estimates + estimates * rng.normal(size=6000)
    margins = calibration.fit_interval_margins(estimates[:2000], truth[:2000], np.ones(2000))
    low, high = calibration.compute_interval(estimates, margins, np.ones(6000))
    covered_mask = ((low <= truth) & (truth <= high))[2000:]
    for subset_mask in (estimates[2000:] < 3, estimates[2000:] >= 3):
        assert 0.87 < covered_mask[subset_mask].mean() < 0.93


def test_interval_is_the_observed_range_with_too_few_calibration_rows():
    encoder = fit_stored_encoder([2, 5, 9])
    encoder.fit_calibration(truth=np.ones((3, 1)), estimates=np.ones((3, 1)), weights=np.ones(3))
    low, high = encoder.predict_interval(make_predictions([[5.0]]), np.ones(1))
    assert (low.item(), high.item()) == (2, 9)


def test_field_absent_from_the_settings_takes_its_default():
    @dataclasses.dataclass(kw_only=True)
    class ExtendedEncoder(NumberEncoder):
        offset: Annotated[float, StoredAs("offset")] = 2.5
        history: Annotated[list[float], StoredAs("history")] = dataclasses.field(default_factory=list)

    settings = fit_stored_encoder([1.5, 4.0]).to_settings()
    assert ExtendedEncoder.from_settings(settings).to_settings() == settings | {"offset": 2.5, "history": []}


def test_absent_field_without_a_default_raises():
    with pytest.raises(KeyError, match="'form'"):
        TagsEncoder.from_settings({"name": "x", "levels": ["a"]})


def test_refit_on_text_without_known_words_keeps_the_previous_scaling():
    previous = fit_stored_encoder(SENTENCES)
    encoder = fit_encoder(pd.Series(["unrelated words", "other remarks"], name="x"), previous=previous)
    assert (encoder.center, encoder.scale) == (previous.center, previous.scale)


@pytest.mark.parametrize(
    ("name", "pattern", "is_category"),
    [
        ("intent", "intent_{}", True),
        ("cell type", "cell {}", True),
        ("serial", "item_{}", False),
        ("Label", "node_{}", False),
        ("topic", "this is the subject of message {}", False),
    ],
)
def test_unique_values_are_classes_only_in_a_class_column(name, pattern, is_category):
    encoder = fit_encoder(pd.Series([pattern.format(index) for index in range(60)], name=name))
    assert isinstance(encoder, categorical.NominalEncoder) == is_category
