"""Tests of the graph algorithms behind the paths: adjacency lists, rules, sampling and reachable mass."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneshot.data.queries import to_queries
from oneshot.ops.simple_paths import find_simple_paths, find_simple_paths_reference
from oneshot.selfhier.adjacency import AdjacencyBuilder, build_adjacency
from oneshot.selfhier.lookahead import compute_reachable_mass
from oneshot.selfhier.path_sampling import sample_training_paths
from oneshot.selfhier.rule_mining import NO_RULES, RuleSet, compute_rule_keys, mine_rules
from tests.support.graphs import generate_random_triples, random_graphs


def list_edges(adjacency):
    """Returns the (source, relation, target) tuples of `adjacency`, in its order."""
    source = np.repeat(np.arange(adjacency.num_nodes), np.diff(adjacency.indptr))
    return list(zip(source.tolist(), adjacency.relation.tolist(), adjacency.target.tolist(), strict=True))


@given(random_graphs(), st.integers(0, 999))
def test_find_simple_paths_on_adjacency_matches_reference(graph, rotation):
    triples, num_entities = graph
    adjacency = build_adjacency(triples[:50], num_entities, 3)
    edges = list_edges(adjacency)
    assert edges == sorted(map(tuple, to_queries(triples[:50], 3).tolist()))

    start = rotation % num_entities
    end = rotation // 7 % num_entities
    expected = find_simple_paths_reference(edges, start, end)
    all_paths = find_simple_paths(*adjacency, 3, start, end, rotation, len(expected) + 1).tolist()
    assert sorted(all_paths) == sorted(expected)
    shortest_paths = find_simple_paths(*adjacency, 3, start, end, rotation, 3).tolist()
    assert [path.count(-1) for path in shortest_paths] == [path.count(-1) for path in expected[:3]]


def test_build_induced_adjacency_keeps_edges_within_each_row():
    triples = generate_random_triples(0, 12, 3, 60)
    n_id = np.array([[4, 2, 9, 0], [7, 4, -1, -1]])
    adjacency = AdjacencyBuilder(triples, 12, 3, max_edges=60).build_induced_adjacency(n_id)
    expected = [
        (4 * row_index + row.index(source), relation, 4 * row_index + row.index(target))
        for row_index, row in enumerate(n_id.tolist())
        for source, relation, target in to_queries(triples, 3).tolist()
        if source in row and target in row
    ]
    assert list_edges(adjacency) == sorted(expected)


def test_mine_rules_finds_planted_rule_with_its_confidence():
    """Relation 2 follows from 0 and then 1 for 150 of the 200 heads, and relation 3 for 10 of them."""
    head = np.arange(200)
    columns_by_relation = [
        (head, 0, head + 200),
        (head + 200, 1, head + 400),
        (head[:150], 2, head[:150] + 400),
        (head[-10:], 3, head[-10:] + 400),
    ]
    triples = np.vstack([np.column_stack(np.broadcast_arrays(*columns)) for columns in columns_by_relation])
    rules = mine_rules(build_adjacency(triples, 600, 4), np.random.default_rng(0))
    confidence_by_key = dict(zip(rules.keys, rules.confidence, strict=True))

    def get_confidence(relation, body):
        return confidence_by_key.get(compute_rule_keys(relation, np.array([body]))[0])

    assert get_confidence(2, [0, 1, -1]) == get_confidence(6, [5, 4, -1]) == 0.75
    assert get_confidence(0, [2, 5, -1]) == 1
    assert get_confidence(3, [0, 1, -1]) is None  # Below MIN_CONFIDENCE.
    assert get_confidence(0, [3, 5, -1]) is None  # Below MIN_BODY_SUPPORT.
    assert get_confidence(2, [2, -1, -1]) is None  # A tautology.
    assert len(confidence_by_key) == 6


def test_sample_training_paths_takes_rules_first_then_balances_lengths():
    two_hop_triples = [triple for node in range(2, 10) for triple in ((0, node - 1, node), (node, 1, 1))]
    adjacency = build_adjacency(np.array([(0, 0, 1), (0, 9, 1), *two_hop_triples, (2, 1, 3)]), 10, 10)
    keys = compute_rule_keys(0, np.array([[5, 1, -1], [7, 1, -1], [7, 7, -1]]))
    rules = RuleSet(np.sort(keys), np.array([0.3, 0.6, 0.9])[np.argsort(keys)])
    paths = sample_training_paths(adjacency, 10, rules, (0, 0, 1), 6, np.random.default_rng(0)).tolist()
    assert paths[:2] == [[7, 8, 1, 1, -1, -1], [5, 6, 1, 1, -1, -1]]
    assert Counter(path.count(-1) for path in paths[2:]) == {0: 2, 2: 1, 4: 1}
    assert [9, 1, -1, -1, -1, -1] in paths


def test_sample_training_paths_falls_back_to_direct_path():
    adjacency = build_adjacency(np.array([(0, 0, 1)]), 2, 1)
    paths = sample_training_paths(adjacency, 1, NO_RULES, (0, 0, 1), 6, np.random.default_rng(0))
    assert paths.tolist() == [[0, 1, -1, -1, -1, -1]] * 6


@given(random_graphs())
def test_compute_reachable_mass_conserves_probability_of_reachable_entities(graph):
    triples, num_entities = graph
    adjacency = build_adjacency(triples, num_entities, 3)
    roots = np.array([0, num_entities - 1])
    probabilities = np.random.default_rng(0).random((2, num_entities), np.float32)
    mass, is_reachable = compute_reachable_mass(adjacency, roots, probabilities)
    for query_index, root in enumerate(roots):
        neighbors = [target for source, _, target in list_edges(adjacency) if source == root]
        expected_mass = probabilities[query_index] @ is_reachable[query_index]
        assert mass[0, :, query_index, neighbors].sum() == pytest.approx(expected_mass, rel=1e-4)
        assert is_reachable[query_index, [neighbor for neighbor in neighbors if neighbor != root]].all()
        assert not is_reachable[query_index, root]
