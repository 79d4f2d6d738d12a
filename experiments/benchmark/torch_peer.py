"""Exact search and the paper's solver in PyTorch. Import this module only if `torch` is installed."""

import numpy as np
import torch

import points_jax as pj

_BLOCK_BYTES = 1 << 32  # the largest temporary array


def search_neighbors(
    queries: np.ndarray, corpus: np.ndarray, k: int, *, dtype: str, device: str = "cuda"
) -> np.ndarray:
    """Finds each query's `k` nearest corpus rows, from NumPy input to NumPy output.

    Args:
      queries: (query_count, d) float32.
      corpus: (corpus_count, d) float32.
      k: at most `corpus_count`.
      dtype: "float32", or "float16" to select candidates in float16 and re-rank them in float32.
      device: PyTorch's name for the device.

    Returns:
      (query_count, k) corpus indices, sorted by distance.
    """
    device_corpus = torch.tensor(corpus, device=device)
    device_queries = device_corpus if queries is corpus else torch.tensor(queries, device=device)
    return _search_tensors(device_queries, device_corpus, k, dtype).cpu().numpy()


def solve_points(
    embeddings: np.ndarray, attributes: np.ndarray, config: pj.Config, *, dtype: str, device: str = "cuda"
) -> np.ndarray:
    """Computes `peers.solve_with_faiss`. `dtype` applies to the searches; the rest is float32."""
    points, targets = (torch.tensor(block, device=device) for block in (embeddings, attributes))
    known_mask = ~targets[:, 0].isnan()
    observed = targets[known_mask]
    mean, scale = observed.mean(0), observed.var(0, correction=0).sum().sqrt()
    observed = (observed - mean) / scale
    points = (points - points.mean(0)) / points.var(0, correction=0).sum().sqrt()

    known_mean = points[known_mask].mean(0)
    design = points[known_mask] - known_mean
    gram = design.T @ design + torch.eye(design.shape[1], device=device)
    completed = (points - known_mean) @ torch.linalg.solve(gram, design.T @ observed)
    completed[known_mask] = observed

    k, is_light = config.neighbors, config.method == "light"
    # Each row is assumed to be its own nearest neighbor.
    candidates = _search_tensors(points, points, (config.candidates if is_light else k) + 1, dtype)[:, 1:]
    embedding_distances = _compute_candidate_distances(points, points, candidates)
    graph, inverse_gram = candidates[:, :k], torch.linalg.inv(points.T @ points)
    for _ in range(config.iterations):
        neighbor_sums = completed[graph].sum(1)
        neighbor_sums.index_add_(0, graph.flatten(), completed.repeat_interleave(k, dim=0))
        degrees = k + torch.bincount(graph.flatten(), minlength=len(graph))
        linear = points @ (inverse_gram @ (points.T @ completed)) + completed.mean(0)
        completed = (linear + neighbor_sums / 2) / (1 + degrees[:, None] / 2)
        completed[known_mask] = observed
        if is_light:
            distances = embedding_distances + _compute_candidate_distances(completed, completed, candidates)
            graph = candidates.gather(1, distances.topk(k, largest=False).indices)
        else:
            joint = torch.cat([points, completed], dim=1)
            graph = _search_tensors(joint, joint, k + 1, dtype)[:, 1:]
    return (completed * scale + mean).cpu().numpy()


def _search_tensors(queries: torch.Tensor, corpus: torch.Tensor, k: int, dtype: str) -> torch.Tensor:
    if dtype == "float32":
        return _select_nearest(queries, corpus, k, torch.float32)
    # Centering and scaling keep the order of distances, and prevent overflow and cancellation in float16.
    mean, scale = corpus.mean(0), corpus.var(0, correction=0).sum().sqrt()
    scaled_corpus = (corpus - mean) / scale
    scaled_queries = scaled_corpus if queries is corpus else (queries - mean) / scale
    candidates = _select_nearest(scaled_queries, scaled_corpus, min(2 * k + 8, len(corpus)), torch.float16)
    distances = _compute_candidate_distances(queries, corpus, candidates)
    return candidates.gather(1, distances.topk(k, largest=False).indices)


def _select_nearest(queries: torch.Tensor, corpus: torch.Tensor, k: int, dtype: torch.dtype) -> torch.Tensor:
    """Runs one product and one `topk` per block. `cdist` would make two more passes over the distances."""
    bias, transposed = corpus.square().sum(1).to(dtype), corpus.to(dtype).T
    blocks = queries.to(dtype).split(max(1, _BLOCK_BYTES // (dtype.itemsize * len(corpus))))
    nearest = [torch.addmm(bias, block, transposed, alpha=-2).topk(k, largest=False) for block in blocks]
    return torch.cat([result.indices for result in nearest])


def _compute_candidate_distances(
    queries: torch.Tensor, corpus: torch.Tensor, candidates: torch.Tensor
) -> torch.Tensor:
    """Computes the float32 squared distance from each query to its row of `candidates`."""
    block_size = max(1, _BLOCK_BYTES // (4 * candidates.shape[1] * corpus.shape[1]))
    blocks = zip(queries.split(block_size), candidates.split(block_size), strict=True)
    return torch.cat([corpus[indices].sub_(block[:, None]).square_().sum(2) for block, indices in blocks])
