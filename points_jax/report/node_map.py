"""A t-SNE plot of the nodes as SVG. A script colors it and selects nodes, but is not required."""

import numpy as np

from points_jax.io.cells import format_cell
from points_jax.report.colorings import render_color_menu
from points_jax.report.map_script import SCRIPT
from points_jax.report.markup import Markup, make_list, make_tag
from points_jax.stats import pca
from points_jax.stats.knn_regression import build_neighbor_matrix
from points_jax.tables.result import TableResult
from points_jax.tables.review.suspects import SUSPECT_THRESHOLD

_MAX_PLOTTED_NODES, _MAX_MARKED_SUSPECTS = 10_000, 1_000
_MAX_LANDMARK_COUNT, _LANDMARK_NEIGHBOR_COUNT = 2_000, 3
_WIDTH, _HEIGHT, _MARGIN = 900, 560, 14
_NODE_LAYERS = {"completed": "Only filled values", "known": "Has given values", "untrusted": "Not trusted"}
_RING_LAYERS = {"suspect": "Has a suspected error", "suggested": "To label next"}


def render_map(result: TableResult, suggested_indices: np.ndarray) -> Markup:
    """Renders all nodes or a random sample, with rings on suspects and on those at `suggested_indices`."""
    node_count, rng = len(result.ids), np.random.default_rng(0)
    suspect_indices = result.node_indices[(result.suspect_scores.scores >= SUSPECT_THRESHOLD).any(0)]
    marked = np.union1d(suggested_indices, rng.permutation(suspect_indices)[:_MAX_MARKED_SUSPECTS])
    sample = rng.permutation(node_count)[:_MAX_PLOTTED_NODES]
    node_indices = np.sort(np.concatenate([marked, sample[~np.isin(sample, marked)]])[:_MAX_PLOTTED_NODES])
    coordinates = _compute_layout(np.asarray(result.vectors[node_indices], np.float64)).round(1)
    groups = np.where(result.trusted, np.where(result.known, "known", "completed"), "untrusted")
    radius = float(np.interp(len(node_indices), (500, 2_000, _MAX_PLOTTED_NODES), (5, 3.6, 2.4)).round(1))
    titles = [make_tag("title", format_cell(node_id)) for node_id in result.ids[node_indices]]
    members = {name: np.flatnonzero(groups == name) for name in _NODE_LAYERS}
    members |= {"suspect": suspect_indices, "suggested": suggested_indices}
    layers, legend = [], []
    for name, label in (_NODE_LAYERS | _RING_LAYERS).items():
        indices = np.flatnonzero(np.isin(node_indices, members[name]))
        if name in _NODE_LAYERS:
            markers = [_draw_marker(name, coordinates[i], radius, titles[i], data_node=i) for i in indices]
        else:
            markers = [_draw_marker(name, coordinates[i], 2 * radius + 1, data_around=i) for i in indices]
        layers.append(make_tag("g", *markers, class_=name))
        legend += [_render_legend_entry(name, f"{label} ({len(members[name]):,})")] * bool(markers)
    layers.append(make_tag("rect", id="box"))
    caption = "Each point is a row, and similar rows lie close together. The axes have no meaning."
    if len(node_indices) < node_count:
        caption += (
            f" The plot and its selections cover a sample: {len(node_indices):,} of {node_count:,} rows."
        )
    return make_tag(
        "figure",
        render_color_menu(result, node_indices),
        make_list("ul", legend, class_="legend"),
        make_tag("ul", class_="legend", id="color-legend"),
        make_tag("svg", *layers, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Rows", id="map"),
        make_tag("figcaption", caption),
        _render_selection(),
        make_tag("script", Markup(SCRIPT)),
    )


def _compute_layout(vectors: np.ndarray) -> np.ndarray:
    """Computes (n, 2) pixel coordinates. Above 2 dimensions it uses t-SNE, as PCA would overlap clusters."""
    vectors = pca.scale_to_unit_variance(vectors).astype(np.float32)
    if vectors.shape[1] > 2 and len(vectors) > 4 and vectors.any():
        vectors = _embed_in_plane(vectors)
    coordinates = np.pad(vectors[:, :2], [(0, 0), (0, max(0, 2 - vectors.shape[1]))]) * [1, -1]
    extent, size = np.ptp(coordinates, axis=0), np.array([_WIDTH, _HEIGHT])
    normalized = (coordinates - coordinates.min(0) - extent / 2) / np.where(extent > 0, extent, 1)
    return size / 2 + normalized * (size - 2 * _MARGIN)


def _embed_in_plane(vectors: np.ndarray) -> np.ndarray:
    """Runs t-SNE on random landmarks, and puts every other row among its nearest landmarks."""
    from sklearn.manifold import TSNE

    order = np.random.default_rng(0).permutation(len(vectors))
    landmark_indices, other_indices = np.split(order, [_MAX_LANDMARK_COUNT])
    landmarks, coordinates = vectors[landmark_indices], np.empty((len(vectors), 2))
    tsne = TSNE(perplexity=min(30, (len(landmarks) - 1) / 3), max_iter=400, angle=0.8, random_state=0)
    coordinates[landmark_indices] = positions = tsne.fit_transform(landmarks)
    if len(other_indices):
        distances = np.square(landmarks).sum(1) - 2 * vectors[other_indices] @ landmarks.T
        weights = build_neighbor_matrix(distances, _LANDMARK_NEIGHBOR_COUNT, by_rank=True).power(2)
        coordinates[other_indices] = weights @ positions / weights.sum(1)[:, None]
    return coordinates


def _draw_marker(layer: str, center: np.ndarray, radius: float, *children: Markup, **attrs: object) -> Markup:
    """Draws a circle, a cross for an untrusted node, or a diamond for a suspect. Shapes show in any color."""
    x, y = center
    side = f"{2 * radius:.1f}"
    if layer == "untrusted":
        cross = f"M{x - radius:.1f} {y - radius:.1f}l{side} {side}m0 -{side}l-{side} {side}"
        return make_tag("path", *children, d=cross, **attrs)
    if layer == "suspect":
        half = f"{radius:.1f}"
        diamond = f"M{x} {y - radius:.1f}l{half} {half}l-{half} {half}l-{half} -{half}z"
        return make_tag("path", *children, d=diamond, **attrs)
    return make_tag("circle", *children, cx=x, cy=y, r=f"{radius:.1f}", **attrs)


def _render_legend_entry(layer: str, label: str) -> Markup:
    """Renders the marker of `layer` beside `label`, as a button that the script enables."""
    marker = make_tag("svg", _draw_marker(layer, np.array([7, 7]), 5), class_=layer, width=14, height=14)
    return make_tag("button", marker, label, data_layer=layer, disabled="")


def _render_selection() -> Markup:
    """Renders the list of selected ids and its buttons, hidden until the script runs."""
    hint = make_tag("small", "Click a point, drag a box, or choose an entry of a legend.")
    return make_tag(
        "div",
        make_tag("label", make_tag("b", "Selected ids: 0", id="count", aria_live="polite"), hint, for_="ids"),
        make_tag("textarea", id="ids", rows=3, readonly="", autocomplete="off"),
        make_tag("button", "Copy ids", id="copy"),
        make_tag("button", "Clear", id="clear"),
        id="selection",
        class_="needs-script",
        hidden="",
    )
