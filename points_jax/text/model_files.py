"""Locates the files of an embedding model, in a directory or on Hugging Face, and identifies its contents.

Only JSON files and ONNX graphs are fetched or read, so a model's name cannot cause code to be run.
"""

import hashlib
import importlib
import os
import pathlib
import types
from typing import Annotated, Any, NamedTuple

import tqdm

from points_jax.errors import InputError, format_option
from points_jax.serialization.records import StoredAs

type ModelName = str | os.PathLike[str]

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
POOLING_FILE = "1_Pooling/config.json"
_GRAPH_FILES = ("onnx/model.onnx", "model.onnx")
_REQUIRED_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_OPTIONAL_FILES = ("special_tokens_map.json", POOLING_FILE)
_WEIGHTS_SUFFIX = "_data"  # of the file beside a graph that holds the weights of a large model


class ModelReference(NamedTuple):
    """What a fitted model stores to find the same embedding model again.

    Attributes:
      name: a Hugging Face repository, or an absolute directory.
      revision: the repository's commit; None for a directory.
      checksum: the SHA-256 digest of the files that determine the vectors.
    """

    name: Annotated[str, StoredAs("name")]
    revision: Annotated[str | None, StoredAs("revision")]
    checksum: Annotated[str, StoredAs("checksum")]


class ModelFiles(NamedTuple):
    """A model on disk. `graph_file` is relative to `directory`."""

    reference: ModelReference
    directory: pathlib.Path
    graph_file: str


def import_extra(module_name: str) -> types.ModuleType:
    """Imports a module of the extra `text`, or raises InputError."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Embedding text needs the extra `text` ({error}). Install it with `pip install '.[text]'` in a "
            "clone of points_jax, on Python 3.14."
        ) from error


def locate_model(name: ModelName | None = None, stored: ModelReference | None = None) -> ModelFiles:
    """Finds a model's files, and downloads them if they are neither a directory nor in Hugging Face's cache.

    Args:
      name: a directory or a Hugging Face repository. None selects `stored`, or else `DEFAULT_MODEL`.
      stored: the model of an earlier fit.

    Raises:
      InputError: the model cannot be fetched, or lacks a file.
    """
    revision = stored.revision if stored and name is None else None
    name = (stored.name if stored else DEFAULT_MODEL) if name is None else os.fspath(name)
    if (directory := pathlib.Path(name)).is_dir():
        name, revision = str(directory.resolve()), None
    elif directory.is_absolute() or name.startswith("."):
        option = format_option("embedding_model")
        raise InputError(f"The embedding model {name} is not a directory. Pass its location as {option}.")
    else:
        directory = _download_model(name, revision)
        revision = directory.name
    graph_file = next((file for file in _GRAPH_FILES if (directory / file).is_file()), _GRAPH_FILES[0])
    if absent := [file for file in (graph_file, *_REQUIRED_FILES) if not (directory / file).is_file()]:
        raise InputError(
            f"The embedding model {name!r} lacks {', '.join(absent)}. Choose a model that has an ONNX "
            f"export, such as {DEFAULT_MODEL!r}."
        )
    files = graph_file, graph_file + _WEIGHTS_SUFFIX, *_REQUIRED_FILES, *_OPTIONAL_FILES
    checksum = _compute_checksum([directory / file for file in files if (directory / file).is_file()])
    return ModelFiles(ModelReference(name, revision, checksum), directory, graph_file)


def locate_stored_model(stored: ModelReference, name: ModelName | None = None) -> ModelFiles:
    """Finds the `stored` model, at `name` if it has moved. Raises InputError if its contents differ."""
    files = locate_model(name, stored)
    if files.reference.checksum != stored.checksum:
        raise InputError(
            f"The files of the embedding model {files.reference.name!r} differ from those of {stored.name!r} "
            f"at the time of the fit. Pass the original as {format_option('embedding_model')}, or fit again."
        )
    return files


class _DelayedProgressBar(tqdm.tqdm):
    """Appears after a delay, so that a model in Hugging Face's cache prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False, "disable": None})


def _download_model(name: str, revision: str | None) -> pathlib.Path:
    """Returns the snapshot directory of a Hugging Face repository, whose name is the commit."""
    hub = import_extra("huggingface_hub")
    graph_files = [file + suffix for file in _GRAPH_FILES for suffix in ("", _WEIGHTS_SUFFIX)]
    patterns = [*graph_files, *_REQUIRED_FILES, *_OPTIONAL_FILES]
    try:
        return pathlib.Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=_DelayedProgressBar
            )
        )
    except (OSError, ValueError, hub.utils.httpx.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"The embedding model {name!r} is not a directory, and cannot be fetched from Hugging Face "
            f"({cause}). Check the name and the network, or pass a directory as "
            f"{format_option('embedding_model')}."
        ) from error


def _compute_checksum(paths: list[pathlib.Path]) -> str:
    """Hashes the contents of `paths`."""
    checksum = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            checksum.update(hashlib.file_digest(file, "sha256").digest())
    return checksum.hexdigest()
