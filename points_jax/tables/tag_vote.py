"""Ranks each node's tags where a column has more tags than features. It never holds nodes × tags.

The nearest tagged nodes vote, with kriging weights. A logistic model pools a tag's vote, its frequency and,
if it has a feature, the ensemble's estimate. No score of a fitted node depends on its own tags.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from points_jax.api.model import Result, get_scaled_embeddings
from points_jax.method import TopKClasses
from points_jax.neighbors import search
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import threads
from points_jax.runtime.arrays import pad_rows, split_rows
from points_jax.runtime.host import HostBackend, map_on_host
from points_jax.stats import glm
from points_jax.stats.knn_regression import compute_kriging_weights
from points_jax.tables.encoders.tags import TagsEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.schema import Schema

# These define the meaning of a stored `vote_logistic`.
_NEIGHBOR_COUNT, _DECAY, _NUGGET = 32, 1.5, 0.3
_SCORE_FLOOR = 0.01
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_TAG = 32, 3  # for each tag of an average row

_L2_PENALTY = 1.0
_PRIOR_WEIGHT = 0.5  # of one true and one false candidate, which keep the fit finite


class _Candidates(NamedTuple):
    """Each node's (n, k) top tags, padded with −1, and the three (n, k) inputs of their probabilities."""

    codes: np.ndarray
    votes: np.ndarray
    estimates: np.ndarray
    counts: np.ndarray

    def make_design(self) -> np.ndarray:
        """Returns the (n, k, 5) inputs of the logistic model."""
        logs = np.log(self.votes + _SCORE_FLOOR), np.log(self.estimates + _SCORE_FLOOR)
        return np.stack([self.votes, self.estimates, *logs, np.log(self.counts.clip(1))], axis=2)

    def calibrate(self, parameters: list[float]) -> TopKClasses:
        probabilities = np.empty(self.codes.shape, np.float32)
        for rows in split_rows(*self.codes.shape):
            logits = _Candidates._make(x[rows] for x in self).make_design() @ parameters[:-1] + parameters[-1]
            probabilities[rows] = scipy.special.expit(logits) * (self.codes[rows] >= 0)
        return TopKClasses(self.codes, probabilities, np.zeros(len(self.codes), np.float32))


def fit_tag_votes(
    schema: Schema, arrays: NodeArrays, fit: Result, cells: Mapping[str, pd.Series], node_indices: np.ndarray
) -> NodeArrays:
    """Fits the vote of each column that has more tags than features, in place.

    Args:
      arrays: those of `fit`.
      cells: each column's normalized cells, for the nodes at the ascending `node_indices`.

    Returns:
      `arrays`, with the held-out ranking of each such column appended to `top_k_classes`.
    """
    for encoder, span in schema:
        if not isinstance(encoder, TagsEncoder) or not encoder.rare_rates:
            continue
        voter_mask = cells[encoder.name].notna().to_numpy() & (fit.model.row_indices[node_indices] >= 0)
        if not voter_mask.any():
            if encoder.classifier_index is not None:  # a fit to a subset keeps the other columns' indices
                arrays = _append_ranking(arrays, TopKClasses._make(np.zeros((3, len(arrays.observed), 0))))
            continue
        voters, tags = node_indices[voter_mask], encoder.encode_sparse(cells[encoder.name][voter_mask])
        encoder.voters, encoder.voter_starts, encoder.voter_codes = voters, tags.indptr, tags.indices
        encoder.classifier_index = len(arrays.top_k_classes)
        candidates = _rank_fitted_nodes(encoder, _get_estimates(arrays, span), fit, arrays.representatives)
        report = fit.report
        assert report is not None
        row_mask = np.isin(report.rows, voters)
        rows, weights = report.rows[row_mask], report.importance_weights[report.groups[span.start]][row_mask]
        validation = _Candidates._make(part[rows] for part in candidates)
        _fit_calibration(encoder, validation, tags[np.searchsorted(voters, rows)], weights)
        arrays = _append_ranking(arrays, candidates.calibrate(encoder.vote_logistic))
    return arrays


def predict_tag_votes(schema: Schema, arrays: NodeArrays, result: Result) -> NodeArrays:
    """Appends the rankings of `fit_tag_votes` to the `arrays` of a `result` for new nodes."""
    for encoder, span in schema:
        if isinstance(encoder, TagsEncoder) and encoder.voters is not None:
            points, voter_points = _scale_points(result), get_scaled_embeddings(result.model, encoder.voters)
            index = search.build_subset_index(voter_points, np.arange(len(voter_points)))
            backend, no_self = HostBackend(eager=True), np.full(len(points), -1, np.int32)
            neighbors = backend.map_rows(
                search.query_index, points, no_self, index=index, k=_NEIGHBOR_COUNT, spec=backend.spec
            )
            held_out = scipy.sparse.csr_array((len(points), len(voter_points)), dtype=bool)
            estimates = _get_estimates(arrays, span)
            candidates = _rank_tags(encoder, estimates, points, voter_points, neighbors, held_out)
            arrays = _append_ranking(arrays, candidates.calibrate(encoder.vote_logistic))
    return arrays


def _append_ranking(arrays: NodeArrays, ranking: TopKClasses) -> NodeArrays:
    return arrays._replace(top_k_classes=(*arrays.top_k_classes, ranking))


def _scale_points(result: Result) -> np.ndarray:
    return map_on_host(result.model.embedding_scaling.transform, np.asarray(result.points))


def _get_estimates(arrays: NodeArrays, span: slice) -> np.ndarray:
    """Returns the standardized held-out features. The paper's methods only impute them for new nodes."""
    held_out = arrays.held_out[:, span]
    return arrays.attributes[:, span] if np.isnan(held_out[:, 0]).all() else held_out


def _rank_fitted_nodes(
    encoder: TagsEncoder, estimates: np.ndarray, fit: Result, representatives: np.ndarray
) -> _Candidates:
    """Calls `_rank_tags` without each node's own tags, nor those of the copies that it represents."""
    voters, points, backend = encoder.voters, _scale_points(fit), HostBackend(eager=True)
    assert voters is not None
    node_count, padded_count = len(points), backend.get_bucket_size(len(points))
    voter_mask = np.isin(np.arange(node_count), voters, kind="table")
    with threads.limit_blas_threads():
        (indices, distances), _ = search.build_knn_graph(
            backend, pad_rows(points, padded_count), node_count, _NEIGHBOR_COUNT, corpus_mask=voter_mask
        )
    positions = np.searchsorted(voters[:-1], np.asarray(indices)[:node_count])
    pairs = np.concatenate([voters, representatives[voters]]), np.tile(np.arange(len(voters)), 2)
    held_out = scipy.sparse.csr_array((np.ones(2 * len(voters), bool), pairs), (node_count, len(voters)))
    neighbors = Neighbors(positions, np.asarray(distances)[:node_count])
    return _rank_tags(encoder, estimates, points, points[voters], neighbors, held_out)


def _rank_tags(
    encoder: TagsEncoder,
    estimates: np.ndarray,
    points: np.ndarray,
    voter_points: np.ndarray,
    neighbors: Neighbors,
    held_out: "scipy.sparse.csr_array",
) -> _Candidates:
    """Selects and scores the candidate tags of n nodes.

    Args:
      estimates: (n, width) the ensemble's standardized features.
      points, voter_points: (n, d) and (voter_count, d) scaled embeddings.
      neighbors: (n, k) nearest voters.
      held_out: (n, voter_count) bool, the voters that each node must not see.
    """
    tags, width = encoder.voter_tags.astype(np.float32), encoder.width
    total_counts = np.bincount(tags.indices, minlength=tags.shape[1])
    # A tag near the cutoff has a feature only because of its rows, so its held-out estimates are too good.
    cutoff_count = np.sort(total_counts)[-width - 1]
    k = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_TAG * tags.nnz // len(voter_points))

    def rank_block(block: slice) -> _Candidates:
        indices, distances, excluded = neighbors.indices[block], neighbors.distances[block], held_out[block]
        rows = np.arange(len(indices)).repeat(indices.shape[1])
        distances = np.where(excluded[rows, indices.ravel()].reshape(indices.shape), np.inf, distances)
        weights = compute_kriging_weights(
            voter_points[indices] - points[block, None], distances, _DECAY, _NUGGET
        )
        votes = scipy.sparse.csr_array((weights.ravel(), (rows, indices.ravel())), excluded.shape) @ tags
        features = encoder.unscale_features(estimates[block]).clip(0, 1)
        likely = scipy.sparse.csr_array(features >= features.max(1, keepdims=True).clip(max=_SCORE_FLOOR))
        likely.resize(votes.shape)
        rows, codes = ((votes > 0) + likely).nonzero()
        entry_votes = votes[rows, codes].clip(0, 1)
        counts = total_counts[codes] - (excluded @ tags)[rows, codes]
        has_estimate = (codes < width) & (counts > cutoff_count)
        entry_estimates = np.where(has_estimate, features[rows, codes.clip(max=width - 1)], entry_votes)
        order = np.lexsort((codes, -entry_votes - entry_estimates, rows))
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        shape, top = (len(indices), k), ranks < k
        candidates = _Candidates(np.full(shape, -1, np.int32), *np.zeros((3, *shape), np.float32))
        for table, entries in zip(candidates, (codes, entry_votes, entry_estimates, counts), strict=True):
            table[rows[top], ranks[top]] = entries[order[top]]
        return candidates

    blocks = threads.thread_map(rank_block, split_rows(len(points), max(width, 4 * points.shape[1])))
    return _Candidates._make(map(np.concatenate, zip(*blocks, strict=True)))


def _fit_calibration(
    encoder: TagsEncoder, candidates: _Candidates, tags: "scipy.sparse.csr_array", weights: np.ndarray
) -> None:
    """Fits the probabilities and the threshold of `encoder` to the (n, tag_count) `tags` of held-out rows."""
    rows, ranks = np.nonzero(candidates.codes >= 0)
    true_mask = np.zeros(candidates.codes.shape, bool)
    true_mask[rows, ranks] = tags[rows, candidates.codes[rows, ranks]] if len(rows) else False
    outcomes = np.array([[0.0, 1.0]])
    prior = _Candidates(outcomes, outcomes, outcomes, outcomes).make_design()[0]
    slopes, intercept = glm.fit_glm(
        np.vstack([candidates.make_design()[rows, ranks], prior]),
        np.append(true_mask[rows, ranks], outcomes),
        np.append(weights[rows], [_PRIOR_WEIGHT] * 2),
        family="binomial",
        penalty=_L2_PENALTY,
    )
    encoder.vote_logistic = [*slopes.tolist(), float(intercept)]
    true_count, unlisted_counts = weights @ tags.sum(1), tags.shape[1] - (candidates.codes >= 0).sum(1)
    missed_count = true_count - weights @ true_mask.sum(1)
    encoder.unlisted_rate = float(
        (missed_count + _PRIOR_WEIGHT) / (weights @ unlisted_counts + tags.shape[1])
    )
    encoder.fit_threshold(
        candidates.calibrate(encoder.vote_logistic).probabilities, true_mask, true_count, weights
    )
