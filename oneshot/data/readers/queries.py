"""Reading the queries of a batch prediction."""

import itertools
from typing import Any

from oneshot.data.queries import MISSING_ID
from oneshot.data.readers.column_roles import ROLES, match_titles
from oneshot.data.readers.header import read_source_table
from oneshot.data.readers.name_checks import check_extra_fields
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.name_resolution import ReadResult, resolve_queries
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from oneshot.data.readers.row_filter import apply_where
from oneshot.data.readers.source_table import COLUMNS_USAGE, SourceTable
from oneshot.data.vocabulary import Vocabulary
from oneshot.formatting import format_count


def read_queries(
    vocabulary: Vocabulary,
    source: Any,
    relation: str | None = None,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
) -> ReadResult:
    """Reads triples whose head or tail may be missing, and whose relation defaults to `relation`."""
    lookup = NameLookup.from_vocabulary(vocabulary)
    default_relation_id = MISSING_ID if relation is None else vocabulary.relation_id(relation)
    data = read_source_table(source, options, 2 if relation is None else 1, lookup)
    apply_where(data, options)
    check_extra_fields(data.table, max(data.width, len(ROLES), len((options.columns or "").split(","))))
    chosen = data.resolve_columns_option(options.columns, ROLES) or _choose_columns(data, lookup, relation)
    table = data.table.select_columns([chosen.get(role) for role in ROLES])
    ids = resolve_queries(table, vocabulary, default_relation_id, bool(data.titles))
    example = [
        cell or default for cell, default in zip(table.get_row(0), ("?", str(relation), "?"), strict=True)
    ]
    notes = data.format_notes(chosen, format_count(len(ids), "query", "queries"), example)
    return ReadResult(ids, notes, list(data.filter_columns.values()))


def _choose_columns(data: SourceTable, lookup: NameLookup, relation: str | None) -> dict[str, int]:
    """Returns the column index of each role. A role that no title names goes to a column with known names."""

    def score_column(role: str, column: int) -> float:
        if role == "relation":
            return data.estimate_fraction(column, lookup.is_relation)
        return data.estimate_fraction(column, lambda cell: cell == "?" or lookup.is_entity(cell))

    chosen = {role: columns[0] for role, columns in match_titles(data.titles).items()}
    missing_roles = [role for role in ROLES if role not in chosen]
    stop = max(data.list_data_columns(1)) + 1
    may_have_index = data.titles or stop > len(ROLES) or not score_column("head", 0)
    start = int(bool(stop > 1 and may_have_index and data.has_index_column()))
    unused = [column for column in range(start, stop) if column not in chosen.values()]
    if chosen or len(unused) > len(ROLES):
        # A column of misspelled names is kept if it must be the head: it is first, or the only endpoint.
        must_be_head = "head" in missing_roles and ("tail" in missing_roles or start in unused)
        matching = [column for column in unused if any(score_column(role, column) for role in missing_roles)]
        unused = matching or unused[: must_be_head and stop - start <= len(ROLES)]
    orders = list(itertools.combinations(missing_roles, len(unused)))
    orders.sort(key=lambda roles: ("relation" in roles) != (relation is None))  # The first wins a tie.
    if not orders:
        raise data.build_error(f"It has names in too many columns. {COLUMNS_USAGE}")
    best_order = max(orders, key=lambda roles: sum(map(score_column, roles, unused)))
    return chosen | dict(zip(best_order, unused, strict=True))
