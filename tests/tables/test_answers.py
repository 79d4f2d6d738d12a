"""Answers override a table's cells, in the table's own types."""

import datetime
import decimal

import pandas as pd
import pytest

import points_jax as pj
from points_jax.errors import InputError
from points_jax.io.read import read_attributes
from points_jax.tables.join import join_table
from points_jax.tables.read_sources import read_sources
from points_jax.tables.review.answers import apply_answers, read_answers

IDS = pd.Index(["a", "b", "c", "d"], name="item")
TABLE = pd.DataFrame({"size": [1, 2], "brand": ["acme", "bolt"]}, IDS[:2])


def apply(answers, table=TABLE, ids=IDS):
    """Returns the table with `answers`, indexed by id, and the notes."""
    sources, table = read_sources(pd.DataFrame({"x": 0.5}, ids)), read_attributes(table)
    answer_tables = read_answers(answers, table, encoding="utf-8", decimal=None)
    joined, _ = apply_answers(join_table(sources, table), answer_tables, sources.id_name)
    return joined.cells.set_axis(ids[joined.node_indices]).sort_index(), joined.report.notes


def to_rows(table):
    return table.astype(object).where(table.notna(), None).reset_index().to_numpy().tolist()


@pytest.mark.parametrize("header", ["item", ""])
def test_form_overrides_only_its_nonempty_cells(saved, header):
    table, notes = apply(saved("form.csv", f"{header},size,brand\nb,,cog\nc,7, \nd,,\n"))
    assert to_rows(table) == [["a", 1, "acme"], ["b", 2, "cog"], ["c", 7, None]]
    assert notes[-1].endswith("form.csv: 2 cells.")


def test_list_uses_only_its_answer_column(saved):
    text = "item,column,given,expected,answer\na,size,1,5,4\na,brand,acme,bolt,007\nb,size,9,5,\n"
    assert to_rows(apply(saved("check.csv", text))[0]) == [["a", 4, "007"], ["b", 2, "bolt"]]


def test_suspects_frame_is_corrected_in_its_given_column():
    suspects = pd.DataFrame({"id": ["a", "b"], "column": ["size", "brand"], "given": [2.5, "cog"]}, [7, 9])
    assert to_rows(apply(suspects)[0]) == [["a", 2.5, "acme"], ["b", 2, "cog"]]


def test_later_answers_override_earlier_ones_unless_prefilled():
    first = pd.DataFrame({"size": [5, 6]}, IDS[:2])
    second = pd.DataFrame({"size": [1, 8]}, IDS[:2])
    assert apply([first, second])[0]["size"].tolist() == [5, 8]


def test_unnamed_integer_index_holds_the_ids():
    table, _ = apply(
        pd.DataFrame({"size": [0]}, [3]), pd.DataFrame({"size": [1, 2]}, [2, 1]), pd.Index([3, 2, 1, 0])
    )
    assert to_rows(table) == [[1, 2], [2, 1], [3, 0]]


@pytest.mark.parametrize(
    ("cells", "answer", "expected"),
    [
        ([True, False], "no", False),
        (["yes", "no"], "TRUE", "yes"),
        (["$1,200", "$3"], "45", "45 $"),
        (pd.Categorical(["x", "y"]), "z", "z"),
        (pd.Categorical([1, 2]), "2", 2),
        (
            pd.to_datetime(["2020-01-01", "2020-02-01"], utc=True),
            "2021-03-04",
            pd.Timestamp("2021-03-04", tz="UTC"),
        ),
        ([datetime.date(2020, 1, 1)] * 2, "2021-03-04", datetime.date(2021, 3, 4)),
        ([["x"], ["y", "z"]], "['z', 'x']", ["z", "x"]),
        ([decimal.Decimal("1.10")] * 2, "2.3", decimal.Decimal("2.3")),
        (pd.array([1, 2], "int8"), "300", 300),
        ([None, None], "12", 12),
    ],
)
def test_answer_takes_the_type_of_its_column(saved, cells, answer, expected):
    table, _ = apply(saved("form.csv", f'item,x\nc,"{answer}"\n'), TABLE.assign(x=cells))
    assert table.loc["c", "x"] == expected
    assert table["x"].dropna().tolist()[:-1] == pd.Series(cells).dropna().tolist()


def test_prefilled_struct_is_no_answer(saved):
    form = saved("form.csv", 'item,size,extra\na,5,"{""k"": 1}"\n')
    table, _ = apply(form, TABLE.assign(extra=[{"k": 1}, {"k": 2}]))
    assert to_rows(table)[0] == ["a", 5, "acme", {"k": 1}]


def test_review_file_answers_missing_cells(fitted, example, tmp_path):
    review = fitted.mark_accepted(fitted.compute_acceptance("subscriber", 0.99)).review
    review.loc[review.index[0], "answer"] = "yes"
    review.to_csv(tmp_path / "review.csv")
    table, _ = apply(tmp_path / "review.csv", example.table, fitted.ids)
    assert table["subscriber"].drop(example.table.index).to_dict() == {review.index[0]: True}


def test_marker_erases_a_number(saved):
    assert apply(saved("check.csv", "item,column,answer\na,size,NA\n"))[0]["size"].isna().tolist() == [
        True,
        False,
    ]


def test_new_columns_and_unknown_ids_are_reported(saved):
    table, notes = apply(saved("form.csv", "item,color,comment\nc,red,\nz,blue,\n"))
    assert (list(table), table.loc["c", "color"]) == (["size", "brand", "color"], "red")
    assert "New columns: 'color'. Ids that are not nodes, left out: 1 ('z')." in notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,size\nc,big\n", "'big' for node 'c' in column 'size' is not a number"),
        ("item,size\nc,1\nc,2\n", "different answers for node 'c'"),
        ("item,size\ny,1\nz,2\n", "are not those of the nodes"),
        ("item,column,answer\na,sise,1\n", "names the column 'sise'"),
    ],
)
def test_invalid_answers_are_rejected(saved, text, message):
    with pytest.raises(InputError, match=f"form.csv: .*{message}"):
        apply(saved("form.csv", text))


def test_fit_with_answers_equals_a_fit_of_the_edited_table(example, fitted):
    form = fitted.form(9).assign(age=example.truth["age"], interest=example.truth["interest"])
    edited = pd.concat([example.table, form[["age", "interest"]].convert_dtypes()])
    actual = pj.fuse_tables(example.embeddings, example.table, answers=[form])
    pd.testing.assert_frame_equal(actual.completed, pj.fuse_tables(example.embeddings, edited).completed)


def test_command_refuses_to_overwrite_answers(points, files, saved):
    form = saved("form.csv", "user,age\nu00001,30\n")
    status, _, stderr = points(
        "fuse", files / "users.emb", files / "users.csv", "--answers", form, "--suggest", form
    )
    assert (status, form.read_text()) == (2, "user,age\nu00001,30\n")
    assert "also an input" in stderr
