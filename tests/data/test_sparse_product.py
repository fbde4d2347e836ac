import tracemalloc

import numpy as np
import pytest

from oneshot.data import sparse_product
from oneshot.data.split import split_triples
from oneshot.training.parallel_edges import ParallelEdgeFilter


def test_memory_is_linear_in_relations_between_one_pair():
    num_relations = 2000
    ring = [(2 + index, 0, 2 + (index + step) % 20) for index in range(20) for step in (1, 2, 3)]
    parallel = [(head, relation, 1 - head) for relation in range(1, num_relations) for head in (0, 1)]
    triples = np.array(ring + parallel)
    tracemalloc.start()
    try:
        train, valid, _ = split_triples("graph", triples, 2)
        ParallelEdgeFilter(train, valid, num_relations)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 25e6  # One float64 for each pair of relations alone takes 32 MB.


@pytest.mark.parametrize("block_entries", [1, 30, 10**6])
def test_block_size_changes_neither_inverse_nor_implied_relations(monkeypatch, block_entries):
    monkeypatch.setattr(sparse_product, "_BLOCK_ENTRIES", block_entries)
    pairs = [(index, (index + step) % 20) for index in range(20) for step in (1, 2, 3)]
    # Relation 2 is the inverse of relation 1. Relation 0 implies both, and neither implies it.
    triples = np.array(
        [(head, 0, tail) for head, tail in pairs[:20]]
        + [(head, 1, tail) for head, tail in pairs]
        + [(tail, 2, head) for head, tail in pairs]
    )
    _, test = split_triples("graph", triples, 1)
    forward_pairs = sorted(test[test[:, 1] == 1, ::2].tolist())
    assert forward_pairs
    assert forward_pairs == sorted(test[test[:, 1] == 2, ::-2].tolist())
    edge_filter = ParallelEdgeFilter(triples, valid=triples, num_relations=3)
    assert edge_filter.is_trivial.tolist() == (triples[:, 1] > 0).tolist()
