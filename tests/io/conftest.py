import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes even a small file span many blocks."""
    monkeypatch.setattr("points_jax.io.files._BLOCK_CELL_COUNT", 4)
    monkeypatch.setattr("points_jax.io.files._MIN_BLOCK_SIZE", 2)
    monkeypatch.setattr("points_jax.io.formats.word2vec._CHUNK_BYTES", 7)
