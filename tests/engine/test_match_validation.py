"""With `match_validation=False`, training does not depend on the validation triples."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from oneshot import Reporter, Settings
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.builders import build_edge_masker
from oneshot.engine.config_loader import choose_settings
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.train import train_graph
from oneshot.runtime.device import CPU
from oneshot.selfhier import Proposals, self_verification
from tests.support.graphs import generate_random_triples
from tests.support.runs import SMALL_SETTINGS

NUM_ENTITIES = 200


@pytest.fixture(scope="module")
def graphs():
    """Two graphs that differ only in `valid`. In `train`, relation 1 is the reverse of half of relation 0.

    The validation triples of the first have a parallel training edge and only relation 1. Those of the
    second have no parallel edge and all relations.
    """
    triples = generate_random_triples(0, NUM_ENTITIES, 2, 700) * [1, 2, 1]
    triples = triples[triples[:, 0] != triples[:, 2]]
    _, first_indices = np.unique(np.sort(triples[:, ::2]), axis=0, return_index=True)
    held_out, train = np.split(triples[np.sort(first_indices)], [65])
    held_out[::3, 1] = 1
    reverses = train[train[:, 1] == 0, ::-1] + [0, 1, 0]
    vocabulary = Vocabulary([str(entity) for entity in range(NUM_ENTITIES)], ["a", "b", "c"])
    graph = KnowledgeGraph(
        "graph", vocabulary, np.vstack([train, reverses[::2]]), reverses[1::2], held_out[:5]
    )
    return graph, replace(graph, valid=held_out[5:])


def collect_batches(graph, match_validation):
    """Returns the visible triples, queries and answers of the first rounds as nested lists."""
    masker = build_edge_masker(graph, Settings(cut_off=0.2, match_validation=match_validation))
    batches = []
    for masking_round in map(masker.get_round, range(3)):
        batches.append(masking_round.context.triples.tolist())
        for batch in masking_round.batches:
            entity, relation, answers = masking_round.get_targets(batch, np.random.default_rng(0))
            batches.append([array.tolist() for array in (entity, relation, *answers)])
    return batches


def train_last_weights(graph, output_directory, **settings):
    run = train_graph(
        graph,
        [SMALL_SETTINGS | {"steps": 4, "focus": 0} | settings],
        dataset_name=None,
        output_directory=output_directory,
        resume=False,
        device=CPU,
        reporter=Reporter(),
    )
    return run, RunDirectory(run.path).load_checkpoint().model_weights


def have_same_tensors(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.parametrize("match_validation", [False, True])
def test_batches_and_last_weights_depend_on_validation_only_if_matched(graphs, tmp_path, match_validation):
    first_batches, second_batches = (collect_batches(graph, match_validation) for graph in graphs)
    assert (first_batches != second_batches) == match_validation
    settings = {"match_validation": match_validation, "embedding_width": 8}
    _, first_weights = train_last_weights(graphs[0], tmp_path / "first", **settings)
    _, second_weights = train_last_weights(graphs[1], tmp_path / "second", **settings)
    assert have_same_tensors(first_weights, second_weights) != match_validation


def test_selfhier_accepts_proposals_by_fixed_count(graphs, tmp_path, monkeypatch):
    proposals = Proposals(graphs[0].test, np.array([4, 3, 2, 1, 1]))
    monkeypatch.setattr(self_verification, "propose_triples", lambda *_: proposals)
    monkeypatch.delattr(self_verification, "select_threshold")
    settings = {"model": "selfhier", "match_validation": False, "beam": 2, "guesses": 2}
    run, first_weights = train_last_weights(graphs[0], tmp_path / "first", **settings)
    _, second_weights = train_last_weights(graphs[1], tmp_path / "second", **settings)
    assert run.proposed()["used"].tolist() == [True, True, False, False, False]
    assert have_same_tensors(first_weights, second_weights)


def test_edge_masker_keeps_parallel_edges_and_subsamples_implied_triples(graphs):
    graph = graphs[1]
    masker = build_edge_masker(graph, Settings(hidden_share=0.25, match_validation=False))
    num_targets = 0
    for visible_triples, targets in map(masker.split_edges, range(masker.rounds_per_epoch)):
        assert len(visible_triples) + len(targets) // 2 == len(graph.train)
        num_targets += len(targets) // 2
    # Each triple of relation 1 implies its reverse.
    num_implied = (graph.train[:, 1] == 1).sum()
    assert num_targets == len(graph.train) - num_implied + np.ceil(0.15 * num_implied)


@pytest.mark.parametrize(("name", "expected"), [("ogbl-wikikg2", False), ("ogbl-biokg", False), (None, True)])
def test_only_ogb_configs_disable_match_validation(graphs, name, expected):
    assert choose_settings(graphs[0], name, {"focus": 0}).match_validation == expected


@pytest.mark.parametrize("model", ["gnn", "paper", "selfhier"])
@pytest.mark.parametrize("dataset_name", ["ogbl-biokg", "ogbl-wikikg2"])
def test_ogb_defaults_do_not_match_validation(graphs, dataset_name, model):
    assert not choose_settings(graphs[0], dataset_name, {"model": model}).match_validation
