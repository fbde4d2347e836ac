import gzip
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from oneshot.data import load_dataset
from oneshot.errors import OneshotError


def test_directory_preserves_triple_order(write_split_files, rows, get_named_triples):
    graph = load_dataset(write_split_files("custom").name)
    assert get_named_triples(graph) == rows
    assert (graph.name, graph.num_entities, graph.num_relations) == ("custom", 12, 2)
    assert (graph.own_split, graph.fixed_relation_order) == (False, False)
    assert graph.summary() == [
        "custom: 12 entities, 2 relations; 50 train, 6 valid, 4 test triples.",
        *(
            f"Read {count} triples from custom/{split}.txt (columns head=1, relation=2, tail=3), "
            f"such as {example}."
            for split, count, example in (
                ("train", 50, "'e0', 'r1', 'e1'"),
                ("valid", 6, "'e10', 'r1', 'e11'"),
                ("test", 4, "'e11', 'r0', 'e1'"),
            )
        ),
        "Found no duplicates.",
        "The splits do not overlap.",
        "Every held-out entity and relation is seen in train.",
    ]
    assert graph.train.dtype == np.int64


def test_name_lists_define_ids(write_file, rows, get_named_triples):
    entities = ["unused", *(f"e{i}" for i in reversed(range(12)))]
    write_file("a/facts.txt", rows[:30])
    write_file("a/train.txt", rows[30:50])
    write_file("a/dev.tsv", rows[50:56])
    write_file("a/test.csv", "\n".join(map(",".join, rows[56:])))
    write_file("a/entities.txt.gz", gzip.compress("\n".join(entities).encode()))
    write_file("a/relations.txt", "r0\r\nr1\r\n\r\n")
    write_file("a/entity_labels.tsv", 'entity\tlabel\ne1\t"One", leading_rows\ne2\ngone\tGone\n')
    graph = load_dataset("a")
    assert get_named_triples(graph) == rows
    assert (len(graph.train), graph.fixed_relation_order) == (50, True)
    assert (graph.vocabulary.entities, graph.vocabulary.relations) == (entities, ["r0", "r1"])
    assert graph.vocabulary.labels == {"e1": '"One", leading_rows'}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("relations.txt", "r0\n", "'r1', which its relations.txt lacks"),
        ("relations.txt", "r0\nr1\nr0\n", "line 3: 'r0' is also on line 1"),
        ("relations.txt", "r0\n\nr1\n", "line 2: the line is blank"),
        ("dev.txt", "e0\tr0\te1\n", "more than one valid file"),
        ("test.txt", "e0\tr1\te1\n", "Every test triple .* also in train or valid"),
    ],
)
def test_invalid_directory_is_rejected(write_file, write_split_files, file, content, message):
    directory = write_split_files("a")
    write_file(f"a/{file}", content)
    with pytest.raises(OneshotError, match=message):
        load_dataset(directory)


def test_unsupported_split_file_is_not_ignored(write_file, rows):
    write_file("a/train.txt", rows)
    write_file("a/valid.xlsx", b"PK\x03\x04")
    with pytest.raises(OneshotError, match="spreadsheet"):
        load_dataset("a")


def test_duplicates_are_dropped_and_unseen_names_kept(write_file, rows, get_named_triples):
    unseen_triples = [["new", "r0", "e0"], ["e0", "r0_inverse", "e1"], rows[0][::-1]]
    write_file("a/train.txt", rows[:50] * 2)
    write_file("a/valid.txt", rows[48:56])
    write_file("a/test.txt", rows[55:] + unseen_triples + rows[-1:])
    graph = load_dataset("a")
    assert get_named_triples(graph) == rows + unseen_triples
    assert graph.notes[3:] == (
        "Dropped 50 duplicate triples from train.",
        "Dropped 1 duplicate triple from test.",
        "Dropped 2 valid triples also found in train.",
        "Dropped 1 test triple also found in train or valid.",
        "Kept 1 held-out triple whose ends train links in reverse.",
        "Kept 1 test triple with an entity unseen in train.",
        "Kept 1 test triple with a relation unseen in train.",
    )


def test_held_out_files_use_layout_of_training_file(write_file, rows, get_named_triples):
    swapped = [[h, t, r] for h, r, t in rows]
    files = {"valid": write_file("v", swapped[50:56]), "test": write_file("t", rows[56:])}
    train = write_file("a", [["head", "tail", "relation"], *swapped[:50]])
    assert get_named_triples(load_dataset(train, **files)) == rows
    train = write_file("a", [["drug", "effect", "illness"], *rows[:50]])
    with pytest.raises(OneshotError, match="v: The relations are in an entity column"):
        load_dataset(train, header=True, **files)
    files["valid"] = write_file("v", [["drug", "effect", "illness"], *rows[50:56]])
    assert get_named_triples(load_dataset(train, header=True, **files)) == rows
    files["valid"] = write_file("v", [["drug", "relation", "illness"], *rows[50:56]])
    with pytest.raises(OneshotError, match="v: line 1 may be a header"):
        load_dataset(rows[:50], **files)


@pytest.mark.parametrize(
    "leading_rows", [[["Zed", "met", "Z"]], [["a", "met", "b"], ["a", "link", "0"]], [["e1", "r", "e2"]]]
)
def test_leading_test_triples_with_unseen_names_are_kept(write_file, rows, get_named_triples, leading_rows):
    graph = load_dataset([*rows[:50], ["e0", "r", "e1"]], test=write_file("t", leading_rows + rows[56:]))
    assert get_named_triples(graph, "test") == leading_rows + rows[56:]


def test_leading_test_triple_with_unseen_title_word_needs_header_flag(write_file, rows, get_named_triples):
    test_rows = [["Zed", "name", "Z"], *rows[56:]]
    with pytest.raises(OneshotError, match="t: line 1 may be a header"):
        load_dataset(rows[:50], test=write_file("t", test_rows))
    assert get_named_triples(load_dataset(rows[:50], test="t", header=False), "test") == test_rows


@pytest.mark.parametrize(
    ("header_line", "train_has_header"),
    [("drug,type,disease", True), ("0,1,2", True), ("from,type,to", False), ("h,r,t", False)],
)
def test_header_of_known_names_is_not_read_as_triple(
    write_file, rows, get_named_triples, header_line, train_has_header
):
    rows = [[h[1:], {"r0": "type", "r1": "r"}[r], t[1:]] for h, r, t in rows]
    header = header_line.split(",")
    train = write_file("a", [header, *rows[:50]] if train_has_header else rows[:50])
    test = write_file("t", [header, *rows[56:]])
    if train_has_header:
        assert get_named_triples(load_dataset(train, test=test, header=True), "test") == rows[56:]
    else:
        with pytest.raises(OneshotError, match="t: line 1 may be a header"):
            load_dataset(train, test=test)
    shuffled = write_file("s", pd.DataFrame(rows[56:], index=[40, 7, 3, 9]).to_csv())
    assert get_named_triples(load_dataset(rows[:50], test=shuffled), "test") == rows[56:]


def test_generated_split_keeps_every_entity_in_train(write_file, rows, get_named_triples):
    rows += [["e0", "r0", f"leaf{i}"] for i in range(140)]
    graph = load_dataset(write_file("facts.tsv", rows))
    assert (graph.name, graph.own_split, len(graph.valid), len(graph.test)) == ("facts", True, 10, 10)
    assert sorted(get_named_triples(graph)) == sorted(rows)
    assert len(np.unique(graph.train[:, ::2])) == graph.num_entities


def test_generated_split_keeps_triple_with_its_reverse(write_file, rows, get_named_triples):
    graph = load_dataset(write_file("f.tsv", rows + [row[::-1] for row in rows]))
    test = get_named_triples(graph, "test")
    assert test
    assert sorted(test) == sorted(row[::-1] for row in test)


def test_generated_split_is_same_in_another_process(write_file, rows):
    path = write_file("f.tsv", rows)
    code = "from oneshot.data import load_dataset; print(load_dataset('f.tsv').test.tolist())"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == str(load_dataset(path).test.tolist())


def test_missing_valid_split_is_sampled_from_train(write_split_files, rows, get_named_triples):
    (write_split_files("a") / "valid.txt").unlink()
    graph = load_dataset("a")
    assert graph.own_split
    assert graph.generated_splits == ("valid",)
    assert get_named_triples(graph, "test") == rows[56:]
    assert sorted(get_named_triples(graph, "train", "valid")) == sorted(rows[:50])


def test_star_graph_cannot_be_split(write_file):
    with pytest.raises(OneshotError, match="Cannot split star"):
        load_dataset(write_file("star.tsv", [["hub", "r", f"e{i}"] for i in range(20)]))


def test_dataframe_gives_same_graph_as_file(write_file, rows, get_named_triples):
    frame = pd.DataFrame(rows, columns=["source", "relation", "target"]).assign(weight=1.0).iloc[:, ::-1]
    original_frame = frame.copy()
    expected = get_named_triples(load_dataset(write_file("f.tsv", rows)))
    assert (
        get_named_triples(load_dataset(frame))
        == get_named_triples(load_dataset(pd.DataFrame(rows)))
        == expected
    )
    assert frame.equals(original_frame)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([["a", "r", "b"], ["a", "r", None]]), "row 1: .*keep_default_na"),
        (pd.DataFrame({"x": ["a", "b"]}), "row 0: expected a head, a relation and a tail"),
        (pd.DataFrame(), "is empty"),
        (SimpleNamespace(edge_index=np.zeros((3, 2), int)), r"shape \[2, num_edges\]"),
        (SimpleNamespace(edge_index=[[0], [1]], edge_type=[0, 1]), r"shape \[1\]"),
        (SimpleNamespace(edge_index=[[0], [-1]]), "non-negative integers"),
        (SimpleNamespace(edge_index=[[0], [5]], num_nodes=5), "num_nodes is only 5"),
        ({"a": "b"}, "from this dict"),
        ("", "empty string"),
        (".", "has no train.txt"),
        ("nowhere/f.tsv", "no file or directory"),
        ("WN18R", "Did you mean 'WN18RR'"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(OneshotError, match=message):
        load_dataset(source)


def test_pyg_data_keeps_ids_and_masks(write_split_files):
    import torch
    from torch_geometric.data import Data

    triples = load_dataset(write_split_files("a")).train
    data = Data(
        edge_index=torch.tensor(triples[:, ::2].T), edge_type=torch.tensor(triples[:, 1]), num_nodes=15
    )
    graph = load_dataset(data)
    assert (graph.num_entities, graph.own_split, graph.vocabulary.entity_id("14")) == (15, True, 14)
    assert sorted(np.concatenate([graph.train, graph.valid, graph.test]).tolist()) == sorted(triples.tolist())

    edge_ids = torch.arange(50)
    data.update({"train_mask": edge_ids < 40, "val_mask": edge_ids == 40, "test_mask": edge_ids > 40})
    assert load_dataset(data).test.tolist() == triples[41:].tolist()


def test_import_loads_no_heavy_dependency():
    heavy_modules = {"pandas", "requests", "platformdirs", "pyarrow", "torch"}
    code = f"import sys, oneshot.data; print(sorted({heavy_modules} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("wn18rr", (40_943, 11, 86_835, 3_034, 3_134)),
        ("nell_v1_ind", (225, 14, 833, 101, 100)),
        ("umls", (135, 46, 5_216, 652, 661)),
    ],
)
def test_real_graphs_have_published_counts(shared_directory, name, counts):
    graph = load_dataset(name, data_dir=shared_directory / "data")
    assert (
        graph.num_entities,
        graph.num_relations,
        *map(len, (graph.train, graph.valid, graph.test)),
    ) == counts


def test_generated_split_keeps_triple_with_its_reverse_under_inverse_relation(
    write_file, rows, get_named_triples
):
    graph = load_dataset(write_file("f.tsv", rows + [[t, f"{r}_inverse", h] for h, r, t in rows]))
    train_pairs = {(h, t) for h, _, t in get_named_triples(graph, "train")}
    assert graph.num_relations == 4
    assert not train_pairs & {(t, h) for h, _, t in get_named_triples(graph, "test")}
