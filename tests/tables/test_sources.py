"""Several sources by id, and rows without an embedding, through the library and the command."""

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.cli import sources as arguments
from points_jax.io.write import write_frame
from points_jax.report import render_sources
from points_jax.tables.read_sources import read_sources

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def sources(example):
    """The second source predicts age well, and each lacks some users."""
    ages = (example.truth.age.to_numpy()[:, None] - 36) / 8
    profile = pd.DataFrame(ages * RNG.normal(size=16) + RNG.normal(0, 0.3, (900, 16)), example.truth.index)
    return {"graph": example.embeddings[:700], "profile": profile[200:].sample(frac=1, random_state=0)}


@pytest.fixture(scope="module")
def combined(example, sources):
    return pj.fuse_tables(sources, example.table, intervals=True)


FIRST_SOURCE = pd.DataFrame({"x": [0.5, np.nan, 2.5]}, [3, 1, 2])


def test_nodes_are_the_union_in_order_of_first_occurrence():
    loaded = read_sources({"first": FIRST_SOURCE, "second": pd.DataFrame({"x": 0.5}, ["z", "2.0", "a"])})
    assert loaded.ids.tolist() == ["3", "1", "2", "z", "a"]
    assert [part.node_indices.tolist() for part in loaded.to_model_input(5).by_name.values()] == [
        [0, 2],
        [3, 2, 4],
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [(np.ones((3, 1)), "'other' have no ids"), (FIRST_SOURCE[:0], "Source 'other'.*empty")],
)
def test_source_without_ids_or_rows_is_rejected(source, message):
    with pytest.raises(pj.InputError, match=message):
        read_sources({"first": FIRST_SOURCE, "other": source})


@pytest.mark.parametrize("name", ["t.parquet", "t.csv"])
def test_missing_vector_means_that_the_node_lacks_the_source(name, tmp_path):
    vectors = [None] * 9 + [[1e9 + 0.5, 2.0], None, [1e9 + 1.5, 3.0]]
    write_frame(pd.DataFrame({"embedding": vectors}).add_prefix("n", axis=0), tmp_path / name)
    loaded = read_sources({"text": tmp_path / name})
    points, rows = loaded.to_model_input(loaded.node_count).single_source
    assert (loaded.node_count, rows.tolist(), points.tolist()) == (12, [9, 11], vectors[9::2])


@pytest.fixture(scope="module")
def unknown_rows(example, combined):
    """The completed rows of unknown users, with their true values and which sources they have."""
    coverage = np.repeat(["graph", "both", "profile"], [200, 500, 200])
    table = combined.completed.loc[example.truth.index].join(example.truth.add_prefix("true_"))
    return table.assign(coverage=coverage)[~combined.known[example.truth.index]]


def test_intervals_are_calibrated_for_each_combination_of_sources(unknown_rows):
    covered_mask = unknown_rows.true_age.between(unknown_rows.age_low, unknown_rows.age_high)
    assert covered_mask.groupby(unknown_rows.coverage).mean().between(0.83, 0.99).all()


def test_intervals_are_wider_without_the_informative_source(unknown_rows):
    widths = (unknown_rows.age_high - unknown_rows.age_low).groupby(unknown_rows.coverage).mean()
    assert widths["graph"] > 3 * widths["both"]


def test_category_is_predicted_from_the_informative_source(unknown_rows):
    rows = unknown_rows[unknown_rows.coverage != "profile"]
    assert (rows.interest == rows.true_interest).mean() > 0.6


def test_column_is_untrusted_for_sources_it_was_never_observed_with(example, sources):
    table = example.table.copy()
    table.loc[table.index.isin(sources["profile"].index), "interest"] = None
    result = pj.fuse_tables(sources, table)
    graph_mask = result.ids.isin(sources["graph"].index)
    assert not result.trusted[~graph_mask].any()
    assert result.completed.interest_probability.between(0.1, 1).all()
    assert (result.completed.interest == example.truth.interest[result.ids])[graph_mask].mean() > 0.6


def test_report_shows_what_each_source_adds(combined):
    page = render_sources(combined)
    assert ">profile</th>" in page
    assert f"{combined.sources.added['profile', 'age']:+.2f}" in page


def test_summary_shows_the_coverage_of_each_source(combined):
    assert "Source 'profile' covers 700 nodes" in str(combined)


def test_added_r2_identifies_the_informative_source(combined):
    added = combined.sources.added
    assert added["profile", "age"] > 0.3 > 0.05 > added["profile", "interest"]
    assert added["graph", "interest"] > 0.3


def test_retrained_source_is_aligned_separately(sources, combined):
    rotated = sources["graph"] @ np.linalg.qr(RNG.normal(size=(16, 16)))[0]
    unchanged, retrained = (
        pj.predict_tables(combined.model, sources | {"graph": graph}) for graph in (sources["graph"], rotated)
    )
    assert (unchanged.alignment, list(retrained.alignment.each)) == (None, ["graph"])
    assert (retrained.completed.interest == unchanged.completed.interest).mean() > 0.97


EXTRA_ROW = pd.DataFrame({"age": [30], "interest": ["chess"]}, ["x"])


@pytest.fixture(scope="module")
def cold_ids(example):
    return example.table.index[:40]


@pytest.fixture(scope="module")
def cold_start(example, cold_ids):
    """A fit in which 41 rows have no embedding."""
    return pj.fuse_tables(
        example.embeddings.drop(cold_ids), pd.concat([example.table, EXTRA_ROW]), nodes="all"
    )


def test_rows_without_an_embedding_are_appended_as_nodes(example, cold_ids, cold_start):
    assert cold_start.ids.tolist() == [*example.embeddings.index.drop(cold_ids), *cold_ids, "x"]
    assert "no embedding, embedded from their attributes: 41" in str(cold_start)


def test_rows_without_an_embedding_keep_their_cells(example, cold_start):
    expected = pd.concat([example.table, EXTRA_ROW]).interest
    np.testing.assert_array_equal(cold_start.completed.interest[expected.index], expected)


def test_imputed_row_without_an_embedding_is_untrusted(cold_start):
    assert not cold_start.trusted["x"]


def test_rows_without_an_embedding_are_fused_near_similar_nodes(example, cold_ids, cold_start):
    others = cold_start.fused.drop([*cold_ids, "x"])
    nearest_ids = [np.square(others - cold_start.fused.loc[node]).sum(axis=1).idxmin() for node in cold_ids]
    nearest_interests = cold_start.completed.interest[nearest_ids].to_numpy()
    assert (nearest_interests == example.table.interest[cold_ids].to_numpy()).mean() > 0.8


def test_prediction_includes_rows_without_an_embedding(example, fitted):
    row = pd.concat([example.table, EXTRA_ROW.assign(height=1.5)])[-1:]
    result = pj.predict_tables(fitted.model, example.new_embeddings, row, nodes="all")
    assert len(result.ids) == len(example.new_embeddings) + 1
    assert result.completed.loc["x", ["age", "trusted"]].tolist() == [30, False]
    assert result.fused.notna().all(axis=None)


FUSE_ARGUMENTS = "fuse", "graph.emb", "profile=p.parquet", "t.parquet"


@pytest.fixture
def source_files(example, sources, tmp_path):
    write_frame(sources["graph"], tmp_path / "graph.emb")
    write_frame(sources["profile"], tmp_path / "p.parquet")
    write_frame(example.table, tmp_path / "t.parquet")


@pytest.mark.usefixtures("source_files")
def test_command_matches_the_library_with_several_sources(points, combined):
    status, _, stderr = points(*FUSE_ARGUMENTS, "-o", "f.npy", "--model", "m.npz")
    assert status == 0
    assert "Source 'profile' covers" in stderr
    np.testing.assert_allclose(np.load("f.npy"), combined.fused, atol=1e-3)
    assert points("predict", "m.npz", "profile=p.parquet", "-o", "g.npy")[0] == 0
    np.testing.assert_allclose(np.load("g.npy"), pj.predict_tables("m.npz", {"profile": "p.parquet"}).fused)


@pytest.mark.usefixtures("source_files")
def test_command_rejects_a_named_source_as_output(points):
    status, _, stderr = points(*FUSE_ARGUMENTS, "-o", "p.parquet")
    assert status == 2
    assert "also an input" in stderr


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.emb b.emb", ({"graph": "a.emb", "profile": "b.emb"}, None)),
        ("a.emb b.emb t.csv", ({"graph": "a.emb", "profile": "b.emb"}, "t.csv")),
        ("new/profile.csv.gz t.csv", ({"profile": "new/profile.csv.gz"}, "t.csv")),
        ("profile=day=1/x.npy graph.emb", ({"profile": "day=1/x.npy", "graph": "graph.emb"}, None)),
        ("a.emb", "not clear"),
        ("a.emb profile=b.emb", "not clear"),
        ("graph.emb old/graph.emb", "name of its own"),
    ],
)
def test_files_are_matched_with_the_sources_of_a_model(combined, files, expected):
    if isinstance(expected, str):
        with pytest.raises(pj.InputError, match=expected):
            arguments.resolve_predict_inputs(combined.model, files.split(), [])
    else:
        assert arguments.resolve_predict_inputs(combined.model, files.split(), []) == expected
