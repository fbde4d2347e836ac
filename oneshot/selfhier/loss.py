"""The training loss of SelfHier: the GNN's ranking loss, plus cross-entropies and alignments of the paths."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oneshot.features import GraphContext, SampledQueries
from oneshot.ops.simple_paths import MAX_HOPS
from oneshot.runtime.device import to_device
from oneshot.selfhier.hierarchy import Hierarchy
from oneshot.selfhier.model import NUM_CLUSTER_TOKEN_FEATURES, SelfHier
from oneshot.selfhier.path_sampling import make_direct_path, sample_training_paths
from oneshot.selfhier.path_transformer import Dropout, EntityTokens, PathTransformer, skip_dropout
from oneshot.selfhier.path_vocabulary import PathVocabulary, PathVocabularyBuilder, VocabularyOptions
from oneshot.selfhier.preprocessing import PathPreprocessor, PathSupervision
from oneshot.selfhier.teacher_forcing import (
    TYPICAL_PATH_TOKENS,
    DecoderOutput,
    TargetPaths,
    TeacherForcingBatch,
)
from oneshot.training.loss import Loss, LossInputs

PATHS_PER_TRIPLE = 6  # As in the paper.
MAX_ANSWERS_WITH_PATHS = 3  # A query's paths are drawn from those of at most this many answers.


@dataclass(frozen=True, kw_only=True)
class PathLoss:
    """The loss of the generator, on target paths that are sampled anew for each batch.

        L = L_R + L_E + guidance_weight * (L_S + L_C) + alignment_weight * (L_rs + L_ce + L_sc)

    The first four terms are the cross-entropies of the four networks. The last three are cosine distances
    between the predicted distributions of two networks, after sub-relations are summed into their relations
    and entities into their clusters: R and S at relation positions, C and E at entity positions, and C and S
    at both.

    Attributes:
        paths_per_query: P, the number of target paths of each query.
        num_direct_paths: How many of a triple's `PATHS_PER_TRIPLE` paths are the triple itself, even if other
            paths exist.
        label_smoothing: The fraction of each target that is spread over all tokens of its type.
        entity_corruption_rate: The probability that an intermediate entity is replaced by a random one in
            the input, and left out of the loss.
        guidance_weight: The paper's lambda.
        alignment_weight: The paper's beta.
    """

    paths_per_query: int
    num_direct_paths: int
    label_smoothing: float
    entity_corruption_rate: float
    guidance_weight: float
    alignment_weight: float

    def sample_targets(
        self,
        supervision: PathSupervision,
        vocabulary: PathVocabulary,
        answers: list[np.ndarray],
        rng: np.random.Generator,
    ) -> TargetPaths:
        """Samples target paths that stay inside each query's vocabulary.

        An answer outside the vocabulary gets no path, because adding it to the vocabulary would leak it. A
        query without any answer inside gets the weight zero.

        Args:
            supervision: The graph and the rules to sample from.
            vocabulary: The vocabulary of the B queries.
            answers: The global ids of each query's target answers.
            rng: Random generator for the sample.
        """
        builder = supervision.adjacency_builder
        if vocabulary.is_full_vocabulary:
            adjacency = builder.full_adjacency
        else:
            adjacency = builder.build_induced_adjacency(vocabulary.n_id)
        paths = np.full((len(answers), self.paths_per_query, 2 * MAX_HOPS), -1)
        weight = np.zeros(len(answers), np.float32)
        for query_index, answer_ids in enumerate(answers):
            node_offset = vocabulary.node_offset[query_index]
            root_node = node_offset + vocabulary.root[query_index]
            relation = vocabulary.query_relation[query_index]
            local_answers = rng.permutation(np.flatnonzero(np.isin(vocabulary.n_id[query_index], answer_ids)))
            if len(local_answers) == 0:
                continue
            paths_by_answer = []
            for answer_node in node_offset + local_answers[:MAX_ANSWERS_WITH_PATHS]:
                triple = (root_node, relation, answer_node)
                answer_paths = sample_training_paths(
                    adjacency, builder.num_relations, supervision.rules, triple, PATHS_PER_TRIPLE, rng
                )
                answer_paths[PATHS_PER_TRIPLE - self.num_direct_paths :] = make_direct_path(
                    relation, answer_node
                )
                paths_by_answer.append(answer_paths)
            query_paths = np.vstack(paths_by_answer)
            selected_rows = np.resize(rng.permutation(len(query_paths)), self.paths_per_query)
            paths[query_index] = query_paths[selected_rows]
            weight[query_index] = len(local_answers) / self.paths_per_query

        root = np.broadcast_to(vocabulary.root[:, None, None], (*paths.shape[:2], 1))
        hop_nodes = paths[..., 1::2]
        hop_entities = np.where(hop_nodes < 0, root, hop_nodes - vocabulary.node_offset[:, None, None])
        return TargetPaths(paths[..., ::2], np.concatenate([root, hop_entities], axis=2), weight)

    def compute_loss(
        self,
        model: SelfHier,
        supervision: PathSupervision,
        vocabulary: PathVocabulary,
        answers: list[np.ndarray],
        rng: np.random.Generator,
        dropout: Dropout = skip_dropout,
    ) -> Tensor:
        """Computes L, summed over the answers. Terms of a network that the model lacks are left out.

        Args:
            model: The model.
            supervision: The sources of the targets.
            vocabulary: The vocabulary of the B queries.
            answers: The global ids of each query's target answers.
            rng: Random generator for the target paths and the entity corruption.
            dropout: The dropout of the networks.
        """
        targets = self.sample_targets(supervision, vocabulary, answers, rng)
        batch = TeacherForcingBatch(
            vocabulary,
            targets,
            rng,
            entity_corruption_rate=self.entity_corruption_rate,
            label_smoothing=self.label_smoothing,
            dropout=dropout,
        )
        output_r = batch.run_network(model.get_network("R"), vocabulary.tokens, targets.relations)
        output_e = batch.run_network(model.get_network("E"), vocabulary.tokens, targets.relations)
        loss = output_r.loss + output_e.loss

        output_s = None
        if "S" in model.networks:
            network_s = model.get_network("S")
            output_s = _run_sub_relation_network(network_s, batch, supervision.hierarchy)
            relation_probs_s = sum_by_relation(output_s.relation_log_probs.exp(), network_s.num_sub_relations)
            relation_probs_r = output_r.relation_log_probs.exp()
            alignment_rs = _compute_alignment_loss(relation_probs_r, relation_probs_s, batch.relation_weight)
            loss = loss + self.guidance_weight * output_s.loss + self.alignment_weight * alignment_rs

        if model.cluster_table is not None:
            num_clusters = model.cluster_table.num_embeddings
            cluster_ids = to_device(
                supervision.hierarchy.cluster_ids[vocabulary.n_id], vocabulary.device
            ).long()
            cluster_tokens = _build_cluster_tokens(model.cluster_table.weight, len(answers))
            output_c = batch.run_network(
                model.get_network("C"), cluster_tokens, targets.relations, cluster_ids
            )
            cluster_probs_c = output_c.entity_log_probs.exp()
            cluster_probs_e = sum_by_cluster(output_e.entity_log_probs.exp(), cluster_ids, num_clusters)
            alignment = _compute_alignment_loss(cluster_probs_c, cluster_probs_e, batch.entity_weight)  # L_ce
            if output_s is not None:
                relation_probs_c = output_c.relation_log_probs.exp()
                relation_term = _compute_alignment_loss(
                    relation_probs_c, relation_probs_s, batch.relation_weight
                )
                cluster_probs_s = sum_by_cluster(output_s.entity_log_probs.exp(), cluster_ids, num_clusters)
                entity_term = _compute_alignment_loss(cluster_probs_c, cluster_probs_s, batch.entity_weight)
                alignment = alignment + (relation_term + entity_term) / 2  # L_sc
            loss = loss + self.guidance_weight * output_c.loss + self.alignment_weight * alignment
        return loss


class SelfHierLoss(Loss):
    """The ranking loss of the GNN plus the `PathLoss` of the generator.

    Args:
        model: The model.
        path_loss: The loss of the generator.
        preprocessor: The source of the generator's targets.
        vocabulary_options: The size of each query's vocabulary.
        extra_bytes_per_query: The memory that the generator needs for one query.
    """

    model: SelfHier

    def __init__(
        self,
        model: SelfHier,
        *,
        path_loss: PathLoss,
        preprocessor: PathPreprocessor,
        vocabulary_options: VocabularyOptions,
        extra_bytes_per_query: float,
    ) -> None:
        super().__init__(model)
        self.path_loss = path_loss
        self.preprocessor = preprocessor
        self.vocabulary_options = vocabulary_options
        self.extra_bytes_per_query = extra_bytes_per_query
        self._num_accepted = 0
        self._supervision: PathSupervision | None = None
        self._vocabulary_builder: PathVocabularyBuilder | None = None

    def prepare_step(self, step: int, context: GraphContext) -> None:
        """Initializes the tables at step 0, and rebuilds what a new round or new proposals have outdated."""
        if step == 0:
            hierarchy = self.preprocessor.hierarchy
            self.model.initialize_tables(hierarchy.entity_embeddings, hierarchy.centroids)
        accepted_triples = self.model.accepted_triples
        if self._supervision is None or len(accepted_triples) != self._num_accepted:
            self._supervision = self.preprocessor.build_supervision(accepted_triples)
            self._num_accepted = len(accepted_triples)
            self._vocabulary_builder = None
        if self._vocabulary_builder is None or self._vocabulary_builder.context is not context:
            self._vocabulary_builder = PathVocabularyBuilder(
                context, accepted_triples, self.vocabulary_options
            )

    def finish_round(self) -> None:
        """Releases the round's context, so that it is freed before the next one is built."""
        self._vocabulary_builder = None

    def get_required_ids(self, queries: SampledQueries) -> list[Tensor]:
        """Returns the entities that the GNN must score so that the vocabularies can be built."""
        assert self._vocabulary_builder is not None, "prepare_step must be called first"
        return [self._vocabulary_builder.get_required_ids(queries.relation)]

    def compute_scores(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Returns the GNN's scores [B, num_candidates], and the path loss summed over the answers."""
        assert self._vocabulary_builder is not None, "prepare_step must be called first"
        assert self._supervision is not None
        gnn_output = self.model.gnn.encode_batch(inputs.batch, inputs.candidate_embeddings)
        vocabulary = self._vocabulary_builder.build_vocabulary(
            self.model, inputs.queries, inputs.candidate_ids, inputs.batch, gnn_output
        )
        dropout = functools.partial(inputs.batch.apply_dropout, rate=self.model.gnn.dropout)
        path_loss = self.path_loss.compute_loss(
            self.model, self._supervision, vocabulary, inputs.answers, inputs.rng, dropout
        )
        return gnn_output.scores, path_loss


def sum_by_relation(probabilities: Tensor, num_sub_relations: int) -> Tensor:
    """Sums the probabilities of each relation's sub-relations. That of the end token is passed through.

    Args:
        probabilities: Shape [..., num_relation_ids * num_sub_relations + 1].
        num_sub_relations: The number of consecutive tokens of each relation.

    Returns:
        Shape [..., num_relation_ids + 1].
    """
    by_relation = probabilities[..., :-1].unflatten(-1, (-1, num_sub_relations)).sum(dim=-1)
    return torch.cat([by_relation, probabilities[..., -1:]], dim=-1)


def sum_by_cluster(probabilities: Tensor, cluster_ids: Tensor, num_clusters: int) -> Tensor:
    """Sums the probabilities of each cluster's entities.

    Args:
        probabilities: Shape [B, num_positions, V].
        cluster_ids: The cluster of each entity, shape [B, V].
        num_clusters: The number of clusters.

    Returns:
        Shape [B, num_positions, num_clusters].
    """
    zeros = probabilities.new_zeros(*probabilities.shape[:2], num_clusters)
    return zeros.scatter_add(2, cluster_ids[:, None].expand_as(probabilities), probabilities)


def _run_sub_relation_network(
    network: PathTransformer, batch: TeacherForcingBatch, hierarchy: Hierarchy
) -> DecoderOutput:
    """Runs network S along the target paths, with each relation replaced by its sub-relation."""
    relations = batch.targets.relations
    global_ids = np.take_along_axis(batch.vocabulary.n_id[:, None], batch.targets.entities, axis=2)
    sub_relation_ids = hierarchy.assign_sub_relations(
        global_ids[..., :-1], relations, global_ids[..., 1:], network.num_sub_relations
    )
    return batch.run_network(network, batch.vocabulary.tokens, np.where(relations < 0, -1, sub_relation_ids))


def _build_cluster_tokens(cluster_embeddings: Tensor, batch_size: int) -> EntityTokens:
    """Builds the tokens of network C, which have only the constant feature and no padding."""
    features = cluster_embeddings.new_ones(batch_size, len(cluster_embeddings), NUM_CLUSTER_TOKEN_FEATURES)
    return EntityTokens(cluster_embeddings, features, torch.zeros_like(features[..., 0]))


def _compute_alignment_loss(first_probs: Tensor, second_probs: Tensor, position_weight: Tensor) -> Tensor:
    """Returns the weighted sum of the cosine distances between two networks' distributions."""
    cosine_distance = 1 - torch.cosine_similarity(first_probs, second_probs, dim=2)
    # Half of a path's tokens are relations and half are entities, and one call covers one type.
    return (cosine_distance * position_weight).sum() / (TYPICAL_PATH_TOKENS / 2)
