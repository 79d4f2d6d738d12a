"""The table's section of the model file."""

import dataclasses
import pathlib
from typing import Annotated

import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.serialization.format_1 import convert_table
from points_jax.serialization.records import StoredAs
from points_jax.tables import fitted_table
from points_jax.tables.encoders import detection
from points_jax.tables.encoders.base import ColumnEncoder
from points_jax.tables.encoders.detection import fit_encoder
from points_jax.tables.schema import Schema

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def test_table_model_of_format_1_predicts_stored_results():
    result = pj.predict_tables(FIXTURES / "format_1_table.npz", FIXTURES / "format_1_new.csv", intervals=True)
    stored = pd.read_parquet(FIXTURES / "format_1_completed.parquet")
    assert list(result.completed) == [*stored, "trusted"]
    for name, expected in stored.items():
        actual = result.completed[name]
        # Another processor's rounding may change an integer or a date by one step.
        if name in ("joined", "joined_low", "joined_high"):
            assert (pd.to_datetime(actual) - pd.to_datetime(expected)).abs().max() <= pd.Timedelta(days=1)
        elif expected.dtype.kind in "if" and name != "review":  # text is not imputed
            assert (actual - expected).abs().max() <= (1 if expected.dtype.kind == "i" else 0.002)
        else:
            assert actual.dropna().tolist() == expected.dropna().tolist()


def test_refitted_table_model_of_format_2_predicts_stored_results():
    expected = pd.read_parquet(FIXTURES / "format_2_table_new.parquet")
    result = pj.predict_tables(FIXTURES / "format_2_table.npz", expected.iloc[:, :4], intervals=True)
    actual = pd.concat([result.completed, result.fused, result.held_out.add_prefix("held_out ")], axis=1)
    pd.testing.assert_frame_equal(actual, expected.iloc[:, 4:], rtol=0.002, atol=0.002)
    assert result.report.fusion.movement.node_count == 150


def test_table_model_of_format_3_predicts_stored_results():
    stored = pd.read_parquet(FIXTURES / "format_3_table_new.parquet")
    embeddings, fused = stored.filter(regex=r"^d\d$"), stored.filter(regex="^fused_")
    result = pj.predict_tables(FIXTURES / "format_3_table.npz", embeddings, intervals=True)
    expected = stored.drop(columns=[*embeddings, *fused, "vector"])
    dates = expected.select_dtypes("datetime").columns  # Parquet has no unit of seconds
    expected[dates] = expected[dates].astype("datetime64[s]")
    pd.testing.assert_frame_equal(result.completed.drop(columns="vector"), expected, rtol=0.002, atol=0.002)
    np.testing.assert_allclose(np.stack(result.completed["vector"]), np.stack(stored["vector"]), atol=0.002)
    np.testing.assert_allclose(result.fused, fused, atol=0.002)


def test_table_model_of_format_4_predicts_stored_results():
    """The model has copies, rare tags, class vectors, batches, a one-value column and a dropped one."""
    stored = pd.read_parquet(FIXTURES / "format_4_table_new.parquet")
    embeddings, batches = stored.filter(regex=r"^d\d$"), stored[["site"]]
    result = pj.predict_tables(FIXTURES / "format_4_table.npz", embeddings, batches, intervals=True)
    accepted = result.select_accepted("group", precision=0.8)
    actual = pd.concat([result.completed.drop(columns="checked"), result.fused, accepted], axis=1)
    pd.testing.assert_frame_equal(actual, stored.drop(columns=list(embeddings)), rtol=0.002, atol=0.002)
    assert fitted_table.get_fitted_table(result.model).selection.drop == ["secret"]


@pytest.fixture(scope="module")
def kinds_model():
    return pj.load(FIXTURES / "format_1_kinds.npz")


@pytest.fixture(scope="module")
def new_nodes():
    """Embeddings, and rows for the first few."""
    new = pd.read_parquet(FIXTURES / "format_1_kinds_new.parquet")
    return new.iloc[:, :3], new.iloc[:5, 3:]


def test_other_kinds_of_format_1_predict_stored_results(kinds_model, new_nodes):
    result = pj.predict_tables(kinds_model, *new_nodes)
    actual, expected = result.completed, pd.read_parquet(FIXTURES / "format_1_kinds_completed.parquet")
    assert result.columns["kind"].tolist() == [
        *("category", "number", "heavy-tailed number", "boolean", "date", "date", "count", "kept", "empty")
    ]
    assert list(actual) == [*expected, "trusted"]
    assert str(actual["seen"].dt.tz) == "Europe/Paris"
    for name in ("seen", "wait"):  # float32 holds these to about a second
        assert (actual.pop(name) - expected.pop(name)).abs().max() <= pd.Timedelta(seconds=2)
    pd.testing.assert_frame_equal(actual[list(expected)], expected, rtol=0, atol=0.002)


def test_model_of_format_1_rejects_another_unit(kinds_model, new_nodes):
    embeddings, table = new_nodes
    with pytest.raises(pj.InputError, match=r"'€'.*'\$'"):
        pj.predict_tables(kinds_model, embeddings, table.assign(price="€12"))


def test_paper_methods_give_intervals_for_new_nodes(kinds_model, new_nodes):
    completed = pj.predict_tables(kinds_model, *new_nodes, intervals=True).completed
    filled = completed[completed["weight_filled"]]
    assert filled["weight"].between(filled["weight_low"], filled["weight_high"], "neither").all()


@pytest.mark.parametrize("name", ["format_1_table.npz", "format_1_kinds.npz"])
def test_converted_section_has_the_keys_of_a_new_section(name):
    converted = pj.load(FIXTURES / name).table
    written = fitted_table.serialize_table(fitted_table.deserialize_table(converted))
    assert written.meta == converted.meta
    assert written.arrays.keys() == converted.arrays.keys()


def test_section_without_a_table_is_not_converted():
    meta, arrays = {"version": 1, "owner": "me"}, {"weights": np.ones(2)}
    assert convert_table(meta, arrays) == (meta, arrays)


@dataclasses.dataclass(kw_only=True)
class ColorEncoder(ColumnEncoder):
    """A third-party kind, with an array among its settings."""

    KIND, NAMES = "color", ("color",)
    gains: Annotated[np.ndarray, StoredAs("channel_gains")]

    @classmethod
    def can_encode(cls, profile):
        return profile.cell_texts.str.fullmatch("#[0-9a-f]{6}").all()

    @classmethod
    def fit(cls, cells, hints):
        return cls(name=cells.name, gains=np.array([1, 2, 3]))

    def encode(self, cells):
        return np.array([list(bytes.fromhex(cell[1:])) for cell in cells]) * self.gains


COLORS = pd.Series(["#010101", "#030303"], name="tint")


def test_registered_kind_is_detected_and_serialized():
    detection.ENCODER_TYPES.insert(0, ColorEncoder)
    try:
        stored = fitted_table.serialize_table(
            fitted_table.FittedTable(schema=Schema([fit_encoder(COLORS)]), ids=COLORS.index)
        )
        (encoder,) = fitted_table.deserialize_table(stored).schema.encoders
    finally:
        detection.ENCODER_TYPES.remove(ColorEncoder)
    assert "columns/0/channel_gains" in stored.arrays
    np.testing.assert_array_equal(encoder.encode(COLORS), [[1, 2, 3], [3, 6, 9]])


def test_unregistered_kind_is_rejected():
    schema = Schema([ColorEncoder(name="tint", gains=np.ones(3))])
    stored = fitted_table.serialize_table(fitted_table.FittedTable(schema=schema, ids=COLORS.index))
    with pytest.raises(pj.InputError, match=r"newer release.*color"):
        fitted_table.deserialize_table(stored)
