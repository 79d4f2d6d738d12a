"""Label transfer for single-cell data, with the calling conventions of scanpy's tools."""

import pathlib
from collections.abc import Collection, Iterable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jax.sharding import Mesh

from points_jax.api.methods import check_size
from points_jax.errors import InputError, format_option
from points_jax.io.cells import format_column
from points_jax.io.files import Path, format_examples, prefix_errors
from points_jax.io.formats import h5ad
from points_jax.io.ids import format_ids
from points_jax.tables import TableResult, fuse_tables
from points_jax.tables.fitted_table import get_fitted_table
from points_jax.tables.options import to_string_list

if TYPE_CHECKING:
    from anndata import AnnData

_DEFAULT_KEY = "points"


def fuse_anndata(
    adata: "AnnData",
    *,
    use_rep: str | Sequence[str] | None = None,
    columns: Iterable[str] | None = None,
    batch: str | None = None,
    key_added: str | None = None,
    copy: bool = False,
    **options: Any,
) -> "AnnData | None":
    """Imputes missing values in columns of `obs` from embeddings in `obsm`, and fuses the two.

    Adds `obsm["X_points"]`; `obs["points_NAME"]` for each column of the completed table, such as
    `points_cell_type_probability`; and the scores in `uns["points"]`. The user's columns are not
    modified, and an earlier call's results for other columns are kept.

    Args:
      adata: the reference and query cells together.
      use_rep: a key of `obsm` (default "X_pca"), or "X"; or several, with rows of NaN for absent cells.
      columns: the columns of `obs` to use. None selects those with missing values, or those of `previous`.
      batch: a column of `obs`, such as the donor, for which the embeddings are corrected before the transfer.
      key_added: replaces "points" in `obs` and `uns`, and "X_points" in `obsm`.
      copy: whether to annotate a copy instead of `adata`. The copy of a backed object is in memory.
      **options: passed to `fuse_tables`, such as `missing=["Unknown"]`.

    Returns:
      The annotated copy if `copy` is true, else None.

    Raises:
      InputError: anndata is not installed, or the embeddings or columns cannot be used.
    """
    if not isinstance(adata, h5ad.import_anndata().AnnData):
        raise InputError(f"`adata` must be an AnnData, not a {type(adata).__name__}.")
    if adata.isbacked and adata.is_view and not copy:
        raise InputError("`adata` is a view of a backed AnnData, which cannot be modified. Pass `copy=True`.")
    reject_id_column(options.get("id_column") or options.get("embedding_id_column"))
    ids = h5ad.make_ids(adata.obs)
    requested_keys: Sequence[str | None] = to_string_list(use_rep) or [None]
    with prefix_errors("The AnnData"):
        keys = ["X" if key == "X" else h5ad.select_obsm_key(list(adata.obsm), key) for key in requested_keys]
        sources = {key: _read_representation(adata, key, ids, options.get("mesh")) for key in keys}
    names, results = to_string_list(columns), h5ad.find_results(adata.obs, adata.uns)
    obs = adata.obs.set_axis(ids).drop(columns=[name for name in results if results[name] not in names])
    if columns is None and options.get("previous") is None:
        names = _find_incomplete_columns(
            obs.drop(columns=[batch], errors="ignore"), options.get("missing", ())
        )
    result = fuse_tables(
        sources, obs, columns=names if names or columns is not None else None, batch=batch, **options
    )
    if copy:
        adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    adata.obs = _add_results(result, np.arange(adata.n_obs), adata.obs, adata.obsm, adata.uns, key_added)
    return adata if copy else None


def reject_id_column(id_column: str | None) -> None:
    """Raises InputError if an `id_column` is named for embeddings and attributes of the same AnnData."""
    if id_column:
        option = format_option("id_column")
        raise InputError(
            f"`obs` and `obsm` are aligned by position, so {id_column!r} is no id. Omit {option}."
        )


def write_result(result: TableResult, path: pathlib.Path, inputs: Collection[Path]) -> None:
    """Writes an annotated copy of an input file without the dropped columns, or else only the results.

    Args:
      result: of `fuse_tables` or `predict_tables`.
      path: an existing file to overwrite.
      inputs: .h5ad files. The first whose observations are exactly the nodes, in any order, is copied.
    """
    ids = format_ids(result.ids)
    for original in inputs:
        row_indices = ids.get_indexer(h5ad.make_ids(*h5ad.read_elements(original, "obs")))
        if len(row_indices) == len(ids) and row_indices.min() >= 0:
            break
    else:
        elements = {"obsm": {}, "uns": {}, "var": pd.DataFrame(index=pd.Index([], dtype=object))}
        obs = pd.DataFrame(index=ids.rename(None).astype(object))
        obs = _add_results(result, np.arange(len(ids)), obs, elements["obsm"], elements["uns"])
        return h5ad.write(path, elements | {"obs": obs}, None)
    obs, obsm, uns = h5ad.read_elements(original, "obs", "obsm", "uns")
    selection = get_fitted_table(result.model).selection
    obs = _drop_columns(obs, uns, selection.drop if selection else [])
    obs = _add_results(result, row_indices, obs, obsm, uns)
    h5ad.write(path, {"obs": obs, "obsm": obsm, "uns": uns}, original)


def _drop_columns(obs: pd.DataFrame, uns: MutableMapping[str, Any], names: Collection[str]) -> pd.DataFrame:
    """Returns `obs` without the columns `names` and their earlier results, whose scores leave `uns`."""
    results = h5ad.find_results(obs, uns)
    dropped_names = list(names)
    for key, entry in uns.items():
        completed_names = {_to_obs_name(key, name) for name in names}
        if result_names := [name for name in results if results[name] in completed_names]:
            dropped_names += result_names
            uns[key] = {"columns": entry["columns"][~entry["columns"]["column"].isin(names)], "summary": ""}
    return obs.drop(columns=dropped_names, errors="ignore")


def _add_results(
    result: TableResult,
    row_indices: np.ndarray,
    obs: pd.DataFrame,
    obsm: MutableMapping[str, Any],
    uns: MutableMapping[str, Any],
    key_added: str | None = None,
) -> pd.DataFrame:
    """Stores `result` in `obsm` and `uns`, and returns `obs` with the completed columns.

    Args:
      row_indices: (n_obs,) the node of each observation.
    """
    key, completed = key_added or _DEFAULT_KEY, result.completed.iloc[row_indices].set_axis(obs.index)
    additions = {_to_obs_name(key, name): _to_storable_array(column) for name, column in completed.items()}
    earlier = h5ad.find_results(obs, {key: uns.get(key)})
    replaced_names = {_to_obs_name(key, name) for name in result.columns.index}
    obs = obs.drop(columns=[name for name in earlier if earlier[name] in replaced_names])
    if result.marks:
        # Each column records the trust in its own imputed values, so that a later call cannot raise it.
        trusted_name, trusted_mask = additions.popitem()
        if f"{trusted_name}_filled" in obs:  # an earlier call completed a user's column named "trusted"
            trusted_name += "_"
        for stem in dict.fromkeys(earlier.values()):
            if f"{stem}_filled" in obs and f"{stem}_trusted" not in obs:
                obs[f"{stem}_trusted"] = obs.get(trusted_name, False) | ~obs[f"{stem}_filled"]
        for encoder, _ in result.schema.imputable:
            observed_indices = result.node_indices[result.cells[encoder.name].notna()]
            column_mask = trusted_mask | np.isin(row_indices, observed_indices)
            additions.setdefault(_to_obs_name(key, f"{encoder.name}_trusted"), column_mask)
        kept_names = [f"{stem}_trusted" for stem in earlier.values() if f"{stem}_filled" in obs]
        additions[trusted_name] = trusted_mask & obs[kept_names].to_numpy(bool).all(1)
    elif not any(f"{stem}_filled" in obs for stem in earlier.values()):
        obs = obs.drop(columns=earlier.keys() & {f"{key}_trusted"})
    scores = result.columns.reset_index()
    if earlier:
        scores = pd.concat([uns[key]["columns"].astype(object), scores]).drop_duplicates(
            "column", keep="last"
        )
    index = pd.Index(map(str, range(len(scores))), dtype=object)
    storable = {name: _to_storable_array(column.infer_objects()) for name, column in scores.items()}
    uns[key] = {"columns": pd.DataFrame(storable, index), "summary": str(result)}
    obsm[key_added or f"X_{_DEFAULT_KEY}"] = result.fused.to_numpy()[row_indices]
    obs = obs.drop(columns=list(additions), errors="ignore")
    return pd.concat([obs, pd.DataFrame(additions, obs.index)], axis=1)


def _to_obs_name(key: str, name: str) -> str:
    """Prefixes a completed column's `name`. A slash would create an HDF5 group."""
    return f"{key}_{name}".replace("/", "_")


def _to_storable_array(column: pd.Series) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """Converts to a dtype that every AnnData release can write: text, dates and lists to categorical."""
    if column.dtype.kind == "f":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype.kind in "biu":
        return column.convert_dtypes().array if column.hasnans else np.asarray(column.tolist())
    if not isinstance(column.dtype, pd.CategoricalDtype):
        column = format_column(column).astype("category")
    if (levels := column.cat.categories).dtype.kind not in "biuf":
        levels = pd.Index(format_column(levels.to_series()), dtype=object)
    return pd.Categorical.from_codes(column.cat.codes, dtype=pd.CategoricalDtype(levels, column.cat.ordered))


def _read_representation(adata: "AnnData", key: str, ids: pd.Index, mesh: Mesh | None) -> pd.DataFrame:
    """Returns the dense embeddings in `X`, or under a key of `obsm`."""
    values: Any = adata.X if key == "X" else adata.obsm[key]
    if values is None:
        raise InputError("it has no `X`. Pass a key of `obsm` as `use_rep`.")
    check_size(adata.n_obs, values.shape[-1], 1, mesh=mesh)  # before a sparse matrix is densified
    return pd.DataFrame(h5ad.to_dense_matrix(values[:]), ids, copy=False)  # slicing reads a backed `X`


def _find_incomplete_columns(obs: pd.DataFrame, missing: Iterable[object]) -> list[str]:
    """Finds the columns with both observed and missing values."""
    markers = to_string_list(missing)
    missing_masks = {str(name): x.isna() | x.astype(str).isin(markers) for name, x in obs.items()}
    if not (names := [name for name, mask in missing_masks.items() if mask.any() and not mask.all()]):
        raise InputError(
            f"No column of `obs` ({format_examples(obs.columns, 10)}) has missing values. Pass the columns "
            "to use as `columns`, and any missing-value markers as `missing`."
        )
    return names
