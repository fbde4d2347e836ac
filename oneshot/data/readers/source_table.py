"""The data rows of a source with their column titles, and the messages that describe them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from oneshot.data.readers.column_roles import ALL_ROLES, is_title_word, parse_columns_option
from oneshot.data.readers.table import Table
from oneshot.errors import OneshotError
from oneshot.formatting import format_names

NUM_SAMPLE_ROWS = 1000
NUMBER_PATTERN = r"[-+]?\.?\d[-+\d.,:/#eTZ %]*"  # It also matches dates and times.
INTEGER_PATTERN = r"\d+"
NULL_WORDS = {"null", "\\n", "na", "n/a", "#n/a", "<na>", "nan", "none", "nil", "-", "?"}
COLUMNS_USAGE = "Pass --columns head=COLUMN,relation=COLUMN,tail=COLUMN, omitting a role that has no column."
_ID_TITLE = re.compile(r"([\W_]id|Id|ID)\b")


@dataclass
class SourceTable:
    """A table without its preamble and header.

    Attributes:
        table: The data rows.
        titles: The cells of the header, if there is one.
        notes: Messages on what was skipped.
        filter_columns: The title in `--where` of each column index that it names.
    """

    table: Table
    titles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    filter_columns: dict[int, str] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """The number of titles, or else the most frequent number of fields. The larger number wins a tie."""
        trailing_empty_counts = (self.table.codes[:NUM_SAMPLE_ROWS, ::-1] > 0).argmax(axis=1)
        return len(self.titles) or self.table.codes.shape[1] - int(
            np.bincount(trailing_empty_counts).argmax()
        )

    def get_title(self, column: int) -> str:
        """Returns the title of a column, or "" if it has none."""
        return self.titles[column] if column < len(self.titles) else ""

    def find_column(self, title: str) -> int | None:
        """Returns the index of the column with this title or 1-based number, or None."""
        if title in self.titles:
            return self.titles.index(title)
        return int(title) - 1 if title.isdecimal() and 0 < int(title) <= self.table.codes.shape[1] else None

    def sample_values(self, column: int) -> list[str]:
        """Returns the distinct non-empty cells of a column in evenly spaced rows."""
        codes = self.table.codes[:: 1 + len(self.table) // NUM_SAMPLE_ROWS, column : column + 1]
        return list(dict.fromkeys(self.table.decode_strings(codes[codes > 0])))

    def matches_pattern(self, column: int, pattern: str) -> bool:
        """Returns whether a column's sampled values match `pattern` in any case, apart from null words."""
        values = self.sample_values(column)
        values = [value for value in values if value.casefold() not in NULL_WORDS] or values
        return all(re.fullmatch(pattern, value, re.IGNORECASE) for value in values)

    def estimate_fraction(self, column: int, predicate: Callable[[str], object]) -> float:
        """Estimates the fraction of a column's distinct values that satisfy `predicate`."""
        values = self.sample_values(column)
        return sum(1 for value in values if predicate(value)) / max(len(values), 1)

    def has_index_column(self) -> bool:
        """Returns whether the first column holds row numbers: untitled integers, or a count from 0 or 1."""
        if self.titles:
            return self.titles[0] in ("", "Unnamed: 0") and self.matches_pattern(0, INTEGER_PATTERN)
        values = self.table.decode_strings(self.table.codes[:NUM_SAMPLE_ROWS, 0])
        return len(values) > 1 and values == [str(row + (values[0] == "1")) for row in range(len(values))]

    def list_data_columns(self, min_count: int) -> list[int]:
        """Returns the indices of the non-empty columns, without row numbers if `min_count` others remain."""
        columns = [column for column, codes in enumerate(self.table.codes.T) if codes[0] or codes.any()]
        has_index = len(columns) > min_count and self.has_index_column()
        return [column for column in columns if column or not has_index]

    def find_name_columns(self, columns: list[int], is_name: Callable[[str], bool]) -> list[int]:
        """Returns the one of `columns` with the most known names, and those with at least half as many."""
        counts = {column: sum(map(is_name, self.sample_values(column))) for column in columns}
        columns = [column for column in columns if 2 * counts[column] >= max(counts.values())]
        titles = {column: self.get_title(column) for column in columns}
        columns = [i for i in columns if is_title_word(titles[i]) or _ID_TITLE.search(titles[i])] or columns
        return sorted(columns, key=lambda column: -counts[column])[: None if any(counts.values()) else 1]

    def resolve_columns_option(self, columns: str | None, roles: Iterable[str]) -> dict[str, int]:
        """Returns the column index of each of `roles` that `--columns` names. It may omit row numbers."""
        selection = parse_columns_option(columns)
        is_one_short = self.width == len((columns or "").split(",")) + 1
        omits_index = is_one_short and (bool(self.titles) or self.width > 3) and self.has_index_column()
        role_columns = {}
        for role in filter(selection.__contains__, roles):
            reference = selection[role]
            column = self.find_column(reference) if isinstance(reference, str) else reference + omits_index
            if column is None:
                raise self.build_error(f"--columns has {role}={reference}, but there is no such column.")
            role_columns[role] = column
        return role_columns

    def format_column(self, column: int) -> str:
        """Formats a column for `--columns` and `--where`: its title if that is usable, or else its number."""
        title = self.get_title(column)
        return title if self.titles.count(title) == 1 and re.fullmatch(r"[^,=!]+", title) else str(column + 1)

    def build_error(self, message: str, flags: str = "") -> OneshotError:
        """Returns an error with `message`, each column's title and values, and the suggested `flags`."""
        lines = [f"{self.table.source_name}: {message}"]
        for column in range(self.table.codes.shape[1]):
            name = f"column {column + 1} {self.get_title(column)!r}".removesuffix(" ''")
            lines.append(f"  {name}: {format_names(self.sample_values(column)[:3])}")
        if flags:
            lines.append(f"Suggested flags: {flags}")
        return OneshotError("\n".join(lines))

    def format_notes(self, role_columns: dict[str, int], count: str, example: list[str]) -> list[str]:
        """Returns `notes`, followed by a note with the columns that were taken and ignored, and `example`."""
        roles = sorted(role_columns, key=ALL_ROLES.index)
        taken = ", ".join(f"{role}={self.format_column(role_columns[role])}" for role in roles)
        note = (
            f"Read {count} from {self.table.source_name} (columns {taken}), such as {format_names(example)}."
        )
        used = {*role_columns.values(), *self.filter_columns}
        ignored = [self.format_column(column) for column in self.list_data_columns(0) if column not in used]
        return [*self.notes, f"{note} Other columns: {format_names(ignored)}." if ignored else note]
