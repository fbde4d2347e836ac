"""Counting and counting sort over the edges of a graph."""

import numpy as np
import scipy.sparse as sp

from oneshot.ops.jit import cpu_kernel


def count_cells(keys: np.ndarray, shape: tuple[int, int]) -> sp.csr_array:
    """Counts the occurrences of each cell of a matrix.

    It needs one sort, and on large graphs is several times faster than SciPy's COO to CSR conversion.

    Args:
        keys: `row * num_columns + column` for each occurrence. The array is sorted in place.
        shape: The number of rows and of columns.

    Returns:
        The counts, in float32.
    """
    num_rows, num_columns = shape
    keys.sort()
    is_run_boundary = np.concatenate([[True], keys[1:] != keys[:-1], [len(keys) > 0]])
    run_ptr = np.flatnonzero(is_run_boundary)
    cells = keys[run_ptr[:-1]]
    counts = np.diff(run_ptr).astype(np.float32)
    indptr = cells.searchsorted(np.arange(num_rows + 1) * num_columns).astype(np.int32)
    cells -= cells // num_columns * num_columns  # The column. NumPy vectorizes `//` by a scalar, but not `%`.
    return sp.csr_array((counts, cells.astype(np.int32), indptr), shape=shape)


@cpu_kernel
def counting_argsort(keys: np.ndarray, num_keys: int) -> np.ndarray:
    """Computes `np.argsort(keys, kind="stable")` in linear time, for keys in `range(num_keys)`."""
    cursor = np.zeros(num_keys + 1, np.uint32)  # The next output position of each key.
    order = np.empty(len(keys), np.uint32)
    for key in keys:
        cursor[np.uint32(key + 1)] += 1
    for key in range(num_keys):
        cursor[key + 1] += cursor[key]
    for i in range(len(keys)):
        order[cursor[np.uint32(keys[i])]] = i
        cursor[np.uint32(keys[i])] += 1
    return order


@cpu_kernel
def count_cooccurrences(indptr: np.ndarray, indices: np.ndarray, num_columns: int) -> np.ndarray:
    """Computes `A.T @ A` as a dense array, for the binary CSR matrix A, in one pass over its rows."""
    counts = np.zeros((num_columns, num_columns), np.uint32)
    for row in range(len(indptr) - 1):
        for i in range(indptr[row], indptr[row + 1]):
            for column in indices[i : indptr[row + 1]]:
                counts[np.uint32(indices[i]), np.uint32(column)] += 1
    for first in range(num_columns):  # Each pair was counted in one of its two cells.
        for second in range(first):
            counts[first, second] += counts[second, first]
            counts[second, first] = counts[first, second]
    return counts


def compute_degrees(triples: np.ndarray, num_entities: int) -> np.ndarray:
    """Returns the in-degree plus the out-degree of each entity in `triples` [E, 3], shape [num_entities]."""
    out_degree = np.bincount(triples[:, 0], minlength=num_entities)
    in_degree = np.bincount(triples[:, 2], minlength=num_entities)
    return out_degree + in_degree
