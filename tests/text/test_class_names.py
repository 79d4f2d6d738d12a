import pathlib

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.class_names import prior, reading

NAMES = ["ant", "bee", "cat", "dog"]


@pytest.fixture(scope="module")
def clusters():
    """240 points in four classes, their true labels, and a noisy vector for each class."""
    generator = np.random.default_rng(0)
    centers, codes = generator.normal(size=(4, 16)), np.arange(240) % 4
    vectors = pd.DataFrame(centers + 0.5 * generator.normal(size=centers.shape), NAMES)
    return centers[codes] + 0.6 * generator.normal(size=(240, 16)), np.array(NAMES)[codes], vectors


@pytest.fixture(scope="module")
def zero_shot(clusters):
    points, _, vectors = clusters
    return pj.fuse_tables(points, pd.DataFrame({"animal": [None] * 240}), classes={"animal": vectors})


def test_names_alone_impute_but_are_neither_validated_nor_trusted(clusters, zero_shot):
    assert np.mean(zero_shot.completed["animal"] == clusters[1]) > 0.95
    assert (
        zero_shot.columns.loc["animal", "verdict"]
        == zero_shot.report.overall.verdict
        == "cannot be validated"
    )
    assert not zero_shot.trusted.any()
    assert not zero_shot.known.any()
    assert "Cells: 0 given, 240 imputed" in str(zero_shot)


def test_stored_names_predict_each_row_as_in_the_fit(clusters, zero_shot, tmp_path):
    pj.save(zero_shot.model, tmp_path / "model.npz")
    for rows in (slice(0, 240), slice(5, 6)):
        predicted = pj.predict_tables(tmp_path / "model.npz", clusters[0][rows])
        assert predicted.completed["animal"].tolist() == zero_shot.completed["animal"][rows].tolist()
        assert not predicted.trusted.any()


def test_model_without_labels_accepts_observed_cells(clusters, zero_shot):
    table = pd.DataFrame({"animal": ["bee", None]})
    with np.errstate(invalid="raise"):
        predicted = pj.predict_tables(zero_shot.model, clusters[0][:2], table)
        assert np.isfinite(predicted.suspects(1)["score"]).all()
    assert predicted.completed["animal"].tolist() == ["bee", "bee"]


def test_refit_inherits_names_and_covers_the_class_without_labels(clusters, zero_shot):
    points, truth, _ = clusters
    table = pd.DataFrame({"animal": np.where((np.arange(240) < 80) & (truth != "dog"), truth, None)})
    result = pj.fuse_tables(points, table, previous=zero_shot.model)
    assert np.mean(result.completed["animal"] == truth) > 0.95
    assert result.columns.loc["animal", "verdict"] == "cannot be validated"
    assert not result.trusted[truth == "dog"].any()


def test_misleading_names_fade_and_leave_the_score_honest(clusters):
    points, truth, vectors = clusters
    table = pd.DataFrame({"animal": np.where(np.arange(240) < 40, truth, None)})
    result = pj.fuse_tables(points, table, classes={"animal": vectors.set_axis(np.roll(NAMES, 1))})
    assert np.mean(result.completed["animal"] == truth) > 0.95
    assert result.columns.loc["animal", "verdict"] == "well predicted"


def test_random_labels_do_not_score_above_chance(clusters):
    points, _, vectors = clusters
    table = pd.DataFrame({"animal": [*np.random.default_rng(1).choice(NAMES, 120), *[None] * 120]})
    result = pj.fuse_tables(points, table, classes={"animal": vectors})
    assert result.columns.loc["animal", "verdict"] == "no better than the average"


def test_command_embeds_names_for_a_table_without_the_column(points, embedded_texts, model_directory):
    texts = [f"{name} {word}" for name in ("ant insect", "sea lion") for word in "abcdefghij"]
    pd.DataFrame({"title": texts}).to_csv("table.csv", index=False)
    pathlib.Path("names.txt").write_text("ant\tinsect\nsea_lion\n")
    flags = "--embed=title", f"--embedding-model={model_directory}", "--classes=animal=names.txt"
    outputs = "--completed=out.csv", "--report=r.html", "--suspects=s.csv", "--suggest=f.csv", "-o=fused.csv"
    assert points("fuse", "table.csv", *flags, *outputs)[0] == 0
    assert pd.read_csv("out.csv")["animal"].tolist() == ["ant"] * 10 + ["sea_lion"] * 10
    assert {"ant: insect", "sea lion"} < set(embedded_texts)


@pytest.mark.parametrize("width", [16, 64])
def test_embeddings_from_another_model_are_rejected(embedded_texts, model_directory, width):
    points, table = np.random.default_rng(0).normal(size=(200, width)), pd.DataFrame({"animal": [None] * 200})
    with pytest.raises(pj.InputError, match="not in the 64-dimensional space"):
        pj.fuse_tables(points, table, classes={"animal": NAMES}, embedding_model=model_directory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "light"}, "needs `method='auto'`"),
        ({"kinds": {"animal": "tags"}}, "another kind"),
        ({}, "no vector for 'elk'"),
    ],
)
def test_conflicting_options_are_rejected(clusters, options, message):
    table = pd.DataFrame({"animal": ["elk"] + [None] * 239})
    with pytest.raises(pj.InputError, match=message):
        pj.fuse_tables(clusters[0], table, classes={"animal": clusters[2]}, **options)


def test_class_lists_are_read_from_files_and_objects(saved):
    descriptions = {"007": "an agent", "NA": "Namibia"}
    text, table = "007\tan agent\n\nNA\tNamibia\n", "name,description\n007,an agent\nNA,Namibia\n"
    for source in (descriptions, pd.Series(descriptions), saved("a.txt", text), saved("a.csv", table)):
        classes = reading.read_classes("code", source, "utf-8")
        assert dict(zip(classes.names, classes.descriptions, strict=True)) == descriptions
    with pytest.raises(pj.InputError, match="is headed 'ant'"):
        reading.read_classes("animal", saved("b.csv", "ant\nbee\ncat\n"), "utf-8")


def test_pooled_probabilities_sum_to_one():
    generator = np.random.default_rng(0)
    cosines, probabilities = generator.uniform(-1, 1, (9, 4)), generator.dirichlet(np.ones(4), 9)
    for labeled_count in range(5):
        weights = prior.PoolWeights(12, 1, 4, -1)
        pooled = prior.pool_probabilities(cosines, probabilities, np.arange(4) < labeled_count, weights)
        np.testing.assert_allclose(pooled.sum(1), 1)
