"""The models that score candidate answers on a subgraph, and the `Scorer` that applies them."""

from oneshot.models.complex_embedding import ComplEx, multiply_complex
from oneshot.models.embedding_feature import EmbeddingScoreFeature
from oneshot.models.micro_batch import estimate_query_bytes, get_micro_batch_size
from oneshot.models.paper_predictor import PaperPredictor
from oneshot.models.predictor import Predictor
from oneshot.models.profile_gnn import GNNOutput, ProfileGNN
from oneshot.models.reference_checkpoint import infer_settings, read_reference_checkpoint
from oneshot.models.relational_conv import GatedRelationalConv
from oneshot.models.scorer import Scorer, check_no_nan

__all__ = [
    "ComplEx",
    "EmbeddingScoreFeature",
    "GNNOutput",
    "GatedRelationalConv",
    "PaperPredictor",
    "Predictor",
    "ProfileGNN",
    "Scorer",
    "check_no_nan",
    "estimate_query_bytes",
    "get_micro_batch_size",
    "infer_settings",
    "multiply_complex",
    "read_reference_checkpoint",
]
