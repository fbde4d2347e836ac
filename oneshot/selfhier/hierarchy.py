"""The hierarchy that guides the generator: sub-relations of the relations, and clusters of the entities."""

import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from torch import Tensor

# Samples of these sizes bound the time on large graphs.
MAX_KMEANS_ENTITIES = 20_000
MAX_MEASURED_TRIPLES = 200_000
MAX_COSINE_DISTANCE = 2.0


class Hierarchy:
    """Sub-relations and entity clusters, both derived from TransE embeddings.

    The sub-relation of a hop (h, r, t) is the bin of its cosine distance `1 - cos(r, t - h)`, among bins of
    equal width that span the distances of the training triples of r. The clusters come from k-means.

    Args:
        entity_embeddings: TransE entity embeddings, shape [num_entities, channels].
        relation_embeddings: TransE translations, counting inverses, shape [2 * num_relations, channels].
        triples: The triples that TransE was trained on, shape [num_triples, 3].
        num_clusters: The number of clusters. Zero puts all entities in one cluster.
        rng: Random generator for the samples and the initial centroids.

    Attributes:
        centroids: The cluster centroids, shape [max(num_clusters, 1), channels].
        cluster_ids: The cluster of each entity, shape [num_entities].
    """

    def __init__(
        self,
        entity_embeddings: Tensor,
        relation_embeddings: Tensor,
        triples: np.ndarray,
        num_clusters: int,
        rng: np.random.Generator,
    ) -> None:
        self.entity_embeddings = entity_embeddings
        self.relation_embeddings = relation_embeddings
        self._min_distance, self._max_distance = self._measure_distance_ranges(triples, rng)
        self.centroids, self.cluster_ids = _cluster_entities(entity_embeddings, max(num_clusters, 1), rng)

    def assign_sub_relations(
        self, head: np.ndarray, relation: np.ndarray, tail: np.ndarray, num_sub_relations: int
    ) -> np.ndarray:
        """Assigns each hop to a sub-relation.

        Args:
            head: Global id of each hop's source entity, of any shape.
            relation: Relation id of each hop, counting inverses, of the same shape.
            tail: Global id of each hop's target entity, of the same shape.
            num_sub_relations: The number of bins for each relation.

        Returns:
            `relation * num_sub_relations + bin` for each hop.
        """
        # A hop and its inverse have the same distance, so they share one range.
        forward_relation = relation % len(self._min_distance)
        min_distance = self._min_distance[forward_relation]
        max_distance = self._max_distance[forward_relation]
        range_width = np.where(max_distance > min_distance, max_distance - min_distance, np.inf)
        relative_distance = (self._compute_cosine_distance(head, relation, tail) - min_distance) / range_width
        bin_index = np.clip(relative_distance * num_sub_relations, 0, num_sub_relations - 1).astype(np.int64)
        return relation * num_sub_relations + bin_index

    def _measure_distance_ranges(
        self, triples: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the minimum and the maximum cosine distance of each relation, on a sample of `triples`."""
        sample_size = min(len(triples), MAX_MEASURED_TRIPLES)
        head, relation, tail = triples[rng.choice(len(triples), sample_size, replace=False)].T
        distance = self._compute_cosine_distance(head, relation, tail)
        num_relations = len(self.relation_embeddings) // 2
        min_distance = np.full(num_relations, MAX_COSINE_DISTANCE)
        max_distance = np.zeros(num_relations)
        np.minimum.at(min_distance, relation, distance)
        np.maximum.at(max_distance, relation, distance)
        return min_distance, max_distance

    def _compute_cosine_distance(
        self, head: np.ndarray, relation: np.ndarray, tail: np.ndarray
    ) -> np.ndarray:
        """Returns `1 - cos(relation, tail - head)` for each hop."""
        translation = self.entity_embeddings[tail] - self.entity_embeddings[head]
        return 1 - torch.cosine_similarity(self.relation_embeddings[relation], translation, dim=-1).numpy()


def _cluster_entities(
    embeddings: Tensor, num_clusters: int, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """Runs k-means on a sample of `embeddings`. Returns the centroids and the cluster of every entity."""
    sample_size = min(len(embeddings), MAX_KMEANS_ENTITIES)
    sample = embeddings.numpy()[rng.choice(len(embeddings), sample_size, replace=False)]
    initial_centroids = np.resize(sample, (num_clusters, sample.shape[1]))
    with warnings.catch_warnings(action="ignore"):  # SciPy warns about empty clusters, which are harmless.
        centroids, _ = kmeans2(sample, initial_centroids, minit="matrix")
    cluster_ids = [vq(chunk.numpy(), centroids)[0] for chunk in embeddings.split(MAX_KMEANS_ENTITIES)]
    return torch.from_numpy(centroids), np.concatenate(cluster_ids)
