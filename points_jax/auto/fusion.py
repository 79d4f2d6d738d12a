"""Stage 4: the fused vectors, a mix of embeddings and attributes with weights chosen by validation."""

import dataclasses
import functools
from typing import Annotated, Any, NamedTuple

import numpy as np
import scipy.linalg

from points_jax.auto import fusion_blocks, joint_graph
from points_jax.auto.fusion_blocks import MAX_SMOOTHING, Blocks, BlockScaler, FusionWeights, Spectra
from points_jax.auto.fusion_tuning import TUNING_SAMPLE_SIZE, TuningSample, select_fusion_weights
from points_jax.auto.graph import GraphFit, GraphParams, Smoothing, sample_nodes
from points_jax.auto.joint_graph import AttributeComponents, JointGraph, JointRows
from points_jax.auto.preprocessing import NodeBatch, PreprocessingParams, Projection
from points_jax.config import Config
from points_jax.diagnostics import fusion_report
from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.method import Dataset, ImputedAttributes, OutputSpace
from points_jax.neighbors import diffusion
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.runtime import ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca, procrustes

# The sample that means and axes are taken from shrinks for attributes wider than the last constant.
_MAX_SAMPLE_SIZE, _MIN_SAMPLE_SIZE, _MAX_NARROW_COLUMN_COUNT = 1 << 14, 2048, 512
_SCALER_SAMPLE_SIZE = 8192


@pytree
class OutputMap:
    """Scales, projects and sums the blocks.

    Attributes:
      pooled: the fitted nodes' `JointRows.pooled`. A last step over them on the embeddings' graph, with
        `self_loop_weight`, passes what known nodes gained on to their unknown neighbors.
      residual_map: adds back what a projection removed. It is a matrix for the full embeddings, or a scalar
        if each dimension keeps its column.
    """

    scalers: Annotated[Blocks[BlockScaler], StoredAs()]
    offset: Annotated[Array, StoredAs("offset")]
    pooled: Annotated[RowSharded[Array], StoredAs("/joint/pooled")]
    residual_map: Annotated[Array | None, StoredAs("detail", flag="/projection/used")] = None
    self_loop_weight: Annotated[float, StoredAs("laziness")] = static_field(0.5)


class FusionParams(NamedTuple):
    """`predicted` is the fitted nodes' `JointRows.predicted`, which only the fit can hold out."""

    joint_graph: Annotated[JointGraph, StoredAs("/joint")]
    output_map: Annotated[OutputMap, StoredAs()]
    predicted: Annotated[RowSharded[Array] | None, StoredAs("predictions", flag="keeps_predictions")]


class _FusionInputs(NamedTuple):
    """`full_embeddings` are needed only where `nodes` are a projection of them."""

    nodes: NodeBatch
    edges: WeightedEdges
    joint_rows: JointRows
    attributes: Array
    full_embeddings: Any


class _FusionOutput(NamedTuple):
    vectors: Array
    blocks: Blocks[Array]


def fit_fusion(
    backend: Backend,
    preprocessing: PreprocessingParams,
    graph: GraphFit,
    imputed: ImputedAttributes,
    data: Dataset,
    config: Config,
    embedding_weight: float,
) -> tuple[FusionParams, Array, FusionReport]:
    """Builds the joint graph, chooses the weights, and fuses all nodes. A refit aligns them with its anchors.

    Returns:
      The parameters, the (n, d + at most 256) fused vectors, and what the fusion did.
    """
    projection, space = preprocessing.projection, data.output_space
    size = _MAX_SAMPLE_SIZE * _MAX_NARROW_COLUMN_COUNT // imputed.values.shape[1]
    size = min(max(size, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    sample_indices = np.random.default_rng(config.seed).permutation(data.counts.node_count)[:size]
    joint_params, joint_rows, attribute_rank = joint_graph.fit_joint_graph(
        backend, graph, imputed, data, sample_indices, embedding_weight
    )
    components = joint_params.space.components
    full_embeddings = projection.full_embeddings and projection.full_embeddings.rows
    rows = _FusionInputs(graph.nodes, graph.edges, joint_rows, imputed.values, full_embeddings)
    dimension_count, input_width = graph.nodes.points.shape[1], data.embeddings.shape[1]
    floats_per_row = graph.params.neighbor_count * (dimension_count + len(components.center))
    options: dict[str, Any] = {
        "components": components,
        "smoothing": graph.params.smoothing,
        "block_size": backend.spec.get_block_size(floats_per_row),
        "keep": _get_vectors,
    }
    fuse_sample = functools.partial(backend.map_sample, _fuse_blocks, rows, **options)

    output_width = input_width + components.weighted.shape[1]
    output_map = OutputMap(
        fusion_blocks.make_placeholder_scalers(dimension_count, components, output_width),
        offset=np.zeros(output_width, np.float32),
        pooled=RowSharded(joint_rows.pooled),
        residual_map=None if full_embeddings is None else np.zeros((), np.float32),
    )
    (inputs,), (_, blocks) = fuse_sample(indices=sample_indices, output_map=output_map)
    original = blocks.plain * space.proportions if full_embeddings is None else inputs.full_embeddings
    blocks = blocks._replace(plain=inputs.nodes.clipped_embeddings)
    blocks = Blocks(*(block[:_SCALER_SAMPLE_SIZE] for block in blocks))
    embedding_axes = pca.fit_pca(blocks.plain - blocks.plain.mean(0), joint_graph.MAX_COMPONENT_COUNT)
    spectra = Spectra(embedding_axes, components, attribute_rank)
    strength = 1.0 if config.strength is None else float(config.strength)
    tuning_sample = _gather_tuning_sample(backend, graph, imputed, data, config.seed)
    unit_norm_weight = spectra.unit_norm_weights.smoothed
    smoothing, weight = select_fusion_weights(tuning_sample, attribute_rank, unit_norm_weight)
    weights = FusionWeights(min(strength * smoothing, MAX_SMOOTHING), strength * weight)
    scalers = fusion_blocks.fit_block_scalers(
        blocks, weights, strength, _project_space(space, projection), spectra
    )
    output_map = dataclasses.replace(output_map, scalers=scalers)
    if projection.axes is not None:
        output_map = _add_residual(output_map, projection.axes, blocks, max(1 - strength, 0) * space.origin)
    movement = None
    if space.anchors:
        indices, previous, shared_count = space.anchors
        _, (vectors, _) = fuse_sample(indices=indices, output_map=output_map)
        alignment = procrustes.fit_procrustes(vectors, previous)
        movement = fusion_report.compute_movement(vectors, alignment(vectors), previous, shared_count)
        output_map = _append_alignment(output_map, alignment, input_width)
    fused = backend.map_rows(_fuse_blocks, rows, output_map=output_map, **options)
    fused_sample = backend.gather_to_host(fused, sample_indices)
    neighbors_kept = fusion_report.compute_neighbor_overlap(original, fused_sample)
    attribute_fraction = weights.attribute_weight**2 / (1 + weights.attribute_weight**2)
    report = FusionReport(strength, weights.smoothing, attribute_fraction, neighbors_kept, movement)
    return FusionParams(joint_params, output_map, RowSharded(joint_rows.predicted)), fused, report


def fuse_features(
    params: FusionParams,
    graph: GraphParams,
    embeddings: Array,
    nodes: NodeBatch,
    edges: WeightedEdges,
    imputed: ImputedAttributes,
    spec: DeviceSpec,
) -> Array:
    """Returns the fused vectors of a block of nodes, given their (n, d) scaled `embeddings`."""
    joint_rows = joint_graph.find_joint_rows(params.joint_graph, nodes, edges, imputed, spec)
    if params.predicted is not None:
        indices = nodes.self_indices[:, None]
        stored = ring.gather_rows(params.predicted, indices)[:, 0]
        predicted = get_namespace(stored).where(indices < 0, joint_rows.predicted, stored)
        joint_rows = joint_rows._replace(predicted=predicted)
    inputs = _FusionInputs(nodes, edges, joint_rows, imputed.values, embeddings)
    components = params.joint_graph.space.components
    return _fuse_blocks(inputs, params.output_map, components, graph.smoothing).vectors


def _fuse_blocks(
    inputs: _FusionInputs, output_map: OutputMap, components: AttributeComponents, smoothing: Smoothing
) -> _FusionOutput:
    nodes, edges, joint_rows, attributes, full_embeddings = inputs
    xp, residual_map = get_namespace(nodes.points), output_map.residual_map
    point_norms = xp.linalg.norm(nodes.points, axis=1, keepdims=True) + 1e-20
    pooled = diffusion.smooth_rows(joint_rows.pooled, edges, output_map.pooled, output_map.self_loop_weight)
    blocks = Blocks(
        plain=nodes.points * (nodes.norms / point_norms),  # which is not clipped
        smoothed=smoothing.apply_step(smoothing.apply_step(nodes.clipped_points, edges), joint_rows.edges),
        attributes=(attributes - components.center[None]) @ components.weighted,
        pooled=pooled,
        predicted=joint_rows.predicted,
    )
    vectors = fusion_blocks.project_blocks(output_map.scalers, blocks) + output_map.offset[None]
    if full_embeddings is not None and residual_map is not None:
        if residual_map.ndim:
            vectors += full_embeddings @ residual_map
        else:
            vectors += xp.pad(residual_map * full_embeddings, [(0, 0), (0, components.weighted.shape[1])])
    return _FusionOutput(vectors, blocks)


def _get_vectors(output: _FusionOutput) -> Array:
    return output.vectors


def _gather_tuning_sample(
    backend: Backend, graph: GraphFit, imputed: ImputedAttributes, data: Dataset, seed: int
) -> TuningSample:
    indices = data.known_indices[:TUNING_SAMPLE_SIZE]
    views, counts = sample_nodes(backend, graph, indices).views, data.counts
    visible_mask = np.random.default_rng(seed + 2).random(counts.node_count) < np.mean(counts.by_node > 0)
    estimates = np.asarray(backend.gather_to_host(imputed, indices).estimates)
    attributes = backend.gather_to_host(data.attributes, indices)
    return TuningSample(views["embeddings"], views["smoothed"], attributes, estimates, visible_mask[indices])


def _project_space(space: OutputSpace, projection: Projection) -> OutputSpace:
    if projection.axes is None:
        return space
    axes = np.asarray(projection.axes)
    return space._replace(origin=space.origin @ axes, proportions=np.ones(axes.shape[1], np.float32))


def _add_residual(
    output_map: OutputMap, axes: np.ndarray, sample: Blocks[Array], origin: np.ndarray
) -> OutputMap:
    """Gives each input dimension a column.

    The residual of the `axes`, measured from `origin`, gets the gain of the weakest of them.
    """
    axis_count, plain = axes.shape[1], output_map.scalers.plain
    weakest = slice(axis_count - axis_count // 8, axis_count)
    attribute_count = plain.projection.shape[1] - axis_count
    projected = fusion_blocks.project_blocks(output_map.scalers, sample)
    input_std, output_std = (x[:, weakest].std(0).sum() + 1e-12 for x in (sample.plain, projected))
    gain = np.asarray(output_std / input_std, np.float32)
    expansion = scipy.linalg.block_diag(axes.T, np.eye(attribute_count))
    scalers = _append_matrix(output_map.scalers, expansion)
    # The full embeddings are added, so the plain block, which is linear, subtracts its own part of them.
    overlap = gain * expansion[:axis_count]
    projection = (scalers.plain.projection - plain.floor**0.5 * overlap).astype(np.float32)
    offset = (origin @ axes - plain.center) @ overlap - gain * np.pad(origin, (0, attribute_count))
    scalers = scalers._replace(plain=plain._replace(projection=projection))
    return dataclasses.replace(output_map, scalers=scalers, offset=np.float32(offset), residual_map=gain)


def _append_alignment(output_map: OutputMap, alignment: procrustes.Affine, input_width: int) -> OutputMap:
    gain = output_map.residual_map
    return dataclasses.replace(
        output_map,
        scalers=_append_matrix(output_map.scalers, alignment.matrix),
        offset=alignment(np.asarray(output_map.offset)),
        residual_map=None if gain is None else gain * alignment.matrix[:input_width],
    )


def _append_matrix(scalers: Blocks[BlockScaler], matrix: np.ndarray) -> Blocks[BlockScaler]:
    return fusion_blocks.replace_projections(scalers, Blocks(*(x.projection @ matrix for x in scalers)))
