"""Detects the layout of a table in rows of cells: titles, the header, empty rows and a final total row."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.io.cells import sniff_vector
from points_jax.io.files import RawTable, ReadOptions, compute_block_size, format_examples
from points_jax.io.ids import UNNAMED, is_id_name
from points_jax.io.numbers import FLOAT_PATTERN, is_number, is_word, parse_numbers

type NumberedRow = tuple[int, Sequence[object]]

SAMPLE_SIZE = 100  # the number of rows that detection reads
TOTAL_ROW_NOTE = "The last row holds totals, and is left out."

_FRACTIONAL_NUMBER = re.compile(r"(?<![\w.,])\d+[.,]\d")
_HEADER_SAMPLE_SIZE = 20  # a candidate header is compared with this many rows
_CHARACTERS_PER_CELL = 32  # longer cells, such as printed vectors, reduce the block size
_TOTAL_LABEL = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt(summe|ergebnis)?|all)\s*:?\s*")
_TOTAL_TOLERANCE = 1e-3  # sums are often displayed with fewer digits


def find_table(rows: Iterable[NumberedRow], unit: str, dtype: str, options: ReadOptions) -> RawTable:
    """Skips titles and empty rows, and detects the header. Messages call a row `unit`."""
    empty_rows: list[tuple[int, int]] = []
    rows = _skip_empty_rows(rows, empty_rows)
    if not (sample := list(itertools.islice(rows, SAMPLE_SIZE))):
        raise InputError("it is empty.")
    text = [[str(cell).strip() for cell in row] for _, row in sample]
    width = collections.Counter(map(len, reversed(text))).most_common(1)[0][0]
    occupied = [_find_nonblank_indices(row[:width]) for row in text]
    # The table starts at the first row that spans the columns of the rows below it.
    for start in range(len(text)):
        used_indices = sorted(set().union(*occupied[start + 1 :])) or [0]
        if occupied[start].issuperset(used_indices[1:]) or len(occupied[start]) > max(2, width // 2):
            break
    line, header = sample[start]
    body: Iterable[NumberedRow] = itertools.chain(sample[start:], rows)
    if has_header := _is_header(text[start], text[start + 1 :], options):
        names = [name or (UNNAMED if i == used_indices[0] else "") for i, name in enumerate(text[start])]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
        notes = [f"The header is in {unit} {line}; what is above it is skipped."] if start else []
        body = (row for row in body if row[1] != header)  # also drops repeats of the header
    elif all(_is_preamble(row, width, options) for row in text[:start]):
        data_indices = occupied[start].union(used_indices)
        names = [f"column_{index + 1}" if index in data_indices else "" for index in range(width)]
        notes = [f"There is no header, so {unit} {line} is read as data."]
    else:
        raise InputError(
            f"{unit} {sample[start - 1][0]} does not name every column, and {unit} {line} below it is data. "
            "Add a header row with a name for each column."
        )
    validate_column_names([name for name in names if name])
    if has_header or start:
        last_skipped_line = line if has_header else sample[start - 1][0]
        empty_rows[:] = [row for row in empty_rows if row[0] > last_skipped_line]
    block_size = compute_block_size(max(width, sum(map(len, text[-1])) // _CHARACTERS_PER_CELL))
    blocks = _make_blocks(itertools.batched(body, block_size), names, unit, dtype)
    return RawTable(blocks, notes, is_typed=False, has_header=has_header, empty_rows=empty_rows)


def validate_column_names(names: Sequence[str]) -> None:
    """Raises InputError if `names` has duplicates."""
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise InputError(f"more than one column is named {format_examples(repeated)}. Make the names unique.")


def _skip_empty_rows(rows: Iterable[NumberedRow], empty_rows: list[tuple[int, int]]) -> Iterator[NumberedRow]:
    """Yields the non-empty rows, and appends the number and cell count of the others to `empty_rows`."""
    for line, row in rows:
        if any(str(cell).strip() for cell in row):
            yield line, row
        else:
            empty_rows.append((line, len(row)))


def _find_nonblank_indices(row: Sequence[object]) -> set[int]:
    """Finds the cells that contain more than whitespace."""
    return {index for index, cell in enumerate(row) if str(cell).strip()}


def _is_preamble(row: list[str], width: int, options: ReadOptions) -> bool:
    """Tests a row above headerless data for a comment; or, above embeddings, for a title or their shape."""
    if row[0].startswith("#") or not options.for_embeddings:
        return row[0].startswith("#")
    is_shape = all(map(str.isdecimal, row)) and row[-1] == str(width - 1)
    return is_shape or not any(is_number(cell) or sniff_vector(cell) for cell in row)


def _is_header(row: list[str], below: list[list[str]], options: ReadOptions) -> bool:
    """Decides whether `row` contains column names, by comparing it with the rows `below` it."""
    columns = list(itertools.zip_longest(*below[:_HEADER_SAMPLE_SIZE], fillvalue="")) or list(zip(row))
    pairs = list(zip(row, columns, strict=False))
    if any(sniff_vector(cell) and any(map(sniff_vector, column)) for cell, column in pairs):
        return False
    numbers = [cell for cell in row if is_number(cell)]
    counts_from_zero = numbers[:3] == ["0", "1", "2"]
    has_blank_corner = not row[0] and any(columns[0])
    # One malformed cell does not turn the first vector into a header.
    has_fractions = len(_FRACTIONAL_NUMBER.findall("\t".join(row))) > (0 if numbers else 1)
    if options.for_embeddings and has_fractions and not has_blank_corner and not counts_from_zero:
        return False
    # Labels without ids recur in their columns. A header recurs only whole, as in concatenated files.
    other_rows = [cells for cells in below if cells != row or len(row) == 1]
    recurs = (cell and any(cell in cells[i : i + 1] for cells in other_rows) for i, cell in enumerate(row))
    if not numbers and all(recurs):
        return False
    label_mask = [is_word(cell) and _is_numeric_column(column) for cell, column in pairs]
    if not numbers or not row[0] or any(label_mask[1:]):
        return True
    # Columns are often named 0, 1, 2, or by years. But "user" or "word" may also be the first node's id.
    integers = sorted(map(int, numbers)) if all(map(str.isdecimal, numbers)) else []
    is_range = bool(integers) and integers == list(range(integers[0], integers[0] + len(integers)))
    floats = [float(cell) for cell in numbers if FLOAT_PATTERN.fullmatch(cell)]
    is_ascending = len(floats) == len(numbers) and floats == sorted(set(floats))
    has_fractions_below = any(is_number(cell) and not cell.isdigit() for column in columns for cell in column)
    if label_mask[0] or is_id_name(row[0]):
        if not options.for_embeddings:
            return bool(integers) or label_mask[0] or (len(numbers) > 1 and is_ascending)
        is_distinct = len(set(integers)) == len(numbers)
        return is_range or counts_from_zero or (is_distinct and (has_fractions_below or is_ascending))
    if len(numbers) > 1 and is_ascending and all(re.fullmatch("(19|20)[0-9]{2}", cell) for cell in numbers):
        return True
    is_long_range = is_range and len(numbers) > (1 if has_fractions_below else 3)
    return is_long_range and (is_ascending or (has_fractions_below and integers[0] == 0))


def _is_numeric_column(cells: Sequence[str]) -> bool:
    """Tests for at least one number, and otherwise only missing values."""
    return any(map(is_number, cells)) and not any(map(is_word, cells))


def _make_blocks(
    batches: Iterable[Sequence[NumberedRow]], names: list[str], unit: str, dtype: str
) -> Iterator[pd.DataFrame]:
    """Converts each batch to a frame of the named columns. The other columns must be blank."""
    named_indices = [index for index, name in enumerate(names) if name]
    width = named_indices[-1] + 1

    def select_cells(line: int, row: Sequence[object]) -> Sequence[object]:
        if len(row) == width == len(named_indices):
            return row
        if len(row) < width or _find_nonblank_indices(row[len(names) :]):
            raise InputError(
                f"{unit} {line} has {len(row)} cells, but the table has {width} columns. The file may be "
                "truncated, or a cell that contains the delimiter may lack its quotes."
            )
        if unnamed := _find_nonblank_indices(row).difference(named_indices):
            column = min(unnamed) + 1
            raise InputError(f"{unit} {line} has a value in column {column}, which has no name. Name it.")
        return [row[index] for index in named_indices]

    lines = None
    for batch in batches:
        lines = pd.Index([line for line, _ in batch], name=unit)
        yield pd.DataFrame([select_cells(*row) for row in batch], lines, list(filter(None, names)), dtype)
    if lines is None:
        raise InputError("it has a header, but no rows.")


def is_total_label(cell: object) -> bool:
    """Returns whether `cell` is text such as "Total" or "Sum:". A node may have such an id too."""
    return isinstance(cell, str) and _TOTAL_LABEL.fullmatch(cell) is not None


def has_total_label(frame: pd.DataFrame) -> bool:
    """Returns whether the first non-blank, non-numeric text in the last row of `frame` is a total label."""
    texts = (cell for cell in frame.iloc[-1] if isinstance(cell, str) and cell.strip())
    return len(frame) > 1 and is_total_label(next(itertools.filterfalse(is_number, texts), None))


def find_summed_columns(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the columns whose last value is the sum of at least two nonzero values above it."""
    sums, term_counts = np.nansum(values[:-1], axis=0), (np.abs(values[:-1]) > 0).sum(axis=0)
    return (term_counts > 1) & np.isclose(values[-1], sums, rtol=_TOTAL_TOLERANCE, atol=0)


def has_total_row(frame: pd.DataFrame, table: RawTable, decimal: str | None) -> bool:
    """Detects a final total row: it has a label in a numeric column, or a label and a SUM formula or a sum.

    Args:
      frame: the concatenated blocks of `table`.
      table: says whether text may represent numbers, and gives the delimiter.
      decimal: as for `parse_numbers`.
    """
    if not has_total_label(frame):
        return False
    parsed = frame if table.is_typed else parse_numbers(frame, decimal, table.delimiter)[0]
    for name, cell in frame.iloc[-1].items():
        if is_total_label(cell):
            above = frame[name].iloc[:-1].dropna().iloc[:SAMPLE_SIZE]
            if len(above) and all(is_number(str(value)) for value in above):
                return True
        if isinstance(cell, str) and cell.upper().startswith(("=SUM(", "=SUBTOTAL(")):
            return True
    return bool(find_summed_columns(parsed.select_dtypes("number").to_numpy(float, na_value=np.nan)).any())
