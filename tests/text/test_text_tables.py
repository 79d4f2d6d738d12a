import itertools
import pathlib

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.text.model_files import locate_model

NOUNS = {
    "clothing": ["jacket", "sweater", "shirt", "scarf", "trousers"],
    "kitchen": ["saucepan", "kettle", "spatula", "teapot", "skillet"],
    "computers": ["laptop", "keyboard", "router", "monitor", "webcam"],
}
ADJECTIVES = ["small", "large", "black", "white", "cheap", "used"]


@pytest.fixture
def products():
    """90 rows without ids. `category` is observed in every other row, and `truth` in all."""
    pairs = [(noun, category) for category, nouns in NOUNS.items() for noun in nouns]
    rows = [(f"{word} {noun}", category) for (noun, category), word in itertools.product(pairs, ADJECTIVES)]
    table = pd.DataFrame(rows, columns=["title", "truth"])
    return table.assign(category=table["truth"].where(table.index % 2 == 0))


def test_command_completes_a_csv_and_predicts_from_text_with_the_real_model(points, products):
    pytest.importorskip("fastembed", reason="the extra `text` is not installed")
    try:
        locate_model()
    except pj.InputError as error:
        pytest.skip(f"the default embedding model is unavailable: {error}")
    products[["title", "category"]].to_csv("products.csv", index=False)
    outputs = "--completed", "out.csv", "--report", "report.html", "--model", "model.npz"
    assert points("fuse", "products.csv", "--embed", "title", *outputs)[0] == 0
    completed = pd.read_csv("out.csv")
    assert completed["title"].tolist() == products["title"].tolist()
    assert completed["category"].tolist() == products["truth"].tolist()
    assert "category" in pathlib.Path("report.html").read_text("utf-8")
    pathlib.Path("new.csv").write_text("title\nwool coat\nfrying pan\nnotebook computer\n")
    assert points("predict", "model.npz", "new.csv", "--completed", "new_out.csv")[0] == 0
    assert pd.read_csv("new_out.csv")["category"].tolist() == ["clothing", "kitchen", "computers"]


def test_repeated_and_blank_texts_keep_their_rows(points, products, embedded_texts, model_directory):
    products.loc[[1, 3], "title"] = products.loc[0, "title"], None
    products[["title", "category", "truth"]].to_csv("products.csv", index=False)
    flags = "--embed=title", f"--embedding-model={model_directory}", "--drop=truth", "--completed=out.csv"
    status, _, stderr = points("fuse", "products.csv", *flags)
    assert status == 0
    assert "no embedding, embedded from their attributes: 1 ('3')" in stderr
    completed = pd.read_csv("out.csv")
    pd.testing.assert_series_equal(completed["title"], products["title"])
    assert not completed["trusted"][3]


def test_text_columns_are_sources_beside_a_file(points, products, embedded_texts, model_directory):
    notes = [f"{category} {category} shelf{index}" for index, category in enumerate(products["truth"])]
    table = products.assign(note=notes).drop(columns="truth")
    table.set_axis([f"p{i}" for i in table.index]).to_csv("products.csv", index_label="id")
    np.savez(
        "graph.npz", ids=[f"p{i}" for i in range(60)], embeddings=np.random.default_rng(0).random((60, 4))
    )
    flags = "--embed=title,note", f"--embedding-model={model_directory}", "--model=model.npz"
    assert points("fuse", "graph.npz", "products.csv", *flags)[0] == 0
    assert pj.load("model.npz").source_names == ("graph", "title", "note")
    for files in (["graph.npz", "products.csv"], ["products.csv"]):
        assert points("predict", "model.npz", *files, "--completed=out.csv")[0] == 0
        assert pd.read_csv("out.csv")["category"].tolist() == products["truth"].tolist()
    assert points("predict", "model.npz", "graph=graph.npz", "--completed=out.csv")[0] == 0
    assert len(pd.read_csv("out.csv")) == 60


def test_stored_embedder_serves_predictions_and_refits(products, embedded_texts, model_directory, tmp_path):
    table = products[["title", "category"]].rename_axis("id")
    pj.save(
        pj.fuse_tables(None, table, embed="title", embedding_model=model_directory).model, tmp_path / "m.npz"
    )
    reused_ids = table[["title"]].iloc[::-1].set_axis(table.index)  # the fitted ids, with other texts
    predicted = pj.predict_tables(tmp_path / "m.npz", None, reused_ids)
    assert predicted.alignment is None
    assert np.mean(predicted.completed["category"].to_numpy() == products["truth"].to_numpy()[::-1]) > 0.9
    assert pj.fuse_tables(None, table, previous=tmp_path / "m.npz").embeddings.shape == (90, 64)

    with pytest.raises(pj.InputError, match="a table with the text column 'title'"):
        pj.predict_tables(tmp_path / "m.npz", None, table[["category"]])
    moved = model_directory.rename(tmp_path / "moved")
    with pytest.raises(pj.InputError, match="is not a directory"):
        pj.predict_tables(tmp_path / "m.npz", None, reused_ids)
    assert pj.predict_tables(tmp_path / "m.npz", None, reused_ids, embedding_model=moved).fused.equals(
        predicted.fused
    )
    (moved / "model.onnx").write_text("retrained")
    with pytest.raises(pj.InputError, match="differ from those"):
        pj.predict_tables(tmp_path / "m.npz", None, reused_ids, embedding_model=moved)


@pytest.mark.parametrize(
    ("embed", "message"),
    [("titel", "`embed` names 'titel'"), ("blank", "has no text"), ((), "no embeddings")],
)
def test_invalid_text_column_is_rejected(products, embedded_texts, model_directory, embed, message):
    with pytest.raises(pj.InputError, match=message):
        pj.fuse_tables(None, products.assign(blank=" "), embed=embed, embedding_model=model_directory)
