"""The input of a model's forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from oneshot.features.candidate_features import CandidateFeature
from oneshot.features.graph_context import GraphContext, SampledQueries
from oneshot.ops.hop_layout import HopLayout, build_hop_layout
from oneshot.ops.indexing import build_column_index
from oneshot.ops.subgraph import SubgraphBatch


@dataclass(frozen=True)
class QueryBatch:
    """One micro-batch: queries with their subgraphs and features, all scored against the same candidates.

    Attributes:
        relation: Each query's relation id, counting inverses, shape [num_queries].
        layout: The nodes and edges of all subgraphs, sorted by hop. Node i is the source entity of query i,
            and `layout.batch` maps each node to its query.
        candidate_index: The index of each node's entity among the candidates, shape [num_nodes].
        source_outside_component: 1.0 where the query's source entity is outside the graph's largest
            connected component and 0.0 elsewhere, shape [num_queries].
        feature_values: The result of each feature's `compute_values` by feature name, broadcastable to
            [num_queries, num_candidates, num_channels].
        generator: The source of dropout masks. None disables dropout.
    """

    relation: Tensor
    layout: HopLayout
    candidate_index: Tensor
    source_outside_component: Tensor
    feature_values: dict[str, Tensor]
    generator: torch.Generator | None = None

    @property
    def num_queries(self) -> int:
        """The number of queries."""
        return len(self.relation)

    def apply_dropout(self, x: Tensor, rate: float) -> Tensor:
        """Sets each element of `x` to zero with probability `rate`, and rescales the others.

        Batches run concurrently in threads, so the global generator would not give reproducible masks.
        """
        if self.generator is None or rate == 0:
            return x
        noise = torch.rand(x.shape, generator=self.generator, dtype=x.dtype, device=x.device)
        return x * noise.ge_(rate).div_(1 - rate)


def build_query_batch(
    context: GraphContext,
    queries: SampledQueries,
    candidate_ids: Tensor,
    *,
    num_layers: int,
    features: Sequence[CandidateFeature],
    generator: torch.Generator | None = None,
) -> QueryBatch:
    """Builds the input of a model, on the context's device.

    Args:
        context: The message-passing graph.
        queries: The queries with their subgraphs.
        candidate_ids: Sorted, unique global ids that include all subgraph nodes, shape [num_candidates].
        num_layers: The number of message-passing layers of the model.
        features: The candidate features of the model.
        generator: The source of dropout masks. None disables dropout.
    """
    layout, candidate_index = _build_layout(context, queries.subgraphs, candidate_ids, num_layers)
    source_inside = context.device_tensors.in_largest_component.index_select(0, queries.entity_tensor)
    feature_values = {
        feature.name: feature.compute_values(context, queries, candidate_ids) for feature in features
    }
    return QueryBatch(
        relation=queries.relation_tensor,
        layout=layout,
        candidate_index=candidate_index,
        source_outside_component=1 - source_inside,
        feature_values=feature_values,
        generator=generator,
    )


def repeat_query_on_subgraphs(
    batch: QueryBatch, context: GraphContext, subgraphs: SubgraphBatch, candidate_ids: Tensor
) -> QueryBatch:
    """Repeats the only query of `batch` once for each of `subgraphs`, without recomputing its features.

    Args:
        batch: A batch with one query.
        context, candidate_ids: Those from which `batch` was built.
        subgraphs: Subgraphs around the query's source entity, whose nodes are among the candidates.
    """
    num_copies = len(subgraphs)
    layout, candidate_index = _build_layout(context, subgraphs, candidate_ids, len(batch.layout.layers))
    feature_values = {
        name: values.expand(num_copies, -1, -1) for name, values in batch.feature_values.items()
    }
    return replace(
        batch,
        relation=batch.relation.expand(num_copies),
        layout=layout,
        candidate_index=candidate_index,
        source_outside_component=batch.source_outside_component.expand(num_copies),
        feature_values=feature_values,
    )


def _build_layout(
    context: GraphContext, subgraphs: SubgraphBatch, candidate_ids: Tensor, num_layers: int
) -> tuple[HopLayout, Tensor]:
    """Returns the `layout` and the `candidate_index` of a `QueryBatch`."""
    layout = build_hop_layout(subgraphs, context.device_tensors.edge_type, context.num_relations, num_layers)
    column_index = build_column_index(candidate_ids, context.num_entities)  # [num_entities]
    return layout, column_index.index_select(0, layout.n_id)
