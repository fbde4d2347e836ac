"""The Triton implementation of `oneshot.ops.gated_sum`.

For an edge from node s to node t with relation r, in the subgraph of query q:

    key = relu(node_key[s] + relation_key[r] + query_key[q])
    gate = sigmoid(attention . key + bias)
    out[t] += gate * edge_weight * state[s] * relation_table[r]

The backward pass recomputes the gates instead of storing them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.gpu.launch import (
    EDGES_PER_LANE,
    allocate_replicas,
    apply_relu,
    count_edge_lanes,
    flush_rows,
    get_lane_ids,
    launch_kernel,
    load_rows,
    load_segment_ids,
)
from oneshot.ops.hop_layout import LayerEdges


class GatedSumFunction(torch.autograd.Function):
    """Computes and sums the gated messages of one layer, without materializing them."""

    @staticmethod
    def forward(ctx: Any, edges: LayerEdges, *inputs: Tensor) -> Tensor:
        """Sums the messages of each target.

        Args:
            ctx: The autograd context.
            edges: The layer's edges.
            *inputs: Contiguous tensors: `state` [num_sources, channels], `relation_table` [num_edge_types,
                channels], the five fields of `GateInputs`, and `edge_weight`, which has shape [num_edges]
                or is empty.

        Returns:
            Shape [edges.num_targets, channels].
        """
        state, *_, edge_weight = inputs
        out = state.new_zeros(edges.num_targets, state.shape[1])
        edge_list = (edges.source, edges.target, edges.relation)
        # Target order needs fewer atomic additions, but `edge_weight` is in source order.
        if edges.by_target is not None and len(edge_weight) == 0:
            edge_list = edges.by_target
        _launch_edge_kernel(_forward_kernel, edge_list, edges.batch, inputs, out, len(state))
        ctx.edges = edges
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """Computes the gradients of all `inputs` with one kernel."""
        edges = ctx.edges
        inputs = ctx.saved_tensors
        state, relation_table, node_key, relation_key, query_key, _, _, edge_weight = inputs
        grad_state = grad_out.new_zeros(state.shape)
        grad_node_key = torch.zeros_like(node_key)
        grad_edge_weight = torch.zeros_like(edge_weight)
        grad_relation = allocate_replicas(relation_table)
        # One table stacks the gradients of `relation_key`, `query_key`, `attention` and `bias`.
        gate_row_counts = [len(relation_key), len(query_key), 1, 1]
        num_gate_rows = sum(gate_row_counts)
        grad_gate_table = allocate_replicas(grad_out.new_empty(num_gate_rows, node_key.shape[1]))
        _launch_edge_kernel(
            _backward_kernel,
            (edges.source, edges.target, edges.relation),
            edges.batch,
            inputs,
            grad_out.contiguous(),
            *(grad_state, grad_relation, grad_node_key, grad_gate_table, grad_edge_weight),
            *(len(grad_relation), len(grad_gate_table), len(relation_table), num_gate_rows),
        )
        gate_gradients = grad_gate_table.sum(dim=0).split(gate_row_counts)
        grad_relation_key, grad_query_key, grad_attention, grad_bias = gate_gradients
        return (
            None,
            grad_state,
            grad_relation.sum(dim=0),
            grad_node_key,
            grad_relation_key,
            grad_query_key,
            grad_attention,
            grad_bias[0, :1],  # All columns of this row hold the same sum.
            grad_edge_weight,
        )


def _launch_edge_kernel(
    kernel: Any, edge_list: tuple[Tensor, ...], batch: Tensor, inputs: tuple[Tensor, ...], *extra: Any
) -> None:
    """Launches either kernel with the arguments that both take, followed by `extra`."""
    state, _, node_key, *_, edge_weight = inputs
    num_edges = len(edge_list[0])
    channels = state.shape[1]
    key_channels = node_key.shape[1]
    block = triton.next_power_of_2(channels)
    key_block = triton.next_power_of_2(key_channels)
    launch_kernel(
        kernel,
        count_edge_lanes(num_edges),
        max(block, key_block),
        *(*edge_list, batch, num_edges, *inputs, *extra),
        CHANNELS=channels,
        KEY_CHANNELS=key_channels,
        BLOCK=block,
        KEY_BLOCK=key_block,
        WEIGHTED=len(edge_weight) > 0,
    )


@triton.jit
def _compute_gate(
    source: tl.tensor, edge_type: tl.tensor, query: tl.tensor, mask: tl.tensor,
    node_key: tl.tensor, relation_key: tl.tensor, query_key: tl.tensor,
    attention_row: tl.tensor, bias_value: tl.tensor, key_column: tl.tensor, KEY_CHANNELS: tl.constexpr,
) -> Any:  # fmt: skip
    """Returns the rectified key [LANES, KEY_BLOCK] and the gate [LANES] of each lane's edge."""
    key = load_rows(node_key, source, mask, key_column, KEY_CHANNELS)
    key += load_rows(relation_key, edge_type, mask, key_column, KEY_CHANNELS)
    key += load_rows(query_key, query, mask, key_column, KEY_CHANNELS)
    key = apply_relu(key)
    return key, tl.sigmoid(tl.sum(key * attention_row, axis=1) + bias_value)


@triton.jit(do_not_specialize=["num_edges", "num_sources"])
def _forward_kernel(
    sources: tl.tensor, targets: tl.tensor, edge_types: tl.tensor, batch: tl.tensor, num_edges: tl.tensor,
    state: tl.tensor, relation_table: tl.tensor, node_key: tl.tensor, relation_key: tl.tensor,
    query_key: tl.tensor, attention: tl.tensor, bias: tl.tensor, edge_weight: tl.tensor,
    out: tl.tensor, num_sources: tl.tensor,
    CHANNELS: tl.constexpr, KEY_CHANNELS: tl.constexpr, BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
    WEIGHTED: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    key_column = tl.arange(0, KEY_BLOCK)
    first_edge = get_lane_ids(LANES) * EDGES_PER_LANE
    attention_row = tl.load(attention + key_column, key_column < KEY_CHANNELS, 0.0)[None, :]
    bias_value = tl.load(bias)
    out_sum = tl.zeros([LANES, BLOCK], tl.float32)
    for i in range(EDGES_PER_LANE):
        edge = first_edge + i
        target, is_target_end = load_segment_ids(targets, edge, num_edges)
        source = tl.load(sources + edge, edge < num_edges, 0)
        edge_type = tl.load(edge_types + edge, edge < num_edges, 0)
        # `LayerEdges.by_target` also lists edges from nodes that have no state yet.
        mask = (edge < num_edges) & (source < num_sources)
        query = tl.load(batch + target, mask, 0)
        _, scale = _compute_gate(
            source, edge_type, query, mask, node_key, relation_key, query_key,
            attention_row, bias_value, key_column, KEY_CHANNELS,
        )  # fmt: skip
        if WEIGHTED:
            scale *= tl.load(edge_weight + edge, mask, 0.0)
        source_state = load_rows(state, source, mask, column, CHANNELS)
        message = source_state * load_rows(relation_table, edge_type, mask, column, CHANNELS)
        out_sum += message * scale[:, None]
        out_sum = flush_rows(out, target, is_target_end, column, CHANNELS, out_sum)


@triton.jit(
    do_not_specialize=[
        "num_edges", "num_relation_replicas", "num_gate_replicas", "num_edge_types", "num_gate_rows"
    ]
)  # fmt: skip
def _backward_kernel(
    sources: tl.tensor, targets: tl.tensor, edge_types: tl.tensor, batch: tl.tensor, num_edges: tl.tensor,
    state: tl.tensor, relation_table: tl.tensor, node_key: tl.tensor, relation_key: tl.tensor,
    query_key: tl.tensor, attention: tl.tensor, bias: tl.tensor, edge_weight: tl.tensor,
    grad_out: tl.tensor, grad_state: tl.tensor, grad_relation: tl.tensor, grad_node_key: tl.tensor,
    grad_gate_table: tl.tensor, grad_edge_weight: tl.tensor,
    num_relation_replicas: tl.tensor, num_gate_replicas: tl.tensor,
    num_edge_types: tl.tensor, num_gate_rows: tl.tensor,
    CHANNELS: tl.constexpr, KEY_CHANNELS: tl.constexpr, BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
    WEIGHTED: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    key_column = tl.arange(0, KEY_BLOCK)
    lane = get_lane_ids(LANES)
    attention_row = tl.load(attention + key_column, key_column < KEY_CHANNELS, 0.0)[None, :]
    bias_value = tl.load(bias)
    # The first rows of this lane's replicas.
    relation_offset = lane % num_relation_replicas * num_edge_types
    gate_offset = lane % num_gate_replicas * num_gate_rows
    # Partial gradients, each flushed when its output row changes.
    state_sum = tl.zeros([LANES, BLOCK], tl.float32)
    relation_sum = tl.zeros([LANES, BLOCK], tl.float32)
    node_key_sum = tl.zeros([LANES, KEY_BLOCK], tl.float32)
    relation_key_sum = tl.zeros([LANES, KEY_BLOCK], tl.float32)
    attention_sum = tl.zeros([LANES, KEY_BLOCK], tl.float32)
    bias_sum = tl.zeros([LANES, KEY_BLOCK], tl.float32)
    for i in range(EDGES_PER_LANE):
        edge = lane * EDGES_PER_LANE + i
        mask = edge < num_edges
        source, is_source_end = load_segment_ids(sources, edge, num_edges)
        edge_type, is_type_end = load_segment_ids(edge_types, edge, num_edges)
        query = tl.load(batch + source, mask, 0)
        target = tl.load(targets + edge, mask, 0)
        key, gate = _compute_gate(
            source, edge_type, query, mask, node_key, relation_key, query_key,
            attention_row, bias_value, key_column, KEY_CHANNELS,
        )  # fmt: skip

        grad_target = load_rows(grad_out, target, mask, column, CHANNELS)
        source_state = load_rows(state, source, mask, column, CHANNELS)
        # The gradient of the source's state, before the factor `scale`.
        grad_source = grad_target * load_rows(relation_table, edge_type, mask, column, CHANNELS)
        grad_scale = tl.sum(grad_source * source_state, axis=1)
        scale = gate
        if WEIGHTED:
            scale *= tl.load(edge_weight + edge, mask, 0.0)
            tl.store(grad_edge_weight + edge, grad_scale * gate, mask)
        # The derivative of `scale` by the logit is edge_weight * gate * (1 - gate).
        grad_logit = (grad_scale * (scale - scale * gate))[:, None]
        grad_key = tl.where(key > 0, attention_row * grad_logit, 0.0)
        attention_sum += key * grad_logit
        bias_sum += grad_logit

        state_sum += grad_source * scale[:, None]
        state_sum = flush_rows(grad_state, source, is_source_end, column, CHANNELS, state_sum)
        relation_sum += grad_target * source_state * scale[:, None]
        relation_sum = flush_rows(
            grad_relation, relation_offset + edge_type, is_type_end, column, CHANNELS, relation_sum
        )
        relation_key_sum += grad_key
        relation_key_sum = flush_rows(
            grad_gate_table, gate_offset + edge_type, is_type_end, key_column, KEY_CHANNELS, relation_key_sum
        )
        # A source belongs to one query, so its key's gradient also goes to that query's key.
        node_key_sum += grad_key
        query_row = gate_offset + num_edge_types + query
        flush_rows(grad_gate_table, query_row, is_source_end, key_column, KEY_CHANNELS, node_key_sum)
        node_key_sum = flush_rows(
            grad_node_key, source, is_source_end, key_column, KEY_CHANNELS, node_key_sum
        )
    has_edges = lane * EDGES_PER_LANE < num_edges
    gate_stop = gate_offset + num_gate_rows
    flush_rows(grad_gate_table, gate_stop - 2, has_edges, key_column, KEY_CHANNELS, attention_sum)
    flush_rows(grad_gate_table, gate_stop - 1, has_edges, key_column, KEY_CHANNELS, bias_sum)
