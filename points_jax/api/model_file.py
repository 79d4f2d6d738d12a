"""The model file: one `.npz` archive of named arrays and a JSON manifest, with no pickle."""

import json
import os
import pathlib
import zipfile
import zlib
from tokenize import TokenError

import numpy as np

from points_jax.api.model import Model
from points_jax.errors import InputError
from points_jax.io.atomic import OWNER_ONLY, write_atomically
from points_jax.runtime.selection import select_backend
from points_jax.serialization import format_1
from points_jax.serialization.archive import read_archive, write_archive
from points_jax.serialization.records import Contents, read_record, write_record

FORMAT = "points_jax model"
VERSION = 4
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError)
_PARSING_ERRORS = (ValueError, LookupError, TypeError, SyntaxError, TokenError)
_CORRUPTION_ERRORS = _ARCHIVE_ERRORS + _PARSING_ERRORS


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Writes `model` atomically, readable by its owner only: it holds the embeddings and the attributes."""
    if not isinstance(model, Model):
        raise InputError(f"`save` takes a model, such as `result.model`, not a {type(model).__name__}.")
    with write_atomically(path, max_mode=OWNER_ONLY) as temporary_path:
        write_model(model, temporary_path)


def write_model(model: Model, path: pathlib.Path) -> None:
    """Writes `model` directly to `path`, for a caller that commits several files together."""
    contents = Contents({"format": FORMAT, "version": VERSION, "kind": "one source"}, {})
    write_record(model, contents)  # a multi-source predictor overwrites "kind"
    arrays = contents.arrays  # one that has several keys is stored once, under the first
    first_keys = {id(array): key for key, array in reversed(arrays.items())}
    aliases = {key: first_keys[id(array)] for key, array in arrays.items() if key != first_keys[id(array)]}
    manifest = np.frombuffer(json.dumps(contents.manifest | {"aliases": aliases}).encode(), np.uint8)
    stored = {"manifest": manifest} | {key: array for key, array in arrays.items() if key not in aliases}
    backend = select_backend(mesh=model.mesh)
    write_archive(path, ((key, np.asarray(backend.to_host(array))) for key, array in stored.items()))


def load(path: str | os.PathLike[str]) -> Model:
    """Reads a model that `save` wrote, in this release or an earlier one. The file is not used afterward.

    Raises:
      InputError: if the file is unreadable, damaged, or from a newer release.
    """
    try:
        arrays = read_archive(pathlib.Path(path))
        manifest = json.loads(arrays["manifest"].tobytes())
        if manifest["format"] != FORMAT:
            raise KeyError("format")
        if manifest["version"] > VERSION:
            raise InputError(
                f"{path} has format version {manifest['version']}, from a newer release; "
                f"this one reads up to {VERSION}. Upgrade points_jax."
            )
        if manifest["version"] == 1:
            return read_record(Model, format_1.convert_model(manifest, arrays))
        # Formats 2 and 3 lack only keys whose fields have defaults.
        aliased = {key: arrays[first_key] for key, first_key in manifest["aliases"].items()}
        return read_record(Model, Contents(manifest, {**arrays, **aliased}))
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from error
    except _CORRUPTION_ERRORS as error:
        message = f"{path} is damaged, or is not a points_jax model ({error}). Fit and save it again."
        raise InputError(message) from error


def resolve_model(model: Model | str | os.PathLike[str]) -> Model:
    """Returns `model` if it is a model, and loads it if it is a path. Raises InputError otherwise."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Model):
        raise InputError(f"Pass a model, such as `result.model`, or its path; not a {type(model).__name__}.")
    return model
