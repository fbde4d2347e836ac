"""Prediction adds back the splits that loading generated, and never one that the user provided."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import oneshot
from oneshot.checksums import write_checksummed_json
from oneshot.data import load_dataset
from tests.support.graphs import generate_random_triples, write_dataset
from tests.support.named_triples import get_named_triples

SETTINGS = {"steps": 1, "width": 32, "layers": 2, "max_nodes": 20, "focus": 0}
TRIPLES = np.random.default_rng(0).permutation(np.unique(generate_random_triples(0, 30, 3, 160), axis=0))
HELD_OUT = {"valid": TRIPLES[:8], "test": TRIPLES[8:16]}
TRAIN = TRIPLES[16:]
SPLIT_CASES = [
    ((), ("valid", "test")),
    (("test",), ("valid",)),
    (("valid",), ("test",)),
    (("valid", "test"), ()),
]


def create_source(source_type, provided_splits, directory):
    """Returns the dataset and the keyword arguments that provide `provided_splits` in the given form."""
    splits = {"train": TRAIN} | {split: HELD_OUT[split] for split in provided_splits}
    if source_type == "directory":
        return write_dataset(directory, **splits), {}
    if source_type == "masks":
        triples = np.vstack(list(splits.values()))
        split_of_edge = np.repeat(list(splits), [len(rows) for rows in splits.values()])
        masks = {f"{split.replace('valid', 'val')}_mask": split_of_edge == split for split in splits}
        return SimpleNamespace(edge_index=triples[:, ::2].T, edge_type=triples[:, 1], **masks), {}
    write_dataset(directory, **splits)
    sources = {split: directory / f"{split}.txt" for split in splits}
    if source_type == "dataframes":
        columns = ["head", "relation", "tail"]
        sources = {split: pd.read_csv(path, sep="\t", names=columns) for split, path in sources.items()}
    return sources.pop("train"), sources


def find_known_splits(run, **options):
    """Returns the held-out splits of which `predict` reports any triple as known."""
    return tuple(
        split
        for split in HELD_OUT
        if run.predict(queries=get_named_triples(run.graph, split), **options)["known"].any()
    )


def update_graph_file(run_directory, **changes):
    """Rewrites graph.json without `generated_splits`, as in format version 1, and then applies `changes`."""
    path = run_directory / "graph.json"
    content = json.loads(path.read_bytes())
    del content["generated_splits"]
    write_checksummed_json(path, content | {"own_split": True} | changes)


@pytest.mark.parametrize("source_type", ["files", "directory", "dataframes", "masks"])
@pytest.mark.parametrize(("provided", "generated"), SPLIT_CASES)
def test_load_dataset_records_generated_splits(tmp_path, source_type, provided, generated):
    dataset, held_out = create_source(source_type, provided, tmp_path / "data")
    assert load_dataset(dataset, **held_out).generated_splits == generated


@pytest.mark.parametrize(("provided", "generated"), SPLIT_CASES)
def test_predict_and_explain_add_back_only_generated_splits(tmp_path, provided, generated):
    dataset, held_out = create_source("files", provided, tmp_path / "data")
    trained = oneshot.train(dataset, out=tmp_path / "run", **held_out, **SETTINGS)
    assert find_known_splits(trained) == generated

    run = oneshot.load(tmp_path / "run")
    assert find_known_splits(run, graph="all") == ("valid", "test")
    assert find_known_splits(run, graph="train") == ()
    assert find_known_splits(run) == generated
    assert find_known_splits(run, facts=[("new entity", "r0", "e0")]) == generated
    for split in HELD_OUT:
        head, relation, tail = get_named_triples(run.graph, split)[0]
        assert run.explain(head=head, relation=relation, tail=tail)[0].known == (split in generated)


@pytest.mark.parametrize(
    ("notes", "expected"),
    [
        (["Held out 5,000 valid triples and 5,000 test triples, with a fixed seed."], ("valid", "test")),
        (["Found no duplicates.", "Held out 1 valid triple, with a fixed seed."], ("valid",)),
        (["Held out 7 test triples, with a fixed seed."], ("test",)),
        (["Found no duplicates."], ()),
    ],
)
def test_load_infers_generated_splits_from_legacy_notes(tmp_path, notes, expected):
    run = oneshot.train(write_dataset(tmp_path / "data", train=TRAIN), out=tmp_path / "run", **SETTINGS)
    update_graph_file(run.path, notes=notes)
    assert find_known_splits(oneshot.load(run.path)) == expected


def test_load_rejects_invalid_generated_splits(tmp_path):
    run = oneshot.train(write_dataset(tmp_path / "data", train=TRAIN), out=tmp_path / "run", **SETTINGS)
    update_graph_file(run.path, generated_splits=["train"])
    with pytest.raises(oneshot.OneshotError, match=r"graph\.json"):
        oneshot.load(run.path)
