import numpy as np
import torch

from oneshot.selfhier.hierarchy import Hierarchy
from oneshot.selfhier.transe import train_transe


def test_transe_predicts_tails_and_clusters_recover_groups():
    """Each of 200 people belongs to one of four clubs (200 to 203), and lives in its town (204 to 207)."""
    person = np.arange(200)
    rng = np.random.default_rng(0)
    club_triples = np.column_stack([person, np.full(200, 0), 200 + person % 4])
    town_triples = np.column_stack([person, np.full(200, 1), 204 + person % 4])
    triples = np.vstack([club_triples, town_triples])

    entities, relations = train_transe(triples[:-20], 208, 2, 16, 150, rng)
    head, relation, tail = triples[-20:].T
    town_distances = torch.cdist(entities[head] + relations[relation], entities[204:], p=1)
    assert (town_distances.argmin(dim=1) + 204).tolist() == tail.tolist()

    cluster_ids = Hierarchy(entities, relations, triples, 4, rng).cluster_ids[:200]
    assert np.mean(cluster_ids[4:] == cluster_ids[:-4]) > 0.75  # Random clusters would give about 0.25.
    assert len(set(cluster_ids)) > 2


def test_assign_sub_relations_splits_distance_range_into_equal_bins():
    cosines = torch.tensor([1, 0.8, 0.5, 0.2, 0])
    entities = torch.cat([torch.zeros(1, 2), torch.stack([cosines, (1 - cosines**2).sqrt()], dim=1)])
    relations = torch.tensor([[1.0, 0], [1, 0], [-1, 0], [-1, 0]])
    triples = np.array([[0, 0, tail] for tail in range(1, 6)] + [[0, 1, 3]])
    hierarchy = Hierarchy(entities, relations, triples, 2, np.random.default_rng(0))
    head, relation, tail = triples.T
    assert hierarchy.assign_sub_relations(head, relation, tail, 3).tolist() == [0, 0, 1, 2, 2, 3]
    assert hierarchy.assign_sub_relations(tail, relation + 2, head, 3).tolist() == [6, 6, 7, 8, 8, 9]
