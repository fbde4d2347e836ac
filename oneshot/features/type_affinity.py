"""Which entities have the type that a relation expects as its answer."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.data.queries import AnswerIndex
from oneshot.features.known_answers import locate_known_answers
from oneshot.features.sparse_product import multiply_entity_rows, multiply_paired_rows
from oneshot.ops.counts import count_cooccurrences
from oneshot.ops.embedding_bag import CSRMatrix
from oneshot.ops.local_boost import LocalBoost
from oneshot.ops.paired_affinity import compute_paired_factors
from oneshot.runtime.device import CPU, to_device

# The overlap of all pairs of relations is precomputed only if it has at most this many entries, plus this
# many for each entry of `answer_counts`. Otherwise each batch computes its own rows, so memory stays linear.
MAX_OVERLAP_SIZE = 2_000_000
MAX_OVERLAP_SIZE_PER_ANSWER = 8


class TypeAffinityIndex:
    """Estimates how well an entity's type fits a query relation, without type labels.

    Let A(r) be the set of entities that answer relation r, and R(v) the set of relations that entity v
    answers. Then affinity(v, q) is the mean over r in R(v) of |A(r) & A(q)| / |A(r)|, which lies in [0, 1].

    Args:
        answer_counts: How often each entity answers each relation, shape [num_entities, 2 * num_relations].

    Attributes:
        answer_ptr: The offsets of each relation in `answers_by_degree`, shape [2 * num_relations + 1].
        answers_by_degree: A(r) of each relation r, by decreasing degree.
    """

    def __init__(self, answer_counts: sp.csr_array) -> None:
        order = np.argsort(-answer_counts.sum(axis=1), kind="stable").astype(np.int32)
        entity_relations = answer_counts[order].sign()  # [num_entities, 2 * num_relations]
        relation_entities = sp.csr_array(entity_relations.T)
        self.answer_ptr = relation_entities.indptr
        self.answers_by_degree = order[relation_entities.indices]
        # Entry (q, r) of the product of these matrices is |A(r) & A(q)| / |A(r)|.
        self._overlap_factors = _build_overlap_factors(relation_entities, entity_relations)

    def compute_relation_weights(self, relation: np.ndarray) -> np.ndarray:
        """Computes |A(r) & A(q)| / |A(r)| for each q in `relation` and all r, shape [len(relation), 2R]."""
        first_factor, *other_factors = self._overlap_factors
        return reduce(operator.matmul, other_factors, first_factor[relation]).toarray()


@dataclass(frozen=True)
class TypeAffinityBoost(LocalBoost):
    """The multipliers 1 + weight * affinity of a batch of queries.

    Known answers keep a multiplier of 1, because those of a hub would fill its whole subgraph.

    Attributes:
        index: The affinities of the graph.
        relation_distribution: Row v is the uniform distribution over R(v), on the device.
        answer_index: The known answers.
        get_answer_keys: Returns `answer_index.keys` on the device.
        entity_ids: All entity ids, on the device.
        entity, relation: The queries, shape [num_queries] each.
        relation_weights: The weight times `index.compute_relation_weights(relation)`.
    """

    index: TypeAffinityIndex
    relation_distribution: CSRMatrix
    answer_index: AnswerIndex
    get_answer_keys: Callable[[], Tensor]
    entity_ids: Tensor
    entity: np.ndarray
    relation: np.ndarray
    relation_weights: np.ndarray

    def __getitem__(self, rows: slice) -> Self:
        return replace(
            self,
            entity=self.entity[rows],
            relation=self.relation[rows],
            relation_weights=self.relation_weights[rows],
        )

    def to_dense(self) -> Tensor:
        return self.compute_columns(self.entity_ids)

    def compute_columns(self, candidate_ids: Tensor) -> Tensor:
        """Computes the multipliers of sorted, unique `candidate_ids`, shape [num_queries, num_candidates]."""
        affinity = multiply_entity_rows(self.relation_weights, self.relation_distribution, candidate_ids)
        cells, is_answer = locate_known_answers(self.answer_index, self.entity, self.relation, candidate_ids)
        affinity.view(-1).scatter_reduce_(0, cells, (~is_answer).to(affinity), "prod")
        return affinity.add_(1)

    def gather_factors(self, n_id: Tensor) -> Tensor:
        device = self.entity_ids.device
        base_keys, starts, stops = self.answer_index.get_key_ranges(self.entity, self.relation)
        if device == CPU:
            indptr, indices, _ = self.relation_distribution
            factors = np.empty(n_id.shape, np.float32)
            for row, nodes in enumerate(n_id.long().contiguous().numpy()):
                weights = self.relation_weights[row].astype(np.float32)
                known_keys = self.answer_index.keys[starts[row] : stops[row]]
                compute_paired_factors(
                    indptr.numpy(), indices.numpy(), weights, known_keys, base_keys[row], nodes, factors[row]
                )
            return torch.from_numpy(factors)

        device_ids = n_id.to(device)
        affinity = multiply_paired_rows(self.relation_weights, self.relation_distribution, device_ids)
        if (stops > starts).any():
            answer_keys = self.get_answer_keys()[starts.min() : stops.max()]
            base_key, stop = to_device(np.stack([base_keys, stops - starts.min()]), device)[:, :, None]
            keys = base_key + device_ids
            position = torch.searchsorted(answer_keys, keys)
            is_answer = (position < stop) & (answer_keys[position.clamp(max=len(answer_keys) - 1)] == keys)
            affinity.masked_fill_(is_answer, 0)
        return affinity.add_(1).to(n_id.device)

    def get_favored_nodes(self, row: int, count: int) -> np.ndarray:
        start, stop = self.index.answer_ptr[self.relation[row] :][:2]
        return self.index.answers_by_degree[start:stop][:count]


def find_allowed_types(answer_counts: sp.csr_array, entity_types: np.ndarray) -> np.ndarray:
    """Finds the labeled entity types that answer each relation. A relation without triples allows all.

    Args:
        answer_counts: How often each entity answers each relation, shape [num_entities, 2 * num_relations].
        entity_types: The type id of each entity, shape [num_entities].

    Returns:
        A mask of shape [2 * num_relations, num_types].
    """
    one_hot_types = np.eye(entity_types.max() + 1, dtype=np.float32)[entity_types]
    is_observed = answer_counts.T @ one_hot_types > 0
    has_no_triples = ~is_observed.any(axis=1, keepdims=True)
    return is_observed | has_no_triples


def _build_overlap_factors(
    relation_entities: sp.csr_array, entity_relations: sp.csr_array
) -> list[sp.sparray]:
    """Returns the overlap as one matrix if it is small enough, and otherwise as its three factors."""
    inverse_answer_counts = sp.diags_array(1 / np.maximum(np.diff(relation_entities.indptr), 1))
    num_relations = entity_relations.shape[1]
    if num_relations**2 > MAX_OVERLAP_SIZE + MAX_OVERLAP_SIZE_PER_ANSWER * entity_relations.nnz:
        return [relation_entities, entity_relations, inverse_answer_counts]
    overlap = count_cooccurrences(entity_relations.indptr, entity_relations.indices, num_relations)
    return [sp.csr_array(overlap) @ inverse_answer_counts]
