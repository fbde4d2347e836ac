from dataclasses import replace

import numpy as np
import pytest
import torch

import oneshot
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.families import build_model, build_scorer
from oneshot.features import GraphContext
from oneshot.selfhier import BeamSearchDecoder, DecodedPaths
from oneshot.selfhier.beam_search import DECODING_STRATEGIES, MIN_LOG_WEIGHT, MISSING_STRATEGY_PENALTY
from oneshot.selfhier.teacher_forcing import TargetPaths, TeacherForcingBatch
from tests.support.graphs import generate_random_triples

# Wide enough to keep every path of the test graph.
DECODER = BeamSearchDecoder(beam_width=2048, strategy="all", length_norm=False, self_consistency=True)


def build_untrained_model(**options):
    """Returns a model for a graph of five entities and one relation, and the vocabulary of two queries."""
    settings = oneshot.Settings(
        model="selfhier", layers=2, generator_layers=2, generator_width=16, guesses=1, **options
    )
    triples = generate_random_triples(0, 5, 1, 8)
    names = Vocabulary([f"e{index}" for index in range(5)], ["r"])
    model = build_model(settings, KnowledgeGraph("graph", names, triples, triples[:0], triples[:0]))
    # The feature heads start with zero weights, which would hide errors in the states that they read.
    with torch.no_grad():
        for network in model.networks.values():
            for head in (network.relation_feature_head, network.entity_feature_head):
                generator = torch.Generator().manual_seed(0)
                head.weight.copy_(torch.randn(head.weight.shape, generator=generator) / 30)
    context = GraphContext(triples, 5, 1, max_nodes=3)
    queries = context.sample_subgraphs(np.array([0, 3]), np.array([0, 1]))
    (encoded,) = build_scorer(model, settings, context).encode_queries(queries, context.entity_ids)
    return model, encoded.vocabulary


@pytest.mark.parametrize("strategy", DECODING_STRATEGIES)
@pytest.mark.parametrize("options", [{}, {"vocabulary": "full"}, {"entity_tokens": "table"}])
@torch.no_grad()
def test_search_paths_scores_match_teacher_forcing(strategy, options):
    model, vocabulary = build_untrained_model(**options)
    decoded = replace(DECODER, beam_width=6).search_paths(model, vocabulary, strategy)

    paths = decoded.paths.numpy()
    relations = paths[..., ::2]
    root = np.broadcast_to(vocabulary.root[:, None, None], paths[..., :1].shape)
    entities = np.concatenate([root, np.where(paths < 0, root, paths)[..., 1::2]], axis=2)
    targets = TargetPaths(relations, entities, np.ones(2, np.float32))
    batch = TeacherForcingBatch(vocabulary, targets, np.random.default_rng(0))
    relation_output, entity_output = (
        batch.run_network(model.get_network(name), vocabulary.tokens, relations)
        for name in DECODING_STRATEGIES[strategy]
    )
    relation_tokens = batch.flatten_positions(np.where(relations < 0, vocabulary.end_token, relations))
    entity_tokens = batch.flatten_positions(entities[..., 1:])
    relation_log_probs = relation_output.relation_log_probs.gather(2, relation_tokens[..., None])[..., 0]
    entity_log_probs = entity_output.entity_log_probs.gather(2, entity_tokens[..., None])[..., 0]
    hop_log_probs = relation_log_probs * batch.relation_weight + entity_log_probs * batch.entity_weight
    expected_scores = hop_log_probs.view(2, -1, 3).sum(dim=2)

    is_valid = decoded.score > MIN_LOG_WEIGHT
    assert set((paths[is_valid] >= 0).sum(axis=1)) == {2, 4, 6}
    torch.testing.assert_close(expected_scores[is_valid], decoded.score[is_valid], atol=1e-3, rtol=1e-4)


def test_search_paths_with_wide_beam_generates_each_simple_path_once():
    model, vocabulary = build_untrained_model(vocabulary="full")
    decoded = DECODER.search_paths(model, vocabulary, "r")
    paths = [tuple(path) for path in decoded.paths[0, decoded.score[0] > -1e6].tolist()]
    # Each hop has two relation tokens. Only a one-hop path may end in the root.
    assert len(paths) == len(set(paths)) == 2 * 5 + 2**2 * 4 * 3 + 2**3 * 4 * 3 * 2


def test_search_paths_with_length_norm_divides_scores_by_hop_count():
    model, vocabulary = build_untrained_model(vocabulary="full")
    decoded = DECODER.search_paths(model, vocabulary, "r")
    normalized = replace(DECODER, length_norm=True).search_paths(model, vocabulary, "r")
    num_hops = (decoded.paths >= 0).sum(dim=2) / 2
    torch.testing.assert_close(normalized.score * num_hops, decoded.score)


@pytest.mark.parametrize(("self_consistency", "shared_answer_weight"), [(True, 0.2), (False, 0.15)])
def test_aggregate_scores_orders_by_strategy_count_first(self_consistency, shared_answer_weight):
    def make_paths(answers, weights):
        return DecodedPaths(None, torch.tensor([answers]), torch.tensor([weights]).log())

    paths_by_strategy = [make_paths([0, 1, 1, 2], [0.6, 0.1, 0.2, 0.0]), make_paths([1, 3], [0.1, 0.8])]
    scores = replace(DECODER, self_consistency=self_consistency).aggregate_scores(paths_by_strategy, 4)[0]
    mean_weights = torch.tensor([0.3, shared_answer_weight, 0, 0.4])
    expected = mean_weights.log() - MISSING_STRATEGY_PENALTY * torch.tensor([1, 0, 0, 1])
    torch.testing.assert_close(scores, expected)
