"""The solvers and small models match SciPy and scikit-learn."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from points_jax.stats import glm, pca, solvers


def test_solve_nnls_matches_scipy():
    rng = np.random.default_rng(0)
    designs = rng.standard_normal((50, 30, 9)) + 2 * rng.standard_normal((50, 30, 1))
    targets = designs @ rng.standard_normal(9) + rng.standard_normal((50, 30))
    weights = solvers.solve_nnls(
        designs.swapaxes(1, 2) @ designs, np.einsum("bri,br->bi", designs, targets), np.zeros(50)
    )
    np.testing.assert_allclose(
        weights, [scipy.optimize.nnls(*pair)[0] for pair in zip(designs, targets, strict=True)], atol=1e-3
    )


@pytest.mark.parametrize("xp", [np, jnp])
def test_solve_batched_matches_scipy(xp):
    rng = np.random.default_rng(0)
    roots, rhs = rng.standard_normal((7, 19, 40), np.float32), rng.standard_normal((7, 19), np.float32)
    matrices = roots @ roots.swapaxes(1, 2)
    np.testing.assert_allclose(
        solvers.solve_batched(xp.asarray(matrices), xp.asarray(rhs)),
        [scipy.linalg.solve(np.float64(matrix), row) for matrix, row in zip(matrices, rhs, strict=True)],
        atol=1e-4,
    )


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_fit_glm_matches_scikit_learn(family):
    rng = np.random.default_rng(0)
    features, weights = rng.normal(5, 3, (300, 3)), rng.random(300)
    targets = rng.poisson(np.exp((features - 5) @ [0.2, -0.1, 0]))
    if family == "binomial":
        targets, reference = targets > 0, LogisticRegression(alpha=4, tol=1e-9)
    else:
        reference = PoissonRegressor(alpha=4 / weights.sum(), tol=1e-9)
    slopes, intercept = glm.fit_glm(features, targets, weights, family=family, penalty=4)
    standardized = (features - features.mean(0)) / features.std(0)
    reference.fit(standardized, targets, weights)
    np.testing.assert_allclose(
        features @ slopes + intercept,
        standardized @ reference.coef_.ravel() + reference.intercept_,
        atol=1e-4,
    )


@pytest.mark.parametrize("width", [20, 700])
def test_fit_pca_matches_scikit_learn(width):
    rng = np.random.default_rng(0)
    sample = rng.standard_normal((200, 4)) * [9, 7, 5, 3] @ rng.standard_normal(
        (4, width)
    ) + rng.standard_normal((200, width))
    fit, reference = (
        pca.fit_pca(np.float32(sample - sample.mean(0)), 4),
        PCA(4, svd_solver="full").fit(sample),
    )
    np.testing.assert_allclose(fit.variances, reference.explained_variance_ * 199 / 200, rtol=1e-3)
    np.testing.assert_allclose(fit.axes, reference.components_.T, atol=1e-3)
