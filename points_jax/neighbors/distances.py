"""Squared Euclidean distances. Matrix products select candidates, and explicit differences order them."""

from typing import Annotated, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from points_jax.runtime import ops, ring
from points_jax.runtime.arrays import Array, RowSharded, get_namespace, pad_rows, round_up
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.serialization.records import StoredAs

MASKED_DISTANCE = 1e30  # replaces infinity, whose low bits cannot hold a tag
MIN_TAGGED_DISTANCE = 1e-30  # replaces zero, whose tag would be flushed as a subnormal
_SUM_BATCH_SIZE = 16


class Corpus(NamedTuple):
    """The (n, d) rows to search, and their (n,) squared norms, which are `MASKED_DISTANCE` if masked."""

    points: Annotated[Array, StoredAs("points")]
    squared_norms: Annotated[Array, StoredAs("squared_lengths")]

    @classmethod
    def from_points(cls, points: Array, valid_mask: Array) -> Self:
        return cls(points, compute_masked_norms(points, valid_mask))

    def split_tiles(self, tile_size: int) -> Self:
        """Pads with masked rows, and adds a leading axis of tiles."""
        row_count = round_up(len(self.points), tile_size)
        points = pad_rows(self.points, row_count).reshape(row_count // tile_size, tile_size, -1)
        norms = pad_rows(self.squared_norms, row_count, MASKED_DISTANCE)
        return type(self)(points, norms.reshape(-1, tile_size))


def compute_masked_norms(points: Array, valid_mask: Array) -> Array:
    """Returns each row's squared norm, or `MASKED_DISTANCE` outside `valid_mask`."""
    if isinstance(points, np.ndarray):
        return np.where(valid_mask, np.einsum("ij,ij->i", points, points), MASKED_DISTANCE)
    return jnp.where(valid_mask, ops.compute_squared_norms(points), MASKED_DISTANCE)


def sum_squares(vectors: Array) -> Array:
    """Reduces the last axis. Equal vectors give equal bits at any batch position, which preserves ties."""
    if isinstance(vectors, np.ndarray):
        return np.vecdot(vectors, vectors)
    return lax.platform_dependent(jnp.square(vectors), cpu=_sum_on_cpu, default=lambda x: x.sum(-1))


def _sum_on_cpu(squares: jax.Array) -> Array:
    # XLA's CPU reduction is slow, and its rounding depends on the shape. That of a product with ones
    # differs only in a partial last batch.
    flat = squares.reshape(-1, squares.shape[-1])
    sums = pad_rows(flat, round_up(len(flat), _SUM_BATCH_SIZE)) @ jnp.ones(flat.shape[1], flat.dtype)
    return sums[: len(flat)].reshape(squares.shape[:-1])


def compute_edge_distances(
    points: Array, indices: Array, table: RowSharded[Array], spec: DeviceSpec
) -> Array:
    """Computes ‖points[i] − table[indices[i, j]]‖².

    Args:
      points: (n, d).
      indices: (n, k), rows of `table`.
      table: (node_count, d), which may be sharded.
      spec: sets the block size.

    Returns:
      (n, k) squared distances.
    """
    xp, block_size = get_namespace(points), spec.get_block_size(indices.shape[1] * points.shape[1])

    def visit_shard(shard: Array, offset: jax.Array | int, distances: Array) -> Array:
        def compute_block(points: Array, indices: Array) -> Array:
            differences = ring.gather_from_shard(shard, offset, indices)
            differences -= points[:, None]
            return sum_squares(differences)

        shard_distances = ops.map_blocks(compute_block, points, indices, block_size=block_size)
        return xp.where((indices >= offset) & (indices < offset + len(shard)), shard_distances, distances)

    return ring.fold_shards(visit_shard, table, xp.zeros(indices.shape, points.dtype))


def compute_dot_products(left: Array, right: Array) -> Array:
    """Returns left · rightᵀ, accumulated in float32."""
    if isinstance(left, np.ndarray):
        return left @ right.T
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum("id,jd->ij", left, right, precision=precision, preferred_element_type=jnp.float32)


def compute_rounding_error_bound(queries: Array, radii: Array, dtype: str = "float32") -> Array:
    """Bounds the error of ‖q‖² − 2q·x + ‖x‖² with `dtype` operands, for all x with ‖q − x‖² ≤ `radii`."""
    xp, dimension_count = get_namespace(queries), queries.shape[1]
    query_norms = xp.sqrt(ops.compute_squared_norms(queries))
    row_norms = query_norms + xp.sqrt(radii)
    error = (dimension_count + 8) * 2.0**-24 * ((query_norms + row_norms) ** 2 + radii) + 1e-29
    if dtype == "float32":
        return error
    limits = jnp.finfo(dtype)
    underflow = 2 * float(limits.tiny) * dimension_count**0.5 * (query_norms + row_norms)
    error += 2.01 * float(limits.eps) * query_norms * row_norms + underflow
    return jnp.where(2 * row_norms < float(limits.max), error, jnp.inf)


def get_tag_mask(tag_count: int) -> int:
    """Returns the mask of the low bits that can hold tags below `tag_count`."""
    return (1 << (tag_count - 1).bit_length()) - 1


def write_tags(values: Array, tags: Array | int, tag_mask: Array | int) -> Array:
    """Stores integer `tags` in the low bits of float32 `values`, so that one comparison orders both."""
    return (values.view(np.int32) & ~tag_mask | tags).view(np.float32)


def read_tags(values: Array, tag_mask: Array | int) -> Array:
    return values.view(np.int32) & tag_mask
