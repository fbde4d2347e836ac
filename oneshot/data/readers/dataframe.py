"""Reading a DataFrame, a Series, a mapping or a list of rows into a `Table`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from oneshot.data import limits
from oneshot.data.readers.table import (
    BINARY_VALUE,
    NESTED_VALUE,
    ROW_CHUNK_SIZE,
    STRING_TYPE,
    RowChunk,
    Table,
    build_table,
    to_arrow_array,
)
from oneshot.errors import OneshotError


def read_in_memory_table(source: Any) -> Table:
    """Reads a DataFrame, a Series, a mapping from names to labels, or an iterable of rows.

    Raises:
        OneshotError: `source` is not iterable, is empty, or has too many rows.
    """
    source_name = f"The {type(source).__name__}"
    if not isinstance(source, Iterable):
        raise OneshotError(f"{source_name} is neither a file's path, a DataFrame nor a list.")
    frame = _to_dataframe(source)
    limits.check_count(source_name, len(frame), limits.MAX_ROWS, "rows")
    has_default_columns = list(frame.columns) == list(range(frame.shape[1]))
    column_names = None if has_default_columns else list(map(str, frame.columns))
    return build_table(source_name, _iter_row_chunks(frame), "row", column_names)


def to_string_columns(frame: pd.DataFrame) -> list[pa.Array]:
    """Converts each column of `frame` to strings. A missing value becomes the empty string."""
    return [_to_string_array(column) for _, column in frame.items()]


def _to_dataframe(source: Any) -> pd.DataFrame:
    if isinstance(source, Mapping):
        return pd.DataFrame(source.items(), columns=["id", "label"], dtype=object)
    if isinstance(source, pd.Series | pd.DataFrame):
        return pd.DataFrame(source)
    rows = source.tolist() if hasattr(source, "tolist") else list(source)
    return pd.DataFrame(rows, dtype=object)


def _iter_row_chunks(frame: pd.DataFrame) -> Iterator[RowChunk]:
    for start in range(0, len(frame), ROW_CHUNK_SIZE):
        rows = frame.iloc[start : start + ROW_CHUNK_SIZE]
        if not rows.empty:
            yield RowChunk(rows.index.to_numpy(), to_string_columns(rows))


def _to_string_array(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.ArrowDtype):
        # pandas cannot convert these Arrow types to text.
        array = to_arrow_array(column)
        if pa.types.is_nested(array.type):
            return pa.array([NESTED_VALUE] * len(array), STRING_TYPE)
        if pa.types.is_string_view(array.type):
            return array.cast(STRING_TYPE).fill_null("")
        if pa.types.is_binary_view(array.type) or isinstance(array.type, pa.BaseExtensionType):
            column = pd.Series(array.to_pylist(), dtype=object)
    try:
        strings = column.astype("string[pyarrow]").fillna("")
        if column.dtype.kind == "f":
            # One missing value turns an integer column into floats, but the entity 7 is not named 7.0.
            strings = strings.str.removesuffix(".0")
        return to_arrow_array(strings).cast(STRING_TYPE)
    except UnicodeError:
        return pa.array([BINARY_VALUE] * len(column), STRING_TYPE)
