"""Link prediction queries, inverse relations, and an index of the answers to each query.

A triple (head, relation, tail) gives two queries, each stored as a row (entity, relation, answer):

    tail query    (head, relation, tail)
    head query    (tail, relation + num_relations, head)

A *base* relation id is in [0, num_relations), as in `Vocabulary` and `KnowledgeGraph`. A *directed* relation
id is in [0, 2 * num_relations) and counts inverses. In this module `num_relations` never counts inverses.
"""

from functools import cached_property
from typing import Any

import numpy as np

from oneshot.errors import OneshotError
from oneshot.ops.query_keys import pack_query_keys

MISSING_ID = -1
"""The placeholder for the head or tail that a query asks to predict."""

_MAX_PACKED_KEY = 2**62  # Leaves headroom in an int64 for the end of a query's key range.


def invert_relation(relation: Any, num_relations: int) -> Any:
    """Returns the directed id of the inverse of a directed `relation` id: an int, an array or a tensor."""
    return (relation + num_relations) % (2 * num_relations)


def is_inverse_relation(relation: Any, num_relations: int) -> Any:
    """Returns whether a directed `relation` id is an inverse, elementwise for an array or a tensor."""
    return relation >= num_relations


def to_base_relation(relation: Any, num_relations: int) -> Any:
    """Returns the base id of a directed `relation` id: an int, an array or a tensor."""
    return relation % num_relations


def to_directed_relation(relation: Any, is_inverse: Any, num_relations: int) -> Any:
    """Converts a base relation id to a directed id, elementwise for arrays or tensors.

    Args:
        relation: The base relation id.
        is_inverse: True for the direction from tail to head, which a head query uses.
        num_relations: The number of base relations.
    """
    return relation + is_inverse * num_relations


def to_queries(triples: np.ndarray, num_relations: int) -> np.ndarray:
    """Converts each triple to its tail query and its head query.

    Args:
        triples: Head, base relation and tail ids, shape [num_triples, 3].
        num_relations: The number of base relations.

    Returns:
        Entity, directed relation and answer ids, shape [2 * num_triples, 3]: all tail queries, and then all
        head queries.

    Example:
        >>> to_queries(np.array([[7, 0, 9]]), num_relations=2).tolist()
        [[7, 0, 9], [9, 2, 7]]
    """
    queries = np.concatenate([triples, triples[:, ::-1]])
    queries[len(triples) :, 1] += num_relations
    return queries


def to_directed_queries(triples: np.ndarray, num_relations: int) -> np.ndarray:
    """Converts partial triples to queries: a head query if the head is missing, and else a tail query.

    Args:
        triples: Head, base relation and tail ids, shape [num_queries, 3]. At most one endpoint of each
            triple is `MISSING_ID`.
        num_relations: The number of base relations.

    Returns:
        Entity, directed relation and answer ids, shape [num_queries, 3]. The answer is `MISSING_ID` unless
        the triple is complete.
    """
    is_head_query = triples[:, 0] == MISSING_ID
    head_queries = triples[:, ::-1] + [0, num_relations, 0]
    return np.where(is_head_query[:, None], head_queries, triples)


def to_forward_triple(edge: tuple[int, int, int], num_relations: int) -> tuple[int, int, int]:
    """Converts an edge (source, directed relation, target) to its triple (head, base relation, tail)."""
    source, relation, target = edge
    if is_inverse_relation(relation, num_relations):
        return target, relation - num_relations, source
    return edge


def to_forward_triples(edges: np.ndarray, num_relations: int) -> np.ndarray:
    """Applies `to_forward_triple` to each row of `edges`, shape [num_edges, 3]."""
    is_inverse = is_inverse_relation(edges[:, 1], num_relations)
    reversed_edges = edges[:, ::-1] - [0, num_relations, 0]
    return np.where(is_inverse[:, None], reversed_edges, edges)


class AnswerIndex:
    """Groups (entity, relation, answer) rows by query, as a sorted array of one int64 key per row.

    `len(index)` is the number of unique queries.

    Args:
        queries: Entity, relation and answer ids, shape [num_rows, 3].

    Raises:
        OneshotError: The ids are too large to pack into an int64.

    Example:
        >>> index = AnswerIndex(np.array([[0, 1, 5], [0, 1, 3], [2, 0, 3]]))
        >>> index.get_answers(np.array([0]), np.array([1]))
        [array([3, 5])]
    """

    def __init__(self, queries: np.ndarray) -> None:
        entity, relation, answer = queries.T
        entity_bound = int(entity.max(initial=0)) + 1
        self._relation_bound = int(relation.max(initial=0)) + 1
        self._answer_bound = int(answer.max(initial=0)) + 1
        num_keys = entity_bound * self._relation_bound * self._answer_bound
        if num_keys >= _MAX_PACKED_KEY:
            raise OneshotError(
                "The graph is too large: entities squared times relations must be below "
                f"{_MAX_PACKED_KEY / 2:.1e}, got about {num_keys / 2:.1e}."
            )
        self.keys = self._pack_keys(entity, relation, answer)
        self.keys.sort()

    @classmethod
    def from_triples(cls, num_relations: int, *splits: np.ndarray) -> "AnswerIndex":
        """Builds the index of the tail queries and head queries of all triples.

        Args:
            num_relations: The number of base relations.
            *splits: Arrays of head, base relation and tail ids, each with shape [num_triples, 3].
        """
        return cls(to_queries(np.concatenate(splits, dtype=np.int32), num_relations))

    @cached_property
    def unique_queries(self) -> np.ndarray:
        """The entity and relation of each unique query, shape [2, num_queries], sorted by entity."""
        query_keys = self.keys // self._answer_bound
        is_first_row = np.diff(query_keys, prepend=-1) > 0
        return np.stack(np.divmod(query_keys[is_first_row], self._relation_bound))

    @cached_property
    def num_answers(self) -> np.ndarray:
        """The number of rows of each of the `unique_queries`, shape [num_queries]."""
        entity, relation = self.unique_queries
        offsets = self.keys.searchsorted(self._pack_keys(entity, relation, 0))
        return np.diff(offsets, append=len(self.keys))

    def __len__(self) -> int:
        return self.unique_queries.shape[1]

    def get_key_ranges(
        self, entity: np.ndarray, relation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Locates a batch of queries in `keys`.

        Returns:
            The base key, the start and the stop of each query. Its answers are `keys[start:stop] - base_key`.
        """
        # An out-of-range relation would alias a query of another entity, so it gets an empty key range.
        is_in_range = relation < self._relation_bound
        base_keys = np.where(is_in_range, self._pack_keys(entity, relation, 0), -self._answer_bound)
        starts, stops = self.keys.searchsorted([base_keys, base_keys + self._answer_bound])
        return base_keys, starts, stops

    def get_answers(self, entity: np.ndarray, relation: np.ndarray) -> list[np.ndarray]:
        """Looks up the answers to a batch of queries.

        Args:
            entity: Source entity ids, shape [num_queries].
            relation: Query relation ids, shape [num_queries].

        Returns:
            The sorted answer ids of each query. The array is empty for a query that is not in the index.
        """
        key_ranges = zip(*self.get_key_ranges(entity, relation), strict=True)
        return [self.keys[start:stop] - base_key for base_key, start, stop in key_ranges]

    def contains(self, queries: np.ndarray) -> np.ndarray:
        """Returns whether each (entity, relation, answer) row of `queries` is indexed, shape [num_rows]."""
        entity, relation, answer = queries.T
        keys = self._pack_keys(entity, relation, answer)
        is_in_range = (relation < self._relation_bound) & (answer < self._answer_bound)
        has_key = self.keys.searchsorted(keys, "right") > self.keys.searchsorted(keys)
        return is_in_range & has_key

    def _pack_keys(self, entity: np.ndarray, relation: np.ndarray, answer: np.ndarray | int) -> np.ndarray:
        return pack_query_keys(entity, relation, answer, self._relation_bound, self._answer_bound)
