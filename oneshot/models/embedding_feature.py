"""The score of pretrained entity embeddings as a candidate feature."""

from torch import Tensor

from oneshot.features import CandidateFeature, GraphContext, SampledQueries
from oneshot.models.complex_embedding import ComplEx

# These map log-odds in [-8, 0] onto [-1, 1], the scale of the other features.
LOG_ODDS_DIVISOR = 4
LOG_ODDS_OFFSET = 1


class EmbeddingScoreFeature(CandidateFeature):
    """The log-odds of frozen `ComplEx` embeddings. A `ProfileGNN` learns a correction to this score.

    Args:
        embedding_channels: The size of each embedding, counting real and imaginary parts.

    Attributes:
        embeddings: The pretrained embeddings. They must be assigned before the model scores anything.
    """

    name = "embedding_score"
    is_base_score = True
    has_entity_parameters = True
    disable_hint = "Lower --set embedding_width."

    def __init__(self, embedding_channels: int) -> None:
        self.embedding_channels = embedding_channels
        self.embeddings: ComplEx | None = None

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        if self.embeddings is None:
            raise RuntimeError("EmbeddingScoreFeature.embeddings is None; pretrain or load them first")
        log_odds = self.embeddings.compute_log_odds(
            queries.entity_tensor, queries.relation_tensor, candidate_ids
        )
        return log_odds.unsqueeze(2)

    def normalize_values(self, values: Tensor) -> Tensor:
        return values / LOG_ODDS_DIVISOR + LOG_ODDS_OFFSET

    def count_parameters(self, num_entities: int, num_relations: int) -> int:
        return (num_entities + 2 * num_relations) * self.embedding_channels
