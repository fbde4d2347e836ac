"""The ranking protocol, its metrics and the evaluation loop."""

from oneshot.evaluation.evaluator import RankResult, ScoreCallback, rank_answers, summarize_ranks
from oneshot.evaluation.metrics import Metrics, compute_metrics
from oneshot.evaluation.ranking_task import RankingTask
from oneshot.evaluation.ranks import compute_ranks

__all__ = [
    "Metrics",
    "RankResult",
    "RankingTask",
    "ScoreCallback",
    "compute_metrics",
    "compute_ranks",
    "rank_answers",
    "summarize_ranks",
]
