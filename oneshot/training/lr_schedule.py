"""The warmup-stable-decay learning rate schedule.

It is a function of progress, which may be wall-clock time, so PyTorch's step schedulers do not apply.
"""

WARMUP_RATIO = 0.02  # The fraction of the budget over which the learning rate rises.
DECAY_RATIO = 0.5  # The final fraction of the budget, over which it falls.


def get_lr_multiplier(progress: float) -> float:
    """Returns the factor on the learning rate at `progress`, which runs from 0 to 1.

    The factor rises linearly from 0.1 to 1, stays at 1, and then falls linearly to 0.
    """
    warmup = 0.1 + 0.9 * progress / WARMUP_RATIO
    decay = (1 - progress) / DECAY_RATIO
    return max(0.0, min(warmup, 1.0, decay))
