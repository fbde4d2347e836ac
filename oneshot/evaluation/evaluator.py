"""The evaluation loop: ranks held-out answers with one forward pass for each unique query."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from oneshot.data.queries import AnswerIndex, is_inverse_relation, to_base_relation
from oneshot.evaluation.metrics import Metrics, compute_metrics
from oneshot.evaluation.ranking_task import RankingTask
from oneshot.evaluation.ranks import compute_ranks
from oneshot.features import SampledQueries
from oneshot.models import Scorer, get_micro_batch_size
from oneshot.ops.indexing import build_column_index, flatten_id_lists, get_unique_ids
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext

# The queries of a micro-batch all score the same candidates, so a query that has listed negatives for more
# rows than this gets a micro-batch of its own.
MAX_ROWS_PER_SHARED_QUERY = 64

COLD_START_GROUPS = {
    "emerging head": (True, False),
    "emerging answer": (False, True),
    "both emerging": (True, True),
}
"""For each group, whether the source entity and the answer are outside the largest connected component."""

ScoreCallback = Callable[[np.ndarray, np.ndarray], None]
"""Receives the arguments of `compute_ranks` for the model's scores, in chunks and from several threads."""


@dataclass(frozen=True)
class RankResult:
    """The result of `rank_answers`. Each array has shape [num_rows].

    Attributes:
        ranks: The rank of each answer under the model.
        in_subgraph: 1.0 if the answer is inside its query's subgraph, and 0.0 otherwise.
        baseline_ranks: The rank of each answer if entities are scored by how often they answer the relation.
    """

    ranks: np.ndarray
    in_subgraph: np.ndarray
    baseline_ranks: np.ndarray

    def compute_metrics(self, selection: np.ndarray, split: str, side: str) -> Metrics:
        """Computes the metrics of the answers that `selection`, an index array or a mask, selects."""
        return compute_metrics(
            self.ranks[selection], self.in_subgraph[selection], self.baseline_ranks[selection], split, side
        )


def rank_answers(
    scorer: Scorer,
    task: RankingTask,
    rows: np.ndarray,
    *,
    progress: Callable[[int], None] | None = None,
    score_callback: ScoreCallback | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> RankResult:
    """Ranks the answers of some rows of a task.

    Args:
        scorer: The model with its message-passing graph.
        task: The queries and the ranking protocol.
        rows: Indices into `task.queries`, shape [num_rows].
        progress: Called with the number of rows that were ranked since its last call.
        score_callback: Receives the scores that this process ranks.
        distributed: The processes that divide the queries. All must make this call, and all get the result.

    Returns:
        One entry for each of `rows`, in the same order.
    """
    context = scorer.context
    # Maps each unique query to the positions in `rows` that ask it.
    position_index = AnswerIndex(np.column_stack([task.queries[rows, :2], np.arange(len(rows))]))
    max_shared_rows = MAX_ROWS_PER_SHARED_QUERY if task.has_negatives else len(rows)
    num_candidates = 0 if task.has_negatives else context.num_entities
    results = np.zeros((3, len(rows)))  # The fields of `RankResult`.

    def rank_chunk(query_slice: slice) -> None:
        entity, relation = position_index.unique_queries[:, query_slice]
        queries = context.sample_subgraphs(entity, relation)
        positions = position_index.get_answers(entity, relation)
        is_large = [len(query_positions) > max_shared_rows for query_positions in positions]
        micro_batch_size = get_micro_batch_size(scorer.model, context, num_candidates)

        # A chunk is retried if the GPU runs out of memory, so callbacks wait until it has succeeded.
        score_pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for batch_slice in _iter_micro_batches(is_large, micro_batch_size):
            rows_by_query = [rows[query_positions] for query_positions in positions[batch_slice]]
            results[:, np.concatenate(positions[batch_slice])] = _rank_micro_batch(
                scorer, task, queries[batch_slice], rows_by_query, score_pairs if score_callback else None
            )
        if score_callback:
            for positive_scores, negative_scores in score_pairs:
                score_callback(positive_scores, negative_scores)
        if progress:
            progress(sum(map(len, positions)))

    with retain_freed_memory():
        context.chunk_runner.map_chunks(rank_chunk, len(position_index), distributed)

    # The rows of other processes still have rank 0, so a sum merges the results.
    num_remote_rows = int((results[0] == 0).sum())
    if progress and num_remote_rows:
        progress(num_remote_rows)
    (merged_results,) = distributed.all_reduce_sum([torch.from_numpy(results)])
    return RankResult(*merged_results.numpy())


def summarize_ranks(
    result: RankResult,
    task: RankingTask,
    rows: np.ndarray,
    side: str = "both",
    *,
    outside_largest_component: np.ndarray | None = None,
) -> Metrics:
    """Computes the overall metrics, and those of each relation and side.

    Args:
        result: The result of `rank_answers`.
        task, rows: The arguments of `rank_answers`.
        side: The side for which `rows` were selected.
        outside_largest_component: The mask from `GraphContext`, shape [num_entities]. If it is passed, the
            result includes `cold_start`.
    """
    graph = task.graph
    directed_relation = task.queries[rows, 1]
    relation = to_base_relation(directed_relation, graph.num_relations)
    predicts_head = is_inverse_relation(directed_relation, graph.num_relations)

    def summarize_by_side(positions: np.ndarray) -> Metrics:
        head_mask = predicts_head[positions]
        by_side = {
            name: result.compute_metrics(side_positions, task.split, name)
            for name, side_positions in (("tail", positions[~head_mask]), ("head", positions[head_mask]))
            if len(side_positions)
        }
        return replace(result.compute_metrics(positions, task.split, side), by_side=by_side)

    by_relation = {
        graph.vocabulary.relations[relation_id]: summarize_by_side(np.flatnonzero(relation == relation_id))
        for relation_id in np.unique(relation)
    }
    cold_start = {}
    if outside_largest_component is not None:
        endpoints_outside = outside_largest_component[task.queries[rows, ::2]]  # [num_rows, 2]
        for name, pattern in COLD_START_GROUPS.items():
            group_mask = (endpoints_outside == pattern).all(axis=1)
            if group_mask.any():
                cold_start[name] = result.compute_metrics(group_mask, task.split, side)
    return replace(summarize_by_side(np.arange(len(rows))), by_relation=by_relation, cold_start=cold_start)


def _rank_micro_batch(
    scorer: Scorer,
    task: RankingTask,
    queries: SampledQueries,
    rows_by_query: list[np.ndarray],
    score_pairs: list[tuple[np.ndarray, np.ndarray]] | None,
) -> np.ndarray:
    """Computes the fields of `RankResult` for the concatenated `rows_by_query`, shape [3, num_rows].

    Appends the positive and negative scores to `score_pairs`, unless that is None.
    """
    context = scorer.context
    candidate_ids = context.entity_ids
    column_index = context.entity_ids
    if task.has_negatives:
        required_ids = task.get_required_ids(np.concatenate(rows_by_query), context.device)
        candidate_ids = get_unique_ids(context.num_entities, queries.subgraphs.n_id, *required_ids)
        column_index = build_column_index(candidate_ids, context.num_entities)

    scores = scorer.compute_scores(queries, candidate_ids)  # [num_queries, num_candidates]
    ranks = []
    for positive_scores, negative_scores in task.iter_score_pairs(rows_by_query, scores, column_index):
        ranks.append(compute_ranks(positive_scores, negative_scores))
        if score_pairs is not None:
            score_pairs.append((positive_scores.cpu().numpy(), negative_scores.cpu().numpy()))

    answers_by_query = [task.queries[query_rows, 2] for query_rows in rows_by_query]
    in_subgraph = _find_answers_in_subgraphs(queries, answers_by_query, column_index, len(candidate_ids))

    answer_counts = context.count_answers(queries.relation, candidate_ids)
    baseline_pairs = task.iter_score_pairs(rows_by_query, answer_counts, column_index)
    baseline_ranks = [compute_ranks(*score_pair) for score_pair in baseline_pairs]
    # Stacking first makes this a single transfer from the device.
    return torch.stack([torch.cat(ranks), in_subgraph, torch.cat(baseline_ranks)]).cpu().numpy()


def _find_answers_in_subgraphs(
    queries: SampledQueries, answers_by_query: list[np.ndarray], column_index: Tensor, num_candidates: int
) -> Tensor:
    """Returns whether each of the concatenated answers is a node of its query's subgraph."""
    subgraphs = queries.subgraphs
    node_mask = torch.zeros(len(queries), num_candidates, dtype=torch.bool, device=queries.device)
    node_mask.index_put_((subgraphs.batch, column_index[subgraphs.n_id]), node_mask.new_ones(()))
    query_index, answer_ids = flatten_id_lists(answers_by_query, queries.device)
    return node_mask[query_index, column_index[answer_ids]]


def _iter_micro_batches(is_large: list[bool], max_size: int) -> Iterator[slice]:
    """Yields consecutive slices of at most `max_size` queries. A large query gets a slice of its own."""
    start = 0
    for stop in range(1, len(is_large) + 1):
        is_last = stop == len(is_large)
        if is_last or stop - start == max_size or is_large[stop - 1] or is_large[stop]:
            yield slice(start, stop)
            start = stop
