"""The model families. An entry in `MODEL_FAMILIES` makes its name a valid value of the `model` setting."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from oneshot.data import KnowledgeGraph
from oneshot.engine.families.base import CostEstimate, ModelFamily
from oneshot.engine.families.gnn import ProfileGNNFamily
from oneshot.engine.families.paper import PaperFamily
from oneshot.engine.families.selfhier import SelfHierFamily
from oneshot.engine.settings import Settings
from oneshot.errors import OneshotError
from oneshot.features import GraphContext
from oneshot.formatting import format_memory_shortage
from oneshot.models import Predictor, Scorer
from oneshot.runtime.memory import get_available_memory

__all__ = [
    "MODEL_FAMILIES",
    "CostEstimate",
    "ModelFamily",
    "PaperFamily",
    "ProfileGNNFamily",
    "SelfHierFamily",
    "build_model",
    "build_scorer",
    "check_family_settings",
    "count_parameters",
    "get_applicable_settings",
    "get_model_family",
]

MODEL_FAMILIES: dict[str, ModelFamily] = {
    "gnn": ProfileGNNFamily(),
    "paper": PaperFamily(),
    "selfhier": SelfHierFamily(),
}
# PyTorch's default generator and parameter hooks are global, so only one thread may build a model at a time.
_BUILD_LOCK = threading.Lock()


def get_model_family(name: str) -> ModelFamily:
    """Returns the family for the value `name` of the `model` setting."""
    if name not in MODEL_FAMILIES:
        raise OneshotError(f"model must be one of {', '.join(MODEL_FAMILIES)}, got {name!r}.")
    return MODEL_FAMILIES[name]


def get_applicable_settings(settings: Settings) -> dict[str, Any]:
    """Returns the settings that apply to the family of `settings.model`, by name."""
    setting_names = get_model_family(settings.model).setting_names
    return {name: value for name, value in settings.to_dict().items() if name in setting_names}


def check_family_settings(settings: Settings, explicit_names: Collection[str] = ()) -> None:
    """Raises an error if a setting that does not apply to `settings.model` was given or changed.

    Args:
        settings: The settings to check.
        explicit_names: The settings that the user gave, which are rejected even if they equal their defaults.
    """
    setting_names = get_model_family(settings.model).setting_names
    defaults = Settings().to_dict()
    for name, value in settings.to_dict().items():
        if name in setting_names or (value == defaults[name] and name not in explicit_names):
            continue
        model_names = [model for model, family in MODEL_FAMILIES.items() if name in family.setting_names]
        raise OneshotError(
            f"{name} is an option of --model {' or '.join(model_names)} only, got {name}={value!r} with "
            f"--model {settings.model}. Remove that setting."
        )


def build_model(settings: Settings, graph: KnowledgeGraph) -> Predictor:
    """Builds the model on the CPU, initialized from `settings.seed`. The global generator is unchanged.

    Raises:
        OneshotError: If the parameters alone exceed the available memory.
    """
    family = get_model_family(settings.model)
    with _BUILD_LOCK, torch.random.fork_rng(devices=[]), _limit_parameter_bytes(family.parameter_hint):
        torch.default_generator.manual_seed(settings.seed)
        return family.build_model(settings, graph)


def build_scorer(model: Predictor, settings: Settings, context: GraphContext) -> Scorer:
    """Builds the scorer of `model` on `context`, which must have the entities of the training graph."""
    return get_model_family(settings.model).build_scorer(model, settings, context)


def count_parameters(model: Predictor, settings: Settings, graph: KnowledgeGraph) -> int:
    """Counts all trained parameters of `model`, including those of its features."""
    return get_model_family(settings.model).count_parameters(model, settings, graph)


@contextmanager
def _limit_parameter_bytes(hint: str) -> Iterator[None]:
    """Raises an error with `hint` once the parameters created in the block exceed the available memory.

    The memory plan needs a model, but a cgroup would kill the process while it builds one that is too large.
    A module registers a parameter before it initializes the values, so no page of it is resident yet.
    """
    available = get_available_memory()
    parameter_bytes = 0

    def add_parameter(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> None:
        nonlocal parameter_bytes
        parameter_bytes += parameter.nbytes
        if parameter_bytes > available.num_bytes:
            shortage = format_memory_shortage("A part of the model", parameter_bytes, available.num_bytes)
            raise OneshotError(f"{shortage}{available.limit_description} {hint}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(add_parameter):
        yield
