"""Validating the names in a table whose columns are already chosen."""

import warnings

import numpy as np
import pyarrow.compute as pc

from oneshot.data.limits import MAX_NAME_LENGTH
from oneshot.data.readers.column_roles import ROLES
from oneshot.data.readers.source_table import NULL_WORDS, NUM_SAMPLE_ROWS
from oneshot.data.readers.table import BINARY_VALUE, IN_MEMORY_FORMAT, NESTED_VALUE, PARQUET_FORMAT, Table
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.formatting import format_count, format_names

# A null word is a hub if it fills this fraction of a column, or has this multiple of the mean frequency.
_MIN_HUB_FRACTION = 0.15
_MIN_HUB_FACTOR = 5
_MIN_HUB_COUNT = 3


def check_names(table: Table, roles: tuple[str, ...]) -> None:
    """Raises a `OneshotError` for the first name that is too long or has a forbidden character.

    Args:
        table: The names.
        roles: What each column of `table` contains, for the message.
    """
    strings = table.dictionary
    masks_by_message = {
        "holds a line break or a zero byte, which no name may. Is a closing quote missing?": (
            pc.match_substring_regex(strings, r"[\n\r\x00]")
        ),
        f"is longer than the limit of {MAX_NAME_LENGTH:,} characters. Shorten it.": (
            pc.greater(pc.utf8_length(strings), MAX_NAME_LENGTH)
        ),
    }
    for message, is_invalid_string in masks_by_message.items():
        if not is_invalid_string.true_count:
            continue
        is_invalid_cell = np.asarray(is_invalid_string)[table.codes]
        if is_invalid_cell.any():
            row, column = divmod(int(is_invalid_cell.argmax()), len(roles))
            cell = table.get_row(row)[column]
            if cell in (BINARY_VALUE, NESTED_VALUE):
                raise OneshotError(
                    f"{table.format_location(row)}: the {roles[column]} is no name:{cell[1:]}."
                )
            name = format_names([cell])
            raise OneshotError(f"{table.format_location(row)}: the {roles[column]} {name} {message}")


def check_extra_fields(table: Table, width: int, hint: str = "") -> None:
    """Raises a `OneshotError`, which ends with `hint`, if a row has more than `width` fields."""
    has_extra_fields = table.codes[:, width:].any(axis=1)
    if has_extra_fields.any():
        row = int(has_extra_fields.argmax())
        raise OneshotError(
            f"{table.format_location(row)}: expected {format_count(width, 'field')}, found "
            f"{format_names(table.get_nonempty_cells(row))}. Quote a name that contains the delimiter{hint}."
        )


def check_complete_rows(triples: Table) -> None:
    """Raises a `OneshotError` for the first row with an empty head, relation or tail."""
    if triples.codes.all():
        return
    row = int(triples.codes.all(axis=1).argmin())
    cells = format_names(triples.get_nonempty_cells(row)) or "empty fields"
    message = (
        f"{triples.format_location(row)}: expected a head, a relation and a tail, found only {cells}. "
        "Complete or remove it."
    )
    if triples.format in (IN_MEMORY_FORMAT, PARQUET_FORMAT):
        message += (
            " If pandas took a name such as NA for a missing value, read with dtype=str, "
            "keep_default_na=False."
        )
    raise OneshotError(message)


def warn_on_null_hubs(triples: Table) -> None:
    """Warns about each frequent name, such as NULL, that a database writes for a missing value."""
    sample = triples.codes[:: 1 + len(triples) // NUM_SAMPLE_ROWS]
    for column, role in enumerate(ROLES):
        codes, counts = np.unique(sample[:, column], return_counts=True)
        min_count = max(_MIN_HUB_COUNT, min(_MIN_HUB_FRACTION * len(sample), _MIN_HUB_FACTOR * counts.mean()))
        hub_codes = codes[counts >= min_count]
        for code, name in zip(hub_codes, triples.decode_strings(hub_codes), strict=True):
            if name.casefold() in NULL_WORDS:
                count = np.count_nonzero(triples.codes[:, column] == code)
                message = (
                    f"{triples.source_name}: '{name}' is the {role} of {count:,} triples, "
                    "and is read as a name. If it marks a missing value, skip those rows with "
                    f"--where 'COLUMN!={name}'."
                )
                warnings.warn(message, OneshotWarning, stacklevel=2)
