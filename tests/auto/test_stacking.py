"""The cross-validation of the stacking weights."""

import numpy as np

from points_jax.auto.stacking import StackingSample, combine_out_of_fold, fit_band_weights


def test_bands_do_not_reveal_the_held_out_classes():
    """With 3 rows in each of 100 classes, stacking one learner cannot improve its accuracy."""
    rng = np.random.default_rng(0)
    classes = rng.permutation(300) % 100
    targets = np.eye(100, dtype=np.float32)[classes] - 0.01
    predictions = 0.2 * (targets + rng.normal(0, 0.4, targets.shape).astype(np.float32))
    mask = np.ones((300, 1), bool)
    sample = StackingSample(("learner",), predictions[:, None], targets, mask, np.ones(300), ~mask)
    held_out = combine_out_of_fold(fit_band_weights(sample), sample.predictions)
    assert (held_out.argmax(1) == classes).mean() <= (predictions.argmax(1) == classes).mean() + 0.02
