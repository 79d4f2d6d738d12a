"""Degenerate embeddings give finite results, and do not degrade the estimates of the other nodes."""

import itertools

import numpy as np
import pytest

import points_jax as pj
from points_jax.stats import kernel_ridge, ridge
from tests import cases
from tests.cases import COLUMN_COUNT, DIMENSION_COUNT, NODE_COUNT, compute_r2, mask_rows

EMBEDDINGS, TRUTH, CLUSTERS = cases.make_clustered_data()
KNOWN_MASK = cases.make_alternating_mask()
OUTLIER_MASK = np.arange(NODE_COUNT) >= 440


@pytest.fixture(scope="module")
def baseline():
    return pj.fuse(EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK))


@pytest.fixture(scope="module", params=itertools.product([1e2, 1e5, 1e12], ["known", "unknown"]), ids=str)
def outlier_result(request):
    """A fit in which the `OUTLIER_MASK` nodes form a tight and distant cluster."""
    distance, status = request.param
    embeddings = np.where(OUTLIER_MASK[:, None], EMBEDDINGS / 100 + distance, EMBEDDINGS)
    return pj.fuse(
        embeddings, mask_rows(TRUTH, KNOWN_MASK if status == "known" else KNOWN_MASK & ~OUTLIER_MASK)
    )


def compute_subset_r2(result, mask):
    return compute_r2(result.attributes[mask], TRUTH[mask], KNOWN_MASK[mask])


def test_outlier_cluster_does_not_degrade_inlier_imputation(outlier_result, baseline):
    assert (
        compute_subset_r2(outlier_result, ~OUTLIER_MASK) > compute_subset_r2(baseline, ~OUTLIER_MASK) - 0.04
    )


def test_outlier_cluster_is_imputed_near_the_mean(outlier_result):
    assert compute_subset_r2(outlier_result, OUTLIER_MASK) > -0.3


def test_outlier_cluster_does_not_degrade_inlier_fusion(outlier_result):
    neighbor_indices = pj.nearest_neighbors(outlier_result.fused[~OUTLIER_MASK], 1).indices[:, 0]
    assert np.mean(CLUSTERS[neighbor_indices] == CLUSTERS[~OUTLIER_MASK]) > 0.85


@pytest.mark.parametrize("units", [[1e9], [30], [1e8, 1e3], [1e4] * 5])
def test_dimensions_with_large_units_do_not_dominate(units, baseline):
    result = pj.fuse(
        EMBEDDINGS * np.pad(units, (DIMENSION_COUNT - len(units), 0), constant_values=1),
        mask_rows(TRUTH, KNOWN_MASK),
    )
    assert (
        compute_r2(result.attributes, TRUTH, KNOWN_MASK)
        > compute_r2(baseline.attributes, TRUTH, KNOWN_MASK) - 0.03
    )


def test_rounding_noise_dimensions_are_not_amplified():
    rng = np.random.default_rng(0)
    coordinates = np.hstack(
        [rng.uniform(-2, 2, (NODE_COUNT, 2)), rng.normal(0, 1e-7, (NODE_COUNT, DIMENSION_COUNT - 2))]
    )
    truth = np.sin(3 * coordinates[:, :1] * coordinates[:, 1:2] + np.arange(COLUMN_COUNT))
    assert compute_r2(pj.fuse(coordinates, mask_rows(truth, KNOWN_MASK)).attributes, truth, KNOWN_MASK) > 0.6


@pytest.fixture(scope="module", params=range(40))
def degenerate_fit(request):
    """A fit with a random mix of duplicates, outliers, extreme units and zero rows, and a prediction."""
    seed = request.param
    rng = np.random.default_rng(seed)
    embeddings, truth, _ = cases.make_clustered_data(seed, noise=rng.choice([0.1, 1, 10]))

    def sample_mask(max_fraction):
        return rng.random(NODE_COUNT) < rng.uniform(0, max_fraction) * rng.integers(2)

    embeddings[sample_mask(0.8)] = embeddings[0]
    outlier_mask = sample_mask(0.6)
    embeddings[outlier_mask] = embeddings[outlier_mask] * 10 ** rng.uniform(-6, 1) + 10 ** rng.uniform(
        0, 9
    ) * rng.normal(size=DIMENSION_COUNT)
    embeddings[sample_mask(0.02)] *= 10 ** rng.uniform(1, 15)
    embeddings *= 10 ** (
        rng.uniform(-9, 9, DIMENSION_COUNT) * (rng.random(DIMENSION_COUNT) < rng.choice([0, 0.3, 1]))
    )
    embeddings = (embeddings + rng.integers(2) * 10 ** rng.uniform(0, 8)) * 10 ** rng.uniform(-30, 30)
    embeddings[sample_mask(0.4)] = 0
    truth = (truth + rng.normal(0, 1e3, COLUMN_COUNT)) * 10 ** rng.uniform(-6, 6, COLUMN_COUNT)
    known_mask = rng.random(NODE_COUNT) < rng.choice([0.08, 0.5])
    result = pj.fuse(embeddings, mask_rows(truth, known_mask))
    return truth, known_mask, result, result.model.predict(embeddings[:100] * 10 ** rng.uniform(-3, 6))


def test_degenerate_embeddings_give_finite_outputs(degenerate_fit):
    _, _, *results = degenerate_fit
    for result, name in itertools.product(results, ["fused", "attributes", "held_out", "expected_error"]):
        assert np.isfinite(getattr(result, name)).all(), name


def test_degenerate_embeddings_give_bounded_estimates(degenerate_fit):
    truth, _, *results = degenerate_fit
    for result in results:
        np.testing.assert_array_less(np.abs(result.attributes - truth.mean(0)) / truth.std(0), 10)


def test_degenerate_embeddings_score_near_the_mean_or_better(degenerate_fit):
    truth, known_mask, result, _ = degenerate_fit
    for column in range(COLUMN_COUNT):
        assert compute_r2(result.attributes[:, [column]], truth[:, [column]], known_mask) > -0.25


@pytest.mark.parametrize(("module", "name"), [(kernel_ridge, "fit_nystrom"), (ridge, "fit_ridge")])
def test_numerical_failure_of_a_learner_does_not_degrade_imputation(monkeypatch, baseline, module, name):
    fit = getattr(module, name)
    monkeypatch.setattr(module, name, lambda points, *args, **kwargs: fit(points * np.nan, *args, **kwargs))
    result = pj.fuse(EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK))
    assert (
        compute_r2(result.attributes, TRUTH, KNOWN_MASK)
        > compute_r2(baseline.attributes, TRUTH, KNOWN_MASK) - 0.05
    )
