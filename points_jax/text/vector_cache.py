"""A size-limited SQLite cache of vectors, keyed by a hash of the model and the text. It stores no text."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence

import numpy as np

from points_jax.errors import InputError, format_option
from points_jax.io import atomic
from points_jax.runtime.cache_directory import create_private_directory

_FILE_NAME = "text-vectors.sqlite"
_MAX_ROW_COUNT = 1_000_000  # about 2 GB at 384 dimensions
_LOCK_TIMEOUT_SECONDS = 60
_DTYPE = "<f4"


class VectorCache:
    """The cached vectors of the model whose checksum is `model_checksum`."""

    def __init__(self, connection: sqlite3.Connection, model_checksum: str) -> None:
        self._connection = connection
        self._model_checksum = model_checksum
        connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

    def read_vector(self, text: str) -> np.ndarray | None:
        """Returns the (d,) vector of `text`, or None if it is not cached."""
        query = "SELECT vector FROM vectors WHERE key = ?"
        row = self._connection.execute(query, [self._compute_key(text)]).fetchone()
        return None if row is None else np.frombuffer(row[0], _DTYPE)

    def write_vectors(self, texts: Sequence[str], vectors: np.ndarray) -> None:
        """Commits the (len(texts), d) `vectors`, and evicts the oldest beyond `_MAX_ROW_COUNT`."""
        rows = zip(map(self._compute_key, texts), map(bytes, vectors.astype(_DTYPE)), strict=True)
        with self._connection:
            self._connection.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
            eviction = "DELETE FROM vectors WHERE rowid <= (SELECT MAX(rowid) FROM vectors) - ?"
            self._connection.execute(eviction, [_MAX_ROW_COUNT])

    def _compute_key(self, text: str) -> bytes:
        return hashlib.sha256(f"{self._model_checksum}{text}".encode()).digest()


@contextlib.contextmanager
def open_vector_cache(model_checksum: str) -> Iterator[VectorCache | None]:
    """Yields the user's cache, or None if there is no private directory for it.

    Raises:
      InputError: the cache is damaged, or cannot be written.
    """
    if (directory := create_private_directory()) is None:
        yield None
        return
    path = directory / _FILE_NAME
    try:
        path.touch(atomic.OWNER_ONLY)
        with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
            yield VectorCache(connection, model_checksum)
    except (sqlite3.Error, OSError) as error:
        option = format_option("cache", False)
        raise InputError(
            f"The cache {path} cannot be used ({error}). Delete it, or pass {option}."
        ) from error
