"""Teacher forcing: the log-probabilities and the cross-entropy of a network along given target paths."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.runtime.device import to_device
from oneshot.selfhier.next_hops import NextHops
from oneshot.selfhier.path_transformer import Dropout, EntityTokens, PathTransformer, skip_dropout
from oneshot.selfhier.path_vocabulary import PathVocabulary

TYPICAL_PATH_TOKENS = 4  # Losses are divided by it, which gives them about the size of the GNN's loss.


@dataclass(frozen=True)
class TargetPaths:
    """P target paths for each of B queries.

    Attributes:
        relations: Relation ids, counting inverses, with -1 after the last hop, shape [B, P, MAX_HOPS].
        entities: Local ids of the root and of the target of each hop, with the root's id after the last hop,
            shape [B, P, MAX_HOPS + 1].
        weight: The number of answers that each of a query's paths represents, shape [B].
    """

    relations: np.ndarray
    entities: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True)
class DecoderOutput:
    """The result of one network on a `TeacherForcingBatch`.

    Attributes:
        relation_log_probs: At the relation positions, shape [B, P * MAX_HOPS, num_relation_tokens].
        entity_log_probs: At the entity positions, shape [B, P * MAX_HOPS, num_entity_tokens].
        loss: The weighted sum of the cross-entropies at all positions, a scalar.
    """

    relation_log_probs: Tensor
    entity_log_probs: Tensor
    loss: Tensor


class TeacherForcingBatch:
    """A batch of target paths, with the inputs and loss weights that all four networks share.

    Args:
        vocabulary: The vocabulary of the B queries.
        targets: The target paths.
        rng: Random generator for the entity corruption.
        entity_corruption_rate: The probability that an intermediate entity is replaced by a random one in
            the input, and left out of the loss. The root and the answer are never replaced.
        label_smoothing: The fraction of each target that is spread over all tokens of its type.
        dropout: The dropout of the networks.

    Attributes:
        input_entities: Local id of the entity that each hop starts from, shape [B, P, MAX_HOPS].
        relation_weight: Loss weight of each relation position, shape [B, P * MAX_HOPS].
        entity_weight: Loss weight of each entity position, shape [B, P * MAX_HOPS].
    """

    def __init__(
        self,
        vocabulary: PathVocabulary,
        targets: TargetPaths,
        rng: np.random.Generator,
        *,
        entity_corruption_rate: float = 0.0,
        label_smoothing: float = 0.0,
        dropout: Dropout = skip_dropout,
    ) -> None:
        self.vocabulary = vocabulary
        self.targets = targets
        self.label_smoothing = label_smoothing
        self.dropout = dropout

        has_hop = targets.relations >= 0  # [B, P, MAX_HOPS]
        is_intermediate = has_hop[..., 1:]  # A hop's target is intermediate if another hop follows.
        is_corrupted = np.zeros(has_hop.shape, bool)
        is_corrupted[..., :-1] = is_intermediate & (
            rng.random(is_intermediate.shape) < entity_corruption_rate
        )
        vocabulary_sizes = (vocabulary.n_id >= 0).sum(axis=1)
        random_entities = rng.integers(vocabulary_sizes[:, None, None], size=has_hop.shape)
        hop_targets = np.where(is_corrupted, random_entities, targets.entities[..., 1:])
        self.input_entities = targets.entities[..., :-1].copy()
        self.input_entities[..., 1:] = hop_targets[..., :-1]

        # A relation or the end token is predicted at the root, and after every hop but the last possible one.
        has_relation_target = np.insert(has_hop[..., :-1], 0, True, axis=2)
        path_weight = targets.weight[:, None, None]
        self.relation_weight = self.flatten_positions(path_weight * has_relation_target)
        self.entity_weight = self.flatten_positions(path_weight * (has_hop & ~is_corrupted))

        batch_size = len(has_hop)
        previous_entities = self.input_entities[..., [0, *range(MAX_HOPS - 1)]]
        num_hops = np.indices(has_hop.shape)[2]
        next_hops = NextHops(
            vocabulary,
            self.input_entities.reshape(batch_size, -1),
            previous_entities.reshape(batch_size, -1),
            num_hops.reshape(batch_size, -1),
        )
        self._relation_edge_features = next_hops.compute_relation_features()
        self._entity_edge_features = next_hops.compute_entity_features(targets.relations)

    def flatten_positions(self, array: np.ndarray) -> Tensor:
        """Converts an array [B, P, MAX_HOPS] to a tensor [B, P * MAX_HOPS] on the vocabulary's device."""
        return to_device(array.reshape(len(array), -1), self.vocabulary.device)

    def run_network(
        self,
        network: PathTransformer,
        tokens: EntityTokens,
        relation_tokens: np.ndarray,
        cluster_ids: Tensor | None = None,
    ) -> DecoderOutput:
        """Runs one network along the target paths.

        Args:
            network: The network.
            tokens: Its entity tokens, or its cluster tokens.
            relation_tokens: Its token for the relation of each hop, with -1 after the last hop, shape
                [B, P, MAX_HOPS].
            cluster_ids: The cluster of each entity of the vocabulary, shape [B, V]. If given, the network
                reads and predicts clusters instead of entities, and gets no edge features.
        """
        input_ids = self.flatten_positions(self.input_entities)
        target_entities = self.flatten_positions(self.targets.entities[..., 1:])
        if cluster_ids is not None:
            input_ids = cluster_ids.gather(1, input_ids)
            target_entities = cluster_ids.gather(1, target_entities)
        relation_tokens = np.where(relation_tokens < 0, network.end_token, relation_tokens)
        target_relations = self.flatten_positions(relation_tokens)
        query_relation = to_device(self.vocabulary.query_relation, self.vocabulary.device)

        # Interleave the tokens of each path as root, relation, entity, relation, entity, relation.
        entity_inputs = network.embed_entities(tokens, input_ids)
        relation_inputs = network.relation_embedding(target_relations)
        x = torch.stack([entity_inputs, relation_inputs], dim=2)  # [B, P * MAX_HOPS, 2, channels]
        paths = x.view(len(x), -1, 2 * MAX_HOPS, x.shape[3])  # [B, P, 2 * MAX_HOPS, channels]
        states, _ = network(paths, query_relation, None, self.dropout)
        states_before_relation, states_before_entity = states.view(x.shape).unbind(2)

        relation_edge_features = self._relation_edge_features if cluster_ids is None else None
        entity_edge_features = self._entity_edge_features if cluster_ids is None else None
        constrain_token_type = self.vocabulary.constrain_token_type
        relation_log_probs = network.compute_relation_log_probs(
            states_before_relation, tokens, query_relation, relation_edge_features, constrain_token_type
        )
        entity_log_probs = network.compute_entity_log_probs(
            states_before_entity, tokens, entity_edge_features, constrain_token_type
        )

        relation_mask = torch.ones_like(relation_log_probs[:, 0])
        entity_mask = (tokens.padding_logit == 0).float()
        relation_losses = self._compute_cross_entropy(relation_log_probs, target_relations, relation_mask)
        entity_losses = self._compute_cross_entropy(entity_log_probs, target_entities, entity_mask)
        weighted_losses = relation_losses * self.relation_weight + entity_losses * self.entity_weight
        return DecoderOutput(
            relation_log_probs, entity_log_probs, weighted_losses.sum() / TYPICAL_PATH_TOKENS
        )

    def _compute_cross_entropy(self, log_probs: Tensor, target: Tensor, token_mask: Tensor) -> Tensor:
        """Returns the loss at each position, smoothed over the tokens where `token_mask` [B, tokens] is 1."""
        losses = -log_probs.gather(2, target[..., None])
        if self.label_smoothing:
            uniform = token_mask / token_mask.sum(dim=1, keepdim=True)
            losses = losses.lerp(-(log_probs @ uniform[..., None]), self.label_smoothing)
        return losses[..., 0]
