"""Other libraries' implementations of the workloads. Each library is imported only if it is installed."""

import functools
import importlib.util
import math
import os
import pathlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import numpy as np
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors

import points_jax as pj

# (queries, corpus, k) to the indices of each query's k nearest corpus rows, sorted by distance.
type Search = Callable[[np.ndarray, np.ndarray, int], np.ndarray]
# (embeddings, attributes with NaN rows, config) to the completed attributes.
type Solver = Callable[[np.ndarray, np.ndarray, pj.Config], np.ndarray]

TORCH_DTYPES = {"PyTorch (float32)": "float32", "PyTorch (float16)": "float16"}  # by tool name
_IVF_TARGET_RECALL = 0.95
_OPENBLAS_KERNELS = {"avx512vl": "SkylakeX", "avx2": "Haswell"}  # by CPU flag, fastest first


def find_exact_searches() -> dict[str, Search]:
    """Returns the installed exact searches, by tool name."""
    searches: dict[str, Search] = {"FAISS": _search_faiss_flat} if importlib.util.find_spec("faiss") else {}
    return searches | {"scikit-learn": _search_sklearn} | _bind_torch_dtypes("search_neighbors")


def find_approximate_searches(corpus: np.ndarray, k: int) -> Iterator[tuple[str, Search]]:
    """Yields the installed approximate searches. They are valid only with `corpus` as the queries."""
    if importlib.util.find_spec("faiss"):
        yield "FAISS IVF", functools.partial(_search_faiss_ivf, probe_count=_tune_probe_count(corpus, k))
        yield "FAISS HNSW", _search_faiss_hnsw
    if importlib.util.find_spec("pynndescent"):
        yield "pynndescent", _search_pynndescent


def find_solvers() -> dict[str, Solver]:
    """Returns the installed solvers, by the tool name of the exact search that each uses."""
    solvers: dict[str, Solver] = {"FAISS": solve_with_faiss} if importlib.util.find_spec("faiss") else {}
    return solvers | _bind_torch_dtypes("solve_points")


def compute_recall(
    indices: np.ndarray, queries: np.ndarray, corpus: np.ndarray, k: int, *, skip_self: bool
) -> float:
    """Returns the recall@`k` of `indices`, a row for each query, against a float64 brute-force search.

    With `skip_self`, the queries are corpus rows, and a row's match with itself does not count.
    """
    expected = _search_sklearn(queries.astype(float), corpus.astype(float), k + skip_self)[:, -k:]
    return float((expected[:, :, None] == indices[:, None]).any(2).mean())


def solve_with_faiss(embeddings: np.ndarray, attributes: np.ndarray, config: pj.Config) -> np.ndarray:
    """Completes `attributes` by the paper's method, with the scaling and the steps of `pj.fuse`."""
    faiss = _import_faiss()
    known_mask = ~np.isnan(attributes[:, 0])
    mean, scale = attributes[known_mask].mean(0), attributes[known_mask].var(0).sum() ** 0.5
    points = (embeddings - embeddings.mean(0)) / embeddings.var(0).sum() ** 0.5
    observed = (attributes[known_mask] - mean) / scale
    completed = Ridge().fit(points[known_mask], observed).predict(points)
    completed[known_mask] = observed

    k, is_light = config.neighbors, config.method == "light"
    # Each row is assumed to be its own nearest neighbor.
    neighbors = faiss.knn(points, points, (config.candidates if is_light else k) + 1)
    embedding_distances, candidates = (np.ascontiguousarray(array[:, 1:]) for array in neighbors)
    graph, inverse_gram = candidates[:, :k], np.linalg.inv(points.T @ points)
    for _ in range(config.iterations):
        weights, row_offsets = np.full(graph.size, 0.5, np.float32), np.arange(0, graph.size + 1, k)
        edges = scipy.sparse.csr_array((weights, graph.ravel(), row_offsets), (len(graph), len(graph)))
        edges += edges.T
        linear = points @ (inverse_gram @ (points.T @ completed)) + completed.mean(0)
        completed = (linear + edges @ completed) / (1 + edges.sum(1)[:, None])
        completed[known_mask] = observed
        if is_light:
            distances = np.empty(candidates.shape, np.float32)
            pointers = map(faiss.swig_ptr, (distances, completed, completed, candidates))
            faiss.fvec_L2sqr_by_idx(*pointers, completed.shape[1], *candidates.shape)
            nearest = np.argpartition(embedding_distances + distances, k - 1)[:, :k]
            graph = np.take_along_axis(candidates, nearest, 1)
        else:
            joint = np.hstack([points, completed])
            graph = _search_faiss_flat(joint, joint, k + 1)[:, 1:]
    return completed * scale + mean


def _bind_torch_dtypes(function_name: str) -> dict[str, Any]:
    """Returns a function of `torch_peer` for each of `TORCH_DTYPES`, or none without a GPU and PyTorch."""
    if jax.default_backend() != "gpu" or not importlib.util.find_spec("torch"):
        return {}
    function = getattr(importlib.import_module("experiments.benchmark.torch_peer"), function_name)
    return {tool: functools.partial(function, dtype=dtype) for tool, dtype in TORCH_DTYPES.items()}


@functools.cache
def _import_faiss() -> ModuleType:
    """Imports FAISS with the fastest kernels: its wheel's old OpenBLAS does not detect newer CPUs."""
    cpu_info = pathlib.Path("/proc/cpuinfo")
    cpu_flags = cpu_info.read_text().split() if cpu_info.exists() else []
    with mock.patch.dict(os.environ):  # OpenBLAS reads these variables once, when it loads
        if kernel := next((name for flag, name in _OPENBLAS_KERNELS.items() if flag in cpu_flags), None):
            os.environ["OPENBLAS_CORETYPE"] = kernel
            os.environ.pop("OPENBLAS_L2_SIZE", None)
        return importlib.import_module("faiss")


def _search_faiss_flat(queries: np.ndarray, corpus: np.ndarray, k: int) -> np.ndarray:
    return _import_faiss().knn(queries, corpus, k)[1]


def _search_sklearn(queries: np.ndarray, corpus: np.ndarray, k: int) -> np.ndarray:
    return NearestNeighbors(n_neighbors=k, algorithm="brute").fit(corpus).kneighbors(queries)[1]


def _search_pynndescent(_queries: np.ndarray, corpus: np.ndarray, k: int) -> np.ndarray:
    from pynndescent import NNDescent

    return NNDescent(corpus, n_neighbors=max(k, 15), n_jobs=-1).neighbor_graph[0][:, :k]


def _search_faiss_hnsw(queries: np.ndarray, corpus: np.ndarray, k: int) -> np.ndarray:
    index = _import_faiss().IndexHNSWFlat(corpus.shape[1], 16)
    index.hnsw.efSearch = max(32, k)
    index.add(corpus)
    return index.search(queries, k)[1]


def _search_faiss_ivf(queries: np.ndarray, corpus: np.ndarray, k: int, probe_count: int) -> np.ndarray:
    index = _build_ivf_index(corpus)
    index.nprobe = probe_count
    return index.search(queries, k)[1]


def _build_ivf_index(corpus: np.ndarray) -> Any:
    """Builds the index with few k-means iterations, since training is part of the measured time."""
    index = _import_faiss().index_factory(corpus.shape[1], f"IVF{2 * math.isqrt(len(corpus))},Flat")
    index.cp.niter, index.cp.min_points_per_centroid = 6, 1
    index.train(corpus)
    index.add(corpus)
    return index


def _tune_probe_count(corpus: np.ndarray, k: int) -> int:
    """Raises `nprobe` until a sample reaches `_IVF_TARGET_RECALL`. This is not part of the measured time."""
    index, sample = _build_ivf_index(corpus), corpus[:: len(corpus) // 2000 + 1].copy()
    expected = _search_faiss_flat(sample, corpus, k + 1)[:, 1:, None]
    while (expected == index.search(sample, k + 1)[1][:, None]).any(2).mean() < _IVF_TARGET_RECALL:
        index.nprobe += index.nprobe // 4 + 1
    return index.nprobe
