import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data
from torch_geometric.nn import RGCNConv

from oneshot import OneshotError, PPRLoader, PPRSampler
from oneshot.data import load_dataset
from tests.support.graphs import generate_random_triples, random_graphs
from tests.support.recall import compute_recall

NUM_NODES = 500
TRIPLES = torch.from_numpy(generate_random_triples(0, NUM_NODES, 3, 900))
EDGE_INDEX = TRIPLES[:, ::2].T
EDGE_TYPE = TRIPLES[:, 1]
parametrize_solver = pytest.mark.parametrize("solver", ["auto", "scipy"])


def assert_high_recall(edge_index, num_nodes, k):
    seeds = np.random.default_rng(0).integers(num_nodes, size=32)
    converged_scores = PPRSampler(edge_index, num_nodes=num_nodes, solver="scipy").scores(seeds)
    top_ids, _ = PPRSampler(edge_index, num_nodes=num_nodes, max_nodes=k).topk(seeds)
    assert compute_recall(top_ids.numpy(), converged_scores.numpy(), k) >= 0.99


@parametrize_solver
@given(graph=random_graphs(), restart=st.sampled_from([0.05, 0.15, 0.9]))
def test_scores_solve_linear_system(solver, graph, restart):
    triples, num_nodes = graph
    head, _, tail = triples.T
    adjacency = np.zeros((num_nodes, num_nodes))
    adjacency[head, tail] = adjacency[tail, head] = 1
    np.fill_diagonal(adjacency, 0)
    adjacency += np.diag(adjacency.sum(0) == 0)
    expected = restart * np.linalg.inv(np.eye(num_nodes) - (1 - restart) * adjacency / adjacency.sum(0)).T

    sampler = PPRSampler(triples[:, ::2].T, num_nodes=num_nodes, restart=restart, solver=solver)

    np.testing.assert_allclose(sampler.scores(range(num_nodes)), expected, atol=1e-4)


@parametrize_solver
@given(graph=random_graphs(), k=st.integers(1, 70), edge_ratio=st.sampled_from([0.1, 1.0]))
def test_subgraph_holds_top_nodes_and_top_edges(solver, graph, k, edge_ratio):
    triples, num_nodes = graph
    edge_index = torch.from_numpy(triples[:, ::2].T)
    sampler = PPRSampler(
        edge_index, triples[:, 1], num_nodes, max_nodes=k, edge_ratio=edge_ratio, solver=solver
    )
    seeds = torch.arange(3) % num_nodes
    batch = sampler(seeds)
    top_ids, top_scores = sampler.topk(seeds)

    assert batch.n_id[batch.root].tolist() == seeds.tolist()
    assert torch.equal(batch.n_id[batch.edge_index], edge_index[:, batch.e_id])
    assert batch.edge_type.tolist() == triples[batch.e_id.numpy(), 1].tolist()
    assert torch.equal(batch.n_id, top_ids[top_ids >= 0])
    assert torch.equal(batch.ppr, top_scores[top_ids >= 0])
    assert (top_scores.diff() <= 0).all()
    assert (top_scores[top_ids < 0] == 0).all()

    max_edges = max(1, int(edge_ratio * len(triples) + 1e-6))
    for subgraph, converged_scores in zip(batch.to_data_list(), sampler.scores(seeds), strict=True):
        assert len(subgraph.n_id.unique()) == min(k, converged_scores.count_nonzero())
        torch.testing.assert_close(subgraph.ppr, converged_scores[subgraph.n_id], atol=2e-3, rtol=0)
        node_score = torch.zeros(num_nodes, dtype=torch.float64)
        node_score[subgraph.n_id] = subgraph.ppr.double()
        edge_score = node_score[edge_index].prod(0)
        expected_count = min(int(edge_score.count_nonzero()), max_edges)
        assert len(subgraph.e_id.unique()) == expected_count
        selected_scores = edge_score[subgraph.e_id].sort(descending=True).values
        assert torch.equal(selected_scores, edge_score.topk(expected_count).values)


@pytest.mark.parametrize("topology", ["chain", "grid", "star", "tree"])
def test_topk_has_high_recall_on_regular_topologies(topology):
    nodes = np.arange(1, 2500)
    edge_index = {
        "chain": [nodes, nodes - 1],
        "grid": np.hstack([[nodes, nodes - 1], [nodes[49:], nodes[49:] - 50]]),
        "star": [nodes, np.zeros_like(nodes)],
        "tree": [nodes, nodes // 2],
    }[topology]
    shuffled_ids = np.random.default_rng(0).permutation(2500)
    assert_high_recall(shuffled_ids[np.array(edge_index)], 2500, 100)


@pytest.mark.parametrize("name", ["WN18RR", "family", "NELL23K"])
def test_topk_has_high_recall_on_real_graphs(shared_directory, name):
    graph = load_dataset(shared_directory / "data" / name)
    assert_high_recall(graph.train[:, ::2].T, graph.num_entities, graph.num_entities // 10)


@parametrize_solver
def test_subgraph_is_independent_of_other_seeds(solver):
    sampler = PPRSampler(EDGE_INDEX, EDGE_TYPE, NUM_NODES, node_ratio=0.5, solver=solver)
    seeds = [*range(40), 3, 3]
    for seed, subgraph in zip(seeds, sampler(seeds).to_data_list(), strict=True):
        expected = sampler([seed])
        for key in ("n_id", "ppr", "e_id", "edge_index", "root"):
            assert torch.equal(subgraph[key], expected[key])


@parametrize_solver
@pytest.mark.parametrize(("node_ratio", "expected_leaf_row"), [(1e-9, [1]), (1, [0, 1, 2, 3, -1])])
def test_topk_keeps_isolated_or_outscored_seed(solver, node_ratio, expected_leaf_row):
    sampler = PPRSampler([[0, 0, 0], [1, 2, 3]], num_nodes=5, node_ratio=node_ratio, solver=solver)
    n_id, score = sampler.topk([4, 1])
    assert (n_id[0, 0], score[0, 0]) == (4, pytest.approx(1, abs=1e-3))
    assert n_id[1].tolist() == expected_leaf_row


def test_sampler_accepts_pyg_data_and_sparse_matrix():
    expected_ids, _ = PPRSampler(EDGE_INDEX, num_nodes=510).topk([1, 2])
    data_sampler = PPRSampler(Data(edge_index=EDGE_INDEX, edge_type=EDGE_TYPE, num_nodes=510))
    matrix = sp.coo_array((np.ones(len(TRIPLES)), tuple(EDGE_INDEX.numpy())), shape=(510, 510))
    assert torch.equal(data_sampler.topk([1, 2])[0], expected_ids)
    assert torch.equal(PPRSampler(matrix).topk([1, 2])[0], expected_ids)
    batch = data_sampler([1])
    assert torch.equal(batch.edge_type, EDGE_TYPE[batch.e_id])


@pytest.mark.parametrize(
    "options",
    [
        {"node_ratio": 0},
        {"node_ratio": 1.5},
        {"node_ratio": float("nan")},
        {"edge_ratio": 0},
        {"max_nodes": 0},
        {"restart": 1},
        {"solver": "fast"},
        {"num_nodes": 10},
        {"edge_type": EDGE_TYPE[:5]},
        {"edge_index": EDGE_INDEX.T},
        {"edge_index": EDGE_INDEX.float()},
    ],
)
def test_sampler_rejects_invalid_option(options):
    with pytest.raises(OneshotError, match="must"):
        PPRSampler(**{"edge_index": EDGE_INDEX} | options)


@pytest.mark.parametrize("seeds", [[-1], [NUM_NODES], [0.5], [[1]]])
def test_topk_rejects_invalid_seeds(seeds):
    with pytest.raises(OneshotError, match="seeds must"):
        PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES).topk(seeds)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_loader_yields_batches_for_pyg_layer(num_workers):
    sampler = PPRSampler(EDGE_INDEX, EDGE_TYPE, NUM_NODES)
    seeds = torch.arange(10, 50)
    sampler(seeds)  # Starts the thread pool, whose threads a forked worker does not inherit.
    input_ids = []
    for batch in PPRLoader(sampler, seeds, batch_size=16, shuffle=True, num_workers=num_workers):
        assert isinstance(batch, Batch)
        assert torch.equal(batch.n_id[batch.root], seeds[batch.input_id])
        out = RGCNConv(1, 4, 3)(batch.ppr[:, None], batch.edge_index, batch.edge_type)
        assert out[batch.root].shape == (batch.num_graphs, 4)
        input_ids += batch.input_id.tolist()
    assert sorted(input_ids) == list(range(40))


def test_sampler_import_loads_no_higher_layer():
    code = "import sys; from oneshot import PPRSampler; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    modules = set(process.stdout.split())
    assert "oneshot.sampler" in modules
    higher_layers = {f"oneshot.{name}" for name in ("features", "models", "training", "engine", "cli")}
    assert not modules & {*higher_layers, "typer", "pandas"}


@parametrize_solver
def test_per_seed_ratios_match_separate_samplers(solver):
    node_ratios = [0.02, 0.6, np.nan] * 6
    edge_ratios = [1.0, 0.1, np.nan] * 6
    batch = PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES, solver=solver)(range(18), node_ratios, edge_ratios)
    for seed, subgraph in enumerate(batch.to_data_list()):
        options = {}
        if not np.isnan(node_ratios[seed]):
            options = {"node_ratio": node_ratios[seed], "edge_ratio": edge_ratios[seed]}
        expected = PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES, solver=solver, **options)([seed])
        assert torch.equal(subgraph.n_id, expected.n_id)
        assert torch.equal(subgraph.e_id, expected.e_id)


@parametrize_solver
def test_boost_changes_node_selection_but_not_scores(solver):
    sampler = PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES, solver=solver)
    seeds = np.arange(20)
    boost = np.random.default_rng(0).uniform(1, 30, (20, NUM_NODES)).astype(np.float32)
    subgraphs = sampler.subgraphs(seeds, boost=torch.from_numpy(boost))
    converged_scores = sampler.scores(seeds).numpy()
    assert compute_recall([subgraph.n_id for subgraph in subgraphs], converged_scores * boost, 50) > 0.98
    for subgraph, expected in zip(subgraphs, converged_scores, strict=True):
        np.testing.assert_allclose(subgraph.ppr, expected[subgraph.n_id], atol=2e-3)
