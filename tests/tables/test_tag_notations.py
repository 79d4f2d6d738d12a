"""Every notation of tags gives whole tags, and imputes in the same notation."""

import itertools
import json

import pandas as pd
import pytest

from tests.tables.one_column import complete_column, fit_stored_encoder


def make_rows(tags):
    return [list(row) for size in (1, 2, 3) for row in itertools.combinations(sorted(tags), size)] * 2


WORDS, PHRASES = ["art", "bio", "chem", "math"], ["art", "bio", "pots, pans", "soap, gel"]


@pytest.mark.parametrize(
    ("tags", "format_row"),
    [
        (["art", "bio", r"pots\, pans", r"soap\, gel"], ", ".join),
        (["art", "bio", '"pots, pans"', '"soap, gel"'], ",".join),
        (["art", "bio", "home (pots, pans)", '5" nail'], ", ".join),
        (["[new]", "[sale]", "art", "bio"], "|".join),
        (WORDS, "#".join),
        (PHRASES, lambda row: json.dumps({"labels": row})),
        (PHRASES, lambda row: json.dumps({"choices": row}) if len(row) > 1 else row[0]),
        (PHRASES, lambda row: "{" + ",".join(f'"{tag}"' if " " in tag else tag for tag in row) + "}"),
        (PHRASES, lambda row: "{" + ", ".join(map(repr, row)) + "}"),
        (WORDS, lambda row: f"[{', '.join(row)}]"),
        ([0, 3, 4, 7], list),
        ([0, 3, 4, 7], str),
        ([0, 3, 4, 7], lambda row: "{" + ",".join(map(str, row)) + "}"),
    ],
)
def test_tags_are_whole_and_keep_their_notation(tags, format_row):
    cells = list(map(format_row, make_rows(tags)))
    encoder = fit_stored_encoder(cells)
    assert (encoder.KIND, sorted(encoder.levels)) == ("tags", sorted(tags))
    assert complete_column(cells).tolist() == cells * 2


@pytest.mark.parametrize(
    "cells",
    [
        ["[deleted]", "[removed]"],
        ["Room #1", "Room #2", "Hall #1", "Hall #2"],
        ["C#", "F#", "Java"],
        ['{"a": 1, "b": 2}', '{"b": 2, "a": 1}', '{"a": 2, "b": 2}'],
        [[5, 5, 3], [4], [1, 2]],
    ],
)
def test_cells_that_only_resemble_tags_are_not_tags(cells):
    assert fit_stored_encoder(pd.Series(cells * 10)).KIND != "tags"
