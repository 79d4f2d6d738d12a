"""Tests for covariate shift: between known and unknown nodes, and in where each column is observed."""

import numpy as np

from points_jax.auto.base_learners.base import TrainingSample
from points_jax.auto.duplicates import DuplicateGroups
from points_jax.auto.graph import GraphFit, sample_nodes
from points_jax.diagnostics import covariate_shift
from points_jax.diagnostics.covariate_shift import MIN_SAMPLE_SIZE, GroupedShifts
from points_jax.method import Dataset
from points_jax.stats.kernel_ridge import compute_bandwidth, compute_gaussian_kernel, fit_nystrom
from points_jax.stats.masked_matrix import MaskedMatrix

_MIN_TARGET_COUNT = 8  # targets are padded to so many columns, so that both tests share a program
_MAX_GROUP_COUNT = 256
_Z_THRESHOLD = 3.5


def detect_covariate_shift(
    training: TrainingSample,
    graph: GraphFit,
    duplicates: DuplicateGroups,
    data: Dataset,
    validation_indices: np.ndarray,
    unknown_indices: np.ndarray,
) -> GroupedShifts:
    """Compares the validation set with the unknown nodes, overall and for each pattern of missing values.

    A group of copies counts once, as known, observed or missing like a random one of its members.

    Args:
      training: its first rows are those at `validation_indices`.
      unknown_indices: a random sample of the unknown nodes that `duplicates.draw_members` returns.
    """
    validation_count, unknown_count = len(validation_indices), len(unknown_indices)
    backend, indices = training.fitter.backend, np.append(validation_indices, unknown_indices)
    sample = sample_nodes(backend, graph, indices)
    embeddings, unknown_mask = sample.views["embeddings"], data.counts.by_node == 0
    members = duplicates.draw_members(backend, graph, validation_indices)
    scores, is_compared = np.zeros((len(embeddings), 0)), ~unknown_mask[members]
    overall = covariate_shift.make_zero_shift(validation_count)
    if min(is_compared.sum(), unknown_count) >= MIN_SAMPLE_SIZE:
        is_unknown = np.arange(len(embeddings))[:, None] >= validation_count
        is_distinct = backend.gather_to_host(graph.distances, indices) > duplicates.radii[indices, None]
        edges = sample.edges._replace(weights=is_distinct * (sample.edges.weights + 1e-3)).normalize_weights()
        unknown_fraction = (edges.weights * unknown_mask[edges.indices]).sum(1)
        scores = np.column_stack([_predict_labels(training, embeddings, is_unknown), unknown_fraction])
        known, unknown = np.split(scores, [validation_count])
        overall = covariate_shift.detect_covariate_shift(known, known[is_compared], unknown)
    mask = np.asarray(training.attributes.mask[:validation_count])
    groups = np.zeros(len(data.counts.by_column), int)
    if mask.shape[1] == 1:
        return GroupedShifts((overall,), groups)

    # A column is missing in some known nodes and in all unknown ones. Sample both at the same rate.
    known_rate = validation_count / len(data.known_indices)
    unknown_rate = unknown_count / max(unknown_mask.sum(), 1) or 1.0
    known_rows = slice(round(validation_count * min(known_rate, unknown_rate) / known_rate))
    unknown_rows = slice(round(unknown_count * min(known_rate, unknown_rate) / unknown_rate))
    shifts, member_mask = [overall], backend.gather_to_host(data.attributes.mask, members)
    for columns, pattern_scores in _find_predictable_patterns(training, embeddings, mask):
        is_observed = member_mask[:, columns[0]]
        known, unknown = np.split(np.column_stack([scores, pattern_scores]), [validation_count])
        missing = np.vstack(
            [known[known_rows][(is_compared & ~is_observed)[known_rows]], unknown[unknown_rows]]
        )
        if min(is_observed.sum(), len(missing)) >= MIN_SAMPLE_SIZE:
            groups[columns] = len(shifts)
            shifts.append(
                covariate_shift.detect_covariate_shift(
                    known, known[is_observed], missing, mask[:, columns[0]]
                )
            )
    return GroupedShifts(tuple(shifts), groups)


def _predict_labels(training: TrainingSample, embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Regresses the `labels` of the leading rows, and predicts all rows: the leading ones held out."""
    row_count, landmarks = len(embeddings), training.landmarks["embeddings"]
    labeled_count, width = labels.shape
    values = np.zeros((row_count, max(width, _MIN_TARGET_COUNT)), np.float32)
    values[:labeled_count, :width] = labels
    targets = MaskedMatrix(values, np.arange(row_count)[:, None] < labeled_count)
    decay = np.asarray(1 / compute_bandwidth(landmarks), np.float32)
    fitted = training.fitter.fit(fit_nystrom, embeddings, targets, landmarks=landmarks, decay=decay)
    if fitted is None or fitted.held_out is None:
        return np.zeros((row_count, width))
    features = compute_gaussian_kernel(embeddings[labeled_count:], landmarks, decay)
    unlabeled = features @ fitted.arrays["weights"] + fitted.arrays["intercept"]
    return np.vstack([fitted.held_out[:labeled_count], unlabeled])[:, :width]


def _find_predictable_patterns(
    training: TrainingSample, embeddings: np.ndarray, mask: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each group of columns whose missingness the embeddings predict, with that prediction."""
    counts = mask.sum(0)
    columns = np.flatnonzero(np.minimum(counts, len(mask) - counts) >= MIN_SAMPLE_SIZE)
    if not len(columns):
        return []
    _, first_columns, patterns = np.unique(np.packbits(mask[:, columns], 0), True, True, axis=1)
    missing_mask = ~mask[:, columns[first_columns]]
    predictions = _predict_labels(training, embeddings, missing_mask)
    predicted, actual = (x - x.mean(0) for x in (predictions[: len(mask)], missing_mask.astype(np.float32)))
    z_scores = (predicted * actual).sum(0) / np.sqrt(np.square(predicted * actual).sum(0) + 1e-30)
    ranked = np.argsort(-z_scores)[:_MAX_GROUP_COUNT]
    return [(columns[patterns == i], predictions[:, i]) for i in ranked if z_scores[i] > _Z_THRESHOLD]
