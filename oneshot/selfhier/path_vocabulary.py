"""The entities that the paths of each query may use, and their token representations."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from oneshot.features import FrequencyFeature, GraphContext, QueryBatch, SampledQueries, scale_log_probability
from oneshot.models import GNNOutput
from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.runtime.device import to_device
from oneshot.selfhier.adjacency import AdjacencyBuilder, CSRAdjacency
from oneshot.selfhier.lookahead import compute_reachable_mass, to_probability_feature
from oneshot.selfhier.model import SelfHier
from oneshot.selfhier.path_transformer import MASKED_LOGIT, EntityTokens

POOL_SIZE_FACTOR = 4  # The GNN scores this many frequent answers for each out-of-subgraph candidate it picks.
LOG_COUNT_DIVISOR = 2  # Scales the log of a count to about unit size.


@dataclass(frozen=True, kw_only=True)
class VocabularyOptions:
    """Which entities a query's paths may use.

    Attributes:
        num_outside_candidates: The number of entities that are added to those of the query's subgraph.
        is_full_vocabulary: Use all entities instead, without a constraint on token types, as the paper does.
    """

    num_outside_candidates: int
    is_full_vocabulary: bool


@dataclass(frozen=True, kw_only=True)
class PathVocabulary:
    """V entities for each of B queries. A *local* id is an index into its query's V entities.

    Attributes:
        query_relation: Relation id of each query, counting inverses, shape [B].
        root: Local id of each query's entity, shape [B].
        n_id: Global entity ids, padded with -1, shape [B, V].
        candidate_index: Index of each entity among the candidates that the GNN scored, shape [B, V].
        tokens: The representation of each entity for the networks.
        reachable_mass: The result of `compute_reachable_mass`, shape [MAX_HOPS, 2, B, V]. All ones if the
            tokens come from an entity table, because the networks then do not use the GNN.
        log_normalizer: A GNN score minus this value is the log-probability of being a new answer, shape [B].
        adjacency: The edges among the entities.
        node_offset: A node of `adjacency` is a local id plus its query's offset, shape [B].
        is_full_vocabulary: Whether each query has all entities, so that local ids are global ids.
        end_token: The relation token that ends a path, `2 * num_relations`.
    """

    query_relation: np.ndarray
    root: np.ndarray
    n_id: np.ndarray
    candidate_index: np.ndarray
    tokens: EntityTokens
    reachable_mass: np.ndarray
    log_normalizer: Tensor
    adjacency: CSRAdjacency
    node_offset: np.ndarray
    is_full_vocabulary: bool
    end_token: int

    @property
    def device(self) -> torch.device:
        """The device of the tensors."""
        return self.log_normalizer.device

    @property
    def constrain_token_type(self) -> bool:
        """Whether each softmax covers only the token type that is due. The paper's covers all tokens."""
        return not self.is_full_vocabulary


class PathVocabularyBuilder:
    """Builds each query's vocabulary from its subgraph and from out-of-subgraph candidates.

    The latter are the entities that the GNN scores highest in a *candidate pool*: the most frequent answers
    of the query's relation. They let a path reach answers that are not connected to the source entity.

    Args:
        context: The message-passing graph.
        proposed_triples: Triples that paths may take in addition to the graph's, shape [num_proposed, 3].
        options: The size of the vocabulary.
    """

    def __init__(
        self, context: GraphContext, proposed_triples: np.ndarray, options: VocabularyOptions
    ) -> None:
        self.context = context
        self.options = options
        new_triples = proposed_triples[~context.answer_index.contains(proposed_triples)]
        self._adjacency_builder = AdjacencyBuilder(
            np.vstack([context.triples, new_triples]),
            context.num_entities,
            context.num_relations,
            max_edges=context.sampler.max_edges + len(new_triples),
        )
        # The cache wraps a plain function: a bound method would form a reference cycle that keeps the
        # context alive after its masking round.
        pool_size = POOL_SIZE_FACTOR * options.num_outside_candidates
        self._get_candidate_pool = functools.cache(
            functools.partial(_get_frequent_answers, sp.csc_array(context.answer_counts), pool_size)
        )

    def get_required_ids(self, query_relation: np.ndarray) -> Tensor:
        """Returns the entities that the GNN must score for these query relations, beyond the subgraphs."""
        if self.options.is_full_vocabulary:
            return self.context.entity_ids
        pools = [self._get_candidate_pool(relation) for relation in query_relation]
        return to_device(np.concatenate(pools), self.context.device)

    def build_vocabulary(
        self,
        model: SelfHier,
        queries: SampledQueries,
        candidate_ids: Tensor,
        batch: QueryBatch,
        gnn_output: GNNOutput,
    ) -> PathVocabulary:
        """Builds the vocabulary of a batch from the GNN's output. No gradient flows back into the GNN.

        Every token has two features: the constant 1, and whether the entity is a known answer. Tokens that
        come from the GNN have three more: its probability for the entity, how often the entity answers the
        query relation, and whether a walk from the root reaches it.

        Args:
            model: The model, for its entity table if it has one.
            queries: The B queries with their subgraphs.
            candidate_ids: The sorted global ids that the GNN scored. They include the subgraphs and the
                result of `get_required_ids`.
            batch: The GNN's input.
            gnn_output: The GNN's output.
        """
        device = model.device
        batch_size = len(queries.relation)
        gnn_scores = gnn_output.scores.detach()
        known_answers = self.context.answer_index.get_answers(queries.entity, queries.relation)
        host_candidate_ids = candidate_ids.cpu().numpy()
        if self.options.is_full_vocabulary:
            n_id = np.tile(host_candidate_ids, (batch_size, 1))
            root = queries.entity
            candidate_index = n_id
            adjacency = self._adjacency_builder.full_adjacency
            node_offset = np.zeros(batch_size, np.int64)
        else:
            n_id = self._select_entities(queries, host_candidate_ids, gnn_scores.cpu().numpy(), known_answers)
            root = queries.subgraphs.root.cpu().numpy()
            candidate_index = host_candidate_ids.searchsorted(n_id)
            adjacency = self._adjacency_builder.build_induced_adjacency(n_id)
            node_offset = np.arange(batch_size) * n_id.shape[1]

        # The GNN's distribution over new answers, within the vocabulary. All tensors have shape [B, V].
        token_index = to_device(candidate_index, device)
        padding_logit = to_device(n_id < 0, device) * MASKED_LOGIT
        known_masks = [np.isin(ids, answers) for ids, answers in zip(n_id, known_answers, strict=True)]
        is_known = to_device(np.array(known_masks, np.float32), device)
        violates_type = self.context.get_type_violation_mask(queries.relation, candidate_ids)
        violates_type = violates_type.gather(1, token_index)
        logits = gnn_scores.gather(1, token_index) + padding_logit + MASKED_LOGIT * (is_known + violates_type)

        features = [torch.ones_like(logits), is_known]
        if model.entity_table is None:
            vectors = _gather_gnn_vectors(batch, gnn_output, token_index)
            probabilities = logits.softmax(dim=1).cpu().numpy()
            reachable_mass, is_reachable = compute_reachable_mass(adjacency, root, probabilities)
            log_frequency = batch.feature_values[FrequencyFeature.name][..., 0].gather(1, token_index)
            features.append(to_device(to_probability_feature(probabilities), device))
            features.append(log_frequency / LOG_COUNT_DIVISOR)
            features.append(to_device(is_reachable, device).float())
        else:
            if self.options.is_full_vocabulary:
                vectors = model.entity_table.weight
            else:
                vectors = model.entity_table(to_device(n_id.clip(min=0), device))
            reachable_mass = np.ones((MAX_HOPS, 2, *n_id.shape), np.float32)

        return PathVocabulary(
            query_relation=queries.relation,
            root=root,
            n_id=n_id,
            candidate_index=candidate_index,
            tokens=EntityTokens(vectors, torch.stack(features, dim=2), padding_logit),
            reachable_mass=reachable_mass,
            log_normalizer=logits.logsumexp(dim=1),
            adjacency=adjacency,
            node_offset=node_offset,
            is_full_vocabulary=self.options.is_full_vocabulary,
            end_token=2 * self.context.num_relations,
        )

    def _select_entities(
        self,
        queries: SampledQueries,
        candidate_ids: np.ndarray,
        gnn_scores: np.ndarray,
        known_answers: list[np.ndarray],
    ) -> np.ndarray:
        """Returns `n_id` [B, V]: each subgraph, then the top-scoring new answers of the candidate pool."""
        rows = []
        is_excluded = np.zeros(self.context.num_entities, bool)
        for subgraph, relation, scores, known_ids in zip(
            queries.subgraphs, queries.relation, gnn_scores, known_answers, strict=True
        ):
            is_excluded[subgraph.n_id] = True
            is_excluded[known_ids] = True
            pool = self._get_candidate_pool(relation)
            pool = pool.compress(~is_excluded[pool])
            # Clearing only these entries keeps the cost of a query independent of the number of entities.
            is_excluded[subgraph.n_id] = False
            is_excluded[known_ids] = False
            order = np.argsort(-scores[candidate_ids.searchsorted(pool)], kind="stable")
            rows.append(np.append(subgraph.n_id, pool[order[: self.options.num_outside_candidates]]))

        n_id = np.full((len(rows), max(map(len, rows))), -1)
        for padded_row, row in zip(n_id, rows, strict=True):
            padded_row[: len(row)] = row
        return n_id


def _gather_gnn_vectors(batch: QueryBatch, gnn_output: GNNOutput, token_index: Tensor) -> Tensor:
    """Returns each token's node state, log PPR and profile embedding, shape [B, V, 2 * hidden_channels + 1].

    `token_index` [B, V] indexes the candidates. The first two parts are zero outside the query's subgraph.
    """
    layout = batch.layout
    num_nodes = len(layout.batch)
    device = token_index.device
    node_vectors = torch.cat(
        [gnn_output.node_states.detach(), scale_log_probability(layout.ppr.log()[:, None])], dim=1
    )
    node_vectors = pad(node_vectors, (0, 0, 0, 1))  # Row `num_nodes` is for entities without a node.
    node_index = torch.full(gnn_output.scores.shape, num_nodes, device=device)  # [B, num_candidates]
    node_index[layout.batch, batch.candidate_index] = torch.arange(num_nodes, device=device)
    token_states = embedding(node_index.gather(1, token_index), node_vectors)
    token_profiles = embedding(token_index, gnn_output.candidate_embeddings.detach())
    return torch.cat([token_states, token_profiles], dim=2)


def _get_frequent_answers(answer_counts: sp.csc_array, max_answers: int, relation: int) -> np.ndarray:
    """Returns the sorted ids of the `max_answers` entities that answer `relation` most often."""
    column = slice(answer_counts.indptr[relation], answer_counts.indptr[relation + 1])
    order = np.argsort(-answer_counts.data[column], kind="stable")
    return np.sort(answer_counts.indices[column][order[:max_answers]])
