"""Closed-form leave-one-out predictions match explicit refits in float64."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from points_jax.stats import discriminant, kernel_ridge
from points_jax.stats.kernel_ridge import RadialKernel
from points_jax.stats.masked_matrix import MaskedMatrix

ROW_COUNT, PENALTY = 60, 0.05


def predict_by_refitting(points, values, observed_mask, is_laplace):
    """Predicts each cell from the other observed cells of its column."""
    distances = 0.1 * cdist(points, points, "sqeuclidean")
    gram, predictions = 1 + np.exp(-(np.sqrt(distances) if is_laplace else distances)), np.zeros(values.shape)
    for row, column in np.ndindex(values.shape):
        others = np.flatnonzero(observed_mask[:, column] & (np.arange(len(points)) != row))
        system = gram[np.ix_(others, others)] + PENALTY * np.eye(len(others))
        predictions[row, column] = gram[row, others] @ np.linalg.solve(system, values[others, column])
    return predictions


@pytest.mark.parametrize("is_laplace", [False, True])
@pytest.mark.parametrize("width", [3, 12])
def test_kernel_ridge_held_out_predictions_match_refits_with_missing_values(width, is_laplace):
    rng = np.random.default_rng(width)
    points, observed_mask = (
        rng.standard_normal((ROW_COUNT, width), np.float32),
        rng.random((ROW_COUNT, 3)) < [1, 0.7, 0.4],
    )
    values = np.float32(observed_mask * (np.sin(points[:, :3]) + rng.normal(0, 0.3, observed_mask.shape)))
    fit = kernel_ridge.fit_exact_kernel_ridge(
        points, MaskedMatrix(values, observed_mask), RadialKernel(np.float32(0.1), is_laplace), PENALTY
    )
    np.testing.assert_allclose(
        fit.held_out, predict_by_refitting(points, values, observed_mask, is_laplace), atol=0.02
    )


def test_kernel_ridge_holds_out_each_row_with_its_copies():
    rng = np.random.default_rng(0)
    points, observed_mask = (
        rng.standard_normal((ROW_COUNT, 3), np.float32),
        rng.random((ROW_COUNT, 2)) < [1, 0.7],
    )
    points[1:4] = points[0]
    values = np.float32(observed_mask * rng.normal(size=observed_mask.shape))
    copies = np.full((ROW_COUNT, 4), -1)
    copies[0], copies[9] = [1, 2, 3, -1], [-1, 20, -1, 5]
    kernel = RadialKernel(np.float32(0.1), False)
    fit = kernel_ridge.fit_exact_kernel_ridge(
        points, MaskedMatrix(values, observed_mask), kernel, PENALTY, copies
    )
    for row in (0, 9, 30):
        remaining_mask = observed_mask & ~np.isin(np.arange(ROW_COUNT), copies[row])[:, None]
        expected = predict_by_refitting(points, values, remaining_mask, False)[row]
        np.testing.assert_allclose(
            fit.held_out[row][observed_mask[row]], expected[observed_mask[row]], atol=0.02
        )


def compute_means_and_scatter(points, classes):
    means = np.array([points[classes == label].mean(0, np.float64) for label in range(12)])
    return means, (points - means[classes]).T @ (points - means[classes])


@pytest.fixture(scope="module")
def discriminant_fit():
    """Points, their classes, the fit, and the matrix that it added to the scatter."""
    rng = np.random.default_rng(0)
    classes = np.arange(ROW_COUNT, dtype=np.int32) % 12
    points = np.float32(
        rng.standard_normal((12, 9))[classes] + rng.normal(0, np.arange(1, 10) / 4, (ROW_COUNT, 9))
    )
    fit = discriminant.fit_discriminant(
        points, classes, np.bincount(classes).astype(np.float32), shrinkage=1.0
    )
    scatter = compute_means_and_scatter(points, classes)[1]
    return points, classes, fit, np.linalg.inv(np.float64(fit.whitener @ fit.whitener.T)) - scatter


def test_discriminant_regularizer_is_spherical(discriminant_fit):
    *_, regularizer = discriminant_fit
    np.testing.assert_allclose(regularizer, regularizer[0, 0] * np.eye(9), atol=1e-3)


def test_discriminant_cosines_match_refits_without_the_row(discriminant_fit):
    points, classes, fit, regularizer = discriminant_fit
    cosines = fit.compute_cosines(points, classes, np.bincount(classes).astype(np.float32))
    for row in range(ROW_COUNT):
        means, scatter = compute_means_and_scatter(np.delete(points, row, 0), np.delete(classes, row))
        whitener = np.linalg.cholesky(np.linalg.inv(scatter + regularizer))
        expected = 1 - cdist(points[[row]] @ whitener, means @ whitener, "cosine")[0]
        np.testing.assert_allclose(cosines[row], expected, atol=1e-4)
