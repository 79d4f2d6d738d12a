"""The study's figures. Lines and bars are means over the seeds; bands and error bars are ± 1 std."""

import io
import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from experiments.data import DATASETS
from experiments.embedders import EMBEDDERS
from experiments.methods import METHODS
from experiments.plan import Results

STYLE: Any = {
    "font.size": 12,
    "axes.titlesize": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "savefig.dpi": 200,
}
METRIC_LABELS = {"micro_f1": "Micro-F1 (%)", "macro_f1": "Macro-F1 (%)", "r2": "Hidden R² (%)"}
PARAMETER_LABELS = {"alpha": "α", "beta": "β", "neighbors": "k", "candidates": "k*"}

_ERROR_BAR_STYLE = {"lw": 0.7, "ecolor": "0.3"}
_CLASS_COLORS = ("#004488", "#cc3311", "#ddaa33", "#009e73", "#56b4e9", "#999999")
# (color, marker, line style). All three vary, so that the lines are distinguishable in grayscale.
_LINE_STYLES = {
    "embeddings": ("#999999", "", ":"),
    "attributes": ("#8c6d31", "x", ":"),
    "naive": ("#555555", "+", "--"),
    "inductive": ("#009e73", "^", "-"),
    "points": ("#0072b2", "s", "-"),
    "light": ("#56b4e9", "o", "--"),
    "auto": ("#d55e00", "D", "-"),
    "fixed": ("#332288", "1", ":"),
    "ridge": ("#999933", "v", ":"),
    "knn": ("#e69f00", "<", "-"),
    "smoothed": ("#cc79a7", ">", "-"),
    "propagation": ("#882255", "*", "-."),
    "all_known": ("#000000", "", "-."),
}


def plot_by_rate(results: Results, metric: str) -> Figure:
    """Plots Figures 2 and 3. The upper row is the paper's comparison; the lower has the added methods."""
    scores = results.select_scores(embedder=results.base.embedder).dropna(subset=metric)
    datasets = list(scores.groupby("dataset", sort=False))
    figure, grid = _create_grid(2, len(datasets), (2.6 * len(datasets) + 2.9, 6.2))
    for row, names in zip(grid, _get_method_groups(), strict=True):
        for axes, (dataset, rows) in zip(row, datasets, strict=True):
            _plot_mean_lines(axes, rows.assign(percent=100 * rows.rate), names, "percent", metric)
            axes.set(title=DATASETS[dataset].title, xticks=range(10, 100, 20))
        row[0].set_ylabel(METRIC_LABELS[metric])
        _add_side_legend(row[-1])
    for axes in grid[-1]:
        axes.set_xlabel("Attribute rate (%)")
    return figure


def plot_projections(results: Results) -> Figure:
    """Plots Figure 4."""
    panels = list(results.projections.groupby(["method", "block"], sort=False))
    figure, grid = _create_grid(-(-len(panels) // 3), 3, (9, 9.6))
    colors = dict(zip(results.projections.label.unique(), itertools.cycle(_CLASS_COLORS)))
    for letter, axes, ((name, block), nodes) in zip(string.ascii_lowercase, grid.flat, panels, strict=False):
        nodes = nodes.sample(frac=1, random_state=0)  # so that no class is drawn over the others
        axes.scatter(nodes.x, nodes.y, 7, [colors[label] for label in nodes.label], lw=0, alpha=0.85)
        title = METHODS[name].title if block == "fused" else f"Attributes of {METHODS[name].title}"
        axes.set(title=f"({letter}) {title}\npurity {nodes.purity.mean():.0%}", xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color="0.8")
    handles = [Line2D([], [], color=color, label=label, marker="o", ls="") for label, color in colors.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), markerscale=2)
    return figure


def plot_by_embedder(results: Results) -> Figure:
    """Plots Figure 5."""
    scores = results.select_scores(dataset=results.base.dataset, rate=results.base.rate)
    embedders = list(scores.embedder.unique())
    figure, grid = _create_grid(2, 1, (1.4 * len(embedders) + 3.5, 6.2), sharey=True)
    for axes, names in zip(grid.flat, _get_method_groups(), strict=True):
        width = 0.84 / len(names)
        for index, name in enumerate(names):
            summary = _summarize_metric(scores, name, "embedder", "micro_f1").loc[embedders]
            centers = np.arange(len(embedders)) + (index + 0.5) * width - 0.42
            style = {"color": _get_style(name)["color"], "yerr": summary["std"], "error_kw": _ERROR_BAR_STYLE}
            axes.bar(centers, summary["mean"], 0.9 * width, label=METHODS[name].title, **style)
        axes.set_xticks(range(len(embedders)), [EMBEDDERS[name].title for name in embedders])
        axes.set(ylabel=METRIC_LABELS["micro_f1"], xlim=(-0.55, len(embedders) - 0.45))
        axes.locator_params(axis="y", nbins=8)
        axes.grid(visible=False, axis="x")
        _add_side_legend(axes)
    grid[0, 0].set_title(_format_base_title(results))
    return figure


def plot_convergence(results: Results) -> Figure:
    datasets = list(results.convergence.groupby("dataset", sort=False))
    figure, (row,) = _create_grid(1, len(datasets), (2.6 * len(datasets) + 2, 3))
    for axes, (dataset, rows) in zip(row, datasets, strict=True):
        for name, run in rows.groupby("method", sort=False):
            relative = run.objective / run.objective.iloc[0]
            axes.plot(run.iteration, relative, markevery=5, label=METHODS[name].title, **_get_style(name))
        axes.set(title=DATASETS[dataset].title, xlabel="Iteration")
    row[0].set_ylabel("Objective / initial value")
    _add_side_legend(row[-1])
    return figure


def plot_sensitivity(results: Results) -> Figure:
    """Plots the one-at-a-time parameter sweeps."""
    sweeps = list(results.sensitivity.groupby("parameter", sort=False))
    auto = results.select_scores(**results.base._asdict(), method="auto")
    figure, grid = _create_grid(2, len(sweeps), (2.6 * len(sweeps) + 2, 5.4), sharey="row", sharex="col")
    for row, metric in zip(grid, ("micro_f1", "r2"), strict=True):
        for axes, (parameter, rows) in zip(row, sweeps, strict=True):
            _plot_mean_lines(axes, rows, list(METHODS), "value", metric)
            axes.axhline(100 * auto[metric].mean(), color=_LINE_STYLES["auto"][0], label="auto (defaults)")
            _set_log_xaxis(axes, rows.value.unique(), PARAMETER_LABELS.get(parameter, parameter))
            axes.margins(0.1)
            axes.label_outer()
        row[0].set_ylabel(METRIC_LABELS[metric])
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(_format_base_title(results))
    return figure


def plot_timing(results: Results) -> Figure:
    figure, ((axes,),) = _create_grid(1, 1, (7.5, 4.2))
    for name, rows in results.timing.groupby("method", sort=False):
        axes.plot(rows.nodes, rows.seconds, label=METHODS[name].title, **_get_style(name))
    node_counts = results.timing.nodes.unique()
    start = results.timing.seconds[results.timing.nodes == node_counts[0]].min()
    for power, label, line_style in ((1, "Linear growth", ":"), (2, "Quadratic growth", "-.")):
        reference = start * (node_counts / node_counts[0]) ** power
        axes.plot(node_counts, reference, line_style, color="0.55", lw=1, label=label)
    _set_log_xaxis(axes, node_counts, "Nodes")
    axes.set(yscale="log", ylabel="Seconds for one warm call")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    _add_side_legend(axes)
    return figure


FIGURES: dict[str, Callable[[Results], Figure]] = {
    "figure2": lambda results: plot_by_rate(results, "micro_f1"),
    "figure3": lambda results: plot_by_rate(results, "macro_f1"),
    "figure4": plot_projections,
    "figure5": plot_by_embedder,
    "r2": lambda results: plot_by_rate(results, "r2"),
    "convergence": plot_convergence,
    "sensitivity": plot_sensitivity,
    "timing": plot_timing,
}


def render_png(name: str, results: Results) -> bytes:
    """Returns the PNG bytes of `FIGURES[name]`."""
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        FIGURES[name](results).savefig(image, format="png")
    return image.getvalue()


def _create_grid(
    row_count: int, column_count: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **options)


def _get_method_groups() -> tuple[list[str], list[str]]:
    return (
        [name for name, method in METHODS.items() if method.origin in ("paper", "library")],
        [name for name, method in METHODS.items() if method.origin != "paper" or name == "light"],
    )


def _get_style(name: str) -> dict[str, str]:
    color, marker, line_style = _LINE_STYLES.get(name, (f"C{list(METHODS).index(name) % 10}", "P", "-"))
    return {"color": color, "marker": marker, "linestyle": line_style}


def _summarize_metric(scores: pd.DataFrame, name: str, by: str, metric: str) -> pd.DataFrame:
    return 100 * scores[scores.method == name].groupby(by)[metric].agg(["mean", "std"]).fillna(0)


def _plot_mean_lines(axes: Axes, scores: pd.DataFrame, names: Sequence[str], x: str, metric: str) -> None:
    for name in names:
        summary, style = _summarize_metric(scores, name, x, metric), _get_style(name)
        if len(summary):
            mean, std = summary["mean"], summary["std"]
            axes.fill_between(mean.index, mean - std, mean + std, color=style["color"], alpha=0.1, lw=0)
            axes.plot(mean.index, mean, label=METHODS[name].title, **style)  # type: ignore[arg-type]


def _set_log_xaxis(axes: Axes, values: Sequence[float], label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    axes.set_xticks(values, [f"{value:,g}" for value in values])
    axes.xaxis.set_minor_locator(NullLocator())


def _add_side_legend(axes: Axes) -> None:
    axes.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), handlelength=2.6)


def _format_base_title(results: Results) -> str:
    return f"{DATASETS[results.base.dataset].title}, {results.base.rate:.0%} of the nodes with attributes"
