"""Objects in memory: reads arrays and pandas, Arrow or Narwhals frames, and prepares frames for writers."""

import contextlib
import json
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from points_jax.errors import InputError
from points_jax.io import files
from points_jax.io.files import LabeledMatrix, RawTable, ReadOptions, compute_block_size, make_row_numbers
from points_jax.io.ids import UNNAMED
from points_jax.io.layout import validate_column_names
from points_jax.io.numbers import COMPLEX_REMEDY, TEXT_REMEDY


def read(source: object, options: ReadOptions) -> RawTable | LabeledMatrix:
    """Reads a frame or series of any supported library, or else an array."""
    if isinstance(source, pd.DataFrame | pd.Series):
        return _read_pandas(pd.DataFrame(source), options)
    if isinstance(source, np.ndarray) or (table := _to_arrow_table(source)) is None:
        return LabeledMatrix(None, to_matrix(np.asanyarray(source)))
    # An Arrow table is read like its Parquet file: it has no index, so its ids are in a column.
    validate_column_names(table.column_names)
    if not table.num_columns:
        raise InputError("the frame is empty.")
    row_count = len(table) or 1
    size = 2 * compute_block_size(table.nbytes // (4 * row_count)) if options.for_embeddings else row_count
    slices = (table.slice(start, size) for start in range(0, len(table), size))
    return RawTable(convert_tables(slices, options, "a table"))


def _read_pandas(frame: pd.DataFrame, options: ReadOptions) -> RawTable:
    """Reads a pandas frame as one block, with any non-default index as its first column."""
    if frame.empty:
        raise InputError("the frame is empty.")
    validate_column_names([str(name) for name in frame.columns])
    row_numbers = make_row_numbers(len(frame))
    if is_default_index(frame.index):
        # Any attribute may be text or integers, so the join with the embeddings finds their ids.
        first_dtype, *other_dtypes = frame.dtypes
        may_have_ids = options.for_embeddings and other_dtypes and first_dtype not in set(other_dtypes)
        return RawTable(iter([frame.set_axis(row_numbers)]), ids_first=None if may_have_ids else False)
    if frame.index.nlevels > 1:
        raise InputError("its index has several levels. Combine them into one id column.")
    name = UNNAMED if frame.index.name is None else frame.index.name
    if name in frame.columns and frame.index.equals(pd.Index(frame[name])):  # set_index(drop=False)
        frame = frame.drop(columns=name)
    ids = frame.index.to_series(row_numbers, UNNAMED if name in frame.columns else name)
    return RawTable(iter([pd.concat([ids, frame.set_axis(row_numbers)], axis=1)]), ids_first=True)


def _to_arrow_table(source: object) -> pa.Table | None:
    """Converts a frame that Narwhals supports, collecting a lazy one. Returns None for other objects."""
    import narwhals.stable.v2 as nw

    if isinstance(source, pa.RecordBatch | pa.RecordBatchReader):
        return pa.table(source)
    frame = nw.from_native(source, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        frame = frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return None
    for name in [name for name, dtype in frame.schema.items() if dtype in (nw.Int128, nw.UInt128)]:
        is_small = frame[name].is_between(0 if frame[name].dtype == nw.UInt128 else -(2**63), 2**63 - 1).all()
        frame = frame.with_columns(nw.col(name).cast(nw.Int64 if is_small else nw.String))  # Arrow lacks them
    try:
        return frame.to_arrow()
    except pa.ArrowException as error:
        raise InputError(f"a column has a type that Arrow lacks ({error}). Cast or drop it.") from error


def convert_tables(tables: Iterable[pa.Table], options: ReadOptions, kind: str) -> Iterator[pd.DataFrame]:
    """Converts Arrow tables to consecutively numbered blocks. Messages call the format `kind`."""
    row_count = 0
    for table in tables:
        with files.translate_library_errors(kind):
            frame = _to_pandas(table, keep_types=not options.for_embeddings)
        yield frame.set_axis(make_row_numbers(len(frame), row_count))
        row_count += len(frame)
    if not row_count:
        raise InputError("it has no rows.")


def _to_pandas(table: pa.Table, keep_types: bool) -> pd.DataFrame:
    """Converts `table` with exact integers. With `keep_types`, lists, dates and decimals stay Arrow's."""

    def select_dtype(arrow_type: pa.DataType) -> pd.ArrowDtype | None:
        tests = pa.types.is_nested, pa.types.is_date, pa.types.is_decimal
        return pd.ArrowDtype(arrow_type) if keep_types and any(test(arrow_type) for test in tests) else None

    label_names = _find_class_labels(table.schema) if keep_types else []
    table = pa.table(list(map(_to_plain_layout, table.columns)), table.column_names)
    frame = table.to_pandas(date_as_object=False, types_mapper=select_dtype)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
            frame[name] = pd.Series(column, dtype=pd.ArrowDtype(column.type)).convert_dtypes()
        elif isinstance(column.type, pa.UuidType):
            frame[name] = pd.Series(column.to_pylist(), dtype=object)
        if name in label_names and pa.types.is_integer(column.type):  # −1 marks an unlabeled row
            frame[name] = pd.Categorical([None if code == -1 else code for code in column.to_pylist()])
    return frame


def _find_class_labels(schema: pa.Schema) -> list[str]:
    """Lists the columns that the metadata of Hugging Face `datasets` declares to be class numbers."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [name for name, item in features.items() if "_type" in item and item["_type"] == "ClassLabel"]
    return []


def _to_plain_layout(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts the memory layouts that pandas lacks to the ordinary one for the same values."""
    if pa.types.is_run_end_encoded(column.type):
        return pc.run_end_decode(column)
    if pa.types.is_dictionary(column.type) and any(chunk.dictionary.null_count for chunk in column.chunks):
        return column.cast(column.type.value_type).dictionary_encode()
    has_string_views = getattr(column.type, "value_type", None) == pa.string_view()
    is_list_view = isinstance(column.type, pa.ListViewType | pa.LargeListViewType)
    if is_list_view or (has_string_views and pa.types.is_nested(column.type)):
        item_type = pa.string() if has_string_views else column.type.value_type
        return pa.chunked_array([column.to_pylist()], pa.list_(item_type))
    return column


def to_matrix(values: np.ndarray) -> np.ndarray:
    """Returns `values` as a non-empty numeric matrix in native byte order. A 1-D array is one column."""
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.name.startswith(("bfloat", "float8")):
        values = values.astype(np.float32)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        remedies = {"c": COMPLEX_REMEDY, "U": TEXT_REMEDY, "V": "Convert bfloat16 or records to float32."}
        cause = f"expected a numeric matrix with a row per node, got {values.dtype} {values.shape}."
        raise InputError(f"{cause} {remedies.get(values.dtype.kind, '')}".strip())
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def is_default_index(index: pd.Index) -> bool:
    """Returns whether `index` is the unnamed range 0, 1, 2, ..., and so contains no ids."""
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def split_rows(frame: pd.DataFrame, scale: int = 1) -> Iterator[pd.DataFrame]:
    """Yields at least one slice of `frame`, each of `scale` times the block size."""
    size = scale * compute_block_size(frame.shape[1])
    return (frame.iloc[start : start + size] for start in range(0, max(len(frame), 1), size))


def get_id_name(frame: pd.DataFrame) -> str:
    """Returns the name of the index, or "id" if it has none."""
    return "id" if frame.index.name is None else str(frame.index.name)


def insert_id_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns `frame` with its index as the first column, and string column names. Values are not copied."""
    names, id_name = [str(name) for name in frame.columns], get_id_name(frame)
    while id_name in names:
        id_name += "_"
    columns = frame.set_axis(names, axis=1).reset_index(drop=True)
    for index, dtype in enumerate(columns.dtypes):
        if isinstance(dtype, pd.SparseDtype):  # Arrow has no sparse type
            columns.isetitem(index, columns.iloc[:, index].sparse.to_dense())
    return pd.concat([pd.DataFrame({id_name: frame.index}), columns], axis=1)


def find_common_dtype(frame: pd.DataFrame) -> np.dtype:
    """Finds the NumPy dtype that represents every column. An extension dtype counts as float64."""
    return np.result_type(*{dtype if isinstance(dtype, np.dtype) else float for dtype in frame.dtypes})
