"""Writes and reads dataclasses and NamedTuples whose fields are annotated `Annotated[T, StoredAs(key)]`.

The field's type selects the representation:

| type | representation |
|---|---|
| array | the array `key` |
| JSON value, or tuple of JSON values | the manifest entry `key` |
| record | its fields, with `key` as their prefix |
| `T \\| None` with a `flag` | the manifest entry `flag`, and `T` if that is true |
| `tuple[T, ...]` | the entry `key/count`, and item `i` at `key/i` |
| `dict[str, Array]` | the entry `key/arrays`, which lists the arrays `key/NAME` |
| `dict[str, T]` | each item at `key/NAME` |
| union of records with a `tag` each | the value's tag, and its fields |
| `RowSharded[T]` | that of `T` |

Fields that have the same key share one stored value. A field whose key is missing gets its default.
"""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, TypeVar, get_args, get_origin

import jax
import numpy as np

from points_jax.runtime.arrays import Array, RowSharded

type Json = Any
type TypeHint = Any
type _Layout = Literal["entry", "array", "record", "union", "tuple", "arrays", "mapping", "row_sharded"]


@dataclasses.dataclass(frozen=True)
class StoredAs:
    """The location of a field in a model file. The keys are the file format, and field names are not.

    Attributes:
      key: a path relative to the enclosing record's key, or to the root if it starts with "/". The empty
        string is the enclosing record's key. None means that the field is not stored.
      flag: for an optional field, the path (resolved like `key`) of the entry that says if it is present.
      tag: for a member of a union, the path and the value of the entry that identifies it.
      is_root: whether the records stored here are the root for their own absolute paths.
      as_type: the type to store, where the field's own type is a protocol.
      converters: functions to and from JSON, for a type that has no other representation.
    """

    key: str | None = ""
    _: dataclasses.KW_ONLY
    flag: str | None = None
    tag: tuple[str, str] | None = None
    is_root: bool = False
    as_type: TypeHint = None
    converters: tuple[Callable[[Any], Json], Callable[[Json], Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Contents:
    """The named `arrays` of a file, and its `manifest`, in which a key such as `graph/decay` is a path."""

    manifest: dict[str, Json]
    arrays: dict[str, Array]

    def get_entry(self, key: str, default: Json = dataclasses.MISSING) -> Json:
        """Returns the manifest entry at `key`, or else `default`. Raises KeyError if there is neither."""
        try:
            return functools.reduce(lambda branch, name: branch[name], key.split("/"), self.manifest)
        except KeyError:
            if default is dataclasses.MISSING:
                raise KeyError(key) from None
            return default

    def set_entry(self, key: str, value: Json) -> None:
        """Sets the manifest entry at `key`. A dictionary is merged with the one that is there."""
        *path, last = key.split("/")
        parent = functools.reduce(lambda branch, name: branch.setdefault(name, {}), path, self.manifest)
        parent[last] = _merge_entries(parent.get(last), value)

    def set_arrays(self, key: str, arrays: Mapping[str, Array]) -> None:
        """Stores each of `arrays` as `key/NAME`, and lists the names in the manifest."""
        self.set_entry(f"{key}/arrays", list(arrays))
        self.arrays.update({f"{key}/{name}": array for name, array in arrays.items()})

    def __contains__(self, key: str) -> bool:
        if not key or self.get_entry(key, ...) is not ...:
            return True
        return any(f"{name}/".startswith(f"{key}/") for name in self.arrays)


def write_record(record: object, contents: Contents) -> None:
    """Adds the fields of `record`, recursively, to `contents`."""
    _write_value(record, _Node(type(record)), contents)


def read_record[T](record_type: type[T], contents: Contents) -> T:
    """Returns the record that `write_record` stored. Raises KeyError if a required key is missing."""
    return _read_value(_Node(record_type), contents)


def to_stored_values(record: object) -> dict[str, Any]:
    """Returns the unconverted value of each field of a flat `record`, by its key."""
    record_type: type = type(record)
    return {str(field.stored_as.key): getattr(record, field.name) for field in _get_fields(record_type)}


def from_stored_values[T](record_type: type[T], values: Mapping[str, Any]) -> T:
    """Inverts `to_stored_values`. Raises KeyError if `values` lacks a field that has no default."""
    fields = _get_fields(typing.cast(type, record_type))
    present = [field for field in fields if field.stored_as.key in values or field.is_required]
    return record_type(**{field.name: values[str(field.stored_as.key)] for field in present})


def _merge_entries(old: Json, new: Json) -> Json:
    """Merges dictionaries recursively. The keys of `new` come first, since their order may be data."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return new | old | {name: _merge_entries(old.get(name), value) for name, value in new.items()}


class _Field(NamedTuple):
    name: str
    hint: TypeHint
    stored_as: StoredAs
    is_required: bool


@functools.cache
def _get_fields(record_type: type) -> tuple[_Field, ...]:
    """Lists the stored fields of a dataclass or a NamedTuple."""
    hints = typing.get_type_hints(record_type, include_extras=True)
    fields = []
    for name, parameter in inspect.signature(record_type).parameters.items():
        hint, stored_as = _split_annotation(hints[name])
        if stored_as is None:
            raise TypeError(f"{record_type.__name__}.{name} has no `StoredAs` annotation.")
        if stored_as.key is not None:
            fields.append(_Field(name, hint, stored_as, parameter.default is parameter.empty))
    return tuple(fields)


def _split_annotation(hint: TypeHint) -> tuple[TypeHint, StoredAs | None]:
    """Separates `Annotated[T, StoredAs(...)]` into its two parts."""
    return typing.cast(Any, get_args(hint)) if get_origin(hint) is Annotated else (hint, None)


def _get_union_members(hint: TypeHint) -> list[TypeHint]:
    """Flattens aliases and unions. Any other type is its own single member."""
    if isinstance(hint, TypeAliasType):
        return _get_union_members(hint.__value__)
    if get_origin(hint) in (typing.Union, types.UnionType):
        return [member for argument in get_args(hint) for member in _get_union_members(argument)]
    return [hint]


@dataclasses.dataclass(frozen=True)
class _Node:
    """A type at a resolved `key`. `type_arguments` binds the type parameters of the enclosing record."""

    hint: TypeHint
    key: str = ""
    root: str = ""
    is_root: bool = False
    type_arguments: Mapping[TypeVar, TypeHint] = dataclasses.field(default_factory=dict)

    def resolve_key(self, path: str | None) -> str:
        prefix = self.root if path and path.startswith("/") else self.key
        return f"{prefix}/{(path or '').lstrip('/')}".strip("/")

    @functools.cached_property
    def members(self) -> list[TypeHint]:
        """The alternatives of the type, other than None."""
        hint = self.type_arguments[self.hint] if isinstance(self.hint, TypeVar) else self.hint
        return [member for member in _get_union_members(hint) if member is not types.NoneType]

    @property
    def origin(self) -> Any:
        return get_origin(self.members[0]) or self.members[0]

    @property
    def layout(self) -> _Layout:
        origin = self.origin
        if origin in (np.ndarray, jax.Array):
            return "array"
        if origin is Annotated:
            return "union"
        if origin is RowSharded:
            return "row_sharded"
        if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields"):
            return "record"
        if origin not in (tuple, dict) or (item_layout := self.get_item().layout) == "entry":
            return "entry"
        if origin is tuple:
            return "tuple"
        return "arrays" if item_layout == "array" else "mapping"

    def get_item(self, name: object = "") -> "_Node":
        """Returns the node of an item of a tuple, a dictionary or a `RowSharded`."""
        hint = get_args(self.members[0])[1 if self.origin is dict else 0]
        return dataclasses.replace(self, hint=hint, key=self.resolve_key(str(name)))

    def get_fields(self) -> list[tuple[_Field, "_Node", str | None]]:
        """Returns each field of a record with its node and the resolved key of its flag."""
        scope = dataclasses.replace(self, root=self.key) if self.is_root else self
        parameters = getattr(self.origin, "__parameters__", ())
        arguments = dict(zip(parameters, get_args(self.members[0]), strict=False))
        fields = []
        for field in _get_fields(self.origin):
            stored_as = field.stored_as
            key = scope.resolve_key(stored_as.key)
            node = _Node(stored_as.as_type or field.hint, key, scope.root, stored_as.is_root, arguments)
            fields.append((field, node, stored_as.flag and scope.resolve_key(stored_as.flag)))
        return fields

    def get_variants(self) -> list[tuple["_Node", str, str]]:
        """Returns each member of a union with the resolved key and the value of its tag."""
        return [
            (dataclasses.replace(self, hint=hint), self.resolve_key(stored_as.tag[0]), stored_as.tag[1])
            for hint, stored_as in map(get_args, self.members)
        ]


def _write_value(value: Any, node: _Node, contents: Contents) -> None:
    """Stores `value` in the representation of the node's type."""
    match node.layout:
        case "entry":
            contents.set_entry(node.key, value)
        case "array":
            contents.arrays[node.key] = value
        case "arrays":
            contents.set_arrays(node.key, value)
        case "row_sharded":
            _write_value(value.rows, node.get_item(), contents)
        case "tuple":
            contents.set_entry(f"{node.key}/count", len(value))
            for index, item in enumerate(value):
                _write_value(item, node.get_item(index), contents)
        case "mapping":
            for name, item in value.items():
                _write_value(item, node.get_item(name), contents)
        case "union":
            variant, tag_key, tag = {entry[0].origin: entry for entry in node.get_variants()}[type(value)]
            contents.set_entry(tag_key, tag)
            _write_value(value, variant, contents)
        case "record":
            for field, child, flag_key in node.get_fields():
                item = getattr(value, field.name)
                if flag_key:
                    contents.set_entry(flag_key, item is not None)
                if field.stored_as.converters:
                    contents.set_entry(child.key, field.stored_as.converters[0](item))
                elif item is not None or not flag_key:
                    _write_value(item, child, contents)


def _read_value(node: _Node, contents: Contents) -> Any:
    """Inverts `_write_value`."""
    key = node.key
    match node.layout:
        case "entry":
            return _to_tuples(contents.get_entry(key)) if node.origin is tuple else contents.get_entry(key)
        case "array":
            return contents.arrays[key]
        case "arrays":
            return {name: contents.arrays[f"{key}/{name}"] for name in contents.get_entry(f"{key}/arrays")}
        case "row_sharded":
            return RowSharded(_read_value(node.get_item(), contents))
        case "tuple":
            indices = range(contents.get_entry(f"{key}/count"))
            return tuple(_read_value(node.get_item(index), contents) for index in indices)
        case "mapping":
            return {name: _read_value(node.get_item(name), contents) for name in contents.get_entry(key)}
        case "union":
            for variant, tag_key, tag in node.get_variants():
                if contents.get_entry(tag_key, None) == tag:
                    return _read_value(variant, contents)
            raise KeyError(tag_key)
        case "record":
            values: dict[str, Any] = {}
            for field, child, flag_key in node.get_fields():
                if not field.is_required and (flag_key or child.key) not in contents:
                    continue
                if flag_key and not contents.get_entry(flag_key):
                    values[field.name] = None
                elif field.stored_as.converters:
                    values[field.name] = field.stored_as.converters[1](contents.get_entry(child.key))
                else:
                    values[field.name] = _read_value(child, contents)
            return node.origin(**values)


def _to_tuples(value: Json) -> Any:
    """Restores the tuples that JSON stores as lists."""
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
