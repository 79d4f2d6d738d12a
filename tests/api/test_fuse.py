"""`fuse` on valid, degenerate and invalid arrays."""

import subprocess
import sys
import types

import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import points_jax as pj
from points_jax.api import conversion, methods
from points_jax.runtime import resources
from points_jax.runtime.device_spec import DeviceSpec
from tests import cases, reference
from tests.cases import COLUMN_COUNT, NODE_COUNT, compute_r2, mask_rows

EMBEDDINGS, TRUTH, _ = cases.make_clustered_data()
KNOWN = cases.make_alternating_mask()
ATTRIBUTES = mask_rows(TRUTH, KNOWN)
HUGE = np.broadcast_to(np.float32(1), (10**9, 128))
for_each_method = pytest.mark.parametrize("method", ["auto", "light"])


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("method", ["inductive", "fixed", "points", "light"])
def test_paper_methods_match_the_reference_in_the_users_units(method, distance):
    normalized = (
        EMBEDDINGS / np.linalg.norm(EMBEDDINGS, axis=1, keepdims=True) if distance == "cosine" else EMBEDDINGS
    )
    center, size = TRUTH[KNOWN].mean(0), np.sqrt(TRUTH[KNOWN].var(0).sum())
    result = pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method, config=pj.Config(distance=distance))
    scaled = (
        (normalized - normalized.mean(0)) / np.sqrt(normalized.var(0).sum()),
        (ATTRIBUTES - center) / size,
    )
    attributes, _, history = reference.solve_dense(*scaled, KNOWN, method, iterations=len(result.history) - 1)
    np.testing.assert_allclose(result.attributes, attributes * size + center, atol=1e-3)
    np.testing.assert_allclose(result.history, history, rtol=1e-4)
    np.testing.assert_array_equal(result.fused, np.hstack([EMBEDDINGS, result.attributes]))
    assert result.report is None


def test_a_new_alpha_mask_or_size_compiles_nothing(caplog):
    pj.fuse(EMBEDDINGS, ATTRIBUTES, method="light")
    with jax.log_compiles():
        pj.fuse(
            EMBEDDINGS[:400],
            mask_rows(TRUTH, ~KNOWN)[:400],
            method="light",
            config=pj.Config(alpha=3, beta=0.2),
        )
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_divergence_raises():
    with pytest.raises(pj.DivergedError, match="learning rate"):
        pj.fuse(EMBEDDINGS, ATTRIBUTES, method="fixed", config=pj.Config(optimizer=optax.sgd(1.0)))


@for_each_method
@pytest.mark.parametrize(("shift", "unit"), [(1e7, 1), (0, 1e-150), (0, 1e150)])
def test_results_are_invariant_to_origin_and_units(method, shift, unit):
    expected = pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method)
    transformed = pj.fuse(EMBEDDINGS * unit + shift, ATTRIBUTES * unit + shift, method=method)
    np.testing.assert_allclose((transformed.attributes - shift) / unit, expected.attributes, atol=2e-3)
    if method == "auto":
        np.testing.assert_allclose(transformed.fused, expected.fused, atol=2e-3)


@for_each_method
def test_duplicate_and_zero_embeddings_do_not_harm_other_rows(method):
    embeddings = EMBEDDINGS.copy()
    embeddings[:200], embeddings[200:300] = 0, embeddings[200]
    result = pj.fuse(embeddings, ATTRIBUTES, method=method)
    assert np.isfinite(result.fused).all()
    assert compute_r2(result.attributes[300:], TRUTH[300:], KNOWN[300:]) > 0.3


@for_each_method
def test_all_zero_embeddings_give_finite_results_near_the_mean(method):
    result = pj.fuse(np.zeros_like(EMBEDDINGS), ATTRIBUTES, method=method)
    assert np.isfinite(result.fused).all()
    assert compute_r2(result.attributes, TRUTH, KNOWN) > (-0.02 if method == "auto" else -0.5)


@for_each_method
@pytest.mark.parametrize(
    ("node_count", "known_count"), [(1, 1), (2, 1), (4, 3), (NODE_COUNT, 1), (NODE_COUNT, 2)]
)
def test_tiny_inputs_give_bounded_unvalidated_results(method, node_count, known_count):
    known = TRUTH[:known_count]
    result = pj.fuse(EMBEDDINGS[:node_count], known, known=range(known_count), method=method)
    assert np.isfinite(result.fused).all()
    low, high = known.min(0), known.max(0)
    assert (np.abs(result.attributes - (low + high) / 2) <= high - low).all()
    if method == "auto":
        assert result.report.overall.verdict == "cannot be validated"


@for_each_method
def test_fully_observed_attributes_are_unchanged(method):
    result = pj.fuse(EMBEDDINGS, TRUTH, method=method)
    np.testing.assert_array_equal(result.attributes, TRUTH)
    assert result.observed.all()


@for_each_method
def test_constant_columns_and_zero_values_are_preserved(method):
    attributes = ATTRIBUTES.copy()
    attributes[KNOWN, 1], attributes[0, [0, 2, 3]] = 0.1, 0
    result = pj.fuse(EMBEDDINGS, attributes, method=method)
    np.testing.assert_array_equal(result.attributes[:, 1], 0.1)
    np.testing.assert_array_equal(result.observed[0], True)
    np.testing.assert_array_equal(result.attributes[0], [0, 0.1, 0, 0])


@for_each_method
def test_all_zero_attributes_are_imputed_as_zero(method):
    np.testing.assert_array_equal(pj.fuse(EMBEDDINGS, ATTRIBUTES * 0, method=method).attributes, 0)


@for_each_method
def test_observed_values_are_kept_and_improve_the_rest_of_their_row(method):
    rng = np.random.default_rng(0)
    truth = TRUTH * 0.3 + rng.standard_normal((NODE_COUNT, 1))  # mostly what the embeddings cannot know
    missing_mask = rng.random(truth.shape) < 0.3
    result = pj.fuse(EMBEDDINGS, np.where(missing_mask, np.nan, truth), method=method)
    np.testing.assert_array_equal(result.attributes[~missing_mask], truth[~missing_mask])
    np.testing.assert_array_equal(result.observed, ~missing_mask)
    assert np.square(result.attributes - truth)[missing_mask].mean() < 0.2 * truth.var()


def test_known_may_be_unsorted_a_mask_or_sparse():
    expected = pj.fuse(EMBEDDINGS, ATTRIBUTES, method="light").attributes
    order = np.random.default_rng(0).permutation(np.flatnonzero(KNOWN))
    forms = [
        (TRUTH[order], order),
        (TRUTH[KNOWN], KNOWN),
        (TRUTH, KNOWN),
        (scipy.sparse.csr_array(TRUTH[order]), order),
    ]
    for attributes, known in [*forms, (np.ma.masked_invalid(ATTRIBUTES), None), (ATTRIBUTES.tolist(), None)]:
        np.testing.assert_array_equal(
            pj.fuse(EMBEDDINGS, attributes, known=known, method="light").attributes, expected
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_read_only_and_memory_mapped_arrays_of_any_dtype_are_accepted(dtype, tmp_path):
    np.save(tmp_path / "embeddings.npy", (EMBEDDINGS * 100).astype(dtype))
    attributes = (TRUTH[KNOWN] * 100).astype(dtype)
    attributes.flags.writeable = False
    result = pj.fuse(np.load(tmp_path / "embeddings.npy", mmap_mode="r"), attributes, known=KNOWN)
    assert result.attributes.dtype == (np.float64 if dtype == np.int32 else dtype)
    np.testing.assert_array_equal(result.attributes[KNOWN], attributes)
    assert compute_r2(result.attributes.astype(float) / 100, TRUTH, KNOWN) > 0.6


def test_jax_inputs_give_jax_results():
    result = pj.fuse(jax.numpy.asarray(EMBEDDINGS), jax.numpy.asarray(ATTRIBUTES))
    assert all(
        isinstance(array, jax.Array) for array in (result.fused, result.attributes, result.expected_error)
    )
    np.testing.assert_array_equal(np.asarray(result.attributes)[KNOWN], np.float32(TRUTH[KNOWN]))


def test_statistics_of_uploaded_embeddings_survive_a_range_that_overflows_float32():
    points = EMBEDDINGS.astype(np.float32)
    points[1], points[2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    statistics = conversion.UploadedEmbeddings(points, jax.device_put(points)).compute_statistics(False)
    np.testing.assert_allclose(statistics.deviations, points.std(0, np.float64), rtol=1e-5)


def replace_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embeddings": replace_value(EMBEDDINGS, ([9, 7], 2), np.nan)}, "Row 7 of the embeddings"),
        ({"embeddings": replace_value(EMBEDDINGS, (3, 0), np.inf)}, "Row 3 of the embeddings"),
        ({"attributes": replace_value(ATTRIBUTES, (4, 1), -np.inf)}, "Row 4 of the attributes"),
        ({"attributes": ATTRIBUTES * np.nan}, "No node is known"),
        ({"attributes": replace_value(ATTRIBUTES, (slice(None), 2), np.nan)}, "Column 2"),
        ({"attributes": ATTRIBUTES[:7]}, r"shape \(7, 4\), but `embeddings` has 500 rows"),
        ({"attributes": [["a"]] * NODE_COUNT}, "fuse_tables"),
        ({"attributes": [[1], [1, 2]]}, "one length"),
        ({"attributes": scipy.sparse.csr_array(TRUTH)}, "known="),
        ({"attributes": TRUTH[:2], "known": [3, 3]}, "3 repeated"),
        ({"attributes": TRUTH[:2], "known": [3, -1]}, "out of range"),
        ({"attributes": TRUTH[:2], "known": [3, NODE_COUNT]}, "out of range"),
        ({"attributes": TRUTH[:2], "known": [1, 2, 3]}, "names 3 nodes"),
        ({"attributes": TRUTH[:0], "known": []}, "No node is known"),
        ({"embeddings": EMBEDDINGS[0]}, "shape"),
        ({"method": "best"}, "`method`"),
        ({"config": pj.Config(alpha=-1)}, "`alpha`"),
        ({"config": pj.Config(neighbors=0)}, "`neighbors`"),
    ],
)
def test_invalid_input_raises_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        pj.fuse(**{"embeddings": EMBEDDINGS, "attributes": ATTRIBUTES} | arguments)


def test_progress_increases_to_one_through_several_stages():
    calls = []
    pj.fuse(EMBEDDINGS, ATTRIBUTES, progress=lambda *call: calls.append(call))
    fractions = [fraction for _, fraction in calls]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    assert len({stage for stage, _ in calls}) > 4


def test_a_job_that_exceeds_memory_raises_before_it_is_read():
    with pytest.raises(pj.TooLargeError, match=r"needs about [\d,.]+ GiB.*Use fewer columns"):
        pj.fuse(HUGE, HUGE)


def test_a_job_that_exceeds_the_time_limit_raises_before_it_is_read(monkeypatch):
    monkeypatch.setattr(resources, "get_available_memory", lambda: 1 << 60)
    with pytest.raises(pj.TooLargeError, match="`light`"):
        pj.fuse(HUGE, HUGE, method="points")


def test_check_size_advises_a_mesh_where_there_is_none():
    with pytest.raises(pj.TooLargeError, match="or a mesh"):
        pj.check_size(*HUGE.shape, 128)


def test_check_size_does_not_advise_a_mesh_where_there_is_one():
    with pytest.raises(pj.TooLargeError) as error:
        pj.check_size(*HUGE.shape, 128, mesh=jax.make_mesh((1,), ("devices",)))
    assert "mesh" not in str(error.value)


def test_check_size_counts_the_memory_of_every_device_in_the_mesh(monkeypatch):
    def select_accelerators(mesh):
        return types.SimpleNamespace(spec=DeviceSpec("gpu", 1 << 30, mesh))

    monkeypatch.setattr(resources, "get_available_memory", lambda: 1 << 60)
    monkeypatch.setattr(methods, "select_backend", select_accelerators)
    pj.check_size(1_000_000, 128, 128, mesh=jax.sharding.AbstractMesh((8,), ("devices",)))
    with pytest.raises(pj.TooLargeError, match=r"1\.0 GiB is free"):
        pj.check_size(1_000_000, 128, 128)


def test_the_method_table_lists_every_public_method():
    assert tuple(methods.METHODS_BY_NAME) == pj.METHODS


@pytest.mark.parametrize("exact", ["no", 2, np.ones(2)])
def test_nearest_neighbors_rejects_a_non_boolean_exact(exact):
    with pytest.raises(pj.InputError, match="`exact` must be one of"):
        pj.nearest_neighbors(EMBEDDINGS, 3, exact=exact)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limit on a process's data")
def test_check_size_respects_the_process_memory_limit():
    program = f"""
import resource, points_jax as pj
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
pj.check_size(1000, 128, {COLUMN_COUNT})
print("small is fine")
pj.check_size(1_000_000, 128, 128)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "small is fine" in process.stdout
    assert "TooLargeError" in process.stderr


def test_jax_pandas_and_sklearn_are_imported_only_when_needed():
    program = """
import sys, points_jax as pj
print("jax" in sys.modules)
pj.fuse, pj.save
print({"pandas", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["False", "set()"]


@pytest.mark.parametrize("method", ["auto", "points"])
def test_jax_enable_x64_does_not_change_the_results(method):
    expected = pj.fuse(EMBEDDINGS, ATTRIBUTES, method=method).attributes
    jax.config.update("jax_enable_x64", True)
    try:
        result = pj.fuse(jax.numpy.asarray(EMBEDDINGS), jax.numpy.asarray(ATTRIBUTES), method=method)
    finally:
        jax.config.update("jax_enable_x64", False)
    np.testing.assert_array_equal(np.asarray(result.attributes)[KNOWN], TRUTH[KNOWN])
    np.testing.assert_allclose(result.attributes, expected, atol=1e-3)
