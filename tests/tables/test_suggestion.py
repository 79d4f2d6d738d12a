"""The selection of nodes to label, and the form for their attributes."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import points_jax as pj
from points_jax.cli import commands
from points_jax.errors import InputError
from points_jax.io.read import read_attributes
from points_jax.io.write import write_frame
from points_jax.tables.encoders.number import NumberEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.review import facility_location, suggestion
from points_jax.tables.schema import Schema

RNG = np.random.default_rng(0)
CLUSTERS = np.arange(1200) % 12
VECTORS = 5 * RNG.normal(size=(12, 8))[CLUSTERS] + RNG.normal(size=(1200, 8))
KNOWN_MASK = (CLUSTERS < 8) & (np.arange(1200) >= 1000)


def suggest_nodes(count, vectors=VECTORS, observed=KNOWN_MASK[:, None], errors=0.5, random_fraction=0):
    values, ones = np.zeros(observed.shape), np.ones(len(vectors))
    arrays = NodeArrays(
        vectors, values, observed, values, errors * ones, ones, *[ones[:, None]] * 2, None, ()
    )
    schema = Schema([NumberEncoder(name=f"x{index}", center=[0.0]) for index in range(observed.shape[1])])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suggestion, "REGRESSION_RANDOM_FRACTION", random_fraction)
        return suggestion.suggest_nodes(count, arrays, schema, vectors)


def test_random_nodes_are_interleaved_whatever_their_uncertainty():
    observed, errors = (np.arange(1200) >= 1150)[:, None], np.where(CLUSTERS == 3, 1, 0.001)
    suggested = suggest_nodes(60, observed=observed, errors=errors, random_fraction=0.5)
    assert (CLUSTERS[suggested[:20:2]] == 3).all()
    assert len(set(CLUSTERS[suggested[1::2]])) >= 9
    np.testing.assert_array_equal(
        suggest_nodes(60, observed=observed, random_fraction=0.5)[1::2], suggested[1::2]
    )


@pytest.mark.parametrize("embeddings", [VECTORS, {"a": VECTORS[:, :4], "b": VECTORS[:, 4:]}])
def test_first_rows_reach_every_cluster(embeddings):
    assert len(set(CLUSTERS[pj.suggest_rows(embeddings, 20)])) == 12


@pytest.mark.parametrize(("row_count", "count"), [(1, 1), (3, 0), (3, 1), (3, 2), (3, 9), (40, 40)])
def test_first_rows_are_distinct_ids(row_count, count):
    embeddings = pd.DataFrame(VECTORS[:row_count]).rename(index="n{}".format)
    ids = pj.suggest_rows(embeddings, count)
    assert len(embeddings.index.intersection(ids)) == len(ids) == min(count, row_count)


def test_suggest_command_writes_an_empty_form(points, files):
    status, _, stderr = points(
        "suggest", files / "users.emb", "--budget", 7, "--columns", "a,b", "-o", "my form.csv"
    )
    form = pd.read_csv("my form.csv", index_col=0)
    assert (status, list(form), form.count().sum()) == (0, ["a", "b"], 0)
    assert form.index.tolist() == pj.suggest_rows(files / "users.emb", 7).tolist()
    assert "users.emb 'my form.csv' --completed" in stderr


@pytest.mark.parametrize("vectors", [VECTORS, 1e9 + VECTORS, 1e-200 * VECTORS])
def test_clusters_without_a_known_node_are_suggested_first(vectors):
    assert sorted(CLUSTERS[suggest_nodes(4, vectors)]) == [8, 9, 10, 11]


def test_uncertain_nodes_are_preferred():
    observed = (np.arange(1200) >= 1150)[:, None]
    suggested = suggest_nodes(6, observed=observed, errors=np.where(CLUSTERS == 3, 1, 0.01))
    assert (CLUSTERS[suggested] == 3).all()


def test_duplicates_zeros_and_isolated_outliers_come_last():
    vectors = VECTORS.copy()
    vectors[:5] = RNG.normal(0, 100, (5, 8))
    vectors[5:40], vectors[40:80], vectors[80:120] = 0, vectors[KNOWN_MASK][0], 40
    suggested = suggest_nodes(300, vectors)
    assert suggested.min() >= 80
    assert (suggested < 120).sum() == (suggested[:5] < 120).sum() == 1
    assert set(suggest_nodes(2000, vectors)[-114:]) == set(range(5, 120)) - set(suggested)


@pytest.mark.parametrize("count", [0, 1, 500, (~KNOWN_MASK).sum(), 10**9])
def test_suggestions_are_count_distinct_unknown_nodes(count):
    suggested = suggest_nodes(count, random_fraction=0.5)
    assert len(set(suggested)) == len(suggested) == min(count, (~KNOWN_MASK).sum())
    assert not KNOWN_MASK[suggested].any()


def test_fractional_count_is_rejected():
    with pytest.raises(InputError, match="whole number"):
        suggest_nodes(0.5)


def test_large_job_is_sampled_and_partitioned(monkeypatch):
    monkeypatch.setattr(suggestion, "_MIN_SAMPLE_SIZE", 600)
    monkeypatch.setattr(facility_location, "_MAX_PARTITION_SIZE", 256)
    assert set(CLUSTERS[suggest_nodes(8)]) >= {8, 9, 10, 11}


def test_least_observed_column_decides_if_every_node_is_known():
    observed = np.column_stack([np.ones(1200, bool), KNOWN_MASK])
    assert sorted(CLUSTERS[suggest_nodes(4, observed=observed)]) == [8, 9, 10, 11]


def test_complete_table_has_no_suggestions():
    assert len(suggest_nodes(4, observed=np.ones((1200, 1), bool))) == 0


def test_identical_unknown_nodes_are_suggested():
    assert len(suggest_nodes(4, np.ones((1200, 8)), np.zeros((1200, 1), bool))) == 4


def test_form_keeps_observed_cells():
    cells = {"name": pd.Series(["Ann", "Bo"], ["a", "b"]), "age": pd.Series([30, None], ["a", "b"])}
    form = suggestion.build_form(pd.Index(["c", "b"]), cells)
    assert form.fillna("").to_numpy().tolist() == [["", ""], ["Bo", ""]]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_command_writes_a_form_that_can_be_read_back_partly_filled(
    points, files, example, fitted, monkeypatch, suffix
):
    monkeypatch.setattr(commands, "fuse_tables", lambda *files, **settings: fitted)
    outputs = "-o", "f.parquet", "--suggest", f"form{suffix}", "--suspects", f"suspects{suffix}"
    assert points("fuse", files / "users.emb", files / "users.csv", *outputs, "--budget", 9)[0] == 0
    form = read_attributes(f"form{suffix}")
    assert form.ids.tolist() == fitted.suggest(9).tolist()
    assert (list(form.cells), form.cells.count().sum()) == (list(example.table), 0)

    answers = example.truth.loc[form.ids[:6], ["age", "interest"]].reindex(form.ids, columns=list(form.cells))
    write_frame(answers.convert_dtypes(), f"form{suffix}")
    filled = read_attributes(f"form{suffix}")
    pd.testing.assert_frame_equal(
        filled.cells.set_axis(filled.ids).dropna(axis=1, how="all"), answers[["age", "interest"]]
    )


def test_partly_filled_form_can_be_appended_to_the_table(example, fitted, files, tmp_path):
    answers = fitted.form(9)
    answers.loc[answers.index[:6], "age"] = example.truth["age"]
    (tmp_path / "both.csv").write_text((files / "users.csv").read_text() + answers.to_csv(header=False))
    result = pj.fuse_tables(files / "users.emb", tmp_path / "both.csv")
    assert result.known[answers.index].tolist() == [True] * 6 + [False] * 3
    assert result.completed["age"][answers.index[:6]].tolist() == answers["age"][:6].tolist()


def test_budget_requires_suggest(points, files):
    status, _, stderr = points("fuse", files / "users.emb", files / "users.csv", "-o", "f.csv", "--budget", 9)
    assert status == 2
    assert "give --suggest" in stderr


def test_large_sample_keeps_its_distances_in_fewer_dimensions():
    rng = np.random.default_rng(0)
    vectors, node_indices = (
        1e3 + rng.normal(size=(17_000, 5)) @ rng.normal(size=(5, 80)),
        rng.permutation(17_000),
    )
    reduced = suggestion.gather_reduced(vectors, node_indices)
    assert reduced.shape == (17_000, 64)
    np.testing.assert_allclose(pdist(reduced[-50:]), pdist(vectors[node_indices[-50:]]), rtol=1e-4)
