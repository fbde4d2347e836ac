"""Reading the files of a dataset together, and assigning ids to their names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oneshot.data.deduplication import find_first_indices
from oneshot.data.graph import KnowledgeGraph
from oneshot.data.graph_builder import build_graph
from oneshot.data.readers.directory_layout import DirectoryLayout, find_dataset_files
from oneshot.data.readers.formats import read_table
from oneshot.data.readers.labels import add_labels
from oneshot.data.readers.name_checks import check_names
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.table import STRING_TYPE, Table, dictionary_encode
from oneshot.data.readers.text_stream import read_lines
from oneshot.data.readers.triples import TripleTable, check_where_applied, read_triples
from oneshot.data.vocabulary import Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_names

_SPLIT_BY_FILE_KEY = {"facts": "train", "train": "train", "valid": "valid", "test": "test"}
_NAME_CHUNK_SIZE = 100_000  # Names that are decoded at a time. An Arrow copy of all could take a gigabyte.
_LABEL_TARGETS: dict[str, Literal["entity", "relation"]] = {
    "entity_labels": "entity",
    "relation_labels": "relation",
}


class _NameList(NamedTuple):
    """The entities or the relations that a file lists, in the order of their ids in the graph.

    Attributes:
        file_name: The name of the file, for messages.
        keys: The string that refers to each of them in the triples.
        names: The name of each. They equal `keys` unless the triples are integer ids.
    """

    file_name: str
    keys: list[str]
    names: list[str]


SizeCheck = Callable[[dict[str, int]], None]
"""Receives the number of triples that was read for each split, before duplicates are dropped."""


def read_directory(
    name: str,
    directory: Path,
    options: ReadOptions,
    *,
    train_path: Path | None = None,
    check_sizes: SizeCheck | None = None,
) -> KnowledgeGraph:
    """Reads a dataset directory. The arguments are those of `read_sources` and `find_dataset_files`."""
    files, layout = find_dataset_files(directory, train_path)
    return read_sources(name, files, options, layout=layout, check_sizes=check_sizes)


def read_sources(
    name: str,
    sources: dict[str, Any],
    options: ReadOptions,
    *,
    layout: DirectoryLayout | None = None,
    check_sizes: SizeCheck | None = None,
) -> KnowledgeGraph:
    """Reads the splits of a dataset, with its name lists and labels if it has them.

    Args:
        name: The name of the graph.
        sources: File paths or in-memory tables, under the keys of `find_dataset_files`.
        options: The user's options for reading tables.
        layout: The convention that the files follow, if they come from a directory.
        check_sizes: Called before the graph is built.
    """
    triple_options = options
    if layout and layout.columns:
        triple_options = replace(
            options, columns=options.columns or layout.columns, header=bool(options.header)
        )
    tables_by_split, notes = _read_splits(sources, triple_options)
    if check_sizes:
        check_sizes(_count_rows(tables_by_split))

    name_lists: list[_NameList | None] = []
    for list_key, id_key in (("entities", "entity_ids"), ("relations", "relation_ids")):
        name_list = None
        if list_key in sources:
            name_list = _read_name_list(sources[list_key], options.encoding)
        elif layout and id_key in sources:
            name_list = _read_id_file(sources[id_key], layout.id_column, options.encoding)
            first_name = format_names(name_list.names[:1])
            notes.append(f"Read {sources[id_key]}: the id {name_list.keys[0]} is named {first_name}.")
        name_lists.append(name_list)
    graph = _build_graph_from_tables(name, tables_by_split, notes, *name_lists)

    label_options = ReadOptions(encoding=options.encoding)
    for key, target in _LABEL_TARGETS.items():
        if key in sources:
            vocabulary, label_notes = add_labels(graph.vocabulary, sources[key], label_options, target=target)
            graph = replace(graph, vocabulary=vocabulary, notes=(*graph.notes, *label_notes))
    return graph


def _read_splits(sources: dict[str, Any], options: ReadOptions) -> tuple[dict[str, list[Table]], list[str]]:
    """Returns the tables of each split, with "train" first, and the notes."""
    tables_by_split: dict[str, list[Table]] = {}
    triple_tables: list[TripleTable] = []
    for key, split in _SPLIT_BY_FILE_KEY.items():
        if key in sources:
            triples = read_triples(sources[key], options, train=triple_tables[0] if triple_tables else None)
            tables_by_split.setdefault(split, []).append(triples.table)
            triple_tables.append(triples)
    check_where_applied(options, triple_tables)
    return tables_by_split, [note for triples in triple_tables for note in triples.notes]


def _count_rows(tables_by_split: dict[str, list[Table]]) -> dict[str, int]:
    return {split: sum(map(len, tables)) for split, tables in tables_by_split.items()}


def _read_id_file(path: Path, id_column: int, encoding: str | None) -> _NameList:
    """Reads an integer id and a name from each row. The result is in the order of the ids."""
    table = read_table(path, min_fields=2, encoding=encoding).select_columns([id_column, 1 - id_column])
    check_names(table, ("id", "name"))
    keys, names = (table.decode_strings(codes) for codes in table.codes.T)
    is_first = np.zeros((2, len(table)), bool)
    for column, codes in enumerate(table.codes.T):
        is_first[column, find_first_indices(codes)] = True
    is_integer = np.array([key.isdecimal() for key in keys])
    is_valid = is_integer & is_first.all(axis=0) & table.codes.all(axis=1)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise OneshotError(
            f"{table.format_location(row)}: expected a new integer id in column {id_column + 1} and a new "
            f"name in column {2 - id_column}, got {format_names([keys[row], names[row]])}."
        )
    order = sorted(range(len(keys)), key=lambda row: int(keys[row]))
    return _NameList(path.name, [keys[row] for row in order], [names[row] for row in order])


def _read_name_list(path: Path, encoding: str | None) -> _NameList:
    """Reads one name per line. Line numbers define the ids, so a blank or duplicate line is an error."""
    line_numbers: dict[str, int] = {}
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        name = line.strip()
        if not name or name in line_numbers:
            reason = f"{name!r} is also on line {line_numbers[name]}" if name else "the line is blank"
            raise OneshotError(
                f"{path}, line {line_number}: {reason}. Each line gives an id to one new name."
            )
        line_numbers[name] = line_number
    names = list(line_numbers)
    return _NameList(path.name, names, names)


def _build_graph_from_tables(
    name: str,
    tables_by_split: dict[str, list[Table]],
    notes: Sequence[str],
    entities: _NameList | None,
    relations: _NameList | None,
) -> KnowledgeGraph:
    """Assigns ids to the names in the tables, and builds the graph.

    Args:
        name: The name of the graph.
        tables_by_split: Tables of head, relation and tail names, with "train" first. The dictionary is
            emptied, to free its memory before the splits are generated.
        notes: Load messages from reading the tables.
        entities: The listed entities. If None, ids follow the order of first occurrence, so that the
            ids in train do not depend on the held-out triples.
        relations: The listed relations, with the same default.
    """
    first_table, *other_tables = (table for tables in tables_by_split.values() for table in tables)
    dictionary, code_maps = dictionary_encode(
        first_table.dictionary, [table.dictionary for table in other_tables]
    )
    codes = np.concatenate([first_table.codes, *(next(code_maps)[table.codes] for table in other_tables)])
    split_sizes = _count_rows(tables_by_split)
    tables_by_split.clear()
    del first_table, other_tables, code_maps

    ids = np.empty(codes.shape, dtype=np.int64)
    ids[:, ::2], entity_names = _assign_ids(name, codes[:, ::2], dictionary, entities)
    ids[:, 1], relation_names = _assign_ids(name, codes[:, 1], dictionary, relations)
    del codes, dictionary
    pa.default_memory_pool().release_unused()

    split_offsets = np.cumsum(list(split_sizes.values()))[:-1]
    splits = dict(zip(split_sizes, np.split(ids, split_offsets), strict=True))
    vocabulary = Vocabulary(entity_names, relation_names)
    return build_graph(name, vocabulary, splits, notes, fixed_relation_order=relations is not None)


def _assign_ids(
    dataset_name: str, codes: np.ndarray, dictionary: pa.Array, name_list: _NameList | None
) -> tuple[np.ndarray, list[str]]:
    """Converts dictionary codes to ids.

    Args:
        dataset_name: The name of the dataset, for the error message.
        codes: Indices into `dictionary`, of any shape.
        dictionary: The unique strings of all tables.
        name_list: The names that a file lists. If None, ids follow the order of first occurrence.

    Returns:
        The ids, with the shape of `codes`, and the name of each id.
    """
    used_codes = codes.ravel()[find_first_indices(codes.ravel())]
    id_of_code = np.empty(len(dictionary), np.int32)
    if name_list is None:
        id_of_code[used_codes] = np.arange(len(used_codes))
        names: list[str] = []
        for start in range(0, len(used_codes), _NAME_CHUNK_SIZE):
            names += dictionary.take(used_codes[start : start + _NAME_CHUNK_SIZE]).to_pylist()
        return id_of_code[codes], names

    used_names = dictionary.take(used_codes)
    used_ids = pc.index_in(used_names, pa.array(name_list.keys, STRING_TYPE))
    if used_ids.null_count:
        missing_names = used_names.filter(used_ids.is_null()).to_pylist()
        raise OneshotError(
            f"The triples of {dataset_name} use {format_names(missing_names, 3)}, which its "
            f"{name_list.file_name} lacks. That file must list every name, one on each line; remove it to "
            "have ids assigned."
        )
    id_of_code[used_codes] = used_ids.to_numpy()
    return id_of_code[codes], name_list.names
