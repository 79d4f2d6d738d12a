"""Reads the names of a category's classes, with their descriptions or vectors."""

import os
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_column
from points_jax.io.files import prefix_errors
from points_jax.io.formats.frames import is_default_index
from points_jax.io.read import read_attributes
from points_jax.tables.encoders import parsing
from points_jax.tables.encoders.named_category import ClassList

type ClassesInput = str | os.PathLike[str] | pd.DataFrame | pd.Series | Mapping[Any, Any] | Iterable[Any]

_NAME_HEADERS = ("name", "class", "label")


def read_classes(column: str, source: ClassesInput, encoding: str) -> ClassList:
    """Reads the classes of `column` from a file, a frame, a mapping or a list, or raises InputError."""
    with prefix_errors(f"{format_option('classes')} for {column!r}"):
        if isinstance(source, str | os.PathLike):
            frame = _read_file(column, pathlib.Path(source), encoding)
        elif isinstance(source, pd.DataFrame | pd.Series):
            frame = pd.DataFrame(source)
            is_indexed = not is_default_index(frame.index) or _has_vectors(frame)
            frame = frame.reset_index(allow_duplicates=True) if is_indexed else frame
        elif isinstance(source, Mapping):
            frame = pd.DataFrame([[name, *np.atleast_1d(value)] for name, value in source.items()])
        else:
            frame = pd.DataFrame({"name": list(source)})
        if len(frame) < 2:
            raise InputError(f"at least 2 classes are needed, not {len(frame)}.")
        names, details = frame.iloc[:, 0].reset_index(drop=True), frame.iloc[:, 1:]
        if format_column(names).fillna("").str.strip().eq("").any():
            raise InputError("a class has no name.")
        if not _has_vectors(details):
            texts = details.apply(format_column).fillna("").to_numpy(object)
            return ClassList(names, [" ".join(row).strip() for row in texts])
        if not np.isfinite(vectors := details.to_numpy(np.float32, na_value=np.nan)).all():
            raise InputError("a vector has a missing value, NaN or infinity.")
        return ClassList(names, [""] * len(names), vectors)


def _has_vectors(frame: pd.DataFrame) -> bool:
    """Tests whether `frame` has several columns, all of numbers."""
    return frame.shape[1] > 1 and all(parsing.is_numeric(column) for _, column in frame.items())


def _read_file(column: str, path: pathlib.Path, encoding: str) -> pd.DataFrame:
    """Reads a table with a header, or a .txt file of one name a line, with any description after a tab."""
    if path.suffix.lower() == ".txt":
        try:
            lines = path.read_text(encoding).removeprefix("\ufeff").splitlines()
        except (OSError, UnicodeError, LookupError) as error:
            raise InputError(f"{path} cannot be read as {encoding} text ({error}).") from error
        rows = [line.partition("\t")[::2] for line in lines if line.strip()]
        frame = pd.DataFrame(rows, columns=["name", "description"])
    else:
        headers = [column, *(case(name) for name in _NAME_HEADERS for case in (str.lower, str.title))]
        frame = read_attributes(path, id_column="", encoding=encoding, verbatim=headers).cells
        if str(frame.columns[0]) not in headers:  # without a header, the first class would be lost
            raise InputError(
                f"the first column of {path} is headed {frame.columns[0]!r}. Add a header that calls it "
                f"{column!r} or 'name', or list the names in a .txt file."
            )
    frame.isetitem(0, parsing.parse_lossless_numbers(frame.iloc[:, 0]))
    return frame
