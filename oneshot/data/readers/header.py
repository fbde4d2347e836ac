"""Separating the preamble and the header of a table from its data rows."""

import re
from functools import partial
from typing import Any

import numpy as np

from oneshot.data.readers.column_roles import is_title_word, match_titles, parse_columns_option
from oneshot.data.readers.formats import read_table
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.source_table import INTEGER_PATTERN, NUM_SAMPLE_ROWS, NUMBER_PATTERN, SourceTable
from oneshot.data.readers.table import IN_MEMORY_FORMAT, Table
from oneshot.errors import OneshotError
from oneshot.formatting import format_names

_MAX_HEADER_ROWS = 20
_MAX_ISOLATED_FRACTION = 0.001  # If more rows than this share no value, such a first row is normal.
_PANDAS_DEFAULT_TITLES = ["0", "1", "2"]
_MARKDOWN_SEPARATOR = re.compile(r"[-:]{6,}")


def read_source_table(
    source: Any, options: ReadOptions, min_fields: int, lookup: NameLookup | None, has_triples: bool = False
) -> SourceTable:
    """Reads a source and removes its preamble and header. Only triples may have names that `lookup` lacks."""
    table = read_table(source, min_fields, lookup, encoding=options.encoding)
    if table.column_names is not None or options.header is False:
        return SourceTable(table, table.column_names or [])
    header_row = _find_header_row(table, options, lookup, has_triples)
    start = header_row or 0
    if header_row is None and min_fields > 1 and table.format != IN_MEMORY_FORMAT:
        start = _count_preamble_rows(table, lookup)
    data = SourceTable(table[start:])
    if start:
        lines = [" ".join(table.get_nonempty_cells(row)) for row in range(start)]
        data.notes.append(f"Skipped the preamble of {table.source_name}: {format_names(lines, 2)}.")
    *preamble_widths, width = np.count_nonzero(table.codes[: start + 1], axis=1)
    if has_triples and options.header is None and width >= min(data.width, 3):
        # A line that is as wide as the header may be a triple, which must not be skipped.
        is_below_triple = max(preamble_widths, default=0) >= width
        if _may_be_header(data.table, lookup) if header_row is None else is_below_triple:
            location = f"{table.row_unit} {table.row_numbers[start]}"
            raise data.build_error(f"{location} may be a header. Pass --header or --no-header.")
    if header_row is not None:
        _extract_titles(data)
    return data


def _extract_titles(data: SourceTable) -> None:
    """Moves the first row to `data.titles`, and removes its copies, which concatenated files have."""
    table = data.table
    is_data = (table.codes != table.codes[0]).any(axis=1)
    if not is_data.any():
        raise OneshotError(f"{table.source_name} has a header but nothing below it.")
    if _MARKDOWN_SEPARATOR.fullmatch("".join(table.get_row(1))):
        is_data[1] = False
    titles = table.get_row(0)[: SourceTable(table[:1]).width]
    data.table = table[1:] if is_data[1:].all() else table[is_data]  # A slice is no copy.
    # R writes no title for its row names, which are distinct integers.
    has_untitled_integers = data.width == len(titles) + 1 and data.matches_pattern(0, INTEGER_PATTERN)
    if has_untitled_integers and np.bincount(data.table.codes[:, 0]).max() == 1:
        titles.insert(0, "")
    data.titles = titles


def _find_header_row(
    table: Table, options: ReadOptions, lookup: NameLookup | None, has_triples: bool
) -> int | None:
    """Returns the index of the header row. `--header` applies to all files, so it skips no known entity."""
    references = parse_columns_option(options.columns).values()
    chosen_titles = {title for title in map(str, references) if not title.isdecimal()}
    full_width = min(SourceTable(table).width, 3)
    first_full_row = None
    for row in range(min(len(table), _MAX_HEADER_ROWS)):
        cells = table.get_nonempty_cells(row)
        is_full = SourceTable(table[row : row + 1]).width >= full_width
        num_chosen = len(chosen_titles.intersection(cells))
        is_chosen = num_chosen > 1 or (num_chosen and not has_triples and first_full_row is None)
        if is_full and (is_chosen or _has_titles(table, row, lookup, has_triples)):
            return row
        if lookup and any(map(lookup.is_entity, cells)):
            break
        if is_full and first_full_row is None:
            first_full_row = row
    return first_full_row if options.header else None


def _has_titles(table: Table, row: int, lookup: NameLookup | None, has_triples: bool) -> bool:
    """Returns whether a row has titles that are not names. If it has a relation title, that cell decides."""
    cells = table.get_nonempty_cells(row)
    is_name = lookup.is_known if lookup else partial(_is_in_other_row, table, row)
    below = SourceTable(table[row + 1 :], [""])
    if not table.codes[row, 0] and below.table.codes[:1, 0].any() and below.has_index_column():
        # pandas writes no title above its index, but a query for heads also starts with an empty cell.
        may_be_query = not has_triples and len(cells) == 2
        return not (may_be_query and lookup and lookup.is_relation(cells[0]) and lookup.is_entity(cells[1]))
    roles = match_titles(cells)
    if has_triples and not {"head", "tail"} <= roles.keys():
        return lookup is not None and cells == lookup.column_names
    if "relation" in roles and len(roles) > 1:
        title = cells[roles["relation"][0]]
        return title.casefold() == "relation" or not is_name(title)
    return _resembles_titles(cells, 1) and not any(map(is_name, cells))


def _resembles_titles(cells: list[str], min_word_count: int) -> bool:
    """Returns whether `cells` have `min_word_count` common titles, or only letters and more role titles."""
    has_role_letters = len(match_titles(cells)) > min_word_count and "".join(cells).isalpha()
    return has_role_letters or sum(map(is_title_word, cells)) >= min_word_count


def _may_be_header(table: Table, lookup: NameLookup | None) -> bool:
    """Returns whether the first triple resembles titles, or is an outlier among the triples."""
    cells = table.get_nonempty_cells(0)
    if lookup:
        unknown_cells = [cell for cell in cells if not lookup.is_relation(cell)]
        return _resembles_titles(unknown_cells, 1) and not any(map(lookup.is_entity, cells))
    is_pandas_header = cells == _PANDAS_DEFAULT_TITLES and table.codes[0, 1] not in table.codes[1:, 1]
    return is_pandas_header or _resembles_titles(cells, 2) or _is_first_row_outlier(table)


def _is_first_row_outlier(table: Table) -> bool:
    """Returns whether the first row shares no value, and either that is rare or the row looks different."""
    cells = table.get_row(0)
    if len(table) < 2 or any(_is_in_other_row(table, 0, cell) for cell in cells if cell):
        return False
    below = SourceTable(table[1:])
    for column, cell in enumerate(cells):
        if is_title_word(cell) or (cell[:1].isalpha() and below.matches_pattern(column, NUMBER_PATTERN)):
            return True
    rows = table.codes[(table.codes != table.codes[0]).any(axis=1)]
    is_isolated = ((np.bincount(rows.ravel()) == 1)[rows] | (rows == 0)).all(axis=1)
    return len(rows) > 1 and is_isolated.mean() <= _MAX_ISOLATED_FRACTION


def _is_in_other_row(table: Table, row: int, cell: str) -> bool:
    """Returns whether a cell of a row occurs in another row that is not a copy of it."""
    code = table.codes[row, table.get_row(row).index(cell)]
    has_cell = (table.codes == code).any(axis=1)
    return bool((table.codes[has_cell] != table.codes[row]).any())


def _count_preamble_rows(table: Table, lookup: NameLookup | None) -> int:
    """Counts the leading comments and single-field lines, up to one whose words are mostly names."""
    for row in range(min(len(table), _MAX_HEADER_ROWS)):
        cells = table.get_nonempty_cells(row)
        line = cells[0]
        if line.startswith("#") and len(cells) < SourceTable(table).width:
            continue
        names = table.decode_strings(np.unique(table.codes[row + 1 : row + NUM_SAMPLE_ROWS]))
        is_name = [word in names for word in re.split(r"[\s,;|]+", line)]
        if len(cells) > 1 or (lookup and lookup.is_known(line)) or sum(is_name) > max(len(is_name) / 2, 1):
            return row
    return 0
