import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from hypothesis import given

from oneshot.data.queries import to_queries
from oneshot.features import GraphContext
from oneshot.features.type_affinity import TypeAffinityBoost
from tests.support.graphs import NUM_RELATIONS, generate_random_triples, random_graphs


@given(random_graphs())
def test_score_multiplier_matches_definition(graph):
    triples, num_entities = graph
    weight = 7
    relations = np.arange(2 * NUM_RELATIONS)
    queries = to_queries(triples, NUM_RELATIONS)
    answer_sets = [set(queries[queries[:, 1] == relation, 2]) for relation in relations]
    expected = np.ones((len(relations), num_entities))
    for relation, entity in np.ndindex(expected.shape):
        overlaps = [
            len(answers & answer_sets[relation]) / len(answers)
            for answers in answer_sets
            if entity in answers
        ]
        if overlaps:
            expected[relation, entity] += weight * np.mean(overlaps)
    for _, relation, known_answer in queries[queries[:, 0] == 0]:
        expected[relation, known_answer] = 1

    context = GraphContext(triples, num_entities, NUM_RELATIONS, type_affinity_weight=weight)
    sampled = context.sample_subgraphs(np.zeros_like(relations), relations)
    multiplier = sampled.score_multiplier
    np.testing.assert_allclose(multiplier.to_dense(), expected, rtol=1e-5)
    n_id = np.random.default_rng(0).integers(num_entities, size=(len(relations), 9))
    factors = multiplier[1:].gather_factors(torch.from_numpy(n_id[1:]))
    np.testing.assert_allclose(factors, np.take_along_axis(expected, n_id, axis=1)[1:], rtol=1e-5)


def test_push_with_type_affinity_finds_distant_answers_without_dense_multiplier(monkeypatch):
    """Entity 0 begins a path of 5,000 edges. The heads of relation 1 are 100 leaves at its end."""
    path = np.arange(5000)
    leaves = np.arange(5001, 5101)
    edges = [(path, 0, path + 1), (leaves, 1, 5000), (np.arange(2000, 4000), 2, np.arange(2000) % 10 + 1000)]
    triples = np.vstack([np.column_stack(np.broadcast_arrays(*columns)) for columns in edges])
    context = GraphContext(triples, 5101, 3, solver="push", max_nodes=1000, type_affinity_weight=1e6)
    monkeypatch.delattr(TypeAffinityBoost, "compute_columns")
    query = np.array([0]), np.array([4])

    (subgraph,) = context.sample_subgraphs(*query).subgraphs
    (plain_subgraph,) = context.replace(type_affinity_weight=0).sample_subgraphs(*query).subgraphs

    assert np.isin(leaves, subgraph.n_id).all()
    assert not np.isin(leaves, plain_subgraph.n_id).any()


def test_replace_shares_indexes_and_leaves_original_unchanged():
    context = GraphContext(generate_random_triples(0, 50, 3, 300), 50, 3, max_nodes=5)
    relation_ratios = context.relation_ratios.copy()
    relation_ratios[1] = [0.4, 1.0]
    variant = context.replace(type_affinity_weight=2.0, relation_ratios=relation_ratios)

    assert variant.answer_index is context.answer_index
    assert variant.sampler is context.sampler
    entity = np.array([0, 0])
    relation = np.array([0, 1])
    variant_queries = variant.sample_subgraphs(entity, relation)
    assert [len(subgraph.n_id) for subgraph in variant_queries.subgraphs] == [5, 20]
    assert variant_queries.score_multiplier is not None
    assert variant.max_subgraph_nodes == 20

    original_queries = context.sample_subgraphs(entity, relation)
    assert [len(subgraph.n_id) for subgraph in original_queries.subgraphs] == [5, 5]
    assert original_queries.score_multiplier is None


def test_get_index_builds_once_across_threads():
    context = GraphContext(np.array([[0, 0, 1]]), 2, 1)
    num_threads = 4
    barrier = threading.Barrier(num_threads)

    def build_index(context):
        time.sleep(0.05)
        return object()

    def request_index(_):
        barrier.wait()
        return context.get_index(build_index)

    with ThreadPoolExecutor(num_threads) as pool:
        indexes = set(pool.map(request_index, range(num_threads)))
    assert len(indexes) == 1


def test_type_violation_mask_allows_all_types_for_relation_without_triples():
    context = GraphContext(np.array([[0, 0, 1]]), 3, 2, entity_types=np.array([0, 1, 1]))
    mask = context.get_type_violation_mask(np.array([0, 1, 2]), context.entity_ids)
    assert mask.tolist() == [[True, False, False], [False, False, False], [False, True, True]]
