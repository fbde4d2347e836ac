"""Logging of the training loss and the validation MRR to TensorBoard."""

from pathlib import Path

from oneshot.errors import OneshotError
from oneshot.evaluation import Metrics
from oneshot.training.callback import Callback
from oneshot.training.trainer import Trainer

FLUSH_INTERVAL_SECONDS = 10


class TensorBoardLogger(Callback):
    """Writes the scalars `train/loss` and `valid/mrr`.

    Args:
        log_directory: Where the event files go. It is created when the first scalar is written.

    Raises:
        OneshotError: If the optional package `tensorboard` is not installed.
    """

    def __init__(self, log_directory: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise OneshotError("TensorBoard is not installed. Run: pip install tensorboard") from error
        self.log_directory = log_directory
        self._writer_class = SummaryWriter
        self._writer: SummaryWriter | None = None

    def on_step_end(self, trainer: Trainer, loss: float) -> None:
        self._add_scalar("train/loss", loss, trainer.state.step)

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        self._add_scalar("valid/mrr", metrics.mrr, trainer.state.step)

    def on_train_end(self, trainer: Trainer) -> None:
        if self._writer is not None:
            self._writer.close()

    def _add_scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer is None:
            # The run directory must still be empty when the logger is built, so the writer opens late.
            # purge_step discards what a killed invocation logged after its last checkpoint.
            self._writer = self._writer_class(
                str(self.log_directory), purge_step=step, flush_secs=FLUSH_INTERVAL_SECONDS
            )
        self._writer.add_scalar(tag, value, step)
