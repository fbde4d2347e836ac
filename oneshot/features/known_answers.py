"""Finding the known answers of queries among their candidates, at a cost that does not grow with a hub."""

import numpy as np
import torch
from torch import Tensor

from oneshot.data.queries import AnswerIndex
from oneshot.ops.indexing import flatten_id_lists


def locate_known_answers(
    index: AnswerIndex, entity: np.ndarray, relation: np.ndarray, candidate_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Lists cells of a [num_queries, num_candidates] matrix that include all known answers.

    Selecting only the answers would synchronize a GPU, so the other cells are marked instead.

    Args:
        index: The known answers.
        entity, relation: The queries, shape [num_queries] each.
        candidate_ids: Sorted, unique entity ids, shape [num_candidates].

    Returns:
        The index of each cell in the flattened matrix, which may repeat, and whether it is an answer.
    """
    num_candidates = len(candidate_ids)
    base_keys, starts, stops = index.get_key_ranges(entity, relation)
    host_ids = candidate_ids.cpu().numpy() if (stops - starts > num_candidates).any() else None
    answers = []
    for base_key, start, stop in zip(base_keys, starts, stops, strict=True):
        keys = index.keys[start:stop]
        if host_ids is not None and len(keys) > num_candidates:  # Search the shorter list in the longer one.
            keys = keys.take(keys.searchsorted(base_key + host_ids), mode="clip")
            keys = keys[keys == base_key + host_ids]
        answers.append(keys - base_key)
    query_index, answer_ids = flatten_id_lists(answers, candidate_ids.device)
    column = torch.searchsorted(candidate_ids, answer_ids).clamp_(max=num_candidates - 1)
    return query_index * num_candidates + column, candidate_ids[column] == answer_ids
