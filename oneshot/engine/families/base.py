"""The interface between a model and the workflows that train, load and query it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.engine.settings import SETTING_SPECS, SettingGroup, Settings
from oneshot.explain.explainer import Explainer
from oneshot.explain.path_attribution import EdgeAblationExplainer
from oneshot.features import GraphContext
from oneshot.models import Predictor, Scorer
from oneshot.selfhier.proposals import Proposals
from oneshot.training.callback import Callback
from oneshot.training.checkpoint import ArtifactStore
from oneshot.training.loss import Loss

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# Every family has these settings, because the sampler and the trainer are shared.
SHARED_SETTING_GROUPS = frozenset({SettingGroup.MODEL, SettingGroup.SUBGRAPH, SettingGroup.TRAINING})

SMALL_GRAPH_TRIPLES = 30_000  # Below this size, a model overfits within a minute.
DENSE_TRIPLES_PER_ENTITY = 5  # Above this, the defaults are fewer layers and a higher restart probability.
LARGE_GRAPH_ENTITIES = 10_000  # Above this, a sparse graph gets larger subgraphs.
COLD_START_RATIO = 0.2  # The default of `cut_off`: cold-start edges per regular target.
# Above this size, subgraphs need an edge limit: hubs have too many edges among them.
EDGE_LIMIT_MIN_TRIPLES = 1_000_000
MAX_EDGES_PER_NODE = 16


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    """The memory and time that a model needs in addition to its GNN and its candidate features.

    Attributes:
        extra_bytes_per_query: The memory for each query of a micro-batch, in training or in scoring.
        bytes_by_hint: The memory that is held once per job. Each key is a sentence that tells the user how to
            reduce that part, and is shown if it is the largest part of a job that does not fit.
        subgraph_hint: The corresponding sentence for the memory per query.
        validation_cost_factor: The cost of a validation query divided by that of a training query, relative
            to the same quotient for a plain GNN. The validation sample is smaller by this factor.
    """

    extra_bytes_per_query: float = 0.0
    bytes_by_hint: dict[str, float] = field(default_factory=dict)
    subgraph_hint: str = "Lower --rv or --max-nodes."
    validation_cost_factor: float = 1.0


class ModelFamily(ABC):
    """Translates `Settings` into a model and the objects that train, score and explain it.

    The defaults describe a plain GNN that is trained with the sampled softmax loss, so a subclass only has to
    implement `build_model`. To register it, add an instance to `MODEL_FAMILIES`.

    Attributes:
        setting_groups: The groups of settings that apply, in addition to `SHARED_SETTING_GROUPS`.
        inherited_config_names: Other families whose packaged configs are read before this family's own.
        derived_setting_names: Settings whose defaults depend on the subgraph size or the budget. `tune`
            leaves them out of its config, so that `train` derives them again.
        chooses_focus: Whether the default of `focus`, the type-affinity weight, is chosen on the validation
            split. Otherwise it is 0.
        scales_batch_on_gpu: Whether the default batch is larger on a GPU; see `scale_batch_for_gpu`.
        parameter_hint: A sentence that tells the user how to reduce the memory of the parameters.

    Example:
        >>> class MyFamily(ModelFamily):
        ...     def build_model(self, settings, graph):
        ...         return MyGNN(graph.num_relations, hidden_channels=settings.width)
        >>> MODEL_FAMILIES["my-gnn"] = MyFamily()  # doctest: +SKIP
    """

    setting_groups: frozenset[SettingGroup] = frozenset({SettingGroup.MESSAGE_PASSING})
    inherited_config_names: tuple[str, ...] = ()
    derived_setting_names: frozenset[str] = frozenset({"edge_ratio", "early_stop"})
    chooses_focus: bool = True
    scales_batch_on_gpu: bool = False
    parameter_hint: str = "Lower --set width or --set layers."

    @property
    def setting_names(self) -> frozenset[str]:
        """The names of the settings that apply to this family. run.json stores only these."""
        groups = SHARED_SETTING_GROUPS | self.setting_groups
        return frozenset(name for name, spec in SETTING_SPECS.items() if spec.group in groups)

    @abstractmethod
    def build_model(self, settings: Settings, graph: KnowledgeGraph) -> Predictor:
        """Builds an untrained model on the CPU. The caller has seeded PyTorch's global generator."""

    def get_defaults(self, graph: KnowledgeGraph) -> dict[str, Any]:
        """Returns the defaults that depend only on `graph`. Configs and the user's settings override them."""
        num_triples = len(graph.train)
        defaults: dict[str, Any] = {"cut_off": COLD_START_RATIO}
        if num_triples < SMALL_GRAPH_TRIPLES:
            # Masking more edges varies the graph more, which delays overfitting.
            defaults |= {"weight_decay": 5e-5, "hidden_share": 0.1}
        else:
            # A large graph trains best when it is nearly complete.
            defaults |= {"hidden_share": 0.03}
        if num_triples > DENSE_TRIPLES_PER_ENTITY * graph.num_entities:
            # Paths are short in a dense graph, and a missing edge has alternatives.
            defaults |= {"max_nodes": 500, "layers": 4, "restart": 0.4}
        else:
            max_nodes = 1000 if graph.num_entities > LARGE_GRAPH_ENTITIES else 300
            defaults |= {"max_nodes": max_nodes, "layers": 6}
        return {name: value for name, value in defaults.items() if name in self.setting_names}

    def derive_defaults(self, graph: KnowledgeGraph, settings: Settings) -> dict[str, Any]:
        """Returns the defaults that depend on the subgraph size or the budget, which `settings` has fixed."""
        num_triples = len(graph.train)
        if num_triples <= EDGE_LIMIT_MIN_TRIPLES:
            return {}
        max_edges = MAX_EDGES_PER_NODE * settings.get_subgraph_size(graph.num_entities)
        return {"edge_ratio": min(max_edges / num_triples, 1.0)}

    def get_search_space(self) -> dict[str, "BaseDistribution"]:
        """Returns the distribution of each setting that `tune` searches."""
        from optuna.distributions import FloatDistribution  # Only `tune` needs Optuna.

        return {"learning_rate": FloatDistribution(1e-3, 2e-2, log=True)}

    def estimate_cost(self, settings: Settings, graph: KnowledgeGraph) -> CostEstimate:
        """Estimates the memory and time that the model needs in addition to its GNN and its features."""
        return CostEstimate()

    def count_parameters(self, model: Predictor, settings: Settings, graph: KnowledgeGraph) -> int:
        """Counts all trained parameters, including those that features keep outside the `state_dict`."""
        num_model_parameters = sum(parameter.numel() for parameter in model.parameters())
        num_feature_parameters = sum(
            feature.count_parameters(graph.num_entities, graph.num_relations) for feature in model.features
        )
        return num_model_parameters + num_feature_parameters

    def build_loss(self, model: Predictor, settings: Settings, graph: KnowledgeGraph) -> Loss:
        """Builds the training loss."""
        return Loss(model)

    def build_scorer(
        self,
        model: Predictor,
        settings: Settings,
        context: GraphContext,
        *,
        excluded_triple: np.ndarray | None = None,
        has_run_entities: bool = True,
    ) -> Scorer:
        """Builds the scorer for validation, evaluation and prediction.

        Args:
            model: The model that `build_model` built, on the device of `context`.
            settings: The settings of the run.
            context: The message-passing graph.
            excluded_triple: A triple that is being explained, shape [3]. `context` already lacks it, and a
                model that adds its own edges to the graph must not add this one.
            has_run_entities: Whether the entity ids of the training graph are valid in `context`.
        """
        return Scorer(model, context)

    def build_explainer(self, scorer: Scorer) -> Explainer:
        """Builds the explainer for a scorer that `build_scorer` returned."""
        return EdgeAblationExplainer(scorer)

    def build_callbacks(
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> list[Callback]:
        """Builds the trainer callbacks for additional training stages, which may save `artifacts`.

        The name of each artifact must be in `oneshot.engine.run_directory.ARTIFACT_NAMES`.
        """
        return []

    def load_artifacts(  # noqa: B027 (optional hook)
        self, model: Predictor, settings: Settings, graph: KnowledgeGraph, artifacts: ArtifactStore
    ) -> None:
        """Loads what the callbacks saved into `model`, when a run is opened for inference."""

    def get_inductive_hint(self, settings: Settings) -> str | None:
        """Returns the `--set` argument that disables per-entity weights, or None if the model has none."""
        return None

    def get_proposals(self, model: Predictor) -> Proposals | None:
        """Returns the new triples that the model proposed during training, if any."""
        return None
