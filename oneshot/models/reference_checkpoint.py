"""Reads the checkpoints that the authors of the one-shot-subgraph paper publish."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from oneshot.errors import OneshotError

# Maps each component of a key in the reference implementation to its name in `PaperPredictor`.
_MODULE_NAMES = {
    "gnn_layers": "layers",
    "rela_embed": "relation_embedding",
    "Ws_attn": "node_key",
    "Wr_attn": "relation_key",
    "Wqr_attn": "query_key",
    "w_alpha": "gate",
    "W_h": "output_linear",
    "gate": "gru",
    "query_rela_embed": "root_embedding",
    "W_final": "readout",
}
_REQUIRED_KEYS = ("gate.weight_hh_l0", "gnn_layers.0.Ws_attn.weight")
_READ_ERRORS = (SafetensorError, pickle.UnpicklingError, RuntimeError, LookupError, EOFError, TypeError)


def read_reference_checkpoint(path: Path) -> dict[str, Tensor]:
    """Reads a checkpoint of the reference implementation.

    Args:
        path: A `.pt` checkpoint as the authors publish it, or a `.safetensors` file with the same tensors.

    Returns:
        A state dict for `PaperPredictor`.

    Raises:
        OneshotError: If the file has another format, or holds the weights of another model.
    """
    try:
        if path.suffix == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)["model_state_dict"]
    except _READ_ERRORS as error:
        raise OneshotError(
            f"The weights file {path} is neither a .safetensors file nor a .pt checkpoint of the paper's "
            "reference implementation."
        ) from error
    for key in _REQUIRED_KEYS:
        if key not in tensors:
            raise OneshotError(
                f"The weights file {path} has no tensor {key!r}, so it is not a checkpoint of the paper's "
                "reference implementation. To continue a run, use --resume."
            )
    return {_convert_key(key): tensor for key, tensor in tensors.items()}


def infer_settings(state_dict: dict[str, Tensor]) -> dict[str, Any]:
    """Infers the settings that the keys and shapes of a `PaperPredictor` state dict determine.

    Returns:
        Values by setting name. `concat` is included only for a linear readout, whose shape reveals it.
    """
    attention_channels, hidden_channels = state_dict["layers.0.node_key.weight"].shape
    has_linear_readout = "readout.weight" in state_dict
    settings = {
        "width": hidden_channels,
        "attention": attention_channels,
        "layers": sum(key.endswith(".output_linear.weight") for key in state_dict),
        "start": "relation" if "root_embedding.weight" in state_dict else "binary",
        "readout": "linear" if has_linear_readout else "dot",
    }
    if has_linear_readout:
        settings["concat"] = state_dict["readout.weight"].shape[1] > hidden_channels
    return settings


def _convert_key(key: str) -> str:
    """Renames one key. The suffix `_l0` distinguishes the keys of `nn.GRU` from those of `nn.GRUCell`."""
    components = key.removesuffix("_l0").split(".")
    return ".".join(_MODULE_NAMES.get(component, component) for component in components)
