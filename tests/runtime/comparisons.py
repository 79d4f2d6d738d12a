"""Helpers for tests that compare backends."""

import contextlib

import jax
import numpy as np


@contextlib.contextmanager
def record_compilations():
    """Yields a list that receives the name of each program that is compiled, or read from the disk cache."""
    names = []

    def record_event(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def assert_mostly_close(actual, expected, *, min_fraction=1.0, name=""):
    """At least `min_fraction` of the values agree within 0.002, and the rest within a tenth of the range.

    Rounding can swap two nearly tied neighbors, which replaces one term of a few rows' averages.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.isclose(actual, expected, atol=2e-3).mean() >= min_fraction, name
    if expected.dtype.kind != "i":  # class numbers have no magnitude
        tolerance = max(2e-3, 0.1 * np.ptp(np.float64(expected)))
        np.testing.assert_allclose(np.float64(actual), np.float64(expected), atol=tolerance, err_msg=name)
