import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from points_jax.api.conversion import _is_immutable
from points_jax.errors import InputError
from points_jax.io.read import read_embedding_shape, read_embeddings

IDS = ["7", "007", "NA"]
VALUES = np.array([[0.5, -1.25], [2, 3e-5], [-0.1, 4]], np.float32)
ROWS = "7 0.5 -1.25\n007 2 3e-05\nNA -0.1 4\n"
FRAME = pd.DataFrame(VALUES, pd.Index(IDS, name="paper"), ["x", "y"])


def make_binary_file(terminator=b"", row_count=3):
    records = (
        f"{name} ".encode() + row.tobytes() + terminator for name, row in zip(IDS, VALUES, strict=True)
    )
    return b"%d 2\n" % row_count + b"".join(records)


def assert_reads_values(source, ids=IDS, **options):
    embeddings = read_embeddings(source, **options)
    assert (None if embeddings.ids is None else list(embeddings.ids)) == ids
    np.testing.assert_array_equal(embeddings.values, VALUES, strict=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.emb", "3 2\n" + ROWS),
        ("trailing_space.txt", "3 2\n" + ROWS.replace("\n", " \n")),
        ("quoted.emb", '3 2\n"7" 0.5 -1.25\n"007" 2 3e-05\n\'NA\' -0.1 4\n'),
        ("windows.emb", "\ufeff3 2\r\n\r\n" + ROWS.replace("\n", "\r\n")),
        ("old_mac.emb", ("3 2\n" + ROWS).replace("\n", "\r")),
        ("aligned", "3 2\n" + ROWS.replace(" ", " \t ")),
        ("glove.txt", ROWS),
        ("zipped.vec.gz", "3 2\n" + ROWS),
        ("gensim.bin", make_binary_file()),
        ("line.txt", make_binary_file(b"\n")),
        ("gensim.bin.gz", make_binary_file()),
        ("text.bin", "3 2\n" + ROWS),
        ("header.csv", "paper,x,y\n" + ROWS.replace(" ", ",")),
        ("pandas.csv", ",0,1\n" + ROWS.replace(" ", ",")),
        ("row_numbers.csv", FRAME.rename_axis("node").reset_index().to_csv()),
        ("no_header.tsv", ROWS.replace(" ", "\t")),
        ("commas.txt", ROWS.replace(" ", ",")),
        ("commas_and_spaces.txt", ROWS.replace(" ", ", ")),
        ("named.txt", "paper x y\n" + ROWS),
        ("european.CSV", "paper;x;y\n" + ROWS.replace(" ", ";").replace(".", ",")),
        ("zipped.csv.gz", "paper,x,y\n" + ROWS.replace(" ", ",")),
        ("lists.csv", 'id,vector\n7,"[0.5, -1.25]"\n007,"[2, 3e-05]"\nNA,[-0.1  4]\n'),
        ("repeat.txt", ROWS + "7 0.5 -1.25\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_every_file_variant_gives_the_same_vectors(saved, small_blocks, name, content):
    assert_reads_values(saved(name, content))


@pytest.mark.parametrize("first_line", ["3 2\n", ""])
def test_ids_may_contain_spaces(saved, first_line):
    rows = 'route 66 0.5 -1.25\n. . . 2 3e-05\n"Web 2.0" -0.1 4\n'
    assert_reads_values(saved("e.txt", first_line + rows), ["route 66", ". . .", "Web 2.0"])


@pytest.mark.parametrize(("name", "delimiter"), [("e.txt", " "), ("e.csv", ","), ("e.tsv", "\t")])
def test_numeric_matrix_has_no_ids(tmp_path, name, delimiter):
    np.savetxt(tmp_path / name, VALUES, delimiter=delimiter)
    assert_reads_values(tmp_path / name, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("4 2\n" + ROWS, "line 1 declares 4 rows, but 3 follow"),
        ("2 2\n" + ROWS, "line 1 declares 2 rows, but 3 follow"),
        ("99999999999999 2\n" + ROWS, "line 1 declares"),
        ("2 2\n1 0.5\n2 0.7\n", "line 2 has 1 numbers"),
        ("3 5\n" + ROWS, "line 2 has 2 numbers"),
        ("3 2\n" + ROWS[:-3], "line 4 has 1 numbers"),
        ("3 2\n" + ROWS.replace("007 2", "007 2 1.5"), "line 3 has 3 numbers"),
        (ROWS.replace("NA", "NA 0.25"), "line 3 has 3 numbers"),
        (ROWS.replace(" 2 ", " "), "line 2 has 1 numbers"),
        ("3 2\n\n" + ROWS.replace(" 2 ", " two "), "line 4 .* 'two'"),
        ("3 2\n" + ROWS.replace(" 2 ", " nan "), r"line 3 \(id '007'\) .* NaN"),
        (ROWS + "7 1 1\n", "id '7' .* lines 1 and 4"),
        (make_binary_file()[:-1], "truncated in record 3"),
        (make_binary_file(row_count=2), "line 1 declares 2 records, but more follow"),
        ("id,x,y\na,1,2\nb,,3\n", r"line 3 \(id 'b'\) has a missing value"),
        ("id,x,y\na,1,2\nb,3\n", "line 3 has 2 cells"),
        ("id,x,label\na,1,cat\nb,3,dog\n", "'label' contains 'cat' in line 2"),
        ("", "empty"),
        ("0 2\n", "no rows"),
    ],
)
def test_malformed_file_error_names_the_line(saved, content, message):
    with pytest.raises(InputError, match=f"e.txt: .*{message}"):
        read_embeddings(saved("e.txt", content))


def test_header_of_column_numbers_is_not_read_as_a_node(saved):
    embeddings = read_embeddings(saved("e.txt", "node\t0\t1\t2\na\t0.5\t1\t2\n"))
    assert (list(embeddings.ids), embeddings.values.tolist()) == (["a"], [[0.5, 1, 2]])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_the_encoding_option(saved, encoding):
    path = saved("e.emb", ("3 2\n" + ROWS.replace("NA", "Zoë")).encode(encoding))
    with pytest.raises(InputError, match="`encoding`"):
        read_embeddings(path)
    assert_reads_values(path, ["7", "007", "Zoë"], encoding=encoding)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.rename_axis(None),
        FRAME.reset_index(),
        FRAME.astype(float).reset_index(names="id")[["x", "y", "id"]],
        pd.DataFrame({"paper": IDS, "vector": list(VALUES)}),
    ],
    ids=["index", "unnamed index", "column", "last column", "lists"],
)
def test_frame_and_its_parquet_file_give_the_same_vectors(tmp_path, small_blocks, frame):
    frame.to_parquet(tmp_path / "e.parquet", row_group_size=2)
    assert_reads_values(frame)
    assert_reads_values(tmp_path / "e.parquet")
    assert read_embedding_shape(tmp_path / "e.parquet") == (3, 2)


def test_parquet_range_index_gives_the_ids(tmp_path):
    FRAME.set_axis(pd.RangeIndex(5, 8)).to_parquet(tmp_path / "e.parquet")
    assert_reads_values(tmp_path / "e.parquet", [5, 6, 7])


def test_parquet_without_an_index_has_no_ids(tmp_path):
    FRAME.to_parquet(tmp_path / "e.parquet", index=False)
    assert_reads_values(tmp_path / "e.parquet", None)


@pytest.mark.parametrize("order", "CF")
def test_npy_is_loaded_read_only_and_independent_of_its_file(tmp_path, order):
    np.save(tmp_path / "e.npy", VALUES.copy(order))
    values = read_embeddings(tmp_path / "e.npy").values
    np.save(tmp_path / "e.npy", VALUES + 1)
    np.testing.assert_array_equal(values, VALUES, strict=True)
    assert _is_immutable(values)


def test_npy_shape_is_read_from_the_header(tmp_path):
    np.save(tmp_path / "e.npy", VALUES)
    assert read_embedding_shape(tmp_path / "e.npy") == (3, 2)


def test_npz_arrays_are_selected_by_name(tmp_path):
    path = tmp_path / "e.npz"
    np.savez_compressed(path, embeddings=VALUES, attributes=VALUES + 1, labels=[0, 1, 2], node_names=IDS)
    assert_reads_values(path)
    assert read_embedding_shape(path) == (3, 2)


def test_only_matrix_in_an_npz_file_may_have_any_name(tmp_path):
    np.savez(tmp_path / "e.npz", VALUES)
    assert_reads_values(tmp_path / "e.npz", None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": VALUES, "b": VALUES}, "Name the matrix to read 'embeddings'"),
        ({"vectors": VALUES, "ids": IDS[:2]}, "2 ids"),
    ],
)
def test_ambiguous_or_inconsistent_npz_is_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "e.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_embeddings(tmp_path / "e.npz")


class PickleProbe:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickles_are_never_loaded(tmp_path):
    probes = np.array([PickleProbe(tmp_path / "unpickled")] * 3)
    np.save(tmp_path / "e.npy", probes)
    np.savez(tmp_path / "e.npz", vectors=VALUES, ids=probes)
    for name in ("e.npy", "e.npz"):
        with pytest.raises(InputError, match="pickled"):
            read_embeddings(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


def test_vectors_far_from_the_origin_keep_their_differences(saved):
    values = read_embeddings(saved("e.emb", "2 1\na 1000000000.25\nb 1000000001.5\n")).values
    assert np.diff(values[:, 0]) == 1.25


@pytest.mark.parametrize(("header", "expected"), [("3 2\n", (3, 2)), ("3000000000 2\n", None), ("", None)])
def test_word2vec_shape_is_read_from_a_plausible_header(saved, header, expected):
    assert read_embedding_shape(saved("e.emb", header + ROWS)) == expected


def test_shape_of_a_missing_file_is_none(tmp_path):
    assert read_embedding_shape(tmp_path / "absent.parquet") is None


@pytest.mark.parametrize(
    ("name", "message"), [("x.emb", "No such file"), (".", "directory without"), ("e.pkl", "Save it")]
)
def test_unreadable_path_error_names_the_cause(saved, tmp_path, name, message):
    saved("e.pkl", "x")
    with pytest.raises(InputError, match=message):
        read_embeddings(tmp_path / name)


def test_parquet_peak_memory_is_one_float32_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("points_jax.io.files._BLOCK_CELL_COUNT", 2**14)
    values = np.random.default_rng(0).normal(size=(100_000, 32))
    pd.DataFrame(values).rename(columns=str).to_parquet(tmp_path / "e.parquet", use_dictionary=False)
    tracemalloc.start()
    before = pa.total_allocated_bytes()
    embeddings = read_embeddings(tmp_path / "e.parquet")
    peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    tracemalloc.stop()
    np.testing.assert_array_equal(embeddings.values, values.astype(np.float32), strict=True)
    assert peak < 1.5 * embeddings.values.nbytes
