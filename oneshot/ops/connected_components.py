"""Connected components by union-find.

They are recomputed in every masking round. Union-find reads the edge list once, and is about ten times
faster than SciPy's search, which first sorts the edges into CSR and then copies them twice.
`python -m benchmarks.connected_components` measures both.
"""

import numpy as np
import scipy.sparse as sp

from oneshot.ops.jit import cpu_kernel


def label_components_reference(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Computes `label_components` with SciPy."""
    from scipy.sparse.csgraph import connected_components  # Only tests need this import.

    adjacency = sp.coo_array((np.ones(edge_index.shape[1]), tuple(edge_index)), shape=(num_nodes, num_nodes))
    _, component = connected_components(adjacency, directed=False)
    _, lowest_node = np.unique(component, return_index=True)
    return lowest_node[component]


def label_components(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Labels each node with the lowest node id in its connected component.

    Args:
        edge_index: The edges, shape [2, E]. Their direction is ignored.
        num_nodes: The number of nodes N.

    Returns:
        The labels, uint32 of shape [N].
    """
    head, tail = np.ascontiguousarray(edge_index, np.int64)
    labels = np.arange(num_nodes, dtype=np.uint32)
    _merge_components(head, tail, labels)
    return labels


def get_largest_component_mask(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """Returns the mask [num_nodes] of the largest connected component of `edge_index` [2, E]."""
    labels = label_components(edge_index, num_nodes)
    return labels == np.bincount(labels).argmax()


@cpu_kernel
def _merge_components(head: np.ndarray, tail: np.ndarray, parent: np.ndarray) -> None:
    """Runs Rem's union-find, which maintains `parent[node] <= node`. Each parent ends as a root."""
    for edge in range(len(head)):
        node = np.uint32(head[edge])
        other_node = np.uint32(tail[edge])
        while parent[node] != parent[other_node]:
            if parent[node] < parent[other_node]:
                node, other_node = other_node, node
            previous_parent = parent[node]
            parent[node] = parent[other_node]
            node = previous_parent
    # A parent precedes its children, so one pass in id order compresses every path.
    for i in range(len(parent)):
        parent[i] = parent[parent[i]]
