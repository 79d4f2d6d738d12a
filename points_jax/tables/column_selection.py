"""Which of a table's columns a fit uses. The model stores the selection, and a refit inherits it."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Self

from points_jax.errors import InputError, format_option
from points_jax.io.files import format_examples
from points_jax.serialization.records import StoredAs


@dataclasses.dataclass(frozen=True)
class ColumnSelection:
    """The options of `fuse_tables` that select columns.

    Attributes:
      columns: the only columns to use, besides `label`. None allows all.
      drop: the columns to exclude from the fusion, the outputs and the model.
      label: the column to evaluate the fusion on. None inherits it, and "" is no column.
      label_kind: the user's kind for `label`. None detects it.
    """

    columns: Annotated[list[str] | None, StoredAs("columns")] = None
    drop: Annotated[list[str], StoredAs("drop")] = dataclasses.field(default_factory=list)
    label: Annotated[str | None, StoredAs("label")] = None
    label_kind: Annotated[str | None, StoredAs("label_kind")] = None

    def apply_overrides(self, requested: Self, include: Sequence[str], kinds: Mapping[str, str]) -> Self:
        """Combines this selection, a previous model's, with the options of a new fit.

        Args:
          requested: its `drop` adds to this one's, and its `columns` and `label` replace this one's.
          include: columns to fuse, whichever option of this selection excluded them.
          kinds: the user's kinds, by column name.
        """
        columns = self.columns if requested.columns is None else requested.columns
        restored = {*include, *(requested.columns or ())}
        label = requested.label
        if label is None and self.label not in (*include, *requested.drop):
            label = self.label
        inherited_kind = self.label_kind if label == self.label else None
        return type(self)(
            columns=None if columns is None else sorted({*columns, *include}),
            drop=sorted(set(self.drop).difference(restored).union(requested.drop)),
            label=label or None,
            label_kind=kinds.get(label, inherited_kind) if label else None,
        )

    def select_names(self, names: Sequence[str]) -> list[str]:
        """Returns the selected `names`, in their order. Raises InputError if there is none."""
        selected = {*(names if self.columns is None else self.columns), self.label}.difference(self.drop)
        if selected.isdisjoint(names):
            raise InputError("No attribute column is left to fuse. Select more columns, or drop fewer.")
        return [name for name in names if name in selected]


def validate_option_names(names: Sequence[str], **options: Iterable[str]) -> None:
    """Raises InputError if one of `options` names a column that is not in `names`."""
    for option, option_names in options.items():
        for name in option_names:
            if name not in names:
                raise InputError(
                    f"{format_option(option)} names {name!r}, which is not an attribute column. "
                    f"The table has {format_examples(difflib.get_close_matches(name, names) or names, 10)}."
                )


def reject_unnamed_columns(names: Sequence[str], known_names: Collection[str | None]) -> None:
    """Raises InputError for `names` outside `known_names`, in a refit of a model that has no selection."""
    if new_names := [name for name in names if name not in known_names]:
        raise InputError(
            f"The previous model lacks the columns {format_examples(new_names, 20)}, and its format does not "
            f"record whether they were dropped. Name each in {format_option('drop')} to exclude it, or in "
            f"{format_option('include')} to use it. Later refits inherit the choice."
        )
