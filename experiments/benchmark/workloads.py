"""The timed workloads. Each group yields them, for every tool, at one problem size."""

import importlib.util
import itertools
import os
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsRegressor

import points_jax as pj
from experiments import synthetic
from experiments.benchmark import peers
from points_jax.io.read import read_embeddings
from points_jax.io.write import write_frame
from points_jax.paper import objective
from points_jax.runtime.device_spec import DeviceSpec

LIBRARY = "points_jax"
_KNOWN_ROWS = slice(None, None, 10)  # the texts that have a row in the table
_SERVED_ROW_COUNT = 200
_RECALL_SAMPLE_SIZE = 500


class ProblemSize(NamedTuple):
    """`n` nodes, `d` dimensions, `m` columns and `k` neighbors. `data` is a key of `ARRAY_GENERATORS`."""

    n: int
    d: int
    m: int
    k: int
    data: str = "network"

    def make_complete_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return synthetic.ARRAY_GENERATORS[self.data](self.n, self.d, self.m)

    def make_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        embeddings, attributes = self.make_complete_arrays()
        return embeddings, synthetic.mask_alternate_rows(attributes)


class Workload(NamedTuple):
    """`flop_count` is the unavoidable arithmetic. `recall` and `r2` score the result of `run`, untimed."""

    name: str
    tool: str
    run: Callable[[], Any]
    flop_count: float | None = None
    recall: Callable[[Any], float] | None = None
    r2: Callable[[Any], float] | None = None


def make_search_workloads(size: ProblemSize, _: pathlib.Path, *, exact: bool) -> Iterator[Workload]:
    points, k = size.make_inputs()[0], size.k
    name = "exact search" if exact else "approximate search"
    flop_count = float(size.n) ** 2 * size.d if exact else None  # each pair once

    def compute_recall(indices: np.ndarray) -> float:
        return peers.compute_recall(_sample_rows(indices), _sample_rows(points), points, k, skip_self=True)

    make_workload = partial(Workload, name, flop_count=flop_count, recall=compute_recall)
    yield make_workload(LIBRARY, lambda: pj.nearest_neighbors(points, k, exact=exact).indices)
    searches = peers.find_exact_searches().items() if exact else peers.find_approximate_searches(points, k)
    for tool, search in searches:  # a peer also returns the query row itself
        yield make_workload(tool, partial(search, points, points, k + 1))


def make_step_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    def compute_weight_gradient(problem: pj.Problem, state: pj.State, config: pj.Config) -> Any:
        return objective.compute_weight_gradient(
            problem.embeddings, objective.compute_residuals(problem, state, config)
        )

    embeddings, attributes = size.make_inputs()
    problem = jax.device_put(pj.Problem(embeddings, attributes, ~np.isnan(attributes[:, :1])))
    config = pj.Config(method="light", neighbors=size.k)
    yield Workload("init", LIBRARY, lambda: pj.init(problem, config))
    state = jax.block_until_ready(pj.init(problem, config))
    kernels: dict[str, tuple[Callable[..., Any], int]] = {
        "objective": (pj.objective, 1),
        "gradient in W": (compute_weight_gradient, 2),
        "gradient in F": (partial(objective.compute_attribute_gradient, spec=DeviceSpec.from_mesh()), 1),
        "whole step": (pj.step, 3),
    }
    for name, (kernel, matmul_count) in kernels.items():
        flop_count = 2 * matmul_count * size.n * size.d * size.m
        yield Workload(name, LIBRARY, partial(jax.jit(kernel), problem, state, config), flop_count)


def make_method_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    fuse = partial(pj.fuse, *size.make_inputs(), config=pj.Config(neighbors=size.k))
    for method in pj.METHODS:
        yield Workload(method, LIBRARY, partial(fuse, method=method))


def make_solver_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    """Runs ten iterations, about as many as real data need. A peer's recall is that of its last search."""
    embeddings, truth = size.make_complete_arrays()
    attributes = synthetic.mask_alternate_rows(truth)

    def run_solver(config: pj.Config) -> np.ndarray:
        return np.asarray(pj.fuse(embeddings, attributes, config=config).attributes)

    def compute_r2(completed: np.ndarray) -> float:
        return float(r2_score(truth[::2], completed[::2], multioutput="variance_weighted"))

    def compute_recall(search: peers.Search, config: pj.Config, completed: np.ndarray) -> float:
        points, k = embeddings / embeddings.var(0).sum() ** 0.5, config.candidates
        if config.method == "points":
            points, k = np.hstack([points, completed / truth[1::2].var(0).sum() ** 0.5]), config.neighbors
        queries = _sample_rows(points)
        return peers.compute_recall(search(queries, points, k + 1), queries, points, k, skip_self=True)

    for method in ("light", "points"):
        name, config = f"10 steps of {method}", pj.Config(method=method, iterations=10, tolerance=0.0)
        yield Workload(name, LIBRARY, partial(run_solver, config), r2=compute_r2)
        for tool, solve in peers.find_solvers().items():
            recall = partial(compute_recall, peers.find_exact_searches()[tool], config)
            run = partial(solve, embeddings, attributes, config)
            yield Workload(name, tool, run, recall=recall, r2=compute_r2)


def make_predict_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    embeddings, attributes = size._replace(n=size.n + 1000).make_inputs()
    queries, embeddings, attributes = embeddings[:1000], embeddings[1000:], attributes[1000:]
    models = {
        LIBRARY: pj.fuse(embeddings, attributes).model,
        "scikit-learn": KNeighborsRegressor(size.k).fit(embeddings[1::2], attributes[1::2]),
    }
    for batch_size, (tool, model) in itertools.product((1, 1000), models.items()):
        yield Workload(f"predict {batch_size:,}", tool, partial(model.predict, queries[:batch_size]))


def make_table_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    """Compares the default job with the simplest imputer: the mean of each node's nearest known rows."""
    frame, truth = synthetic.make_texts(size.n, size.d)
    vectors, observed = frame.to_numpy(), truth[_KNOWN_ROWS]
    hidden_scores = truth["score"].drop(observed.index)

    def impute_by_knn(search: peers.Search) -> pd.DataFrame:
        targets = pd.get_dummies(observed).astype(np.float32)
        neighbors = search(vectors, np.ascontiguousarray(vectors[_KNOWN_ROWS]), size.k)
        return pd.DataFrame(targets.to_numpy()[neighbors].mean(1), frame.index, targets.columns)

    def compute_r2(completed: pd.DataFrame) -> float:
        return float(r2_score(hidden_scores, completed["score"][hidden_scores.index]))

    def compute_recall(search: peers.Search, _completed: pd.DataFrame) -> float:
        queries, corpus = _sample_rows(vectors), np.ascontiguousarray(vectors[_KNOWN_ROWS])
        return peers.compute_recall(search(queries, corpus, size.k), queries, corpus, size.k, skip_self=False)

    name = "fill a table"
    yield Workload(name, LIBRARY, lambda: pj.fuse_tables(frame, observed).completed, r2=compute_r2)
    for tool, search in peers.find_exact_searches().items():
        recall = partial(compute_recall, search)
        yield Workload(name, tool, partial(impute_by_knn, search), recall=recall, r2=compute_r2)


def make_serving_workloads(size: ProblemSize, _: pathlib.Path) -> Iterator[Workload]:
    """Passes each call a one-row DataFrame that differs from the previous call's."""
    frame, truth = synthetic.make_texts(size.n + _SERVED_ROW_COUNT, size.d)
    training, observed = frame[: size.n], truth[: size.n][_KNOWN_ROWS]
    rows = itertools.cycle([frame[row : row + 1] for row in range(size.n, len(frame))])
    model = pj.fuse_tables(training, observed).model
    peer = KNeighborsRegressor(size.k).fit(training[_KNOWN_ROWS], pd.get_dummies(observed).astype(float))
    yield Workload("serve a row", LIBRARY, lambda: pj.predict_tables(model, next(rows)).completed)
    yield Workload("serve a row", "scikit-learn", lambda: peer.predict(next(rows)))


def make_first_call_workloads(size: ProblemSize, directory: pathlib.Path) -> Iterator[Workload]:
    """Times new processes without a compilation cache. The baseline only imports the usual libraries."""
    frame, truth = synthetic.make_texts(size.n, size.d)
    pd.to_pickle((frame, truth[_KNOWN_ROWS]), directory / "inputs.pkl")
    programs = {
        LIBRARY: "import pandas, points_jax as pj\n"
        "pj.fuse_tables(*pandas.read_pickle('inputs.pkl')).completed",
        "imports": "import jax, pandas, sklearn.linear_model",
    }
    for tool, program in programs.items():
        run = partial(_run_python, directory, "-c", program, JAX_ENABLE_COMPILATION_CACHE="false")
        yield Workload("first call", tool, run)


def make_file_workloads(size: ProblemSize, directory: pathlib.Path) -> Iterator[Workload]:
    frame, path = _to_frame(size.make_inputs()[0]), directory / "nodes.emb"
    write_frame(frame, path)
    yield Workload("read word2vec text", LIBRARY, partial(read_embeddings, path))
    if importlib.util.find_spec("gensim"):
        from gensim.models import KeyedVectors

        yield Workload("read word2vec text", "gensim", partial(KeyedVectors.load_word2vec_format, path))
    yield Workload("write CSV", LIBRARY, partial(write_frame, frame, directory / "points_jax.csv"))
    yield Workload("write CSV", "pandas", partial(frame.to_csv, directory / "pandas.csv"))


def make_command_workloads(size: ProblemSize, directory: pathlib.Path) -> Iterator[Workload]:
    """Starts with an empty compilation cache, so that the first run is cold."""
    for name, values in zip(("nodes", "attributes"), size.make_inputs(), strict=True):
        write_frame(_to_frame(values).dropna(), directory / f"{name}.parquet")
    arguments = ["-m", "points_jax", "fuse", "nodes.parquet", "attributes.parquet", "-o", "fused.parquet"]
    run = partial(_run_python, directory, *arguments, XDG_CACHE_HOME=str(directory))
    yield Workload("command", LIBRARY, run)


# Each group's workloads, and the fields of `ProblemSize` that it sweeps.
GROUPS: dict[str, tuple[Callable[[ProblemSize, pathlib.Path], Iterator[Workload]], str]] = {
    "exact": (partial(make_search_workloads, exact=True), "ndk"),
    "approximate": (partial(make_search_workloads, exact=False), "n"),
    "steps": (make_step_workloads, "ndmk"),
    "methods": (make_method_workloads, "ndmk"),
    "solver": (make_solver_workloads, "n"),
    "predict": (make_predict_workloads, "n"),
    "table": (make_table_workloads, "nd"),
    "serve": (make_serving_workloads, "n"),
    "first": (make_first_call_workloads, "n"),
    "files": (make_file_workloads, "n"),
    "command": (make_command_workloads, "n"),
}


def _sample_rows(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows[:: len(rows) // _RECALL_SAMPLE_SIZE + 1])


def _to_frame(values: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(values).rename(columns=str).rename_axis("id")


def _run_python(directory: pathlib.Path, *arguments: str, **environment: str) -> None:
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=directory, env=os.environ | environment, check=True, capture_output=True)
