"""The directories in which named datasets are stored."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from oneshot.data.readers.directory_layout import is_dataset_directory, list_directory
from oneshot.errors import OneshotError
from oneshot.files import expand_path


def get_cache_directory() -> Path:
    """Returns the directory for datasets in the user's cache."""
    from platformdirs import user_cache_path

    return user_cache_path("oneshot") / "datasets"


def get_data_directory(data_dir: Path | None) -> Path:
    """Returns `data_dir`, or else `$ONESHOT_DATA`, or else the cache directory."""
    configured_directory = data_dir or os.environ.get("ONESHOT_DATA")
    return expand_path(configured_directory) if configured_directory else get_cache_directory()


def iter_search_directories(data_dir: Path | None) -> Iterator[Path]:
    """Yields the data directory, followed by the cache directory if the data directory is read-only."""
    directory = get_data_directory(data_dir)
    yield directory
    nearest_existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not os.access(nearest_existing, os.W_OK):
        yield get_cache_directory()


def get_download_directory(data_dir: Path | None) -> Path:
    """Returns the data directory if it is writable, and else the cache directory."""
    return list(iter_search_directories(data_dir))[-1]


def find_dataset_directory(
    name: str, data_dir: Path | None, has_train_file: Callable[[Path], bool] = is_dataset_directory
) -> Path | None:
    """Returns the dataset directory whose normalized name is that of `name`, preferring an exact match."""
    normalized_name = normalize_dataset_name(name)
    for root in iter_search_directories(data_dir):
        for directory in sorted(list_directory(root), key=lambda path: path.name != name):
            if normalize_dataset_name(directory.name) == normalized_name and has_train_file(directory):
                return directory
    return None


@contextmanager
def lock_path(target: Path) -> Iterator[None]:
    """Waits until no other process writes `target`, and keeps the others waiting during the block.

    Raises:
        OneshotError: Taking the lock, or writing inside the block, failed.
    """
    try:
        with FileLock(target.with_name(f".{target.name}.lock")):
            yield
    except OSError as error:
        raise OneshotError(
            f"Cannot write {target}: {error.strerror}. Choose another directory with --data-dir."
        ) from error


def normalize_dataset_name(name: str) -> str:
    """Returns `name` in lower case and without hyphens and underscores."""
    return re.sub(r"[-_]", "", name).casefold()
