"""Embeddings as databases, graph tools and services write them."""

import json

import numpy as np
import pandas as pd
import pytest

from points_jax.errors import InputError
from points_jax.io.read import read_attributes, read_embeddings

IDS = ["user", "b", "c"]
VALUES = np.array([[0.5, 1.25, 2], [0, -3.5, 0], [0.25, 0, 4]], np.float32)
ROWS = list(zip(IDS, VALUES.tolist(), strict=True))


def format_lines(template, separator=",", header=""):
    lines = (template.format(i=name, v=separator.join(map(str, row))) + "\n" for name, row in ROWS)
    return header + "".join(lines)


def format_records(make_record):
    return "".join(json.dumps(make_record(name, row)) + "\n" for name, row in ROWS)


def assert_reads_values(source, ids=IDS, **options):
    embeddings = read_embeddings(source, **options)
    assert (None if embeddings.ids is None else list(embeddings.ids)) == ids
    np.testing.assert_array_equal(embeddings.values, VALUES, strict=True)
    return embeddings


EXPORTS = {
    "first id like a header.tsv": format_lines("{i}\t{v}", "\t"),
    "first id like a header.csv": format_lines("{i},{v}"),
    "lists.tsv": format_lines("{i}\t[{v}]", ", "),
    "lists.txt": format_lines("{i} [{v}]", " "),
    "lists.csv": format_lines('{i},"[{v}]"'),
    "unquoted lists.csv": format_lines("{i},[{v}]", ", ", "id,vector\n"),
    "spaces.tsv": format_lines("{i}\t{v}", " "),
    "commas.tsv": format_lines("{i}\t{v}"),
    "semicolons.csv": format_lines("{i},{v}", ";"),
    "neo4j.csv": format_lines("Paper,{v},{i}", ";", ":LABEL,z:float[],name:ID\n"),
    "apoc.csv": "_id,_labels,emb,paperId\n" + "".join(f'{n},:P,"{v}",{i}\n' for n, (i, v) in enumerate(ROWS)),
    "pipes.csv": format_lines("{i},{v}", "|"),
    "decimal commas.csv": format_lines("{i};{v}", "|", "id;v\n").replace(".", ","),
    "postgres.csv": format_lines('"{{{v}}}",{i}', header="vector,paper\n"),
    "sparsevec.tsv": "user\t{1:0.5,2:1.25,3:2}/3\nb\t{2:-3.5}/3\nc\t{1:0.25,3:4}/3\n",
    "spark.tsv": "user\t[0.5,1.25,2.0]\nb\t(3,[1],[-3.5])\nc\t(3,[0,2],[0.25,4.0])\n",
    "numpy scalars.csv": format_lines('{i},"[np.float32({v})]"', "), np.float32(", "id,v\n"),
    "tensors.csv": format_lines("{i},\"tensor([[{v}]], device='cuda:0')\"", ", ", "id,v\n"),
    "wrapped lines.csv": format_lines('{i},"[ {v} ]"', "\n ", "id,v\n"),
    "tokens beside.csv": format_lines('{i},"[1, 2, 3, 4]","[{v}]",0.5', header="id,tokens,z,score\n"),
    "one name for all.csv": format_lines("{i},{v}", header="id,embedding\n"),
    "word2vec.csv": format_lines("{i} {v}", " ", "3 3\n"),
    "word2vec.tsv": format_lines("{i}\t{v}", "\t", "3 3\n"),
    "total.csv": format_lines("{i},{v}", header="id,x,y,z\n") + "Total,0.75,-2.25,6\n",
    "plain.jsonl": format_records(lambda i, v: {"text": "x", "embedding": v, "id": i}),
    "columns.jsonl.gz": format_records(lambda i, v: {"id": i, **dict(zip("xyz", v, strict=True))}),
    "pairs.jsonl": format_records(lambda i, v: [i, v]),
    "spark.json": format_records(lambda i, v: {"id": i, "features": {"type": 1, "values": v}}),
    "batch.jsonl": format_records(
        lambda i, v: {"id": f"r{i}", "custom_id": i, "response": {"body": {"data": [{"embedding": v}]}}}
    ),
    "nested.jsonl": format_records(
        lambda i, v: {
            "instance": {"content": i},
            "predictions": [{"embeddings": {"values": v}}],
            "status": "",
        }
    ),
    "array.json": json.dumps([{"id": i, "v": v} for i, v in ROWS], indent=1),
    "response.json": json.dumps({"data": [{"id": i, "v": v} for i, v in ROWS], "usage": {"tokens": 3}}),
    "mapping.json": json.dumps(dict(ROWS)),
    "by type.json": json.dumps({"id": "x", "texts": IDS, "embeddings": {"float": VALUES.tolist()}}),
    "lines of text.csv": format_lines('{i},"a;\nb;\nc, d","[{v}]"', header="id,text,v\n"),
    "columns.json": json.dumps({"ids": IDS, "embeddings": VALUES.tolist()}),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_every_export_gives_the_same_vectors(saved, small_blocks, name):
    assert_reads_values(saved(name, EXPORTS[name]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.csv", format_lines('"[{v}]",7', header="embedding,n_tokens\n")),
        ("e.csv", format_lines('"[{v}]"')),
        ("e.txt", format_lines("[{v}]", ", ")),
        ("e.csv", format_lines("{v}", ";", "embedding\n")),
        ("e.jsonl", format_lines("[{v}]")),
    ],
)
def test_vector_column_is_never_detected_as_ids(saved, name, content):
    assert_reads_values(saved(name, content), None)


def test_note_names_the_ignored_columns():
    frame = pd.DataFrame({"n_tokens": 5, "v": list(VALUES), "key": IDS, "text": "words"})
    assert "Left out: 'n_tokens', 'text'" in assert_reads_values(frame).notes[0]


def test_vector_column_has_no_dimension_names():
    assert assert_reads_values(pd.DataFrame({"v": list(VALUES), "key": IDS})).dimension_names is None


@pytest.mark.parametrize(("header", "expected"), [("", None), ("id,2,0,1\n", ("2", "0", "1"))])
def test_dimension_names_come_from_the_header(saved, header, expected):
    assert (
        assert_reads_values(saved("e.csv", format_lines("{i},{v}", header=header))).dimension_names
        == expected
    )


@pytest.mark.parametrize("first", ["word\t3\t-1\t4", "word\t0\t0\t0", "</s>\t0.5\t1.5\t2.5"])
def test_first_row_with_a_text_id_above_integer_ids_is_not_a_header(saved, first):
    assert len(read_embeddings(saved("e.tsv", f"{first}\n1\t5\t2\t6\n2\t1\t8\t3\n")).ids) == 3


def test_tuple_ids_are_not_read_as_vectors(saved):
    ids = ["(0, 1)", "(0, 2)", "(1, 1)"]
    assert_reads_values(saved("e.csv", pd.DataFrame(VALUES, ids).to_csv()), ids)


@pytest.mark.parametrize(
    ("name", "delimiter", "header"), [("e.tsv", "\t", ""), ("e.csv", ",", ""), ("e.vec", " ", "3 3\n")]
)
@pytest.mark.parametrize(
    "ids", [['"', "a", '""'], ['"a', "b", 'c"'], ['"Apple"@en', '"n"', "n"], ["'n'", "n", "'"]]
)
def test_quotes_are_part_of_a_token(saved, name, delimiter, header, ids):
    rows = (delimiter.join([token, *map(str, row)]) for token, row in zip(ids, VALUES, strict=True))
    assert_reads_values(saved(name, header + "\n".join(rows)), ids)


UNPAIRED_QUOTES = 'id,size,n\na,"big,1\nb,small,2\nc,5",3\n'


def test_unpaired_quotes_are_text_in_a_tsv(saved):
    table = read_attributes(saved("t.tsv", UNPAIRED_QUOTES.replace(",", "\t")))
    assert list(table.cells["size"]) == ['"big', "small", '5"']


def test_quotes_that_would_merge_csv_rows_are_rejected(saved):
    with pytest.raises(InputError, match=r"line 2 has a quote.*up to line 4"):
        read_attributes(saved("t.csv", UNPAIRED_QUOTES))


@pytest.mark.parametrize("name", ["e.vec", "e.tsv", "e.bin"])
def test_tokens_with_incomplete_utf8_stay_distinct(saved, name):
    tokens = ["東".encode()[:2], "京".encode()[:2], "é".encode() + b"\xe2"]
    delimiter = "\t" if name == "e.tsv" else " "
    vectors = [row.tobytes() if name == "e.bin" else delimiter.join(map(str, row)).encode() for row in VALUES]
    content = b"".join(t + delimiter.encode() + v + b"\n" for t, v in zip(tokens, vectors, strict=True))
    assert_reads_values(
        saved(name, b"3 3\n" * (name != "e.tsv") + content), [r"\xe6\x9d", r"\xe4\xba", r"é\xe2"]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("e.csv", "id,v\na,[0.1 ... 0.9]\nb,[0.2 ... 0.8]\n", "line 2, was truncated"),
        ("e.csv", 'id,v\na,"[0.1, 0.2, 0."\n', "line 2, was truncated"),
        ("e.csv", 'id,v\na,"[1.5,2]"\nb,\n', "line 3, is missing"),
        ("e.csv", 'id,v\na,"[1.5,2]"\nb,"[1,2]"\nc,"[1,x]"\n', "line 4, has 'x'"),
        ("e.csv", 'id,p,q\na,"[1.5,2]","[3,4.5]"\n', "'p', 'q' all contain vectors"),
        ("e.csv", 'id,x,y,box\na,0.5,1.5,"[1.5,2]"\n', "column 'box', or the 2 columns"),
        ("e.csv", ',paper,v\n0,7,"[1.5,2]"\n1,5,"[1,2]"\n', "`embedding_id_column`"),
        ("e.tsv", "a\tinf\t0.5\nb\t1\t2\n", r"line 1 \(id 'a'\)"),
        ("e.csv", "Title;;\na,0.5;1;2\nb,1.5;1;2\n", "first number of their vector"),
        ("e.csv", f"id,embedding\na,{'AACAPw' * 8}\n", "base64"),
        ("e.txt", '{"id":"a","v":[1.5,2]}\n', "extension .jsonl"),
        ("e.tsv", "a\t{4:1}/3\nb\t{1:1}/3\n", "line 1, cannot be read"),
        ("e.jsonl", '{"id":"a","r":{"v":[1.5,2]}}\n{"id":"b","r":null}\n', "line 2, is missing"),
        ("e.jsonl", '{"id":"a","v":[1.5,2]}\n\n{"id":"b","v":[1', "line 3 is not valid JSON"),
        ("e.json", '{"x":{"a":1},"y":{"a":2}}', "one record on each line"),
    ],
)
def test_malformed_export_error_names_the_cause(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        read_embeddings(saved(name, content))


def test_json_attributes_keep_their_types(saved):
    first = {"id": 2**53 + 1, "n": 2**53 + 1, "zip": "007", "day": "2024-02-01", "tags": ["a"], "ok": True}
    table = read_attributes(
        saved("t.jsonl", f'{json.dumps(first)}\n{{"x": 0.12345678901234567890123, "id": 2}}')
    )
    assert list(table.ids) == [2**53 + 1, 2]
    assert table.cells.iloc[0, :5].tolist() == list(first.values())[1:]
    assert str(table.cells.x[1]) == "0.12345678901234567890123"
