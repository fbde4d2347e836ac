"""Shared parts of training large embedding tables, where a step reads and updates only sampled rows."""

import numpy as np
from torch import Tensor

from oneshot.data.queries import to_queries


class SampledRows:
    """A differentiable copy of some rows of a table, whose gradient is written back to those rows.

    The table itself needs no gradient, so the cost of a step does not depend on its size.

    Args:
        table: The embedding table, shape [num_rows, num_channels].
        row_ids: The rows to copy, shape [num_samples]. The updates of a repeated row add up.

    Attributes:
        vectors: The copy, a leaf tensor that requires a gradient, shape [num_samples, num_channels].
    """

    def __init__(self, table: Tensor, row_ids: Tensor) -> None:
        self.table = table
        self.row_ids = row_ids
        self.vectors = table.index_select(0, row_ids).requires_grad_()

    def apply_gradient(self, gradient: Tensor, step_size: Tensor) -> None:
        """Takes a gradient descent step on the table, in place.

        Args:
            gradient: The gradient with respect to `vectors`. It is overwritten.
            step_size: The learning rate of each sampled row, shape [num_samples, 1].
        """
        self.table.index_add_(0, self.row_ids, gradient.mul_(-step_size))


def sample_query_batch(
    triples: np.ndarray, num_relations: int, num_triples: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples triples with replacement, and turns each into a tail query and a head query.

    Args:
        triples: The triples to sample from, shape [any, 3].
        num_relations: Number of relations, not counting inverses.
        num_triples: Number of triples to sample.
        rng: Random generator for the sample.

    Returns:
        The entity ids and the relation ids (counting inverses) of the queries, each of shape
        [2 * num_triples]. All tail queries come first.
    """
    sampled_triples = triples[rng.integers(len(triples), size=num_triples)]
    queries = to_queries(sampled_triples, num_relations)
    return queries[:, 0], queries[:, 1]


def get_answer_vectors(entity_vectors: Tensor) -> Tensor:
    """Returns the vectors of the answers to `sample_query_batch`, given those of its source entities.

    The answer of a tail query is the entity of the matching head query, and the reverse, so the halves swap.
    """
    return entity_vectors.roll(len(entity_vectors) // 2, 0)
