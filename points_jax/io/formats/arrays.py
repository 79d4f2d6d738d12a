"""NumPy's .npy and .npz files, and .safetensors. Pickled objects are never loaded."""

import zipfile
from typing import IO

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from points_jax.errors import InputError
from points_jax.io import files
from points_jax.io.files import LabeledMatrix, Path, ReadOptions, translate_library_errors
from points_jax.io.formats import frames
from points_jax.io.ids import format_ids, is_id_name

_NPY_FORMAT = "a .npy file of numbers; pickled objects are never loaded"
_NPZ_FORMAT = "a .npz file of numbers and text; pickled objects are never loaded"


def read_npy(path: Path, options: ReadOptions) -> LabeledMatrix:
    """Loads the matrix. A memory map would make results depend on later changes to the file."""
    with files.open_binary(path) as file, translate_library_errors(_NPY_FORMAT):
        values = npy.read_array(file, allow_pickle=False)
    return LabeledMatrix(None, _make_read_only(frames.to_matrix(values)))


@translate_library_errors("a .safetensors file")
def read_safetensors(path: Path, options: ReadOptions) -> LabeledMatrix:
    """Reads the matrix named after `options.role`, or else the only one, and any integer ids."""
    import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
        values = frames.to_matrix(file.get_tensor(_select_matrix_key(shapes, options.role)))
        keys = [key for key, shape in shapes.items() if shape == values.shape[:1] and options.id_column != ""]
        id_keys = [key for key in keys if key == options.id_column]
        id_keys = id_keys or [key for key in keys if is_id_name(key.removesuffix("s"))]
        ids = pd.Series(file.get_tensor(id_keys[0]), files.make_row_numbers(len(values))) if id_keys else None
    return LabeledMatrix(ids, values)


def _make_read_only(values: np.ndarray) -> np.ndarray:
    """Marks `values` and its bases read-only, so that a fit needs no copy of it."""
    values.flags.writeable = False
    if isinstance(values.base, np.ndarray):
        _make_read_only(values.base)
    return values


@translate_library_errors(_NPZ_FORMAT)
def read_npz(path: Path, options: ReadOptions) -> LabeledMatrix:
    """Reads the matrix named after `options.role`, or else the only one, with its ids and column names."""
    shapes = _read_member_shapes(path)
    matrix_key = _select_matrix_key(shapes, options.role)
    keys = [key for key, shape in shapes.items() if len(shape) == 1 and key != "columns"]
    with np.load(path, allow_pickle=False) as archive:
        values = _make_read_only(frames.to_matrix(archive[matrix_key]))
        id_keys = [key for key in keys if key == options.id_column]
        id_keys = id_keys or [key for key in keys if is_id_name(key.removesuffix("s"))]
        id_keys = id_keys or [key for key in keys if archive[key].dtype.kind in "US"]
        has_names = shapes.get("columns") == values.shape[1:]
        columns = archive["columns"].astype(str).tolist() if has_names else None
        if not id_keys or options.id_column == "":
            return LabeledMatrix(None, values, columns)
        ids = archive[id_keys[0]]
        id_name = str(archive["id_name"]) if "id_name" in shapes else "id"
    if len(ids) != len(values):
        raise InputError(f"{id_keys[0]!r} has {len(ids):,} ids, but {matrix_key!r} has {len(values):,} rows.")
    ids = np.strings.decode(ids, errors="backslashreplace") if ids.dtype.kind == "S" else ids
    return LabeledMatrix(pd.Series(ids, files.make_row_numbers(len(ids)), name=id_name), values, columns)


def read_npy_shape(path: Path) -> tuple[int, int] | None:
    """Returns the shape in the header, if it is that of a matrix."""
    with files.open_binary(path) as file, translate_library_errors(_NPY_FORMAT):
        return (shape[0], shape[1]) if len(shape := _read_header_shape(file)) == 2 else None


@translate_library_errors(_NPZ_FORMAT)
def read_npz_shape(path: Path) -> tuple[int, int]:
    """Returns the shape in the header of the embedding matrix."""
    shapes = _read_member_shapes(path)
    row_count, dimension_count = shapes[_select_matrix_key(shapes, "embeddings")]
    return row_count, dimension_count


def _read_header_shape(file: IO[bytes]) -> tuple[int, ...]:
    """Reads the shape from the header of a .npy stream."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return read_header(file)[0]


def _read_member_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Reads the shape of every array in a .npz file, without loading any."""
    shapes = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                shapes[name.removesuffix(".npy")] = _read_header_shape(member)
    return shapes


def _select_matrix_key(shapes: dict[str, tuple[int, ...]], role: str) -> str:
    """Selects the 2-D array named `role`, or else the only 2-D array."""
    keys = [key for key, shape in shapes.items() if len(shape) == 2]
    if role not in keys and len(keys) != 1:
        raise InputError(f"its arrays are {files.format_examples(shapes)}. Name the matrix to read {role!r}.")
    return role if role in keys else keys[0]


def write_npy(frame: pd.DataFrame, file: IO[bytes]) -> None:
    """Writes the values block by block, without the ids."""
    dtype = frames.find_common_dtype(frame)
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": frame.shape})
    file.writelines(block.to_numpy(dtype).tobytes() for block in frames.split_rows(frame))


def write_npz(frame: pd.DataFrame, file: IO[bytes]) -> None:
    """Writes the arrays `ids`, `id_name`, `columns` and `values`."""
    index = frame.index
    ids = index.to_numpy() if index.dtype.kind in "iu" else format_ids(index).to_numpy().astype(str)
    labels = {"ids": ids, "id_name": frames.get_id_name(frame), "columns": list(map(str, frame.columns))}
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in labels.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        with archive.open("values.npy", "w", force_zip64=True) as member:
            write_npy(frame, member)
