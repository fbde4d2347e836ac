"""The Adam optimizer, with its state keyed by parameter name for checkpoints."""

import torch
from torch import Tensor

from oneshot.models import Predictor

ADAM_BETAS = (0.9, 0.99)


def build_optimizer(model: Predictor, weight_decay: float) -> torch.optim.Adam:
    """Builds fused Adam over the parameter groups of `model`. Call `set_learning_rate` before each step.

    PyTorch imports its compiler when the first optimizer is built, which takes a second or more, so
    prediction and evaluation must not call this function.
    """
    optimizer = torch.optim.Adam(
        model.get_parameter_groups(), betas=ADAM_BETAS, weight_decay=weight_decay, fused=True
    )
    # Adam would create this state at the first step. Creating it now gives all checkpoints the same keys.
    for parameter in model.parameters():
        optimizer.state[parameter] = {
            "step": parameter.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


def set_learning_rate(optimizer: torch.optim.Adam, learning_rate: float) -> None:
    """Sets the learning rate of each parameter group to `learning_rate` times its `lr_multiplier`."""
    for group in optimizer.param_groups:
        group["lr"] = group["lr_multiplier"] * learning_rate


def get_optimizer_state(optimizer: torch.optim.Adam, model: Predictor) -> dict[str, Tensor]:
    """Returns the optimizer's tensors, without copying them, under keys such as `PARAMETER/exp_avg`.

    `optimizer.state_dict` numbers the parameters instead, so that reordering two parameters of one shape
    would swap their moments without an error.
    """
    return {
        f"{parameter_name}/{key}": tensor
        for parameter_name, parameter in model.named_parameters()
        for key, tensor in optimizer.state[parameter].items()
    }


def load_optimizer_state(optimizer: torch.optim.Adam, model: Predictor, stored: dict[str, Tensor]) -> None:
    """Copies `stored`, a result of `get_optimizer_state`, into the optimizer of `model`."""
    for key, tensor in get_optimizer_state(optimizer, model).items():
        tensor.copy_(stored[key])
