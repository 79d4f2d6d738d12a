"""Converts the contents of a format 1 file to those of format 2. No other module depends on format 1.

Format 1 was a tree of class and field names, and its hyperparameters were constants of its release.
They are listed here, so that such a model keeps its predictions.
"""

import ast
import re
from typing import Any

import numpy as np

from points_jax.serialization.records import Contents, Json

_SOURCE = "sources/embeddings"
_FIRST_LEVEL: dict[str, tuple[str, dict[str, float | str]]] = {
    "ridge": ("ridge", {}),
    "kernel_ridge": ("kernel_ridge", {"view": "embeddings", "sharpness": 1.0}),
    "smoothed_kernel_ridge": ("kernel_ridge", {"view": "smoothed", "sharpness": 2.0}),
    "kriging": ("kriging", {"decay": 2.5, "damping": 0.1}),
    **{f"mean_of_{count}": ("neighbor_mean", {"neighbors": count}) for count in (4, 12, 32)},
    "walk": ("walk", {"steps": 1, "damping": 0.15}),
    "long_walk": ("walk", {"steps": 2, "ends": 32, "damping": 0.15}),
}
_SECOND_LEVEL: dict[str, tuple[str, dict[str, float | str]]] = {
    "agreeing_neighbors": ("agreeing_neighbors", {"sharpness": 6.0}),
    "prototypes": ("prototypes", {"count": 1024, "sharpness": 8.0}),
}
_REPORT_KEYS = {"nodes": "rows", "counts": "_cells", "shift_auc": "shift_auc", "recall": "recall"}
_REPORT_KEYS |= {"errors": "_errors", "scale": "_scale", "selection": "_selection"}
_BLOCKS = ("embeddings", "smoothed_embeddings", "attributes", "pooled_attributes", "predicted_attributes")

# For each column class of format 1: its kind, and the setting that each of its fields became.
_COLUMN_KEYS = {"name": "name", "note": "note", "centre": "centre", "scale": "scale"}
_CATEGORICAL_KEYS = _COLUMN_KEYS | {"dtype": "dtype", "levels": "levels", "calibration": "softmax"}
_CONTINUOUS_KEYS = _COLUMN_KEYS | {"dtype": "dtype", "lenient": "strays_are_gaps", "low": "low"}
_CONTINUOUS_KEYS |= {"high": "high", "step": "step", "shift": "log_shift", "margins": "margins"}
_COLUMN_CLASSES = {
    "Column": ("kept", _COLUMN_KEYS),
    "Boolean": ("boolean", _CATEGORICAL_KEYS | {"lenient": "strays_are_gaps"}),
    "Category": ("category", _CATEGORICAL_KEYS | {"pooled": "pooled", "loose": "merges_spellings"}),
    "Number": ("number", _CONTINUOUS_KEYS | {"decimal": "decimal_mark"}),
    "Date": ("date", _CONTINUOUS_KEYS | {"style": "format", "zone": "zone"}),
    "Text": ("text", _COLUMN_KEYS | {"words": "words"}),
}
_COLUMN_ARRAY_KEYS = {"rarity": "idf", "components": "components"}


def convert_model(manifest: Json, arrays: dict[str, np.ndarray]) -> Contents:
    """Returns the format 2 contents that are equivalent to a format 1 `manifest` and its `arrays`."""
    model, contents = _unpack_tree(manifest["model"], arrays), Contents({}, {})
    report, error_model, table, core = model["report"], model["calibration"], model["table"], model["core"]
    _set_values(contents, "", method=model["method"], nodes=model["nodes"])
    _set_values(contents, "", validated=bool(report), has_table=bool(table))
    _set_values(contents, "attributes/", dtype=model["dtype"])
    _set_values(contents, "attributes/scaling/", **model["attribute_scaling"])
    _set_values(contents, f"{_SOURCE}/scaling/", **model["embedding_scaling"])
    _convert_index(contents, f"{_SOURCE}/index/", core["tables"]["everyone"])
    factors = core["shared"]["factors"]
    _set_values(contents, "imputer/", loadings=factors["loadings"], noise=factors["noise"])
    _set_values(contents, "imputer/", shrinkage=factors["trust"], denoises=bool(factors["cleaner"]))
    if factors["cleaner"]:
        _set_values(contents, "imputer/", encoder=factors["cleaner"][0], decoder=factors["cleaner"][1])
    if model["method"] == "auto":
        _convert_graph(contents, core)
        _convert_ensemble(contents, core["shared"]["predictor"])
        _convert_fusion(contents, core["tables"], core["shared"])
        _convert_applicability_domain(contents, error_model)
    else:
        _convert_paper_predictor(contents, core)
    if report:
        _convert_report(contents, report)
        _set_values(contents, "error_model/", **error_model)
    if table:
        meta, table_arrays = convert_table(table["meta"], table["arrays"])
        contents.set_entry("table/meta", meta)
        contents.set_arrays("table", table_arrays)
    return contents


def _unpack_tree(entry: Json, arrays: dict[str, np.ndarray]) -> Json:
    """Replaces every object in the tree with a dictionary of its fields."""
    kind, content = entry
    if kind in ("value", "array"):
        return content if kind == "value" else arrays[content]
    if kind == "tuple":
        return [_unpack_tree(item, arrays) for item in content]
    return {name: _unpack_tree(item, arrays) for name, item in content.items()}


def _set_values(contents: Contents, prefix: str, /, **values: Json) -> None:
    """Stores each value as an array or as a manifest entry, by its type."""
    for name, value in values.items():
        if isinstance(value, np.ndarray | np.generic):
            contents.arrays[prefix + name] = np.asarray(value)
        else:
            contents.set_entry(prefix + name, value)


def _convert_index(contents: Contents, prefix: str, index: Json) -> None:
    """Converts a neighbor index."""
    points, squared_norms, lists = index["corpus"]["points"], index["corpus"]["lengths"], index["cells"]
    squared_norms = np.square(points).sum(1) if squared_norms is None else squared_norms
    _set_values(contents, prefix, points=points, squared_lengths=squared_norms)
    _set_values(contents, prefix, subset=index["nodes"] is not None, approximate=bool(lists))
    if index["nodes"] is not None:
        _set_values(contents, prefix, nodes=index["nodes"])
    if lists:
        _set_values(contents, prefix, probes=index["probes"], tiles=index["budget"])
        _set_values(contents, f"{prefix}lists/", spans=lists["spans"], nodes=lists["members"])
        points, squared_norms = lists["centres"]["points"], lists["centres"]["lengths"]
        _set_values(contents, f"{prefix}lists/centres/", points=points, squared_lengths=squared_norms)


def _convert_report(contents: Contents, report: Json) -> None:
    """Converts a report, which had one covariate shift test for all the columns."""
    groups = np.zeros(len(report["_scale"]), int)
    _set_values(contents, "report/", has_fusion=False, groups=groups, validities=[report["validity"]])
    _set_values(contents, "report/", importance_weights=report["weights"][None])
    _set_values(contents, "report/", **{new: report[old] for new, old in _REPORT_KEYS.items()})


def _convert_applicability_domain(contents: Contents, error_model: Json) -> None:
    """Converts the one distance threshold of format 1, whose estimates never shrank to the mean."""
    column_count, threshold = len(error_model["shares"]), error_model["reach"]
    arrays = {
        "reach/limits": [threshold, np.inf],
        "reach/ramps": [1, 1],
        "reach/usual_shares": [],
        "reach/blank_mean": np.zeros(column_count),
        "reach/usual_medians": [[-np.inf, -np.inf], [threshold, np.inf]],
        "isolation/slopes": [0, 0],
        "isolation/scores": [0, 1],
        "isolation/familiarity": [1, 1],
        "isolation/threshold": np.inf,
    }
    contents.arrays.update({key: np.array(value, np.float32) for key, value in arrays.items()})
    _set_values(contents, "reach/", groups=np.zeros(column_count, np.int32), falls_back=False)
    _set_values(contents, "attributes/", shifted=np.zeros(0, np.int32))


def _convert_paper_predictor(contents: Contents, core: Json) -> None:
    """Converts the predictor of one of the paper's methods."""
    contents.set_entry("predictor", "paper")
    _set_values(contents, "attributes/", completed=core["tables"]["completed"], known=core["tables"]["known"])
    _set_values(contents, "paper/", neighbors=core["k"], candidates=core["candidates"])
    for name in ("weights", "intercept", "alpha", "beta"):
        _set_values(contents, "paper/", **{name: core["shared"][name]})


def _convert_graph(contents: Contents, core: Json) -> None:
    """Converts the default method's normalization, graph and fitted attributes."""
    tables, nodes = core["tables"], core["tables"]["members"]
    edges = nodes["links"]
    contents.set_entry("predictor", "auto")
    _set_values(contents, f"{_SOURCE}/", directions=core["directions"], divisors=tables["lengths"])
    _set_values(contents, f"{_SOURCE}/", smoothed=nodes["smoothed"], laziness=0.25)
    _set_values(contents, f"{_SOURCE}/", has_blanks=False, radius=None)
    _set_values(contents, f"{_SOURCE}/graph/", neighbors=16, decay=1.0, nugget=0.1)
    _set_values(contents, f"{_SOURCE}/graph/", nodes=edges["indices"], weights=edges["weights"])
    _set_values(contents, f"{_SOURCE}/known/", neighbors=32)
    _convert_index(contents, f"{_SOURCE}/known/index/", tables["known"])
    _set_values(contents, "attributes/", completed=nodes["values"], given=nodes["given"])


def _convert_fusion(contents: Contents, tables: Json, shared: Json) -> None:
    """Converts the default method's joint graph and fusion."""
    joint, space, recipe = tables["fusion"], shared["space"], shared["recipe"]
    _set_values(contents, "components/", centre=space["centre"], leading=space["axes"])
    _set_values(contents, "components/", stressed=space["stressed"])
    _convert_index(contents, "joint/index/", tables["joint"])
    _set_values(contents, "joint/", neighbors=30, bandwidth=0.25, known_bonus=2.0, fade=20.0)
    _set_values(contents, "joint/", diffusion_laziness=0.25, pooling_laziness=0.25, projection=space["joint"])
    _set_values(contents, "joint/", diffused=joint["diffused"], pooled=joint["pooled"])
    _set_values(contents, "joint/", radii=joint["radii"], given_shares=joint["given"])
    offset = np.zeros(recipe["projections"][0].shape[1], np.float32)
    _set_values(contents, "fusion/", laziness=0.5, offset=offset, keeps_predictions=False)
    keys = {"centre": "centres", "stiffness": "stiffness", "floor": "floors", "projection": "projections"}
    for index, block in enumerate(_BLOCKS):
        _set_values(contents, f"fusion/{block}/", **{new: recipe[old][index] for new, old in keys.items()})


def _convert_ensemble(contents: Contents, predictor: Json) -> None:
    """Converts the base learners and their stacking weights. Format 1 had no classifiers."""
    learners, weights = predictor["members"], predictor["blend"]
    _set_values(contents, "attributes/", coverage=learners["share"], given_counts=learners["counts"])
    _set_values(contents, "attributes/", error_weights=predictor["units"])
    second_level = [*_FIRST_LEVEL, "first_level", *_SECOND_LEVEL]
    _set_values(contents, "stacking/", first_level=[*_FIRST_LEVEL], second_level=second_level)
    # The weights fitted without each fold precede those fitted on all the rows.
    _set_values(contents, "stacking/", column_weights=weights["by_column"][-1])
    _set_values(contents, "stacking/", band_weights=weights["by_band"], axes=weights["axes"])
    parameters = dict(zip(_FIRST_LEVEL, learners["regressions"], strict=False))
    parameters["kriging"] = {"nugget": learners["nugget"]}
    keys = {"values": "prototypes", "given": "prototypes_given", "nodes": "prototype_nodes"}
    parameters["prototypes"] = {new: learners[old] for new, old in keys.items()}
    for name, (kind, settings) in (_FIRST_LEVEL | _SECOND_LEVEL).items():
        _set_values(contents, f"members/{name}/", kind=kind, settings=settings)
        arrays = {key: array for key, array in parameters.get(name, {}).items() if array is not None}
        contents.set_arrays(f"members/{name}", arrays)
    kernel: Json = {"arrays": [], "settings": []}
    _set_values(contents, "categories/", count=0, kernel=kernel, vote={"decay": 0, "nugget": 0})


def convert_table(meta: Json, arrays: dict[str, np.ndarray]) -> tuple[Json, dict[str, np.ndarray]]:
    """Returns a table section's `meta` and `arrays` in format 2. A section without columns is unchanged."""
    if "columns" not in meta:
        return meta, arrays
    columns, renamed = [], {"ids": arrays["ids"]}
    for index, column in enumerate(meta["columns"]):
        kind, keys = _COLUMN_CLASSES[column["class"]]
        settings = {new: column["fields"][old] for old, new in keys.items()}
        columns.append({"kind": kind, "settings": settings | _get_added_settings(kind, column["fields"])})
        for old in column["arrays"]:
            renamed[f"columns/{index}/{_COLUMN_ARRAY_KEYS[old]}"] = arrays[f"column{index}_{old}"]
    kept = {name: meta[name] for name in ("missing", "usual_error", "id_name")}
    rules: dict[str, list[Any]] = {"measured": [], "orders": [], "sums": [], "groups": []}
    absent = dict.fromkeys(["dimensions", "shown_features", "selection"])
    return {"columns": columns, "rules": rules} | absent | kept, renamed


def _get_added_settings(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that format 1 lacked, with the values that preserve a column's behavior."""
    continuous: dict[str, Any] = {"sentinels": []}
    unscored = dict.fromkeys(["skill", "estimated_skill", "error_tolerances", "error_bins"])
    continuous |= unscored | dict.fromkeys(["fences", "usual_range", "hurdle", "mean_curve"])
    match kind:
        case "kept":
            return {"empty": fields["kind"] == "empty"}
        case "boolean":
            return unscored
        case "category":
            return unscored | {"counts": [], "classifier": None, "sentinels": []}
        case "date":
            return continuous | {"as_numbers": False}
        case "number":
            unit = re.match(r"read and written without its ('[^']*'|\"[^\"]*\")", fields["note"])
            return continuous | {
                "whole": fields["kind"].endswith("count"),
                "unit": ast.literal_eval(unit[1]) if unit else "",
                "decimal_places": None,
                "codes": None,
            }
    return {}
