"""The study's tables, in Markdown."""

import numpy as np
import pandas as pd

import points_jax as pj
from experiments.data import DATASETS
from experiments.embedders import EMBEDDERS
from experiments.methods import METHODS
from experiments.plan import TRANSDUCTIVE_METHODS, Results

PAPER_BASELINES = ["embeddings", "attributes", "naive"]
PAPER_METHODS = ["inductive", *TRANSDUCTIVE_METHODS]
F1_METRICS = ["micro_f1", "macro_f1"]


def format_dataset_table(results: Results) -> str:
    table = results.datasets.set_index("dataset")
    table["edges per node"] = table.edges / table.nodes
    cells = table.map(lambda value: f"{value:,.1f}" if isinstance(value, float) else f"{value:,}")
    cells["labeled"] = [f"{DATASETS[name].label_rate:.0%}" for name in table.index]
    return _format_section(
        "Table 1: the data sets",
        "Edges are undirected, without self-loops or duplicates.",
        cells.rename(index=lambda name: DATASETS[name].title),
    )


def aggregate_scores(results: Results) -> pd.DataFrame:
    """Returns the mean and standard deviation over the seeds, for each condition and method."""
    keys = ["dataset", "embedder", "rate", "method"]
    table = results.scores.drop(columns="seed").groupby(keys, sort=False).agg(["mean", "std"])
    return table.set_axis(table.columns.map("_".join), axis=1).reset_index()


def format_claims(results: Results) -> str:
    """Formats the measurements that are relevant to each claim in the paper's text, without verdicts."""
    header = (
        "# Figures for the paper's claims\n\n"
        f"F1 and R² are in points (0 to 100), as means over {results.scores.seed.nunique()} seeds. "
        "± is the standard deviation over the seeds.\n"
    )
    comparisons = (_format_base_scores, _format_margins, _format_rate_means, _format_embedder_scores)
    analyses = (_format_purity, _format_convergence, _format_sensitivity, _format_timing)
    return "\n".join([header, *(format_section(results) for format_section in comparisons + analyses)])


def _format_base_scores(results: Results) -> str:
    scores = results.select_scores(**results.base._asdict()).set_index(["method", "seed"])
    table = 100 * scores[[*F1_METRICS, "micro_f1_tuned", "r2"]]
    for name in ("inductive", "auto"):
        lead = table.micro_f1[name].reindex(table.index, level="seed") - table.micro_f1
        table[f"{name} leads by"] = lead
    groups = table.groupby("method", sort=False)
    cells = _format_cells(groups.mean()) + " ± " + _format_cells(groups.std())
    dataset, embedder, rate = results.base
    title = f"{DATASETS[dataset].title}, {EMBEDDERS[embedder].title}, {rate:.0%} known"
    return _format_section(title, "Leads are in micro-F1.", cells.where(groups.mean().notna(), ""))


def _format_margins(results: Results) -> str:
    scores = results.select_scores(embedder=results.base.embedder)
    sections = []
    for metric in F1_METRICS:
        means = 100 * scores.pivot_table(metric, ["dataset", "rate"], "method", sort=False)
        ranges = _compute_margins(means).groupby("dataset", sort=False).agg(_format_range)
        note = "The mean over the rates (minimum to maximum; count of positive margins)."
        sections.append(_format_section(f"Margins in {metric}", note, ranges.T))
    return "\n".join(sections)


def _format_rate_means(results: Results) -> str:
    scores = results.select_scores(embedder=results.base.embedder)
    metrics = ["micro_f1", "micro_f1_tuned", "r2"]
    means = scores.pivot_table(metrics, "method", "dataset", sort=False, dropna=False)
    cells = _format_cells(100 * means.loc[list(METHODS)])
    cells = cells["micro_f1"] + " / " + cells["micro_f1_tuned"] + " / " + cells["r2"]
    return _format_section("Means over the rates", "Micro-F1 / with tuned C / R².", cells)


def _format_embedder_scores(results: Results) -> str:
    scores = results.select_scores(dataset=results.base.dataset, rate=results.base.rate)
    means = 100 * scores.pivot_table("micro_f1", "embedder", "method", sort=False)
    cells = _format_cells(means.join(_compute_margins(means)).T)
    return _format_section("Each embedder (Figure 5)", "Micro-F1. The first row uses no attributes.", cells)


def _format_purity(results: Results) -> str:
    purity = results.projections.pivot_table("purity", "method", "block", sort=False)
    note = "The percentage of a node's 10 nearest neighbors in the projection that share its class."
    return _format_section("Purity of the t-SNE projections (Figure 4)", note, _format_cells(100 * purity))


def _format_convergence(results: Results) -> str:
    def compute_progress(run: pd.DataFrame) -> pd.Series:
        objective = run.set_index("iteration").objective
        decrease = objective.iloc[0] - objective
        return 100 * decrease.reindex([1, 2, 5, 10, pj.Config().iterations]) / decrease.iloc[-1]

    table = results.convergence.groupby(["dataset", "method"], sort=False).apply(compute_progress)
    note = f"The objective's decrease so far, in percent of that at {results.convergence.iteration.max()}."
    cells = _format_cells(table, ".2f").set_axis(table.index.map(", ".join))
    return _format_section("Convergence", note, cells)


def _format_sensitivity(results: Results) -> str:
    means = results.sensitivity.groupby(["parameter", "method", "value"], sort=False).micro_f1.mean()
    cells = {
        ", ".join(key): "; ".join(f"{value:g}: {100 * f1:.1f}" for (*_, value), f1 in sweep.items())
        for key, sweep in means.groupby(["parameter", "method"], sort=False)
    }
    note = "One parameter varies at a time."
    return _format_section("Sensitivity", note, pd.DataFrame({"value: micro-F1": cells}))


def _format_timing(results: Results) -> str:
    seconds = results.timing.pivot_table("seconds", "method", "nodes", sort=False)
    exponents = {
        f"exponent from {sizes[0]:,}": np.polyfit(np.log(sizes), np.log(seconds[sizes].T), 1)[0]
        for sizes in (list(seconds.columns), list(seconds.columns[-2:]))
    }
    note = "Seconds for one warm call. An exponent of 1 is linear growth, and 2 is quadratic."
    return _format_section("Time by node count", note, _format_cells(seconds.assign(**exponents), ".2f"))


def _compute_margins(means: pd.DataFrame) -> pd.DataFrame:
    """Computes the paper's comparisons and the added ones. `means` has a column for each method."""
    added_baselines = [name for name, method in METHODS.items() if method.origin == "baseline"]
    competitors = [name for name, method in METHODS.items() if method.origin in ("paper", "baseline")]
    best_baseline = means[PAPER_BASELINES].max(axis=1)
    return pd.DataFrame(
        {
            "worst POINTS − best baseline": means[PAPER_METHODS].min(axis=1) - best_baseline,
            "points − best baseline": means.points - best_baseline,
            "points − inductive": means.points - means.inductive,
            "light − inductive": means.light - means.inductive,
            "light − points": means.light - means.points,
            "points − fixed": means.points - means.fixed,
            "points − knn": means.points - means.knn,
            "points − best added baseline": means.points - means[added_baselines].max(axis=1),
            "auto − best other, except oracles": means.auto - means[competitors].max(axis=1),
        }
    )


def _format_range(margins: pd.Series) -> str:
    positive_fraction = f"{(margins > 0).sum()}/{len(margins)}"
    return f"{margins.mean():+.1f} ({margins.min():+.1f} to {margins.max():+.1f}; {positive_fraction})"


def _format_cells(table: pd.DataFrame, format_spec: str = ".1f") -> pd.DataFrame:
    return table.map(lambda value: "–" if np.isnan(value) else format(value, format_spec))


def _format_section(title: str, note: str, cells: pd.DataFrame) -> str:
    rows = [["", *cells.columns], ["---"] + ["--:"] * cells.shape[1], *cells.itertuples()]
    return f"## {title}\n\n{note}\n\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
