"""The Triton implementation of `oneshot.ops.norm_residual`.

PyTorch's layer norm assigns a whole thread block to each row, which is wasteful for rows as short as these.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.gpu.launch import (
    allocate_replicas,
    apply_relu,
    flush_rows,
    get_lane_ids,
    launch_kernel,
    load_rows,
    store_rows,
)

# In the backward pass, a lane accumulates this many rows per atomic addition to the gradient of `affine`.
ROWS_PER_LANE = tl.constexpr(4)


class NormResidualFunction(torch.autograd.Function):
    """Fuses layer normalization, ReLU and the residual connection."""

    @staticmethod
    def forward(
        ctx: Any, eps: float, update: Tensor, state: Tensor, initial_state: Tensor, affine: Tensor
    ) -> Tensor:
        """Adds `relu(layer_norm(update))` to the rows of `state`, then `initial_state`, then zeros.

        Args:
            ctx: The autograd context.
            eps: The constant that is added to the variance.
            update: Shape [num_rows, channels]. All tensors are contiguous.
            state: The residual of the first rows, shape [num_states, channels].
            initial_state: The residual of the next rows, shape [num_initial_states, channels].
            affine: The scale and the shift of the normalization, shape [2, channels].

        Returns:
            Shape [num_rows, channels].
        """
        out = torch.empty_like(update)
        num_rows, channels = update.shape
        block = triton.next_power_of_2(channels)
        ctx.residual_sizes = (len(state), len(initial_state))
        ctx.constants = {"CHANNELS": channels, "BLOCK": block, "EPS": eps}
        arguments = (update, affine, state, initial_state, out, num_rows, *ctx.residual_sizes)
        launch_kernel(_forward_kernel, num_rows, block, *arguments, **ctx.constants)
        ctx.save_for_backward(update, affine)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """Computes the gradients of the four tensors. Those of the residuals are views of `grad_out`."""
        update, affine = ctx.saved_tensors
        num_rows = len(update)
        grad_update = torch.empty_like(update)
        grad_affine = allocate_replicas(affine)
        arguments = (
            update,
            affine,
            grad_out.contiguous(),
            grad_update,
            grad_affine,
            num_rows,
            len(grad_affine),
        )
        num_lanes = triton.cdiv(num_rows, ROWS_PER_LANE.value)
        launch_kernel(_backward_kernel, num_lanes, ctx.constants["BLOCK"], *arguments, **ctx.constants)
        grad_state, grad_initial_state = grad_out[: sum(ctx.residual_sizes)].split(ctx.residual_sizes)
        return None, grad_update, grad_state, grad_initial_state, grad_affine.sum(dim=0)


@triton.jit
def _normalize_rows(x: tl.tensor, column: tl.tensor, CHANNELS: tl.constexpr, EPS: tl.constexpr) -> Any:
    """Returns the rows of `x` with zero mean and unit variance, and their inverse standard deviations."""
    mean = tl.sum(x, axis=1)[:, None] / CHANNELS
    centered = tl.where((column < CHANNELS)[None, :], x - mean, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, axis=1) / CHANNELS + EPS)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def _load_affine(affine: tl.tensor, column: tl.tensor, CHANNELS: tl.constexpr) -> Any:
    """Returns the scale and the shift, both [1, BLOCK]."""
    scale = tl.load(affine + column, column < CHANNELS, 0.0)[None, :]
    shift = tl.load(affine + CHANNELS + column, column < CHANNELS, 0.0)[None, :]
    return scale, shift


@triton.jit(do_not_specialize=["num_rows", "num_states", "num_initial_states"])
def _forward_kernel(
    update: tl.tensor, affine: tl.tensor, state: tl.tensor, initial_state: tl.tensor, out: tl.tensor,
    num_rows: tl.tensor, num_states: tl.tensor, num_initial_states: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    row = get_lane_ids(LANES)
    mask = row < num_rows
    scale, shift = _load_affine(affine, column, CHANNELS)
    update_rows = load_rows(update, row, mask, column, CHANNELS)
    normalized, _ = _normalize_rows(update_rows, column, CHANNELS, EPS)
    initial_row = row - num_states
    has_initial_state = (initial_row >= 0) & (initial_row < num_initial_states)
    residual = load_rows(state, row, initial_row < 0, column, CHANNELS)
    residual += load_rows(initial_state, initial_row, has_initial_state, column, CHANNELS)
    store_rows(out, row, mask, column, CHANNELS, residual + apply_relu(normalized * scale + shift))


@triton.jit(do_not_specialize=["num_rows", "num_replicas"])
def _backward_kernel(
    update: tl.tensor, affine: tl.tensor, grad_out: tl.tensor, grad_update: tl.tensor, grad_affine: tl.tensor,
    num_rows: tl.tensor, num_replicas: tl.tensor,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    lane = get_lane_ids(LANES)
    scale, shift = _load_affine(affine, column, CHANNELS)
    grad_scale = tl.zeros([LANES, BLOCK], tl.float32)
    grad_shift = tl.zeros([LANES, BLOCK], tl.float32)
    for i in range(ROWS_PER_LANE):
        row = lane * ROWS_PER_LANE + i
        mask = row < num_rows
        update_rows = load_rows(update, row, mask, column, CHANNELS)
        normalized, inverse_std = _normalize_rows(update_rows, column, CHANNELS, EPS)
        is_active = normalized * scale + shift > 0
        grad_preactivation = tl.where(is_active, load_rows(grad_out, row, mask, column, CHANNELS), 0.0)
        grad_scale += grad_preactivation * normalized
        grad_shift += grad_preactivation
        grad_normalized = grad_preactivation * scale
        # The gradient through the row's variance and mean.
        variance_term = normalized * tl.sum(grad_normalized * normalized, axis=1)[:, None]
        norm_correction = variance_term + tl.sum(grad_normalized, axis=1)[:, None]
        grad_rows = (grad_normalized - norm_correction / CHANNELS) * inverse_std
        store_rows(grad_update, row, mask, column, CHANNELS, grad_rows)
    has_rows = lane * ROWS_PER_LANE < num_rows
    scale_row = lane % num_replicas * 2
    flush_rows(grad_affine, scale_row, has_rows, column, CHANNELS, grad_scale)
    flush_rows(grad_affine, scale_row + 1, has_rows, column, CHANNELS, grad_shift)
