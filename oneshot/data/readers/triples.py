"""Reading triples of names from any source."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oneshot.data.readers.column_roles import ROLES, TYPE_ROLES
from oneshot.data.readers.header import read_source_table
from oneshot.data.readers.modifier_columns import NEO4J_ID_GROUP, check_unused_columns
from oneshot.data.readers.name_checks import check_complete_rows, check_names, warn_on_null_hubs
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from oneshot.data.readers.row_filter import apply_where
from oneshot.data.readers.source_table import SourceTable
from oneshot.data.readers.table import RDF_FORMAT, STRING_TYPE, Table, dictionary_encode
from oneshot.data.readers.triple_columns import choose_triple_columns
from oneshot.formatting import format_count

PAIR_RELATION = "linked_to"
"""The relation of a table that has no relation column."""


@dataclass(frozen=True)
class TripleTable:
    """The triples of one source, as names.

    Attributes:
        table: The columns head, relation and tail.
        role_columns: The index of each role's column in the source.
        titles: The cells of the source's header, if it has one.
        notes: Messages on what was read and skipped.
        where_titles: The columns of `--where` that the source has.
    """

    table: Table
    role_columns: dict[str, int]
    titles: list[str]
    notes: list[str]
    where_titles: list[str]


def read_triples(
    source: Any,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    *,
    lookup: NameLookup | None = None,
    train: TripleTable | None = None,
) -> TripleTable:
    """Reads the triples of a file, a DataFrame or a list.

    Args:
        source: A file path, a DataFrame or a list of rows.
        options: The user's options.
        lookup: The names of the graph that the triples extend, if that graph is already loaded.
        train: For held-out triples, the training triples. They provide the names and the likely column order.

    Raises:
        OneshotError: A row is incomplete, a name is invalid, or the header or the columns are ambiguous.
    """
    lookup = NameLookup.from_triples(train.table, train.titles) if train else lookup
    data = read_source_table(source, options, 2, lookup, has_triples=True)
    apply_where(data, options)
    role_columns = {role: column for column, role in enumerate(ROLES)}
    if data.table.format != RDF_FORMAT or options.columns:
        role_columns = choose_triple_columns(data, options, lookup, train.role_columns if train else {})
    _skip_node_rows(data, role_columns)
    direction_columns = check_unused_columns(data, role_columns, options)

    triples = _select_names(data, role_columns)
    check_names(triples, ROLES)
    warn_on_null_hubs(triples)
    notes = data.format_notes(role_columns, format_count(len(triples), "triple"), triples.get_row(0))
    for column in direction_columns[:1]:
        is_undirected = data.table.map_column(column, lambda value: value.lower() in ("undirected", "mutual"))
        reverse = triples[is_undirected]
        codes = np.vstack([triples.codes, reverse.codes[:, ::-1]])
        triples = replace(
            triples, codes=codes, row_numbers=np.append(triples.row_numbers, reverse.row_numbers)
        )
        notes.append(f"Added the reverse of {format_count(len(reverse), 'undirected edge')}.")
    return TripleTable(triples, role_columns, data.titles, notes, list(data.filter_columns.values()))


def check_where_applied(options: ReadOptions, tables: Iterable[TripleTable]) -> None:
    """Raises a `OneshotError` if `--where` names a column that none of the sources of a dataset has."""
    options.check_where_applied([title for table in tables for title in table.where_titles])


def _skip_node_rows(data: SourceTable, role_columns: dict[str, int]) -> None:
    """Removes the rows that have no head, relation or tail, with which an export describes its nodes."""
    columns = [role_columns.get(role) for role in ROLES]
    if data.table.select_columns(columns[:1]).codes.all():
        return
    is_edge = np.asarray(data.table.select_columns(columns).codes.any(axis=1))
    if is_edge.any() and not is_edge.all():
        count = format_count(int(np.count_nonzero(~is_edge)), "row")
        data.notes.append(f"Skipped {count} of {data.table.source_name} with no head, relation or tail.")
        data.table = data.table[is_edge]


def _select_names(data: SourceTable, role_columns: dict[str, int]) -> Table:
    """Returns the columns head, relation and tail. An endpoint that has a type column is named TYPE:ID."""
    triples = data.table.select_columns([role_columns.get(role) for role in ROLES])
    dictionary = triples.dictionary
    if "relation" not in role_columns:
        dictionary, (triples.codes[:, 1],) = dictionary_encode(
            dictionary, [pa.array([PAIR_RELATION], STRING_TYPE)]
        )
    check_complete_rows(replace(triples, dictionary=dictionary))
    for endpoint, role in zip((0, 2), TYPE_ROLES, strict=True):
        if role in role_columns:
            group = NEO4J_ID_GROUP.search(data.get_title(role_columns[role]))
            type_codes = data.table.select_columns([role_columns[role]]).codes[:, 0]
            types = pa.scalar(group[1], STRING_TYPE) if group else dictionary.take(type_codes)
            ids = dictionary.take(triples.codes[:, endpoint])
            names = pc.binary_join_element_wise(types, ids, pa.scalar(":", STRING_TYPE))
            dictionary, (triples.codes[:, endpoint],) = dictionary_encode(dictionary, [names])
    return replace(triples, dictionary=dictionary)
