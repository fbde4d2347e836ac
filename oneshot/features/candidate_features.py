"""The interface of a candidate feature, and the features that every `ProfileGNN` uses by default."""

from abc import ABC, abstractmethod
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from oneshot.features.graph_context import GraphContext, SampledQueries

ArrayType = TypeVar("ArrayType", Tensor, np.ndarray)

FLOAT32_BYTES = 4
# Logarithms of counts and probabilities span about ten units. They are divided by this and shifted, so that
# the inputs of a model are of about unit magnitude.
LOG_DIVISOR = 2
LOG_DEGREE_OFFSET = -1  # Maps a degree of about 6 to 0.
LOG_PROBABILITY_OFFSET = 4  # Maps a probability of about 1 / 3000 to 0.


def scale_log_probability(log_probability: ArrayType) -> ArrayType:
    """Scales a log-probability, such as the logarithm of a PPR score, to about unit magnitude."""
    return log_probability / LOG_DIVISOR + LOG_PROBABILITY_OFFSET


class CandidateFeature(ABC):
    """One or more numbers for each pair of a query and a candidate answer, computed from the graph.

    To add a feature, subclass this class, set `name`, implement `compute_values`, and pass an instance to the
    model in `features`. Training, evaluation, explanation and the memory estimate then include it. Keep any
    index of the graph in `context.get_index`, not on the instance, because one feature serves many contexts
    and threads. A feature has no parameters that are trained with the model, and copies of a model share it.

    Attributes:
        name: The key in `QueryBatch.feature_values`. It must be unique among the features of a model.
        num_channels: The number of values for each query and candidate.
        is_stacked: Whether the model concatenates the values with those of the other features. Set it to
            False for a feature with many channels, to avoid that copy.
        is_base_score: Whether the values, which must have one channel, are also added to the scores with a
            fixed weight of 1, so that the model only learns a correction to them.
        has_entity_parameters: Whether the feature stores values for each entity of the training graph, so
            that it cannot score a graph with other entities.
        disable_hint: A sentence for error messages that tells the user how to disable or shrink the feature.

    Example:
        >>> class SelfLoopFeature(CandidateFeature):
        ...     name = "self_loop"
        ...
        ...     def compute_values(self, context, queries, candidate_ids):
        ...         return (queries.entity_tensor[:, None] == candidate_ids).float().unsqueeze(2)
        >>> context = GraphContext(np.array([[0, 0, 1], [1, 0, 2]]), 3, 1)
        >>> queries = context.sample_subgraphs(entity=np.array([1]), relation=np.array([0]))
        >>> SelfLoopFeature().compute_values(context, queries, context.entity_ids).tolist()
        [[[0.0], [1.0], [0.0]]]
    """

    name: str
    num_channels = 1
    is_stacked = True
    is_base_score = False
    has_entity_parameters = False
    disable_hint = "Use a model with fewer features."

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @abstractmethod
    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        """Computes the feature for each query and candidate.

        The values must not depend on `queries.subgraphs`, because explanations reuse them on subgraphs from
        which edges were deleted.

        Args:
            context: The message-passing graph.
            queries: The queries.
            candidate_ids: Sorted, unique global entity ids on `context.device`, shape [num_candidates].

        Returns:
            Float32 values on `context.device`, shape [num_queries, num_candidates, num_channels]. Either of
            the first two dimensions may have size 1, and is then broadcast.
        """

    def build_indexes(self, context: GraphContext) -> None:  # noqa: B027
        """Hook that builds large indexes on the host, in parallel with those of the context."""

    def normalize_values(self, values: Tensor) -> Tensor:
        """Scales the result of `compute_values` to about unit magnitude. The default is the identity.

        If `is_stacked` is False, this must be a multiplication by a constant, because the model then applies
        it to the feature's weights, which are far fewer than its values.
        """
        return values

    def estimate_bytes(self, context: GraphContext, num_candidates: int) -> float:
        """Estimates the memory that the feature takes for one query with `num_candidates` candidates."""
        return FLOAT32_BYTES * self.num_channels * num_candidates

    def estimate_index_bytes(self, num_entities: int, num_triples: int) -> float:
        """Estimates the memory of the feature's indexes, without its parameters, for a graph of this size."""
        return 0

    def count_parameters(self, num_entities: int, num_relations: int) -> int:
        """Counts the feature's pretrained parameters, which `model.parameters()` does not list."""
        return 0


class FrequencyFeature(CandidateFeature):
    """How often the candidate answers the query relation: log(1 + count), and whether count > 0."""

    name = "frequency"
    num_channels = 2

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        counts = context.count_answers(queries.relation, candidate_ids)
        # Writing each channel to its destination avoids the copy that `torch.stack` would make.
        channels = counts.new_empty(self.num_channels, *counts.shape)
        torch.add(counts, 1, out=channels[0]).log_()
        torch.sign(counts, out=channels[1])
        return channels.permute(1, 2, 0)


class DegreeFeature(CandidateFeature):
    """The candidate's degree, as a scaled log(1 + degree). It does not depend on the query."""

    name = "degree"

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        degree = context.device_tensors.degree.index_select(0, candidate_ids)
        scaled_log_degree = degree.log1p() / LOG_DIVISOR + LOG_DEGREE_OFFSET
        return scaled_log_degree.view(1, -1, 1)


class TypeAffinityFeature(CandidateFeature):
    """The scaled logarithm of the candidate's `score_multiplier`, or 0 if sampling used plain PPR."""

    name = "type_affinity"

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        if queries.score_multiplier is None:
            return torch.zeros(1, 1, 1, dtype=torch.float32, device=context.device)
        multiplier = queries.score_multiplier.compute_columns(candidate_ids)
        return multiplier.log_().div_(LOG_DIVISOR).unsqueeze(2)


class ComponentFeature(CandidateFeature):
    """1 if the source entity is outside the largest connected component and the candidate is inside it.

    No path connects such a pair, so message passing cannot score it.
    """

    name = "component"

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        in_largest_component = context.device_tensors.in_largest_component
        source_outside = 1 - in_largest_component.index_select(0, queries.entity_tensor)
        candidate_inside = in_largest_component.index_select(0, candidate_ids)
        return torch.outer(source_outside, candidate_inside).unsqueeze(2)


def build_default_features() -> list[CandidateFeature]:
    """Returns the inexpensive features of a `ProfileGNN`. Stored weights depend on their order."""
    return [FrequencyFeature(), DegreeFeature(), TypeAffinityFeature(), ComponentFeature()]
