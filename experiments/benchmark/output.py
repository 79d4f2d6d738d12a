"""The benchmark's table and plot."""

import pathlib

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from experiments.benchmark.peers import TORCH_DTYPES
from experiments.benchmark.workloads import LIBRARY, ProblemSize

_MIN_TORCH_RECALL = 0.99
_FORMATS = {
    "seconds": "{:.3g}",
    "compile_seconds": "{:.1f}",
    "peak_mib": "{:,.0f}",
    "share_of_peak": "{:.0%}",
    "recall": "{:.3f}",
    "r2": "{:.3f}",
    "times_ours": "{:.2f}",
    "mib_per_device": "{:,.0f}",
}
_AXIS_LABELS = {"n": "Nodes", "d": "Dimensions", "m": "Attribute columns", "k": "Neighbors"}


def add_time_ratios(results: pd.DataFrame) -> pd.DataFrame:
    """Adds `times_ours`, each peer's time divided by the library's on the same job and size.

    Of PyTorch's dtypes, only the fastest whose recall is at least `_MIN_TORCH_RECALL` gets a ratio.
    """
    keys = [results[key] for key in ("job", *ProblemSize._fields)]

    def compute_min_seconds(mask: pd.Series) -> pd.Series:
        return results.seconds.where(mask).groupby(keys).transform("min")

    library_mask = results.tool == LIBRARY
    torch_mask = results.tool.isin(TORCH_DTYPES)
    eligible_mask = torch_mask & (results.recall.astype(float) >= _MIN_TORCH_RECALL)
    fastest_mask = eligible_mask & (results.seconds == compute_min_seconds(eligible_mask))
    ratios = results.seconds / compute_min_seconds(library_mask)
    return results.assign(times_ours=ratios.where(fastest_mask | ~(library_mask | torch_mask)))


def format_table(frame: pd.DataFrame) -> str:
    def format_cell(name: str, value: object) -> str:
        return "" if pd.isna(value) else _FORMATS.get(name, "{}").format(value)

    lines = [[name.replace("_", " ") for name in frame], ["---"] * frame.shape[1]]
    lines += [[format_cell(*item) for item in row.items()] for row in frame.to_dict("records")]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot_timings(results: pd.DataFrame, base: ProblemSize, title: str, path: pathlib.Path) -> None:
    """Plots a row of panels for each workload group, and a column for each swept size."""
    groups = results.group.unique()
    figure = Figure(figsize=(14, 0.6 + 2.3 * len(groups)), layout="constrained")
    figure.suptitle(title)
    for group, panels in zip(groups, figure.subplots(len(groups), 4, squeeze=False), strict=True):
        used_axes: list[Axes] = []
        for swept in _AXIS_LABELS:
            fixed = pd.Series({name: value for name, value in base._asdict().items() if name != swept})
            rows = results[(results.group == group) & (results[fixed.index] == fixed).all(axis=1)]
            if swept != "n" and rows[swept].nunique() < 2:
                continue
            used_axes.append(axes := panels[len(used_axes)])
            for (job, tool), line in rows.groupby(["job", "tool"], sort=False):
                line = line.sort_values(swept)
                label = job if tool == LIBRARY else f"{job}, {tool}"
                axes.loglog(line[swept], line.seconds, "o-" if tool == LIBRARY else "s--", label=label, ms=4)
            axes.set_xticks(rows[swept].unique(), [f"{value:,}" for value in rows[swept].unique()])
            axes.xaxis.set_minor_locator(NullLocator())
            dynamic_range = rows.seconds.max() / rows.seconds.min()
            axes.yaxis.set_major_locator(LogLocator(subs=(1,) if dynamic_range > 100 else (1, 2, 5)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:g}"))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.set_ylim(rows.seconds.min() / 2, rows.seconds.max() * 2)
            axes.set_xlabel(_AXIS_LABELS[swept])
        used_axes[0].set_ylabel(f"{group}: warm seconds")
        if unused_axes := list(panels[len(used_axes) :]):
            unused_axes[0].legend(*used_axes[0].get_legend_handles_labels(), loc="center left", frameon=False)
        else:
            used_axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        for axes in unused_axes:
            axes.set_axis_off()
    figure.savefig(path, dpi=110)
