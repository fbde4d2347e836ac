import numpy as np
from hypothesis import given

from oneshot.ops.connected_components import (
    get_largest_component_mask,
    label_components,
    label_components_reference,
)
from tests.support.graphs import random_graphs


@given(graph=random_graphs())
def test_label_components_matches_reference(graph):
    triples, num_entities = graph
    edge_index = triples[:, ::2].T
    expected = label_components_reference(edge_index, num_entities)
    assert label_components(edge_index, num_entities).tolist() == expected.tolist()


def test_largest_component_mask_ignores_edge_direction():
    edge_index = np.array([[0, 2, 4], [1, 3, 3]])
    assert np.flatnonzero(get_largest_component_mask(edge_index, 6)).tolist() == [2, 3, 4]
