import zlib

import numpy as np
import pytest

from points_jax.text import embedder, vector_cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Keeps the vectors of test texts out of the user's cache."""
    (directory := tmp_path / "cache").mkdir()
    monkeypatch.setattr(vector_cache, "create_private_directory", lambda: directory)
    return directory


@pytest.fixture
def embedded_texts(monkeypatch):
    """Replaces inference by a sum of random word vectors. Returns the list of the texts that reach it."""
    received = []

    def run_model(self, texts):
        received.extend(texts)
        for text in texts:
            seeds = [zlib.crc32(word.strip(":").encode()) for word in text.split() or [""]]
            vector = sum(np.random.default_rng(seed).normal(size=64) for seed in seeds)
            yield (vector / np.linalg.norm(vector)).astype(np.float32)

    monkeypatch.setattr(embedder.TextEmbedder, "_run_model", run_model)
    return received


@pytest.fixture
def model_directory(tmp_path):
    """A directory with the file names of a model, but no valid graph."""
    (directory := tmp_path / "embedder").mkdir()
    for name in ("model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        (directory / name).write_text("{}")
    return directory
