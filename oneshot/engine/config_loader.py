"""Resolves the settings of a run: derived defaults, then a packaged config, then the user's overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from oneshot.data import KnowledgeGraph
from oneshot.engine.defaults import (
    FOCUS,
    choose_default_budget,
    choose_focus,
    derive_training_defaults,
    scale_batch_for_gpu,
)
from oneshot.engine.families import MODEL_FAMILIES, check_family_settings, get_model_family
from oneshot.engine.migrations import IMPLICIT_SETTINGS
from oneshot.engine.settings import SETTING_SPECS, Settings, convert_setting
from oneshot.errors import OneshotError
from oneshot.files import PathLike, expand_path

Overrides = Mapping[str, Any]

# A value for any of these was chosen for a certain batch size, so it keeps a GPU from changing the batch.
BATCH_SETTING_NAMES = frozenset({"batch_size", "learning_rate", "steps"})

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel contains the configs inside the package. In a checkout they are next to it.
PACKAGED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not PACKAGED_CONFIG_DIRECTORY.is_dir():
    PACKAGED_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parent / "configs"


def read_config(path: Path) -> dict[str, Any]:
    """Reads the settings in a YAML file, without validating them.

    Args:
        path: The file. NAME or configs/NAME refers to a packaged config if no such file exists.
    """
    packaged_path = PACKAGED_CONFIG_DIRECTORY / path.name
    if not path.exists() and path.parent in (Path(), Path("configs")) and packaged_path.is_file():
        path = packaged_path
    try:
        config = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise OneshotError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise OneshotError(
            f"{path} must contain one 'name: value' line for each setting, got a {type(config).__name__}."
        )
    return config


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Parses and validates the arguments of `--set`.

    Example:
        >>> parse_assignments(["width=64", "votes=false"])
        {'width': 64, 'votes': False}
    """
    overrides = {}
    for assignment in assignments:
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise OneshotError(f"--set takes KEY=VALUE, got {assignment!r}.")
        value = {"true": True, "false": False}.get(text.lower(), text)
        overrides[name] = convert_setting(name, value)
    return overrides


def collect_overrides(config: PathLike | None, options: Overrides) -> list[dict[str, Any]]:
    """Returns the overrides from the file `config` and those from `options`, in that order.

    A value of None means that the setting was not given, and is dropped.
    """
    file_overrides = read_config(expand_path(config)) if config else {}
    return [_drop_none_values(file_overrides), _drop_none_values(options)]


def apply_overrides(settings: Settings, overrides: Overrides) -> Settings:
    """Returns `settings` with `overrides` applied, after checking that they apply to the model."""
    settings = settings.with_overrides(overrides)
    check_family_settings(settings, () if _lists_all_models(overrides, settings.model) else overrides.keys())
    return settings


def check_overrides(*overrides: Overrides) -> None:
    """Raises an error for invalid overrides. It needs no graph, so it can run before one is loaded."""
    _apply_all_overrides(Settings(model=get_model_name(overrides)), overrides)


def choose_settings(
    graph: KnowledgeGraph, dataset_name: str | None, *overrides: Overrides, on_gpu: bool = False
) -> Settings:
    """Resolves the settings of a new run. All defaults that depend on the graph are derived here.

    Args:
        graph: The graph to train on.
        dataset_name: The registered name of the dataset, if any, which selects the packaged configs.
        overrides: The user's settings. Later ones take precedence.
        on_gpu: Whether the run trains on a GPU with Triton's kernels, which may get a larger batch.

    Returns:
        Settings that always have a budget.
    """
    model_name = get_model_name(overrides)
    family = get_model_family(model_name)
    packaged_configs = _read_packaged_configs(dataset_name, (*family.inherited_config_names, model_name))
    all_overrides = (*packaged_configs, *overrides)
    settings = _apply_all_overrides(Settings(model=model_name), (family.get_defaults(graph), *all_overrides))

    # The remaining defaults depend on other settings, so they are derived after the overrides are applied.
    explicit_names = {name for source in all_overrides for name in _drop_none_values(source)}

    def apply_defaults(settings: Settings, defaults: Overrides) -> Settings:
        changes = {name: value for name, value in defaults.items() if name not in explicit_names}
        return replace(settings, **changes)

    settings = apply_defaults(settings, derive_training_defaults(graph, settings))
    if settings.minutes is None and settings.steps is None:
        settings = apply_defaults(settings, choose_default_budget(graph, settings.batch_size))
    settings = apply_defaults(settings, family.derive_defaults(graph, settings))
    if on_gpu and family.scales_batch_on_gpu and not explicit_names & BATCH_SETTING_NAMES:
        settings = scale_batch_for_gpu(graph, settings)
    if family.chooses_focus and "focus" not in explicit_names:
        settings = replace(settings, focus=choose_focus(graph, settings))
    return settings


def list_searched_defaults(dataset_name: str | None, *overrides: Overrides) -> dict[str, list[Any]]:
    """Returns the values that `choose_settings` compares on the validation split, by setting name."""
    model_name = get_model_name(overrides)
    family = get_model_family(model_name)
    packaged_configs = _read_packaged_configs(dataset_name, (*family.inherited_config_names, model_name))
    has_explicit_focus = any(source.get("focus") is not None for source in (*packaged_configs, *overrides))
    if has_explicit_focus or not family.chooses_focus:
        return {}
    return {"focus": [0.0, FOCUS]}


def _lists_all_models(overrides: Overrides, model_name: str) -> bool:
    """Returns whether `overrides` lists all settings of the other models, and so is not a choice of them.

    `Settings.to_dict` lists them, and so does a config that `tune` wrote in 0.1.0, except for derived and
    newer ones.
    """
    other_names = SETTING_SPECS.keys() - get_model_family(model_name).setting_names
    derived_names = {name for family in MODEL_FAMILIES.values() for name in family.derived_setting_names}
    return other_names - derived_names - IMPLICIT_SETTINGS.keys() <= overrides.keys()


def get_model_name(overrides: Sequence[Overrides]) -> str:
    """Returns the last `model` in `overrides`, or the default."""
    for source in reversed(overrides):
        if "model" in source:
            return convert_setting("model", source["model"])
    return Settings.model


def _read_packaged_configs(dataset_name: str | None, config_names: Sequence[str]) -> list[dict[str, Any]]:
    """Reads those of the files `<dataset_name>-<config name>.yaml` that exist."""
    if not dataset_name:
        return []
    paths = [PACKAGED_CONFIG_DIRECTORY / f"{dataset_name.lower()}-{name}.yaml" for name in config_names]
    return [read_config(path) for path in paths if path.is_file()]


def _apply_all_overrides(settings: Settings, overrides: Sequence[Overrides]) -> Settings:
    """Applies `overrides` in order. The model of `settings` is already resolved, and stays."""
    for source in overrides:
        settings = apply_overrides(settings, {**source, "model": settings.model})
    return settings


def _drop_none_values(overrides: Overrides) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if value is not None}
