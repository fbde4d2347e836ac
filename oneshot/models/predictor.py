"""The interface that training, evaluation and inference require of a model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from oneshot.features import (
    CandidateFeature,
    GraphContext,
    QueryBatch,
    SampledQueries,
    SimilarityFeature,
    build_query_batch,
)
from oneshot.runtime.threads import call_in_parallel

FeatureType = TypeVar("FeatureType", bound=CandidateFeature)


class Predictor(nn.Module):
    """The base class of models that score candidate answers to queries (entity, relation, ?).

    A subclass implements `forward`. It overrides `embed_candidates` if part of its computation does not
    depend on the query, since that result is reused across batches. Scoring takes three calls:

        batch = model.build_batch(context, queries, candidate_ids)
        candidate_embeddings = model.embed_candidates(context, candidate_ids)
        scores = model(batch, candidate_embeddings)

    Args:
        num_layers: The number of hops that messages travel, which is the length of `batch.layout.layers`.
        features: The candidate features that the model reads from `batch.feature_values`.
        floats_per_node: The approximate number of floats that a training step stores for one subgraph node
            in one layer. Memory estimates use it.
        has_fused_layers: Whether the layers avoid per-edge tensors on devices that have kernels. Memory
            estimates use it.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        features: Sequence[CandidateFeature] = (),
        floats_per_node: int = 0,
        has_fused_layers: bool = True,
    ) -> None:
        super().__init__()
        feature_names = [feature.name for feature in features]
        if len(set(feature_names)) < len(feature_names):
            raise ValueError(f"features must have unique names, got {feature_names}")
        self.num_layers = num_layers
        self.features = tuple(features)
        self.floats_per_node = floats_per_node
        self.has_fused_layers = has_fused_layers

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return next(self.parameters()).device

    @property
    def uses_similarity_features(self) -> bool:
        """Whether `features` includes a `SimilarityFeature`."""
        return self.get_feature(SimilarityFeature) is not None

    @property
    def has_entity_parameters(self) -> bool:
        """Whether the model stores values for each entity, so that it cannot score other entities."""
        return any(feature.has_entity_parameters for feature in self.features)

    def get_feature(self, feature_class: type[FeatureType]) -> FeatureType | None:
        """Returns the first of `features` that is an instance of `feature_class`, or None."""
        return next((feature for feature in self.features if isinstance(feature, feature_class)), None)

    def reset_parameters(self) -> None:
        """Reinitializes all submodules, in the order in which they were registered."""
        reset_submodules(self)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the optimizer's parameter groups, each with an `lr_multiplier` for the learning rate."""
        return [{"params": list(self.parameters()), "lr_multiplier": 1.0}]

    def get_clip_groups(self) -> list[list[nn.Parameter]]:
        """Returns the groups of parameters whose gradient norms are clipped separately: one for each loss."""
        return [list(self.parameters())]

    def build_indexes(self, context: GraphContext) -> None:
        """Builds the large indexes of `context` in parallel. A batch would build them in turn."""
        feature_builders = [partial(feature.build_indexes, context) for feature in self.features]
        call_in_parallel(context.build_indexes, *feature_builders)

    def build_batch(
        self,
        context: GraphContext,
        queries: SampledQueries,
        candidate_ids: Tensor,
        generator: torch.Generator | None = None,
    ) -> QueryBatch:
        """Calls `build_query_batch` with this model's `num_layers` and `features`."""
        return build_query_batch(
            context,
            queries,
            candidate_ids,
            num_layers=self.num_layers,
            features=self.features,
            generator=generator,
        )

    def embed_candidates(self, context: GraphContext, candidate_ids: Tensor) -> Tensor:
        """Computes a query-independent embedding of each candidate. The default has no channels.

        Args:
            context: The message-passing graph.
            candidate_ids: Global entity ids, shape [num_candidates].

        Returns:
            Shape [num_candidates, num_channels], for any number of channels.
        """
        return torch.empty(len(candidate_ids), 0)

    def forward(self, batch: QueryBatch, candidate_embeddings: Tensor) -> Tensor:
        """Scores each candidate for each query. Higher is better.

        Args:
            batch: The result of `build_batch`.
            candidate_embeddings: The result of `embed_candidates` for the same candidates.

        Returns:
            Logits, shape [num_queries, num_candidates].
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward")


def reset_submodules(module: nn.Module) -> None:
    """Calls `reset_parameters` on each child of `module`, and recurses into children that lack it."""
    for child in module.children():
        reset_parameters = getattr(child, "reset_parameters", None)
        if reset_parameters is None:
            reset_submodules(child)
        else:
            reset_parameters()
