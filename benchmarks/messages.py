"""Times the fused message operator against CSR products on the same edges: python -m benchmarks.messages

The fused operator gates, multiplies and sums; the baselines only sum. All get the last layer of 16 subgraphs.
Each core computes its own product, as it does with the micro-batches of a training step.
"""

import warnings
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
import torch

from benchmarks.common import create_parser, measure_seconds, print_header, print_row
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.features import GraphContext
from oneshot.ops.gated_sum import GateInputs, gated_sum
from oneshot.ops.hop_layout import LayerEdges, build_hop_layout
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.threads import parallel_map

ATTENTION_CHANNELS = 8
MAX_SUBGRAPH_NODES = 1000
NUM_LAYERS = 6
NUM_SEEDS = 16
CALLS_PER_MEASUREMENT = 20


def sample_layer_edges(graph: KnowledgeGraph) -> LayerEdges:
    """Returns the last layer's edges for the subgraphs of `NUM_SEEDS` random heads of validation triples."""
    context = GraphContext(graph.train, graph.num_entities, graph.num_relations, max_nodes=MAX_SUBGRAPH_NODES)
    seeds = np.random.default_rng(0).choice(graph.valid[:, 0], NUM_SEEDS)
    subgraphs = context.sampler.subgraphs(seeds)
    layout = build_hop_layout(subgraphs, context.device_tensors.edge_type, graph.num_relations, NUM_LAYERS)
    return layout.layers[-1]


def build_csr_matrices(edges: LayerEdges) -> tuple[torch.Tensor, sp.csr_array]:
    """Builds the adjacency matrix of `edges` for PyTorch and for SciPy, with a row for each target."""
    num_nodes = edges.num_targets
    shape = (num_nodes, num_nodes)
    # Parallel edges stay separate entries, as they do in the fused operator.
    indices = edges.source[edges.target.argsort(stable=True)]
    in_degree = edges.target.bincount(minlength=num_nodes)
    indptr = torch.nn.functional.pad(in_degree.cumsum(0), (1, 0)).int()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that CSR support is in beta.
        torch_matrix = torch.sparse_csr_tensor(indptr, indices, torch.ones(len(indices)), shape)
    scipy_matrix = sp.csr_array((np.ones(len(indices), np.float32), indices.numpy(), indptr.numpy()), shape)
    return torch_matrix, scipy_matrix


def measure_on_each_core(function: Callable[[], object]) -> list[float]:
    """Calls `function` on all cores concurrently, and returns the median seconds of a call on each."""
    cores = range(torch.get_num_threads())
    return parallel_map(lambda _: measure_seconds(function, CALLS_PER_MEASUREMENT), cores)


def measure_graph(graph: KnowledgeGraph, hidden_channels: int, repeats: int) -> list[float]:
    """Returns the nanoseconds per edge on one core of the fused operator, of PyTorch and of SciPy."""
    edges = sample_layer_edges(graph)
    num_nodes = edges.num_targets
    num_edge_types = 2 * graph.num_relations + 1  # Relations, their inverses and the self-loop.
    state = torch.randn(num_nodes, hidden_channels)
    relation = torch.randn(num_edge_types, hidden_channels)
    gate = GateInputs(
        node_key=torch.randn(num_nodes, ATTENTION_CHANNELS),
        relation_key=torch.randn(num_edge_types, ATTENTION_CHANNELS),
        query_key=torch.randn(NUM_SEEDS, ATTENTION_CHANNELS),
        attention=torch.randn(1, ATTENTION_CHANNELS),
        bias=torch.randn(1),
    )
    torch_matrix, scipy_matrix = build_csr_matrices(edges)
    operators = (
        lambda: gated_sum(state, relation, gate, edges),
        lambda: torch_matrix @ state,
        lambda: scipy_matrix @ state.numpy(),
    )
    # The operators alternate, so that a burst of background load does not affect only one of them.
    seconds = [[measure_on_each_core(operator) for operator in operators] for _ in range(repeats)]
    median_seconds = np.median(seconds, axis=(0, 2))  # [repeats, num_operators, num_cores] -> [num_operators]
    return list(1e9 * median_seconds / len(edges.source))


def main() -> None:
    """Prints a row for each graph and width."""
    parser = create_parser(__doc__, ["WN18RR", "FB15k-237", "YAGO3-10-partial", "Hetionet-partial"])
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64])
    args = parser.parse_args()
    print_header("Graph", "Width", "oneshot, ns per edge", "PyTorch", "SciPy", "oneshot / faster baseline")
    for name in args.datasets:
        graph = load_dataset(name, data_dir=args.data_dir)
        for hidden_channels in args.widths:
            with retain_freed_memory():
                nanoseconds = measure_graph(graph, hidden_channels, args.repeats)
            fused_nanoseconds, *baseline_nanoseconds = nanoseconds
            ratio = fused_nanoseconds / min(baseline_nanoseconds)
            print_row(name, str(hidden_channels), *(f"{value:.1f}" for value in nanoseconds), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
