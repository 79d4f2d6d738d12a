"""The backend and the tuning for accelerators, forced onto JAX's default device, which may be a CPU."""

import dataclasses
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import points_jax as pj
from points_jax.auto import preprocessing
from points_jax.runtime import backend, device, device_spec, selection
from tests import cases
from tests.runtime.comparisons import assert_mostly_close, record_compilations

NODE_COUNT, WIDTH, K = 4096, 32, 6
RNG = np.random.default_rng(0)
CENTERS = RNG.normal(0, 1.5, (40, WIDTH))
POINTS = np.float32(CENTERS[RNG.integers(40, size=NODE_COUNT + 2)] + RNG.normal(size=(NODE_COUNT + 2, WIDTH)))
EMBEDDINGS, NEW_EMBEDDINGS = POINTS[:NODE_COUNT], POINTS[NODE_COUNT:]
TRUTH = np.sin(EMBEDDINGS[:, :16]) + RNG.normal(0, 0.3, (NODE_COUNT, 16))
ATTRIBUTES = np.float32(cases.mask_rows(TRUTH, cases.make_alternating_mask(NODE_COUNT)))
OUTPUT_NAMES = ("fused", "attributes", "observed", "held_out", "expected_error", "support", "familiarity")
MAX_SAMPLE_SIZE = 1024  # no sample has more rows in these tests, which tells it from an array of all nodes
SAMPLE_SIZE_CONSTANTS = {
    "auto.training": ("MAX_TRAINING_SIZE", "MAX_VALIDATION_SIZE", "_MIN_VALIDATION_SIZE"),
    "auto.fusion": ("_MAX_SAMPLE_SIZE", "_MIN_SAMPLE_SIZE", "TUNING_SAMPLE_SIZE"),
    "auto.duplicates": ("_SAMPLE_SIZE",),
    "auto.outliers": ("_SAMPLE_SIZE",),
    "auto.preprocessing": ("_NORM_SAMPLE_SIZE",),
    "neighbors.ivf.probing": ("_SAMPLE_SIZE",),
    "runtime.device": ("_MAX_SAMPLE_BLOCK_SIZE",),
}


def force_accelerator(monkeypatch, platform="gpu"):
    monkeypatch.setattr(device_spec, "_describe_device", lambda _: (platform, 1 << 30))
    monkeypatch.setattr(selection, "_MAX_EAGER_NODES_BESIDE_ACCELERATOR", 0)


@dataclasses.dataclass
class TransferMonitor:
    """Counts the bytes between host and device, samples aside; and lowers each program for `platform`."""

    platform: str
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    programs: set = dataclasses.field(default_factory=set)
    downloaded: dict = dataclasses.field(default_factory=dict)  # JAX transfers an array only once

    def install(self, monkeypatch):
        force_accelerator(monkeypatch, {"cuda": "gpu", "tpu": "tpu"}[self.platform])
        for name, module in list(sys.modules.items()):
            for key, value in vars(module).items() if name.startswith("points_jax") else ():
                if isinstance(value, jax.stages.Wrapped):
                    monkeypatch.setattr(module, key, self.wrap_program(value))
        get_jitted, make_array = backend._get_jitted, jax.make_array_from_callback
        monkeypatch.setattr(backend, "_get_jitted", lambda platform: self.wrap_program(get_jitted(platform)))
        monkeypatch.setattr(jax, "device_put", self.wrap_upload(jax.device_put))
        count_upload = self.wrap_upload(lambda rows: rows)
        monkeypatch.setattr(
            jax,
            "make_array_from_callback",
            lambda shape, sharding, callback: make_array(
                shape, sharding, lambda i: count_upload(callback(i))
            ),
        )
        for owner, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
            monkeypatch.setattr(owner, name, self.wrap_download(getattr(owner, name)))

    def wrap_upload(self, function):
        def count_and_call(*arguments, **keywords):
            self.uploaded_bytes += count_bytes(find_full_arrays((arguments, keywords), np.ndarray))
            return function(*arguments, **keywords)

        return count_and_call

    def wrap_download(self, function):
        def count_and_call(value, *arguments, **keywords):
            arrays = {id(x): x for x in find_full_arrays(value, jax.Array) if id(x) not in self.downloaded}
            self.downloaded |= arrays
            self.downloaded_bytes += count_bytes(arrays.values())
            return function(value, *arguments, **keywords)

        return count_and_call

    def wrap_program(self, function):
        def lower_and_call(*arguments, **keywords):
            if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((arguments, keywords))):
                return function(*arguments, **keywords)
            traced = function.trace(*arguments, **keywords)
            if traced.jaxpr not in self.programs:
                self.programs.add(traced.jaxpr)
                assert "callback" not in traced.lower(lowering_platforms=(self.platform,)).as_text()
            return self.wrap_upload(function)(*arguments, **keywords)

        return lower_and_call

    @property
    def total_bytes(self):
        return self.uploaded_bytes + self.downloaded_bytes


def find_full_arrays(tree, array_type):
    return [
        x for x in jax.tree.leaves(tree) if isinstance(x, array_type) and x.ndim and len(x) > MAX_SAMPLE_SIZE
    ]


def count_bytes(arrays):
    return sum(array.nbytes for array in arrays)


def get_outputs(result):
    return {name: getattr(result, name) for name in OUTPUT_NAMES if getattr(result, name) is not None}


def assert_outputs_close(actual, expected, min_fraction=1.0):
    assert get_outputs(actual).keys() == get_outputs(expected).keys()
    for name, array in get_outputs(expected).items():
        assert_mostly_close(getattr(actual, name), array, min_fraction=min_fraction, name=name)


@pytest.fixture(scope="class")
def small_samples():
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module, names in SAMPLE_SIZE_CONSTANTS.items():
            for name in names:
                monkeypatch.setattr(f"points_jax.{module}.{name}", 128)
        monkeypatch.setattr(device, "_BATCH_SIZES", (1, 128, MAX_SAMPLE_SIZE))
        yield


@dataclasses.dataclass
class MonitoredRun:
    """A fit and a prediction, on the host and on the device, and the bytes that the device's calls moved."""

    host_fit: pj.Result
    host_prediction: pj.Result
    fit: pj.Result
    prediction: pj.Result
    uploaded_bytes: int
    downloaded_bytes: int
    second_prediction_bytes: int


def run_monitored(method, platform, convert):
    host_fit, monitor = pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method), TransferMonitor(platform)
    host_prediction = host_fit.model.predict(NEW_EMBEDDINGS)
    embeddings, attributes, new_embeddings = map(convert, (EMBEDDINGS, ATTRIBUTES, NEW_EMBEDDINGS))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monitor.install(monkeypatch)
        fit = pj.fuse(embeddings, attributes, method=method)
        fit_bytes = monitor.uploaded_bytes, monitor.downloaded_bytes
        prediction, before = fit.model.predict(new_embeddings), monitor.total_bytes
        fit.model.predict(new_embeddings)
    assert len(monitor.programs) > 3
    return MonitoredRun(host_fit, host_prediction, fit, prediction, *fit_bytes, monitor.total_bytes - before)


class TestNumpyInputs:
    @pytest.fixture(
        scope="class",
        params=[
            pytest.param((method, platform), marks=[pytest.mark.slow] if platform == "tpu" else [])
            for method in ("auto", "light")
            for platform in ("cuda", "tpu")
        ],
        ids=str,
    )
    @classmethod
    def run(cls, request, small_samples):
        return run_monitored(*request.param, np.asarray)

    def test_fit_matches_host(self, run):
        assert_outputs_close(run.fit, run.host_fit)

    def test_prediction_matches_host(self, run):
        assert_outputs_close(run.prediction, run.host_prediction)

    def test_fit_transfers_little_more_than_its_inputs_and_outputs(self, run):
        assert run.uploaded_bytes >= count_bytes([EMBEDDINGS, ATTRIBUTES])
        assert run.downloaded_bytes >= run.fit.attributes.nbytes
        limit = 2 * count_bytes([EMBEDDINGS, ATTRIBUTES, *get_outputs(run.fit).values()])
        assert run.uploaded_bytes + run.downloaded_bytes < limit

    def test_model_is_uploaded_only_once(self, run):
        assert run.second_prediction_bytes == 0


class TestJaxInputs:
    @pytest.fixture(scope="class", params=["auto", "light"])
    @classmethod
    def run(cls, request, small_samples):
        return run_monitored(request.param, "cuda", jax.numpy.asarray)

    def test_fit_transfers_only_a_few_numbers_per_node(self, run):
        assert max(run.uploaded_bytes, run.downloaded_bytes) < 0.75 * ATTRIBUTES.nbytes

    def test_outputs_are_jax_arrays(self, run):
        arrays = [*get_outputs(run.fit).values(), *get_outputs(run.prediction).values()]
        assert all(isinstance(array, jax.Array) for array in arrays)

    def test_fit_matches_host(self, run):
        assert_outputs_close(run.fit, run.host_fit, min_fraction=0.99)  # it is scaled in float32

    def test_prediction_matches_host(self, run):
        assert_outputs_close(run.prediction, run.host_prediction)


class TestSearch:
    @pytest.fixture(scope="class", params=[(e, p) for e in (True, False) for p in ("cuda", "tpu")], ids=str)
    @classmethod
    def search(cls, request, small_samples):
        exact, platform = request.param
        coordinates = np.random.default_rng(1).uniform(-2, 2, (NODE_COUNT, 2))
        points = np.float32(np.sin(coordinates @ np.random.default_rng(2).normal(0, 0.5, (2, WIDTH))))
        points[::20] = points[0]
        with pytest.MonkeyPatch.context() as monkeypatch:
            (monitor := TransferMonitor(platform)).install(monkeypatch)
            return exact, points, pj.nearest_neighbors(points, K, exact=exact), monitor

    def test_neighbors_match_dense_reference(self, search):
        exact, points, neighbors, _ = search
        queries = np.arange(0, NODE_COUNT, 9)
        distances = np.square(np.float64(points[queries, None]) - points).sum(2)
        distances[np.arange(len(queries)), queries] = np.inf
        agreement = np.mean(neighbors.indices[queries] == np.argsort(distances, axis=1, kind="stable")[:, :K])
        assert agreement == 1 if exact else agreement > 0.9
        assert np.mean(neighbors.distances[queries] <= np.sort(distances)[:, K - 1 : K] * (1 + 1e-5)) >= 0.95

    def test_only_approximate_search_probes_inverted_lists(self, search):
        exact, *_, monitor = search
        assert any("_run_schedule" in str(program) for program in monitor.programs) != exact

    def test_search_transfers_little_more_than_its_inputs_and_outputs(self, search):
        _, points, neighbors, monitor = search
        assert monitor.total_bytes < 2 * count_bytes([points, *neighbors])


class TestProgramCounts:
    """A table with a category, missing values and a projection, so that every stage has a program."""

    @pytest.fixture(scope="class")
    @classmethod
    def fits(cls):
        narrow, numbers, clusters = cases.make_clustered_data(node_count=1500)
        rng, ids = np.random.default_rng(0), pd.Index([f"node {i}" for i in range(1500)])
        rotation = np.linalg.qr(rng.normal(size=(18, 18)))[0]
        embeddings = pd.DataFrame(
            np.float32(np.hstack([narrow, rng.normal(0, 0.05, (1500, 10))]) @ rotation), ids
        )
        table = pd.DataFrame(numbers, ids, list("abcd")).assign(group=[f"group {i}" for i in clusters])
        table, fits = table.mask(rng.random(table.shape) < 0.2), []
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(preprocessing, "MIN_PROJECTED_NODE_COUNT", 1500)
            monkeypatch.setattr(preprocessing, "_PROJECTION_WIDTHS", (9,))
            expected = pj.fuse_tables(embeddings, table[::2])
            force_accelerator(monkeypatch)
            for known_rows in (table[::2], table[::5]):
                with record_compilations() as programs:
                    fits.append((pj.fuse_tables(embeddings, known_rows), programs))
        assert expected.model.predictor.preprocessing.projection.axes is not None
        return expected, fits

    def test_fit_compiles_at_most_15_programs(self, fits):
        assert 10 < len(fits[1][0][1]) <= 15

    def test_other_known_fraction_compiles_nothing(self, fits):
        assert fits[1][1][1] == []

    def test_fit_matches_host(self, fits):
        expected, [(actual, _), _] = fits
        assert_outputs_close(actual.arrays, expected.arrays, min_fraction=0.99)

    def test_predict_compiles_at_most_three_programs(self, fits, monkeypatch):
        force_accelerator(monkeypatch)
        monkeypatch.setattr(device, "_BATCH_SIZES", (1, 32, 128))  # a CPU is slow to run the real ones
        model, rows = fits[1][0][0].model, np.random.default_rng(0).standard_normal((300, 18), np.float32)
        batches = [rows[:size] for size in (1, 3, 5, 31, 32, 33, 300)]
        with record_compilations() as programs:
            for batch in (*batches, *map(jax.device_put, batches[:4])):
                model.predict(batch)
        assert 0 < len(programs) <= 3


def test_small_numpy_job_beside_an_accelerator_compiles_nothing(monkeypatch):
    monkeypatch.setattr(device_spec, "_describe_device", lambda _: ("gpu", 1 << 30))
    with record_compilations() as programs:
        pj.fuse(EMBEDDINGS[:600], ATTRIBUTES[:600]).model.predict(NEW_EMBEDDINGS[:1])
    assert programs == []


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e4), (1e-25, 0), (1e25, 0)])
def test_float32_scaling_on_the_device_is_unaffected_by_units(scale, offset, monkeypatch):
    embeddings, attributes = np.float32(EMBEDDINGS[:500, :8] * scale + offset), ATTRIBUTES[:500, :4]
    expected = pj.fuse(embeddings, attributes, method="inductive")
    force_accelerator(monkeypatch)
    np.testing.assert_allclose(
        pj.fuse(embeddings, attributes, method="inductive").attributes, expected.attributes, atol=2e-3
    )
