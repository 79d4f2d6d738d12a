"""The study's cases, as jobs, and their results as tables."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

import points_jax as pj
from experiments import stages
from experiments.data import DATASETS
from experiments.embedders import EMBEDDERS
from experiments.jobs import Directories, Job, Phase
from experiments.methods import METHODS

TRANSDUCTIVE_METHODS = ("points", "light")
# (method, field of `Fusion`) for Figure 4: the paper's eight panels, and then `auto`.
TSNE_PANELS = (
    *((name, "fused") for name in ("embeddings", "attributes", "naive", "inductive", *TRANSDUCTIVE_METHODS)),
    ("inductive", "attributes"),
    ("points", "attributes"),
    ("auto", "fused"),
)
_WEIGHTS = (0.01, 0.1, 1.0, 10.0, 100.0)
_SWEEPS = {
    "alpha": _WEIGHTS,
    "beta": _WEIGHTS,
    "neighbors": (2, 5, 10, 20),
    "candidates": (5, 10, 30, 100, 300),
}


class Condition(NamedTuple):
    """An experimental condition. The defaults are the base condition of Figures 4 and 5 and the sweeps."""

    dataset: str = "citeseer"
    embedder: str = "line1"
    rate: float = 0.5


@dataclasses.dataclass(frozen=True)
class Results:
    """One table for each stage, with the jobs' arguments and results as columns."""

    base: Condition
    datasets: pd.DataFrame
    scores: pd.DataFrame
    sensitivity: pd.DataFrame
    convergence: pd.DataFrame
    projections: pd.DataFrame
    timing: pd.DataFrame

    def select_scores(self, **values: str | float) -> pd.DataFrame:
        return self.scores[(self.scores[list(values)] == pd.Series(values)).all(axis=1)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The study's parameters. The defaults are the full study."""

    datasets: Sequence[str] = dataclasses.field(default_factory=lambda: tuple(DATASETS))
    rates: Sequence[float] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
    seed_count: int = 5
    base: Condition = dataclasses.field(default_factory=Condition)
    tsne_classes: Sequence[str] = ("IR", "DB", "HCI")
    tsne_step_count: int = 1000
    sweeps: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=_SWEEPS.copy)
    iteration_count: int = 40
    node_counts: Sequence[int] = (3_000, 6_000, 12_000, 24_000, 48_000)

    def build_phases(self) -> list[Phase]:
        """Returns the phases in execution order. A job that is in several batches runs once."""
        conditions = self._list_conditions()
        embedding_jobs = (stages.make_embedding_job(dataset, name) for dataset, name, _ in conditions)
        score_batches = [
            [_make_score_job(condition, name, seed) for name in METHODS]
            for condition in conditions
            for seed in range(self.seed_count)
        ]
        analyses = _batch_individually(self._make_convergence_jobs()[::-1] + self._make_tsne_jobs())
        return [
            Phase("data", _batch_individually(_make_description_jobs())),
            Phase("embeddings", _batch_individually(embedding_jobs)),
            Phase("classification", score_batches),
            Phase("analysis", analyses + list(self._make_sweep_jobs().values())),
            Phase("timing", _batch_individually(self._make_timing_jobs()), serial=True),
        ]

    def load_results(self, directories: Directories) -> Results:
        def load_row(job: Job, **labels: Any) -> dict[str, Any]:
            return job.arguments | labels | job.load_or_compute(directories)

        scores = (
            load_row(_make_score_job(condition, name, seed), rate=condition.rate)
            for condition in self._list_conditions()
            for name in METHODS
            for seed in range(self.seed_count)
        )
        sweeps = (
            load_row(job, parameter=parameter, value=value)
            for (parameter, value), jobs in self._make_sweep_jobs().items()
            for job in jobs
        )
        timing = pd.DataFrame(map(load_row, self._make_timing_jobs()))
        return Results(
            base=self.base,
            datasets=pd.DataFrame(map(load_row, _make_description_jobs())),
            scores=pd.DataFrame(scores),
            sensitivity=pd.DataFrame(sweeps),
            convergence=pd.concat(pd.DataFrame(load_row(job)) for job in self._make_convergence_jobs()),
            projections=pd.concat(pd.DataFrame(load_row(job)) for job in self._make_tsne_jobs()),
            timing=timing.rename(columns={"node_count": "nodes"}),
        )

    def _list_conditions(self) -> list[Condition]:
        by_rate = [Condition(name, self.base.embedder, rate) for name in self.datasets for rate in self.rates]
        by_embedder = [self.base._replace(embedder=name) for name in EMBEDDERS]
        return list(dict.fromkeys(by_rate + by_embedder))

    def _make_sweep_jobs(self) -> dict[tuple[str, float], list[Job]]:
        def make_job(parameter: str, value: float, method: str, seed: int) -> Job:
            job = _make_score_job(self.base, method, seed)
            if value == getattr(pj.Config(), parameter):
                return job
            return Job("sensitivity", job.function, **job.arguments, parameter=parameter, value=value)

        return {
            (parameter, value): [
                make_job(parameter, value, method, seed)
                for method in (["light"] if parameter == "candidates" else TRANSDUCTIVE_METHODS)
                for seed in range(self.seed_count)
            ]
            for parameter, values in self.sweeps.items()
            for value in values
        }

    def _make_convergence_jobs(self) -> list[Job]:
        return [
            Job("convergence", stages.record_objective, **case, method=name, iterations=self.iteration_count)
            for case in (self.base._replace(dataset=dataset)._asdict() for dataset in self.datasets)
            for name in TRANSDUCTIVE_METHODS
        ]

    def _make_tsne_jobs(self) -> list[Job]:
        options: dict[str, Any] = {"classes": "-".join(self.tsne_classes), "step_count": self.tsne_step_count}
        return [
            Job("projection", stages.compute_tsne, **self.base._asdict(), method=name, block=block, **options)
            for name, block in TSNE_PANELS
        ]

    def _make_timing_jobs(self) -> list[Job]:
        return [
            Job("timing", stages.time_method, method=method, node_count=node_count)
            for node_count in self.node_counts
            for method in (*TRANSDUCTIVE_METHODS, "auto")
        ]


QUICK_PLAN = Plan(
    datasets=("citeseer",),
    rates=(0.1, 0.5, 0.9),
    seed_count=2,
    tsne_step_count=350,
    iteration_count=20,
    sweeps={"alpha": (1.0, 10.0), "beta": (1.0, 10.0), "neighbors": (5, 10), "candidates": (10, 100)},
    node_counts=(1_000, 4_000),
)


def _make_description_jobs() -> list[Job]:
    return [Job("describe", stages.describe_dataset, dataset=name) for name in DATASETS]


def _make_score_job(condition: Condition, method: str, seed: int) -> Job:
    condition = condition if METHODS[method].uses_rate else condition._replace(rate=1.0)
    return Job("score", stages.score_method, **condition._asdict(), method=method, seed=seed)


def _batch_individually(jobs: Iterable[Job]) -> list[list[Job]]:
    return [[job] for job in jobs]
