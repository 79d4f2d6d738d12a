"""The registry of file formats. Each format has its own module, and an entry in `FORMATS`."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import IO

import pandas as pd

from points_jax.errors import InputError
from points_jax.io.files import LabeledMatrix, Path, RawTable, ReadOptions, get_extension, is_binary
from points_jax.io.formats import arrays, delimited, h5ad, json_lines, parquet, word2vec, workbook


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """The functions and the capabilities of one format."""

    extensions: tuple[str, ...]  # messages suggest the first
    read: Callable[[Path, ReadOptions], RawTable | LabeledMatrix]
    write: Callable[[pd.DataFrame, IO[bytes]], None] | None = None
    read_shape: Callable[[Path], tuple[int, int] | None] = lambda path: None  # of embeddings, from metadata
    validate_ids: Callable[[pd.Index], None] = lambda ids: None  # rejects ids that it cannot store
    numeric_only: bool = False
    allows_gzip: bool = False  # for outputs


def _read_delimited(path: Path, options: ReadOptions) -> RawTable | LabeledMatrix:
    """Reads CSV or TSV, or word2vec, which many programs write under any extension."""
    is_word2vec = options.for_embeddings and word2vec.has_shape_header(path)
    return (word2vec.read if is_word2vec else delimited.read)(path, options)


PARQUET = FileFormat(parquet.EXTENSIONS, parquet.read, parquet.write, parquet.read_shape)
_WORD2VEC_TEXT = FileFormat(
    (*word2vec.TEXT_EXTENSIONS, ".txt"),
    word2vec.read,
    word2vec.write,
    word2vec.read_shape,
    word2vec.validate_ids,
    numeric_only=True,
    allows_gzip=True,
)
_write_tsv = functools.partial(delimited.write, delimiter="\t")
_write_binary = functools.partial(word2vec.write, binary=True)
FORMATS = (
    FileFormat((".csv",), _read_delimited, delimited.write, allows_gzip=True),
    FileFormat((".tsv", ".tab"), _read_delimited, _write_tsv, allows_gzip=True),
    PARQUET,
    FileFormat((".xlsx",), workbook.read, workbook.write, validate_ids=workbook.validate_ids),
    FileFormat((".xlsm",), workbook.read),
    FileFormat((".jsonl", ".ndjson", ".json"), json_lines.read),
    FileFormat((".npy",), arrays.read_npy, arrays.write_npy, arrays.read_npy_shape, numeric_only=True),
    FileFormat((".npz",), arrays.read_npz, arrays.write_npz, arrays.read_npz_shape, numeric_only=True),
    FileFormat((".safetensors",), arrays.read_safetensors),
    FileFormat((h5ad.EXTENSION,), h5ad.read),
    _WORD2VEC_TEXT,
    dataclasses.replace(_WORD2VEC_TEXT, extensions=(word2vec.BINARY_EXTENSION,), write=_write_binary),
)
_UNSUPPORTED_EXTENSIONS = ".xls .ods .zip .bz2 .xz .zst .feather .arrow .h5 .mat .pkl .pickle .pt .kv .model"


def find_format(path: Path) -> FileFormat | None:
    """Looks up the format that the extension of `path` names."""
    return next((entry for entry in FORMATS if get_extension(path) in entry.extensions), None)


def select_input_format(path: Path) -> FileFormat:
    """Selects the reader of `path`. A directory is Parquet, and a file of unknown extension is text."""
    file = pathlib.Path(path)
    size = file.stat().st_size
    if file.is_dir():
        return PARQUET
    if not file.is_file():
        raise InputError("it is a pipe or a device. Save it as a regular file.")
    if not size:
        raise InputError("it is empty.")
    file_format = find_format(path) or _WORD2VEC_TEXT
    is_text_format = file_format.read in (_read_delimited, json_lines.read, word2vec.read)
    is_unknown_binary = is_text_format and is_binary(path) and not word2vec.read_header(path)
    if is_unknown_binary or get_extension(path) in _UNSUPPORTED_EXTENSIONS.split():
        choices = ", ".join(entry.extensions[0] for entry in FORMATS)
        raise InputError(
            "it has a binary format that is not supported, or that its extension does not name. "
            f"Save it as one of {choices} (the last two are word2vec)."
        )
    return file_format
