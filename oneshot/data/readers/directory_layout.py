"""Identifying the files of a dataset directory by their names. This module does not import pandas."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from oneshot.data.graph import HELD_OUT_SPLITS
from oneshot.data.readers.compression import strip_compression_extension
from oneshot.data.readers.formats import PARQUET, get_file_extensions
from oneshot.errors import OneshotError
from oneshot.formatting import format_names


@dataclass(frozen=True)
class DirectoryLayout:
    """A convention for the file names of a dataset.

    Attributes:
        keys_by_stem: The key of each file, by its name in lower case and without extensions.
        extensions: The allowed extensions. None allows that of any format, and no extension.
        columns: The order of the columns, if the convention defines it.
        id_column: In a layout whose triples are integer ids, the column of the ids in the files that name
            them. The names are in the other one of the first two columns.
    """

    keys_by_stem: dict[str, str]
    extensions: tuple[str, ...] | None = None
    columns: str | None = None
    id_column: int = 0


_STANDARD_KEYS = ("facts", "train", "valid", "test", "entities", "relations")
_LABEL_KEYS = {key: key for key in ("entity_labels", "relation_labels")}
_STANDARD_LAYOUT = DirectoryLayout(
    {key: key for key in _STANDARD_KEYS} | _LABEL_KEYS | dict.fromkeys(("dev", "val", "validation"), "valid")
)
_OPENKE_LAYOUT = DirectoryLayout(
    {f"{split}2id": split for split in ("train", *HELD_OUT_SPLITS)}
    | {"entity2id": "entity_ids", "relation2id": "relation_ids"},
    columns="head,tail,relation",
    id_column=1,
)
_LIBKGE_LAYOUT = DirectoryLayout(
    {key: key for key in ("train", *HELD_OUT_SPLITS, "entity_ids", "relation_ids")},
    extensions=(".del",),
    columns="head,relation,tail",
)
_LAYOUTS = (_STANDARD_LAYOUT, _OPENKE_LAYOUT, _LIBKGE_LAYOUT)  # The first that has a train file is used.

# For each split, matches the lower-case file names that mention it, such as test_triples.txt.
_SPLIT_NAME_PATTERNS = {
    split: re.compile(rf"(?<![a-z])({words})(set|data|triples|edges|facts)?(?![a-z])")
    for split, words in (
        ("train", "train|training"),
        ("valid", "val|valid|validation|dev"),
        ("test", "test|testing"),
    )
}
_NON_DATA_EXTENSIONS = (
    ".py",
    ".sh",
    ".ipynb",
    ".md",
    ".log",
    ".yaml",
    ".yml",
    ".toml",
    ".html",
    ".pdf",
    ".png",
)


def is_dataset_directory(directory: Path) -> bool:
    """Returns whether `directory` is a directory with a train file."""
    return any("train" in _group_files_by_key(directory, layout) for layout in _LAYOUTS)


def is_parquet_directory(directory: Path) -> bool:
    """Returns whether `directory` has only Parquet files, none of which is named after a split.

    As in Arrow and Spark, entries whose names start with a dot or an underscore are ignored.
    """
    paths = [path for path in list_directory(directory) if not path.name.startswith((".", "_"))]
    for path in paths:
        is_partition = "=" in path.name and path.is_dir()
        if is_partition and not any(path.iterdir()):
            continue
        if not (is_parquet_directory(path) if is_partition else _is_parquet_part(path)):
            return False
    return bool(paths)


def is_local_source(path: Path) -> bool:
    """Returns whether `path` is a file, a pipe, or a dataset or Parquet directory. A run directory is not."""
    return is_dataset_directory(path) or is_parquet_directory(path) if path.is_dir() else path.exists()


def find_dataset_files(
    directory: Path, train_path: Path | None = None
) -> tuple[dict[str, Path], DirectoryLayout]:
    """Finds the files of a dataset directory.

    Args:
        directory: The dataset directory.
        train_path: The training file, if it has none of the standard names.

    Returns:
        The paths that exist, and the layout that they follow. The keys are facts, train, valid, test,
        entities, relations, entity_ids, relation_ids, entity_labels and relation_labels.

    Raises:
        OneshotError: There is no train file, two files have the same key, or a split is missing although the
            name of another file mentions it.
    """
    for layout in _LAYOUTS:
        paths_by_key = _group_files_by_key(directory, layout)
        if train_path is not None:
            paths_by_key["train"] = [train_path]
        if "train" in paths_by_key:
            break
    else:
        raise OneshotError(
            f"{directory} has no train.txt, train.csv, train.parquet or the like. "
            "Give the path of the training file itself, and any others with --valid and --test."
        )
    for key, paths in paths_by_key.items():
        if len(paths) > 1:
            file_names = format_names([path.name for path in paths])
            raise OneshotError(f"{directory} has more than one {key} file: {file_names}. Keep one.")
    files = {key: paths[0] for key, paths in paths_by_key.items()}
    _check_overlooked_splits(directory, files, layout)
    return files, layout


def list_directory(directory: Path) -> list[Path]:
    """Returns the sorted entries of `directory`, or an empty list if there is no such directory.

    Raises:
        OneshotError: The directory exists but cannot be read.
    """
    try:
        return sorted(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise OneshotError(f"Cannot read {directory}: {error.strerror}.") from error


def _is_parquet_part(path: Path) -> bool:
    mentions_split = any(pattern.search(path.name.lower()) for pattern in _SPLIT_NAME_PATTERNS.values())
    return path.suffix.lower() in PARQUET.extensions and path.is_file() and not mentions_split


def _group_files_by_key(directory: Path, layout: DirectoryLayout) -> dict[str, list[Path]]:
    """Groups the files that are named STEM[.EXTENSION][.COMPRESSION], in any letter case, by their key."""
    standard_extensions = {"", *get_file_extensions()}
    paths_by_key: dict[str, list[Path]] = {}
    for path in list_directory(directory):
        stem, dot, extension = strip_compression_extension(path.name.lower()).partition(".")
        key = (layout.keys_by_stem | _LABEL_KEYS).get(stem)
        extensions = standard_extensions if key in _LABEL_KEYS else layout.extensions or standard_extensions
        if key and dot + extension in extensions and (not path.is_dir() or is_parquet_directory(path)):
            paths_by_key.setdefault(key, []).append(path)
    return paths_by_key


def _check_overlooked_splits(directory: Path, files: dict[str, Path], layout: DirectoryLayout) -> None:
    """Rejects an unused file that may be a missing split, which would otherwise be generated in its stead."""
    unused_paths = [
        path
        for path in list_directory(directory)
        if path not in files.values()
        and not path.name.startswith(".")
        and path.suffix.lower() not in _NON_DATA_EXTENSIONS
        and (path.is_file() or is_parquet_directory(path))
    ]
    candidates = {
        split: paths
        for split in HELD_OUT_SPLITS
        if split not in files
        and (
            paths := [path for path in unused_paths if _SPLIT_NAME_PATTERNS[split].search(path.name.lower())]
        )
    }
    if not candidates:
        return
    file_names = format_names(sorted({path.name for paths in candidates.values() for path in paths}))
    expected_names = " and ".join(re.sub("(?i)train", split, files["train"].name) for split in candidates)
    message = (
        f"{directory} has no {' or '.join(candidates)} file under a standard name, but it has {file_names}. "
        f"Rename held-out triples to {expected_names}, and move other files out of the directory."
    )
    has_only_splits = layout is _STANDARD_LAYOUT and files.keys() <= {"train", *HELD_OUT_SPLITS}
    if has_only_splits and all(len(paths) == 1 for paths in candidates.values()):
        split_paths = files | {split: paths[0] for split, paths in candidates.items()}
        flags = {"train": "--dataset", "valid": "--valid", "test": "--test"}
        arguments = [
            f"{flag} {shlex.quote(str(split_paths[key]))}"
            for key, flag in flags.items()
            if key in split_paths
        ]
        message += f" To use them as they are, pass {' '.join(arguments)}"
    raise OneshotError(message)
