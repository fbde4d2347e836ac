import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.errors import OneshotError
from oneshot.evaluation import compute_metrics, compute_ranks

SCORE_VALUES = st.sampled_from([-np.inf, -1, 0, 0.5, 2, np.inf])


@given(st.lists(SCORE_VALUES), st.lists(SCORE_VALUES))
def test_compute_ranks_matches_brute_force(positive_scores, negative_scores):
    expected = []
    for positive_score in positive_scores:
        sorted_scores = sorted([positive_score, *negative_scores], reverse=True)
        tied_ranks = [rank for rank, score in enumerate(sorted_scores, 1) if score == positive_score]
        expected.append(np.mean(tied_ranks))
    positives = torch.tensor(positive_scores, dtype=torch.float32)
    negatives = torch.tensor(negative_scores, dtype=torch.float32).repeat(len(positives), 1)
    assert compute_ranks(positives, negatives).tolist() == expected


def test_compute_ranks_gives_mean_rank_for_constant_scores():
    assert compute_ranks(torch.zeros(1), torch.zeros(1, 500)).tolist() == [251]


@pytest.mark.parametrize("nan_index", [0, 1])
def test_compute_ranks_rejects_nan(nan_index):
    scores = torch.tensor([1, 1, torch.inf])
    scores[nan_index] = torch.nan
    with pytest.raises(OneshotError, match="NaN"):
        compute_ranks(scores[:1], scores[None, 1:])


def test_compute_metrics_does_not_count_tie_at_top_as_hit_at_1():
    metrics = compute_metrics(
        ranks=np.array([1, 1.5, 10, 10.5]),
        in_subgraph=np.array([1, 1, 1, 0]),
        baseline_ranks=np.full(4, 4),
        split="test",
        side="both",
    )
    assert metrics.to_dict() == {
        "mrr": pytest.approx((1 + 1 / 1.5 + 0.1 + 1 / 10.5) / 4),
        "hits@1": 0.25,
        "hits@3": 0.5,
        "hits@10": 0.75,
        "queries": 4,
        "coverage": 0.75,
        "frequency_baseline_mrr": 0.25,
        "split": "test",
        "side": "both",
    }
