"""Writing a result to a path that the user chose, without overwriting their work.

A file is replaced only if it is empty, or is byte for byte the result that was last saved at its path. CSV
has no field for a checksum, so the checksums of all formats are kept in the user's state directory. If a
checksum is lost, the file is protected like an edited one.
"""

import itertools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oneshot.checksums import compute_checksum, compute_file_checksum
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.files import atomic_path, write_bytes_atomically


def check_output_path(path: Path, suffixes: tuple[str, ...]) -> None:
    """Checks that `protect_output_path` would accept `path`. Call it before computing the result.

    Args:
        path: The output file.
        suffixes: The supported suffixes, in lower case and with the leading dot.

    Raises:
        OneshotError: The suffix is unsupported, the directory is missing or read-only, or the file exists
            and must not be replaced.
    """
    if path.suffix.lower() not in suffixes:
        raise OneshotError(f"The output file {path} must end in one of {', '.join(suffixes)}.")
    directory = _follow_link(path).parent
    if not directory.is_dir():
        raise OneshotError(f"There is no directory {directory} to save {path.name} in.")
    if not os.access(directory, os.W_OK):
        raise OneshotError(f"Cannot save {path.name}, because the directory {directory} is not writable.")
    _check_replaceable(path)


@contextmanager
def protect_output_path(path: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yields a temporary path to write a result to, which then replaces `path` atomically.

    Raises:
        OneshotError: `check_output_path` rejects `path`, either before the block or after it. In the
            latter case, the result is saved under the name that the message gives.
    """
    check_output_path(path, suffixes)
    target_path = _follow_link(path)
    with atomic_path(target_path) as temporary_path:
        yield temporary_path
        checksum = compute_file_checksum(temporary_path)
        try:
            _check_replaceable(path)  # The block may run for hours, and the user may edit the file meanwhile.
        except OneshotError:
            result_path = temporary_path.rename(_find_unused_path(target_path, "new"))
            raise OneshotError(
                f"{path} was modified while the result was computed, so it was not replaced. "
                f"The result is saved as {result_path}."
            ) from None
    _save_checksum(path, checksum)


def write_with_backup(path: Path, content: bytes) -> None:
    """Writes a result whose name is fixed, after copying any other content of `path` to a new file.

    Warns:
        OneshotWarning: A backup was written.
    """
    if path.is_file() and (previous_content := path.read_bytes()) != content:
        backup_path = _find_unused_path(path, "backup")
        write_bytes_atomically(backup_path, previous_content)
        message = f"The previous content of {path} differs from the result, and is kept as {backup_path}."
        warnings.warn(message, OneshotWarning, stacklevel=2)
    write_bytes_atomically(path, content)


def _find_unused_path(path: Path, tag: str) -> Path:
    """Returns the first of STEM.TAG-1.SUFFIX, STEM.TAG-2.SUFFIX and so on that does not exist."""
    paths = (path.with_stem(f"{path.stem}.{tag}-{number}") for number in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, paths))


def _follow_link(path: Path) -> Path:
    """Returns the target of a symbolic link, so that the link itself is not replaced."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise OneshotError(f"{path} exists, and is not a regular file. Choose another name.")
    if path.stat().st_size == 0:
        return
    try:
        saved_checksum = _get_checksum_path(path).read_bytes()
    except OSError:
        raise OneshotError(
            f"{path} exists, and is not an earlier result that oneshot saved at this path. "
            "Remove it, or choose another name."
        ) from None
    if compute_file_checksum(path).encode() != saved_checksum:
        raise OneshotError(
            f"{path} has been edited since oneshot saved it, so it is not an earlier result. "
            "Remove it, or choose another name."
        )


def _save_checksum(path: Path, checksum: str) -> None:
    checksum_path = _get_checksum_path(path)
    try:
        checksum_path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes_atomically(checksum_path, checksum.encode())
    except OSError as error:
        warnings.warn(
            f"Saved {path}, but a later command will not replace it, because its checksum cannot be saved in "
            f"{checksum_path.parent}: {error.strerror}. Set XDG_STATE_HOME to a writable directory.",
            OneshotWarning,
            stacklevel=2,
        )


def _get_checksum_path(path: Path) -> Path:
    """Returns the file that holds the checksum of the result that was last saved at `path`."""
    from platformdirs import user_state_path

    path_digest = compute_checksum([os.fsencode(path.resolve())])
    return user_state_path("oneshot", appauthor=False) / "results" / path_digest
