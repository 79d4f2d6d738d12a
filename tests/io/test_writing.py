import contextlib
import gzip
import os
import resource
import struct
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dateutil.tz import tzoffset

from points_jax.errors import InputError
from points_jax.io.cells import format_cell, format_column
from points_jax.io.read import read_attributes
from points_jax.io.write import validate_output_format, validate_output_paths, write_frame

VECTORS = pd.DataFrame(
    np.random.default_rng(0).normal(size=(500, 4)).astype(np.float32), pd.Index(map("u{}".format, range(500)))
)
WORD_VECTORS = VECTORS.rename(index={"u0": "Zoë", "u1": "東京", "u2": 'a,"b'})
MIXED = pd.DataFrame(
    {
        "note": ["=SUM(A1)", "<script>", "#N/A"],
        "ok": [True, False, True],
        "day": pd.to_datetime(["2024-02-01", None, "2023-12-31"]),
        "n": pd.array([2**53 + 1, None, 3], "Int64"),
        "x": [0.1 + 0.2, np.nan, -2.5],
    },
    pd.Index(["007", "7", "=1"], name="user"),
)


def read_decompressed(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


@contextlib.contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_csv_is_unquoted_and_keeps_every_digit(tmp_path):
    write_frame(MIXED, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines() == [
        "user,note,ok,day,n,x",
        "007,'=SUM(A1),True,2024-02-01,9007199254740993,0.30000000000000004",
        "7,<script>,False,,,",
        "'=1,#N/A,True,2023-12-31,3,-2.5",
    ]


def test_text_stays_text_in_a_workbook(tmp_path):
    write_frame(MIXED.rename(columns={"note": "=A1"}), tmp_path / "t.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "t.xlsx").active
    assert {cell.data_type for cell in sheet["A"] + sheet["B"]} == {"s"}
    first = ["007", "=SUM(A1)", True, pd.Timestamp("2024-02-01"), "9007199254740993", 0.1 + 0.2]
    assert [cell.value for cell in sheet[2]] == first


def test_parquet_keeps_dtypes(tmp_path):
    write_frame(MIXED, tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "t.parquet"), MIXED.reset_index())


def test_parquet_float_column_is_not_dictionary_encoded(tmp_path):
    write_frame(MIXED, tmp_path / "t.parquet")
    assert not pq.read_metadata(tmp_path / "t.parquet").row_group(0).column(5).has_dictionary_page


@pytest.mark.parametrize("name", ["e.emb", "e.txt.gz"])
def test_word2vec_text_has_a_shape_header_and_space_separated_rows(tmp_path, small_blocks, name):
    write_frame(WORD_VECTORS, tmp_path / name)
    header, *lines, remainder = read_decompressed(tmp_path / name).decode("utf-8").split("\n")
    assert (header, remainder) == ("500 4", "")
    rows = [line.split(" ") for line in lines]
    assert [row[0] for row in rows] == list(WORD_VECTORS.index)
    values = np.array([[float(field) for field in row[1:]] for row in rows], np.float32)
    np.testing.assert_array_equal(values, WORD_VECTORS.to_numpy(), strict=True)


@pytest.mark.parametrize("name", ["e.bin", "e.bin.gz"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_word2vec_binary_has_a_shape_header_and_little_endian_float32_records(
    tmp_path, small_blocks, name, dtype
):
    write_frame(WORD_VECTORS.astype(dtype), tmp_path / name)
    records = (
        token.encode("utf-8") + b" " + struct.pack("<4f", *row) + b"\n"
        for token, *row in WORD_VECTORS.itertuples()
    )
    assert read_decompressed(tmp_path / name) == b"500 4\n" + b"".join(records)


def test_csv_round_trip_imports_no_other_format_library(saved):
    script = (
        "import sys; from points_jax.io.read import read_attributes; "
        "from points_jax.io.write import write_frame; "
        "write_frame(read_attributes(sys.argv[1]).cells, sys.argv[1]); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, saved("t.csv", "id,x\na,1\n")], text=True)
    assert {"pyarrow.csv", "pyarrow.parquet", "python_calamine", "xlsxwriter"} & set(output.split()) == {
        "pyarrow.csv"
    }


def test_id_column_is_renamed_if_its_name_is_taken(tmp_path):
    write_frame(pd.DataFrame({"id": [5]}, ["a"]), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "id_,id\na,5\n"


@pytest.mark.parametrize(
    ("frame", "name", "message"),
    [
        (MIXED, "t.npy", "no format for a table"),
        (VECTORS, "t.json", "no format for vectors"),
        (VECTORS, "t.parquet.gz", "Remove .gz"),
        (VECTORS.rename(index={"u3": "New York"}), "t.emb", "ids with spaces, such as 'New York'"),
        (MIXED.assign(note="a_x0041_x0042_"), "t.xlsx", "escape sequence"),
        (MIXED.assign(note="😀" * 20_000), "t.xlsx", "over 32,767"),
        (MIXED.assign(note="a" * 40_000), "t.xlsx", "over 32,767"),
    ],
)
def test_format_that_cannot_store_the_frame_is_rejected(tmp_path, frame, name, message):
    with pytest.raises(InputError, match=message):
        write_frame(frame, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_validation_rejects_too_many_rows_for_a_sheet():
    with pytest.raises(InputError, match="2,000,000 rows"):
        validate_output_format("t.xlsx", numeric=True, ids=pd.RangeIndex(2_000_000))


def test_new_and_existing_output_paths_are_accepted(saved, tmp_path):
    validate_output_paths([tmp_path / "out.csv", saved("previous.csv", "x")], [saved("in.csv", "x")])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["in.csv"], "also an input"),
        (["symlink.csv"], "also an input"),
        (["hardlink.csv"], "also an input"),
        (["out.csv", "./out.csv"], "also another output"),
        (["absent/out.csv"], "does not exist"),
        (["."], "is a directory"),
    ],
)
def test_validation_rejects_invalid_output_paths(saved, tmp_path, names, message):
    source = saved("in.csv", "x")
    (tmp_path / "symlink.csv").symlink_to(source)
    (tmp_path / "hardlink.csv").hardlink_to(source)
    with pytest.raises(InputError, match=message):
        validate_output_paths([f"{tmp_path}/{name}" for name in names], [source])


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_validation_rejects_a_read_only_output(saved):
    path = saved("out.csv", "x")
    path.chmod(0o444)
    with pytest.raises(InputError, match="permission denied"):
        validate_output_paths([path], [])


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.npy", "t.npz", "t.emb", "t.xlsx"])
def test_full_disk_preserves_the_previous_output(saved, tmp_path, name):
    path = saved(name, "previous")
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"{name} cannot be written"), limit_file_size(2000):
        write_frame(VECTORS, path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_interrupt_preserves_the_previous_output(saved, tmp_path, monkeypatch):
    def interrupt_after_one_block(frame):
        yield frame.iloc[:10]
        raise KeyboardInterrupt

    monkeypatch.setattr("points_jax.io.formats.frames.split_rows", interrupt_after_one_block)
    path = saved("t.csv", "previous")
    with pytest.raises(KeyboardInterrupt):
        write_frame(VECTORS, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "previous")


def test_temporary_path_is_written_instead_of_the_destination(tmp_path):
    write_frame(VECTORS, tmp_path / "t.npy", temporary_path=tmp_path / "temporary")
    assert [path.name for path in tmp_path.iterdir()] == ["temporary"]
    np.testing.assert_array_equal(np.load(tmp_path / "temporary"), VECTORS.to_numpy(), strict=True)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.npy", "t.npz", "t.bin"])
def test_vectors_are_written_without_a_copy(tmp_path, monkeypatch, name):
    monkeypatch.setattr("points_jax.io.files._BLOCK_CELL_COUNT", 2**14)
    values = np.ones((20_000, 100), np.float32)
    write_frame(VECTORS, tmp_path / name)  # imports
    tracemalloc.start()
    write_frame(pd.DataFrame(values, copy=False), tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2


@pytest.mark.parametrize(("name", "delimiter"), [("t.csv", ","), ("t.tsv", "\t")])
def test_formulas_are_escaped_on_write_and_unescaped_on_read(tmp_path, name, delimiter):
    formulas = ["=A1", "+cmd|x!A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "-A1", "'=A1", "''+B2"]
    non_formulas = [
        "@name",
        "+49 30 1234",
        "+1 (555) 010-99",
        "-",
        "-1.5e-3",
        "-5 kg",
        "-$5",
        "'tis",
        "'-5",
        "a=b",
    ]
    cells = formulas + non_formulas
    frame = pd.DataFrame({"=h": pd.Categorical(cells)}, pd.Index(cells, name="@id()"))
    write_frame(frame, tmp_path / name)
    raw = pd.read_csv(tmp_path / name, sep=delimiter)
    assert list(raw) == ["'@id()", "'=h"]
    assert raw.T.to_numpy().tolist() == [[f"'{cell}" for cell in formulas] + non_formulas] * 2
    restored = read_attributes(tmp_path / name)
    assert (restored.id_name, list(restored.ids), list(restored.cells["=h"])) == ("@id()", cells, cells)


UNUSUAL_COLUMNS = {
    "band": (pd.cut([1, 4], [0, 2, 4]), "(0, 2]"),
    "zone": (
        pd.to_datetime(["2021-06-01"] * 2, utc=True).tz_convert(tzoffset(None, 7200)),
        "2021-06-01 02:00:00+02:00",
    ),
    "bytes": ([b"\xff\x00", b"ok"], r"\xff00"),
    "arrow": (pd.array([[1, 2], None], pd.ArrowDtype(pa.list_(pa.int8()))), "[1, 2]"),
    "long": ([np.arange(1500), np.arange(2)], str(list(range(1500)))),
    "struct": ([{"a": ["é"]}, {}], '{"a": ["é"]}'),
    "empty": ([{}, {}], "{}"),
    "wait": (pd.to_timedelta([250, 1], "ms"), "0 days 00:00:00.250000"),
    "money": ([Decimal("0.000000123456789012345678"), None], "0.000000123456789012345678"),
    "huge": ([2**70, 1], str(2**70)),
    "mixed": ([[1], "a"], "[1]"),
    "complex": ([1j, 2], "1j"),
}
UNUSUAL_FRAME = pd.DataFrame({key: cells for key, (cells, _) in UNUSUAL_COLUMNS.items()})


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_cells_of_any_type_are_written_without_truncation(tmp_path, name):
    write_frame(UNUSUAL_FRAME, tmp_path / name)
    restored = read_attributes(tmp_path / name, verbatim=UNUSUAL_COLUMNS).cells
    assert [format_column(restored[key])[0] for key in UNUSUAL_COLUMNS] == [
        text for _, text in UNUSUAL_COLUMNS.values()
    ]


def test_parquet_keeps_time_zones_bytes_durations_and_decimals(tmp_path):
    write_frame(UNUSUAL_FRAME, tmp_path / "t.parquet")
    names = ["zone", "bytes", "wait", "money"]
    restored = pd.read_parquet(tmp_path / "t.parquet")
    assert restored.loc[0, names].tolist() == UNUSUAL_FRAME.loc[0, names].tolist()


@pytest.mark.parametrize(
    ("value", "expected"), [({"a": np.arange(2)}, '{"a": [0, 1]}'), (b"ok", "ok"), (b"\xff", r"\xff")]
)
def test_structs_and_bytes_are_formatted_as_json_text_or_hexadecimal(value, expected):
    assert format_cell(value) == expected
