"""Multiplying sparse matrices whose product may be much larger than both."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

_BLOCK_ENTRIES = 250_000


def iter_product_blocks(left: sp.csr_array, right: sp.csr_array) -> Iterator[tuple[int, sp.coo_array]]:
    """Computes `left @ right` in blocks of rows, so that memory is linear in the size of the operands.

    If k relations link the same two entities, a product over relations has k * k entries.

    Args:
        left: A matrix of zeros and ones.
        right: A matrix with one row for each column of `left`.

    Yields:
        The index of a block's first row, and the block.
    """
    max_entries_per_row = np.minimum(left @ np.diff(right.indptr).astype(np.float64), right.shape[1])
    block_of_row = max_entries_per_row.cumsum() // _BLOCK_ENTRIES
    _, starts = np.unique(block_of_row, return_index=True)
    for start, stop in zip(starts, [*starts[1:], left.shape[0]], strict=True):
        yield int(start), (left[start:stop] @ right).tocoo()
