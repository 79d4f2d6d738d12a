"""AnnData: alignment by position, repeated calls, dropped columns, and the encodings of files."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import points_jax as pj
from points_jax.anndata import write_result
from points_jax.io.read import read_attributes
from points_jax.tables.join import join_table
from points_jax.tables.read_sources import read_sources

h5py = pytest.importorskip("h5py")
anndata = pytest.importorskip("anndata")
pytestmark = pytest.mark.filterwarnings("ignore:Observation names are not unique")

CELL_COUNT = 120
ROWS = np.arange(CELL_COUNT)


def make_adata(names=ROWS):
    """The last 30 cells are a distant cluster that has `depth` but no `kind`."""
    vectors = np.random.default_rng(0).normal(size=(CELL_COUNT, 4)) + 30 * (ROWS[:, None] >= 90)
    obs = {
        "id": ROWS[::-1],
        "kind": pd.Categorical(pd.Series(np.where(vectors[:, 0] > 0, "T", "B")).where(ROWS < 60)),
        "depth": np.where(ROWS % 4, vectors[:, 1], np.nan),
        "donor": pd.Categorical(np.where(ROWS % 2, "Ms Quist", "Mr Zorn")),
    }
    index = pd.Index([str(name) for name in names], dtype=object)
    return anndata.AnnData(sparse.csr_array(vectors), pd.DataFrame(obs, index), obsm={"X_scvi": vectors})


@pytest.fixture(scope="module")
def result():
    """A fit without `donor`, with the cells in reverse order."""
    adata = make_adata()[::-1]
    embeddings = pd.DataFrame(adata.obsm["X_scvi"], adata.obs_names)
    return pj.fuse_tables(embeddings, adata.obs.drop(columns="id"), drop=["donor"])


@pytest.fixture(scope="module")
def annotated():
    adata = make_adata()
    pj.fuse_anndata(adata, columns=["kind"])
    return adata


def write_copy(result, path):
    """Returns the annotated copy of the file at `path`."""
    write_result(result, output_path := path.with_name("output.h5ad"), [path])
    return anndata.read_h5ad(output_path)


@pytest.mark.parametrize("names", [ROWS, ROWS % 100, (ROWS * 7) % CELL_COUNT])
def test_obs_and_obsm_of_a_file_are_joined_by_position(names, tmp_path):
    make_adata(names).write_h5ad(path := tmp_path / "input.h5ad")
    joined = join_table(read_sources(path), read_attributes(path))
    assert (joined.node_indices.tolist(), joined.cells["id"][0]) == (ROWS.tolist(), 119)


def test_labels_stay_on_their_cells_beside_an_id_column(annotated):
    assert annotated.obs.points_kind[:60].tolist() == annotated.obs.kind[:60].tolist()


def test_id_column_is_rejected():
    with pytest.raises(pj.InputError, match="by position"):
        pj.fuse_anndata(make_adata(), id_column="id")


def test_second_call_keeps_the_first_results_and_their_trust(annotated):
    adata = pj.fuse_anndata(annotated, columns=["depth"], copy=True)
    pd.testing.assert_series_equal(adata.obs.points_kind, annotated.obs.points_kind)
    assert adata.obs.points_depth_trusted[90:].mean() > 0.7
    assert not adata.obs[["points_kind_trusted", "points_trusted"]][90:].any(axis=None)
    assert adata.uns["points"]["columns"]["column"].tolist() == ["kind", "depth"]


def test_repeated_call_replaces_the_results_of_its_columns(annotated):
    adata = pj.fuse_anndata(annotated, columns=["kind"], marks=False, copy=True)
    assert list(adata.obs.filter(like="points")) == ["points_kind"]


def test_earlier_result_that_is_named_has_only_its_observed_cells(annotated):
    adata = pj.fuse_anndata(annotated, columns=["points_kind"], key_added="again", copy=True)
    assert adata.uns["again"]["columns"]["given"].tolist() == [60]


def test_earlier_results_in_a_file_are_not_attributes(annotated, tmp_path):
    adata = annotated.copy()
    adata.obs["points_scored"] = 1.5
    adata.write_h5ad(path := tmp_path / "input.h5ad")
    assert list(read_attributes(path).cells) == ["id", "kind", "depth", "donor", "points_scored"]


def test_output_has_no_byte_of_a_dropped_column_or_of_its_earlier_results(result, tmp_path):
    pj.fuse_anndata(make_adata(), columns=["donor"], copy=True).write_h5ad(path := tmp_path / "input.h5ad")
    output = write_copy(result, path)
    assert b"Quist" in path.read_bytes() and b"Quist" not in (tmp_path / "output.h5ad").read_bytes()
    assert not [name for name in [*output.obs, *output.uns["points"]["columns"]["column"]] if "donor" in name]


def write_version_0_7(adata, path):
    """Stores the categories of `var` through a reference, as anndata 0.7 did."""
    adata.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        del file["var/family"]
        file["var"].attrs["encoding-version"] = "0.1.0"
        categories = file.create_dataset("var/__categories/family", data=["x", "y"])
        categories.attrs["ordered"] = False
        file.create_dataset("var/family", data=np.int8([0, 1, 0, 1])).attrs["categories"] = categories.ref


def write_version_0_6(adata, path):
    """Stores frames and `obsm` as record arrays, and the categories in `uns`."""
    with h5py.File(path, "w") as file:
        file["X"] = adata.X.toarray()
        obs = [adata.obs_names.to_numpy("S"), adata.obs.kind.cat.codes]
        file["obs"] = np.rec.fromarrays(obs, names="index,kind")
        file["var"] = np.rec.fromarrays([np.array(list("abcd"), "S"), [0, 1, 0, 1]], names="index,family")
        file["obsm"] = np.array([(row,) for row in adata.obsm["X_scvi"]], [("X_scvi", float, 4)])
        file["uns/kind_categories"], file["uns/family_categories"] = [b"B", b"T"], [b"x", b"y"]


def write_version_0_14(adata, path):
    adata.obs["reads/cell"], adata.uns["notes"] = 1, pd.array(["a", None], "string")
    adata.write_h5ad(path, compat="0.14")


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("write", [write_version_0_6, write_version_0_7, write_version_0_14])
def test_copy_of_any_encoding_has_the_results_in_its_row_order(result, write, tmp_path):
    adata = make_adata()
    adata.var["family"] = pd.Categorical(list("xyxy"))
    adata.var.index = adata.var.index.astype(object)
    adata.raw = adata
    write(adata, path := tmp_path / "input.h5ad")
    output = write_copy(result, path)
    assert (
        output.obs.points_kind[:60].tolist() == output.obs.kind[:60].tolist() == adata.obs.kind[:60].tolist()
    )
    assert output.var.family.tolist() == list("xyxy")
    np.testing.assert_array_equal(sparse.csr_array(output.X).toarray(), adata.X.toarray())
    np.testing.assert_array_equal(output.obsm["X_points"], result.fused[::-1])


def test_output_keeps_the_string_encoding_that_old_readers_need(result, tmp_path):
    with anndata.settings.override(allow_write_nullable_strings=False):
        make_adata().write_h5ad(path := tmp_path / "input.h5ad")
    write_copy(result, path)
    with h5py.File(path) as original, h5py.File(tmp_path / "output.h5ad") as output:
        assert [file["obs/_index"].attrs["encoding-type"] for file in (original, output)] == [
            "string-array"
        ] * 2


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_view_is_annotated_in_place():
    view = make_adata()[:80]
    pj.fuse_anndata(view, columns=["depth"])
    assert "points_depth" in view.obs and "X_points" in view.obsm and "points" in view.uns


def test_backed_view_is_annotated_as_a_copy(tmp_path):
    make_adata().write_h5ad(path := tmp_path / "input.h5ad")
    view = anndata.read_h5ad(path, backed="r")[:80]
    with pytest.raises(pj.InputError, match=r"backed.*copy=True"):
        pj.fuse_anndata(view)
    assert pj.fuse_anndata(view, use_rep="X", copy=True).obs.points_kind.count() == 80
