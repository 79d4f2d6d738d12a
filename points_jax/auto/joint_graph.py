"""The first half of stage 4: the k-NN graph of embeddings and attributes together, as in POINTS."""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.auto.graph import GraphFit, sample_nodes
from points_jax.auto.preprocessing import NodeBatch
from points_jax.method import Dataset, ImputedAttributes
from points_jax.neighbors import diffusion, search
from points_jax.neighbors.diffusion import WeightedEdges
from points_jax.neighbors.order import Neighbors
from points_jax.runtime import progress, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, pytree, static_field
from points_jax.runtime.backend import Backend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca
from points_jax.stats.masked_matrix import MaskedMatrix

MAX_COMPONENT_COUNT = 256  # wider attributes are reduced to this many principal components
_SMOOTHED_COMPONENT_COUNT = 64
_EMPHASIS_EXPONENT = 0.4
_JOINT_DIMENSION_COUNT = 64
_SCORED_COMPONENT_COUNT = 8  # the best-predicted components, whose R² sets the embeddings' weight
_FULL_WEIGHT_R2, _MIN_EMBEDDING_WEIGHT = 0.3, 0.4


class AttributeComponents(NamedTuple):
    """Linear maps of the attributes minus their (m,) `center`.

    Attributes:
      leading: (m, at most 64), to the strongest principal components.
      weighted: (m, at most 256), to all kept components, the strongest emphasized, at a total variance of 1.
    """

    center: Annotated[Array, StoredAs("centre")]
    leading: Annotated[Array, StoredAs("leading")]
    weighted: Annotated[Array, StoredAs("stressed")]


@pytree
class JointSpace:
    """`projection` maps [points, centered attributes] to it. `completed` are the fitted nodes' attributes."""

    components: Annotated[AttributeComponents, StoredAs("/components")]
    projection: Annotated[Array, StoredAs("projection")]
    completed: Annotated[RowSharded[Array], StoredAs("/attributes/completed")]
    self_loop_weight: Annotated[float, StoredAs("diffusion_laziness")] = static_field(0.25)


@pytree
class JointPooling:
    """Weighs edges by a Gaussian kernel of width `bandwidth` times the product of both endpoints' radii.

    Attributes:
      diffused: the fitted nodes' leading components after one step on the embeddings' graph.
      radii: (n,), from each fitted node to its last neighbor.
      observed_fractions: (n,), of its attributes. Observed values weigh `observed_bonus` more than estimates.
      taper: how steeply weights fall to zero before the last neighbor.
    """

    diffused: Annotated[RowSharded[Array], StoredAs("diffused")]
    radii: Annotated[RowSharded[Array], StoredAs("radii")]
    observed_fractions: Annotated[RowSharded[Array], StoredAs("given_shares")]
    bandwidth: Annotated[float, StoredAs("bandwidth")] = static_field(0.25)
    observed_bonus: Annotated[float, StoredAs("known_bonus")] = static_field(2.0)
    taper: Annotated[float, StoredAs("fade")] = static_field(20.0)
    self_loop_weight: Annotated[float, StoredAs("pooling_laziness")] = static_field(0.25)


@pytree
class JointGraph:
    space: Annotated[JointSpace, StoredAs()]
    index: Annotated[search.Index, StoredAs("index")]
    pooling: Annotated[JointPooling, StoredAs()]
    neighbor_count: Annotated[int, StoredAs("neighbors")] = static_field(30)


class JointRows(NamedTuple):
    """Nodes' `edges` in the joint graph, and leading components: `pooled` along those, and as `predicted`."""

    edges: WeightedEdges
    pooled: Array
    predicted: Array


def compute_embedding_weight(attributes: MaskedMatrix, estimates: Array, axes: Array | None = None) -> float:
    """Returns the embeddings' weight in the joint space, which falls with their R² for the attributes.

    Args:
      attributes, estimates: (n, m), known rows and their held-out predictions.
      axes: (m, a), the attributes' principal axes, if they are at hand.
    """
    values, mask = map(np.asarray, attributes)
    axes = pca.fit_pca(values, _SMOOTHED_COMPONENT_COUNT).axes if axes is None else axes
    total, residual = (np.square((x * mask) @ axes).sum(0) for x in (values, values - estimates))
    r2 = np.sort(1 - (residual + 1e-9) / (total + 1e-9))[-_SCORED_COMPONENT_COUNT:].mean()
    return float(np.interp(r2, (0, _FULL_WEIGHT_R2), (_MIN_EMBEDDING_WEIGHT, 1)))


def fit_joint_graph(
    backend: Backend,
    graph: GraphFit,
    imputed: ImputedAttributes,
    data: Dataset,
    sample_indices: np.ndarray,
    embedding_weight: float,
) -> tuple[JointGraph, JointRows, float]:
    """Fits the joint space on the nodes at `sample_indices`, and finds the neighbors of all nodes in it.

    Returns:
      The parameters, the rows of all nodes, and the attributes' normalized effective rank.
    """
    points = sample_nodes(backend, graph, sample_indices).views["points"]
    attributes = np.asarray(backend.gather_to_host(imputed, sample_indices).values)
    components, attribute_rank = _fit_components(attributes)
    projection = _fit_projection(points, attributes, components, attribute_rank, embedding_weight)
    space, k = JointSpace(components, projection, RowSharded(imputed.values)), JointGraph.neighbor_count
    progress.start_stage("building the joint graph", 0.9)
    block_size = backend.spec.get_block_size(graph.params.neighbor_count * len(projection))
    coordinates, diffused, predicted = backend.map_rows(
        _embed_jointly, graph.nodes, graph.edges, imputed, space=space, block_size=block_size
    )
    neighbors, index = search.search_with_shared_probes(
        backend, coordinates, data.counts.node_count, k, graph.search_state
    )
    progress.start_stage("fusing", 0.98)
    fractions = pad_rows((data.counts.by_node / attributes.shape[1]).astype(np.float32), len(diffused))
    output_backend = backend.output_backend  # where this needs no program of its own
    radii = output_backend.map_elementwise(_compute_radii, output_backend.shard_rows(neighbors.distances))
    radii, fractions = backend.shard_rows((radii, fractions))
    pooling = JointPooling(RowSharded(diffused), RowSharded(radii), RowSharded(fractions))
    block_size = backend.spec.get_block_size(k * diffused.shape[1])
    edges, pooled = backend.map_rows(
        _pool_neighbors, diffused, neighbors, pooling=pooling, block_size=block_size
    )
    return JointGraph(space, index, pooling), JointRows(edges, pooled, predicted), attribute_rank


def find_joint_rows(
    params: JointGraph, nodes: NodeBatch, edges: WeightedEdges, imputed: ImputedAttributes, spec: DeviceSpec
) -> JointRows:
    """Links a block of nodes to the fitted nodes in the joint space."""
    coordinates, diffused, predicted = _embed_jointly(nodes, edges, imputed, params.space)
    neighbors = search.query_index(
        coordinates,
        nodes.self_indices,
        params.index,
        params.neighbor_count,
        spec,
        routing_points=nodes.points,
    )
    return JointRows(*_pool_neighbors(diffused, neighbors, params.pooling), predicted)


def _fit_components(attributes: np.ndarray) -> tuple[AttributeComponents, float]:
    center = attributes.mean(0)
    variances, axes = pca.fit_pca(attributes - center, MAX_COMPONENT_COUNT)
    rank = pca.compute_normalized_rank(variances)
    emphasis = variances ** (_EMPHASIS_EXPONENT * rank)
    weighted = axes * emphasis / np.sqrt(np.square(emphasis) @ variances + 1e-30)
    arrays = center, axes[:, :_SMOOTHED_COMPONENT_COUNT], weighted
    return AttributeComponents._make(x.astype(np.float32) for x in arrays), rank


def _fit_projection(
    points: np.ndarray,
    attributes: np.ndarray,
    components: AttributeComponents,
    rank: float,
    embedding_weight: float,
) -> np.ndarray:
    """Fits the principal components of both blocks, in which attributes of low `rank` weigh less."""
    point_scale, attribute_scale = 1 - rank * (1 - embedding_weight / 2), rank**0.5
    attributes = attribute_scale * (attributes - components.center) @ components.weighted
    joint = np.hstack([point_scale * points, attributes])
    axes = pca.fit_pca(joint - joint.mean(0), _JOINT_DIMENSION_COUNT).axes
    upper, lower = np.split(axes, [points.shape[1]])
    return np.vstack([point_scale * upper, attribute_scale * components.weighted @ lower]).astype(np.float32)


def _embed_jointly(
    nodes: NodeBatch, edges: WeightedEdges, imputed: ImputedAttributes, space: JointSpace
) -> tuple[Array, Array, Array]:
    """Returns joint coordinates, and the leading components of the diffused attributes and the estimates."""
    (values, estimates), center, leading = imputed, space.components.center[None], space.components.leading
    smoothed = diffusion.smooth_rows(values, edges, space.completed, space.self_loop_weight)
    joint = get_namespace(values).concatenate([nodes.clipped_points, values - center], axis=1)
    return joint @ space.projection, (smoothed - center) @ leading, estimates @ leading


def _compute_radii(distances: Array) -> Array:
    return get_namespace(distances).where(distances < np.inf, distances, 0).max(1) ** 0.5


def _pool_neighbors(
    diffused: Array, neighbors: Neighbors, pooling: JointPooling
) -> tuple[WeightedEdges, Array]:
    xp, (indices, distances) = get_namespace(diffused), neighbors
    radii = _compute_radii(distances)[:, None]
    logits = -distances / (pooling.bandwidth * radii * ring.gather_rows(pooling.radii, indices) + 1e-9)
    weights = xp.exp(logits - xp.maximum(logits.max(1, keepdims=True), -1e30))
    weights *= 1 + pooling.observed_bonus * ring.gather_rows(pooling.observed_fractions, indices)
    # A rounding error could replace the last neighbor, so its weight must be small.
    weights *= xp.clip(pooling.taper * (1 - distances / (xp.square(radii) + 1e-12)), 1e-3, 1)
    edges = WeightedEdges(indices, weights).normalize_weights()
    return edges, diffusion.smooth_rows(diffused, edges, pooling.diffused, pooling.self_loop_weight)
