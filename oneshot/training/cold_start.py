"""Disconnecting small groups of entities, so that training includes cold-start queries."""

import numpy as np

from oneshot.ops.counts import compute_degrees


def sample_cold_start_cut(
    triples: np.ndarray, in_largest_component: np.ndarray, target_edge_count: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples small entity groups to disconnect from the rest of the graph.

    A group consists of both endpoints of a seed triple and their degree-one neighbors. Seeds are sampled
    without replacement with weight 1 / cut_size^2, where cut_size counts the other edges of the endpoints.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        in_largest_component: Mask of the entities that may be selected, shape [num_entities].
        target_edge_count: Approximate number of triples to cut.
        rng: Random generator for the selection.

    Returns:
        The mask of disconnected entities [num_entities], and the mask of cut triples [num_triples].
    """
    head = triples[:, 0]
    tail = triples[:, 2]
    num_entities = len(in_largest_component)
    degree = compute_degrees(triples, num_entities)
    cut_size = degree[head] + degree[tail] - 2
    eligible_ids = np.flatnonzero(
        in_largest_component[head] & (cut_size > 0) & (cut_size <= target_edge_count)
    )

    # Sorting by exponential noise divided by the weight is weighted sampling without replacement.
    sort_keys = rng.exponential(size=len(eligible_ids)) * cut_size[eligible_ids] ** 2
    max_seeds = min(len(eligible_ids), int(target_edge_count))  # Each seed cuts at least one edge.
    seed_ids = eligible_ids[_argsort_smallest(sort_keys, max_seeds)]
    seed_ids = seed_ids[cut_size[seed_ids].cumsum() <= target_edge_count]

    is_disconnected = np.zeros(num_entities, bool)
    is_disconnected[triples[seed_ids, ::2]] = True
    for source, target in ((head, tail), (tail, head)):
        is_leaf_edge = is_disconnected[source] & (degree[target] == 1)
        is_disconnected[target[is_leaf_edge]] = True
    return is_disconnected, is_disconnected[head] != is_disconnected[tail]


def _argsort_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` smallest `values`, in ascending order of value."""
    if count == 0:
        return np.empty(0, np.int64)
    indices = np.argpartition(values, count - 1)[:count]
    return indices[np.argsort(values[indices])]
