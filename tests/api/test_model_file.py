"""Round trips of the model file, damaged files, and the fixtures of earlier releases."""

import dataclasses
import json
import os
import pathlib
import zipfile

import numpy as np
import pytest

import points_jax as pj
from points_jax.serialization import archive
from tests.api.conftest import EMBEDDINGS, NEW, OLD

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def test_a_loaded_model_has_the_same_predictions_embeddings_and_report(fitted, tmp_path):
    pj.save(fitted.model, tmp_path / "model")
    loaded = pj.load(tmp_path / "model")
    np.testing.assert_array_equal(
        loaded.predict(EMBEDDINGS[NEW]).fused, fitted.model.predict(EMBEDDINGS[NEW]).fused
    )
    np.testing.assert_allclose(loaded.embeddings, EMBEDDINGS[OLD], atol=1e-5)
    assert str(loaded.report) == str(fitted.report)


def test_a_section_survives_a_round_trip(fitted, tmp_path):
    section = pj.Section({"names": ["é", None], "kinds": {"a": 1}}, {"ids": np.array(["007", "7"])})
    pj.save(dataclasses.replace(fitted.model, table=section), tmp_path / "model")
    loaded = pj.load(tmp_path / "model").table
    assert loaded.meta == section.meta
    np.testing.assert_array_equal(loaded.arrays["ids"], ["007", "7"])


def test_a_loaded_model_is_unaffected_by_overwriting_its_file(fitted, tmp_path):
    pj.save(fitted.model, path := tmp_path / "model.npz")
    loaded = pj.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_array_equal(
        loaded.predict(EMBEDDINGS[NEW]).fused, fitted.model.predict(EMBEDDINGS[NEW]).fused
    )


@pytest.mark.parametrize(("old", "new"), [(b"(90000,)", b"(10000,)"), (b"\7\7\7\7", b"\7\0\7\7")])
def test_a_damaged_shape_or_value_is_detected(old, new, tmp_path):
    archive.write_archive(path := tmp_path / "arrays.npz", [("values", np.full(90000, 7, np.uint8))])
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(zipfile.BadZipFile):
        archive.read_archive(path)


def test_a_truncated_or_foreign_file_raises(fitted, tmp_path):
    pj.save(fitted.model, path := tmp_path / "model.npz")
    content = path.read_bytes()
    for damaged in (b"", b"a,b\n1,2\n", content[:-30], content[: len(content) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            pj.load(path)


def test_a_corrupted_byte_raises_or_has_no_effect(fitted, tmp_path):
    pj.save(fitted.model, path := tmp_path / "model.npz")
    content, expected = path.read_bytes(), fitted.model.predict(EMBEDDINGS[NEW]).fused
    rng = np.random.default_rng(0)
    for offset in [
        *rng.integers(len(content), size=20),
        *rng.integers(200, size=20),
        *-rng.integers(2, 900, size=20),
    ]:
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            np.testing.assert_array_equal(pj.load(path).predict(EMBEDDINGS[NEW]).fused, expected)
        except pj.InputError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize(
    ("name", "message"),
    [("newer", "Upgrade"), ("pickled", "not a points_jax model"), ("absent", "Cannot read")],
)
def test_newer_pickled_and_absent_files_raise(name, message, tmp_path):
    manifest = json.dumps({"format": "points_jax model", "version": 99}).encode()
    np.savez(tmp_path / "newer.npz", manifest=np.frombuffer(manifest, np.uint8))
    np.savez(tmp_path / "pickled.npz", manifest=np.array([{}]))
    with pytest.raises(ValueError, match=message):
        pj.load(tmp_path / f"{name}.npz")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_its_owner_can_read_a_saved_model(fitted, tmp_path):
    pj.save(fitted.model, tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_mode & 0o077 == 0


def test_a_failed_save_keeps_the_earlier_file(fitted, tmp_path):
    (tmp_path / "model.npz").write_text("earlier")
    with pytest.raises(ValueError, match="pickle"):
        pj.save(
            dataclasses.replace(fitted.model, table=pj.Section({}, {"bad": np.array([{}])})),
            tmp_path / "model.npz",
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("method", ["auto", "light"])
def test_format_1_files_keep_their_predictions(method):
    """Each fixture carries, in its own section, some new nodes and its release's predictions for them."""
    model = pj.load(FIXTURES / f"format_1_{method}.npz")
    result = model.predict(model.table.arrays["embeddings"])
    np.testing.assert_allclose(result.fused, model.table.arrays["fused"], atol=1e-3)
    np.testing.assert_allclose(result.attributes, model.table.arrays["attributes"], atol=1e-3)


@pytest.mark.parametrize(
    "name", ["approximate", "approximate_fixed", "gaps", "gaps_inductive", "cosine", "directions"]
)
def test_format_1_variants_keep_their_predictions_when_saved_again(name, tmp_path):
    pj.save(pj.load(FIXTURES / f"format_1_{name}.npz"), tmp_path / "model.npz")
    model = pj.load(tmp_path / "model.npz")
    expected = model.table.arrays
    result = model.predict(expected["embeddings"], expected["given"])
    for field in {"fused", "attributes", "held_out", "expected_error", "support"} & set(expected):
        np.testing.assert_allclose(getattr(result, field), expected[field], atol=1e-3, rtol=1e-3)
    indices, weights = model.sources(expected["embeddings"], 3)
    np.testing.assert_array_equal(indices, expected["sources"])
    np.testing.assert_allclose(weights, expected["source_weights"], atol=1e-3)
    assert str(model.report) == model.table.meta["report"]


@pytest.mark.parametrize(("name", "sources"), [("sources", ["a", "b"]), ("projection", ["embeddings"])])
def test_format_3_files_keep_their_predictions(name, sources):
    model = pj.load(FIXTURES / f"format_3_{name}.npz")
    expected = model.table.arrays
    result = model.predict({source: expected[source] for source in sources})
    for field in ("fused", "attributes", "expected_error"):
        np.testing.assert_allclose(getattr(result, field), expected[field], atol=2e-3, rtol=1e-3)
    assert str(model.report) == model.table.meta["report"]


def read_keys(path):
    """Returns a model file's manifest and the names of its arrays."""
    with np.load(path) as file:
        return json.loads(file["manifest"].tobytes()), set(file)


@pytest.fixture(scope="module")
def converted_keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "model.npz"
    pj.save(pj.load(FIXTURES / "format_1_approximate.npz"), path)
    return read_keys(path)


def test_arrays_and_settings_have_descriptive_keys(converted_keys):
    manifest, names = converted_keys
    assert manifest["version"] == 4
    assert {"members/ridge/weights", "members/kernel_ridge/decay", "stacking/column_weights"} <= names
    assert manifest["members"]["mean_of_12"] == {
        "kind": "neighbor_mean",
        "settings": {"neighbors": 12},
        "arrays": [],
    }
    assert manifest["sources"]["embeddings"]["graph"]["neighbors"] == 16
    assert manifest["joint"]["bandwidth"] == 0.25


def test_a_shared_array_is_stored_once(converted_keys):
    manifest, names = converted_keys
    assert manifest["aliases"]["sources/embeddings/known/index/points"] == "sources/embeddings/index/points"
    assert not names & set(manifest["aliases"])


@pytest.mark.parametrize("name", ["sources", "projection", "table"])
def test_saving_a_format_3_fixture_keeps_its_entries_and_array_names(name, tmp_path):
    pj.save(pj.load(FIXTURES / f"format_3_{name}.npz"), tmp_path / "model.npz")
    manifest, names = read_keys(tmp_path / "model.npz")
    expected_manifest, expected_names = read_keys(FIXTURES / f"format_3_{name}.npz")
    assert names == expected_names
    assert select_entries(manifest, expected_manifest) == expected_manifest | {"version": 4}


def select_entries(manifest, template):
    """Removes from `manifest`, at every depth, the keys that `template` lacks."""
    if not isinstance(template, dict):
        return manifest
    return {key: select_entries(manifest[key], value) for key, value in template.items()}


def test_saving_the_format_4_fixture_reproduces_its_manifest_and_array_names(tmp_path):
    pj.save(pj.load(FIXTURES / "format_4_table.npz"), tmp_path / "model.npz")
    assert read_keys(tmp_path / "model.npz") == read_keys(FIXTURES / "format_4_table.npz")
