"""A column's plots: its held-out predictions, and its learning curve."""

import collections

import numpy as np
import pandas as pd

from points_jax.report.charts import Axis, Chart, compute_ticks
from points_jax.report.markup import Markup, join_markup, make_list, make_tag, shorten_text
from points_jax.stats import pca
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.evaluation.learning_curve import LearningCurve
from points_jax.tables.result import TableResult

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _MAX_SCATTER_POINTS = 10, 3_000, 300
_MAX_CONFUSION_PAIRS = 5
_BIN_COUNT, _MIN_BIN_SIZE = 5, 10
_MIN_SCORE_RANGE = 0.2  # of a learning curve's y axis, so that noise does not look like a slope
_TRENDS = {True: "would help", False: "would add little", None: "may help, but the gain could be chance"}


def plot_predictions(result: TableResult, encoder: ImputableEncoder, span: slice) -> list[Markup]:
    """Plots the out-of-fold predictions for a sample of the column's observed values."""
    embedded_mask = result.is_out_of_sample or result.model.row_indices[result.node_indices] >= 0
    row_indices = np.flatnonzero(result.arrays.observed[result.node_indices, span.start] & embedded_mask)
    row_indices = np.random.default_rng(0).permutation(row_indices)[:_MAX_SAMPLE_ROWS]
    representatives = result.arrays.representatives[result.node_indices[row_indices]]
    predictions = result.arrays.get_held_out_predictions(encoder, span, representatives)
    if len(row_indices) < _MIN_SAMPLE_ROWS or np.isnan(predictions.features).any():
        return []
    cells = result.cells[encoder.name].iloc[row_indices]
    if isinstance(encoder, BooleanEncoder):
        probabilities = encoder.predict_output_probability(predictions)
        return [_plot_reliability(probabilities, encoder.to_codes(cells) == 1, "fraction true")]
    if isinstance(encoder, CategoricalEncoder):
        true_codes = encoder.to_codes(cells)
        predicted_codes, probabilities = encoder.predict_top_class(predictions)
        reliability = _plot_reliability(probabilities, true_codes == predicted_codes, "fraction right")
        return [_plot_confusions(encoder.classes, true_codes, predicted_codes), reliability]
    if isinstance(encoder, TagsEncoder):
        codes, probabilities = encoder.predict_candidates(predictions)
        rows, ranks = np.nonzero(codes >= 0)
        has_tag = encoder.encode_sparse(cells)[rows, codes[rows, ranks]]
        return [_plot_reliability(probabilities[rows, ranks], has_tag, "fraction with the tag")]
    return [_plot_scatter(encoder, cells, predictions)]


def _plot_scatter(encoder: ImputableEncoder, cells: pd.Series, predictions: Predictions) -> Markup:
    """Plots observed against predicted values. Vectors are projected on their first principal component."""
    observed, predicted = encoder.encode(cells), predictions.features
    caption = "Held-out predictions. Perfect ones would lie on the diagonal."
    if not isinstance(encoder, ContinuousEncoder):
        observed, predicted = encoder.scale_features(observed), encoder.scale_features(predicted)
        component = pca.fit_pca(observed, 1).axes
        observed, predicted = observed @ component, predicted @ component
        caption += " The axes show the direction in which the vectors differ most."
    low, high = np.quantile(observed, (0.005, 0.995))
    margin = 0.06 * (high - low) or encoder.scale
    ticks = compute_ticks(encoder, low, high) if isinstance(encoder, ContinuousEncoder) else []
    chart = Chart(*(Axis(title, low - margin, high + margin, ticks) for title in ("predicted", "given")))
    if isinstance(encoder, ContinuousEncoder) and encoder.log_shift is not None:
        values = encoder.to_floats(cells)
        if (mask := values > 0).any():
            ratios = np.abs(encoder.predict_values(predictions)[mask] / values[mask] - 1)
            caption += f" Errors grow with the value: half exceed {np.median(ratios):.0%} of it."
    xs, ys = predicted[:_MAX_SCATTER_POINTS, 0], observed[:_MAX_SCATTER_POINTS, 0]
    points = chart.draw_points(xs, ys, "points")
    svg = chart.render_svg("Given against predicted values", chart.draw_diagonal(), points)
    return _render_figure("scatter", svg, caption)


def _plot_confusions(classes: list[object], true_codes: np.ndarray, predicted_codes: np.ndarray) -> Markup:
    """Lists the largest off-diagonal entries of the confusion matrix."""
    error_mask = (true_codes != predicted_codes) & (true_codes >= 0)
    pairs = zip(true_codes[error_mask].tolist(), predicted_codes[error_mask].tolist(), strict=True)
    items = []
    for codes, count in collections.Counter(pairs).most_common(_MAX_CONFUSION_PAIRS):
        class_size = int((true_codes == codes[0]).sum())
        true_name, predicted_name = (make_tag("b", shorten_text(classes[code], 40)) for code in codes)
        counts, bar = make_tag("small", f"{count:,} of {class_size:,}"), _render_bar(count / class_size)
        items.append(join_markup(counts, true_name, " predicted as ", predicted_name, bar))
    caption = "The most frequent mistakes" if items else "No mistake"
    caption += f" in {len(true_codes):,} held-out values."
    return _render_figure("confusions", make_list("ol", items), caption)


def _plot_reliability(probabilities: np.ndarray, outcomes: np.ndarray, y_title: str) -> Markup:
    """Plots the mean of boolean `outcomes` against the mean of `probabilities`, in equal-width bins."""
    bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    counts = np.bincount(bins)
    bin_mask = counts >= min(_MIN_BIN_SIZE, counts.max())
    xs = np.bincount(bins, probabilities)[bin_mask] / counts[bin_mask]
    ys = np.bincount(bins, outcomes)[bin_mask] / counts[bin_mask]
    ticks = [(0, "0"), (0.25, ""), (0.5, "50%"), (0.75, ""), (1, "100%")]
    chart = Chart(*(Axis(title, -0.08, 1.14, ticks) for title in ("stated probability", y_title)))
    elements = chart.draw_diagonal(), chart.draw_line(xs, ys), chart.draw_points(xs, ys)
    labels = [
        chart.draw_label(x, y, f"{count:,}") for x, y, count in zip(xs, ys, counts[bin_mask], strict=True)
    ]
    svg = chart.render_svg("Reliability curve", *elements, *labels)
    caption = "On the diagonal, a stated probability is accurate. Each point counts its held-out values."
    return _render_figure("reliability", svg, caption)


def plot_learning_curve(curve: LearningCurve, metric: str) -> Markup:
    """Plots the score by the number of training rows. Only differences are comparable with the column's."""
    xs, ys = np.log2(curve.row_counts), curve.scores
    x_margin, y_center = np.ptp(xs) / 6, (min(ys) + max(ys)) / 2
    y_radius = 0.75 * max(max(ys) - min(ys), _MIN_SCORE_RANGE)
    ticks = [(x, f"{row_count:,}") for x, row_count in zip(xs, curve.row_counts, strict=True)]
    x_axis = Axis("given values", xs[0] - x_margin, xs[-1] + x_margin, ticks)
    chart = Chart(x_axis, Axis(metric, y_center - y_radius, y_center + y_radius, []))
    texts = [*(f"{y - ys[-1]:+z.2f}" for y in ys[:-1]), "now"]
    labels = [chart.draw_label(x, y, text) for x, y, text in zip(xs, ys, texts, strict=True)]
    svg = chart.render_svg("Learning curve", chart.draw_line(xs, ys), chart.draw_points(xs, ys), *labels)
    trend = make_tag("b", f"More labels {_TRENDS[curve.is_improving]}.")
    return _render_figure("learning", svg, trend, " The points show how fewer would change the score.")


def _render_bar(fraction: float) -> Markup:
    """Renders a horizontal bar that is filled to `fraction`."""
    return make_tag("span", make_tag("span", style=f"width:{100 * fraction:.0f}%"), class_="bar")


def _render_figure(style: str, plot: Markup, *caption: str) -> Markup:
    """Renders `plot` above its `caption`, with the CSS class `style`."""
    return make_tag("figure", plot, make_tag("figcaption", *caption), class_=style)
