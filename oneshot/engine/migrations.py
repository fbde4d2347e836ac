"""Converts the contents of format version 1 files to the current format. No other module knows version 1.

Every file of a run records its own version, and is converted in memory when it is read. Opening a run
therefore never writes to it. Resuming replaces the files one at a time, and a directory with files of both
versions is valid, so a crash at any point leaves a run that opens.

The tables describe stored files. They must not follow later changes to the models or to the trainer.
"""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from oneshot.engine.families import get_model_family
from oneshot.training.checkpoint import Checkpoint

UNMARKED_FORMAT_VERSION = 1  # The safetensors files of version 1 do not record their version.
# The values with which the settings that version 1 lacks give its behavior.
IMPLICIT_SETTINGS = {
    "match_validation": True,
    "regressors": 0,
    "relation_exponent": 1.0,
    "similarity_budget": 0,
}
# Version 1 had other defaults for these settings on large graphs.
_REDERIVED_SETTING_NAMES = ("focus", "max_nodes", "votes")


@dataclass(frozen=True)
class _Attribute:
    """A parameter or submodule of a version 1 model.

    Attributes:
        new_name: Its name in version 2.
        children: Its own attributes by their version 1 names, in the order of `parameters()`. For a
            `ModuleList` or `Sequential`, those of each element.
        group_offset: The index of a parameter's optimizer group is the sum of these along its path.
    """

    new_name: str
    children: Mapping[str, "_Attribute"] = field(default_factory=dict)
    group_offset: int = 0


_AttributeTable = Mapping[str, _Attribute]


def _list_unchanged(*names: str) -> _AttributeTable:
    return {name: _Attribute(name) for name in names}


def _describe_layer(new_name: str) -> _Attribute:
    return _Attribute(new_name, _list_unchanged("weight", "bias"))


def _describe_embedding(new_name: str) -> _Attribute:
    """Embedding tables were in the optimizer group after that of the other parameters."""
    return _Attribute(new_name, _list_unchanged("weight"), group_offset=1)


_RELATIONAL_CONV = {
    "relation": _describe_embedding("relation_embedding"),
    "node_key": _describe_layer("node_key"),
    "relation_key": _describe_layer("relation_key"),
    "query_key": _describe_layer("query_key"),
    "gate": _describe_layer("gate"),
    "relation_of_query": _describe_layer("relation_projection"),
    "mix": _describe_layer("output_linear"),
}
_PROFILE_GNN = {
    "profile_bias": _Attribute("profile_bias"),
    "norms": _Attribute("norm_parameters"),
    "profile": _describe_embedding("profile_embedding"),
    "profile_mix": _describe_layer("profile_linear"),
    "query": _describe_embedding("query_embedding"),
    "context": _describe_layer("query_mlp"),
    "clue_weights": _describe_embedding("feature_weights"),
    "enter_profile": _describe_layer("profile_projection"),
    "enter_clues": _describe_layer("feature_projection"),
    "layers": _Attribute("layers", _RELATIONAL_CONV),
    "read_state": _describe_layer("state_projection"),
    "readout": _describe_layer("readout"),
}
_PAPER_PREDICTOR = {
    "layers": _Attribute("layers", _RELATIONAL_CONV),
    "gru": _Attribute("gru", _list_unchanged("weight_ih", "weight_hh", "bias_ih", "bias_hh")),
    "start": _describe_embedding("root_embedding"),
    "readout": _describe_layer("readout"),
}
_TRANSFORMER_BLOCK = {
    "attend": _describe_layer("qkv_projection"),
    "merge": _describe_layer("attention_output"),
    "mix": _describe_layer("feed_forward"),
    "norms.0": _describe_layer("attention_norm"),
    "norms.1": _describe_layer("feed_forward_norm"),
}
_PATH_TRANSFORMER = {
    "query": _describe_embedding("query_embedding"),
    "relations": _describe_embedding("relation_embedding"),
    "positions": _describe_embedding("position_embedding"),
    "enter_features": _describe_layer("entity_projection"),
    "enter_clues": _describe_layer("feature_projection"),
    "blocks": _Attribute("blocks", _TRANSFORMER_BLOCK),
    "leave": _describe_layer("output_projection"),
    "relation_clues": _describe_layer("relation_feature_head"),
    "entity_clues": _describe_layer("entity_feature_head"),
}
# In version 1, SelfHier was a subclass of its GNN. The two optimizer groups of the networks came last.
_SELFHIER = {
    **{
        name: _Attribute(f"gnn.{attribute.new_name}", attribute.children, attribute.group_offset)
        for name, attribute in _PROFILE_GNN.items()
    },
    "networks": _Attribute(
        "networks", {name: _Attribute(name, _PATH_TRANSFORMER) for name in "RESC"}, group_offset=2
    ),
    "table": _describe_embedding("entity_table"),
    "centroids": _describe_embedding("cluster_table"),
}

_ADAM_STATE_NAMES = ("exp_avg", "exp_avg_sq", "step")
_BUDGET_KEYS = ("time_limit_minutes", "max_steps", "early_stop")
_TRAINING_STATE_KEYS = {
    "round": "round_index",
    "batch": "batch_index",
    "seconds": "elapsed_seconds",
    "validation_size": "num_validation_triples",
}
_ARTIFACT_KEYS = {
    "unfinished-embeddings": {
        "place": "step_and_progress",
        "entities squares": "entities/adagrad_sum",
        "relations squares": "relations/adagrad_sum",
    },
    "proposed": {"used": "num_accepted"},
}
# The load note in which version 1 recorded which splits it generated.
_GENERATED_SPLITS_NOTE = re.compile(
    r"Held out (?:(?P<valid>[\d,]+) valid triples?)?(?: and )?(?:(?P<test>[\d,]+) test triples?)?"
    r", with a fixed seed\."
)


@dataclass(frozen=True)
class _Parameter:
    """The new name of a version 1 parameter, its optimizer group, and its sort key in `parameters()`."""

    new_name: str
    group_index: int
    position: tuple[int, ...]


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the settings of run.json. Version 1 also stored those of the other model families."""
    setting_names = get_model_family(settings["model"]).setting_names
    return {name: value for name, value in {**IMPLICIT_SETTINGS, **settings}.items() if name in setting_names}


def get_task_defaults(task: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the former defaults with which a search or submission of version 1 continues.

    Args:
        task: Its stored settings. The result is empty if they are empty or of a later version.
    """
    if "model" not in task or IMPLICIT_SETTINGS.keys() & task.keys():
        return {}
    settings = migrate_settings(task)
    return {
        name: settings[name]
        for name in (*IMPLICIT_SETTINGS, *_REDERIVED_SETTING_NAMES)
        if settings.get(name) is not None
    }


def migrate_graph_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Adds `generated_splits` to the contents of a graph.json that lacks it.

    Version 1 stored only `own_split`, which is true if either split was generated, and a note that names the
    splits. Without exactly one such note, both splits are treated as provided by the user, so that prediction
    never reasons over held-out triples.
    """
    if "generated_splits" in metadata:
        return metadata
    matches = list(filter(None, map(_GENERATED_SPLITS_NOTE.fullmatch, metadata["notes"])))
    generated_splits = []
    if metadata["own_split"] and len(matches) == 1:
        generated_splits = [split for split in ("valid", "test") if matches[0][split]]
    return metadata | {"generated_splits": generated_splits}


def migrate_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts the `state_dict` of a version 1 model. Unknown keys are kept, for the caller to reject."""
    table = _detect_model(weights)
    return {_resolve_parameter(name, table).new_name: tensor for name, tensor in weights.items()}


def migrate_checkpoint(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> Checkpoint:
    """Converts the contents of last.safetensors.

    Args:
        tensors: All tensors of the file.
        metadata: The metadata of the file, with each value parsed as JSON.
    """
    model_weights = select_by_prefix(tensors, "model/current.")
    averaged_weights = select_by_prefix(tensors, "model/average.")
    optimizer_state = {}
    for index, parameter_name in enumerate(_list_optimizer_parameters(model_weights)):
        for state_name in _ADAM_STATE_NAMES:
            optimizer_state[f"{parameter_name}/{state_name}"] = tensors[f"{index}/{state_name}"]
    return Checkpoint(
        model_weights=migrate_weights(model_weights),
        averaged_weights=migrate_weights(averaged_weights),
        optimizer_state=optimizer_state,
        training_state=migrate_training_state(metadata),
    )


def migrate_training_state(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the training state in the parsed `metadata` of last.safetensors. Returns {} if it has none."""
    if "state" not in metadata:
        return {}
    training_state = _rename_keys(metadata["state"], _TRAINING_STATE_KEYS)
    training_state["budget"] = dict(zip(_BUDGET_KEYS, training_state["budget"], strict=True))
    training_state["has_disjoint_rounds"] = True
    return training_state


def derive_status(
    settings: Mapping[str, Any], training_state: Mapping[str, Any], best_metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the manifest's `finished` and `has_initial_weights`, which version 1 did not record.

    Args:
        settings: The result of `migrate_settings`.
        training_state: The state in last.safetensors, or {} if that file is unreadable.
        best_metadata: The metadata of best.safetensors, which got a calibration at the end of training.
    """
    has_no_steps = settings.get("steps") == 0
    if training_state and not has_no_steps:
        finished = training_state["progress"] >= 1
    else:
        finished = "calibration" in best_metadata
    # A budget of 0 steps served to import weights, which only the model with the setting `readout` accepted.
    return {"finished": finished, "has_initial_weights": has_no_steps and "readout" in settings}


def derive_best_step(training_state: Mapping[str, Any], history_path: Path) -> int:
    """Returns the step of the last validation whose weights version 1 kept, or 0 if there was none.

    Args:
        training_state: The state in last.safetensors, or {} if that file is unreadable.
        history_path: The file history.csv, which is read only if `training_state` is empty.
    """
    history = training_state.get("history", [])
    if not training_state and history_path.is_file():
        history = csv.DictReader(history_path.read_text().splitlines())
    return max((int(row["step"]) for row in history if int(row["kept"])), default=0)


def migrate_artifact(name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts the tensors of the artifact `name`."""
    return _rename_keys(tensors, _ARTIFACT_KEYS.get(name, {}))


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _rename_keys(values: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in values.items()}


def _detect_model(parameter_names: Iterable[str]) -> _AttributeTable:
    """Returns the table of the version 1 model that has these parameters."""
    submodule_names = {name.partition(".")[0] for name in parameter_names}
    if "networks" in submodule_names:
        return _SELFHIER
    return _PAPER_PREDICTOR if "gru" in submodule_names else _PROFILE_GNN


def _list_optimizer_parameters(weights: Mapping[str, Tensor]) -> list[str]:
    """Returns the new parameter names in the order in which the version 1 optimizer numbered them.

    That order is by optimizer group, and then as in `parameters()`. A safetensors file does not keep it.
    """
    table = _detect_model(weights)
    parameters = [_resolve_parameter(name, table) for name in weights]
    parameters.sort(key=lambda parameter: parameter.position)
    if table is not _PAPER_PREDICTOR:  # It had a single group.
        parameters.sort(key=lambda parameter: parameter.group_index)
    return [parameter.new_name for parameter in parameters]


def _resolve_parameter(name: str, table: _AttributeTable) -> _Parameter:
    """Looks up the dotted version 1 `name` in `table`, one attribute at a time."""
    first_part, _, remainder = name.partition(".")
    if first_part.isdigit():  # An element of a ModuleList or Sequential.
        child = _resolve_parameter(remainder, table)
        position = (int(first_part), *child.position)
        return _Parameter(f"{first_part}.{child.new_name}", child.group_index, position)
    for index, (old_name, attribute) in enumerate(table.items()):
        if name == old_name:
            return _Parameter(attribute.new_name, attribute.group_offset, (index,))
        if name.startswith(f"{old_name}."):
            child = _resolve_parameter(name.removeprefix(f"{old_name}."), attribute.children)
            group_index = attribute.group_offset + child.group_index
            return _Parameter(f"{attribute.new_name}.{child.new_name}", group_index, (index, *child.position))
    return _Parameter(name, 0, (len(table),))
