"""The on-disk form of a graph, which run directories and converted OGB datasets share. It uses no pickle.

graph.json             the vocabulary, the metadata, and the checksums of all three kinds of file
triples.safetensors    the three splits and the entity types, as int32
SPLIT_negatives.npy    the fixed negatives of a held-out split, if the dataset has them
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from oneshot.checksums import (
    CHECKSUM_KEY,
    compute_file_checksum,
    verify_checksum,
    verify_json_checksum,
    write_checksummed_json,
)
from oneshot.data.graph import HELD_OUT_SPLITS, KnowledgeGraph
from oneshot.data.vocabulary import Vocabulary
from oneshot.files import atomic_path, link_atomically, wrap_read_errors, write_bytes_atomically

METADATA_FILE = "graph.json"
TRIPLES_FILE = "triples.safetensors"


def save_graph(graph: KnowledgeGraph, directory: Path, run_id: str | None = None) -> None:
    """Writes `graph` into an existing `directory`. Each file is written atomically, the metadata last.

    Args:
        graph: The graph to save.
        directory: The directory for the files.
        run_id: The id of the run that the files belong to, if any.
    """
    arrays = {"train": graph.train, "valid": graph.valid, "test": graph.test}
    if graph.entity_types is not None:
        arrays["entity_types"] = graph.entity_types
    int32_arrays = {key: array.astype(np.int32, order="C") for key, array in arrays.items()}
    write_bytes_atomically(directory / TRIPLES_FILE, save(int32_arrays))

    for split, negatives in graph.negatives.items():
        _link_or_save_array(negatives, _get_negatives_path(directory, split))

    metadata = {
        "name": graph.name,
        "fixed_relation_order": graph.fixed_relation_order,
        "own_split": graph.own_split,
        "generated_splits": list(graph.generated_splits),
        "notes": list(graph.notes),
        "negatives": list(graph.negatives),
        "vocabulary": {
            "entities": graph.vocabulary.entities,
            "relations": graph.vocabulary.relations,
            **_get_label_fields(graph.vocabulary),
        },
    }
    _write_metadata(metadata, directory, run_id)


def update_labels(vocabulary: Vocabulary, directory: Path, run_id: str | None = None) -> None:
    """Stores the labels of `vocabulary` in the metadata of a verified graph, if they differ."""
    label_fields = _get_label_fields(vocabulary)
    with wrap_read_errors(directory / METADATA_FILE) as path:
        metadata = json.loads(path.read_bytes())
        if all(metadata["vocabulary"].get(key, {}) == labels for key, labels in label_fields.items()):
            return
    metadata["vocabulary"] |= label_fields
    _write_metadata(metadata, directory, run_id)


def list_graph_files(directory: Path) -> list[Path]:
    """Returns the files of a graph that exist in `directory`."""
    paths = [directory / METADATA_FILE, *_list_array_paths(directory, HELD_OUT_SPLITS)]
    return [path for path in paths if path.is_file()]


def load_graph(
    directory: Path, migrate_metadata: Callable[[dict[str, Any]], dict[str, Any]] | None = None
) -> KnowledgeGraph:
    """Reads a graph that `save_graph` wrote. The negatives are memory-mapped.

    Args:
        directory: The directory that contains the files.
        migrate_metadata: Converts the parsed `graph.json` of an earlier format version to the current one.

    Raises:
        OneshotError: A file is missing or corrupt. Files from oneshot 0.1.0 have no checksums to verify.
    """
    with wrap_read_errors(directory / METADATA_FILE) as path:
        text = path.read_bytes()
        metadata = json.loads(text)
        if CHECKSUM_KEY in metadata:
            verify_json_checksum(text, metadata[CHECKSUM_KEY])
        del text
        if migrate_metadata is not None:
            metadata = migrate_metadata(metadata)
        name = metadata["name"]
        vocabulary = Vocabulary(
            entities=metadata["vocabulary"]["entities"],
            relations=metadata["vocabulary"]["relations"],
            labels=metadata["vocabulary"]["labels"],
            relation_labels=metadata["vocabulary"].get("relation_labels", {}),
        )
        fixed_relation_order = metadata["fixed_relation_order"]
        generated_splits = _parse_generated_splits(metadata.get("generated_splits", []))
        notes = tuple(metadata["notes"])
        splits_with_negatives = list(metadata["negatives"])

    with wrap_read_errors(directory / TRIPLES_FILE) as path:
        arrays = {key: array.astype(np.int64) for key, array in load_file(path).items()}
        graph = KnowledgeGraph(
            name=name,
            vocabulary=vocabulary,
            train=arrays["train"],
            valid=arrays["valid"],
            test=arrays["test"],
            fixed_relation_order=fixed_relation_order,
            generated_splits=generated_splits,
            notes=notes,
            entity_types=arrays.get("entity_types"),
        )
        graph.check_ids()

    for split in splits_with_negatives:
        with wrap_read_errors(_get_negatives_path(directory, split)) as path:
            negatives = np.load(path.absolute(), mmap_mode="r")
            num_triples = len(arrays[split])
            if negatives.shape[:2] != (2, num_triples):
                raise ValueError(
                    f"negatives must have shape (2, {num_triples}, num_negatives) to match the {split} "
                    f"split, got {negatives.shape}"
                )
            graph.negatives[split] = negatives

    for file_name, checksum in metadata.get("file_checksums", {}).items():
        with wrap_read_errors(directory / file_name) as path:
            verify_checksum(compute_file_checksum(path), checksum)
    return graph


def _get_label_fields(vocabulary: Vocabulary) -> dict[str, dict[str, str]]:
    return {"labels": vocabulary.labels, "relation_labels": vocabulary.relation_labels}


def _list_array_paths(directory: Path, splits_with_negatives: Iterable[str]) -> list[Path]:
    negatives_paths = [_get_negatives_path(directory, split) for split in splits_with_negatives]
    return [directory / TRIPLES_FILE, *negatives_paths]


def _write_metadata(metadata: dict[str, Any], directory: Path, run_id: str | None) -> None:
    """Writes `metadata` with the checksums of the array files, which must already exist."""
    array_paths = _list_array_paths(directory, metadata["negatives"])
    file_checksums = {path.name: compute_file_checksum(path) for path in array_paths}
    content = metadata | {"run_id": run_id, "file_checksums": file_checksums}
    write_checksummed_json(directory / METADATA_FILE, content)


def _parse_generated_splits(value: Any) -> tuple[str, ...]:
    """Validates the stored `generated_splits`, and returns them in canonical order."""
    if not isinstance(value, list) or any(split not in HELD_OUT_SPLITS for split in value):
        raise ValueError(f"generated_splits must be a subset of {list(HELD_OUT_SPLITS)}, got {value!r}")
    return tuple(split for split in HELD_OUT_SPLITS if split in value)


def _get_negatives_path(directory: Path, split: str) -> Path:
    return directory / f"{split}_negatives.npy"


def _link_or_save_array(array: np.ndarray, path: Path) -> None:
    """Atomically replaces `path` with a hard link to the file of a memory-mapped `array`, or with a copy."""
    # A hard link saves gigabytes and survives the deletion of the original, but cannot span file systems.
    try:
        link_atomically(getattr(array, "filename", None) or "", path)
    except OSError:
        with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
            # `np.save` would report a full disk without its error number.
            array = np.ascontiguousarray(array)
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.data)
