"""Sort keys of (entity, relation, answer) rows. `oneshot.data` imports this, so it must not import torch."""

import numpy as np


def pack_query_keys(
    entity: np.ndarray,
    relation: np.ndarray,
    answer: np.ndarray | int,
    num_directed_relations: int,
    num_entities: int,
) -> np.ndarray:
    """Packs each (entity, relation, answer) into one int64 key that sorts in that order.

    Args:
        entity: Source entity ids, shape [num_queries].
        relation: Relation ids, shape [num_queries].
        answer: Answer entity ids, shape [num_queries], or one id for all queries.
        num_directed_relations: An exclusive upper bound of `relation`.
        num_entities: An exclusive upper bound of `answer`.

    Returns:
        `(entity * num_directed_relations + relation) * num_entities + answer`, shape [num_queries].
    """
    # In-place updates avoid temporary arrays, which take hundreds of megabytes on the largest graphs.
    keys = entity.astype(np.int64)
    keys *= num_directed_relations
    keys += relation
    keys *= num_entities
    keys += answer
    return keys
