"""The ranking loss: a filtered, importance-weighted sampled softmax over all entities."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from oneshot.data.queries import AnswerIndex
from oneshot.features import GraphContext, QueryBatch, SampledQueries
from oneshot.features.known_answers import locate_known_answers
from oneshot.models import Predictor
from oneshot.ops.indexing import flatten_id_lists, ids_to_mask
from oneshot.runtime.device import to_device
from oneshot.training.edge_masking import MaskingRound

# The log weight of a candidate that is not a negative. It is finite, in case every candidate is an answer.
MASKED_LOG_WEIGHT = -1e9


@dataclass(frozen=True)
class LossInputs:
    """One micro-batch, as `Loss.compute_scores` receives it.

    Attributes:
        queries: The queries and their subgraphs.
        candidate_ids: The sorted global ids of the entities to score, shape [num_candidates].
        batch: The model's input for these queries and candidates.
        candidate_embeddings: The result of `model.embed_candidates`, shape [num_candidates, any].
        answers: The target answer ids of each query.
        rng: The random generator of this chunk of the batch.
    """

    queries: SampledQueries
    candidate_ids: Tensor
    batch: QueryBatch
    candidate_embeddings: Tensor
    answers: list[np.ndarray]
    rng: np.random.Generator


class Loss:
    """The cross-entropy of each target answer against all entities that are not known answers of its query.

    For a query with scores s and a target answer a, the loss is

        -log(exp(s_a) / (exp(s_a) + sum_c w_c exp(s_c))).

    The candidates c are the entities in the subgraphs and answers of the micro-batch, with w_c = 1, and a
    sample of the other entities, with w_c = 1 / inclusion probability. Known answers, and entities of a type
    that never answers the relation, have w_c = 0.

    A model with an additional objective overrides `compute_scores`, and the other hooks as needed.

    Args:
        model: The model in training.

    Attributes:
        extra_bytes_per_query: The memory that a subclass needs for each query beyond that of the GNN. It
            limits the size of a micro-batch.
    """

    extra_bytes_per_query: float = 0.0

    def __init__(self, model: Predictor) -> None:
        self.model = model

    def prepare_step(self, step: int, context: GraphContext) -> None:
        """Hook that runs on the main thread before the optimizer step with the index `step`.

        Args:
            step: Number of steps taken so far.
            context: The message-passing graph of the current masking round.
        """

    def finish_round(self) -> None:
        """Hook that drops references to the round's context, so that it is freed before the next is built."""

    def get_required_ids(self, queries: SampledQueries) -> list[Tensor]:
        """Hook that returns the ids of further entities that `compute_scores` needs among the candidates."""
        return []

    def compute_scores(self, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        """Hook that runs the model. Several threads call it at once.

        Returns:
            The scores [num_queries, num_candidates], and a scalar auxiliary loss, summed over the targets.
        """
        return self.model(inputs.batch, inputs.candidate_embeddings), torch.zeros(())

    def compute_loss(
        self,
        masking_round: MaskingRound,
        queries: SampledQueries,
        answers: list[np.ndarray],
        known_answer_index: AnswerIndex,
        rng: np.random.Generator,
    ) -> Tensor:
        """Computes the loss of one micro-batch, summed over its target answers.

        Args:
            masking_round: The round that the queries belong to.
            queries: The queries and their subgraphs.
            answers: The target answer ids of each query.
            known_answer_index: All answers in the training split, including the targets.
            rng: Draws the negatives and the seed of the dropout masks.
        """
        context = masking_round.context
        dropout_generator = torch.Generator(self.model.device).manual_seed(int(rng.integers(2**63)))
        query_index, answer_ids = flatten_id_lists(answers, context.device)  # Each [num_targets].

        required_mask = ids_to_mask(
            context.num_entities, answer_ids, queries.subgraphs.n_id, *self.get_required_ids(queries)
        )
        candidate_ids, log_weight = _sample_candidates(masking_round, required_mask, rng)
        # [num_candidates] -> [num_queries, num_candidates]
        log_weight = _mask_non_negatives(log_weight, context, queries, candidate_ids, known_answer_index)

        batch = self.model.build_batch(context, queries, candidate_ids, dropout_generator)
        candidate_embeddings = self.model.embed_candidates(context, candidate_ids)
        inputs = LossInputs(queries, candidate_ids, batch, candidate_embeddings, answers, rng)
        scores, auxiliary_loss = self.compute_scores(inputs)

        flat_answer_index = query_index * len(candidate_ids) + torch.searchsorted(candidate_ids, answer_ids)
        positive_scores = scores.flatten().index_select(0, flat_answer_index)
        return (
            compute_sampled_softmax_loss(positive_scores, scores + log_weight, query_index) + auxiliary_loss
        )


def compute_sampled_softmax_loss(
    positive_scores: Tensor, negative_logits: Tensor, query_index: Tensor | None = None
) -> Tensor:
    """Computes the cross-entropy of each positive against the negatives of its query, and sums the results.

    Args:
        positive_scores: Shape [num_positives].
        negative_logits: Scores plus log importance weights, shape [num_queries, num_negatives].
        query_index: The query of each positive, shape [num_positives]. By default, positive i has query i.
    """
    log_negative_mass = negative_logits.logsumexp(dim=1)
    if query_index is not None:
        log_negative_mass = log_negative_mass.index_select(0, query_index)
    return softplus(log_negative_mass - positive_scores).sum()


def _sample_candidates(
    masking_round: MaskingRound, required_mask: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Adds sampled negatives to the entities in `required_mask`, which has shape [num_entities].

    Returns:
        The sorted candidate ids and their log importance weights, each of shape [num_candidates].
    """
    sampler = masking_round.negative_sampler
    device = masking_round.context.device
    sample = sampler.sample_ids(rng)
    sampled_ids = to_device(sample, device)
    sampled_log_weight = to_device(sampler.get_log_importance_weights(sample), device)
    candidate_ids = required_mask.index_fill(0, sampled_ids, True).nonzero()[:, 0]

    # A required entity is a candidate with probability 1, so its log weight is 0 even if it was sampled.
    sampled_log_weight = sampled_log_weight * ~required_mask[sampled_ids]
    log_weight = sampled_log_weight.new_zeros(len(candidate_ids))
    log_weight.scatter_(0, torch.searchsorted(candidate_ids, sampled_ids), sampled_log_weight)
    return candidate_ids, log_weight


def _mask_non_negatives(
    log_weight: Tensor,
    context: GraphContext,
    queries: SampledQueries,
    candidate_ids: Tensor,
    known_answer_index: AnswerIndex,
) -> Tensor:
    """Expands `log_weight` to [num_queries, num_candidates], and masks wrong types and known answers."""
    violates_type = context.get_type_violation_mask(queries.relation, candidate_ids)
    log_weight = log_weight.where(~violates_type, MASKED_LOG_WEIGHT)
    cells, is_answer = locate_known_answers(
        known_answer_index, queries.entity, queries.relation, candidate_ids
    )
    log_weight.view(-1).scatter_add_(0, cells, MASKED_LOG_WEIGHT * is_answer)
    return log_weight
