import numpy as np
import pytest
from hypothesis import given

from oneshot.data.queries import (
    MISSING_ID,
    AnswerIndex,
    invert_relation,
    is_inverse_relation,
    to_base_relation,
    to_directed_queries,
    to_directed_relation,
    to_forward_triple,
    to_forward_triples,
    to_queries,
)
from oneshot.errors import OneshotError
from tests.support.graphs import random_graphs

NUM_RELATIONS = 3


def test_directed_relation_ids_round_trip():
    directed = np.arange(2 * NUM_RELATIONS)
    base = to_base_relation(directed, NUM_RELATIONS)
    is_inverse = is_inverse_relation(directed, NUM_RELATIONS)
    assert base.tolist() == [0, 1, 2, 0, 1, 2]
    assert to_directed_relation(base, is_inverse, NUM_RELATIONS).tolist() == directed.tolist()
    assert invert_relation(directed, NUM_RELATIONS).tolist() == [3, 4, 5, 0, 1, 2]


@given(random_graphs())
def test_to_forward_triples_inverts_to_queries(graph):
    triples, _ = graph
    queries = to_queries(triples, NUM_RELATIONS)
    expected = np.vstack([triples, triples]).tolist()
    assert to_forward_triples(queries, NUM_RELATIONS).tolist() == expected
    assert [list(to_forward_triple(tuple(query), NUM_RELATIONS)) for query in queries] == expected


def test_to_directed_queries_inverts_only_head_queries():
    triples = np.array([[7, 1, MISSING_ID], [MISSING_ID, 1, 9], [7, 1, 9]])
    expected = [[7, 1, MISSING_ID], [9, 4, MISSING_ID], [7, 1, 9]]
    assert to_directed_queries(triples, NUM_RELATIONS).tolist() == expected


@given(random_graphs())
def test_answer_index_returns_answers_in_both_directions(graph):
    triples, num_entities = graph
    index = AnswerIndex(to_queries(triples, NUM_RELATIONS))
    entities, relations = np.divmod(np.arange(num_entities * 2 * NUM_RELATIONS), 2 * NUM_RELATIONS)
    expected_counts = {}
    for entity, relation, answers in zip(
        entities, relations, index.get_answers(entities, relations), strict=True
    ):
        tails = [t for h, r, t in triples.tolist() if (h, r) == (entity, relation)]
        heads = [h for h, r, t in triples.tolist() if (t, r + NUM_RELATIONS) == (entity, relation)]
        assert answers.tolist() == sorted(tails + heads)
        if len(answers):
            expected_counts[entity, relation] = len(answers)
    assert len(index) == len(expected_counts)
    assert list(map(tuple, index.unique_queries.T)) == list(expected_counts)
    assert index.num_answers.tolist() == list(expected_counts.values())


def test_answer_index_contains_ignores_out_of_range_ids():
    index = AnswerIndex(np.array([[0, 0, 1], [1, 0, 0]]))
    # The last two rows pack to the same key as [1, 0, 0].
    queries = np.array([[0, 0, 1], [1, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 2]])
    assert index.contains(queries).tolist() == [True, True, False, False, False]


def test_answer_index_rejects_ids_that_overflow_keys():
    with pytest.raises(OneshotError, match=r"too large: .* below 2\.3e\+18, got about 4\.6e\+18"):
        AnswerIndex(np.array([[2**30, 7, 2**30]]))
