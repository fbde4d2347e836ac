"""Times `PPRSampler.topk` against other libraries: python -m benchmarks.sampler

Each library finds the top 10% of the entities for random heads of validation triples. Recall is the fraction
of the converged top K that it finds, where ties with the K-th count as found. Each baseline runs at its
cheapest setting that reaches 99% recall, or at the first that is 1,000 times slower than oneshot. The time
excludes building a library's graph, but includes the matrix that PyG, NetworkX and scikit-network derive from
it in each call. The baselines need the `benchmarks` extra.
"""

import bisect
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common import create_parser, measure_seconds, print_header, print_row
from benchmarks.ppr_baselines import BASELINES, Solver
from oneshot import PPRSampler
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.ops.ppr import build_simple_graph
from tests.support.recall import compute_recall

TARGET_RECALL = 0.99
MAX_SLOWDOWN = 1000
MAX_SCIPY_ITERATIONS = 64


def build_scipy_sampler(
    edge_index: np.ndarray, num_nodes: int, seeds: np.ndarray, **options: float
) -> PPRSampler:
    """Builds the SciPy baseline: multithreaded power iteration in float32, on 32 seeds at a time.

    Args:
        edge_index: The edges, shape [2, num_edges].
        num_nodes: The number of nodes.
        seeds: The sampler gets the smallest number of iterations that reaches `TARGET_RECALL` on these.
        **options: Other arguments of `PPRSampler`.
    """
    sampler = PPRSampler(edge_index, num_nodes=num_nodes, solver="scipy", **options)
    converged_scores = sampler.scores(seeds).numpy()
    solver = sampler.solver
    solver.transition = solver.transition.astype(np.float32)

    def reaches_target_recall(num_iterations: int) -> bool:
        solver.num_iterations = num_iterations
        return compute_recall(find_top_ids(sampler, seeds), converged_scores, sampler.k) >= TARGET_RECALL

    solver.num_iterations = bisect.bisect(range(MAX_SCIPY_ITERATIONS), False, key=reaches_target_recall)
    return sampler


def find_top_ids(sampler: PPRSampler, seeds: np.ndarray) -> list[np.ndarray]:
    """Returns the ids of each seed's top `sampler.k` nodes."""
    n_id, _ = sampler.topk(seeds)
    return list(n_id.numpy())


def find_baseline_top_ids(solver: Solver, k: int, seeds: np.ndarray) -> list[np.ndarray]:
    """Returns the ids of each seed's top `k` nodes, by the scores of another library."""
    return [np.argpartition(-scores, k - 1)[:k] for scores in solver(seeds)]


def measure_graph(graph: KnowledgeGraph, num_seeds: int, num_baseline_seeds: int, repeats: int) -> list[str]:
    """Returns the table cells for oneshot, SciPy and each of `BASELINES`.

    Args:
        graph: The graph, whose training triples are used.
        num_seeds: The number of seeds for oneshot and SciPy.
        num_baseline_seeds: The number of seeds for the other libraries, which are timed once.
        repeats: The number of timed calls of oneshot and SciPy.
    """
    edge_index = graph.train[:, ::2].T
    num_nodes = graph.num_entities
    adjacency = build_simple_graph(edge_index, num_nodes)
    seeds = np.random.default_rng(0).permutation(np.unique(graph.valid[:, 0]))
    seeds = seeds[np.diff(adjacency.indptr)[seeds] > 0][:num_seeds]  # PyG omits an isolated seed.
    baseline_seeds = seeds[:num_baseline_seeds]
    sampler = PPRSampler(edge_index, num_nodes=num_nodes)
    converged_scores = PPRSampler(edge_index, num_nodes=num_nodes, solver="scipy").scores(seeds).numpy()

    def measure_selection(
        find_ids: Callable[[np.ndarray], list[np.ndarray]], timed_seeds: np.ndarray, num_calls: int
    ) -> tuple[float, float]:
        """Returns the milliseconds per seed, and the recall."""
        top_ids = []
        seconds = measure_seconds(lambda: top_ids.append(find_ids(timed_seeds)), num_calls)
        return 1000 * seconds / len(timed_seeds), compute_recall(top_ids[0], converged_scores, sampler.k)

    sampler.topk(seeds)  # Compiles the kernels.
    scipy_sampler = build_scipy_sampler(edge_index, num_nodes, seeds)
    results = [
        measure_selection(partial(find_top_ids, sampler), seeds, repeats),
        measure_selection(partial(find_top_ids, scipy_sampler), seeds, repeats),
    ]
    oneshot_milliseconds, _ = results[0]
    for iter_solvers in BASELINES.values():
        for setting_index, solver in enumerate(iter_solvers(adjacency)):
            find_ids = partial(find_baseline_top_ids, solver, sampler.k)
            if setting_index == 0:
                find_ids(baseline_seeds[:1])  # PyG compiles on first use.
            milliseconds, recall = measure_selection(find_ids, baseline_seeds, 1)
            if recall >= TARGET_RECALL or milliseconds > MAX_SLOWDOWN * oneshot_milliseconds:
                break
        results.append((milliseconds, recall))
    return [
        f"{milliseconds:,.2f} ({recall:.3f}), {milliseconds / oneshot_milliseconds:,.1f}x"
        for milliseconds, recall in results
    ]


def main() -> None:
    """Prints a row for each graph: milliseconds per seed, recall, and the time relative to oneshot."""
    parser = create_parser(__doc__, ["WN18RR", "Hetionet-partial", "YAGO3-10-partial"])
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--slow-seeds", type=int, default=2, help="Seeds for all baselines except SciPy.")
    args = parser.parse_args()
    print_header("Graph", "oneshot", "SciPy", *BASELINES)
    for name in args.datasets:
        graph = load_dataset(name, data_dir=args.data_dir)
        print_row(name, *measure_graph(graph, args.seeds, args.slow_seeds, args.repeats))


if __name__ == "__main__":
    main()
