"""The default model family, `gnn`."""

from typing import TYPE_CHECKING, Any

from oneshot.data import KnowledgeGraph
from oneshot.engine.families.base import ModelFamily
from oneshot.engine.settings import SettingGroup, Settings
from oneshot.features import CandidateFeature, RegressionFeature, SimilarityFeature, build_default_features
from oneshot.models import EmbeddingScoreFeature, Predictor, ProfileGNN
from oneshot.training.callback import Callback
from oneshot.training.checkpoint import ArtifactStore
from oneshot.training.complex_pretraining import ComplExPretraining, load_complex_embeddings

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# In a larger graph, most queries use their whole budget, and most visits miss the processor's cache.
LARGE_GRAPH_TRIPLES = 2_000_000
LARGE_GRAPH_SIMILARITY_BUDGET = 16_384


class ProfileGNNFamily(ModelFamily):
    """`ProfileGNN`, with optional similarity features and optional pretrained ComplEx embeddings."""

    setting_groups = frozenset({SettingGroup.MESSAGE_PASSING, SettingGroup.PROFILE_GNN})
    scales_batch_on_gpu = True

    def build_features(self, settings: Settings, graph: KnowledgeGraph) -> list[CandidateFeature]:
        """Builds the candidate features. Stored weights depend on their order."""
        features = build_default_features()
        if settings.embedding_width:
            features.append(EmbeddingScoreFeature(settings.embedding_width))
        if settings.votes:
            features.append(SimilarityFeature(settings.similarity_budget))
        if settings.regressors:
            features.append(RegressionFeature(settings.regressors))
        return features

    def build_gnn(self, settings: Settings, graph: KnowledgeGraph) -> ProfileGNN:
        """Builds the GNN, which is the whole model unless a subclass wraps it."""
        return ProfileGNN(
            graph.num_relations,
            features=self.build_features(settings, graph),
            hidden_channels=settings.width,
            attention_channels=settings.attention,
            num_layers=settings.layers,
            dropout=settings.dropout,
            message=settings.message,
            aggregation=settings.aggregation,
        )

    def build_model(self, settings: Settings, graph: KnowledgeGraph) -> Predictor:
        return self.build_gnn(settings, graph)

    def get_defaults(self, graph: KnowledgeGraph) -> dict[str, Any]:
        defaults = super().get_defaults(graph)
        if len(graph.train) > LARGE_GRAPH_TRIPLES:
            defaults["similarity_budget"] = LARGE_GRAPH_SIMILARITY_BUDGET
        return defaults

    def get_search_space(self) -> dict[str, "BaseDistribution"]:
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        return {
            "width": CategoricalDistribution([16, 32, 48, 64]),
            "layers": IntDistribution(2, 8),
            "batch_size": CategoricalDistribution([16, 32, 64]),
            "learning_rate": FloatDistribution(1e-3, 2e-2, log=True),
            "dropout": FloatDistribution(0, 0.3),
        }

    def build_callbacks(
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> list[Callback]:
        if not settings.embedding_width:
            return []
        pretraining = ComplExPretraining(
            artifacts,
            hidden_channels=settings.embedding_width,
            regularization_weight=settings.embedding_decay,
        )
        return [pretraining]

    def load_artifacts(
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> None:
        embedding_feature = model.get_feature(EmbeddingScoreFeature)
        if embedding_feature is not None:
            embedding_feature.embeddings = load_complex_embeddings(artifacts, model.device)

    def get_inductive_hint(self, settings: Settings) -> str | None:
        return "embedding_width=0" if settings.embedding_width else None
