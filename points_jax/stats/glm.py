"""Small penalized generalized linear models, by Newton's method on the host.

scikit-learn's would add a second of imports to every first call.
"""

from typing import Literal, NamedTuple

import numpy as np

_MAX_NEWTON_STEPS = 30


class Coefficients(NamedTuple):
    slopes: np.ndarray
    intercept: float


def fit_glm(
    features: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    family: Literal["binomial", "poisson"],
    penalty: float,
) -> Coefficients:
    """Fits (n,) `targets` on (n, d) `features`, with (n,) sample `weights` and the family's canonical link.

    The L2 `penalty` applies to the slopes of the standardized features. The result is in the original units.
    """
    center, scale = features.mean(0), features.std(0) + 1e-9
    design = np.column_stack([(features - center) / scale, np.ones(len(features))])
    regularizer = np.diag([*[penalty] * features.shape[1], 1e-6])
    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_NEWTON_STEPS):
        exponential = np.exp(np.clip(design @ coefficients, -30, 30))
        mean = exponential / (1 + exponential) if family == "binomial" else exponential
        curvature = weights * (mean * (1 - mean) if family == "binomial" else mean)
        gradient = design.T @ (weights * (targets - mean)) - regularizer @ coefficients
        step = np.linalg.solve(design.T * curvature @ design + regularizer, gradient)
        coefficients += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-6:
            break
    slopes = coefficients[:-1] / scale
    return Coefficients(slopes, coefficients[-1] - center @ slopes)
