from dataclasses import replace

import numpy as np
import pytest

from oneshot.data import DEMO_QUERY, Vocabulary, load_dataset
from oneshot.errors import OneshotError

VOCABULARY = Vocabulary(
    ["007", "7", "Q1", "Q2"], ["born in"], {"007": "7", "7": "Seven", "Q1": "Bank", "Q2": "Bank"}
)


def test_entity_id_prefers_name_to_label():
    assert [VOCABULARY.entity_id(name) for name in ("007", "7", "Seven")] == [0, 1, 1]
    assert VOCABULARY.relation_id("born in") == 0


@pytest.mark.parametrize(
    ("lookup", "name", "message"),
    [
        (VOCABULARY.entity_id, "Bank", "2 entities have the label 'Bank': 'Q1', 'Q2'"),
        (VOCABULARY.entity_id, "SEVN", "Did you mean 'Seven'"),
        (VOCABULARY.relation_id, "born_in", "Did you mean 'born in'"),
        (VOCABULARY.relation_id, "xyz", "Its relations are 'born in'"),
    ],
)
def test_vocabulary_error_suggests_names(lookup, name, message):
    with pytest.raises(OneshotError, match=message):
        lookup(name)


@pytest.mark.parametrize(("query", "expected"), [("zurich", "Zürich"), ("q12345", "Q12345"), ("", "")])
def test_vocabulary_suggests_nearest_of_many_names(query, expected):
    vocabulary = Vocabulary([*(f"Q{i}" for i in range(50_000)), "Zürich"], [])
    with pytest.raises(OneshotError, match=f"Did you mean '{expected}'" if expected else r"no entity ''\.$"):
        vocabulary.entity_id(query)


def test_with_relations_remaps_ids_by_name(write_split_files, rows, get_named_triples):
    graph = load_dataset(write_split_files("a"))
    renumbered = graph.with_relations(["other", "r0", "r1"])
    assert renumbered.num_relations == 3
    assert get_named_triples(renumbered) == get_named_triples(graph) == rows
    with pytest.raises(OneshotError, match="not trained on: 'r1'"):
        graph.with_relations(["r0"])


def test_demo_is_deterministic_and_has_no_duplicates(get_named_triples):
    graph = load_dataset("Demo")
    assert (graph.name, graph.notes[:2], graph.own_split) == (
        "demo",
        ("Found no duplicates.", "The splits do not overlap."),
        False,
    )
    assert 1_000 <= graph.num_entities <= 2_000
    assert 6_000 <= len(get_named_triples(graph)) <= 10_000
    assert get_named_triples(graph) == get_named_triples(load_dataset("demo"))


def test_demo_citizenship_follows_from_birthplace(get_named_triples):
    graph = load_dataset("demo")
    tail_by_query = {(h, r): t for h, r, t in get_named_triples(graph, "train")}
    follows_rule = {
        (h, r): t == tail_by_query[tail_by_query[h, "born in"], "located in"]
        for h, r, t in get_named_triples(graph, "test")
        if r == "citizen of"
    }
    assert follows_rule[DEMO_QUERY]
    assert 0.85 < sum(follows_rule.values()) / len(follows_rule) < 1


def test_has_same_data_compares_names_and_all_splits(write_split_files):
    graph = load_dataset(write_split_files("a"))
    labeled_vocabulary = replace(graph.vocabulary, labels={"e0": "Origin"})
    renamed_vocabulary = replace(graph.vocabulary, relations=["x", "y"])
    assert graph.has_same_data(replace(graph, name="b", vocabulary=labeled_vocabulary))
    assert not graph.has_same_data(replace(graph, vocabulary=renamed_vocabulary))
    assert not graph.has_same_data(replace(graph, test=graph.test[1:]))


@pytest.mark.parametrize(
    ("triple", "message"),
    [
        ([0, -1, 0], "valid ids must be non-negative, got -1"),
        ([0, 0, 12], "valid entity ids must be below 12, got 12"),
        ([0, 2, 0], "valid relation ids must be below 2, got 2"),
    ],
)
def test_check_ids_rejects_out_of_range_id(write_split_files, triple, message):
    graph = load_dataset(write_split_files("a"))
    graph.check_ids()
    with pytest.raises(ValueError, match=message):
        replace(graph, valid=np.array([triple])).check_ids()


def test_limit_selects_fixed_random_sample_only_if_split_has_negatives():
    graph = load_dataset("demo")
    assert np.array_equal(graph.get_held_out_triples("valid", 10), graph.valid[:10])

    graph = replace(graph, negatives={"valid": np.zeros((2, len(graph.valid), 1), np.int32)})
    indices = graph.select_held_out_indices("valid", 10)
    assert len(set(indices)) == 10
    assert indices.max() > len(graph.valid) // 2
    assert set(indices) < set(graph.select_held_out_indices("valid", 20))
    assert np.array_equal(graph.get_held_out_triples("valid", 10), graph.valid[indices])
    assert np.array_equal(graph.get_held_out_triples("valid", 10**6), graph.valid)
