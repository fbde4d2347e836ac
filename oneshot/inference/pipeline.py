"""The steps from a prediction request to its result tables or explanations."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.data.queries import (
    MISSING_ID,
    invert_relation,
    is_inverse_relation,
    to_base_relation,
    to_directed_queries,
)
from oneshot.errors import OneshotError
from oneshot.explain.explainer import Explainer
from oneshot.explain.explanation import Explanation
from oneshot.features import GraphContext
from oneshot.formatting import format_entity, format_labeled_name
from oneshot.inference.calibration import Calibration, fit_calibration
from oneshot.inference.prediction_table import ALL_ANSWERS_KNOWN_NOTE, PredictionTableBuilder
from oneshot.inference.request import PredictionRequest, ResolvedRequest, resolve_request
from oneshot.inference.scorer_cache import ScorerCache, ScorerFactory
from oneshot.models import Scorer
from oneshot.progress import Reporter

if TYPE_CHECKING:
    import pandas as pd

# These bound the cost of the check for reversed queries, which visits all entities for each relation.
MAX_DIRECTION_CHECK_QUERIES = 1024
MAX_DIRECTION_CHECK_RELATIONS = 8


class InferencePipeline:
    """Answers and explains prediction requests with one trained model.

    Args:
        graph: The graph that the model was trained on.
        build_scorer: Builds a scorer for the model.
        build_explainer: Builds the explainer for such a scorer.
        calibration: The model's calibration. With None, one is fitted on first use.

    Attributes:
        scorers: The cache of the model's scorers.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        build_scorer: ScorerFactory,
        build_explainer: Callable[[Scorer], Explainer],
        calibration: Calibration | None = None,
    ) -> None:
        self.scorers = ScorerCache(graph, build_scorer)
        self._graph = graph
        self._build_explainer = build_explainer
        self._calibration = calibration

    @property
    def calibration(self) -> Calibration:
        """The map from scores to probabilities."""
        if self._calibration is None:
            self._calibration = fit_calibration(self.scorers.get_scorer("train"), self._graph)
        return self._calibration

    def iter_prediction_tables(
        self, request: PredictionRequest, reporter: Reporter | None = None
    ) -> Iterator["pd.DataFrame"]:
        """Validates a request at once, and answers its queries lazily.

        Args:
            request: Either a head, a tail or both, or else `queries`.
            reporter: Receives notes on the inputs, and the progress.

        Returns:
            The consecutive parts of the table of answers.
        """
        has_queries = request.queries is not None
        if request.has_endpoint == has_queries:
            raise OneshotError("Give --head or --tail, or both to score one triple; or else --queries.")
        reporter = reporter or Reporter()
        resolved, scorer = self._prepare_request(request, reporter)
        table_builder = PredictionTableBuilder(
            scorer=scorer,
            vocabulary=resolved.extended_graph.vocabulary,
            calibration=self.calibration,
            top_k=resolved.top_k,
            explainer=self._build_explainer(scorer) if request.explain else None,
        )
        return table_builder.iter_tables(resolved.query_triples, reporter, number_queries=has_queries)

    def explain_answers(
        self, request: PredictionRequest, reporter: Reporter | None = None
    ) -> list[Explanation]:
        """Explains the top answers to a single query, or a single triple.

        Args:
            request: A relation with a head, a tail or both. It must not have `queries`.
            reporter: Receives notes on the inputs.

        Returns:
            One explanation per answer, best first.
        """
        reporter = reporter or Reporter()
        resolved, scorer = self._prepare_request(request, reporter)
        graph = resolved.extended_graph
        (triple,) = resolved.query_triples
        is_complete = MISSING_ID not in triple
        is_known = is_complete and bool(scorer.context.answer_index.contains(resolved.query_triples)[0])
        if is_known:
            # Otherwise the triple would be its own explanation.
            scorer = self.scorers.build_scorer_without_triple(scorer, graph, triple)

        entity, relation, answer_ids = to_directed_queries(resolved.query_triples, graph.num_relations).T
        query = scorer.context.sample_subgraphs(entity, relation)
        if not is_complete:
            scores = scorer.compute_scores_numpy(query)[0]
            known_mask = scorer.context.get_answer_mask(entity[0], relation[0])
            answer_ids = resolved.top_k.select_top_k(scores, known_mask)
        if len(answer_ids) == 0:
            reporter.note(ALL_ANSWERS_KNOWN_NOTE.format("this query"))
            return []
        return self._build_explainer(scorer).explain_answers(graph.vocabulary, query, answer_ids, is_known)

    def _prepare_request(
        self, request: PredictionRequest, reporter: Reporter
    ) -> tuple[ResolvedRequest, Scorer]:
        """Resolves all names first, so that an error is reported before the slow indexing of the graph."""
        resolved = resolve_request(request, self._graph, reporter)
        graph = resolved.extended_graph
        if resolved.extra_triples is None:
            scorer = self.scorers.get_scorer(request.graph)
        else:
            scorer = self.scorers.build_extended_scorer(request.graph, graph, resolved.extra_triples)
        _warn_if_reversed(scorer.context, graph.vocabulary, resolved.query_triples, reporter)
        return resolved, scorer


def _warn_if_reversed(
    context: GraphContext, vocabulary: Vocabulary, query_triples: np.ndarray, reporter: Reporter
) -> None:
    """Notes at most one query whose entity was probably given as the wrong endpoint.

    Such an entity occurs only as the other endpoint, of a relation whose heads and tails are disjoint.
    """
    num_relations = context.num_relations
    queries = to_directed_queries(query_triples[:MAX_DIRECTION_CHECK_QUERIES], num_relations)
    entities, relations, _ = queries.T
    occurs_as_answer = context.answer_counts[entities, relations] > 0
    occurs_as_source = context.answer_counts[entities, invert_relation(relations, num_relations)] > 0
    suspect_queries = queries[occurs_as_answer & ~occurs_as_source].tolist()
    # Later entries overwrite earlier ones, so reversing keeps the first entity of each relation.
    entity_by_relation = {relation: entity for entity, relation, _ in reversed(suspect_queries)}

    for relation, entity in list(entity_by_relation.items())[:MAX_DIRECTION_CHECK_RELATIONS]:
        both_directions = np.array([relation, invert_relation(relation, num_relations)])
        answer_counts = context.count_answers(both_directions, context.entity_ids)  # [2, num_entities]
        if answer_counts.all(dim=0).any():  # Some entity is both a head and a tail of the relation.
            continue
        is_head_query = is_inverse_relation(relation, num_relations)
        given_role, usual_role = ("tail", "head") if is_head_query else ("head", "tail")
        entity_name = format_entity(vocabulary.entities[entity], vocabulary.labels)
        relation_name = vocabulary.relations[to_base_relation(relation, num_relations)]
        relation_text = format_labeled_name(relation_name, vocabulary.relation_labels.get(relation_name))
        reporter.note(
            f"{entity_name!r} is a {usual_role} of {relation_text!r}, never its {given_role}. "
            f"Did you mean it as the {usual_role}?"
        )
        return
