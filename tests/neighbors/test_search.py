import jax
import numpy as np
import pytest

import points_jax as pj
from points_jax.neighbors import order
from points_jax.neighbors.distances import Corpus, sum_squares
from points_jax.neighbors.exact import host, scan
from points_jax.neighbors.search import build_knn_graph, query_index
from points_jax.runtime import ops
from points_jax.runtime.arrays import pad_rows
from points_jax.runtime.device import DeviceBackend
from points_jax.runtime.device_spec import DeviceSpec
from points_jax.runtime.host import HostBackend
from tests import reference

pytestmark = pytest.mark.optimized

ROW_COUNT, K = 2600, 6  # several tiles, with groups of more than one row
SELF_INDICES = np.arange(ROW_COUNT, dtype=np.int32)

search_shard = jax.jit(scan.search_shard, static_argnums=(3, 5))
merge_top_k = jax.jit(order.merge_top_k, static_argnums=0)


def make_gaussian(rng):
    return rng.standard_normal((ROW_COUNT, 12))


def make_lattice(rng):
    return rng.integers(2, size=(ROW_COUNT, 12)).astype(float)


def make_duplicates(rng):
    points = make_gaussian(rng)
    points[rng.random(ROW_COUNT) < 0.3] = 0
    points[rng.integers(ROW_COUNT, size=300)] = points[rng.integers(40, size=300)]
    return points


def make_tight_clusters(rng):
    """Makes clusters so tight and so distant that a matrix product cannot order their members."""
    centers = 1024.0 * rng.integers(2, size=(30, 12))
    return centers[rng.integers(30, size=ROW_COUNT)] + rng.integers(9, size=(ROW_COUNT, 12)) / 16


def make_bin_collisions(rng):
    """Puts near neighbors a whole tile apart, so that they overflow one bin."""
    return np.resize(make_gaussian(rng)[:128], (ROW_COUNT, 12)) + 0.05 * make_gaussian(rng)


def make_corpus(points):
    return Corpus.from_points(points, np.ones(len(points), bool))


def assert_matches_brute_force(neighbors, points, corpus_mask, rtol=1e-5):
    allowed_mask = corpus_mask & ~np.eye(len(points), dtype=bool)
    distances = np.where(allowed_mask, reference.compute_squared_distances(points), np.inf)
    indices = reference.find_nearest(distances, K)
    distances = np.take_along_axis(distances, indices, 1)
    np.testing.assert_array_equal(neighbors.indices[: len(points)], np.where(np.isinf(distances), 0, indices))
    np.testing.assert_allclose(neighbors.distances[: len(points)], distances, rtol=rtol)


@pytest.mark.parametrize("path", ["public", "host", "cpu", "gpu", "tpu"])
@pytest.mark.parametrize(
    "make_points", [make_gaussian, make_lattice, make_duplicates, make_tight_clusters, make_bin_collisions]
)
def test_every_exact_search_matches_brute_force(make_points, path):
    points = make_points(np.random.default_rng(0)).astype(np.float32)
    if path == "public":
        neighbors = pj.nearest_neighbors(points, K, exact=True)
    elif path == "host":
        neighbors = host.search_queries(points, SELF_INDICES, make_corpus(points), K)
    else:
        neighbors = search_shard(points, SELF_INDICES, make_corpus(points), K, DeviceSpec(path))
    assert_matches_brute_force(neighbors, points, True, rtol=1e-4)


@pytest.mark.parametrize("z_score", [host._THRESHOLD_Z_SCORE, 0.0])  # at 0, many thresholds are too low
@pytest.mark.parametrize(("row_count", "stride"), [(1000, 1), (1070, 1), (1070, 2), (1070, 300)])
@pytest.mark.parametrize("make_points", [make_gaussian, make_lattice, make_duplicates])
def test_host_searches_are_exact_over_many_tiles(make_points, row_count, stride, z_score, monkeypatch):
    monkeypatch.setattr(host, "_MAX_TILE_SIZE", 64)
    monkeypatch.setattr(host, "_THRESHOLD_Z_SCORE", z_score)
    monkeypatch.setattr(host, "_MAX_PAIR_COUNT", 40_000)
    monkeypatch.setattr(host, "_MIN_BIN_COUNT", 8)
    points = make_points(np.random.default_rng(6)).astype(np.float32)[:row_count]
    points, corpus_mask = points[np.argsort(points[:, 0], kind="stable")], np.arange(row_count) % stride == 0
    padded = pad_rows(points, HostBackend().get_bucket_size(ROW_COUNT))
    neighbors, _ = build_knn_graph(
        HostBackend(), padded, row_count, K, corpus_mask=corpus_mask if stride > 1 else None, exact=True
    )
    assert_matches_brute_force(neighbors, points, corpus_mask)


def search_on_accelerator(points, corpus_mask):
    backend = DeviceBackend(DeviceSpec("gpu"))
    padded = backend.shard_rows(pad_rows(points, backend.get_bucket_size(ROW_COUNT)))
    neighbors, state = build_knn_graph(backend, padded, ROW_COUNT, K, corpus_mask=corpus_mask, exact=True)
    return backend.to_host(neighbors), state.index


@pytest.mark.parametrize(
    ("make_points", "stride"),  # a stride of 500 leaves fewer than K other rows
    [
        (make_gaussian, 3),
        (make_gaussian, 500),
        (make_duplicates, 1),
        (make_duplicates, 3),
        (make_tight_clusters, 3),
    ],
)
def test_accelerator_search_respects_the_corpus_mask(make_points, stride):
    points, corpus_mask = make_points(np.random.default_rng(2)).astype(np.float32), SELF_INDICES % stride == 0
    assert_matches_brute_force(search_on_accelerator(points, corpus_mask)[0], points, corpus_mask)


def test_accelerator_search_keeps_k_plus_one_duplicates():
    points = make_gaussian(np.random.default_rng(2)).astype(np.float32)
    points[100::2] = points[100]
    _, index = search_on_accelerator(points, None)
    unmasked_indices = np.flatnonzero(np.asarray(index.corpus.rows.squared_norms)[100:ROW_COUNT:2] < 1e29)
    np.testing.assert_array_equal(unmasked_indices, np.arange(K + 1))


def test_accelerator_search_is_one_program_for_every_corpus_mask(caplog):
    points = make_gaussian(np.random.default_rng(2)).astype(np.float32)[:, :7]  # a shape of no other test
    with jax.log_compiles():
        for corpus_mask in (None, SELF_INDICES % 2 == 0, SELF_INDICES % 10 == 0):
            search_on_accelerator(points, corpus_mask)
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


@pytest.mark.parametrize("width", [3, 37, 128])
def test_equal_vectors_have_equal_norms_in_any_batch(width):
    vectors = np.random.default_rng(7).standard_normal((7, width), np.float32)
    for compute_norms in (sum_squares, jax.jit(sum_squares)):
        single, batched = (compute_norms(np.tile(vectors, (count, 1, 1))) for count in (1, 131))
        np.testing.assert_array_equal(batched, np.tile(single, (131, 1)))


select_top_k = jax.jit(lambda k, candidates: order.select_top_k(k, *candidates), static_argnums=0)


@pytest.mark.parametrize(("k", "width"), [(3, 9), (5, 40), (20, 40), (20, 20), (20, 12)])
@pytest.mark.parametrize("level_count", [4, 60, 10**6])
def test_top_k_orders_by_distance_and_then_index(k, width, level_count):
    rng = np.random.default_rng(8)
    for _ in range(20):
        indices = rng.permutation(100)[None, :width].astype(np.int32)
        distances = rng.integers(level_count, size=(1, width)).astype(np.float32)
        expected = sorted(zip(distances[0], indices[0], strict=True)) + [(np.inf, 0)] * k
        for select in (merge_top_k, order.merge_top_k, select_top_k):
            neighbors = select(k, order.Neighbors(indices, distances))
            np.testing.assert_array_equal(np.concatenate(neighbors[::-1]).T, expected[:k])


def test_a_run_of_tied_padding_queries_is_recomputed_once(monkeypatch):
    points = np.float32(np.resize(np.vstack([np.eye(12), -np.eye(12)]), (200, 12)))
    recomputed_counts, recompute_rows = [], ops.recompute_masked_rows

    def count_rows(function, row_mask, *arguments):
        jax.debug.callback(recomputed_counts.append, row_mask.sum())
        return recompute_rows(function, row_mask, *arguments)

    monkeypatch.setattr(ops, "recompute_masked_rows", count_rows)
    self_indices = np.int32([-1] * 30 + [0] * 30 + [1])
    neighbors = search_shard(
        np.zeros((61, 12), np.float32), self_indices, make_corpus(points), 2, HostBackend().spec
    )
    np.testing.assert_array_equal(neighbors.indices, [[0, 1]] * 30 + [[1, 2]] * 30 + [[0, 2]])
    jax.effects_barrier()
    assert recomputed_counts == [3]


def test_a_row_beyond_the_float16_range_is_still_a_neighbor():
    points = np.float32([[1], [2], [-1e6]])
    neighbors = search_shard(points, SELF_INDICES[:3], make_corpus(points), 2, DeviceSpec("gpu"))
    np.testing.assert_array_equal(neighbors.indices, [[1, 2], [0, 2], [0, 1]])


def test_rows_beyond_the_float16_range_do_not_hide_their_groups():
    points = make_gaussian(np.random.default_rng(1)).astype(np.float32)
    points[::3] *= 2**17
    neighbors = search_shard(points, SELF_INDICES, make_corpus(points), K, DeviceSpec("gpu"))
    expected = reference.find_nearest(reference.compute_squared_distances(points), K)
    np.testing.assert_array_equal(neighbors.indices[1::3], expected[1::3])


def test_bin_overflow_falls_back_to_brute_force():
    points = make_gaussian(np.random.default_rng(1)).astype(np.float32)
    plan = scan.Plan(tile_size=64, group_size=4, bin_depth=1, block_size=512)
    neighbors = search_shard(points, SELF_INDICES, make_corpus(points), K, HostBackend().spec, plan)
    assert_matches_brute_force(neighbors, points, True)


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e-120), (0, 1e120)])
def test_neighbors_are_invariant_to_shift_and_scale(shift, scale):
    points = make_gaussian(np.random.default_rng(3))
    expected, actual = pj.nearest_neighbors(points, K), pj.nearest_neighbors(points * scale + shift, K)
    np.testing.assert_array_equal(actual.indices, expected.indices)
    np.testing.assert_allclose(actual.distances, expected.distances * scale**2, rtol=1e-4)


@pytest.fixture(scope="module")
def three_row_neighbors():
    return pj.nearest_neighbors(jax.numpy.array([[10000.0], [10001], [10003]]), 5)


def test_jax_input_gives_jax_output(three_row_neighbors):
    assert isinstance(three_row_neighbors.indices, jax.Array)


def test_k_is_clipped_to_the_number_of_other_rows(three_row_neighbors):
    np.testing.assert_array_equal(three_row_neighbors.indices, [[1, 2], [0, 2], [1, 0]])
    np.testing.assert_array_equal(three_row_neighbors.distances, [[1, 9], [1, 4], [4, 9]])


@pytest.mark.parametrize(
    ("points", "k", "message"),
    [([[1.0]], 1, "at least two"), ([[1], [2]], 0, "`k`"), ([[1], [np.nan]], 1, "Row 1")],
)
def test_invalid_input_error_names_the_cause(points, k, message):
    with pytest.raises(ValueError, match=message):
        pj.nearest_neighbors(points, k)


def compute_recall(points, query_indices, neighbor_distances, corpus_mask):
    distances = np.stack([np.square(points - points[index]).sum(1) for index in query_indices])
    distances[:, ~corpus_mask] = np.inf
    distances[np.arange(len(query_indices)), query_indices] = np.inf
    return np.mean(neighbor_distances <= np.sort(distances, axis=1)[:, K - 1 : K] * (1 + 1e-5))


class TestApproximateSearch:
    ROW_COUNT = 40_000
    SAMPLE = np.arange(1, ROW_COUNT, 37, dtype=np.int32)

    @pytest.fixture(scope="class")
    @classmethod
    def points(cls):
        """Clusters of very different sizes, with a tenth of the rows identical."""
        rng = np.random.default_rng(4)
        centers = 4 * rng.standard_normal((400, 12))[rng.zipf(1.3, cls.ROW_COUNT) % 400]
        points = (centers + rng.standard_normal((cls.ROW_COUNT, 12)) * 0.3).astype(np.float32)
        points[::10] = points[0]
        return points

    @pytest.fixture(scope="class", params=[1, 2])
    @classmethod
    def corpus_mask(cls, request):
        return np.arange(cls.ROW_COUNT) % request.param == 0

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, points, corpus_mask):
        padded = pad_rows(points, HostBackend().get_bucket_size(cls.ROW_COUNT))
        neighbors, state = build_knn_graph(
            HostBackend(), padded, cls.ROW_COUNT, K, corpus_mask=corpus_mask, exact=False
        )
        return neighbors.indices[: cls.ROW_COUNT], state

    def test_reports_at_least_95_percent_recall(self, result):
        assert result[1].recall >= 0.95

    def test_reaches_95_percent_recall(self, points, corpus_mask, result):
        distances = np.square(points[result[0][self.SAMPLE]] - points[self.SAMPLE, None]).sum(2)
        assert compute_recall(points, self.SAMPLE, distances, corpus_mask) >= 0.95

    def test_returns_distinct_other_corpus_rows(self, corpus_mask, result):
        indices, _ = result
        assert corpus_mask[indices].all()
        assert (indices != np.arange(self.ROW_COUNT)[:, None]).all()
        assert (np.diff(np.sort(indices, axis=1)) > 0).all()

    def test_index_reaches_95_percent_recall_for_later_queries(self, points, corpus_mask, result):
        neighbors = HostBackend().map_rows(
            query_index,
            points[self.SAMPLE],
            self.SAMPLE,
            index=result[1].index,
            k=K,
            spec=HostBackend().spec,
        )
        assert compute_recall(points, self.SAMPLE, neighbors.distances, corpus_mask) >= 0.95


def test_approximate_search_keeps_its_recall_on_unstructured_noise():
    points = make_gaussian(np.random.default_rng(5))
    neighbors = pj.nearest_neighbors(points, K, exact=False)
    assert compute_recall(points, SELF_INDICES, neighbors.distances, np.ones(ROW_COUNT, bool)) >= 0.95
