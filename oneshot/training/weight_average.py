"""A running average of a model's weights."""

import copy

import torch
from torch import Tensor

from oneshot.models import Predictor

AVERAGE_WINDOW_RATIO = 0.1  # The average covers about this fraction of the steps so far, the latest ones.


class WeightAverage:
    """Keeps a moving average of the weights, with a window that grows with the number of steps.

    The averaged model is accurate long before the learning rate decays, so a run can be validated, or
    stopped, at any point.

    Args:
        model: The model in training.

    Attributes:
        averaged_model: A copy of `model` that holds the average and needs no gradients.
    """

    def __init__(self, model: Predictor) -> None:
        self.averaged_model = copy.deepcopy(model).requires_grad_(False)
        self._weights: list[Tensor] = list(model.parameters())
        self._averages: list[Tensor] = list(self.averaged_model.parameters())

    @torch.no_grad()
    def update_weights(self, step: int) -> None:
        """Moves the average toward the model's weights after the optimizer step with the index `step`."""
        torch._foreach_lerp_(self._averages, self._weights, 1 / (1 + AVERAGE_WINDOW_RATIO * step))
