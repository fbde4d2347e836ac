"""The product of dense per-query weights with a sparse per-entity matrix."""

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.embedding_bag import CSRMatrix, embedding_bag
from oneshot.ops.indexing import expand_ranges
from oneshot.runtime.device import to_device

# The kernel is compiled once for each number of queries, so that number is padded to a multiple of this.
QUERY_PADDING_MULTIPLE = 16


def multiply_entity_rows(
    weights: np.ndarray | Tensor, entity_matrix: CSRMatrix, candidate_ids: Tensor
) -> Tensor:
    """Computes `weights @ entity_matrix[candidate_ids].T`.

    Args:
        weights: Shape [num_queries, num_columns]. A tensor must be float32.
        entity_matrix: Shape [num_entities, num_columns], on the device of `candidate_ids`.
        candidate_ids: Global entity ids, shape [num_candidates].

    Returns:
        A contiguous float32 tensor of shape [num_queries, num_candidates].
    """
    if isinstance(weights, np.ndarray):
        weights = to_device(weights.astype(np.float32), candidate_ids.device)
    num_queries = len(weights)
    table = torch.nn.functional.pad(weights.T, (0, -num_queries % QUERY_PADDING_MULTIPLE))
    product = embedding_bag(entity_matrix, candidate_ids, table)  # [num_candidates, num_padded]
    return product.T[:num_queries].contiguous()


def multiply_paired_rows(weights: np.ndarray, entity_matrix: CSRMatrix, n_id: Tensor) -> Tensor:
    """Computes `entity_matrix[n_id[i]] @ weights[i]` for each query i.

    Args:
        weights: Shape [num_queries, num_columns].
        entity_matrix: Shape [num_entities, num_columns], on the device of `n_id`.
        n_id: The entities of each query, shape [num_queries, M].

    Returns:
        Float32 values, shape [num_queries, M].
    """
    device_weights = to_device(weights.astype(np.float32), n_id.device)
    flat_ids = n_id.flatten()
    cell, entry = expand_ranges(entity_matrix.indptr[flat_ids], entity_matrix.indptr[flat_ids + 1])
    terms = entity_matrix.data[entry] * device_weights[cell // n_id.shape[1], entity_matrix.indices[entry]]
    return terms.new_zeros(len(flat_ids)).index_add_(0, cell, terms).view(n_id.shape)
