"""Gated message passing, fused so that no [num_edges, channels] tensor is allocated.

A batch has one graph for each query. For each edge (s, r, t) of graph g, with an optional edge weight w:

    gate    = sigmoid(attention . relu(node_key[s] + relation_key[r] + query_key[g]) + bias)
    out[t] += w * gate * state[s] * relation_table[r]

Consecutive edges with the same source and relation form a *run*. They carry the same message, so the CPU
kernels compute it once for each run.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.dispatch import has_cpu_kernels, has_gpu_kernels
from oneshot.ops.hop_layout import LayerEdges
from oneshot.ops.jit import cpu_kernel
from oneshot.ops.simd import (
    add_to_row,
    full_like_row,
    load_row,
    relu_lanes,
    select_lanes,
    sigmoid_lanes,
    store_row,
    sum_lanes,
    view_rows,
)
from oneshot.runtime.chunking import split_evenly
from oneshot.runtime.threads import parallel_map

EDGE_CHUNK_SIZE = 128  # The messages of a chunk stay in the L1 cache, and its gates fill SIMD vectors.
_GATES_PER_VECTOR = 8  # The sigmoid is evaluated for this many runs at a time.


class GateInputs(NamedTuple):
    """The inputs of the gate, already projected to `attention_channels`."""

    node_key: Tensor  # [num_sources, attention_channels]
    relation_key: Tensor  # [2 * num_relations + 1, attention_channels]
    query_key: Tensor  # [num_graphs, attention_channels]
    attention: Tensor  # [1, attention_channels]
    bias: Tensor  # [1]


def gated_sum_reference(state: Tensor, relation_table: Tensor, gate: GateInputs, edges: LayerEdges) -> Tensor:
    """Computes `gated_sum` in plain PyTorch, on any device."""
    scale = compute_gates(gate, edges)  # [num_edges, 1]
    if edges.weight is not None:
        scale = scale * edges.weight[:, None]
    source_state = state.index_select(0, edges.source)  # [num_edges, channels]
    edge_relation = relation_table.index_select(0, edges.relation)  # [num_edges, channels]
    return aggregate_messages(scale * source_state * edge_relation, edges, "sum")


def compute_gates(gate: GateInputs, edges: LayerEdges) -> Tensor:
    """Computes the gate of each edge in plain PyTorch, shape [num_edges, 1]."""
    source_batch = edges.batch[: len(gate.node_key)]
    node_key = gate.node_key + gate.query_key.index_select(0, source_batch)
    edge_key = node_key.index_select(0, edges.source) + gate.relation_key.index_select(0, edges.relation)
    return torch.sigmoid(edge_key.relu() @ gate.attention.T + gate.bias)


def aggregate_messages(messages: Tensor, edges: LayerEdges, reduce: str) -> Tensor:
    """Aggregates materialized messages at their targets.

    Args:
        messages: The message of each edge, shape [num_edges, channels].
        edges: The edges of the layer.
        reduce: "sum", "mean" or "max".

    Returns:
        Shape [edges.num_targets, channels].
    """
    from torch_geometric.utils import scatter  # Importing PyG takes seconds.

    return scatter(messages, edges.target.long(), dim=0, dim_size=edges.num_targets, reduce=reduce)


def gated_sum(state: Tensor, relation_table: Tensor, gate: GateInputs, edges: LayerEdges) -> Tensor:
    """Sums the gated messages at their targets. Differentiable once, in every float argument.

    Args:
        state: The states of the nodes that have been reached, shape [num_sources, channels].
        relation_table: The relation embeddings, shape [2 * num_relations + 1, channels].
        gate: The inputs of the gate.
        edges: The edges of the layer, with any weights w.

    Returns:
        The sums, shape [edges.num_targets, channels].
    """
    edge_weight = edges.weight
    if edge_weight is not None and edge_weight.shape != edges.source.shape:
        raise ValueError(
            f"edges.weight must have shape [{len(edges.source)}] to match the edges, "
            f"got {list(edge_weight.shape)}."
        )
    function: Any = _GatedSumFunction
    if has_gpu_kernels(state):
        from oneshot.ops.gpu.gated_sum import GatedSumFunction

        function = GatedSumFunction
    elif not has_cpu_kernels(state):
        return gated_sum_reference(state, relation_table, gate, edges)
    if edge_weight is None:
        edge_weight = state.new_empty(0)  # The kernels treat an empty tensor as "no weights".
    inputs = [tensor.contiguous() for tensor in (state, relation_table, *gate, edge_weight)]
    return function.apply(edges, *inputs)


def _to_kernel_arrays(*tensors: Tensor) -> list[np.ndarray]:
    """Views matrices as arrays of SIMD rows, and vectors as plain arrays."""
    return [view_rows(tensor) if tensor.dim() == 2 else tensor.numpy() for tensor in tensors]


class _GatedSumFunction(torch.autograd.Function):
    """Runs `gated_sum` on the CPU. Each thread processes a range of graphs, which share no nodes."""

    @staticmethod
    def forward(ctx: Any, edges: LayerEdges, *inputs: Tensor) -> Tensor:
        state, _, _, _, query_key, *_ = inputs
        channels = state.shape[1]
        out = state.new_zeros(edges.num_targets, channels)
        gates = state.new_empty(len(edges.source))
        arrays = _to_kernel_arrays(edges.ptr, edges.source, edges.target, edges.relation, *inputs, gates)

        def process_graphs(graphs: slice) -> None:
            messages = state.new_empty(EDGE_CHUNK_SIZE, channels)
            run_gates = np.zeros(EDGE_CHUNK_SIZE, arrays[-1].dtype)
            buffers = view_rows(messages), run_gates, view_rows(run_gates, _GATES_PER_VECTOR)
            _compute_forward(graphs.start, graphs.stop, *arrays, view_rows(out), *buffers)

        parallel_map(process_graphs, split_evenly(len(query_key)))
        ctx.arrays = arrays
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        state, relation_table, node_key, relation_key, query_key, attention, bias, edge_weight = (
            ctx.saved_tensors
        )
        arrays = *ctx.arrays, view_rows(grad_out.contiguous())
        # Each row of these belongs to one graph, so all threads write to the same tensors.
        graph_grads = [torch.zeros_like(tensor) for tensor in (state, node_key, query_key, edge_weight)]

        def process_graphs(graphs: slice) -> list[Tensor]:
            # All graphs contribute to these, so each thread accumulates into its own copies.
            thread_grads = [
                torch.zeros_like(tensor) for tensor in (relation_table, relation_key, attention, bias)
            ]
            grad_messages = state.new_empty(EDGE_CHUNK_SIZE, state.shape[1])
            grad_logits = state.new_empty(EDGE_CHUNK_SIZE)
            outputs = _to_kernel_arrays(*graph_grads, *thread_grads, grad_messages, grad_logits)
            _compute_backward(graphs.start, graphs.stop, *arrays, *outputs)
            return thread_grads

        grads_by_thread = parallel_map(process_graphs, split_evenly(len(query_key)))
        grad_relation, grad_relation_key, grad_attention, grad_bias = (
            sum(copies[1:], copies[0]) for copies in zip(*grads_by_thread, strict=True)
        )
        grad_state, grad_node_key, grad_query_key, grad_edge_weight = graph_grads
        grad_gate = grad_node_key, grad_relation_key, grad_query_key, grad_attention, grad_bias
        return None, grad_state, grad_relation, *grad_gate, grad_edge_weight


@cpu_kernel
def _find_runs(source: np.ndarray, edge_type: np.ndarray, start: int, stop: int, runs: np.ndarray) -> int:
    """Finds the runs among the edges from `start` to `stop`, and returns their number.

    Rows 0 and 1 of `runs` receive the source and the relation of each run, and row 2 the run of each edge.
    """
    num_runs = 0
    run_source = -1
    run_relation = -1
    for i in range(stop - start):
        edge = np.uint64(start + i)
        # Branch-free, since run lengths are unpredictable: every edge of a run rewrites the same entry.
        num_runs += ((source[edge] ^ run_source) | (edge_type[edge] ^ run_relation)) != 0
        run_source = source[edge]
        run_relation = edge_type[edge]
        run = np.uint64(num_runs - 1)
        runs[0, run] = run_source
        runs[1, run] = run_relation
        runs[2, i] = run
    return num_runs


@cpu_kernel
def _compute_forward(
    graph_start: int,
    graph_stop: int,
    ptr: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    edge_type: np.ndarray,
    state: np.ndarray,
    relation_table: np.ndarray,
    node_key: np.ndarray,
    relation_key: np.ndarray,
    query_key: np.ndarray,
    attention: np.ndarray,
    bias: np.ndarray,
    edge_weight: np.ndarray,
    gates: np.ndarray,
    out: np.ndarray,
    messages: np.ndarray,
    run_gates: np.ndarray,
    run_gate_vectors: np.ndarray,
) -> None:
    """Accumulates the messages of a range of graphs into `out`.

    `ptr`, `source`, `target` and `edge_type` are the arrays of a `LayerEdges`, and the next arguments are
    those of `gated_sum`. Graph g has one segment of edges for each hop: g, g + num_graphs, and so on.

    For the backward pass, `gates[start + run]` receives the gate of each run of the chunk that begins at edge
    `start`. The last three arguments are buffers for one chunk; `run_gate_vectors` is a view of `run_gates`.
    """
    attention_vector = load_row(attention, 0)
    gate_bias = bias[0]
    runs = np.empty((3, EDGE_CHUNK_SIZE), np.uint32)
    run_source, run_relation, edge_run = runs[0], runs[1], runs[2]
    for graph in range(graph_start, graph_stop):
        query = load_row(query_key, graph)
        for segment in range(graph, len(ptr) - 1, len(query_key)):
            for start in range(ptr[segment], ptr[segment + 1], EDGE_CHUNK_SIZE):
                stop = min(start + EDGE_CHUNK_SIZE, ptr[segment + 1])
                num_runs = _find_runs(source, edge_type, start, stop, runs)

                # The logit of each run, and then its sigmoid in place.
                for run in range(num_runs):
                    key = load_row(node_key, run_source[run]) + load_row(relation_key, run_relation[run])
                    run_gates[run] = sum_lanes(attention_vector * relu_lanes(key + query))
                for i in range((num_runs + _GATES_PER_VECTOR - 1) // _GATES_PER_VECTOR):
                    store_row(run_gate_vectors, i, sigmoid_lanes(load_row(run_gate_vectors, i) + gate_bias))

                # The message of each run.
                for run in range(num_runs):
                    gates[np.uint64(start + run)] = run_gates[run]
                    ungated = load_row(state, run_source[run]) * load_row(relation_table, run_relation[run])
                    store_row(messages, run, ungated * run_gates[run])

                # Each edge adds the message of its run to its target.
                for i in range(stop - start):
                    edge = np.uint64(start + i)
                    message = load_row(messages, edge_run[i])
                    add_to_row(
                        out, target[edge], message * edge_weight[edge] if len(edge_weight) else message
                    )


@cpu_kernel
def _compute_backward(
    graph_start: int,
    graph_stop: int,
    ptr: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    edge_type: np.ndarray,
    state: np.ndarray,
    relation_table: np.ndarray,
    node_key: np.ndarray,
    relation_key: np.ndarray,
    query_key: np.ndarray,
    attention: np.ndarray,
    bias: np.ndarray,
    edge_weight: np.ndarray,
    gates: np.ndarray,
    grad_out: np.ndarray,
    grad_state: np.ndarray,
    grad_node_key: np.ndarray,
    grad_query_key: np.ndarray,
    grad_edge_weight: np.ndarray,
    grad_relation: np.ndarray,
    grad_relation_key: np.ndarray,
    grad_attention: np.ndarray,
    grad_bias: np.ndarray,
    grad_messages: np.ndarray,
    grad_logits: np.ndarray,
) -> None:
    """Accumulates the gradients of a range of graphs.

    The arguments up to `gates` are those of `_compute_forward`; `bias` is unused, because the gates are
    stored. The last two arguments are buffers for one chunk.
    """
    attention_vector = load_row(attention, 0)
    runs = np.empty((3, EDGE_CHUNK_SIZE), np.uint32)
    run_source, run_relation, edge_run = runs[0], runs[1], runs[2]
    for graph in range(graph_start, graph_stop):
        query = load_row(query_key, graph)
        for segment in range(graph, len(ptr) - 1, len(query_key)):
            for start in range(ptr[segment], ptr[segment + 1], EDGE_CHUNK_SIZE):
                stop = min(start + EDGE_CHUNK_SIZE, ptr[segment + 1])
                num_runs = _find_runs(source, edge_type, start, stop, runs)

                # The gradient of each run's message is a sum over its edges.
                run_sum = full_like_row(grad_out, 0)
                previous_run = edge_run[0]
                for i in range(stop - start):
                    edge = np.uint64(start + i)
                    run = edge_run[i]
                    grad_target = load_row(grad_out, target[edge])
                    if len(edge_weight):
                        ungated = load_row(state, run_source[run]) * load_row(
                            relation_table, run_relation[run]
                        )
                        grad_edge_weight[edge] = sum_lanes(grad_target * ungated) * gates[start + run]
                        grad_target = grad_target * edge_weight[edge]
                    # Branch-free: the factor resets the sum at a new run, and the run's last store remains.
                    run_sum = run_sum * (run == previous_run) + grad_target
                    previous_run = run
                    store_row(grad_messages, run, run_sum)

                # From the message to the state, the relation and the gate's logit. The derivative of
                # log(gate) with respect to the logit is 1 - gate.
                for run in range(num_runs):
                    gate = gates[np.uint64(start + run)]
                    grad_ungated = load_row(grad_messages, run) * gate
                    source_state = load_row(state, run_source[run])
                    grad_source = grad_ungated * load_row(relation_table, run_relation[run])
                    add_to_row(grad_state, run_source[run], grad_source)
                    add_to_row(grad_relation, run_relation[run], grad_ungated * source_state)
                    grad_log_gate = sum_lanes(grad_source * source_state)
                    grad_logits[run] = grad_log_gate - grad_log_gate * gate

                # From the logit to the gate's inputs. Sums over the chunk stay in registers.
                query_key_sum = full_like_row(attention, 0)
                attention_sum = full_like_row(attention, 0)
                bias_sum = 0.0
                for run in range(num_runs):
                    key = load_row(node_key, run_source[run]) + load_row(relation_key, run_relation[run])
                    activation = relu_lanes(key + query)
                    grad_key = select_lanes(activation, attention_vector * grad_logits[run], 0)
                    add_to_row(grad_node_key, run_source[run], grad_key)
                    add_to_row(grad_relation_key, run_relation[run], grad_key)
                    query_key_sum += grad_key
                    attention_sum += activation * grad_logits[run]
                    bias_sum += grad_logits[run]
                add_to_row(grad_query_key, graph, query_key_sum)
                add_to_row(grad_attention, 0, attention_sum)
                grad_bias[0] += bias_sum
