"""Sampling of the target paths that the generator is trained on.

A path is a row `relation, node, relation, node, relation, node`, padded with -1 after its last hop. The start
node is not part of the row.
"""

import numpy as np

from oneshot.ops.simple_paths import MAX_HOPS, find_simple_paths
from oneshot.selfhier.adjacency import CSRAdjacency
from oneshot.selfhier.rule_mining import RuleSet

MAX_ENUMERATED_PATHS = 1024  # Bounds the time that a triple between two hubs takes.


def make_direct_path(relation: int, tail: int) -> list[int]:
    """Returns the one-hop path that consists of the target triple itself."""
    return [relation, tail] + [-1] * (2 * MAX_HOPS - 2)


def sample_training_paths(
    adjacency: CSRAdjacency,
    num_relations: int,
    rules: RuleSet,
    triple: tuple[int, int, int],
    num_paths: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Samples paths from the head of `triple` to its tail, other than the triple itself.

    Each matching rule of the triple's relation contributes one path, by decreasing confidence. The remaining
    paths are divided evenly among the lengths that occur, longer lengths first. If no other path exists, all
    rows are the direct path.

    Args:
        adjacency: The graph to search.
        num_relations: The number of relations, not counting inverses.
        rules: The rules that select the first paths.
        triple: Head node, relation (counting inverses) and tail node. Nodes are those of `adjacency`.
        num_paths: The number of paths to return. Paths repeat if too few exist.
        rng: Random generator for the sample.

    Returns:
        The paths, shape [num_paths, 2 * MAX_HOPS].
    """
    head, relation, tail = triple
    rotation = int(rng.integers(2**31))
    paths = find_simple_paths(*adjacency, num_relations, head, tail, rotation, MAX_ENUMERATED_PATHS)
    is_direct = (paths[:, 0] == relation) & (paths[:, 2] < 0)
    paths = paths[~is_direct]
    if len(paths) == 0:
        return np.tile(make_direct_path(relation, tail), (num_paths, 1))

    paths = paths[rng.permutation(len(paths))]
    path_relations = paths[:, ::2]
    selected_rows = rules.match_bodies(relation, path_relations)[:num_paths].tolist()
    num_hops = (path_relations >= 0).sum(axis=1)
    rows_by_length = [np.flatnonzero(num_hops == length) for length in range(MAX_HOPS, 0, -1)]
    rows_by_length = [rows for rows in rows_by_length if len(rows) > 0]
    for index in range(num_paths - len(selected_rows)):
        cycle, length_index = divmod(index, len(rows_by_length))
        rows = rows_by_length[length_index]
        # Count from the end, because the rules selected the first matching rows.
        selected_rows.append(rows[-1 - cycle % len(rows)])
    return paths[selected_rows]
