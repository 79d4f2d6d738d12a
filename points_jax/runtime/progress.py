"""Progress reporting through a context variable, so that no function has to pass a callback on."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

type ProgressCallback = Callable[[str, float], None]


@dataclasses.dataclass
class _Tracker:
    """The current stage covers the fractions of the run from `start` to `stop`."""

    callback: ProgressCallback
    stage_name: str = ""
    start: float = 0.0
    stop: float = 0.0
    completed_fraction: float = 0.0


_tracker: contextvars.ContextVar[_Tracker | None] = contextvars.ContextVar("tracker", default=None)


@contextlib.contextmanager
def report_progress(callback: ProgressCallback | None) -> Iterator[None]:
    """Calls `callback(stage_name, completed_fraction)` as the enclosed code advances."""
    token = _tracker.set(_Tracker(callback) if callback else None)
    try:
        yield
        start_stage("done", 1.0)
        advance_stage(1.0)
    finally:
        _tracker.reset(token)


def start_stage(name: str, until: float) -> None:
    """Starts a stage at whose end about the fraction `until` of the run will be complete."""
    if tracker := _tracker.get():
        tracker.stage_name, tracker.start, tracker.stop = name, tracker.stop, max(until, tracker.stop)
        advance_stage(0.0)


def advance_stage(fraction: float) -> None:
    """Reports that `fraction` of a loop in the current stage is complete. Progress never decreases."""
    if tracker := _tracker.get():
        position = tracker.start + fraction * (tracker.stop - tracker.start)
        tracker.completed_fraction = max(tracker.completed_fraction, position)
        tracker.callback(tracker.stage_name, tracker.completed_fraction)
