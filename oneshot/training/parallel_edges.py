"""Handling of parallel edges: triples that connect the same two entities, in either direction.

An edge parallel to a training target, such as its stored reverse, reveals the answer. If held-out triples
have no such edges, a model that relies on them learns nothing that transfers.
"""

import numpy as np
import scipy.sparse as sp

from oneshot.data.deduplication import compute_row_keys, find_duplicates
from oneshot.data.queries import to_queries
from oneshot.data.sparse_product import iter_product_blocks

# A relation gets its own decision if at least this many of its validation triples are expected to have a
# parallel edge. Rarer relations follow the whole graph.
MIN_EXPECTED_PARALLEL_TRIPLES = 8
MIN_IMPLICATION_CONFIDENCE = 0.9  # At this confidence, one relation counts as implying another.


class ParallelEdgeFilter:
    """Decides which parallel edges to mask with a training target, by comparison with the validation split.

    It stores only the triples that have a parallel edge, which are few on a large graph.

    Args:
        train: Training triples, shape [num_triples, 3].
        valid: Validation triples, shape [num_validation_triples, 3]. If None, no parallel edge is masked.
        num_relations: Number of relations, not counting inverses.

    Attributes:
        masks_parallel_edges: Whether masking a target of each relation also masks all edges between its
            endpoints, shape [num_relations]. It does if validation triples have a parallel training edge
            less than half as often as training triples do.
        is_trivial: Whether each training triple has a parallel edge that is masked with it, or keeps one
            that nearly always implies it, shape [num_triples].
    """

    def __init__(self, train: np.ndarray, valid: np.ndarray | None, num_relations: int) -> None:
        pair_keys = _pack_endpoint_pairs(train)
        self._train = train
        self._parallel_ids = np.flatnonzero(find_duplicates(pair_keys))
        self._parallel_pair_keys = pair_keys[self._parallel_ids]
        parallel_triples = train[self._parallel_ids]

        num_train = np.bincount(train[:, 1], minlength=num_relations)
        self.masks_parallel_edges = np.zeros(num_relations, bool)
        if valid is not None:
            num_parallel = np.bincount(parallel_triples[:, 1], minlength=num_relations)
            pair_keys.sort()
            self.masks_parallel_edges = _select_masked_relations(valid, pair_keys, num_parallel, num_train)

        self.is_trivial = np.zeros(len(train), bool)
        if len(parallel_triples):
            is_implied = _find_implied_triples(parallel_triples, num_train)
            self.is_trivial[self._parallel_ids] = (
                self.masks_parallel_edges[parallel_triples[:, 1]] | is_implied
            )

    def get_removed_mask(self, target_ids: np.ndarray) -> np.ndarray:
        """Returns the mask [num_triples] of the triples to remove when those at `target_ids` are targets."""
        targets = self._train[target_ids]
        masked_pair_keys = _pack_endpoint_pairs(targets[self.masks_parallel_edges[targets[:, 1]]])
        is_removed = np.zeros(len(self._train), bool)
        is_removed[self._parallel_ids] = np.isin(self._parallel_pair_keys, masked_pair_keys)
        is_removed[target_ids] = True
        return is_removed


def merge_symmetric_pairs(triples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replaces each pair of triples (h, r, t) and (t, r, h) with the one that has the smaller head.

    Args:
        triples: Distinct triples, shape [num_triples, 3].

    Returns:
        The remaining triples [num_remaining, 3], and the mask of those that represent a pair [num_remaining].
    """
    undirected_triples = np.column_stack([np.sort(triples[:, ::2], axis=1), triples[:, 1]])
    is_symmetric = find_duplicates(compute_row_keys(undirected_triples))
    keep_mask = ~is_symmetric | (triples[:, 0] < triples[:, 2])
    return triples[keep_mask], is_symmetric[keep_mask]


def _select_masked_relations(
    valid: np.ndarray, pair_keys: np.ndarray, num_parallel: np.ndarray, num_train: np.ndarray
) -> np.ndarray:
    """Returns the mask [num_relations] of the relations whose parallel edges are masked with a target.

    Args:
        valid: Validation triples, shape [num_validation_triples, 3].
        pair_keys: The sorted endpoint keys of the training triples, shape [num_triples].
        num_parallel: Number of training triples that have a parallel edge, shape [num_relations].
        num_train: Number of training triples, shape [num_relations].
    """
    valid_pair_keys = _pack_endpoint_pairs(valid)
    valid_has_parallel = (
        pair_keys.take(pair_keys.searchsorted(valid_pair_keys), mode="clip") == valid_pair_keys
    )
    num_valid = np.bincount(valid[:, 1], minlength=len(num_train))
    num_expected = num_valid * num_parallel / np.maximum(num_train, 1)
    num_observed = np.bincount(valid[:, 1], weights=valid_has_parallel, minlength=len(num_train))
    return np.where(
        num_expected >= MIN_EXPECTED_PARALLEL_TRIPLES,
        num_observed < num_expected / 2,
        num_observed.sum() < num_expected.sum() / 2,
    )


def _find_implied_triples(parallel_triples: np.ndarray, relation_counts: np.ndarray) -> np.ndarray:
    """Returns whether another edge between its endpoints nearly always implies each triple.

    Args:
        parallel_triples: All training triples that have a parallel edge, shape [num_parallel, 3].
        relation_counts: Number of training triples of each relation, shape [num_relations].
    """
    num_relations = len(relation_counts)
    source, relation, target = to_queries(parallel_triples, num_relations).T
    _, pair_index = np.unique(source << 32 | target, return_inverse=True)
    # Row: an ordered pair of entities. Column: a relation that connects it, counting inverses.
    pair_relations = sp.csr_array(
        (np.ones(len(pair_index), np.float32), (pair_index, relation)),
        shape=(len(pair_index), 2 * num_relations),
    )
    relation_pairs = pair_relations.T.tocsr()
    inverse_counts = 1 / (np.tile(relation_counts, 2) + 1)
    num_pairs = len(pair_index)
    implied_keys = []
    for start, cooccurrences in iter_product_blocks(relation_pairs[:num_relations], pair_relations):
        # The confidence is the smoothed fraction of a column's pairs that also have the row's relation.
        confidence = cooccurrences.data * inverse_counts[cooccurrences.col]
        is_other_relation = start + cooccurrences.row != cooccurrences.col
        cooccurrences.data *= (confidence >= MIN_IMPLICATION_CONFIDENCE) & is_other_relation
        cooccurrences.eliminate_zeros()
        block_pairs = relation_pairs[start : start + cooccurrences.shape[0]]
        rows, pairs = (cooccurrences @ relation_pairs).multiply(block_pairs).nonzero()
        implied_keys.append((start + rows.astype(np.int64)) * num_pairs + pairs)
    triple_keys = parallel_triples[:, 1] * num_pairs + pair_index[: len(parallel_triples)]
    return np.isin(triple_keys, np.concatenate(implied_keys))


def _pack_endpoint_pairs(triples: np.ndarray) -> np.ndarray:
    """Returns one integer for the unordered pair of endpoints of each triple."""
    head = triples[:, 0]
    tail = triples[:, 2]
    return np.minimum(head, tail) << 32 | np.maximum(head, tail)
