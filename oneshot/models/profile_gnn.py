"""The default model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneshot.features import CandidateFeature, GraphContext, QueryBatch, scale_log_probability
from oneshot.models.predictor import Predictor, reset_submodules
from oneshot.models.relational_conv import GatedRelationalConv
from oneshot.ops.embedding_bag import CSRMatrix, embedding_bag
from oneshot.ops.norm_residual import norm_residual

# Embedding rows receive a gradient in few steps, and their entries are larger than those of a linear layer.
EMBEDDING_LR_MULTIPLIER = 8.0
# An entity's embedding sums several rows of the profile table, so each row starts below unit scale.
PROFILE_INIT_STD = 0.5
# The cold-start flag is one input of the query MLP among 2 * hidden_channels others, so it is amplified.
COLD_START_FLAG_SCALE = 3.0
# The number of [num_nodes, hidden_channels] tensors that one layer stores for the backward pass.
ACTIVATIONS_PER_LAYER = 4


@dataclass(frozen=True)
class GNNOutput:
    """The scores of a `ProfileGNN`, with the representations from which they were computed.

    Attributes:
        scores: Shape [num_queries, num_candidates].
        node_states: The final state of each node of `batch.layout`, shape [num_nodes, hidden_channels].
        candidate_embeddings: The embedded profiles, shape [num_candidates, hidden_channels].
    """

    scores: Tensor
    node_states: Tensor
    candidate_embeddings: Tensor


@dataclass(frozen=True)
class QueryEncoding:
    """The vectors through which a query conditions a `ProfileGNN`. The letters refer to its formula.

    Attributes:
        source_state: h_u, the initial state of the source node, shape [num_queries, hidden_channels].
        target_embedding: a, whose dot product with a candidate's embedding is a term of the prior, shape
            [num_queries, hidden_channels].
        readout_bias: b, the bias of the readout's hidden layer, shape [num_queries, hidden_channels].
        feature_weights: w, the weight of each feature channel in the prior score, shape
            [num_queries, 1, num_feature_channels].
    """

    source_state: Tensor
    target_embedding: Tensor
    readout_bias: Tensor
    feature_weights: Tensor


class ProfileGNN(Predictor):
    """A residual GNN on each query's subgraph, added to a linear prior that scores every entity.

    An entity's *profile* is the vector of log(1 + count) over the relations and inverse relations that it
    answers. With p_t the embedded profile of candidate t and f(u, q, t) its features, the score of t as an
    answer to (u, q, ?) is

        score(t) = w . f(u, q, t) + a . p_t + readout(relu(W h_t + b)),

    where an MLP computes w, a and b from q and p_u, and h_t is the state of t after message passing from u.
    The last term is omitted for candidates that no message reaches. No parameter belongs to an entity, so
    the model can score graphs with new entities, unless one of its features has entity parameters.

    Args:
        num_relations: The number of relations, not counting inverses.
        features: The candidate features f; see `oneshot.features.build_default_features`.
        hidden_channels: The size of node states and embeddings.
        attention_channels: The size of the hidden layer of each message gate.
        num_layers: The number of hops that messages travel.
        dropout: The dropout rate on the final node states.
        message, aggregation: See `GatedRelationalConv`.

    Example:
        >>> from oneshot.features import build_default_features
        >>> context = GraphContext(np.array([[0, 0, 1], [1, 0, 2]]), 3, 1, max_nodes=2)
        >>> model = ProfileGNN(
        ...     1, features=build_default_features(), hidden_channels=32, attention_channels=8, num_layers=2
        ... )
        >>> queries = context.sample_subgraphs(entity=np.array([0]), relation=np.array([0]))
        >>> batch = model.build_batch(context, queries, context.entity_ids)
        >>> model(batch, model.embed_candidates(context, context.entity_ids)).shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        num_relations: int,
        *,
        features: Sequence[CandidateFeature],
        hidden_channels: int,
        attention_channels: int,
        num_layers: int,
        dropout: float = 0.0,
        message: str = "gated",
        aggregation: str = "sum",
    ) -> None:
        super().__init__(
            num_layers=num_layers,
            features=features,
            floats_per_node=ACTIVATIONS_PER_LAYER * hidden_channels + attention_channels,
        )
        self.hidden_channels = hidden_channels
        self.dropout = dropout
        # Stacked features are concatenated into one tensor, and separate ones are too large for that copy.
        # In all weights, the channels of the stacked features precede those of the separate features.
        self._stacked_features = [feature for feature in features if feature.is_stacked]
        self._separate_features = [feature for feature in features if not feature.is_stacked]
        num_feature_channels = sum(feature.num_channels for feature in features)
        num_query_relations = 2 * num_relations

        # Candidate embeddings. The modules are constructed in the order of `reset_parameters`.
        profile_table = torch.randn(num_query_relations, hidden_channels) * PROFILE_INIT_STD
        self.profile_embedding = nn.Embedding.from_pretrained(profile_table, freeze=False)
        self.profile_bias = nn.Parameter(torch.zeros(hidden_channels))
        self.profile_linear = nn.Linear(hidden_channels, hidden_channels)

        # Query encoding.
        self.query_embedding = nn.Embedding(num_query_relations, hidden_channels)
        self.query_mlp = nn.Sequential(
            nn.Linear(2 * hidden_channels + 1, 2 * hidden_channels),
            nn.ReLU(),
            nn.Linear(2 * hidden_channels, 3 * hidden_channels + num_feature_channels),
        )
        weight_table = torch.zeros(num_query_relations, num_feature_channels)
        self.feature_weights = nn.Embedding.from_pretrained(weight_table, freeze=False)

        # Message passing. A node's input features are its candidate features and its PPR score.
        self.profile_projection = nn.Linear(hidden_channels, hidden_channels, bias=False)
        self.feature_projection = nn.Linear(num_feature_channels + 1, hidden_channels, bias=False)
        layers = [
            GatedRelationalConv(num_relations, hidden_channels, attention_channels, message, aggregation)
            for _ in range(num_layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.has_fused_layers = all(layer.is_fused for layer in layers)
        # The LayerNorm scale and shift of the profiles (row 0) and of each layer (the other rows).
        self.norm_parameters = nn.Parameter(torch.empty(1 + num_layers, 2, hidden_channels))
        self._reset_norm_parameters()

        # Readout.
        self.state_projection = nn.Linear(hidden_channels, hidden_channels, bias=False)
        self.readout = nn.Linear(hidden_channels, 1)

    def reset_parameters(self) -> None:
        """Reinitializes all parameters. For a given seed, the result equals that of the constructor."""
        nn.init.normal_(self.profile_embedding.weight, std=PROFILE_INIT_STD)
        nn.init.zeros_(self.profile_bias)
        self.profile_linear.reset_parameters()
        self.query_embedding.reset_parameters()
        reset_submodules(self.query_mlp)
        nn.init.zeros_(self.feature_weights.weight)
        self.profile_projection.reset_parameters()
        self.feature_projection.reset_parameters()
        reset_submodules(self.layers)
        self._reset_norm_parameters()
        self.state_projection.reset_parameters()
        self.readout.reset_parameters()

    def _reset_norm_parameters(self) -> None:
        nn.init.ones_(self.norm_parameters[:, 0])
        nn.init.zeros_(self.norm_parameters[:, 1])

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Returns two groups: the dense parameters, and the embedding tables with a higher learning rate."""
        tables = [module.weight for module in self.modules() if isinstance(module, nn.Embedding)]
        table_ids = {id(table) for table in tables}
        dense_parameters = [parameter for parameter in self.parameters() if id(parameter) not in table_ids]
        return [
            {"params": dense_parameters, "lr_multiplier": 1.0},
            {"params": tables, "lr_multiplier": EMBEDDING_LR_MULTIPLIER},
        ]

    def embed_candidates(self, context: GraphContext, candidate_ids: Tensor) -> Tensor:
        """Embeds the profile of each candidate, shape [num_candidates, hidden_channels]."""
        profiles = context.get_index(_build_profiles)  # Sparse, [num_entities, 2 * num_relations]
        x = embedding_bag(profiles, candidate_ids, self.profile_embedding.weight).add_(self.profile_bias)
        # Without residual rows, the fused operator computes relu(LayerNorm(x)).
        no_rows = x.new_empty(0, self.hidden_channels)
        x = norm_residual(x, no_rows, no_rows, self.norm_parameters[0])
        return x + self.profile_linear(x).relu_()

    def forward(self, batch: QueryBatch, candidate_embeddings: Tensor) -> Tensor:
        """Scores each candidate for each query, shape [num_queries, num_candidates]."""
        return self.encode_batch(batch, candidate_embeddings).scores

    def encode_batch(self, batch: QueryBatch, candidate_embeddings: Tensor) -> GNNOutput:
        """Runs the forward pass, and returns the node states as well as the scores.

        Args:
            batch: The result of `build_batch`.
            candidate_embeddings: The result of `embed_candidates`, shape [num_candidates, hidden_channels].
        """
        num_candidates = len(candidate_embeddings)
        # [num_nodes, hidden_channels]. The first num_queries nodes are the source entities.
        node_embeddings = candidate_embeddings.index_select(0, batch.candidate_index)
        query = self._encode_queries(batch, node_embeddings[: batch.num_queries])

        # The prior scores all candidates, including those outside the subgraph.
        stacked_values = self._stack_features(batch, num_candidates)
        prior_scores = self._compute_prior_scores(batch, query, stacked_values, candidate_embeddings)

        # Message passing scores the subgraph nodes. `score_index` locates each in the flattened scores.
        score_index = batch.layout.batch * num_candidates + batch.candidate_index  # [num_nodes]
        node_features = self._gather_node_features(batch, stacked_values, score_index)
        initial_states = self._compute_initial_states(node_embeddings, node_features)
        node_states = self._propagate_messages(batch, query.source_state, initial_states)
        node_scores = self._compute_node_scores(batch, query.readout_bias, node_states)

        scores = prior_scores.flatten().scatter_add(0, score_index, node_scores).view_as(prior_scores)
        return GNNOutput(scores, node_states, candidate_embeddings)

    def _encode_queries(self, batch: QueryBatch, source_embeddings: Tensor) -> QueryEncoding:
        """Encodes each query from its relation and its source entity's profile."""
        relation_embedding = self.query_embedding(batch.relation)  # [num_queries, hidden_channels]
        cold_start_flag = COLD_START_FLAG_SCALE * batch.source_outside_component[:, None]  # [num_queries, 1]
        mlp_input = torch.cat([relation_embedding, source_embeddings, cold_start_flag], dim=1)
        mlp_output = self.query_mlp(mlp_input)  # [num_queries, 3 * hidden_channels + num_feature_channels]
        boundaries = [self.hidden_channels, 2 * self.hidden_channels, 3 * self.hidden_channels]
        state_offset, target_embedding, readout_bias, weight_offset = mlp_output.tensor_split(boundaries, 1)
        feature_weights = self.feature_weights(batch.relation) + weight_offset
        return QueryEncoding(
            source_state=relation_embedding + state_offset,
            target_embedding=target_embedding,
            readout_bias=readout_bias,
            feature_weights=feature_weights[:, None],
        )

    def _stack_features(self, batch: QueryBatch, num_candidates: int) -> Tensor:
        """Concatenates the stacked features, shape [num_queries, num_stacked_channels, num_candidates]."""
        channels = []
        for feature in self._stacked_features:
            values = feature.normalize_values(batch.feature_values[feature.name])
            channels.append(values.expand(batch.num_queries, num_candidates, feature.num_channels).mT)
        if not channels:
            return self.profile_bias.new_empty(batch.num_queries, 0, num_candidates)
        return torch.cat(channels, dim=1)

    def _compute_prior_scores(
        self, batch: QueryBatch, query: QueryEncoding, stacked_values: Tensor, candidate_embeddings: Tensor
    ) -> Tensor:
        """Computes w . f(u, q, t) + a . p_t, shape [num_queries, num_candidates]."""
        separate_sizes = [feature.num_channels for feature in self._separate_features]
        stacked_weights, *separate_weights = query.feature_weights.split(
            [stacked_values.shape[1], *separate_sizes], dim=2
        )
        # [num_queries, 1, channels] @ [num_queries, channels, num_candidates]
        scores = (stacked_weights @ stacked_values)[:, 0]
        scores = scores.addmm(query.target_embedding, candidate_embeddings.T)
        for feature in self.features:
            if feature.is_base_score:
                scores = scores + batch.feature_values[feature.name][..., 0]
        for feature, weights in zip(self._separate_features, separate_weights, strict=True):
            # Normalization is linear here, so scaling the weights avoids a copy of the values.
            values = batch.feature_values[feature.name]
            scores = scores + (feature.normalize_values(weights) @ values.mT)[:, 0]
        return scores

    def _gather_node_features(self, batch: QueryBatch, stacked_values: Tensor, score_index: Tensor) -> Tensor:
        """Gathers the input features of each node, shape [num_nodes, num_feature_channels + 1].

        The order of the channels is: the stacked features, the PPR score, the separate features.
        """
        num_queries, _, num_candidates = stacked_values.shape
        node_features = [
            stacked_values[batch.layout.batch, :, batch.candidate_index],
            scale_log_probability(batch.layout.ppr.log())[:, None],
        ]
        for feature in self._separate_features:
            values = batch.feature_values[feature.name].expand(num_queries, num_candidates, -1)
            node_values = values.flatten(end_dim=1).index_select(0, score_index)
            node_features.append(feature.normalize_values(node_values))
        return torch.cat(node_features, dim=1)

    def _compute_initial_states(self, node_embeddings: Tensor, node_features: Tensor) -> Tensor:
        """Computes each node's state when a message first reaches it, shape [num_nodes, hidden_channels]."""
        # The gradient of this weight is faster to compute in the transposed memory layout.
        feature_weight = self.feature_projection.weight.T.contiguous()
        return self.profile_projection(node_embeddings).addmm_(node_features, feature_weight)

    def _propagate_messages(self, batch: QueryBatch, source_state: Tensor, initial_states: Tensor) -> Tensor:
        """Runs all layers and returns the final node states, shape [num_nodes, hidden_channels].

        Nodes are sorted by their distance from the source, and only nodes that messages have reached have a
        state. Each layer therefore appends the rows of one more hop to `node_states`.
        """
        layer_edges = batch.layout.layers
        hop_boundaries = [0, batch.num_queries, *(edges.num_targets for edges in layer_edges)]
        # Hop 0 holds the source nodes, which start from `source_state` instead.
        states_by_hop = initial_states.split(np.diff(hop_boundaries).tolist())[1:]

        node_states = source_state  # [num_queries, hidden_channels]
        for layer, edges, new_states, norm_parameters in zip(
            self.layers, layer_edges, states_by_hop, self.norm_parameters[1:], strict=True
        ):
            update = layer(node_states, batch.relation, edges)  # [edges.num_targets, hidden_channels]
            # Computes cat([node_states, new_states]) + relu(LayerNorm(update)).
            node_states = norm_residual(update, node_states, new_states, norm_parameters)
        return node_states

    def _compute_node_scores(self, batch: QueryBatch, readout_bias: Tensor, node_states: Tensor) -> Tensor:
        """Computes readout(relu(W h_t + b)) for each node, shape [num_nodes]."""
        hidden = readout_bias.index_select(0, batch.layout.batch)  # [num_nodes, hidden_channels]
        hidden.addmm_(batch.apply_dropout(node_states, self.dropout), self.state_projection.weight.T)
        return self.readout(hidden.relu_())[:, 0]


def _build_profiles(context: GraphContext) -> CSRMatrix:
    """Computes log(1 + answer_counts) on the device, shape [num_entities, 2 * num_relations]."""
    answer_counts = context.device_tensors.answer_counts
    return answer_counts._replace(data=answer_counts.data.log1p())
