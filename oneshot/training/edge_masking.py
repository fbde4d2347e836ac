"""The source of training queries: triples that are masked out of the graph, one round at a time."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import AnswerIndex, to_base_relation, to_queries
from oneshot.features import GraphContext
from oneshot.ops.connected_components import get_largest_component_mask
from oneshot.runtime.chunking import ChunkRunner, split_array
from oneshot.runtime.seeding import RandomStream, create_rng
from oneshot.training.cold_start import sample_cold_start_cut
from oneshot.training.negative_sampler import NegativeSampler
from oneshot.training.parallel_edges import ParallelEdgeFilter, merge_symmetric_pairs
from oneshot.training.split_shift import find_shifted_triples

NUM_SAMPLED_NEGATIVES = 2048  # For each micro-batch, in addition to the entities of its subgraphs.
# A query with more answers is repeated with samples of them, because it weighs that much more in the metric.
MAX_ANSWERS_PER_QUERY = 128
MAX_RELATION_WEIGHT = 8  # More repeats of a rare relation's few queries in one round would overfit them.
SUBSAMPLE_RATE = 0.15  # The fraction of the trivial and shifted triples that an epoch uses as targets.
# The relative error of `mask_ratio` that is accepted to get disjoint rounds, such as 33 rounds for 0.03.
MASK_RATIO_TOLERANCE = 0.0102

ContextFactory = Callable[[np.ndarray], GraphContext]
"""Builds the message-passing graph from the visible triples, which have shape [num_triples, 3]."""


@dataclass(frozen=True)
class MaskingRound:
    """The graph without some triples, and the batches of queries that those triples answer.

    Attributes:
        context: The message-passing graph, which contains no target.
        targets: The masked answers of each distinct query.
        batches: For each optimizer step, indices into `targets.unique_queries`.
        negative_sampler: The source of negatives for the loss.
    """

    context: GraphContext
    targets: AnswerIndex
    batches: list[np.ndarray]
    negative_sampler: NegativeSampler

    def get_targets(
        self, query_indices: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Looks up queries and their masked answers.

        Args:
            query_indices: One of `batches`, shape [num_queries].
            rng: Samples the answers of a query that has more than `MAX_ANSWERS_PER_QUERY`.

        Returns:
            The source entities [num_queries], the relations (counting inverses) [num_queries], and the
            answer ids of each query.
        """
        entity, relation = self.targets.unique_queries[:, query_indices]
        answers = []
        for answer_ids in self.targets.get_answers(entity, relation):
            if len(answer_ids) > MAX_ANSWERS_PER_QUERY:
                answer_ids = rng.choice(answer_ids, MAX_ANSWERS_PER_QUERY, replace=False)
            answers.append(answer_ids)
        return entity, relation, answers


class _MaskedGraph(NamedTuple):
    mask_index: int
    context: GraphContext
    targets: AnswerIndex


class _TargetPool:
    """The training triples that can be targets, and how often an epoch uses each.

    On a typed graph, a triple and its stored reverse count as one. Ids here index `triples`.
    """

    def __init__(self, graph: KnowledgeGraph, match_validation: bool) -> None:
        self.triples = graph.train
        self.is_symmetric_pair = np.zeros(len(graph.train), bool)
        if graph.entity_types is not None:
            self.triples, self.is_symmetric_pair = merge_symmetric_pairs(graph.train)
        valid = graph.valid if match_validation else None
        self.parallel_edges = ParallelEdgeFilter(self.triples, valid, graph.num_relations)
        self.is_subsampled = self.parallel_edges.is_trivial
        if match_validation:
            self.is_subsampled = self.is_subsampled | find_shifted_triples(self.triples, graph)
        self.subsample_size = math.ceil(SUBSAMPLE_RATE * self.is_subsampled.sum())
        self.num_targets_per_epoch = int((~self.is_subsampled).sum()) + self.subsample_size

    def sample_epoch(self, rng: np.random.Generator) -> np.ndarray:
        """Returns the ids of one epoch's targets, in random order."""
        regular_ids = np.flatnonzero(~self.is_subsampled)
        subsampled_ids = rng.choice(np.flatnonzero(self.is_subsampled), self.subsample_size, replace=False)
        return rng.permutation(np.append(regular_ids, subsampled_ids))

    def get_triples(self, triple_ids: np.ndarray) -> np.ndarray:
        """Returns the triples at `triple_ids`, with both directions of each symmetric pair."""
        triples = self.triples.take(triple_ids, axis=0)
        is_pair = self.is_symmetric_pair[triple_ids]
        if not is_pair.any():
            return triples
        return np.vstack([triples, triples[is_pair, ::-1]])


class EdgeMasker:
    """Splits the training triples into a message-passing graph and targets, differently in each round.

    An epoch is a sequence of rounds in which each triple is a target once. If `mask_ratio` does not divide
    the epoch into whole rounds, the last round is filled with targets of the first. An epoch uses only a
    subsample of the triples that are trivial (see `ParallelEdgeFilter`) or of a kind that validation lacks. A
    round depends only on `seed` and its index, so a resumed run rebuilds it exactly. Indexes are built on
    first use.

    Args:
        graph: The graph. Its test split is never read.
        build_context: Builds the message-passing graph from the visible triples.
        batch_size: Maximum number of queries in a batch.
        mask_ratio: The fraction of an epoch's targets that one round masks.
        relation_exponent: Relations are queried in proportion to their number of triples to this power.
        cold_start_ratio: If positive, a round also disconnects small groups of entities, and queries the cut
            edges from the disconnected side. This is the number of cut edges per regular target.
        cold_start_answers: Whether to also query the cut edges from the connected side.
        fixed_mask: Whether all rounds mask the same triples. Pretrained embeddings need this, because they
            memorize every triple that was visible to them.
        match_validation: Whether the validation split decides which parallel edges are masked and which
            kinds of triple are subsampled. If False, that split is never read.
        prefetch: Whether a background thread builds the next round's graph while this one is in use. It
            takes a core and the memory of a second graph, both of which are free when a GPU trains.
        seed: The seed of the run.

    Attributes:
        force_disjoint_rounds: Whether to round `mask_ratio` to the reciprocal of an integer, whatever the
            error. A run that started in format version 1 needs this to rebuild its rounds.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        build_context: ContextFactory,
        *,
        batch_size: int,
        mask_ratio: float,
        relation_exponent: float = 1,
        cold_start_ratio: float = 0,
        cold_start_answers: bool = False,
        fixed_mask: bool = False,
        match_validation: bool = True,
        prefetch: bool = False,
        seed: int = 0,
    ) -> None:
        self.graph = graph
        self.build_context = build_context
        self.batch_size = batch_size
        self.mask_ratio = mask_ratio
        self.relation_exponent = relation_exponent
        self.cold_start_ratio = cold_start_ratio
        self.cold_start_answers = cold_start_answers
        self.fixed_mask = fixed_mask
        self.match_validation = match_validation
        self.prefetch = prefetch
        self.seed = seed
        self.force_disjoint_rounds = False
        self._chunk_runner: ChunkRunner | None = None
        self._cached_graph: _MaskedGraph | None = None
        self._prefetched_graphs: dict[int, Future[_MaskedGraph]] = {}

    @property
    def rounds_per_epoch(self) -> int:
        """The number of rounds over which the targets of an epoch are divided."""
        num_targets = self._target_pool.num_targets_per_epoch
        if self._has_disjoint_rounds:
            return min(round(1 / self.mask_ratio), num_targets)
        return math.ceil(num_targets / self._num_targets_per_round)

    @property
    def num_distinct_rounds_per_epoch(self) -> int:
        """The number of rounds in an epoch that mask different triples."""
        return 1 if self.fixed_mask else self.rounds_per_epoch

    def build_indexes(self) -> None:
        """Builds the indexes that all rounds share, which are otherwise built on first use."""
        self._target_pool  # noqa: B018

    def get_round(self, round_index: int) -> MaskingRound:
        """Builds the message-passing graph and the shuffled batches of a round."""
        _, context, targets = self._get_masked_graph(0 if self.fixed_mask else round_index)
        num_repeats = (targets.num_answers + MAX_ANSWERS_PER_QUERY - 1) // MAX_ANSWERS_PER_QUERY
        rng = create_rng(self.seed, RandomStream.QUERY_ORDER, round_index)
        if self.relation_exponent != 1:
            num_repeats = self._balance_repeats(num_repeats, targets.unique_queries[1], rng)
        query_indices = rng.permutation(np.repeat(np.arange(len(targets)), num_repeats))
        batches = split_array(query_indices, max_size=self.batch_size)
        return MaskingRound(context, targets, batches, self._negative_sampler)

    def split_edges(self, round_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Splits the training triples for a round.

        Returns:
            The visible triples [num_visible, 3], and the targets as rows of source entity, relation
            (counting inverses) and answer [num_targets, 3].
        """
        pool = self._target_pool
        num_relations = self.graph.num_relations
        target_ids = self._sample_target_ids(round_index)
        visible_triples = pool.get_triples(np.flatnonzero(~pool.parallel_edges.get_removed_mask(target_ids)))
        targets = to_queries(pool.get_triples(target_ids), num_relations)
        if not self.cold_start_ratio:
            return visible_triples, targets

        is_disconnected, is_cut = sample_cold_start_cut(
            visible_triples,
            self._in_largest_component,
            target_edge_count=self.cold_start_ratio * len(target_ids),
            rng=create_rng(self.seed, RandomStream.COLD_START, round_index),
        )
        cold_start_targets = to_queries(visible_triples[is_cut], num_relations)
        if not self.cold_start_answers:
            cold_start_targets = cold_start_targets[is_disconnected[cold_start_targets[:, 0]]]
        return visible_triples[~is_cut], np.vstack([targets, cold_start_targets])

    def _balance_repeats(
        self, num_repeats: np.ndarray, relation: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Redistributes the repeats of a round's queries among their relations, and keeps about their sum."""
        triple_counts = np.bincount(self.graph.train[:, 1], minlength=self.graph.num_relations)
        weight = triple_counts[to_base_relation(relation, self.graph.num_relations)] ** (
            self.relation_exponent - 1.0
        )
        weight *= num_repeats.sum() / (num_repeats @ weight)
        expected_repeats = num_repeats * np.minimum(weight, MAX_RELATION_WEIGHT)
        # Systematic sampling rounds each expectation up or down, and selects at least one query.
        offset = rng.random()
        boundaries = np.ceil(expected_repeats.cumsum() - offset * min(expected_repeats.sum(), 1))
        return np.diff(boundaries, prepend=0).astype(np.int64)

    def _sample_target_ids(self, round_index: int) -> np.ndarray:
        """Returns the ids in the target pool of the triples that a round masks."""
        epoch, round_in_epoch = divmod(round_index, self.rounds_per_epoch)
        epoch_ids = self._target_pool.sample_epoch(create_rng(self.seed, RandomStream.EDGE_MASKING, epoch))
        if self._has_disjoint_rounds:
            return epoch_ids[round_in_epoch :: self.rounds_per_epoch]
        start = round_in_epoch * self._num_targets_per_round
        return epoch_ids.take(np.arange(start, start + self._num_targets_per_round), mode="wrap")

    @property
    def _has_disjoint_rounds(self) -> bool:
        """Whether each round masks exactly one of `rounds_per_epoch` equal parts of the epoch."""
        disjoint_ratio = 1 / round(1 / self.mask_ratio)
        return self.force_disjoint_rounds or abs(disjoint_ratio / self.mask_ratio - 1) <= MASK_RATIO_TOLERANCE

    @property
    def _num_targets_per_round(self) -> int:
        return max(1, round(self.mask_ratio * self._target_pool.num_targets_per_epoch))

    def _get_masked_graph(self, mask_index: int) -> _MaskedGraph:
        """Returns the indexed result of `split_edges(mask_index)`, and caches the latest one."""
        if self._cached_graph is not None and self._cached_graph.mask_index == mask_index:
            return self._cached_graph
        self._cached_graph = None  # Free the previous context first: it is gigabytes on a large graph.
        future = self._prefetched_graphs.pop(mask_index, None)
        self._cached_graph = self._build_masked_graph(mask_index) if future is None else future.result()
        # All rounds share one runner, which remembers the chunk size that an out-of-memory error has reduced.
        context = self._cached_graph.context
        self._chunk_runner = self._chunk_runner or context.chunk_runner
        context.chunk_runner = self._chunk_runner
        if self.prefetch and not self.fixed_mask:
            executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="oneshot-prefetch")
            next_index = mask_index + 1
            self._prefetched_graphs = {next_index: executor.submit(self._build_masked_graph, next_index)}
            executor.shutdown(wait=False)
        return self._cached_graph

    def _build_masked_graph(self, mask_index: int) -> _MaskedGraph:
        """Builds the host's part of a round. A context copies its arrays to a GPU on first use."""
        visible_triples, target_rows = self.split_edges(mask_index)
        return _MaskedGraph(mask_index, self.build_context(visible_triples), AnswerIndex(target_rows))

    @cached_property
    def _target_pool(self) -> _TargetPool:
        return _TargetPool(self.graph, self.match_validation)

    @cached_property
    def _negative_sampler(self) -> NegativeSampler:
        return NegativeSampler(self.graph, NUM_SAMPLED_NEGATIVES)

    @cached_property
    def _in_largest_component(self) -> np.ndarray:
        return get_largest_component_mask(self.graph.train[:, ::2].T, self.graph.num_entities)
