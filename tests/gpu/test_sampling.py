"""The sampler, the hop layout and the similarity features on the simulated GPU, compared with the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oneshot import PPRLoader, PPRSampler
from oneshot.data import load_dataset
from oneshot.data.queries import to_queries
from oneshot.features import GraphContext, RegressionFeature, SimilarityFeature
from oneshot.ops.similarity import compute_similarity_features_reference
from oneshot.ops.subgraph import SubgraphExtractor
from oneshot.runtime.device import CPU
from tests.support.graphs import build_layout, generate_random_triples, random_graphs
from tests.support.recall import compute_recall

NUM_NODES = 500
TRIPLES = torch.from_numpy(generate_random_triples(0, NUM_NODES, 3, 900))
EDGE_INDEX = TRIPLES[:, ::2].T
EDGE_TYPE = TRIPLES[:, 1]

for_each_solver = pytest.mark.parametrize("solver", ["sweeps", "push"])
with_few_examples = settings(max_examples=20)


def compute_converged_scores(edge_index, num_nodes, seeds, **options):
    return PPRSampler(edge_index, num_nodes=num_nodes, solver="scipy", **options).scores(seeds).numpy()


def list_sorted_edges(*columns):
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


@with_few_examples
@given(graph=random_graphs(), restart=st.sampled_from([0.05, 0.15, 0.9]))
def test_scores_match_power_iteration(gpu, graph, restart):
    triples, num_nodes = graph
    edge_index = triples[:, ::2].T
    seeds = range(num_nodes)
    actual = PPRSampler(edge_index, num_nodes=num_nodes, restart=restart, device=gpu.device).scores(seeds)
    expected = compute_converged_scores(edge_index, num_nodes, seeds, restart=restart)
    np.testing.assert_allclose(actual.cpu(), expected, atol=1e-4)


@for_each_solver
@with_few_examples
@given(graph=random_graphs(), k=st.integers(1, 70), edge_ratio=st.sampled_from([0.1, 1.0]))
def test_subgraph_has_top_nodes_and_same_edges_as_cpu(gpu, solver, graph, k, edge_ratio):
    triples, num_nodes = graph
    edge_index = triples[:, ::2].T
    seeds = np.arange(3) % num_nodes
    sampler = PPRSampler(
        edge_index, num_nodes=num_nodes, max_nodes=k, edge_ratio=edge_ratio, solver=solver, device=gpu.device
    )
    subgraphs = list(sampler.subgraphs(seeds))
    top_ids, top_scores = (tensor.cpu().numpy() for tensor in sampler.topk(seeds))
    top_nodes = [(subgraph.n_id, subgraph.ppr) for subgraph in subgraphs]
    extractor = SubgraphExtractor(sampler.edge_index, num_nodes)
    expected_subgraphs = extractor.extract_subgraphs(seeds, top_nodes, np.full(len(seeds), sampler.max_edges))
    converged_scores = compute_converged_scores(edge_index, num_nodes, seeds)
    tolerance = 2e-3 if solver == "sweeps" else 0.02

    assert (np.diff(top_scores) <= 0).all()
    assert ((top_scores == 0) == (top_ids < 0)).all()
    for row, (subgraph, expected_scores) in enumerate(zip(subgraphs, converged_scores, strict=True)):
        assert subgraph.n_id.tolist() == top_ids[row, top_ids[row] >= 0].tolist()
        assert subgraph.n_id[subgraph.root] == seeds[row]
        assert len(set(subgraph.n_id)) == min(k, np.count_nonzero(expected_scores))
        np.testing.assert_allclose(subgraph.ppr, expected_scores[subgraph.n_id], atol=tolerance)
        assert sorted(subgraph.e_id) == sorted(expected_subgraphs[row].e_id)
        assert np.array_equal(subgraph.n_id[subgraph.edge_index], edge_index[:, subgraph.e_id])


@pytest.mark.parametrize("topology", ["chain", "grid", "star", "tree"])
def test_topk_has_high_recall_on_degenerate_topology(gpu, topology):
    num_nodes = 2500
    node = np.arange(1, num_nodes)
    edges_by_topology = {
        "chain": [node, node - 1],
        "grid": np.hstack([[node, node - 1], [node[49:], node[49:] - 50]]),
        "star": [node, np.zeros_like(node)],
        "tree": [node, node // 2],
    }
    rng = np.random.default_rng(0)
    edge_index = rng.permutation(num_nodes)[np.array(edges_by_topology[topology])]
    seeds = rng.integers(num_nodes, size=16)
    top_ids, _ = PPRSampler(edge_index, max_nodes=100, device=gpu.device).topk(seeds)
    converged_scores = compute_converged_scores(edge_index, num_nodes, seeds)
    assert compute_recall(top_ids.cpu().numpy(), converged_scores, 100) >= 0.99


@pytest.mark.parametrize(("solver", "min_recall"), [("sweeps", 0.99), ("push", 0.9)])
def test_gpu_solver_has_high_recall_on_wn18rr(shared_directory, solver, min_recall):
    """The solvers run on CPU tensors here, which is faster than the simulator."""
    from oneshot.ops.gpu.ppr_chebyshev import ChebyshevSolver, unpack_keys
    from oneshot.ops.gpu.ppr_push import ParallelPushSolver

    graph = load_dataset(shared_directory / "data" / "WN18RR")
    cpu_sampler = PPRSampler(graph.train[:, ::2].T, num_nodes=graph.num_entities, solver=solver)
    seeds = graph.valid[::100, 0]
    solver_class = ParallelPushSolver if solver == "push" else ChebyshevSolver
    keys = solver_class(cpu_sampler.solver, CPU).find_top_keys(seeds, np.full_like(seeds, 2000), None)
    top_ids, _ = unpack_keys(keys)
    assert compute_recall(top_ids.numpy(), cpu_sampler.scores(seeds).numpy(), 2000) >= min_recall


@for_each_solver
def test_subgraph_is_independent_of_other_seeds_and_their_ratios(gpu, solver, monkeypatch):
    monkeypatch.setattr("oneshot.sampler.gpu_backend.MAX_CHUNK_SIZE", 4)
    node_ratios = [0.02, 0.6, 0.1] * 2
    edge_ratios = [1.0, 0.1, 1.0] * 2
    options = {"num_nodes": NUM_NODES, "solver": solver, "device": gpu.device}
    subgraphs = PPRSampler(EDGE_INDEX, **options).subgraphs(range(6), node_ratios, edge_ratios)
    assert len(subgraphs) == 6
    for seed, subgraph in enumerate(subgraphs):
        sampler = PPRSampler(
            EDGE_INDEX, node_ratio=node_ratios[seed], edge_ratio=edge_ratios[seed], **options
        )
        (expected,) = sampler.subgraphs([seed])
        assert np.array_equal(subgraph.n_id, expected.n_id)
        assert np.array_equal(subgraph.e_id, expected.e_id)
        assert subgraph.root == expected.root


def test_topk_is_unaffected_by_seed_that_converges_later(gpu):
    chain = np.arange(1, 200)
    leaves = np.arange(201, 300)
    edge_index = np.hstack([[chain, chain - 1], [leaves, np.full_like(leaves, 200)]])
    sampler = PPRSampler(edge_index, max_nodes=60, device=gpu.device)
    seeds = [0, 250]
    top_ids, top_scores = sampler.topk(seeds)
    assert sorted(top_ids[0].tolist()) == list(range(60))
    for row, seed in enumerate(seeds):
        expected_ids, expected_scores = sampler.topk([seed])
        assert torch.equal(top_ids[row], expected_ids[0])
        assert torch.equal(top_scores[row], expected_scores[0])


def test_push_continues_past_hub_that_exceeds_edge_budget(gpu, monkeypatch):
    monkeypatch.setattr("oneshot.ops.gpu.ppr_push.get_edge_budget", lambda k: np.full_like(k, 50))
    chain = np.arange(3, 12)
    leaves = np.arange(12, 72)
    edge_index = np.hstack([[[0, 0], [1, 11]], [chain, chain - 1], [leaves, np.ones_like(leaves)]])
    top_ids, _ = PPRSampler(edge_index, max_nodes=7, solver="push", device=gpu.device).topk([0])
    assert set(top_ids[0].tolist()) == {0, 1, 11, 10, 9, 8, 7}


@for_each_solver
def test_boost_changes_selected_nodes_but_not_their_scores(gpu, solver):
    sampler = PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES, solver=solver, device=gpu.device)
    seeds = np.arange(20)
    multiplier = np.random.default_rng(0).uniform(1, 30, (len(seeds), NUM_NODES)).astype(np.float32)
    converged_scores = compute_converged_scores(EDGE_INDEX, NUM_NODES, seeds)
    subgraphs = list(sampler.subgraphs(seeds, boost=torch.from_numpy(multiplier).to(gpu.device)))
    recall = compute_recall([subgraph.n_id for subgraph in subgraphs], converged_scores * multiplier, 50)
    assert recall > (0.98 if solver == "sweeps" else 0.9)
    for subgraph, expected_scores in zip(subgraphs, converged_scores, strict=True):
        np.testing.assert_allclose(subgraph.ppr, expected_scores[subgraph.n_id], atol=5e-3)


def test_push_with_type_affinity_has_recall_of_cpu(gpu):
    entity = np.arange(20)
    relation = entity % 6
    options = {"type_affinity_weight": 50, "solver": "push", "max_nodes": 20}
    actual, expected = [
        GraphContext(TRIPLES.numpy(), NUM_NODES, 3, device=device, **options).sample_subgraphs(
            entity, relation
        )
        for device in (gpu.device, CPU)
    ]
    scores = compute_converged_scores(EDGE_INDEX, NUM_NODES, entity)
    boosted_scores = scores * expected.score_multiplier.to_dense().numpy()
    actual_recall, expected_recall = [
        compute_recall([subgraph.n_id for subgraph in queries.subgraphs], boosted_scores, 20)
        for queries in (actual, expected)
    ]
    n_id = torch.arange(NUM_NODES).expand(len(entity), -1)
    factors = actual.score_multiplier.gather_factors(n_id.to(gpu.device)).cpu()
    torch.testing.assert_close(factors, expected.score_multiplier.gather_factors(n_id))
    assert actual_recall > expected_recall - 0.03 > 0.85
    for subgraph, expected_scores in zip(actual.subgraphs, scores, strict=True):
        np.testing.assert_allclose(subgraph.ppr, expected_scores[subgraph.n_id], atol=5e-3)


def test_sampler_uses_device_of_edge_index(gpu):
    sampler = PPRSampler(EDGE_INDEX.to(gpu.device), EDGE_TYPE.to(gpu.device), NUM_NODES)
    (batch,) = PPRLoader(sampler, torch.arange(8).to(gpu.device))
    cpu_batch = PPRSampler(EDGE_INDEX, EDGE_TYPE, NUM_NODES)(range(8))
    assert {value.device for _, value in batch if torch.is_tensor(value)} == {gpu.device}
    assert sorted(batch.keys()) == sorted([*cpu_batch.keys(), "input_id"])
    assert torch.equal(batch.edge_type.cpu(), EDGE_TYPE[batch.e_id.cpu()])
    assert sampler.topk([])[0].shape == (0, 50)


def test_sampler_synchronizes_few_times_per_chunk(gpu):
    sampler = PPRSampler(EDGE_INDEX, num_nodes=NUM_NODES, device=gpu.device)
    sampler.subgraphs([0])  # Copies the graph to the device.
    gpu.sync_counts.clear()
    sampler.subgraphs(range(200))
    assert 0 < gpu.sync_counts.total() <= 7


@with_few_examples
@given(graph=random_graphs(), batch_size=st.integers(1, 4), num_layers=st.integers(1, 5))
def test_hop_layout_matches_cpu(gpu, graph, batch_size, num_layers):
    triples, num_nodes = graph
    seeds = np.arange(batch_size) % num_nodes
    actual = build_layout(triples, num_nodes, seeds, num_layers, solver="scipy", device=gpu.device)
    expected = build_layout(triples, num_nodes, seeds, num_layers, solver="scipy", device=CPU)

    for name in ("n_id", "ppr", "batch"):
        assert torch.equal(getattr(actual, name).cpu(), getattr(expected, name)), name
    num_sources = batch_size
    for layer, expected_layer in zip(actual.layers, expected.layers, strict=True):
        assert layer.num_targets == expected_layer.num_targets
        assert layer.ptr.tolist() == expected_layer.ptr.tolist()
        expected_edges = list_sorted_edges(
            expected_layer.source, expected_layer.target, expected_layer.relation
        )
        assert list_sorted_edges(layer.source, layer.target, layer.relation) == expected_edges
        assert [
            edge for edge in list_sorted_edges(*layer.by_target) if edge[0] < num_sources
        ] == expected_edges
        assert (layer.source.diff() >= 0).all()
        assert (layer.by_target[1].diff() >= 0).all()
        num_sources = layer.num_targets


@with_few_examples
@given(graph=random_graphs())
def test_similarity_features_match_reference(gpu, graph):
    triples, num_entities = graph
    triples = np.unique(np.vstack([triples, [0, 0, 0]]), axis=0)
    num_relations = 3
    relation = np.arange(2 * num_relations)
    entity = relation % num_entities
    candidate_ids = torch.arange(0, num_entities, 2).to(gpu.device)
    context = GraphContext(triples, num_entities, num_relations, device=gpu.device)
    actual = SimilarityFeature().compute_similarity(context, entity, relation, candidate_ids).cpu()
    queries = to_queries(triples, num_relations)
    expected = [
        compute_similarity_features_reference(queries, num_entities, *query)[::2]
        for query in zip(entity, relation, strict=True)
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def test_regression_features_match_cpu(gpu):
    triples = np.unique(generate_random_triples(0, 30, 2, 500), axis=0)
    results = []
    for device in (gpu.device, CPU):
        context = GraphContext(triples, 30, 2, device=device)
        queries = context.sample_subgraphs(np.arange(20), np.arange(20) % 4)
        results.append(RegressionFeature(20).compute_values(context, queries, context.entity_ids[5:]).cpu())
    torch.testing.assert_close(*results)
