"""A linear-probing hash table for CPU kernels, whose size depends on its keys and not on the graph.

The caller keeps the keys in an array, in insertion order. A slot holds one plus an index into that array, or
zero if it is empty.
"""

import numpy as np

from oneshot.ops.jit import cpu_kernel, cpu_leaf_kernel

_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # Fibonacci hashing: 2^64 divided by the golden ratio.


@cpu_kernel
def allocate_table(max_keys: int) -> np.ndarray:
    """Returns an empty table whose load factor stays at most a half."""
    return np.zeros(2 << int(np.ceil(np.log2(max_keys + 1))), np.uint32)


@cpu_leaf_kernel
def find_slot(table: np.ndarray, keys: np.ndarray, key: int) -> np.uint64:
    """Returns the slot of `key`, or the empty slot where it belongs."""
    mask = np.uint64(len(table) - 1)
    slot = (np.uint64(key) * np.uint64(_HASH_MULTIPLIER) >> np.uint64(32)) & mask
    while table[slot] and keys[table[slot] - np.uint32(1)] != key:
        slot = (slot + np.uint64(1)) & mask
    return slot


@cpu_leaf_kernel
def insert_key(table: np.ndarray, keys: np.ndarray, num_keys: int, key: int) -> tuple[np.uint32, int]:
    """Appends `key` to the first `num_keys` of `keys` if it is new. Returns its index, and the new count."""
    slot = find_slot(table, keys, key)
    if not table[slot]:
        keys[num_keys] = key
        num_keys += 1
        table[slot] = num_keys
    return np.uint32(table[slot] - 1), num_keys
