"""Importance sampling of the negative entities of a sampled softmax."""

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.ops.counts import compute_degrees


class NegativeSampler:
    """Samples entities in proportion to their smoothed degree, and never one with no training triple.

    Args:
        graph: The graph whose training triples give the degrees.
        num_samples: Approximate number of entities in a sample.
        degree_smoothing: Added to each nonzero degree. Larger values make the sample more uniform.

    Attributes:
        inclusion_probability: The probability that a sample contains each entity, shape [num_entities].
    """

    def __init__(self, graph: KnowledgeGraph, num_samples: int, degree_smoothing: float = 1) -> None:
        degree = compute_degrees(graph.train, graph.num_entities)
        weight = degree + degree_smoothing * np.sign(degree)
        self.inclusion_probability = np.minimum(num_samples * weight / weight.sum(), 1).astype(np.float32)
        self._cumulative_probability = self.inclusion_probability.cumsum(dtype=np.float64)

    def sample_ids(self, rng: np.random.Generator) -> np.ndarray:
        """Draws sorted, distinct entity ids by systematic sampling, without a pass over all entities."""
        total = self._cumulative_probability[-1]
        points = np.arange(rng.random(), total)
        points = points[points < total]  # Rounding can put the last point of arange on its upper bound.
        return self._cumulative_probability.searchsorted(points, side="right")

    def get_log_importance_weights(self, entity_ids: np.ndarray) -> np.ndarray:
        """Returns -log(inclusion_probability) of sampled ids, which makes a sum over a sample unbiased."""
        return -np.log(self.inclusion_probability[entity_ids])
