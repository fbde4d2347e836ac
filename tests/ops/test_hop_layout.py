import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

from oneshot.ops.hop_layout import build_hop_layout, build_hop_layout_reference
from oneshot.ops.ppr import build_simple_graph
from oneshot.sampler import PPRSampler
from tests.support.graphs import build_layout, random_graphs

NUM_RELATIONS = 3


def get_sorted_edges(layout, edges):
    """Returns the sorted (graph, source, relation, target) tuples of a layer, with global node ids."""
    columns = edges.edge_batch, layout.n_id[edges.source], edges.relation, layout.n_id[edges.target]
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


@given(graph=random_graphs(), num_seeds=st.integers(1, 4), num_layers=st.integers(1, 5), k=st.integers(1, 60))
def test_build_hop_layout_matches_reference(graph, num_seeds, num_layers, k):
    triples, num_entities = graph
    sampler = PPRSampler(triples[:, ::2].T, num_nodes=num_entities, max_nodes=k, edge_ratio=0.5)
    subgraphs = sampler.subgraphs(np.arange(num_seeds) % num_entities)
    edge_type = torch.from_numpy(triples[:, 1]).int()

    layout = build_hop_layout(subgraphs, edge_type, NUM_RELATIONS, num_layers)
    expected_nodes, expected_layers = build_hop_layout_reference(
        subgraphs, edge_type, NUM_RELATIONS, num_layers
    )

    assert list(zip(layout.batch.tolist(), layout.n_id.tolist(), strict=True)) == expected_nodes
    assert [get_sorted_edges(layout, edges) for edges in layout.layers] == expected_layers


@given(graph=random_graphs(), num_seeds=st.integers(1, 4), num_layers=st.integers(1, 5))
def test_hop_layout_layers_hold_edges_of_reached_sources_in_segments(graph, num_seeds, num_layers):
    triples, num_entities = graph
    seeds = np.arange(num_seeds) % num_entities
    layout = build_layout(triples, num_entities, seeds, num_layers)
    distance = shortest_path(build_simple_graph(triples[:, ::2].T, num_entities), indices=seeds)
    all_edges = [tuple(triple) for triple in triples.tolist()]
    all_edges += [(tail, relation + NUM_RELATIONS, head) for head, relation, tail in all_edges]
    all_edges += [(node, 2 * NUM_RELATIONS, node) for node in range(num_entities)]

    assert layout.n_id[:num_seeds].tolist() == seeds.tolist()
    assert (np.diff(distance[layout.batch.numpy(), layout.n_id.numpy()]) >= 0).all()
    for hop, edges in enumerate(layout.layers):
        assert edges.num_targets == (distance <= hop + 1).sum() > edges.target.max()

        segment_graph = np.arange(len(edges.ptr) - 1) % num_seeds
        edge_graph = np.repeat(segment_graph, edges.ptr.diff()).tolist()
        assert layout.batch[edges.source].tolist() == layout.batch[edges.target].tolist() == edge_graph

        expected_edges = [
            (row, *edge) for row in range(num_seeds) for edge in all_edges if distance[row, edge[0]] <= hop
        ]
        assert get_sorted_edges(layout, edges) == sorted(expected_edges)

        # Edges with the same source and relation are adjacent.
        message_keys = list(zip(edges.source.tolist(), edges.relation.tolist(), strict=True))
        assert len(list(itertools.groupby(message_keys))) == len(set(message_keys))
