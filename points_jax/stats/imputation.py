"""Corrects the estimates of a row's missing values by its observed ones, through a factor analysis.

The model of the residuals is x = Lz + ε, with z ~ N(0, I) and ε ~ N(0, diag(noise)). It is fitted by
expectation-maximization, since scikit-learn's factor analysis takes no missing values.
"""

from typing import Annotated, NamedTuple

import numpy as np

from points_jax.runtime.arrays import Array, get_namespace
from points_jax.runtime.backend import Backend
from points_jax.serialization.records import StoredAs
from points_jax.stats import pca
from points_jax.stats.masked_matrix import MaskedMatrix
from points_jax.stats.solvers import solve_batched

SAMPLE_SIZE = 3072
MAX_FACTOR_COUNT = 48
_EM_ITERATION_COUNT = 12
_HOLDOUT_PERIOD = 5  # one row in so many is held out
_DEPENDENT_ERROR_RATIO = 0.5  # columns are nearly dependent if observed values leave less of the error


class Factors(NamedTuple):
    """L as (m, factors) `loadings`, and the (m,) variances of the `noise`."""

    loadings: Annotated[Array, StoredAs("loadings")]
    noise: Annotated[Array, StoredAs("noise")]

    @property
    def outer_products(self) -> Array:
        """Each column's loadings times themselves, flattened to (m, factors²)."""
        return (self.loadings[:, :, None] * self.loadings[:, None]).reshape(len(self.noise), -1)


class Imputer(NamedTuple):
    """A model of what the estimates leave unexplained.

    Attributes:
      shrinkage: (m,), scales each column's correction.
      encoder, decoder: if that helps, estimates · encoder · decoderᵀ replaces them in a partly observed row.
    """

    factors: Annotated[Factors, StoredAs()]
    shrinkage: Annotated[Array, StoredAs("shrinkage")]
    encoder: Annotated[Array | None, StoredAs("encoder", flag="denoises")] = None
    decoder: Annotated[Array | None, StoredAs("decoder", flag="denoises")] = None


class Imputed(NamedTuple):
    """(n, m) completed rows, and the remaining fraction of each squared error, shaped like the mask."""

    values: Array
    residual_variance_ratio: Array


def impute_missing(estimates: Array, attributes: MaskedMatrix, imputer: Imputer | None) -> Imputed:
    """Imputes a block's missing entries from its (n, m) `estimates`. Whole rows need no `imputer`."""
    xp, (values, mask) = get_namespace(estimates), attributes
    if imputer is None or mask.shape[1] == 1:
        return Imputed(xp.where(mask, values, estimates), (~mask).astype(np.float32))
    if imputer.encoder is not None and imputer.decoder is not None:
        denoised = estimates @ imputer.encoder @ imputer.decoder.T
        estimates = xp.where(mask.any(1, keepdims=True), denoised, estimates)
    (loadings, noise), shrinkage = imputer.factors, imputer.shrinkage[None]
    outer_products = imputer.factors.outer_products
    precisions = xp.where(mask, 1 / noise[None], 0)
    prior = xp.eye(loadings.shape[1], dtype=loadings.dtype)[None]
    system = prior + (precisions @ outer_products).reshape(-1, *prior.shape[1:])
    evidence = ((precisions * (values - estimates)) @ loadings)[:, :, None]
    solution = solve_batched(system, xp.concatenate([evidence, xp.broadcast_to(prior, system.shape)], axis=2))
    scores, covariance = solution[:, :, 0], solution[:, :, 1:]
    variances = xp.square(loadings).sum(1) + noise
    explained = (prior - covariance).reshape(len(values), -1) @ outer_products.T / variances[None]
    return Imputed(
        xp.where(mask, values, estimates + shrinkage * (scores @ loadings.T)),
        xp.where(mask, 0, xp.clip(1 - shrinkage * (2 - shrinkage) * explained, 1e-6, 1)),
    )


def impute_all_rows(
    backend: Backend, estimates: Array, attributes: MaskedMatrix, imputer: Imputer
) -> Imputed:
    """Runs `impute_missing` on all the rows that the backend holds."""
    if attributes.mask.shape[1] == 1:  # too simple to be worth compiling on the host
        return backend.map_elementwise(_impute_whole_rows, estimates, *attributes)
    block_size = backend.spec.get_block_size(MAX_FACTOR_COUNT**2)
    return backend.map_rows(impute_missing, estimates, attributes, imputer=imputer, block_size=block_size)


def _impute_whole_rows(estimates: Array, values: Array, mask: Array) -> Imputed:
    return impute_missing(estimates, MaskedMatrix(values, mask), None)


class _Candidate(NamedTuple):
    """An imputer, its squared `error` on held-out entries, and the ratio of that to the uncorrected error."""

    imputer: Imputer
    error_ratio: float
    error: float


def fit_imputer(estimates: Array, attributes: MaskedMatrix) -> Imputer:
    """Fits on the first `SAMPLE_SIZE` of some known rows, and their (n, m) held-out `estimates`."""
    estimates, values = np.asarray(estimates[:SAMPLE_SIZE]), attributes.values[:SAMPLE_SIZE]
    mask = np.broadcast_to(attributes.mask[:SAMPLE_SIZE], values.shape)
    plain = _fit_candidate(np.where(mask, values - estimates, 0), mask)
    if plain.error_ratio > _DEPENDENT_ERROR_RATIO:
        return plain.imputer
    # Where columns nearly determine each other, each one's own estimation error hides the dependence.
    # Projecting the estimates onto the factors removes it.
    loadings, noise = plain.imputer.factors
    weighted = loadings / noise[:, None]
    encoder = weighted @ np.linalg.inv(loadings.T @ weighted + np.eye(weighted.shape[1], dtype=np.float32))
    denoised = _fit_candidate(np.where(mask, values - estimates @ encoder @ loadings.T, 0), mask)
    if denoised.error < plain.error:
        return denoised.imputer._replace(encoder=encoder, decoder=loadings)
    return plain.imputer


def _fit_candidate(residuals: np.ndarray, observed_mask: np.ndarray) -> _Candidate:
    """Fits the factors on most rows, and their shrinkage on the rest."""
    column_count = residuals.shape[1]
    factor_count = min(MAX_FACTOR_COUNT, column_count)
    is_test = np.arange(len(residuals)) % _HOLDOUT_PERIOD == _HOLDOUT_PERIOD - 1
    if column_count == 1 or is_test.sum() < 2:
        ones = np.ones(column_count, np.float32)
        factors = Factors(np.zeros((column_count, factor_count), np.float32), ones)
        return _Candidate(Imputer(factors, 0 * ones), 1, 0)
    scale = np.sqrt(np.square(residuals).sum(0) / np.maximum(observed_mask.sum(0), 1)) + 1e-9
    residuals = (residuals / scale).astype(np.float64)
    mask = np.ones((1, column_count)) if observed_mask.all() else observed_mask.astype(np.float64)
    training_mask, test_mask = (mask, mask) if len(mask) == 1 else (mask[~is_test], mask[is_test])
    factors, test_rows = _fit_factors(residuals[~is_test], training_mask, factor_count), residuals[is_test]

    # Each test entry is predicted from the rest of its row.
    scores, covariance = _compute_posterior(test_rows, test_mask, factors)
    leverage = covariance.reshape(len(covariance), -1) @ factors.outer_products.T / factors.noise
    leverage = np.minimum(leverage, 1 - 1e-9)
    predictions = test_mask * (scores @ factors.loadings.T - leverage * test_rows) / (1 - leverage)
    products, squares = (predictions * test_rows).sum(0), np.square(predictions).sum(0)
    pooled_shrinkage = np.clip((products.sum() - 2) / (squares.sum() + 1e-9), 0, 1)
    shrinkage = np.clip((products + 10 * pooled_shrinkage) / (squares + 10), 0, 1)
    before, after = (np.square(test_rows - weight * predictions).sum(0) for weight in (0, shrinkage))
    factors = Factors(np.float32(factors.loadings * scale[:, None]), np.float32(factors.noise * scale**2))
    imputer = Imputer(factors, shrinkage.astype(np.float32))
    return _Candidate(imputer, (after.sum() + 1e-9) / (before.sum() + 1e-9), after @ scale**2)


def _compute_posterior(rows: np.ndarray, mask: np.ndarray, factors: Factors) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and covariance of each row's z. A `mask` of one row applies to all rows."""
    factor_count = factors.loadings.shape[1]
    precision = ((mask / factors.noise) @ factors.outer_products).reshape(-1, factor_count, factor_count)
    covariance = np.linalg.inv(precision + np.eye(factor_count))
    evidence = rows / factors.noise @ factors.loadings
    scores = evidence @ covariance[0] if len(mask) == 1 else (covariance @ evidence[:, :, None])[:, :, 0]
    return scores, covariance


def _fit_factors(rows: np.ndarray, mask: np.ndarray, factor_count: int) -> Factors:
    """Fits columns of unit variance. Automatic relevance determination prunes unneeded factors."""
    row_count, column_count = rows.shape
    counts = np.maximum(mask.sum(0) * row_count / len(mask), 1)
    variances, axes = pca.fit_pca(rows * (row_count / counts), factor_count)
    noise_floor = (row_count / counts).mean() - 0.9  # what missing values add to every component, plus 0.1
    loadings = axes * np.sqrt(np.maximum(variances - noise_floor, 1e-3))
    noise = np.clip(1 - np.square(loadings).sum(1), 0.1, 1)
    for _ in range(_EM_ITERATION_COUNT):
        scores, covariance = _compute_posterior(rows, mask, Factors(loadings, noise))
        if len(mask) == 1:
            moments = (scores.T @ scores + row_count * covariance[0])[None]
        else:
            covariance += scores[:, :, None] * scores[:, None]
            moments = (mask.T @ covariance.reshape(row_count, -1)).reshape(column_count, factor_count, -1)
        prior = np.diag(noise.mean() / (np.square(loadings).mean(0) + 1e-6))
        rhs = rows.T @ scores
        loadings = (np.linalg.inv(moments + prior) @ rhs[:, :, None])[:, :, 0]
        noise = np.maximum((np.square(rows).sum(0) - (loadings * rhs).sum(1) + 1e-2) / counts, 1e-3)
        # Rescaling to the factors' own covariance (parameter expansion) saves many iterations.
        factor_covariance = moments.mean(0) / counts.mean() + 1e-9 * np.eye(factor_count)
        loadings = loadings @ np.linalg.cholesky(factor_covariance)
    return Factors(loadings, noise)
