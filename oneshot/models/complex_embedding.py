"""ComplEx entity and relation embeddings."""

import torch
from torch import Tensor

NUM_NORMALIZER_ENTITIES = 1024  # The approximate size of the entity sample that normalizes the scores.
CANDIDATE_CHUNK_SIZE = 4096  # Bounds the copy of the entity table that scoring makes.


class ComplEx:
    """Scores a triple as Re(<u, q, conj(t)>), with separate embeddings for inverse relations.

    See Lacroix et al., "Canonical Tensor Decomposition for Knowledge Base Completion" (ICML 2018). This is
    not an `nn.Module`: the tables are large and frozen after pretraining, so the checkpoints of a model
    leave them out.

    Args:
        entity_embeddings: Real parts followed by imaginary parts, shape [num_entities, embedding_channels].
        relation_embeddings: The same layout, shape [2 * num_relations, embedding_channels].
    """

    def __init__(self, entity_embeddings: Tensor, relation_embeddings: Tensor) -> None:
        self.entity_embeddings = entity_embeddings
        self.relation_embeddings = relation_embeddings

    def compute_log_odds(self, entity: Tensor, relation: Tensor, candidate_ids: Tensor) -> Tensor:
        """Scores the candidates relative to a fixed sample of entities, so that queries share one scale.

        Args:
            entity: Global ids of the source entities, shape [num_queries].
            relation: Relation ids, counting inverses, shape [num_queries].
            candidate_ids: Global entity ids, shape [num_candidates].

        Returns:
            Each score minus the log-sum-exp of the sample's scores, shape [num_queries, num_candidates].
        """
        query_embedding = multiply_complex(self.entity_embeddings[entity], self.relation_embeddings[relation])
        score_chunks = [
            query_embedding @ self.entity_embeddings.index_select(0, chunk_ids).T
            for chunk_ids in candidate_ids.split(CANDIDATE_CHUNK_SIZE)
        ]
        stride = max(len(self.entity_embeddings) // NUM_NORMALIZER_ENTITIES, 1)
        sample_scores = query_embedding @ self.entity_embeddings[::stride].T
        return torch.cat(score_chunks, dim=1) - sample_scores.logsumexp(dim=1, keepdim=True)


def multiply_complex(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies complex vectors elementwise.

    Args:
        left, right: Real parts followed by imaginary parts, shape [num_rows, channels].

    Returns:
        The products, in the same layout and shape.
    """
    left_real, left_imaginary = left.chunk(2, dim=1)
    right_real, right_imaginary = right.chunk(2, dim=1)
    real = left_real * right_real - left_imaginary * right_imaginary
    imaginary = left_real * right_imaginary + left_imaginary * right_real
    return torch.cat([real, imaginary], dim=1)
