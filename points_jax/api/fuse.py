"""`fuse`: validates and scales the arrays, fits a model, and returns the result in the user's units."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from points_jax.api import conversion, methods, model_file, refit, validation
from points_jax.api.cold_start import Prediction
from points_jax.api.model import Model, Result, build_result, validate_widths
from points_jax.api.validation import Matrix, ObservedAttributes
from points_jax.auto.pipeline import fit_auto
from points_jax.config import DEFAULT_CONFIG, Config
from points_jax.diagnostics.error_model import make_passthrough_model
from points_jax.diagnostics.report import evaluate_predictions
from points_jax.errors import InputError
from points_jax.method import Dataset, Labels, MethodFit, ObservationCounts, OutputSpace
from points_jax.multi_source.blending import ErrorScale
from points_jax.multi_source.ensemble import SourceEnsemble, build_source_reports, fit_ensemble
from points_jax.multi_source.merging import fit_merger
from points_jax.multi_source.predictor import MultiSourcePredictor, fit_blended_fusion, to_source_fit
from points_jax.multi_source.sources import EmbeddingSource, EmbeddingSources, validate_sources
from points_jax.runtime import threads
from points_jax.runtime.arrays import Array
from points_jax.runtime.backend import Backend
from points_jax.runtime.host import HostBackend
from points_jax.runtime.progress import ProgressCallback, report_progress, start_stage
from points_jax.runtime.selection import select_backend, translate_oom_error
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.scaling import Scaling, compute_column_statistics

_MAX_ORIGIN_NORM = 100  # in scaled units; beyond it, uncentered float32 embeddings would lose precision
_SOURCE_PROGRESS_FRACTION = 0.8  # of a multi-source fit, spent on the per-source models


def fuse(
    embeddings: Matrix | Mapping[str, Matrix],
    attributes: Matrix,
    *,
    known: Matrix | None = None,
    method: str | None = None,
    config: Config = DEFAULT_CONFIG,
    validate: bool = False,
    progress: ProgressCallback | None = None,
    mesh: jax.sharding.Mesh | None = None,
    previous: Model | str | os.PathLike[str] | None = None,
) -> Result:
    """Imputes the missing attributes, and fuses the attributes with the embeddings.

    Args:
      embeddings: (n, d), a row for every node; or several sources by name, with rows of NaN for the
        nodes that each lacks. A node that lacks them all gets an embedding inferred from its attributes.
      attributes: (n, m) with NaN for missing values; or (l, m), the rows of the `known` nodes.
      known: those nodes, as indices or as a boolean mask.
      method: "auto", "inductive", "fixed", "points" or "light"; by default `config.method`, "auto".
      config: the other settings.
      validate: makes the paper's methods cross-validate, as "auto" always does.
      progress: called periodically with the stage's name and the fraction of the work done.
      mesh: shards the nodes over its devices. Results stay sharded, padded to divide evenly.
      previous: a model or its path, whose fused space to keep. The leading rows must be its nodes.

    Raises:
      InputError: for invalid input. The message names the cause and the remedy.

    >>> coordinates = np.linspace(0, 6, 300)[:, None]
    >>> heights = np.where(np.arange(300)[:, None] % 2, np.nan, np.sin(coordinates))
    >>> result = fuse(coordinates, heights)
    >>> bool(np.abs(result.attributes - np.sin(coordinates)).max() < 0.1), result.report.overall.verdict
    (True, 'well predicted')
    """
    config = dataclasses.replace(config, method=config.method if method is None else method)
    earlier = None if previous is None else refit.PreviousFit(model_file.resolve_model(previous))
    if earlier and not methods.get_method(config.method).learns_fusion:
        refit.validate_column_count(earlier.model, validation.get_column_count(attributes))
    return fuse_arrays(embeddings, attributes, known, config, validate, progress, mesh, earlier)


def fuse_arrays(
    embeddings: Matrix,
    attributes: Matrix,
    known: Matrix | None,
    config: Config,
    validate: bool,
    progress: ProgressCallback | None,
    mesh: jax.sharding.Mesh | None,
    previous: refit.PreviousFit | None,
    labels: Sequence[Labels] = (),
    feature_keys: np.ndarray | None = None,
) -> Result:
    """Implements `fuse`, also for attributes that encode a table. The other arguments are as for `fuse`.

    Args:
      labels: the table's categories.
      feature_keys: (m,) integers that identify each attribute column from one fit to the next.
    """
    config = refit.inherit_config(config, previous.model) if previous else config
    methods.validate_method_config(config)
    default_backend = select_backend(inputs=embeddings, mesh=mesh)  # until the node count is known
    input_backend, spec = default_backend.output_backend, default_backend.spec
    with report_progress(progress), threads.limit_blas_threads(), translate_oom_error():
        column_count = validation.get_column_count(attributes, input_backend)
        validate_shapes = functools.partial(methods.validate_size, column_count, config, spec)
        sources = validation.parse_embeddings(embeddings, input_backend, validate_shapes)
        observed = validation.parse_attributes(attributes, known, sources.node_count, input_backend)
        _validate_known(sources, observed)
        backend = select_backend(sources.node_count, embeddings, mesh)
        feature_keys = np.arange(column_count) if feature_keys is None else feature_keys
        job = _Job(backend, observed, labels, feature_keys, config, validate, previous)
        if len(sources.by_name) == 1:
            model, prediction, history, representatives = _fit_single_source(job, sources.single_source)
        else:
            model, prediction, history, representatives = _fit_multi_source(job, sources, progress)
        as_jax = isinstance(embeddings, jax.Array) and not mesh
        result = build_result(model, backend, prediction, observed, as_jax=as_jax)
        return dataclasses.replace(result, history=history, representatives=representatives)


def _validate_known(sources: EmbeddingSources, attributes: ObservedAttributes) -> None:
    """Checks that no source is empty, and that some node has both an embedding and attributes."""
    if not attributes.counts.any():
        raise InputError("No node is known: every attribute is NaN. Pass attributes for at least one.")
    for name, source in sources.by_name.items():
        if not len(source.node_indices):
            raise InputError(f"Source {name!r} is empty: all its rows are NaN. Remove it.")
    if not attributes.counts[sources.embedded_indices].any():
        raise InputError("No node has both an embedding and attributes. Pass both for at least one.")


class _FitOutput(NamedTuple):
    """The `model`, its `prediction` for the embedded nodes, and the fields of a fit's `Result`."""

    model: Model
    prediction: Prediction
    history: np.ndarray | None
    representatives: np.ndarray


class _Job(NamedTuple):
    """All the inputs of a fit except the embeddings."""

    backend: Backend
    attributes: ObservedAttributes
    labels: Sequence[Labels]
    feature_keys: np.ndarray
    config: Config
    validate: bool
    previous: refit.PreviousFit | None

    @property
    def method(self) -> methods.Method:
        return methods.get_method(self.config.method)

    def select_labels(self, node_indices: np.ndarray) -> list[Labels]:
        return [category._replace(codes=category.codes[node_indices]) for category in self.labels]


class _ScaledJob:
    """A `job` on one `source`, whose nodes the method numbers from 0, and its scalings."""

    def __init__(self, job: _Job, source: EmbeddingSource, attribute_scaling: Scaling) -> None:
        self.job = job
        self.source = source
        self.attributes = job.attributes.select_nodes(source.node_indices)
        self.attribute_scaling = attribute_scaling
        self.embeddings = conversion.upload_embeddings(job.backend, source.points)
        cosine = job.config.distance == "cosine"
        if job.method.learns_fusion:
            scaling = conversion.select_scaling(self.embeddings, self.attributes, attribute_scaling, cosine)
        else:
            scaling = self.embeddings.compute_statistics(cosine).to_scaling()
        self.embedding_scaling = scaling

    def build_dataset(self) -> Dataset:
        """Scales and pads the embeddings, attributes and labels."""
        job, source, scaling = self.job, self.source, self.attribute_scaling
        anchors = refit.find_anchors(job.previous, source, len(job.attributes)) if job.previous else None
        size, scale = job.backend.get_bucket_size(len(source.points)), self.embedding_scaling.scale
        origin = np.asarray(self.embedding_scaling.transform(np.zeros((1, len(scale)))))
        output_origin = origin[0] * (np.linalg.norm(origin[0]) < _MAX_ORIGIN_NORM)
        proportions = (scale / (scale.max() or 1)).astype(np.float32)
        zero_is_missing = conversion.is_zero_missing(source.points)
        labels, output_backend = job.select_labels(source.node_indices), job.backend.output_backend
        return Dataset(
            embeddings=conversion.scale_embeddings(job.backend, self.embeddings, self.embedding_scaling),
            attributes=conversion.scale_attributes(output_backend, self.attributes, scaling, size),
            counts=ObservationCounts(self.attributes.counts, scaling.counts, scaling.error_weights),
            zero_embedding=origin if zero_is_missing else None,
            zero_embedding_mask=validation.reduce_rows(_is_zero, source.points) & zero_is_missing,
            labels=tuple(conversion.scale_labels(category, scaling) for category in labels),
            output_space=OutputSpace(output_origin, proportions, job.feature_keys, anchors),
        )

    def fit(self) -> MethodFit:
        return self.job.method.fit(self.job.backend, self.build_dataset, self.job.config, self.job.validate)

    def update_representatives(self, representatives: np.ndarray, fit: MethodFit) -> np.ndarray:
        """Adds the groups of copies that `fit` found to the `representatives` of all nodes."""
        if fit.representatives is not None:
            indices = self.source.node_indices
            representatives[indices] = representatives[indices[fit.representatives]]
        return representatives

    def build_model(self, fit: MethodFit) -> Model:
        refit.validate_alignment(fit.fusion)
        backend, scaling = self.job.backend, self.attribute_scaling
        indices, node_count = self.source.node_indices, len(self.job.attributes)
        report = error_model = None
        if fit.validation and (diagnostics := fit.output.diagnostics):
            held_out = np.asarray(backend.gather_to_host(diagnostics.estimates, fit.validation.node_indices))
            report, error_model = evaluate_predictions(
                fit.validation, held_out, scaling.scale, scaling.error_weights, fit.recall
            )
            report = dataclasses.replace(report, fusion=fit.fusion, rows=indices[report.rows])
        return Model(
            method=self.job.config.method,
            node_count=node_count,
            embedding_scaling=self.embedding_scaling,
            attribute_scaling=scaling,
            dtype=self.attributes.dtype.name,
            predictor=fit.predictor,
            report=report,
            error_model=error_model,
            embedded_indices=None if np.array_equal(indices, np.arange(node_count)) else indices,
            mesh=backend.spec.mesh,
        )


def _is_zero(rows: Array) -> Array:
    return ~rows.any(1)


def _fit_attribute_scaling(job: _Job, embedded_indices: np.ndarray) -> Scaling:
    """Takes the scale from all the known nodes, and the center from those that are embedded."""
    known, embedded = job.attributes.select_known(), job.attributes.select_nodes(embedded_indices)
    statistics = compute_column_statistics(known.to_rows())
    scaling = statistics.to_balanced_scaling() if job.method.learns_fusion else statistics.to_scaling()
    if embedded.known_mask.sum() == len(known):
        return scaling
    return conversion.recenter_scaling(scaling, embedded)


def _fit_single_source(job: _Job, source: EmbeddingSource) -> _FitOutput:
    """Fits the method on the embedded nodes."""
    scaled = _ScaledJob(job, source, _fit_attribute_scaling(job, source.node_indices))
    fit = scaled.fit()
    prediction = Prediction(source.node_indices, source.points, fit.output)
    representatives = scaled.update_representatives(np.arange(len(job.attributes)), fit)
    return _FitOutput(scaled.build_model(fit), prediction, fit.history, representatives)


def _fit_multi_source(job: _Job, sources: EmbeddingSources, progress: ProgressCallback | None) -> _FitOutput:
    """Fits a model for each source and their blend, and then the method on the merged embeddings."""
    names, known_mask = tuple(sources.by_name), job.attributes.known_mask
    zero_is_missing = tuple(conversion.is_zero_missing(source.points) for source in sources.by_name.values())
    sources = sources.drop_zero_rows(names, zero_is_missing)
    validate_sources(sources, known_mask)
    indices, renumbered = sources.embedded_indices, sources.renumber_embedded(names)
    scaling = _fit_attribute_scaling(job, indices)
    models, ensemble, r2, representatives = _fit_source_models(job, sources, scaling, progress)
    previous = job.previous and job.previous.model
    if previous and previous.source_names == names and not job.method.learns_fusion:
        # The paper's methods output the merged embeddings, so a refit must merge them in the same way.
        validate_widths(previous, sources)
        merger = cast(MultiSourcePredictor[Model], previous.predictor).merger
    else:
        scalings = [model.embedding_scaling for model in models]
        merger = fit_merger(list(renumbered.values()), scalings, r2, len(indices))
    # With the cosine distance, each source has been normalized before the merge.
    job = job._replace(config=dataclasses.replace(job.config, distance="euclidean"))
    scaled = _ScaledJob(job, EmbeddingSource(merger.transform(renumbered, len(indices)), indices), scaling)
    if job.method.learns_fusion:
        recall = min(filter(None, (model.report.recall for model in models if model.report)), default=None)
        fit = fit_blended_fusion(job.backend, scaled.build_dataset(), job.config, ensemble, recall)
    else:
        fit = scaled.fit()
    model, held_out_indices = scaled.build_model(fit), ensemble.weight_indices
    report, error_model = model.report, model.error_model
    if report:
        reports = build_source_reports(ensemble, sources, known_mask, merger.variance_fractions)
        report = dataclasses.replace(report, sources=reports)
    if job.method.learns_fusion and error_model:
        held_out_indices[ensemble.rows.node_indices] = ensemble.validation_weight_indices
        error_model = make_passthrough_model(error_model)
    predictor = MultiSourcePredictor(
        fit.predictor, names, zero_is_missing, models, ensemble.imputer, merger, ensemble.blend
    )
    model = dataclasses.replace(model, predictor=predictor, report=report, error_model=error_model)
    error_scale = ErrorScale(ensemble.blend.error_scales, ensemble.weight_indices, held_out_indices)
    prediction = Prediction(indices, scaled.source.points, fit.output, error_scale)
    return _FitOutput(model, prediction, fit.history, representatives)


def _fit_source_models(
    job: _Job, sources: EmbeddingSources, scaling: Scaling, progress: ProgressCallback | None
) -> tuple[tuple[Model, ...], SourceEnsemble, np.ndarray, np.ndarray]:
    """Returns each source's imputation model, their blend, the R² of each, and the nodes' representatives."""
    job = job._replace(config=dataclasses.replace(job.config, method=DEFAULT_CONFIG.method), previous=None)
    indices, names = sources.embedded_indices, list(sources.by_name)
    attributes, models, fits = job.attributes.select_nodes(indices), [], []
    known_mask, representatives = attributes.known_mask, np.arange(len(job.attributes))

    def report_source_progress(index: int, stage_name: str, fraction: float) -> None:
        if progress:
            overall_fraction = _SOURCE_PROGRESS_FRACTION * (index + fraction) / len(names)
            progress(f"{names[index]}: {stage_name}", overall_fraction)

    def gather_attributes(rows: np.ndarray) -> MaskedMatrix:
        return conversion.scale_attributes(HostBackend(), attributes.select_nodes(rows), scaling, len(rows))

    for index, source in enumerate(sources.by_name.values()):
        with report_progress(functools.partial(report_source_progress, index)):
            source_attributes = job.attributes.select_nodes(source.node_indices)
            scaled = _ScaledJob(job, source, conversion.recenter_scaling(scaling, source_attributes))
            fit = fit_auto(job.backend, scaled.build_dataset(), job.config, with_fusion=False)
            models.append(scaled.build_model(fit))
            scaled.update_representatives(representatives, fit)
            rows = np.searchsorted(indices, source.node_indices)
            fits.append(to_source_fit(job.backend, models[-1], fit, rows, known_mask, scaling))
            del fit  # its padded outputs would otherwise stay in memory during the next fit
    start_stage("blending the sources", _SOURCE_PROGRESS_FRACTION)
    bitmasks, labels = sources.compute_bitmasks(names)[indices], job.select_labels(indices)
    ensemble = fit_ensemble(fits, bitmasks, known_mask, gather_attributes, scaling.error_weights, labels)
    return tuple(models), ensemble, np.array([source_fit.r2 for source_fit in fits]), representatives
