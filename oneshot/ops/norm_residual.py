"""The state update of `ProfileGNN`, fused into one pass: [state; initial_state] + relu(LayerNorm(update))."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from oneshot.ops.dispatch import has_cpu_kernels, has_gpu_kernels
from oneshot.ops.indexing import pad_rows
from oneshot.ops.jit import cpu_kernel
from oneshot.ops.simd import add_to_row, load_row, relu_lanes, select_lanes, store_row, sum_lanes, view_rows

LAYER_NORM_EPS = 1e-5  # PyTorch's default.
_ROW_CHUNK_SIZE = 64  # The rows of a chunk stay in the L1 cache between the passes over them.


def norm_residual_reference(update: Tensor, state: Tensor, initial_state: Tensor, affine: Tensor) -> Tensor:
    """Computes `norm_residual` in plain PyTorch, on any device."""
    residual = pad_rows(torch.cat([state, initial_state]), len(update))
    return residual + layer_norm(update, update.shape[1:], affine[0], affine[1], LAYER_NORM_EPS).relu()


def norm_residual(update: Tensor, state: Tensor, initial_state: Tensor, affine: Tensor) -> Tensor:
    """Adds relu(LayerNorm(update)) to the node states. Differentiable once, in every argument.

    Args:
        update: The update of each node, shape [num_nodes, channels].
        state: The states of the first nodes, shape [num_reached, channels].
        initial_state: The states of the next nodes, shape [num_new, channels]. Any later node has state zero.
        affine: The weight and the bias of the layer norm, shape [2, channels].

    Returns:
        The new states, shape [num_nodes, channels].
    """
    inputs = [tensor.contiguous() for tensor in (update, state, initial_state, affine)]
    if has_gpu_kernels(update):
        from oneshot.ops.gpu.norm_residual import NormResidualFunction

        return NormResidualFunction.apply(LAYER_NORM_EPS, *inputs)
    if not has_cpu_kernels(update):
        return norm_residual_reference(*inputs)
    return _NormResidualFunction.apply(*inputs)


class _NormResidualFunction(torch.autograd.Function):
    """Runs `norm_residual` on the CPU."""

    @staticmethod
    def forward(ctx: Any, update: Tensor, state: Tensor, initial_state: Tensor, affine: Tensor) -> Tensor:
        num_nodes, channels = update.shape
        out = torch.empty_like(update)
        statistics = update.new_empty(
            2, num_nodes
        )  # The mean and the inverse standard deviation of each row.
        inputs = map(view_rows, (update, state, initial_state, affine))
        _compute_forward(*inputs, channels, statistics.numpy(), view_rows(out))
        ctx.save_for_backward(update, affine, statistics)
        ctx.split_sizes = [len(state), len(initial_state), num_nodes - len(state) - len(initial_state)]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
        update, affine, statistics = ctx.saved_tensors
        grad_update = torch.empty_like(update)
        grad_affine = torch.zeros_like(affine)
        inverse_channels = statistics.numpy().dtype.type(1 / update.shape[1])
        matrices = map(view_rows, (update, affine, grad_out.contiguous(), grad_update, grad_affine))
        _compute_backward(inverse_channels, statistics.numpy(), *matrices)
        grad_state, grad_initial_state, _ = grad_out.split(ctx.split_sizes)
        return grad_update, grad_state, grad_initial_state, grad_affine


@cpu_kernel
def _compute_forward(
    update: np.ndarray,
    state: np.ndarray,
    initial_state: np.ndarray,
    affine: np.ndarray,
    channels: int,
    statistics: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes `out`, and the `statistics` that the backward pass needs."""
    inverse_channels = statistics.dtype.type(1 / channels)
    # Short loops over a chunk pipeline better than one long dependency chain of sums and roots for each row.
    for start in range(0, len(update), _ROW_CHUNK_SIZE):
        stop = min(start + _ROW_CHUNK_SIZE, len(update))
        mean = statistics[0, start:stop]
        inverse_std = statistics[1, start:stop]
        for i in range(stop - start):
            mean[i] = sum_lanes(load_row(update, start + i)) * inverse_channels
        for i in range(stop - start):
            centered = load_row(update, start + i) - mean[i]
            inverse_std[i] = sum_lanes(centered * centered) * inverse_channels  # The variance, until below.
        for i in range(stop - start):
            inverse_std[i] = 1 / np.sqrt(inverse_std[i] + LAYER_NORM_EPS)
        for i in range(stop - start):
            row = start + i
            normalized = (load_row(update, row) - mean[i]) * inverse_std[i]
            new_state = relu_lanes(normalized * load_row(affine, 0) + load_row(affine, 1))
            if row < len(state):
                new_state += load_row(state, row)
            elif row < len(state) + len(initial_state):
                new_state += load_row(initial_state, row - len(state))
            store_row(out, row, new_state)


@cpu_kernel
def _compute_backward(
    inverse_channels: float,
    statistics: np.ndarray,
    update: np.ndarray,
    affine: np.ndarray,
    grad_out: np.ndarray,
    grad_update: np.ndarray,
    grad_affine: np.ndarray,
) -> None:
    """Writes `grad_update`, and accumulates into `grad_affine`."""
    for row in range(len(update)):
        normalized = (load_row(update, row) - statistics[0, row]) * statistics[1, row]
        is_positive = normalized * load_row(affine, 0) + load_row(affine, 1) > 0
        grad_preactivation = select_lanes(is_positive, load_row(grad_out, row), 0)
        add_to_row(grad_affine, 0, grad_preactivation * normalized)
        add_to_row(grad_affine, 1, grad_preactivation)
        grad_normalized = grad_preactivation * load_row(affine, 0)
        # The gradient that flows through the row's variance and mean.
        variance_term = normalized * sum_lanes(grad_normalized * normalized)
        norm_correction = (variance_term + sum_lanes(grad_normalized)) * inverse_channels
        store_row(grad_update, row, (grad_normalized - norm_correction) * statistics[1, row])
