import dataclasses
import types
from unittest import mock

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from absl import flags
from absl.testing import flagsaver

import points_jax as pj
from experiments import data, embedders, figures, jobs, methods, plan, reproduce

PLAN = plan.Plan(
    datasets=["communities"],
    rates=[0.2, 0.5],
    seed_count=2,
    base=plan.Condition(dataset="communities"),
    tsne_classes=["a", "b"],
    sweeps={"alpha": [0.01, 1.0], "candidates": [pj.Config().candidates]},
    iteration_count=pj.Config().iterations,
    tsne_step_count=250,
    node_counts=[150, 152],
)


@pytest.fixture(scope="module")
def output_directory(planted_network, tmp_path_factory):
    """The outputs of the whole study, on a data set and an embedder that the decorators register."""
    with (
        mock.patch.dict(data.DATASETS, clear=True),
        mock.patch.dict(embedders.EMBEDDERS, line1=embedders.EMBEDDERS["line1"], clear=True),
        mock.patch.dict(methods.METHODS),
    ):

        @data.dataset("Communities", label_rate=0.3)
        def load_communities(directory):
            return planted_network

        @embedders.embedder(noise="Noise")
        def sample_noise(adjacency, seed):
            return [np.random.default_rng(seed).normal(size=(adjacency.shape[0], 128))]

        path = tmp_path_factory.mktemp("study")
        reproduce.run_study(PLAN, jobs.Directories(path / "data", path / "cache"), path, worker_count=1)
        yield path


@pytest.fixture(scope="module")
def scores(output_directory):
    return pd.read_csv(
        output_directory / "results.csv", index_col=["dataset", "embedder", "rate", "method", "seed"]
    )


@pytest.fixture(scope="module")
def summary(output_directory):
    return pd.read_csv(output_directory / "summary.csv", index_col=["embedder", "rate", "method"]).to_dict()


def test_results_have_one_row_for_each_condition_method_and_seed(scores):
    assert scores.index.is_unique
    assert len(scores) == 3 * len(methods.METHODS) * 2


def test_f1_scores_are_fractions(scores):
    assert scores[["micro_f1", "macro_f1", "micro_f1_tuned"]].stack().between(0, 1).all()


def test_f1_depends_on_the_embedder(summary):
    f1 = summary["micro_f1_mean"]
    assert f1["noise", 0.5, "embeddings"] < 0.5 < 0.8 < f1["line1", 0.5, "embeddings"]


def test_f1_increases_with_the_attribute_rate_and_with_fusion(summary):
    f1 = summary["micro_f1_mean"]
    assert f1["line1", 0.2, "attributes"] < f1["line1", 0.5, "attributes"] < f1["line1", 0.5, "auto"]


def test_r2_is_negative_for_zero_padding_and_positive_for_auto(summary):
    assert summary["r2_mean"]["line1", 0.5, "naive"] < 0 < summary["r2_mean"]["line1", 0.5, "auto"]


def test_sensitivity_sweep_passes_alpha_to_the_solver(output_directory):
    sweep = pd.read_csv(output_directory / "sensitivity.csv").query("parameter == 'alpha'")
    r2_by_alpha = sweep.groupby("value").r2.mean()
    assert r2_by_alpha[0.01] != r2_by_alpha[1.0]


def test_convergence_records_the_objective_at_every_iteration(output_directory):
    objective = pd.read_csv(output_directory / "convergence.csv").query("method == 'light'").objective
    assert len(objective) == PLAN.iteration_count + 1
    assert objective.iloc[-1] < objective.iloc[0]


def test_dataset_table_has_the_counts(output_directory, planted_network):
    expected = f"| Communities | 150 | {planted_network.build_adjacency().nnz // 2} | 140 | 3 |"
    assert expected in (output_directory / "table1.md").read_text(encoding="utf-8")


def test_claims_report_the_mean_and_standard_deviation(output_directory, scores):
    f1 = scores.query("embedder == 'line1' and rate == 0.5 and method == 'auto'").micro_f1
    expected = f"| auto | {100 * f1.mean():.1f} ± {100 * f1.std():.1f} |"
    assert expected in (output_directory / "claims.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", figures.FIGURES)
def test_figure_is_not_blank(output_directory, name):
    assert matplotlib.image.imread(output_directory / f"{name}.png")[..., :3].std() > 0.05


@pytest.fixture(scope="module")
def second_run(output_directory):
    """A run into the same cache, with one more method."""
    directories = jobs.Directories(output_directory / "data", output_directory / "cache")
    modification_times = {path: path.stat().st_mtime_ns for path in directories.cache.rglob("*.npz")}
    cases = []
    with mock.patch.dict(methods.METHODS):

        @methods.method("Average")
        def run_average(case):
            cases.append(case)
            completed = case.completed(case.given.mean(axis=0))
            return methods.Fusion(np.hstack([case.embeddings, completed]), completed)

        jobs.run_phases(PLAN.build_phases(), directories, worker_count=1)
        results = PLAN.load_results(directories)
        legend = figures.plot_by_embedder(results).axes[1].get_legend_handles_labels()[1]
    return types.SimpleNamespace(
        cases=cases, modification_times=modification_times, results=results, legend=legend
    )


def test_second_run_computes_only_the_new_method(second_run):
    assert len(second_run.cases) == 6
    assert {
        path: path.stat().st_mtime_ns for path in second_run.modification_times
    } == second_run.modification_times


def test_new_method_appears_in_the_scores(second_run):
    np.testing.assert_array_equal(second_run.results.select_scores(method="average").r2, [0] * 6)


def test_new_method_appears_in_the_figures(second_run):
    assert "Average" in second_run.legend


def test_command_reports_an_unknown_redo_name_with_status_2(tmp_path, capsys):
    flags.FLAGS.mark_as_parsed()
    with flagsaver.flagsaver(out_dir=str(tmp_path), data_dir=str(tmp_path), redo=["atuo"]):
        assert reproduce.main(["reproduce"]) == 2
    assert "'atuo'" in capsys.readouterr().err


def test_quick_plan_includes_every_stage():
    def list_stages(study):
        return {job.stage for phase in study.build_phases() for batch in phase.batches for job in batch}

    assert list_stages(plan.QUICK_PLAN) == list_stages(
        dataclasses.replace(plan.Plan(), datasets=["citeseer"])
    )


def test_quick_plan_uses_the_base_condition_of_the_paper():
    assert plan.QUICK_PLAN.base == ("citeseer", "line1", 0.5)


def test_quick_plan_sweeps_every_parameter():
    assert plan.QUICK_PLAN.sweeps.keys() == plan.Plan().sweeps.keys()
