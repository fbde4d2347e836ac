import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.data.queries import AnswerIndex, to_queries
from oneshot.features.known_answers import locate_known_answers
from tests.support.graphs import generate_random_triples


@given(seed=st.integers(0, 999), num_candidates=st.integers(1, 20))
def test_located_cells_are_known_answers_for_few_or_many_candidates(seed, num_candidates):
    rng = np.random.default_rng(seed)
    triples = generate_random_triples(seed, 20, 2, 300)
    rows = set(map(tuple, to_queries(triples, 2).tolist()))
    entity = rng.integers(20, size=6)
    relation = rng.integers(4, size=6)
    candidate_ids = np.sort(rng.permutation(20)[:num_candidates])

    index = AnswerIndex.from_triples(2, triples)
    cells, is_answer = locate_known_answers(index, entity, relation, torch.from_numpy(candidate_ids))

    expected = [
        (*query, answer) in rows for query in zip(entity, relation, strict=True) for answer in candidate_ids
    ]
    assert set(cells[is_answer].tolist()) == set(np.flatnonzero(expected))
