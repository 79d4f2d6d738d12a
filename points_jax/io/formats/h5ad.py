"""AnnData files: embeddings are in `obsm`, and attributes in `obs`. The count matrix `X` is never read."""

import contextlib
import io
import pathlib
import re
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from points_jax.errors import InputError, format_option
from points_jax.io import files
from points_jax.io.files import LabeledMatrix, Path, RawTable, ReadOptions, translate_library_errors
from points_jax.io.formats import frames

EXTENSION = ".h5ad"
_DEFAULT_KEY = "X_pca"
_DERIVED_KEYS = ("X_umap", "X_tsne", "X_draw_graph_fa", "X_draw_graph_fr", "X_points")
_MATRIX_NAMES = ("X", "layers", "obsp", "varp")  # elements that may not fit in memory
_MARK_SUFFIX = re.compile(r"_(filled|probability|mean|low|high|trusted|accepted)_*$")


def import_anndata() -> ModuleType:
    """Returns the optional `anndata` module, or raises an InputError that says how to install it."""
    try:
        import anndata
    except ImportError as error:
        raise InputError("AnnData is not installed. Run: pip install anndata") from error
    return anndata


def has_h5ad_extension(path: Path) -> bool:
    """Returns whether `path` ends in `.h5ad`, in any letter case."""
    return pathlib.Path(path).suffix.lower() == EXTENSION


def read(path: Path, options: ReadOptions) -> RawTable | LabeledMatrix:
    """Reads the default representation as embeddings, or `obs` without earlier results as attributes."""
    if options.for_embeddings:
        return frames.read(read_representation(path, None), options)
    obs, uns = read_elements(path, "obs", "uns")
    return frames.read(obs.set_axis(make_ids(obs)).drop(columns=list(find_results(obs, uns))), options)


def read_elements(path: Path, *names: str) -> list[Any]:
    """Reads the top-level elements `names`, such as "obs". An absent one is an empty mapping."""
    with _open_file(path) as file, translate_library_errors("AnnData"):
        return [import_anndata().io.read_elem(file[name]) if name in file else {} for name in names]


def read_representation(path: Path, key: str | None) -> pd.DataFrame:
    """Reads the (n_obs, d) matrix of `obsm` that `select_obsm_key` selects, indexed by `make_ids`."""
    obs, obsm = read_elements(path, "obs", "obsm")
    return pd.DataFrame(to_dense_matrix(obsm[select_obsm_key(list(obsm), key)]), make_ids(obs), copy=False)


def make_ids(obs: pd.DataFrame) -> pd.Index:
    """Returns unique ids, so that a join of `obs` and `obsm` by id is one by position.

    A repeated or blank name gets "#" and its row number. The index has a name that no column has.
    """
    names, id_name = obs.index.astype(str).fillna(""), str(obs.index.name or "id")
    while id_name in obs.columns:
        id_name = f"obs_{id_name}"
    valid_mask = ~names.duplicated(keep=False) & (names.str.strip() != "")
    return names.where(valid_mask, names + "#" + pd.RangeIndex(len(names)).astype(str)).rename(id_name)


def find_results(obs: pd.DataFrame, uns: Mapping[str, Any]) -> dict[str, str]:
    """Maps each column that this package added to `obs` to its completed column, or else to itself."""
    results: dict[str, str] = {}
    for key, entry in uns.items():
        if isinstance(entry, Mapping) and "summary" in entry and "column" in entry.get("columns", ()):
            names = [name for name in map(str, obs.columns) if name.startswith(f"{key}_")]
            completed = {f"{key}_{name}".replace("/", "_") for name in entry["columns"]["column"]}
            completed |= {name for name in names if f"{name}_filled" in names}
            stems = {name: name if name in completed else _MARK_SUFFIX.sub("", name) for name in names}
            results |= {name: stem for name, stem in stems.items() if stem in completed}
            results |= {name: name for name, stem in stems.items() if stem == key and "_trusted" in name}
    return results


def select_obsm_key(keys: Collection[str], key: str | None) -> str:
    """Returns `key`, which must be one of the `keys` of `obsm`.

    The default is "X_pca", or else the only key that is neither a visualization nor this package's output.
    """
    defaults = {_DEFAULT_KEY}.intersection(keys) or set(keys).difference(_DERIVED_KEYS)
    if key is None and len(defaults) == 1:
        return defaults.pop()
    if key is None or key not in keys:
        cause = "it is not clear which embedding to use" if key is None else f"there is no embedding {key!r}"
        raise InputError(
            f"{cause}: `obsm` holds {files.format_examples(keys, 20) or 'nothing'}. "
            f"Name one with {format_option('use_rep')}, or compute one, as `scanpy.pp.pca` does."
        )
    return key


def to_dense_matrix(values: Any) -> np.ndarray:
    """Converts `values`, an (n_obs, d) array, frame or SciPy sparse matrix, to a numeric NumPy matrix."""
    return frames.to_matrix(values.toarray() if hasattr(values, "toarray") else np.asarray(values))


def write(path: pathlib.Path, elements: Mapping[str, Any], original: Path | None) -> None:
    """Writes top-level `elements`, and the others of the file `original`, to `path`.

    The file is a new one, since HDF5 keeps the bytes of an element that is deleted.
    """
    anndata = import_anndata()
    import h5py

    def copy_elements(source: Any, target: Any, names: Collection[str]) -> None:
        for name in names:
            if name in _MATRIX_NAMES:
                source.copy(name, target)
            elif name == "raw" and isinstance(source[name], h5py.Group):
                target.create_group(name).attrs.update(source[name].attrs)
                copy_elements(source[name], target[name], source[name])
            else:  # an old data frame holds references, which HDF5 does not copy
                anndata.io.write_elem(target, name, anndata.io.read_elem(source[name]), compat=compat)

    with path.open("w+b") as stream, h5py.File(stream, "w") as file, contextlib.ExitStack() as stack:
        source: Any = stack.enter_context(_open_file(original)) if original else {}
        # The output needs no newer reader than the original does.
        compat = "0.14" if source and source["obs"].attrs.get("encoding-version", "") > "0.2.0" else "0.13"
        is_nullable = bool(source and source.visititems(_find_nullable_strings))
        settings = {"allow_write_nullable_strings": is_nullable, "disallow_forward_slash_in_h5ad": False}
        stack.enter_context(anndata.settings.override(**settings))
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        copy_elements(source, file, source.keys() - elements.keys())
        for name, element in elements.items():
            anndata.io.write_elem(file, name, element, compat=compat)


def _find_nullable_strings(name: str, element: Any) -> str | None:
    """Returns `name` if `element` holds nullable strings, which ends a `visititems`."""
    return name if element.attrs.get("encoding-type") == "nullable-string-array" else None


@contextlib.contextmanager
def _open_file(path: Path) -> Iterator[Any]:
    """Opens the HDF5 file for reading, and translates the errors of opening it."""
    anndata = import_anndata()
    import h5py

    with pathlib.Path(path).open("rb") as raw:
        with translate_library_errors("AnnData"):
            file = h5py.File(raw)
            if isinstance(file["obs"], h5py.Dataset):  # before anndata 0.7; only `read_h5ad` decodes it
                file = h5py.File(io.BytesIO(), "w")
                anndata.io.write_elem(file, "/", anndata.read_h5ad(path))
        with file:
            yield file
