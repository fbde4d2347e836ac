"""The baseline heuristics for selecting the nodes of a subgraph, which the paper compares with PPR.

Each factory takes a symmetric adjacency matrix and returns a `NodeOrdering`. That takes seeds and a random
generator, and yields for each seed the node ids in order of selection. Nodes never selected are omitted.
"""

from collections.abc import Callable, Iterator

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from oneshot.ops.jit import cpu_kernel

NodeOrdering = Callable[[np.ndarray, np.random.Generator], Iterator[np.ndarray]]

WALK_STEPS_PER_NODE = 4  # The length of a random walk, as a multiple of the number of nodes in the graph.
PAGERANK_RESTART = 0.15  # The conventional value, and the default of `PPRSampler`.
PAGERANK_ITERATIONS = 100  # Reduces the error to 0.85^100, which is below 1e-7.


def build_random_ordering(adjacency: sp.csr_array) -> NodeOrdering:
    """Orders the nodes uniformly at random."""
    return lambda seeds, rng: (rng.permutation(adjacency.shape[0]) for _ in seeds)


def build_pagerank_ordering(adjacency: sp.csr_array) -> NodeOrdering:
    """Orders the nodes by descending global PageRank, independently of the seed."""
    degree = np.maximum(np.diff(adjacency.indptr), 1)
    pagerank = np.ones(adjacency.shape[0])
    for _ in range(PAGERANK_ITERATIONS):
        pagerank = PAGERANK_RESTART + (1 - PAGERANK_RESTART) * (adjacency @ (pagerank / degree))
    order = np.argsort(-pagerank, kind="stable")
    return lambda seeds, rng: (order for _ in seeds)


def build_random_walk_ordering(adjacency: sp.csr_array) -> NodeOrdering:
    """Orders the nodes by their first visit in one long random walk from the seed."""
    num_steps = WALK_STEPS_PER_NODE * adjacency.shape[0]
    return lambda seeds, rng: (
        _run_random_walk(adjacency.indptr, adjacency.indices, seed, rng.random(num_steps)) for seed in seeds
    )


def build_breadth_first_ordering(adjacency: sp.csr_array) -> NodeOrdering:
    """Orders the nodes by breadth-first search from the seed."""
    adjacency = adjacency.astype(np.float64)  # SciPy would otherwise convert it for every seed.
    return lambda seeds, rng: (
        breadth_first_order(adjacency, seed, return_predecessors=False) for seed in seeds
    )


HEURISTICS: dict[str, Callable[[sp.csr_array], NodeOrdering]] = {
    "random": build_random_ordering,
    "PageRank": build_pagerank_ordering,
    "random walk": build_random_walk_ordering,
    "breadth-first": build_breadth_first_ordering,
}


@cpu_kernel
def _run_random_walk(
    indptr: np.ndarray, indices: np.ndarray, node: int, uniform_samples: np.ndarray
) -> np.ndarray:
    """Walks from `node`, one step for each sample in [0, 1), and returns the nodes by first visit."""
    order = np.empty(len(indptr), np.int64)
    visited = np.zeros(len(indptr), np.bool_)
    num_visited = 0
    for sample in uniform_samples:
        # Branch-free append: the entry is overwritten unless this is the first visit.
        order[num_visited] = node
        num_visited += not visited[node]
        visited[node] = True
        degree = indptr[node + 1] - indptr[node]
        if degree == 0:
            break
        node = indices[indptr[node] + int(sample * degree)]
    return order[:num_visited]
