"""Selecting the rows of a table with `--where`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.source_table import SourceTable
from oneshot.data.readers.table import STRING_TYPE
from oneshot.formatting import format_count

ANY_VALUE = "*"


def apply_where(data: SourceTable, options: ReadOptions) -> None:
    """Removes the rows that fail a condition of `options.where`. A column that `data` lacks has no effect.

    Raises:
        OneshotError: No row remains.
    """
    for title, (included, excluded) in options.parse_where().items():
        column = data.find_column(title)
        if column is None:
            continue
        data.filter_columns[column] = title
        table = data.table
        is_kept_value = ~np.asarray(pc.is_in(table.dictionary, pa.array(excluded, STRING_TYPE)))
        if included and ANY_VALUE not in included:
            is_kept_value &= np.asarray(pc.is_in(table.dictionary, pa.array(included, STRING_TYPE)))
        is_kept = is_kept_value[table.select_columns([column]).codes[:, 0]]
        if not is_kept.any():
            raise data.build_error(f"No row satisfies --where on the column {title!r}.")
        data.table = table[is_kept]
        count = format_count(len(table) - len(data.table), "row")
        data.notes.append(f"Skipped {count} of {table.source_name} by --where on the column {title!r}.")
