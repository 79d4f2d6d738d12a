"""The flags for acceptance and estimates: their validation, and their outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.io.cells import format_column
from points_jax.io.files import format_examples
from points_jax.tables import TableResult
from points_jax.tables.decisions.common import get_encoder, validate_probability
from points_jax.tables.decisions.estimation import ESTIMATE_FIELDS, EstimableEncoder, has_classes
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import DiscreteEncoder

_MAX_SUMMARY_LINES = 15


def validate_flags(values: Mapping[str, Any]) -> None:
    """Raises InputError for flags that need another one, or whose `values` are invalid."""
    if values["precision"] is not None:
        validate_probability(values["precision"], "precision")
    elif values["review"] or values["within"]:
        raise InputError("--review and --within need a required precision, such as --precision 0.95.")
    if values.get("by") is not None and not values["estimates"]:
        raise InputError("--by groups the estimates, so give --estimates FILE too.")
    _parse_tolerances(values["within"])


def apply_precision(result: TableResult, values: Mapping[str, Any]) -> TableResult:
    """Marks the accepted cells of the classes and tags, and of the columns that have a tolerance."""
    if values["precision"] is None:
        return result
    tolerances = _parse_tolerances(values["within"])
    names = [encoder.name for encoder, _ in result.schema.imputable if isinstance(encoder, DiscreteEncoder)]
    acceptances = [
        result.compute_acceptance(name, values["precision"], tolerance=tolerances.get(name))
        for name in dict.fromkeys([*names, *tolerances])
    ]
    if not acceptances:
        raise InputError(
            "--precision found no category, boolean or tags. For a number or a date, give the largest error "
            "that counts as right, as in --within price=5."
        )
    return result.mark_accepted(*acceptances)


def build_estimate_table(result: TableResult, by: str | None) -> pd.DataFrame:
    """Estimates every column that has a mean or shares.

    Returns:
      By `column`: `group` if there are groups, the class or tag as `value`, the estimate with its bounds, and
      a `note` where there is none.
    """
    if by is not None:
        get_encoder(result.schema, by)
    frames = []
    for encoder, _ in result.schema.imputable:
        if not isinstance(encoder, EstimableEncoder) or encoder.name == by:
            continue
        try:
            frame = result.estimate_mean(encoder.name, by)
        except InputError as error:
            frames.append(pd.DataFrame({"column": [encoder.name], "note": str(error)}))
            continue
        for level, name in enumerate(["group"] * (by is not None) + ["value"] * has_classes(encoder)):
            frame[name] = format_column(frame.index.get_level_values(level).to_series()).array
        notes = np.where(frame["estimate"].isna(), "The group has too few known rows.", "")
        frames.append(frame.assign(column=encoder.name, note=notes).reset_index(drop=True))
    if not frames:
        raise InputError("--estimates found no number, boolean, category or tags to estimate.")
    text_names = ["column", *["group"] * (by is not None), "value"]
    table = pd.concat(frames).reindex(columns=[*text_names, *ESTIMATE_FIELDS, "note"])
    return table.astype(dict.fromkeys([*text_names, "note"], str)).set_index("column")


def format_decisions(result: TableResult, estimates: pd.DataFrame | None) -> str:
    """Formats the paragraph that follows the summary, or "" if neither feature was requested."""
    lines = [str(acceptance) for acceptance in result.acceptances[:_MAX_SUMMARY_LINES]]
    if others := result.acceptances[_MAX_SUMMARY_LINES:]:
        count = sum(acceptance.accepted_count for acceptance in others)
        lines.append(f"{len(others):,} more columns: {count:,} cells accepted.")
    tested_names = {acceptance.column for acceptance in result.acceptances}
    untested_names = [
        e.name
        for e, _ in result.schema.imputable
        if isinstance(e, ContinuousEncoder) and e.name not in tested_names
    ]
    if tested_names and untested_names:
        lines.append(f"Not tested, without a tolerance in --within: {format_examples(untested_names)}.")
    if estimates is not None and len(names := estimates.index[estimates["estimate"].isna()].unique()):
        lines.append(f"Some estimates are empty for {format_examples(names)}; their `note` says why.")
    return "\n\n" + "\n".join(lines) if lines else ""


def _parse_tolerances(pairs: list[str]) -> dict[str, float]:
    """Parses the NAME=X items of --within."""
    try:
        return {name: float(value) for name, value in (pair.rsplit("=", 1) for pair in pairs)}
    except ValueError:
        raise InputError(
            f"--within takes a column and a number, as in --within price=5, not {format_examples(pairs)}."
        ) from None
