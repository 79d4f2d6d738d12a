"""The encoder for multi-label columns, and the detection of their separator."""

import collections
import itertools
import re
from dataclasses import dataclass, field
from typing import Annotated, Self

import numpy as np
import pandas as pd
import scipy

from points_jax.serialization.records import StoredAs
from points_jax.tables import calibration
from points_jax.tables.encoders import identifiers, lists, parsing
from points_jax.tables.encoders.base import ColumnProfile, FitOptions, Predictions
from points_jax.tables.encoders.discrete import DiscreteEncoder, Level, Memberships, select_levels
from points_jax.tables.metrics import MetricScore, compute_micro_f1

MAX_TAG_FEATURES = 256
_THRESHOLDS = np.linspace(0.6, 0.04, 29)  # for calibrated probabilities, the optimum is half the best F1
_DELIMITERS = "|;,#"
_SAMPLE_SIZE = 5_000
_MAX_MEAN_WORD_COUNT = 3.5  # in a tag
_MAX_UNIQUE_FRACTION = 0.9  # of the items in lists; with fewer repeats they are URLs or names
_MIN_REPEATED_TOKEN_FRACTION = 0.3  # in delimited text
_MIN_DISPLACED_FRACTION = 0.1  # of the repeated tokens are not at their modal position
_MIN_STANDALONE_FRACTION = 0.3  # of the multi-token cells begin and end with a token that also occurs alone


@dataclass(kw_only=True)
class TagsEncoder(DiscreteEncoder):
    """Multi-hot encoding of the first `MAX_TAG_FEATURES` of `levels`.

    The features enter the fusion. If there are more levels, the classifier of `tag_vote` imputes them all.

    Attributes:
      sort_tags: whether imputed tags are in alphabetical order, instead of descending probability.
      allow_empty: whether an empty set was observed.
      rare_rates: the frequencies of the remaining levels.
      logistic: the calibration's parameters.
      threshold: the probability from which a tag is imputed.
      classifier_index: that of the vote's ranking in `NodeArrays.top_k_classes`, or None without a vote.
      voters: the ascending indices of the fitted nodes that have tags and an embedding.
      voter_starts, voter_codes: their tags, as the index arrays of a CSR matrix.
      vote_logistic: the slopes and the intercept of the vote's calibration.
      unlisted_rate: the probability of a tag that is not in the vote's ranking.
    """

    KIND = "tags"
    NAMES = ("tags", "tags:")
    VERBATIM = ACCEPTS_NESTED = True
    TOP_K = 10

    list_format: Annotated[str, StoredAs("form")]
    separator: Annotated[str, StoredAs("separator")] = "|"
    sort_tags: Annotated[bool, StoredAs("sorted")] = False
    allow_empty: Annotated[bool, StoredAs("may_be_empty")] = False
    rare_rates: Annotated[list[float], StoredAs("rare_rates")] = field(default_factory=list)
    logistic: Annotated[list[float], StoredAs("logistic")] = field(default_factory=list)
    threshold: Annotated[float, StoredAs("threshold")] = 0.5
    classifier_index: Annotated[int | None, StoredAs("classifier")] = None
    voters: Annotated[np.ndarray | None, StoredAs("voters")] = None
    voter_starts: Annotated[np.ndarray | None, StoredAs("voter_starts")] = None
    voter_codes: Annotated[np.ndarray | None, StoredAs("voter_codes")] = None
    vote_logistic: Annotated[list[float], StoredAs("vote_logistic")] = field(default_factory=list)
    unlisted_rate: Annotated[float | None, StoredAs("unlisted_rate")] = None

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.item_lists is None:
            return profile.cell_type == "string" and _detect_delimiter(profile.unique_texts) is not None
        items = [item for row in profile.item_lists for item in row if item is not None]
        if set(map(type, items)) == {int}:  # class numbers recur across rows, but unlike tokens not in one
            has_only_sets = all(len(set(row)) == len(row) for row in profile.item_lists)
            return has_only_sets and 2 * len(set(items)) <= len(items)
        if not items or not all(isinstance(item, str) for item in items):
            return False
        return len(set(items)) <= max(identifiers.MAX_LOW_CARDINALITY, _MAX_UNIQUE_FRACTION * len(items))

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> Self | None:
        profile = ColumnProfile(cells.dropna())
        previous: Self | None = options.previous
        list_format = lists.detect_format(profile.observed) or lists.DELIMITED
        encoder = cls(name=profile.name, levels=[], list_format=list_format)
        if not options.argument and previous and previous.list_format == lists.DELIMITED:
            encoder.separator = previous.separator
        elif options.argument or list_format == lists.DELIMITED:
            encoder.separator = _fit_separator(profile.unique_texts, options.argument)
        rows = encoder._parse_rows(encoder.normalize_values(cells).dropna())
        spelling_counts = collections.Counter(itertools.chain.from_iterable(rows))
        if not spelling_counts:
            return None
        counts: collections.Counter[str] = collections.Counter()
        canonical: dict[str, Level] = {}  # each key's most frequent spelling
        for tag in sorted(spelling_counts, key=lambda tag: (-spelling_counts[tag], str(tag))):
            counts[_to_tag_key(tag)] += spelling_counts[tag]
            canonical.setdefault(_to_tag_key(tag), tag)
        levels = {key: canonical[key] for key, _ in counts.most_common()}
        previous_tags = previous.levels[:MAX_TAG_FEATURES] if previous else []
        levels = select_levels(levels, {_to_tag_key(tag): tag for tag in previous_tags}, MAX_TAG_FEATURES)
        encoder.levels = list(levels.values())
        encoder.rare_rates = [counts[key] / len(rows) for key in list(levels)[MAX_TAG_FEATURES:]]
        encoder.sort_tags = all(row == sorted(row, key=str) for row in rows)
        encoder.allow_empty = not all(rows)
        if encoder.rare_rates:
            encoder.note = f"all {len(levels):,} tags are imputed, and {MAX_TAG_FEATURES} enter the fusion"
        return encoder

    @property
    def base_rates(self) -> np.ndarray:
        """(level_count,) the fraction of the observed cells that have each tag."""
        return np.array(self.center + self.rare_rates)

    @property
    def unlisted_rates(self) -> np.ndarray:
        """(level_count,) each tag's probability where it is no candidate."""
        return (
            self.base_rates if self.unlisted_rate is None else np.full(len(self.levels), self.unlisted_rate)
        )

    @property
    def voter_tags(self) -> "scipy.sparse.csr_array":
        """(voter_count, level_count) bool."""
        assert self.voters is not None and self.voter_codes is not None
        parts = np.ones(len(self.voter_codes), bool), self.voter_codes, self.voter_starts
        return scipy.sparse.csr_array(parts, (len(self.voters), len(self.levels)))

    def get_feature_names(self) -> list[str]:
        return [f"{self.name}={tag}" for tag in self.levels[: self.width]]

    def normalize_values(self, cells: pd.Series) -> pd.Series:
        cells = cells if self.list_format == lists.DELIMITED else lists.mask_markers(cells)
        return lists.match_format(cells, self.list_format, self._convert_format)

    def find_memberships(self, cells: pd.Series) -> Memberships:
        code_by_key = {_to_tag_key(tag): code for code, tag in enumerate(self.levels)}
        entries = [
            (row, code_by_key.get(key, -1), tag)
            for row, tags in enumerate(self._parse_rows(cells))
            for key, tag in {_to_tag_key(tag): tag for tag in tags}.items()
        ]
        rows, codes, tags = np.array(entries, object).reshape(-1, 3).T
        return Memberships(rows.astype(int), codes.astype(int), tags)

    def encode_sparse(self, cells: pd.Series) -> "scipy.sparse.csr_array":
        """Returns (row_count, level_count) bool for non-null `cells`. Unknown tags are left out."""
        rows, codes, _ = self.find_memberships(cells)
        return self._to_sparse(rows[codes >= 0], codes[codes >= 0], len(cells))

    def encode(self, cells: pd.Series) -> np.ndarray:
        observed_indices, width = np.flatnonzero(cells.notna()), len(self.levels) - len(self.rare_rates)
        features = np.full((len(cells), width), np.nan, np.float32)
        features[observed_indices] = 0
        rows, codes, _ = self.find_memberships(cells.iloc[observed_indices])
        feature_mask = (codes >= 0) & (codes < width)
        features[observed_indices[rows[feature_mask]], codes[feature_mask]] = 1
        return features

    def fit_calibration(self, *, truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> None:
        self.logistic = calibration.fit_sigmoid_calibration(estimates, truth, weights)
        if self.classifier_index is None:
            probabilities = calibration.apply_sigmoid_calibration(estimates, self.logistic)
            self.fit_threshold(probabilities, truth, weights @ (truth.sum(1) + sum(self.rare_rates)), weights)

    def fit_threshold(
        self, probabilities: np.ndarray, truth: np.ndarray, true_count: float, weights: np.ndarray
    ) -> None:
        """Sets the `threshold` that maximizes the micro-F1 of held-out rows.

        Args:
          probabilities, truth: (n, k), of each row's candidate tags.
          true_count: the weighted number of true tags, including those that are no candidates.
          weights: (n,) row weights.
        """

        def compute_half_f1(threshold: float) -> float:
            tag_mask = self._select_tags(probabilities, threshold)
            return weights @ (tag_mask * truth).sum(1) / (true_count + weights @ tag_mask.sum(1) or 1)

        self.threshold = float(max(_THRESHOLDS, key=compute_half_f1))

    def score(self, cells: pd.Series, predictions: Predictions, weights: np.ndarray) -> MetricScore | None:
        tag_counts = np.bincount(self.find_memberships(cells).rows, minlength=len(cells))
        codes, probabilities = self.predict_candidates(predictions)
        rows, ranks = np.nonzero(self._select_tags(probabilities, self.threshold))
        predicted = self._to_sparse(rows, codes[rows, ranks], len(cells))
        return compute_micro_f1(self.encode_sparse(cells), predicted, tag_counts, weights)

    def estimate_score(self, predictions: Predictions, weights: np.ndarray, mse: float) -> float:
        codes, probabilities = self.predict_candidates(predictions)
        tag_mask = self._select_tags(probabilities, self.threshold)
        unlisted_counts, base_counts = (
            rates.sum() - (rates[codes] * (codes >= 0)).sum(1, keepdims=True)
            for rates in (self.unlisted_rates, self.base_rates)
        )
        true_counts = probabilities.sum(1) + predictions.shrink_to_prior(unlisted_counts, base_counts)[:, 0]
        total = weights @ (true_counts + tag_mask.sum(1))
        return float(2 * weights @ (tag_mask * probabilities).sum(1) / (total or 1))

    def predict_candidates(self, predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
        """Returns the (row_count, k) indices of the tags that may be imputed, and their probabilities.

        Padding has the index −1 and the probability 0.
        """
        if predictions.top_classes is None:
            calibrated = calibration.apply_sigmoid_calibration(predictions.features, self.logistic)
            codes = np.broadcast_to(np.arange(self.width), calibrated.shape)
        else:
            codes, calibrated, _ = map(np.asarray, predictions.top_classes)
        return codes, predictions.shrink_to_prior(calibrated, self.base_rates[codes] * (codes >= 0))

    def predict_probabilities(self, predictions: Predictions) -> np.ndarray:
        dense = predictions.shrink_to_prior(self.unlisted_rates, self.base_rates)
        codes, probabilities = self.predict_candidates(predictions)
        rows, ranks = np.nonzero(codes >= 0)
        dense[rows, codes[rows, ranks]] = probabilities[rows, ranks]
        return dense

    def impute(self, predictions: Predictions) -> pd.Series:
        rows = []
        for codes, block in map(self.predict_candidates, predictions.split_blocks(self.width)):
            for row, tag_mask in enumerate(self._select_tags(block, self.threshold)):
                order = np.argsort(-block[row, tag_mask], stable=True)
                tags = [self.levels[code] for code in codes[row, tag_mask][order]]
                rows.append(sorted(tags, key=str) if self.sort_tags else tags)
        return lists.format_rows(rows, self.list_format, self.separator)

    def _to_sparse(self, rows: np.ndarray, codes: np.ndarray, row_count: int) -> "scipy.sparse.csr_array":
        return scipy.sparse.csr_array(
            (np.ones(len(rows), bool), (rows, codes)), (row_count, len(self.levels))
        )

    def _select_tags(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        tag_mask = probabilities >= threshold
        if not self.allow_empty or self.list_format == lists.DELIMITED:  # an empty string means missing
            tag_mask[np.arange(len(probabilities)), probabilities.argmax(1)] = True
        return tag_mask

    def _convert_format(self, observed: pd.Series) -> pd.Series:
        return lists.format_rows(self._parse_rows(observed), self.list_format, self.separator)

    def _parse_rows(self, cells: pd.Series) -> list[list[str | int]]:
        """Parses lists and delimited text alike, since new rows may come from another file format."""
        rows: list[list[str | int]] = []
        for row, cell in enumerate((cells if parsing.is_nested(cells) else parsing.to_keys(cells)).tolist()):
            items = lists.parse_items(cell, self.list_format)
            if items is None and isinstance(cell, str):
                items = lists.split_tags(cell, self.separator)
            if items is None or not all(isinstance(item, str | int | None) for item in items):
                raise lists.make_cell_error(cells, row, "lists of tags")
            rows.append([item for item in items if item is not None and item != ""])
        return rows


def _to_tag_key(tag: object) -> str:
    """Folds the case of `tag`, unless it is a code of one or two letters."""
    text = str(tag).strip()
    return text if len(text) < parsing.MIN_CASE_FOLD_LENGTH else text.casefold()


def _fit_separator(texts: pd.Series, requested_delimiter: str) -> str:
    """Returns the requested, detected or else most frequent delimiter, with its most frequent padding."""
    delimiter = requested_delimiter or _detect_delimiter(texts)
    delimiter = delimiter or max(_DELIMITERS, key=lambda char: texts.str.contains(char, regex=False).sum())
    rows = {text: lists.split_tags(text, delimiter) for text in texts.iloc[:_SAMPLE_SIZE]}
    separators = (delimiter, f"{delimiter} ", f" {delimiter} ", f" {delimiter}")
    return max(separators, key=lambda padded: sum(padded.join(row) == text for text, row in rows.items()))


def _detect_delimiter(unique_texts: pd.Series) -> str | None:
    """Returns the delimiter if `unique_texts` are sets of tags, and otherwise None."""
    sample = unique_texts.iloc[:: 1 + len(unique_texts) // _SAMPLE_SIZE].tolist()
    return next((delimiter for delimiter in _DELIMITERS if _is_tag_delimiter(sample, delimiter)), None)


def _is_tag_delimiter(texts: list[str], delimiter: str) -> bool:
    """Tests whether tokens repeat at varying positions, unlike the fields of "Smith, John" or an address."""
    if not any(delimiter in text for text in texts):
        return False
    if delimiter == "#" and any(text.startswith("#") for text in texts):  # it is part of a hashtag
        return False
    rows = [lists.split_tags(text, delimiter) for text in texts]
    split_rows = [row for row in rows if len(row) > 1]
    if not split_rows or np.mean([bool(re.search(r"\w{4}[.!?]$", text)) for text in texts]) > 0.3:
        return False
    if delimiter == "," and _has_numeric_commas(split_rows):
        return False
    positions = [(tag, index, len(row) - index) for row in rows for index, tag in enumerate(row)]
    tokens = pd.DataFrame(positions, columns=["tag", "from_start", "from_end"])
    repeated = tokens[tokens["tag"].duplicated(keep=False)]
    mean_word_count = tokens["tag"].str.count(r"\s+\w").mean() + 1
    if mean_word_count > _MAX_MEAN_WORD_COUNT or len(repeated) < _MIN_REPEATED_TOKEN_FRACTION * len(tokens):
        return False
    by_position = (repeated.groupby(["tag", origin]).size() for origin in ("from_start", "from_end"))
    modal_fraction = max(counts.groupby("tag").max().sum() for counts in by_position) / len(repeated)
    # One or two names with a comma, among many without, are no evidence of tags.
    if 1 - modal_fraction >= _MIN_DISPLACED_FRACTION and len(split_rows) > 2:
        return True
    singletons = {row[0] for row in rows if len(row) == 1}
    return bool(np.mean([{row[0], row[-1]} <= singletons for row in split_rows]) >= _MIN_STANDALONE_FRACTION)


def _has_numeric_commas(rows: list[list[str]]) -> bool:
    """Detects decimal commas, thousands and dates like "May 1, 2024", but not option lists like "1,4,7"."""
    if np.mean([row[0][-1].isdigit() and row[1][0].isdigit() for row in rows]) <= 0.5:
        return False
    return max(map(len, rows)) <= 2 or not all(re.fullmatch(r"[1-9]?\d", tag) for row in rows for tag in row)
