"""The result tables: answers to queries, computed batch by batch, and proposed triples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from oneshot import result_format as columns
from oneshot.data import Vocabulary
from oneshot.data.queries import MISSING_ID, to_directed_queries, to_forward_triples
from oneshot.explain.explainer import Explainer
from oneshot.explain.explanation import Explanation, ReasoningPath, Step
from oneshot.features import SampledQueries
from oneshot.formatting import format_count
from oneshot.inference.calibration import Calibration
from oneshot.inference.top_k import TopKOptions
from oneshot.models import Scorer
from oneshot.progress import ProgressCounter, Reporter
from oneshot.runtime.allocator import retain_freed_memory

if TYPE_CHECKING:
    import pandas as pd

# These bound the memory of one part of a streamed table.
MAX_QUERIES_PER_PART = 1024
MAX_ROWS_PER_PART = 500_000

ALL_ANSWERS_KNOWN_NOTE = (
    "The graph already holds every possible answer to {}. `predict --include-known` lists such facts."
)


class _AnswerRows(NamedTuple):
    """Rows of the table, as parallel arrays of shape [num_rows].

    `explanations` holds None for a known answer, and for every answer if there is no explainer.
    """

    answer_ids: np.ndarray
    ranks: np.ndarray
    scores: np.ndarray
    is_known: np.ndarray
    probabilities: np.ndarray
    explanations: np.ndarray

    @classmethod
    def concatenate_rows(cls, parts: list["_AnswerRows"]) -> "_AnswerRows":
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def slice_rows(self, start: int, stop: int) -> "_AnswerRows":
        return _AnswerRows(*(array[start:stop] for array in self))


@dataclass(frozen=True)
class PredictionTableBuilder:
    """Answers queries, and converts the answers to tables of names.

    Attributes:
        scorer: The model, with the graph that it reasons over.
        vocabulary: The names and labels of that graph.
        calibration: Converts scores to probabilities.
        top_k: Which answers to list.
        explainer: Provides the path and reason columns. With None, the tables lack them.
    """

    scorer: Scorer
    vocabulary: Vocabulary
    calibration: Calibration
    top_k: TopKOptions
    explainer: Explainer | None = None

    def iter_tables(
        self, query_triples: np.ndarray, reporter: Reporter, number_queries: bool
    ) -> Iterator["pd.DataFrame"]:
        """Yields the consecutive parts of the table of answers, in the order of the queries.

        Args:
            query_triples: Head, base relation and tail ids, shape [num_queries, 3]. A row with a `MISSING_ID`
                endpoint gets its top answers, and a complete triple gets one row.
            reporter: Receives the progress, and a note if a query has no answer to list.
            number_queries: Whether to add the query column, which counts from 1.
        """
        context = self.scorer.context
        num_queries = len(query_triples)
        progress = ProgressCounter(reporter if num_queries > 1 else Reporter(), "Answering", num_queries)
        max_rows_per_query = min(self.top_k.k, context.num_entities)
        part_size = int(np.clip(MAX_ROWS_PER_PART // max_rows_per_query, 1, MAX_QUERIES_PER_PART))
        for start in range(0, num_queries, part_size):
            queries = to_directed_queries(query_triples[start : start + part_size], context.num_relations)
            rows_by_query = self._answer_queries(queries, progress)
            row_counts = [len(rows.answer_ids) for rows in rows_by_query]
            num_unanswered = row_counts.count(0)
            if num_unanswered:
                reporter.note(ALL_ANSWERS_KNOWN_NOTE.format(format_count(num_unanswered, "query", "queries")))

            rows = _AnswerRows.concatenate_rows(rows_by_query)
            query_index = np.repeat(np.arange(len(queries)), row_counts)  # [num_rows]
            edges = np.column_stack([queries[query_index, :2], rows.answer_ids])
            triples = to_forward_triples(edges, context.num_relations)
            query_numbers = 1 + start + query_index if number_queries else None
            yield self._build_table(triples, rows, query_numbers)

    def _answer_queries(self, queries: np.ndarray, progress: ProgressCounter) -> list[_AnswerRows]:
        """Answers directed `queries` [num_queries, 3], scoring each distinct (entity, relation) once."""
        context = self.scorer.context
        unique_queries, unique_index = np.unique(queries[:, :2], axis=0, return_inverse=True)
        unique_index = unique_index.ravel()

        def answer_chunk(chunk: slice) -> dict[int, _AnswerRows]:
            entity, relation = unique_queries[chunk].T.copy()
            sampled_queries = context.sample_subgraphs(entity, relation)
            chunk_rows: dict[int, _AnswerRows] = {}
            for offset, scores in enumerate(self.scorer.compute_scores_numpy(sampled_queries)):
                query_indices = np.flatnonzero(unique_index == chunk.start + offset)
                query = sampled_queries[offset : offset + 1]
                results = self._answer_unique_query(query, scores, queries[query_indices, 2])
                chunk_rows.update(zip(query_indices.tolist(), results, strict=True))
            progress.advance(len(chunk_rows))
            return chunk_rows

        rows_by_index: dict[int, _AnswerRows] = {}
        with retain_freed_memory():
            for chunk_rows in context.chunk_runner.map_chunks(answer_chunk, len(unique_queries)):
                rows_by_index.update(chunk_rows)
        return [rows_by_index[index] for index in range(len(queries))]

    def _answer_unique_query(
        self, query: SampledQueries, scores: np.ndarray, requested_ids: np.ndarray
    ) -> list[_AnswerRows]:
        """Computes the rows of all input queries that share one entity and relation.

        Args:
            query: The single (entity, relation) query, with its subgraph.
            scores: Its score for each entity, shape [num_entities].
            requested_ids: For each input query, the answer to score, or `MISSING_ID` for the top answers.

        Returns:
            The rows of each input query.
        """
        known_mask = self.scorer.context.get_answer_mask(query.entity[0], query.relation[0])
        is_top_k_request = requested_ids == MISSING_ID
        given_ids = np.unique(requested_ids[~is_top_k_request])
        top_ids = np.empty(0, np.int64)
        if is_top_k_request.any():
            top_ids = self.top_k.select_top_k(scores, known_mask)

        # The top answers come first, followed by the distinct given answers.
        answer_ids = np.append(top_ids, given_ids)
        ranks = 1 + np.arange(len(top_ids))
        if len(given_ids):
            ranks = np.append(ranks, self.top_k.compute_answer_ranks(scores, known_mask, given_ids))
        is_known = known_mask[answer_ids]
        explanations = np.full(len(answer_ids), None)
        if self.explainer is not None and not is_known.all():
            new_ids = answer_ids[~is_known]
            explanations[~is_known] = self.explainer.explain_answers(self.vocabulary, query, new_ids)
        rows = _AnswerRows(
            answer_ids=answer_ids,
            ranks=ranks,
            scores=scores[answer_ids].astype(np.float64),
            is_known=is_known,
            probabilities=self.calibration.compute_probabilities(scores, known_mask, answer_ids),
            explanations=explanations,
        )

        top_rows = rows.slice_rows(0, len(top_ids))
        row_indices = len(top_ids) + given_ids.searchsorted(requested_ids)
        return [
            top_rows if is_top_k else rows.slice_rows(row_index, row_index + 1)
            for is_top_k, row_index in zip(is_top_k_request, row_indices, strict=True)
        ]

    def _build_table(
        self, triples: np.ndarray, rows: _AnswerRows, query_numbers: np.ndarray | None
    ) -> "pd.DataFrame":
        values = build_name_columns(triples, self.vocabulary)
        values[columns.RANK] = rows.ranks
        values[columns.SCORE] = rows.scores
        values[columns.KNOWN] = rows.is_known
        values[columns.PROBABILITY] = rows.probabilities
        if self.explainer is not None:
            steps = map(Step, values[columns.HEAD], values[columns.RELATION], values[columns.TAIL])
            texts = [
                self._format_path_and_reason(explanation, step)
                for explanation, step in zip(rows.explanations, steps, strict=True)
            ]
            values[columns.PATH] = np.array([path for path, _ in texts], object)
            values[columns.REASON] = np.array([reason for _, reason in texts], object)
        if query_numbers is not None:
            values[columns.QUERY] = query_numbers
        return _to_dataframe(values)

    def _format_path_and_reason(self, explanation: Explanation | None, triple: Step) -> tuple[str, str]:
        """Returns the path and reason cells. A known triple has no explanation, and is its own path."""
        labels = self.vocabulary.labels
        if explanation is None:
            triple = replace(triple, relation_label=self.vocabulary.relation_labels.get(triple.relation))
            path = ReasoningPath(1, (triple,))
            return path.format_steps(labels, labels_only=True), "The graph holds this fact."
        paths = explanation.displayed_paths
        path_text = paths[0].format_steps(labels, labels_only=True) if paths else ""
        return path_text, explanation.reason


def build_proposal_table(
    triples: np.ndarray, path_counts: np.ndarray, num_accepted: int, vocabulary: Vocabulary
) -> "pd.DataFrame":
    """Builds the table of `Run.proposed`.

    Args:
        triples: The proposed head, relation and tail ids, shape [num_triples, 3].
        path_counts: The number of generated paths that contain each triple, shape [num_triples].
        num_accepted: How many of the first triples the model uses as edges.
        vocabulary: The names and labels of the graph.
    """
    values = build_name_columns(triples, vocabulary)
    values[columns.STATUS] = np.full(len(triples), "proposed", object)
    values[columns.PATH_COUNT] = path_counts.copy()
    values[columns.ACCEPTED] = np.arange(len(triples)) < num_accepted
    return _to_dataframe(values)


def build_name_columns(triples: np.ndarray, vocabulary: Vocabulary) -> dict[str, np.ndarray]:
    """Converts `triples` [num_triples, 3] to name columns, each followed by its label column if any."""
    head_ids, relation_ids, tail_ids = triples.T.tolist()
    values = {}
    for column, ids, names, labels in (
        (columns.HEAD, head_ids, vocabulary.entities, vocabulary.labels),
        (columns.RELATION, relation_ids, vocabulary.relations, vocabulary.relation_labels),
        (columns.TAIL, tail_ids, vocabulary.entities, vocabulary.labels),
    ):
        values[column] = np.array([names[index] for index in ids], object)
        if labels:
            label_cells = [labels.get(name, "") for name in values[column]]
            values[columns.LABEL_COLUMNS[column]] = np.array(label_cells, object)
    return values


def _to_dataframe(values: dict[str, np.ndarray]) -> "pd.DataFrame":
    import pandas as pd  # Importing it is slow, and evaluation does not need it.

    return pd.DataFrame(values, copy=False)
