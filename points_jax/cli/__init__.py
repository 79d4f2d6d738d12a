"""The `points` command. JAX, NumPy and pandas are imported only after the arguments are parsed."""

import contextlib
import signal
import sys
from collections.abc import Iterator, Sequence

from points_jax.cli import options
from points_jax.errors import InputError, use_option_formatter

_INPUT_ERROR_STATUS = 2
_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
      argv: the arguments, without the program name. None reads `sys.argv`.

    Returns:
      The exit status: 0 on success, 2 for invalid input, or 128 plus the number of the terminating signal.
    """
    try:
        request = options.parse_arguments(sys.argv[1:] if argv is None else argv)
        if isinstance(request, str):
            print(request)
            return 0
        with _interrupt_on_termination(), use_option_formatter(options.format_flag):
            from points_jax.cli import commands

            commands.run_request(request)
    except InputError as error:
        return _report_error(str(error))
    except OSError as error:
        filename = f" ({error.filename})" if error.filename else ""
        return _report_error(f"{error.strerror or error}{filename}. Nothing was written.")
    except MemoryError:
        return _report_error("Out of memory. Use fewer columns (--columns, --drop) or a larger machine.")
    except KeyboardInterrupt as interrupt:
        return _report_error("Stopped.", 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT))
    return 0


def _report_error(message: str, status: int = _INPUT_ERROR_STATUS) -> int:
    """Prints `message` to stderr and returns `status`."""
    print(f"points: {message}", file=sys.stderr)
    return status


@contextlib.contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Raises KeyboardInterrupt on SIGTERM and SIGHUP, so that unwinding removes temporary files."""

    def raise_interrupt(signum: int, frame: object) -> None:
        raise KeyboardInterrupt(signum)

    with contextlib.ExitStack() as stack:
        for signum in _TERMINATION_SIGNALS:
            if signal.getsignal(signum) == signal.SIG_DFL:  # an ignored one, as under nohup, stays ignored
                signal.signal(signum, raise_interrupt)
                stack.callback(signal.signal, signum, signal.SIG_DFL)
        yield
