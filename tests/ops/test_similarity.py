import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.data.queries import to_queries
from oneshot.ops.attribute_index import build_attribute_index
from oneshot.ops.gpu.similarity import GPUSimilarityIndex
from oneshot.ops.similarity import (
    FEATURE_SCALES,
    MIN_BUDGET,
    SimilarityIndex,
    build_candidate_hubs,
    compute_similarity_features,
    compute_similarity_features_reference,
    get_max_visits,
)
from oneshot.runtime.device import CPU
from tests.support.graphs import random_graphs


def build_index(triples, num_entities, num_relations, budget):
    attributes = build_attribute_index(to_queries(triples, num_relations), num_entities, num_relations)
    max_visits = get_max_visits(budget)
    return SimilarityIndex(
        attributes, build_candidate_hubs(attributes, max_visits), max_visits, num_relations
    )


def compute_with_tensor_operations(index, entity, relation, candidate_ids):
    return GPUSimilarityIndex(index, CPU).compute_features(entity, relation, torch.from_numpy(candidate_ids))


def generate_skewed_triples(rng, num_entities, num_triples):
    endpoints = (num_entities * rng.random((num_triples, 2)) ** [1.5, 4]).astype(np.int64)
    return np.unique(np.insert(endpoints, 1, rng.integers(3, size=num_triples), axis=1), axis=0)


@pytest.mark.parametrize("compute_features", [compute_similarity_features, compute_with_tensor_operations])
@given(graph=random_graphs(), seed=st.integers(0, 99), budget=st.sampled_from([0, 2**16]))
def test_similarity_features_are_exact_within_budget(compute_features, graph, seed, budget):
    triples, num_entities = graph
    triples = np.unique(triples, axis=0)
    rng = np.random.default_rng(seed)
    entity = rng.integers(num_entities, size=6)
    relation = rng.integers(6, size=6)
    candidate_ids = rng.permutation(num_entities)[: rng.integers(1, num_entities + 1)]

    actual = compute_features(build_index(triples, num_entities, 3, budget), entity, relation, candidate_ids)

    expected = [
        compute_similarity_features_reference(to_queries(triples, 3), num_entities, *query)[candidate_ids]
        for query in zip(entity, relation, strict=True)
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(seed=st.integers(0, 999), budget=st.sampled_from([MIN_BUDGET, 4 * MIN_BUDGET]))
def test_sampled_features_match_tensor_operations_for_any_batch_and_candidates(seed, budget):
    rng = np.random.default_rng(seed)
    num_entities = 200
    triples = generate_skewed_triples(rng, num_entities, 2000)
    index = build_index(triples, num_entities, 3, budget)
    entity = np.append([0, 0], rng.integers(num_entities, size=6))  # Entity 0 is the largest hub.
    relation = np.append([0, 3], rng.integers(6, size=6))
    all_ids = np.arange(num_entities)
    candidate_ids = rng.permutation(num_entities)[: rng.integers(1, num_entities)]

    expected = compute_with_tensor_operations(index, entity, relation, all_ids)
    actual = compute_similarity_features(index, entity[1:], relation[1:], candidate_ids)

    np.testing.assert_allclose(actual, expected[1:, candidate_ids], atol=1e-4)
    exact = compute_similarity_features(build_index(triples, num_entities, 3, 0), entity, relation, all_ids)
    assert not np.allclose(expected, exact, atol=0.1)


def test_sampled_confidence_reaches_every_member_of_hub_attribute():
    """Of 4,000 people in one country, the first 1,000 speak its language, and all speak another."""
    people = np.arange(3, 4003)
    edges = [(people, 0, 0), (people[:1000], 1, 1), (people, 1, 2)]
    triples = np.vstack([np.column_stack(np.broadcast_arrays(*columns)) for columns in edges])
    index = build_index(triples, 4003, 2, budget=4096)

    features = compute_similarity_features(index, np.array([1]), np.array([3]), people[1000:])

    confidence = np.expm1(features[0, :, 4].numpy()) / FEATURE_SCALES[4]
    np.testing.assert_allclose(confidence, 0.25, atol=0.01)


def test_similarity_features_match_worked_example():
    """Entities 0, 1 and 2 live in 5. Entities 1 and 2 speak 6. Entity 3 lives in 4 and speaks 7."""
    triples = np.array([[0, 0, 5], [1, 0, 5], [2, 0, 5], [3, 0, 4], [1, 1, 6], [2, 1, 6], [3, 1, 7]])
    index = build_index(triples, 8, 2, budget=0)

    # The queries are (0, speaks, ?) and (?, speaks, 6).
    features = compute_similarity_features(index, np.array([0, 6]), np.array([1, 3]), np.arange(8))

    tail_statistics, head_statistics = np.expm1(features.numpy()) / FEATURE_SCALES
    assert tail_statistics[6, [0, 2, 3]] == pytest.approx([2 / (2 + 3), 1, 1])
    assert head_statistics[0, [4, 5, 7]] == pytest.approx([2 / (2 + 3), 0.4**2, 2 / (3 + 3)])
    assert not tail_statistics[7].any()
    assert not head_statistics[3].any()
