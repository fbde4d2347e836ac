"""Writing to standard output and standard error, either of which may be a closed pipe or a full disk."""

import os
import re
import stat
import sys
from typing import Any, TextIO

import typer

# The C0 and C1 controls except for the newline, and Unicode's bidirectional overrides and isolates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class BestEffortStream:
    """A text stream that discards its text after a failed write.

    It wraps standard error, so that a job can still save its checkpoint after its terminal has been closed.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Writes and flushes `text`, and returns its length."""
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _redirect_to_null_device(self._stream)
        return len(text)


def escape_control_characters(text: str) -> str:
    """Replaces the characters that a terminal would interpret with their Python escape sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(text: str) -> None:
    """Prints one message to standard error."""
    typer.echo(escape_control_characters(text), file=sys.stderr, err=True)


def print_result(text: str, end: str = "\n") -> None:
    """Prints `text` unchanged to standard output.

    Raises:
        OSError: The write failed. Its `filename` is "standard output".
    """
    try:
        typer.echo(text + end, nl=False, color=True)
    except OSError as error:
        _redirect_to_null_device(sys.stdout)
        raise OSError(error.errno, error.strerror, "standard output") from error


def is_stdout_regular_file() -> bool:
    """Returns whether standard output is redirected to a file, so that no terminal will interpret it."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except (AttributeError, OSError):  # The stream is closed, or is in memory.
        return False


def _redirect_to_null_device(stream: TextIO) -> None:
    """Prevents the flush at exit from failing again, which would print an error and exit with status 120."""
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, stream.fileno())
    os.close(null_descriptor)
