"""Checks that a submission continues with the test triples and negatives that it began with."""

import json
from pathlib import Path
from typing import Any, cast

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.graph import HELD_OUT_SPLITS
from oneshot.errors import OneshotError
from oneshot.files import wrap_read_errors, write_bytes_atomically
from oneshot.runtime.chunking import split_by_size

VERIFIED_FILE = "verified-negatives.json"
COMPARISON_CHUNK_SIZE = 2**22  # The number of ids that are compared at a time, which bounds the memory.


def check_evaluation_data(directory: Path, graph: KnowledgeGraph, saved_graph: KnowledgeGraph) -> None:
    """Raises an error unless `graph` has the test triples and the negatives of `saved_graph`.

    The negatives have gigabytes. They are not read if both graphs map the same file. Otherwise they are
    compared in full once, and again only after the size or the modification time of a file has changed.

    Args:
        directory: The submission directory, whose lock the caller holds. It records the comparisons.
        graph: The loaded dataset, with memory-mapped negatives.
        saved_graph: The graph that the submission stored, likewise.
    """
    if not np.array_equal(graph.test, saved_graph.test):
        raise _build_mismatch_error(directory, "test triples", graph.name)

    with wrap_read_errors(directory / VERIFIED_FILE) as verified_path:
        verified_pairs = list(json.loads(verified_path.read_bytes())) if verified_path.exists() else []
    for split in HELD_OUT_SPLITS:
        arrays = (graph.negatives[split], saved_graph.negatives[split])
        path, saved_path = (Path(str(cast(np.memmap, array).filename)) for array in arrays)
        signature_pair = [_get_file_signature(path), _get_file_signature(saved_path)]
        if path.samefile(saved_path) or signature_pair in verified_pairs:
            continue
        if not _have_same_values(*arrays):
            raise _build_mismatch_error(directory, f"{split} negatives", graph.name)
        verified_pairs.append(signature_pair)
        write_bytes_atomically(verified_path, json.dumps(verified_pairs, indent=2).encode())


def _get_file_signature(path: Path) -> dict[str, Any]:
    """Returns what identifies a version of a file. The name of a conversion's directory hashes its source."""
    status = path.stat()
    return {"name": f"{path.parent.name}/{path.name}", "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _have_same_values(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    first_ids = first.reshape(-1)
    second_ids = second.reshape(-1)
    chunks = split_by_size(first.size, COMPARISON_CHUNK_SIZE)
    return all(np.array_equal(first_ids[chunk], second_ids[chunk]) for chunk in chunks)


def _build_mismatch_error(directory: Path, description: str, dataset_name: str) -> OneshotError:
    return OneshotError(
        f"The submission in {directory} was created with other {description} than {dataset_name} has now. "
        "Use the original dataset or another --out."
    )
