"""The counters and the validation history of a training run."""

from dataclasses import dataclass, field
from typing import Any, Self

History = list[dict[str, float]]
"""One row for each validation, with the keys step, seconds, loss, valid_mrr, valid_queries and kept."""


@dataclass
class TrainingState:
    """What resuming needs beside the weights and the optimizer state.

    Attributes:
        budget_options: The options that `progress` was computed under, to detect a change on resuming.
        step: Number of optimizer steps taken.
        round_index: Index of the current masking round.
        batch_index: Index of the next batch within that round.
        progress: Fraction of the budget that is spent, from 0 to 1.
        elapsed_seconds: Training time at the last checkpoint, summed over all invocations.
        loss_sum: Sum of the losses of the steps since the last validation.
        num_validation_triples: Size of the validation sample, or 0 until the first validation sets it.
        history: The results of all validations so far.
        has_disjoint_rounds: Whether the run started in format version 1, which rounded `hidden_share` to the
            reciprocal of an integer.
    """

    budget_options: dict[str, float | None]
    step: int = 0
    round_index: int = 0
    batch_index: int = 0
    progress: float = 0.0
    elapsed_seconds: float = 0.0
    loss_sum: float = 0.0
    num_validation_triples: int = 0
    history: History = field(default_factory=list)
    has_disjoint_rounds: bool = False

    @property
    def num_steps_since_validation(self) -> int:
        """The number of steps since the last validation, or since the start if there was none."""
        last_validated_step = int(self.history[-1]["step"]) if self.history else 0
        return self.step - last_validated_step

    def to_dict(self) -> dict[str, Any]:
        """Returns the state as JSON values. The keys are part of the checkpoint format."""
        return {
            "budget": dict(self.budget_options),
            "step": self.step,
            "round_index": self.round_index,
            "batch_index": self.batch_index,
            "progress": self.progress,
            "elapsed_seconds": self.elapsed_seconds,
            "loss_sum": self.loss_sum,
            "num_validation_triples": self.num_validation_triples,
            "history": list(self.history),
            "has_disjoint_rounds": self.has_disjoint_rounds,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Restores a state from the result of `to_dict`."""
        return cls(
            budget_options=stored["budget"],
            step=stored["step"],
            round_index=stored["round_index"],
            batch_index=stored["batch_index"],
            progress=stored["progress"],
            elapsed_seconds=stored["elapsed_seconds"],
            loss_sum=stored["loss_sum"],
            num_validation_triples=stored["num_validation_triples"],
            history=list(stored["history"]),
            has_disjoint_rounds=stored["has_disjoint_rounds"],
        )
