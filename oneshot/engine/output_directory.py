"""Choosing, locking and checking the output directory of a run, a search or a submission."""

import errno
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from oneshot.engine.config_loader import check_overrides
from oneshot.engine.families import MODEL_FAMILIES
from oneshot.engine.migrations import get_task_defaults
from oneshot.engine.settings import Settings, convert_setting
from oneshot.errors import OneshotError
from oneshot.files import TEMPORARY_FILE_PATTERN, PathLike, expand_path

LOCK_FILE = ".lock"


@contextmanager
def open_output_directory(
    out: PathLike | None,
    graph_name: str,
    overrides: Sequence[Mapping[str, Any]],
    *,
    resume: bool,
    suffix: str = "",
) -> Iterator[Path]:
    """Creates the output directory if necessary, and locks it within the context.

    A directory that this call created is removed again if nothing was written to it.

    Args:
        out: The directory, or None for one of runs/NAME-MODEL, runs/NAME-MODEL-2 and so on.
        graph_name: The NAME of a default directory.
        overrides: The user's settings, which determine the MODEL of a default directory.
        resume: Whether the default is the latest existing directory instead of a new one.
        suffix: Follows MODEL in the name of a default directory.

    Raises:
        OneshotError: Another process holds the lock, the file system has no locks, or the path is a file.
    """
    with ExitStack() as stack:
        if out is not None:
            path = expand_path(out)
        else:
            base_names = [f"{graph_name}-{model}{suffix}" for model in _list_possible_models(overrides)]
            latest_path = _find_latest_directory(base_names) if resume else None
            if latest_path is None:
                check_overrides(*overrides)
            path = latest_path or next(
                path for path in _iter_default_paths(base_names[0]) if _create_directory(path, stack)
            )
        if not _create_directory(path, stack) and not path.is_dir():
            raise OneshotError(f"{path} exists and is not an empty directory. Choose another --out.")
        try:
            stack.enter_context(hold_lock(path / LOCK_FILE))
        except Timeout:
            raise OneshotError(
                f"{path} is locked by another job that is still running. Wait for that job or stop it, or "
                "choose another --out."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise OneshotError(
                f"{path} cannot be locked: {error.strerror}. Choose an --out on a file system with flock."
            ) from error
        yield path


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Locks the file `path` within the context, and then deletes it.

    The operating system releases the lock of a killed process, so the file alone blocks no other job.

    Raises:
        filelock.Timeout: Another process holds the lock.
    """
    with FileLock(path, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file. There, filelock deletes it.
                path.unlink()


def check_directory_unused(path: Path, resumable_content: str | None) -> None:
    """Raises an error unless `path` does not exist or is an empty directory.

    Args:
        path: The output directory. The lock file and the temporary files of a killed process are ignored.
        resumable_content: What the directory holds, such as "a run", if `--resume` could continue it.
    """
    if resumable_content:
        raise OneshotError(
            f"{path} already holds {resumable_content}. Add --resume, or choose another --out."
        )
    if not path.exists():
        return
    if not path.is_dir() or set(path.iterdir()) - {path / LOCK_FILE, *path.glob(TEMPORARY_FILE_PATTERN)}:
        raise OneshotError(f"{path} exists and is not an empty directory. Choose another --out.")


def check_same_task(description: str, task: Mapping[str, Any], saved_task: Mapping[str, Any]) -> None:
    """Raises an error if a search or submission is resumed with other settings or triples.

    Args:
        description: The subject of the error message, such as "The search in runs/demo-gnn-tune".
        task: The requested settings and the fingerprint of the triples.
        saved_task: The stored ones. Keys that `task` lacks are ignored.
    """
    saved_task = get_task_defaults(saved_task) | dict(saved_task)
    differences = [
        f"{name}={saved_task.get(name)!r} (requested {value!r})"
        for name, value in task.items()
        if value != saved_task.get(name)
    ]
    if differences:
        raise OneshotError(
            f"{description} was created with {', '.join(differences)}. Use those values or another --out."
        )


def _list_possible_models(overrides: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the model in `overrides`, or else all models that accept them, with the default one first."""
    for source in reversed(overrides):
        if "model" in source:
            return [convert_setting("model", source["model"])]
    models = []
    for model in dict.fromkeys([Settings.model, *MODEL_FAMILIES]):
        with suppress(OneshotError):
            check_overrides(*overrides, {"model": model})
            models.append(model)
    return models or [Settings.model]


def _iter_default_paths(base_name: str) -> Iterator[Path]:
    """Yields runs/NAME, runs/NAME-2 and so on. Characters that are unsafe in a file name are replaced."""
    safe_name = re.sub(r"[^\w.-]+", "-", base_name)
    yield Path("runs", safe_name)
    for number in itertools.count(2):
        yield Path("runs", f"{safe_name}-{number}")


def _find_latest_directory(base_names: Sequence[str]) -> Path | None:
    """Returns the last default directory of the first name, or else the last modified one of the others."""
    preferred_paths, *other_paths = (
        list(itertools.takewhile(Path.exists, _iter_default_paths(name))) for name in base_names
    )
    if preferred_paths:
        return preferred_paths[-1]
    latest_paths = [paths[-1] for paths in other_paths if paths]
    return max(latest_paths, key=lambda path: path.stat().st_mtime_ns, default=None)


def _create_directory(path: Path, stack: ExitStack) -> bool:
    """Creates `path` unless it exists, and returns whether it did. Only one of several processes does.

    When `stack` is closed, the new directory is removed if it is still empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    stack.callback(_remove_empty_directory, path)
    return True


def _remove_empty_directory(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
