"""Reading a directory in OGB's layout into a graph with global entity ids."""

import pickle
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oneshot.data.datasets.ogb_pickle import read_arrays
from oneshot.data.deduplication import compute_row_keys
from oneshot.data.graph import HELD_OUT_SPLITS, KnowledgeGraph
from oneshot.data.vocabulary import Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_count

# What reading a truncated or malformed pickle or gzipped CSV file raises.
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    pickle.UnpicklingError,
    struct.error,
    zlib.error,
)


def read_ogb(
    name: str, directory: Path, split_paths: dict[str, Path], has_entity_types: bool
) -> KnowledgeGraph:
    """Reads an OGB dataset with its fixed negatives.

    Args:
        name: The name of the graph.
        directory: The dataset directory, from which the entity counts and the names are read.
        split_paths: The pickle file of each split.
        has_entity_types: Whether entity ids are local to their type. In the global ids, the types are
            contiguous ranges in alphabetical order.

    Raises:
        OneshotError: A file is missing or corrupt.
    """
    entity_counts = _read_entity_counts(directory, has_entity_types)
    triples = {}
    negatives = {}
    for split in ("test", "valid", "train"):  # The largest files come first, while the most memory is free.
        with _wrap_read_errors(split_paths[split]) as path:
            triples[split], split_negatives = _read_split(
                path, entity_counts, has_entity_types, has_negatives=split in HELD_OUT_SPLITS
            )
        if split_negatives is not None:
            negatives[split] = split_negatives

    notes = []
    is_duplicate = pd.Index(compute_row_keys(triples["train"])).duplicated()
    if is_duplicate.any():
        notes.append(f"Dropped {format_count(int(is_duplicate.sum()), 'duplicate triple')} from train.")
    num_relations = 1 + max(int(split_triples[:, 1].max()) for split_triples in triples.values())
    vocabulary, name_notes = _read_vocabulary(directory, entity_counts, num_relations, has_entity_types)
    return KnowledgeGraph(
        name=name,
        vocabulary=vocabulary,
        train=triples["train"][~is_duplicate],
        valid=triples["valid"],
        test=triples["test"],
        notes=(*notes, *name_notes),
        negatives=negatives,
        entity_types=np.repeat(np.arange(len(entity_counts)), entity_counts) if has_entity_types else None,
    )


def _read_entity_counts(directory: Path, has_entity_types: bool) -> "pd.Series[Any]":
    """Returns the number of entities of each type, sorted by type name. An untyped dataset has one entry."""
    file_name = "num-node-dict.csv.gz" if has_entity_types else "num-node-list.csv.gz"
    with _wrap_read_errors(directory / "raw" / file_name) as path:
        table = pd.read_csv(path, header=0 if has_entity_types else None)
        return table.iloc[0].sort_index().astype(np.int64)


def _read_split(
    path: Path, entity_counts: "pd.Series[Any]", has_entity_types: bool, has_negatives: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the triples [num_triples, 3], and the negatives [2, num_triples, num_negatives] if any."""
    arrays = read_arrays(path)
    relation = arrays["relation"].reshape(-1).astype(np.int64)
    if relation.min() < 0:
        raise ValueError(f"relation ids must be non-negative, got {relation.min()}")
    type_sizes = entity_counts.to_numpy()
    type_offsets = type_sizes.cumsum() - type_sizes

    def pop_global_ids(side: str, key: str) -> np.ndarray:
        """Removes `arrays[key]` to free its memory, and returns it as global ids, [num_triples, -1]."""
        if has_entity_types:
            type_ids = entity_counts.index.get_indexer(pd.Index(arrays[f"{side}_type"]))
        else:
            type_ids = np.zeros_like(relation)
        ids = arrays.pop(key).reshape(len(relation), -1)
        if type_ids.min() < 0 or ids.min() < 0 or np.any(ids.max(axis=1) >= type_sizes[type_ids]):
            raise ValueError(f"{key} ids must be within the entity counts {entity_counts.to_dict()}")
        ids = ids.astype(np.int32)
        ids += type_offsets[type_ids, None].astype(np.int32)
        return ids

    triples = np.column_stack([pop_global_ids("head", "head"), relation, pop_global_ids("tail", "tail")])
    if not has_negatives:
        return triples, None
    return triples, np.stack([pop_global_ids(side, f"{side}_neg") for side in ("tail", "head")])


def _read_vocabulary(
    directory: Path, entity_counts: "pd.Series[Any]", num_relations: int, has_entity_types: bool
) -> tuple[Vocabulary, list[str]]:
    """Returns the names in `mapping/`, and a note for each file in whose absence ids serve as names."""
    notes = []

    def read_names(file_name: str, count: int) -> list[str]:
        names = _read_mapping(directory / "mapping" / file_name, count)
        if names is not None:
            return names
        notes.append(
            f"There is no mapping/{file_name} that names each id once, so numbers serve as those names."
        )
        return list(map(str, range(count)))

    relation_file_name = "relidx2relname.csv.gz" if has_entity_types else "reltype2relid.csv.gz"
    relations = read_names(relation_file_name, num_relations)
    entities = []
    for entity_type, count in entity_counts.items():
        if has_entity_types:
            local_names = read_names(f"{entity_type}_entidx2name.csv.gz", count)[:count]
            entities += [f"{entity_type}:{name}" for name in local_names]
        else:
            entities += read_names("nodeidx2entityid.csv.gz", count)[:count]
    return Vocabulary(entities, relations), notes


def _read_mapping(path: Path, min_count: int) -> list[str] | None:
    """Returns the names of a mapping file by id, or None unless it lists at least `min_count` ids from 0."""
    if not path.is_file():
        return None
    with _wrap_read_errors(path):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
    ids = pd.to_numeric(table.iloc[:, 0], errors="coerce").to_numpy()
    expected_ids = np.arange(max(min_count, len(ids)))
    if table.shape[1] < 2 or not np.array_equal(np.sort(ids), expected_ids):
        return None
    return table.iloc[ids.argsort(), 1].tolist()


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[Path]:
    """Yields `path`, and reports a read error in the block as a corrupt download."""
    try:
        yield path
    except _READ_ERRORS as error:
        raise OneshotError(
            f"{path} is missing or damaged ({error}), as after a partial download. "
            "Replace it, or remove the dataset's directory to have it downloaded again."
        ) from error
