"""The base of every file format: a reader's options and results, blocks, decoding, and error translation."""

import codecs
import contextlib
import dataclasses
import gzip
import io
import itertools
import os
import pathlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Literal, cast

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_cell

type Path = str | os.PathLike[str]
# Ids, indexed by their line or row number in the file, and their (row_count, d) vectors.
type VectorBlock = tuple[pd.Series | None, np.ndarray]

CODE_FENCE = re.compile(r"\s*(```+|~~~+) ?\w*\s*")  # the line before and after a Markdown code block

_BLOCK_CELL_COUNT = 2**20
_MIN_BLOCK_SIZE = 512  # with fewer rows, the overhead of each column would dominate in a wide table
_THREAD_COUNT = 4
_HEAD_BYTES = 2**16
_PRECISION_SAMPLE_SIZE = 4096
_MAX_ROUNDING_ERROR = 1e-5  # relative to the largest range of a dimension
_MAX_UNTRUNCATED_BYTES = 40  # word2vec and similar tools truncate only longer tokens


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What the caller of a format's `read` specifies."""

    role: Literal["embeddings", "attributes"]
    encoding: str = "utf-8"
    id_column: str | None = None  # None detects the column, and "" means that there are no ids

    @property
    def for_embeddings(self) -> bool:
        return self.role == "embeddings"


@dataclasses.dataclass(frozen=True)
class RawTable:
    """A table whose ids and vectors are not yet identified."""

    blocks: Iterator[pd.DataFrame]  # at least one; each is indexed by line or row number, for messages
    notes: Sequence[str] = ()
    is_typed: bool = True  # if False, text may represent numbers
    has_header: bool = True  # if False, the column names are generated
    ids_first: bool | None = None  # whether the first column contains the ids; None if the values must decide
    delimiter: str = ","
    # The number and the cell count of each skipped empty row. It grows as `blocks` is consumed.
    empty_rows: Sequence[tuple[int, int]] = ()


@dataclasses.dataclass(frozen=True)
class LabeledMatrix:
    """A numeric matrix, with its ids and column names where the source has them."""

    ids: pd.Series | None  # (row_count,), indexed by line or row number
    values: np.ndarray  # (row_count, column_count)
    columns: Sequence[str] | None = None
    notes: Sequence[str] = ()


def compute_block_size(column_count: int) -> int:
    """Returns the number of rows to convert at a time, which bounds the temporary memory."""
    return max(_BLOCK_CELL_COUNT // max(column_count, 1), _MIN_BLOCK_SIZE)


def make_row_numbers(row_count: int, offset: int = 0, unit: str = "row") -> pd.RangeIndex:
    """Returns the one-based numbers, for messages, of the `row_count` rows that follow `offset` others."""
    return pd.RangeIndex(offset + 1, offset + row_count + 1, name=unit)


def map_with_prefetch[In, Out](convert: Callable[[In], Out], blocks: Iterable[In]) -> Iterator[Out]:
    """Maps lazily on threads, with only a few blocks in memory. Arrow converts numbers without the GIL."""
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        for batch in itertools.batched(blocks, _THREAD_COUNT):
            yield from pool.map(convert, batch)


def concatenate_blocks(blocks: Iterable[VectorBlock], dtype: type | None = None) -> LabeledMatrix:
    """Concatenates blocks in a buffer that grows in place, so that the vectors are never in memory twice.

    The result is read-only, so a model need not copy it. By default, the first block determines `dtype`.
    """
    buffer, id_blocks, row_dtype = bytearray(), [], None
    for ids, vectors in blocks:
        row_dtype = row_dtype or np.dtype((dtype or _select_float_dtype(vectors), vectors.shape[1:]))
        if vectors.shape[1:] != row_dtype.shape:
            row = len(buffer) // row_dtype.itemsize + 1
            raise InputError(f"row {row} has {vectors.shape[1]} numbers, expected {row_dtype.shape[0]}.")
        with np.errstate(over="ignore"):
            buffer += np.ascontiguousarray(vectors, row_dtype.base).data
        id_blocks += [] if ids is None else [ids]
    if row_dtype is None:
        raise InputError("it has no rows.")
    values = np.frombuffer(memoryview(buffer).toreadonly(), row_dtype)
    return LabeledMatrix(pd.concat(id_blocks) if id_blocks else None, values)


@np.errstate(all="ignore")
def _select_float_dtype(vectors: np.ndarray) -> type:
    """Selects float32, unless it would round away the differences between rows far from the origin."""
    sample = vectors[:_PRECISION_SAMPLE_SIZE]
    rounding_error = np.fmax.reduce(np.abs(sample.astype(np.float32) - sample), None)
    max_range = np.fmax.reduce(np.fmax.reduce(sample) - np.fmin.reduce(sample))
    return np.float64 if rounding_error > _MAX_ROUNDING_ERROR * max_range else np.float32


def is_gzipped(path: Path) -> bool:
    """Returns whether `path` ends in `.gz`, in any letter case."""
    return pathlib.Path(path).suffix.lower() == ".gz"


def get_extension(path: Path) -> str:
    """Returns the lowercase extension that names the format of `path`: `.csv` for `users.CSV.gz`."""
    return pathlib.Path(pathlib.Path(path).name.lower().removesuffix(".gz")).suffix


def open_binary(path: Path) -> IO[bytes]:
    """Opens `path` for reading, and decompresses it if it is gzipped."""
    return cast(IO[bytes], gzip.GzipFile(path)) if is_gzipped(path) else pathlib.Path(path).open("rb")


def is_binary(path: Path) -> bool:
    """Returns whether `path` begins with many control bytes, and is not text in UTF-16 or UTF-32."""
    with open_binary(path) as file:
        head = file.read(_HEAD_BYTES)
    wide_texts = (head.decode(f"utf-{bits}-{order}", "ignore") for bits in (16, 32) for order in ("le", "be"))
    is_wide_text = any(re.search("[\r\n]|^[ -~\ufeff]{2}", text) and min(text) >= "\t" for text in wide_texts)
    return b"\0" in head and len(re.findall(b"[\0-\b]", head)) > len(head) / 100 and not is_wide_text


def read_lines(path: Path, encoding: str, newline: str | None = None, tokens: bool = False) -> Iterator[str]:
    """Yields the lines of `path`. With `tokens`, a word may end in an incomplete UTF-8 sequence."""
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
    except LookupError:
        option = format_option("encoding", encoding)
        raise InputError(f"{option} is an unknown encoding. Try utf-8, cp1252 or utf-16.") from None
    errors = __name__ if tokens and is_utf8 else "strict"
    with io.TextIOWrapper(open_binary(path), "utf-8-sig" if is_utf8 else encoding, errors, newline) as file:
        yield from file


def _escape_truncated_character(error: UnicodeError) -> tuple[str | bytes, int]:
    """Escapes an incomplete UTF-8 sequence at the end of a token, and raises any other decoding error."""
    assert isinstance(error, UnicodeDecodeError)
    data, start, end = bytes(error.object), error.start, error.end
    if error.reason != "invalid continuation byte" or data[end : end + 1] not in b" \t,;":
        raise error
    # A single byte from 0xDF up is more likely the last letter of a word in another encoding.
    is_letter = end - start == 1 and data[start] >= 0xDF and data.decode(errors="ignore").isascii()
    if is_letter and start - data.rfind(b"\n", 0, start) <= _MAX_UNTRUNCATED_BYTES:
        raise error
    return codecs.backslashreplace_errors(error)


codecs.register_error(__name__, _escape_truncated_character)


@contextlib.contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Prefixes the message of any InputError that the block raises.

    Args:
      path: a file name, or a description of an input in memory, such as "The embeddings".
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__


@contextlib.contextmanager
def translate_library_errors(format_name: str) -> Iterator[None]:
    """Raises InputError for any exception of a binary format's library, whose types are arbitrary."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"it is damaged, or is not {format_name} ({error}). Export it again.") from error


def format_examples(values: Collection[object], count: int = 5) -> str:
    """Lists the first few values for a message.

    Args:
      values: cells, ids or names. Each is quoted, and truncated to 60 characters.
      count: the maximum number to list.

    Returns:
      Text such as "'a', 'b', ...", where the ellipsis marks omitted values.
    """
    examples = (repr(format_cell(value)[:60]) for value in itertools.islice(values, count))
    return ", ".join(examples) + (", ..." if len(values) > count else "")
