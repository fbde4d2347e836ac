"""Scoring of queries by the paths that SelfHier generates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softsign

from oneshot.features import GraphContext, SampledQueries
from oneshot.models import Scorer
from oneshot.models.scorer import check_no_nan
from oneshot.ops.indexing import build_column_index, flatten_id_lists, get_unique_ids, ids_to_mask
from oneshot.runtime.device import to_device
from oneshot.selfhier.beam_search import MISSING_STRATEGY_PENALTY, BeamSearchDecoder
from oneshot.selfhier.model import SelfHier
from oneshot.selfhier.path_vocabulary import PathVocabulary, PathVocabularyBuilder, VocabularyOptions

UNREACHED_HALF_RANGE = 40.0  # Half the width of the score interval of the entities that no beam reaches.


class EncodedBatch(NamedTuple):
    """The GNN's result for one micro-batch of B queries.

    Attributes:
        vocabulary: The vocabulary of the queries.
        scored_ids: The sorted global ids that the GNN scored, shape [num_scored].
        gnn_scores: Their scores, shape [B, num_scored].
    """

    vocabulary: PathVocabulary
    scored_ids: Tensor
    gnn_scores: Tensor


class PathScorer(Scorer):
    """Scores entities by the weight of the generated paths that end in them.

    Known answers score 0, the log of certainty. Entities that a beam reaches get the score of
    `BeamSearchDecoder.aggregate_scores`. All others come last, in the order of the GNN's scores.

    Args:
        model: The model.
        context: The message-passing graph, on the model's device.
        proposed_triples: Triples that paths may take in addition to the graph's, shape [num_proposed, 3].
        decoder: The beam search.
        vocabulary_options: The size of each query's vocabulary.
        extra_bytes_per_query: The memory that the generator needs for one query.
    """

    model: SelfHier

    def __init__(
        self,
        model: SelfHier,
        context: GraphContext,
        proposed_triples: np.ndarray,
        *,
        decoder: BeamSearchDecoder,
        vocabulary_options: VocabularyOptions,
        extra_bytes_per_query: float = 0.0,
    ) -> None:
        super().__init__(model, context, extra_bytes_per_query)
        self.decoder = decoder
        self._vocabulary_builder = PathVocabularyBuilder(context, proposed_triples, vocabulary_options)

    @torch.no_grad()
    def encode_queries(self, queries: SampledQueries, candidate_ids: Tensor) -> Iterator[EncodedBatch]:
        """Runs the GNN and builds the vocabularies, one micro-batch at a time.

        Args:
            queries: The queries with their subgraphs.
            candidate_ids: Global ids that the GNN must score, in addition to those of the vocabularies.
        """
        required_ids = self._vocabulary_builder.get_required_ids(queries.relation)
        scored_ids = get_unique_ids(
            self.context.num_entities, candidate_ids, queries.subgraphs.n_id, required_ids
        )
        candidate_embeddings = self.embed_candidates(scored_ids)
        for batch_queries, batch in self.iter_batches(queries, scored_ids):
            gnn_output = self.model.gnn.encode_batch(batch, candidate_embeddings)
            check_no_nan(gnn_output.scores)
            vocabulary = self._vocabulary_builder.build_vocabulary(
                self.model, batch_queries, scored_ids, batch, gnn_output
            )
            yield EncodedBatch(vocabulary, scored_ids, gnn_output.scores)

    def compute_raw_scores(self, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        """Returns the scores [num_queries, num_candidates], before type constraints are applied."""
        num_entities = self.context.num_entities
        batch_scores = []
        for encoded in self.encode_queries(queries, candidate_ids):
            scores = self._score_batch(encoded)
            columns = build_column_index(encoded.scored_ids, num_entities)[candidate_ids]
            batch_scores.append(scores.gather(1, columns.expand(len(scores), -1)))
        scores = torch.cat(batch_scores)

        known_answers = self.context.answer_index.get_answers(queries.entity, queries.relation)
        query_index, known_ids = flatten_id_lists(known_answers, candidate_ids.device)
        is_candidate = ids_to_mask(num_entities, candidate_ids)[known_ids]
        known_columns = build_column_index(candidate_ids, num_entities)[known_ids[is_candidate]]
        return scores.index_put_((query_index[is_candidate], known_columns), scores.new_zeros(()))

    def _score_batch(self, encoded: EncodedBatch) -> Tensor:
        """Decodes one micro-batch, and returns the scores of its `scored_ids`, shape [B, num_scored]."""
        vocabulary = encoded.vocabulary
        paths_by_strategy = self.decoder.decode_paths(self.model, vocabulary)
        path_scores = self.decoder.aggregate_scores(paths_by_strategy, vocabulary.n_id.shape[1])  # [B, V]

        # Squash the GNN's log-probabilities, keeping their order, into an interval below every path score.
        gnn_log_probs = encoded.gnn_scores - vocabulary.log_normalizer[:, None]
        scores = softsign(gnn_log_probs / UNREACHED_HALF_RANGE) * UNREACHED_HALF_RANGE
        scores -= MISSING_STRATEGY_PENALTY * len(paths_by_strategy) + UNREACHED_HALF_RANGE
        candidate_index = to_device(vocabulary.candidate_index, scores.device)
        return scores.scatter_reduce_(1, candidate_index, path_scores, "amax")
