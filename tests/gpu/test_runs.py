"""Training, evaluation and prediction on the simulated GPU."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import oneshot
from oneshot.data import load_dataset
from oneshot.engine.builders import build_context, build_edge_masker, build_trainer
from oneshot.engine.families import build_model
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.train import describe_device
from oneshot.models import ProfileGNN, Scorer, get_micro_batch_size
from oneshot.ops import dispatch
from oneshot.runtime.device import CPU, get_memory_budget, resolve_device
from oneshot.runtime.distributed import DistributedContext
from oneshot.training.prefetch import SubgraphPrefetcher
from tests.support.gradients import compute_first_gradients, compute_gradient_error, make_hub_dataset
from tests.support.graphs import write_small_biokg, write_small_wikikg2

# The SciPy solver gives the same subgraphs on every device.
TINY_SETTINGS = {"steps": 2, "max_nodes": 20, "layers": 2, "solver": "scipy"}
QUERY = {"head": "Ada Marwick", "relation": "citizen of"}


class RecordingReporter(oneshot.Reporter):
    def __init__(self):
        self.notes = []
        self.counts = []

    def note(self, text):
        self.notes.append(text)

    def count(self, task, done, total):
        self.counts.append((done, total))


@pytest.fixture(scope="module")
def demo_graph():
    return load_dataset("demo")


@pytest.fixture(scope="module")
def dataset(demo_graph, tmp_path_factory):
    """The demo dataset with few validation triples, since validation dominates the time of a short run."""
    directory = tmp_path_factory.mktemp("dataset")
    entities = demo_graph.vocabulary.entities
    relations = demo_graph.vocabulary.relations
    splits = {"train": demo_graph.train, "valid": demo_graph.valid[::20], "test": demo_graph.test}
    for split, triples in splits.items():
        lines = [
            f"{entities[head]}\t{relations[relation]}\t{entities[tail]}\n" for head, relation, tail in triples
        ]
        (directory / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
    return directory


@pytest.fixture(scope="module")
def gpu_run(gpu, dataset, tmp_path_factory):
    return oneshot.train(dataset, out=tmp_path_factory.mktemp("run"), device=gpu.device, **TINY_SETTINGS)


def start_training(graph, settings, device, run_path):
    """Returns the generator of a new model's training steps."""
    model = build_model(settings, graph).to(device)
    return build_trainer(model, graph, settings, RunDirectory(run_path)).train_steps()


def limit_memory(gpu, peak_ratio):
    """Leaves `peak_ratio` of the memory that was used, beyond the present allocations, since `reset_peak`."""
    gpu.capacity_bytes = gpu.allocated_bytes + peak_ratio * (gpu.peak_bytes - gpu.allocated_bytes)


@pytest.mark.parametrize(
    "options",
    [
        {"focus": 50, "embedding_width": 8},
        {"model": "paper", "message": "nbfnet", "aggregation": "max", "readout": "dot"},
        {"model": "selfhier", "beam": 4, "clusters": 4, "smoothing": 0.1},
        {"model": "selfhier", "beam": 4, "vocabulary": "full", "entity_tokens": "table", "verification": 0},
    ],
    ids=["gnn", "paper", "selfhier", "selfhier-full-vocabulary"],
)
def test_gpu_run_gives_same_results_on_cpu(gpu, dataset, tmp_path, options):
    gpu_run = oneshot.train(dataset, out=tmp_path, device=gpu.device, dropout=0.1, **TINY_SETTINGS, **options)
    runs = (gpu_run, oneshot.load(tmp_path, device="cpu"))
    assert gpu_run.model.device == gpu.device
    gpu_metrics, cpu_metrics = (run.evaluate(limit=20, cold_start=True).to_dict() for run in runs)
    assert gpu_metrics == pytest.approx(cpu_metrics, abs=1e-3)
    tables = [run.predict(**QUERY, tail="Calderia", explain=True).drop(columns="rank") for run in runs]
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "write_dataset"), [("ogbl-wikikg2", write_small_wikikg2), ("ogbl-biokg", write_small_biokg)]
)
def test_evaluate_with_ogb_negatives_and_types_matches_cpu(gpu, tmp_path, name, write_dataset):
    write_dataset(tmp_path)
    run = oneshot.train(name, data_dir=tmp_path, out=tmp_path / "run", device=gpu.device, **TINY_SETTINGS)
    expected = oneshot.load(run.path, device="cpu").evaluate().to_dict()
    assert run.evaluate().to_dict() == pytest.approx(expected, abs=1e-3)


def test_gradients_through_kernels_match_cpu(gpu, enable_kernels, tmp_path):
    enable_kernels()
    graph = make_hub_dataset(60)
    settings = oneshot.Settings(**TINY_SETTINGS, batch_size=4, votes=False)
    actual = compute_first_gradients(graph, settings, gpu.device, tmp_path)
    expected = compute_first_gradients(graph, settings, CPU, tmp_path)
    assert compute_gradient_error(actual, expected) < 1e-3


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_tf32_is_enabled_only_in_training_steps(gpu, dataset, tmp_path, monkeypatch, precision):
    observed_modes = set()
    encode_batch = ProfileGNN.encode_batch

    def record_and_encode(*arguments):
        observed_modes.add((torch.is_grad_enabled(), torch.backends.cuda.matmul.fp32_precision == "tf32"))
        return encode_batch(*arguments)

    monkeypatch.setattr(ProfileGNN, "encode_batch", record_and_encode)
    oneshot.train(dataset, out=tmp_path, device=gpu.device, precision=precision, **TINY_SETTINGS)
    assert observed_modes == {(True, precision == "mixed"), (False, False)}


@pytest.mark.parametrize("votes", [False, True])
def test_training_step_has_no_extra_host_synchronizations(gpu, demo_graph, tmp_path, votes):
    settings = oneshot.Settings(max_nodes=20, layers=2, focus=50, batch_size=8, votes=votes, regressors=8)
    # The similarity features have lists whose lengths only the device knows.
    similarity_counts = Counter(repeat_interleave=11, nonzero=6, _unique2=2) if votes else Counter()
    steps = start_training(demo_graph, settings, gpu.device, tmp_path)
    next(steps)
    gpu.sync_counts.clear()
    next(steps)
    assert gpu.sync_counts == similarity_counts + Counter(
        nonzero=1,  # The candidates.
        _to_copy=1,  # The layout's offsets.
        _local_scalar_dense=2,  # The loss and the gradient's norm.
        repeat_interleave=4,  # In reference operators, which a real GPU does not run.
    )


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (0, 2), (2, 3)])
def test_prefetcher_returns_subgraphs_of_each_batch(gpu, demo_graph, rank, world_size):
    distributed = DistributedContext(rank, world_size)
    settings = oneshot.Settings(**TINY_SETTINGS, batch_size=7)
    masking_round = build_edge_masker(demo_graph, settings, gpu.device).get_round(0)
    prefetcher = SubgraphPrefetcher(masking_round, distributed)

    def list_ids(subgraphs):
        return [(subgraph.n_id.tolist(), subgraph.e_id.tolist()) for subgraph in subgraphs]

    for batch_index in range(3, 12):
        batch = masking_round.batches[batch_index]
        local_slice = distributed.get_local_slice(len(batch))
        entity, relation = masking_round.targets.unique_queries[:, batch[local_slice]]
        queries = prefetcher.sample_chunk(batch_index, local_slice)
        assert queries.entity.tolist() == entity.tolist()
        assert queries.relation.tolist() == relation.tolist()
        expected = masking_round.context.sample_subgraphs(entity, relation)
        assert list_ids(queries.subgraphs) == list_ids(expected.subgraphs)


def test_chunk_and_micro_batch_sizes_follow_free_memory(limited_gpu, demo_graph):
    settings = oneshot.Settings()
    model = build_model(settings, demo_graph).to(limited_gpu.device)

    def plan_sizes(free_bytes):
        limited_gpu.capacity_bytes = limited_gpu.allocated_bytes + free_bytes
        get_memory_budget.cache_clear()
        context = build_context(demo_graph, demo_graph.train, settings, limited_gpu.device)
        return context.chunk_runner.chunk_size, get_micro_batch_size(model, context)

    assert plan_sizes(8e9) == (1024, 1024)
    chunk_size, micro_batch_size = plan_sizes(5e7)
    assert 1 < micro_batch_size < chunk_size < 1024


def test_evaluate_retries_after_out_of_memory_and_counts_answers_once(gpu_run, limited_gpu):
    expected = gpu_run.evaluate(limit=60)
    limit_memory(limited_gpu, 1 / 1.3)
    observed_scores = []
    reporter = RecordingReporter()
    actual = gpu_run.evaluate(
        limit=60,
        observer=lambda positive_scores, _: observed_scores.extend(positive_scores),
        reporter=reporter,
    )
    assert limited_gpu.num_out_of_memory_errors
    assert actual.to_dict() == pytest.approx(expected.to_dict(), abs=1e-4)
    assert len(observed_scores) == 120
    assert reporter.counts[-1] == (120, 120)


def test_evaluate_observes_chunk_once_if_later_micro_batch_fails(gpu_run, monkeypatch):
    call_counter = itertools.count()
    compute_scores = Scorer.compute_scores

    def fail_third_call(*arguments):
        if next(call_counter) == 2:
            raise RuntimeError("MPS backend out of memory")
        return compute_scores(*arguments)

    monkeypatch.setattr("oneshot.evaluation.evaluator.get_micro_batch_size", lambda *_: 8)
    monkeypatch.setattr(Scorer, "compute_scores", fail_third_call)
    observed_scores = []
    gpu_run.evaluate(limit=20, observer=lambda positive_scores, _: observed_scores.extend(positive_scores))
    assert next(call_counter) > 3
    assert len(observed_scores) == 40


def test_micro_batch_gradients_sum_to_batch_gradient(gpu, tmp_path, monkeypatch):
    graph = make_hub_dataset(60)  # Small enough that all entities are negatives, in any micro-batch.
    settings = oneshot.Settings(**TINY_SETTINGS, batch_size=7)
    expected = compute_first_gradients(graph, settings, gpu.device, tmp_path)
    monkeypatch.setattr("oneshot.training.gradients.get_micro_batch_size", lambda *_, **__: 3)
    actual = compute_first_gradients(graph, settings, gpu.device, tmp_path)
    assert compute_gradient_error(actual, expected) < 1e-3


def test_train_retries_after_out_of_memory(limited_gpu, demo_graph, tmp_path):
    settings = oneshot.Settings(max_nodes=200, layers=2, votes=False)
    steps = start_training(demo_graph, settings, limited_gpu.device, tmp_path)
    first_loss = next(steps)
    limited_gpu.reset_peak()
    next(steps)
    limit_memory(limited_gpu, 1 / 3)
    assert first_loss / 2 < next(steps) < 2 * first_loss  # Each query counts exactly once.
    num_errors = limited_gpu.num_out_of_memory_errors
    assert num_errors
    next(steps)
    assert limited_gpu.num_out_of_memory_errors - num_errors < 2  # The smaller chunk size is kept.


def test_out_of_memory_in_validation_loses_no_step(limited_gpu, dataset, tmp_path):
    class MemoryExhaustingReporter(oneshot.Reporter):
        def step(self, progress, step, *_):
            if step == 2:
                limited_gpu.capacity_bytes = limited_gpu.allocated_bytes

    with pytest.raises(oneshot.OneshotError, match="does not hold a single query"):
        oneshot.train(
            dataset,
            out=tmp_path,
            device=limited_gpu.device,
            reporter=MemoryExhaustingReporter(),
            **TINY_SETTINGS,
        )
    reporter = RecordingReporter()
    oneshot.train(dataset, out=tmp_path, device="cpu", resume=True, reporter=reporter)
    assert any("from step 2" in note for note in reporter.notes)
    assert pd.read_csv(tmp_path / "history.csv")["step"].tolist() == [1, 2]


def test_device_without_triton_trains_same_model(gpu, dataset, gpu_run, tmp_path, monkeypatch):
    reporter = RecordingReporter()
    with monkeypatch.context() as patcher:
        patcher.setattr(dispatch, "GPU_DEVICE_TYPES", set())
        run = oneshot.train(dataset, out=tmp_path, device=gpu.device, reporter=reporter, **TINY_SETTINGS)
        scores = run.predict(**QUERY)["score"]
    assert any("without Triton's kernels" in note for note in reporter.notes)
    np.testing.assert_allclose(scores, gpu_run.predict(**QUERY)["score"], atol=0.01)


def test_triton_failure_disables_kernels_and_is_reported(gpu, monkeypatch):
    def raise_compiler_error(_):
        raise RuntimeError("Failed to find C compiler.\nSecond line")

    monkeypatch.setattr("oneshot.ops.gpu.launch.try_launch", raise_compiler_error)
    monkeypatch.setattr(dispatch, "GPU_DEVICE_TYPES", {"cuda"})
    device = torch.device("cuda", 7)
    assert not dispatch.has_triton(device)
    assert "(RuntimeError: Failed to find C compiler.)" in describe_device(device)[0]


def test_default_device_is_gpu_of_local_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(oneshot.OneshotError, match="'cuda' is not available"):
        oneshot.train("demo", out=tmp_path)
    for name, value in {"LOCAL_RANK": "3", "RANK": "11", "WORLD_SIZE": "16"}.items():
        monkeypatch.setenv(name, value)
    for device in ("auto", torch.device("cuda")):
        with pytest.raises(oneshot.OneshotError, match="'cuda:3' is not available"):
            resolve_device(device)
