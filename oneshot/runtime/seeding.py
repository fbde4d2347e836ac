"""Independent random streams derived from the seed of a run."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """The purposes for which a run draws random numbers.

    The values are part of the seed: changing one changes the results, and breaks exact resuming.
    """

    EDGE_MASKING = 0
    QUERY_ORDER = 1
    TRAINING_STEP = 2
    COMPLEX_PRETRAINING = 3
    RULE_MINING = 4
    HIERARCHY = 5
    COLD_START = 6


def create_rng(seed: int, stream: RandomStream, *counters: int) -> np.random.Generator:
    """Creates a generator that depends only on its arguments, so that checkpoints need no generator state.

    Args:
        seed: The seed of the run.
        stream: The purpose of the random numbers.
        counters: The position within the stream, such as the epoch or the step.
    """
    return np.random.default_rng([seed, int(stream), *counters])
