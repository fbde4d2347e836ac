import dataclasses

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oneshot.ops.subgraph import SubgraphBatch, SubgraphExtractor, extract_subgraph_reference
from oneshot.sampler import PPRSampler
from tests.support.graphs import generate_random_triples, random_graphs


@given(graph=random_graphs(), random_seed=st.integers(0, 99))
def test_extract_subgraphs_matches_reference(graph, random_seed):
    triples, num_entities = graph
    edge_index = np.ascontiguousarray(triples[:, ::2].T)
    rng = np.random.default_rng(random_seed)
    node_sets = [rng.permutation(num_entities)[:size] for size in rng.integers(1, num_entities + 1, size=3)]
    # Few distinct scores produce ties at the edge limit.
    top_nodes = [(n_id, rng.integers(1, 4, len(n_id)).astype(np.float32)) for n_id in node_sets]
    seeds = np.array([rng.choice(n_id) for n_id in node_sets])
    max_edges = np.array([1, 10, 1000])

    subgraphs = SubgraphExtractor(edge_index, num_entities).extract_subgraphs(seeds, top_nodes, max_edges)

    for subgraph, seed, nodes, edge_limit in zip(subgraphs, seeds, top_nodes, max_edges, strict=True):
        expected = extract_subgraph_reference(edge_index, seed, *nodes, edge_limit)
        order = np.argsort(subgraph.e_id)
        assert subgraph.root == expected.root
        assert subgraph.e_id[order].tolist() == expected.e_id.tolist()
        assert subgraph.edge_index[:, order].tolist() == expected.edge_index.tolist()


def test_subgraph_batch_is_restored_from_slices_and_from_list():
    triples = generate_random_triples(0, 40, 3, 80)
    batch = PPRSampler(triples[:, ::2].T, num_nodes=40, max_nodes=10).subgraphs(range(5))
    for restored in (SubgraphBatch.concatenate([batch[:2], batch[2:]]), SubgraphBatch.from_list(list(batch))):
        for field in dataclasses.fields(batch):
            assert getattr(restored, field.name).tolist() == getattr(batch, field.name).tolist()
