"""Reading JSON Lines, or one JSON array, into a `Table`. Each record is an object or an array."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from oneshot.data import limits
from oneshot.data.readers.table import (
    NESTED_VALUE,
    ROW_CHUNK_SIZE,
    ROW_TYPE,
    RowChunk,
    Table,
    build_table,
    transpose_rows,
)
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError

# Numbers stay text, so that no digit of a long id is lost. Python writes a missing float as NaN.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: None)
_ARRAY_OF_RECORDS = re.compile(r"\s*\[\s*[{\[]")
_LAYOUT_HINT = 'Put one record on each line, such as {"head": "a", "relation": "r", "tail": "b"}.'


def read_json_records(file: InputFile) -> Table:
    """Reads one row from each record. The keys of objects are the column names.

    Raises:
        OneshotError: The file is not valid JSON, or its records are not all objects or all arrays.
    """
    records: Iterator[tuple[int, Any]]
    if _ARRAY_OF_RECORDS.match("".join(file.sample_lines[:2])):
        text = b"".join(block.content for block in file.iter_blocks()).decode()
        records = enumerate(_parse_json(file, text, first_line_number=1), 1)
        row_unit = "record"
    else:
        records = _iter_line_records(file)
        row_unit = "line"
    column_indices: dict[str, int] = {}
    try:
        table = build_table(
            str(file.path), _iter_row_chunks(file, records, row_unit, column_indices), row_unit
        )
    except UnicodeError as error:
        raise OneshotError(f"{file.path} has a \\u escape that is not a Unicode character.") from error
    return replace(table, column_names=list(column_indices) or None)


def _iter_line_records(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each line that is not blank."""
    for block in file.iter_blocks():
        for line_number, line in enumerate(block.content.decode().split("\n"), block.first_line_number):
            if line.strip():
                yield line_number, _parse_json(file, line, line_number)


def _parse_json(file: InputFile, text: str, first_line_number: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        line_number = first_line_number + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", error)
        raise OneshotError(
            f"{file.path}, line {line_number} is not valid JSON: {reason}. {_LAYOUT_HINT}"
        ) from error


def _iter_row_chunks(
    file: InputFile, records: Iterator[tuple[int, Any]], row_unit: str, column_indices: dict[str, int]
) -> Iterator[RowChunk]:
    """Converts numbered records to rows, and adds the keys that it finds to `column_indices`."""
    record_type = None
    while True:
        rows = []
        row_numbers = []
        for row_number, record in itertools.islice(records, ROW_CHUNK_SIZE):
            record_type = record_type or (list if isinstance(record, list) else dict)
            if not isinstance(record, record_type):
                raise OneshotError(
                    f"{file.path}, {row_unit} {row_number}: expected a JSON "
                    f"{'array' if record_type is list else 'object'}. {_LAYOUT_HINT}"
                )
            values: Any = record
            if isinstance(record, dict):
                for key in record:
                    column_indices.setdefault(key, len(column_indices))
                limits.check_count(str(file.path), len(column_indices), limits.MAX_FIELDS, "keys")
                values = map(record.get, column_indices)
            rows.append([value if type(value) is str else _format_value(value) for value in values])
            row_numbers.append(row_number)
        if not rows:
            return
        yield transpose_rows(str(file.path), np.array(row_numbers), pa.array(rows, ROW_TYPE), row_unit)


def _format_value(value: Any) -> str:
    """Formats null, a boolean, an array or an object."""
    if value is None:
        return ""
    return str(value) if isinstance(value, bool) else NESTED_VALUE
