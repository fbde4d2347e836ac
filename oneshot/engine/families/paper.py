"""The model family `paper`."""

from typing import TYPE_CHECKING, Any

from oneshot.data import KnowledgeGraph
from oneshot.engine.families.base import ModelFamily
from oneshot.engine.settings import SettingGroup, Settings, get_setting_choices
from oneshot.models import PaperPredictor, Predictor

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# Below this size, the default node_ratio leaves most answers outside the subgraph, where the score is zero.
NODE_RATIO_MIN_ENTITIES = 3000
CATEGORICAL_SEARCH_SETTINGS = (
    "message",
    "aggregation",
    "activation",
    "start",
    "shortcut",
    "concat",
    "readout",
)


class PaperFamily(ModelFamily):
    """The predictor of Zhou et al., "Less is More" (ICLR 2024), on plain PPR subgraphs."""

    setting_groups = frozenset({SettingGroup.MESSAGE_PASSING, SettingGroup.PAPER})
    chooses_focus = False

    def build_model(self, settings: Settings, graph: KnowledgeGraph) -> Predictor:
        return PaperPredictor(
            graph.num_relations,
            hidden_channels=settings.width,
            attention_channels=settings.attention,
            num_layers=settings.layers,
            activation=settings.activation,
            root_init=settings.start,
            residual=settings.shortcut,
            concat=settings.concat,
            readout=settings.readout,
            dropout=settings.dropout,
            message=settings.message,
            aggregation=settings.aggregation,
        )

    def get_defaults(self, graph: KnowledgeGraph) -> dict[str, Any]:
        defaults = {"width": 64, "layers": 8, "batch_size": 16, "learning_rate": 1e-3}
        if graph.num_entities < NODE_RATIO_MIN_ENTITIES:
            defaults["max_nodes"] = 300
        return defaults

    def derive_defaults(self, graph: KnowledgeGraph, settings: Settings) -> dict[str, Any]:
        return {}  # The subgraphs keep all their edges, whatever the size of the graph.

    def get_search_space(self) -> dict[str, "BaseDistribution"]:
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        search_space: dict[str, BaseDistribution] = {
            "width": CategoricalDistribution([16, 32, 64, 128, 256]),
            "attention": CategoricalDistribution([2, 8, 16, 64]),
            "layers": IntDistribution(4, 10),
            "learning_rate": FloatDistribution(1e-4, 1e-2, log=True),
            "dropout": FloatDistribution(0, 0.2),
        }
        for name in CATEGORICAL_SEARCH_SETTINGS:
            search_space[name] = CategoricalDistribution(get_setting_choices(name))
        return search_space
