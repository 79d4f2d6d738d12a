import datetime
import tempfile

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from points_jax.io.formats import workbook
from points_jax.io.read import read_attributes
from points_jax.io.write import write_frame


def write_formulas(path, results):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("cover").write(0, 0, "=1+1")
        sheet = book.add_worksheet()
        sheet.write_row(1, 1, ["id", "x", "y"])
        for row, result in enumerate(results, 2):
            sheet.write_row(row, 1, [f"n{row}", row])
            sheet.write_formula(row, 3, f"=C{row + 1}-2", None, result)
    return path


def test_placeholder_results_of_formulas_are_not_read_as_zeros(tmp_path):
    table = read_attributes(write_formulas(tmp_path / "t.xlsx", [0, 0]))
    assert table.cells.y.tolist() == ["=C3-2", "=C4-2"]
    assert "never calculated are read as text: 2" in table.notes[1]


def test_stored_results_of_formulas_are_read(tmp_path):
    assert read_attributes(write_formulas(tmp_path / "t.xlsx", [0, 1])).cells.y.tolist() == [0, 1]


def test_formulas_without_results_may_lie_outside_the_range_of_values(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "x"], ["a", "p"], ["=A1", "=B1"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    table = read_attributes(tmp_path / "t.xlsx")
    assert (list(table.ids), table.cells.x.tolist()) == (["a", "=A1"], ["p", "=B1"])


def test_text_that_needs_escapes_survives_a_round_trip(tmp_path):
    cells = ["tile_x0041_y", "one\r\ntwo", "\x1b[0m", "a\uffff", "<r>a</r>", "{=A1}", "http://example.com"]
    write_frame(pd.DataFrame({"note": cells}, cells), tmp_path / "t.xlsx")
    table = read_attributes(tmp_path / "t.xlsx")
    assert (list(table.ids), table.cells.note.tolist()) == (cells, cells)


@pytest.mark.parametrize(
    ("time", "is_text"),
    [("1900-01-01", False), ("2024-02-01 03:04:05.006", False), ("1900-01-01 05:00:00", True)],
)
def test_time_is_written_as_text_only_if_a_sheet_cannot_store_it(tmp_path, time, is_text):
    write_frame(pd.DataFrame({"t": [datetime.datetime.fromisoformat(time)]}, ["a"]), tmp_path / "t.xlsx")
    assert read_attributes(tmp_path / "t.xlsx").cells.t[0] == (time if is_text else pd.Timestamp(time))


def test_scratch_files_are_private_and_beside_the_output(tmp_path, monkeypatch):
    system_directory, output_directory, modes = tmp_path / "system", tmp_path / "output", set()
    system_directory.mkdir()
    output_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(system_directory))

    def inspect_directories(text):
        assert not list(system_directory.iterdir())
        modes.update(file.parent.stat().st_mode & 0o777 for file in output_directory.glob(".t.xlsx.*.part/*"))
        return text

    monkeypatch.setattr(workbook, "_validate_text", inspect_directories)
    write_frame(pd.DataFrame({"x": [1, 2]}, ["a", "b"]), output_directory / "t.xlsx")
    assert (modes, [path.name for path in output_directory.iterdir()]) == ({0o700}, ["t.xlsx"])
