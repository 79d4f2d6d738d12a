import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.tables.batches.mixture import ReferenceMixture

CENTERS = 2 * np.random.default_rng(0).normal(size=(5, 12))
SHIFT = CENTERS[1] - CENTERS[0]  # it moves one class onto another
REFERENCE_SIZES = (60, 60, 60, 60, 0)


def sample_cells(class_sizes, seed):
    codes = np.repeat(np.arange(5), class_sizes)
    return CENTERS[codes] + 0.5 * np.random.default_rng(seed).normal(size=(len(codes), 12)), codes


@pytest.fixture(scope="module")
def mixture():
    return ReferenceMixture.fit(*sample_cells(REFERENCE_SIZES, 1))


@pytest.fixture(scope="module")
def study():
    """Embeddings and a table of a reference and a shifted query, which alone has class 4; and the classes."""
    (reference, codes), (query, query_codes) = (
        sample_cells(REFERENCE_SIZES, 1),
        sample_cells((60, 40, 50, 40, 10), 2),
    )
    table = pd.DataFrame(
        {"type": [*(f"t{code}" for code in codes), *[None] * 200], "donor": ["a"] * 240 + ["b"] * 200}
    )
    return np.vstack([reference, query + SHIFT]), table, np.append(codes, query_codes)


@pytest.fixture(scope="module")
def corrected(study):
    return pj.fuse_tables(*study[:2], batch="donor")


@pytest.mark.parametrize("class_sizes", [(50, 50, 50, 50, 0), (140, 10, 40, 10, 0), (40, 40, 40, 40, 40)])
def test_shift_is_recovered_for_any_class_proportions(mixture, class_sizes):
    points = sample_cells(class_sizes, 2)[0]
    np.testing.assert_allclose(mixture.estimate_shift(points + SHIFT), SHIFT, atol=0.25)
    np.testing.assert_array_equal(mixture.estimate_shift(points), 0)


@pytest.mark.parametrize("class_sizes", [(0, 0, 0, 0, 100), (5, 5, 5, 5, 0)])
def test_homogeneous_or_small_batch_is_not_moved(mixture, class_sizes):
    np.testing.assert_array_equal(mixture.estimate_shift(sample_cells(class_sizes, 2)[0] + SHIFT), 0)


def test_query_is_labeled_and_its_own_class_stays_untrusted(study, corrected):
    _, table, codes = study
    shared_mask = (table["donor"] == "b") & (codes < 4)
    assert corrected.completed["type"][shared_mask].tolist() == [f"t{code}" for code in codes[shared_mask]]
    assert corrected.trusted[shared_mask].mean() > 0.8
    assert not corrected.trusted[codes == 4].any()
    assert corrected.completed["donor"].tolist() == table["donor"].tolist()
    assert "corrected: 1 of 2 ('b')" in str(corrected)


def test_stored_model_corrects_a_fitted_batch_by_row_and_a_new_batch_as_a_whole(study, corrected, tmp_path):
    pj.save(corrected.model, path := tmp_path / "model.npz")
    predicted = pj.predict_tables(path, study[0][240:241], pd.DataFrame({"donor": ["b"]}))
    np.testing.assert_array_equal(predicted.embeddings, corrected.embeddings[240:241])
    points, codes = sample_cells((20, 60, 20, 20, 0), 3)
    predicted = pj.predict_tables(path, points - SHIFT, pd.DataFrame({"donor": ["c"] * 120}))
    assert predicted.completed["type"].tolist() == [f"t{code}" for code in codes]
    predicted = pj.predict_tables(path, points - SHIFT)
    np.testing.assert_array_equal(predicted.embeddings, points - SHIFT)
    assert "'donor' is absent" in str(predicted)


def test_refit_inherits_the_batch_column(study, corrected):
    refitted = pj.fuse_tables(*study[:2], previous=corrected.model)
    pd.testing.assert_frame_equal(refitted.embeddings, corrected.embeddings)


def test_labeled_batch_without_shared_classes_is_not_moved():
    (first, first_codes), (second, second_codes) = (
        sample_cells((60, 60, 0, 0, 0), 1),
        sample_cells((0, 0, 40, 40, 0), 2),
    )
    table = pd.DataFrame(
        {"type": [f"t{code}" for code in [*first_codes, *second_codes]], "donor": [1] * 120 + [2] * 80}
    )
    points = np.vstack([first, second])
    np.testing.assert_array_equal(pj.fuse_tables(points, table, batch="donor").embeddings, points)


def test_command_corrects_batches(points, study, corrected):
    np.save("cells.npy", study[0])
    study[1].to_csv("cells.csv", index=False)
    assert points("fuse", "cells.npy", "cells.csv", "--batch=donor", "--completed=out.csv")[0] == 0
    assert pd.read_csv("out.csv")["type"].tolist() == corrected.completed["type"].tolist()


def test_anndata_is_corrected_without_changing_its_embeddings(study, corrected):
    anndata = pytest.importorskip("anndata", reason="the extra `anndata` is not installed")
    adata = anndata.AnnData(obs=study[1].rename(index=str), obsm={"X_pca": study[0].copy()})
    pj.fuse_anndata(adata, batch="donor")
    assert adata.obs["points_type"].tolist() == corrected.completed["type"].tolist()
    np.testing.assert_array_equal(adata.obsm["X_pca"], study[0])


@pytest.mark.parametrize(
    ("batch", "message"), [("donr", "`batch` names 'donr'"), ("well", "no batch has 30")]
)
def test_invalid_batch_column_is_rejected(study, batch, message):
    with pytest.raises(pj.InputError, match=message):
        pj.fuse_tables(study[0], study[1].assign(well=np.arange(440) // 4), batch=batch)
