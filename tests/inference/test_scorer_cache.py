from types import SimpleNamespace

import numpy as np
import pytest

from oneshot import OneshotError
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.inference.scorer_cache import ScorerCache

TRAIN = [0, 0, 1]
VALID = [1, 0, 2]
TEST = [2, 0, 3]
# As after `train --test FILE` without `--valid`.
GRAPH = KnowledgeGraph(
    "graph",
    Vocabulary(("a", "b", "c", "d"), ("r",)),
    train=np.array([TRAIN]),
    valid=np.array([VALID]),
    test=np.array([TEST]),
    generated_splits=("valid",),
)


def build_mock_scorer(graph, triples, *, excluded_triple=None, cache=False):
    return SimpleNamespace(context=SimpleNamespace(triples=triples), excluded_triple=excluded_triple)


@pytest.fixture
def cache():
    return ScorerCache(GRAPH, build_mock_scorer)


@pytest.mark.parametrize(
    ("graph_mode", "expected_triples"),
    [(None, [TRAIN, VALID]), ("train", [TRAIN]), ("all", [TRAIN, VALID, TEST])],
)
def test_get_scorer_selects_splits_and_caches(cache, graph_mode, expected_triples):
    scorer = cache.get_scorer(graph_mode)
    assert scorer.context.triples.tolist() == expected_triples
    assert cache.get_scorer(graph_mode) is scorer


def test_get_scorer_rejects_invalid_graph_mode(cache):
    with pytest.raises(OneshotError, match="graph must be train or all, got 'test'"):
        cache.get_scorer("test")


def test_request_specific_scorers_are_not_cached(cache):
    extended_scorer = cache.build_extended_scorer("train", GRAPH, np.array([TRAIN, TEST]))
    assert extended_scorer.context.triples.tolist() == [TRAIN, TEST]

    reduced_scorer = cache.build_scorer_without_triple(extended_scorer, GRAPH, np.array(TRAIN))
    assert reduced_scorer.context.triples.tolist() == [TEST]
    assert reduced_scorer.excluded_triple.tolist() == TRAIN
    assert cache.get_scorer("train").context.triples.tolist() == [TRAIN]
