import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from oneshot.data import load_dataset
from oneshot.data.readers import formats
from oneshot.data.readers.formats import TableFormat, read_table
from oneshot.data.readers.queries import read_queries
from oneshot.data.readers.table import IN_MEMORY_FORMAT, STRING_TYPE, RowChunk, build_table
from oneshot.errors import OneshotError

TOY_MAGIC = b"TOY1"


def encode_toy_table(rows):
    return TOY_MAGIC + json.dumps(rows).encode()


def read_toy_table(file, hints):
    rows = json.loads(file.stream.read().removeprefix(TOY_MAGIC))
    columns = [pa.array(column, STRING_TYPE) for column in zip(*rows, strict=True)]
    return build_table(str(file.path), [RowChunk(1 + np.arange(len(rows)), columns)], row_unit="record")


TOY_FORMAT = TableFormat(
    "toy", (".toy",), lambda file: file.first_bytes.startswith(TOY_MAGIC), read_toy_table
)


def test_new_format_needs_only_table_entry(write_file, rows, get_named_triples, monkeypatch):
    write_file("data/train.toy", encode_toy_table(rows[:50]))
    write_file("data/valid.TOY.gz", gzip.compress(encode_toy_table(rows[50:56])))
    write_file("data/test.txt", rows[56:])
    write_file("data/entity_labels.toy", encode_toy_table([["e0", "Origin"]]))
    with pytest.raises(OneshotError, match="has no train"):
        load_dataset("data")

    monkeypatch.setattr(formats, "TABLE_FORMATS", (TOY_FORMAT, *formats.TABLE_FORMATS))
    graph = load_dataset("data")
    assert get_named_triples(graph) == rows
    assert graph.generated_splits == ()
    assert graph.vocabulary.labels == {"e0": "Origin"}
    assert read_table("data/train.toy", min_fields=3).format == "toy"

    queries = write_file("queries.toy", encode_toy_table([["Origin", "r1", "?"]]))
    assert read_queries(graph.vocabulary, queries).ids.tolist() == [[0, 0, -1]]
    queries = write_file("queries.toy", encode_toy_table([["e0", "r1", "?"], ["unknown", "r1", "?"]]))
    with pytest.raises(OneshotError, match="record 2: The graph has no entity 'unknown'"):
        read_queries(graph.vocabulary, queries)


@pytest.mark.parametrize(
    ("content", "expected_format"),
    [
        ("a,r,b\n", "delimited text"),
        ("<a> <r> <b> .\n", "RDF"),
        (pd.DataFrame({"head": ["a"], "relation": "r", "tail": "b"}).to_parquet(), "Parquet"),
    ],
    ids=["csv", "ntriples", "parquet"],
)
def test_read_table_detects_format_from_content(write_file, content, expected_format):
    table = read_table(write_file("f.txt", content), min_fields=3)
    assert table.format == expected_format
    assert table.get_row(0) == ["a", "r", "b"]


def test_read_table_marks_in_memory_source():
    assert read_table([["a", "r", "b"]], min_fields=3).format == IN_MEMORY_FORMAT
