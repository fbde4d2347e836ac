"""The fraction of held-out answers inside the subgraph, for each sampling heuristic and node ratio."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import AnswerIndex, to_queries
from oneshot.errors import OneshotError
from oneshot.ops.ppr import build_simple_graph
from oneshot.progress import ProgressCounter, Reporter
from oneshot.runtime.chunking import split_by_size, split_evenly
from oneshot.runtime.threads import parallel_map
from oneshot.sampler import PPRSampler
from oneshot.sampler.heuristics import HEURISTICS
from oneshot.sampler.ppr_sampler import check_ratio, ratio_to_count

if TYPE_CHECKING:
    import pandas as pd

# Each seed searches the whole graph, so work is measured as the number of seeds times the number of triples.
SLOW_WORK_THRESHOLD = 1e11  # Above this, the reporter suggests --limit.
WORK_PER_CHUNK = 50_000_000  # Keeps each chunk short enough for regular progress updates.
MIN_SEEDS_PER_CHUNK = 4
MAX_SEEDS_PER_CHUNK = 256


def check_ratios(ratios: Sequence[float]) -> None:
    """Raises `OneshotError` unless `ratios` has at least one value and all its values are in (0, 1]."""
    if not len(ratios):
        raise OneshotError("ratios must contain at least one ratio, got none.")
    for ratio in ratios:
        check_ratio("Each of ratios", ratio)


def compute_coverage(
    graph: KnowledgeGraph,
    *,
    ratios: Sequence[float],
    split: str,
    limit: int | None = None,
    reporter: Reporter | None = None,
) -> "pd.DataFrame":
    """Measures how many held-out answers are among the nodes that each heuristic samples.

    Each triple is counted in both directions. The heuristics see only the training triples.

    Args:
        graph: The graph with its splits.
        ratios: The subgraph sizes, as fractions of the number of entities.
        split: "valid" or "test".
        limit: Use only `limit` triples of the split: the first, or on OGB datasets a fixed random sample.
        reporter: Receives progress updates.

    Returns:
        The fraction of covered answers, with a row for each heuristic and a column for each unique ratio.
    """
    import pandas as pd  # Slow to import, and the rest of this package does not need it.

    check_ratios(ratios)
    ratios = sorted(set(ratios))
    reporter = reporter or Reporter()
    queries = to_queries(graph.get_held_out_triples(split, limit), graph.num_relations)
    queries[:, 1] = 0  # The heuristics ignore relations, so answers are grouped by source entity only.
    answer_index = AnswerIndex(queries)
    num_seeds = len(answer_index)
    if num_seeds * len(graph.train) > SLOW_WORK_THRESHOLD:
        reporter.note(f"Each of {num_seeds:,} entities searches the whole graph. Try --limit for a sample.")

    edge_index = graph.train[:, ::2].T
    adjacency = build_simple_graph(edge_index, graph.num_entities)
    sampler = PPRSampler(edge_index, num_nodes=graph.num_entities, node_ratio=ratios[-1])
    subgraph_sizes = [ratio_to_count(ratio, graph.num_entities) for ratio in ratios]
    progress = ProgressCounter(reporter, "Sampling", num_seeds)

    def order_by_ppr(seeds: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        for seed_slice in split_evenly(len(seeds), max_size=sampler.block):
            top_ids, _ = sampler.topk(seeds[seed_slice])
            for padded_ids in top_ids.numpy():
                yield padded_ids[padded_ids >= 0]

    orderings = {name: build_ordering(adjacency) for name, build_ordering in HEURISTICS.items()}
    orderings["PPR"] = order_by_ppr

    def count_chunk(seed_slice: slice) -> np.ndarray:
        seeds, relation = answer_index.unique_queries[:, seed_slice]
        answers_by_seed = answer_index.get_answers(seeds, relation)
        rng = np.random.default_rng(seed_slice.start)
        counts = np.zeros((len(orderings), len(ratios)))
        for row, order_nodes in enumerate(orderings.values()):
            for node_order, answer_ids in zip(order_nodes(seeds, rng), answers_by_seed, strict=True):
                counts[row] += _count_covered(node_order, answer_ids, subgraph_sizes, graph.num_entities)
        progress.advance(len(seeds))
        return counts

    chunk_size = int(np.clip(WORK_PER_CHUNK // len(graph.train), MIN_SEEDS_PER_CHUNK, MAX_SEEDS_PER_CHUNK))
    covered_counts = np.sum(parallel_map(count_chunk, split_by_size(num_seeds, chunk_size)), axis=0)
    return pd.DataFrame(
        covered_counts / len(queries),
        index=pd.Index(list(orderings), name="heuristic"),
        columns=pd.Index(ratios, name="ratio"),
    )


def _count_covered(
    node_order: np.ndarray, answer_ids: np.ndarray, subgraph_sizes: list[int], num_entities: int
) -> np.ndarray:
    """Counts the answers among the first nodes of `node_order`, for each of the sorted `subgraph_sizes`."""
    max_size = subgraph_sizes[-1]
    selected_ids = node_order[:max_size]
    node_position = np.full(num_entities, max_size)
    node_position[selected_ids] = np.arange(len(selected_ids))
    return (node_position[answer_ids, None] < subgraph_sizes).sum(axis=0)
