"""The fused vectors preserve the information in the embeddings, and are stable between fits."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier

import points_jax as pj
from points_jax.auto.fusion_blocks import MAX_SMOOTHING
from points_jax.auto.fusion_tuning import TuningSample, select_fusion_weights
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.procrustes import compute_canonical_rotation
from tests import cases
from tests.cases import DIMENSION_COUNT, NODE_COUNT, mask_rows

EMBEDDINGS, TRUTH, CLUSTERS = cases.make_clustered_data()
NOISY_EMBEDDINGS = EMBEDDINGS + 2 * np.random.default_rng(0).standard_normal(EMBEDDINGS.shape)
KNOWN_MASK = cases.make_alternating_mask()


def find_neighbors(rows, metric):
    return np.argsort(cdist(rows, rows, metric) + 1e9 * np.eye(len(rows)), axis=1)[:, :10]


def compute_overlap(before, after, metric="euclidean"):
    pairs = zip(find_neighbors(before, metric), find_neighbors(after, metric), strict=True)
    return np.mean([len(np.intersect1d(*pair)) for pair in pairs])


def run_fusion(embeddings, strength=None, known_mask=KNOWN_MASK):
    return pj.fuse(embeddings, mask_rows(TRUTH, known_mask), config=pj.Config(strength=strength))


@pytest.fixture(scope="module", params=[1, [300, 1, 1, 1, 1, 1, 1, 1]], ids=["equal units", "mixed units"])
def zero_strength_fit(request):
    embeddings = (EMBEDDINGS + 3) * request.param
    embeddings[:20] *= 30
    return embeddings, run_fusion(embeddings, strength=0)


@pytest.fixture(scope="module")
def results_by_strength():
    return {strength: run_fusion(NOISY_EMBEDDINGS, strength) for strength in (0, 0.5, None)}


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_zero_strength_preserves_neighbors(zero_strength_fit, metric):
    embeddings, result = zero_strength_fit
    assert compute_overlap(embeddings, result.fused, metric) > 9.98


def test_zero_strength_reports_full_neighbor_overlap(zero_strength_fit):
    assert zero_strength_fit[1].report.fusion.neighbors_kept > 9.98


def test_neighbor_overlap_decreases_with_strength(results_by_strength):
    overlaps = [compute_overlap(NOISY_EMBEDDINGS, result.fused) for result in results_by_strength.values()]
    assert overlaps[0] > overlaps[1] + 1 > overlaps[2] + 2


def test_report_estimates_neighbor_overlap(results_by_strength):
    for result in results_by_strength.values():
        expected = compute_overlap(NOISY_EMBEDDINGS, result.fused)
        assert result.report.fusion.neighbors_kept == pytest.approx(expected, abs=0.3)


def test_report_prints_neighbor_overlap(results_by_strength):
    assert "of their 10 nearest neighbours" in str(results_by_strength[None].report)


def test_strength_does_not_change_imputed_attributes(results_by_strength):
    for result in results_by_strength.values():
        np.testing.assert_array_equal(result.attributes, results_by_strength[0].attributes)


def test_default_strength_improves_knn_accuracy(results_by_strength):
    def compute_accuracy(rows):
        return KNeighborsClassifier().fit(rows[:150], CLUSTERS[:150]).score(rows[150:], CLUSTERS[150:])

    baseline = compute_accuracy(results_by_strength[0].fused)
    assert compute_accuracy(results_by_strength[None].fused) > baseline + 0.05


def test_every_embedding_dimension_is_linearly_recoverable():
    embeddings = EMBEDDINGS * np.geomspace(1, 0.25, DIMENSION_COUNT)
    fused = run_fusion(embeddings).fused
    assert min(LinearRegression().fit(fused, x).score(fused, x) for x in embeddings.T) > 0.9


@pytest.mark.parametrize("strength", [-1, np.nan, "high"])
def test_invalid_strength_raises(strength):
    with pytest.raises(pj.InputError, match="`strength` must be"):
        run_fusion(EMBEDDINGS, strength)


def test_strength_with_a_paper_method_raises():
    with pytest.raises(pj.InputError, match="only concatenates"):
        pj.fuse(EMBEDDINGS, TRUTH, method="light", config=pj.Config(strength=0.5))


def test_a_few_more_known_rows_do_not_rotate_the_fused_space(results_by_strength):
    after = run_fusion(NOISY_EMBEDDINGS, known_mask=KNOWN_MASK | (np.arange(NODE_COUNT) < 6)).fused
    assert np.median(1 - np.diag(cdist(results_by_strength[None].fused, after, "cosine"))) > 0.98


@pytest.fixture(scope="module")
def tuned_weights():
    """The selected weights for three synthetic tuning samples, by name."""
    rng = np.random.default_rng(0)
    groups, noise = rng.integers(10, size=900), rng.standard_normal((3, 900, 40))
    attribute_signal, embedding_signal = rng.standard_normal((2, 10, 40))[:, groups]

    def select_weights(plain, smoothed, attributes):
        values = np.float32(attributes - attributes.mean(0))
        targets = MaskedMatrix(values, np.ones((900, 1), bool))
        sample = TuningSample(plain, smoothed, targets, 0 * values, groups >= 0)
        return select_fusion_weights(sample, attribute_rank=1.0, unit_norm_weight=1.0)

    noisy, attributes = 0.3 * embedding_signal + noise[0], attribute_signal + noise[1]
    independent = noise[0, :, :8]  # columns that the embeddings predict, and that do not predict each other
    return {
        "helpful smoothing": select_weights(noisy, embedding_signal, attributes),
        "harmful smoothing": select_weights(noisy, noise[2], attributes),
        "independent columns": select_weights(independent, independent, np.hstack([independent, noise[1]])),
    }


@pytest.mark.parametrize(
    ("name", "expected"), [("helpful smoothing", MAX_SMOOTHING), ("harmful smoothing", 0)]
)
def test_tuning_selects_smoothing_only_if_it_helps(tuned_weights, name, expected):
    assert tuned_weights[name].smoothing == expected


def test_tuning_downweights_independent_columns(tuned_weights):
    correlated_weight = tuned_weights["harmful smoothing"].attribute_weight
    assert tuned_weights["independent columns"].attribute_weight < correlated_weight / 3


@pytest.mark.parametrize(("dropped_count", "tolerance"), [(0, 1e-9), (1, 0.15)])
def test_canonical_rotation_is_invariant_to_component_order_and_signs(dropped_count, tolerance):
    loadings = np.linalg.qr(np.random.default_rng(0).standard_normal((60, 6)))[0]
    permuted, keys = loadings[:, ::-1] * [1, -1, -1, 1, 1, -1], np.arange(60) * 7
    rotation = compute_canonical_rotation(permuted[dropped_count:], keys[dropped_count:])
    expected = loadings @ compute_canonical_rotation(loadings, keys)
    np.testing.assert_allclose(permuted @ rotation, expected, atol=tolerance)
