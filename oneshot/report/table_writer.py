"""Streaming tables to TSV, CSV, JSON, Parquet or Excel files. Names remain text in every format."""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from oneshot.errors import OneshotError, OneshotWarning
from oneshot.files import PathLike, atomic_path, expand_path
from oneshot.report.output_file import check_output_path, protect_output_path
from oneshot.result_format import FORMULA_START, is_result_header

DELIMITERS = {".tsv": "\t", ".txt": "\t", ".csv": ","}
TABLE_SUFFIXES = (*DELIMITERS, ".json", ".parquet", ".xlsx")
MAX_SHEET_ROWS = 1_048_576  # Excel's limit, which includes the header row.

# Column widths of a sheet, in characters. They are fitted to the first rows.
NUM_WIDTH_SAMPLE_ROWS = 100
MAX_FLOAT_COLUMN_WIDTH = 11
MAX_TEXT_COLUMN_WIDTH = 90
COLUMN_PADDING = 2


def save_table(table: pd.DataFrame | Iterable[pd.DataFrame], path: PathLike) -> None:
    """Saves answers or proposed triples in the format that the file suffix names.

    The file is written atomically. It may replace an earlier result that is unedited, but no other file.

    Args:
        table: A DataFrame, or its consecutive parts, as `Run.stream` yields them.
        path: A file name ending in .tsv, .txt, .csv, .json, .parquet or .xlsx.

    Raises:
        OneshotError: The suffix is unsupported, or `path` is a file that must not be replaced.
    """
    output_path = expand_path(path)
    suffix = output_path.suffix.lower()
    parts = [table] if isinstance(table, pd.DataFrame) else table
    if suffix in DELIMITERS:
        parts = _warn_on_irreversible_escape(parts, output_path)
    with protect_output_path(output_path, TABLE_SUFFIXES) as temporary_path:
        _write_parts(parts, temporary_path, suffix)


def check_table_path(path: PathLike) -> None:
    """Raises `OneshotError` if `save_table` would reject `path`. Call it before computing the table."""
    check_output_path(expand_path(path), TABLE_SUFFIXES)


def write_table(parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Replaces `path` atomically with the concatenated `parts`, whatever the file contained before."""
    with atomic_path(path) as temporary_path:
        _write_parts(parts, temporary_path, path.suffix.lower())


def iter_table_text(parts: Iterable[pd.DataFrame], suffix: str) -> Iterator[str]:
    """Serializes a table incrementally.

    Args:
        parts: The consecutive parts of the table.
        suffix: ".json" for JSON with one record per line, or a key of `DELIMITERS`.

    Returns:
        Strings whose concatenation is the content of the file.
    """
    if suffix == ".json":
        return _iter_json_text(parts)
    return _iter_delimited_text(parts, DELIMITERS[suffix])


def _write_parts(parts: Iterable[pd.DataFrame], path: Path, suffix: str) -> None:
    if suffix == ".xlsx":
        _write_workbook(parts, path)
    elif suffix == ".parquet":
        _write_parquet(parts, path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(iter_table_text(parts, suffix))


def _iter_json_text(parts: Iterable[pd.DataFrame]) -> Iterator[str]:
    has_records = False
    for part in parts:
        if len(part):
            prefix = ",\n" if has_records else "[\n"
            yield prefix + ",\n".join(map(json.dumps, part.to_dict("records")))
            has_records = True
    yield "\n]\n" if has_records else "[\n]\n"


def _iter_delimited_text(parts: Iterable[pd.DataFrame], delimiter: str) -> Iterator[str]:
    for part_index, part in enumerate(parts):
        yield _escape_formulas(part).to_csv(
            sep=delimiter, index=False, header=part_index == 0, float_format="%.6g", lineterminator="\n"
        )


def _escape_formulas(table: pd.DataFrame) -> pd.DataFrame:
    """Prefixes an apostrophe to each formula, which makes a spreadsheet treat the cell as text."""
    categorical_columns = table.select_dtypes("category").columns  # `replace` would skip them.
    table = table.astype(dict.fromkeys(categorical_columns, object))
    return table.replace(FORMULA_START, "'", regex=True)


def _warn_on_irreversible_escape(parts: Iterable[pd.DataFrame], path: Path) -> Iterator[pd.DataFrame]:
    """Yields `parts`. Warns once if a name will be escaped under a header that readers do not recognize."""
    has_warned = False
    for part in parts:
        if not has_warned and not is_result_header(part.columns):
            cells = part.select_dtypes(exclude="number").to_numpy().ravel()
            formula = next((cell for cell in cells if FORMULA_START.match(str(cell))), None)
            if formula is not None:
                has_warned = True
                warnings.warn(
                    f"{path} has an apostrophe before names such as {formula!r}, so that a spreadsheet does "
                    "not evaluate them. oneshot removes it only from a file that has all columns of a "
                    "result. Keep those columns, or save the table as .parquet for exact names.",
                    OneshotWarning,
                    stacklevel=2,
                )
        yield part


def _write_parquet(parts: Iterable[pd.DataFrame], path: Path) -> None:
    """Writes each part as its own row group, so that only one part is in memory."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    parts = iter(parts)
    first_part = next(parts, pd.DataFrame())
    # Arrow infers the null type for a column of names that has no rows.
    schema = pa.schema(
        field.with_type(pa.string()) if pa.types.is_null(field.type) else field
        for field in pa.Schema.from_pandas(first_part, preserve_index=False)
    )
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for part in itertools.chain([first_part], parts):
            writer.write_table(pa.Table.from_pandas(part, schema, preserve_index=False))


def _write_workbook(parts: Iterable[pd.DataFrame], path: Path) -> None:
    from xlsxwriter import Workbook

    with _unwrap_os_errors(), Workbook(path, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        row_count = 0
        for part in parts:
            if row_count == 0:
                sheet.write_row(0, 0, list(part), workbook.add_format({"bold": True}))
                _fit_column_widths(sheet, part)
            if row_count + len(part) >= MAX_SHEET_ROWS:
                raise OneshotError(
                    f"An .xlsx sheet holds at most {MAX_SHEET_ROWS:,} rows, but the table has at least "
                    f"{row_count + len(part) + 1:,} with its header. Save this table as .csv or .parquet."
                )
            for cells in part.itertuples(index=False):
                row_count += 1
                _write_row(sheet, row_count, cells)


def _fit_column_widths(sheet: Any, table: pd.DataFrame) -> None:
    for column_index, name in enumerate(table):
        longest_length = max(len(str(cell)) for cell in [name, *table[name][:NUM_WIDTH_SAMPLE_ROWS]])
        max_width = MAX_FLOAT_COLUMN_WIDTH if table[name].dtype.kind == "f" else MAX_TEXT_COLUMN_WIDTH
        sheet.set_column(column_index, column_index, COLUMN_PADDING + min(longest_length, max_width))


def _write_row(sheet: Any, row_index: int, cells: Iterable[Any]) -> None:
    for column_index, cell in enumerate(cells):
        if isinstance(cell, str):  # `write` would convert some strings to formulas or links.
            sheet.write_string(row_index, column_index, cell)
        else:
            sheet.write(row_index, column_index, cell)


@contextmanager
def _unwrap_os_errors() -> Iterator[None]:
    """Raises the `OSError`, such as a full disk, that XlsxWriter wraps in its own exception."""
    from xlsxwriter.exceptions import FileCreateError

    try:
        yield
    except FileCreateError as error:
        raise error.args[0] from None
