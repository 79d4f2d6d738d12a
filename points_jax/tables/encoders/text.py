"""The encoder for free text, and the heuristics that distinguish text from high-cardinality categories."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import pandas as pd

from points_jax.serialization.records import StoredAs
from points_jax.stats import procrustes
from points_jax.tables.encoders import base, identifiers, parsing
from points_jax.tables.encoders.base import ColumnEncoder, ColumnProfile, FitOptions

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import TfidfVectorizer

_COMPONENT_COUNT = 32
_MAX_VOCABULARY_SIZE = 20_000
_SAMPLE_SIZE = 50_000
# Chinese and Japanese have no spaces, so each of their characters is a token.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_TOKEN_PATTERN = rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]{{2,}}"

_PHRASE_WORD_COUNT, _SENTENCE_WORD_COUNT = 4, 8  # thresholds on the mean over unique values
_MAX_ANSWER_COUNT = 200  # up to this many repeated phrases are a questionnaire's options
_MIN_SERIAL_UNIQUE_FRACTION = 0.99
_MIN_REPEAT_FRACTION = 0.025  # of the cells; a 10% sample of classes with two rows each has twice as many
_MIN_REPEATED_LENGTH_RATIO = 0.6  # of repeated values to all; shorter ones are remarks such as "ok"
_MAX_ONE_SHOT_CLASS_COUNT = 1000
_MAX_SENTENCE_FRACTION = 0.3  # of the unique values of a category
_SENTENCE_PATTERN = r"(?i)\b(?:is|are|was|were|i|it|we|this|very|but|too|really)\b|\w{5}\.$|[!?。！？，]"
_CLASS_NAME = re.compile(
    r"\b(brand|make|maker|manufacturer|vendor|supplier|publisher|intent|category|class|label|type|genre"
    r"|topic|cluster|species|city|town|employer)( name)?$"
)
_NODE_LABEL_NAME = re.compile(r"^((node|vertex|display) )?label$")  # in graph tools, a node's own name
_TEXT_NAME = re.compile(r"\b((user)?name|email|title|address|comments?|reviews?|notes?|description|serial)$")


@dataclass(kw_only=True)
class TextEncoder(ColumnEncoder):
    """Latent semantic analysis: the leading singular vectors of the TF-IDF matrix. Text is never imputed."""

    KIND = "text"
    NAMES = ("text",)
    VERBATIM = ACCEPTS_NESTED = True

    words: Annotated[list[str], StoredAs("words")]
    idf: Annotated[np.ndarray, StoredAs("idf")]  # (word_count,) inverse document frequencies
    components: Annotated[np.ndarray, StoredAs("components")]  # (word_count, width)

    @classmethod
    def can_encode(cls, profile: ColumnProfile) -> bool:
        if profile.cell_type != "string":
            return False
        unique_count, word_count = len(profile.unique_texts), _count_words(profile.unique_texts).mean()
        if word_count < _PHRASE_WORD_COUNT and _has_shared_codes(profile):
            return False
        if unique_count > len(profile.cell_texts) / 2:
            is_diverse = unique_count > identifiers.MAX_LOW_CARDINALITY or word_count >= _PHRASE_WORD_COUNT
        else:
            is_diverse = unique_count > _MAX_ANSWER_COUNT and word_count >= _PHRASE_WORD_COUNT
        return is_diverse and not (word_count < _SENTENCE_WORD_COUNT and _has_class_labels(profile))

    @classmethod
    def fit(cls, cells: pd.Series, options: FitOptions) -> ColumnEncoder:
        """Returns a `PassthroughEncoder` if the vocabulary is empty, as it is for serial numbers."""
        from sklearn.utils.extmath import randomized_svd

        if options.previous:  # a new vocabulary would change the features
            return options.previous._restrict_vocabulary(cells)
        name, texts = str(cells.name), parsing.to_strings(cells.dropna()).sort_values()
        vectorizer = _make_vectorizer(min_df=2, max_df=0.95, max_features=_MAX_VOCABULARY_SIZE)
        try:
            tfidf = vectorizer.fit_transform(texts.iloc[:: 1 + len(texts) // _SAMPLE_SIZE])
        except ValueError:  # the vocabulary is empty
            return base.PassthroughEncoder(name=name, note="its values share no words, so it is not used")
        _, singular_values, basis = randomized_svd(tfidf, min(_COMPONENT_COUNT, *tfidf.shape), random_state=0)
        words = vectorizer.get_feature_names_out()
        rotation = procrustes.compute_canonical_rotation(basis.T * singular_values, pd.util.hash_array(words))
        components = (basis.T @ rotation).astype(np.float32)
        return cls(name=name, words=words.tolist(), idf=vectorizer.idf_, components=components)

    def encode(self, cells: pd.Series) -> np.ndarray:
        features = np.full((len(cells), self.components.shape[1]), np.nan, np.float32)
        if self.words and len(observed_indices := np.flatnonzero(cells.notna())):
            vectorizer = _make_vectorizer(vocabulary=self.words)
            vectorizer.idf_ = self.idf
            tfidf = vectorizer.transform(parsing.to_strings(cells.iloc[observed_indices]))
            nonzero_mask = np.diff(tfidf.indptr) > 0
            features[observed_indices[nonzero_mask]] = tfidf[nonzero_mask] @ self.components
        return features

    def _restrict_vocabulary(self, cells: pd.Series) -> Self:
        """Returns a copy without the words that `cells` lack, which leaves their features unchanged."""
        analyze = _make_vectorizer().build_analyzer()
        current_words = {word for text in parsing.to_strings(cells.dropna()) for word in analyze(text)}
        indices = [index for index, word in enumerate(self.words) if word in current_words]
        words = [self.words[index] for index in indices]
        return replace(self, words=words, idf=self.idf[indices], components=self.components[indices])


def _make_vectorizer(**options: object) -> "TfidfVectorizer":
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=_TOKEN_PATTERN, sublinear_tf=True, **options)


def _count_words(texts: pd.Series) -> pd.Series:
    return texts.str.count(r"\s+") + 1


def _has_shared_codes(profile: ColumnProfile) -> bool:
    """Tests for postal codes of any cardinality, or for other codes that are not unique to each row."""
    if identifiers.is_postal_name(profile.name):
        return True
    if len(profile.unique_texts) >= _MIN_SERIAL_UNIQUE_FRACTION * len(profile.cell_texts):
        return False
    return identifiers.is_code_name(profile.name) or profile.unique_texts.str.fullmatch(r"[\d -]+").all()


def _has_class_labels(profile: ColumnProfile) -> bool:
    """Tests whether the values are class labels, and not remarks or personal names."""
    counts = profile.cell_texts.value_counts()
    texts, repeated_mask = counts.index.to_series(), counts > 1
    if identifiers.match_name(_CLASS_NAME, profile.name):
        return bool(repeated_mask.any()) or _is_class_list(profile.name, texts)
    tail_counts = counts.iloc[1:]  # the mode may be a default value, such as "unknown"
    if (tail_counts - 1).sum() < max(2, _MIN_REPEAT_FRACTION * tail_counts.sum()):
        return False
    if texts.str.contains(_SENTENCE_PATTERN).mean() > _MAX_SENTENCE_FRACTION:
        return False
    if _count_words(texts[repeated_mask]).mean() < _MIN_REPEATED_LENGTH_RATIO * _count_words(texts).mean():
        return False
    if len(counts) <= len(profile.cell_texts) / 2:
        return True
    return not identifiers.match_name(_TEXT_NAME, profile.name) and not _is_person_name(profile.cell_texts)


def _is_class_list(name: str, texts: pd.Series) -> bool:
    """Tests whether `texts` that never repeat are one example of each class, in a column named like one."""
    if len(texts) > _MAX_ONE_SHOT_CLASS_COUNT or identifiers.match_name(_NODE_LABEL_NAME, name):
        return False
    is_phrase = texts.str.contains(_SENTENCE_PATTERN) | (_count_words(texts) >= _PHRASE_WORD_COUNT)
    return is_phrase.mean() <= _MAX_SENTENCE_FRACTION


def _is_person_name(texts: pd.Series) -> bool:
    """Tests whether `texts` collide no more often than independently drawn first and last names would."""
    words = texts.str.split()
    first, last, joint = map(_compute_collision_rate, (words.str[0], words.str[-1], texts))
    return min(first, last) > 3 * joint and joint < 1.5 * first * last


def _compute_collision_rate(values: pd.Series) -> float:
    """Returns the probability that two different rows have the same value."""
    counts = values.value_counts()
    return (counts * (counts - 1.0)).sum() / (len(values) * (len(values) - 1))
