"""A wrapper of OGB's official evaluator, whose result a leaderboard submission must report."""

import sys

import numpy as np
import torch


class OGBEvaluator:
    """Accumulates the MRR that the `ogb` package computes. `add_scores` may be called from several threads.

    Args:
        name: The name of an OGB link prediction dataset, such as "ogbl-wikikg2".

    Attributes:
        version: The version of the `ogb` package.
    """

    def __init__(self, name: str) -> None:
        # If `outdated` is importable, importing ogb starts a thread that asks PyPI for a newer version.
        outdated_module = sys.modules.get("outdated")
        sys.modules["outdated"] = None  # type: ignore[assignment]
        try:
            import ogb
            from ogb.linkproppred import Evaluator
        finally:
            del sys.modules["outdated"]
            if outdated_module:
                sys.modules["outdated"] = outdated_module
        self.version: str = ogb.__version__
        self._evaluator = Evaluator(name)
        self._counts_and_sums: list[tuple[int, float]] = []

    def add_scores(self, positive_scores: np.ndarray, negative_scores: np.ndarray) -> None:
        """Ranks a chunk of answers. This method is a `ScoreCallback`.

        Args:
            positive_scores: Shape [num_answers].
            negative_scores: Shape [num_answers, num_negatives].
        """
        result = self._evaluator.eval(
            {"y_pred_pos": torch.from_numpy(positive_scores), "y_pred_neg": torch.from_numpy(negative_scores)}
        )
        reciprocal_rank_sum = float(result["mrr_list"].double().sum())
        self._counts_and_sums.append((len(positive_scores), reciprocal_rank_sum))

    @property
    def mrr(self) -> float:
        """The unweighted mean reciprocal rank of all answers so far."""
        num_answers, reciprocal_rank_sum = np.sum(self._counts_and_sums, axis=0)
        return float(reciprocal_rank_sum / num_answers)
