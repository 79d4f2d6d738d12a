"""Fits the ensemble on samples of the known nodes, validates it, and estimates every fitted node."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from points_jax.auto import stacking
from points_jax.auto.base_learners import find_learners
from points_jax.auto.base_learners.base import (
    BaseLearner,
    LearnerFit,
    ReferenceNodes,
    SampleFitter,
    TrainingSample,
)
from points_jax.auto.base_learners.neighbors import NeighborMean
from points_jax.auto.covariate_shift import detect_covariate_shift
from points_jax.auto.duplicates import DuplicateGroups
from points_jax.auto.ensemble import (
    Ensemble,
    EnsembleInputs,
    Estimate,
    OutOfFold,
    StackedPrediction,
    predict_stacked,
)
from points_jax.auto.graph import GraphFit, sample_nodes
from points_jax.auto.stacking import Stacking, StackingSample
from points_jax.diagnostics.report import ValidationSet
from points_jax.method import Dataset
from points_jax.runtime import progress, threads
from points_jax.runtime.arrays import RowSharded
from points_jax.runtime.backend import Backend
from points_jax.stats.kernel_ridge import LANDMARK_COUNT

type _LearnerFits = dict[BaseLearner, LearnerFit]

MAX_TRAINING_SIZE = 1 << 15  # more rows do not improve a few hundred coefficients
MAX_VALIDATION_SIZE = 1 << 13  # halved for each doubling of the attributes' width past the next constant
_MAX_NARROW_COLUMN_COUNT = 256
_MIN_VALIDATION_SIZE = 1024
_MAX_UNPRUNED_COUNT = 1 << 13  # known rows, up to which costly learners are kept whatever they add


class EnsembleFit(NamedTuple):
    """A fitted ensemble.

    Attributes:
      estimate: for all the fitted nodes.
      validation: its first `isolated_count` rows were predicted without any copy, and the others with one.
      validation_distances: (validation rows, k), to their nearest known nodes.
      unknown_indices: the sample of unknown nodes that the isolated rows were compared with.
      sample: what the learners were trained on.
    """

    ensemble: Ensemble
    estimate: Estimate
    validation: ValidationSet
    isolated_count: int
    validation_distances: np.ndarray
    unknown_indices: np.ndarray
    sample: TrainingSample


def fit_ensemble(
    backend: Backend,
    graph: GraphFit,
    groups: DuplicateGroups,
    data: Dataset,
    *,
    knn_error: float,
    seed: int,
) -> EnsembleFit:
    """Trains on the first of the shuffled `data.known_indices`. The validation set is the first of those."""
    counts, rng, padded_count = data.counts, np.random.default_rng(seed + 1), len(graph.nodes.points)
    column_count = len(counts.by_column)
    halvings = (column_count // (_MAX_NARROW_COLUMN_COUNT + 1)).bit_length()
    validation_size = max(MAX_VALIDATION_SIZE >> halvings, _MIN_VALIDATION_SIZE)
    indices, isolated_count, validation_count = groups.order_for_validation(
        data.known_indices, validation_size
    )
    indices, validation_indices = indices[:MAX_TRAINING_SIZE], indices[:validation_count]
    positions = np.full(padded_count, -1, np.int32)
    positions[indices] = np.arange(len(indices))
    landmark_indices = np.resize(rng.permutation(counts.node_count), LANDMARK_COUNT)
    unknown_mask = (counts.by_node == 0) & ~data.zero_embedding_mask
    unknown_indices = rng.permutation(np.flatnonzero(unknown_mask))[: MAX_VALIDATION_SIZE // 2]
    unknown_indices = unknown_indices[groups.draw_members(backend, graph, unknown_indices) == unknown_indices]
    progress.start_stage("validating", 0.5)
    has_missing_values = data.attributes.mask.shape[1] > 1
    fitter = SampleFitter(backend, min(padded_count, MAX_TRAINING_SIZE), column_count, has_missing_values)
    known, copies = groups.known, None
    if not groups.is_representative(indices).all():
        neighbors, held_out_mask = backend.gather_to_host(known, indices).hold_out()
        copies = np.where(held_out_mask, positions[neighbors.indices], -1)
    sample = TrainingSample(
        indices=indices,
        views=sample_nodes(backend, graph, indices).views,
        landmarks=sample_nodes(backend, graph, landmark_indices).views,
        attributes=backend.gather_to_host(data.attributes, indices),
        knn_error=knn_error,
        fitter=fitter,
        distinct_mask=groups.is_representative(indices),
        copies=copies,
    )
    shifts = detect_covariate_shift(sample, graph, groups, data, indices[:isolated_count], unknown_indices)
    inputs = EnsembleInputs(graph.nodes, graph.edges, known, backend.shard_rows(data.attributes))
    targets, mask = (np.asarray(part[:validation_count]) for part in sample.attributes)
    weights = np.pad(shifts.by_group[0].weights, (0, validation_count - isolated_count), constant_values=1)
    subsets = stacking.split_by_copies(isolated_count, validation_count, groups.has_copies)
    rows = inputs, backend.shard_rows(positions)
    width = graph.nodes.points.shape[1] + column_count
    block_size = backend.spec.get_block_size(known.neighbors.indices.shape[1] * width)
    options: dict[str, Any] = {"graph": graph.params, "block_size": block_size, "keep": _get_estimate}

    def initialize_ensemble(fits: _LearnerFits) -> tuple[Ensemble, OutOfFold]:
        ensemble = _build_ensemble(fits, inputs, data, shifts.first_column_indices, groups.has_copies)
        zeros = np.zeros((stacking.FOLD_COUNT + 1, *ensemble.stacking.by_column.shape), np.float32)
        held_out = {learner.name: fit.held_out for learner, fit in fits.items() if fit.held_out is not None}
        stacked = fitter.pad_rows(np.zeros_like(targets), MAX_VALIDATION_SIZE)
        by_learner, count = backend.to_device(held_out), np.int32(validation_count)
        return ensemble, OutOfFold(by_learner, (zeros,) * len(subsets), stacked, count)

    def predict_validation_set(out_of_fold: OutOfFold) -> tuple[StackingSample, np.ndarray, np.ndarray]:
        (inputs, _), (_, predictions, mean, copied_mask) = backend.map_sample(
            predict_stacked,
            *rows,
            indices=validation_indices,
            ensemble=ensemble,
            out_of_fold=out_of_fold,
            **options,
        )
        names = ensemble.stacking.second_names
        predicted = StackingSample(names, predictions, targets - mean, mask, weights, copied_mask)
        return predicted, mean, inputs.known.hold_out()[0].distances

    # The second level's learners need the first level's weights, so the validation set is predicted twice.
    fits = _fit_learners(sample)
    ensemble, out_of_fold = initialize_ensemble(fits)
    first_pass = predict_validation_set(out_of_fold)[0]
    if len(data.known_indices) > _MAX_UNPRUNED_COUNT:
        costly_names = [learner.name for learner in fits if learner.is_costly]
        names = stacking.eliminate_learners(first_pass, ensemble.stacking.first_names, costly_names)
        ensemble, out_of_fold = initialize_ensemble({x: fits[x] for x in fits if x.name not in names})
    del fits
    first_names = ensemble.stacking.first_names
    by_column = tuple(stacking.fit_column_weights(first_pass.select_rows(x), first_names) for x in subsets)
    del first_pass
    out_of_fold = out_of_fold._replace(column_weights=by_column)
    stacking_sample, mean, distances = predict_validation_set(out_of_fold)
    by_band = [stacking.fit_band_weights(stacking_sample.select_rows(subset)) for subset in subsets]
    stackings = [
        dataclasses.replace(ensemble.stacking, by_column=columns[-1], by_band=bands[-1])
        for columns, bands in zip(by_column, by_band, strict=True)
    ]
    ensemble = ensemble.replace_stackings(*stackings)

    progress.start_stage("completing", 0.7)
    stacked = [stacking.combine_out_of_fold(bands, stacking_sample.predictions) for bands in by_band]
    stacked = fitter.pad_rows(
        np.where(stacking_sample.copied_mask, stacked[-1], stacked[0]), MAX_VALIDATION_SIZE
    )
    out_of_fold = out_of_fold._replace(stacked=stacked)
    estimate = backend.map_rows(predict_stacked, *rows, ensemble=ensemble, out_of_fold=out_of_fold, **options)
    features = backend.gather_to_host(estimate.error_features, validation_indices)
    baselines = _predict_baselines(ensemble, stacking_sample, mean)
    validation = ValidationSet(
        validation_indices, targets, mask, baselines, features, shifts.append_rows(weights[isolated_count:])
    )
    return EnsembleFit(ensemble, estimate, validation, isolated_count, distances, unknown_indices, sample)


def _get_estimate(prediction: StackedPrediction) -> Estimate:
    return prediction.estimate


def _fit_learners(sample: TrainingSample) -> _LearnerFits:
    learners = find_learners()
    fits = threads.thread_map(lambda learner: learner.fit(sample), learners)
    return {learner: fit for learner, fit in zip(learners, fits, strict=True) if fit is not None}


def _build_ensemble(
    fits: _LearnerFits, inputs: EnsembleInputs, data: Dataset, shifted_columns: np.ndarray, has_copies: bool
) -> Ensemble:
    """Returns an ensemble with zero stacking weights."""
    counts, learners = data.counts, tuple(fits)
    first_names, later_names = (tuple(x.name for x in learners if x.level == level) for level in (1, 2))
    coverage = (np.maximum(counts.by_column, 1) / counts.node_count).astype(np.float32)
    zero_weights = Stacking.from_names(first_names, later_names, len(counts.by_column))
    return Ensemble(
        learner_arrays={learner.name: fit.arrays for learner, fit in fits.items()},
        stacking=zero_weights,
        reference=ReferenceNodes(RowSharded(inputs.edges), RowSharded(inputs.attributes), coverage),
        observed_counts=counts.by_column.astype(np.float32),
        error_weights=counts.error_weights,
        shifted_columns=shifted_columns,
        learners=learners,
        copy_stacking=zero_weights if has_copies else None,
    )


def _predict_baselines(ensemble: Ensemble, sample: StackingSample, mean: np.ndarray) -> dict[str, np.ndarray]:
    def compute_error(name: str) -> float:
        squared_errors = np.square(sample.targets - sample.get_prediction(name)) * sample.mask
        return float(sample.weights @ squared_errors @ ensemble.error_weights)

    best_knn = min((x.name for x in ensemble.learners if isinstance(x, NeighborMean)), key=compute_error)
    ridge = sample.get_prediction("ridge") if "ridge" in sample.names else 0  # its fit may have failed
    return {"mean": mean, "ridge": mean + ridge, "neighbors": mean + sample.get_prediction(best_knn)}
