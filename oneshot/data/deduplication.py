"""Finding equal rows among many millions. Sorting needs less memory than a hash table of that size."""

import numpy as np
import pandas as pd


def compute_row_keys(rows: np.ndarray) -> np.ndarray:
    """Packs each row of ids into one integer, so that two keys are equal exactly if their rows are.

    Keys depend on the largest id of each column, so the keys of two calls are not comparable.

    Args:
        rows: Non-negative ids, shape [num_rows, num_columns].

    Returns:
        int64 keys, shape [num_rows].
    """
    keys = np.zeros(len(rows), np.int64)
    for column in rows.T:
        keys *= column.max(initial=0) + 1
        keys += column
    return keys


def find_duplicates(keys: np.ndarray) -> np.ndarray:
    """Returns the mask of the keys that occur more than once, first occurrences included."""
    sorted_keys = np.sort(keys)
    duplicate_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    return pd.Index(keys).isin(duplicate_keys)


def find_first_occurrences(keys: np.ndarray) -> np.ndarray:
    """Returns, for each element of `keys`, the index of the first element that equals it.

    Example:
        >>> find_first_occurrences(np.array([7, 3, 7, 3, 5])).tolist()
        [0, 1, 0, 1, 4]
    """
    first_indices = np.arange(len(keys))
    duplicate_indices = np.flatnonzero(find_duplicates(keys))
    group_ids, _ = pd.factorize(keys[duplicate_indices])
    first_index_of_group = duplicate_indices[find_first_indices(group_ids)]
    first_indices[duplicate_indices] = first_index_of_group[group_ids]
    return first_indices


def find_first_indices(ids: np.ndarray) -> np.ndarray:
    """Returns the sorted indices at which an id occurs for the first time.

    Args:
        ids: Non-negative ids, shape [num_ids]. Memory is proportional to the largest id.

    Example:
        >>> find_first_indices(np.array([7, 3, 7, 3, 5])).tolist()
        [0, 1, 4]
    """
    first_index_of_id = np.full(ids.max(initial=0) + 1, len(ids), np.int32)
    np.minimum.at(first_index_of_id, ids, np.arange(len(ids), dtype=np.int32))
    return np.sort(first_index_of_id[first_index_of_id < len(ids)])


def merge_triples(triples: np.ndarray, extra_triples: np.ndarray) -> np.ndarray:
    """Concatenates two arrays with shape [num_triples, 3], keeping the first occurrence of each triple."""
    merged = np.vstack([triples, extra_triples])
    is_first = find_first_occurrences(compute_row_keys(merged)) == np.arange(len(merged))
    return merged[is_first]
