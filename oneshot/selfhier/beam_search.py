"""Beam search over paths, self-consistency, and the aggregation of several decoding strategies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.runtime.device import to_device
from oneshot.selfhier.model import SelfHier
from oneshot.selfhier.next_hops import NextHops
from oneshot.selfhier.path_transformer import MASKED_LOGIT, KeyValueCache, PathTransformer
from oneshot.selfhier.path_vocabulary import PathVocabulary

# For each strategy, the network that generates the relations and the one that generates the entities.
DECODING_STRATEGIES = {"r": ("R", "R"), "e": ("E", "E"), "alternate": ("R", "E")}

# Subtracted from an entity's score for each strategy that did not reach it. It exceeds the range of the log
# weights, so the number of strategies decides the order before the weights do.
MISSING_STRATEGY_PENALTY = 100.0
MIN_LOG_WEIGHT = -80.0  # A path with a lower score is invalid. Its weight would be near float32 underflow.
MAX_LOG_WEIGHT = 10.0


@dataclass(frozen=True)
class DecodedPaths:
    """The finished paths of one decoding strategy, P for each of B queries.

    Attributes:
        paths: Alternating relation ids and local entity ids, without the root and with -1 after the last
            hop, shape [B, P, 2 * MAX_HOPS].
        answer: Local id of the last entity of each path, shape [B, P].
        score: The log weight of each path, shape [B, P]. Paths at or below `MIN_LOG_WEIGHT` are invalid.
    """

    paths: Tensor
    answer: Tensor
    score: Tensor

    def iter_paths_to(
        self, vocabulary: PathVocabulary, query_index: int, answer_ids: np.ndarray
    ) -> Iterator[tuple[int, float, np.ndarray]]:
        """Iterates over the valid paths of one query that end in one of `answer_ids`, by decreasing score.

        Args:
            vocabulary: The vocabulary that the paths were decoded with.
            query_index: The index of the query in the batch.
            answer_ids: Global entity ids.

        Yields:
            The answer, the score, and the hops as (source, relation, target) rows, all in global ids.
        """
        n_id = vocabulary.n_id[query_index]
        paths = self.paths[query_index].cpu().numpy()
        last_entities = self.answer[query_index].cpu().numpy()
        scores = self.score[query_index].cpu().numpy()
        rows = np.flatnonzero((scores > MIN_LOG_WEIGHT) & np.isin(n_id[last_entities], answer_ids))
        for row in rows[np.argsort(-scores[rows], kind="stable")]:
            path = paths[row, paths[row] >= 0]
            entities = n_id[np.append(vocabulary.root[query_index], path[1::2])]
            hops = np.column_stack([entities[:-1], path[::2], entities[1:]])
            yield int(entities[-1]), float(scores[row]), hops


@dataclass(frozen=True, kw_only=True)
class BeamSearchDecoder:
    """Decodes paths from the networks R and E, and aggregates their weights into entity scores.

    Attributes:
        beam_width: The number of partial paths that each step keeps. The last step keeps twice as many.
        strategy: A key of `DECODING_STRATEGIES`, or "all".
        length_norm: Whether a path's log-probability is divided by its number of hops.
        self_consistency: Whether an entity's weight is the sum over its paths. Otherwise it is the maximum.
    """

    beam_width: int
    strategy: str
    length_norm: bool
    self_consistency: bool

    def decode_paths(self, model: SelfHier, vocabulary: PathVocabulary) -> list[DecodedPaths]:
        """Runs one beam search for each selected strategy."""
        strategies = list(DECODING_STRATEGIES) if self.strategy == "all" else [self.strategy]
        return [self.search_paths(model, vocabulary, strategy) for strategy in strategies]

    def aggregate_scores(self, paths_by_strategy: list[DecodedPaths], vocabulary_size: int) -> Tensor:
        """Scores entities first by the number of strategies that reached them, and then by mean weight.

        Args:
            paths_by_strategy: The result of `decode_paths`.
            vocabulary_size: V, the number of entity tokens of each query.

        Returns:
            `log(mean weight) - MISSING_STRATEGY_PENALTY * number of strategies that missed the entity`, or
            -inf if all missed it, shape [B, V].
        """
        first_scores = paths_by_strategy[0].score
        zeros = first_scores.new_zeros(len(first_scores), vocabulary_size)
        reduction = "sum" if self.self_consistency else "amax"
        weights_by_strategy = []
        for decoded in paths_by_strategy:
            path_weights = decoded.score.clamp(min=MIN_LOG_WEIGHT).exp() * (decoded.score > MIN_LOG_WEIGHT)
            weights_by_strategy.append(zeros.scatter_reduce(1, decoded.answer, path_weights, reduction))
        weights = torch.stack(weights_by_strategy)  # [num_strategies, B, V]
        num_missing = (weights == 0).sum(dim=0)
        log_weights = weights.mean(dim=0).log().clamp(max=MAX_LOG_WEIGHT)
        scores = log_weights - MISSING_STRATEGY_PENALTY * num_missing
        return scores.where(num_missing < len(paths_by_strategy), -torch.inf)

    @torch.no_grad()
    def search_paths(self, model: SelfHier, vocabulary: PathVocabulary, strategy: str) -> DecodedPaths:
        """Decodes simple paths of up to `MAX_HOPS` hops by beam search.

        After every hop, each path in the beam is also emitted with the end token. Finished paths do not
        compete for the beam, so none of them is pruned.

        Args:
            model: The model whose networks score the tokens.
            vocabulary: The vocabulary of the B queries.
            strategy: A key of `DECODING_STRATEGIES`.
        """
        relation_network, entity_network = map(model.get_network, DECODING_STRATEGIES[strategy])
        tokens = vocabulary.tokens
        constrain_token_type = vocabulary.constrain_token_type
        query_relation = to_device(vocabulary.query_relation, vocabulary.device)
        root = to_device(vocabulary.root, vocabulary.device)
        beam = _Beam([relation_network, entity_network], query_relation, root)
        finished = []
        for hop in range(MAX_HOPS):
            states = beam.compute_states(lambda network: network.embed_entities(tokens, beam.last_token))
            edge_features = beam.find_next_hops(vocabulary).compute_relation_features()
            log_probs = relation_network.compute_relation_log_probs(
                states[relation_network], tokens, query_relation, edge_features, constrain_token_type
            )
            if hop > 0:  # The last relation token is the end token.
                finished.append(self._finish_paths(beam.paths, beam.score + log_probs[..., -1]))
            beam.extend_paths(log_probs[..., :-1], self.beam_width)

            states = beam.compute_states(lambda network: network.relation_embedding(beam.last_token))
            next_relation = beam.last_token.cpu().numpy()
            edge_features = beam.find_next_hops(vocabulary).compute_entity_features(next_relation)
            log_probs = entity_network.compute_entity_log_probs(
                states[entity_network], tokens, edge_features, constrain_token_type
            )
            if hop > 0:  # Only the first hop may return to the root, which can be its own answer.
                log_probs.scatter_(2, beam.paths[..., ::2], MASKED_LOGIT)
            is_last_hop = hop == MAX_HOPS - 1
            beam.extend_paths(log_probs, 2 * self.beam_width if is_last_hop else self.beam_width)
        finished.append(self._finish_paths(beam.paths, beam.score))
        return DecodedPaths(
            paths=torch.cat([decoded.paths for decoded in finished], dim=1),
            answer=torch.cat([decoded.answer for decoded in finished], dim=1),
            score=torch.cat([decoded.score for decoded in finished], dim=1),
        )

    def _finish_paths(self, paths: Tensor, score: Tensor) -> DecodedPaths:
        """Converts paths of one length, which start with the root, to the padded form of `DecodedPaths`."""
        num_hops = paths.shape[2] // 2
        if num_hops > 1:  # A self-loop on the root is valid only as a whole path.
            score = score.masked_fill(paths[..., 0] == paths[..., 2], MASKED_LOGIT)
        if self.length_norm:
            score = score / num_hops
        padded_paths = torch.nn.functional.pad(paths[..., 1:], (0, 2 * (MAX_HOPS - num_hops)), value=-1)
        return DecodedPaths(padded_paths, paths[..., -1], score)


class _Beam:
    """The partial paths of a beam search, with the key-value cache of each network.

    Attributes:
        paths: The root, followed by alternating relations and local entity ids, shape [B, P, num_tokens].
        score: The log-probability of each path, shape [B, P].
    """

    def __init__(self, networks: list[PathTransformer], query_relation: Tensor, root: Tensor) -> None:
        self.paths = root[:, None, None]
        self.score = torch.zeros(len(root), 1, device=root.device)
        self._query_relation = query_relation
        # A network that is listed twice gets one entry, and so runs once for each token.
        self._caches: dict[PathTransformer, KeyValueCache] = {network: [] for network in networks}
        self._parent_index = torch.arange(0)  # For each path, the flat index of the path that it extends.

    @property
    def last_token(self) -> Tensor:
        """The last token of each path, shape [B, P]."""
        return self.paths[..., -1]

    def compute_states(
        self, embed_last_token: Callable[[PathTransformer], Tensor]
    ) -> dict[PathTransformer, Tensor]:
        """Feeds the last token of each path to each network, and returns its states [B, P, channels]."""
        states = {}
        for network, parent_cache in self._caches.items():
            cache = [keys_values.index_select(0, self._parent_index) for keys_values in parent_cache]
            x = embed_last_token(network)[:, :, None]  # [B, P, 1, channels]
            output, self._caches[network] = network(x, self._query_relation, cache)
            states[network] = output[:, :, 0]
        return states

    def extend_paths(self, log_probs: Tensor, beam_width: int) -> None:
        """Keeps the `beam_width` best extensions by one token. Overwrites `log_probs` [B, P, num_tokens]."""
        batch_size, num_paths, num_tokens = log_probs.shape
        extension_scores = log_probs.add_(self.score[..., None]).flatten(1)  # [B, P * num_tokens]
        num_kept = min(beam_width, num_paths * num_tokens)
        self.score, top_index = extension_scores.topk(num_kept, sorted=False)
        query_offset = num_paths * torch.arange(batch_size, device=top_index.device)[:, None]
        self._parent_index = (top_index // num_tokens + query_offset).flatten()
        parent_paths = self.paths.flatten(end_dim=1)[self._parent_index].unflatten(0, top_index.shape)
        self.paths = torch.cat([parent_paths, top_index[..., None] % num_tokens], dim=2)

    def find_next_hops(self, vocabulary: PathVocabulary) -> NextHops:
        """Finds the edges that leave the last entity of each path."""
        entities = self.paths[..., ::2].cpu().numpy()
        num_hops = entities.shape[2] - 1
        previous_entity = entities[..., max(num_hops - 1, 0)]
        return NextHops(vocabulary, entities[..., -1], previous_entity, np.full(entities.shape[:2], num_hops))
