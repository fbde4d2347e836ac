"""The two knowledge graphs of the Open Graph Benchmark (OGB): finding, downloading and converting them."""

import hashlib
import os
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from oneshot.data import serialization
from oneshot.data.datasets import storage
from oneshot.data.datasets.download import ProgressCallback, download_file, matches_hash
from oneshot.data.datasets.spec import DatasetSpec, LoadOptions
from oneshot.data.graph import SPLITS, KnowledgeGraph
from oneshot.data.readers.directory_layout import list_directory
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.formatting import format_memory_shortage
from oneshot.runtime.memory import get_available_memory

BASE_URL = "https://snap.stanford.edu/ogb/data/linkproppred"
CONVERSION_MEMORY_FACTOR = 1.3  # Bytes of memory that a conversion needs per byte of the largest file.
CONVERTED_DIRECTORY_PREFIX = "oneshot-v1"  # Change it if `load_graph` can no longer read older conversions.


@dataclass(frozen=True)
class OGBDatasetSpec(DatasetSpec):
    """An OGB dataset. Its pickles are converted once to the format of `save_graph`, which is then cached.

    Attributes:
        name: The name on OGB's leaderboard.
        archive_stem: The stem of the zip file, which is also the top-level directory inside it.
        split_scheme: The name of the directory under `split/`.
        has_entity_types: Whether entities have types, and ids that are local to their type.
        archive_hash: The SHA-256 of the archive, if one is known. OGB publishes none, so it is not enforced.
    """

    archive_stem: str
    split_scheme: str
    has_entity_types: bool
    archive_hash: str | None = None

    @property
    def directory_name(self) -> str:
        """The name that the `ogb` package gives to the dataset's directory."""
        return self.name.replace("-", "_")

    def matches_layout(self, directory: Path) -> bool:
        # Unlike `Path.is_file`, this function raises no error for any path that a user types.
        return os.path.isfile(self._get_split_path(directory, "train"))  # noqa: PTH113

    def find_directory(self, data_dir: Path | None) -> Path | None:
        """Returns the directory of this dataset in the data directory, even if it is incomplete."""
        for root in storage.iter_search_directories(data_dir):
            if list_directory(root / self.directory_name):
                return root / self.directory_name
            for name in (self.name, self.archive_stem):
                if self.matches_layout(root / name):
                    return root / name
        return None

    def load_graph(self, options: LoadOptions, directory: Path | None = None) -> KnowledgeGraph:
        directory = directory or self.find_directory(options.data_dir)
        if directory is None:
            root = storage.get_download_directory(options.data_dir)
            directory = self._download_archive(root, options.progress)
        converted_directory = self._get_converted_directory(directory)
        if not converted_directory.is_dir():
            self._convert_files(directory, converted_directory, options.progress)
        try:
            return serialization.load_graph(converted_directory)
        except OneshotError as error:
            raise OneshotError(
                f"{error} Remove {converted_directory} to have the dataset converted again."
            ) from error

    def _get_split_path(self, directory: Path, split: str) -> Path:
        return directory / "split" / self.split_scheme / f"{split}.pt"

    def _list_source_files(self, directory: Path) -> list[Path]:
        """Returns the existing files that a conversion reads."""
        paths = [self._get_split_path(directory, split) for split in SPLITS]
        paths += directory.glob("raw/num-node-*")
        paths += directory.glob("mapping/*.gz")
        return [path for path in paths if path.is_file()]

    def _get_converted_directory(self, directory: Path) -> Path:
        """Returns the path of the conversion: inside `directory`, or in the cache if that is read-only."""
        # The name depends on the source files, so that changing one invalidates the conversion.
        file_signatures = sorted(
            (path.name, path.stat().st_size, int(path.stat().st_mtime))
            for path in self._list_source_files(directory)
        )
        digest = hashlib.sha256(repr(file_signatures).encode()).hexdigest()
        name = f"{CONVERTED_DIRECTORY_PREFIX}-{digest[:16]}"
        if (directory / name).is_dir() or os.access(directory, os.W_OK):
            return directory / name
        return storage.get_cache_directory() / "converted" / name

    def _download_archive(self, root: Path, progress: ProgressCallback | None) -> Path:
        """Extracts the archive in `root`, downloading it if absent. Returns the atomically created result."""
        archive_path = root / f"{self.archive_stem}.zip"
        directory = root / self.directory_name
        with _open_staging_directory(directory) as staging_directory:
            if list_directory(directory):  # Another process created it while this one waited for the lock.
                return directory
            needs_download = not archive_path.exists()
            if needs_download:
                download_file(f"{BASE_URL}/{archive_path.name}", archive_path, None, progress)
            _extract_archive(archive_path, staging_directory, progress)
            extracted_directory = staging_directory / self.archive_stem
            if not self.matches_layout(extracted_directory):
                raise OneshotError(
                    f"{archive_path} does not hold {self.name}. Remove it to have the dataset downloaded."
                )
            if self.archive_hash and not matches_hash(archive_path, self.archive_hash):
                warnings.warn(
                    f"{archive_path} does not have the SHA-256 {self.archive_hash}, which a third "
                    "party recorded. If OGB changed the dataset, results may not be comparable.",
                    OneshotWarning,
                    stacklevel=2,
                )
            extracted_directory.replace(directory)
            if needs_download:
                archive_path.unlink()
        return directory

    def _convert_files(
        self, directory: Path, converted_directory: Path, progress: ProgressCallback | None
    ) -> None:
        """Reads OGB's files in `directory`, and creates `converted_directory` atomically."""
        from oneshot.data.datasets.ogb_reader import read_ogb

        self._check_conversion_memory(directory)
        task = f"Converting {self.name}, which takes up to a few minutes, once"
        if progress:
            progress(task, 0, 1)
        with _open_staging_directory(converted_directory) as staging_directory:
            if not converted_directory.is_dir():  # Another process may have held the lock and created it.
                split_paths = {split: self._get_split_path(directory, split) for split in SPLITS}
                graph = read_ogb(self.name, directory, split_paths, self.has_entity_types)
                output_directory = staging_directory / converted_directory.name
                output_directory.mkdir()
                serialization.save_graph(graph, output_directory)
                output_directory.replace(converted_directory)
        if progress:
            progress(task, 1, 1)

    def _check_conversion_memory(self, directory: Path) -> None:
        max_file_size = max((path.stat().st_size for path in self._list_source_files(directory)), default=0)
        required_bytes = CONVERSION_MEMORY_FACTOR * max_file_size
        available_bytes = get_available_memory().num_bytes
        if required_bytes > available_bytes:
            task = f"The one-time conversion of {self.name}"
            raise OneshotError(
                f"{format_memory_shortage(task, required_bytes, available_bytes)} "
                "Close other programs, and run the command again."
            )


OGB_DATASETS = {
    spec.name: spec
    for spec in (
        OGBDatasetSpec("ogbl-wikikg2", archive_stem="wikikg-v2", split_scheme="time", has_entity_types=False),
        OGBDatasetSpec(
            "ogbl-biokg",
            archive_stem="biokg",
            split_scheme="random",
            has_entity_types=True,
            archive_hash="f20b9c4459b8ed95a0340e79bcc814dd401af46b60134ff0ca3edb93a14c488e",
        ),
    )
}


@contextmanager
def _open_staging_directory(target: Path) -> Iterator[Path]:
    """Locks `target` and yields a temporary directory next to it. Those of killed processes are deleted."""
    prefix = f".{target.name}."
    with storage.lock_path(target):
        for stale_directory in target.parent.glob(f"{prefix}*.part"):
            shutil.rmtree(stale_directory)
        with tempfile.TemporaryDirectory(".part", prefix, target.parent) as staging_directory:
            yield Path(staging_directory)


def _extract_archive(path: Path, output_directory: Path, progress: ProgressCallback | None) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            for num_extracted, member in enumerate(members, 1):
                archive.extract(member, output_directory)
                if progress:
                    progress(f"Unpacking {path.name}", num_extracted, len(members))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise OneshotError(
            f"{path} is a damaged or partial download ({error}). Remove it to have it downloaded again."
        ) from error
