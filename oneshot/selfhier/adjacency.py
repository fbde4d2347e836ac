"""Adjacency lists of the whole graph, or of the subgraphs that a batch's path vocabularies induce."""

from typing import NamedTuple

import numpy as np

from oneshot.data.queries import to_queries
from oneshot.ops.query_keys import pack_query_keys
from oneshot.ops.subgraph import SubgraphExtractor
from oneshot.runtime.threads import locked_cached_property


class CSRAdjacency(NamedTuple):
    """Both directions of every triple in CSR form, sorted by source node, relation and target node.

    Attributes:
        indptr: The edges of node `i` are `indptr[i]:indptr[i + 1]`, shape [num_nodes + 1].
        relation: Relation id of each edge, counting inverses, shape [2 * num_triples].
        target: Target node of each edge, shape [2 * num_triples].
    """

    indptr: np.ndarray
    relation: np.ndarray
    target: np.ndarray

    @property
    def num_nodes(self) -> int:
        """The number of nodes, including isolated ones."""
        return len(self.indptr) - 1


def build_adjacency(triples: np.ndarray, num_nodes: int, num_relations: int) -> CSRAdjacency:
    """Builds the adjacency lists of `triples`, with an inverse edge for each triple.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        num_nodes: An upper bound (exclusive) on the head and tail ids.
        num_relations: The number of relations, not counting inverses.
    """
    source, relation, target = to_queries(triples.astype(np.int64, copy=False), num_relations).T
    keys = np.sort(pack_query_keys(source, relation, target, 2 * num_relations, num_nodes))
    keys_per_source = 2 * num_relations * num_nodes
    indptr = np.append(0, np.bincount(source, minlength=num_nodes).cumsum())
    sorted_relation, sorted_target = np.divmod(keys % keys_per_source, num_nodes)
    return CSRAdjacency(indptr, sorted_relation, sorted_target)


class AdjacencyBuilder:
    """Builds adjacency lists of one graph, or of the subgraphs that sets of its entities induce.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        num_entities: The number of entities.
        num_relations: The number of relations, not counting inverses.
        max_edges: The maximum number of triples that one induced subgraph keeps.
    """

    def __init__(self, triples: np.ndarray, num_entities: int, num_relations: int, max_edges: int) -> None:
        self.triples = triples
        self.num_entities = num_entities
        self.num_relations = num_relations
        self.max_edges = max_edges
        self._extractor = SubgraphExtractor(np.ascontiguousarray(triples[:, ::2].T), num_entities)

    @locked_cached_property
    def full_adjacency(self) -> CSRAdjacency:
        """The adjacency lists of the whole graph, in global entity ids."""
        return build_adjacency(self.triples, self.num_entities, self.num_relations)

    def build_induced_adjacency(self, n_id: np.ndarray) -> CSRAdjacency:
        """Builds the disjoint union of the subgraphs that the rows of `n_id` induce.

        Args:
            n_id: Global entity ids, shape [batch_size, vocabulary_size]. Each row is sorted by decreasing
                priority, which decides the edges to keep under `max_edges`, and is padded with -1.

        Returns:
            Adjacency lists in which entity `n_id[b, i]` is node `b * vocabulary_size + i`.
        """
        batch_size, vocabulary_size = n_id.shape
        priority = 1 / np.arange(1, vocabulary_size + 1)
        top_nodes = [(row[row >= 0], priority) for row in n_id]
        max_edges = np.full(batch_size, self.max_edges)
        subgraphs = self._extractor.extract_subgraphs(n_id[:, 0], top_nodes, max_edges)
        head, tail = np.hstack(
            [subgraph.edge_index + index * vocabulary_size for index, subgraph in enumerate(subgraphs)]
        )
        e_id = np.concatenate([subgraph.e_id for subgraph in subgraphs])
        triples = np.column_stack([head, self.triples[e_id, 1], tail])
        return build_adjacency(triples, batch_size * vocabulary_size, self.num_relations)
