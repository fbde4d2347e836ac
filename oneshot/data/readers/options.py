"""The user's options for reading a table. This module does not import pandas."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from oneshot.errors import OneshotError
from oneshot.formatting import format_names


@dataclass(frozen=True)
class ReadOptions:
    """The arguments `columns`, `header`, `encoding` and `where` of `load_dataset`, which documents them."""

    columns: str | None = None
    header: bool | None = None
    encoding: str | None = None
    where: str | Sequence[str] | None = None

    def parse_where(self) -> dict[str, tuple[list[str], list[str]]]:
        """Returns the included and the excluded values of each column in `where`."""
        conditions: dict[str, tuple[list[str], list[str]]] = {}
        for condition in [self.where] if isinstance(self.where, str) else self.where or ():
            title, separator, value = map(str.strip, condition.partition("="))
            if not separator or not title:
                raise OneshotError(f"--where must be COLUMN=VALUE or COLUMN!=VALUE, got {condition!r}.")
            included, excluded = conditions.setdefault(title.removesuffix("!").strip(), ([], []))
            (excluded if title.endswith("!") else included).append(value)
        return conditions

    def check_where_applied(self, applied_titles: Collection[str]) -> None:
        """Raises a `OneshotError` if `where` has a column that is not in `applied_titles`."""
        missing_titles = [title for title in self.parse_where() if title not in applied_titles]
        if missing_titles:
            raise OneshotError(
                f"--where names the column {format_names(missing_titles)}, which no table of triples or "
                "queries has. Expected a column's exact title or its 1-based number."
            )


DEFAULT_READ_OPTIONS = ReadOptions()
