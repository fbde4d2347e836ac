"""Decisions from the validation history: which weights to keep, and when to stop."""

import math

from oneshot.training.state import History

MRR_NOISE_SCALE = 0.15  # The noise of an MRR difference is about this, divided by sqrt(num_queries).
EARLY_STOP_STEP_FACTOR = 3  # A run stops after this many times the steps that its best MRR needed.
MIN_BEST_STEP = 500  # An earlier best MRR counts as reached at this step, so that no run stops very early.


def should_save_as_best(history: History, mrr: float, num_queries: int) -> bool:
    """Returns whether the current weights replace the best weights.

    They do unless an earlier validation was better by more than the sampling noise, because a smaller lead
    is no reason to prefer weights that had less training.

    Args:
        history: The earlier validations.
        mrr: The validation MRR of the current weights.
        num_queries: The number of queries that `mrr` was measured on.
    """
    tolerance = MRR_NOISE_SCALE / math.sqrt(num_queries)
    return all(mrr >= row["valid_mrr"] - tolerance for row in history)


def should_stop_early(history: History) -> bool:
    """Returns whether the last validation in `history` came long after the one with the best MRR."""
    best_row = max(history, key=lambda row: row["valid_mrr"])
    return history[-1]["step"] >= EARLY_STOP_STEP_FACTOR * max(best_row["step"], MIN_BEST_STEP)
