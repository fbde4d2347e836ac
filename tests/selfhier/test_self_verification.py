import numpy as np
import pytest

from oneshot.selfhier import Proposals
from oneshot.selfhier.self_verification import select_threshold


@pytest.mark.parametrize(("best_count", "expected_count"), [(0, 0), (1, 1), (3, 3), (None, 0)])
def test_select_threshold_accepts_count_with_best_validation_mrr(best_count, expected_count):
    def compute_mrr(proposed_triples):
        return float(len(proposed_triples) == best_count)

    proposals = Proposals(np.zeros((5, 3), np.int64), np.array([4, 2, 2, 1, 1]))
    assert select_threshold(proposals, compute_mrr).num_accepted == expected_count


@pytest.mark.parametrize(
    ("triples", "counts", "num_accepted", "message"),
    [
        (np.zeros((2, 3), np.int64), np.ones((2, 1)), 0, "counts must have one dimension"),
        (np.zeros((3, 3), np.int64), np.ones(2), 0, r"triples must have shape \(2, 3\)"),
        (np.zeros((2, 3), np.float32), np.ones(2), 0, "triples must have dtype int64"),
        (np.zeros((2, 3), np.int64), np.ones(2), 3, "num_accepted must be from 0 to 2, got 3"),
    ],
)
def test_proposals_rejects_inconsistent_fields(triples, counts, num_accepted, message):
    with pytest.raises(ValueError, match=message):
        Proposals(triples, counts, num_accepted)
