import datetime
import io
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

from points_jax.errors import InputError
from points_jax.io.read import read_attributes

REFERENCE_CSV = 'user,score,city,views\na,1.25,Paris,1200\nb,-3.5,"Oslo, N",14\nc,,NA,56000\n'
EXPECTED = pd.DataFrame(
    {"score": [1.25, -3.5, np.nan], "city": ["Paris", "Oslo, N", "NA"], "views": [1200, 14, 56000]}
)
VARIANTS = {
    "reference": REFERENCE_CSV,
    "byte-order mark and CRLF": "\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"),
    "blank rows": "\n" + REFERENCE_CSV.replace("\nb", "\n\n  \n,,,\nb") + ",,,\n\n",
    "title": "Users in March,,,\n,,,\n" + REFERENCE_CSV,
    "comments": "# Exported: today\n# Source: the app\n" + REFERENCE_CSV,
    "group names": "Who,What,,\n" + REFERENCE_CSV,
    "sep line": "sep=,\n" + REFERENCE_CSV,
    "trailing delimiter": REFERENCE_CSV.replace("\n", ",\n"),
    "empty first column": "".join("," + line for line in REFERENCE_CSV.splitlines(True)),
    "header repeated": REFERENCE_CSV.replace("\nc", "\nuser,score,city,views\nc"),
    "space after delimiter": REFERENCE_CSV.replace(",", ", ").replace(",  ", ", "),
    "tabs": "user\tscore\tcity\tviews\na\t1.25\tParis\t1200\nb\t-3.5\tOslo, N\t14\nc\t\tNA\t56000\n",
    "european": "user;score;city;views\na;1,25;Paris;1.200\nb;-3,5;Oslo, N;14\nc;;NA;56.000\n",
    "french": "user;score;city;views\na;1,25;Paris;1\u202f200\nb;−3,5;Oslo, N;14\nc;;NA;56\u00a0000\n",
    "accounts": REFERENCE_CSV.replace("1200", '"1,200"')
    .replace("-3.5", "(3.5)")
    .replace("c,,", "c,#DIV/0!,"),
    "missing marker": REFERENCE_CSV.replace("c,,", "c,None,"),
    "ids last": 'score,city,views,user\n1.25,Paris,1200,a\n-3.5,"Oslo, N",14,b\n,NA,56000,c\n',
    "row numbers": "".join(
        f"{n},{row}" for n, row in zip(["", 0, 4, 5], REFERENCE_CSV.splitlines(True), strict=True)
    ),
    "Markdown fence": f"```csv\n{REFERENCE_CSV}```\n",
    "full-width digits": REFERENCE_CSV.replace("1200", "１２００").replace("-3.5", "－３．５"),
    "identical repeat": REFERENCE_CSV + "a,1.25,Paris,1200\n",
}


def assert_expected_table(table):
    assert (table.id_name, list(table.ids)) == ("user", ["a", "b", "c"])
    pd.testing.assert_frame_equal(table.cells, EXPECTED)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_text_variant_gives_the_expected_table(saved, small_blocks, variant):
    assert_expected_table(read_attributes(saved("t.csv", VARIANTS[variant])))


def test_workbook_table_is_found_on_a_later_sheet(tmp_path):
    rows = [["user", "score", "city", "views"], ["a", 1.25, "Paris", "1200"], ["b", -3.5, "Oslo, N", 14]]
    rows += [[], ["c", "#N/A", "NA", 56000]]
    offset = [["Users"], [], *([None, *row] for row in rows)]
    table = read_attributes(write_workbook(tmp_path / "t.xlsx", cover=[["Read me"]], users=offset))
    assert_expected_table(table)
    assert "'users'" in table.notes[0]


def test_workbook_keeps_types_and_uncalculated_formulas(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [["id", "day", "ok", "note"], [7, day, True, "=SUM(A1)"], ["007", None, None, "x"]]
    table = read_attributes(write_workbook(tmp_path / "t.xlsx", users=rows))
    assert list(table.ids) == ["7", "007"]
    assert table.cells.iloc[0].tolist() == [day, True, "=SUM(A1)"]
    assert table.cells.iloc[1].isna().tolist() == [True, True, False]


def test_ids_and_codes_stay_text(saved):
    ids = ["007", "7", "NA", "null", "9007199254740993"]
    rows = "".join(f"{name},0{i}1,900719925474099{i},{i}\n" for i, name in enumerate(ids))
    table = read_attributes(saved("t.csv", "who,zip,account,n\n" + rows))
    assert list(table.ids) == ids
    assert table.cells.iloc[3].tolist() == ["031", "9007199254740993", 3]


def test_typed_sources_keep_their_types(tmp_path):
    frame = pd.DataFrame(
        {
            "big": pd.array([2**53 + 1, None], "Int64"),
            "code": ["1", "2"],
            "day": pd.to_datetime(["2024-02-01", None]),
            "ok": pd.array([True, None], "boolean"),
            "plan": pd.Categorical(["free", "paid"]),
            "x": np.float32([0.1, 0.2]),
        },
        pd.Index([20, 10], name="customer"),
    )
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (frame, tmp_path / "t.parquet"):
        table = read_attributes(source)
        pd.testing.assert_frame_equal(table.cells.set_axis(table.ids), frame)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        ('id,x\na,"1,234"\nb,15\n', 1234, 1.234),
        ("id;x\na;1,234\nb;15\n", 1234, 1.234),
        ("id;x\na;1.234\nb;15\n", 1.234, 1234),
    ],
)
def test_ambiguous_separator_requires_the_decimal_option(saved, content, point, comma):
    path = saved("t.csv", content)
    with pytest.raises(InputError, match=r"'1.234' in column 'x', line 2.*`decimal="):
        read_attributes(path)
    assert read_attributes(path, decimal=".").cells.x.tolist() == [point, 15]
    assert read_attributes(path, decimal=",").cells.x.tolist() == [comma, 15]


def test_point_in_a_comma_delimited_file_is_a_decimal_point(saved):
    assert read_attributes(saved("t.csv", "id,x\na,1.234\nb,15\n")).cells.x.tolist() == [1.234, 15]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_file_requires_the_encoding_option(saved, encoding):
    path = saved("t.csv", "id,city\na,Málaga\n".encode(encoding))
    with pytest.raises(InputError, match="`encoding`"):
        read_attributes(path)
    assert read_attributes(path, encoding=encoding).cells.city[0] == "Málaga"


def test_unknown_encoding_is_rejected(saved):
    with pytest.raises(InputError, match="`encoding='klingon'` is an unknown"):
        read_attributes(saved("t.csv", REFERENCE_CSV), encoding="klingon")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REFERENCE_CSV + "a,9,Rome,1\n", "id 'a' in column 'user' .* lines 2 and 5"),
        (REFERENCE_CSV + ",9,Rome,1\n", "line 5 has no id"),
        (REFERENCE_CSV + "d,9", "line 5 has 2 cells"),
        (REFERENCE_CSV + "d,9,5,Rome,1\n", "line 5 has 5 cells"),
        (REFERENCE_CSV + 'd,9,Rome,"1\ne,1,Bern,2\n', "line 5 has a quote"),
        (REFERENCE_CSV.replace("city", "score"), "more than one column is named 'score'"),
        (REFERENCE_CSV.replace("city", ""), "line 2 has a value in column 3, which has no name"),
        ("user,,\na,1,2\nb,3,4\n", "line 1 does not name every column"),
        ("user,score\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_malformed_table_error_names_the_cause(saved, content, message):
    with pytest.raises(InputError, match=f"t.csv: .*{message}"):
        read_attributes(saved("t.csv", content))


@pytest.mark.parametrize(
    ("content", "ids", "columns"),
    [
        ("5\t0\t1\tTheory\n9\t1\t1\tAgents\n", ["5", "9"], ["column_2", "column_3", "column_4"]),
        ("5 3\n9 4\n", ["5", "9"], ["column_2"]),
        ("paper,2020,2021\n5,3,4\n9,1,2\n", ["5", "9"], ["2020", "2021"]),
        ("land,2010,2015\nDE,3,4\nFR,1,2\n", ["DE", "FR"], ["2010", "2015"]),
        ("0,1\n0.5,1.5\n2.5,3\n", None, ["0", "1"]),
        ("height,age\n1.5,30\n1.75,40\n", None, ["height", "age"]),
        ("plan,age\nfree,30\nfree,40\n", None, ["plan", "age"]),
    ],
)
def test_header_and_ids_are_detected_only_if_present(saved, content, ids, columns):
    table = read_attributes(saved("t.txt", content))
    assert (None if table.ids is None else list(table.ids)) == ids
    assert (list(table.cells), len(table.cells)) == (columns, 2)


def test_id_column_name_is_case_insensitive(saved):
    assert list(read_attributes(saved("t.csv", REFERENCE_CSV), id_column="Views").ids) == [
        "1200",
        "14",
        "56000",
    ]


def test_empty_id_column_name_means_no_ids(saved):
    assert read_attributes(saved("t.csv", REFERENCE_CSV), id_column="").ids is None


def test_unknown_id_column_error_lists_the_columns(saved):
    with pytest.raises(InputError, match=r"no column 'name'.*'user', 'score'"):
        read_attributes(saved("t.csv", REFERENCE_CSV), id_column="name")


@pytest.fixture(params=["column", "index", "column and row numbers", "column and index"])
def frame_with_ids(request):
    frame = pd.read_csv(io.StringIO(REFERENCE_CSV), keep_default_na=False, na_values=[""])
    return {
        "column": frame,
        "index": frame.set_index("user"),
        "column and row numbers": frame.set_axis([4, 8, 9]),
        "column and index": frame.set_index("user", drop=False),
    }[request.param]


def test_frame_ids_are_found_in_the_index_or_a_column(frame_with_ids):
    assert_expected_table(read_attributes(frame_with_ids))


def test_reading_does_not_modify_a_frame(frame_with_ids):
    original = frame_with_ids.copy()
    read_attributes(frame_with_ids)
    pd.testing.assert_frame_equal(frame_with_ids, original)


def read_column(saved, cells, **options):
    rows = "".join(f"n{i}\t{cell}\n" for i, cell in enumerate(cells))
    return read_attributes(saved("t.tsv", "id\tx\n" + rows), **options).cells.x


@pytest.mark.parametrize(
    "cells",
    [["3.1", "3.10", "3.2"], ["3.9", "3.10"] * 2, ["12E3", "4512"], ["01.5", "12.3"] * 2],
)
def test_codes_that_resemble_numbers_stay_text(saved, cells):
    assert read_column(saved, cells).tolist() == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["3.10", "3.25"] * 2,
        ["3.0", "3.25", "3"] * 2,
        ["1.2E3", "1e-05", "1e5"],
        [f"{0.1:.18e}", f"{0.1:.17g}"],
    ],
)
def test_every_float_notation_gives_floats(saved, cells):
    assert read_column(saved, cells).tolist() == list(map(float, cells))


def test_verbatim_column_stays_text(saved):
    cells = read_column(saved, ["1.50", "NA", " "], verbatim=["x"])
    assert (cells[:2].tolist(), cells.isna()[2]) == (["1.50", "NA"], True)


@pytest.mark.parametrize("decimal", ".,")
def test_long_decimals_keep_their_digits(saved, decimal):
    cells = [*(repr(i / 7) for i in range(60)), "-1234567.123456789012345678"]
    column = read_column(saved, [*(cell.replace(".", decimal) for cell in cells), "NA"])
    assert (list(map(str, column[:-1])), pd.isna(column.iloc[-1])) == (cells, True)


@pytest.mark.parametrize("total", ["Total,-2.25,,57214", "Grand total:,,,=SUM(D2:D4)"])
def test_total_row_is_dropped(saved, total):
    table = read_attributes(saved("t.csv", f"{REFERENCE_CSV}{total}\n"))
    assert_expected_table(table)
    assert "totals" in table.notes[0]


def test_node_named_total_is_kept(saved):
    assert read_attributes(saved("t.csv", REFERENCE_CSV + "Total,7.5,Paris,80\n")).ids[-1] == "Total"


@pytest.mark.parametrize(("name", "delimiter"), [("t.csv", ","), ("t.csv", ";"), ("t.tsv", "\t")])
@pytest.mark.parametrize("preceding_row_count", [0, 200], ids=["in the sample", "after the sample"])
def test_cell_of_150000_characters_is_read(saved, name, delimiter, preceding_row_count):
    cells = ["short"] * preceding_row_count + ["word " * 30_000]
    content = pd.DataFrame({"note": cells}).rename_axis("id").to_csv(sep=delimiter)
    assert read_attributes(saved(name, content)).cells.note.tolist() == cells


def test_csv_field_size_limit_is_unchanged_by_import_and_during_and_after_a_read(saved):
    script = """
import csv, sys
csv.field_size_limit(1000)
from points_jax.io.files import ReadOptions
from points_jax.io.formats import delimited
limits = [csv.field_size_limit()]
for block in delimited.read(sys.argv[1], ReadOptions("attributes")).blocks:
    limits.append(csv.field_size_limit())
print(*limits, csv.field_size_limit())
"""
    path = saved("t.csv", f"id,note\na,{'w' * 150_000}\n")
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).split() == ["1000"] * 3
