"""Small index manipulations on arrays and tensors."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from oneshot.runtime.device import to_device

ArrayOrTensor = TypeVar("ArrayOrTensor", np.ndarray, Tensor)


def expand_ranges(starts: ArrayOrTensor, stops: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Concatenates `range(start, stop)` for each pair of bounds. On a GPU it synchronizes once.

    Args:
        starts: The inclusive lower bounds, a NumPy array or a tensor of shape [num_ranges].
        stops: The exclusive upper bounds, of the same type and shape.

    Returns:
        For each element of each range, the index of its range and its value.

    Example:
        >>> expand_ranges(np.array([4, 0, 7]), np.array([6, 0, 8]))
        (array([0, 0, 2]), array([4, 5, 7]))
    """
    if isinstance(starts, Tensor):
        sizes = (stops - starts).long()
        range_index = torch.repeat_interleave(sizes)
        offsets = (stops - sizes.cumsum(0)).gather(0, range_index)
        return range_index, torch.arange(len(range_index), device=range_index.device) + offsets
    sizes = stops - starts
    range_index = np.repeat(np.arange(len(sizes)), sizes)
    offsets = (stops - sizes.cumsum())[range_index]
    return range_index, np.arange(len(range_index)) + offsets


def flatten_id_lists(id_lists: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns, for each id in `id_lists`, the index of its list and the id, in one transfer to `device`."""
    list_index = np.repeat(np.arange(len(id_lists)), [len(ids) for ids in id_lists])
    pairs = to_device(np.stack([list_index, np.concatenate(id_lists)]), device)  # [2, num_ids]
    return pairs[0], pairs[1]


def pad_rows(x: Tensor, num_rows: int) -> Tensor:
    """Appends zero rows to the matrix `x` up to `num_rows`: the states of nodes that no message reached."""
    return torch.nn.functional.pad(x, (0, 0, 0, num_rows - len(x)))


def build_column_index(candidate_ids: Tensor, num_entities: int) -> Tensor:
    """Maps each entity id to its position in `candidate_ids`.

    Returns:
        Shape [num_entities]. The entries of entities that are not candidates are uninitialized.
    """
    positions = torch.arange(len(candidate_ids), device=candidate_ids.device)
    return candidate_ids.new_empty(num_entities).scatter_(0, candidate_ids, positions)


def ids_to_mask(num_entities: int, *ids: Tensor) -> Tensor:
    """Returns the mask [num_entities] of the entities in one or more `ids` tensors, on their device."""
    mask = torch.zeros(num_entities, dtype=torch.bool, device=ids[0].device)
    for id_tensor in ids:
        mask.index_fill_(0, id_tensor.flatten().long(), True)
    return mask


def get_unique_ids(num_entities: int, *ids: Tensor) -> Tensor:
    """Returns the sorted union of one or more `ids` tensors, whose values are below `num_entities`."""
    return ids_to_mask(num_entities, *ids).nonzero()[:, 0]
