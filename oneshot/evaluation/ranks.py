"""The rank of an answer among its negatives. Every reported rank comes from this function."""

from torch import Tensor

from oneshot.models import check_no_nan


def compute_ranks(positive_scores: Tensor, negative_scores: Tensor) -> Tensor:
    """Computes the 1-based rank of each positive among its negatives. Ties get the mean rank.

    Args:
        positive_scores: Float32 scores, where higher is better, shape [num_answers]. Positives are not
            compared with each other.
        negative_scores: Shape [num_answers, num_negatives], with -inf for filtered entities.

    Returns:
        Float ranks, shape [num_answers].

    Raises:
        OneshotError: If any score is NaN.
    """
    check_no_nan(positive_scores)
    check_no_nan(negative_scores)
    threshold = positive_scores[:, None]
    # In-place comparison keeps float32, which the CPU sums several times faster than bool.
    num_greater = negative_scores.clone().gt_(threshold).sum(dim=1)
    num_greater_equal = negative_scores.clone().ge_(threshold).sum(dim=1)
    return 1 + (num_greater + num_greater_equal) / 2
