"""The explanation of one answer, in entity and relation names, and its text and JSON forms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from oneshot.formatting import format_entity, format_labeled_name

# A smaller weight would be printed as 0.00.
MIN_PRINTED_WEIGHT = 0.005
# If the edges raise a score by more than this but no single path matters, the paths are redundant.
REDUNDANT_PATHS_MARGIN = 0.5


class PathWeightKind(Enum):
    """What the weight of a `ReasoningPath` measures. Each explainer states its own.

    Attributes:
        SCORE_DROP: The smallest drop in the answer's score when one step of the path is deleted.
        GENERATION_PROBABILITY: The probability that the model generates the path.
    """

    SCORE_DROP = auto()
    GENERATION_PROBABILITY = auto()


@dataclass(frozen=True)
class Step:
    """One hop of a path.

    Attributes:
        head, relation, tail: The triple, in the direction in which the graph stores it.
        reversed: Whether the path traverses the triple from tail to head.
        known: Whether the graph contains the triple. If not, the model proposes it.
        relation_label: The label of the relation, or None if it has none.
    """

    head: str
    relation: str
    tail: str
    reversed: bool = False
    known: bool = True
    relation_label: str | None = None

    @property
    def relation_text(self) -> str:
        """The relation's name and label, with a suffix if the step is only proposed."""
        return self.format_relation(label_only=False)

    @property
    def start(self) -> str:
        """The entity at which the step starts."""
        return self.tail if self.reversed else self.head

    @property
    def end(self) -> str:
        """The entity at which the step ends."""
        return self.head if self.reversed else self.tail

    def format_relation(self, label_only: bool) -> str:
        """Formats the relation like `relation_text`. With `label_only`, a label replaces the name."""
        if label_only:
            text = self.relation_label or self.relation
        else:
            text = format_labeled_name(self.relation, self.relation_label)
        return text if self.known else f"{text} (proposed)"

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object of the step."""
        return {
            "head": self.head,
            **_get_relation_items(self),
            "tail": self.tail,
            "reversed": self.reversed,
            "known": self.known,
        }


@dataclass(frozen=True)
class ReasoningPath:
    """A path from the head of an explained triple to its tail.

    Attributes:
        weight: The importance of the path. `Explanation.weight_kind` states what it measures.
        steps: The hops, from head to tail.
    """

    weight: float
    steps: tuple[Step, ...]

    @property
    def weight_text(self) -> str:
        """The weight with two decimals, but never rounded to zero."""
        return f"{self.weight:.2f}" if self.weight >= MIN_PRINTED_WEIGHT else "<0.01"

    def format_steps(self, labels: Mapping[str, str], labels_only: bool = False) -> str:
        """Formats the path as one line, such as `a --r--> b <--s-- c`.

        Args:
            labels: The labels of entities, by name.
            labels_only: Whether a label replaces the name of its entity or relation. By default it follows
                the name.
        """

        def format_node(name: str) -> str:
            return labels.get(name, name) if labels_only else format_entity(name, labels)

        tokens = [format_node(self.steps[0].start)]
        for step in self.steps:
            relation = step.format_relation(labels_only)
            tokens.append(f"<--{relation}--" if step.reversed else f"--{relation}-->")
            tokens.append(format_node(step.end))
        return " ".join(tokens)

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object of the path."""
        return {"weight": self.weight, "steps": [step.to_dict() for step in self.steps]}


@dataclass(frozen=True)
class Analogy(ReasoningPath):
    """A path through an entity that is similar to one endpoint of a triple and linked to the other.

    Its weight is a rule confidence that is counted in the graph, not a measured part of the score.

    Attributes:
        shared: The common neighbor: the endpoint and the similar entity have the same relation to it.
        others: The number of entities with that relation to `shared`, excluding the endpoint.
        linked: How many of those have the triple's relation to the other endpoint.
    """

    shared: str
    others: int
    linked: int

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object of the analogy."""
        return super().to_dict() | {"shared": self.shared, "others": self.others, "linked": self.linked}


@dataclass(frozen=True)
class Explanation:
    """One answer, with the evidence for it.

    Attributes:
        head, relation, tail: The explained triple.
        score: The answer's score.
        score_without_paths: Its score on the subgraph without edges, or None if the explainer does not
            compute one, as for SelfHier.
        known: Whether the graph contains the triple. If so, it was removed from the graph before scoring.
        paths: The paths that support the score, by descending weight. There may be none.
        nearby: Context triples from the subgraph, for drawing.
        likeness: If there is no path, the best analogy that supports the triple, if any.
        labels: The labels of the entities that this explanation names.
        weight_kind: What the weights of `paths` measure.
        relation_label: The label of `relation`, or None if it has none.
    """

    head: str
    relation: str
    tail: str
    score: float
    score_without_paths: float | None
    known: bool
    paths: tuple[ReasoningPath, ...]
    nearby: tuple[Step, ...] = field(default=(), repr=False)
    likeness: Analogy | None = None
    labels: dict[str, str] = field(default_factory=dict, repr=False)
    weight_kind: PathWeightKind = field(default=PathWeightKind.SCORE_DROP, repr=False)
    relation_label: str | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON object that `oneshot explain --json` prints for this answer."""
        return {
            "head": self.head,
            **_get_relation_items(self),
            "tail": self.tail,
            "score": self.score,
            "score_without_paths": self.score_without_paths,
            "known": self.known,
            "paths": [path.to_dict() for path in self.paths],
            "likeness": self.likeness.to_dict() if self.likeness else None,
            "labels": dict(self.labels),
        }

    @property
    def relation_text(self) -> str:
        """The relation's name, followed by its label if it has one."""
        return format_labeled_name(self.relation, self.relation_label)

    @property
    def displayed_paths(self) -> tuple[ReasoningPath, ...]:
        """The paths, or the analogy if there are none."""
        if self.paths or self.likeness is None:
            return self.paths
        return (self.likeness,)

    @property
    def reason(self) -> str:
        """One sentence on the weight of the best path or, without paths, on the analogy."""
        if self.paths:
            weight_text = self.paths[0].weight_text
            if self.weight_kind is PathWeightKind.GENERATION_PROBABILITY:
                return f"The model writes this path with probability {weight_text}."
            return f"Without this path, the score falls by at least {weight_text}."
        if self.likeness:
            return self._describe_analogy(self.likeness)
        return "No single path matters to this score."

    @property
    def summary(self) -> str:
        """The score and what it is based on, in a few sentences."""
        if self.weight_kind is PathWeightKind.GENERATION_PROBABILITY:
            text = self._summarize_generated_paths()
        else:
            text = self._summarize_score_drops()
        if self.known:
            return f"The graph holds this fact, so it was scored without it. {text}"
        return text

    def _describe_analogy(self, analogy: Analogy) -> str:
        is_similar_to_head = analogy.steps[0].end == analogy.shared
        endpoint = self._get_label(self.head if is_similar_to_head else self.tail)
        other_endpoint = self._get_label(self.tail if is_similar_to_head else self.head)
        shared = self._get_label(analogy.shared)
        verb = "has" if analogy.linked == 1 else "have"
        return (
            f"By likeness: {analogy.linked:,} of {analogy.others:,} with the same link to {shared} "
            f"as {endpoint} {verb} the link {self.relation_label or self.relation} with {other_endpoint}."
        )

    def _summarize_score_drops(self) -> str:
        score_text = f"Score {self.score:.2f}"
        if self.score_without_paths is None:
            return f"{score_text}."
        comparison = f"{score_text}; it would be {self.score_without_paths:.2f} with no paths."
        if self.paths:
            return comparison
        if self.score > self.score_without_paths + REDUNDANT_PATHS_MARGIN:
            return f"{comparison} No single path matters, since others can stand in for each."
        return (
            f"{score_text}. It rests on no path, but on what kinds of entity the two are, "
            "what similar ones are linked to, and how common the answer is."
        )

    def _summarize_generated_paths(self) -> str:
        score_text = f"Score {self.score:.2f}."
        if not self.paths and self.known:
            return f"{score_text} The generator wrote no path to it."
        if not self.paths:
            return f"{score_text} The generator wrote no path to it, so it ranks below all answers with one."
        if all(step.known for path in self.paths for step in path.steps):
            return score_text
        return f"{score_text} Steps marked as proposed are the model's guesses, and not facts of the graph."

    def _get_label(self, name: str) -> str:
        return self.labels.get(name, name)


def _get_relation_items(triple: Step | Explanation) -> dict[str, str]:
    """Returns the JSON key `relation`, and `relation_label` if the relation has a label."""
    if triple.relation_label is None:
        return {"relation": triple.relation}
    return {"relation": triple.relation, "relation_label": triple.relation_label}
