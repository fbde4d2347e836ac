"""Reading text whose fields are delimited by tabs, commas, semicolons, vertical bars or spaces."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from oneshot.data.limits import MAX_FIELDS, MAX_LINE_LENGTH
from oneshot.data.readers.name_lookup import NamePredicate, ParseHints
from oneshot.data.readers.table import ROW_TYPE, STRING_TYPE, RowChunk, Table, build_table, transpose_rows
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError
from oneshot.result_format import ESCAPED_FORMULA, is_result_header

_DELIMITERS = "\t,;|"  # A space is a delimiter only if none of these is.
_QUOTED_FIELD = r'( *"([^"\t]|"")*" *|[\d.-]*)'  # Writers that quote all text leave numbers unquoted.
_FULLY_QUOTED_LINE = re.compile(rf'(?=.*"){_QUOTED_FIELD}(\t{_QUOTED_FIELD})+')
_FIELD_WITH_ESCAPED_QUOTES = '^"[^"]*(""[^"]*)+"$'
_FIRST_FIELD_BONUS = 5  # In characters. The first field counts more, since a label may end like a name.
_TRIPLE_WIDTH = 3


def read_delimited(file: InputFile, hints: ParseHints) -> Table:
    """Infers the delimiter and the quoting of a text file, and reads it.

    Raises:
        OneshotError: The delimiter is missing or ambiguous, a quote is unclosed, or a row is too wide.
    """
    delimiter = _find_result_delimiter(file.sample_lines[0])
    is_result = delimiter is not None
    if delimiter is None and hints.lookup is not None:
        delimiter = _infer_delimiter_from_names(file.sample_lines, hints.lookup.is_known)
    if delimiter is None:
        delimiter = _infer_delimiter_from_counts(file.path, file.sample_lines, hints.min_fields)
    # Between tabs a quote is part of a name, unless the writer is this package or has quoted every field.
    uses_quotes = delimiter != "\t" or is_result or _is_fully_quoted(file.sample_lines)
    chunks = _iter_row_chunks(file, delimiter, uses_quotes)
    table = build_table(str(file.path), map(_unescape_formulas, chunks) if is_result else chunks)
    if len(table) > 1 and table.codes[1, 1:].any() and table.get_nonempty_cells(0) == [str(len(table) - 1)]:
        table = replace(table[1:], has_count_line=True)
    if delimiter == " ":
        _check_equal_widths(table)
    return replace(table, delimiter=delimiter)


def _find_result_delimiter(first_line: str) -> str | None:
    """Returns the delimiter that splits `first_line` into the header of a result table, or None."""
    for delimiter in _DELIMITERS:
        if is_result_header(cell.strip('" ') for cell in first_line.split(delimiter)):
            return delimiter
    return None


def _is_fully_quoted(sample_lines: list[str]) -> bool:
    """Returns whether every tab-delimited text field is quoted, apart from those of a header."""
    lines = [line.rstrip("\t") for line in sample_lines if "\t" in line.strip()]
    if lines and '"' not in lines[0]:
        lines = lines[1:]
    return bool(lines) and all(map(_FULLY_QUOTED_LINE.fullmatch, lines))


def _iter_row_chunks(file: InputFile, delimiter: str, uses_quotes: bool) -> Iterator[RowChunk]:
    """Splits each block of `file` into fields. A quoted field may span lines and blocks."""
    line_number = 0
    incomplete_row = b""
    for block in file.iter_blocks():
        if not incomplete_row:
            line_number = block.first_line_number
        content = incomplete_row + block.content
        has_quotes = b'"' in content
        if columns := _parse_regular_rows(content, delimiter, uses_quotes and has_quotes):
            line_offsets = np.arange(len(columns[0]) + 1, dtype=np.int32)
            chunk = RowChunk(line_number + line_offsets[:-1], columns)
            incomplete_row = b""
        else:
            rows, line_offsets, incomplete_row = _parse_any_rows(
                content, delimiter, uses_quotes and has_quotes
            )
            chunk = transpose_rows(str(file.path), line_number + line_offsets[:-1], rows)
        if has_quotes and not uses_quotes and b'""' in content:
            chunk = RowChunk(chunk.row_numbers, [_unescape_quotes(column) for column in chunk.columns])
        yield chunk
        line_number += int(line_offsets[-1])
        if len(incomplete_row) > MAX_LINE_LENGTH:
            break
    if incomplete_row:
        raise OneshotError(
            f"{file.path}, line {line_number}: a quote opens and never closes. Close it, or use tabs."
        )


def _parse_regular_rows(content: bytes, delimiter: str, uses_quotes: bool) -> list[pa.Array] | None:
    """Returns the columns if each line is one row and all have one width. Arrow parses those much faster."""
    first_line = content[: content.find(b"\n")]
    width = (re.sub(rb'"[^"]*"', b"", first_line) if uses_quotes else first_line).count(
        delimiter.encode()
    ) + 1
    if delimiter == " " or width > MAX_FIELDS or (uses_quotes and b' "' in content):
        return None  # Arrow does not skip the spaces before a field.
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content + delimiter.encode() * (width - 1) + b"\n"),  # Detects an open quote.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + width),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=uses_quotes and '"', ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, STRING_TYPE), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if uses_quotes and len(table) != content.count(b"\n") + 1:
        return None
    return [column.combine_chunks()[:-1] for column in table.columns]


def _parse_any_rows(content: bytes, delimiter: str, uses_quotes: bool) -> tuple[pa.Array, np.ndarray, bytes]:
    """Parses rows that may differ in width or span lines.

    Returns:
        The list of fields of each complete row; the index of the line at which each of those rows starts,
        followed by their number of lines; and the text of a final row whose quote is still open.
    """
    if not uses_quotes:
        text_lines = pc.split_pattern(pa.array([content], STRING_TYPE), "\n").flatten()[:-1]
        if delimiter == " ":
            rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text_lines))
        else:
            rows = pc.split_pattern(text_lines, delimiter)
        return rows, np.arange(len(rows) + 1, dtype=np.int32), b""

    # The added blank line parses as the last row, unless an open quote consumes it.
    lines = [line.decode() for line in content.splitlines(keepends=True)] + ["\n"]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    fields: list[str] = []
    field_offsets = [0]
    line_offsets = [0]
    previous_limit = csv.field_size_limit(max(len(content) + 1, csv.field_size_limit()))
    try:
        for row in reader:
            fields += row
            field_offsets.append(len(fields))
            line_offsets.append(reader.line_num)
    finally:
        csv.field_size_limit(previous_limit)
    rows = pa.ListArray.from_arrays(field_offsets[:-1], pa.array(fields, STRING_TYPE), ROW_TYPE)
    return rows, np.array(line_offsets[:-1], np.int32), "".join(lines[line_offsets[-2] : -1]).encode()


def _unescape_quotes(column: pa.Array) -> pa.Array:
    """Reverses the CSV escaping of quotes, which spreadsheets and pandas apply between tabs too."""
    column = pc.utf8_trim_whitespace(column)
    unescaped = pc.replace_substring(pc.utf8_slice_codeunits(column, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(column, _FIELD_WITH_ESCAPED_QUOTES), unescaped, column)


def _unescape_formulas(chunk: RowChunk) -> RowChunk:
    """Removes the apostrophe that a result file puts before a name that a spreadsheet would evaluate."""
    columns = [pc.replace_substring_regex(column, ESCAPED_FORMULA.pattern, r"\1") for column in chunk.columns]
    return RowChunk(chunk.row_numbers, columns)


def _check_equal_widths(table: Table) -> None:
    """Rejects space-delimited rows of different widths, which show that some names contain spaces."""
    widths = np.count_nonzero(table.codes, axis=1)
    modal_width = np.bincount(widths).argmax()
    if widths[0] == modal_width - 1 > 1:  # R writes no title above its row names.
        widths[0] = modal_width
    if (widths != modal_width).any():
        row = int((widths != modal_width).argmax())
        raise OneshotError(
            f"{table.format_location(row)}: expected {modal_width} space-separated fields, "
            f"found {widths[row]}. If names contain spaces, put tabs or commas between the fields."
        )


def _infer_delimiter_from_names(sample_lines: list[str], is_known: NamePredicate) -> str | None:
    """Returns the delimiter that yields a known name on the most lines. A tab also means a single column."""

    def score_delimiter(delimiter: str) -> tuple[int, int]:
        """Returns the number of lines with a known name, and the total name length, which breaks ties."""
        lengths = []
        for line in sample_lines:
            cells = map(str.strip, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
            length = 0
            for column, cell in enumerate(cells):
                if is_known(cell):
                    length += len(cell) + (_FIRST_FIELD_BONUS if column == 0 else 0)
            lengths.append(length)
        return sum(map(bool, lengths)), sum(lengths)

    if sample_lines[0].strip().isdecimal():  # A count line may equal an entity id, and has no delimiter.
        sample_lines = sample_lines[1:] or sample_lines
    scores = {delimiter: score_delimiter(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if any(scores[best]) else None


def _infer_delimiter_from_counts(path: Path, sample_lines: list[str], min_fields: int) -> str:
    """Returns a tab if most lines have one, and else the delimiter that gives the most lines equal widths."""
    num_lines = len(sample_lines)
    if min_fields == 1 or 2 * sum("\t" in line.strip() for line in sample_lines) >= num_lines:
        return "\t"
    unquoted_lines = [re.sub(r'"[^"]*"', "_", line) for line in sample_lines]
    scores = {}
    for delimiter in _DELIMITERS:
        lines_by_width = Counter(line.count(delimiter) + 1 for line in unquoted_lines if delimiter in line)
        width, num_equal_lines = max(lines_by_width.items(), key=lambda item: item[::-1], default=(0, 0))
        scores[delimiter] = (num_equal_lines, width >= _TRIPLE_WIDTH, lines_by_width[_TRIPLE_WIDTH])
    best, second_best, *_ = sorted(scores, key=scores.__getitem__, reverse=True)

    num_words, num_equal_lines = Counter(len(line.split()) for line in unquoted_lines).most_common(1)[0]
    if num_words > 1 and num_equal_lines > 2 * sum(best in line for line in unquoted_lines):
        return " "
    if not any(scores[best]):
        raise OneshotError(
            f"{path}: found no tab, comma, semicolon, bar or space in lines such as "
            f"{sample_lines[0][:80]!r}. Put one of them between the fields."
        )
    if scores[best] == scores[second_best]:
        raise OneshotError(
            f"{path}: both {best!r} and {second_best!r} could be the separator. Quote the names, or use tabs."
        )
    return best
