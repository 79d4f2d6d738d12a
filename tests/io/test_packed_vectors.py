"""Embeddings that are not plain real numbers: each is read whole, or the error names the cause."""

import base64
import hashlib
import json

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from points_jax.errors import InputError
from points_jax.io.read import read_attributes, read_embeddings

VALUES = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)
IDS = list("abcde")


def encode_base64(values):
    return [base64.b64encode(row.tobytes()).decode() for row in values]


def assert_reads_values(source, expected=VALUES, ids=IDS):
    embeddings = read_embeddings(source)
    assert (None if embeddings.ids is None else list(embeddings.ids)) == ids
    np.testing.assert_array_equal(embeddings.values, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_safetensors_matrix_is_read_with_its_ids(tmp_path, dtype):
    path = tmp_path / "e.safetensors"
    safetensors.numpy.save_file({"weight": VALUES.astype(dtype), "ids": np.arange(5) + 7}, path)
    assert_reads_values(path, VALUES.astype(dtype).astype(np.float32), [7, 8, 9, 10, 11])


def test_truncated_safetensors_file_is_rejected(saved):
    with pytest.raises(InputError, match="damaged"):
        read_embeddings(saved("e.safetensors", safetensors.numpy.save({"weight": VALUES})[:-4]))


def test_base64_vectors_are_read_from_json_and_csv(saved):
    frame = pd.DataFrame({"id": IDS, "v": encode_base64(VALUES)})
    assert_reads_values(saved("e.csv", frame.to_csv(index=False)))
    records = ({"custom_id": key, "body": {"data": [{"embedding": v}]}} for key, v in frame.to_numpy())
    assert_reads_values(saved("e.jsonl", "\n".join(map(json.dumps, records))))


def test_float32_bytes_are_read():
    assert_reads_values(pd.DataFrame({"id": IDS, "v": [row.tobytes() for row in VALUES]}))


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ">f4", np.int8])
def test_base64_of_another_dtype_is_rejected(dtype):
    values = np.hstack([VALUES, VALUES]) * (30 if dtype is np.int8 else 1)
    with pytest.raises(InputError, match="base64, but not float32"):
        read_embeddings(pd.DataFrame({"id": IDS, "embedding": encode_base64(values.astype(dtype))}))


def test_hashes_are_ids_and_not_base64_vectors(saved):
    ids = [hashlib.sha256(key.encode()).hexdigest() for key in IDS]
    assert_reads_values(saved("e.csv", pd.DataFrame(VALUES, ids).to_csv(header=False)), ids=ids)


def test_bigquery_list_wrappers_are_removed():
    cells = [{"list": [{"element": value} for value in row]} for row in VALUES.tolist()]
    assert_reads_values(pd.DataFrame({"id": IDS, "v": cells}))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (VALUES + 1j, "Split complex"),
        (pd.DataFrame(VALUES + 1j, IDS), "contains complex"),
        (pd.DataFrame({"v": list(VALUES + 1j)}, IDS), "contains complex"),
        (pd.DataFrame({"emb": list(VALUES + 1j), "tokens": [[1, 2]] * 5}, IDS), "contains complex"),
        (pd.DataFrame({"v": [VALUES] * 5}, IDS), "has 5 vectors in row 1"),
        (pd.DataFrame({"data": [[{"embedding": row} for row in VALUES]] * 5}, IDS), "has 5 vectors in row 1"),
        (pd.DataFrame({"v": json.dumps(VALUES.tolist())}, IDS), "has 5 vectors in row 1"),
        (
            pd.DataFrame({"d": [[{"v": VALUES[0]}] * count for count in (1, 1, 2)]}),
            "row 3, .*several vectors",
        ),
        (VALUES.astype(ml_dtypes.bfloat16).view("V2"), "Convert bfloat16"),
        (pd.DataFrame({"price": 1.5, "title": "A red lamp"}, IDS), "'title' .* Embed the text"),
        (["A red lamp", "A blue chair"], "Embed the text"),
    ],
)
def test_error_names_the_form_that_is_not_read(source, message):
    with pytest.raises(InputError, match=message):
        read_embeddings(source)


def test_unreadable_metadata_beside_a_vector_column_is_left_out():
    metadata = {"feature_hash": "a" * 40, "features": [[[1, 2], [3, 4]]] * 5}
    assert_reads_values(pd.DataFrame({"id": IDS, "v": list(VALUES), **metadata}))


def test_note_names_packed_bits_where_they_cannot_be_recognized():
    assert "packed bits" in read_embeddings(np.packbits(VALUES > 0, 1)).notes[0]


def make_correlated_values():
    rng = np.random.default_rng(1)
    return rng.normal(size=(300, 20)) @ rng.normal(size=(20, 128))


@pytest.mark.parametrize("offset", [0, -128])
def test_packed_bits_are_rejected(offset):
    with pytest.raises(InputError, match="bits packed into bytes"):
        read_embeddings(np.packbits(make_correlated_values() > 0, 1).astype(int) + offset)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda x: (127 * x / np.abs(x).max()).astype(np.int8),
        lambda x: (x.argsort(0).argsort(0) * 256 // len(x)).astype(np.uint8),
        lambda x: (100 * x).clip(0, 255).astype(np.uint8),
        lambda x: (x > 0).astype(np.uint8),
    ],
    ids=["linear", "quantiles", "saturated pixels", "unpacked bits"],
)
def test_quantized_values_are_not_taken_for_packed_bits(quantize):
    assert_reads_values(values := quantize(make_correlated_values()), values, None)


@pytest.mark.parametrize("name", ["t.db", "t.csv", "t.jsonl", "t.bin"])
@pytest.mark.parametrize(
    "content",
    [b"SQLite format 3".ljust(4096, b"\0"), np.random.default_rng(2).bytes(3000)],
    ids=["zeros", "random"],
)
@pytest.mark.parametrize("read", [read_embeddings, read_attributes])
def test_unknown_binary_file_gets_the_list_of_formats(saved, name, content, read):
    with pytest.raises(InputError, match=r"binary format that is not supported.*\.parquet"):
        read(saved(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [("e.jsonl", '{"id": "a", "v": [0.5, 2]}'), ("e.txt", "1 2\na 0.5 2"), ("e.csv", "a,0.5,2")],
)
def test_markdown_fence_is_skipped(saved, name, content):
    assert_reads_values(saved(name, f"```text\n{content}\n```\n"), np.float32([[0.5, 2]]), ["a"])
