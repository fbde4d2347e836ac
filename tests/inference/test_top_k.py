import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oneshot.inference.top_k import TopKOptions


@given(seed=st.integers(0, 999), num_entities=st.integers(1, 30), include_known=st.booleans())
def test_top_k_orders_by_score_then_id(seed, num_entities, include_known):
    rng = np.random.default_rng(seed)
    scores = rng.integers(-2, 3, num_entities).astype(np.float32)
    known_mask = rng.random(num_entities) < 0.3
    answer_ids = rng.integers(num_entities, size=rng.integers(1, 9))
    eligible_keys = sorted((-scores[index], index) for index in np.flatnonzero(~known_mask | include_known))
    options = TopKOptions(k=3, include_known=include_known)

    expected_ranks = [
        1 + sum(key < (-scores[answer], answer) for key in eligible_keys) for answer in answer_ids
    ]
    assert options.compute_answer_ranks(scores, known_mask, answer_ids).tolist() == expected_ranks
    assert options.select_top_k(scores, known_mask).tolist() == [index for _, index in eligible_keys[:3]]
