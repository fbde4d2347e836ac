"""The benchmarks that are published as text files. `sources.toml` lists their URLs, hashes and sizes."""

import tomllib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import resources
from pathlib import Path

from oneshot.data.datasets import storage
from oneshot.data.datasets.download import ProgressCallback, download_file, matches_hash
from oneshot.data.datasets.spec import DatasetSpec, LoadOptions
from oneshot.data.graph import HELD_OUT_SPLITS, SPLITS, KnowledgeGraph
from oneshot.data.readers.directory_layout import find_dataset_files, is_dataset_directory
from oneshot.data.readers.options import ReadOptions
from oneshot.errors import OneshotError, OneshotWarning

_TRAIN_FILE = "train.txt"
_FACTS_FILE = "facts.txt"


@dataclass(frozen=True)
class PublishedDatasetSpec(DatasetSpec):
    """A dataset directory that is published at a URL.

    Attributes:
        url: The URL of the directory, pinned to a commit.
        files: The hash of each file: its SHA-256, or "blob:" and its git blob id.
        num_triples: The published number of rows of train, valid and test. Train includes `facts.txt`.
        train: The published file that is saved as `train.txt`. A copy under this name takes precedence.
    """

    url: str
    files: Mapping[str, str]
    num_triples: Mapping[str, int]
    train: str = _TRAIN_FILE

    def find_directory(self, data_dir: Path | None) -> Path | None:
        return storage.find_dataset_directory(self.name, data_dir, self._has_train_file)

    def load_graph(self, options: LoadOptions, directory: Path | None = None) -> KnowledgeGraph:
        from oneshot.data.readers.directory import read_directory

        directory = directory or self.find_directory(options.data_dir)
        if directory is None:
            directory = storage.get_download_directory(options.data_dir) / self.name
            self.download_files(directory, options.progress)
        train_path = self._find_renamed_train_file(directory)
        # Other data under a published name would give metrics that only appear to be comparable.
        files, _ = find_dataset_files(directory, train_path)
        missing_splits = sorted(set(HELD_OUT_SPLITS) - files.keys())
        if missing_splits:
            raise OneshotError(
                f"{directory} has no {' or '.join(missing_splits)} file, so it is an incomplete copy of "
                f"{self.name}. Complete it, or remove it to have the dataset downloaded."
            )

        def check_sizes(sizes: Mapping[str, int]) -> None:
            if mismatch := self._format_mismatch(directory, sizes):
                raise OneshotError(
                    f"{mismatch} Correct the files, or move the directory away to have it downloaded. "
                    f"To use the files as your own data, pass their path: --dataset {directory.absolute()}"
                )

        read_options = replace(options.read, encoding=None)  # The published files are UTF-8.
        return read_directory(
            self.name, directory, read_options, train_path=train_path, check_sizes=check_sizes
        )

    def load_local_copy(self, directory: Path, options: ReadOptions) -> KnowledgeGraph:
        """Reads a directory that has this dataset's name as the user's own data, and warns if it differs."""
        from oneshot.data.readers.directory import read_directory

        def check_sizes(sizes: Mapping[str, int]) -> None:
            if mismatch := self._format_mismatch(directory, sizes):
                message = f"{mismatch} Results are not comparable with those published for {self.name}."
                warnings.warn(message, OneshotWarning, stacklevel=2)

        return read_directory(directory.resolve().name, directory, options, check_sizes=check_sizes)

    def download_files(self, directory: Path, progress: ProgressCallback | None = None) -> None:
        """Downloads the files that `directory` lacks, and verifies those that it has.

        One process downloads while the others wait. `train.txt`, which marks a directory as a dataset, is
        written last.

        Raises:
            OneshotError: A download failed, an existing file differs, or `directory` is not writable.
        """
        with storage.lock_path(directory):
            directory.mkdir(exist_ok=True)
            for file_name in sorted(self.files, key=lambda name: name == self.train):
                path = directory / (_TRAIN_FILE if file_name == self.train else file_name)
                expected_hash = self.files[file_name]
                if not path.exists():
                    download_file(f"{self.url}/{file_name}", path, expected_hash, progress)
                elif not matches_hash(path, expected_hash):
                    raise OneshotError(
                        f"{path} is not the published file. Move it away to download {directory.name}."
                    )

    def _find_renamed_train_file(self, directory: Path) -> Path | None:
        """Returns the training file under its published name, if that is not `train.txt` and it exists."""
        path = directory / self.train
        return path if self.train != _TRAIN_FILE and path.is_file() else None

    def _has_train_file(self, directory: Path) -> bool:
        return is_dataset_directory(directory) or self._find_renamed_train_file(directory) is not None

    def _format_mismatch(self, directory: Path, sizes: Mapping[str, int]) -> str:
        """Describes how the split `sizes` differ from the published ones. Returns "" if they are equal."""
        differences = [
            f"{sizes.get(split, 0):,} {split} triples instead of {self.num_triples[split]:,}"
            for split in SPLITS
            if sizes.get(split, 0) != self.num_triples[split]
        ]
        if not differences:
            return ""
        message = f"{directory} is not the published {self.name}: it has {', '.join(differences)}."
        if sizes["train"] != self.num_triples["train"]:
            train_files = [name for name in (_FACTS_FILE, self.train) if name in self.files]
            message += f" The training triples are in {' and '.join(train_files)} of {self.url}."
        return message


@cache
def load_published_specs() -> tuple[PublishedDatasetSpec, ...]:
    """Returns the datasets of `sources.toml`."""
    text = resources.files("oneshot.data.datasets").joinpath("sources.toml").read_text(encoding="utf-8")
    return tuple(PublishedDatasetSpec(name, **entry) for name, entry in tomllib.loads(text).items())
