"""What a refit takes from the previous model, so that its fused vectors are in the same space."""

import dataclasses
from typing import NamedTuple, cast

import numpy as np

from points_jax.api.alignment import has_embedding_drift, select_embedded_pairs
from points_jax.api.methods import get_method
from points_jax.api.model import Model, recompute_fused
from points_jax.auto.pipeline import AutoPredictor
from points_jax.config import Config
from points_jax.diagnostics.fusion_report import FusionReport
from points_jax.errors import InputError
from points_jax.method import Anchors
from points_jax.multi_source.sources import EmbeddingSource, invert_indices

_MAX_ANCHOR_COUNT = 8192
_MIN_ANCHOR_COUNT = 20
_MIN_COSINE = 0.3


class PreviousFit(NamedTuple):
    """An earlier `model`, whose nodes `old_indices` are now `new_indices`; by default, the first ones."""

    model: Model
    old_indices: np.ndarray | None = None
    new_indices: np.ndarray | None = None


def inherit_config(config: Config, previous: Model) -> Config:
    """Returns `config` with the `previous` strength as its default. The methods must be compatible."""
    if get_method(config.method).learns_fusion != get_method(previous.method).learns_fusion:
        raise InputError(
            f"The previous model is of method `{previous.method}`, whose fused space `{config.method}` "
            "cannot match. Use the same method, or fit without a previous model."
        )
    fusion = previous.report and previous.report.fusion
    if fusion and config.strength is None:
        return dataclasses.replace(config, strength=fusion.strength)
    return config


def find_anchors(previous: PreviousFit, source: EmbeddingSource, node_count: int) -> Anchors | None:
    """Samples the shared nodes of `source`. Returns None for a method whose fused space is its inputs'."""
    model, old_indices, new_indices = previous
    if old_indices is None or new_indices is None:
        old_indices = new_indices = np.arange(min(model.node_count, node_count))
    rows = invert_indices(source.node_indices, node_count)[new_indices]
    old_indices, rows = select_embedded_pairs(model, old_indices, rows)
    if not get_method(model.method).learns_fusion:
        if has_embedding_drift(model, source.points, old_indices, rows):
            raise InputError(
                f"The embeddings are not in the previous model's space, and method `{model.method}` outputs "
                "them unchanged. Only the default method can keep its space after they are retrained."
            )
        return None
    width = len(cast(AutoPredictor, model.method_predictor).fusion.output_map.offset)
    if len(rows) < (needed := min(max(width, _MIN_ANCHOR_COUNT), max(model.node_count // 2, 2))):
        raise InputError(
            f"Keeping the previous model's space needs at least {needed:,} nodes that both fits have, but "
            f"they share {len(rows):,}. Check that the ids match, or fit without a previous model."
        )
    sample = np.random.default_rng(0).permutation(len(rows))[:_MAX_ANCHOR_COUNT]
    return Anchors(rows[sample], recompute_fused(model, old_indices[sample]), len(rows))


def validate_column_count(previous: Model, count: int) -> None:
    """Raises InputError if the fused vectors of `previous` do not have `count` attribute columns."""
    expected = previous.attribute_scaling.width
    if not get_method(previous.method).learns_fusion and count != expected:
        raise InputError(f"The previous model has {expected:,} attribute columns, but these have {count:,}.")


def validate_alignment(fusion: FusionReport | None) -> None:
    """Raises InputError if a refit could not map the shared nodes near their previous fused vectors."""
    movement = fusion and fusion.movement
    if movement and movement.node_count >= _MIN_ANCHOR_COUNT and movement.held_out_cosine < _MIN_COSINE:
        raise InputError(
            f"The {movement.node_count:,} nodes shared with the previous model cannot be mapped near their "
            f"previous vectors (median cosine {movement.held_out_cosine:.2f}). Check that the same ids, or "
            "for arrays the leading rows, are the same nodes; or fit without a previous model."
        )
