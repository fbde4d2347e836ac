"""Sampling held-out splits for a source that provides none."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from oneshot.data.deduplication import (
    compute_row_keys,
    find_duplicates,
    find_first_indices,
    find_first_occurrences,
)
from oneshot.data.sparse_product import iter_product_blocks
from oneshot.errors import OneshotError

_SPLIT_SEED = 0  # Independent of the run's seed, so that all runs on a source share one split.
_HELD_OUT_FRACTION = 0.05  # For each held-out split.
_MAX_HELD_OUT_GROUPS = 5_000  # For each held-out split. It bounds the evaluation time on large graphs.
_MIN_INVERSE_OVERLAP = 0.9  # Two relations are inverses if this fraction of each is the other reversed.


def split_triples(dataset_name: str, triples: np.ndarray, num_held_out_splits: int) -> list[np.ndarray]:
    """Splits triples into a training split and one or more held-out splits, with a fixed seed.

    Every entity and relation keeps a training triple. A triple and its reverse, under the same relation or
    under an inverse relation, form a group that stays in one split, since either would leak the other.

    Args:
        dataset_name: The name of the dataset, for the error message.
        triples: Unique rows of head, relation and tail ids, shape [num_triples, 3].
        num_held_out_splits: The number of held-out splits to sample.

    Returns:
        The training triples in their original order, followed by the held-out splits. Those are shuffled,
        so that any prefix is an unbiased sample.

    Raises:
        OneshotError: Too few triples can be removed from the training split.
    """
    undirected = np.empty(triples.shape, np.int32)
    undirected[:, 0] = np.minimum(triples[:, 0], triples[:, 2])
    undirected[:, 2] = np.maximum(triples[:, 0], triples[:, 2])
    merged_relation_ids = _merge_inverse_relations(triples, compute_row_keys(undirected[:, ::2]))
    undirected[:, 1] = merged_relation_ids[triples[:, 1]]
    # The id of a group is the index of its first triple.
    group_of_triple = find_first_occurrences(compute_row_keys(undirected))

    # In a random order of the groups, the first to contain an entity or a relation must stay in train.
    rng = np.random.default_rng(_SPLIT_SEED)
    group_ids = rng.permutation(np.flatnonzero(group_of_triple == np.arange(len(triples))))
    groups = undirected.take(group_ids, axis=0)  # [num_groups, 3]
    first_with_entity = find_first_indices(groups[:, ::2].ravel()) // 2
    first_with_relation = find_first_indices(groups[:, 1])
    removable_ids = np.delete(group_ids, np.append(first_with_entity, first_with_relation))[::-1]

    target_size = max(1, round(_HELD_OUT_FRACTION * len(groups)))
    split_size = min(target_size, _MAX_HELD_OUT_GROUPS, len(removable_ids) // num_held_out_splits)
    if split_size == 0:
        raise OneshotError(
            f"Cannot split {dataset_name}: holding out triples would leave an entity or a relation with none "
            "to train on, as in a star, a tree or a very small graph. Add triples that link its entities, "
            "or give held-out files with --valid and --test."
        )

    num_held_out_groups = split_size * num_held_out_splits
    held_out_ids = removable_ids[:num_held_out_groups]
    split_of_group = np.zeros(len(triples), dtype=np.int8)  # Split 0 is train.
    split_of_group[held_out_ids] = 1 + np.arange(num_held_out_groups) % num_held_out_splits
    split_of_triple = split_of_group[group_of_triple]
    train, *held_out_splits = (
        triples.compress(split_of_triple == index, axis=0) for index in range(1 + num_held_out_splits)
    )
    return [train, *map(rng.permutation, held_out_splits)]


def _merge_inverse_relations(triples: np.ndarray, endpoint_keys: np.ndarray) -> np.ndarray:
    """Maps each relation to the smallest id among itself and the relations that are its inverses.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        endpoint_keys: Keys that are equal for triples between the same two entities, shape [num_triples].

    Returns:
        The merged id of each relation, shape [num_relations].
    """
    relation_sizes = np.bincount(triples[:, 1])
    # A triple can have a reverse only if it shares its endpoints with another triple. Most do not.
    triples = triples[find_duplicates(endpoint_keys)]
    relation = triples[:, 1]
    pair_ids, unique_pairs = pd.factorize(compute_row_keys(np.vstack([triples[:, ::2], triples[:, ::-2]])))
    forward_pair_ids, reverse_pair_ids = np.split(pair_ids, 2)

    shape = (len(relation_sizes), len(unique_pairs))
    ones = np.ones(len(triples))
    forward_incidence = sp.csr_array((ones, (relation, forward_pair_ids)), shape=shape)
    reverse_incidence = sp.csr_array((ones, (reverse_pair_ids, relation)), shape=shape[::-1])

    merged_ids = np.arange(len(relation_sizes))
    # The product counts, for two relations, the triples of one that are reversed triples of the other.
    for start, overlap in iter_product_blocks(forward_incidence, reverse_incidence):
        relation_ids = start + overlap.row
        larger_size = np.maximum(relation_sizes[relation_ids], relation_sizes[overlap.col])
        is_inverse = overlap.data >= _MIN_INVERSE_OVERLAP * larger_size
        np.minimum.at(merged_ids, relation_ids[is_inverse], overlap.col[is_inverse])
    return merged_ids
