"""The interface of a dataset that can be loaded by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from oneshot.data.datasets.download import ProgressCallback
from oneshot.data.graph import KnowledgeGraph
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load_dataset` that control how a source is found and parsed.

    Attributes:
        data_dir: The directory that is searched for named datasets, or None for the default.
        read: The options for reading tables.
        progress: Receives the progress of downloads and conversions.
    """

    data_dir: Path | None = None
    read: ReadOptions = DEFAULT_READ_OPTIONS
    progress: ProgressCallback | None = None


@dataclass(frozen=True)
class DatasetSpec(ABC):
    """A registered dataset. Each family of datasets is a subclass, listed in `catalog.get_dataset_specs`.

    Attributes:
        name: The canonical name.
        downloadable: Whether the dataset is downloaded if it is not on disk.
    """

    name: str
    downloadable: ClassVar[bool] = True

    def matches_layout(self, directory: Path) -> bool:
        """Returns whether the files in `directory` identify it as this dataset, regardless of its name."""
        return False

    def find_directory(self, data_dir: Path | None) -> Path | None:
        """Returns the directory of this dataset in the data directory, or None if it is not on disk."""
        return None

    @abstractmethod
    def load_graph(self, options: LoadOptions, directory: Path | None = None) -> KnowledgeGraph:
        """Loads the dataset, and downloads it first if necessary.

        Args:
            options: Where to search, and how to parse.
            directory: A directory for which `matches_layout` is true, to use instead of searching.
        """
