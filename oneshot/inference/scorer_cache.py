"""Choosing the triples that a prediction reasons over, and reusing the scorers that are built on them."""

from typing import Protocol

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.graph import SPLITS
from oneshot.errors import OneshotError
from oneshot.models import Scorer


class ScorerFactory(Protocol):
    """Builds a scorer for a trained model."""

    def __call__(
        self,
        graph: KnowledgeGraph,
        triples: np.ndarray,
        *,
        excluded_triple: np.ndarray | None = None,
        cache: bool = False,
    ) -> Scorer:
        """Builds a scorer that reasons over `triples`.

        Args:
            graph: The model's training graph, possibly with more labels and entities.
            triples: The message-passing graph, shape [num_triples, 3].
            excluded_triple: A triple that is being explained, shape [3]. It is not in `triples`, and the
                model must not use it as a proposed edge either.
            cache: Whether later commands will use the same triples, so that their indexes are worth storing.

        Raises:
            OneshotError: `graph` has new entities, and the model has per-entity parameters.
        """


class ScorerCache:
    """Keeps one scorer per combination of splits, since building a scorer indexes the whole graph.

    Scorers that depend on a single request are not cached.

    Args:
        graph: The graph that the model was trained on.
        build_scorer: Builds a scorer for that model.
    """

    def __init__(self, graph: KnowledgeGraph, build_scorer: ScorerFactory) -> None:
        self._graph = graph
        self._build_scorer = build_scorer
        self._scorers: dict[tuple[str, ...], Scorer] = {}

    def get_scorer(self, graph_mode: str | None) -> Scorer:
        """Returns the scorer for `graph_mode`, and builds it on first use.

        Args:
            graph_mode: "train" for the training triples, or "all" for all three splits. None selects the
                training triples and the splits that loading generated, never a split that was provided.
        """
        splits = self._select_splits(graph_mode)
        if splits not in self._scorers:
            self._scorers[splits] = self._build_scorer(
                self._graph, self._concatenate_splits(splits), cache=True
            )
        return self._scorers[splits]

    def build_extended_scorer(
        self, graph_mode: str | None, extended_graph: KnowledgeGraph, extra_triples: np.ndarray
    ) -> Scorer:
        """Builds a scorer that also reasons over extra triples.

        Args:
            graph_mode: As for `get_scorer`.
            extended_graph: The graph with any new entities that the extra triples name.
            extra_triples: Head, relation and tail ids, shape [num_extra_triples, 3].
        """
        from oneshot.data.deduplication import merge_triples  # It imports pandas, which is slow.

        triples = self._concatenate_splits(self._select_splits(graph_mode))
        return self._build_scorer(extended_graph, merge_triples(triples, extra_triples))

    def build_scorer_without_triple(
        self, scorer: Scorer, graph: KnowledgeGraph, triple: np.ndarray
    ) -> Scorer:
        """Builds a scorer on the triples of `scorer` except for `triple`, shape [3].

        Args:
            scorer: The scorer to derive from.
            graph: The graph that `scorer` was built for.
            triple: The head, relation and tail ids to exclude.
        """
        triples = scorer.context.triples
        is_other_triple = (triples != triple).any(axis=1)
        return self._build_scorer(graph, triples[is_other_triple], excluded_triple=triple)

    def _select_splits(self, graph_mode: str | None) -> tuple[str, ...]:
        if not graph_mode:
            return ("train", *self._graph.generated_splits)
        if graph_mode == "train":
            return ("train",)
        if graph_mode == "all":
            return SPLITS
        raise OneshotError(f"graph must be train or all, got {graph_mode!r}.")

    def _concatenate_splits(self, splits: tuple[str, ...]) -> np.ndarray:
        if splits == ("train",):
            return self._graph.train  # Avoids a copy.
        return np.vstack([getattr(self._graph, split) for split in splits])
