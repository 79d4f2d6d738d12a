"""Learners that regress the attributes on a view of the embeddings."""

import numpy as np

from points_jax.auto.base_learners import base
from points_jax.auto.base_learners.base import BaseLearner, LearnerFit, NamedArrays, Prediction, Query
from points_jax.auto.graph import Views
from points_jax.runtime.arrays import Array
from points_jax.stats import kernel_ridge, ridge
from points_jax.stats.kernel_ridge import MAX_CENTER_COUNT, RadialKernel
from points_jax.stats.masked_matrix import MaskedMatrix

_TYPICAL_KERNEL_VALUE = 0.5


class LinearRidge(BaseLearner):
    """Ridge regression on the embeddings, norms included."""

    kind = "ridge"

    def fit(self, sample: base.TrainingSample) -> LearnerFit | None:
        return sample.fitter.fit(_fit_linear, sample.views["embeddings"], sample.distinct_attributes)

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        features = query.views["embeddings"]
        return Prediction(features @ arrays["weights"] + arrays["intercept"][None] - query.mean)


class NystromRidge(BaseLearner):
    """Kernel ridge regression on landmarks. On the smoothed view it is label diffusion, without folds.

    Settings: the `view` to use, and the Gaussian kernel's `sharpness`.
    """

    kind = "kernel_ridge"

    def fit(self, sample: base.TrainingSample) -> LearnerFit | None:
        view = self.settings["view"]
        kernel = {"landmarks": sample.landmarks[view], "decay": _compute_decay(self, sample)}
        points, targets = sample.views[view], sample.distinct_attributes
        fitted = sample.fitter.fit(kernel_ridge.fit_nystrom, points, targets, **kernel)
        return fitted and fitted._replace(arrays=fitted.arrays | kernel)

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        points = query.views[self.settings["view"]]
        features = kernel_ridge.compute_gaussian_kernel(points, arrays["landmarks"], arrays["decay"])
        return Prediction(features @ arrays["weights"] + arrays["intercept"][None] - query.mean)


class ExactKernelRidge(BaseLearner):
    """Kernel ridge regression on up to `MAX_CENTER_COUNT` known rows, for detail that landmarks would blur.

    Settings: the `view` to use; the `kernel`, "gaussian" or "laplace"; its `sharpness`; the L2 `penalty`.
    """

    kind = "exact_kernel_ridge"
    is_costly = True

    def fit(self, sample: base.TrainingSample) -> LearnerFit | None:
        points, fitter = sample.views[self.settings["view"]][:MAX_CENTER_COUNT], sample.fitter
        targets = MaskedMatrix._make(part[:MAX_CENTER_COUNT] for part in sample.attributes)
        decay, penalty = _compute_decay(self, sample), self.settings["penalty"]
        copies = sample.copies
        if copies is not None:
            copies = np.where(copies < MAX_CENTER_COUNT, copies, -1)[:MAX_CENTER_COUNT]
        fitted = kernel_ridge.fit_exact_kernel_ridge(
            points, targets, self._make_kernel(decay), penalty, copies
        )
        if fitted is None:
            return None
        arrays: NamedArrays = {
            "centres": fitter.pad_rows(points, MAX_CENTER_COUNT),
            "weights": fitter.pad_rows(fitted.weights, MAX_CENTER_COUNT),
            "intercept": fitted.intercept,
            "decay": decay,
        }
        return LearnerFit(arrays, fitter.pad_rows(fitted.held_out, MAX_CENTER_COUNT))

    def predict(self, arrays: NamedArrays, query: Query) -> Prediction:
        return Prediction(self.predict_from_views(arrays, query.views) - query.mean)

    def predict_from_views(self, arrays: NamedArrays, views: Views) -> Array:
        """Returns the (n, m) predictions themselves, not their deviations from a mean."""
        features = self._make_kernel(arrays["decay"])(views[self.settings["view"]], arrays["centres"])
        # The weights are large, and sum to the intercept. Centered features keep the rounding error small.
        features -= _TYPICAL_KERNEL_VALUE
        return features @ arrays["weights"] + (1 + _TYPICAL_KERNEL_VALUE) * arrays["intercept"][None]

    def _make_kernel(self, decay: Array) -> RadialKernel:
        return RadialKernel(decay, is_laplace=self.settings["kernel"] == "laplace")


def _fit_linear(design: Array, targets: MaskedMatrix) -> ridge.RidgeFit:
    return ridge.fit_ridge(design, *targets, by_column=True)


def _compute_decay(learner: BaseLearner, sample: base.TrainingSample) -> np.ndarray:
    bandwidth = kernel_ridge.compute_bandwidth(sample.landmarks[learner.settings["view"]])
    return np.asarray(learner.settings["sharpness"] / bandwidth, np.float32)


# The Gaussian kernel suits text and molecules, and the Laplace kernel suits coordinates and networks.
WIDE_KERNEL = ExactKernelRidge("wide_kernel", view="points", kernel="gaussian", sharpness=0.5, penalty=0.003)
LEARNERS = (
    WIDE_KERNEL,
    ExactKernelRidge("rough_kernel", view="points", kernel="laplace", sharpness=1.0, penalty=0.003),
    ExactKernelRidge("smoothed_kernel", view="smoothed", kernel="gaussian", sharpness=1.0, penalty=0.01),
    NystromRidge("kernel_ridge", view="embeddings", sharpness=1.0),
    NystromRidge("smoothed_kernel_ridge", view="smoothed", sharpness=2.0),
    LinearRidge("ridge"),
)
