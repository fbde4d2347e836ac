"""Detection of training triples of a kind that a dataset's held-out splits exclude by design."""

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.ops.counts import compute_degrees

MIN_VALIDATION_TRIPLES = 50  # A smaller validation split says too little about its distribution.
MIN_FRACTION_GAP = 0.25  # How far a kind's fraction in training must exceed what validation accounts for.


def find_shifted_triples(triples: np.ndarray, graph: KnowledgeGraph) -> np.ndarray:
    """Finds the training triples of a kind that is common in training and missing from validation.

    Args:
        triples: Training triples of `graph`, shape [num_triples, 3].
        graph: The graph whose validation split they are compared with.

    Returns:
        The mask of those triples, shape [num_triples].
    """
    if len(graph.valid) < MIN_VALIDATION_TRIPLES:
        return np.zeros(len(triples), bool)
    return _find_absent_relation_triples(triples, graph) | _find_degree_one_triples(triples, graph)


def _find_absent_relation_triples(triples: np.ndarray, graph: KnowledgeGraph) -> np.ndarray:
    """Finds the triples of relations that validation lacks, if it queries only a few relations."""
    relation_fraction = np.bincount(triples[:, 1], minlength=graph.num_relations) / len(triples)
    is_absent = np.bincount(graph.valid[:, 1], minlength=graph.num_relations) == 0
    absent_fraction = relation_fraction @ is_absent
    # The expected value of absent_fraction if the validation split were a uniform sample.
    expected_fraction = relation_fraction @ (1 - relation_fraction) ** len(graph.valid)
    return is_absent[triples[:, 1]] & (absent_fraction > expected_fraction + MIN_FRACTION_GAP)


def _find_degree_one_triples(triples: np.ndarray, graph: KnowledgeGraph) -> np.ndarray:
    """Finds the triples with a degree-one endpoint, if validation avoids isolated entities, as most do."""
    degree = compute_degrees(triples, graph.num_entities)
    is_leaf = degree == 1
    isolates_entity = is_leaf[triples[:, 0]] | is_leaf[triples[:, 2]]  # When the triple is masked.
    validation_fraction = (degree[graph.valid[:, ::2]] == 0).any(axis=1).mean()
    return isolates_entity & (isolates_entity.mean() > validation_fraction + MIN_FRACTION_GAP)
