"""The held-out triples of a split as queries, and the negatives that each answer is ranked among."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import AnswerIndex, to_queries
from oneshot.errors import OneshotError
from oneshot.ops.counts import compute_degrees
from oneshot.ops.indexing import flatten_id_lists
from oneshot.runtime.chunking import split_by_size
from oneshot.runtime.device import to_device

ROW_CHUNK_SIZE = 2048  # Bounds memory: a query such as (?, instance of, human) can have 100,000 rows.


class RankingTask:
    """Defines what each held-out answer is ranked among.

    If the graph lists negatives for the split, as OGB datasets do, each answer is ranked among its own
    negatives, without filtering. Otherwise it is ranked among all entities except the other answers of its
    query (the filtered protocol).

    Args:
        graph: The graph with its splits.
        split: "valid" or "test".
        filter_splits: The splits whose answers are filtered out. If "test" is not among them, entities that
            occur in none of them are filtered out too, so that the test split cannot affect the result.

    Attributes:
        queries: The source entity, relation (counting inverses) and answer of each *row*, shape
            [2 * num_triples, 3]. The rows that predict tails precede those that predict heads.
        has_negatives: Whether the graph lists negatives for the split.
    """

    def __init__(self, graph: KnowledgeGraph, split: str, filter_splits: tuple[str, ...]) -> None:
        self.graph = graph
        self.split = split
        self.queries = to_queries(graph.get_held_out_triples(split), graph.num_relations)
        self._negatives = graph.negatives.get(split)
        self.has_negatives = self._negatives is not None
        if not self.has_negatives:
            split_triples = [getattr(graph, name) for name in filter_splits]
            self._filter_index = AnswerIndex.from_triples(graph.num_relations, *split_triples)
            self._unseen_ids = np.empty(0, np.int64)
            if "test" not in filter_splits:
                degree = sum(compute_degrees(triples, graph.num_entities) for triples in split_triples)
                self._unseen_ids = np.flatnonzero(degree == 0)

    def get_rows(self, triple_indices: np.ndarray, side: str = "both") -> np.ndarray:
        """Returns the indices of the rows of `queries` that predict one or both endpoints of some triples.

        Args:
            triple_indices: Indices into the split's triples.
            side: The endpoint to predict: "both", "head" or "tail".
        """
        tail_rows = triple_indices
        head_rows = triple_indices + len(self.queries) // 2
        rows_by_side = {"both": [tail_rows, head_rows], "head": [head_rows], "tail": [tail_rows]}
        if side not in rows_by_side:
            raise OneshotError(f"side must be both, head or tail, got {side!r}.")
        return np.concatenate(rows_by_side[side])

    def get_required_ids(self, rows: np.ndarray, device: torch.device) -> list[Tensor]:
        """Returns tensors of the entity ids that `rows` need scores for. Requires `has_negatives`."""
        id_tensors: list[Tensor] = []
        for row_slice in split_by_size(len(rows), ROW_CHUNK_SIZE):
            id_tensors.extend(self._get_positives_and_negatives(rows[row_slice], device))
        return id_tensors

    def iter_score_pairs(
        self, rows_by_query: list[np.ndarray], scores: Tensor, column_index: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the arguments of `compute_ranks` for the concatenated rows, in one or more chunks.

        Args:
            rows_by_query: For each query, the indices of rows that have its source entity and relation.
            scores: Shape [num_queries, num_candidates]. The candidates include `get_required_ids` if
                `has_negatives` is True, and are all entities otherwise.
            column_index: The column of `scores` for each candidate's global id, shape [num_entities].

        Yields:
            Positive scores [chunk_size] and negative scores [chunk_size, num_negatives]. Filtered entities
            score -inf.
        """
        if self.has_negatives:
            return self._iter_listed_pairs(rows_by_query, scores, column_index)
        return self._iter_filtered_pairs(rows_by_query, scores)

    def _iter_listed_pairs(
        self, rows_by_query: list[np.ndarray], scores: Tensor, column_index: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs each answer with the negatives that the graph lists for it."""
        rows = np.concatenate(rows_by_query)
        query_index, _ = flatten_id_lists(rows_by_query, scores.device)
        for row_slice in split_by_size(len(rows), ROW_CHUNK_SIZE):
            answer_ids, negative_ids = self._get_positives_and_negatives(rows[row_slice], scores.device)
            positive_scores = scores[query_index[row_slice], column_index[answer_ids]]
            negative_scores = scores[query_index[row_slice, None], column_index[negative_ids]]
            yield positive_scores, negative_scores

    def _iter_filtered_pairs(
        self, rows_by_query: list[np.ndarray], scores: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs each answer with all entities that are not filtered out for its query."""
        device = scores.device
        rows = np.concatenate(rows_by_query)
        query_index, _ = flatten_id_lists(rows_by_query, device)
        answer_ids = to_device(self.queries[rows, 2], device)
        # This copies the scores, and prevents an answer at -inf from tying with the filtered entities.
        scores = scores.clamp(min=torch.finfo(scores.dtype).min)
        positive_scores = scores[query_index, answer_ids]

        first_rows = [query_rows[0] for query_rows in rows_by_query]
        entity, relation = self.queries[first_rows, :2].T
        known_answers = flatten_id_lists(self._filter_index.get_answers(entity, relation), device)
        filtered_score = scores.new_full((), -torch.inf)
        scores.index_put_(known_answers, filtered_score)
        scores.index_put_((query_index, answer_ids), filtered_score)
        scores.index_fill_(1, to_device(self._unseen_ids, device), -torch.inf)

        # Each chunk of negative scores is at most as large as `scores`.
        for row_slice in split_by_size(len(rows), len(rows_by_query)):
            yield positive_scores[row_slice], scores.index_select(0, query_index[row_slice])

    def _get_positives_and_negatives(self, rows: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the answer ids [num_rows] and the negative ids [num_rows, num_negatives] of `rows`."""
        negative_ids = np.asarray(self._negatives).reshape(len(self.queries), -1)
        return to_device(self.queries[rows, 2], device), to_device(negative_ids[rows], device)
