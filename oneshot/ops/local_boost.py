"""Multipliers on PPR scores that are computed on demand, so that push needs no pass over all nodes."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
from torch import Tensor

# Push evaluates the multipliers for this many times K nodes: the favored ones, and then those with the
# highest scores.
POOL_SIZE_FACTOR = 4


class LocalBoost(ABC):
    """An implicit matrix of multipliers of at least one, of shape [num_seeds, num_nodes]."""

    @abstractmethod
    def __getitem__(self, rows: slice) -> Self:
        """Returns the multipliers of a range of seeds."""

    @abstractmethod
    def to_dense(self) -> Tensor:
        """Computes the whole matrix, float32 [B, N]."""

    @abstractmethod
    def gather_factors(self, n_id: Tensor) -> Tensor:
        """Computes the multipliers of each seed for its own nodes `n_id` [B, M], on the device of `n_id`."""

    @abstractmethod
    def get_favored_nodes(self, row: int, count: int) -> np.ndarray:
        """Returns up to `count` distinct nodes of high degree and multiplier, which push may not visit."""
