"""The registry of named datasets."""

import os
from dataclasses import dataclass
from pathlib import Path

from oneshot.data.datasets.demo import DEMO_DATASET
from oneshot.data.datasets.ogb import OGB_DATASETS
from oneshot.data.datasets.published import PublishedDatasetSpec, load_published_specs
from oneshot.data.datasets.spec import DatasetSpec
from oneshot.data.datasets.storage import get_data_directory, normalize_dataset_name
from oneshot.data.graph import KnowledgeGraph
from oneshot.data.readers.directory_layout import is_dataset_directory, is_local_source, list_directory
from oneshot.data.readers.options import ReadOptions
from oneshot.files import expand_path


@dataclass(frozen=True)
class DatasetStatus:
    """A dataset that can be loaded by name.

    Attributes:
        name: The canonical name.
        path: The directory, or None if the dataset is not on disk. `demo` is generated, and never on disk.
        downloadable: Whether the dataset is downloaded if it is not on disk.
    """

    name: str
    path: Path | None
    downloadable: bool


def get_dataset_specs() -> list[DatasetSpec]:
    """Returns all registered datasets, in the order in which they are listed."""
    return [DEMO_DATASET, *load_published_specs(), *OGB_DATASETS.values()]


def find_dataset_spec(name: str) -> DatasetSpec | None:
    """Returns the registered dataset called `name`, ignoring letter case, hyphens and underscores."""
    normalized_name = normalize_dataset_name(name)
    for spec in get_dataset_specs():
        if normalize_dataset_name(spec.name) == normalized_name:
            return spec
    return None


def resolve_dataset_spec(source: object) -> DatasetSpec | None:
    """Returns the registered dataset that `source` refers to, by the rules of `known_name`."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return None
    for spec in get_dataset_specs():
        if spec.matches_layout(expand_path(source)):
            return spec
    named_spec = find_dataset_spec(os.fspath(source))
    if named_spec is None or is_local_source(expand_path(source)):
        return None
    return named_spec


def known_name(source: object) -> str | None:
    """Returns the canonical name of the registered dataset that `source` refers to, or else None.

    Letter case, hyphens and underscores are ignored. A file or dataset directory of that name in the working
    directory has priority, as it would for any other command, so it gives None. A directory in OGB's layout
    is that OGB dataset, regardless of its path.

    Args:
        source: Any value that `load_dataset` accepts.

    Example:
        >>> known_name("fb15k_237")
        'FB15k-237'
    """
    spec = resolve_dataset_spec(source)
    return None if spec is None else spec.name


def load_directory(directory: Path, options: ReadOptions) -> KnowledgeGraph:
    """Reads a dataset directory by its path. Warns if it has a published dataset's name and other sizes."""
    from oneshot.data.readers.directory import read_directory

    name = directory.resolve().name
    spec = find_dataset_spec(name)
    if isinstance(spec, PublishedDatasetSpec):
        return spec.load_local_copy(directory, options)
    return read_directory(name, directory, options)


def list_datasets(data_dir: Path | None = None) -> list[DatasetStatus]:
    """Lists the registered datasets, followed by the other dataset directories in the data directory.

    Args:
        data_dir: The data directory. Defaults to `$ONESHOT_DATA`, or else to the user's cache directory.
    """
    statuses = [
        DatasetStatus(spec.name, spec.find_directory(data_dir), spec.downloadable)
        for spec in get_dataset_specs()
    ]
    for directory in list_unregistered_directories(data_dir):
        statuses.append(DatasetStatus(directory.name, directory, downloadable=False))
    return statuses


def list_unregistered_directories(data_dir: Path | None) -> list[Path]:
    """Returns the readable dataset directories in the data directory whose names are not registered."""
    return [
        path
        for path in list_directory(get_data_directory(data_dir))
        if os.access(path, os.R_OK) and find_dataset_spec(path.name) is None and is_dataset_directory(path)
    ]
