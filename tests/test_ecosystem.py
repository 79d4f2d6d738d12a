"""Polars, Arrow, AnnData and notebooks."""

import dataclasses
import datetime
import re
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import points_jax as pj
from points_jax.io.read import read_attributes, read_embeddings

MIXED_FRAME = pl.DataFrame(
    {
        "id": ["007", "7", "NA"],
        "count": [9007199254740993, None, 3],
        "flag": [True, None, False],
        "day": [datetime.date(2024, 1, 31), None, datetime.date(9999, 12, 31)],
        "size": pl.Series(["S", None, "L"], dtype=pl.Enum(["S", "M", "L"])),
        "tags": [["a", "b"], [], None],
        "embedding": pl.Series([[0.5, 1], [2, 3.5], [4, 5]], dtype=pl.Array(pl.Float32, 2), strict=False),
    }
)


each_frame_type = pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.lazy, pl.DataFrame.to_arrow])


@each_frame_type
def test_attribute_frame_is_read_like_its_parquet_file(convert, tmp_path):
    MIXED_FRAME.write_parquet(path := tmp_path / "t.parquet")
    cells = read_attributes(convert(MIXED_FRAME)).cells
    pd.testing.assert_frame_equal(cells, read_attributes(path).cells)
    assert cells["count"][0] == 9007199254740993


@each_frame_type
def test_embedding_frame_yields_ids_and_vectors(convert):
    embeddings = read_embeddings(convert(MIXED_FRAME))
    assert embeddings.ids.tolist() == ["007", "7", "NA"]
    np.testing.assert_array_equal(embeddings.values, [[0.5, 1], [2, 3.5], [4, 5]])


@each_frame_type
def test_empty_embedding_frame_is_rejected(convert):
    with pytest.raises(pj.InputError, match="no rows"):
        read_embeddings(convert(MIXED_FRAME[:0]))


def test_polars_and_arrow_predictions_equal_those_from_pandas(example, fitted):
    embeddings = example.new_embeddings.reset_index()
    table = example.table[:90].set_axis(example.new_embeddings.index).reset_index()
    result = pj.predict_tables(fitted.model, pl.from_pandas(embeddings), pa.Table.from_pandas(table))
    pd.testing.assert_frame_equal(result.fused, pj.predict_tables(fitted.model, embeddings, table).fused)


@pytest.fixture(scope="module")
def anndata():
    pytest.importorskip("h5py")
    return pytest.importorskip("anndata")


@pytest.fixture(scope="module")
def adata(anndata, example):
    """Uses only dtypes that every AnnData release can write. Tests must not modify it."""
    table = example.table[["interest", "sessions"]].reindex(example.truth.index)
    codes, levels = pd.factorize(table["interest"])
    obs = table.assign(
        interest=pd.Categorical.from_codes(codes, levels.astype(object)),
        sessions=table["sessions"].astype(float),
    )
    data = anndata.AnnData(
        sparse.eye_array(900, 3, format="csr"), obs, obsm={"X_pca": example.embeddings.to_numpy()}
    )
    data.obs.index, data.var.index = data.obs.index.astype(object), data.var.index.astype(object)
    data.obsm["X_umap"] = data.obsm["X_pca"][:, :2]
    return data


@pytest.fixture(scope="module")
def annotated(adata):
    return pj.fuse_anndata(adata, copy=True)


def test_fuse_anndata_transfers_labels(annotated, example):
    assert (annotated.obs.points_interest.to_numpy() == example.truth.interest.to_numpy()).mean() > 0.8


def test_fuse_anndata_with_copy_leaves_the_input_unchanged(adata, annotated):
    assert list(adata.obs) == ["interest", "sessions"]
    assert "X_points" in annotated.obsm and "X_points" not in adata.obsm


def test_key_added_names_the_results(adata, annotated):
    renamed = pj.fuse_anndata(adata, key_added="custom", copy=True)
    np.testing.assert_array_equal(renamed.obsm["custom"], annotated.obsm["X_points"])
    assert "custom" in renamed.uns


def test_fuse_anndata_annotates_in_place_despite_duplicate_names(adata, annotated):
    duplicated, columns = adata.copy(), list(adata.obs)
    duplicated.obs_names = ["duplicate", "duplicate", *adata.obs_names[2:]]
    assert pj.fuse_anndata(duplicated, use_rep=["X_pca"], columns=columns) is None
    pd.testing.assert_frame_equal(duplicated.obs[columns].set_axis(adata.obs.index), adata.obs)
    np.testing.assert_array_equal(duplicated.obsm["X_points"], annotated.obsm["X_points"])


def test_unknown_use_rep_error_lists_the_keys(adata):
    with pytest.raises(pj.InputError, match=r"'X_scvi'.*'X_pca', 'X_umap'"):
        pj.fuse_anndata(adata, use_rep="X_scvi")


def test_fuse_command_writes_an_annotated_copy_of_an_h5ad_file(points, anndata, adata, annotated):
    adata.copy().write_h5ad("cells.h5ad")
    assert points("fuse", "cells.h5ad", "-o", "out.h5ad")[0] == 0
    written = anndata.read_h5ad("out.h5ad")
    assert (written.X != adata.X).nnz == 0
    assert set(written.obsm) == {"X_pca", "X_umap", "X_points"}
    assert written.obs.astype(str).to_numpy().tolist() == annotated.obs.astype(str).to_numpy().tolist()
    assert written.uns["points"]["columns"].set_index("column").verdict["interest"] == "well predicted"


def test_predict_command_writes_an_h5ad_file_without_an_h5ad_input(points, anndata, adata, fitted):
    pj.save(fitted.model, "model.npz")
    np.savez("new.npz", ids=["a", "b"], embeddings=adata.obsm["X_pca"][:2])
    assert points("predict", "model.npz", "new.npz", "-o", "new.h5ad")[0] == 0
    assert anndata.read_h5ad("new.h5ad").obs.points_interest.index.tolist() == ["a", "b"]


def test_missing_anndata_error_says_how_to_install_it(points, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    status, _, stderr = points("fuse", saved("cells.h5ad", "x"), "-o", "fused.npy")
    assert status == 2
    assert re.search("pip install .*anndata", stderr)
    assert "points-jax[" not in stderr  # the package is not on PyPI


def test_result_html_shows_verdicts_and_escapes_column_names(fitted):
    result = dataclasses.replace(fitted)
    vars(result)["columns"] = fitted.columns.rename({"age": "<b>age</b>"})
    assert "&lt;b&gt;age" in result._repr_html_()
    assert "<td>well predicted</td>" in result._repr_html_()


def test_report_html_has_an_overall_row(fitted):
    assert "<td>all</td>" in fitted.report._repr_html_()
