"""The settings of a run. Each is defined once, as a field with its type, range and documentation."""

import dataclasses
import difflib
import enum
import math
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from oneshot.errors import OneshotError
from oneshot.ops.similarity import MIN_BUDGET
from oneshot.sampler.ppr_sampler import SolverName, check_ratio, ratio_to_count

RelationRatios = dict[str, dict[str, list[float]]]

# Giving one setting of a pair resets the other to None.
MUTUALLY_EXCLUSIVE_SETTINGS = (("node_ratio", "max_nodes"), ("minutes", "steps"))
SCALAR_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}


class SettingGroup(enum.Enum):
    """A set of related settings. Each model family lists the groups that apply to it."""

    MODEL = enum.auto()
    SUBGRAPH = enum.auto()
    TRAINING = enum.auto()
    MESSAGE_PASSING = enum.auto()
    PROFILE_GNN = enum.auto()
    PAPER = enum.auto()
    SELFHIER = enum.auto()


@dataclass(frozen=True)
class Range:
    """An interval of valid values, which includes its bounds unless stated otherwise."""

    minimum: float
    maximum: float = math.inf
    exclude_minimum: bool = False
    exclude_maximum: bool = False

    def __contains__(self, value: float) -> bool:
        is_above_minimum = value > self.minimum if self.exclude_minimum else value >= self.minimum
        is_below_maximum = value < self.maximum if self.exclude_maximum else value <= self.maximum
        return is_above_minimum and is_below_maximum

    def __str__(self) -> str:
        lower_bound = f"above {self.minimum:,}" if self.exclude_minimum else f"at least {self.minimum:,}"
        if self.maximum == math.inf:
            return lower_bound
        if not self.exclude_minimum and not self.exclude_maximum:
            return f"from {self.minimum:,} to {self.maximum:,}"
        upper_bound = f"below {self.maximum:,}" if self.exclude_maximum else f"at most {self.maximum:,}"
        return f"{lower_bound} and {upper_bound}"


RATIO_RANGE = Range(0, 1, exclude_minimum=True)


@dataclass(frozen=True, kw_only=True)
class SettingSpec:
    """The metadata of one field of `Settings`. The tables of docs/settings.md are generated from it.

    Attributes:
        group: Determines the model families that the setting applies to.
        description: What the setting means, in Markdown.
        valid_range: The valid values of a numeric setting. None is valid too if the field's type allows it.
        multiple_of: A factor that must divide the value of an integer setting.
        flag: The command-line flag, if the setting has its own.
        derived_default: Describes the default, if `choose_settings` derives it from the graph or the model.
            The field's own default then applies only to a `Settings` that is constructed directly.
        converter: Validates and converts the value of a setting that is not a scalar.
    """

    group: SettingGroup
    description: str
    valid_range: Range | None = None
    multiple_of: int | None = None
    flag: str | None = None
    derived_default: str | None = None
    converter: Callable[[Any], Any] | None = None


def define_setting(
    default: Any, group: SettingGroup, description: str, valid_range: Range | None = None, **options: Any
) -> Any:
    """Returns a dataclass field that carries a `SettingSpec`. A callable `default` is a default factory."""
    spec = SettingSpec(group=group, description=description, valid_range=valid_range, **options)
    if callable(default):
        return dataclasses.field(default_factory=default, metadata={"spec": spec})
    return dataclasses.field(default=default, metadata={"spec": spec})


def _convert_relation_ratios(value: Any) -> RelationRatios:
    """Validates the `relation_ratios` setting and converts its ratios to floats."""
    expected = "relation_ratios must map relation names to {tail: [r_V, r_E], head: [r_V, r_E]}"
    if not isinstance(value, Mapping):
        raise OneshotError(f"{expected}, got {value!r}.")
    relation_ratios: RelationRatios = {}
    for relation, ratios_by_side in value.items():
        message = f"{expected}, got {ratios_by_side!r} for {relation!r}."
        try:
            converted = {
                side: [float(node_ratio), float(edge_ratio)]
                for side, (node_ratio, edge_ratio) in ratios_by_side.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise OneshotError(message) from error
        if converted.keys() - {"head", "tail"}:
            raise OneshotError(message)
        for side, ratios in converted.items():
            for ratio in ratios:
                check_ratio(f"Each ratio in relation_ratios[{relation!r}][{side!r}]", ratio)
        relation_ratios[str(relation)] = converted
    return relation_ratios


def _convert_searched_values(value: Any) -> dict[str, list[Any]]:
    """Validates the `tried` setting and converts each value to the type of the setting that it is for."""
    if not isinstance(value, dict) or not all(isinstance(values, list) for values in value.values()):
        raise OneshotError(f"tried must map setting names to lists of values, got {value!r}.")
    return {name: [convert_setting(name, item) for item in items] for name, items in value.items()}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All options that determine the result of a run.

    `oneshot.train` takes the fields as keyword arguments, and derives several defaults from the graph and the
    model. docs/settings.md lists each field with those defaults.
    """

    model: str = define_setting(
        "gnn",
        SettingGroup.MODEL,
        "The model family: `gnn`, `paper` (the published predictor) or [`selfhier`](selfhier.md) (the path "
        "generator).",
        flag="--model",
    )

    node_ratio: float | None = define_setting(
        0.1,
        SettingGroup.SUBGRAPH,
        "The number of entities in a subgraph as a fraction of all entities (r_V). Giving it clears "
        "`max_nodes`.",
        RATIO_RANGE,
        flag="--rv",
        derived_default="none. `paper`: 0.1 from 3,000 entities",
    )
    max_nodes: int | None = define_setting(
        None,
        SettingGroup.SUBGRAPH,
        "The number of entities in a subgraph. Giving it clears `node_ratio`.",
        Range(1),
        flag="--max-nodes",
        derived_default="500 if dense, else 300 up to 10,000 entities, else 1,000. `paper`: 300 below 3,000 "
        "entities",
    )
    edge_ratio: float = define_setting(
        1.0,
        SettingGroup.SUBGRAPH,
        "The maximum number of edges in a subgraph as a fraction of all edges (r_E).",
        RATIO_RANGE,
        flag="--re",
        derived_default="1; 16 edges per node above 1,000,000 triples, which stays that number of edges on "
        "another graph. `paper`: 1",
    )
    restart: float = define_setting(
        0.15,
        SettingGroup.SUBGRAPH,
        "The probability that PPR's random walk returns to the seed at each step.",
        Range(0.001, 1, exclude_maximum=True),
        derived_default="0.15; 0.4 if dense. `paper`: 0.15",
    )
    solver: SolverName = define_setting(
        "auto", SettingGroup.SUBGRAPH, "The PPR [solver](sampler.md#solvers) of the sampler."
    )
    focus: float = define_setting(
        0.0,
        SettingGroup.SUBGRAPH,
        "The [type-affinity](design.md#the-subgraph) weight: PPR scores are multiplied by 1 + `focus` x "
        "affinity, which favors entities of the type that the query asks for.",
        Range(0, 1_000_000),
        derived_default="50 or 0, chosen on the validation split. `paper`: 0",
    )
    relation_ratios: RelationRatios = define_setting(
        dict,
        SettingGroup.SUBGRAPH,
        "r_V and r_E for individual relations, as [`tune`](tuning.md) writes them.",
        converter=_convert_relation_ratios,
    )

    votes: bool = define_setting(
        True,
        SettingGroup.PROFILE_GNN,
        "Use the [similarity features](design.md#similarity-features).",
    )
    similarity_budget: int = define_setting(
        262_144,
        SettingGroup.PROFILE_GNN,
        "The number of edges that each stage of the similarity features may visit for one query. Longer "
        "lists are sampled. 0 gives exact features, at a cost that grows with the graph's hubs.",
        Range(0, 2**30),
        multiple_of=MIN_BUDGET,
        derived_default="262,144; 16,384 above 2,000,000 triples",
    )
    regressors: int = define_setting(
        0,
        SettingGroup.PROFILE_GNN,
        "The number of frequent attributes that the [regression features](design.md#regression-features) "
        "use. 0 disables them. Try 2048 on a graph with hubs.",
        Range(0, 16_384),
    )
    embedding_width: int = define_setting(
        0,
        SettingGroup.PROFILE_GNN,
        "The dimension of the ComplEx [entity embeddings](design.md#entity-embeddings). 0 disables them.",
        Range(0, 8192),
        multiple_of=2,
    )
    embedding_decay: float = define_setting(
        0.003, SettingGroup.PROFILE_GNN, "The weight of the embeddings' N3 regularizer.", Range(0, 10)
    )

    width: int = define_setting(
        32,
        SettingGroup.MESSAGE_PASSING,
        "The number of hidden channels of the node states.",
        Range(1, 1024),
        derived_default="32. `paper`: 64",
    )
    attention: int = define_setting(
        8, SettingGroup.MESSAGE_PASSING, "The number of hidden channels of the edge gate.", Range(1, 256)
    )
    layers: int = define_setting(
        6,
        SettingGroup.MESSAGE_PASSING,
        "The number of message-passing layers, which is the number of hops that messages travel.",
        Range(1, 32),
        derived_default="6; 4 if dense. `paper`: 8",
    )
    dropout: float = define_setting(
        0.0,
        SettingGroup.MESSAGE_PASSING,
        "The dropout probability on the final states (`gnn`) or on the GRU's input (`paper`).",
        Range(0, 0.9),
    )
    message: Literal["gated", "redgnn", "drum", "nbfnet"] = define_setting(
        "gated",
        SettingGroup.MESSAGE_PASSING,
        "The message function. `gated`: gate ⊙ h ⊙ e_r. `redgnn`: gate ⊙ (h + e_r). `drum`: h ⊙ e_q. "
        "`nbfnet`: h ⊙ e_r, with e_r computed from the query.",
    )
    aggregation: Literal["sum", "mean", "max"] = define_setting(
        "sum", SettingGroup.MESSAGE_PASSING, "The reduction over the messages of the nodes reached so far."
    )

    activation: Literal["identity", "relu", "tanh"] = define_setting(
        "relu", SettingGroup.PAPER, "The activation applied to the aggregated messages."
    )
    start: Literal["binary", "relation"] = define_setting(
        "binary",
        SettingGroup.PAPER,
        "The initial state of the root: all ones (`binary`) or an embedding of the query relation.",
    )
    shortcut: bool = define_setting(
        False, SettingGroup.PAPER, "Use a residual connection: add each node's state to its messages."
    )
    concat: bool = define_setting(
        True, SettingGroup.PAPER, "Compute the score from the states of all layers, not only the last."
    )
    readout: Literal["linear", "dot"] = define_setting(
        "linear",
        SettingGroup.PAPER,
        "Score a node by a learned vector (`linear`) or by the dot product with the root's state.",
    )

    generator_width: int = define_setting(
        64,
        SettingGroup.SELFHIER,
        "The number of hidden channels of each path Transformer, which has four attention heads.",
        Range(4, 1024),
        multiple_of=4,
    )
    generator_layers: int = define_setting(
        1, SettingGroup.SELFHIER, "The number of layers of each path Transformer.", Range(1, 32)
    )
    vocabulary: Literal["subgraph", "full"] = define_setting(
        "subgraph",
        SettingGroup.SELFHIER,
        "The entities that a path may contain. `full` is all entities, without the token-type constraint: "
        "tokens of the wrong type receive probability, although beam search drops them.",
    )
    guesses: int = define_setting(
        64, SettingGroup.SELFHIER, "The number of out-of-subgraph candidates per query.", Range(0, 10_000)
    )
    entity_tokens: Literal["gnn", "table"] = define_setting(
        "gnn",
        SettingGroup.SELFHIER,
        "The source of the entity token embeddings: the GNN's states, or a `table` that is initialized from "
        "TransE and shared by R, E and S. A table grows with the graph and cannot score new entities.",
    )
    rules: bool = define_setting(True, SettingGroup.SELFHIER, "Select the training paths by mined rules.")
    paths: int = define_setting(
        2, SettingGroup.SELFHIER, "The number of training paths per query in a step.", Range(1, 64)
    )
    direct: int = define_setting(
        0,
        SettingGroup.SELFHIER,
        "How many of a triple's six target paths are always the triple itself. It helps where an answer has "
        "more paths than the beam holds, and puts more edges that the graph lacks into explanations.",
        Range(0, 6),
    )
    transe_steps: int = define_setting(
        1000,
        SettingGroup.SELFHIER,
        "The number of TransE pretraining steps. 0 leaves the vectors random.",
        Range(0, 10_000_000),
        derived_default="30 epochs, limited to about 1/30 of the budget",
    )
    sub_relations: int = define_setting(
        3, SettingGroup.SELFHIER, "The number of sub-relations per relation. 0 omits network S.", Range(0, 16)
    )
    clusters: int = define_setting(
        50, SettingGroup.SELFHIER, "The number of entity clusters. 0 omits network C.", Range(0, 1000)
    )
    guidance_weight: float = define_setting(
        0.1, SettingGroup.SELFHIER, "The weight of the losses of networks S and C.", Range(0, 100)
    )
    alignment_weight: float = define_setting(
        0.01, SettingGroup.SELFHIER, "The weight of the alignment losses.", Range(0, 100)
    )
    smoothing: float = define_setting(
        0.0,
        SettingGroup.SELFHIER,
        "Label smoothing: the fraction of a target that is spread over all tokens of its type.",
        Range(0, 0.99),
    )
    masking: float = define_setting(
        0.0,
        SettingGroup.SELFHIER,
        "The probability that an intermediate entity of a training path is replaced by a random one.",
        Range(0, 0.9),
    )
    beam: int = define_setting(32, SettingGroup.SELFHIER, "The beam width.", Range(1, 2048))
    manners: Literal["all", "r", "e", "alternate"] = define_setting(
        "all", SettingGroup.SELFHIER, "The decoding strategy. `all` aggregates the other three."
    )
    length_norm: bool = define_setting(
        False,
        SettingGroup.SELFHIER,
        "Divide a path's log-probability by its number of hops. Path weights are then not probabilities.",
    )
    self_consistency: bool = define_setting(
        True,
        SettingGroup.SELFHIER,
        "Score an entity by the sum over its paths. If false, only its best path counts.",
    )
    verification: float = define_setting(
        0.1,
        SettingGroup.SELFHIER,
        "The number of self-verification queries as a fraction of the run's training queries. 0 disables "
        "self-verification.",
        Range(0, 0.3),
    )

    precision: Literal["mixed", "float32"] = define_setting(
        "mixed",
        SettingGroup.TRAINING,
        "The [precision](gpu.md#precision) of training on a GPU. `mixed` allows TF32 matrix products.",
    )
    batch_size: int = define_setting(
        32,
        SettingGroup.TRAINING,
        "The number of queries in a step.",
        Range(1, 65_536),
        derived_default="32; 16 above 50,000 entities per subgraph. `paper`: 16. "
        "`gnn` [on a GPU](gpu.md#batch-size): up to 256",
    )
    learning_rate: float = define_setting(
        5e-3,
        SettingGroup.TRAINING,
        "The peak learning rate. It is reached at 2% of the budget and decays to zero over the second half. "
        "`gnn` multiplies it by 8 for its relation embeddings.",
        Range(0, 10),
        derived_default="0.005. `paper`: 0.001. `gnn` [on a GPU](gpu.md#batch-size): up to 0.014",
    )
    weight_decay: float = define_setting(
        0.0,
        SettingGroup.TRAINING,
        "Adam's coupled L2 penalty, relative to the mean loss of a batch.",
        Range(0, 10),
        derived_default="0; 5e-5 if small. `paper`: 0",
    )
    hidden_share: float = define_setting(
        0.05,
        SettingGroup.TRAINING,
        "The fraction of the training triples that a masking round selects, before trivial triples are "
        "[subsampled](design.md#training).",
        Range(1e-6, 0.5),
        derived_default="0.03; 0.1 if small. `paper`: 0.05",
    )
    relation_exponent: float = define_setting(
        1.0,
        SettingGroup.TRAINING,
        "Relations are [queried](design.md#training) in proportion to their number of triples to this power. "
        "Below 1, rare relations get more of the training.",
        Range(0, 1),
    )
    cut_off: float = define_setting(
        0.0,
        SettingGroup.TRAINING,
        "The number of additional triples that a masking round removes per selected triple, to "
        "[disconnect small components](design.md#cold-start).",
        Range(0, 10),
        derived_default="0.2. `paper`: 0",
    )
    cut_off_answers: bool = define_setting(
        False,
        SettingGroup.TRAINING,
        "Also train on the queries whose answer is in a disconnected component, "
        "[at a cost](results.md#cold-start) to other queries.",
    )
    match_validation: bool = define_setting(
        True,
        SettingGroup.TRAINING,
        "[Adapt training](training.md#what-validation-decides) to the validation split: which parallel edges "
        "are masked, which triples are subsampled, and which of SelfHier's proposals are accepted. The "
        "packaged OGB configs and `submit` set it to false.",
    )
    minutes: float | None = define_setting(
        None,
        SettingGroup.TRAINING,
        "The [budget](training.md#oneshot-train) in wall-clock time. Giving it clears `steps`.",
        Range(0.001, 1_000_000),
        flag="--minutes",
    )
    steps: int | None = define_setting(
        None,
        SettingGroup.TRAINING,
        "The [budget](training.md#oneshot-train) in optimizer steps. Giving it clears `minutes`.",
        Range(0, 10**12),
        flag="--steps",
        derived_default="4 epochs, clamped to between 3,000 and 20,000 steps, but at least 1/6 epoch",
    )
    max_hours: float | None = define_setting(
        None,
        SettingGroup.TRAINING,
        "Fits the run into this time if `steps` would take longer.",
        Range(1e-5, 100_000),
        derived_default="6 if neither `minutes` nor `steps` is given",
    )
    early_stop: bool = define_setting(
        False,
        SettingGroup.TRAINING,
        "[Stop](training.md#oneshot-train) when the validation MRR no longer improves.",
        derived_default="true unless `steps` is given",
    )
    seed: int = define_setting(
        0, SettingGroup.TRAINING, "The seed of all random streams.", Range(0, 2**32 - 1), flag="--seed"
    )
    tried: dict[str, list[Any]] = define_setting(
        dict,
        SettingGroup.TRAINING,
        "The values that were searched for each tuned setting, as `tune` writes them. They do not affect "
        "training, and are listed in a [submission](ogb.md#submitting).",
        converter=_convert_searched_values,
    )

    def __post_init__(self) -> None:
        for name in SETTING_SPECS:
            _check_value(name, getattr(self, name))

    @property
    def sampler_options(self) -> dict[str, Any]:
        """The keyword arguments of `PPRSampler`."""
        return {
            "node_ratio": 1.0 if self.node_ratio is None else self.node_ratio,
            "max_nodes": self.max_nodes,
            "edge_ratio": self.edge_ratio,
            "restart": self.restart,
            "solver": self.solver,
        }

    @property
    def time_limit(self) -> float | None:
        """The maximum duration of the run in minutes, or None if only `steps` limits it."""
        limits = []
        if self.minutes is not None:
            limits.append(self.minutes)
        if self.max_hours is not None:
            limits.append(60 * self.max_hours)
        return min(limits, default=None)

    def get_subgraph_size(self, num_entities: int) -> int:
        """Returns K, the maximum number of entities in a subgraph of a graph with `num_entities`."""
        subgraph_size = self.max_nodes or ratio_to_count(self.node_ratio or 1, num_entities)
        return min(subgraph_size, num_entities)

    def to_dict(self) -> dict[str, Any]:
        """Returns a copy of all settings by name. The names are public, so they are also the stored keys."""
        return dataclasses.asdict(self)

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Settings":
        """Returns a copy with `overrides` applied, and with the settings that they supersede reset.

        It does not check that the overrides apply to the model: `config_loader.apply_overrides` does.

        Args:
            overrides: New values by setting name. Numbers may be given as strings.

        Raises:
            OneshotError: If a name is unknown, a value is invalid, or two overrides exclude each other.
        """
        changes = {name: convert_setting(name, value) for name, value in overrides.items()}
        if changes.keys() & {"node_ratio", "max_nodes", "edge_ratio"}:
            # Earlier per-relation ratios would otherwise take precedence over the new value.
            changes.setdefault("relation_ratios", {})
        if changes.get("minutes") is not None or changes.get("steps") is not None:
            # max_hours belongs to the budget that is being replaced.
            changes.setdefault("max_hours", None)
        for first_name, second_name in MUTUALLY_EXCLUSIVE_SETTINGS:
            first_value = changes.get(first_name)
            second_value = changes.get(second_name)
            if first_value is not None and second_value is not None:
                raise OneshotError(
                    f"Give {first_name} or {second_name}, not both: got {first_name}={first_value} and "
                    f"{second_name}={second_value}."
                )
            if first_value is not None or second_value is not None:
                changes |= {first_name: first_value, second_name: second_value}
        return Settings(**self.to_dict() | changes)


SETTING_SPECS: dict[str, SettingSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(Settings)
}
_SETTING_TYPES = typing.get_type_hints(Settings)


def get_setting_choices(name: str) -> tuple[Any, ...]:
    """Returns the valid values of a categorical or boolean setting, and () for any other setting."""
    setting_type = _SETTING_TYPES[name]
    if typing.get_origin(setting_type) is Literal:
        return typing.get_args(setting_type)
    return (False, True) if setting_type is bool else ()


def convert_setting(name: str, value: Any) -> Any:
    """Validates `value` for the setting `name`, and returns it in the type of that setting.

    Numbers may be given as strings, because YAML parses 1e-4 as a string.

    Raises:
        OneshotError: If there is no such setting, or if the value has the wrong type or is out of range.
    """
    if name not in SETTING_SPECS:
        close_names = difflib.get_close_matches(str(name), SETTING_SPECS, n=1)
        if close_names:
            raise OneshotError(f"There is no setting {name!r}. Did you mean {close_names[0]}?")
        raise OneshotError(f"There is no setting {name!r}. The settings are {', '.join(SETTING_SPECS)}.")
    converter = SETTING_SPECS[name].converter
    if converter is not None:
        return converter(value)
    if typing.get_origin(_SETTING_TYPES[name]) is not Literal:
        value = _convert_scalar(name, value)
    _check_value(name, value)
    return value


def _convert_scalar(name: str, value: Any) -> Any:
    """Converts `value` to the type of the setting `name`, if that loses no information."""
    allowed_types = typing.get_args(_SETTING_TYPES[name]) or (_SETTING_TYPES[name],)
    if type(value) in allowed_types:
        return value
    target_type = allowed_types[0]
    if target_type is str and isinstance(value, str):
        return str(value)
    if target_type in (int, float) and not isinstance(value, bool):
        try:
            number = float(value)
        except (TypeError, ValueError):
            number = math.nan
        if math.isfinite(number) and target_type(number) == number:
            return target_type(number)
    raise OneshotError(f"{name} must be {SCALAR_TYPE_DESCRIPTIONS[target_type]}, got {value!r}.")


def _check_value(name: str, value: Any) -> None:
    """Raises an error unless `value` satisfies the choices, range and factor of the setting `name`."""
    spec = SETTING_SPECS[name]
    if typing.get_origin(_SETTING_TYPES[name]) is Literal:
        choices = get_setting_choices(name)
        if value not in choices:
            raise OneshotError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")
    if value is None:
        return
    label = f"{name} ({spec.flag})" if spec.flag and spec.flag != f"--{name}" else name
    if spec.valid_range is not None and value not in spec.valid_range:
        raise OneshotError(f"{label} must be {spec.valid_range}, got {value}.")
    if spec.multiple_of is not None and value % spec.multiple_of:
        raise OneshotError(f"{label} must be a multiple of {spec.multiple_of}, got {value}.")
