"""The message-passing graph, its subgraph sampler and the indexes derived from it."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.data.queries import AnswerIndex, to_directed_relation
from oneshot.features.sparse_product import multiply_entity_rows
from oneshot.features.type_affinity import TypeAffinityBoost, TypeAffinityIndex, find_allowed_types
from oneshot.ops.connected_components import get_largest_component_mask
from oneshot.ops.counts import count_cells
from oneshot.ops.embedding_bag import CSRMatrix
from oneshot.ops.subgraph import Subgraph, SubgraphBatch
from oneshot.runtime.chunking import ChunkRunner
from oneshot.runtime.device import to_device
from oneshot.runtime.index_cache import IndexCache
from oneshot.runtime.threads import call_in_parallel
from oneshot.sampler import PPRSampler

IndexType = TypeVar("IndexType")


@dataclass(frozen=True)
class SampledQueries:
    """Queries (entity, relation, ?) with one sampled subgraph each. Slicing selects a range of queries.

    Attributes:
        entity: The global id of each query's source entity, shape [num_queries].
        relation: Each query's relation id, counting inverses, shape [num_queries].
        subgraphs: The subgraph around each source entity.
        score_multiplier: The factors by which PPR scores were multiplied to select the subgraphs' nodes.
            None if the context's `type_affinity_weight` is 0.
        device: The device of all tensors.
    """

    entity: np.ndarray
    relation: np.ndarray
    subgraphs: SubgraphBatch
    score_multiplier: TypeAffinityBoost | None
    device: torch.device

    def __len__(self) -> int:
        return len(self.relation)

    def __getitem__(self, query_slice: slice) -> "SampledQueries":
        return SampledQueries(
            entity=self.entity[query_slice],
            relation=self.relation[query_slice],
            subgraphs=self.subgraphs[query_slice],
            score_multiplier=None if self.score_multiplier is None else self.score_multiplier[query_slice],
            device=self.device,
        )

    @property
    def entity_tensor(self) -> Tensor:
        """`entity` on the device."""
        return self._id_tensor[0]

    @property
    def relation_tensor(self) -> Tensor:
        """`relation` on the device."""
        return self._id_tensor[1]

    @cached_property
    def _id_tensor(self) -> Tensor:
        """Both arrays, copied to the device in one transfer, shape [2, num_queries]."""
        return to_device(np.stack([self.entity, self.relation]), self.device)


@dataclass(frozen=True)
class DeviceTensors:
    """The arrays of a `GraphContext` that batches look up, on its device.

    Attributes:
        edge_type, answer_counts, degree, entity_types: Copies of the context's attributes.
        in_largest_component: 1.0 for entities in the largest connected component and 0.0 for the others,
            shape [num_entities].
    """

    edge_type: Tensor
    answer_counts: CSRMatrix
    degree: Tensor
    entity_types: Tensor | None
    in_largest_component: Tensor


class GraphContext:
    """The message-passing graph: the triples that a model can see, and everything derived from them.

    Subgraphs and candidate features are computed only from a context, so a triple that is left out of
    `triples` cannot leak into a score. Treat a context as immutable; `replace` returns a variant.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        num_entities: The number of entities.
        num_relations: The number of relations, not counting inverses.
        type_affinity_weight: How strongly sampling favors entities of the type that the query relation
            expects; see `TypeAffinityIndex`. 0 is plain personalized PageRank (PPR).
        entity_types: The type id of each entity, shape [num_entities], if the graph has type labels.
        relation_ratios: The sampler's `node_ratio` and `edge_ratio` for each query relation, shape
            [2 * num_relations, 2]. NaN entries, the default, use the sampler's own values.
        cache: Whether the indexes of a large graph are stored on disk for later processes; see `IndexCache`.
        **sampler_options: Keyword arguments of `PPRSampler`. Its `device` is that of all tensors here.

    Attributes:
        edge_index: The head and tail of each triple, shape [2, num_triples].
        edge_type: The relation of each triple, shape [num_triples].
        answer_counts: How often each entity answers each relation and inverse relation, as a sparse matrix
            of shape [num_entities, 2 * num_relations].
        degree: The number of triples that each entity is an endpoint of, shape [num_entities].
        sampler: The subgraph sampler.
        chunk_runner: Runs a function over chunks of queries, in parallel on the CPU.

    Example:
        >>> context = GraphContext(np.array([[0, 0, 1], [1, 0, 2]]), 3, 1, max_nodes=2)
        >>> context.get_answer_mask(entity=1, relation=0).tolist()
        [False, False, True]
        >>> queries = context.sample_subgraphs(entity=np.array([0]), relation=np.array([0]))
        >>> sorted(queries.subgraphs.n_id.tolist())
        [0, 1]
    """

    def __init__(
        self,
        triples: np.ndarray,
        num_entities: int,
        num_relations: int,
        *,
        type_affinity_weight: float = 0.0,
        entity_types: np.ndarray | None = None,
        relation_ratios: np.ndarray | None = None,
        cache: bool = False,
        **sampler_options: Any,
    ) -> None:
        self.num_entities = num_entities
        self.num_relations = num_relations
        self.num_triples = len(triples)
        self.type_affinity_weight = type_affinity_weight
        self.entity_types = entity_types
        if relation_ratios is None:
            relation_ratios = np.full((2 * num_relations, 2), np.nan)
        self.relation_ratios = relation_ratios

        self.edge_type = triples[:, 1].astype(np.int32)
        self._indexes: dict[Callable[[GraphContext], Any], Any] = {}
        self._index_locks: dict[Callable[[GraphContext], Any], threading.Lock] = {}
        self._index_cache = IndexCache(num_entities, triples, enabled=cache)

        build_sampler = partial(
            PPRSampler, triples[:, ::2].T, num_nodes=num_entities, cache=cache, **sampler_options
        )
        self.sampler, _ = call_in_parallel(build_sampler, partial(self._index_answers, triples))
        self.device = self.sampler.device
        self.chunk_runner = ChunkRunner(self.device, self.sampler.block)
        # Shared with the sampler, because a second copy would take 16 bytes per triple.
        self.edge_index = self.sampler.edge_index

    def replace(
        self, *, type_affinity_weight: float | None = None, relation_ratios: np.ndarray | None = None
    ) -> Self:
        """Returns a context with other sampling options, which shares this one's sampler and indexes.

        Args:
            type_affinity_weight, relation_ratios: As in the constructor. None keeps the current value.
        """
        variant = copy.copy(self)
        if type_affinity_weight is not None:
            variant.type_affinity_weight = type_affinity_weight
        if relation_ratios is not None:
            variant.relation_ratios = relation_ratios
        return variant

    def get_index(
        self, build_index: Callable[["GraphContext"], IndexType], stored_name: str | None = None
    ) -> IndexType:
        """Returns `build_index(self)`, which is computed on first use and then cached. Thread-safe.

        Args:
            build_index: A function of the triples, not of the options that `replace` changes. It is the
                cache key, so pass a module-level function or a bound method, not a new lambda on each call.
            stored_name: The name under which the index may be stored on disk, including the parameters that
                it depends on. Only for an index of NumPy arrays that this package's code builds.
        """
        if build_index not in self._indexes:
            # The lock keeps each thread from building its own copy.
            with self._index_locks.setdefault(build_index, threading.Lock()):
                if build_index not in self._indexes:
                    self._indexes[build_index] = self._load_or_build(stored_name, partial(build_index, self))
        return self._indexes[build_index]

    def build_indexes(self) -> None:
        """Builds the indexes that sampling and every model need, which are otherwise built on first use."""
        self.sampler.build_indexes()
        self.get_index(_build_device_tensors)
        if self.type_affinity_weight:
            self.get_index(_build_answer_index, "answers")

    @property
    def triples(self) -> np.ndarray:
        """A copy of the triples, shape [num_triples, 3]."""
        head, tail = self.edge_index
        return np.column_stack([head, self.edge_type, tail])

    def get_triples(self, dtype: type[np.integer]) -> np.ndarray:
        """Returns a copy of the triples with `dtype`, shape [num_triples, 3]. Its columns are contiguous."""
        head, tail = self.edge_index
        return np.stack([head, self.edge_type, tail], dtype=dtype).T

    @property
    def entity_ids(self) -> Tensor:
        """All entity ids in order, on the device, shape [num_entities]."""
        return self.get_index(_build_entity_ids)

    @property
    def answer_index(self) -> AnswerIndex:
        """The answers that the triples contain for each query, in both directions."""
        return self.get_index(_build_answer_index, "answers")

    @property
    def outside_largest_component(self) -> np.ndarray:
        """The mask of entities outside the largest connected component, shape [num_entities]."""
        return self.get_index(_build_outside_component_mask, "components")

    @property
    def device_tensors(self) -> DeviceTensors:
        """The arrays that batches look up, on the device."""
        return self.get_index(_build_device_tensors)

    @property
    def max_subgraph_nodes(self) -> int:
        """The maximum number of nodes in the subgraph of any query."""
        max_node_ratio = np.nan_to_num(self.relation_ratios[:, 0]).max()
        return max(self.sampler.k, int(max_node_ratio * self.num_entities))

    def sample_subgraphs(self, entity: np.ndarray, relation: np.ndarray) -> SampledQueries:
        """Samples one subgraph for each query (entity, relation, ?).

        Args:
            entity: Global ids of the source entities, shape [num_queries].
            relation: Relation ids, counting inverses, shape [num_queries].
        """
        score_multiplier = None
        if self.type_affinity_weight:
            score_multiplier = self._build_boost(entity, relation)
        node_ratio, edge_ratio = self.relation_ratios[relation].T
        subgraphs = self.sampler.subgraphs(entity, node_ratio, edge_ratio, score_multiplier)
        return SampledQueries(entity, relation, subgraphs, score_multiplier, self.device)

    def get_subgraph_triples(self, subgraph: Subgraph) -> np.ndarray:
        """Returns the edges of `subgraph` as triples of global ids, shape [num_subgraph_edges, 3]."""
        head, tail = subgraph.n_id[subgraph.edge_index]
        return np.column_stack([head, self.edge_type[subgraph.e_id], tail])

    def get_answer_mask(self, entity: int, relation: int) -> np.ndarray:
        """Returns the mask of the known answers to (entity, relation, ?), shape [num_entities]."""
        (answer_ids,) = self.answer_index.get_answers(np.array([entity]), np.array([relation]))
        answer_mask = np.zeros(self.num_entities, bool)
        answer_mask[answer_ids] = True
        return answer_mask

    def count_answers(self, relation: np.ndarray, candidate_ids: Tensor) -> Tensor:
        """Counts the triples in which each candidate answers each relation.

        Args:
            relation: Relation ids, counting inverses, shape [num_queries].
            candidate_ids: Global entity ids, shape [num_candidates].

        Returns:
            Float32 counts, shape [num_queries, num_candidates].
        """
        one_hot_relation = relation[:, None] == np.arange(2 * self.num_relations)
        return multiply_entity_rows(one_hot_relation, self.device_tensors.answer_counts, candidate_ids)

    def get_type_violation_mask(self, relation: np.ndarray, candidate_ids: Tensor) -> Tensor:
        """Marks the candidates whose labeled type never answers the relation.

        Args:
            relation: Relation ids, counting inverses, shape [num_queries].
            candidate_ids: Global entity ids, shape [num_candidates].

        Returns:
            A mask of shape [num_queries, num_candidates]. It is all False if the graph has no type labels.
        """
        entity_types = self.device_tensors.entity_types
        if entity_types is None:
            return torch.zeros(len(relation), len(candidate_ids), dtype=torch.bool, device=self.device)
        allowed_types = self.get_index(_build_allowed_types)
        forbidden_types = to_device(~allowed_types[relation], self.device)  # [num_queries, num_types]
        return forbidden_types.gather(1, entity_types[candidate_ids].expand(len(relation), -1))

    def _index_answers(self, triples: np.ndarray) -> None:
        """Builds the indexes that do not need the sampler."""
        count_answers = partial(_build_answer_counts, triples, self.num_entities, self.num_relations)
        self.answer_counts, self.degree = self._load_or_build("answer counts", count_answers)
        if self.type_affinity_weight:
            self.get_index(_build_type_affinity_index, "type affinity")

    def _load_or_build(self, stored_name: str | None, build_index: Callable[[], IndexType]) -> IndexType:
        if stored_name is None:
            return build_index()
        return self._index_cache.load_or_build(f"{stored_name} {self.num_relations}", build_index)

    def _build_boost(self, entity: np.ndarray, relation: np.ndarray) -> TypeAffinityBoost:
        index = self.get_index(_build_type_affinity_index, "type affinity")
        return TypeAffinityBoost(
            index=index,
            relation_distribution=self.get_index(_build_relation_distribution),
            answer_index=self.answer_index,
            get_answer_keys=partial(self.get_index, _build_answer_keys),
            entity_ids=self.entity_ids,
            entity=entity,
            relation=relation,
            relation_weights=self.type_affinity_weight * index.compute_relation_weights(relation),
        )


def _build_answer_counts(
    triples: np.ndarray, num_entities: int, num_relations: int
) -> tuple[sp.csr_array, np.ndarray]:
    """Returns `answer_counts` and `degree`. A tail answers its relation, and a head the inverse relation."""
    head, relation, tail = triples.T
    num_columns = 2 * num_relations
    inverse_relation = to_directed_relation(relation, True, num_relations)
    cells = np.concatenate([tail * num_columns + relation, head * num_columns + inverse_relation])
    answer_counts = count_cells(cells, (num_entities, num_columns))
    return answer_counts, answer_counts.sum(axis=1)


def _build_entity_ids(context: GraphContext) -> Tensor:
    return torch.arange(context.num_entities, device=context.device)


def _build_answer_index(context: GraphContext) -> AnswerIndex:
    return AnswerIndex.from_triples(context.num_relations, context.get_triples(np.int32))


def _build_answer_keys(context: GraphContext) -> Tensor:
    return to_device(context.answer_index.keys, context.device)


def _build_outside_component_mask(context: GraphContext) -> np.ndarray:
    return ~get_largest_component_mask(context.edge_index, context.num_entities)


def _build_type_affinity_index(context: GraphContext) -> TypeAffinityIndex:
    return TypeAffinityIndex(context.answer_counts)


def _build_relation_distribution(context: GraphContext) -> CSRMatrix:
    """Returns the matrix whose row v is uniform over the relations that entity v answers, on the device."""
    row_sizes = np.diff(context.answer_counts.indptr)
    probability = np.repeat(1 / np.maximum(row_sizes, 1).astype(np.float32), row_sizes)
    return context.device_tensors.answer_counts._replace(data=to_device(probability, context.device))


def _build_allowed_types(context: GraphContext) -> np.ndarray:
    return find_allowed_types(context.answer_counts, np.asarray(context.entity_types))


def _build_device_tensors(context: GraphContext) -> DeviceTensors:
    device = context.device
    entity_types = None
    if context.entity_types is not None:
        entity_types = to_device(context.entity_types.astype(np.int64), device)
    in_largest_component = (~context.outside_largest_component).astype(np.float32)
    return DeviceTensors(
        edge_type=to_device(context.edge_type, device),
        answer_counts=CSRMatrix.from_scipy(context.answer_counts, device),
        degree=to_device(context.degree, device),
        entity_types=entity_types,
        in_largest_component=to_device(in_largest_component, device),
    )
