"""Scores queries against all entities, or against selected candidates, without gradients."""

import copy
from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oneshot.errors import OneshotError
from oneshot.features import GraphContext, QueryBatch, SampledQueries
from oneshot.models.micro_batch import get_micro_batch_size
from oneshot.models.predictor import Predictor
from oneshot.runtime.chunking import split_by_size, split_evenly
from oneshot.runtime.device import CPU
from oneshot.runtime.threads import locked_cached_property, parallel_map

# Subtracted from the score of an entity whose type never answers the relation.
TYPE_VIOLATION_PENALTY = 1000.0
# The CPU scores the entities of a large graph in blocks, which bounds its memory. Each block repeats the
# message passing, so it must be much larger than the subgraphs.
MIN_CANDIDATE_BLOCK_SIZE = 2**18
CANDIDATES_PER_SUBGRAPH_NODE = 8
EMBEDDING_BLOCK_SIZE = 2**14  # The temporary tensors of a block stay in the processor's cache.


def check_no_nan(scores: Tensor) -> None:
    """Raises `OneshotError` if any score is NaN. Comparisons with NaN are false, so it would rank first."""
    if scores.numel() and scores.max().isnan():
        raise OneshotError("The model returned NaN scores: its weights are corrupt, or training diverged.")


class Scorer:
    """Applies a model to a graph for evaluation and prediction.

    A scorer caches the embeddings of all entities, so create a new one after the model's weights change. A
    model that is not scored by one forward pass overrides `compute_raw_scores`.

    Args:
        model: The model.
        context: The message-passing graph, on the model's device.
        extra_bytes_per_query: The memory that a subclass needs for each query in addition to the GNN.
    """

    def __init__(self, model: Predictor, context: GraphContext, extra_bytes_per_query: float = 0.0) -> None:
        model.build_indexes(context)
        self.model = model
        self.context = context
        self.extra_bytes_per_query = extra_bytes_per_query

    def with_context(self, context: GraphContext) -> Self:
        """Returns a copy that uses `context`, a result of `self.context.replace`, and keeps the caches."""
        scorer = copy.copy(self)
        scorer.context = context
        return scorer

    @torch.no_grad()
    def compute_scores(self, queries: SampledQueries, candidate_ids: Tensor | None = None) -> Tensor:
        """Scores the candidates of each query, with type constraints applied.

        Args:
            queries: The result of `context.sample_subgraphs`.
            candidate_ids: Sorted, unique global ids that include all subgraph nodes, shape [num_candidates].
                The default is all entities.

        Returns:
            Scores on the model's device, shape [num_queries, num_candidates].
        """
        if candidate_ids is None:
            candidate_ids = self.context.entity_ids
        raw_scores = self.compute_raw_scores(queries, candidate_ids)
        return self.apply_type_constraints(raw_scores, queries.relation, candidate_ids)

    def compute_scores_numpy(
        self, queries: SampledQueries, candidate_ids: Tensor | None = None
    ) -> np.ndarray:
        """Returns the result of `compute_scores` as a NumPy array."""
        return self.compute_scores(queries, candidate_ids).cpu().numpy()

    def compute_raw_scores(self, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        """Computes the scores before type constraints, shape [num_queries, num_candidates]."""
        n_id = queries.subgraphs.n_id
        block_size = max(MIN_CANDIDATE_BLOCK_SIZE, CANDIDATES_PER_SUBGRAPH_NODE * len(n_id))
        if self.context.device != CPU or len(candidate_ids) <= block_size:
            return self._score_candidates(queries, candidate_ids, self.embed_candidates(candidate_ids))
        embeddings = self.embed_candidates(candidate_ids)
        node_columns = torch.searchsorted(candidate_ids, n_id).unique()
        scores = torch.empty(len(queries), len(candidate_ids), dtype=torch.float32, device=CPU)

        @torch.no_grad()
        def score_block(block: slice) -> None:
            # The node columns outside the block precede and follow it.
            before = node_columns[node_columns < block.start]
            after = node_columns[node_columns >= block.stop]
            columns = torch.cat([before, torch.arange(block.start, block.stop, device=CPU), after])
            block_scores = self._score_candidates(
                queries, candidate_ids[columns], embeddings.index_select(0, columns)
            )
            scores[:, block] = block_scores[:, len(before) : len(columns) - len(after)]

        parallel_map(score_block, split_evenly(len(candidate_ids), block_size))
        return scores

    def _score_candidates(
        self, queries: SampledQueries, candidate_ids: Tensor, candidate_embeddings: Tensor
    ) -> Tensor:
        batches = self.iter_batches(queries, candidate_ids)
        return torch.cat([self.model(batch, candidate_embeddings) for _, batch in batches])

    def apply_type_constraints(self, scores: Tensor, relation: np.ndarray, candidate_ids: Tensor) -> Tensor:
        """Ranks last the candidates whose labeled type never answers the relation.

        Args:
            scores: Raw scores, shape [num_queries, num_candidates].
            relation: Relation ids, counting inverses, shape [num_queries] or [1].
            candidate_ids: Global entity ids, shape [num_candidates].

        Returns:
            `scores`, minus `TYPE_VIOLATION_PENALTY` for those candidates.

        Raises:
            OneshotError: If any score is NaN.
        """
        check_no_nan(scores)
        if self.context.entity_types is None:
            return scores
        return scores - TYPE_VIOLATION_PENALTY * self.context.get_type_violation_mask(relation, candidate_ids)

    def iter_batches(
        self, queries: SampledQueries, candidate_ids: Tensor
    ) -> Iterator[tuple[SampledQueries, QueryBatch]]:
        """Splits `queries` into micro-batches that fit in memory, and yields each with its model input."""
        micro_batch_size = get_micro_batch_size(
            self.model, self.context, len(candidate_ids), self.extra_bytes_per_query
        )
        for query_slice in split_by_size(len(queries), micro_batch_size):
            micro_batch = queries[query_slice]
            yield micro_batch, self.model.build_batch(self.context, micro_batch, candidate_ids)

    @torch.no_grad()
    def embed_candidates(self, candidate_ids: Tensor) -> Tensor:
        """Returns `model.embed_candidates` of sorted, unique ids. The result for all entities is cached."""
        if len(candidate_ids) == self.context.num_entities:
            return self._all_entity_embeddings
        return self.model.embed_candidates(self.context, candidate_ids)

    @locked_cached_property
    def _all_entity_embeddings(self) -> Tensor:
        entity_ids = self.context.entity_ids
        if self.context.device != CPU or len(entity_ids) <= MIN_CANDIDATE_BLOCK_SIZE:
            return self.model.embed_candidates(self.context, entity_ids)
        first_embedding = self.model.embed_candidates(self.context, entity_ids[:1])
        embeddings = first_embedding.new_empty(len(entity_ids), first_embedding.shape[1])

        @torch.no_grad()
        def embed_block(block: slice) -> None:
            embeddings[block] = self.model.embed_candidates(self.context, entity_ids[block])

        parallel_map(embed_block, split_evenly(len(entity_ids), EMBEDDING_BLOCK_SIZE))
        return embeddings
