import stat
import sys

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.text import vector_cache


def test_embed_texts_keeps_the_index_and_returns_nan_for_blank_text(embedded_texts, model_directory):
    texts = pd.Series(["long red coat", None, " ", "hat", " long red coat"], list("abcde"))
    vectors = pj.embed_texts(texts, model_directory)
    assert vectors.index.equals(texts.index)
    assert vectors.isna().all(axis=1).tolist() == [False, True, True, False, False]
    np.testing.assert_array_equal(vectors.loc["a"], vectors.loc["e"])
    assert embedded_texts == ["hat", "long red coat"]  # distinct, and sorted by length


@pytest.mark.parametrize("texts", [[], [None]])
def test_embed_texts_has_the_models_width_without_any_text(embedded_texts, model_directory, texts):
    assert pj.embed_texts(texts, model_directory).shape == (len(texts), 64)


def test_cache_skips_known_texts_of_the_same_model_only(embedded_texts, model_directory):
    first = pj.embed_texts(["hat", "coat"], model_directory)
    second = pj.embed_texts(["scarf", "coat"], model_directory)
    np.testing.assert_array_equal(first.loc[1], second.loc[1])
    (model_directory / "model.onnx").write_text("retrained")
    pj.embed_texts(["hat"], model_directory)
    assert embedded_texts == ["hat", "coat", "scarf", "hat"]


def test_cache_is_private_and_holds_no_text(embedded_texts, model_directory, cache_directory):
    pj.embed_texts(["confidential"], model_directory, cache=False)
    assert list(cache_directory.iterdir()) == []
    pj.embed_texts(["confidential"], model_directory)
    [path] = cache_directory.iterdir()
    assert b"confidential" not in path.read_bytes()
    assert sys.platform == "win32" or stat.S_IMODE(path.stat().st_mode) == 0o600


def test_cache_evicts_the_oldest_vectors(embedded_texts, model_directory, monkeypatch):
    monkeypatch.setattr(vector_cache, "_MAX_ROW_COUNT", 2)
    for _ in range(2):
        pj.embed_texts(["a", "bb", "ccc"], model_directory)
    assert embedded_texts == ["a", "bb", "ccc", "a"]


def test_damaged_cache_is_named(embedded_texts, model_directory, cache_directory):
    (cache_directory / "text-vectors.sqlite").write_bytes(b"damaged" * 100)
    with pytest.raises(pj.InputError, match=r"text-vectors.sqlite.*`cache=False`"):
        pj.embed_texts(["hat"], model_directory)


@pytest.mark.parametrize("texts", ["one text", pd.DataFrame({"title": ["hat"]})])
def test_embed_texts_rejects_a_string_or_a_frame(texts):
    with pytest.raises(pj.InputError, match="Series or a list"):
        pj.embed_texts(texts)


def test_missing_extra_is_named(monkeypatch, model_directory):
    monkeypatch.setitem(sys.modules, "fastembed", None)
    with pytest.raises(pj.InputError, match=r"pip install '.\[text\]'"):
        pj.embed_texts(["hat"], model_directory)


def test_model_without_an_onnx_graph_is_rejected(model_directory):
    (model_directory / "model.onnx").rename(model_directory / "pytorch_model.bin")
    with pytest.raises(pj.InputError, match=r"lacks onnx/model\.onnx"):
        pj.embed_texts(["hat"], model_directory)


def test_invalid_graph_is_an_input_error(model_directory):
    pytest.importorskip("fastembed", reason="the extra `text` is not installed")
    with pytest.raises(pj.InputError, match="cannot be run"):
        pj.embed_texts(["hat"], model_directory)


def test_unreachable_model_is_an_input_error(monkeypatch):
    hub = pytest.importorskip("huggingface_hub", reason="the extra `text` is not installed")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(pj.InputError, match="'example/absent' is not a directory, and cannot be fetched"):
        pj.embed_texts(["hat"], "example/absent")
