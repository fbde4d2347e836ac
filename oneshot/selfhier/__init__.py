"""SelfHier (Xu et al., 2023), which answers a query by generating a path to the answer.

A GNN scores the candidates of a query. Its subgraph and its best other candidates form the query's entity
vocabulary (`path_vocabulary`), in which Transformers (`path_transformer`) generate paths. They are trained by
teacher forcing on sampled paths (`loss`), and decoded by beam search (`scorer`). Once during training, the
hops that they generate although the graph lacks them become proposed edges (`self_verification`).
"""

from oneshot.selfhier.beam_search import BeamSearchDecoder, DecodedPaths
from oneshot.selfhier.explainer import GeneratedPathExplainer
from oneshot.selfhier.loss import PathLoss, SelfHierLoss
from oneshot.selfhier.model import SelfHier
from oneshot.selfhier.path_vocabulary import PathVocabulary, PathVocabularyBuilder, VocabularyOptions
from oneshot.selfhier.preprocessing import PathPreprocessor
from oneshot.selfhier.proposals import Proposals
from oneshot.selfhier.scorer import PathScorer
from oneshot.selfhier.self_verification import SelfVerificationCallback

__all__ = [
    "BeamSearchDecoder",
    "DecodedPaths",
    "GeneratedPathExplainer",
    "PathLoss",
    "PathPreprocessor",
    "PathScorer",
    "PathVocabulary",
    "PathVocabularyBuilder",
    "Proposals",
    "SelfHier",
    "SelfHierLoss",
    "SelfVerificationCallback",
    "VocabularyOptions",
]
