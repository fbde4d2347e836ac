"""Chain rules, such as citizen_of(X, Y) <- born_in(X, A), city_of(A, Y), mined from a sample of walks.

A rule's *body* is its chain of relations and its *head* is the relation that it predicts. The *body support*
is the number of distinct entity pairs that the body connects. The *support* is the number of those pairs for
which the head holds too, and the *confidence* is support / body support.
"""

from dataclasses import dataclass

import numpy as np

from oneshot.ops.indexing import expand_ranges
from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.selfhier.adjacency import CSRAdjacency

MAX_WALKS_BY_LENGTH = (500_000, 1_500_000, 4_000_000)  # For 1, 2 and 3 hops. Bounds time and memory.
# A rule must exceed both thresholds, which are those of the paper.
MIN_BODY_SUPPORT = 50
MIN_CONFIDENCE = 0.1
HASH_MULTIPLIER = -7046029254386353131  # Odd, so that int64 products wrap around into well-spread hashes.


@dataclass(frozen=True)
class RuleSet:
    """Chain rules, sorted by key.

    Attributes:
        keys: The result of `compute_rule_keys` for each rule, shape [num_rules].
        confidence: The confidence of each rule on the sampled walks, shape [num_rules].
    """

    keys: np.ndarray
    confidence: np.ndarray

    def match_bodies(self, relation: int, bodies: np.ndarray) -> np.ndarray:
        """Finds, for each rule that predicts `relation`, the first row of `bodies` that is its body.

        Args:
            relation: The head relation, counting inverses.
            bodies: Relation chains, padded with -1, shape [num_bodies, MAX_HOPS].

        Returns:
            Row indices into `bodies`, one for each matching rule, by decreasing confidence.
        """
        if len(self.keys) == 0:
            return np.empty(0, np.int64)
        keys = compute_rule_keys(relation, bodies)
        rule_index = self.keys.searchsorted(keys)
        matching_rows = np.flatnonzero(self.keys.take(rule_index, mode="clip") == keys)
        matched_rules, first_match = np.unique(rule_index[matching_rows], return_index=True)
        order = np.argsort(-self.confidence[matched_rules], kind="stable")
        return matching_rows[first_match[order]]


NO_RULES = RuleSet(np.empty(0, np.int64), np.empty(0))


def compute_rule_keys(relation: np.ndarray | int, bodies: np.ndarray) -> np.ndarray:
    """Hashes each rule into one integer. All relation ids count inverses.

    Args:
        relation: The head relation of all rules, or of each, shape [num_rules].
        bodies: Relation chains, padded with -1, shape [num_rules, MAX_HOPS].
    """
    return _hash_bodies(*bodies.T) + relation


def mine_rules(adjacency: CSRAdjacency, rng: np.random.Generator) -> RuleSet:
    """Mines the chain rules of up to `MAX_HOPS` relations from a sample of simple walks.

    Args:
        adjacency: The training graph.
        rng: Random generator for the sample of walks.

    Returns:
        The rules that exceed `MIN_BODY_SUPPORT` and `MIN_CONFIDENCE` on the sample.
    """
    edges = _PairIndex(adjacency)
    walks = _Walks(entities=[np.arange(adjacency.num_nodes)], relations=[])
    keys_by_length = []
    confidence_by_length = []
    for max_walks in MAX_WALKS_BY_LENGTH:
        walks = _extend_walks(walks, adjacency, max_walks, rng)
        keys, confidence = _select_rules(walks, edges)
        keys_by_length.append(keys)
        confidence_by_length.append(confidence)
    keys = np.concatenate(keys_by_length)
    order = np.argsort(keys)
    return RuleSet(keys[order], np.concatenate(confidence_by_length)[order])


@dataclass(frozen=True)
class _Walks:
    """Walks of equal length, as one array of shape [num_walks] for each entity and relation position."""

    entities: list[np.ndarray]
    relations: list[np.ndarray]


class _PairIndex:
    """Looks up the relations of the edges between pairs of nodes."""

    def __init__(self, adjacency: CSRAdjacency) -> None:
        self._adjacency = adjacency
        source = np.repeat(np.arange(adjacency.num_nodes), np.diff(adjacency.indptr))
        pair_keys = self.pack_pairs(source, adjacency.target)
        self._edge_order = np.argsort(pair_keys)
        self._sorted_keys = pair_keys[self._edge_order]

    def pack_pairs(self, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Returns one integer key for each ordered pair of nodes."""
        return source * self._adjacency.num_nodes + target

    def find_relations(self, pair_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index into `pair_keys` and the relation of each edge that connects one of the pairs."""
        starts = self._sorted_keys.searchsorted(pair_keys)
        connected = np.flatnonzero(self._sorted_keys.take(starts, mode="clip") == pair_keys)
        stops = self._sorted_keys.searchsorted(pair_keys[connected], "right")
        range_index, sorted_index = expand_ranges(starts[connected], stops)
        return connected[range_index], self._adjacency.relation[self._edge_order[sorted_index]]


def _extend_walks(walks: _Walks, adjacency: CSRAdjacency, max_walks: int, rng: np.random.Generator) -> _Walks:
    """Samples at most `max_walks` extensions by one hop, and drops those that revisit an entity."""
    walk_index, edge_index = _sample_next_edges(adjacency, walks.entities[-1], max_walks, rng)
    target = adjacency.target[edge_index]
    is_simple = np.logical_and.reduce([entity[walk_index] != target for entity in walks.entities])
    walk_index = walk_index[is_simple]
    edge_index = edge_index[is_simple]
    return _Walks(
        entities=[*(entity[walk_index] for entity in walks.entities), target[is_simple]],
        relations=[*(relation[walk_index] for relation in walks.relations), adjacency.relation[edge_index]],
    )


def _select_rules(walks: _Walks, edges: _PairIndex) -> tuple[np.ndarray, np.ndarray]:
    """Returns the keys and confidences of the rules whose bodies are the relation chains of `walks`."""
    # A grounding is a distinct pair of a body and its endpoints, however many walks connect these.
    pair_keys = edges.pack_pairs(walks.entities[0], walks.entities[-1])
    body_keys = _hash_bodies(*walks.relations)
    grounding_walk = _find_first_hash_indices(_hash_columns(body_keys, pair_keys))
    pair_keys = pair_keys[grounding_walk]
    body_keys = body_keys[grounding_walk]
    unique_bodies, support_by_body = np.unique(body_keys, return_counts=True)

    # Each edge between the endpoints of a grounding supports the rule that has the edge's relation as head.
    grounding_index, head = edges.find_relations(pair_keys)
    rule_keys, first_index, support = np.unique(
        body_keys[grounding_index] + head, return_index=True, return_counts=True
    )
    grounding_index = grounding_index[first_index]  # [num_rules]
    head = head[first_index]
    body_support = support_by_body[unique_bodies.searchsorted(body_keys[grounding_index])]

    is_selected = (body_support > MIN_BODY_SUPPORT) & (support > MIN_CONFIDENCE * body_support)
    if len(walks.relations) == 1:  # r(X, Y) <- r(X, Y) is a tautology.
        is_selected &= head != walks.relations[0][grounding_walk[grounding_index]]
    return rule_keys[is_selected], (support / body_support)[is_selected]


def _sample_next_edges(
    adjacency: CSRAdjacency, nodes: np.ndarray, max_edges: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples at most `max_edges` outgoing edges of `nodes`, by capping the number for each node.

    Returns:
        For each sampled edge, the index into `nodes` and the index into the edges of `adjacency`.
    """
    if len(nodes) > max_edges:
        subset = np.sort(rng.choice(len(nodes), max_edges, replace=False))
        node_index, edge_index = _sample_next_edges(adjacency, nodes[subset], max_edges, rng)
        return subset[node_index], edge_index
    degree = adjacency.indptr[nodes + 1] - adjacency.indptr[nodes]
    # Entry d - 1 is the number of nodes with degree >= d, so its prefix sums count the edges under each cap.
    num_nodes_by_min_degree = np.bincount(degree, minlength=1)[:0:-1].cumsum()[::-1]
    degree_cap = num_nodes_by_min_degree.cumsum().searchsorted(max_edges, side="right")
    num_sampled = np.minimum(degree, degree_cap)
    node_index, sample_index = expand_ranges(np.zeros_like(num_sampled), num_sampled)
    # Systematic sampling: evenly spaced edges from a random start cover all relations of a hub.
    random_start = rng.integers(np.maximum(degree, 1))
    edge_offset = (sample_index * degree[node_index] + random_start[node_index]) // num_sampled[node_index]
    return node_index, adjacency.indptr[nodes[node_index]] + edge_offset


def _find_first_hash_indices(hashes: np.ndarray) -> np.ndarray:
    """Returns the sorted indices of the first occurrence of each hash.

    The index replaces the low bits of each hash, so that a sort can replace an argsort. A few hashes among
    millions therefore collide.
    """
    index_bits = len(hashes).bit_length()
    high_bits = (hashes * HASH_MULTIPLIER) >> index_bits << index_bits
    packed = np.sort(high_bits | np.arange(len(hashes)))
    is_first = np.diff(packed >> index_bits, prepend=2**62) != 0
    index_mask = (1 << index_bits) - 1
    return np.sort(packed[is_first] & index_mask)


def _hash_bodies(*relations: np.ndarray) -> np.ndarray:
    """Hashes relation chains so that adding a head relation to the result gives the key of the rule."""
    padding = [-1] * (MAX_HOPS - len(relations))
    return _hash_columns(*relations, *padding, 0)


def _hash_columns(first_column: np.ndarray, *other_columns: np.ndarray | int) -> np.ndarray:
    """Computes a polynomial hash of each row."""
    hashes = first_column
    for column in other_columns:
        hashes = hashes * HASH_MULTIPLIER + column
    return hashes
