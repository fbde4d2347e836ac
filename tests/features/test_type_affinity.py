import numpy as np
import pytest

from oneshot.features import GraphContext, type_affinity
from tests.support.graphs import generate_random_triples


@pytest.mark.parametrize("max_overlap_size", [0, 10**6], ids=["per_batch", "precomputed"])
def test_compute_relation_weights_matches_definition(monkeypatch, max_overlap_size):
    monkeypatch.setattr(type_affinity, "MAX_OVERLAP_SIZE", max_overlap_size)
    monkeypatch.setattr(type_affinity, "MAX_OVERLAP_SIZE_PER_ANSWER", 0)
    answer_counts = GraphContext(generate_random_triples(0, 20, 4, 30), 20, 4).answer_counts
    is_answer = (answer_counts.toarray() > 0).astype(float)  # [num_entities, 2 * num_relations]
    overlap = is_answer.T @ is_answer / is_answer.sum(axis=0)

    relation = np.array([5, 0, 5, 7])
    index = type_affinity.TypeAffinityIndex(answer_counts)
    np.testing.assert_allclose(index.compute_relation_weights(relation), overlap[relation], rtol=1e-5)
