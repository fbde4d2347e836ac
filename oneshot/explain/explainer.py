"""The `Explainer` interface. It converts the paths that a subclass finds from ids to names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from oneshot.data import Vocabulary
from oneshot.data.queries import is_inverse_relation, to_forward_triple
from oneshot.explain.analogy import Hop, find_best_analogy
from oneshot.explain.explanation import Analogy, Explanation, PathWeightKind, ReasoningPath, Step
from oneshot.features import GraphContext, SampledQueries
from oneshot.models import Scorer

__all__ = ["MAX_PATHS_PER_ANSWER", "Explainer", "Hop", "PathAttribution", "WeightedPath"]

MAX_PATHS_PER_ANSWER = 3  # The HTML report has a color for each.
# Context triples connect the entities on the paths and the subgraph's top nodes. More would be unreadable.
MAX_CONTEXT_ENTITIES = 20
MAX_CONTEXT_TRIPLES = 60


class WeightedPath(NamedTuple):
    """A path in ids, whose `hops` lead from the source entity to the answer."""

    weight: float
    hops: list[Hop]


@dataclass(frozen=True)
class PathAttribution:
    """The paths that support one answer, in ids.

    Attributes:
        score: The answer's score.
        paths: At most `MAX_PATHS_PER_ANSWER` paths, by descending weight.
        edgeless_score: The answer's score on the subgraph without edges, if the explainer computes it.
    """

    score: float
    paths: list[WeightedPath]
    edgeless_score: float | None = None


class Explainer(ABC):
    """Explains the scores of a model by paths from the source entity to each answer.

    A subclass implements `attribute_paths`, and sets `weight_kind` to state what its path weights measure.

    Args:
        scorer: The model, with the graph that it reasons over.
    """

    weight_kind: ClassVar[PathWeightKind]

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    @abstractmethod
    def attribute_paths(
        self, query: SampledQueries, answer_ids: np.ndarray, is_known: bool
    ) -> list[PathAttribution]:
        """Finds the paths that support each answer.

        Args:
            query: A single query, with its subgraph.
            answer_ids: The global ids of the answers to explain, shape [num_answers].
            is_known: Whether the explained triple is a fact that was removed from the scorer's graph. If so,
                no path may consist of that triple.

        Returns:
            One attribution per answer.
        """

    def explain_answers(
        self, vocabulary: Vocabulary, query: SampledQueries, answer_ids: np.ndarray, is_known: bool = False
    ) -> list[Explanation]:
        """Explains answers to one query. Paths lead from head to tail, for a head query too.

        Args:
            vocabulary: The names and labels of the scorer's graph.
            query, answer_ids, is_known: As for `attribute_paths`.

        Returns:
            One explanation per answer.
        """
        context = self.scorer.context
        entity = int(query.entity[0])
        relation = int(query.relation[0])
        step_builder = _StepBuilder(context, vocabulary, is_inverse_relation(relation, context.num_relations))

        (subgraph,) = query.subgraphs
        # A subgraph's nodes are sorted by descending score, so this puts the edges among top nodes first.
        edge_order = np.argsort(subgraph.edge_index.max(axis=0), kind="stable")
        subgraph_triples = context.get_subgraph_triples(subgraph)[edge_order]
        top_entity_ids = subgraph.n_id[:MAX_CONTEXT_ENTITIES]

        attributions = self.attribute_paths(query, answer_ids, is_known)
        explanations = []
        for answer, attribution in zip(answer_ids.tolist(), attributions, strict=True):
            explained_step = step_builder.build_step((entity, relation, answer))
            paths = tuple(
                ReasoningPath(path.weight, step_builder.build_path_steps(path.hops))
                for path in attribution.paths
            )
            analogy = None
            # An analogy mirrors the similarity features, so it says nothing about a model without them.
            if not paths and self.scorer.model.uses_similarity_features:
                analogy = _build_analogy(step_builder, entity, relation, answer)

            path_entity_ids = [target for path in attribution.paths for _, _, target in path.hops]
            context_triples = _select_context_triples(
                subgraph_triples, [entity, answer, *path_entity_ids, *top_entity_ids]
            )
            context_steps = tuple(step_builder.build_step(tuple(row)) for row in context_triples.tolist())

            named_steps = [explained_step, *context_steps, *(step for path in paths for step in path.steps)]
            if analogy:
                named_steps += analogy.steps
            explanations.append(
                Explanation(
                    head=explained_step.head,
                    relation=explained_step.relation,
                    tail=explained_step.tail,
                    score=attribution.score,
                    score_without_paths=attribution.edgeless_score,
                    known=is_known,
                    paths=paths,
                    nearby=context_steps,
                    likeness=analogy,
                    labels=_collect_labels(named_steps, vocabulary),
                    weight_kind=self.weight_kind,
                    relation_label=explained_step.relation_label,
                )
            )
        return explanations


@dataclass(frozen=True)
class _StepBuilder:
    """Converts hops, which lead away from the source entity, to steps that lead from head to tail."""

    context: GraphContext
    vocabulary: Vocabulary
    is_head_query: bool

    def build_step(self, hop: Hop) -> Step:
        num_relations = self.context.num_relations
        head, relation, tail = to_forward_triple(hop, num_relations)
        relation_name = self.vocabulary.relations[relation]
        return Step(
            head=self.vocabulary.entities[head],
            relation=relation_name,
            tail=self.vocabulary.entities[tail],
            reversed=bool(is_inverse_relation(hop[1], num_relations) != self.is_head_query),
            known=bool(self.context.answer_index.contains(np.array([hop]))[0]),
            relation_label=self.vocabulary.relation_labels.get(relation_name),
        )

    def build_path_steps(self, hops: list[Hop]) -> tuple[Step, ...]:
        ordered_hops = hops[::-1] if self.is_head_query else hops
        return tuple(self.build_step(hop) for hop in ordered_hops)


def _build_analogy(step_builder: _StepBuilder, entity: int, relation: int, answer: int) -> Analogy | None:
    """Returns the best analogy for an answer in names, or None if there is none."""
    rule = find_best_analogy(step_builder.context, entity, relation, answer)
    if rule is None:
        return None
    return Analogy(
        weight=rule.confidence,
        steps=step_builder.build_path_steps(rule.hops),
        shared=step_builder.vocabulary.entities[rule.shared_entity],
        others=rule.body_support,
        linked=rule.support,
    )


def _select_context_triples(triples: np.ndarray, entity_ids: list[int]) -> np.ndarray:
    """Returns the first `MAX_CONTEXT_TRIPLES` of the `triples` [num_triples, 3] between `entity_ids`."""
    has_both_endpoints = np.isin(triples[:, ::2], entity_ids).all(axis=1)
    return triples[has_both_endpoints][:MAX_CONTEXT_TRIPLES]


def _collect_labels(steps: Iterable[Step], vocabulary: Vocabulary) -> dict[str, str]:
    """Returns the labels of the endpoints of `steps`, by name."""
    names = (name for step in steps for name in (step.head, step.tail))
    return {name: vocabulary.labels[name] for name in names if name in vocabulary.labels}
