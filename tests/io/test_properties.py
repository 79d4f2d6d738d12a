"""Seeded property tests of the readers and writers."""

import numpy as np
import pandas as pd
import pytest

from points_jax.errors import InputError
from points_jax.io.read import read_attributes, read_embedding_shape, read_embeddings
from points_jax.io.write import write_frame

TABLE_FILES = ["t.csv", "t.tsv", "t.csv.gz", "t.parquet", "t.xlsx"]
VECTOR_FILES = [*TABLE_FILES, "t.npy", "t.npz", "t.emb", "t.emb.gz", "t.bin"]
EDGE_CASE_IDS = [
    "007",
    "7",
    "7.0",
    "NA",
    "null",
    "9007199254740993",
    "-1",
    "1e5",
    "Zoë",
    "東京",
    "a,b",
    "a;b",
    "#1",
    'x"y',
]
EDGE_CASE_TEXT = [
    "NA",
    "None",
    " padded ",
    'say "hi"',
    "a,b;c\td|e",
    "two\nlines",
    "=SUM(A1)",
    "<b>",
    "😀",
    "1,5",
    "'",
]


def make_random_ids(rng):
    return pd.Index(
        rng.permutation(EDGE_CASE_IDS)[: rng.integers(1, len(EDGE_CASE_IDS))].tolist(), name="node"
    )


def make_random_vectors(rng):
    ids = make_random_ids(rng)
    values = rng.normal(size=(len(ids), rng.integers(1, 9))) * 10.0 ** rng.integers(-20, 20)
    return pd.DataFrame(values.astype(np.float32), ids)


def make_random_table(rng):
    ids = make_random_ids(rng)
    row_count = len(ids)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count) * 10.0 ** rng.integers(-12, 12, row_count),
            "count, in all": rng.integers(-(10**14), 10**14, row_count),
            "text": ["word", *rng.choice(EDGE_CASE_TEXT, row_count - 1).tolist()],
            "code": [f"0{number}" for number in rng.integers(1000, size=row_count)],
        },
        ids,
    )
    missing_mask = (rng.random((row_count, 4)) < [0.3, 0, 0.3, 0.3]) & (np.arange(row_count) > 0)[:, None]
    return frame.mask(missing_mask)


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_vectors_survive_a_round_trip(tmp_path, small_blocks, name):
    for seed in range(12):
        frame = make_random_vectors(np.random.default_rng(seed))
        write_frame(frame, tmp_path / name)
        restored = read_embeddings(tmp_path / name)
        assert restored.ids is None if name == "t.npy" else list(restored.ids) == list(frame.index)
        np.testing.assert_array_equal(restored.values.astype(np.float32), frame.to_numpy(), strict=True)


@pytest.mark.parametrize("name", TABLE_FILES)
def test_tables_survive_a_round_trip(tmp_path, small_blocks, name):
    for seed in range(12):
        frame = make_random_table(np.random.default_rng(seed))
        write_frame(frame, tmp_path / name)
        restored = read_attributes(tmp_path / name)
        pd.testing.assert_frame_equal(restored.cells.set_axis(restored.ids), frame, check_exact=True)


def corrupt_bytes(data, rng):
    start = rng.integers(len(data))
    end = start + rng.integers(1, 12)
    noise = rng.choice([rng.bytes(4).hex(), *(byte.hex() for byte in (b'"', b"\n", b" ", b",", b"\0", b"-"))])
    truncated, dropped, duplicated = data[:start], data[:start] + data[end:], data[:end] + data[start:]
    overwritten = data[:start] + bytes.fromhex(noise) + data[start + len(noise) // 2 :]
    return [truncated, dropped, duplicated, overwritten, overwritten][rng.integers(5)]


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_corrupt_file_gives_a_result_or_an_input_error(tmp_path, name):
    path, rejected_count = tmp_path / name, 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        write_frame(
            (make_random_table if name in TABLE_FILES and seed % 2 else make_random_vectors)(rng), path
        )
        path.write_bytes(corrupt_bytes(path.read_bytes(), rng))
        for read in (read_embedding_shape, read_embeddings, read_attributes):
            try:
                read(path)
            except InputError as error:
                assert name in str(error)
                rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize("name", ["t.emb", "t.bin", "t.csv.gz", "t.parquet", "t.npy", "t.npz", "t.xlsx"])
def test_truncation_is_detected_in_formats_that_record_their_length(tmp_path, name):
    path = tmp_path / name
    write_frame(pd.DataFrame(np.eye(4, dtype=np.float32), list("abcd")), path)
    content = path.read_bytes()
    for length in np.linspace(0, len(content) - 2, 25).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(InputError):
            read_embeddings(path)
