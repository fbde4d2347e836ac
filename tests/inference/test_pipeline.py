"""Prediction from names to tables, through `Run`."""

import pandas as pd
import pytest

import oneshot
from oneshot import OneshotError
from oneshot.data import DEMO_QUERY
from oneshot.inference import prediction_table

HEAD, RELATION = DEMO_QUERY
QUERY = {"head": HEAD, "relation": RELATION}
UNLIMITED_K = 10**6


class RecordingReporter(oneshot.Reporter):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected.reset_index(drop=True), atol=1e-4)


def test_stream_matches_single_queries(demo_run, demo_triples, monkeypatch):
    monkeypatch.setattr(prediction_table, "MAX_QUERIES_PER_PART", 5)
    queries = []
    for head, relation, tail in demo_triples["test"][:4]:
        queries += [(head, relation, tail), (None, relation, tail), (head, relation, None)]
    parts = list(demo_run.stream(queries, k=3))
    assert len(parts) == 3
    table = pd.concat(parts)
    for query_number, (head, relation, tail) in enumerate(queries, 1):
        expected = demo_run.predict(head=head, relation=relation, tail=tail, k=3)
        assert_tables_equal(table[table["query"] == query_number].drop(columns="query"), expected)


@pytest.mark.parametrize("include_known", [False, True])
def test_complete_triple_gets_same_row_as_in_top_k_list(demo_run, include_known):
    all_answers = demo_run.predict(head=HEAD, relation="speaks", k=UNLIMITED_K, include_known=include_known)
    expected = all_answers[::37]
    actual = demo_run.predict(queries=expected, include_known=include_known)
    assert_tables_equal(actual.drop(columns="query"), expected)


def test_candidates_filter_answers_without_changing_scores(demo_run):
    selected_rows = demo_run.predict(**QUERY, k=UNLIMITED_K).iloc[[1, 5, 400]]
    candidates = selected_rows["tail"]
    actual = demo_run.predict(**QUERY, candidates=candidates[::-1])
    assert_tables_equal(actual, selected_rows.assign(rank=[1, 2, 3]))
    (explanation,) = demo_run.explain(**QUERY, candidates=candidates, k=1)
    assert explanation.tail == candidates.iloc[0]


def test_predict_returns_empty_table_if_all_candidates_are_known(demo_run, demo_triples):
    head, relation, tail = demo_triples["train"][0]
    query = {"head": head, "relation": relation, "candidates": [tail]}
    reporter = RecordingReporter()
    assert demo_run.predict(**query, explain=True, reporter=reporter).shape == (0, 9)
    assert "--include-known" in reporter.notes[-1]
    assert demo_run.explain(**query) == []
    (row,) = demo_run.predict(**query, include_known=True, explain=True).itertuples()
    assert (row.known, row.probability, row.path) == (True, 1, f"{head} --{relation}--> {tail}")


def test_predict_uses_extra_triples_without_changing_run(demo_run, demo_triples):
    original_table = demo_run.predict(**QUERY)
    town_by_country = {
        tail: head for head, relation, tail in demo_triples["train"] if relation == "located in"
    }
    for country, town in list(town_by_country.items())[:3]:
        extra_triples = [("Zed", "born in", town), ("Zed", "lives in", town)]
        query = {
            "head": "Z. Smith",
            "relation": RELATION,
            "facts": extra_triples,
            "labels": {"Zed": "Z. Smith"},
            "k": 1,
        }
        (top_row,) = demo_run.predict(**query, explain=True).itertuples()
        assert (top_row.head, top_row.tail) == ("Zed", country)
        assert top_row.path.startswith("Z. Smith --")
        assert top_row.path.endswith(demo_run.explain(**query)[0].paths[0].steps[-1].end)
        assert demo_run.predict(tail=town, relation="born in", facts=extra_triples, candidates=["Zed"]).empty
    assert_tables_equal(demo_run.predict(**QUERY), original_table)
    with pytest.raises(OneshotError, match="no entity 'Zed'"):
        demo_run.predict(head="Zed", relation=RELATION)


def test_extra_triples_match_graph_that_contains_them(demo_run, demo_triples):
    extra_triples = demo_triples["valid"] + demo_triples["train"][:50] + 2 * demo_triples["test"]
    assert_tables_equal(
        demo_run.predict(**QUERY, facts=extra_triples), demo_run.predict(**QUERY, graph="all")
    )


def test_predict_uses_generated_splits_by_default(demo_triples, tmp_path):
    run = oneshot.train(demo_triples["train"], out=tmp_path, steps=1, max_nodes=20)
    vocabulary = run.graph.vocabulary
    test_triples = [
        (vocabulary.entities[head], vocabulary.relations[relation], vocabulary.entities[tail])
        for head, relation, tail in run.graph.test[:5]
    ]
    original_metrics = run.evaluate(limit=20)
    assert run.predict(queries=test_triples)["known"].all()
    assert not run.predict(queries=test_triples, graph="train")["known"].any()
    assert run.evaluate(limit=20) == original_metrics


def test_path_column_matches_best_path_of_explain(demo_run):
    table = demo_run.predict(**QUERY, k=20, explain=True)
    explanations = demo_run.explain(**QUERY, k=20)
    best_paths = [(*explanation.paths, explanation.likeness)[0] for explanation in explanations]
    assert table["path"].tolist() == [path.format_steps({}) if path else "" for path in best_paths]
    assert table["path"][0].startswith(f"{HEAD} --")


def test_predict_warns_about_reversed_query(demo_run):
    expected_note = "'Calderia' is a tail of 'citizen of', never its head. Did you mean it as the tail?"
    reporter = RecordingReporter()
    demo_run.predict(**QUERY, reporter=reporter)
    assert reporter.notes == []
    demo_run.predict(head="Calderia", relation=RELATION, reporter=reporter)
    assert reporter.notes == [expected_note]
    demo_run.predict(queries=[HEAD, "Calderia"], relation=RELATION, reporter=reporter)
    assert reporter.notes[1].startswith("Read 2 queries")
    assert reporter.notes[2] == expected_note


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (QUERY | {"k": 0}, "k must be at least 1, got 0"),
        (QUERY | {"k": 1001, "explain": True}, "k must be at most 1000"),
        (QUERY | {"queries": [HEAD]}, "or else --queries"),
        ({"head": HEAD}, "relation=None"),
        (QUERY | {"head": "Zed"}, "no entity 'Zed'"),
    ],
)
def test_stream_rejects_invalid_request_before_iteration(demo_run, arguments, expected_message):
    with pytest.raises(OneshotError, match=expected_message):
        demo_run.stream(**arguments)
