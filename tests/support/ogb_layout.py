"""Writes graphs in the file layouts of ogbl-wikikg2 and ogbl-biokg, for synthetic datasets and fixtures."""

import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch

NUM_NEGATIVES = 500
Splits = Mapping[str, np.ndarray]

_QUERY_CHUNK_SIZE = 10_000
_MAX_SAMPLING_ATTEMPTS = 100  # A query that every entity answers keeps its last sample.


class _Numpy1Pickler(pickle._Pickler):
    """Writes the module names of NumPy 1, with which OGB's files were created."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if obj.__module__ != "numpy._core.multiarray":
            return super().save_global(obj, name)
        self.write(pickle.GLOBAL + f"numpy.core.multiarray\n{obj.__name__}\n".encode())
        return self.memoize(obj)

    def memoize(self, obj: Any) -> None:
        super().memoize(obj)
        if isinstance(obj, str | bytes | tuple):
            # Keeps the memo index that the file contains, but drops the reference to gigabytes of data.
            memo_index, _ = self.memo.pop(id(obj))
            self.memo[object()] = memo_index, None


def save_split(path: Path, content: Any, **save_options: Any) -> None:
    """Calls `torch.save` with `save_options`, producing the file that it would under NumPy 1."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pickle_module = SimpleNamespace(__name__="pickle", Pickler=_Numpy1Pickler, dump=pickle.dump)
    torch.save(content, path, pickle_module=pickle_module, **save_options)


def write_wikikg2(
    directory: Path, entities: Sequence[str], relations: Sequence[str], splits: Splits, **save_options: Any
) -> None:
    """Writes a graph in the layout of ogbl-wikikg2. Negatives are sampled from all entities.

    Args:
        directory: The dataset directory to create.
        entities: The entity names.
        relations: The relation names.
        splits: The train, valid and test ids, each with shape [num_triples, 3].
        **save_options: Passed to `torch.save`.
    """
    train = splits["train"]
    _write_csv(directory / "raw/edge.csv.gz", train[:, ::2])
    _write_csv(directory / "raw/edge_reltype.csv.gz", train[:, 1])
    _write_csv(directory / "raw/num-node-list.csv.gz", [len(entities)])
    _write_csv(directory / "raw/num-edge-list.csv.gz", [len(train)])
    _write_mapping(directory / "mapping/nodeidx2entityid.csv.gz", entities, ["node idx", "entity id"])
    _write_mapping(directory / "mapping/reltype2relid.csv.gz", relations, ["reltype", "rel id"])
    _write_splits(directory, "time", splits, np.array([0, len(entities)]), None, save_options)


def write_biokg(
    directory: Path,
    entities: Mapping[str, Sequence[str]],
    relations: Sequence[str],
    splits: Splits,
    **save_options: Any,
) -> None:
    """Writes a graph in the layout of ogbl-biokg. Negatives are sampled from the answer's type.

    Args:
        directory: The dataset directory to create.
        entities: The entity names of each type.
        relations: The relation names.
        splits: The train, valid and test ids, each with shape [num_triples, 3]. Entity ids are global: the
            types are contiguous ranges in alphabetical order.
        **save_options: Passed to `torch.save`.
    """
    type_names = np.array(sorted(entities), object)
    type_offsets = np.cumsum([0, *(len(entities[name]) for name in type_names)])
    train = splits["train"]
    endpoint_types = type_offsets.searchsorted(train[:, ::2], "right") - 1  # [num_triples, 2]
    edge_types = np.unique(np.insert(endpoint_types, 1, train[:, 1], axis=1), axis=0)
    edge_type_names = []
    for head_type, relation, tail_type in edge_types:
        names = [type_names[head_type], relations[relation], type_names[tail_type]]
        edge_type_names.append(names)
        triples = train[(train[:, 1] == relation) & (endpoint_types == [head_type, tail_type]).all(axis=1)]
        edge_directory = directory / "raw/relations" / "___".join(names)
        _write_csv(edge_directory / "edge.csv.gz", triples[:, ::2] - type_offsets[[head_type, tail_type]])
        _write_csv(edge_directory / "edge_reltype.csv.gz", triples[:, 1])
        _write_csv(edge_directory / "num-edge-list.csv.gz", [len(triples)])
    _write_csv(directory / "raw/triplet-type-list.csv.gz", edge_type_names)
    # The types are reversed, to check that readers sort them.
    _write_csv(directory / "raw/num-node-dict.csv.gz", [np.diff(type_offsets)[::-1]], list(type_names[::-1]))
    for type_name, names in entities.items():
        _write_mapping(directory / f"mapping/{type_name}_entidx2name.csv.gz", names, ["ent idx", "ent name"])
    _write_mapping(directory / "mapping/relidx2relname.csv.gz", relations, ["rel idx", "rel name"])
    _write_splits(directory, "random", splits, type_offsets, type_names, save_options)


def _write_splits(
    directory: Path,
    split_scheme: str,
    splits: Splits,
    type_offsets: np.ndarray,
    type_names: np.ndarray | None,
    save_options: Mapping[str, Any],
) -> None:
    """Writes the pickle of each split, with entity ids that are local to their type."""
    all_triples = np.vstack(list(splits.values()))
    for split, triples in splits.items():
        content = {"relation": triples[:, 1].copy()}
        for side, column in (("head", 0), ("tail", 2)):
            type_ids = type_offsets.searchsorted(triples[:, column], "right") - 1
            content[side] = triples[:, column] - type_offsets[type_ids]
            if type_names is not None:
                content[f"{side}_type"] = list(type_names[type_ids])
            if split != "train":
                query_columns = [2 - column, 1, column]
                negatives = _sample_negatives(
                    triples[:, query_columns],
                    all_triples[:, query_columns],
                    low=type_offsets[type_ids],
                    high=type_offsets[type_ids + 1],
                )
                negatives -= type_offsets[type_ids, None]
                content[f"{side}_neg"] = negatives
        save_split(directory / f"split/{split_scheme}/{split}.pt", content, **save_options)
    (directory / "RELEASE_v1.txt").write_text("A synthetic dataset, not OGB's data.\n")


def _sample_negatives(
    queries: np.ndarray, positives: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Samples entities that do not answer each query, by rejection.

    Args:
        queries: Entity, relation and answer ids, shape [num_queries, 3].
        positives: All true rows in the same form, shape [num_positives, 3].
        low: The smallest id to sample for each query, shape [num_queries].
        high: The exclusive upper bound for each query, shape [num_queries].

    Returns:
        Entity ids, shape [num_queries, NUM_NEGATIVES].
    """
    rng = np.random.default_rng(len(queries))
    key_shape = (*(positives[:, :2].max(axis=0) + 1), max(high.max(), positives.max() + 1))
    positive_keys = pd.Index(np.ravel_multi_index(positives.T, key_shape)).unique()
    base_keys = np.ravel_multi_index(queries.T, key_shape) - queries[:, 2]
    negatives = np.empty((len(queries), NUM_NEGATIVES), np.int64)
    for start in range(0, len(queries), _QUERY_CHUNK_SIZE):
        chunk = negatives[start : start + _QUERY_CHUNK_SIZE].reshape(-1)
        pending = np.arange(len(chunk))
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            rows = start + pending // NUM_NEGATIVES
            chunk[pending] = rng.integers(low[rows], high[rows])
            pending = pending[positive_keys.get_indexer(base_keys[rows] + chunk[pending]) >= 0]
    return negatives


def _write_mapping(path: Path, names: Sequence[str], header: list[str]) -> None:
    """Writes ids and names in reverse order, to check that readers sort by id."""
    _write_csv(path, pd.DataFrame({0: range(len(names)), 1: names})[::-1], header)


def _write_csv(path: Path, rows: Any, header: list[str] | bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    compression = {"method": "gzip", "compresslevel": 1}
    pd.DataFrame(rows).to_csv(path, header=header, index=False, compression=compression)
