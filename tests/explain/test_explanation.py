from dataclasses import replace

import pytest

from oneshot.explain.explanation import Analogy, Explanation, PathWeightKind, ReasoningPath, Step

STEPS = (Step("a", "r", "c"), Step("b", "s", "c", reversed=True, known=False))
EXPLANATION = Explanation("a", "q", "b", 2.0, 1.0, False, (ReasoningPath(0.5, STEPS),), labels={"c": "City"})


def test_to_dict_has_documented_keys():
    steps = [
        {"head": "a", "relation": "r", "tail": "c", "reversed": False, "known": True},
        {"head": "b", "relation": "s", "tail": "c", "reversed": True, "known": False},
    ]
    explanation = replace(EXPLANATION, nearby=STEPS, likeness=Analogy(0.25, STEPS, "c", others=5, linked=2))
    assert explanation.to_dict() == {
        "head": "a",
        "relation": "q",
        "tail": "b",
        "score": 2.0,
        "score_without_paths": 1.0,
        "known": False,
        "paths": [{"weight": 0.5, "steps": steps}],
        "likeness": {"weight": 0.25, "steps": steps, "shared": "c", "others": 5, "linked": 2},
        "labels": {"c": "City"},
    }


def test_format_steps_shows_directions_labels_and_proposed_steps():
    (path,) = EXPLANATION.paths
    assert path.format_steps(EXPLANATION.labels) == "a --r--> c (City) <--s (proposed)-- b"
    assert path.format_steps(EXPLANATION.labels, labels_only=True) == "a --r--> City <--s (proposed)-- b"


def test_path_shows_relation_labels():
    path = ReasoningPath(1, tuple(replace(step, relation_label=step.relation.upper()) for step in STEPS))
    assert path.format_steps({}) == "a --r (R)--> c <--s (S) (proposed)-- b"
    assert path.format_steps({}, labels_only=True) == "a --R--> c <--S (proposed)-- b"
    assert [step["relation_label"] for step in path.to_dict()["steps"]] == ["R", "S"]


@pytest.mark.parametrize("score_without_paths", [1.0, None])
def test_reason_and_summary_follow_weight_kind(score_without_paths):
    ablated = replace(EXPLANATION, score_without_paths=score_without_paths)
    assert ablated.reason == "Without this path, the score falls by at least 0.50."
    assert "proposed" not in ablated.summary

    generated = replace(ablated, weight_kind=PathWeightKind.GENERATION_PROBABILITY)
    assert generated.reason == "The model writes this path with probability 0.50."
    assert "proposed" in generated.summary
