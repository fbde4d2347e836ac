"""The recall of an approximate top-k selection of PPR scores."""

from collections.abc import Iterable

import numpy as np

TIE_TOLERANCE = 1e-5  # A score within this relative distance of the k-th best ties with it.


def compute_recall(top_ids: Iterable[np.ndarray], converged_scores: np.ndarray, k: int) -> float:
    """Computes the mean fraction of each seed's true top `k` nodes that were selected.

    A selected node that ties with the k-th best counts as correct.

    Args:
        top_ids: The selected node ids of each seed, padded with -1. It may cover only the first seeds.
        converged_scores: The exact scores, shape [num_seeds, num_nodes].
        k: The number of nodes to find. It is lowered for a seed that reaches fewer nodes.
    """
    recalls = []
    for ids, scores in zip(top_ids, converged_scores, strict=False):
        num_expected = min(k, np.count_nonzero(scores))
        threshold = np.sort(scores)[-num_expected] * (1 - TIE_TOLERANCE)
        recalls.append(np.sum(scores[ids[ids >= 0]] >= threshold) / num_expected)
    return float(np.mean(recalls))
