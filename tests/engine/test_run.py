import dataclasses
import weakref

import numpy as np
import pytest

import oneshot
from oneshot import OneshotError
from oneshot.data import DEMO_QUERY
from oneshot.engine.run import PredictionOptions
from oneshot.inference.request import PredictionRequest
from tests.support.graphs import generate_random_triples, write_dataset
from tests.support.named_triples import get_named_triples

QUERY = dict(zip(("head", "relation"), DEMO_QUERY, strict=True))
ALL_ENTITIES = 10**6  # A value of k that exceeds the number of entities.


def compute_filtered_rank(scores, triple, true_triples):
    """Computes the rank of `triple` among the keys of `scores` that are not true. Ties get the mean rank."""
    negative_scores = [score for candidate, score in scores.items() if candidate not in true_triples]
    num_greater = sum(score > scores[triple] for score in negative_scores)
    return 1 + num_greater + negative_scores.count(scores[triple]) / 2


@pytest.mark.parametrize("model", ["gnn", "paper"])
def test_evaluate_matches_brute_force_ranks_of_predictions(tmp_path, model):
    triples = generate_random_triples(1, 25, 2, 260)
    dataset = write_dataset(
        tmp_path / "data", train=triples[:180], valid=triples[180:220], test=triples[220:]
    )
    settings = {"width": 32, "layers": 2, "max_nodes": 8, "focus": 0, "restart": 0.15, "steps": 3}
    run = oneshot.train(dataset, out=tmp_path / "run", model=model, **settings)
    graph = run.graph
    train_triples = get_named_triples(graph, "train")
    test_triples = get_named_triples(graph, "test")
    true_triples = {*train_triples, *get_named_triples(graph, "valid"), *test_triples}

    ranks = []
    baseline_ranks = []
    for triple in test_triples:
        head, relation, tail = triple
        for query, answer_column in (({"head": head}, 2), ({"tail": tail}, 0)):
            table = run.predict(**query, relation=relation, k=ALL_ENTITIES, include_known=True)
            scores = {(row.head, row.relation, row.tail): round(row.score, 5) for row in table.itertuples()}
            ranks.append(compute_filtered_rank(scores, triple, true_triples))
            train_answers = [row[answer_column] for row in train_triples if row[1] == relation]
            frequencies = {candidate: train_answers.count(candidate[answer_column]) for candidate in scores}
            baseline_ranks.append(compute_filtered_rank(frequencies, triple, true_triples))
    reciprocal_ranks = 1 / np.array(ranks)

    metrics = run.evaluate()
    assert metrics.queries == len(ranks) == sum(group.queries for group in metrics.by_relation.values())
    assert metrics.mrr == pytest.approx(reciprocal_ranks.mean(), abs=1e-3)
    assert metrics.frequency_baseline_mrr == pytest.approx(np.mean(1 / np.array(baseline_ranks)))
    assert run.evaluate(side="head", limit=5).mrr == pytest.approx(reciprocal_ranks[1:10:2].mean(), abs=1e-3)
    sampler = oneshot.PPRSampler(graph.train[:, ::2].T, num_nodes=25, max_nodes=8)
    subgraph_nodes = sampler.topk(graph.test[:, 0])[0].numpy()
    assert run.evaluate(side="tail").coverage == (subgraph_nodes == graph.test[:, 2:]).any(axis=1).mean()


def test_evaluate_by_side_matches_single_side_evaluation(demo_run):
    metrics = demo_run.evaluate(limit=30)
    for side, side_metrics in metrics.by_side.items():
        expected = demo_run.evaluate(side=side, limit=30)
        assert side_metrics.to_dict() == pytest.approx(expected.to_dict())
        for relation, expected_group in expected.by_relation.items():
            actual_group = metrics.by_relation[relation].by_side[side]
            assert actual_group.to_dict() == pytest.approx(expected_group.to_dict())


def test_evaluate_matches_relations_of_other_dataset_by_name(demo_run, tmp_path):
    relations = demo_run.graph.vocabulary.relations
    for split in ("train", "valid", "test"):
        triples = getattr(demo_run.graph, split)[::-1]
        lines = [f"new {head}\t{relations[relation]}\tnew {tail}\n" for head, relation, tail in triples]
        (tmp_path / f"{split}.txt").write_text("".join(lines))
    assert demo_run.evaluate(dataset=tmp_path).mrr == pytest.approx(demo_run.evaluate().mrr, abs=0.02)


def test_evaluate_reports_emerging_heads_and_answers_separately(tmp_path):
    ring = [(node, 0, (node + 1) % 10) for node in range(10)]
    test = [(20, 0, 1), (21, 0, 2), (3, 0, 20), (4, 0, 6)]
    dataset = write_dataset(tmp_path / "data", train=[*ring, (20, 0, 21)], valid=[(0, 0, 5)], test=test)
    run = oneshot.train(dataset, out=tmp_path / "run", steps=2, layers=2)
    groups = run.evaluate(side="tail", cold_start=True).cold_start
    assert {name: group.queries for name, group in groups.items()} == {
        "emerging head": 2,
        "emerging answer": 1,
    }
    assert groups["emerging head"].mrr == run.evaluate(side="tail", limit=2).mrr
    assert run.evaluate(side="head", cold_start=True).cold_start["emerging head"].queries == 1


def test_evaluate_rejects_nan_in_any_weight(demo_run):
    for name in demo_run.model.state_dict():
        run = oneshot.load(demo_run.path)
        run.model.state_dict()[name].fill_(np.nan)
        with pytest.raises(OneshotError, match="NaN"):
            run.evaluate(limit=2)


def test_scores_do_not_depend_on_test_answers_or_negatives(demo_run):
    graph = demo_run.graph
    rng = np.random.default_rng(0)
    test_triples = graph.test[:20]
    other_triples = np.column_stack([test_triples[:, :2], rng.integers(graph.num_entities, size=20)])
    queries = [(head, relation) for head, relation, _ in get_named_triples(graph, "test")[:20]]

    def collect_outputs(triples, num_negatives):
        negatives = {"test": rng.integers(graph.num_entities, size=(2, len(triples), num_negatives))}
        modified_graph = dataclasses.replace(graph, test=triples, negatives=negatives)
        run = oneshot.Run(
            demo_run.path, modified_graph, demo_run.settings, demo_run.model, demo_run.calibration
        )
        positive_scores = []
        run.evaluate(side="tail", observer=lambda scores, _: positive_scores.extend(scores))
        return sorted(positive_scores), run.predict(queries=queries)

    expected_scores, expected_table = collect_outputs(test_triples, 5)
    actual_scores, actual_table = collect_outputs(np.vstack([test_triples, other_triples]), 300)
    assert len(expected_scores) == 20
    assert np.abs(np.subtract.outer(expected_scores, actual_scores)).min(axis=1).max() < 1e-4
    assert actual_table.equals(expected_table)


def test_predict_scores_entities_outside_subgraph(demo_run):
    answers = demo_run.predict(**QUERY, k=ALL_ENTITIES, include_known=True)
    assert list(answers) == ["head", "relation", "tail", "rank", "score", "known", "probability"]
    assert answers["rank"].tolist() == list(range(1, demo_run.graph.num_entities + 1))
    assert answers["score"].is_monotonic_decreasing
    assert answers["score"].nunique() > 2 * demo_run.settings.max_nodes


def test_predict_omits_known_answers_by_default(demo_run):
    assert not demo_run.predict(**QUERY, k=ALL_ENTITIES, include_known=True)["known"].any()
    all_answers = demo_run.predict(**QUERY, k=ALL_ENTITIES, graph="all", include_known=True)
    (held_out_answer,) = all_answers[all_answers["known"]]["tail"]
    assert held_out_answer not in demo_run.predict(**QUERY, k=ALL_ENTITIES, graph="all")["tail"].tolist()


def test_prediction_options_match_request_fields():
    request_fields = {field.name for field in dataclasses.fields(PredictionRequest)}
    assert PredictionOptions.__optional_keys__ | {"queries"} == request_fields
    assert [name for name in request_fields if name not in oneshot.Run.predict.__doc__] == []


@pytest.mark.parametrize(
    ("method", "keyword"), [("predict", "top"), ("stream", "top"), ("explain", "queries")]
)
def test_run_rejects_unknown_keyword(demo_run, method, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        getattr(demo_run, method)(**QUERY, **{keyword: 1})


def test_run_is_freed_without_garbage_collection(demo_run):
    run = oneshot.load(demo_run.path)
    run.predict(**QUERY)
    reference = weakref.ref(run)
    del run
    assert reference() is None
