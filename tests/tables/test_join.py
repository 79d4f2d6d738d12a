"""Joining a table to embeddings by id or by position."""

import uuid

import numpy as np
import pandas as pd
import pytest

from points_jax.errors import InputError
from points_jax.io.read import read_attributes
from points_jax.tables.join import join_table
from points_jax.tables.read_sources import read_sources


def make_sources(ids):
    return read_sources(pd.DataFrame(np.ones((len(ids), 2)), index=ids))


def make_table(ids):
    return read_attributes(pd.DataFrame({"x": np.arange(len(ids)) + 0.5}, pd.Index(ids, name="user")))


def test_rows_are_matched_by_id_and_not_by_position():
    ids = ["007", "7", "NA", "null", "9007199254740993", "9007199254740992"]
    joined = join_table(make_sources(ids), make_table(ids[-2::-1]))
    assert joined.node_indices.tolist() == [4, 3, 2, 1, 0]
    assert joined.report.format_lines() == ["The table has a row for 5 of 6 nodes, matched by 'user'."]


def test_ids_are_normalized_and_reported():
    joined = join_table(
        make_sources(["1", "2", "b", "30", "é"]), make_table(["2.0", " b ", "3.0e+01", "1", "e\u0301"])
    )
    assert joined.node_indices.tolist() == [1, 2, 3, 0, 4]
    assert "4, such as '2.0' with '2'" in joined.report.format_lines()[1]


def test_float_ids_match_integer_ids():
    assert join_table(make_sources([2.0, 1.0]), make_table([1, 2])).node_indices.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("node_ids", "row_ids", "unmatched"),
    [
        (["1", "1.0"], ["1.00"], ("1.00",)),
        (["1"], ["1", "1.0"], ("1.0",)),
        (["1"], [" 1", "1.0"], (" 1", "1.0")),
        (["7"], ["007"], ("007",)),
        (["9007199254740992"], ["9007199254740992.0"], ("9007199254740992.0",)),
    ],
)
def test_ambiguous_spelling_is_not_matched(node_ids, row_ids, unmatched):
    assert (
        join_table(make_sources(["a", *node_ids]), make_table(["a", *row_ids])).report.unmatched_ids
        == unmatched
    )


def test_ids_without_an_embedding_are_counted_and_listed():
    joined = join_table(make_sources(["a", "b", "c"]), make_table(["x", "c", "y", "a"]))
    assert (joined.node_indices.tolist(), joined.cells.x.tolist()) == ([2, 0], [1.5, 3.5])
    assert "2 ('x', 'y')" in joined.report.format_lines()[1]


@pytest.mark.parametrize("shared_count", [0, 2])
def test_small_overlap_error_shows_ids_of_both_sides(shared_count):
    node_ids = [f"n{i}" for i in range(50)]
    with pytest.raises(InputError, match=r"ids in common.*'n0', 'n1'.*'u0', 'u1'"):
        join_table(make_sources(node_ids), make_table([f"u{i}" for i in range(48)] + node_ids[:shared_count]))


def test_small_overlap_error_suggests_the_matching_column(saved):
    with pytest.raises(InputError, match="'handle' seems to"):
        join_table(
            make_sources(["a", "b"]), read_attributes(saved("t.csv", "id,handle,x\n901,b,1\n902,a,2\n"))
        )


def test_missing_header_is_rejected(saved):
    with pytest.raises(InputError, match="no header"):
        join_table(make_sources(["u1", "u2"]), read_attributes(saved("t.csv", "u1,cat\nu2,dog\n")))


def test_float_like_ids_are_not_joined_by_position(saved):
    sources, path = (
        make_sources(["0704.0001", "0704.0020"]),
        saved("t.csv", "paper,x\n0704.0020,1\n0704.0001,2\n"),
    )
    with pytest.raises(InputError, match="'paper' of the attributes seems to hold the ids"):
        join_table(sources, read_attributes(path))
    assert join_table(sources, read_attributes(path, id_column="paper")).node_indices.tolist() == [1, 0]


def test_row_numbers_are_not_used_as_ids(saved):
    papers = np.random.default_rng(0).permutation(40)
    path = saved("t.csv", pd.DataFrame({"paper": papers[:30], "x": 0.5}).to_csv())
    with pytest.raises(InputError, match="row numbers, and column 'paper'"):
        join_table(make_sources(papers), read_attributes(path))
    joined = join_table(make_sources(papers), read_attributes(path, id_column="paper"))
    assert (joined.node_indices.tolist(), list(joined.cells)) == (list(range(30)), ["x"])


@pytest.fixture
def export(saved):
    """The attributes of a labeling tool's export, in which both integer columns hold node ids."""
    return read_attributes(saved("t.csv", "task_id,x,item_id\n1,0.5,3\n2,1.5,4\n3,2.5,1\n"))


@pytest.mark.parametrize(("name", "expected"), [("Item_ID", [2, 3, 0]), ("task_id", [0, 1, 2])])
def test_column_named_as_the_embedding_ids_is_the_id_column(export, name, expected):
    joined = join_table(make_sources(pd.Index([1, 2, 3, 4], name=name)), export)
    assert (joined.node_indices.tolist(), joined.cells.shape) == (expected, (3, 2))


@pytest.mark.parametrize("ids", [[1, 2, 3, 4], pd.RangeIndex(5)])
def test_two_columns_that_could_be_the_id_are_rejected(export, ids):
    with pytest.raises(InputError, match=r"'task_id' and column 'item_id'.*`id_column`"):
        join_table(make_sources(ids), export)


@pytest.mark.parametrize(("last_id", "message"), [("3", "'3' in column 'id' is repeated"), ("", "has no id")])
def test_serial_number_does_not_replace_ids_that_are_repeated_or_blank(saved, last_id, message):
    table = read_attributes(saved("t.csv", f"task_id,id,x\n1,3,0.5\n2,4,1.5\n3,{last_id},2.5\n"))
    with pytest.raises(InputError, match=message):
        join_table(make_sources(pd.Index([1, 2, 3, 4], name="id")), table)
    with pytest.raises(InputError, match="'task_id' and column 'id'"):
        join_table(make_sources([1, 2, 3, 4]), table)


@pytest.mark.parametrize("content", ["id,spouse_id\na,b\nb,a\n", "item_id,parent_id\na,b\nb,b\n"])
def test_reference_to_another_node_is_an_attribute(saved, content):
    joined = join_table(make_sources(["a", "b"]), read_attributes(saved("t.csv", content)))
    assert joined.node_indices.tolist() == [0, 1]


@pytest.mark.parametrize(("prefix", "node_count"), [("p", 100), ("p", 180), ("", 100)])
def test_ids_that_repeat_on_continuation_rows_are_named(saved, prefix, node_count):
    content = "handle,image\n" + "".join(f"{prefix}{index // 3},{index}.jpg\n" for index in range(180))
    sources = make_sources([f"{prefix}{index}" for index in range(node_count)])
    with pytest.raises(InputError, match=r"'handle'.* repeated"):
        join_table(sources, read_attributes(saved("t.csv", content)))


@pytest.mark.parametrize("content", ["cat\ndog\ncat\ndog\ncat\n", "cat,S\ndog,S\ncat,L\ndog,L\ncat,S\n"])
def test_labels_without_header_or_ids_are_joined_by_position(saved, content):
    joined = join_table(read_sources(np.ones((5, 2))), read_attributes(saved("t.csv", content)))
    assert joined.cells.iloc[:, 0].tolist() == ["cat", "dog", "cat", "dog", "cat"]


def test_error_for_one_missing_row_mentions_the_header(saved):
    with pytest.raises(InputError, match="add a header"):
        join_table(read_sources(np.ones((4, 2))), read_attributes(saved("t.csv", "eel\ndog\ndog\ndog\n")))


def test_frame_with_default_index_is_joined_by_its_first_column():
    joined = join_table(
        make_sources([5, 9, 2]), read_attributes(pd.DataFrame({"paper": [2, 5, 9], "x": 0.5}))
    )
    assert (joined.node_indices.tolist(), list(joined.cells)) == ([2, 0, 1], ["x"])


def test_side_without_ids_is_joined_by_position():
    matrix = np.ones((3, 2))
    for sources, attributes in [
        (read_sources(matrix), make_table(["b", "a", "c"])),
        (read_sources(pd.DataFrame(matrix)), make_table(["b", "a", "c"])),
        (make_sources(["b", "a", "c"]), read_attributes(matrix)),
    ]:
        joined = join_table(sources, attributes)
        assert (joined.node_indices.tolist(), list(joined.ids)) == ([0, 1, 2], ["b", "a", "c"])
        assert "by position" in joined.report.format_lines()[0]


def test_join_by_position_rejects_different_row_counts():
    with pytest.raises(InputError, match="3 embeddings and 2 rows"):
        join_table(read_sources(np.ones((3, 2))), make_table(["a", "b"]))


def test_join_by_position_is_rejected_for_shuffled_row_numbers():
    with pytest.raises(InputError, match="by position or by number"):
        join_table(make_sources(["2", "0", "1"]), read_attributes(np.ones((3, 2))))


def test_default_index_serves_as_ids():
    assert join_table(
        read_sources(pd.DataFrame(np.ones((4, 2)))), make_table([3, 1])
    ).node_indices.tolist() == [3, 1]


def test_binary_and_quoted_ids_match_their_text_forms():
    one, two = uuid.UUID(int=2**127 + 171), uuid.UUID(int=2**127 + 2)
    joined = join_table(
        make_sources([one.bytes, two, b"u1", '"Foo"']), make_table(["Foo", "u1", two.hex, str(one).upper()])
    )
    assert joined.node_indices.tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n,\n0.5,1\n\n,\n1.5,2\n,\n",
        'x\n""\n0.5\n""\n1.5\n""\n',
        "x\n\n0.5\n\n1.5\n\n\n",
        "\n0.5\n\n1.5\n\n",
    ],
)
def test_empty_rows_are_placeholders_in_a_join_by_position(saved, content):
    attributes = read_attributes(saved("t.csv", content))
    assert join_table(read_sources(np.ones((5, 2))), attributes).node_indices.tolist() == [1, 3]
    assert join_table(read_sources(np.ones((2, 2))), attributes).node_indices.tolist() == [0, 1]
    for node_count in (3, 7):
        with pytest.raises(InputError, match="by position"):
            join_table(read_sources(np.ones((node_count, 2))), attributes)


def test_total_row_without_a_node_is_dropped_and_reported(saved):
    attributes = read_attributes(saved("t.csv", "id,x\na,1\nb,2\nTotal,1.5\n"))
    for sources in (make_sources(["a", "b"]), read_sources(np.ones((2, 2)))):
        report = join_table(sources, attributes).report
        assert (report.matched_count, report.unmatched_ids) == (2, ())
        assert "totals" in report.notes[-1]


def test_total_row_with_a_node_is_kept(saved):
    attributes = read_attributes(saved("t.csv", "id,x\na,1\nb,2\nTotal,1.5\n"))
    assert join_table(make_sources(["a", "b", "Total"]), attributes).report.matched_count == 3


def test_missing_header_is_detected_without_digits_in_the_id(saved):
    sources = make_sources(["user", "bob", "eve"])
    for content in ("user,cat\nbob,dog\neve,cat\n", "user,3\nbob,5\neve,1\n"):
        with pytest.raises(InputError, match="no header"):
            join_table(sources, read_attributes(saved("t.csv", content)))


def test_header_that_equals_a_node_id_is_accepted(saved):
    sources = make_sources(["user", "bob", "eve"])
    assert (
        join_table(
            sources, read_attributes(saved("t.csv", "user,pet\nbob,dog\neve,cat\n"))
        ).report.matched_count
        == 2
    )
