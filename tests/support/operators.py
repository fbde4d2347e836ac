"""Each fused operator paired with its reference on synthetic inputs, for the tests and the GPU checks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.ops.embedding_bag import CSRMatrix, embedding_bag, embedding_bag_reference
from oneshot.ops.gated_sum import GateInputs, gated_sum, gated_sum_reference
from oneshot.ops.gru import gru_cell, gru_cell_reference
from oneshot.ops.hop_layout import HopLayout, build_hop_layout
from oneshot.ops.norm_residual import norm_residual, norm_residual_reference
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.subgraph import Subgraph, SubgraphBatch
from oneshot.runtime.device import to_device

NUM_RELATIONS = 3
Operator = Callable[..., Tensor]


@dataclass(frozen=True)
class OperatorCase:
    """An operator and its reference, as functions of their float arguments only.

    Attributes:
        fused: The operator under test.
        reference: The operator that defines the result.
        shapes: The shape of each float argument.
        device: The device of the arguments.
        differentiable: Whether gradients are compared too.
    """

    fused: Operator
    reference: Operator
    shapes: list[tuple[int, ...]]
    device: torch.device
    differentiable: bool = True

    def make_inputs(self, dtype: torch.dtype) -> list[Tensor]:
        """Returns random arguments, with the same values on every call."""
        tensors = self._make_random_tensors(self.shapes, dtype)
        return [tensor.requires_grad_(self.differentiable) for tensor in tensors]

    def compute_results(self, operator: Operator, dtype: torch.dtype) -> list[Tensor]:
        """Returns the output of `operator` and the gradient of each argument, on the CPU."""
        inputs = self.make_inputs(dtype)
        out = operator(*inputs)
        results = [out]
        if self.differentiable:
            results += torch.autograd.grad(out, inputs, self._make_random_tensors([out.shape], dtype))
        return [tensor.detach().cpu() for tensor in results]

    def compute_error(self) -> float:
        """Returns the largest relative error of the float32 results against the float64 reference."""
        actual = self.compute_results(self.fused, torch.float32)
        expected = self.compute_results(self.reference, torch.float64)
        return get_max_error(compute_relative_error(*pair) for pair in zip(actual, expected, strict=True))

    def _make_random_tensors(self, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
        rng = np.random.default_rng(len(shapes))
        return [to_device(rng.standard_normal(shape, np.float32), self.device).to(dtype) for shape in shapes]


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference divided by the norm of `expected`."""
    if actual.shape != expected.shape:
        raise ValueError(f"actual must have shape {list(expected.shape)}, got {list(actual.shape)}.")
    actual = actual.cpu().double()
    expected = expected.cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-6))


def get_max_error(errors: Iterable[float]) -> float:
    """Returns the maximum of `errors`. Unlike the built-in `max`, it always propagates NaN."""
    return float(np.max(list(errors)))


def make_hub_graph(num_entities: int, num_triples: int, seed: int = 0) -> np.ndarray:
    """Returns at most `num_triples` distinct random triples. A third of the draws have the same tail."""
    shape = num_entities, NUM_RELATIONS, num_entities
    triples = np.random.default_rng(seed).integers(shape, size=(num_triples, 3))
    triples[::3, 2] = num_entities // 2
    keys = np.sort(np.ravel_multi_index(triples.T, shape))
    unique_keys = keys[np.diff(keys, prepend=-1) > 0]
    return np.column_stack(np.unravel_index(unique_keys, shape))


def make_full_graph_layout(
    triples: np.ndarray, num_entities: int, num_seeds: int, num_layers: int, device: torch.device
) -> HopLayout:
    """Returns the layout in which the full graph is the subgraph of each of the first `num_seeds` nodes."""
    n_id = np.arange(num_entities)
    ppr = np.ones(num_entities, np.float32)
    edge_index = triples[:, ::2].T.astype(np.int32, order="C")
    e_id = np.arange(len(triples))
    subgraphs = [Subgraph(n_id, ppr, seed % num_entities, edge_index, e_id) for seed in range(num_seeds)]
    edge_type = to_device(triples[:, 1].astype(np.int32), device)
    return build_hop_layout(
        SubgraphBatch.from_list(subgraphs).to(device), edge_type, NUM_RELATIONS, num_layers
    )


def make_gated_sum_case(
    triples: np.ndarray,
    num_entities: int,
    num_seeds: int,
    device: torch.device,
    hidden_channels: int,
    attention_channels: int,
    weighted: bool,
) -> OperatorCase:
    """Returns the case of the third layer on the full graph."""
    _, previous_edges, edges = make_full_graph_layout(triples, num_entities, num_seeds, 3, device).layers
    num_sources = previous_edges.num_targets
    num_edge_types = 2 * NUM_RELATIONS + 1
    shapes = [
        (num_sources, hidden_channels),  # state
        (num_edge_types, hidden_channels),  # relation
        (num_sources, attention_channels),  # node_key
        (num_edge_types, attention_channels),  # relation_key
        (num_seeds, attention_channels),  # query_key
        (1, attention_channels),  # attention
        (1,),  # bias
    ]
    if weighted:
        shapes.append(edges.source.shape)

    def bind_arguments(operator: Operator) -> Operator:
        def call_operator(state: Tensor, relation_table: Tensor, *inputs: Tensor) -> Tensor:
            weighted_edges = replace(edges, weight=inputs[5]) if weighted else edges
            return operator(state, relation_table, GateInputs(*inputs[:5]), weighted_edges)

        return call_operator

    return OperatorCase(bind_arguments(gated_sum), bind_arguments(gated_sum_reference), shapes, device)


def make_norm_residual_case(
    num_rows: int, num_reached: int, device: torch.device, channels: int
) -> OperatorCase:
    """Returns a case in which `num_reached` rows have a state, and half of the others an initial state."""
    num_new = (num_rows - num_reached) // 2
    shapes = [(num_rows, channels), (num_reached, channels), (num_new, channels), (2, channels)]
    return OperatorCase(norm_residual, norm_residual_reference, shapes, device)


def make_gru_case(num_rows: int, num_reached: int, device: torch.device, channels: int) -> OperatorCase:
    """Returns a case in which `num_reached` rows have a state, and a third of the rows are inactive."""
    active_mask = torch.arange(num_rows, device=device) % 3 != 1
    weight_shape = (3 * channels, channels)
    bias_shape = (3 * channels,)
    shapes = [
        (num_rows, channels),
        (num_reached, channels),
        weight_shape,
        weight_shape,
        bias_shape,
        bias_shape,
    ]

    def bind_arguments(operator: Operator) -> Operator:
        return lambda x, state, *weights: operator(x, state, active_mask, *weights)

    return OperatorCase(bind_arguments(gru_cell), bind_arguments(gru_cell_reference), shapes, device)


def make_embedding_bag_case(num_rows: int, device: torch.device, channels: int) -> OperatorCase:
    """Returns a case with bags of up to six entries, some of which are empty or selected twice."""
    num_embeddings = 6
    weights = np.random.default_rng(0).integers(-4, 3, (num_rows, num_embeddings)).clip(0)
    matrix = CSRMatrix.from_scipy(sp.csr_array(weights), device)
    row_ids = torch.arange(num_rows + 2, device=device) * 2 % num_rows

    def bind_arguments(operator: Operator) -> Operator:
        return lambda table: operator(matrix, row_ids, table)

    shapes = [(num_embeddings, channels)]
    return OperatorCase(
        bind_arguments(embedding_bag), bind_arguments(embedding_bag_reference), shapes, device
    )


def make_spmm_case(
    triples: np.ndarray, num_entities: int, device: torch.device, channels: int, is_scaled: bool
) -> OperatorCase:
    """Returns a case of the GPU's sparse product."""
    from oneshot.ops.gpu.spmm import COOIndices, spmm, spmm_reference

    column, _, row = triples[np.argsort(triples[:, 2])].T.astype(np.int32, order="C")
    indices = COOIndices(to_device(row, device), to_device(column, device))
    shapes: list[tuple[int, ...]] = [(num_entities, channels), (num_entities, channels)]
    if is_scaled:
        shapes.append((num_entities,))

    def bind_arguments(operator: Operator) -> Operator:
        return lambda out, x, scale=None: operator(out.clone(), indices, x, scale)

    return OperatorCase(
        bind_arguments(spmm), bind_arguments(spmm_reference), shapes, device, differentiable=False
    )


def make_bfs_case(triples: np.ndarray, num_entities: int, device: torch.device) -> OperatorCase:
    """Returns a case of two BFS levels on the GPU, from the nodes whose random value is above one."""
    from oneshot.ops.gpu.bfs import expand_frontier, expand_frontier_reference

    edge_index = to_device(triples[1::3, ::2].T.astype(np.int32, order="C"), device)
    unreached_hop = 9

    def bind_arguments(operator: Operator) -> Operator:
        def expand_twice(values: Tensor) -> Tensor:
            hop = (values <= 1).to(values) * unreached_hop
            return operator(operator(hop, edge_index, 0), edge_index, 1)

        return expand_twice

    fused = bind_arguments(expand_frontier)
    reference = bind_arguments(expand_frontier_reference)
    return OperatorCase(fused, reference, [(num_entities,)], device, differentiable=False)


def make_push_case(triples: np.ndarray, num_entities: int, device: torch.device) -> OperatorCase:
    """Returns a case of three push rounds on the GPU, in which some seeds exhaust their edge budgets."""
    from oneshot.ops.gpu.push_round import PushGraph, allocate_slots, push_round, push_round_reference

    solver = GaussSeidelSolver(triples[:, ::2].T, num_entities, restart=0.15)
    indptr = to_device(solver.indptr.view(np.int32), device)
    indices = to_device(solver.indices.view(np.int32), device)
    seed_position = to_device(np.array([0, num_entities // 2, num_entities // 3]), device)
    edge_budget = to_device(np.array([len(indices), num_entities, 0]), device)

    def bind_arguments(operator: Operator) -> Operator:
        def push_three_times(values: Tensor) -> Tensor:
            graph = PushGraph(indptr, indices, to_device(solver.degree, device).to(values))
            slots = allocate_slots(graph, seed_position, edge_budget, num_slots=len(indices) + num_entities)
            for _ in range(3):
                operator(graph, slots, values.abs() * 1e-12, 0.85)
            # Each table is normalized, so that an error in any of them is visible.
            tables = [table.flatten().to(values) for table in slots]
            return torch.cat([table / table.norm().clamp(min=1e-12) for table in tables])

        return push_three_times

    fused = bind_arguments(push_round)
    reference = bind_arguments(push_round_reference)
    return OperatorCase(fused, reference, [(len(seed_position),)], device, differentiable=False)


def make_gpu_cases(
    num_entities: int, device: torch.device, hidden_channels: int, attention_channels: int
) -> dict[str, OperatorCase]:
    """Returns a case for every mode of every Triton kernel, by name."""
    triples = make_hub_graph(num_entities, 4 * num_entities)
    gated_sum_arguments = triples, num_entities, 3, device, hidden_channels, attention_channels
    cases = {
        "gated_sum": make_gated_sum_case(*gated_sum_arguments, weighted=False),
        "weighted gated_sum": make_gated_sum_case(*gated_sum_arguments, weighted=True),
        "norm_residual": make_norm_residual_case(num_entities, num_entities // 3, device, hidden_channels),
        "embedding_bag": make_embedding_bag_case(num_entities, device, hidden_channels),
        "push": make_push_case(triples, num_entities, device),
        "bfs": make_bfs_case(triples, num_entities, device),
    }
    for name, is_scaled in (("spmm", False), ("spmm, scaled", True)):
        cases[name] = make_spmm_case(triples, num_entities, device, hidden_channels, is_scaled)
    return cases
