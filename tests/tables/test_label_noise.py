"""The detection of wrong classes at any error rate, and the summary of columns that cannot be checked."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.review.suspects import SuspectScores, find_unchecked_columns, format_suspect_summary

ROW_COUNT, CLASS_COUNT = 600, 4
RNG = np.random.default_rng(0)
CLASSES = RNG.integers(CLASS_COUNT, size=ROW_COUNT)
VECTORS = 5 * np.eye(8)[CLASSES] + RNG.normal(size=(ROW_COUNT, 8))
DRAWS, OFFSETS = RNG.random(ROW_COUNT), RNG.integers(1, CLASS_COUNT, size=ROW_COUNT)
NAMES = np.array(["red", "green", "blue", "pink"])
NOISY_CLASSES = {
    "uniform 1%": (CLASSES + (DRAWS < 0.01) * OFFSETS) % CLASS_COUNT,
    "uniform 15%": (CLASSES + (DRAWS < 0.15) * OFFSETS) % CLASS_COUNT,
    "uniform 30%": (CLASSES + (DRAWS < 0.3) * OFFSETS) % CLASS_COUNT,
    "next class 20%": (CLASSES + (DRAWS < 0.2)) % CLASS_COUNT,
    "one class to another 30%": np.where((CLASSES == 0) & (DRAWS < 0.3), 1, CLASSES),
    "all to one class 20%": np.where(DRAWS < 0.2, 0, CLASSES),
}


def fuse_column(cells):
    return pj.fuse_tables(VECTORS, pd.DataFrame({"x": cells}))


@pytest.mark.parametrize("noise", NOISY_CLASSES)
def test_most_wrong_classes_are_listed(noise):
    error_mask = NOISY_CLASSES[noise] != CLASSES
    result = fuse_column(NAMES[NOISY_CLASSES[noise]])
    true_positive_mask = error_mask[result.suspects()["id"]]
    assert true_positive_mask.sum() >= 0.7 * error_mask.sum()
    assert true_positive_mask.mean() >= 0.8
    assert "Too weakly predicted" not in str(result)


def test_overlapping_classes_without_errors_have_few_suspects():
    codes = (VECTORS[:, 4:7] + 0.6 * RNG.normal(size=(ROW_COUNT, 3))).argmax(1)
    assert len(fuse_column(NAMES[codes]).suspects()) < 0.015 * ROW_COUNT


def test_unpredictable_column_is_reported_as_unchecked():
    summary = str(fuse_column(DRAWS < 0.2))
    assert "Too weakly predicted to check for wrong values: 'x'." in summary
    assert "look wrong" not in summary


@pytest.mark.parametrize(
    ("verdict", "r2", "cell_scores", "is_unchecked"),
    [
        ("well predicted", 0.9, [0.001] * 100, False),
        ("well predicted", 0.4, [0.5] * 15 + [0] * 85, True),
        ("weakly predicted", 0.1, [1] + [0] * 99, True),
        ("weakly predicted", 0.1, [0.9] * 30 + [0] * 70, False),
        ("not filled", 0.2, [0] * 100, False),
        ("not filled", 0.0, [0] * 100, True),
        ("not used", np.nan, [np.nan] * 100, False),
    ],
)
def test_unchecked_columns_depend_on_the_verdict_and_the_scores(verdict, r2, cell_scores, is_unchecked):
    columns = pd.DataFrame({"verdict": verdict, "r2": r2}, ["x"])
    scores = SuspectScores(np.array([cell_scores], float), 100, 0)
    assert find_unchecked_columns(scores, columns) == ["x"] * is_unchecked


def test_count_of_zero_covers_only_the_checked_columns():
    columns = pd.DataFrame({"verdict": ["well predicted", "weakly predicted"], "r2": 0.3}, ["a", "b"])
    summary = format_suspect_summary(SuspectScores(np.zeros((2, 50)), 100, 0), columns)
    assert summary.endswith("values: 'b'. None of the other 50 given values looks wrong.")
