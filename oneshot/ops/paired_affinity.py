"""The CPU kernel of `TypeAffinityBoost.gather_factors`, whose tensor operations are its reference."""

import numpy as np

from oneshot.ops.jit import cpu_leaf_kernel
from oneshot.ops.prefetch import PREFETCH_DISTANCE, prefetch_element

_INDICES_PER_CACHE_LINE = 16


@cpu_leaf_kernel
def compute_paired_factors(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    answer_keys: np.ndarray,
    base_key: int,
    n_id: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes one query's factors: 1 for a known answer, or 1 plus the mean weight of a node's relations.

    Args:
        indptr, indices: The relations that each entity answers, in CSR form.
        weights: The weight of each relation, float32.
        answer_keys: The query's sorted known answers, each plus `base_key`.
        base_key: See `answer_keys`.
        n_id: The nodes, shape [M].
        out: The result, float32 [M].
    """
    last = len(n_id) - 1
    for i in range(len(n_id)):
        prefetch_element(indptr, n_id[min(i + 2 * PREFETCH_DISTANCE, last)])
        upcoming_start = indptr[n_id[min(i + PREFETCH_DISTANCE, last)]]
        for line in range(3):
            prefetch_element(indices, upcoming_start + line * _INDICES_PER_CACHE_LINE)
        relations = indices[indptr[n_id[i]] : indptr[n_id[i] + 1]]
        total = np.float32(0)
        for relation in relations:
            total += weights[np.uint32(relation)]

        key = base_key + n_id[i]
        position = 0
        size = len(answer_keys)
        while size > 1:  # A binary search whose comparisons compile to conditional moves.
            half = size >> 1
            position += half * (answer_keys[position + half] <= key)
            size -= half
        is_answer = size > 0 and answer_keys[position] == key
        out[i] = 1 if is_answer else 1 + total / max(len(relations), 1)
