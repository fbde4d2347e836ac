"""A prediction request, and the resolution of its names and files to ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.data.queries import MISSING_ID, to_queries
from oneshot.data.readers.options import ReadOptions
from oneshot.errors import OneshotError
from oneshot.inference.top_k import TopKOptions
from oneshot.progress import Reporter

MAX_EXPLAINED_ANSWERS = 1000  # Per query. Each answer costs a backward pass and many forward passes.


@dataclass(frozen=True, kw_only=True)
class PredictionRequest:
    """The arguments of `Run.predict`, `Run.stream` and `Run.explain`, which document them.

    Raises:
        OneshotError: `k` is out of range.
    """

    relation: str | None = None
    head: str | None = None
    tail: str | None = None
    queries: Any = None
    k: int = 10
    include_known: bool = False
    candidates: Any = None
    explain: bool = False
    facts: Any = None
    labels: Any = None
    graph: str | None = None
    columns: str | None = None
    header: bool | None = None
    encoding: str | None = None
    where: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.k < 1:
            raise OneshotError(f"k must be at least 1, got {self.k}.")
        if self.explain and self.k > MAX_EXPLAINED_ANSWERS:
            raise OneshotError(f"k must be at most {MAX_EXPLAINED_ANSWERS} to explain answers, got {self.k}.")

    @property
    def has_endpoint(self) -> bool:
        """Whether `head` or `tail` is given."""
        return self.head is not None or self.tail is not None


@dataclass(frozen=True)
class ResolvedRequest:
    """A request in ids.

    Attributes:
        extended_graph: The run's graph with the request's labels and new entities. Its splits are unchanged.
        extra_triples: The request's `facts`, shape [num_extra_triples, 3], or None.
        query_triples: Head, base relation and tail ids, shape [num_queries, 3], with `MISSING_ID` for an
            endpoint to predict.
        top_k: Which answers to list.
    """

    extended_graph: KnowledgeGraph
    extra_triples: np.ndarray | None
    query_triples: np.ndarray
    top_k: TopKOptions


def resolve_request(request: PredictionRequest, graph: KnowledgeGraph, reporter: Reporter) -> ResolvedRequest:
    """Reads the files of a request and looks up all its names.

    The readers import pandas, which is slow, so each is imported only if the request needs it.

    Args:
        request: The request.
        graph: The graph that the model was trained on. It is not modified.
        reporter: Receives notes on what was read.

    Raises:
        OneshotError: An input is malformed, or names an unknown entity or relation.
    """
    options = ReadOptions(request.columns, request.header, request.encoding, request.where)
    vocabulary = graph.vocabulary
    entity_types = graph.entity_types
    extra_triples = None
    candidate_ids = None
    notes: list[str] = []
    results = []
    if request.labels is not None:
        from oneshot.data.readers.labels import add_labels

        # A label of an unknown entity may belong to one that the extra triples introduce.
        vocabulary, notes = add_labels(
            vocabulary, request.labels, options, keep_unknown=request.facts is not None
        )
    if request.facts is not None:
        from oneshot.data.readers.extra_triples import read_extra_triples

        vocabulary, result = read_extra_triples(vocabulary, request.facts, options)
        results.append(result)
        extra_triples = result.ids
        entity_types = _infer_entity_types(graph, extra_triples, len(vocabulary.entities))
    if request.candidates is not None:
        from oneshot.data.readers.candidates import read_candidates

        results.append(read_candidates(vocabulary, request.candidates, options))
        candidate_ids = results[-1].ids
    if request.queries is not None:
        from oneshot.data.readers.queries import read_queries

        results.append(read_queries(vocabulary, request.queries, request.relation, options))
        query_triples = results[-1].ids
    else:
        query_triples = _resolve_single_query(request, vocabulary)
    options.check_where_applied([title for result in results for title in result.where_titles])

    for note in [*notes, *(note for result in results for note in result.notes)]:
        reporter.note(note)
    if vocabulary is not graph.vocabulary or extra_triples is not None:
        graph = replace(graph, vocabulary=vocabulary, entity_types=entity_types)
    top_k = TopKOptions(request.k, request.include_known, candidate_ids)
    return ResolvedRequest(graph, extra_triples, query_triples, top_k)


def _resolve_single_query(request: PredictionRequest, vocabulary: Vocabulary) -> np.ndarray:
    """Returns the ids of the request's head, relation and tail, shape [1, 3]."""
    if request.relation is None or not request.has_endpoint:
        raise OneshotError(
            "Give a relation, and a head, a tail or both; "
            f"got relation={request.relation!r}, head={request.head!r}, tail={request.tail!r}."
        )
    head_id = MISSING_ID if request.head is None else vocabulary.entity_id(request.head)
    tail_id = MISSING_ID if request.tail is None else vocabulary.entity_id(request.tail)
    return np.array([[head_id, vocabulary.relation_id(request.relation), tail_id]])


def _infer_entity_types(
    graph: KnowledgeGraph, extra_triples: np.ndarray, num_entities: int
) -> np.ndarray | None:
    """Returns the types of all `num_entities` entities, or None if the graph has no types.

    A new entity gets the type that the same endpoint of its relation has in the training triples.
    """
    if graph.entity_types is None:
        return None
    _, train_relations, train_answers = to_queries(graph.train, graph.num_relations).T
    answer_type_by_relation = np.zeros(2 * graph.num_relations, np.int64)
    answer_type_by_relation[train_relations] = graph.entity_types[train_answers]

    _, extra_relations, extra_answers = to_queries(extra_triples, graph.num_relations).T
    entity_types = np.zeros(num_entities, np.int64)
    entity_types[extra_answers] = answer_type_by_relation[extra_relations]
    entity_types[: graph.num_entities] = graph.entity_types
    return entity_types
