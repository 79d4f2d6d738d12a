"""Exceptions for input that the user can correct, and the spelling of options in their messages."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

type OptionFormatter = Callable[[str, object], str]


class InputError(ValueError):
    """The input cannot be used as it is."""


class TooLargeError(InputError):
    """The job exceeds this machine's memory, or the time limit."""


class DivergedError(InputError):
    """The chosen optimizer made the objective grow without bound."""


def _format_keyword(parameter: str, value: object) -> str:
    return f"`{parameter}`" if value is None else f"`{parameter}={value!r}`"


_option_formatter: contextvars.ContextVar[OptionFormatter] = contextvars.ContextVar(
    "option_formatter", default=_format_keyword
)


def format_option(parameter: str, value: object = None) -> str:
    """Spells an option as the current interface's user would type it.

    Args:
      parameter: the name of a keyword argument of `fuse_tables`, or of the result's attribute for an output.
      value: an example value, or None to name only the option.

    >>> format_option("kinds", {"age": "count"})
    "`kinds={'age': 'count'}`"
    """
    return _option_formatter.get()(parameter, value)


@contextlib.contextmanager
def use_option_formatter(formatter: OptionFormatter) -> Iterator[None]:
    """Makes `format_option` call `formatter` in this context. The command uses it to name its flags."""
    token = _option_formatter.set(formatter)
    try:
        yield
    finally:
        _option_formatter.reset(token)
