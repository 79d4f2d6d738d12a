"""Plain-text formats that the summary, the report and the demo share."""

import math

import pandas as pd


def format_number(value: float, decimals: int = 2) -> str:
    """Formats `value` with `decimals` digits after the point, and NaN as a dash."""
    return "–" if pd.isna(value) else f"{value:z.{decimals}f}"


def format_value_counts(values: pd.Series) -> str:
    """Formats each distinct value with its count, most frequent first: "3 number, 1 date"."""
    return ", ".join(f"{count:,} {value}" for value, count in values.value_counts().items())


def format_text_table(rows: list[list[str]], left_aligned_count: int) -> list[str]:
    """Formats one line per row, with all but the first `left_aligned_count` columns right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{'<' if index < left_aligned_count else '>'}{width}" for index, width in enumerate(widths)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in rows]


def format_interval(estimate: float, low: float, high: float) -> tuple[str, ...]:
    """Formats the three numbers with the decimals that give the interval's width two significant digits.

    >>> format_interval(1234.567, 1200.04, 1290.9), format_interval(0.5, 0.46, 0.53)
    (('1,235', '1,200', '1,291'), ('0.500', '0.460', '0.530'))
    """
    width = high - low or abs(estimate) / 10
    decimals = max(0, 1 - math.floor(math.log10(width))) if 0 < width < math.inf else 0
    return tuple(f"{value:z,.{decimals}f}" for value in (estimate, low, high))
