"""Small SVG charts and their axis ticks. Each series is one path, so hundreds of charts render quickly."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from points_jax.report.markup import Markup, make_tag, truncate_text
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.date import DateEncoder
from points_jax.tables.encoders.date_formats import SECONDS_PER_DAY

type Values = Sequence[float] | np.ndarray
type Tick = tuple[float, str]  # a coordinate and its label

# In pixels.
_WIDTH, _HEIGHT = 280, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 270, 8, 172
_X_LABEL_Y, _Y_TITLE_X, _CHARACTER_WIDTH = _BOTTOM + 15, 15, 6.5
_FRAME_PATH = f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}V{_TOP}z"

_TICK_FRACTIONS, _MAX_TICK_COUNT, _MAX_DATE_LENGTH = (0.15, 0.5, 0.85), 5, 16
# A tick label has room for the date or the time, but not both.
_TIME_PATTERN, _DATE_PATTERN = r"[ T]\d\d?:\d\d.*", r".*[ T](?=\d\d?:\d\d)"


class Axis(NamedTuple):
    """A linear axis from `low` to `high`."""

    title: str
    low: float
    high: float
    ticks: Sequence[Tick]

    def to_pixels(self, values: Values, start: int, end: int) -> list[int]:
        """Maps `values` to the pixel range from `start` to `end`, clipping those outside the axis."""
        return np.interp(values, (self.low, self.high), (start, end)).round().astype(int).tolist()

    def layout_ticks(self, start: int, end: int) -> dict[int, str]:
        """Returns the tick labels by pixel. If labels would overlap, every second one is empty."""
        pixels = self.to_pixels([value for value, _ in self.ticks], start, end)
        labels = [label for _, label in self.ticks]
        min_spacing = _CHARACTER_WIDTH * np.array([len(a + b) / 2 + 1 for a, b in itertools.pairwise(labels)])
        stride = 2 if (np.abs(np.diff(pixels)) < min_spacing).any() else 1
        return {pixel: "" if index % stride else labels[index] for index, pixel in enumerate(pixels)}


class Chart(NamedTuple):
    """Two axes. The `draw_*` methods take data coordinates and return SVG elements."""

    x: Axis
    y: Axis

    def draw_points(self, xs: Values, ys: Values, style: str = "markers") -> Markup:
        return make_tag("path", d="".join(f"M{x} {y}h0" for x, y in self._to_pixels(xs, ys)), class_=style)

    def draw_line(self, xs: Values, ys: Values, style: str = "trend") -> Markup:
        vertices = " ".join(f"{x} {y}" for x, y in self._to_pixels(xs, ys))
        return make_tag("path", d=f"M{vertices}", class_=style)

    def draw_diagonal(self) -> Markup:
        return self.draw_line((self.x.low, self.x.high), (self.x.low, self.x.high), "diagonal")

    def draw_label(self, x: float, y: float, text: str) -> Markup:
        ((pixel_x, pixel_y),) = self._to_pixels([x], [y])
        return make_tag("text", text, x=pixel_x, y=pixel_y - 10, class_="value")

    def render_svg(self, description: str, *elements: Markup) -> Markup:
        """Renders the axes and `elements`. The y labels are rotated, so their length needs no margin."""
        x_ticks, y_ticks = self.x.layout_ticks(_LEFT, _RIGHT), self.y.layout_ticks(_BOTTOM, _TOP)
        lines = [*(f"M{x} {_TOP}V{_BOTTOM}" for x in x_ticks), *(f"M{_LEFT} {y}H{_RIGHT}" for y in y_ticks)]
        grid = make_tag("path", d=_FRAME_PATH + "".join(lines), class_="grid")
        x_labels = [make_tag("text", label, x=x, y=_X_LABEL_Y) for x, label in x_ticks.items() if label]
        y_labels = [make_tag("text", label, x=-y, y=_LEFT - 7) for y, label in y_ticks.items() if label]
        y_title = make_tag("text", self.y.title, x=-(_TOP + _BOTTOM) // 2, y=_Y_TITLE_X, class_="title")
        x_title = make_tag("text", self.x.title, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 5, class_="title")
        y_axis = make_tag("g", *y_labels, y_title, transform="rotate(-90)")
        attributes = {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria_label": description}
        return make_tag("svg", grid, *x_labels, x_title, y_axis, *elements, **attributes, class_="chart")

    def _to_pixels(self, xs: Values, ys: Values) -> Iterable[tuple[int, int]]:
        return zip(self.x.to_pixels(xs, _LEFT, _RIGHT), self.y.to_pixels(ys, _BOTTOM, _TOP), strict=True)


def compute_ticks(encoder: ContinuousEncoder, low: float, high: float) -> list[Tick]:
    """Computes ticks at round values between the encoded values `low` and `high`."""
    values = np.interp(_TICK_FRACTIONS, (0, 1), (low, high))
    if encoder.log_shift is not None:  # the column is log-transformed
        values = np.maximum(np.exp(values) - encoder.log_shift, 0)
        values = round_values(encoder, values, values)
    elif isinstance(encoder, DateEncoder) or low == high:
        values = round_values(encoder, values, high - low)
    else:
        steps = 10 ** np.floor(np.log10((high - low) / _MAX_TICK_COUNT)) * np.array([1, 2, 5, 10])
        step = max(steps[steps >= (high - low) / _MAX_TICK_COUNT][0], encoder.step)
        values = step * np.arange(np.ceil(low / step), np.floor(high / step) + 1)
    coordinates = values if encoder.log_shift is None else np.log(values + encoder.log_shift)
    return list(zip(coordinates.tolist(), format_values(encoder, values), strict=True))


def round_values(encoder: ContinuousEncoder, values: np.ndarray, scales: np.ndarray | float) -> np.ndarray:
    """Rounds `values` to the power of ten below `scales`, or the column's resolution, and deduplicates."""
    steps = np.maximum(10 ** np.floor(np.log10(np.maximum(scales, 1e-300))), encoder.step)
    if isinstance(encoder, DateEncoder):
        subday_steps = np.maximum(encoder.step, np.minimum(steps, 1))
        steps = np.where(steps > SECONDS_PER_DAY, SECONDS_PER_DAY, subday_steps)
    return np.unique((values / steps).round() * steps)


def format_values(encoder: ContinuousEncoder, values: np.ndarray) -> list[str]:
    """Formats numbers or dates as short labels. A column that spans at most four days shows times."""
    if isinstance(encoder, DateEncoder):
        shows_dates = encoder.step >= SECONDS_PER_DAY or encoder.high - encoder.low > 4 * SECONDS_PER_DAY
        omitted = _TIME_PATTERN if shows_dates else _DATE_PATTERN
        labels = (re.sub(omitted, "", str(date)) for date in encoder.from_floats(values))
        return [truncate_text(label, _MAX_DATE_LENGTH) for label in labels]
    return [f"{value:z{',' * bool(abs(value) >= 1e4)}.10g}" for value in values]
