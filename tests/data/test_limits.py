import gzip
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneshot.data import limits, load_dataset
from oneshot.data.deduplication import find_first_occurrences
from oneshot.data.readers import delimited, text_stream
from oneshot.errors import OneshotError


def test_name_length_limit_is_inclusive(write_file, rows):
    name = "é" * limits.MAX_NAME_LENGTH
    graph = load_dataset(write_file("f.tsv", [*rows, ["e0", "r0", name]]))
    assert graph.vocabulary.entities[-1] == name
    with pytest.raises(OneshotError, match=r"no entity 'é+\.\.\.'. Did you mean"):
        graph.vocabulary.entity_id(name[1:])
    with pytest.raises(
        OneshotError, match=r"line 61: the tail 'é+\.\.\.' is longer than the limit of 32,767"
    ):
        load_dataset(write_file("f.tsv", [*rows, ["e0", "r0", name + "!"]]))


def test_overlong_line_is_rejected_before_its_end(write_file):
    truncated_gzip = gzip.compress(b"a,r,b\n" + b"x" * 20_000_000)[:-100]
    with pytest.raises(OneshotError, match="line 2 is past the limit"):
        load_dataset(write_file("f.gz", truncated_gzip))


def test_line_limit_is_checked_before_parsing(write_file, rows, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 10_000)
    monkeypatch.setattr(text_stream, "_BLOCK_SIZE", 1000)
    monkeypatch.setattr(delimited, "_iter_row_chunks", None)
    with pytest.raises(OneshotError, match="more than 10,000 lines"):
        load_dataset(write_file("f.tsv", rows * 1000))


@pytest.mark.parametrize(
    ("limit", "message"),
    [("ROWS", "rows"), ("ENTITIES", "entities"), ("RELATIONS", "relations"), ("KEY", "squared")],
)
def test_limits_apply_to_lists_and_parquet(write_file, rows, monkeypatch, limit, message):
    monkeypatch.setattr(limits, f"MAX_{limit}", 1)
    for source in (rows, write_file("f.parquet", pd.DataFrame(rows, columns=list("abc")).to_parquet())):
        with pytest.raises(OneshotError, match=message):
            load_dataset(source)


def test_entity_limit_is_checked_before_creating_names():
    with pytest.raises(OneshotError, match="more than 50,000,000 entities"):
        load_dataset(SimpleNamespace(edge_index=[[0], [10**12]]))


@given(st.lists(st.integers(-5, 20), min_size=1, max_size=40))
def test_find_first_occurrences_matches_list_index(keys):
    assert find_first_occurrences(np.array(keys)).tolist() == [keys.index(key) for key in keys]
