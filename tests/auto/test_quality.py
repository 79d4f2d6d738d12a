"""The accuracy of the default method, and the calibration of its report and expected errors."""

import itertools

import numpy as np
import pytest
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.neighbors import KNeighborsRegressor

import points_jax as pj
from tests import cases
from tests.cases import COLUMN_COUNT, DIMENSION_COUNT, NODE_COUNT, compute_r2, mask_rows

EMBEDDINGS, TRUTH, CLUSTERS = cases.make_clustered_data()
KNOWN_MASK = cases.make_alternating_mask()
DISTANT_MASK = CLUSTERS == 0
LARGE_NODE_COUNT = 4000


def compute_best_baseline_r2(embeddings, truth, known_mask):
    regressors = [RidgeCV(np.logspace(-2, 3, 6)), *(KNeighborsRegressor(k) for k in (1, 3, 5, 10, 20))]
    return max(
        compute_r2(
            regressor.fit(embeddings[known_mask], truth[known_mask]).predict(embeddings), truth, known_mask
        )
        for regressor in regressors
    )


@pytest.fixture(scope="module", params=range(3))
def clustered_fit(request):
    embeddings, truth, _ = cases.make_clustered_data(request.param)
    return embeddings, truth, pj.fuse(embeddings, mask_rows(truth, KNOWN_MASK))


def test_imputation_beats_scikit_learn_regressors(clustered_fit):
    embeddings, truth, result = clustered_fit
    assert compute_r2(result.attributes, truth, KNOWN_MASK) > compute_best_baseline_r2(
        embeddings, truth, KNOWN_MASK
    )


def test_reported_r2_matches_test_r2(clustered_fit):
    _, truth, result = clustered_fit
    assert abs(result.report.r2 - compute_r2(result.attributes, truth, KNOWN_MASK)) < 0.06


def test_uniformly_sampled_known_nodes_are_reported_as_representative(clustered_fit):
    assert clustered_fit[2].report.validity == "representative"


def test_predictable_attributes_are_reported_as_well_predicted(clustered_fit):
    assert clustered_fit[2].report.overall.verdict == "well predicted"


@pytest.mark.parametrize("text", ["ridge", "neighbors", "±", "well predicted"])
def test_report_prints_baselines_standard_errors_and_verdict(clustered_fit, text):
    assert text in str(clustered_fit[2].report)


def test_fitting_columns_in_blocks_approximates_one_block(monkeypatch):
    unblocked = pj.fuse(EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK))
    monkeypatch.setattr("points_jax.auto.base_learners.base._COLUMN_BLOCK_SIZE", COLUMN_COUNT // 2)
    blocked = pj.fuse(EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK))
    for name in ("attributes", "held_out"):
        assert np.abs(getattr(blocked, name) - getattr(unblocked, name)).mean() < 0.02 * TRUTH.std()


@pytest.mark.parametrize("frequency", [1, 4])
def test_coordinates_are_not_normalized(frequency):
    coordinates = np.random.default_rng(0).uniform(-2, 2, (NODE_COUNT, 2))
    truth = np.sin(frequency * np.linalg.norm(coordinates, axis=1, keepdims=True) + np.arange(COLUMN_COUNT))
    result = pj.fuse(np.pad(coordinates, [(0, 0), (0, DIMENSION_COUNT - 2)]), mask_rows(truth, KNOWN_MASK))
    assert compute_r2(result.attributes, truth, KNOWN_MASK) >= compute_best_baseline_r2(
        coordinates, truth, KNOWN_MASK
    )


def test_noisy_norms_are_normalized():
    centered = EMBEDDINGS - EMBEDDINGS.mean(0)
    rescaled = centered * np.random.default_rng(0).lognormal(0, 0.8, (NODE_COUNT, 1))
    assert (
        compute_r2(pj.fuse(rescaled, mask_rows(TRUTH, KNOWN_MASK)).attributes, TRUTH, KNOWN_MASK)
        > compute_best_baseline_r2(rescaled, TRUTH, KNOWN_MASK) + 0.03
    )


@pytest.fixture(
    scope="module", params=itertools.product(range(4), [(NODE_COUNT, 20), (LARGE_NODE_COUNT, 2000)]), ids=str
)
def noise_fit(request):
    seed, (node_count, known_count) = request.param
    truth = np.random.default_rng(seed + 9).standard_normal((node_count, COLUMN_COUNT))
    known_mask = np.arange(node_count) < known_count
    return (
        truth,
        known_mask,
        pj.fuse(cases.make_clustered_data(seed, node_count)[0], mask_rows(truth, known_mask)),
    )


def test_noise_is_imputed_near_the_mean(noise_fit):
    truth, known_mask, result = noise_fit
    assert compute_r2(result.attributes, truth, known_mask) > (-0.05 if known_mask.sum() == 20 else -0.005)


def test_noise_is_reported_as_unpredictable(noise_fit):
    assert noise_fit[2].report.overall.verdict == "no better than the average"


@pytest.fixture(scope="module")
def mixed_units_fit():
    truth = TRUTH * [1e-4, 1, 1, 1]
    truth[:, 2], truth[:, 3] = np.random.default_rng(0).normal(0, 1e5, NODE_COUNT), 7
    return truth, pj.fuse(EMBEDDINGS, mask_rows(truth, KNOWN_MASK))


def test_column_verdicts_do_not_depend_on_units(mixed_units_fit):
    verdicts = [column.verdict for column in mixed_units_fit[1].report.columns]
    assert verdicts == ["well predicted", "well predicted", "no better than the average", "constant"]


def test_column_with_a_small_scale_is_imputed_accurately(mixed_units_fit):
    truth, result = mixed_units_fit
    assert compute_r2(result.attributes[:, :1], truth[:, :1], KNOWN_MASK) > 0.5


@pytest.fixture(scope="module", params=["auto", "light"])
def validated_fit(request):
    return request.param, pj.fuse(
        EMBEDDINGS, mask_rows(TRUTH, KNOWN_MASK), method=request.param, validate=True
    )


def test_held_out_prediction_does_not_depend_on_the_rows_own_value(validated_fit):
    method, before = validated_fit
    attributes = mask_rows(TRUTH, KNOWN_MASK)
    attributes[10] += 2
    after = pj.fuse(EMBEDDINGS, attributes, method=method, validate=True)
    change = np.abs(after.held_out - before.held_out).max(1)
    assert change[10] < 0.05  # only through shared hyperparameters, such as the penalty
    assert change[KNOWN_MASK].max() > 0.2


def test_held_out_prediction_of_an_unknown_row_is_its_imputation(validated_fit):
    _, result = validated_fit
    np.testing.assert_array_equal(result.held_out[~KNOWN_MASK], result.attributes[~KNOWN_MASK])


def test_reported_r2_is_that_of_the_held_out_predictions(validated_fit):
    _, result = validated_fit
    assert compute_r2(result.held_out, TRUTH, ~KNOWN_MASK) == pytest.approx(result.report.r2, abs=0.01)


def test_values_missing_not_at_random_are_reported_as_unvalidated():
    embeddings, truth, _ = cases.make_clustered_data(0, LARGE_NODE_COUNT, noise=1.5)
    report = pj.fuse(embeddings, mask_rows(truth, truth[:, 0] > np.median(truth[:, 0]))).report
    assert report.shift_auc > 0.6
    assert report.validity != "representative"
    assert report.columns[0].verdict == "cannot be validated"


def test_mild_covariate_shift_is_reweighted():
    embeddings, truth, _ = cases.make_clustered_data(0, LARGE_NODE_COUNT)
    rng = np.random.default_rng(0)
    is_sparse = embeddings[:, -1] > np.median(embeddings[:, -1])
    truth += is_sparse[:, None] * rng.normal(0, 1.5, truth.shape)  # noisier where few nodes are known
    known_mask = rng.random(LARGE_NODE_COUNT) < np.where(is_sparse, 0.3, 0.7)
    result = pj.fuse(embeddings, mask_rows(truth, known_mask))
    score = compute_r2(result.attributes, truth, known_mask)
    unweighted = compute_r2(result.held_out, truth, ~known_mask)
    assert result.report.validity == "reweighted"
    assert abs(result.report.r2 - score) < 0.5 * abs(unweighted - score)


@pytest.fixture(scope="module")
def heteroscedastic_fit():
    """The result, and the mean expected and actual errors in each quintile of the expected error."""
    embeddings, truth, clusters = cases.make_clustered_data(0, LARGE_NODE_COUNT)
    truth += (clusters / 8)[:, None] * np.random.default_rng(0).standard_normal(truth.shape)
    known_mask = cases.make_alternating_mask(LARGE_NODE_COUNT)
    result = pj.fuse(embeddings, mask_rows(10 * truth, known_mask))
    expected = result.expected_error[~known_mask]
    actual = np.square(result.attributes - 10 * truth).sum(1)[~known_mask]
    quintiles = np.array_split(expected.argsort(), 5)
    return result, [expected[rows].mean() for rows in quintiles], [actual[rows].mean() for rows in quintiles]


def test_expected_error_is_calibrated(heteroscedastic_fit):
    _, expected, actual = heteroscedastic_fit
    np.testing.assert_allclose(expected, actual, rtol=0.2)


def test_expected_error_ranks_nodes_by_actual_error(heteroscedastic_fit):
    _, _, actual = heteroscedastic_fit
    assert actual[-1] > 3 * actual[0]


def test_expected_error_of_known_rows_is_zero(heteroscedastic_fit):
    np.testing.assert_array_equal(
        heteroscedastic_fit[0].expected_error[cases.make_alternating_mask(LARGE_NODE_COUNT)], 0
    )


@pytest.fixture(scope="module")
def distant_cluster_result():
    return pj.fuse(EMBEDDINGS + 12 * DISTANT_MASK[:, None], mask_rows(TRUTH + 50, KNOWN_MASK & ~DISTANT_MASK))


def test_out_of_domain_estimates_are_bounded(distant_cluster_result):
    deviations = np.abs(distant_cluster_result.attributes[DISTANT_MASK] - 50)
    np.testing.assert_array_less(deviations, 2 * np.abs(TRUTH).max())


def test_out_of_domain_nodes_have_higher_expected_error(distant_cluster_result):
    errors = distant_cluster_result.expected_error
    assert errors[DISTANT_MASK].min() > 2 * np.median(errors[~KNOWN_MASK & ~DISTANT_MASK])


def test_out_of_domain_nodes_have_low_support(distant_cluster_result):
    support = distant_cluster_result.support
    assert support[DISTANT_MASK].max() < 0.1 < np.median(support)


@pytest.mark.parametrize("linear", [False, True])
def test_missing_cells_are_imputed_better_than_by_scikit_learn(linear):
    rng = np.random.default_rng(1)
    truth = (
        TRUTH
        + rng.standard_normal((NODE_COUNT, 1)) * 0.5
        + linear * EMBEDDINGS @ rng.standard_normal((DIMENSION_COUNT, COLUMN_COUNT))
    )
    attributes = np.where(rng.random(truth.shape) < 0.3, np.nan, truth)
    error = np.square(pj.fuse(EMBEDDINGS, attributes).attributes - truth).sum()
    for imputer in (KNNImputer(), IterativeImputer(skip_complete=True, max_iter=30, tol=0.01)):
        baseline = imputer.fit_transform(np.hstack([EMBEDDINGS, attributes]))[:, DIMENSION_COUNT:]
        assert error < np.square(baseline - truth).sum()


@pytest.fixture(scope="module")
def wide_attributes_fit():
    rng = np.random.default_rng(0)
    embeddings = EMBEDDINGS + 1.5 * rng.standard_normal(EMBEDDINGS.shape)
    truth = 0.35 * rng.standard_normal((12, 600))[CLUSTERS] + rng.standard_normal((NODE_COUNT, 600))
    return embeddings, truth, pj.fuse(embeddings, mask_rows(truth, KNOWN_MASK))


def test_wide_attributes_add_256_fused_columns(wide_attributes_fit):
    assert wide_attributes_fit[2].fused.shape == (NODE_COUNT, DIMENSION_COUNT + 256)


def test_imputation_of_wide_attributes_beats_scikit_learn_regressors(wide_attributes_fit):
    embeddings, truth, result = wide_attributes_fit
    assert compute_r2(result.attributes, truth, KNOWN_MASK) > compute_best_baseline_r2(
        embeddings, truth, KNOWN_MASK
    )


def test_fusion_of_wide_attributes_beats_concatenation(wide_attributes_fit):
    embeddings, truth, result = wide_attributes_fit

    def compute_accuracy(rows):
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
        return LogisticRegression(alpha=0.1).fit(rows[:80], CLUSTERS[:80]).score(rows[80:], CLUSTERS[80:])

    baseline = compute_accuracy(np.hstack([embeddings, truth * KNOWN_MASK[:, None]]))
    assert compute_accuracy(result.fused) > baseline + 0.03


@pytest.fixture(scope="module")
def planar_data():
    """Embeddings and attributes of the nodes to fit, followed by 100 new ones."""
    coordinates = np.random.default_rng(0).uniform(-2, 2, (LARGE_NODE_COUNT + 100, 2))
    embeddings = np.pad(coordinates, [(0, 0), (0, DIMENSION_COUNT - 2)])
    return embeddings, np.sin(6 * coordinates @ np.eye(2, COLUMN_COUNT) + 1)


@pytest.fixture(scope="module")
def exact_and_approximate(planar_data):
    embeddings, truth = planar_data
    attributes = mask_rows(truth[:LARGE_NODE_COUNT], cases.make_alternating_mask(LARGE_NODE_COUNT))
    return [
        pj.fuse(embeddings[:LARGE_NODE_COUNT], attributes, config=pj.Config(exact=exact))
        for exact in (True, False)
    ]


def test_only_approximate_search_reports_recall(exact_and_approximate):
    exact, approximate = exact_and_approximate
    assert exact.report.recall is None
    assert approximate.report.recall >= 0.95


def test_approximate_search_preserves_imputation_r2(planar_data, exact_and_approximate):
    truth, known_mask = planar_data[1][:LARGE_NODE_COUNT], cases.make_alternating_mask(LARGE_NODE_COUNT)
    exact_r2, approximate_r2 = (
        compute_r2(result.attributes, truth, known_mask) for result in exact_and_approximate
    )
    assert approximate_r2 > exact_r2 - 0.003


def test_approximate_index_imputes_new_nodes(planar_data, exact_and_approximate):
    embeddings, truth = planar_data
    predicted = exact_and_approximate[1].model.predict(embeddings[LARGE_NODE_COUNT:])
    assert np.square(predicted.attributes - truth[LARGE_NODE_COUNT:]).mean() < 0.02 * truth.var()


def test_approximate_index_fuses_new_nodes_like_the_exact_index(planar_data, exact_and_approximate):
    # Two fits may differ by a rotation, so compare the inner products of new nodes with fitted ones.
    expected, actual = (
        result.model.predict(planar_data[0][LARGE_NODE_COUNT:]).fused @ result.fused.T
        for result in exact_and_approximate
    )
    assert np.square(actual - expected).mean() < 0.01 * expected.var()


@pytest.fixture(scope="module")
def collinear_fit():
    rng = np.random.default_rng(0)
    truth = TRUTH[:, :1] * [1, -2, 3, 0.5] + 0.01 * rng.standard_normal(TRUTH.shape)
    missing_mask = np.arange(COLUMN_COUNT) == rng.integers(COLUMN_COUNT, size=(NODE_COUNT, 1))
    result = pj.fuse(EMBEDDINGS, np.where(missing_mask, np.nan, truth))
    return truth, result, np.square(result.attributes - truth).sum(1).mean()


def test_collinear_columns_are_imputed_almost_exactly(collinear_fit):
    truth, _, mean_error = collinear_fit
    assert mean_error < 0.002 * truth.var()


def test_expected_error_is_calibrated_for_collinear_columns(collinear_fit):
    _, result, mean_error = collinear_fit
    assert 0.5 < result.expected_error.mean() / mean_error < 2
