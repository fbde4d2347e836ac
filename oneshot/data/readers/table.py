"""A dictionary-encoded table of strings, which is the result of reading any source."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from oneshot.data.limits import MAX_FIELDS
from oneshot.errors import OneshotError

STRING_TYPE = pa.large_string()
ROW_TYPE = pa.list_(STRING_TYPE)
ROW_CHUNK_SIZE = 100_000  # Rows that are converted to text at a time.
IN_MEMORY_FORMAT = "in-memory"
"""The `Table.format` of a DataFrame, a mapping or a list."""
PARQUET_FORMAT = "Parquet"
RDF_FORMAT = "RDF"
"""The `Table.format` of every RDF syntax."""

# A name may not contain a zero byte, so a column with these placeholders is rejected only if it is used.
NESTED_VALUE = "\0 this value is a list or an object"
BINARY_VALUE = "\0 this column is not UTF-8 text"

_BATCH_BYTES = 256e6  # The text that is parsed before it is dictionary-encoded and released.
_FIRST_BATCH_FRACTION = 1 / 8  # A small first batch lets the encoding thread start early.
# One very wide row pads all rows of its chunk. These bound the number of cells that this may allocate.
_MAX_CELLS_PER_BYTE = 4
_MAX_EXTRA_CELLS = 1e6


class RowChunk(NamedTuple):
    """Consecutive rows of a source, as text.

    Attributes:
        row_numbers: The position of each row in the source, shape [num_rows].
        columns: One array of `STRING_TYPE` for each column.
    """

    row_numbers: np.ndarray
    columns: list[pa.Array]


class _EncodedChunk(NamedTuple):
    row_numbers: np.ndarray  # [num_rows]
    codes: np.ndarray  # [num_columns, num_rows]


@dataclass(frozen=True)
class Table:
    """Rows of exact strings, each unique string stored once. Rows and columns have no meaning yet.

    Attributes:
        source_name: The name of the source, for messages.
        codes: Indices into `dictionary`, int32 with shape [num_rows, num_columns]. Code 0 is the empty
            string, which pads short rows.
        dictionary: The unique strings, without surrounding whitespace.
        row_numbers: The position of each row in the source, shape [num_rows]. Blank rows are omitted.
        row_unit: The word that messages use for what `row_numbers` counts, such as "line".
        column_names: The column names, if the source stores them separately from its rows.
        delimiter: The field delimiter, if the source is delimited text.
        format: The name of the source's `TableFormat`, or `IN_MEMORY_FORMAT`.
        has_count_line: Whether the source began with a line that held only the number of rows, as OpenKE's
            files do. That line is not a row.
    """

    source_name: str
    codes: np.ndarray
    dictionary: pa.Array
    row_numbers: np.ndarray
    row_unit: str = "line"
    column_names: list[str] | None = None
    delimiter: str = ""
    format: str = IN_MEMORY_FORMAT
    has_count_line: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> "Table":
        return replace(self, codes=self.codes[rows], row_numbers=self.row_numbers[rows])

    def format_location(self, row: int) -> str:
        """Formats the location of the row with index `row`, such as "facts.csv, line 3"."""
        return f"{self.source_name}, {self.row_unit} {self.row_numbers[row]}"

    def get_row(self, row: int) -> list[str]:
        """Returns the strings of the row with index `row`."""
        return self.decode_strings(self.codes[row])

    def get_nonempty_cells(self, row: int) -> list[str]:
        """Returns the non-empty strings of the row with index `row`."""
        return [cell for cell in self.get_row(row) if cell]

    def decode_strings(self, codes: np.ndarray) -> list[str]:
        """Returns the string of each code in a one-dimensional array."""
        return self.dictionary.take(codes).to_pylist()

    def select_columns(self, columns: Sequence[int | None]) -> "Table":
        """Returns a table of these column indices. None or an out-of-range index gives an empty column."""
        codes = np.zeros((len(self), len(columns)), np.int32)
        for output_column, column in enumerate(columns):
            if column is not None and column < self.codes.shape[1]:
                codes[:, output_column] = self.codes[:, column]
        return replace(self, codes=codes)

    def map_column(self, column: int, function: Callable[[str], Any]) -> np.ndarray:
        """Applies `function` to a column, once for each unique string. The result has shape [num_rows]."""
        unique_codes, inverse = np.unique(self.codes[:, column], return_inverse=True)
        values = [function(string) for string in self.decode_strings(unique_codes)]
        return np.array(values or [0])[inverse]  # An empty list would give a float array.


def build_table(
    source_name: str,
    chunks: Iterable[RowChunk],
    row_unit: str = "line",
    column_names: list[str] | None = None,
) -> Table:
    """Builds a table from chunks of rows, without holding all of their text in memory.

    Args:
        source_name: The name of the source, for messages.
        chunks: The rows. Chunks may differ in their number of columns.
        row_unit: The word that messages use for a row.
        column_names: The column names, if the source stores them separately from its rows.

    Raises:
        OneshotError: Every row is blank.
    """
    dictionary = pa.array([""], STRING_TYPE)
    chunks = iter(chunks)
    encoded_chunks: list[_EncodedChunk] = []
    batch = _read_batch(chunks, _FIRST_BATCH_FRACTION * _BATCH_BYTES)
    with ThreadPoolExecutor(1) as executor:  # It encodes one batch while this thread parses the next.
        while batch:
            future = executor.submit(_encode_batch, dictionary, batch, encoded_chunks)
            # Each batch rehashes the dictionary, so batches grow with it to keep the total time linear.
            batch = _read_batch(chunks, max(_BATCH_BYTES, 2 * dictionary.nbytes))
            dictionary = future.result()
    pa.default_memory_pool().release_unused()

    num_rows = sum(len(chunk.row_numbers) for chunk in encoded_chunks)
    if num_rows == 0:
        raise OneshotError(f"{source_name} is empty.")
    # In column-major order, the zero pages beside a single overlong row are never allocated.
    num_columns = max(len(chunk.codes) for chunk in encoded_chunks)
    codes = np.zeros((num_columns, num_rows), np.int32)
    start = 0
    for chunk in encoded_chunks:
        stop = start + len(chunk.row_numbers)
        codes[: len(chunk.codes), start:stop] = chunk.codes
        start = stop
    row_numbers = np.concatenate([chunk.row_numbers for chunk in encoded_chunks])
    return Table(source_name, codes.T, dictionary, row_numbers, row_unit, column_names)


def transpose_rows(
    source_name: str, row_numbers: np.ndarray, rows: pa.Array, row_unit: str = "line"
) -> RowChunk:
    """Converts lists of fields to columns, and pads the shorter rows with empty strings.

    Args:
        source_name: The name of the source, for messages.
        row_numbers: The position of each row in the source, shape [num_rows].
        rows: An array of `ROW_TYPE`.
        row_unit: The word that messages use for a row.

    Raises:
        OneshotError: A row has too many fields.
    """
    offsets = rows.offsets.to_numpy()
    widths = np.diff(offsets)
    max_width = int(widths.max(initial=1))
    if max_width > MAX_FIELDS or max_width * len(rows) > _MAX_CELLS_PER_BYTE * rows.nbytes + _MAX_EXTRA_CELLS:
        raise OneshotError(
            f"{source_name}, {row_unit} {row_numbers[widths.argmax()]}: found {max_width:,} fields. "
            "Put one triple on each line, and quote a name that holds the separator."
        )
    columns = [
        rows.values.take(pa.array(offsets[:-1] + column, mask=widths <= column)).fill_null("")
        for column in range(max_width)
    ]
    return RowChunk(row_numbers, columns)


def to_arrow_array(column: Any) -> pa.Array:
    """Converts a pandas column to one contiguous Arrow array, without a copy if possible."""
    array = pa.array(column)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def dictionary_encode(dictionary: pa.Array, columns: list[pa.Array]) -> tuple[pa.Array, Iterator[np.ndarray]]:
    """Encodes string columns as indices into a shared dictionary.

    Args:
        dictionary: The unique strings so far. They keep their indices.
        columns: Non-empty string arrays.

    Returns:
        The dictionary with the new strings appended, and an iterator over the codes of each column.
    """
    _, *encoded_columns = pa.chunked_array([dictionary, *columns]).dictionary_encode().chunks
    if encoded_columns:
        dictionary = encoded_columns[0].dictionary
    return dictionary, (column.indices.to_numpy() for column in encoded_columns)


def _encode_batch(dictionary: pa.Array, batch: list[RowChunk], output: list[_EncodedChunk]) -> pa.Array:
    """Appends the non-blank rows of `batch` to `output`, empties `batch`, and returns the new dictionary."""
    all_columns = [column for chunk in batch for column in chunk.columns]
    dictionary, column_codes = dictionary_encode(dictionary, all_columns)
    for row_numbers, columns in batch:
        codes = np.stack([next(column_codes) for _ in columns])
        is_nonblank = codes.any(axis=0)
        if is_nonblank.all():
            output.append(_EncodedChunk(row_numbers, codes))
        else:
            output.append(_EncodedChunk(row_numbers[is_nonblank], codes[:, is_nonblank]))
    batch.clear()
    return dictionary


def _read_batch(chunks: Iterator[RowChunk], target_bytes: float) -> list[RowChunk]:
    """Takes chunks until their text exceeds `target_bytes`, and strips the whitespace around each cell."""
    batch = []
    num_bytes = 0
    for row_numbers, columns in chunks:
        if len(row_numbers) == 0:
            continue
        batch.append(RowChunk(row_numbers, [pc.utf8_trim_whitespace(column) for column in columns]))
        num_bytes += sum(column.nbytes for column in columns)
        if num_bytes > target_bytes:
            break
    return batch
