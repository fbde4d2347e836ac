import bz2
import shlex

import pandas as pd
import pytest

from oneshot.data import load_dataset
from oneshot.errors import OneshotError

# The names are numbers too, so that only the layout tells which column has the ids.
ENTITIES = [str(12 - index) for index in range(13)]
RELATIONS = ["feeds on", "follows"]
SPLIT_ROWS = {"train": slice(50), "valid": slice(50, 56), "test": slice(56, 60)}


@pytest.fixture
def id_rows(rows):
    return [[name[1:] for name in row] for row in rows]


@pytest.fixture
def write_openke_directory(write_file, id_rows):
    def write_lines(name, lines):
        write_file(f"a/{name}2id.txt", "\n".join([str(len(lines)), *lines]))

    def write_openke_directory():
        for split, indices in SPLIT_ROWS.items():
            write_lines(split, [f"{head} {tail} {relation}" for head, relation, tail in id_rows[indices]])
        for name, names in (("entity", ENTITIES), ("relation", RELATIONS)):
            write_lines(name, [f"{name}\t{index}" for index, name in enumerate(names)][::-1])

    return write_openke_directory


@pytest.mark.parametrize("layout", ["OpenKE", "LibKGE"])
def test_id_layout_takes_names_from_id_files(write_file, write_openke_directory, id_rows, layout):
    if layout == "OpenKE":
        write_openke_directory()
    else:
        for split, indices in SPLIT_ROWS.items():
            write_file(f"a/{split}.del", id_rows[indices])
        write_file("a/valid_without_unseen.del", id_rows[50:52])
        for name, names in (("entity", ENTITIES), ("relation", RELATIONS)):
            write_file(f"a/{name}_ids.del", [[str(index), name] for index, name in enumerate(names)])
    graph = load_dataset("a")
    assert (graph.vocabulary.entities, graph.vocabulary.relations) == (ENTITIES, RELATIONS)
    for split, indices in SPLIT_ROWS.items():
        assert getattr(graph, split).astype(str).tolist() == id_rows[indices]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("feeds\t0\n", "'1', which its relation2id.txt lacks"),
        ("feeds\t0\nfeeds\t1\n", "line 2: expected a new integer id in column 2 and a new name"),
        ("feeds\t0\nfollows\t0\n", "line 2: expected a new integer id"),
        ("0\tfeeds\n1\tfollows\n", "line 1: expected a new integer id in column 2"),
    ],
)
def test_invalid_id_file_is_rejected(write_file, write_openke_directory, content, message):
    write_openke_directory()
    write_file("a/relation2id.txt", content)
    with pytest.raises(OneshotError, match=message):
        load_dataset("a")


def test_standard_layout_has_priority(write_split_files, write_openke_directory, rows, get_named_triples):
    write_openke_directory()
    assert get_named_triples(load_dataset(write_split_files("a"))) == rows


def test_directory_applies_relation_labels_and_encoding(write_file, write_split_files):
    write_split_files("a")
    write_file("a/relation_labels.tsv", "r0\taimé\nr1\tsuit\n".encode("cp1252"))
    write_file("a/entities.txt", "\n".join(["Zoë", *(f"e{i}" for i in range(12))]).encode("cp1252"))
    vocabulary = load_dataset("a", encoding="cp1252").vocabulary
    assert vocabulary.relation_labels == {"r0": "aimé", "r1": "suit"}
    assert vocabulary.entities[0] == "Zoë"


def test_directory_uses_splits_in_any_format(write_file, rows, get_named_triples):
    frame = pd.DataFrame(rows, columns=["head", "relation", "tail"])
    write_file("a/train.parquet/part-0.parquet", frame[:20].to_parquet())
    write_file("a/train.parquet/part-1.parquet", frame[20:50].to_parquet())
    write_file("a/valid.jsonl", frame[50:56].to_json(orient="records", lines=True))
    write_file("a/test.txt.bz2", bz2.compress(frame[56:].to_csv(index=False).encode()))
    graph = load_dataset("a")
    assert (get_named_triples(graph), graph.generated_splits) == (rows, ())


@pytest.mark.parametrize(
    "name", ["test_triples.txt", "my Test.csv", "testing.tsv", "test.dat", "test2id.txt"]
)
def test_held_out_file_under_other_name_is_not_overlooked(write_file, rows, get_named_triples, name):
    write_file("a/train.txt", rows[:56])
    write_file(f"a/{name}", rows[56:])
    with pytest.raises(OneshotError, match=rf"no test file .* '{name}'.* to test\.txt") as error:
        load_dataset("a")
    dataset_flag, train_path, test_flag, test_path = shlex.split(str(error.value).rpartition(" pass ")[2])
    assert (dataset_flag, test_flag) == ("--dataset", "--test")
    assert get_named_triples(load_dataset(train_path, test=test_path), "test") == rows[56:]


def test_unrelated_files_do_not_prevent_generated_split(write_file, rows):
    for name in ("train.txt", "latest.txt", "test.py", "devices.csv", ".test.txt.swp"):
        write_file(f"a/{name}", rows)
    assert load_dataset("a").generated_splits == ("valid", "test")
