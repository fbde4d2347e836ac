import re
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import oneshot
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.builders import build_edge_masker
from oneshot.engine.families import build_model
from oneshot.engine.memory_plan import plan_memory
from oneshot.features import graph_context
from oneshot.runtime import memory
from oneshot.runtime.threads import use_num_threads
from tests.support.graphs import generate_random_triples, write_dataset, write_small_wikikg2
from tests.support.memory_limit import run_under_memory_limit


def mock_memory(monkeypatch, available_bytes, resident_bytes):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available_bytes))
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=resident_bytes))
    monkeypatch.setattr(psutil, "Process", lambda: process)


def make_graph(num_entities, num_relations, triples=None):
    if triples is None:
        triples = generate_random_triples(0, num_entities, num_relations, 1000)
    entities = [f"e{index}" for index in range(num_entities)]
    relations = [f"r{index}" for index in range(num_relations)]
    return KnowledgeGraph("graph", Vocabulary(entities, relations), triples[2:], triples[:1], triples[1:2])


def estimate_peak_bytes(graph, settings):
    with use_num_threads(1):
        return plan_memory(build_model(settings, graph), graph, settings).peak_bytes


def test_train_rejects_job_that_exceeds_memory_before_creating_directory(tmp_path, monkeypatch):
    write_small_wikikg2(tmp_path / "data")
    mock_memory(monkeypatch, available_bytes=2e8, resident_bytes=7e8)
    settings = {"node_ratio": 1, "width": 128, "layers": 32}
    with pytest.raises(oneshot.OneshotError, match=r"needs about .* Lower --rv"):
        oneshot.train("ogbl-wikikg2", data_dir=tmp_path / "data", out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_plan_memory_limits_threads_to_available_memory(demo_run, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    expected = plan_memory(demo_run.model, demo_run.graph, demo_run.settings)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    mock_memory(monkeypatch, available_bytes=expected.peak_bytes + 1, resident_bytes=0)
    assert plan_memory(demo_run.model, demo_run.graph, demo_run.settings) == expected


@pytest.mark.parametrize(("batch_size", "num_copies"), [(16, 10), (64, 13)])
def test_plan_memory_counts_relation_tables_with_optimizer_state(batch_size, num_copies):
    settings = oneshot.Settings(model="paper", layers=2, width=32, batch_size=batch_size)
    table_bytes = settings.layers * 2 * 5000 * settings.width * 4
    difference = estimate_peak_bytes(make_graph(100, 5001), settings)
    difference -= estimate_peak_bytes(make_graph(100, 1), settings)
    assert difference == pytest.approx(num_copies * table_bytes)


def test_plan_memory_counts_relation_embeddings_of_complex():
    graph = make_graph(100, 5000)
    difference = estimate_peak_bytes(graph, oneshot.Settings(embedding_width=1002))
    difference -= estimate_peak_bytes(graph, oneshot.Settings(embedding_width=2))
    assert difference == pytest.approx((100 + 2 * 5000) * 1000 * 4)


@pytest.mark.parametrize("model_name", ["gnn", "selfhier"])
def test_plan_memory_counts_largest_relation_ratio(monkeypatch, model_name):
    graph = make_graph(100_000, 2)
    settings = oneshot.Settings(model=model_name, max_nodes=10, width=128)
    relation_ratios = {"r0": {"tail": [0.001, 1.0]}, "r1": {"head": [0.9, 1.0]}}
    tuned_settings = replace(settings, relation_ratios=relation_ratios)
    expected = estimate_peak_bytes(graph, settings.with_overrides({"node_ratio": 0.9}))
    assert estimate_peak_bytes(graph, tuned_settings) == expected

    mock_memory(monkeypatch, available_bytes=estimate_peak_bytes(graph, settings), resident_bytes=0)
    with pytest.raises(oneshot.OneshotError, match=r"Lower relation_ratios\['r1'\]"):
        estimate_peak_bytes(graph, tuned_settings)


@pytest.mark.parametrize(
    ("limit_bytes", "subject"), [(10**7, "A part of the model"), (6 * 10**8, "This job")]
)
def test_cgroup_limit_rejects_large_model(tmp_path, monkeypatch, limit_bytes, subject):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{limit_bytes}\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    mock_memory(monkeypatch, available_bytes=1e12, resident_bytes=1e8)
    with pytest.raises(oneshot.OneshotError, match=rf"{subject} needs .*memory\.max.* Lower --set width"):
        estimate_peak_bytes(make_graph(100, 10_000), oneshot.Settings())


def test_masking_round_memory_is_not_quadratic_in_relations_of_one_pair():
    num_relations = 2000
    triples = np.array([(0, relation, 1) for relation in range(num_relations)])
    masker = build_edge_masker(make_graph(2, num_relations, triples), oneshot.Settings(focus=50))
    build_edge_masker(make_graph(2, 3), oneshot.Settings(focus=50)).get_round(0)  # Loads the kernels.
    tracemalloc.start()
    try:
        masker.get_round(0).context.get_index(graph_context._build_type_affinity_index)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100e6  # All pairs of relations would take 300 MB.


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(
    ("limit_name", "width", "expected_pattern"),
    [
        ("RLIMIT_AS", 1024, r"This job needs about .* RLIMIT_AS .* Lower --set width"),
        ("RLIMIT_DATA", 1024, r"This job needs about .* RLIMIT_DATA .* Lower --set width"),
        ("RLIMIT_AS", 32, r"The process ran out of memory\. RLIMIT_AS .* Lower --max-nodes"),
    ],
)
def test_train_under_rlimit_prints_one_error(tmp_path, limit_name, width, expected_pattern):
    triples = generate_random_triples(0, 100, 2, 300)
    dataset = write_dataset(tmp_path / "data", train=triples[10:], valid=triples[:5], test=triples[5:10])
    arguments = ["train", "--dataset", dataset, "--out", tmp_path / "run", "--device", "cpu", "--steps", 2]
    arguments += ["--max-nodes", 5, "--set", f"width={width}", "--set", "layers=24", "--set", "focus=0"]
    assert run_under_memory_limit(limit_name, arguments, tmp_path / "output.txt") == 1
    output = (tmp_path / "output.txt").read_text()
    assert re.match(f"Error: {expected_pattern}", output.splitlines()[-1])
    assert "Traceback" not in output


def test_build_model_in_concurrent_threads_gives_same_weights(demo_run):
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: build_model(demo_run.settings, demo_run.graph), range(16)))
    for model in models[1:]:
        torch.testing.assert_close(model.state_dict(), models[0].state_dict(), atol=0, rtol=0)
