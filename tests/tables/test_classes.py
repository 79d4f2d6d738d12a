"""Categories with many classes, of which most have a few rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin

import points_jax as pj
from points_jax.tables.encoders.categorical import MAX_CLASS_FEATURES

NODE_COUNT, CLASS_COUNT, FITTED_COUNT = 1100, 280, 1000
RNG = np.random.default_rng(0)
CODES = RNG.integers(CLASS_COUNT, size=NODE_COUNT)
# Only some directions separate the classes, as in the embedding of a title.
EMBEDDINGS = pd.DataFrame(
    RNG.standard_normal((CLASS_COUNT, 16))[CODES] + RNG.normal(0, np.linspace(0.3, 1.5, 16), (NODE_COUNT, 16))
).rename(index="p{}".format)
TRUTH = pd.DataFrame({"brand": [f"brand {code}" for code in CODES]}, EMBEDDINGS.index)
KNOWN, UNKNOWN, NEW = slice(650), slice(650, FITTED_COUNT), slice(FITTED_COUNT, None)


@pytest.fixture(scope="module")
def result():
    return pj.fuse_tables(EMBEDDINGS[:FITTED_COUNT], TRUTH[KNOWN])


@pytest.fixture(scope="module")
def accuracy(result):
    return (result.completed.brand[UNKNOWN] == TRUTH.brand[UNKNOWN]).mean()


def test_classes_without_a_feature_are_imputed(result):
    assert TRUTH.brand[KNOWN].nunique() > MAX_CLASS_FEATURES + 30
    pooled_classes = result.schema.encoders[0].classes[MAX_CLASS_FEATURES:]
    assert result.completed.brand[UNKNOWN].isin(pooled_classes).sum() > 10


@pytest.mark.parametrize("penalty", [1 / 0.3, 1 / 3])
def test_accuracy_exceeds_logistic_regression(accuracy, penalty):
    baseline = LogisticRegression(alpha=penalty, max_iter=300).fit(EMBEDDINGS[KNOWN], TRUTH.brand[KNOWN])
    assert accuracy > baseline.score(EMBEDDINGS[UNKNOWN], TRUTH.brand[UNKNOWN])


def test_held_out_score_estimates_accuracy(result, accuracy):
    assert result.columns.score["brand"] == pytest.approx(accuracy, abs=0.07)


def test_mean_probability_estimates_accuracy(result, accuracy):
    assert result.completed.brand_probability[UNKNOWN].mean() == pytest.approx(accuracy, abs=0.06)


def test_probabilities_are_a_distribution_over_all_classes(result):
    probabilities = result.probabilities("brand")
    assert set(probabilities) == set(TRUTH.brand[KNOWN])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-4)


def test_imputed_class_is_the_most_probable(result):
    most_probable = result.probabilities("brand").idxmax(axis=1)
    pd.testing.assert_series_equal(most_probable, result.completed.brand, check_names=False)


def test_shuffled_classes_are_reported_as_unpredictable():
    shuffled = TRUTH[KNOWN].sample(frac=1, random_state=0).set_axis(TRUTH.index[KNOWN])
    result = pj.fuse_tables(EMBEDDINGS[:FITTED_COUNT], shuffled)
    assert result.columns.verdict["brand"] == "no better than the average"
    assert result.completed.brand_probability[UNKNOWN].mean() < 0.05


def test_saved_model_predicts_the_same_classes(result, tmp_path):
    pj.save(result.model, tmp_path / "model.npz")
    actual = pj.predict_tables(tmp_path / "model.npz", EMBEDDINGS[NEW]).completed
    pd.testing.assert_frame_equal(actual, pj.predict_tables(result.model, EMBEDDINGS[NEW]).completed)


def test_accuracy_on_new_nodes_matches_held_out_score(result):
    predicted = pj.predict_tables(result.model, EMBEDDINGS[NEW]).completed.brand
    assert (predicted == TRUTH.brand[NEW]).mean() == pytest.approx(result.columns.score["brand"], abs=0.12)


def test_observed_cells_determine_a_class_that_the_embeddings_do_not():
    rng = np.random.default_rng(1)
    codes = rng.integers(3, size=FITTED_COUNT)
    weights = codes + rng.normal(0, 0.1, FITTED_COUNT)
    truth = pd.DataFrame(
        {"size": np.array(list("SML"))[codes], "weight": weights}, TRUTH.index[:FITTED_COUNT]
    )
    truth["box"] = np.array(["tin", "bag", "crate"])[codes]
    table = truth.assign(size=truth["size"].mask(rng.random(FITTED_COUNT) < 0.3))
    completed = pj.fuse_tables(EMBEDDINGS[:FITTED_COUNT], table[KNOWN]).completed[KNOWN]
    correct_mask = completed["size"].to_numpy() == truth["size"][KNOWN]
    assert correct_mask[completed.size_filled.to_numpy()].mean() > 0.95


def make_balanced_labels(seed, class_count, class_size, *, separation):
    """Returns 400 embeddings, their classes, and the ids of `class_size` rows of each class."""
    rng, codes = np.random.default_rng(seed), np.arange(400) % class_count
    vectors = separation * rng.standard_normal((class_count, 16))[codes] + rng.standard_normal((400, 16))
    embeddings = pd.DataFrame(vectors).rename(index="p{}".format)
    truth = pd.DataFrame({"intent": [f"intent_{code}" for code in codes]}, embeddings.index)
    return embeddings, truth, embeddings.index[: class_count * class_size]


def compute_imputed_accuracy(result, truth, known_ids):
    return (result.completed.intent == truth.intent).drop(known_ids).mean()


@pytest.mark.parametrize(
    ("class_count", "class_size", "kind"),
    [
        (80, 3, "category"),
        (10, 3, "category"),
        (3, 20, "category"),
        (5, 2, "category"),
        (2, 60, "category"),
        (2, 3, "boolean"),
        (2, 60, "boolean"),
        (3, 3, "ordered"),
    ],
)
def test_balanced_independent_labels_score_at_chance(class_count, class_size, kind):
    scores, chance, seed_count = [], 1 / class_count, 4
    for seed in range(seed_count):
        embeddings, truth, known_ids = make_balanced_labels(seed, class_count, class_size, separation=0)
        column = truth.intent[known_ids]
        column = {
            "category": column,
            "boolean": column == "intent_0",
            "ordered": column.astype(pd.CategoricalDtype(ordered=True)),
        }[kind]
        scores.append(pj.fuse_tables(embeddings, column.to_frame()).columns.score["intent"])
    # Held-out rows predict each other, which doubles the binomial variance.
    standard_error = np.sqrt(2 * chance * (1 - chance) / (seed_count * class_count * class_size))
    assert np.mean(scores) == pytest.approx(chance, abs=2.5 * standard_error)


def test_balanced_score_estimates_accuracy():
    embeddings, truth, known_ids = make_balanced_labels(0, 80, 3, separation=1.1)
    result = pj.fuse_tables(embeddings, truth.loc[known_ids])
    accuracy = compute_imputed_accuracy(result, truth, known_ids)
    assert accuracy > 0.65
    assert accuracy - 0.15 < result.columns.score["intent"] < accuracy + 0.03


@pytest.fixture(scope="module")
def one_shot():
    embeddings, truth, known_ids = make_balanced_labels(0, 25, 1, separation=1.1)
    return pj.fuse_tables(embeddings, truth.loc[known_ids]), embeddings, truth, known_ids


def test_one_shot_accuracy_exceeds_nearest_neighbor(one_shot):
    result, embeddings, truth, known_ids = one_shot
    nearest_indices = pairwise_distances_argmin(embeddings.drop(known_ids), embeddings.loc[known_ids])
    baseline_accuracy = (truth.intent.to_numpy()[nearest_indices] == truth.intent.drop(known_ids)).mean()
    assert compute_imputed_accuracy(result, truth, known_ids) > baseline_accuracy


def test_one_shot_probability_estimates_accuracy(one_shot):
    result, _, truth, known_ids = one_shot
    probability = result.completed.intent_probability.drop(known_ids).mean()
    assert probability == pytest.approx(compute_imputed_accuracy(result, truth, known_ids), abs=0.2)


def test_one_shot_column_has_no_score_and_is_not_trusted(one_shot):
    result, _, _, known_ids = one_shot
    assert result.columns.verdict["intent"] == "cannot be validated"
    assert np.isnan(result.columns.score["intent"])
    assert not result.trusted.drop(known_ids).any()


def test_one_shot_separates_two_classes():
    embeddings, truth, known_ids = make_balanced_labels(0, 2, 1, separation=1.1)
    assert compute_imputed_accuracy(pj.fuse_tables(embeddings, truth.loc[known_ids]), truth, known_ids) > 0.9
