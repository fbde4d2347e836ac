import threading

import networkx as nx
import numpy as np
import pytest
import scipy.sparse as sp

from oneshot import Settings
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.data.queries import to_forward_triple
from oneshot.engine.builders import build_edge_masker
from oneshot.features import get_attribute_index
from oneshot.runtime.seeding import RandomStream, create_rng
from oneshot.training import edge_masking
from oneshot.training.parallel_edges import ParallelEdgeFilter
from oneshot.training.split_shift import find_shifted_triples
from tests.support.graphs import generate_random_triples

NUM_ENTITIES = 300
NUM_RELATIONS = 3
VOCABULARY = Vocabulary([str(entity) for entity in range(NUM_ENTITIES)], ["a", "b", "c"])
NO_TRIPLES = np.empty((0, 3), np.int64)


def generate_triples_without_parallel_edges():
    triples = generate_random_triples(0, NUM_ENTITIES, NUM_RELATIONS, 800)
    _, first_indices = np.unique(np.sort(triples[:, ::2]), axis=0, return_index=True)
    return triples[np.sort(first_indices)]


TRIPLES = generate_triples_without_parallel_edges()


def make_graph(train, valid=NO_TRIPLES):
    return KnowledgeGraph("graph", VOCABULARY, train, valid, NO_TRIPLES)


def get_visible_triples(masking_round):
    """Returns the triples that the round's sampler can reach."""
    context = masking_round.context
    head, tail = context.sampler.edge_index.tolist()
    visible_triples = set(zip(head, context.device_tensors.edge_type.tolist(), tail, strict=True))
    assert visible_triples == set(map(tuple, context.triples.tolist()))
    return visible_triples


def get_target_rows(masking_round):
    """Returns (source, relation counting inverses, answer) for every target in the round's batches."""
    entity, relation = masking_round.targets.unique_queries[:, np.concatenate(masking_round.batches)]
    answers = masking_round.targets.get_answers(entity, relation)
    return [
        (source, query_relation, answer)
        for source, query_relation, answer_ids in zip(entity, relation, answers, strict=True)
        for answer in answer_ids
    ]


def get_forward_targets(masking_round):
    return [row for row in get_target_rows(masking_round) if row[1] < NUM_RELATIONS]


def test_edge_masker_masks_each_triple_once_per_epoch_in_both_directions():
    train = TRIPLES[:700]
    masker = build_edge_masker(make_graph(train, TRIPLES[700:]), Settings(hidden_share=0.25))
    epoch_targets = []
    for masking_round in map(masker.get_round, range(4)):
        forward_targets = get_forward_targets(masking_round)
        inverse_targets = [(tail, relation + NUM_RELATIONS, head) for head, relation, tail in forward_targets]
        assert sorted(get_target_rows(masking_round)) == sorted(forward_targets + inverse_targets)
        assert not get_visible_triples(masking_round) & set(forward_targets)
        epoch_targets += forward_targets
    assert sorted(epoch_targets) == sorted(map(tuple, train.tolist()))


@pytest.mark.parametrize("hidden_share", [0.002, 0.07, 0.15, 0.22, 0.3, 0.4, 0.45, 0.49])
def test_edge_masker_masks_requested_fraction_and_covers_epoch(hidden_share):
    train = TRIPLES[:500]
    masker = build_edge_masker(make_graph(train, TRIPLES[700:]), Settings(hidden_share=hidden_share))
    epoch_targets = set()
    for round_index in range(masker.rounds_per_epoch):
        visible_triples, targets = masker.split_edges(round_index)
        forward_targets = {tuple(row) for row in targets.tolist() if row[1] < NUM_RELATIONS}
        assert len(forward_targets) == len(train) - len(visible_triples) == round(hidden_share * len(train))
        epoch_targets |= forward_targets
    assert epoch_targets == set(map(tuple, train.tolist()))


@pytest.mark.parametrize(
    ("hidden_share", "force_disjoint_rounds", "num_rounds"),
    [(0.03, False, 33), (0.05, False, 20), (0.1, False, 10), (0.4, True, 2), (0.15, True, 7)],
)
def test_edge_masker_keeps_rounds_of_format_version_1(hidden_share, force_disjoint_rounds, num_rounds):
    train = TRIPLES[:700]
    masker = build_edge_masker(make_graph(train, TRIPLES[700:]), Settings(hidden_share=hidden_share))
    masker.force_disjoint_rounds = force_disjoint_rounds
    _, targets = masker.split_edges(num_rounds + 1)
    second_epoch_ids = create_rng(0, RandomStream.EDGE_MASKING, 1).permutation(len(train))
    assert targets[targets[:, 1] < NUM_RELATIONS].tolist() == train[second_epoch_ids[1::num_rounds]].tolist()


def test_edge_masker_keeps_reduced_chunk_size_in_later_rounds():
    masker = build_edge_masker(make_graph(TRIPLES[:700], TRIPLES[700:]), Settings())
    masker.get_round(0).context.chunk_runner.chunk_size = 2  # The effect of out-of-memory errors on a GPU.
    assert [masker.get_round(index).context.chunk_runner.chunk_size for index in (1, 2)] == [2, 2]


def test_edge_masker_prefetch_builds_same_rounds_in_background_thread():
    graph = make_graph(TRIPLES[:700], TRIPLES[700:])
    settings = Settings(hidden_share=0.25, cut_off=0.2)
    expected_masker = build_edge_masker(graph, settings)
    masker = build_edge_masker(graph, settings)
    masker.prefetch = True
    threads_by_context = {}

    def build_context(triples):
        context = expected_masker.build_context(triples)
        threads_by_context[context] = threading.current_thread()
        return context

    masker.build_context = build_context
    is_prefetched = []
    for round_index in [0, 1, 2, 0, 1]:  # Self-verification restarts at round 0 in the middle of training.
        masking_round = masker.get_round(round_index)
        expected_round = expected_masker.get_round(round_index)
        assert get_visible_triples(masking_round) == get_visible_triples(expected_round)
        assert get_target_rows(masking_round) == get_target_rows(expected_round)
        is_prefetched.append(threads_by_context[masking_round.context] is not threading.current_thread())
    assert is_prefetched == [False, True, True, False, True]


def test_masking_round_derives_features_from_visible_triples_only():
    masker = build_edge_masker(make_graph(TRIPLES[:700], TRIPLES[700:]), Settings(hidden_share=0.25))
    for masking_round in map(masker.get_round, range(4)):
        context = masking_round.context
        visible_triples = get_visible_triples(masking_round)
        expected_counts = np.zeros((NUM_ENTITIES, 2 * NUM_RELATIONS))
        for head, relation, tail in visible_triples:
            expected_counts[tail, relation] += 1
            expected_counts[head, relation + NUM_RELATIONS] += 1
        counts = context.device_tensors.answer_counts
        csr_arrays = (counts.data.numpy(), counts.indices.numpy(), counts.indptr.numpy())
        np.testing.assert_array_equal(
            sp.csr_array(csr_arrays, expected_counts.shape).toarray(), expected_counts
        )
        assert len(get_attribute_index(context).attribute_entities) == 2 * len(visible_triples)


def test_edge_masker_masks_stored_reverse_if_validation_has_none():
    train = np.unique(np.vstack([TRIPLES[:700], TRIPLES[:700, ::-1]]), axis=0)
    masking_round = build_edge_masker(make_graph(train, TRIPLES[700:]), Settings()).get_round(0)
    visible_pairs = {frozenset((head, tail)) for head, _, tail in get_visible_triples(masking_round)}
    target_pairs = {frozenset((source, answer)) for source, _, answer in get_target_rows(masking_round)}
    assert not visible_pairs & target_pairs


def test_parallel_edge_filter_marks_implied_triples_as_trivial():
    """Every `b` has a reversed `a`, but few `a` have a `b`. `c` is symmetric except for one triple."""
    pairs = np.arange(200).reshape(100, 2)
    a_triples = np.insert(pairs, 1, 0, axis=1)
    b_triples = np.insert(pairs[:20, ::-1], 1, 1, axis=1)
    c_triples = np.insert(pairs + 200, 1, 2, axis=1)
    train = np.vstack([a_triples, b_triples, c_triples, c_triples[1:, ::-1]])
    is_trivial = ParallelEdgeFilter(train, train, NUM_RELATIONS).is_trivial
    assert is_trivial.tolist() == [True] * 20 + [False] * 101 + [True] * 198


def test_edge_masker_resamples_trivial_triples_each_epoch():
    symmetric_triples = np.array([[entity, 2, entity ^ 1] for entity in range(200)])
    regular_triples = TRIPLES[(TRIPLES[:, 1] < 2) & (TRIPLES[:, 0] >= 200)]
    train = np.vstack([regular_triples, symmetric_triples[20:]])
    masker = build_edge_masker(make_graph(train, symmetric_triples[:1]), Settings(hidden_share=0.5))
    targets_by_round = [set(get_forward_targets(masker.get_round(index))) for index in range(4)]
    first_epoch = targets_by_round[0] | targets_by_round[1]
    second_epoch = targets_by_round[2] | targets_by_round[3]
    assert len(first_epoch) == len(regular_triples) + 27  # 15% of the 180 trivial triples.
    assert {relation for _, relation, _ in first_epoch ^ second_epoch} == {2}


def test_parallel_edge_filter_decides_per_relation():
    valid = TRIPLES[500:]
    train = np.vstack([TRIPLES[:500], TRIPLES[:500, ::-1], valid[valid[:, 1] == 1, ::-1]])
    assert ParallelEdgeFilter(train, valid, NUM_RELATIONS).masks_parallel_edges.tolist() == [
        True,
        False,
        True,
    ]


def test_edge_masker_repeats_query_above_max_answers(monkeypatch):
    monkeypatch.setattr(edge_masking, "MAX_ANSWERS_PER_QUERY", 10)
    star = np.array([[leaf, 0, 0] for leaf in range(1, 191)])
    masking_round = build_edge_masker(make_graph(star), Settings(hidden_share=0.5)).get_round(0)
    query_indices = np.concatenate(masking_round.batches)
    entity, _, answers = masking_round.get_targets(query_indices, np.random.default_rng(0))
    assert sorted(map(len, answers)) == [1] * 95 + [10] * 10
    hub_answers = np.concatenate([answer_ids for answer_ids in answers if len(answer_ids) > 1])
    assert set(hub_answers) <= set(entity)


def test_find_shifted_triples_detects_relations_absent_from_validation():
    train = TRIPLES[:600]
    valid = TRIPLES[600:]
    assert not find_shifted_triples(train, make_graph(train, valid)).any()
    is_shifted = find_shifted_triples(train, make_graph(train, valid[valid[:, 1] == 1]))
    assert np.array_equal(is_shifted, train[:, 1] != 1)


def test_find_shifted_triples_detects_degree_one_endpoints():
    dense_triples = generate_random_triples(0, 50, NUM_RELATIONS, 260)
    leaf_triples = np.array([[leaf, leaf % 3, leaf % 50] for leaf in range(50, 300)])
    train = np.vstack([dense_triples[:200], leaf_triples[:200]])
    is_shifted = find_shifted_triples(train, make_graph(train, dense_triples[200:]))
    assert is_shifted.tolist() == [False] * 200 + [True] * 200
    valid_with_leaves = np.vstack([dense_triples[200:], leaf_triples[200:]])
    assert not find_shifted_triples(train, make_graph(train, valid_with_leaves)).any()


@pytest.mark.parametrize("cold_start_answers", [False, True])
def test_cold_start_targets_have_no_path_to_their_answers(cold_start_answers):
    graph = make_graph(TRIPLES[:400])
    regular_masker = build_edge_masker(graph, Settings(hidden_share=0.1))
    cold_start_masker = build_edge_masker(
        graph, Settings(hidden_share=0.1, cut_off=1, cut_off_answers=cold_start_answers)
    )
    num_connected_sources = 0
    for round_index in range(10):
        masking_round = cold_start_masker.get_round(round_index)
        targets = set(get_target_rows(masking_round))
        cold_start_targets = targets - set(get_target_rows(regular_masker.get_round(round_index)))
        assert len(cold_start_targets) > 10

        visible_triples = get_visible_triples(masking_round)
        assert not visible_triples & {to_forward_triple(row, NUM_RELATIONS) for row in targets}
        visible_graph = nx.empty_graph(NUM_ENTITIES)
        visible_graph.add_edges_from((head, tail) for head, _, tail in visible_triples)
        for source, _, answer in cold_start_targets:
            assert not nx.has_path(visible_graph, source, answer)
            num_connected_sources += not masking_round.context.outside_largest_component[source]
    assert (num_connected_sources > 0) == cold_start_answers


@pytest.mark.parametrize(("exponent", "expected_ratio"), [(1, 16), (0.5, 4), (0, 1)])
def test_relation_exponent_sets_ratio_of_queries(exponent, expected_ratio):
    """Relation 0 has 16 times as many triples as relation 1, and every query has one answer."""
    heads = np.arange(0, 6800, 2)
    triples = np.column_stack([heads, heads < 400, heads + 1])
    vocabulary = Vocabulary([str(entity) for entity in range(6800)], ["a", "b"])
    graph = KnowledgeGraph("graph", vocabulary, triples, NO_TRIPLES, NO_TRIPLES)
    masker = build_edge_masker(graph, Settings(hidden_share=0.5, relation_exponent=exponent))
    counts = np.zeros(2)
    for round_index in range(2):
        masking_round = masker.get_round(round_index)
        _, relation = masking_round.targets.unique_queries[:, np.concatenate(masking_round.batches)]
        counts += np.bincount(relation % 2)
    assert counts[0] / counts[1] == pytest.approx(expected_ratio, rel=0.1)
    assert counts.sum() == pytest.approx(2 * len(triples), rel=0.05)
