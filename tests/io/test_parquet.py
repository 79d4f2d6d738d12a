import datetime
import gc
import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from points_jax.errors import InputError
from points_jax.io.atomic import compute_max_mode
from points_jax.io.ids import format_ids
from points_jax.io.read import read_attributes, read_embedding_shape, read_embeddings
from points_jax.io.write import validate_output_paths, write_frame

VALUES = np.arange(24, dtype=np.float32).reshape(12, 2) / 4
UUIDS = [uuid.UUID(int=2**127 + i) for i in range(12)]


@pytest.fixture
def write_parquet(tmp_path):
    def write_table(table, name="t.parquet", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), tmp_path / name, **options)
        return tmp_path / name

    return write_table


@pytest.fixture
def parts_directory(write_parquet, saved, tmp_path):
    table = pa.table({"id": range(12), "v": list(VALUES)})
    for index in range(13):  # the last part is empty
        write_parquet(table.slice(index, 1), f"out/part.{index}.parquet")
    write_parquet(table, "out/_temporary/part.0.parquet")
    for name in ("_SUCCESS", ".part.0.parquet.crc", "README.md"):
        saved(f"out/{name}", "")
    return tmp_path / "out"


def test_directory_of_parts_is_read_as_one_table(parts_directory):
    embeddings = read_embeddings(parts_directory)
    assert list(embeddings.ids) == list(range(12))
    np.testing.assert_array_equal(embeddings.values, VALUES)


def test_shape_of_a_directory_counts_all_parts(parts_directory):
    assert read_embedding_shape(parts_directory) == (12, 2)


def test_parquet_output_inside_an_input_directory_is_rejected(parts_directory):
    with pytest.raises(InputError, match="part of an input directory"):
        validate_output_paths([parts_directory / "fused.parquet"], [parts_directory])


@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("Delta", "_delta_log/0.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Paimon", "snapshot/snapshot-1"),
        ("DuckLake", "data/ducklake-01.parquet"),
    ],
)
@pytest.mark.parametrize("directory", [".", "table", "table/data/year=2024", "links"])
def test_table_format_is_rejected_from_any_level(write_parquet, tmp_path, name, marker, directory):
    write_parquet({"id": ["a"], "x": [0.5]}, "table/data/year=2024/0.parquet")
    write_parquet({"id": ["a"], "x": [0.5]}, f"table/{marker}")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/year=2024").symlink_to("../table/data/year=2024")
    with pytest.raises(InputError, match=f"the {name} format"):
        read_attributes(tmp_path / directory)


def test_parts_are_found_without_an_extension_and_behind_links(write_parquet, saved, tmp_path):
    for index, name in enumerate(["t/_k=1/20240101_abc.snappy", "t/_k=2/export", "archive/0.parquet"]):
        write_parquet({"id": [index], "x": [0.5]}, name)
    (tmp_path / "t/_k=3").symlink_to("../archive")
    (tmp_path / "t/_k=0").symlink_to("_k=2")
    saved("t/notes.txt", "text")
    table = read_attributes(tmp_path / "t")
    assert (list(table.ids), table.cells["_k"].tolist()) == ([0, 1, 2], [1, 2, 3])
    assert "'notes.txt'" in table.notes[0]


def test_broken_link_is_rejected(parts_directory):
    (parts_directory / "year=2023").symlink_to("absent")
    with pytest.raises(InputError, match="year=2023' is a broken"):
        read_embeddings(parts_directory)


def test_empty_file_named_like_a_part_is_rejected(parts_directory):
    (parts_directory / "part-9.c000").touch()
    with pytest.raises(InputError, match="damaged"):
        read_embeddings(parts_directory)


def test_private_part_behind_a_link_makes_outputs_private(write_parquet, tmp_path):
    part = write_parquet({"id": [1]}, "archive/0.parquet")
    (tmp_path / "t").mkdir(0o755)
    (tmp_path / "t/k=1").symlink_to("../archive")
    part.chmod(0o600)
    assert compute_max_mode(tmp_path / "out.csv", [tmp_path / "t"]) == 0o700


def test_declared_class_numbers_are_a_category_with_minus_one_missing(write_parquet):
    features = {
        "label": {"_type": "ClassLabel", "names": ["a", "b", "c"]},
        "n": {"_type": "Value"},
        "l": [{}],
    }
    table = pa.table({"id": list("wxyz"), "label": [2, -1, 0, None], "n": [2, -1, 0, 1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    for source in (table, write_parquet(table)):
        expected = pd.DataFrame({"label": pd.Categorical([2, None, 0, None]), "n": [2, -1, 0, 1]})
        pd.testing.assert_frame_equal(read_attributes(source).cells, expected)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([["a"], None, []], pa.list_view(pa.string())),
        pa.array([[1], None, [2, 3]], pa.large_list_view(pa.int8())),
        pa.array([["a"], None, ["b"]], pa.list_(pa.string_view())),
        pa.array(["a", None, "b"]).dictionary_encode("encode"),
        pc.run_end_encode(pa.array(["a", "a", None])),
    ],
    ids=lambda array: str(array.type),
)
def test_every_arrow_layout_gives_the_same_cells(array):
    column = read_attributes(pa.table({"id": list("xyz"), "value": array})).cells["value"]
    assert column.astype(object).notna().tolist() == [cell is not None for cell in array.to_pylist()]
    assert column.dropna().tolist() == [cell for cell in array.to_pylist() if cell is not None]


@pytest.mark.parametrize(("value", "expected"), [(-5, -5), (2**100, str(2**100))])
def test_polars_int128_keeps_its_digits(value, expected):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"id": ["a", "b"], "n": polars.Series([value, None], dtype=polars.Int128)})
    assert read_attributes(frame).cells.n.dropna().tolist() == [expected]


def test_partition_keys_are_attributes_but_not_dimensions(write_parquet, tmp_path):
    write_parquet({"id": ["a"], "x": [0.5]}, "t/city=New%20York/year=2024/0.parquet")
    write_parquet({"id": ["b"], "x": [1.5]}, "t/city=__HIVE_DEFAULT_PARTITION__/year=2025/0.parquet")
    expected = pd.DataFrame({"x": [0.5, 1.5], "city": ["New York", None], "year": [2024, 2025]})
    pd.testing.assert_frame_equal(read_attributes(tmp_path / "t").cells, expected)
    assert read_embeddings(tmp_path / "t").dimension_names == ("x",)


def test_dense_and_sparse_spark_vectors_are_read(write_parquet):
    dense = {"type": 1, "size": None, "indices": None, "values": [0.5, 0, 2]}
    sparse = {"type": 0, "size": 3, "indices": [1], "values": [1.5]}
    zeros = sparse | {"indices": [], "values": []}
    values = read_embeddings(write_parquet({"id": [1, 2, 3], "features": [sparse, dense, zeros]})).values
    assert values.tolist() == [[0, 1.5, 0], [0.5, 0, 2], [0, 0, 0]]


@pytest.mark.parametrize(
    ("ids", "first_id"),
    [
        (pa.array([Decimal(70 + i) for i in range(12)], pa.decimal128(38, 0)), "70"),
        (pa.array([70.0 + i for i in range(12)]), "70.0"),
        (pa.array([b"u%d" % i for i in range(12)]), "u0"),
        (pa.array([bytes([255, i]) for i in range(12)]), r"\xff00"),
        (pa.array([value.bytes for value in UUIDS], pa.binary(16)).cast(pa.uuid()), str(UUIDS[0])),
    ],
    ids=["decimal", "float", "text as bytes", "binary", "uuid"],
)
def test_ids_of_any_type_survive_a_round_trip(write_parquet, tmp_path, ids, first_id):
    path = write_parquet({"customer": ids, "x": VALUES[:, 0], "y": VALUES[:, 1]}, store_schema=False)
    embeddings = read_embeddings(path)
    assert (format_ids(embeddings.ids)[0], embeddings.dimension_names) == (first_id, ("x", "y"))
    write_frame(pd.DataFrame(VALUES, embeddings.ids), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet")["customer"].to_pylist() == ids.to_pylist()


def test_int96_timestamps_cover_the_years_1_to_9999(write_parquet):
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
    path = write_parquet(
        {"id": ["a", "b"], "t": times}, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read_attributes(path).cells.t.tolist() == times


def test_stale_pandas_metadata_is_ignored(write_parquet):
    frame = pd.DataFrame({"paper": ["a", "b"], "x": [0.5, 1.5]}, pd.Index([9, 4], name="dropped"))
    for table in (
        pa.Table.from_pandas(frame).drop_columns("dropped"),
        pa.Table.from_pandas(frame.set_axis(pd.RangeIndex(5, 7, name="paper"))),
        pa.Table.from_pandas(frame.set_index("paper").rename_axis(None)).replace_schema_metadata(None),
        pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata({"pandas": "{"}),
    ):
        embeddings = read_embeddings(write_parquet(table))
        assert (list(embeddings.ids), embeddings.dimension_names) == (["a", "b"], ("x",))


def test_nested_columns_keep_their_types_in_a_round_trip(write_parquet, tmp_path):
    table = pa.table(
        {
            "id": ["a", "b"],
            "list": pa.array([[2**53 + 1, None], None]),
            "vector": pa.array([[0.5] * 2000, []], pa.list_(pa.float32())),
            "struct": [{"n": 1, "tags": ["x"]}, {"n": None, "tags": []}],
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
        }
    )
    attributes = read_attributes(write_parquet(table))
    write_frame(attributes.cells.set_axis(attributes.ids), tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("id").equals(table.drop_columns("id"))
    assert len(pd.read_parquet(tmp_path / "out.parquet").vector[0]) == 2000


def test_ids_do_not_retain_the_arrow_buffers_of_the_vectors(tmp_path):
    vectors = pd.DataFrame(np.ones((4000, 64), np.float32)).add_prefix("v").add_prefix("n", axis=0)
    vectors.reset_index(names="id").to_parquet(tmp_path / "t.parquet")
    gc.collect()
    before = pa.total_allocated_bytes()
    embeddings = read_embeddings(tmp_path / "t.parquet")
    assert pa.total_allocated_bytes() - before < embeddings.values.nbytes / 4
