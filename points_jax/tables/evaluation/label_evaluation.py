"""Evaluates the fusion by how well a linear model predicts a column that was excluded from it."""

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from points_jax.api.fuse import fuse
from points_jax.api.methods import get_method
from points_jax.config import Config
from points_jax.errors import InputError, format_option
from points_jax.stats.pca import scale_to_unit_variance
from points_jax.tables import metrics
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.categorical import BooleanEncoder
from points_jax.tables.encoders.continuous import ContinuousEncoder
from points_jax.tables.encoders.discrete import CategoricalEncoder
from points_jax.tables.formatting import format_number, format_text_table
from points_jax.tables.node_table import NodeArrays, NodeTable

# The inputs of the linear model.
EMBEDDINGS = "embeddings alone"
NAIVE = "naive concatenation"
FUSED = "fused"
HELD_OUT = "embeddings + held-out values"
# The conditions: whether the test nodes' attributes are observed.
UNMASKED = "as given"
MASKED = "without attributes"

_FOLD_COUNT = 5
_MIN_LABEL_COUNT = 20
_MAX_NODE_COUNT = 20_000
_BOOTSTRAP_COUNT = 30
_MIN_GAIN = 0.005


class EncodedLabel(NamedTuple):
    """The (n, k) regression `targets` of the n labeled nodes at `node_indices`."""

    encoder: ColumnEncoder
    node_indices: np.ndarray
    targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class LabelEvaluation:
    """Cross-validated scores of ridge regression on the label `name`.

    Attributes:
      scores: the value of `metric` for each input (rows) and condition (columns).
      errors: the standard error of each score's difference from that of the embeddings alone.
      labeled_count: the number of labels used.
      is_sampled: whether only a sample of the nodes was used.
    """

    name: str
    metric: str
    scores: pd.DataFrame
    errors: pd.DataFrame
    labeled_count: int
    is_sampled: bool

    def describe_gain(self, condition: str) -> str:
        """Compares the fused vectors with the embeddings alone, for a column `condition` of `scores`."""
        gain = self.scores.loc[FUSED, condition] - self.scores.loc[EMBEDDINGS, condition]
        if abs(gain) <= max(2 * self.errors.loc[FUSED, condition], _MIN_GAIN):
            return "about as good as the embeddings alone"
        return f"{'better' if gain > 0 else 'worse'} than the embeddings alone, by {abs(gain):.3f}"

    def format_lines(self) -> list[str]:
        """Formats the scores and verdicts as lines of the summary."""
        rows = [[f"{self.metric} from", *self.scores.columns]]
        rows += [[str(name), *row] for name, row in self.scores.map(format_number, decimals=3).iterrows()]
        labels = f"{self.labeled_count:,} labels" + ", in a sample of the nodes" * self.is_sampled
        return [
            f"Predicting {self.name}, which was kept out of the fusion ({labels}):",
            *format_text_table(rows, left_aligned_count=1),
            *(f"For nodes {name}, the fused vectors are {self.describe_gain(name)}." for name in self.scores),
        ]


def encode_label(encoder: ColumnEncoder, cells: pd.Series, node_indices: np.ndarray) -> EncodedLabel:
    """Encodes the label `cells` of the nodes at `node_indices`. Raises `InputError` if unfit for scoring."""
    subject = f"{format_option('label')} {encoder.name!r}"
    if not isinstance(encoder, CategoricalEncoder | ContinuousEncoder):
        raise InputError(
            f"{subject} is {encoder.description}, which cannot be scored. Choose a boolean, a category or a "
            f"number, or set its kind with {format_option('kinds')}."
        )
    cells = encoder.normalize_values(cells)
    features = encoder.encode(cells)
    labeled_mask = ~np.isnan(features[:, 0])
    targets = features[labeled_mask]
    if isinstance(encoder, CategoricalEncoder) and not isinstance(encoder, BooleanEncoder):
        codes = encoder.to_codes(cells[labeled_mask])
        targets = (codes[:, None] == np.arange(len(encoder.levels))).astype(np.float32)
    minority_count = len(targets) - np.unique(targets, axis=0, return_counts=True)[1].max()
    if len(targets) < _MIN_LABEL_COUNT or minority_count < _FOLD_COUNT:
        remedy = f"Omit it with {format_option('drop')}."
        raise InputError(
            f"{subject} has {len(targets):,} values, of which {minority_count:,} differ from the mode. "
            f"Scoring needs at least {_MIN_LABEL_COUNT} and {_FOLD_COUNT}. {remedy}"
        )
    return EncodedLabel(encoder, node_indices[labeled_mask], targets)


def evaluate_label(
    label: EncodedLabel, table: NodeTable, config: Config, progress: Callable[[float], None]
) -> LabelEvaluation:
    """Cross-validates ridge regression from each input to `label`, on the nodes that have an embedding.

    Each fold is fused again with its attributes masked, since nothing else keeps them out of its vectors.

    Args:
      table: the fit to evaluate.
      config: the settings of the refits.
      progress: called with the fraction of the folds that are done.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import KFold

    embedded_mask = table.model.row_indices[label.node_indices] >= 0
    sample = _sample_nodes(len(table.ids), label.node_indices[embedded_mask], config.seed)
    used_mask = embedded_mask & np.isin(label.node_indices, sample)
    labeled_rows, targets = np.searchsorted(sample, label.node_indices[used_mask]), label.targets[used_mask]
    embeddings = np.asarray(table.vectors[sample], np.float64)
    attributes = np.where(table.arrays.observed[sample], table.arrays.attributes[sample], np.nan)

    def append_to_embeddings(features: np.ndarray) -> np.ndarray:
        return np.hstack([scale_to_unit_variance(embeddings), scale_to_unit_variance(features)])

    def build_inputs(observed: np.ndarray, fit: NodeArrays | None = None) -> dict[str, np.ndarray]:
        if fit is None:
            observed = observed[:, ~np.isnan(observed).all(0)]
            result = fuse(embeddings, observed, config=config, validate=True)
            fit = NodeArrays.from_result(result, len(sample))
        inputs = {
            EMBEDDINGS: embeddings,
            NAIVE: append_to_embeddings(np.nan_to_num(observed)),
            # The paper's methods only concatenate, so their blocks are balanced as the naive ones are.
            FUSED: fit.fused
            if get_method(config.method).learns_fusion
            else append_to_embeddings(fit.attributes),
            HELD_OUT: append_to_embeddings(fit.held_out),
        }
        return {name: scale_to_unit_variance(matrix[labeled_rows]) for name, matrix in inputs.items()}

    is_sampled = len(sample) < len(table.ids)
    unmasked_inputs = build_inputs(attributes, None if is_sampled else table.arrays)
    predictions: dict[tuple[str, str], np.ndarray] = collections.defaultdict(lambda: np.zeros(targets.shape))
    folds = KFold(_FOLD_COUNT, shuffle=True, random_state=config.seed).split(targets)
    for fold, (train, test) in enumerate(folds):
        progress(fold / _FOLD_COUNT)
        masked = attributes.copy()
        masked[labeled_rows[test]] = np.nan
        for condition, inputs in {UNMASKED: unmasked_inputs, MASKED: build_inputs(masked)}.items():
            for name, matrix in inputs.items():
                ridge = RidgeCV(alphas=np.logspace(-3, 3, 13)).fit(matrix[train], targets[train])
                predictions[condition, name][test] = ridge.predict(matrix[test]).reshape(len(test), -1)

    metric = metrics.ACCURACY if isinstance(label.encoder, CategoricalEncoder) else metrics.R2
    metric = metrics.AUC if isinstance(label.encoder, BooleanEncoder) else metric
    # A paired Bayesian bootstrap: unlike resampled rows, exponential weights never lose a rare class.
    draws = np.random.default_rng(config.seed).exponential(size=(_BOOTSTRAP_COUNT, len(targets)))
    scores, errors = (pd.DataFrame(np.nan, list(unmasked_inputs), [UNMASKED, MASKED]) for _ in range(2))
    replicates = {}
    for (condition, name), values in predictions.items():
        scores.loc[name, condition] = _compute_score(metric, targets, values, np.ones(len(targets)))
        replicates[name] = np.array([_compute_score(metric, targets, values, weights) for weights in draws])
        errors.loc[name, condition] = (replicates[name] - replicates[EMBEDDINGS]).std()
    return LabelEvaluation(label.encoder.name, metric, scores, errors, len(targets), is_sampled)


def _sample_nodes(node_count: int, labeled_indices: np.ndarray, seed: int) -> np.ndarray:
    """Returns all node indices, or a sorted sample of which up to half is reserved for labeled nodes."""
    if node_count <= _MAX_NODE_COUNT:
        return np.arange(node_count)
    priority = np.random.default_rng(seed).random(node_count)
    priority[labeled_indices[np.argsort(priority[labeled_indices])[: _MAX_NODE_COUNT // 2]]] = -1
    return np.sort(np.argsort(priority)[:_MAX_NODE_COUNT])


def _compute_score(metric: str, targets: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
    """Computes the weighted AUC, accuracy or R²."""
    from sklearn.metrics import r2_score, roc_auc_score

    if metric == metrics.AUC:
        return roc_auc_score(targets[:, 0], predictions[:, 0], sample_weight=weights)
    if metric == metrics.ACCURACY:
        return np.average(targets[np.arange(len(targets)), predictions.argmax(1)], weights=weights)
    return r2_score(targets[:, 0], predictions[:, 0], sample_weight=weights)
