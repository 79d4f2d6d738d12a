"""Parquet: one file, or a directory of parts as Spark, Dask and DuckDB write it."""

import contextlib
import itertools
import json
import pathlib
import re
import urllib.parse
import uuid
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError
from points_jax.io.cells import format_column
from points_jax.io.files import (
    Path,
    RawTable,
    ReadOptions,
    compute_block_size,
    format_examples,
    translate_library_errors,
)
from points_jax.io.formats import frames
from points_jax.io.ids import UNNAMED
from points_jax.io.layout import validate_column_names

if TYPE_CHECKING:
    import pyarrow.parquet as pq

EXTENSIONS = (".parquet", ".pq", ".parq")

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_PARTITION = re.compile("([^/=]+)=([^/]*)/")
_HIDDEN_NAME = re.compile(r"\..*|_[^=]*")
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")
# The files that mark the root of a table whose own metadata says which parts and rows are current.
_TABLE_FORMAT_MARKERS = {
    "Delta": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Paimon": "snapshot/snapshot-[0-9]*",
    "DuckLake": "ducklake-*.parquet",
}
_BUFFER_BYTES = 2**16  # without a buffer, a row group of a million rows is loaded at once
_BLOCKS_PER_ROW_GROUP = 16


def read(path: Path, options: ReadOptions) -> RawTable:
    """Reads embeddings in blocks, and attributes as one block with the partition keys as columns."""
    parts, other_names = _list_parts(pathlib.Path(path))
    with _open_part(parts[0]) as file:
        has_index = _find_index(file, options, len(parts)) is not None

    def read_tables() -> Iterator[pa.Table]:
        for part, keys in zip(parts, _parse_partition_keys(pathlib.Path(path), parts), strict=True):
            with _open_part(part) as file:
                for table in _read_part(file, options, len(parts)):
                    for name, value in keys.items():  # keys are attributes, never dimensions
                        if not options.for_embeddings and name not in table.column_names:
                            table = table.append_column(name, pa.repeat(value, len(table)))
                    yield table

    tables = read_tables() if options.for_embeddings else _concatenate_tables(list(read_tables()))
    notes = [f"Skipped, as not Parquet: {format_examples(other_names)}."] if other_names else []
    return RawTable(frames.convert_tables(tables, options, "Parquet"), notes, ids_first=has_index or None)


def read_shape(path: Path) -> tuple[int, int] | None:
    """Returns the shape of the embeddings, from the footer of each part."""
    row_count = dimension_count = 0
    for part in _list_parts(pathlib.Path(path))[0]:
        with _open_part(part) as file:
            row_count += file.metadata.num_rows
            dimension_count = dimension_count or _count_dimensions(file.metadata)
    return (row_count, dimension_count) if dimension_count else None


def _list_parts(path: pathlib.Path) -> tuple[list[pathlib.Path], list[str]]:
    """Lists the data files of `path` in natural sort order, and the names of its other visible files."""
    if not path.is_dir():
        return [path], []
    import pyarrow.dataset as ds

    # The dataset's default prefixes would skip a partition such as `_year=2024`, and it omits broken links.
    root = path.resolve()
    files = list(map(pathlib.Path, ds.dataset(str(root), pa.schema([]), ignore_prefixes=["."]).files))
    files += [file for file in root.rglob("*") if not file.exists()]
    _reject_table_formats({root, *(parent for file in files for parent in file.resolve().parents)})
    visible = {file for file in files if not any(map(_HIDDEN_NAME.fullmatch, file.relative_to(root).parts))}
    if broken := [str(file) for file in visible if not file.exists()]:
        raise InputError(f"{broken[0]!r} is a broken symbolic link. Correct or remove it.")
    # A file that is also behind a link counts once.
    files = [file for file in visible if file.resolve() == file or file.resolve() not in visible]
    files.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    if not (parts := [path / file.relative_to(root) for file in files if _is_part(file)]):
        raise InputError("it is a directory without Parquet files. Name one file.")
    return parts, [file.name for file in files if not _is_part(file)]


def _is_part(file: pathlib.Path) -> bool:
    """Tests the content of `file`, and also its name, so that a damaged part is reported and not skipped."""
    with file.open("rb") as stream:
        has_magic = stream.read(4) in (b"PAR1", b"PARE")
    return has_magic or bool(re.fullmatch(r"(?i).*\.(parquet|parq|pq|c\d+)|(part|\d)[^.]*", file.name))


def _reject_table_formats(directories: set[pathlib.Path]) -> None:
    """Raises InputError if any of `directories` is the root of a table that retains superseded files."""
    for directory, (name, marker) in itertools.product(directories, _TABLE_FORMAT_MARKERS.items()):
        if any(directory.glob(marker)):
            raise InputError(
                f"{str(directory)!r} is a table in the {name} format, whose files may contain deleted rows. "
                f"Read it with a library for {name}, and pass that frame or export it as one Parquet file."
            )


def _parse_partition_keys(directory: pathlib.Path, parts: list[pathlib.Path]) -> list[dict[str, pa.Scalar]]:
    """Parses, for each part, the column values in directory names such as `year=2024`."""
    pairs = [dict(_PARTITION.findall(part.relative_to(directory).as_posix())) for part in parts]
    keys = pd.DataFrame(pairs).map(urllib.parse.unquote, na_action="ignore").astype("str")
    columns = {}
    for name, text in keys.mask(keys.isin(_NULL_PARTITIONS)).items():
        is_integer = text.dropna().str.fullmatch("0|-?[1-9][0-9]{0,17}").all()
        columns[name] = pa.array(text).cast(pa.int64() if is_integer else pa.string())
    return [{name: column[index] for name, column in columns.items()} for index in range(len(parts))]


@contextlib.contextmanager
def _open_part(part: pathlib.Path) -> Iterator["pq.ParquetFile"]:
    """Opens one file for streaming, and translates the errors of reading it."""
    import pyarrow.parquet as pq

    part.open("rb").close()  # so that a permission error is not reported as a damaged file
    # Spark's INT96 timestamps overflow in nanoseconds, which cover only the years 1677 to 2262.
    settings = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with translate_library_errors("Parquet"), pq.ParquetFile(part, **settings) as file:
        yield file


def _find_index(file: "pq.ParquetFile", options: ReadOptions, part_count: int) -> str | pd.RangeIndex | None:
    """Finds the column or range that pandas stored as the index. Other programs may leave stale metadata."""
    names, descriptors = file.schema_arrow.names, []
    with contextlib.suppress(ValueError, KeyError, TypeError):
        descriptors = file.schema_arrow.pandas_metadata["index_columns"]
    columns = [name for name in names if name in descriptors or _UNNAMED_INDEX.fullmatch(name)]
    if len(columns) > 1 and options.id_column is None:
        raise InputError("its index has several levels. Combine them into one id column.")
    if columns or not descriptors or not isinstance(bounds := descriptors[0], dict):
        return columns[0] if columns else None
    index = pd.RangeIndex(bounds["start"], bounds["stop"], bounds["step"], name=bounds["name"])
    is_current = len(index) == file.metadata.num_rows and index.name not in names
    has_ids = not frames.is_default_index(index) and (part_count == 1 or index.name)
    return index if is_current and has_ids else None


def _read_part(file: "pq.ParquetFile", options: ReadOptions, part_count: int) -> Iterator[pa.Table]:
    """Yields the blocks of one file, with any pandas index as their first column."""
    if not (row_count := file.metadata.num_rows):
        return
    validate_column_names(file.schema_arrow.names)
    index, offset = _find_index(file, options, part_count), 0
    block_size = 2 * compute_block_size(sum(_count_leaf_values(file.metadata)) // row_count)
    for batch in file.iter_batches(block_size) if options.for_embeddings else [file.read()]:
        table = pa.table(batch)
        if isinstance(index, str):
            name, ids = UNNAMED if _UNNAMED_INDEX.fullmatch(index) else index, table[index]
            table = table.drop_columns(index)
        elif index is not None:
            name, ids = str(index.name or UNNAMED), pa.array(index[offset : offset + len(table)])
        if index is not None:
            table = table.drop_columns([name] if name in table.column_names else []).add_column(0, name, ids)
        yield table
        offset += len(table)


def _concatenate_tables(tables: list[pa.Table]) -> list[pa.Table]:
    """Merges the tables into at most one, promoting their types."""
    try:
        return [pa.concat_tables(tables, promote_options="permissive")] if len(tables) > 1 else tables
    except pa.ArrowException as error:
        raise InputError(f"its parts have incompatible schemas ({error}). Name one of them.") from error


def _count_leaf_values(metadata: "pq.FileMetaData") -> list[int]:
    """Counts the values in each leaf column, over all row groups."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    return [sum(group.column(index).num_values for group in groups) for index in range(metadata.num_columns)]


def _count_dimensions(metadata: "pq.FileMetaData") -> int:
    """Returns the length of the longest lists of floats, or else the number of float columns."""
    leaves = zip(metadata.schema, _count_leaf_values(metadata), strict=True)
    counts = [count for leaf, count in leaves if leaf.physical_type in ("FLOAT", "DOUBLE")]
    widths = [count // max(metadata.num_rows, 1) for count in counts]
    return max(widths) if max(widths, default=0) > 1 else sum(widths)


def write(frame: pd.DataFrame, file: IO[bytes]) -> None:
    """Writes one file, without dictionaries or statistics for float columns."""
    import pyarrow.parquet as pq

    frame = frames.insert_id_column(frame)
    for name in [name for name, dtype in frame.dtypes.items() if dtype.kind not in "biuf" and dtype != "str"]:
        frame[name] = _to_parquet_dtype(frame[name])
    schema = pa.Schema.from_pandas(frame, preserve_index=False)
    # pandas cannot parse its own dtype names for Arrow's nested types, and does not need them.
    metadata = schema.pandas_metadata
    metadata["columns"] = [entry for entry in metadata["columns"] if "[pyarrow]" not in entry["numpy_type"]]
    schema = schema.with_metadata({"pandas": json.dumps(metadata)})
    discrete = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=discrete[1:], write_statistics=discrete) as writer:
        for block in frames.split_rows(frame, _BLOCKS_PER_ROW_GROUP):
            writer.write_table(pa.Table.from_pandas(block, schema, preserve_index=False))


def _to_parquet_dtype(column: pd.Series) -> pd.Series:
    """Keeps the type of `column` if Parquet supports it, and otherwise converts it to text."""
    with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):  # it has no Arrow type
        converted = _to_arrow_dtype(column) if column.dtype == object else column
        if _is_storable(pa.array(converted.iloc[:1]).type):
            return converted
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = format_column(column.cat.categories.to_series()).unique()
        return format_column(column).astype(pd.CategoricalDtype(categories, column.cat.ordered))
    return format_column(column)


def _is_storable(arrow_type: pa.DataType) -> bool:
    """Rejects what Parquet lacks: unions, calendar intervals, empty structs and nested dictionary values."""
    if pa.types.is_dictionary(arrow_type):
        return not pa.types.is_nested(getattr(arrow_type.value_type, "storage_type", arrow_type.value_type))
    if pa.types.is_union(arrow_type) or pa.types.is_interval(arrow_type) or arrow_type == pa.struct([]):
        return False
    return all(_is_storable(arrow_type.field(index).type) for index in range(arrow_type.num_fields))


def _to_arrow_dtype(column: pd.Series) -> pd.Series:
    """Converts an object column to the Arrow type of its values, UUIDs included."""
    if column.notna().any() and all(isinstance(cell, uuid.UUID) for cell in column.dropna()):
        cells = column.map(lambda cell: cell.bytes, na_action="ignore")
        array = pa.array(cells, pa.binary(16), from_pandas=True).cast(pa.uuid())
    else:
        array = pa.array(column, from_pandas=True)
    return pd.Series(pd.arrays.ArrowExtensionArray(array), column.index)
