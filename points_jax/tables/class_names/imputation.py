"""Fits and applies the priors of named categories, around a model that has seen only the labels."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
import pandas as pd

from points_jax.diagnostics.applicability_domain import NOVEL_FAMILIARITY
from points_jax.diagnostics.report import Report
from points_jax.errors import InputError, format_option
from points_jax.method import TopKClasses
from points_jax.multi_source.sources import EmbeddingSources, invert_indices
from points_jax.tables.class_names import prior
from points_jax.tables.class_names.reading import ClassesInput, read_classes
from points_jax.tables.encoders.categorical import SparseProbabilities
from points_jax.tables.encoders.named_category import ClassList, NamedCategoryEncoder
from points_jax.tables.node_table import NodeArrays
from points_jax.tables.schema import Schema
from points_jax.text.embedder import TextEmbedder

_SAMPLE_SIZE = 1 << 14
_BLOCK_ELEMENT_COUNT = 1 << 22  # of rows × classes
_PLACEHOLDER_COUNT = 256
_TOP_K = 32
# The embeddings vary 2 to 4 times as much along related names as along a random direction.
_MIN_VARIANCE_RATIO = 1.4
_UNLABELED_FRACTION_MARGIN = 0.05


def find_named_categories(schema: Schema) -> list[tuple[NamedCategoryEncoder, slice]]:
    """Returns the encoder and the span of each category that has class names."""
    return [(encoder, span) for encoder, span in schema if isinstance(encoder, NamedCategoryEncoder)]


def select_classes(
    requested: Mapping[str, ClassesInput], previous: Schema, column_names: Container[str], encoding: str
) -> dict[str, ClassList]:
    """Reads the `requested` classes, and inherits those of the `previous` fit.

    A column that had labels then, and is not among `column_names` now, was removed and stays so.
    """
    inherited = {
        encoder.name: encoder.get_class_list()
        for encoder, _ in find_named_categories(previous)
        if encoder.name in column_names or not any(encoder.counts)
    }
    return inherited | {name: read_classes(name, source, encoding) for name, source in requested.items()}


def fit_class_prototypes(
    encoder: NamedCategoryEncoder,
    sources: EmbeddingSources,
    text_columns: Sequence[str],
    embedder: TextEmbedder | None,
) -> None:
    """Sets the encoder's sources and prototypes, without labels. `embedder` is None only for class vectors.

    Raises:
      InputError: no source is in the space of the names.
    """
    if embedder is None or encoder.class_vectors.size:
        vectors, text_columns = encoder.get_level_vectors(), ()
    else:
        vectors = embedder.embed_cells(encoder.format_level_texts())

    def sample_points(names: Sequence[str]) -> np.ndarray:
        indices = np.unique(np.concatenate([sources.by_name[name].node_indices for name in names]))
        return _make_point_reader(sources, names, vectors.shape[1])(_sample_indices(indices, len(vectors)))

    encoder.source_names = list(text_columns)
    if not text_columns:
        names = [
            name for name, source in sources.by_name.items() if source.points.shape[1] == vectors.shape[1]
        ]
        ratios = {name: _compute_variance_ratio(sample_points([name]), vectors) for name in names}
        if not names or (not encoder.class_vectors.size and max(ratios.values()) < _MIN_VARIANCE_RATIO):
            raise InputError(
                f"The embeddings are not in the {vectors.shape[1]:,}-dimensional space of the classes of "
                f"{encoder.name!r}. Name their text model with {format_option('embedding_model')}, "
                f"embed a text column with {format_option('embed')}, or give each class a vector."
            )
        encoder.source_names = [max(names, key=ratios.__getitem__)]
    encoder.embedding_center, encoder.prototypes = prior.fit_prototypes(
        sample_points(encoder.source_names), vectors
    )
    if len(sources.by_name) == 1:
        encoder.source_names = []


def add_placeholders(
    schema: Schema, features: np.ndarray, known_indices: np.ndarray, sources: EmbeddingSources
) -> tuple[np.ndarray, np.ndarray]:
    """Makes each named category that has no label a constant, since the fit needs a value in every column.

    A constant tells the model nothing. If no node is known, a sample of each source's nodes gets it.

    Returns:
      The (known_count, width) features, and the indices of their nodes.
    """
    if not len(known_indices):
        generator = np.random.default_rng(0)
        samples = [
            generator.permutation(x.node_indices)[:_PLACEHOLDER_COUNT] for x in sources.by_name.values()
        ]
        known_indices = np.unique(np.concatenate(samples))
        features = np.full((len(known_indices), schema.width), np.nan, np.float32)
    for encoder, span in find_named_categories(schema):
        if not any(encoder.counts):
            features[:, span] = 0
    return features, known_indices


def fit_class_priors(
    schema: Schema,
    arrays: NodeArrays,
    report: Report,
    sources: EmbeddingSources,
    cells: Mapping[str, pd.Series],
    node_indices: np.ndarray,
) -> tuple[NodeArrays, Report]:
    """Fits each named category's pool in place, and applies it.

    Args:
      arrays, report: of the fit on the labels and the placeholders.
      cells: each column's normalized cells, for the nodes at `node_indices`.

    Returns:
      `arrays` and `report` without the placeholders. A column whose labeled rows lack the classes of many
      imputed cells cannot be validated.
    """
    categories, head_count = find_named_categories(schema), len(arrays.top_k_classes)
    if not categories:
        return arrays, report
    observed_mask, codes = arrays.observed.copy(), {}
    for encoder, span in categories:
        codes[encoder.name] = np.full(sources.node_count, -1)
        codes[encoder.name][node_indices] = encoder.to_codes(cells[encoder.name])
        if encoder.classifier_index is None:
            encoder.classifier_index, head_count = head_count, head_count + 1
        column_codes, compute_cosines = codes[encoder.name], _make_cosine_reader(encoder, sources)
        labeled, unknown = (
            _sample_indices(np.flatnonzero(mask), len(encoder.levels))
            for mask in (column_codes >= 0, column_codes < 0)
        )
        held_out, counts = (
            _read_probabilities(encoder, arrays.hold_out_copies(), labeled),
            np.array(encoder.counts),
        )
        inputs = compute_cosines(labeled), held_out, column_codes[labeled], counts, compute_cosines(unknown)
        encoder.pool_weights = list(
            prior.fit_pool_weights(*inputs, _read_probabilities(encoder, arrays, unknown))
        )
        observed_mask[:, span] &= any(encoder.counts)
    arrays = apply_class_priors(schema, arrays._replace(observed=observed_mask), sources)
    selection_r2, observed_counts = report.selection_r2.copy(), report.observed_counts.copy()
    for encoder, span in categories:
        imputed = arrays.top_k_classes[encoder.classifier_index or 0].classes[codes[encoder.name] < 0, 0]
        if not encoder.needs_classifier:
            observed_counts[span] = 0
        elif np.sum(~encoder.labeled_mask[imputed]) > _compute_max_unlabeled_fraction(encoder) * len(imputed):
            selection_r2[span] = 1
    known_mask = observed_mask[report.rows].any(1)
    return arrays, dataclasses.replace(
        report,
        rows=report.rows[known_mask],
        importance_weights=report.importance_weights[:, known_mask],
        selection_r2=selection_r2,
        observed_counts=observed_counts,
    )


def apply_class_priors(schema: Schema, arrays: NodeArrays, sources: EmbeddingSources) -> NodeArrays:
    """Pools each named category's classes, row by row. A predicted class that has no label is not trusted."""
    rankings, familiarity = dict(enumerate(arrays.top_k_classes)), arrays.familiarity
    for encoder, span in find_named_categories(schema):
        rankings[encoder.classifier_index or 0] = top_k = _rank_classes(encoder, arrays, sources)
        unlabeled_mask = ~encoder.labeled_mask[top_k.classes[:, 0]] & ~arrays.observed[:, span.start]
        if encoder.needs_classifier and unlabeled_mask.any():  # otherwise the report distrusts every row
            familiarity = np.broadcast_to(familiarity, arrays.observed.shape).copy()
            familiarity[unlabeled_mask, span] = familiarity[unlabeled_mask, span].clip(max=NOVEL_FAMILIARITY)
    return arrays._replace(
        top_k_classes=tuple(rankings[i] for i in sorted(rankings)), familiarity=familiarity
    )


def _compute_max_unlabeled_fraction(encoder: NamedCategoryEncoder) -> float:
    """Returns the fraction of imputed cells in unlabeled classes that the validation rows still represent.

    A held-out row that is the only one of its class stands for such a cell.
    """
    return encoder.counts.count(1) / sum(encoder.counts) + _UNLABELED_FRACTION_MARGIN


def _rank_classes(
    encoder: NamedCategoryEncoder, arrays: NodeArrays, sources: EmbeddingSources
) -> TopKClasses:
    """Returns every node's top pooled classes, by decreasing probability."""
    compute_cosines, weights = _make_cosine_reader(encoder, sources), prior.PoolWeights(*encoder.pool_weights)
    node_count, blocks = sources.node_count, []
    for indices in np.array_split(
        np.arange(node_count), 1 + node_count // _get_block_size(len(encoder.levels))
    ):
        probabilities = _read_probabilities(encoder, arrays, indices)
        pooled = prior.pool_probabilities(
            compute_cosines(indices), probabilities, encoder.labeled_mask, weights
        )
        classes = np.argsort(-pooled, axis=1, stable=True)[:, :_TOP_K]
        blocks.append((classes.astype(np.int32), np.take_along_axis(pooled, classes, 1).astype(np.float32)))
    unseen_probability = np.zeros(
        node_count, np.float32
    )  # unlabeled classes account for it, if there are any
    if encoder.labeled_mask.all():
        unseen_probability = arrays.top_k_classes[encoder.classifier_index or 0].unseen_probability
    classes, probabilities = map(np.concatenate, zip(*blocks, strict=True))
    return TopKClasses(classes, probabilities, unseen_probability)


def _read_probabilities(encoder: NamedCategoryEncoder, arrays: NodeArrays, indices: np.ndarray) -> np.ndarray:
    """Returns the classifier's (len(indices), level_count) held-out probabilities; ones if there is none."""
    if not encoder.needs_classifier:
        return np.ones((len(indices), len(encoder.levels)))
    top_k = TopKClasses._make(array[indices] for array in arrays.top_k_classes[encoder.classifier_index or 0])
    return SparseProbabilities.from_top_classes(top_k, np.ones(len(indices)), encoder.counts).to_dense()


def _make_point_reader(
    sources: EmbeddingSources, names: Sequence[str], width: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from node indices to their mean direction in the sources `names`, or in all."""
    selected = [source for name, source in sources.by_name.items() if name in names or not names]
    row_indices = [invert_indices(source.node_indices, sources.node_count) for source in selected]

    def read_points(node_indices: np.ndarray) -> np.ndarray:
        total = np.zeros((len(node_indices), width), np.float32)
        for source, all_rows in zip(selected, row_indices, strict=True):
            rows = all_rows[node_indices]
            total[rows >= 0] += prior.normalize_rows(np.asarray(source.points[rows[rows >= 0]], np.float64))
        return prior.normalize_rows(total)

    return read_points


def _make_cosine_reader(
    encoder: NamedCategoryEncoder, sources: EmbeddingSources
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from node indices to their (n, level_count) cosines to the prototypes."""
    read_points = _make_point_reader(sources, encoder.source_names, len(encoder.embedding_center))
    return lambda indices: prior.compute_cosines(
        read_points(indices), encoder.embedding_center, encoder.prototypes
    )


def _get_block_size(class_count: int) -> int:
    return min(_SAMPLE_SIZE, 1 + _BLOCK_ELEMENT_COUNT // class_count)


def _sample_indices(indices: np.ndarray, class_count: int) -> np.ndarray:
    """Samples at most one block of `indices`."""
    return np.random.default_rng(0).permutation(indices)[: _get_block_size(class_count)]


def _compute_variance_ratio(points: np.ndarray, vectors: np.ndarray) -> float:
    """Divides the variance of `points` along the directions of `vectors` by that along a random direction."""
    return float((points @ prior.normalize_rows(vectors).T).var(0).mean() / (points.var(0).mean() or np.inf))
