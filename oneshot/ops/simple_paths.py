"""Enumerating the simple paths of up to three hops between two nodes."""

import numpy as np

from oneshot.ops.jit import cpu_kernel

MAX_HOPS = 3  # The kernel's loops are written for this length.
_FILTER_MASK = 4095  # The low bits of a node id index a 4 KiB membership filter, which fits the L1 cache.


def find_simple_paths_reference(edges: list[tuple[int, int, int]], start: int, end: int) -> list[list[int]]:
    """Computes `find_simple_paths` without its order and limit, from (source, relation, target) tuples."""
    prefixes = [[start]]  # Alternating nodes and relations.
    paths = []
    for _ in range(MAX_HOPS):
        prefixes = [
            [*prefix, relation, target]
            for prefix in prefixes
            for source, relation, target in edges
            if source == prefix[-1] and source != end and target not in prefix[::2]
        ]
        paths += [prefix[1:] for prefix in prefixes if prefix[-1] == end]
    return [path + [-1] * (2 * MAX_HOPS - len(path)) for path in paths]


@cpu_kernel
def find_simple_paths(
    indptr: np.ndarray,
    relation: np.ndarray,
    target: np.ndarray,
    num_relations: int,
    start: int,
    end: int,
    rotation: int,
    max_paths: int,
) -> np.ndarray:
    """Finds simple paths from `start` to `end`, shorter ones first.

    Args:
        indptr: The CSR offsets of each node's outgoing edges, inverse edges included, shape [N + 1].
        relation: The relation of each edge, counting inverses.
        target: The target node of each edge.
        num_relations: The number of relations, not counting inverses.
        start: The first node.
        end: The last node.
        rotation: Rotates the order of the first hops, which varies the paths that `max_paths` keeps.
        max_paths: The maximum number of paths.

    Returns:
        A relation and a node for each hop, padded with -1, shape [num_paths, 2 * MAX_HOPS].
    """
    paths = np.empty((max_paths, 2 * MAX_HOPS), np.int64)
    num_paths = 0
    if start == end:
        return paths[:0]

    # The last hop is found by binary search among the inverses of the edges that leave `end`.
    end_edges = indptr[end] + np.argsort(target[indptr[end] : indptr[end + 1]])
    end_neighbors = target[end_edges]
    last_relation = (relation[end_edges] + num_relations) % (2 * num_relations)
    may_be_neighbor = np.zeros(_FILTER_MASK + 1, np.bool_)  # Avoids the search for most nodes.
    may_be_neighbor[end_neighbors & _FILTER_MASK] = True

    # For shorter paths, the loop of an unused hop runs once and stays on the previous node.
    start_degree = indptr[start + 1] - indptr[start]
    for num_hops in range(1, MAX_HOPS + 1):
        for offset in range(start_degree if num_hops > 1 else 1):
            first_edge = indptr[start] + (offset + rotation) % max(start_degree, 1)
            first_node = target[first_edge] if num_hops > 1 else start
            if num_hops > 1 and first_node in (start, end):
                continue
            second_edge_stop = indptr[first_node + 1] if num_hops > 2 else indptr[first_node] + 1
            for second_edge in range(indptr[first_node], second_edge_stop):
                second_node = target[second_edge] if num_hops > 2 else first_node
                if not may_be_neighbor[second_node & _FILTER_MASK]:
                    continue
                if num_hops > 2 and second_node in (start, first_node, end):
                    continue
                i = np.searchsorted(end_neighbors, second_node)
                while i < len(end_neighbors) and end_neighbors[i] == second_node and num_paths < max_paths:
                    paths[num_paths] = -1
                    if num_hops > 1:
                        paths[num_paths, 0] = relation[first_edge]
                        paths[num_paths, 1] = first_node
                    if num_hops > 2:
                        paths[num_paths, 2] = relation[second_edge]
                        paths[num_paths, 3] = second_node
                    paths[num_paths, 2 * num_hops - 2] = last_relation[i]
                    paths[num_paths, 2 * num_hops - 1] = end
                    num_paths += 1
                    i += 1
                if num_paths == max_paths:
                    return paths
    return paths[:num_paths]
