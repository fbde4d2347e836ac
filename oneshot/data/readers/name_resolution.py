"""Converting the names in a table to the ids of a graph that is already loaded."""

from dataclasses import dataclass, field

import numpy as np

from oneshot.data.queries import MISSING_ID
from oneshot.data.readers.column_roles import ROLES
from oneshot.data.readers.name_checks import check_names
from oneshot.data.readers.table import Table
from oneshot.data.vocabulary import UNKNOWN_ID, Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_names


@dataclass(frozen=True)
class ReadResult:
    """The result of reading a source that refers to a loaded graph.

    Attributes:
        ids: The ids of the names in the source.
        notes: Messages on what was read, skipped or added.
        where_titles: The columns of `--where` that the source has.
    """

    ids: np.ndarray
    notes: list[str]
    where_titles: list[str] = field(default_factory=list)


def resolve_queries(
    table: Table, vocabulary: Vocabulary, default_relation_id: int, has_header: bool
) -> np.ndarray:
    """Converts the columns head, relation and tail to ids, with `MISSING_ID` for an empty or "?" endpoint.

    Raises:
        OneshotError: A name is unknown, or a row has no relation or no entity.
    """
    ids = resolve_names(table, ROLES, vocabulary, has_header, placeholders=("", "?"))
    ids[ids[:, 1] == MISSING_ID, 1] = default_relation_id
    is_incomplete = (ids[:, 1] == MISSING_ID) | (ids[:, ::2] == MISSING_ID).all(axis=1)
    if is_incomplete.any():
        row = int(is_incomplete.argmax())
        raise OneshotError(
            f"{table.format_location(row)}: a query needs a relation, and a head or a tail, but this has "
            f"only {format_names(table.get_nonempty_cells(row)) or 'empty fields'}."
        )
    return ids


def resolve_names(
    table: Table,
    roles: tuple[str, ...],
    vocabulary: Vocabulary,
    has_header: bool,
    placeholders: tuple[str, ...] = (),
) -> np.ndarray:
    """Converts each cell of a table to an id.

    Args:
        table: Names or labels.
        roles: The role of each column. A "relation" column has relations, and any other has entities.
        vocabulary: The names of the graph.
        has_header: Whether a header was removed from `table`. If not, an error may suggest --header.
        placeholders: The strings that become `MISSING_ID`.

    Returns:
        int64 ids, shape [num_rows, len(roles)].

    Raises:
        OneshotError: A name is invalid or unknown. The message gives the location of the first.
    """
    check_names(table, roles)
    ids = np.empty(table.codes.shape, np.int64)
    is_unknown = np.empty(table.codes.shape, bool)
    for column, role in enumerate(roles):
        find_id = vocabulary.find_relation_id if role == "relation" else vocabulary.find_entity_id
        is_placeholder = table.map_column(column, placeholders.__contains__)
        column_ids = table.map_column(column, find_id)
        ids[:, column] = np.where(is_placeholder, MISSING_ID, column_ids)
        is_unknown[:, column] = (column_ids == UNKNOWN_ID) & ~is_placeholder
    if is_unknown.any():
        raise OneshotError(_format_unknown_name_error(table, roles, vocabulary, has_header, is_unknown))
    return ids


def _format_unknown_name_error(
    table: Table, roles: tuple[str, ...], vocabulary: Vocabulary, has_header: bool, is_unknown: np.ndarray
) -> str:
    """Formats the error for the first cell in the mask `is_unknown`, with hints on its likely cause."""
    row, column = divmod(int(is_unknown.argmax()), len(roles))
    cells = table.get_row(row)
    is_relation = roles[column] == "relation"
    format_error = vocabulary.format_relation_error if is_relation else vocabulary.format_entity_error
    sentences = [f"{table.format_location(row)}:", format_error(cells[column])]

    num_later_rows = int(is_unknown.any(axis=1).sum()) - 1
    if num_later_rows:
        sentences.append(f"Later {table.row_unit}s with an unknown name: {num_later_rows:,}.")
    if row == 0 and not has_header and table.delimiter:
        sentences.append("If this line is a header or a title, pass --header.")
    row_has_relation = any(vocabulary.find_relation_id(cell) != UNKNOWN_ID for cell in cells)
    if is_relation and is_unknown[:, column].all() and row_has_relation:
        sentences.append("Give the order of the columns with --columns, such as head,tail,relation.")
    return " ".join(sentences)
