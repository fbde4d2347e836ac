"""Times the push solver against PyG's `get_ppr` at equal recall: python -m benchmarks.push

Each solver finds the top 2,000 nodes on one thread, for random endpoints of validation triples. The time
excludes building the graph. PyG's threshold is lowered until it reaches the recall of the push solver, or
takes 100 times as long.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
import torch

from benchmarks.common import create_parser, measure_seconds, print_header, print_row
from benchmarks.ppr_baselines import compute_pyg_scores
from benchmarks.sampler import find_baseline_top_ids, find_top_ids
from oneshot import PPRSampler
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.ops.ppr import build_simple_graph
from tests.support.recall import compute_recall

TOP_K = 2000
MAX_SLOWDOWN = 100
PYG_THRESHOLDS = 10 ** -np.arange(5, 10, 0.5)
NO_PUSH_THRESHOLD = 1.0  # PyG does almost no work at this threshold, other than sorting the edges.


class SolverResult(NamedTuple):
    """A solver's time for all seeds, and its recall of the converged top K."""

    label: str
    seconds: float
    recall: float


def measure_sampler(
    label: str, sampler: PPRSampler, seeds: np.ndarray, converged_scores: np.ndarray, repeats: int
) -> SolverResult:
    """Measures `sampler.topk`. The call that measures the recall also compiles the kernels."""
    recall = compute_recall(find_top_ids(sampler, seeds), converged_scores, TOP_K)
    seconds = measure_seconds(partial(find_top_ids, sampler, seeds), repeats)
    return SolverResult(label, seconds, recall)


def iter_pyg_results(
    edge_index: np.ndarray,
    seeds: np.ndarray,
    converged_scores: np.ndarray,
    push_result: SolverResult,
    repeats: int,
) -> Iterator[SolverResult]:
    """Measures PyG at decreasing thresholds.

    Args:
        edge_index: The edges, shape [2, num_edges].
        seeds: The seed nodes, shape [num_seeds].
        converged_scores: The reference scores, shape [num_seeds, num_nodes].
        push_result: The search ends at this recall, or at `MAX_SLOWDOWN` times this duration.
        repeats: The number of calls that measure PyG's fixed cost per call.
    """
    num_nodes = converged_scores.shape[1]
    adjacency = build_simple_graph(edge_index, num_nodes)
    undirected_edge_index = torch.from_numpy(np.stack(adjacency.nonzero())).long()
    top_ids: list[np.ndarray] = []

    def update_top_ids(threshold: float) -> None:
        solver = partial(compute_pyg_scores, undirected_edge_index, num_nodes, threshold)
        top_ids[:] = find_baseline_top_ids(solver, TOP_K, seeds)

    update_top_ids(NO_PUSH_THRESHOLD)  # PyG compiles on first use.
    torch.set_num_threads(1)  # Numba's first parallel call resets it.
    # PyG sorts the edges in each call. That counts as building the graph, so it is subtracted.
    sorting_seconds = measure_seconds(partial(update_top_ids, NO_PUSH_THRESHOLD), repeats)
    for threshold in PYG_THRESHOLDS:
        seconds = measure_seconds(partial(update_top_ids, threshold), 1) - sorting_seconds
        recall = compute_recall(top_ids, converged_scores, TOP_K)
        if seconds > sorting_seconds / 2:  # A shorter time is within the noise of the subtraction.
            yield SolverResult(f"PyG, {threshold:.0e}", seconds, recall)
        if recall >= push_result.recall or seconds > MAX_SLOWDOWN * push_result.seconds:
            return


def measure_graph(graph: KnowledgeGraph, num_seeds: int, repeats: int) -> None:
    """Prints a row for each solver, and for each threshold of PyG."""
    edge_index = graph.train[:, ::2].T
    num_nodes = graph.num_entities
    endpoints = graph.valid[:, ::2].ravel()
    seeds = np.random.default_rng(0).permutation(endpoints[np.isin(endpoints, edge_index)])[:num_seeds]
    push_sampler = PPRSampler(edge_index, num_nodes=num_nodes, max_nodes=TOP_K, solver="push")
    sweeps_sampler = PPRSampler(edge_index, num_nodes=num_nodes, max_nodes=TOP_K, solver="sweeps")
    converged_scores = sweeps_sampler.scores(seeds).numpy()
    push_result = measure_sampler("push", push_sampler, seeds, converged_scores, repeats)

    def print_result(result: SolverResult) -> None:
        print_row(
            f"{num_nodes:,}",
            result.label,
            f"{1000 * result.seconds / len(seeds):,.2f}",
            f"{result.recall:.3f}",
            f"{result.seconds / push_result.seconds:,.1f}x",
        )

    print_result(push_result)
    print_result(measure_sampler("sweeps", sweeps_sampler, seeds, converged_scores, repeats))
    for pyg_result in iter_pyg_results(edge_index, seeds, converged_scores, push_result, repeats):
        print_result(pyg_result)


def main() -> None:
    """Prints the milliseconds per seed, the recall, and the time relative to the push solver."""
    parser = create_parser(__doc__, ["ogbl-wikikg2"])
    parser.add_argument("--seeds", type=int, default=48)
    args = parser.parse_args()
    numba.set_num_threads(1)
    torch.set_num_threads(1)
    print_header("Entities", "Solver", "ms per seed", "Recall", "Ratio")
    for name in args.datasets:
        measure_graph(load_dataset(name, data_dir=args.data_dir), args.seeds, args.repeats)


if __name__ == "__main__":
    main()
