import numpy as np
import pytest
import torch

from oneshot.features import GraphContext, SimilarityFeature
from oneshot.runtime import index_cache
from oneshot.runtime.index_cache import IndexCache
from tests.support.graphs import generate_random_triples

EDGES = np.arange(20).reshape(2, 10)


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(index_cache, "MIN_CACHED_EDGES", 10)
    monkeypatch.setattr(index_cache, "MAX_CACHE_BYTES", 10**6)
    monkeypatch.setattr(index_cache, "get_index_directory", lambda: tmp_path / "indexes")
    return tmp_path / "indexes"


def load_or_fill(value, name="index", edges=EDGES, num_nodes=20, enabled=True):
    """Returns the last element of the stored array, or else stores 400 kB of `value` and returns that."""
    cache = IndexCache(num_nodes, edges, enabled=enabled)
    return cache.load_or_build(name, lambda: np.full(50_000, value))[-1]


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"edges": EDGES[::-1].copy()}, {"num_nodes": 21}, {"enabled": False}]
)
def test_index_is_reused_only_for_same_graph_and_name(change):
    assert load_or_fill(1) == 1
    assert load_or_fill(2) == 1
    assert load_or_fill(3, **change) == 3


@pytest.mark.parametrize(
    "damage", [lambda data: data[:5000], lambda data: data[:5000] + bytes(8) + data[5008:]]
)
def test_damaged_index_is_replaced(cache_directory, damage):
    load_or_fill(1)
    (path,) = cache_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert load_or_fill(2) == 2
    assert load_or_fill(3) == 2


def test_unwritable_directory_disables_storage(cache_directory):
    cache_directory.touch()
    assert [load_or_fill(1), load_or_fill(2)] == [1, 2]


def test_size_limit_evicts_oldest_index(cache_directory):
    for name in "abc":
        load_or_fill(1, name)
    assert len(list(cache_directory.iterdir())) == 2
    assert load_or_fill(2, "c") == 1


def test_stored_context_gives_same_results_without_building(monkeypatch):
    def compute_results(triples, cache):
        context = GraphContext(triples, 50, 3, solver="push", type_affinity_weight=5, cache=cache)
        queries = context.sample_subgraphs(np.arange(6), np.arange(6))
        features = SimilarityFeature(128).compute_values(context, queries, context.entity_ids)
        return queries.subgraphs.e_id, features, context.device_tensors.in_largest_component

    triples = generate_random_triples(0, 50, 3, 300)
    compute_results(triples * [1, 0, 1], cache=True)  # The same edges with other relations.
    expected = compute_results(triples, cache=False)
    compute_results(triples, cache=True)
    monkeypatch.delattr(index_cache, "_save_index")
    torch.testing.assert_close(compute_results(triples, cache=True), expected, rtol=0, atol=0)
