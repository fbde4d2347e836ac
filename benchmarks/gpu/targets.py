"""The parts of the GPU benchmark that measure speed and memory. Their targets are set for an H100."""

import csv
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

import oneshot
from benchmarks.common import measure_seconds
from benchmarks.gpu.job import Job, Measurement
from benchmarks.gpu.synthetic_data import load_synthetic_wikikg2
from benchmarks.predictor import build_passes, check_same_scores, get_paper_settings
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.engine.builders import build_trainer
from oneshot.engine.config_loader import choose_settings
from oneshot.engine.families import build_model
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.train import train_graph
from oneshot.models import GatedRelationalConv
from oneshot.ops.gated_sum import GateInputs, gated_sum
from oneshot.ops.hop_layout import LayerEdges
from oneshot.runtime.device import CPU, allow_tf32
from oneshot.training.validator import MAX_TRIPLES
from tests.support.operators import NUM_RELATIONS, make_full_graph_layout, make_hub_graph
from tests.support.per_edge import compute_per_edge_messages

HIDDEN_CHANNELS = 32
ATTENTION_CHANNELS = 8
STATE_BYTES = 4 * HIDDEN_CHANNELS
KEY_BYTES = 4 * ATTENTION_CHANNELS
EDGE_ID_BYTES = 12  # The source, target and relation, in int32.
WARM_UP_SECONDS = 1
TIMED_SECONDS = 5
PROFILED_SECONDS = 0.3
NUM_LISTED_KERNELS = 12
MAX_KERNEL_NAME_LENGTH = 120
NUM_OGB_NEGATIVES = 500

Target = partial(Measurement, is_target=True)


class CallCost(NamedTuple):
    """The median duration of a warm call, and the peak that it adds to the allocated GPU memory."""

    seconds: float
    peak_bytes: float


def measure_call_cost(job: Job, function: Callable[[], object]) -> CallCost:
    """Calls `function` once to warm up, and then measures it, including the GPU work that it queues."""

    def call_and_synchronize() -> None:
        function()
        torch.cuda.synchronize(job.device)

    call_and_synchronize()
    torch.cuda.reset_peak_memory_stats(job.device)
    initial_bytes = torch.cuda.memory_allocated(job.device)
    seconds = measure_seconds(call_and_synchronize, 1 if job.tiny else 5)
    return CallCost(seconds, torch.cuda.max_memory_allocated(job.device) - initial_bytes)


def compare_with_pyg(
    job: Job, name: str, run_baseline: Callable[[], object], run_fused: Callable[[], object]
) -> Iterator[Measurement]:
    """Compares the time and memory of the fused code with those of the PyG baseline, in each precision."""
    for precision, precision_context in (("float32", nullcontext), ("mixed", allow_tf32)):
        with precision_context():
            baseline = measure_call_cost(job, run_baseline)
            fused = measure_call_cost(job, run_fused)
        label = f"{name}, {precision}"
        yield Measurement(f"{label}: milliseconds", 1000 * fused.seconds)
        yield Target(f"{label}: speedup over PyG", baseline.seconds / fused.seconds, at_least=10)
        yield Target(
            f"{label}: fraction of PyG's memory", fused.peak_bytes / baseline.peak_bytes, at_most=0.2
        )


def measure_operator(job: Job) -> Iterator[Measurement]:
    """Measures one layer on a graph whose states exceed the cache, with a third of its edges at one hub."""
    device = job.device
    num_entities = 30 if job.tiny else 1_000_000
    triples = make_hub_graph(num_entities, 8 * num_entities)
    edges = make_full_graph_layout(triples, num_entities, num_seeds=1, num_layers=5, device=device).layers[-1]
    conv = GatedRelationalConv(NUM_RELATIONS, HIDDEN_CHANNELS, ATTENTION_CHANNELS).to(device)
    query_relation = torch.zeros(1, dtype=torch.long, device=device)
    state = torch.randn(edges.num_targets, HIDDEN_CHANNELS, device=device, requires_grad=True)

    copy_buffers = torch.randn(2, 256 * num_entities, device=device)
    copy_cost = measure_call_cost(job, lambda: copy_buffers[0].copy_(copy_buffers[1]))
    bandwidth = copy_buffers.nbytes / copy_cost.seconds
    yield Measurement("copy bandwidth, GB/s read and written", bandwidth / 1e9)
    yield from _measure_gated_sum(job, state, conv.relation_embedding.weight, edges, bandwidth)

    edge_list = (edges.source.long(), edges.relation.long(), edges.target.long())

    def run_backward(out: Tensor) -> object:
        return torch.autograd.grad(out, [state, *conv.parameters()], state.detach())

    yield from compare_with_pyg(
        job,
        "layer",
        lambda: run_backward(compute_per_edge_messages(conv, state, query_relation, edge_list, edges.batch)),
        lambda: run_backward(conv(state, query_relation, edges)),
    )


def _measure_gated_sum(
    job: Job, state: Tensor, relation: Tensor, edges: LayerEdges, bandwidth: float
) -> Iterator[Measurement]:
    """Yields the memory traffic of each pass of `gated_sum`, as a fraction of `bandwidth` in bytes/s."""
    num_nodes = edges.num_targets
    num_edges = len(edges.source)
    gate = GateInputs(
        node_key=torch.randn(num_nodes, ATTENTION_CHANNELS, device=job.device),
        relation_key=torch.randn(len(relation), ATTENTION_CHANNELS, device=job.device),
        query_key=torch.randn(1, ATTENTION_CHANNELS, device=job.device),
        attention=torch.randn(1, ATTENTION_CHANNELS, device=job.device),
        bias=torch.randn(1, device=job.device),
    )
    run_forward = partial(gated_sum, state, relation, gate, edges)
    run_backward = partial(torch.autograd.grad, run_forward(), state, state.detach(), retain_graph=True)
    # An edge reads its ids and the rows of its other endpoint. A node reads and writes its own rows once.
    passes = [
        ("forward", run_forward, STATE_BYTES + KEY_BYTES, STATE_BYTES),
        ("backward", run_backward, STATE_BYTES, 2 * (STATE_BYTES + KEY_BYTES)),
    ]
    for name, run_pass, neighbor_bytes, node_bytes in passes:
        copyable_bytes = bandwidth * measure_call_cost(job, run_pass).seconds
        accessed_bytes = num_edges * (EDGE_ID_BYTES + neighbor_bytes) + num_nodes * node_bytes
        unique_bytes = num_edges * EDGE_ID_BYTES + num_nodes * (neighbor_bytes + node_bytes)
        yield Target(f"{name}: fraction of bandwidth", accessed_bytes / copyable_bytes, at_least=0.5)
        yield Measurement(f"{name}: the same, counting each row once", unique_bytes / copyable_bytes)


def measure_paper_step(job: Job) -> Iterator[Measurement]:
    """Measures both passes of the `paper` model on 16 queries of WN18RR, with the layout but no sampling."""
    settings = get_paper_settings("WN18RR")
    if job.tiny:
        settings = settings.with_overrides({"width": 32, "layers": 2})
    passes = build_passes(_load_wn18rr(job), settings, 2 if job.tiny else 16, job.device)
    check_same_scores(passes)
    yield from compare_with_pyg(job, "step", partial(passes.baseline, True), partial(passes.fused, True))


def measure_wn18rr_run(job: Job) -> Iterator[Measurement]:
    """Trains for ten seconds with the default settings, as a user would, and evaluates the run.

    A run of a few steps comes first, so that compiling and importing are not timed.
    """
    options = {"steps": 1, "max_nodes": 10, "layers": 2, "votes": False} if job.tiny else {"minutes": 10 / 60}
    name = "demo" if job.tiny else "WN18RR"
    limit = 100 if job.tiny else None
    train = partial(oneshot.train, name, data_dir=job.data_dir, device=job.device)
    if not job.tiny:
        train(out=job.work_directory / "warm-up", steps=2, batch_size=256)
    start_time = time.perf_counter()
    run = train(out=job.work_directory / name, **options)
    yield Measurement("seconds of training, including loading", time.perf_counter() - start_time)
    yield Measurement("steps", int(_read_last_validation(run)["step"]))

    start_time = time.perf_counter()
    validation_metrics = run.evaluate("valid", limit=limit)
    test_metrics = run.evaluate("test", limit=limit)
    yield Target("seconds for validation and test", time.perf_counter() - start_time, at_most=4)
    yield Measurement("validation MRR", validation_metrics.mrr)
    yield Target("test MRR", test_metrics.mrr, at_least=0.567)

    def compute_mrr(evaluated_run: oneshot.Run) -> float:
        return evaluated_run.evaluate("valid", limit=limit or 500).mrr

    expected_mrr = compute_mrr(run)
    peak_bytes = measure_call_cost(job, partial(compute_mrr, run)).peak_bytes
    cpu_mrr = compute_mrr(oneshot.load(run.path, device=CPU))
    yield Measurement("MRR difference on the CPU", abs(cpu_mrr - expected_mrr), at_most=0.005)

    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved(job.device) + peak_bytes / 2
    _, total_bytes = torch.cuda.mem_get_info(job.device)
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / total_bytes, job.device)
    yield Measurement(
        "MRR difference with half the memory", abs(compute_mrr(run) - expected_mrr), at_most=0.002
    )
    yield Measurement("out-of-memory errors", torch.cuda.memory_stats(job.device)["num_ooms"], at_least=1)


def measure_wn18rr_steps(job: Job) -> Iterator[Measurement]:
    """Measures and profiles training steps on WN18RR."""
    overrides = {"max_nodes": 10} if job.tiny else {}
    yield from _measure_training_steps(job, _load_wn18rr(job), "WN18RR", overrides)


def measure_selfhier_steps(job: Job) -> Iterator[Measurement]:
    """Measures and profiles SelfHier's training steps on WN18RR."""
    overrides: dict[str, Any] = {"model": "selfhier", "transe_steps": 1 if job.tiny else 100}
    if job.tiny:
        overrides |= {"max_nodes": 10, "layers": 2, "batch_size": 4, "clusters": 4, "rules": False}
    yield from _measure_training_steps(job, _load_wn18rr(job), "WN18RR", overrides)


def measure_wikikg2_run(job: Job) -> Iterator[Measurement]:
    """Runs `oneshot train --dataset ogbl-wikikg2 --rv 0.1` for a minute, after loading, on synthetic data.

    It includes the memory plan, validation, checkpoints and calibration. The validation split is cut to the
    largest sample that training ranks, which avoids gigabytes of unused negatives.
    """
    graph = load_synthetic_wikikg2(job)
    valid = graph.valid[: 4 if job.tiny else MAX_TRIPLES]
    shape = (2, len(valid), NUM_OGB_NEGATIVES)
    negatives = np.random.default_rng(0).integers(graph.num_entities, size=shape, dtype=np.int32)
    graph = replace(graph, valid=valid, test=valid[:0], negatives={"valid": negatives})
    budget = {"steps": 1, "batch_size": 2} if job.tiny else {"minutes": 1}
    start_time = time.perf_counter()
    run = train_graph(
        graph,
        [{"node_ratio": 0.1} | budget],
        dataset_name="ogbl-wikikg2",
        output_directory=job.work_directory / "wikikg2-run",
        resume=False,
        device=job.device,
        reporter=oneshot.Reporter(),
    )
    yield Measurement("seconds of training", time.perf_counter() - start_time)
    last_validation = _read_last_validation(run)
    yield Measurement("steps", int(last_validation["step"]))
    yield Measurement("validation MRR", float(last_validation["valid_mrr"]))
    yield Measurement("peak GB", torch.cuda.max_memory_allocated(job.device) / 1e9)


def measure_wikikg2_steps(
    job: Job, overrides: dict[str, Any], target_throughput: float | None = None
) -> Iterator[Measurement]:
    """Measures and profiles training steps on the synthetic wikikg2.

    Args:
        job: The job, in whose directory `write_synthetic_wikikg2` has run.
        overrides: Changes to the default settings of ogbl-wikikg2.
        target_throughput: The target in queries per second, if there is one.
    """
    graph = load_synthetic_wikikg2(job)
    if job.tiny:
        # At full size, "auto" selects the push solver for `max_nodes`.
        solver = "push" if "max_nodes" in overrides else "auto"
        overrides = overrides | {"votes": False, "focus": 0, "solver": solver, "batch_size": 4}
    yield from _measure_training_steps(job, graph, "ogbl-wikikg2", overrides, target_throughput)


def _read_last_validation(run: oneshot.Run) -> dict[str, str]:
    with (run.path / "history.csv").open() as file:
        return list(csv.DictReader(file))[-1]


def _load_wn18rr(job: Job) -> KnowledgeGraph:
    return load_dataset("demo" if job.tiny else "WN18RR", data_dir=job.data_dir)


def _measure_training_steps(
    job: Job,
    graph: KnowledgeGraph,
    dataset_name: str,
    overrides: dict[str, Any],
    target_throughput: float | None = None,
) -> Iterator[Measurement]:
    """Times whole steps, from sampling to the optimizer. The first builds the round, and is timed apart."""
    settings = choose_settings(graph, dataset_name, overrides, on_gpu=True)
    model = build_model(settings, graph).to(job.device)
    steps = build_trainer(model, graph, settings, RunDirectory(job.work_directory)).train_steps()

    def run_steps(min_seconds: float) -> float:
        """Trains for at least one step and `min_seconds`, and returns the steps per second."""
        start_time = time.perf_counter()
        next(steps)
        num_steps = 1
        while not job.tiny and time.perf_counter() - start_time < min_seconds:
            next(steps)
            num_steps += 1
        torch.cuda.synchronize(job.device)
        return num_steps / (time.perf_counter() - start_time)

    yield Measurement("seconds to the end of the first step", 1 / run_steps(0))
    run_steps(WARM_UP_SECONDS)
    throughput = settings.batch_size * run_steps(TIMED_SECONDS)
    yield Target(
        f"queries per second, {settings.batch_size} per step", throughput, at_least=target_throughput
    )
    yield Measurement("peak GB", torch.cuda.max_memory_allocated(job.device) / 1e9)

    activity = ProfilerActivity.CPU if job.tiny else ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[activity]) as profile:
        run_steps(PROFILED_SECONDS)
    kernels = sorted(profile.key_averages(), key=lambda kernel: kernel.self_device_time_total, reverse=True)
    busy_microseconds = sum(kernel.self_device_time_total for kernel in kernels)
    yield Measurement(
        f"GPU busy milliseconds, of at least {1000 * PROFILED_SECONDS:.0f}", busy_microseconds / 1000
    )
    time_fractions = [
        (
            round(kernel.self_device_time_total / max(busy_microseconds, 1), 3),
            kernel.key[:MAX_KERNEL_NAME_LENGTH],
        )
        for kernel in kernels[:NUM_LISTED_KERNELS]
    ]
    yield Measurement("busiest kernels, by fraction of that time", time_fractions)
