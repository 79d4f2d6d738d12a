"""The representation that each field type gets, and the defaults for missing keys."""

import dataclasses
import json
from typing import Annotated, NamedTuple

import numpy as np
import pytest

from points_jax.runtime.arrays import Array, RowSharded
from points_jax.serialization.records import (
    Contents,
    StoredAs,
    from_stored_values,
    read_record,
    to_stored_values,
    write_record,
)


class Leaf(NamedTuple):
    values: Annotated[RowSharded[Array], StoredAs("values")]
    decay: Annotated[float, StoredAs("/shared/decay")] = 0.5


class Pair[T](NamedTuple):
    first: Annotated[T, StoredAs("first")]
    names: Annotated[tuple[tuple[str, int], ...], StoredAs("names")]


type Variant = (
    Annotated[Leaf, StoredAs(tag=("kind", "leaf"))] | Annotated[Pair[Leaf], StoredAs(tag=("kind", "pair"))]
)


@dataclasses.dataclass
class Tree:
    variant: Annotated[Variant, StoredAs("variant")]
    children: Annotated[tuple[Leaf, ...], StoredAs("children", is_root=True)] = ()
    groups: Annotated[dict[str, dict[str, Array]], StoredAs("groups")] = dataclasses.field(
        default_factory=dict
    )
    optional: Annotated[Leaf | None, StoredAs("optional", flag="has_optional")] = None
    cache: Annotated[object, StoredAs(None)] = None


@dataclasses.dataclass
class Flat:
    name: Annotated[str, StoredAs("stored_name")]
    added: Annotated[list[int], StoredAs("added")] = dataclasses.field(default_factory=list)


LEAF = Leaf(RowSharded(np.arange(3)), 0.25)
TREE = Tree(Pair(LEAF, (("a", 1),)), (LEAF._replace(decay=2.0),), {"ridge": {"weights": np.ones(2)}}, LEAF)


def serialize_record(record):
    write_record(record, contents := Contents({}, {}))
    return Contents(json.loads(json.dumps(contents.manifest)), contents.arrays)


def test_keys_are_relative_to_the_parent_or_to_the_nearest_root():
    contents = serialize_record(TREE)
    assert contents.manifest == {
        "variant": {"kind": "pair", "names": [["a", 1]]},
        "shared": {"decay": 0.25},
        "children": {"count": 1, "0": {"shared": {"decay": 2.0}}},
        "groups": {"ridge": {"arrays": ["weights"]}},
        "has_optional": True,
    }
    assert list(contents.arrays) == [
        "variant/first/values",
        "children/0/values",
        "groups/ridge/weights",
        "optional/values",
    ]


@pytest.mark.parametrize("tree", [TREE, Tree(LEAF)])
def test_a_round_trip_restores_values_and_types(tree):
    assert repr(read_record(Tree, serialize_record(tree))) == repr(tree)


def test_missing_keys_get_the_defaults():
    contents = Contents({"variant": {"kind": "leaf"}}, {"variant/values": np.arange(3)})
    assert repr(read_record(Tree, contents)) == repr(Tree(LEAF._replace(decay=0.5)))


def test_a_missing_required_key_raises_even_inside_a_field_with_a_default():
    contents = serialize_record(TREE)
    del contents.arrays["optional/values"]
    with pytest.raises(KeyError, match="optional/values"):
        read_record(Tree, contents)


def test_an_unknown_tag_raises():
    with pytest.raises(KeyError, match="variant/kind"):
        read_record(Tree, Contents({"variant": {"kind": "other"}}, {}))


def test_a_field_without_an_annotation_raises():
    class Unannotated(NamedTuple):
        count: int = 0

    with pytest.raises(TypeError, match=r"Unannotated\.count"):
        serialize_record(Unannotated())


def test_a_merged_entry_has_the_key_order_of_the_new_value():
    contents = Contents({"members": {"a": {"arrays": []}, "b": {"arrays": []}}}, {})
    contents.set_entry("members", {"b": {"kind": 1}, "a": {"kind": 2}})
    assert list(contents.get_entry("members").items()) == [
        ("b", {"kind": 1, "arrays": []}),
        ("a", {"kind": 2, "arrays": []}),
    ]


def test_stored_values_use_the_annotated_keys():
    assert to_stored_values(Flat("x", [1])) == {"stored_name": "x", "added": [1]}


def test_from_stored_values_uses_the_default_for_a_missing_key():
    assert from_stored_values(Flat, {"stored_name": "x"}) == Flat("x")


def test_from_stored_values_raises_for_a_missing_required_key():
    with pytest.raises(KeyError, match="stored_name"):
        from_stored_values(Flat, {})
