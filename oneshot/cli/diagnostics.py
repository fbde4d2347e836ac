"""Errors and warnings as one line each on standard error, and the exit status of a failure."""

import hashlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from oneshot.cli.streams import print_message
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.runtime.memory import format_out_of_memory, is_host_out_of_memory
from oneshot.runtime.signals import SIGNAL_EXIT_STATUS_OFFSET, Terminated

ERROR_STATUS = 1
BROKEN_PIPE_STATUS = SIGNAL_EXIT_STATUS_OFFSET + 13  # SIGPIPE, which `signal` lacks on Windows.

# All failures share one key, since the later failures of a torchrun job are consequences of the first.
_FAILURE_KEY = "failure"


@contextmanager
def exit_on_error(is_training: bool = False) -> Iterator[None]:
    """Converts an expected failure in the block to one message and an exit status.

    A user error, an operating system error or a lack of memory has status 1. A signal has 128 plus its
    number. So does a closed pipe, which has no message because its reader has all that it asked for. Any
    other exception is a bug, and keeps its traceback.

    Args:
        is_training: Whether the block trains a model, which selects the advice on a lack of memory.
    """
    try:
        yield
    except BrokenPipeError:
        sys.exit(BROKEN_PIPE_STATUS)
    except KeyboardInterrupt:
        _exit_after_signal(signal.SIGINT)
    except Terminated as termination:
        _exit_after_signal(signal.Signals(int(termination.code or 0) - SIGNAL_EXIT_STATUS_OFFSET))
    except Exception as error:
        description = _describe_error(error, is_training)
        if description is not None:
            _exit_with_message(f"Error: {description}", ERROR_STATUS)
        if not _claim_message(_FAILURE_KEY):
            sys.exit(ERROR_STATUS)
        raise


@contextmanager
def print_warnings() -> Iterator[None]:
    """Prints each distinct `OneshotWarning` of the block once, without its source location."""
    printed_messages: set[str] = set()
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        text = str(message)
        if not issubclass(category, OneshotWarning):
            show_other_warning(message, category, *args, **kwargs)
        elif text not in printed_messages:
            printed_messages.add(text)
            if _claim_message(text):
                print_message(f"Warning: {text}")

    with warnings.catch_warnings(action="always", category=OneshotWarning):
        warnings.showwarning = show_warning
        yield


def _describe_error(error: Exception, is_training: bool) -> str | None:
    """Returns the message for an expected `error`, or None if it is unexpected."""
    if is_host_out_of_memory(error):
        return format_out_of_memory(is_training)
    if isinstance(error, OSError):
        description = error.strerror or str(error)
        return f"{description}: {error.filename}" if error.filename else description
    return str(error) if isinstance(error, OneshotError) else None


def _exit_after_signal(received_signal: signal.Signals) -> NoReturn:
    _exit_with_message(f"Stopped by {received_signal.name}.", SIGNAL_EXIT_STATUS_OFFSET + received_signal)


def _exit_with_message(message: str, exit_status: int) -> NoReturn:
    if _claim_message(_FAILURE_KEY):
        print_message(message)
    sys.exit(exit_status)


def _claim_message(key: str) -> bool:
    """Returns whether this is the first of a machine's torchrun processes to claim `key`, or has no peers.

    Printing only on rank 0 would lose an error that occurs on another rank, and a collective would hang.
    The processes instead race to create a file in the log directory of torchrun's current attempt.
    """
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # ATTEMPT_DIRECTORY/LOCAL_RANK/error.json
    if not error_file:
        return True
    key_digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    try:
        (Path(error_file).parent.parent / f"oneshot-{key_digest}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
