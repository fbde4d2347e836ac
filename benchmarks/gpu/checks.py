"""The parts of the GPU benchmark that compare the results on the GPU with those on the CPU."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import oneshot
from benchmarks.gpu.job import Job, Measurement
from benchmarks.gpu.synthetic_data import load_synthetic_wikikg2
from oneshot.data import KnowledgeGraph
from oneshot.data.queries import to_queries
from oneshot.engine.builders import build_context
from oneshot.engine.families import build_model, build_scorer
from oneshot.features import GraphContext, SimilarityFeature
from oneshot.ops.dispatch import get_triton_error
from oneshot.ops.similarity import MIN_BUDGET
from oneshot.ops.subgraph import Subgraph, SubgraphExtractor
from oneshot.runtime.device import CPU
from oneshot.selfhier.path_transformer import TransformerBlock
from tests.support.gradients import compute_first_gradients, compute_gradient_error, make_hub_dataset
from tests.support.operators import compute_relative_error, get_max_error, make_gpu_cases
from tests.support.recall import compute_recall

# Rounding can flip the sign of a ReLU's input near zero, so a gradient may differ by more than rounding.
FLOAT32_TOLERANCE = 2e-3
MIN_RECALL_BY_SOLVER = {"sweeps": 0.99, "push": 0.8}
NUM_COMPARED_SEEDS = 8
GRADIENT_TOLERANCE_BY_PRECISION = {"float32": 0.02, "mixed": 0.3}


def check_kernels(job: Job) -> Iterator[Measurement]:
    """Yields the relative error of each Triton kernel's output and gradients, and that of fused attention."""
    triton_error = get_triton_error(job.device)
    if triton_error:
        raise RuntimeError(f"Triton cannot run: {triton_error}")
    num_entities = 20 if job.tiny else 20_000
    widths = [(32, 8)] if job.tiny else [(32, 8), (5, 3), (256, 8)]
    for hidden_channels, attention_channels in widths:
        cases = make_gpu_cases(num_entities, job.device, hidden_channels, attention_channels)
        for name, case in cases.items():
            yield Measurement(
                f"{name}, width {hidden_channels}", case.compute_error(), at_most=FLOAT32_TOLERANCE
            )
    attention_error = _compute_attention_error(CPU if job.tiny else job.device)
    yield Measurement("fused attention", attention_error, at_most=FLOAT32_TOLERANCE)


def _compute_attention_error(device: torch.device) -> float:
    """Compares fused and plain attention in SelfHier's block. Raises if no fused backend supports it."""
    torch.manual_seed(0)
    block = TransformerBlock(64).to(device)
    tokens = torch.randn(40, 7, 64).to(device).requires_grad_()

    def compute_results(*backends: SDPBackend) -> list[Tensor]:
        """Returns the output and the gradient, for whole paths followed by one decoded token."""
        with sdpa_kernel(list(backends)):
            prefix_states, cache = block(tokens[:, :-1], None, nn.Identity())
            last_state, _ = block(tokens[:, -1:], cache, nn.Identity())
        out = torch.cat([prefix_states, last_state], dim=1)
        return [out.detach(), *torch.autograd.grad(out, tokens, tokens.detach().flip(0))]

    actual = compute_results(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
    expected = compute_results(SDPBackend.MATH)
    return get_max_error(compute_relative_error(*pair) for pair in zip(actual, expected, strict=True))


def check_sampler(job: Job) -> Iterator[Measurement]:
    """Checks both PPR solvers, subgraph extraction, the similarity features and the score multiplier."""
    graph = _make_graph(job)
    num_nodes = graph.num_entities
    edge_index = graph.train[:, ::2].T
    k = num_nodes // 5
    seeds = np.arange(num_nodes - 37, num_nodes)  # An odd count, which includes the isolated entities.
    converged_scores = oneshot.PPRSampler(edge_index, num_nodes=num_nodes, solver="scipy").scores(seeds)
    for solver, min_recall in MIN_RECALL_BY_SOLVER.items():
        gpu_edge_index = torch.from_numpy(edge_index).to(job.device)
        sampler = oneshot.PPRSampler(
            gpu_edge_index, num_nodes=num_nodes, max_nodes=k, edge_ratio=0.1, solver=solver
        )
        score_error = compute_relative_error(sampler.scores(seeds), converged_scores)
        yield Measurement(f"{solver}: scores", score_error, at_most=FLOAT32_TOLERANCE)
        top_ids, _ = sampler.topk(seeds)
        recall = compute_recall(top_ids.cpu().numpy(), converged_scores.numpy(), k)
        yield Measurement(f"{solver}: recall of the top K", recall, at_least=min_recall)
        num_mismatches = _count_subgraph_mismatches(sampler, seeds, list(sampler.subgraphs(seeds)))
        yield Measurement(f"{solver}: subgraphs that differ on the CPU", num_mismatches, at_most=0)

    entity, relation, _ = to_queries(graph.valid, graph.num_relations).T.copy()
    contexts = [
        GraphContext(graph.train, num_nodes, graph.num_relations, type_affinity_weight=50, device=device)
        for device in (job.device, CPU)
    ]
    similarity = SimilarityFeature(MIN_BUDGET)
    features = []
    multipliers = []
    for context in contexts:
        features.append(similarity.compute_similarity(context, entity, relation, context.entity_ids))
        multiplier = context.sample_subgraphs(entity, relation).score_multiplier
        assert multiplier is not None
        multipliers.append(multiplier.to_dense())
    yield Measurement("similarity features", compute_relative_error(*features), at_most=FLOAT32_TOLERANCE)
    yield Measurement("score multiplier", compute_relative_error(*multipliers), at_most=FLOAT32_TOLERANCE)


def check_full_chunk(job: Job) -> Iterator[Measurement]:
    """Compares the last seeds of a full chunk on the synthetic wikikg2 with the same seeds alone.

    The chunk's lookup tables have more than 2**31 elements, so a 32-bit offset would corrupt those seeds.
    """
    graph = load_synthetic_wikikg2(job)
    edge_index = graph.train[:, ::2].T
    max_nodes = 20 if job.tiny else 2000
    sampler = oneshot.PPRSampler(
        edge_index, num_nodes=graph.num_entities, max_nodes=max_nodes, solver="push", device=job.device
    )
    num_seeds = 2 * NUM_COMPARED_SEEDS if job.tiny else sampler.block
    seeds = np.random.default_rng(0).integers(graph.num_entities, size=num_seeds)
    yield Measurement("table elements", num_seeds * graph.num_entities, at_least=None if job.tiny else 2**31)

    last_seeds = seeds[-NUM_COMPARED_SEEDS:]
    subgraphs = list(sampler.subgraphs(seeds)[-NUM_COMPARED_SEEDS:])
    # Atomic additions round differently in each call, which can change the last few nodes.
    overlaps = [
        np.isin(expected.n_id, actual.n_id).mean()
        for actual, expected in zip(subgraphs, sampler.subgraphs(last_seeds), strict=True)
    ]
    yield Measurement("smallest overlap with the seed sampled alone", float(min(overlaps)), at_least=0.95)
    num_mismatches = _count_subgraph_mismatches(sampler, last_seeds, subgraphs)
    yield Measurement("subgraphs that differ on the CPU", num_mismatches, at_most=0)


def _count_subgraph_mismatches(
    sampler: oneshot.PPRSampler, seeds: np.ndarray, subgraphs: list[Subgraph]
) -> int:
    """Counts the subgraphs whose root or edges differ from those that the CPU extracts for their nodes."""
    top_nodes = [(subgraph.n_id, subgraph.ppr) for subgraph in subgraphs]
    extractor = SubgraphExtractor(sampler.edge_index, sampler.num_nodes)
    expected_subgraphs = extractor.extract_subgraphs(seeds, top_nodes, np.full(len(seeds), sampler.max_edges))
    return sum(
        actual.root != expected.root
        or sorted(actual.e_id) != sorted(expected.e_id)
        or not np.array_equal(actual.n_id[actual.edge_index], sampler.edge_index[:, actual.e_id])
        for actual, expected in zip(subgraphs, expected_subgraphs, strict=True)
    )


def check_models(job: Job) -> Iterator[Measurement]:
    """Compares each model's gradients and scores on both devices, for the same weights and subgraphs."""
    graph = _make_graph(job)
    common_options = {"solver": "scipy", "max_nodes": graph.num_entities // 5, "layers": 3, "batch_size": 16}
    options_by_model = {
        "gnn": {"focus": 50},
        "paper": {},
        "selfhier": {"transe_steps": 5, "clusters": 4, "beam": 8},
    }
    for name, model_options in options_by_model.items():
        settings = oneshot.Settings(model=name, precision="float32", **common_options, **model_options)
        expected_gradients = compute_first_gradients(graph, settings, CPU, job.work_directory)
        for precision, tolerance in GRADIENT_TOLERANCE_BY_PRECISION.items():
            gpu_settings = replace(settings, precision=precision)
            gradients = compute_first_gradients(graph, gpu_settings, job.device, job.work_directory)
            error = compute_gradient_error(gradients, expected_gradients)
            yield Measurement(f"{name}: largest gradient error, {precision}", error, at_most=tolerance)

        scores = _compute_initial_scores(graph, settings, job.device)
        expected_scores = _compute_initial_scores(graph, settings, CPU)
        is_close = np.isclose(scores, expected_scores, rtol=1e-3, atol=1e-3 * min(expected_scores.std(), 1))
        # Rounding decides between paths that tie for the last slot of a beam.
        tolerance = 0.01 if name == "selfhier" else 0.0
        yield Measurement(
            f"{name}: fraction of scores that differ", 1 - float(is_close.mean()), at_most=tolerance
        )


def _compute_initial_scores(
    graph: KnowledgeGraph, settings: oneshot.Settings, device: torch.device
) -> np.ndarray:
    """Scores some validation queries with an untrained model, shape [num_queries, num_entities]."""
    entity, relation, _ = to_queries(graph.valid[:8], graph.num_relations).T.copy()
    model = build_model(settings, graph).to(device)
    context = build_context(graph, graph.train, settings, device)
    scorer = build_scorer(model, settings, context)
    return scorer.compute_scores_numpy(context.sample_subgraphs(entity, relation))


def check_runs(job: Job) -> Iterator[Measurement]:
    """Trains, resumes, evaluates and explains short runs on the GPU, and compares them with the CPU."""
    graph = _make_graph(job)
    entities = graph.vocabulary.entities
    relations = graph.vocabulary.relations
    triples = [(entities[head], relations[relation], entities[tail]) for head, relation, tail in graph.train]
    explained_triple = dict(zip(("head", "relation", "tail"), triples[0], strict=True))
    common_options = {"device": job.device, "resume": True, "solver": "scipy", "max_nodes": 20, "layers": 2}
    options_by_model = {"gnn": {"embedding_width": 8, "dropout": 0.1}}
    if not job.tiny:
        options_by_model["selfhier"] = {"clusters": 4, "beam": 4}
    for name, model_options in options_by_model.items():
        run_path = job.work_directory / f"run-{name}"
        for steps in (1, 2):
            gpu_run = oneshot.train(
                triples, out=run_path, model=name, steps=steps, **common_options, **model_options
            )
        cpu_run = oneshot.load(run_path, device=CPU)
        mrr_difference = abs(gpu_run.evaluate().mrr - cpu_run.evaluate().mrr)
        yield Measurement(f"{name}: MRR difference on the CPU", mrr_difference, at_most=0.005)
        gpu_score = gpu_run.explain(**explained_triple)[0].score
        cpu_score = cpu_run.explain(**explained_triple)[0].score
        yield Measurement(
            f"{name}: difference in an explained score", abs(gpu_score - cpu_score), at_most=0.01
        )


def _make_graph(job: Job) -> KnowledgeGraph:
    return make_hub_dataset(60 if job.tiny else 3000)
