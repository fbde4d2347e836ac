"""The probability mass that a partial path can still reach.

Without this feature, a network has to choose a hop before it sees where that hop can lead.
"""

import numpy as np
import scipy.sparse as sp

from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.selfhier.adjacency import CSRAdjacency

# The second axis of the reachable mass: the mass of ending at an entity, and that of all continuations.
END_MASS = 0
CONTINUATION_MASS = 1

MIN_PROBABILITY = 1e-8  # Keeps the logarithm of an unreachable entity's mass finite.
# Map log-probabilities from [log(MIN_PROBABILITY), 0] to about [-2.6, 2].
LOG_PROBABILITY_DIVISOR = 4
LOG_PROBABILITY_SHIFT = 2


def compute_reachable_mass(
    adjacency: CSRAdjacency, root: np.ndarray, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Distributes each entity's probability over the walks that lead from the root to it.

    The probability is split equally among the walk lengths that occur, and then equally among the walks of
    each length. Walks have at most `MAX_HOPS` hops and never return to the root.

    Args:
        adjacency: Either one graph of `vocabulary_size` nodes that all queries share, or the disjoint union
            of one such graph for each query.
        root: Local id of each query's entity, shape [batch_size].
        probabilities: Probability that each entity is the answer, shape [batch_size, vocabulary_size].

    Returns:
        The reachable mass, shape [MAX_HOPS, 2, batch_size, vocabulary_size]. For one walk that is at an
        entity after `h + 1` hops, `[h, END_MASS]` is the mass that it gets by ending there, and
        `[h, CONTINUATION_MASS]` is the sum over its continuations. The second result is the mask of the
        entities that any walk reaches, shape [batch_size, vocabulary_size].
    """
    num_nodes = adjacency.num_nodes
    edge_weight = np.ones(len(adjacency.target), np.float32)
    matrix = sp.csr_array((edge_weight, adjacency.target, adjacency.indptr), (num_nodes, num_nodes))
    is_root = np.zeros_like(probabilities)
    is_root[np.arange(len(root)), root] = 1
    is_not_root = 1 - is_root

    def sum_over_neighbors(values: np.ndarray) -> np.ndarray:
        sums = matrix @ values.reshape(-1, num_nodes).T
        return sums.T.reshape(values.shape) * is_not_root

    counts_by_length = [is_root]
    for _ in range(MAX_HOPS):
        counts_by_length.append(sum_over_neighbors(counts_by_length[-1]))
    walk_counts = np.stack(counts_by_length[1:])  # [MAX_HOPS, batch_size, vocabulary_size]
    has_walk = walk_counts > 0
    num_lengths = has_walk.sum(axis=0)

    mass = np.zeros((MAX_HOPS, 2, *probabilities.shape), np.float32)
    mass[:, END_MASS] = probabilities * has_walk / np.maximum(walk_counts * num_lengths, 1)
    for hop in range(MAX_HOPS - 1, 0, -1):
        mass[hop - 1, CONTINUATION_MASS] = sum_over_neighbors(mass[hop].sum(axis=0))
    return mass, num_lengths > 0


def to_probability_feature(probabilities: np.ndarray) -> np.ndarray:
    """Returns the logarithm of `probabilities`, scaled to about unit size for use as a feature."""
    return np.log(probabilities + MIN_PROBABILITY) / LOG_PROBABILITY_DIVISOR + LOG_PROBABILITY_SHIFT
