"""Ranks each node's classes for every category, of any size. It never holds nodes × classes."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import numpy as np

from points_jax.auto.base_learners.base import LearnerFit, NamedArrays, TrainingSample, select_held_out
from points_jax.auto.base_learners.regression import WIDE_KERNEL, ExactKernelRidge
from points_jax.auto.class_scores import CandidateClasses, ClassScorer, LogPool, fit_log_pool
from points_jax.auto.duplicates import DuplicateGroups, KnownNeighbors
from points_jax.auto.ensemble import Ensemble
from points_jax.auto.graph import GraphFit, GraphParams, compute_neighbor_weights, compute_views, sample_nodes
from points_jax.auto.preprocessing import NodeBatch
from points_jax.auto.stacking import split_by_copies
from points_jax.diagnostics.report import ValidationSet
from points_jax.method import Dataset, ImputedAttributes, Labels, MethodOutput, OneHot, TopKClasses
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime import ops, progress, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs
from points_jax.stats.discriminant import compute_stratified_cosines, fit_discriminant, is_balanced_few_shot
from points_jax.stats.kernel_ridge import MAX_CENTER_COUNT
from points_jax.stats.masked_matrix import MaskedMatrix

_MAX_DISCRIMINANT_ROWS = 1 << 16  # without copies; and then one row for each class that those lack
_SHRINKAGE_BY_VIEW = {"points": 0.0, "smoothed": 1.0}
_BLOCK_COPY_COUNT = 8  # of a block's nodes × classes that are held at once


@pytree
class ClassifierHead:
    """The classifier of one category.

    It starts from the ensemble's estimate of the `one_hot` columns, or without those from a vote of the
    nearest known nodes, whose (n,) `labels` it looks up. A node with a labeled copy gets the `copy_pool`.
    """

    scorer: Annotated[ClassScorer, StoredAs()]
    pool: Annotated[LogPool, StoredAs()]
    labels: Annotated[RowSharded[Array], StoredAs("labels")]
    one_hot: Annotated[OneHot | None, StoredAs(flag="one_hot")]
    copy_pool: Annotated[LogPool | None, StoredAs("copy_pool", flag="has_copy_pool")] = None


@pytree
class ClassifierParams:
    """One kernel regression of all categories' one-hot columns serves all `heads`, unless it did not help
    the ensemble.

    `decay` and `nugget` set the kriging weights of the vote.
    """

    heads: Annotated[tuple[ClassifierHead, ...], StoredAs()]
    kernel_arrays: Annotated[NamedArrays, StoredAs("kernel")]
    kernel_settings: Annotated[tuple[tuple[str, float | str], ...], StoredAs("kernel/settings")] = (
        static_field(tuple(WIDE_KERNEL.settings.items()))
    )
    decay: Annotated[float, StoredAs("vote/decay")] = static_field(2.5)
    nugget: Annotated[float, StoredAs("vote/nugget")] = static_field(0.3)


class _Inputs(NamedTuple):
    """`true_classes` is (n, heads). `sample_positions` index the rows of `_HeldOut`. −1 is none."""

    nodes: NodeBatch
    edges: WeightedEdges
    known: KnownNeighbors
    output: MethodOutput
    true_classes: Array
    sample_positions: Array


class _HeldOut(NamedTuple):
    """The known rows' `kernel` predictions and, for each head, their stratified `cosines`, if computed."""

    kernel: Array | None
    cosines: tuple[Array | None, ...]


class _ClassScores(NamedTuple):
    ranking: TopKClasses
    candidates: CandidateClasses


def fit_classifiers(
    backend: Backend,
    graph: GraphFit,
    groups: DuplicateGroups,
    output: MethodOutput,
    data: Dataset,
    sample: TrainingSample,
    validation: ValidationSet,
    ensemble: Ensemble,
) -> tuple[ClassifierParams, tuple[TopKClasses, ...]]:
    """Fits a head for each of `data.labels`, and ranks the classes of all nodes, given their `output`."""
    categories, known_indices = data.labels, data.known_indices
    if not categories:
        return ClassifierParams((), {}), ()
    progress.start_stage("classifying", 0.8)
    head_fits = [_fit_head(backend, graph, labels, known_indices, groups) for labels in categories]
    heads, true_classes = zip(*head_fits, strict=True)
    has_kernel = WIDE_KERNEL in ensemble.learners or not all(labels.one_hot for labels in categories)
    kernel_fit = _fit_kernel(sample, categories) if has_kernel else None
    kernel_arrays, kernel_held_out = kernel_fit or LearnerFit({})
    cosines = tuple(
        _cross_validate_cosines(sample, *pair) for pair in zip(categories, true_classes, strict=True)
    )
    positions = np.full(len(graph.nodes.points), -1, np.int32)
    positions[sample.indices] = np.arange(len(sample.indices))
    training_rows = backend.shard_rows((np.column_stack(true_classes), positions))
    inputs = _Inputs(graph.nodes, graph.edges, groups.known, output, *training_rows)
    params, indices = ClassifierParams(heads, kernel_arrays), validation.node_indices
    block_size = backend.spec.get_block_size(_BLOCK_COPY_COUNT * sum(x.class_count for x in categories))
    options: dict[str, Any] = {
        "graph": graph.params,
        "held_out": backend.to_device(_HeldOut(kernel_held_out, cosines)),
        "block_size": block_size,
        "keep": _get_rankings,
    }
    _, scores = backend.map_sample(_score_classes, inputs, indices=indices, params=params, **options)
    by_head = zip(heads, scores, categories, strict=True)
    heads = tuple(_fit_pools(*arguments, validation, groups) for arguments in by_head)
    params = dataclasses.replace(params, heads=heads)
    return params, backend.map_rows(_score_classes, inputs, params=params, **options)


def classify_nodes(
    params: ClassifierParams,
    graph: GraphParams,
    nodes: NodeBatch,
    edges: WeightedEdges,
    known: KnownNeighbors,
    output: MethodOutput,
) -> tuple[TopKClasses, ...]:
    """Ranks the classes of a block of nodes, for each head, given their imputed `output`."""
    if not params.heads:
        return ()
    true_classes = get_namespace(nodes.points).full((len(nodes.points), len(params.heads)), -1, np.int32)
    inputs = _Inputs(nodes, edges, known, output, true_classes, nodes.self_indices)
    return _get_rankings(_score_classes(inputs, params, graph, _HeldOut(None, (None,) * len(params.heads))))


def _score_classes(
    inputs: _Inputs, params: ClassifierParams, graph: GraphParams, held_out: _HeldOut
) -> tuple[_ClassScores, ...]:
    nodes, edges, known, output, true_classes, positions = inputs
    xp, views, votes = get_namespace(nodes.points), compute_views(graph, nodes, edges), None
    neighbors, _ = known.hold_out()
    copies = xp.where(known.find_copies(neighbors), neighbors.indices, -1)
    if any(head.one_hot is None for head in params.heads):
        weights = compute_neighbor_weights(nodes.points, neighbors, graph.points, params.decay, params.nugget)
        votes = WeightedEdges(neighbors.indices, weights)
    kernels: list[Array | None] = [None] * len(params.heads)
    if params.kernel_arrays:
        regression = ExactKernelRidge(WIDE_KERNEL.name, **dict(params.kernel_settings))
        fractions = regression.predict_from_views(params.kernel_arrays, views)
        if held_out.kernel is not None:
            fractions = select_held_out(held_out.kernel, positions, fractions)
        class_counts = [len(head.scorer.class_counts) for head in params.heads]
        kernels = xp.split(fractions, np.cumsum(class_counts)[:-1], 1)
    cosines = [None if table is None else table[positions] for table in held_out.cosines]
    by_head = zip(params.heads, true_classes.T, kernels, cosines, strict=True)
    return tuple(_apply_head(*arguments, views, output, copies, votes) for arguments in by_head)


def _apply_head(
    head: ClassifierHead,
    true_class: Array,
    kernel: Array | None,
    held_out_cosines: Array | None,
    views: NamedArrays,
    output: MethodOutput,
    copies: Array,
    votes: WeightedEdges | None,
) -> _ClassScores:
    xp, class_count, row_weight = get_namespace(true_class), len(head.scorer.class_counts), None
    if head.one_hot is None:
        assert votes is not None
        estimate = ops.row_bincount(ring.gather_rows(head.labels, votes.indices), votes.weights, class_count)
    else:
        estimate, row_weight = _estimate_one_hot(head.one_hot, head.scorer.class_counts, output)
    candidates = head.scorer(views, true_class, estimate, kernel, held_out_cosines)
    ranking = head.pool(candidates, class_count)
    if head.copy_pool is not None:
        is_copied = ((copies >= 0) & (ring.gather_rows(head.labels, xp.maximum(copies, 0)) >= 0)).any(1)
        _, probabilities, unseen = head.copy_pool(candidates, class_count)
        probabilities = xp.where(is_copied[:, None], probabilities, ranking.probabilities)
        ranking = TopKClasses(
            ranking.classes, probabilities, xp.where(is_copied, unseen, ranking.unseen_probability)
        )
    if row_weight is not None:
        listed = xp.take_along_axis(xp.maximum(estimate, 1e-6), candidates.classes, axis=1)
        fractions = WeightedEdges(candidates.classes, listed * (candidates.classes >= 0)).normalize_weights()
        correction = row_weight[:, None] * (fractions.weights - ranking.probabilities)
        ranking = ranking._replace(probabilities=ranking.probabilities + correction)
    return _ClassScores(ranking, candidates)


def _estimate_one_hot(
    one_hot: OneHot, class_counts: Array, output: MethodOutput
) -> tuple[Array, Array | None]:
    """Returns the class fractions, and how far the row's observed values determine the class.

    The pool cannot learn the latter from held-out rows.
    """
    values, estimates = (part[:, one_hot.columns] for part in ImputedAttributes.from_output(output))
    if output.residual_variance_ratio.shape[1] == 1:
        return one_hot.to_fractions(estimates), None
    variance_ratio = output.residual_variance_ratio[:, one_hot.columns] @ (class_counts / class_counts.sum())
    xp, is_missing = get_namespace(variance_ratio), variance_ratio > 0
    fractions = one_hot.to_fractions(xp.where(is_missing[:, None], values, estimates))
    return fractions, xp.where(is_missing, xp.square(1 - variance_ratio), 0)


def _get_rankings(scores: tuple[_ClassScores, ...]) -> tuple[TopKClasses, ...]:
    return tuple(head_scores.ranking for head_scores in scores)


def _fit_head(
    backend: Backend, graph: GraphFit, labels: Labels, known_indices: np.ndarray, groups: DuplicateGroups
) -> tuple[ClassifierHead, np.ndarray]:
    """Returns a head with an initial pool, and the class that each node was fitted as, or −1."""
    indices, padded_count = known_indices[labels.codes[known_indices] >= 0], len(graph.nodes.points)
    is_distinct = groups.is_representative(indices)
    indices = indices[np.argsort(~is_distinct, stable=True)]
    fitted_count = min(is_distinct.sum(), _MAX_DISCRIMINANT_ROWS)
    first_rows = np.unique(labels.codes[indices], return_index=True)[1]
    indices = np.concatenate([indices[:fitted_count], indices[first_rows[first_rows >= fitted_count]]])
    true_class = np.full(padded_count, -1, np.int32)
    true_class[indices] = labels.codes[indices]
    classes, views = true_class[indices], sample_nodes(backend, graph, indices).views
    counts = np.bincount(classes, minlength=labels.class_count).astype(np.float32)
    plain, smoothed = (
        fit_discriminant(views[view], classes, counts, shrinkage)
        for view, shrinkage in _SHRINKAGE_BY_VIEW.items()
    )
    scorer = ClassScorer(counts, plain, smoothed)
    table = RowSharded[Array](backend.shard_rows(pad_rows(labels.codes, padded_count, -1)))
    pool = LogPool.make_initial()
    copy_pool = pool if groups.has_copies else None
    return ClassifierHead(scorer, pool, table, labels.one_hot, copy_pool), true_class


def _fit_kernel(sample: TrainingSample, categories: tuple[Labels, ...]) -> LearnerFit | None:
    """Regresses the one-hot columns of all `categories`. Returns None if the fit fails."""
    codes = [labels.codes[sample.indices[:MAX_CENTER_COUNT], None] for labels in categories]
    widths = [labels.class_count for labels in categories]
    one_hots = [column == np.arange(width) for column, width in zip(codes, widths, strict=True)]
    values = np.hstack(one_hots, dtype=np.float32)
    targets = MaskedMatrix(values, np.repeat(np.hstack(codes) >= 0, widths, axis=1))
    return WIDE_KERNEL.fit(sample._replace(attributes=targets))


def _cross_validate_cosines(
    sample: TrainingSample, labels: Labels, true_class: np.ndarray
) -> np.ndarray | None:
    """Returns the padded `sample`'s (n, 2, classes) stratified cosines, or None if leave-one-out suffices."""
    codes, class_count = labels.codes[sample.indices], labels.class_count
    labeled_mask = true_class[sample.indices] >= 0
    counts = np.bincount(codes[labeled_mask], minlength=class_count)
    if len(codes) > 2 * MAX_CENTER_COUNT or not is_balanced_few_shot(counts):
        return None
    cosines = np.zeros((len(codes), 2, class_count), np.float32)
    for index, (view, shrinkage) in enumerate(_SHRINKAGE_BY_VIEW.items()):
        points, classes = sample.views[view][labeled_mask], codes[labeled_mask]
        cosines[labeled_mask, index] = compute_stratified_cosines(points, classes, class_count, shrinkage)
    return sample.fitter.pad_rows(cosines, 2 * MAX_CENTER_COUNT)


def _fit_pools(
    head: ClassifierHead,
    scores: _ClassScores,
    labels: Labels,
    validation: ValidationSet,
    groups: DuplicateGroups,
) -> ClassifierHead:
    """Fits the pool on the isolated validation rows, and the `copy_pool` on any others."""
    indices, shifts = validation.node_indices, validation.shifts
    codes, weights = labels.codes[indices], shifts.by_group[shifts.column_groups[labels.column]].weights
    class_counts, is_isolated = np.asarray(head.scorer.class_counts), groups.isolated_mask[indices]
    is_singleton = (class_counts[codes] == 1) & groups.is_representative(indices)
    labeled_rows = np.flatnonzero(codes >= 0)

    def fit_pool(subset: slice) -> LogPool:
        rows = labeled_rows[subset]
        candidates = CandidateClasses._make(part[rows] for part in scores.candidates)
        return fit_log_pool(candidates, codes[rows], is_singleton[rows], class_counts, weights[rows])

    pool, *copy_pools = map(
        fit_pool, split_by_copies(is_isolated[labeled_rows].sum(), len(labeled_rows), groups.has_copies)
    )
    return dataclasses.replace(head, pool=pool, copy_pool=next(iter(copy_pools), None))
