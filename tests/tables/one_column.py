"""Test helpers that take one column from cells to features and back, without the fusion."""

import json

import numpy as np
import pandas as pd

import points_jax as pj
from points_jax.tables import fitted_table
from points_jax.tables.completion import TableImputer, build_completed_table
from points_jax.tables.encoders.base import ImputableEncoder, Predictions
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.schema import Schema


def fit_stored_encoder(values, kind=None, decimal=".", name="x"):
    """Fits an encoder, calibrates it on exact predictions, and passes it through the model file's format."""
    cells = pd.Series(values, name=name)
    encoder = fit_encoder(cells, kind, decimal=decimal)
    if isinstance(encoder, ImputableEncoder):
        exact = encode_values(encoder, cells)
        exact = np.resize(exact[~np.isnan(exact[:, 0])], (100, encoder.width))
        encoder.fit_calibration(truth=exact, estimates=exact, weights=np.ones(len(exact)))
    packed = fitted_table.serialize_table(fitted_table.FittedTable(schema=Schema([encoder]), ids=cells.index))
    meta = json.loads(json.dumps(packed.meta, allow_nan=False))
    return fitted_table.deserialize_table(pj.Section(meta=meta, arrays=packed.arrays)).schema.encoders[0]


def make_predictions(features):
    """Wraps predicted `features`, with every row in domain."""
    return Predictions(np.asarray(features), np.ones(len(features)))


def encode_values(encoder, values):
    return encoder.encode(encoder.normalize_values(pd.Series(values, name=encoder.name)))


def fit_and_encode(values, kind=None, decimal="."):
    return encode_values(fit_stored_encoder(values, kind, decimal), values)


def complete_column(values, kind=None):
    """Returns the completed `values`, followed by a copy of them that is imputed from exact predictions."""
    schema = Schema([fit_stored_encoder(values, kind)])
    cells = schema.normalize_cells(pd.DataFrame({"x": values}))
    exact = np.tile(np.nan_to_num(schema.encode(cells)), (2, 1))
    estimates = TableImputer(
        schema=schema,
        cells=cells,
        node_indices=np.arange(len(values)),
        get_predictions=lambda encoder, span: make_predictions(encoder.unscale_features(exact)),
        known_mask=np.arange(len(exact)) < len(values),
    )
    return build_completed_table(
        estimates, pd.RangeIndex(len(exact)), trusted_mask=None, interval_scale=None
    )["x"]


def impute_random_rows(encoder):
    """Imputes 200 rows from standard normal predictions of the standardized features."""
    standardized = np.random.default_rng(0).normal(size=(200, encoder.width))
    return encoder.impute(make_predictions(encoder.unscale_features(standardized)))
