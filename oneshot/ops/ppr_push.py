"""An approximate PPR solver for small k on large graphs, whose cost for a seed depends only on k.

It runs forward push (Andersen, Chung and Lang, 2006) from the nodes with the largest residual per edge, until
a budget of edges is used. A hub would exhaust any budget, so its residual is never pushed. Walks that leave a
hub mix quickly, so all remaining residual is distributed over the seed's connected component in proportion to
degree. Without that correction, the other hubs would be missing from the top k.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from oneshot.ops.connected_components import label_components
from oneshot.ops.hash_table import allocate_table, insert_key
from oneshot.ops.jit import cpu_kernel, cpu_leaf_kernel
from oneshot.ops.local_boost import POOL_SIZE_FACTOR, LocalBoost
from oneshot.ops.ppr import pack_keys
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.prefetch import PREFETCH_DISTANCE, prefetch_element

_EDGES_PER_NODE = 24  # The edge budget for each requested node.
_BUDGET_NODE_OFFSET = 256  # Added to k, so that a small k still gets a useful budget.
_MIN_PUSH_THRESHOLD = 1e-9  # Ends the search when the budget cannot be used up.
_THRESHOLD_DIVISOR = 1.5  # Lowers the threshold after a pass that pushed along few edges.
_NO_POSITIONS = np.empty(0, np.uint32)


def get_edge_budget(k: Any) -> Any:
    """Returns the number of edges along which one seed may push, for an integer `k` or an array of them."""
    return _EDGES_PER_NODE * (k + _BUDGET_NODE_OFFSET)


class LocalPushSolver(GaussSeidelSolver):
    """Finds the top nodes by forward push. `compute_scores` is inherited, and so is converged.

    Attributes:
        component: The component label at each position, shape [N].
        component_nodes: A CSR matrix whose row c lists the positions in component c, by descending degree.
        volume: The sum of the degrees in each component.
    """

    def __init__(self, edge_index: np.ndarray, num_nodes: int, restart: float) -> None:
        super().__init__(edge_index, num_nodes, restart)
        self.component = label_components(edge_index, num_nodes)[self.node_order]
        self.component_nodes = sp.csr_array((self.degree, (self.component, np.arange(num_nodes))))
        self.volume = np.bincount(self.component, self.degree)

    def find_candidates(
        self, seeds: np.ndarray, k: np.ndarray, score_multiplier: np.ndarray | LocalBoost | None
    ) -> list[np.ndarray]:
        """Implements `PowerIterationSolver.find_candidates` with approximate scores."""
        candidates = []
        for row, (seed_position, count) in enumerate(zip(self.node_position[seeds], k, strict=True)):
            if isinstance(score_multiplier, LocalBoost):
                positions, scores = self._estimate_boosted_scores(
                    seed_position, count, score_multiplier[row : row + 1]
                )
            else:
                positions, scores, _ = self._estimate_scores(seed_position, count)
                if score_multiplier is not None:
                    scores *= score_multiplier[row, self.node_order[positions]]
            selected = _select_top_entries(scores, count)
            candidates.append(pack_keys(self.node_order[positions[selected]], scores[selected]))
        return candidates

    def list_favored_positions(self, seed_position: int, k: int, boost: LocalBoost, row: int) -> np.ndarray:
        """Returns the positions of the favored nodes of one row of `boost` that the seed can reach."""
        positions = self.node_position[boost.get_favored_nodes(row, k)]
        return positions[self.component[positions] == self.component[seed_position]]

    def _estimate_boosted_scores(
        self, seed_position: int, k: int, boost: LocalBoost
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the positions of a pool of nodes, starting with the seed, and their multiplied scores."""
        favored_positions = self.list_favored_positions(seed_position, k, boost, row=0)
        positions, scores, favored_entries = self._estimate_scores(seed_position, k, favored_positions)
        priority = scores.copy()
        priority[favored_entries] = np.inf
        pool = _select_top_entries(priority, POOL_SIZE_FACTOR * k)
        n_id = torch.from_numpy(self.node_order[positions[pool]])
        return positions[pool], scores[pool] * boost.gather_factors(n_id[None])[0].numpy()

    def _estimate_scores(
        self, seed_position: int, k: int, favored_positions: np.ndarray = _NO_POSITIONS
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scores the visited nodes, the `k` nodes of highest degree, and `favored_positions`.

        Returns:
            Their positions, starting with the seed, their scores, and the index of each favored node.
        """
        component = self.component[seed_position]
        start = self.component_nodes.indptr[component]
        stop = self.component_nodes.indptr[component + 1]
        hubs = self.component_nodes.indices[start:stop][:k]
        extra_nodes = np.concatenate([hubs, favored_positions], dtype=np.int64)
        graph = self.indptr, self.indices
        positions, scores, extra_entries = _run_push(
            *graph, seed_position, self.restart, get_edge_budget(k), extra_nodes, self.volume[component]
        )
        return positions, scores, extra_entries[len(hubs) :]


def _select_top_entries(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns 0, which is the seed's entry, followed by the other indices of the `count` highest `scores`."""
    if len(scores) <= count:
        return np.arange(len(scores))
    selected = np.argpartition(scores, -count)[-count:]
    return np.append(0, selected[selected > 0])


@cpu_kernel
def _run_push(
    indptr: np.ndarray,
    indices: np.ndarray,
    seed: int,
    restart: float,
    edge_budget: int,
    extra_nodes: np.ndarray,
    volume: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the visited nodes, starting with `seed`, their scores, and the index of each of `extra_nodes`.

    The extra nodes count as visited even if no push reaches them.
    """
    capacity = 1 + edge_budget + len(extra_nodes)
    table = allocate_table(capacity)
    nodes = np.empty(capacity, np.uint32)
    # The adjacency list of each visited node is copied from `indptr`, so that a pass reads memory in order.
    start = np.zeros(capacity + PREFETCH_DISTANCE, np.uint32)
    degree = np.zeros(capacity + PREFETCH_DISTANCE, np.uint32)
    estimate = np.zeros(capacity, np.float32)  # The mass that each node has pushed.
    residual = np.zeros(capacity + PREFETCH_DISTANCE, np.float32)
    extra_entries = np.zeros(len(extra_nodes), np.int64)
    _, num_visited = insert_key(table, nodes, 0, seed)
    residual[0] = 1
    if indptr[seed] == indptr[seed + 1]:  # An isolated seed keeps all of its mass.
        return nodes[:1], residual[:1], extra_entries

    num_visited = _push_residuals(
        indptr, indices, restart, edge_budget, table, nodes, start, degree, estimate, residual
    )
    for i, node in enumerate(extra_nodes):
        extra_entries[i], num_visited = insert_key(table, nodes, num_visited, node)
    residual_per_edge = (1 - restart) * residual[:num_visited].sum() / volume
    for i in range(num_visited):
        node_degree = degree[i] or indptr[nodes[i] + 1] - indptr[nodes[i]]
        estimate[i] = restart * (estimate[i] + residual[i]) + residual_per_edge * node_degree
    return nodes[:num_visited], estimate[:num_visited], extra_entries


@cpu_leaf_kernel
def _push_residuals(
    indptr: np.ndarray,
    indices: np.ndarray,
    restart: float,
    edge_budget: int,
    table: np.ndarray,
    nodes: np.ndarray,
    start: np.ndarray,
    degree: np.ndarray,
    estimate: np.ndarray,
    residual: np.ndarray,
) -> int:
    """Pushes from `nodes[0]` until the budget is used up, and returns the number of visited nodes."""
    num_visited = 1
    num_loaded = 0  # The nodes that have their `start` and `degree`.
    threshold = 1.0  # The residual per edge from which a node is active.
    while edge_budget > 0 and threshold > _MIN_PUSH_THRESHOLD:
        previous_budget = edge_budget
        i = np.uint64(0)
        while i < num_visited:
            if i == num_loaded:
                for j in range(np.uint64(num_loaded), np.uint64(num_visited)):
                    start[j] = indptr[nodes[j]]
                    degree[j] = indptr[nodes[j] + np.uint32(1)] - start[j]
                num_loaded = num_visited
            if residual[i] >= threshold * degree[i] and degree[i] <= edge_budget:
                prefetch_element(indices, start[i + np.uint64(1)])
                mass_per_edge = np.float32((1 - restart) * residual[i] / degree[i])
                estimate[i] += residual[i]
                residual[i] = 0
                edge_budget -= degree[i]
                for neighbor in indices[start[i] : start[i] + degree[i]]:
                    prefetch_element(indptr, neighbor)
                    entry, num_visited = insert_key(table, nodes, num_visited, neighbor)
                    residual[entry] += mass_per_edge
            else:
                upcoming = i + np.uint64(PREFETCH_DISTANCE)
                prefetch_element(
                    indices, start[upcoming] * (residual[upcoming] >= threshold * degree[upcoming])
                )
            i += np.uint64(1)
        if previous_budget - edge_budget < num_visited / 4:  # The pass was mostly scanning.
            threshold /= _THRESHOLD_DIVISOR
    return num_visited
