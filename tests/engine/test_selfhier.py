"""End-to-end tests of `model="selfhier"` through the public API."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import oneshot
from oneshot.cli.app import build_app
from oneshot.engine.builders import build_context
from oneshot.engine.families import build_scorer
from oneshot.models import Scorer
from oneshot.selfhier import Proposals, self_verification
from oneshot.selfhier.beam_search import MISSING_STRATEGY_PENALTY
from oneshot.training import trainer
from tests.support.graphs import (
    generate_random_triples,
    get_named_train_triples,
    write_dataset,
    write_planted_rule_dataset,
)

SELFHIER_SETTINGS = {
    "model": "selfhier",
    "layers": 3,
    "max_nodes": 60,
    "focus": 0,
    "generator_width": 16,
    "beam": 8,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on a graph in which relation r2 follows from r0 and then r1."""
    directory = tmp_path_factory.mktemp("selfhier")
    dataset, _ = write_planted_rule_dataset(directory / "data")
    options = SELFHIER_SETTINGS | {"steps": 80, "masking": 0.1, "verification": 0.2, "generator_layers": 1}
    return oneshot.train(dataset, out=directory / "run", **options)


@pytest.fixture(scope="module")
def random_dataset(tmp_path_factory):
    triples = np.unique(generate_random_triples(0, 80, 3, 300), axis=0)
    triples = np.random.default_rng(0).permutation(triples)
    directory = tmp_path_factory.mktemp("random") / "data"
    return write_dataset(directory, train=triples[40:], valid=triples[:20], test=triples[20:40])


def to_names(run, triples):
    entities = run.graph.vocabulary.entities
    relations = run.graph.vocabulary.relations
    return [(entities[head], relations[relation], entities[tail]) for head, relation, tail in triples]


def load_with_proposals(run, triples, num_accepted):
    loaded_run = oneshot.load(run.path)
    loaded_run.model.proposals = Proposals(triples, np.ones(len(triples), np.int64), num_accepted)
    return loaded_run


def test_selfhier_learns_and_generates_planted_rule(run):
    assert run.evaluate(side="tail").mrr > 0.8
    best_path_relations = []
    for head, relation, tail in to_names(run, run.graph.test):
        (explanation,) = run.explain(head=head, relation=relation, tail=tail)
        best_path_relations += [[step.relation for step in path.steps] for path in explanation.paths[:1]]
    assert best_path_relations.count(["r0", "r1"]) >= 6


@pytest.mark.parametrize("side", ["head", "tail"])
def test_explain_marks_step_known_only_if_graph_contains_it(run, side):
    train_triples = get_named_train_triples(run.graph)
    proposed_triples = run.model.proposals.triples
    accepting_run = load_with_proposals(run, proposed_triples, len(proposed_triples))
    known_flags = set()
    for head, relation, tail in to_names(run, [*run.graph.test[:4], *proposed_triples[:4]]):
        query = {side: head if side == "head" else tail, "relation": relation, "k": 5}
        explanations = accepting_run.explain(**query)
        predictions = accepting_run.predict(**query)
        assert [explanation.score for explanation in explanations] == predictions["score"].tolist()
        for explanation in explanations:
            for path in explanation.paths:
                starts = [step.tail if step.reversed else step.head for step in path.steps]
                assert [*starts, explanation.tail] == [explanation.head, *(step.end for step in path.steps)]
                for step in path.steps:
                    assert step.known == ((step.head, step.relation, step.tail) in train_triples)
                    known_flags.add(step.known)
    assert known_flags == {True, False}


def test_path_scorer_ranks_unreached_entities_in_gnn_order(run):
    vocabulary = run.graph.vocabulary
    context = build_context(run.graph, run.graph.train, run.settings, run.model.device)
    query = context.sample_subgraphs(
        np.array([vocabulary.entity_id("e0")]), np.array([vocabulary.relation_id("r2")])
    )
    scores = build_scorer(run.model, run.settings, context).compute_scores_numpy(query)[0]
    gnn_scores = Scorer(run.model.gnn, context).compute_scores_numpy(query)[0]
    unreached_ids = np.flatnonzero(scores < -3 * MISSING_STRATEGY_PENALTY)
    assert 400 < len(unreached_ids) < len(scores)
    assert (np.diff(scores[unreached_ids[np.argsort(gnn_scores[unreached_ids])]]) >= 0).all()
    assert len(set(scores[unreached_ids])) > 100


def test_predict_generates_path_from_new_entity(run):
    middle, _, end = next(triple for triple in to_names(run, run.graph.train) if triple[1] == "r1")
    predictions = run.predict(head="new", relation="r2", facts=[("new", "r0", middle)], k=1, explain=True)
    assert predictions["path"].tolist() == [f"new --r0--> {middle} --r1--> {end}"]


def test_predict_with_include_known_ranks_known_answers_first(run):
    ((head, relation, _),) = to_names(run, run.graph.train[:1])
    is_known = run.predict(head=head, relation=relation, include_known=True)["known"].tolist()
    assert is_known[0]
    assert is_known == sorted(is_known, reverse=True)


def test_explain_excludes_explained_triple_from_proposed_edges(run):
    ((head, relation, tail),) = to_names(run, run.graph.test[:1])
    scores = []
    for num_accepted in (0, 1):
        loaded_run = load_with_proposals(run, run.graph.test[:1], num_accepted)
        (explanation,) = loaded_run.explain(head=head, relation=relation, tail=tail, graph="all")
        scores.append(explanation.score)
    assert scores[0] == scores[1]


def test_self_verification_is_skipped_when_time_budget_allows_few_steps(random_dataset, tmp_path):
    short_run = oneshot.train(random_dataset, out=tmp_path / "run", minutes=0.01, **SELFHIER_SETTINGS)
    with pytest.raises(oneshot.OneshotError, match="no proposed facts"):
        short_run.proposed()


def test_explain_reaches_answer_outside_subgraph_of_isolated_head(run):
    train = run.graph.train
    head_id = run.graph.vocabulary.entity_id("e0")
    graph = replace(run.graph, train=train[(train[:, ::2] != head_id).all(axis=1)])
    (explanation,) = oneshot.Run(run.path, graph, run.settings, run.model).explain(
        head="e0", relation="r2", k=1
    )
    assert not explanation.paths[0].steps[0].known
    assert "proposed" in explanation.summary


def test_proposed_lists_only_new_triples_in_python_and_cli(run):
    table = run.proposed()
    assert len(table) > 0
    assert not set(map(tuple, table.iloc[:, :3].to_numpy())) & get_named_train_triples(run.graph)
    json_output = CliRunner().invoke(build_app(), ["proposed", str(run.path), "--json"]).stdout
    assert json.loads(json_output) == table.to_dict("records")
    text_output = CliRunner().invoke(build_app(), ["proposed", str(run.path)]).stdout
    assert text_output.count("proposed") == len(table)


def test_accepted_proposals_are_not_filtered_or_reported_as_known(run, tmp_path):
    head, relation, tail = run.graph.test[0]
    false_tails = [entity for entity in range(run.graph.num_entities) if entity not in (head, tail)]
    false_triples = np.array([(head, relation, entity) for entity in false_tails])
    accepting_run = load_with_proposals(run, false_triples, len(false_triples))

    negative_counts = []

    def count_negatives(_, negative_scores):
        negative_counts.append(np.isfinite(negative_scores).sum())

    metrics = accepting_run.evaluate(side="tail", limit=1, observer=count_negatives)
    assert negative_counts == [run.graph.num_entities - 1]
    assert metrics.frequency_baseline_mrr == run.evaluate(side="tail", limit=1).frequency_baseline_mrr

    ((head_name, relation_name, _),) = to_names(run, run.graph.test[:1])
    query = {"head": head_name, "relation": relation_name}
    assert not accepting_run.predict(**query, include_known=True, k=999)["known"].any()
    html_path = tmp_path / "explanation.html"
    accepting_run.explain(**query, html=html_path)
    assert "stroke-dasharray" in html_path.read_text(encoding="utf-8")


def test_resume_across_self_verification_gives_same_weights(random_dataset, tmp_path, monkeypatch):
    def accept_all(proposals, compute_mrr):
        return replace(proposals, num_accepted=len(proposals.triples))

    monkeypatch.setattr(self_verification, "select_threshold", accept_all)
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    # The wide beam lets a barely trained model reach answers. One decoding strategy keeps validation fast.
    options = SELFHIER_SETTINGS | {"steps": 10, "beam": 128, "verification": 0.3, "manners": "r"}
    uninterrupted_run = oneshot.train(random_dataset, out=tmp_path / "uninterrupted", **options)
    assert uninterrupted_run.proposed()["used"].any()

    class KillingReporter(oneshot.Reporter):
        """Stops training before the step is saved, as killing the process would."""

        def __init__(self, kill_step):
            self.kill_step = kill_step

        def step(self, progress, step, loss, seconds_left):
            if step == self.kill_step:
                raise KeyboardInterrupt

    options |= {"out": tmp_path / "resumed", "resume": True}
    for kill_step in (4, 7, 9):  # Self-verification runs after step 6.
        with pytest.raises(KeyboardInterrupt):
            oneshot.train(random_dataset, reporter=KillingReporter(kill_step), **options)
    resumed_run = oneshot.train(random_dataset, **options)
    expected_weights = uninterrupted_run.model.state_dict()
    torch.testing.assert_close(resumed_run.model.state_dict(), expected_weights, atol=0, rtol=0)
    assert oneshot.load(resumed_run.path).proposed().equals(uninterrupted_run.proposed())


@pytest.mark.parametrize(
    "options",
    [
        {"vocabulary": "full", "entity_tokens": "table", "smoothing": 0.75, "length_norm": True},
        {"sub_relations": 0, "rules": False, "manners": "alternate", "vocabulary": "full"},
        {"clusters": 0, "verification": 0, "guesses": 0, "self_consistency": False, "dropout": 0.1},
        {"transe_steps": 0, "clusters": 100, "beam": 1, "max_nodes": 1, "paths": 1},
    ],
)
def test_selfhier_trains_and_reloads_with_components_disabled(random_dataset, tmp_path, options):
    trained_run = oneshot.train(random_dataset, out=tmp_path / "run", steps=3, **SELFHIER_SETTINGS | options)
    loaded_run = oneshot.load(trained_run.path)
    assert loaded_run.evaluate() == trained_run.evaluate()
    assert len(loaded_run.explain(head="e1", relation="r0")) == 3
    assert ("S" in loaded_run.model.networks) == (options.get("sub_relations") != 0)
    assert ("C" in loaded_run.model.networks) == (options.get("clusters") != 0)


def test_evaluate_on_other_entities_requires_gnn_entity_tokens(run, random_dataset, tmp_path):
    assert run.evaluate(dataset=random_dataset).queries == 40
    options = SELFHIER_SETTINGS | {"steps": 1, "entity_tokens": "table"}
    table_run = oneshot.train(random_dataset, out=tmp_path / "run", **options)
    other_dataset = write_dataset(tmp_path / "other", train=[(0, 0, 1)], valid=[(1, 0, 2)], test=[(2, 0, 0)])
    with pytest.raises(oneshot.OneshotError, match="entity_tokens=gnn"):
        table_run.evaluate(dataset=other_dataset)


def test_proposed_raises_for_gnn_run(demo_run):
    with pytest.raises(oneshot.OneshotError, match="--model selfhier"):
        demo_run.proposed()
