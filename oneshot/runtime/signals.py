"""Orderly stops after Ctrl-C (SIGINT), SIGTERM and SIGHUP.

Handlers are installed only in the main thread, and only for signals that have their default action. A signal
that is ignored, as SIGHUP is under nohup, or that has a handler of the calling program is left unchanged.
"""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

# Windows has no SIGHUP.
TERMINATION_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
SIGNAL_EXIT_STATUS_OFFSET = 128  # A shell reports this plus the number of the signal that ended a process.


class Terminated(SystemExit):
    """The process received SIGTERM or SIGHUP. If uncaught, it exits with status 143 or 129 respectively."""


def raise_for_signal(signal_number: int, _frame: object = None) -> NoReturn:
    """Raises `KeyboardInterrupt` for SIGINT, and `Terminated` for any other signal."""
    if signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    raise Terminated(SIGNAL_EXIT_STATUS_OFFSET + signal_number)


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise `Terminated`, so that `finally` blocks run as they do after Ctrl-C."""
    with _replace_default_handlers(TERMINATION_SIGNALS, raise_for_signal):
        yield


@contextmanager
def defer_signals() -> Iterator[Callable[[], int]]:
    """Records SIGINT, SIGTERM or SIGHUP instead of raising, so that a step can finish and be saved.

    A further SIGINT raises immediately. A further SIGTERM or SIGHUP does not, because one stop often delivers
    two: from Slurm and from torchrun, or from the terminal and from the shell. If the block ends normally
    after a signal, the exception of that signal is raised then.

    Yields:
        A function that returns the number of the first signal, or 0 if none has been received.
    """
    pending_signal = 0

    def record_signal(signal_number: int, _frame: object) -> None:
        nonlocal pending_signal
        if pending_signal and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        pending_signal = pending_signal or signal_number

    with _replace_default_handlers((signal.SIGINT, *TERMINATION_SIGNALS), record_signal):
        yield lambda: pending_signal
    if pending_signal:
        raise_for_signal(pending_signal)


@contextmanager
def _replace_default_handlers(
    signal_numbers: Iterable[int], handler: Callable[[int, object], None]
) -> Iterator[None]:
    """Installs `handler` within the context for those signals that would otherwise end the program."""
    previous_handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in signal_numbers:
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, raise_for_signal):
                    previous_handlers[number] = signal.signal(number, handler)
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
