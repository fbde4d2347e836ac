"""Personalized PageRank (PPR): the reference solver, and the top-k selection that all solvers share.

The scores p of a seed solve

    p = restart * s + (1 - restart) * A D^-1 p,

where s is the indicator vector of the seed, A the adjacency matrix of the undirected simple graph, and D its
degree matrix. A walk from an isolated seed stays there, so every p sums to one.
"""

import math

import numpy as np
import scipy.sparse as sp

from oneshot.ops.counts import count_cells

_NODE_ID_MASK = 0xFFFFFFFF  # The low half of a packed key.
_REFERENCE_TOLERANCE = 1e-10
_MIN_ITERATIONS = 100  # Scores reach at least this many hops from the seed.


def build_simple_graph(edge_index: np.ndarray, num_nodes: int) -> sp.csr_array:
    """Returns the symmetric boolean adjacency of `edge_index` [2, E], without self-loops or duplicates."""
    is_not_loop = edge_index[0] != edge_index[1]
    head, tail = edge_index.compress(is_not_loop, axis=1).astype(np.int64, copy=False)
    keys = np.concatenate([head * num_nodes + tail, tail * num_nodes + head])
    return count_cells(keys, (num_nodes, num_nodes)).astype(bool)


class PowerIterationSolver:
    """The reference solver: sparse power iteration in float64.

    Args:
        edge_index: The edges, shape [2, E].
        num_nodes: The number of nodes N.
        restart: The probability that a walk returns to its seed at each step.

    Attributes:
        chunk_size: The number of seeds to pass in one call.
    """

    chunk_size = 32

    def __init__(self, edge_index: np.ndarray, num_nodes: int, restart: float) -> None:
        adjacency = build_simple_graph(edge_index, num_nodes).astype(np.float64)
        is_isolated = adjacency.sum(axis=0) == 0
        adjacency = adjacency + sp.diags_array(is_isolated, dtype=np.float64)
        self.transition = sp.csr_array(adjacency @ sp.diags_array((1 - restart) / adjacency.sum(axis=0)))
        self.restart = restart
        # A fixed iteration count keeps the result of a seed independent of the other seeds in its chunk.
        iterations_to_converge = math.log(_REFERENCE_TOLERANCE) / math.log(1 - restart)
        self.num_iterations = math.ceil(max(iterations_to_converge, _MIN_ITERATIONS))

    def compute_scores(self, seeds: np.ndarray) -> np.ndarray:
        """Returns the converged scores for `seeds` [B], float32 of shape [B, N]."""
        seed_entries = seeds, np.arange(len(seeds))
        scores = np.zeros((self.transition.shape[0], len(seeds)), self.transition.dtype)  # [N, B]
        scores[seed_entries] = 1
        for _ in range(self.num_iterations):
            scores = self.transition @ scores
            scores[seed_entries] += self.restart
        return scores.T.astype(np.float32, order="C")

    def find_candidates(
        self, seeds: np.ndarray, k: np.ndarray, score_multiplier: np.ndarray | None
    ) -> list[np.ndarray]:
        """Finds a superset of the top nodes of each seed, for `select_top_nodes`.

        Args:
            seeds: Node ids, shape [B].
            k: The number of top nodes of each seed, shape [B].
            score_multiplier: Factors that are applied to the scores first, shape [B, N].

        Returns:
            For each seed, the packed keys of nodes with a positive score. They include the seed and its top
            `k` nodes.
        """
        scores = self.compute_scores(seeds)
        if score_multiplier is not None:
            scores = scores * score_multiplier
        return [pack_keys(np.flatnonzero(row), row[row > 0]) for row in scores]


def pack_keys(n_id: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Packs node ids and positive scores into int64 keys that sort by descending score, and then by id."""
    # Positive floats have the same order as their bit patterns.
    score_bits = np.int64(np.float32(score).view(np.int32))
    return n_id - (score_bits << 32)


def select_top_nodes(keys: np.ndarray, k: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Selects the nodes with the highest scores.

    Args:
        keys: Results of `pack_keys`, including the key of `seed`.
        k: The maximum number of nodes to select.
        seed: A node that is always selected.

    Returns:
        The node ids and their scores, by descending score.
    """
    top_keys = np.partition(keys, k - 1)[:k] if len(keys) > k else keys
    top_keys = np.sort(top_keys)
    if seed not in top_keys & _NODE_ID_MASK:  # A hub next to the seed can have a higher score than the seed.
        top_keys[-1] = keys[keys & _NODE_ID_MASK == seed][0]
    score_bits = -(top_keys >> 32)
    return top_keys & _NODE_ID_MASK, score_bits.astype(np.int32).view(np.float32)
