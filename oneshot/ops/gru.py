"""The state update of `PaperPredictor`: a GRU cell whose pointwise steps are fused into one pass.

The kernels view each row of `channels` floats as `num_vectors` SIMD vectors, because the operands of an
entire row would not fit the registers. A row of a projection holds the reset, update and candidate terms in
that order. The bias holds these three for the input, and then the three for the hidden state.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.dispatch import has_cpu_kernels
from oneshot.ops.indexing import pad_rows
from oneshot.ops.jit import cpu_kernel
from oneshot.ops.simd import add_to_row, full_like_row, load_row, sigmoid_lanes, store_row, view_rows

_MAX_VECTOR_WIDTH = 16  # One cache line of float32.


def gru_cell_reference(x: Tensor, state: Tensor, active_mask: Tensor, *weights: Tensor) -> Tensor:
    """Computes `gru_cell` in plain PyTorch, on any device."""
    return torch.gru_cell(x, pad_rows(state, len(x)), *weights) * active_mask[:, None]


def gru_cell(x: Tensor, state: Tensor, active_mask: Tensor, *weights: Tensor) -> Tensor:
    """Computes one GRU step. Differentiable once, in every float argument.

    Args:
        x: The input, shape [num_nodes, channels].
        state: The first rows of the previous hidden state. The other rows are zero, and are not projected.
        active_mask: False for the rows whose result is zero, shape [num_nodes].
        weights: `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh` of a `torch.nn.GRUCell`.

    Returns:
        The new hidden state, shape [num_nodes, channels].
    """
    if not has_cpu_kernels(x):
        return gru_cell_reference(x, state, active_mask, *weights)
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    input_projection = x @ weight_ih.T  # [num_nodes, 3 * channels]
    hidden_projection = state @ weight_hh.T  # [len(state), 3 * channels]
    state = state.contiguous()
    bias = torch.stack([bias_ih, bias_hh])
    return _GRUGatesFunction.apply(input_projection, hidden_projection, state, bias, active_mask)


def _view_vectors(channels: int, *tensors: Tensor) -> tuple[int, list[np.ndarray]]:
    """Returns the number of vectors in `channels` floats, and `tensors` as arrays of such vectors."""
    vector_width = math.gcd(channels, _MAX_VECTOR_WIDTH)
    return channels // vector_width, [view_rows(tensor, vector_width) for tensor in tensors]


class _GRUGatesFunction(torch.autograd.Function):
    """Runs the pointwise part of `gru_cell` on the CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        input_projection: Tensor,
        hidden_projection: Tensor,
        state: Tensor,
        bias: Tensor,
        active_mask: Tensor,
    ) -> Tensor:
        channels = state.shape[1]
        out = state.new_empty(len(input_projection), channels)
        num_vectors, arrays = _view_vectors(channels, input_projection, hidden_projection, state, bias, out)
        _compute_forward(active_mask.numpy(), num_vectors, *arrays)
        ctx.save_for_backward(input_projection, hidden_projection, state, bias, active_mask)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bias, active_mask = ctx.saved_tensors
        grads = [torch.empty_like(tensor) for tensor in inputs]
        grads.append(torch.zeros_like(bias))  # Only this gradient is accumulated over rows.
        num_vectors, arrays = _view_vectors(grad_out.shape[1], *inputs, bias, grad_out.contiguous(), *grads)
        _compute_backward(active_mask.numpy(), num_vectors, *arrays)
        return *grads, None


@cpu_kernel
def _compute_gates(
    row: int,
    vector: int,
    num_vectors: int,
    input_projection: np.ndarray,
    hidden_projection: np.ndarray,
    state: np.ndarray,
    bias: np.ndarray,
) -> Any:
    """Returns one vector each of the reset gate, update gate, candidate, hidden term and previous state."""
    reset_index = 3 * num_vectors * row + vector
    update_index = reset_index + num_vectors
    candidate_index = reset_index + 2 * num_vectors

    hidden_reset = load_row(bias, 3 * num_vectors + vector)
    hidden_update = load_row(bias, 4 * num_vectors + vector)
    hidden_term = load_row(bias, 5 * num_vectors + vector)
    previous = full_like_row(bias, 0)
    if num_vectors * row < len(state):
        hidden_reset += load_row(hidden_projection, reset_index)
        hidden_update += load_row(hidden_projection, update_index)
        hidden_term += load_row(hidden_projection, candidate_index)
        previous = load_row(state, num_vectors * row + vector)

    reset_gate = sigmoid_lanes(
        hidden_reset + load_row(input_projection, reset_index) + load_row(bias, vector)
    )
    update_gate = sigmoid_lanes(
        hidden_update + load_row(input_projection, update_index) + load_row(bias, num_vectors + vector)
    )
    input_term = load_row(input_projection, candidate_index) + load_row(bias, 2 * num_vectors + vector)
    preactivation = input_term + reset_gate * hidden_term
    candidate = 2 * sigmoid_lanes(2 * preactivation) - 1  # tanh
    return reset_gate, update_gate, candidate, hidden_term, previous


@cpu_kernel
def _compute_forward(
    active_mask: np.ndarray,
    num_vectors: int,
    input_projection: np.ndarray,
    hidden_projection: np.ndarray,
    state: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes the new hidden state to `out`."""
    for row in range(len(active_mask)):
        for vector in range(num_vectors):
            _, update_gate, candidate, _, previous = _compute_gates(
                row, vector, num_vectors, input_projection, hidden_projection, state, bias
            )
            new_state = candidate + update_gate * (previous - candidate)
            store_row(out, num_vectors * row + vector, new_state * active_mask[row])


@cpu_kernel
def _compute_backward(
    active_mask: np.ndarray,
    num_vectors: int,
    input_projection: np.ndarray,
    hidden_projection: np.ndarray,
    state: np.ndarray,
    bias: np.ndarray,
    grad_out: np.ndarray,
    grad_input_projection: np.ndarray,
    grad_hidden_projection: np.ndarray,
    grad_state: np.ndarray,
    grad_bias: np.ndarray,
) -> None:
    """Recomputes the gates, accumulates into `grad_bias`, and writes the other gradients."""
    for row in range(len(active_mask)):
        has_state = num_vectors * row < len(state)
        for vector in range(num_vectors):
            reset_gate, update_gate, candidate, hidden_term, previous = _compute_gates(
                row, vector, num_vectors, input_projection, hidden_projection, state, bias
            )
            grad_new_state = load_row(grad_out, num_vectors * row + vector) * active_mask[row]
            # These three are gradients with respect to the preactivations.
            grad_candidate = grad_new_state * (1 - update_gate) * (1 - candidate * candidate)
            grad_reset = grad_candidate * hidden_term * reset_gate * (1 - reset_gate)
            grad_update = grad_new_state * (previous - candidate) * update_gate * (1 - update_gate)
            for gate in range(3):
                grad_input = grad_reset if gate == 0 else grad_update if gate == 1 else grad_candidate
                grad_hidden = grad_input * reset_gate if gate == 2 else grad_input
                index = (3 * row + gate) * num_vectors + vector
                store_row(grad_input_projection, index, grad_input)
                add_to_row(grad_bias, gate * num_vectors + vector, grad_input)
                add_to_row(grad_bias, (3 + gate) * num_vectors + vector, grad_hidden)
                if has_state:
                    store_row(grad_hidden_projection, index, grad_hidden)
            if has_state:
                store_row(grad_state, num_vectors * row + vector, grad_new_state * update_gate)
