"""Writes a frame in the format that its extension names, and validates outputs before the computation."""

import contextlib
import gzip
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import IO, cast

import pandas as pd

from points_jax.errors import InputError
from points_jax.io import formats
from points_jax.io.atomic import write_atomically
from points_jax.io.files import Path, is_gzipped, prefix_errors


def validate_output_paths(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    """Checks that every output is writable, and overwrites neither an input nor another output.

    Args:
      outputs: the files to be written.
      inputs: the files and directories to be read. Symbolic and hard links to them count as inputs.

    Raises:
      InputError: for the first output that fails.
    """
    roles = {_get_file_identity(path): "an input" for path in inputs}
    for path in outputs:
        identity, target = _get_file_identity(path), pathlib.Path(os.path.realpath(path))
        if identity in roles:
            raise InputError(f"The output {path} is also {roles[identity]}. Choose another name.")
        is_parquet = formats.find_format(path) is formats.PARQUET
        if is_parquet and any(_get_file_identity(directory) in roles for directory in target.parents):
            raise InputError(f"The output {path} would be part of an input directory. Choose another path.")
        roles[identity] = "another output"
        try:
            if not target.parent.is_dir():
                raise InputError(f"The directory of {path} does not exist. Create it, or choose another.")
            if target.exists() and not target.is_file():
                raise InputError(f"The output {path} is a directory or a device. Name a file.")
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error
        is_read_only = target.exists() and not os.access(target, os.W_OK)
        if is_read_only or not os.access(target.parent, os.W_OK | os.X_OK):
            raise InputError(f"{path} cannot be written: permission denied. Choose another path.")


def validate_output_format(path: Path, *, numeric: bool, ids: pd.Index | None = None) -> formats.FileFormat:
    """Checks that the format that the extension of `path` names can store an output.

    Args:
      path: the file to be written.
      numeric: whether every column is numeric.
      ids: (row_count,) the ids to be written, if they are known.

    Returns:
      The format, which has a writer.

    Raises:
      InputError: the format is unknown or read-only, cannot be gzipped, or cannot store the columns or `ids`.
    """
    writable = [entry for entry in formats.FORMATS if entry.write and (numeric or not entry.numeric_only)]
    if (file_format := formats.find_format(path)) is None or file_format not in writable:
        choices = ", ".join(entry.extensions[0] for entry in writable)
        contents = "vectors" if numeric else "a table"
        raise InputError(f"The extension of {path} names no format for {contents}. Use one of {choices}.")
    if is_gzipped(path) and not file_format.allows_gzip:
        raise InputError(f"{path}: only text and word2vec files can be gzipped. Remove .gz.")
    if ids is not None:
        with _translate_write_errors(path):
            file_format.validate_ids(ids)
    return file_format


def write_frame(frame: pd.DataFrame, path: Path, *, temporary_path: pathlib.Path | None = None) -> None:
    """Writes a frame atomically, with its index as the first column.

    Args:
      frame: (row_count, column_count), indexed by id.
      path: the destination, whose extension selects the format.
      temporary_path: a file to write instead of `path`, for a caller that commits several files together.

    Raises:
      InputError: the format cannot store `frame`, or the write fails.
    """
    is_numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)
    write = validate_output_format(path, numeric=is_numeric, ids=frame.index).write
    assert write
    with _translate_write_errors(path), contextlib.ExitStack() as stack:
        target = temporary_path or stack.enter_context(write_atomically(path))
        file: IO[bytes] = stack.enter_context(target.open("wb"))
        if is_gzipped(path):
            compressor = gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0)
            file = cast(IO[bytes], stack.enter_context(compressor))
        write(frame, file)


@contextlib.contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Converts encoding and I/O errors to InputError, and names `path` in every message."""
    try:
        with prefix_errors(path):
            yield
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: {error.object[:60]!r} is not valid Unicode. Correct that cell.") from error
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path} cannot be written: {cause}. Free space, or choose another path.") from error


def _get_file_identity(path: Path) -> object:
    """Returns a key that is equal for all links to one file."""
    with contextlib.suppress(OSError):
        status = pathlib.Path(path).stat()
        return status.st_dev, status.st_ino
    return os.path.realpath(path)
