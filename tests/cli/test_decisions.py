"""The flags for acceptance and estimates."""

import pandas as pd
import pytest

import points_jax as pj
from points_jax.cli import commands, decisions


@pytest.fixture
def run_fuse(points, files, fitted, monkeypatch):
    """Runs `points fuse` with a cached fit."""
    monkeypatch.setattr(commands, "fuse_tables", lambda *files, **settings: fitted)
    return lambda *flags: points("fuse", files / "users.emb", files / "users.csv", *flags)


def test_precision_marks_cells_and_lists_the_rest(run_fuse, fitted):
    flags = ["--precision", "0.6", "--within", "age=15", "--completed", "all.csv", "--review", "review.csv"]
    status, _, summary = run_fuse(*flags)
    completed, review = pd.read_csv("all.csv", index_col=0), pd.read_csv("review.csv", index_col=0)
    assert status == 0 and list(review) == ["column", "answer", "imputed", "likeliest"]
    for name, tolerance in ("interest", None), ("age", 15):
        acceptance = fitted.compute_acceptance(name, 0.6, tolerance=tolerance)
        assert acceptance.accepted_count > 0 and str(acceptance) in summary
        assert completed[f"{name}_accepted"].tolist() == acceptance.accepted.tolist()
        assert (review["column"] == name).sum() == acceptance.review_count
    assert "Not tested" in summary and "--answers review.csv" in summary


def test_marked_table_and_review_file_are_valid_inputs(run_fuse, files, fitted):
    run_fuse("--precision", 0.99, "--completed", "all.csv", "--review", "review.csv")
    review = pd.read_csv("review.csv", dtype=str)
    rows = review.index[review["column"] == "interest"][:5]
    review.loc[rows, "answer"] = review["imputed"]
    review.to_csv("review.csv", index=False)
    result = pj.fuse_tables(files / "users.emb", "all.csv", answers="review.csv", drop=["review"])
    assert list(result.columns.index) == list(fitted.columns.index.drop("review"))
    assert result.columns["given"]["interest"] == fitted.columns["given"]["interest"] + 5


def test_predict_takes_precision(points, files, fitted):
    pj.save(fitted.model, "model.npz")
    status, *_ = points(
        "predict", "model.npz", files / "users.emb", "--precision", 0.6, "--completed", "new.csv"
    )
    assert status == 0 and pd.read_csv("new.csv")["interest_accepted"].any()


def test_estimates_have_a_row_per_group_and_class(run_fuse, fitted):
    assert run_fuse("--estimates", "means.parquet", "--by", "interest")[0] == 0
    table = pd.read_parquet("means.parquet").reset_index().set_index(["column", "group"])
    expected = fitted.estimate_mean("age", "interest")
    pd.testing.assert_frame_equal(table.loc["age"][list(expected)], expected, check_names=False)
    assert "interest" not in table.index
    shares = decisions.build_estimate_table(fitted, "subscriber").loc["interest"]
    assert shares.groupby("group")["value"].nunique().tolist() == [6, 6]
    assert shares.groupby("group")["estimate"].sum().between(0.9, 1.1).all()


def test_declined_estimate_is_a_note(fitted):
    table = decisions.build_estimate_table(
        pj.predict_tables(fitted.model, fitted.embeddings[:3].to_numpy()), None
    )
    assert table["estimate"].isna().all() and table["note"].str.contains("Fit on all the nodes").all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--review r.csv", "need a required precision"),
        ("--completed c.csv --precision 95", "--precision must be above 0 and below 1"),
        ("--completed c.csv --precision 0.9 --within age", "as in --within price=5"),
        ("--completed c.csv --precision 0.9 --within aeg=3", "no column 'aeg'"),
        ("--completed c.csv --by interest", "give --estimates FILE too"),
        ("--estimates e.csv --by county", "no column 'county'"),
    ],
)
def test_invalid_flags_write_nothing(run_fuse, tmp_path, flags, message):
    status, _, error = run_fuse(*flags.split())
    assert status == 2 and message in error and not list(tmp_path.iterdir())
