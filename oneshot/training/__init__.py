"""The training loop and its parts: edge masking, negative sampling, the loss, validation and callbacks."""

from oneshot.training.callback import Callback
from oneshot.training.checkpoint import ArtifactStore, Checkpoint, Checkpointer
from oneshot.training.edge_masking import EdgeMasker, MaskingRound
from oneshot.training.loss import Loss, LossInputs
from oneshot.training.state import TrainingState
from oneshot.training.trainer import Trainer, TrainerOptions, TrainingDivergedError
from oneshot.training.validator import Validator

__all__ = [
    "ArtifactStore",
    "Callback",
    "Checkpoint",
    "Checkpointer",
    "EdgeMasker",
    "Loss",
    "LossInputs",
    "MaskingRound",
    "Trainer",
    "TrainerOptions",
    "TrainingDivergedError",
    "TrainingState",
    "Validator",
]
