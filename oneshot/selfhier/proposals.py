"""The triples that self-verification proposes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Proposals:
    """Hops that the generator took on paths to true answers, and that the training graph lacks.

    Attributes:
        triples: Head, relation and tail ids, by decreasing count, shape [num_proposals, 3].
        counts: The number of paths that took each triple, shape [num_proposals].
        num_accepted: The generator treats the first `num_accepted` triples as edges. The GNN, the sampler
            and the evaluation filter never see them.
    """

    triples: np.ndarray
    counts: np.ndarray
    num_accepted: int = 0

    def __post_init__(self) -> None:
        if self.counts.ndim != 1:
            raise ValueError(f"counts must have one dimension, got shape {self.counts.shape}")
        num_proposals = len(self.counts)
        if self.triples.shape != (num_proposals, 3):
            raise ValueError(
                f"triples must have shape ({num_proposals}, 3) to match counts, got {self.triples.shape}"
            )
        if self.triples.dtype != np.int64:
            raise ValueError(f"triples must have dtype int64, got {self.triples.dtype}")
        if not 0 <= self.num_accepted <= num_proposals:
            raise ValueError(f"num_accepted must be from 0 to {num_proposals}, got {self.num_accepted}")

    @property
    def accepted_triples(self) -> np.ndarray:
        """The triples that paths may take as edges, shape [num_accepted, 3]."""
        return self.triples[: self.num_accepted]

    def to_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors to store. Their keys are part of the run format."""
        return {
            "triples": torch.as_tensor(self.triples),
            "counts": torch.as_tensor(self.counts),
            "num_accepted": torch.as_tensor(self.num_accepted),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Proposals":
        """Rebuilds the proposals from the result of `to_tensors`."""
        return cls(tensors["triples"].numpy(), tensors["counts"].numpy(), int(tensors["num_accepted"]))
