"""Maps positional arguments to embedding sources. A source is NAME=FILE, or takes its file's stem as name."""

import pathlib
from collections.abc import Sequence

from points_jax.api.model import Model
from points_jax.errors import InputError
from points_jax.io.files import prefix_errors
from points_jax.io.formats import h5ad
from points_jax.io.read import Source
from points_jax.tables.fitted_table import get_fitted_table
from points_jax.tables.read_sources import EmbeddingsInput

type TableInputs = tuple[EmbeddingsInput, Source]


def parse_path(argument: str) -> str:
    """Strips the NAME= prefix, unless the equals sign is part of a file or directory name."""
    name, equals, path = argument.partition("=")
    return path if name and equals and "/" not in name and not pathlib.Path(argument).exists() else argument


def _parse_name(argument: str) -> str:
    """Returns the NAME of NAME=FILE, or else the file's stem."""
    if parse_path(argument) != argument:
        return argument.partition("=")[0]
    return pathlib.Path(pathlib.Path(argument).name.removesuffix(".gz")).stem


def resolve_fit_inputs(files: Sequence[str], obsm_keys: Sequence[str], *, embeds_text: bool) -> TableInputs:
    """Returns the embeddings and attributes for `fuse_tables`. The last of `files` holds the attributes."""
    named_files = [(_parse_name(file), file) for file in files[:-1]]
    return _collect_sources(named_files, obsm_keys, as_mapping=embeds_text), files[-1]


def resolve_predict_inputs(model: Model, files: Sequence[str], obsm_keys: Sequence[str]) -> TableInputs:
    """Returns the embeddings and attributes for `predict_tables`.

    If no file has the name of one of `model`'s sources, `files` are all its sources in their fitted order.
    One more file holds the attributes. If `model` embeds text, the last file is the table unless it is named.
    """
    if text_columns := get_fitted_table(model).text_columns:
        table = files[-1] if parse_path(files[-1]) == files[-1] else None
        named_files = [(_parse_name(file), file) for file in (files[:-1] if table else files)]
        names = tuple(name for name in model.source_names if name not in text_columns)
        if len(names) == len(named_files) == 1 and parse_path(files[0]) == files[0]:
            named_files = [(names[0], files[0])]
        return _collect_sources(named_files, obsm_keys, as_mapping=True), table
    names = model.source_names or (_parse_name(files[0]),)
    if len(names) > 1 and h5ad.has_h5ad_extension(files[0]) and (obsm_keys or len(files) == 1):
        names, obsm_keys = (_parse_name(files[0]),), obsm_keys or names
    source_files = [file for file in files if _parse_name(file) in names or parse_path(file) != file]
    named_files = [(_parse_name(file), file) for file in source_files]
    if len(names) == 1 or (not named_files and len(files) >= len(names)):
        named_files = list(zip(names, files, strict=False))
    source_count = len(named_files)
    is_prefix = [file for _, file in named_files] == list(files[:source_count])
    if not named_files or not is_prefix or len(files) > source_count + 1:
        expected = f"any of the sources {list(names)} as NAME=FILE" if names[1:] else "one embedding file"
        raise InputError(f"The roles of {list(files)} are not clear. Pass {expected}, then any attributes.")
    attributes = files[-1] if len(files) > source_count else None
    return _collect_sources(named_files, obsm_keys, as_mapping=len(names) > 1), attributes


def _collect_sources(
    named_files: Sequence[tuple[str, str]], obsm_keys: Sequence[str], as_mapping: bool = False
) -> EmbeddingsInput:
    """Returns None, one path, or sources by name, in which an .h5ad file is expanded to its `obsm_keys`."""
    named_paths = [(name, parse_path(file)) for name, file in named_files]
    if obsm_keys and not any(h5ad.has_h5ad_extension(path) for _, path in named_paths):
        raise InputError("--use-rep names embeddings in an .h5ad file, but none of the embeddings is one.")
    if not named_paths:
        return None
    if len(named_paths) == 1 and not (obsm_keys or as_mapping):
        return named_paths[0][1]
    sources: list[tuple[str, Source]] = []
    for name, path in named_paths:
        if obsm_keys and h5ad.has_h5ad_extension(path):
            with prefix_errors(path):
                sources += [(key, h5ad.read_representation(path, key)) for key in obsm_keys]
        else:
            sources.append((name, path))
    if len(dict(sources)) < len(sources):
        names = [name for name, _ in sources]
        raise InputError(f"The source names {names} repeat. Give each a name of its own, as NAME=FILE.")
    return dict(sources)
