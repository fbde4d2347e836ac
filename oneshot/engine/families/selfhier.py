"""The model family `selfhier`, which generates a path to each answer."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.engine.families.base import CostEstimate
from oneshot.engine.families.gnn import ProfileGNNFamily
from oneshot.engine.settings import SettingGroup, Settings
from oneshot.explain.explainer import Explainer
from oneshot.features import GraphContext
from oneshot.models import Predictor, Scorer
from oneshot.selfhier import (
    BeamSearchDecoder,
    GeneratedPathExplainer,
    PathLoss,
    PathPreprocessor,
    PathScorer,
    Proposals,
    SelfHier,
    SelfHierLoss,
    SelfVerificationCallback,
    VocabularyOptions,
)
from oneshot.selfhier.memory_estimate import (
    estimate_embedding_bytes,
    estimate_generator_bytes,
    estimate_preprocessing_bytes,
)
from oneshot.selfhier.self_verification import load_proposals
from oneshot.selfhier.transe import TRANSE_BATCH_SIZE
from oneshot.training.callback import Callback
from oneshot.training.checkpoint import ArtifactStore
from oneshot.training.loss import Loss

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

VALIDATION_COST_FACTOR = 4  # Of beam search against the GNN, each relative to its own training step.

# The default of `transe_steps` is TRANSE_EPOCHS epochs plus TRANSE_EXTRA_STEPS, which tiny graphs need. The
# limits below keep TransE to about a thirtieth of the run's time.
TRANSE_EPOCHS = 30
TRANSE_EXTRA_STEPS = 100
TRAINING_STEPS_PER_TRANSE_STEP = 2
TRANSE_STEPS_PER_MINUTE = 500
MAX_TRANSE_STEPS = 20_000


class SelfHierFamily(ProfileGNNFamily):
    """`SelfHier`. It contains the GNN of the `gnn` family, and so has that family's settings and defaults."""

    setting_groups = ProfileGNNFamily.setting_groups | {SettingGroup.SELFHIER}
    scales_batch_on_gpu = False  # The host samples the training paths, at a cost for each query.
    inherited_config_names = ("gnn",)
    derived_setting_names = ProfileGNNFamily.derived_setting_names | {"transe_steps"}
    parameter_hint = "Lower --set generator_width or --set width."

    def build_model(self, settings: Settings, graph: KnowledgeGraph) -> SelfHier:
        return SelfHier(
            self.build_gnn(settings, graph),
            graph.num_relations,
            num_table_entities=graph.num_entities if _has_entity_table(settings) else 0,
            generator_channels=settings.generator_width,
            num_generator_layers=settings.generator_layers,
            num_sub_relations=settings.sub_relations,
            num_clusters=settings.clusters,
        )

    def derive_defaults(self, graph: KnowledgeGraph, settings: Settings) -> dict[str, Any]:
        if settings.steps is not None:
            budget_limit: float = settings.steps // TRAINING_STEPS_PER_TRANSE_STEP
        else:
            budget_limit = TRANSE_STEPS_PER_MINUTE * (settings.minutes or 0)
        target_steps = TRANSE_EPOCHS * len(graph.train) / TRANSE_BATCH_SIZE + TRANSE_EXTRA_STEPS
        transe_steps = int(min(target_steps, budget_limit, MAX_TRANSE_STEPS))
        return super().derive_defaults(graph, settings) | {"transe_steps": transe_steps}

    def get_search_space(self) -> dict[str, "BaseDistribution"]:
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        return {
            "generator_width": CategoricalDistribution([32, 64, 128]),
            "generator_layers": IntDistribution(1, 3),
            "layers": IntDistribution(2, 8),
            "learning_rate": FloatDistribution(1e-3, 1e-2, log=True),
            "masking": FloatDistribution(0, 0.25),
        }

    def estimate_cost(self, settings: Settings, graph: KnowledgeGraph) -> CostEstimate:
        embedding_bytes = estimate_embedding_bytes(
            graph.num_entities, graph.num_relations, settings.generator_width
        )
        is_full_vocabulary = settings.vocabulary == "full"
        return CostEstimate(
            extra_bytes_per_query=_estimate_bytes_per_query(settings, graph.num_entities),
            bytes_by_hint={
                "Lower --set generator_width.": embedding_bytes,
                "Try --model gnn.": estimate_preprocessing_bytes(len(graph.train)),
            },
            subgraph_hint="Try --set vocabulary=subgraph."
            if is_full_vocabulary
            else CostEstimate.subgraph_hint,
            validation_cost_factor=VALIDATION_COST_FACTOR,
        )

    def count_parameters(self, model: Predictor, settings: Settings, graph: KnowledgeGraph) -> int:
        num_parameters = super().count_parameters(model, settings, graph)
        if _get_transe_steps(settings) > 0:
            # An inverse relation has the negated translation, and so no parameters of its own.
            num_parameters += (graph.num_entities + graph.num_relations) * settings.generator_width
        return num_parameters

    def build_loss(self, model: Predictor, settings: Settings, graph: KnowledgeGraph) -> Loss:
        preprocessor = PathPreprocessor(
            graph,
            edge_ratio=settings.edge_ratio,
            use_rules=settings.rules,
            transe_channels=settings.generator_width,
            transe_steps=_get_transe_steps(settings),
            num_clusters=settings.clusters,
            seed=settings.seed,
        )
        path_loss = PathLoss(
            paths_per_query=settings.paths,
            num_direct_paths=settings.direct,
            label_smoothing=settings.smoothing,
            entity_corruption_rate=settings.masking,
            guidance_weight=settings.guidance_weight,
            alignment_weight=settings.alignment_weight,
        )
        return SelfHierLoss(
            cast(SelfHier, model),
            path_loss=path_loss,
            preprocessor=preprocessor,
            vocabulary_options=_get_vocabulary_options(settings),
            extra_bytes_per_query=_estimate_bytes_per_query(settings, graph.num_entities),
        )

    def build_scorer(
        self,
        model: Predictor,
        settings: Settings,
        context: GraphContext,
        *,
        excluded_triple: np.ndarray | None = None,
        has_run_entities: bool = True,
    ) -> PathScorer:
        model = cast(SelfHier, model)
        proposed_triples = model.accepted_triples if has_run_entities else np.empty((0, 3), np.int64)
        if excluded_triple is not None:
            proposed_triples = proposed_triples[(proposed_triples != excluded_triple).any(axis=1)]
        return _build_path_scorer(settings, model, context, proposed_triples)

    def build_explainer(self, scorer: Scorer) -> Explainer:
        return GeneratedPathExplainer(scorer)

    def build_callbacks(
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> list[Callback]:
        self_verification = SelfVerificationCallback(
            artifacts,
            partial(_build_path_scorer, settings),
            verification_ratio=settings.verification,
            match_validation=settings.match_validation,
        )
        return [*super().build_callbacks(model, settings, graph, artifacts), self_verification]

    def load_artifacts(
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> None:
        super().load_artifacts(model, settings, graph, artifacts)
        cast(SelfHier, model).proposals = load_proposals(artifacts, graph)

    def get_inductive_hint(self, settings: Settings) -> str | None:
        gnn_hint = super().get_inductive_hint(settings)
        if gnn_hint is None and _has_entity_table(settings):
            return "entity_tokens=gnn"
        return gnn_hint

    def get_proposals(self, model: Predictor) -> Proposals | None:
        return cast(SelfHier, model).proposals


def _has_entity_table(settings: Settings) -> bool:
    """Returns whether the entity tokens are trained embeddings instead of GNN states."""
    return settings.entity_tokens == "table"


def _get_transe_steps(settings: Settings) -> int:
    """Returns `transe_steps`, or 0 if no part of the model uses the TransE embeddings."""
    uses_transe = settings.sub_relations > 0 or settings.clusters > 0 or _has_entity_table(settings)
    return settings.transe_steps if uses_transe else 0


def _get_vocabulary_options(settings: Settings) -> VocabularyOptions:
    """Translates the settings `guesses` and `vocabulary`."""
    return VocabularyOptions(
        num_outside_candidates=settings.guesses, is_full_vocabulary=settings.vocabulary == "full"
    )


def _estimate_bytes_per_query(settings: Settings, num_entities: int) -> float:
    """Estimates the generator's memory for one query on a graph with `num_entities` entities."""
    if settings.vocabulary == "full":
        vocabulary_size = num_entities
    else:
        vocabulary_size = settings.get_subgraph_size(num_entities) + settings.guesses
    return estimate_generator_bytes(
        vocabulary_size=vocabulary_size,
        paths_per_query=settings.paths,
        beam_width=settings.beam,
        gnn_channels=settings.width,
        generator_channels=settings.generator_width,
        num_generator_layers=settings.generator_layers,
    )


def _build_path_scorer(
    settings: Settings, model: SelfHier, context: GraphContext, proposed_triples: np.ndarray
) -> PathScorer:
    """Builds a scorer whose paths may take `proposed_triples` [n, 3] in addition to the graph's edges."""
    decoder = BeamSearchDecoder(
        beam_width=settings.beam,
        strategy=settings.manners,
        length_norm=settings.length_norm,
        self_consistency=settings.self_consistency,
    )
    return PathScorer(
        model,
        context,
        proposed_triples,
        decoder=decoder,
        vocabulary_options=_get_vocabulary_options(settings),
        extra_bytes_per_query=_estimate_bytes_per_query(settings, context.num_entities),
    )
