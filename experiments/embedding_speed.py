"""Compares the CPU time of `embed_texts` with that of FastEmbed's own loop, on one thread and interleaved.

Run `python -m experiments.embedding_speed`. The texts are distinct sentences of Python's reference manual.
"""

import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from pydoc_data import topics

import numpy as np

import points_jax as pj

_TEXT_COUNT = 3000
_ROUND_COUNT = 3


def sample_sentences(count: int) -> list[str]:
    """Returns `count` distinct sentences in random order."""
    sentences = re.split(r"(?<=\.)\s+|\n\n", "\n\n".join(topics.topics.values()))
    return random.Random(0).sample(sorted({" ".join(text.split()) for text in sentences} - {""}), count)


def measure_cpu_time(function: Callable[[], object]) -> float:
    """Returns the process CPU seconds of one call."""
    start = time.process_time()
    function()
    return time.process_time() - start


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    from fastembed import TextEmbedding

    from points_jax.text.model_files import locate_model

    texts, directory = sample_sentences(_TEXT_COUNT), str(locate_model().directory)
    # FastEmbed's own entry for this model, on the same files.
    with tempfile.TemporaryDirectory() as library_directory:
        for name in os.listdir(directory):  # noqa: PTH208
            os.symlink(f"{directory}/{name}", f"{library_directory}/{name}")  # noqa: PTH211
        os.symlink(f"{directory}/onnx/model.onnx", f"{library_directory}/model.onnx")  # noqa: PTH211
        name = "sentence-transformers/all-MiniLM-L6-v2"
        library = TextEmbedding(name, threads=1, specific_model_path=library_directory)
    difference = pj.embed_texts(texts[:50], cache=False) - np.array(list(library.embed(texts[:50])))
    print(f"Largest difference between the vectors: {np.abs(difference.to_numpy()).max():.1e}")
    for _ in range(_ROUND_COUNT):
        with tempfile.TemporaryDirectory() as cache_home:
            os.environ["XDG_CACHE_HOME"] = cache_home
            library_time = measure_cpu_time(lambda: np.array(list(library.embed(texts))))
            first_time, cached_time = (measure_cpu_time(lambda: pj.embed_texts(texts)) for _ in range(2))
        print(f"FastEmbed {library_time:.2f} s, embed_texts {first_time:.2f} s, cached {cached_time:.2f} s")


if __name__ == "__main__":
    main()
