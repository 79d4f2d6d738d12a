import numpy as np
import pandas as pd
import pytest

from points_jax.io.formats import h5ad
from points_jax.io.read import read_attributes, read_embeddings

pytest.importorskip("h5py")
anndata = pytest.importorskip("anndata")

IDS = ["a", "b", "c"]
VALUES = np.arange(6, dtype=np.float32).reshape(3, 2) / 4


@pytest.fixture
def input_path(tmp_path):
    obs = pd.DataFrame({"depth": [0.5, 1.5, 2.5]}, pd.Index(IDS, dtype=object))
    anndata.AnnData(obs=obs, obsm={"X_umap": -VALUES, "X_scvi": VALUES}).write_h5ad(tmp_path / "in.h5ad")
    return tmp_path / "in.h5ad"


def test_default_embedding_is_not_a_visualization(input_path):
    embeddings = read_embeddings(input_path)
    assert list(embeddings.ids) == IDS
    np.testing.assert_array_equal(embeddings.values, VALUES, strict=True)


def test_attributes_are_read_from_obs(input_path):
    pd.testing.assert_frame_equal(read_attributes(input_path).cells, pd.DataFrame({"depth": [0.5, 1.5, 2.5]}))


def test_repeated_and_blank_names_get_their_row_numbers():
    ids = h5ad.make_ids(pd.DataFrame({"id": 1}, ["a", "b", "a", ""]))
    assert (ids.tolist(), ids.name) == (["a#0", "b", "a#2", "#3"], "obs_id")
