import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneshot import PPRSampler
from oneshot.ops.ppr_push import LocalPushSolver
from tests.support.graphs import random_graphs
from tests.support.recall import compute_recall
from tests.support.synthetic_graph import generate_wikidata_like_splits


def build_push_and_reference_samplers(edge_index, num_nodes, max_nodes):
    return [
        PPRSampler(edge_index, num_nodes=num_nodes, max_nodes=max_nodes, solver=solver)
        for solver in ("push", "scipy")
    ]


@given(graph=random_graphs(), k=st.integers(1, 70))
def test_push_solver_approximates_reference_on_small_graphs(graph, k):
    triples, num_nodes = graph
    push, reference = build_push_and_reference_samplers(triples[:, ::2].T, num_nodes, k)
    seeds = np.arange(3) % num_nodes
    for seed, padded_ids, scores, expected in zip(
        seeds, *push.topk(seeds), reference.scores(seeds), strict=True
    ):
        n_id = padded_ids[padded_ids >= 0]
        assert seed in n_id
        assert len(n_id.unique()) == len(n_id) == min(k, expected.count_nonzero())
        np.testing.assert_allclose(scores[padded_ids >= 0], expected[n_id], atol=5e-3)


def test_push_solver_recalls_top_nodes_on_graph_with_hubs():
    num_nodes, splits = generate_wikidata_like_splits(0.01)
    push, reference = build_push_and_reference_samplers(splits["train"][:, ::2].T, num_nodes, 200)
    seeds = splits["valid"][:16, ::2].ravel()
    top_ids, _ = push.topk(seeds)
    assert compute_recall(top_ids.numpy(), reference.scores(seeds).numpy(), 200) > 0.85


def test_push_solver_fills_subgraph_when_hub_degree_exceeds_budget():
    star = np.stack([np.zeros(50_000, int), np.arange(1, 50_001)])
    push, reference = build_push_and_reference_samplers(star, 50_001, 10)
    batch = push([0, 7])
    assert batch.batch.bincount().tolist() == [10, 10]
    assert len(batch.e_id) == 18
    assert batch.n_id[10:12].tolist() == reference.topk([7])[0][0, :2].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("num_nodes", "k", "expects_push"), [(300_000, 2000, True), (300_000, 30_000, False), (999, 5, False)]
)
def test_auto_solver_selects_push_for_small_k_on_large_graph(num_nodes, k, expects_push):
    sampler = PPRSampler(np.array([[0], [1]]), num_nodes=num_nodes, max_nodes=k)
    assert isinstance(sampler.solver, LocalPushSolver) == expects_push
