"""Detects each column's kind, and fits its encoder."""

import collections
import re
from collections.abc import Iterable, Mapping

import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.tables.encoders import categorical, date, number, tags, text, vector
from points_jax.tables.encoders.base import ColumnEncoder, ColumnProfile, FitOptions, PassthroughEncoder

# A column gets the first type that can encode it. The last can encode any.
ENCODER_TYPES: list[type[ColumnEncoder]] = [
    vector.VectorEncoder,
    tags.TagsEncoder,
    PassthroughEncoder,
    categorical.OrdinalEncoder,
    categorical.BooleanEncoder,
    date.DateEncoder,
    number.NumberEncoder,
    text.TextEncoder,
    categorical.NominalEncoder,
]
_MIN_VECTOR_LENGTH = 8
_MAX_VECTOR_SCALE_RATIO = 30  # numbered columns whose scales differ by more cannot have one unit


def get_encoder_type(column_name: str, kind: str) -> type[ColumnEncoder]:
    """Returns the encoder class for a user's `kind`, such as "count" or "date:%d/%m/%Y".

    Raises:
      InputError: `kind` is unknown. The message names `column_name`.
    """
    kind_name, _, argument = kind.partition(":")
    for encoder_type in ENCODER_TYPES:
        if (f"{kind_name}:" if argument else kind_name) in encoder_type.NAMES:
            return encoder_type
    names = sorted(name for encoder_type in ENCODER_TYPES for name in encoder_type.NAMES if ":" not in name)
    raise InputError(f"Column {column_name!r} cannot be of kind {kind!r}. The kinds are {', '.join(names)}.")


def fit_encoder(
    cells: pd.Series,
    kind: str | None = None,
    *,
    decimal: str = ".",
    in_vector: bool = False,
    previous: ColumnEncoder | None = None,
) -> ColumnEncoder:
    """Fits one column's encoder.

    Args:
      cells: the raw column, with its name.
      kind: the user's kind. None uses the kind of `previous`, or else detects it.
      decimal: the decimal mark of numbers given as text.
      in_vector: whether the column is one of a run of numbered columns, which are not log-transformed.
      previous: in a refit, the column's previous encoder. It is ignored if `kind` differs from its kind.

    Returns:
      The encoder, with its scaling fitted but not its calibration.

    Raises:
      InputError: the cells are invalid for the kind.
    """
    name, profile = str(cells.name), ColumnProfile(cells.dropna())
    if previous and not _is_reusable(previous, kind):
        previous = None
    if previous:
        encoder_type, kind = type(previous), kind or previous.requested_kind
    elif kind is None:
        encoder_type = next(candidate for candidate in ENCODER_TYPES if candidate.can_encode(profile))
    else:
        encoder_type = get_encoder_type(name, kind)
    if profile.cell_type == "nested" and not encoder_type.ACCEPTS_NESTED:
        raise InputError(
            f"Column {name!r} holds lists or structs, so its kind cannot be {kind or encoder_type.KIND}. "
            "Use tags, vector, text or keep."
        )
    kind, _, argument = (kind or "").partition(":")
    options = FitOptions(kind, argument, decimal=decimal, in_vector=in_vector, previous=previous)
    encoder = (PassthroughEncoder if profile.observed.empty else encoder_type).fit(cells, options)
    if encoder is None:
        expected = kind or (encoder_type.KIND if previous else "parsable value")
        raise InputError(
            f"Column {name!r} holds no {expected}: it begins with {str(profile.observed.iloc[0])[:60]!r}. "
            f"Choose another kind with {format_option('kinds')}, or exclude it with {format_option('drop')}."
        )
    encoder.fit_scaling(cells)
    return encoder


def _is_reusable(previous: ColumnEncoder, kind: str | None) -> bool:
    """Returns False if the column was empty in the previous fit, or if `kind` names another kind."""
    if kind is None:
        return not (isinstance(previous, PassthroughEncoder) and previous.is_empty)
    kind = kind.partition(":")[0]
    if isinstance(previous, number.NumberEncoder):
        return kind == ("count" if previous.is_integer else "number")
    return kind in previous.NAMES


def fit_encoders(
    table: pd.DataFrame,
    kinds: Mapping[str, str],
    *,
    decimal: str = ".",
    previous: Iterable[ColumnEncoder] = (),
) -> list[ColumnEncoder]:
    """Applies `fit_encoder` to every column. A run of numbered float columns gets one shared scale.

    Args:
      table: the raw columns.
      kinds: the user's kinds, by column name.
      decimal: the decimal mark of numbers given as text.
      previous: in a refit, the previous encoders, which are matched by name.

    Returns:
      One encoder for each column of `table`, in order.
    """
    runs = _find_numbered_runs(name for name, dtype in table.dtypes.items() if dtype.kind == "f")
    run_members = {name for run in runs for name in run}
    by_name = {encoder.name: encoder for encoder in previous}
    encoders = {}
    for name, cells in table.items():
        encoders[name] = fit_encoder(
            cells, kinds.get(name), decimal=decimal, in_vector=name in run_members, previous=by_name.get(name)
        )
    for run in runs:
        _share_scale([encoders[name] for name in run])
    return list(encoders.values())


def _find_numbered_runs(names: Iterable[str]) -> list[list[str]]:
    """Groups names that differ only in a final number, such as topic_0 to topic_127."""
    runs = collections.defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(.*?)\d+", name):
            runs[match[1]].append(name)
    return [run for run in runs.values() if len(run) >= _MIN_VECTOR_LENGTH]


def _share_scale(run: list[ColumnEncoder]) -> None:
    """Gives the real-valued encoders in `run` their root-mean-square scale, if their scales are similar."""
    encoders = [item for item in run if isinstance(item, number.NumberEncoder) and not item.is_integer]
    scales = pd.Series([encoder.scale for encoder in encoders], dtype=float)
    if scales.max() <= _MAX_VECTOR_SCALE_RATIO * scales.min():
        shared_scale = float((scales**2).mean() ** 0.5)
        for encoder in encoders:
            encoder.scale = shared_scale
