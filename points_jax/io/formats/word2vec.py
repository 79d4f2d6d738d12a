"""word2vec files: text, with or without the header line `row_count dimension_count`, and binary."""

import collections
import dataclasses
import itertools
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from points_jax.errors import InputError
from points_jax.io import files, layout
from points_jax.io.files import LabeledMatrix, Path, RawTable, ReadOptions, VectorBlock, open_binary
from points_jax.io.formats import delimited, frames
from points_jax.io.ids import format_ids
from points_jax.io.numbers import FLOAT_PATTERN, find_invalid_float

type NumberedLine = tuple[int, str]

TEXT_EXTENSIONS = (".emb", ".emd", ".embeddings", ".vec", ".w2v")
BINARY_EXTENSION = ".bin"

_HEADER = re.compile(r"\s*(\d{1,18})\s+([1-9]\d{0,8})\s*", re.ASCII)
_QUOTED = r"""^(?:"(.+)"|'(.+)')$"""
_ENDS_IN_NUMBER = r"\s[-+]?\d*(?:\.\d+|\d[eE][-+]\d+)(?:[eE][-+]?\d+)?$|^-?\d+(?:\s+-?\d+)+$"
_CONTROL_BYTE = re.compile(rb"[\x00-\x08]")
_HEAD_BYTES = 2**18
_CHUNK_BYTES = 2**22
_MAX_COMPRESSION_RATIO = 1000


def read(path: Path, options: ReadOptions) -> RawTable | LabeledMatrix:
    """Reads either form of word2vec, and delegates text that is a table to the delimited reader."""
    # Attributes are word2vec only by extension, because a table may also begin with two integers.
    is_expected = options.for_embeddings or files.get_extension(path) in (*TEXT_EXTENSIONS, BINARY_EXTENSION)
    if not is_expected or (blocks := _read_blocks(path, options.encoding)) is None:
        return delimited.read(path, options)
    matrix = files.concatenate_blocks(blocks, None if options.for_embeddings else np.float64)
    return matrix if matrix.ids is None else dataclasses.replace(matrix, ids=_unquote_ids(matrix.ids))


def read_shape(path: Path) -> tuple[int, int] | None:
    """Returns the shape in the header, unless the file is too small for it, which `read` reports."""
    shape = read_header(path)
    capacity = pathlib.Path(path).stat().st_size * (_MAX_COMPRESSION_RATIO if files.is_gzipped(path) else 1)
    return shape if shape and shape[0] * shape[1] <= capacity else None


def has_shape_header(path: Path) -> bool:
    """Returns whether the file begins with two integers, followed by binary data or a longer row."""
    if read_header(path) is None:
        return False
    second_line = list(itertools.islice(_read_nonblank_lines(path, "latin-1"), 1, 2))
    return _is_binary(path) or any(_count_trailing_numbers(text) > 1 for _, text in second_line)


def read_header(path: Path) -> tuple[int, int] | None:
    """Parses the first line as a shape, without decoding the rest of the file."""
    with open_binary(path) as file:
        return _parse_header(file.readline(100).decode("latin-1"))


def _parse_header(line: str) -> tuple[int, int] | None:
    """Parses `row_count dimension_count`."""
    return (int(match[1]), int(match[2])) if (match := _HEADER.fullmatch(line)) else None


def _read_blocks(path: Path, encoding: str) -> Iterator[VectorBlock] | None:
    """Detects the form of the file and returns its blocks, or None if it is not word2vec."""
    if (shape := read_header(path)) and _is_binary(path):
        return _read_binary_blocks(path, encoding, *shape)
    head = [text for _, text in itertools.islice(_read_nonblank_lines(path, encoding), layout.SAMPLE_SIZE)]
    if head and (shape := _parse_header(head[0])):
        has_ids = _has_ids(head[1:]) or len(head[1].split()) > shape[1]
        return _read_text_blocks(path, encoding, *shape, has_ids)
    if not head or _is_table(head):
        return None
    has_ids = _has_ids(head)
    width = collections.Counter(sorted(map(_count_trailing_numbers, head))).most_common(1)[0][0]
    return _read_text_blocks(path, encoding, None, max(width, 1) + (not has_ids), has_ids)


def _read_nonblank_lines(path: Path, encoding: str) -> Iterator[NumberedLine]:
    """Yields the number and the stripped text of each non-blank line."""
    lines = enumerate((line.strip(" \t\n") for line in files.read_lines(path, encoding, tokens=True)), 1)
    return ((number, text) for number, text in lines if text and not files.CODE_FENCE.fullmatch(text))


def _unquote_ids(ids: pd.Series) -> pd.Series:
    """Strips quotes if every id has them, or if they protect a final number. Others are part of a token."""
    quoted_mask = ids.str.match(_QUOTED)
    if not quoted_mask.all():
        quoted_mask &= ids.str.contains(r"""\s[-+]?\d*\.\d+["']$""")
    return ids.mask(quoted_mask, ids.str.replace(_QUOTED, r"\1\2", regex=True)) if quoted_mask.any() else ids


def _count_trailing_numbers(line: str) -> int:
    """Counts the numeric fields at the end of `line`, excluding its first field."""
    return len(list(itertools.takewhile(FLOAT_PATTERN.fullmatch, line.split()[:0:-1])))


def _is_table(head: list[str]) -> bool:
    """Detects a header of column names (words, or 0 1 2), or commas or semicolons between the numbers."""
    digits = [field for field in head[0].split() if field.isdigit()]
    is_enumerated = len(digits) > 2 and digits == list(map(str, range(len(digits)))) and "." not in head[0]
    is_csv = all(re.search(r"[,;]\s*[-+.\d]", text) and _count_trailing_numbers(text) < 2 for text in head)
    return not _count_trailing_numbers(head[0]) or (is_enumerated and "." in head[-1]) or is_csv


def _has_ids(lines: list[str]) -> bool:
    """Returns False for a bare matrix, as numpy.savetxt writes it, whose lines begin with non-integers."""
    fields = [line.replace("\t", " ").partition(" ")[0] for line in lines]
    return not all(map(FLOAT_PATTERN.fullmatch, fields)) or all(float(field).is_integer() for field in fields)


def _is_binary(path: Path) -> bool:
    """Detects the binary form by content, because LINE writes either form under any name."""
    with open_binary(path) as file:
        file.readline()
        head = file.read(_HEAD_BYTES)
    first_line = head.strip().split(b"\n")[0].decode("latin-1")
    return bool(_CONTROL_BYTE.search(head)) or not (head.isascii() or _count_trailing_numbers(first_line))


def _read_text_blocks(
    path: Path, encoding: str, declared_count: int | None, width: int, has_ids: bool
) -> Iterator[VectorBlock]:
    """Parses the text form on threads. `declared_count` is None for a file without a header."""
    lines = _read_nonblank_lines(path, encoding)
    header_line = 0 if declared_count is None else next(lines)[0]
    batches = itertools.batched(lines, files.compute_block_size(width))
    row_count = 0
    for ids, vectors in files.map_with_prefetch(lambda batch: _parse_lines(batch, width, has_ids), batches):
        row_count += len(vectors)
        yield ids, vectors
    if declared_count not in (None, row_count):
        raise InputError(
            f"line {header_line} declares {declared_count:,} rows, but {row_count:,} follow. "
            "If the file is truncated, export it again; otherwise correct that count."
        )


def _parse_lines(lines: Sequence[NumberedLine], width: int, has_ids: bool) -> VectorBlock:
    """Parses the last `width` fields of each line as its vector, and the text before them as its id."""
    line_numbers, texts = zip(*lines, strict=True)
    rows = pc.ascii_split_whitespace(pa.array(texts), max_splits=width, reverse=True)
    _validate_widths(lines, np.asarray(pc.list_value_length(rows)) != width + has_ids, width)
    fields = rows.flatten()
    if has_ids:
        fields = fields.filter(np.tile(np.arange(width + 1) > 0, len(lines)))
    try:
        vectors = fields.cast(pa.float64()).to_numpy().reshape(-1, width)
    except pa.ArrowInvalid:
        index, field = find_invalid_float(fields)
        line = line_numbers[index // width]
        raise InputError(f"line {line} has {field[:60]!r} among the {width} numbers of its vector.") from None
    if not has_ids:
        return None, vectors
    ids = pd.Series(pc.list_element(rows, 0), pd.Index(line_numbers, name="line"), dtype="str")
    # An id may contain spaces, but one that ends like a vector more likely indicates a row that is too long.
    _validate_widths(lines, ids.str.contains(_ENDS_IN_NUMBER).to_numpy(), width)
    return ids, vectors


def _validate_widths(lines: Sequence[NumberedLine], invalid_mask: np.ndarray, width: int) -> None:
    """Reports the first line in `invalid_mask` as having the wrong number of dimensions."""
    if invalid_mask.any():
        line, text = lines[int(invalid_mask.argmax())]
        raise InputError(
            f"line {line} has {_count_trailing_numbers(text)} numbers after its id, expected {width}. "
            "The file may be truncated. (An id that ends in a number needs quotes.)"
        )


def _read_binary_blocks(path: Path, encoding: str, row_count: int, width: int) -> Iterator[VectorBlock]:
    """Parses records of an id, a space, `width` little-endian float32 values and an optional newline."""
    vector_bytes, count, remainder = 4 * width, 0, b""
    with open_binary(path) as file:
        file.readline()
        while count < row_count and (chunk := file.read(_CHUNK_BYTES)):
            data, start, ids, vectors = remainder + chunk, 0, [], []
            while count < row_count and 0 <= (id_end := data.find(b" ", start)) < len(data) - vector_bytes:
                count += 1
                if _CONTROL_BYTE.search(token := data[start:id_end].lstrip(b"\r\n")):
                    raise InputError(f"record {count} has no id. Check the {width} dimensions in line 1.")
                ids.append(token.decode(encoding, "backslashreplace"))  # it may end mid-character
                start = id_end + 1 + vector_bytes
                vectors.append(data[id_end + 1 : start])
            remainder = data[start:]
            if ids:
                index = files.make_row_numbers(len(ids), count - len(ids), "record")
                yield pd.Series(ids, index), np.frombuffer(b"".join(vectors), "<f4").reshape(-1, width)
        if count < row_count:
            raise InputError(f"it is truncated in record {count + 1}; line 1 declares {row_count:,}.")
        if (remainder + file.read(100)).strip():
            raise InputError(f"line 1 declares {row_count:,} records, but more follow. Correct that count.")


def validate_ids(ids: pd.Index) -> None:
    """Rejects ids that contain whitespace, which other programs cannot read."""
    if examples := files.format_examples(ids[format_ids(ids).str.contains(r"\s")], 3):
        raise InputError(f"word2vec forbids ids with spaces, such as {examples}. Use .csv, .parquet or .npz.")


def write(frame: pd.DataFrame, file: IO[bytes], binary: bool = False) -> None:
    """Writes the header, and one newline-terminated record for each row."""
    file.write(b"%d %d\n" % frame.shape)
    dtype = np.dtype("<f4") if binary else np.promote_types(frames.find_common_dtype(frame), np.float32)
    for block in frames.split_rows(frame):
        if np.isnan(values := block.to_numpy(dtype)).any():
            raise InputError("a word2vec file cannot store missing values. Use .csv, .parquet or .npz.")
        if binary:
            vectors = [row.tobytes() for row in values]
        else:
            text = delimited.serialize_block(pd.DataFrame(values, copy=False), " ")
            vectors = text.to_pybytes().splitlines()
        records = zip(format_ids(block.index), vectors, strict=True)
        file.write(b"".join(b"%s %s\n" % (token.encode(), vector) for token, vector in records))
