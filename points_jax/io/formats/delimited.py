"""CSV and TSV. Every cell is read verbatim, as text, and formulas are escaped on output."""

import _csv
import collections
import contextlib
import csv
import dataclasses
import functools
import importlib.util
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import IO

import pandas as pd
import pyarrow as pa

from points_jax.errors import InputError
from points_jax.io import layout
from points_jax.io.cells import format_column, sniff_vector
from points_jax.io.files import CODE_FENCE, Path, RawTable, ReadOptions, map_with_prefetch, read_lines
from points_jax.io.formats import frames
from points_jax.io.numbers import FLOAT_PATTERN, is_number

_DELIMITERS = "\t;|,"  # in order of preference
_UNQUOTED_VECTOR = re.compile(r"[\[{][-+.\d\s][-+.\deE,;|\s]*[]}]")
_FORMULA_PREFIX = r"'*\s*[-+=@]"
_NON_FORMULA = re.compile(
    r"""'*\s*(
        [-+]+ | [-+]inf(inity)?
        | @[\w.@\ -]*                                                 # a user handle
        | [-+][$€£¥₹\ (]*[.,]?\d[\d\ .,:'()/-]*(e[-+]?\d+)?           # a number or a telephone number
          (\ ?[%$€£¥₹]|\ ?°?[^\W\d]{1,12}|\ days\ \+[\d:.]+)?         # and its unit
    )\s*""",
    re.VERBOSE | re.IGNORECASE,
)


def _load_private_parser() -> ModuleType:
    """Creates a second instance of the C module behind `csv`, without the limit of 131,072 characters a cell.

    `field_size_limit` is module state, not an option of one reader. An instance has its own state (PEP 489),
    so other users of `csv` keep their limit, even on other threads while a file is being read.
    """
    assert _csv.__spec__ and _csv.__spec__.loader
    parser = importlib.util.module_from_spec(_csv.__spec__)
    _csv.__spec__.loader.exec_module(parser)
    parser.field_size_limit(2**31 - 1)
    return parser


_PARSER = _load_private_parser()


def read(path: Path, options: ReadOptions) -> RawTable:
    """Detects the delimiter and the quoting from the first lines, and reads the rest lazily."""
    open_lines = functools.partial(read_lines, path, options.encoding, "", tokens=options.for_embeddings)
    lines = open_lines()
    head = list(itertools.islice(lines, layout.SAMPLE_SIZE))
    if head and "\0" in head[0]:  # UTF-16 without a byte-order mark
        raise UnicodeError
    if head and re.match(r'\[?\{"[^"]*": ?', head[0]):
        raise InputError("it seems to contain JSON. Give it the extension .jsonl.")
    delimiter = _detect_delimiter(head, options)
    split_lines = [line.rstrip() for line in head if delimiter in line]
    is_padded = delimiter == " " or all(f"{delimiter} " in line for line in split_lines)
    lines = itertools.chain(head, lines)
    may_be_literal = delimiter == "\t" or options.for_embeddings
    is_literal = may_be_literal and _has_literal_quotes(head, open_lines(), delimiter)
    has_unquoted_vectors = any(_UNQUOTED_VECTOR.search(line) and '"' not in line for line in head[:2])
    if options.for_embeddings and has_unquoted_vectors and not is_literal and delimiter != "\t":
        lines = (line if '"' in line else _UNQUOTED_VECTOR.sub(r'"\g<0>"', line) for line in lines)
    dialect = {"skipinitialspace": is_padded, "quotechar": None if is_literal else '"', "strict": True}
    rows = _number_rows(_PARSER.reader(lines, delimiter=delimiter, **dialect), delimiter)
    return dataclasses.replace(layout.find_table(rows, "line", "str", options), delimiter=delimiter)


def _detect_delimiter(head: list[str], options: ReadOptions) -> str:
    """Selects the delimiter that gives the most uniform rows; in a tie, the one that keeps vectors intact."""
    head = [line for line in head if line.strip() and not CODE_FENCE.fullmatch(line)]
    lines = [_UNQUOTED_VECTOR.sub("[]", line).strip(" \r\n") for line in head]
    has_odd_quotes = options.for_embeddings and any(line.count('"') % 2 for line in lines[:1])
    scores = {sep: _score_delimiter(lines, sep, sep == "\t" or has_odd_quotes) for sep in _DELIMITERS}
    best_score = max(scores.values())
    # In word embeddings, a comma may be a token.
    if best_score < 0.5 if options.for_embeddings else not best_score:
        body = lines[1:] if options.for_embeddings and len(lines) > 2 else lines
        if _score_delimiter(body, " ", allow_literal_quotes=True) == 1:
            return " "
    tied = [delimiter for delimiter in _DELIMITERS if scores[delimiter] == best_score]
    if tied[0] == "\t" or not options.for_embeddings:
        return tied[0]

    def score_vectors(delimiter: str) -> int:
        cells = (cell for cell in lines[-1].split(delimiter) if set(cell) & set(tied) and not is_number(cell))
        return sum(cell.count(".") if sniff_vector(cell) else -1 for cell in cells)

    return max(tied, key=score_vectors)


def _score_delimiter(lines: list[str], delimiter: str, allow_literal_quotes: bool) -> float:
    """Computes the largest fraction of rows that have the same number of cells, at least two."""
    fractions = [0.0]
    for quote in ['"', None] if allow_literal_quotes else ['"']:
        with contextlib.suppress(_PARSER.Error):
            rows = list(_PARSER.reader(lines, delimiter=delimiter, skipinitialspace=True, quotechar=quote))
            width_counts = collections.Counter(len(row) for row in rows if len(row) > 1)
            fractions += [count / len(rows) for count in width_counts.values()]
    return max(fractions)


def _has_literal_quotes(head: list[str], lines: Iterable[str], delimiter: str) -> bool:
    """Detects a file written without quoting: no row needs it, and some quote violates the CSV syntax."""
    head = [line for line in head if delimiter in line]
    is_mostly_valid = sum(_has_valid_quotes(line, delimiter) for line in head) > len(head) / 2
    if not head or (is_mostly_valid and all('"' in line for line in head)):
        return False
    delimiter_count = collections.Counter(line.count(delimiter) for line in head).most_common(1)[0][0]
    has_violation = False
    for line in (line for line in lines if '"' in line):
        if line.count(delimiter) != delimiter_count:
            return False
        has_violation = has_violation or not _has_valid_quotes(line, delimiter)
    return has_violation


def _has_valid_quotes(line: str, delimiter: str) -> bool:
    """Tests that each quote opens or closes a cell, or is doubled inside one."""
    parts = f"{delimiter}{line.rstrip()}{delimiter}".split('"')
    unquoted = (part if delimiter == " " else part.strip(" ") for part in parts[::2] if part)
    return len(parts) % 2 == 1 and all(part[:1] == part[-1:] == delimiter for part in unquoted)


def _number_rows(reader: _csv.Reader, delimiter: str) -> Iterator[layout.NumberedRow]:
    """Yields each row with the number of its first line, and with its formulas unescaped."""
    line = 1
    try:
        for row in reader:
            if reader.line_num > line and _has_merged_rows(row, delimiter):
                raise _PARSER.Error(f"it would merge the rows up to line {reader.line_num}")
            if len(row) != 1 or not CODE_FENCE.fullmatch(row[0]):
                yield line, list(map(unescape_formula, row)) if "'" in "".join(row) else row
            line = reader.line_num + 1
    except _PARSER.Error as error:
        raise InputError(
            f"line {line} has a quote that does not close at the end of its cell ({error}). "
            'Quote the whole cell, and write a quote inside it as "".'
        ) from None


def _has_merged_rows(row: list[str], delimiter: str) -> bool:
    """Tests whether each line of a multi-line row is a complete row, with a numeric column in common."""
    lines = [line.split(delimiter) for line in delimiter.join(row).splitlines() if line]
    if len(lines) < 2 or any(len(line) != len(row) for line in lines):
        return False
    return any(all(map(FLOAT_PATTERN.fullmatch, column)) for column in list(zip(*lines, strict=True))[1:])


def escape_formula(text: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate.

    A formula that already has apostrophes gets one more, so that `unescape_formula` is an exact inverse.

    >>> [escape_formula(text) for text in ("=A1", "'=A1", "@name", "-5")]
    ["'=A1", "''=A1", '@name', '-5']
    """
    return f"'{text}" if _is_formula(text) else text


def unescape_formula(text: str) -> str:
    """Removes the apostrophe that `escape_formula` added."""
    return text[1:] if text.startswith("'") and _is_formula(text) else text


def _is_formula(text: str) -> bool:
    """Tests whether a spreadsheet would evaluate `text`, ignoring leading apostrophes."""
    return bool(re.match(_FORMULA_PREFIX, text)) and not _NON_FORMULA.fullmatch(text)


def serialize_block(block: pd.DataFrame, delimiter: str) -> pa.Buffer:
    """Serializes the rows of `block`, without its header and index."""
    from pyarrow.csv import WriteOptions, write_csv

    table = pa.Table.from_pandas(block, preserve_index=False, nthreads=1)

    def serialize_table(quoting: str) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        write_csv(table, sink, WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting))
        return sink.getvalue()

    try:
        return serialize_table("none")
    except pa.ArrowInvalid:  # a cell needs quotes, and Arrow quotes either all text or none
        return serialize_table("needed")


def write(frame: pd.DataFrame, file: IO[bytes], delimiter: str = ",") -> None:
    """Writes UTF-8 text with a header."""
    frame = frames.insert_id_column(frame)
    for name in [name for name, dtype in frame.dtypes.items() if dtype.kind not in "iuf"]:
        frame[name] = text = format_column(frame[name])
        if (formula_mask := text.str.match(_FORMULA_PREFIX)).any():
            frame[name] = text.mask(formula_mask, text[formula_mask].map(escape_formula))
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter).writerow(map(escape_formula, frame.columns))
    file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")
    blocks = frames.split_rows(frame)
    file.writelines(map_with_prefetch(lambda block: serialize_block(block, delimiter), blocks))
