"""The study's measurements. Each public function of `Directories` is the function of a `Job`."""

import dataclasses
import functools
import time
from typing import Any

import numpy as np
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

import points_jax as pj
from experiments import protocol, synthetic
from experiments.data import DATASETS, DIMENSIONS, Network
from experiments.embedders import EMBEDDERS
from experiments.jobs import Directories, Job
from experiments.methods import METHODS, Case, EmbeddedNetwork


def describe_dataset(directories: Directories, dataset: str) -> dict[str, int]:
    network = _load_network(directories, dataset)
    return {
        "nodes": len(network.labels),
        "edges": network.build_adjacency().nnz // 2,
        "words": network.term_weights.shape[1],
        "classes": len(np.unique(network.labels)),
    }


def embed_dataset(directories: Directories, dataset: str, output_names: str) -> dict[str, np.ndarray]:
    names = output_names.split("-")
    embeddings = EMBEDDERS[names[0]].train(_load_network(directories, dataset).build_adjacency(), 0)
    return dict(zip(names, embeddings, strict=True))


def make_embedding_job(dataset: str, embedder: str) -> Job:
    """Returns the job that trains `embedder`. Embedders that are trained together share one."""
    output_names = "-".join(EMBEDDERS[embedder].output_names)
    return Job("embed", embed_dataset, dataset=dataset, output_names=output_names)


def score_method(
    directories: Directories, dataset: str, embedder: str, rate: float, method: str, seed: int, **sweep: Any
) -> dict[str, float]:
    """Returns the F1 scores and hidden R². `sweep` is empty, or a `pj.Config` `parameter` and `value`."""
    case = _load_case(directories, dataset, embedder, rate, seed)
    if sweep:
        case = dataclasses.replace(case, settings={sweep["parameter"]: sweep["value"]})
    fusion = METHODS[method].run(case)
    labels = _load_network(directories, dataset).labels
    scores = protocol.score_classifier(fusion.fused, labels, DATASETS[dataset].label_rate, seed)
    if fusion.attributes is None:
        return scores | {"r2": np.nan}
    r2 = protocol.compute_hidden_r2(fusion.attributes, case.network.attributes, case.known_mask)
    return scores | {"r2": r2}


def record_objective(
    directories: Directories, dataset: str, embedder: str, rate: float, method: str, iterations: int
) -> dict[str, np.ndarray]:
    settings = {"iterations": iterations, "tolerance": 0.0}
    case = dataclasses.replace(_load_case(directories, dataset, embedder, rate, 0), settings=settings)
    objective = np.asarray(case.run_fusion(method).history)
    return {"iteration": np.arange(len(objective)), "objective": objective}


def compute_tsne(
    directories: Directories, method: str, block: str, classes: str, step_count: int, **condition: Any
) -> dict[str, Any]:
    """Projects the nodes of `classes`. Purity is the fraction of a node's 10 nearest that share its class."""
    labels = _load_network(directories, condition["dataset"]).labels.astype(str)
    class_mask = np.isin(labels, classes.split("-"))
    labels = labels[class_mask]
    vectors = getattr(METHODS[method].run(_load_case(directories, **condition, seed=0)), block)
    coordinates = TSNE(max_iter=step_count, random_state=0).fit_transform(normalize(vectors[class_mask]))
    neighbors = NearestNeighbors(n_neighbors=10).fit(coordinates).kneighbors(return_distance=False)
    purity = np.mean(labels[neighbors] == labels[:, None])
    return {"x": coordinates[:, 0], "y": coordinates[:, 1], "label": labels, "purity": purity}


def time_method(directories: Directories, method: str, node_count: int) -> dict[str, float]:
    """Times `pj.fuse` with its defaults, on synthetic clusters with half of the nodes known."""
    embeddings, truth = synthetic.make_clusters(node_count, DIMENSIONS, DIMENSIONS)
    attributes = synthetic.mask_alternate_rows(truth)
    seconds = {}
    for key in ("first_seconds", "seconds"):  # the first call compiles
        start = time.perf_counter()
        np.asarray(pj.fuse(embeddings, attributes, method=method).fused)
        seconds[key] = time.perf_counter() - start
    return seconds


@functools.lru_cache(maxsize=1)
def _load_network(directories: Directories, dataset: str) -> Network:
    return DATASETS[dataset].load(directories.data)


@functools.lru_cache(maxsize=1)
def _load_embedded_network(directories: Directories, dataset: str, embedder: str) -> EmbeddedNetwork:
    network = _load_network(directories, dataset)
    embeddings = make_embedding_job(dataset, embedder).load_or_compute(directories)[embedder]
    attributes = normalize(network.compute_attributes()).astype(np.float32)
    return EmbeddedNetwork(normalize(embeddings).astype(np.float32), attributes, network.build_adjacency())


@functools.lru_cache(maxsize=1)
def _load_case(directories: Directories, dataset: str, embedder: str, rate: float, seed: int) -> Case:
    network = _load_embedded_network(directories, dataset, embedder)
    return Case(network, protocol.sample_known_mask(len(network.embeddings), rate, seed))
