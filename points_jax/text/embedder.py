"""`embed_texts`, and the embedder behind it, which runs a model through FastEmbed."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError
from points_jax.io.cells import format_column
from points_jax.runtime import resources
from points_jax.runtime.progress import ProgressCallback
from points_jax.text import model_files
from points_jax.text.model_files import ModelFiles, ModelName
from points_jax.text.vector_cache import open_vector_cache

_CHUNK_SIZE = 2048  # texts between commits to the cache, so that an interrupted run keeps its work
_PROGRESS_INTERVAL = 64  # texts
_MAX_BATCH_TOKENS = 2048
_POOLING_BY_MODE = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST_TOKEN"}


def embed_texts(
    texts: pd.Series | Iterable[str | None],
    model: ModelName | None = None,
    *,
    cache: bool = True,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Embeds each text as a unit vector. It needs the extra `text`.

    Args:
      texts: a Series, or any sequence of strings.
      model: a Hugging Face repository or a directory with an ONNX model; by default all-MiniLM-L6-v2.
      cache: whether to reuse and store vectors in the user's cache directory.
      progress: called periodically with the stage's name and the fraction of the work done.

    Returns:
      (len(texts), d) float32, with the index of `texts`. The row of a missing or blank text is NaN.

    Raises:
      InputError: the extra is not installed, or the model cannot be fetched or run.
    """
    if isinstance(texts, str | bytes) or len(getattr(texts, "shape", ())) > 1:
        raise InputError(f"`texts` must be a Series or a list of strings, not a {type(texts).__name__}.")
    texts = texts if isinstance(texts, pd.Series) else pd.Series(list(texts), dtype=object)
    embedder = TextEmbedder(model_files.locate_model(model), use_cache=cache)
    vectors = embedder.embed_cells(texts, lambda fraction: progress and progress("embedding", fraction))
    return pd.DataFrame(vectors, texts.index, [f"embedding_{i}" for i in range(vectors.shape[1])], copy=False)


class TextEmbedder:
    """Embeds texts with the model in `files`, which is loaded only if a text is not in the cache."""

    def __init__(self, files: ModelFiles, *, use_cache: bool) -> None:
        self.files = files
        self.use_cache = use_cache

    def embed_cells(
        self, cells: pd.Series, report_fraction: Callable[[float], object] = lambda fraction: None
    ) -> np.ndarray:
        """Returns (len(cells), d) float32 unit vectors, NaN for blank cells."""
        stripped = format_column(cells).str.strip()
        codes, uniques = pd.factorize(stripped.mask(stripped == ""))
        texts, checksum = uniques.tolist(), self.files.reference.checksum
        with open_vector_cache(checksum) if self.use_cache else contextlib.nullcontext() as cache:
            vectors = {text: cache.read_vector(text) if cache else None for text in texts}
            # Texts of similar length share a batch, which minimizes padding.
            pending = sorted((text for text in texts if vectors[text] is None), key=len)
            total_length, completed_length = sum(map(len, pending)), 0
            for chunk in itertools.batched(pending, _CHUNK_SIZE):
                for index, (text, vector) in enumerate(zip(chunk, self._run_model(chunk), strict=True)):
                    vectors[text], completed_length = vector, completed_length + len(text)
                    if not index % _PROGRESS_INTERVAL:
                        report_fraction(completed_length / total_length)
                if cache:
                    cache.write_vectors(chunk, np.array([vectors[text] for text in chunk]))
        report_fraction(1.0)
        rows: list[np.ndarray] = list(vectors.values())
        rows.append(np.full_like(rows[0] if rows else next(self._run_model([""])), np.nan))  # for code −1
        return np.array([rows[code] for code in codes], np.float32).reshape(len(codes), len(rows[0]))

    def _run_model(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Yields the (d,) vector of each text."""
        fastembed = model_files.import_extra("fastembed")
        try:
            yield from _load_model(fastembed, self.files).embed(texts)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime and the tokenizer have no narrower base class
            name = self.files.reference.name
            raise InputError(f"The embedding model {name!r} cannot be run: {error}") from error


@functools.lru_cache(maxsize=1)
def _load_model(fastembed: Any, files: ModelFiles) -> Any:
    """Loads the model. The last one stays in memory, since a server predicts with it many times."""
    from fastembed.common.model_description import ModelSource, PoolingType

    embedding_class, name = fastembed.TextEmbedding, f"{files.reference.checksum}/{files.graph_file}"
    if all(model["model"] != name for model in embedding_class.list_supported_models()):
        # FastEmbed requires a source and a dimension, but uses neither for a model in a directory.
        pooling = PoolingType[_read_pooling(files)]
        embedding_class.add_custom_model(name, pooling, True, ModelSource(hf=name), 0, files.graph_file)
    directory, thread_count = str(files.directory), resources.count_threads()
    return embedding_class(
        name, directory, thread_count, specific_model_path=directory, max_batch_tokens=_MAX_BATCH_TOKENS
    )


def _read_pooling(files: ModelFiles) -> str:
    """Returns FastEmbed's name for the pooling that the model declares; the mean if it declares none."""
    path = files.directory / model_files.POOLING_FILE
    settings = json.loads(path.read_bytes()) if path.is_file() else {"pooling_mode": "mean"}
    # Sentence Transformers writes either `pooling_mode`, or flags such as `pooling_mode_cls_token`.
    flags = [
        key.split("_")[2] for key, value in settings.items() if key.startswith("pooling_mode_") and value
    ]
    if (mode := str(settings.get("pooling_mode") or "+".join(flags))) not in _POOLING_BY_MODE:
        raise ValueError(f"its pooling is {mode!r}, not one of {list(_POOLING_BY_MODE)}.")
    return _POOLING_BY_MODE[mode]
