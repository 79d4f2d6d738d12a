"""The colorings of the map: a column's values, the doubt in its imputed cells, and its held-out errors."""

import json

import numpy as np
import pandas as pd

from points_jax.io.cells import format_column
from points_jax.report.charts import format_values, round_values
from points_jax.report.columns import MAX_PLOTTED_COLUMNS
from points_jax.report.markup import Markup, make_tag, truncate_text
from points_jax.stats import pca
from points_jax.tables.decisions.expected_errors import format_difference
from points_jax.tables.encoders.base import ColumnEncoder, ImputableEncoder, Predictions
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.result import TableResult

# The color and label of each group, and the group of each plotted node as one digit.
type _Coloring = tuple[list[tuple[str, str]], str]

_TAB10 = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#bcbd22", "#17becf")
_VIRIDIS = ("#440154", "#3b528b", "#21918c", "#5ec962", "#e8d121")
_OTHER_COLOR = "#9aa3b04d"
_BIN_QUANTILES = np.arange(1, len(_VIRIDIS)) / len(_VIRIDIS)
_ERROR_COLORS = ("#2c7bb6", "#92c5de", "#fdae61", "#b2182b")  # from the smallest error to the largest
_DOUBT_EDGES, _DOUBT_LABELS = (0.05, 0.2, 0.5), ("under 5%", "5 to 20%", "20 to 50%", "over 50%")
_MAX_DIAGNOSED_COLUMNS = 20


def render_color_menu(result: TableResult, node_indices: np.ndarray) -> Markup:
    """Renders a menu, hidden until the script runs, whose options carry their coloring as JSON."""
    diagnosed, columns = (
        result.schema.imputable[:_MAX_DIAGNOSED_COLUMNS],
        list(result.schema)[:MAX_PLOTTED_COLUMNS],
    )
    colorings = {
        "doubt in": {e.name: _color_by_doubt(result, e, span, node_indices) for e, span in diagnosed},
        "held-out error in": {
            e.name: _color_by_error(result, e, span, node_indices) for e, span in diagnosed
        },
        "value of": {e.name: _color_by_column(result, e, span, node_indices) for e, span in columns},
    }
    options = [make_tag("option", "given or filled", data_coloring='[[], ""]')]
    for prefix, by_name in colorings.items():
        options += [
            make_tag("option", f"{prefix} {truncate_text(name)}", data_coloring=json.dumps(coloring))
            for name, coloring in by_name.items()
            if coloring
        ]
    menu = make_tag("select", *options, id="color", autocomplete="off")
    return make_tag("label", "Color by ", menu, class_="needs-script", hidden="")


def _color_by_doubt(
    result: TableResult, encoder: ImputableEncoder, span: slice, indices: np.ndarray
) -> _Coloring | None:
    """Colors the imputed cells by their probability of being wrong, or else by their expected error."""
    imputed_mask = ~result.arrays.observed[indices, span.start]
    predictions = result.arrays.get_predictions(encoder, span).select_rows(indices)
    if isinstance(encoder, CategoricalEncoder):
        groups = np.searchsorted(_DOUBT_EDGES, 1 - encoder.predict_top_class(predictions)[1])
        return _color_by_level(groups, [f"{x} chance wrong" for x in _DOUBT_LABELS], imputed_mask, "given")
    errors = result.arrays.expected_error[indices] / np.maximum((~result.arrays.observed[indices]).sum(1), 1)
    return _color_by_quartile(errors, imputed_mask, "doubt", "given")


def _color_by_error(
    result: TableResult, encoder: ImputableEncoder, span: slice, indices: np.ndarray
) -> _Coloring | None:
    """Colors the observed cells by the error of their held-out predictions."""
    arrays, representatives = result.arrays, result.arrays.representatives[indices]
    errors = np.square(arrays.held_out[representatives, span] - arrays.attributes[indices, span]).sum(1)
    observed_mask = arrays.observed[indices, span.start] & ~np.isnan(errors)
    if not observed_mask.any() or not isinstance(encoder, CategoricalEncoder | ContinuousEncoder):
        return _color_by_quartile(errors, observed_mask, "error", "filled")
    predictions = arrays.get_held_out_predictions(encoder, span, representatives[observed_mask])
    cells = result.cells[encoder.name].iloc[np.searchsorted(result.node_indices, indices[observed_mask])]
    if isinstance(encoder, CategoricalEncoder):
        errors[observed_mask] = encoder.predict_top_class(predictions)[0] != encoder.to_codes(cells)
        return _color_by_level(errors > 0, ["predicted right", "predicted wrong"], observed_mask, "filled")
    errors[observed_mask] = np.abs(encoder.predict_values(predictions) - encoder.to_floats(cells))
    edges = np.unique(np.quantile(errors[observed_mask], (0.25, 0.5, 0.75)))
    labels = [f"off by up to {format_difference(encoder, edge)}" for edge in edges]
    return _color_by_level(np.searchsorted(edges, errors), [*labels, "off by more"], observed_mask, "filled")


def _color_by_quartile(values: np.ndarray, mask: np.ndarray, noun: str, other_label: str) -> _Coloring | None:
    """Colors the nodes in `mask` by quartile of their `values`, which `noun` names."""
    if not (mask := mask & ~np.isnan(values)).any():
        return None
    groups = np.searchsorted(np.quantile(values[mask], (0.25, 0.5, 0.75)), values)
    return _color_by_level(
        groups, [f"{x} {noun}" for x in ("least", "less", "more", "most")], mask, other_label
    )


def _color_by_level(
    groups: np.ndarray, labels: list[str], mask: np.ndarray, other_label: str
) -> _Coloring | None:
    """Colors the nodes in `mask` by their ascending `groups`, and the others gray."""
    colors = [
        _ERROR_COLORS[int(index)] for index in np.linspace(0, len(_ERROR_COLORS) - 1, len(labels)).round()
    ]
    legend = [*zip(colors, labels, strict=True), (_OTHER_COLOR, other_label)]
    return _encode_coloring(legend, np.where(mask, groups, len(labels)))


def _color_by_column(
    result: TableResult, encoder: ColumnEncoder, span: slice, indices: np.ndarray
) -> _Coloring | None:
    """Colors the nodes at the sorted `indices` by observed or imputed value. None if all get one color."""
    row_indices = np.flatnonzero(np.isin(result.node_indices, indices, kind="table"))
    cells = result.cells[encoder.name].iloc[row_indices]
    cells = cells.set_axis(np.searchsorted(indices, result.node_indices[row_indices])).dropna()
    if not encoder.width:
        return _color_by_class(format_column(cells).reindex(range(len(indices))), "other, or missing")
    features = encoder.unscale_features(result.arrays.attributes[indices, span])
    if not isinstance(encoder, ImputableEncoder):
        return _color_by_principal_component(features)
    familiarity = np.nan_to_num(result.arrays.get_familiarity(span)[indices], nan=1)
    top_classes = result.arrays.get_held_out_predictions(encoder, span, indices).top_classes
    predictions = Predictions(features, familiarity, top_classes)
    if isinstance(encoder, ContinuousEncoder):
        values = encoder.predict_values(predictions)
        values[cells.index] = encoder.to_floats(cells)
        return _color_by_quantile(encoder, values)
    if isinstance(encoder, CategoricalEncoder):
        codes = encoder.predict_top_class(predictions)[0]
        codes[cells.index] = encoder.to_codes(cells)
        return _color_by_class(format_column(encoder.from_codes(codes)).where(codes >= 0))
    if isinstance(encoder, TagsEncoder):
        # Color by the most probable tag. Among observed tags, the rarest wins the tie.
        tag_indices = (features - 1e-3 * np.array(encoder.center)).argmax(1)
        return _color_by_class(pd.Series(encoder.levels).iloc[tag_indices])
    return _color_by_principal_component(features)


def _color_by_class(values: pd.Series, other_label: str = "other") -> _Coloring | None:
    """Colors the most frequent repeated values, and gives all others one gray."""
    counts = values.value_counts()
    top_classes = counts.index[counts > 1][: len(_TAB10)]
    groups = top_classes.get_indexer(values)
    legend = [*zip(_TAB10, (truncate_text(value, 40) for value in top_classes), strict=False)]
    legend += [(_OTHER_COLOR, other_label)] * bool((groups < 0).any())
    return _encode_coloring(legend, np.where(groups < 0, len(top_classes), groups))


def _color_by_quantile(encoder: ContinuousEncoder, values: np.ndarray) -> _Coloring | None:
    """Colors numbers or dates by quintile, with rounded bin edges."""
    if np.isnan(values).all():
        return None
    edges = np.nanquantile(values, _BIN_QUANTILES, method="lower")
    bin_widths = np.diff(np.unique([*edges, np.nanmax(values)]))
    edges = round_values(encoder, edges, bin_widths.min() / 2) if len(bin_widths) else edges[:1]
    edge_labels = format_values(encoder, edges)
    labels = [*(f"up to {label}" for label in edge_labels), f"over {edge_labels[-1]}"]
    colors = [_VIRIDIS[int(index)] for index in np.linspace(0, len(_VIRIDIS) - 1, len(labels)).round()]
    return _encode_coloring([*zip(colors, labels, strict=True)], np.searchsorted(edges, values))


def _color_by_principal_component(features: np.ndarray) -> _Coloring | None:
    """Colors vectors or text topics by quintile of their first principal component."""
    centered = features - features.mean(0)
    scores = centered @ pca.fit_pca(centered, 1).axes[:, 0]
    legend = [
        *zip(
            _VIRIDIS,
            ("one end of the main variation", "near it", "middle", "near the other", "the other end"),
            strict=True,
        )
    ]
    return _encode_coloring(legend, np.searchsorted(np.quantile(scores, _BIN_QUANTILES), scores))


def _encode_coloring(legend: list[tuple[str, str]], groups: np.ndarray) -> _Coloring | None:
    """Packs `groups` into a string of digits, or returns None if they are all equal."""
    return (legend, "".join(map(str, groups.tolist()))) if np.ptp(groups) else None
