"""Reading a Parquet file, or a directory of Parquet files, into a `Table`."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from oneshot.data import limits
from oneshot.data.readers.dataframe import to_string_columns
from oneshot.data.readers.table import ROW_CHUNK_SIZE, RowChunk, Table, build_table
from oneshot.data.readers.text_stream import InputFile
from oneshot.errors import OneshotError
from oneshot.formatting import format_names

_PANDAS_INDEX_PREFIX = "__index_level_"


def read_parquet(file: InputFile) -> Table:
    """Reads every column of a Parquet file as text, except for an unnamed pandas index.

    Raises:
        OneshotError: The file is corrupt, is empty, or has too many rows.
    """
    content = file.stream.read()
    try:
        parquet_file = ParquetFile(pa.BufferReader(content))
        limits.check_count(str(file.path), parquet_file.metadata.num_rows, limits.MAX_ROWS, "rows")
        column_names = _get_column_names(parquet_file.schema_arrow)
        batches = parquet_file.iter_batches(ROW_CHUNK_SIZE, columns=column_names)
        return build_table(str(file.path), _iter_row_chunks(batches), "row", column_names)
    except (pa.ArrowException, OSError) as error:
        raise OneshotError(f"{file.path} is a damaged or incomplete Parquet file: {error}") from error


def read_parquet_directory(directory: Path) -> Table:
    """Reads the Parquet files under `directory` as one table. A subdirectory KEY=VALUE adds a column.

    Raises:
        OneshotError: A file is corrupt, the files have different columns, or they have too many rows.
    """
    import pyarrow.dataset as ds

    try:
        # By default the types of partition keys are inferred, which would turn the name 007 into 7.
        keys = _find_partition_keys(directory)
        partitioning = ds.partitioning(pa.schema([(key, pa.string()) for key in keys]), flavor="hive")
        dataset = ds.dataset(directory, format="parquet", partitioning=partitioning)
        if not dataset.files:
            raise OneshotError(f"{directory} is a directory without Parquet files. Pass a file.")
        first_fragment, *other_fragments = dataset.get_fragments()
        expected_names = _get_column_names(first_fragment.physical_schema)
        for fragment in other_fragments:
            names = _get_column_names(fragment.physical_schema)
            if sorted(names) != sorted(expected_names):
                raise OneshotError(
                    f"{fragment.path} has the columns {format_names(names)}, but {first_fragment.path} has "
                    f"{format_names(expected_names)}. Pass one file, or a directory of one table's parts."
                )
        limits.check_count(str(directory), dataset.count_rows(), limits.MAX_ROWS, "rows")
        column_names = _get_column_names(dataset.schema)
        batches = dataset.to_batches(columns=column_names, batch_size=ROW_CHUNK_SIZE)
        return build_table(str(directory), _iter_row_chunks(batches), "row", column_names)
    except (pa.ArrowException, OSError) as error:
        raise OneshotError(f"Cannot read {directory} as a directory of Parquet files: {error}") from error


def _find_partition_keys(directory: Path) -> list[str]:
    """Returns the keys of the subdirectories that are named KEY=VALUE, the outermost first."""
    partitions = sorted(path for path in directory.rglob("*=*") if path.is_dir())
    return list(dict.fromkeys(path.name.partition("=")[0] for path in partitions))


def _get_column_names(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if not name.startswith(_PANDAS_INDEX_PREFIX)]


def _iter_row_chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[RowChunk]:
    row_number = 1
    for batch in batches:
        frame = batch.to_pandas(ignore_metadata=True, types_mapper=pd.ArrowDtype)
        yield RowChunk(row_number + np.arange(len(frame)), to_string_columns(frame))
        row_number += len(frame)
