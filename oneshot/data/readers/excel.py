"""Reading an Excel workbook into a `Table`."""

import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from oneshot.data.readers.compression import DECOMPRESSION_ERRORS, check_decompressed_size
from oneshot.data.readers.table import ROW_CHUNK_SIZE, ROW_TYPE, RowChunk, Table, build_table, transpose_rows
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError
from oneshot.formatting import format_names

_MAX_SHEET_ROWS = 2**20  # The capacity of an Excel worksheet.


def read_excel(file: InputFile, min_fields: int) -> Table:
    """Reads the only visible worksheet with a row of `min_fields` cells. A formula gives its saved result.

    Raises:
        OneshotError: The workbook is corrupt or empty, or several worksheets have such a row.
    """
    content = io.BytesIO(file.stream.read())
    try:
        check_decompressed_size(file.path, sum(info.file_size for info in zipfile.ZipFile(content).filelist))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # They concern styles and extensions.
            with closing(load_workbook(content, read_only=True, data_only=True)) as workbook:
                sheet = _select_sheet(file, workbook, min_fields)
                return build_table(str(file.path), _iter_row_chunks(file, sheet), "row")
    except OneshotError:
        raise
    except (*DECOMPRESSION_ERRORS, LookupError, SyntaxError, TypeError, ValueError) as error:
        raise OneshotError(f"Cannot read {file.path} as an .xlsx spreadsheet: {error}.") from error


def _select_sheet(file: InputFile, workbook: Any, min_fields: int) -> Any:
    sheets = [
        sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible" and any(_iter_rows(sheet))
    ]
    if not sheets:
        raise OneshotError(f"{file.path} is empty.")
    if len(sheets) > 1:  # A worksheet of notes in one column cannot be the table.
        sheets = [sheet for sheet in sheets if _has_wide_row(sheet, min_fields)] or sheets
    if len(sheets) > 1:
        raise OneshotError(
            f"{file.path} has values in the worksheets {format_names([sheet.title for sheet in sheets])}, "
            "expected one. Hide the other worksheets, or save the one to read as its own file."
        )
    return sheets[0]


def _has_wide_row(sheet: Any, min_fields: int) -> bool:
    return any(sum(map(bool, row)) >= min_fields for row in _iter_rows(sheet))


def _iter_rows(sheet: Any) -> Iterator[list[str]]:
    """Yields the text of each row, up to its last cell with a value."""
    sheet.reset_dimensions()  # Some writers store a wrong size, which would truncate the rows.
    for row in itertools.islice(sheet.values, _MAX_SHEET_ROWS):
        values = list(row)
        while values and values[-1] is None:
            values.pop()
        yield [_format_cell(value) for value in values]


def _iter_row_chunks(file: InputFile, sheet: Any) -> Iterator[RowChunk]:
    rows = _iter_rows(sheet)
    row_number = 1
    while chunk := list(itertools.islice(rows, ROW_CHUNK_SIZE)):
        yield transpose_rows(
            str(file.path), row_number + np.arange(len(chunk)), pa.array(chunk, ROW_TYPE), "row"
        )
        row_number += len(chunk)


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        return unescape(value)  # A control character is stored as an escape, such as _x000D_.
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")  # Excel has no separate type for dates.
    return "" if value is None else str(value)
