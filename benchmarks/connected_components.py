"""Times union-find against SciPy's `connected_components`: python -m benchmarks.connected_components

Both start from the edge list of the training triples, as a masking round does, and run on one thread. SciPy's
time includes building its sparse matrix, but not relabeling each component with its lowest node id.
"""

from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from benchmarks.common import create_parser, measure_seconds, print_header, print_row
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.ops.connected_components import label_components, label_components_reference


def label_components_with_scipy(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Returns SciPy's component number of each node, shape [num_nodes]."""
    adjacency = sp.csr_array((np.ones(edge_index.shape[1]), tuple(edge_index)), shape=(num_nodes, num_nodes))
    _, labels = connected_components(adjacency, directed=False)
    return labels


def measure_graph(graph: KnowledgeGraph, repeats: int) -> tuple[float, float]:
    """Checks that the components agree, and returns the median seconds of union-find and of SciPy."""
    edge_index = graph.train[:, ::2].T
    num_nodes = graph.num_entities
    labels = label_components(edge_index, num_nodes)  # Also compiles the kernel.
    np.testing.assert_array_equal(labels, label_components_reference(edge_index, num_nodes))
    oneshot_seconds = measure_seconds(partial(label_components, edge_index, num_nodes), repeats)
    scipy_seconds = measure_seconds(partial(label_components_with_scipy, edge_index, num_nodes), repeats)
    return oneshot_seconds, scipy_seconds


def main() -> None:
    """Prints a row for each graph."""
    parser = create_parser(__doc__, ["WN18RR", "FB15k-237", "YAGO3-10-partial", "Hetionet-partial"])
    parser.set_defaults(repeats=21)  # A call takes only milliseconds.
    args = parser.parse_args()
    print_header("Graph", "Triples", "oneshot, ms", "SciPy, ms", "SciPy / oneshot")
    for name in args.datasets:
        graph = load_dataset(name, data_dir=args.data_dir)
        oneshot_seconds, scipy_seconds = measure_graph(graph, args.repeats)
        print_row(
            name,
            f"{len(graph.train):,}",
            f"{1000 * oneshot_seconds:.2f}",
            f"{1000 * scipy_seconds:.2f}",
            f"{scipy_seconds / oneshot_seconds:.1f}x",
        )


if __name__ == "__main__":
    main()
