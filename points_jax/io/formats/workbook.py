"""Excel workbooks."""

import dataclasses
import datetime
import decimal
import io
import itertools
import pathlib
import posixpath
import re
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.io import layout
from points_jax.io.cells import format_cell
from points_jax.io.files import Path, RawTable, ReadOptions, translate_library_errors
from points_jax.io.formats import frames
from points_jax.io.numbers import MAX_EXACT_INTEGER

_MAX_ROW_COUNT = 1_048_576
_MAX_COLUMN_COUNT = 16_384
_MAX_CELL_LENGTH = 32_767  # in UTF-16 code units
_MAX_DIGIT_COUNT = 15  # the significant digits that a spreadsheet keeps
_MIN_DATE = datetime.date(1900, 1, 1)
_OVERLAPPING_ESCAPES = re.compile("_x[0-9a-fA-F]{4}(_x[0-9a-fA-F]{4}_|[\x00-\x08\x0b-\x1f\ufffe\uffff])")
_REMEDY = "Use .csv or .parquet."


def read(path: Path, options: ReadOptions) -> RawTable:
    """Reads the first visible sheet that contains a table. A column of mixed types becomes text."""
    with pathlib.Path(path).open("rb") as file, translate_library_errors("an Excel workbook"):
        rows, notes = _read_first_table(file)
    table = layout.find_table(enumerate(rows, 1), "row", "object", options)
    frame = pd.concat(table.blocks).apply(_infer_column_dtype)
    return dataclasses.replace(table, blocks=iter([frame]), notes=[*notes, *table.notes])


def _read_first_table(file: IO[bytes]) -> tuple[list[list[object]], list[str]]:
    """Returns the values of the selected sheet, and notes for the summary."""
    import python_calamine as calamine

    def convert_cell(cell: Any) -> object:
        if isinstance(cell, float) and cell.is_integer() and abs(cell) < MAX_EXACT_INTEGER:
            return int(cell)
        if type(cell) is datetime.date:
            return datetime.datetime.combine(cell, datetime.time())
        return cell.value if isinstance(cell, calamine.CellError) else cell

    book = calamine.load_workbook(file)
    visible_worksheet = calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.visible, sheet.typ) == visible_worksheet]
    for name in [*names, names[0]]:  # the first is the fallback
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        cells = np.frompyfunc(convert_cell, 1, 1)(np.array(values, object, ndmin=2))
        if formulas := _find_uncalculated_formulas(file, name):
            padding = np.maximum(np.max(list(formulas), axis=0) + 1 - cells.shape, 0)
            cells = np.pad(cells, [(0, count) for count in padding], constant_values="")
            cells[*zip(*formulas, strict=True)] = list(formulas.values())
        if ((cells != "").sum(axis=1) > 1).sum() > 1:
            break
    notes = [f"Only the sheet {name!r} is read."] if len(names) > 1 else []
    if formulas:
        remedy = "To read their results, recalculate and save the workbook in a spreadsheet program."
        notes.append(f"Formulas that were never calculated are read as text: {len(formulas):,}. {remedy}")
    return cells.tolist(), notes


def _find_uncalculated_formulas(file: IO[bytes], sheet_name: str) -> dict[tuple[int, int], str]:
    """Finds the formulas without a result, by row and column index. Calamine reads only results.

    A library that cannot calculate stores no result, or stores 0 and requests a calculation on load.
    """
    from xlsxwriter.utility import xl_cell_to_rowcol

    with zipfile.ZipFile(file) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        sheet = next(sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == sheet_name)
        link_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        target = next(link.attrib["Target"] for link in links if link.get("Id") == link_id)
        with archive.open(posixpath.join("xl", target).lstrip("/")) as xml:
            formulas = {xl_cell_to_rowcol(cell): rest for cell, *rest in _parse_formulas(xml)}
    is_stale = any(tag.get("fullCalcOnLoad") in ("1", "true") for tag in book.iterfind("{*}calcPr"))
    calculated = {column for (_, column), (_, result) in formulas.items() if result not in (None, "0")}
    return {
        (row, column): f"={text}"
        for (row, column), (text, result) in formulas.items()
        if result is None or (is_stale and column not in calculated)
    }


def _parse_formulas(xml: IO[bytes]) -> Iterator[tuple[str, str, str | None]]:
    """Yields the reference, the text and the stored result of each formula in a worksheet."""
    for _, element in ElementTree.iterparse(xml):
        if element.tag.endswith("}row"):
            for cell in element.iterfind("{*}c[@r]/{*}f/.."):
                result = cell.findtext("{*}v") or (None if cell.get("t", "n") == "n" else "")
                yield cell.attrib["r"], cell.findtext("{*}f", ""), result
            element.clear()


def _infer_column_dtype(column: pd.Series) -> pd.Series:
    """Converts an object column to numbers, dates or booleans if it is homogeneous, and else to text."""
    column = column.where(column != "")
    kind = pd.api.types.infer_dtype(column)
    if kind == "boolean":
        return column.astype("boolean" if column.hasnans else "bool")
    is_homogeneous = kind in ("integer", "floating", "mixed-integer-float", "datetime")
    return column.infer_objects() if is_homogeneous else column.astype("str")


def validate_ids(ids: pd.Index) -> None:
    """Rejects more rows than fit below the header of a sheet."""
    if len(ids) >= _MAX_ROW_COUNT:
        raise InputError(f"a sheet cannot store {len(ids):,} rows. {_REMEDY}")


class _ExactFloat(float):
    """Formats itself with round-trip precision. XlsxWriter asks for 16 digits, and float64 needs 17."""

    def __format__(self, _: str) -> str:
        return repr(self).removesuffix(".0")


def write(frame: pd.DataFrame, file: IO[bytes]) -> None:
    """Writes one sheet, named "nodes". Its scratch files are in a private directory beside `file`."""
    import xlsxwriter

    frame, path = frames.insert_id_column(frame), pathlib.Path(file.name)
    if frame.shape[1] > _MAX_COLUMN_COUNT:
        raise InputError(f"a sheet cannot store {frame.shape[1]:,} columns. {_REMEDY}")
    content = io.BytesIO()  # after an error, XlsxWriter leaves its archive open
    with tempfile.TemporaryDirectory(".part", path.stem, path.parent) as directory:
        options = {"constant_memory": True, "tmpdir": directory, "default_date_format": "yyyy-mm-dd"}
        try:
            with xlsxwriter.Workbook(content, options) as book:
                sheet = book.add_worksheet("nodes")
                time_format = book.add_format({"num_format": "yyyy-mm-dd h:mm:ss"})
                sheet.freeze_panes("B2")
                rows = zip(*(column.array for _, column in frame.items()), strict=True)
                for row_index, row in enumerate(itertools.chain([frame.columns], rows)):
                    for column_index, value in enumerate(row):
                        _write_cell(sheet, (row_index, column_index), value, time_format)
        except xlsxwriter.exceptions.FileCreateError as error:
            raise OSError(*error.args[0].args) from None
        except xlsxwriter.exceptions.FileSizeError:
            raise InputError(f"the sheet exceeds 2 GiB. {_REMEDY}") from None
    file.write(content.getbuffer())


def _write_cell(sheet: Any, position: tuple[int, int], value: Any, time_format: Any) -> None:
    """Writes `value` in its own type if a spreadsheet keeps it exactly, and else as text, never a formula."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return
    if isinstance(value, bool | np.bool_):
        sheet.write_boolean(*position, value)
    elif _is_representable_number(value):
        sheet.write_number(*position, _ExactFloat(format_cell(value)))
    elif not isinstance(value, datetime.date) or not _is_representable_time(time := pd.Timestamp(value)):
        sheet.write_string(*position, _validate_text(format_cell(value)))
    elif time == time.normalize():
        sheet.write_datetime(*position, time.date())
    else:
        sheet.write_datetime(*position, time.to_pydatetime(), time_format)


def _validate_text(text: str) -> str:
    """Returns `text` if XlsxWriter stores it unchanged."""
    if len(text.encode("utf-16-le")) > 2 * _MAX_CELL_LENGTH:
        raise InputError(f"the cell {text[:60]!r} has over {_MAX_CELL_LENGTH:,} characters. {_REMEDY}")
    if match := _OVERLAPPING_ESCAPES.search(text):
        raise InputError(f"a spreadsheet would read {match[0]!r} in a cell as an escape sequence. {_REMEDY}")
    return text


def _is_representable_number(value: object) -> bool:
    """Tests whether a spreadsheet can store `value` as a number without losing digits."""
    if isinstance(value, decimal.Decimal):
        return value.is_finite() and len(format_cell(value).replace(".", "").strip("-0")) <= _MAX_DIGIT_COUNT
    if isinstance(value, int | np.integer):
        return abs(int(value)) < 10**_MAX_DIGIT_COUNT
    return isinstance(value, float | np.floating) and bool(np.isfinite(value))


def _is_representable_time(time: pd.Timestamp) -> bool:
    """Tests for a naive time in whole milliseconds. On `_MIN_DATE`, XlsxWriter drops the date of a time."""
    is_in_range = time.date() > _MIN_DATE or time == pd.Timestamp(_MIN_DATE)
    return is_in_range and not (time.tz or time.microsecond % 1000 or time.nanosecond)
