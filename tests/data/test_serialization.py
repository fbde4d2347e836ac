import json
import os
from dataclasses import replace

import numpy as np
import pytest

from oneshot import checksums
from oneshot.data import load_dataset
from oneshot.data.serialization import load_graph, save_graph
from oneshot.errors import OneshotError


@pytest.fixture
def saved_graph(rows, tmp_path):
    """A graph with a generated valid split and every optional field, saved in `tmp_path`."""
    graph = load_dataset(rows[:56], test=rows[56:], labels={"e0": "Origin"})
    negatives = np.arange(24, dtype=np.int32).reshape(2, 4, 3) % 12
    graph = replace(graph, negatives={"test": negatives}, entity_types=np.arange(12) % 2)
    save_graph(graph, tmp_path)
    return graph


def test_load_graph_restores_every_field(saved_graph, tmp_path):
    graph = load_graph(tmp_path)
    assert graph.has_same_data(saved_graph)
    assert graph.vocabulary == saved_graph.vocabulary
    assert graph.summary() == saved_graph.summary()
    assert graph.generated_splits == ("valid",)
    assert graph.train.dtype == np.int64
    assert np.array_equal(graph.entity_types, saved_graph.entity_types)
    assert np.array_equal(graph.negatives["test"], saved_graph.negatives["test"])


def test_load_graph_without_generated_splits_uses_migration_or_none(saved_graph, tmp_path):
    path = tmp_path / "graph.json"
    metadata = json.loads(path.read_text())
    del metadata["generated_splits"], metadata["checksum"]
    path.write_text(json.dumps(metadata))
    assert load_graph(tmp_path).generated_splits == ()
    graph = load_graph(tmp_path, lambda metadata: metadata | {"generated_splits": ["valid"]})
    assert graph.generated_splits == ("valid",)


@pytest.mark.parametrize("value", [["train"], "valid", None])
def test_load_graph_rejects_invalid_generated_splits(saved_graph, tmp_path, value):
    with pytest.raises(OneshotError, match=r"graph\.json is missing or damaged: generated_splits must be"):
        load_graph(tmp_path, lambda metadata: metadata | {"generated_splits": value})


def test_load_graph_rejects_negatives_of_wrong_shape(saved_graph, tmp_path):
    np.save(tmp_path / "test_negatives.npy", np.zeros((2, 5, 3), np.int32))
    with pytest.raises(OneshotError, match=r"test_negatives\.npy .* must have shape \(2, 4, num_negatives\)"):
        load_graph(tmp_path)


@pytest.mark.parametrize("block_bytes", [2**18, 8])  # With small blocks, the file is sampled.
def test_load_graph_rejects_changed_negatives(saved_graph, tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(checksums, "NUM_SAMPLED_BLOCKS", 4)
    monkeypatch.setattr(checksums, "SAMPLED_BLOCK_BYTES", block_bytes)
    save_graph(saved_graph, tmp_path)
    assert np.array_equal(load_graph(tmp_path).negatives["test"], saved_graph.negatives["test"])
    np.save(tmp_path / "test_negatives.npy", np.zeros_like(saved_graph.negatives["test"]))
    with pytest.raises(OneshotError, match=r"test_negatives\.npy is missing or damaged: its checksum"):
        load_graph(tmp_path)


def test_interrupted_save_graph_keeps_negatives(saved_graph, tmp_path, monkeypatch):
    def raise_interrupt(source, destination):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "link", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_graph(load_graph(tmp_path), tmp_path)
    assert np.array_equal(load_graph(tmp_path).negatives["test"], saved_graph.negatives["test"])


def test_repeated_save_graph_links_negatives_without_temporary_files(saved_graph, tmp_path):
    source_path = tmp_path / "test_negatives.npy"
    source_path.chmod(0o444)
    output_directory = tmp_path / "copy"
    output_directory.mkdir()
    for _ in range(2):
        save_graph(load_graph(tmp_path), output_directory)
        assert (output_directory / source_path.name).samefile(source_path)
        assert not list(output_directory.glob(".*"))
