"""The hooks through which optional stages and loggers extend the training loop."""

from typing import TYPE_CHECKING

from oneshot.evaluation import Metrics

if TYPE_CHECKING:
    from oneshot.training.trainer import Trainer


class Callback:
    """Base class for extensions of `Trainer`. Every hook does nothing by default.

    Hooks run on the main thread, in the order of `Trainer.callbacks`. A hook may use the collectives of
    `trainer.distributed` only if every process has the callback.
    """

    def on_resume(self, trainer: "Trainer") -> None:
        """Called after `Trainer.resume` has restored a checkpoint, to load the callback's artifacts."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called at the start of `Trainer.fit`, even if the budget leaves no step to take."""

    def on_step_start(self, trainer: "Trainer") -> None:
        """Called before each optimizer step, after the previous step's validation and checkpoint."""

    def on_step_end(self, trainer: "Trainer", loss: float) -> None:
        """Called after each optimizer step with its mean `loss`, once `trainer.state` includes the step."""

    def on_validation_end(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called after each validation with its `metrics`, once `trainer.state.history` has its row."""

    def on_early_stop(self, trainer: "Trainer") -> None:
        """Called when early stopping ends the run, before `trainer.state.progress` is set to 1."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called when `Trainer.fit` returns or raises, to release resources."""
