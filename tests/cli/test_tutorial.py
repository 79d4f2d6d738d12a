"""The manual's examples, run as written."""

import pathlib
import re
import shlex
import subprocess

import pandas as pd
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import points_jax as pj
from points_jax.cli import demo

DOCS = pathlib.Path(__file__).parents[2] / "docs"


def run_page(page, points, example, monkeypatch):
    """Runs the shell and Python blocks of `page`, and returns their globals and the runs of `points`."""
    monkeypatch.setattr(demo, "make_example", lambda: example)
    monkeypatch.setattr(
        "points_jax.report.render", lambda result, context: "page"
    )  # slow, and tested separately
    monkeypatch.setattr(demo, "_simulate_review", lambda example, result: "")
    namespace, runs = {}, []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S):
        if language == "python":
            exec(code, namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            program, *words = shlex.split(line)
            if program == "cd":
                monkeypatch.chdir(*words)
            elif program == "points":
                status, _, stderr = points(*words)
                assert status == 0, stderr
                runs.append((shlex.split(line), stderr))
            else:
                subprocess.run(line, shell=True, check=True)
    return namespace, runs


def test_tutorial_produces_the_results_that_it_describes(points, example, monkeypatch):
    monkeypatch.setattr("points_jax.tables.evaluation.label_evaluation._FOLD_COUNT", 2)
    namespace, runs = run_page("tutorial.md", points, example, monkeypatch)
    embeddings, labels, truth = namespace["result"].embeddings, namespace["labels"], namespace["truth"]
    baseline = clone(namespace["classifier"]).fit(embeddings.loc[labels.index], labels)
    assert namespace["actual"] > roc_auc_score(truth, baseline.decision_function(embeddings.loc[truth.index]))
    assert abs(namespace["expected"] - namespace["actual"]) < 0.06
    (_, first_summary), (second_command, _) = runs[2:4]
    assert shlex.split(first_summary.splitlines()[-1]) == second_command
    before, after = (pd.read_csv(name, dtype=str, index_col=[0, 1]) for name in ("check.csv", "check-2.csv"))
    corrected = before.index[before["given"] != before["answer"]]
    assert set(corrected.get_level_values("column")) == {"age", "joined", "sessions"}
    assert before.index.intersection(after.index).empty
    completed, review = pd.read_csv("everyone.csv", index_col=0), pd.read_csv("review.csv", index_col=0)
    assert (
        completed.loc[completed["subscriber_accepted"], "subscriber"]
        == example.truth["subscriber"][completed["subscriber_accepted"]]
    ).mean() >= 0.8
    assert (
        len(review)
        and not completed["subscriber_accepted"][review.index[review["column"] == "subscriber"]].any()
    )
    assert "subscriber" in set(pd.read_csv("shares.csv")["column"])
    assert namespace["result"].known.sum() == len(example.table) + 50
    assert namespace["probabilities"].index.tolist() == example.new_embeddings.index.tolist()


def test_weekly_refit_keeps_a_classifier_working(points, example, monkeypatch):
    namespace, _ = run_page("weekly.md", points, example, monkeypatch)
    assert list(namespace["week_2"]) == list(namespace["week_1"])
    assert len(namespace["week_2"]) == len(namespace["week_1"]) + len(example.new_embeddings)
    assert 0.1 < namespace["classifier"].predict(namespace["week_1"]).mean() < 0.9
    assert namespace["agreement"] > 0.95
    assert namespace["one_user"].trusted.all()
    assert pj.load("model.npz").report.fusion.movement.distance < 0.15


def test_every_flag_is_in_the_manual(points):
    manual = (DOCS / "command.md").read_text("utf-8")
    flags = set(re.findall(r"--[a-z-]+", points("fuse", "--help")[1]))
    assert len(flags) > 20
    assert {flag for flag in flags if flag not in manual} == set()
