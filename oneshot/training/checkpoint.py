"""The storage interfaces that training writes to. `engine.run_directory.RunDirectory` implements both."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from oneshot.evaluation import Metrics
from oneshot.training.state import History


@dataclass(frozen=True)
class Checkpoint:
    """Everything that `Trainer.resume` needs to continue a run exactly.

    Attributes:
        model_weights: The `state_dict` of the model that the optimizer updates.
        averaged_weights: The `state_dict` of its running average.
        optimizer_state: Adam's tensors, with the keys `PARAMETER/exp_avg`, `PARAMETER/exp_avg_sq` and
            `PARAMETER/step` for every name in `named_parameters`.
        training_state: The result of `TrainingState.to_dict`.
    """

    model_weights: dict[str, Tensor]
    averaged_weights: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]
    training_state: dict[str, Any]


class Checkpointer(Protocol):
    """Stores the output of a `Trainer`. Each method atomically replaces what it saved before."""

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Saves the state that training resumes from."""

    def save_best_weights(self, model: torch.nn.Module, step: int) -> None:
        """Saves the weights that evaluation and prediction use, which were trained for `step` steps."""

    def save_metrics(self, metrics: Metrics) -> None:
        """Saves the validation metrics of the best weights."""

    def save_history(self, history: History) -> None:
        """Saves one row for each validation so far."""


class ArtifactStore(Protocol):
    """Stores named groups of tensors that a model needs beside its weights, such as frozen embeddings."""

    def has_artifact(self, name: str) -> bool:
        """Returns whether an artifact called `name` exists."""

    def save_artifact(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Saves `tensors`, which may be on any device, as the artifact `name`."""

    def open_artifact(self, name: str) -> AbstractContextManager[dict[str, Tensor]]:
        """Yields the artifact's tensors on the CPU. An error in the block is reported as a damaged file."""

    def delete_artifact(self, name: str) -> None:
        """Deletes the artifact `name`, if it exists."""
