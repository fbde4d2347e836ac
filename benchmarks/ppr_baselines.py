"""Personalized PageRank from other libraries.

Each function in `BASELINES` takes the adjacency matrix and yields one solver for each of the library's
accuracy settings, from the cheapest to the most accurate.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
from torch_geometric.utils import get_ppr

RESTART = 0.15  # The default of `PPRSampler`, and of the other three libraries.

Solver = Callable[[np.ndarray], Iterable[np.ndarray]]
"""Maps seeds [num_seeds] to the scores of each seed, shape [num_nodes]."""


def compute_pyg_scores(
    undirected_edge_index: torch.Tensor, num_nodes: int, threshold: float, seeds: np.ndarray
) -> list[np.ndarray]:
    """Computes each seed's dense scores with PyG's `get_ppr`, whose `eps` is `threshold`."""
    unique_seeds = torch.from_numpy(np.unique(seeds))
    (row, node), score = get_ppr(undirected_edge_index, RESTART, threshold, unique_seeds, num_nodes)
    return [np.bincount(node[row == seed], score[row == seed], num_nodes) for seed in seeds]


def iter_pyg_solvers(adjacency: sp.csr_array) -> Iterator[Solver]:
    """Yields PyG's solver with decreasing push thresholds."""
    edge_index = torch.from_numpy(np.stack(adjacency.nonzero())).long()
    for threshold in 10 ** -np.arange(6, 9.5, 0.5):
        yield partial(compute_pyg_scores, edge_index, adjacency.shape[0], threshold)


def iter_networkx_solvers(adjacency: sp.csr_array) -> Iterator[Solver]:
    """Yields NetworkX's solver with decreasing tolerances."""
    import networkx as nx

    graph = nx.Graph(adjacency)

    def compute_scores(tolerance: float, seed: int) -> np.ndarray:
        scores = nx.pagerank(graph, personalization={seed: 1}, tol=tolerance, max_iter=200)
        return np.array([scores[node] for node in range(len(scores))])

    for tolerance in (1e-6, 1e-7, 1e-8, 1e-9, 1e-10):
        yield partial(map, partial(compute_scores, tolerance))


def iter_igraph_solvers(adjacency: sp.csr_array) -> Iterator[Solver]:
    """Yields igraph's only solver, which always converges."""
    import igraph

    graph = igraph.Graph(adjacency.shape[0], np.column_stack(sp.triu(adjacency).nonzero()))

    def compute_scores(seed: int) -> np.ndarray:
        return np.array(graph.personalized_pagerank(reset_vertices=int(seed)))

    yield partial(map, compute_scores)


def iter_sknetwork_solvers(adjacency: sp.csr_array) -> Iterator[Solver]:
    """Yields scikit-network's solver with increasing numbers of iterations."""
    from sknetwork.ranking import PageRank

    matrix = sp.csr_matrix(adjacency)

    def compute_scores(num_iterations: int, seed: int) -> np.ndarray:
        return PageRank(n_iter=num_iterations, tol=0).fit_predict(matrix, {seed: 1})

    for num_iterations in (10, 15, 20, 25, 30, 40, 60):
        yield partial(map, partial(compute_scores, num_iterations))


BASELINES = {
    "scikit-network": iter_sknetwork_solvers,
    "igraph": iter_igraph_solvers,
    "PyG": iter_pyg_solvers,
    "NetworkX": iter_networkx_solvers,
}
