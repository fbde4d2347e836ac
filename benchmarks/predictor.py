"""Times the `paper` predictor against a per-edge PyG baseline: python -m benchmarks.predictor

Both get the same weights, subgraphs and threads, in float32 and without dropout. The time excludes sampling,
and includes oneshot's sorting of the nodes by hop. Memory is the peak that a training pass adds to a new
process, on Linux.
"""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from benchmarks.common import create_parser, measure_seconds, print_header, print_row
from benchmarks.measurement import measure_call, run_in_new_process
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.queries import to_queries
from oneshot.engine.builders import build_context
from oneshot.engine.config_loader import PACKAGED_CONFIG_DIRECTORY, read_config
from oneshot.engine.families import build_model
from oneshot.engine.settings import Settings
from oneshot.models import get_micro_batch_size
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.device import CPU, to_device
from oneshot.sampler.pyg_batch import to_pyg_batch
from tests.support.per_edge import compute_per_edge_scores

PAPER_CONFIGS = {
    "WN18RR": read_config(PACKAGED_CONFIG_DIRECTORY / "wn18rr-paper.yaml"),
    "NELL-995": read_config(PACKAGED_CONFIG_DIRECTORY / "nell-995-paper.yaml"),
    "YAGO3-10-partial": read_config(PACKAGED_CONFIG_DIRECTORY / "yago3-10-paper.yaml"),
}
FALLBACK_CONFIG = {"model": "paper", "width": 64, "layers": 6}  # For datasets that the paper does not cover.


class ModelPasses(NamedTuple):
    """Two implementations that score the same queries. If called with True, each also computes gradients."""

    baseline: Callable[[bool], Tensor]
    fused: Callable[[bool], Tensor]


def build_passes(
    graph: KnowledgeGraph, settings: Settings, num_queries: int, device: torch.device
) -> ModelPasses:
    """Builds a model, samples the subgraphs of random validation queries, and returns both passes.

    Args:
        graph: The graph.
        settings: The settings of a `paper` model.
        num_queries: The number of queries in each pass.
        device: The device of the model and the subgraphs.
    """
    model = build_model(settings, graph).to(device)
    context = build_context(graph, graph.train, settings, device)
    validation_queries = np.random.default_rng(0).permutation(to_queries(graph.valid, graph.num_relations))
    query_ids = validation_queries[:num_queries].T.copy()  # [3, num_queries]
    queries = context.sample_subgraphs(query_ids[0], query_ids[1])
    _, relation, answer = to_device(query_ids, device)
    pyg_batch = to_pyg_batch(queries.subgraphs, context.device_tensors.edge_type.long()).to(device)

    def run_backward(scores: Tensor, chunk: slice) -> Tensor:
        if scores.requires_grad:
            loss = torch.nn.functional.cross_entropy(scores, answer[chunk], reduction="sum")
            torch.autograd.grad(loss, list(model.parameters()))
        return scores.detach()

    def run_baseline(training: bool) -> Tensor:
        with torch.set_grad_enabled(training):
            scores = compute_per_edge_scores(model, pyg_batch, relation, graph.num_entities)
            return run_backward(scores, slice(None))

    def run_fused(training: bool) -> Tensor:
        def run_chunk(chunk: slice) -> Tensor:
            with torch.set_grad_enabled(training):
                batch = model.build_batch(context, queries[chunk], context.entity_ids)
                return run_backward(model(batch, torch.empty(graph.num_entities, 0)), chunk)

        max_size = get_micro_batch_size(model, context)
        return torch.cat(context.chunk_runner.map_chunks(run_chunk, num_queries, max_size=max_size))

    return ModelPasses(run_baseline, run_fused)


def check_same_scores(passes: ModelPasses) -> None:
    """Raises `AssertionError` if the two passes give different scores. This also warms both up."""
    expected = passes.baseline(False)
    torch.testing.assert_close(
        passes.fused(True), expected, rtol=1e-2, atol=1e-2 * float(expected.abs().max())
    )


def get_paper_settings(dataset_name: str) -> Settings:
    """Returns the settings of the `paper` model for a dataset."""
    return Settings().with_overrides(PAPER_CONFIGS.get(dataset_name, FALLBACK_CONFIG))


def measure_milliseconds(
    dataset_name: str, data_dir: Path | None, num_queries: int, repeats: int
) -> list[list[float]]:
    """Returns the milliseconds per query of the baseline and the fused pass, in inference and in training."""
    graph = load_dataset(dataset_name, data_dir=data_dir)
    passes = build_passes(graph, get_paper_settings(dataset_name), num_queries, CPU)
    check_same_scores(passes)
    return [
        [1000 * measure_seconds(partial(run_pass, training), repeats) / num_queries for run_pass in passes]
        for training in (False, True)
    ]


def measure_training_bytes(
    dataset_name: str, data_dir: Path | None, num_queries: int, pass_name: str
) -> float:
    """Returns the memory that a training pass adds. `pass_name` is a field of `ModelPasses`.

    Call it in a new process, which has no freed memory to reuse.
    """
    settings = get_paper_settings(dataset_name)
    warm_up = getattr(build_passes(load_dataset("demo"), settings, 1, CPU), pass_name)
    warm_up(True)  # Loads the libraries and the kernels.
    del warm_up
    graph = load_dataset(dataset_name, data_dir=data_dir)
    run_pass = getattr(build_passes(graph, settings, num_queries, CPU), pass_name)
    initial_bytes = psutil.Process().memory_info().rss
    _, peak_bytes = measure_call(partial(run_pass, True))
    return peak_bytes - initial_bytes


def main() -> None:
    """Prints a row for each graph, and the geometric means of the ratios."""
    parser = create_parser(__doc__, [*PAPER_CONFIGS, "FB15k-237"])
    parser.add_argument("--queries", type=int, default=4, help="The baseline needs gigabytes for each query.")
    args = parser.parse_args()
    print_header(
        "Graph",
        *("Inference: PyG, ms", "oneshot", "ratio"),
        *("Training: PyG, ms", "oneshot", "ratio"),
        *("Training memory: PyG, GB", "oneshot", "ratio"),
    )
    ratios_by_dataset = []
    for name in args.datasets:
        with retain_freed_memory():
            timings = measure_milliseconds(name, args.data_dir, args.queries, args.repeats)
        gigabytes = [
            run_in_new_process(measure_training_bytes, name, args.data_dir, args.queries, pass_name) / 1e9
            for pass_name in ModelPasses._fields
        ]
        cells = []
        for baseline, fused in timings:
            cells += [f"{baseline:.0f}", f"{fused:.1f}", f"{baseline / fused:.1f}x"]
        baseline, fused = gigabytes
        cells += [f"{baseline:.2f}", f"{fused:.2f}", f"{baseline / fused:.1f}x"]
        print_row(name, *cells)
        ratios_by_dataset.append([baseline / fused for baseline, fused in (*timings, gigabytes)])
    mean_ratios = map(statistics.geometric_mean, zip(*ratios_by_dataset, strict=True))
    print_row("Geometric mean", *(cell for ratio in mean_ratios for cell in ("", "", f"{ratio:.1f}x")))


if __name__ == "__main__":
    main()
