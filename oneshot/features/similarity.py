"""Candidate features from the similarity of entities."""

import numpy as np
from torch import Tensor

from oneshot.data.queries import to_queries
from oneshot.features.candidate_features import CandidateFeature
from oneshot.features.graph_context import GraphContext, SampledQueries
from oneshot.ops.attribute_index import AttributeIndex, HubAttributes, build_attribute_index
from oneshot.ops.dispatch import has_triton
from oneshot.ops.gpu.similarity import GPUSimilarityIndex
from oneshot.ops.similarity import (
    MIN_BUDGET,
    NUM_SIMILARITY_FEATURES,
    SimilarityIndex,
    build_candidate_hubs,
    compute_similarity_features,
    get_max_visits,
)

SIMILARITY_DIVISOR = 2  # The values are logarithms of up to about 5.
BYTES_PER_CANDIDATE = 80  # The values of one query and candidate, and the kernel's accumulators.
INDEX_BYTES_PER_TRIPLE = 80  # The attribute indexes of the training and validation contexts.
# A GPU lists all pairs of a contribution and a candidate, with about this many bytes for each.
GPU_BYTES_PER_PAIR = 60
GPU_PAIRS_PER_VISIT = 8
GPU_PAIRS_PER_CANDIDATE = 4


class SimilarityFeature(CandidateFeature):
    """The eight nearest-neighbor and rule-confidence features that `oneshot.ops.similarity` defines.

    Args:
        budget: The number of edges that each stage of a query may visit. 0 gives exact features.
    """

    name = "similarity"
    num_channels = NUM_SIMILARITY_FEATURES
    is_stacked = False
    disable_hint = "Try --set votes=false."

    def __init__(self, budget: int = 0) -> None:
        if budget != 0 and budget < MIN_BUDGET:
            raise ValueError(f"budget must be 0 or at least {MIN_BUDGET}, got {budget}")
        self.budget = budget

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        return self.compute_similarity(context, queries.entity, queries.relation, candidate_ids)

    def compute_similarity(
        self, context: GraphContext, entity: np.ndarray, relation: np.ndarray, candidate_ids: Tensor
    ) -> Tensor:
        """Computes the features of queries that have no subgraphs, on a GPU if the context is on one.

        Args:
            context: The message-passing graph.
            entity: Global ids of the source entities, shape [num_queries].
            relation: Relation ids, counting inverses, shape [num_queries].
            candidate_ids: Unique global entity ids, shape [num_candidates].

        Returns:
            Values on `context.device`, shape [num_queries, num_candidates, NUM_SIMILARITY_FEATURES].
        """
        if has_triton(context.device):
            return context.get_index(self._build_gpu_index).compute_features(entity, relation, candidate_ids)
        index = context.get_index(self._build_index)
        values = compute_similarity_features(index, entity, relation, candidate_ids.cpu().numpy())
        return values.to(context.device)

    def build_indexes(self, context: GraphContext) -> None:
        context.get_index(self._build_index)

    def normalize_values(self, values: Tensor) -> Tensor:
        return values / SIMILARITY_DIVISOR

    def estimate_bytes(self, context: GraphContext, num_candidates: int) -> float:
        num_bytes = BYTES_PER_CANDIDATE * num_candidates
        if has_triton(context.device):
            num_pairs = 2 * context.num_triples
            if self.budget:
                typical_pairs = GPU_PAIRS_PER_VISIT * self.budget + GPU_PAIRS_PER_CANDIDATE * num_candidates
                num_pairs = min(num_pairs, typical_pairs)
            num_bytes += GPU_BYTES_PER_PAIR * num_pairs
        return num_bytes

    def estimate_index_bytes(self, num_entities: int, num_triples: int) -> float:
        return INDEX_BYTES_PER_TRIPLE * num_triples

    def _build_index(self, context: GraphContext) -> SimilarityIndex:
        hubs = context.get_index(self._build_hubs, f"hub attributes {self.budget}")
        max_visits = get_max_visits(self.budget)
        return SimilarityIndex(get_attribute_index(context), hubs, max_visits, context.num_relations)

    def _build_hubs(self, context: GraphContext) -> HubAttributes:
        return build_candidate_hubs(get_attribute_index(context), get_max_visits(self.budget))

    def _build_gpu_index(self, context: GraphContext) -> GPUSimilarityIndex:
        return GPUSimilarityIndex(context.get_index(self._build_index), context.device)


def get_attribute_index(context: GraphContext) -> AttributeIndex:
    """Returns the context's cached index of (relation, neighbor) attributes."""
    return context.get_index(_build_attribute_index, "attributes")


def _build_attribute_index(context: GraphContext) -> AttributeIndex:
    queries = to_queries(context.get_triples(np.int32), context.num_relations)
    return build_attribute_index(queries, context.num_entities, context.num_relations)
