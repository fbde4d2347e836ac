"""Path arguments, atomic file writes, and errors for corrupt files and a full disk."""

import errno
import glob
import os
import platform
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from safetensors import SafetensorError

from oneshot.errors import OneshotError

PathLike = str | os.PathLike[str]

# What the JSON, NumPy, safetensors and PyTorch readers raise for a missing, truncated or edited file.
_READ_ERRORS = (FileNotFoundError, EOFError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError)
_NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

TEMPORARY_FILE_PATTERN = ".*.part"


def expand_path(path: PathLike) -> Path:
    """Returns `path` with a leading `~` or `~USER` expanded. The name of an unknown user stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, so that no reader ever sees a partial file at `path`.

    The temporary file replaces `path` when the block exits normally, and is deleted if the block raises.
    Temporary files for `path` that a killed process on this machine left are deleted first.

    Raises:
        OSError: The file cannot be written. The error's `filename` is `path`.
    """
    _delete_stale_temporary_files(path)
    temporary_path = _make_temporary_path(path)
    try:
        with wrap_write_errors(path, temporary_path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with suppress(OSError):  # An error here would hide that of the write.
            temporary_path.unlink()


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Creates or replaces the file at `path` with `content`, in one atomic step."""
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


def link_atomically(source: PathLike, path: Path) -> None:
    """Creates or replaces `path` with a hard link to `source`, in one atomic step."""
    # `atomic_path` opens its file for writing, which fails for a link to a read-only source.
    temporary_path = _make_temporary_path(path)
    try:
        os.link(source, temporary_path)
        temporary_path.replace(path)
    finally:
        # If `path` already links to `source`, the rename does nothing and leaves the temporary name.
        temporary_path.unlink(missing_ok=True)


def delete_matching_files(directory: Path, *patterns: str) -> None:
    """Deletes the files in `directory` that match any of the glob `patterns`, where that is permitted."""
    for pattern in patterns:
        for path in directory.glob(pattern):
            with suppress(OSError):
                path.unlink()


@contextmanager
def wrap_write_errors(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Makes an `OSError` name `path` if it reports a lack of space or concerns `temporary_path`."""
    try:
        yield
    except OSError as error:
        is_unnamed = error.filename is None and error.errno in _NO_SPACE_ERRORS
        if error.errno and (is_unnamed or str(error.filename) == str(temporary_path or path)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


@contextmanager
def wrap_read_errors(path: Path, advice: str = "") -> Iterator[Path]:
    """Yields `path`, a file that this package wrote, and reports read errors in the block as its corruption.

    Raises:
        OneshotError: The block raised an error of reading or parsing. The message names `path`, and ends
            with `advice`.
    """
    try:
        yield path
    except OneshotError:
        raise
    except _READ_ERRORS as error:
        if os.strerror(errno.ENOMEM) in str(error):  # PyTorch reports a lack of memory as a RuntimeError.
            raise
        raise OneshotError(f"{path} is missing or damaged: {error}. {advice}".rstrip()) from error


def _make_temporary_path(path: Path) -> Path:
    """Returns a unique hidden path in the directory of `path`, whose name identifies this process."""
    return path.with_name(f"{_get_temporary_prefix(path)}{os.getpid()}-{uuid.uuid4().hex[:8]}.part")


def _get_temporary_prefix(path: Path) -> str:
    """Returns the start of the names of this machine's temporary files for `path`."""
    return f".{path.name}.{zlib.crc32(platform.node().encode()):08x}-"


def _delete_stale_temporary_files(path: Path) -> None:
    """Deletes this machine's temporary files for `path` whose process no longer exists."""
    prefix = _get_temporary_prefix(path)
    with suppress(OSError):  # The directory or a file may belong to another user.
        for temporary_path in path.parent.glob(f"{glob.escape(prefix)}*.part"):
            match = re.match(r"(\d{1,9})-", temporary_path.name.removeprefix(prefix))
            if match and not psutil.pid_exists(int(match[1])):
                temporary_path.unlink()
