import json
from dataclasses import replace

import numpy as np
import pytest

import oneshot
from tests.support.graphs import (
    generate_random_triples,
    get_named_train_triples,
    write_dataset,
    write_planted_rule_dataset,
)


def assert_valid_paths(explanation, graph_triples):
    """Asserts that the paths are sorted, simple paths of `graph_triples` from head to tail."""
    for path in explanation.paths:
        visited = [explanation.head]
        for step in path.steps:
            assert step.known
            assert (step.head, step.relation, step.tail) in graph_triples
            assert (step.tail if step.reversed else step.head) == visited[-1]
            visited.append(step.end)
        assert visited[-1] == explanation.tail
        assert len(set(visited)) == len(visited)
    weights = [path.weight for path in explanation.paths]
    assert weights == sorted(weights, reverse=True)
    assert {(step.head, step.relation, step.tail) for step in explanation.nearby} <= graph_triples


@pytest.mark.parametrize("given_side", ["head", "tail"])
def test_explain_returns_graph_paths_for_top_predictions(demo_run, given_side):
    vocabulary = demo_run.graph.vocabulary
    graph_triples = get_named_train_triples(demo_run.graph)
    step_directions = set()
    for head, relation, tail in demo_run.graph.test[:6]:
        entity = head if given_side == "head" else tail
        query = {given_side: vocabulary.entities[entity], "relation": vocabulary.relations[relation]}
        explanations = demo_run.explain(**query, k=2)
        predictions = demo_run.predict(**query, k=2)
        for explanation, row in zip(explanations, predictions.itertuples(), strict=True):
            assert (explanation.head, explanation.relation, explanation.tail) == row[1:4]
            assert explanation.score == pytest.approx(row.score, abs=1e-4)
            assert_valid_paths(explanation, graph_triples)
            step_directions |= {step.reversed for path in explanation.paths for step in path.steps}
    assert step_directions == {True, False}


@pytest.mark.parametrize("overrides", [{}, {"model": "paper"}, {"message": "redgnn", "aggregation": "max"}])
def test_explain_ranks_planted_rule_first(tmp_path, overrides):
    dataset_directory, rule_triples = write_planted_rule_dataset(tmp_path / "data")
    settings = {"steps": 120, "layers": 3, "width": 32, "max_nodes": 60, "learning_rate": 5e-3, "focus": 0}
    run = oneshot.train(dataset_directory, out=tmp_path / "run", **settings, **overrides)
    graph_triples = get_named_train_triples(run.graph)
    best_path_relations = []
    for head, _, tail in rule_triples[:10]:
        (explanation,) = run.explain(head=f"e{head}", relation="r2", tail=f"e{tail}")
        assert_valid_paths(explanation, graph_triples)
        if explanation.paths:
            best_path_relations.append([step.relation for step in explanation.paths[0].steps])
    assert best_path_relations.count(["r0", "r1"]) >= 8


def test_explain_excludes_known_triple_from_its_paths(demo_run):
    graph_triples = get_named_train_triples(demo_run.graph)
    known_triple = min(triple for triple in graph_triples if triple[1] == "citizen of")
    head, relation, tail = known_triple
    (explanation,) = demo_run.explain(head=head, relation=relation, tail=tail)
    assert explanation.known
    assert explanation.paths
    assert_valid_paths(explanation, graph_triples - {known_triple})


@pytest.mark.parametrize("endpoint", [{"head": "Ada Marwick"}, {"tail": "Calderia"}])
def test_analogy_is_graph_path_with_correct_counts(demo_run, endpoint):
    graph_triples = get_named_train_triples(demo_run.graph)
    explanations = demo_run.explain(**endpoint, relation="citizen of", k=60)
    explanations_with_analogy = [explanation for explanation in explanations if explanation.likeness]
    assert explanations_with_analogy
    for explanation in explanations_with_analogy:
        analogy = explanation.likeness
        assert_valid_paths(replace(explanation, paths=(analogy,)), graph_triples)

        first_step, _, last_step = analogy.steps
        is_similar_to_head = last_step.relation == explanation.relation and first_step.end == analogy.shared
        entity = explanation.head if is_similar_to_head else explanation.tail
        attribute_step = first_step if is_similar_to_head else last_step
        column = 0 if attribute_step.head == entity else 2
        similar_entities = {
            triple[column]
            for triple in graph_triples
            if triple[1] == attribute_step.relation and triple[2 - column] == analogy.shared
        } - {entity}
        if is_similar_to_head:
            implied_triples = {(name, explanation.relation, explanation.tail) for name in similar_entities}
        else:
            implied_triples = {(explanation.head, explanation.relation, name) for name in similar_entities}
        assert analogy.others == len(similar_entities)
        assert analogy.linked == len(implied_triples & graph_triples)


def test_explain_reports_answer_without_paths(tmp_path):
    triples = np.vstack([generate_random_triples(0, 30, 2, 200), [[40, 0, 41]]])
    dataset_directory = write_dataset(
        tmp_path / "data", train=triples[20:], valid=triples[:10], test=triples[10:20]
    )
    run = oneshot.train(dataset_directory, out=tmp_path / "run", steps=3, layers=2)
    html_path = tmp_path / "report.html"
    for tail in ("e3", "e40"):
        (explanation,) = run.explain(head="e40", relation="r1", tail=tail, html=html_path)
        assert json.loads(json.dumps(explanation.to_dict()))["paths"] == []
        assert "rests on no" in html_path.read_text(encoding="utf-8")
