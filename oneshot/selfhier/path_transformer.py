"""The causal Transformer that generates a path: relation, entity, relation and so on.

Shapes in this package use B for the number of queries, P for the number of paths (or path positions) of each
query, and V for the size of each query's entity vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from oneshot.ops.simple_paths import MAX_HOPS

NUM_HEADS = 4
MASKED_LOGIT = -1e9  # Finite, so that a row of masked tokens gives no NaN.
EMBEDDING_INIT_STD = 0.5
TIED_LOGIT_DIVISOR = 2  # Keeps the initial logits of the tied output layer small.
# A feature can be worth several nats, which unscaled weights would need many optimizer steps to reach.
FEATURE_WEIGHT_SCALE = 4.0

# The features of a relation token that follows an edge: a constant 1, the log of the number of such edges,
# and their reachable mass.
NUM_RELATION_EDGE_FEATURES = 3
# Initial feature weights, with which an untrained network follows edges in proportion to reachable mass.
INITIAL_RELATION_EDGE_WEIGHT = 0.5
INITIAL_ENTITY_EDGE_WEIGHT = 1.5
INITIAL_REACHABLE_MASS_WEIGHT = 0.7

KeyValueCache = list[Tensor]
"""For each layer, the keys and values of the tokens so far, shape [B * P, num_tokens, 2 * channels]."""

Dropout = Callable[[Tensor], Tensor]
"""Applies dropout. The caller supplies it, because each thread draws from its own random generator."""


def skip_dropout(x: Tensor) -> Tensor:
    """The `Dropout` for inference, which returns `x` unchanged."""
    return x


@dataclass(frozen=True)
class EntityTokens:
    """The V entities, or clusters, that each of B queries may generate.

    Attributes:
        vectors: The input of the token embedding, shape [B, V, entity_channels], or [V, entity_channels] if
            all queries share their tokens.
        features: Scalar features that also enter the logits directly, shape [B, V, num_entity_features]. The
            first feature is the constant 1.
        padding_logit: `MASKED_LOGIT` for padding and zero for real tokens, shape [B, V].
    """

    vectors: Tensor
    features: Tensor
    padding_logit: Tensor

    @property
    def is_shared(self) -> bool:
        """Whether all queries have the same `vectors`."""
        return self.vectors.ndim == 2


@dataclass(frozen=True)
class EdgeLogitFeatures:
    """Sparse features of the next tokens that would follow an edge of the graph.

    Attributes:
        path_index: The path that each token would extend, as a flat index into [B, P], shape [n].
        token: The relation id (2 * num_relations for the end token) or the local entity id, shape [n].
        features: The features whose weighted sum is added to the token's logit, shape [n, num_features].
    """

    path_index: Tensor
    token: Tensor
    features: Tensor


class TransformerBlock(nn.Module):
    """A post-norm Transformer layer with causal attention. Unlike PyTorch's, it caches keys and values.

    Args:
        channels: The width of the token states, a multiple of `NUM_HEADS`.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.qkv_projection = nn.Linear(channels, 3 * channels)
        self.attention_output = nn.Linear(channels, channels)
        self.feed_forward = nn.Sequential(
            nn.Linear(channels, 2 * channels), nn.ReLU(inplace=True), nn.Linear(2 * channels, channels)
        )
        self.attention_norm = nn.LayerNorm(channels)
        self.feed_forward_norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, past_keys_values: Tensor | None, dropout: Dropout) -> tuple[Tensor, Tensor]:
        """Applies the layer to whole paths, or to the one token that follows the cached ones.

        Args:
            x: Token states, shape [num_paths, num_tokens, channels]. With a cache, `num_tokens` must be 1.
            past_keys_values: This layer's entry of the `KeyValueCache`, or None for whole paths.
            dropout: Applied to the output of each sublayer.

        Returns:
            The new states, of the shape of `x`, and the keys and values of all tokens so far.
        """
        channels = x.shape[2]
        query, keys_values = self.qkv_projection(x).tensor_split([channels], dim=2)
        if past_keys_values is not None:
            keys_values = torch.cat([past_keys_values, keys_values], dim=1)
        key, value = keys_values.chunk(2, dim=2)
        attended = scaled_dot_product_attention(
            _split_heads(query), _split_heads(key), _split_heads(value), is_causal=past_keys_values is None
        )
        attended = attended.transpose(1, 2).flatten(2)  # [num_paths, num_tokens, channels]
        x = self.attention_norm(x + dropout(self.attention_output(attended)))
        x = self.feed_forward_norm(x + dropout(self.feed_forward(x)))
        return x, keys_values


class PathTransformer(nn.Module):
    """Predicts the next token of a path from the source entity and the tokens so far.

    The embedding of the query relation is added to every token. A token's logit is the sum of a dot product
    with its own input embedding (tied weights) and of its scalar features, whose weights are predicted from
    the current state.

    Args:
        num_relations: The number of relations, not counting inverses.
        num_sub_relations: The number of tokens for each relation: its sub-relations, or 1.
        entity_channels: The width of `EntityTokens.vectors`.
        num_entity_features: The width of `EntityTokens.features`.
        channels: The width of the Transformer.
        num_layers: The number of Transformer layers.

    Attributes:
        end_token: The last relation token, which ends a path.
    """

    def __init__(
        self,
        num_relations: int,
        *,
        num_sub_relations: int,
        entity_channels: int,
        num_entity_features: int,
        channels: int,
        num_layers: int,
    ) -> None:
        super().__init__()
        self.num_sub_relations = num_sub_relations
        self.num_entity_features = num_entity_features
        self.end_token = 2 * num_relations * num_sub_relations
        self.query_embedding = _build_embedding(2 * num_relations, channels)
        self.relation_embedding = _build_embedding(self.end_token + 1, channels)
        self.position_embedding = _build_embedding(2 * MAX_HOPS, channels)
        self.entity_projection = nn.Linear(entity_channels, channels, bias=False)
        self.feature_projection = nn.Linear(num_entity_features, channels, bias=False)
        self.blocks = nn.ModuleList(TransformerBlock(channels) for _ in range(num_layers))
        self.output_projection = nn.Linear(channels, channels)
        # Outputs: the weights of the edge features, and a bias for the query's own relation.
        self.relation_feature_head = nn.Linear(channels, NUM_RELATION_EDGE_FEATURES + 1)
        # Outputs: the weights of the token features for all entities, their weights for the entities that
        # follow an edge, and the weight of that edge's reachable mass.
        self.entity_feature_head = nn.Linear(channels, 2 * num_entity_features + 1)
        self._reset_feature_heads()

    def reset_parameters(self) -> None:
        """Draws new initial values for all parameters."""
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=EMBEDDING_INIT_STD)
            elif isinstance(module, nn.Linear | nn.LayerNorm):
                module.reset_parameters()
        self._reset_feature_heads()

    @torch.no_grad()
    def _reset_feature_heads(self) -> None:
        """Makes the feature weights independent of the state, and such that the network follows edges."""
        for head in (self.relation_feature_head, self.entity_feature_head):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        self.relation_feature_head.bias[0] = INITIAL_RELATION_EDGE_WEIGHT
        self.relation_feature_head.bias[NUM_RELATION_EDGE_FEATURES - 1] = INITIAL_REACHABLE_MASS_WEIGHT
        self.entity_feature_head.bias[self.num_entity_features] = INITIAL_ENTITY_EDGE_WEIGHT
        self.entity_feature_head.bias[-1] = INITIAL_REACHABLE_MASS_WEIGHT

    def embed_entities(self, tokens: EntityTokens, local_ids: Tensor) -> Tensor:
        """Returns the input embeddings [B, P, channels] of the entity tokens with `local_ids` [B, P]."""
        query_index = torch.arange(len(local_ids), device=local_ids.device)[:, None]
        vectors = tokens.vectors[local_ids] if tokens.is_shared else tokens.vectors[query_index, local_ids]
        features = tokens.features[query_index, local_ids]
        return self.entity_projection(vectors) + self.feature_projection(features)

    def forward(
        self, x: Tensor, query_relation: Tensor, cache: KeyValueCache | None, dropout: Dropout = skip_dropout
    ) -> tuple[Tensor, KeyValueCache]:
        """Computes the states of whole paths, or of the one token that follows those in `cache`.

        Args:
            x: Token embeddings, shape [B, P, num_tokens, channels].
            query_relation: Relation id of each query, counting inverses, shape [B].
            cache: The cache of the earlier tokens. None or an empty list means that there are none.
            dropout: Applied to the output of each sublayer.

        Returns:
            The states, of the shape of `x`, and the cache that includes the new tokens.
        """
        input_shape = x.shape
        num_cached_tokens = cache[0].shape[1] if cache else 0
        query_embedding = self.query_embedding(query_relation)[:, None, None]
        positions = self.position_embedding.weight[num_cached_tokens : num_cached_tokens + input_shape[2]]
        x = x + (query_embedding + positions)
        x = x.flatten(end_dim=1)  # [B * P, num_tokens, channels]
        new_cache = []
        for layer_index, block in enumerate(self.blocks):
            x, keys_values = block(x, cache[layer_index] if cache else None, dropout)
            new_cache.append(keys_values)
        return x.view(input_shape), new_cache

    def compute_relation_log_probs(
        self,
        states: Tensor,
        tokens: EntityTokens,
        query_relation: Tensor,
        edge_features: EdgeLogitFeatures | None,
        constrain_token_type: bool,
    ) -> Tensor:
        """Computes the distribution of the next token at positions where a relation or the end is due.

        Args:
            states: The state of the last token of each path, shape [B, P, channels].
            tokens: The entity tokens of each query.
            query_relation: Relation id of each query, counting inverses, shape [B].
            edge_features: The features of the relations that follow an edge, if any.
            constrain_token_type: If False, entity tokens take part in the softmax too.

        Returns:
            Log-probabilities, shape [B, P, end_token + 1].
        """
        logits = self._compute_relation_logits(states)
        head_output = FEATURE_WEIGHT_SCALE * self.relation_feature_head(states)
        edge_weights, query_relation_bias = head_output.split([NUM_RELATION_EDGE_FEATURES, 1], dim=2)

        sub_relation_offsets = torch.arange(self.num_sub_relations, device=states.device)
        query_tokens = query_relation[:, None, None] * self.num_sub_relations + sub_relation_offsets
        query_tokens = query_tokens.expand(-1, states.shape[1], -1)  # [B, P, num_sub_relations]
        logits = logits.scatter_add_(2, query_tokens, query_relation_bias.expand_as(query_tokens))
        if edge_features is not None:
            edge_tokens = edge_features.token[:, None] * self.num_sub_relations + sub_relation_offsets
            logits = _add_edge_bias(logits, edge_weights, edge_features, edge_tokens)

        if constrain_token_type:
            return logits.log_softmax(dim=2)
        entity_logits, _ = self._compute_entity_logits(states, tokens)
        return _normalize_jointly(logits, entity_logits)

    def compute_entity_log_probs(
        self,
        states: Tensor,
        tokens: EntityTokens,
        edge_features: EdgeLogitFeatures | None,
        constrain_token_type: bool,
    ) -> Tensor:
        """Computes the distribution of the next token at positions where an entity is due.

        Args:
            states: The state of the last token of each path, shape [B, P, channels].
            tokens: The entity tokens of each query.
            edge_features: The features of the entities that follow an edge, if any.
            constrain_token_type: If False, relation tokens take part in the softmax too.

        Returns:
            Log-probabilities, shape [B, P, V].
        """
        logits, edge_weights = self._compute_entity_logits(states, tokens)
        if edge_features is not None:
            logits = _add_edge_bias(logits, edge_weights, edge_features, edge_features.token[:, None])
        if constrain_token_type:
            return logits.log_softmax(dim=2)
        return _normalize_jointly(logits, self._compute_relation_logits(states))

    def _predict_embedding(self, states: Tensor) -> Tensor:
        """Returns the vector whose dot product with a token's input embedding enters the token's logit."""
        return gelu(self.output_projection(states)) / TIED_LOGIT_DIVISOR

    def _compute_relation_logits(self, states: Tensor) -> Tensor:
        """Returns the logits [B, P, end_token + 1] without any feature terms."""
        return self._predict_embedding(states) @ self.relation_embedding.weight.T

    def _compute_entity_logits(self, states: Tensor, tokens: EntityTokens) -> tuple[Tensor, Tensor]:
        """Returns the logits [B, P, V] without the edge terms, and the weights of the edge features."""
        head_output = FEATURE_WEIGHT_SCALE * self.entity_feature_head(states)
        token_weights, edge_weights = head_output.tensor_split([self.num_entity_features], dim=2)
        # Projecting the P states back is cheaper than projecting the V token vectors.
        target_vector = self._predict_embedding(states) @ self.entity_projection.weight
        logits = torch.baddbmm(tokens.padding_logit[:, None], token_weights, tokens.features.mT)
        if tokens.is_shared:
            return logits + target_vector @ tokens.vectors.T, edge_weights
        return logits.baddbmm_(target_vector, tokens.vectors.mT), edge_weights


def _build_embedding(num_embeddings: int, channels: int) -> nn.Embedding:
    """Builds a trainable embedding with standard deviation `EMBEDDING_INIT_STD`."""
    weight = torch.randn(num_embeddings, channels) * EMBEDDING_INIT_STD
    return nn.Embedding.from_pretrained(weight, freeze=False)


def _split_heads(x: Tensor) -> Tensor:
    """Reshapes [num_paths, num_tokens, channels] to [num_paths, NUM_HEADS, num_tokens, head_channels]."""
    return x.unflatten(2, (NUM_HEADS, -1)).transpose(1, 2)


def _add_edge_bias(
    logits: Tensor, feature_weights: Tensor, edge_features: EdgeLogitFeatures, token_ids: Tensor
) -> Tensor:
    """Adds the weighted sum of each row of features to the logits of its `token_ids` [n, k], in place."""
    _, num_paths, num_tokens = logits.shape
    path_weights = feature_weights.flatten(end_dim=1).index_select(0, edge_features.path_index)
    logit_bias = (path_weights * edge_features.features).sum(dim=1, keepdim=True)  # [n, 1]
    # The end token has no sub-relations, so all but the first of its ids are out of range.
    logit_bias = logit_bias * (token_ids < num_tokens)  # [n, k]
    token_ids = token_ids.clamp(max=num_tokens - 1)
    query_index = edge_features.path_index[:, None] // num_paths
    path_index = edge_features.path_index[:, None] % num_paths
    return logits.index_put_((query_index, path_index, token_ids), logit_bias, accumulate=True)


def _normalize_jointly(logits: Tensor, invalid_token_logits: Tensor) -> Tensor:
    """Returns the log-probabilities of `logits` under a softmax that also covers the other token type."""
    log_normalizer = torch.logaddexp(logits.logsumexp(dim=2), invalid_token_logits.logsumexp(dim=2))
    return logits - log_normalizer[..., None]
