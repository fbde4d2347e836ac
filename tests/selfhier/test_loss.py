from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import oneshot
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.builders import build_context
from oneshot.engine.families import SelfHierFamily, build_model, build_scorer
from oneshot.selfhier.loss import sum_by_cluster, sum_by_relation
from oneshot.selfhier.teacher_forcing import TYPICAL_PATH_TOKENS, TeacherForcingBatch
from tests.support.graphs import generate_random_triples

GUIDANCE_WEIGHT = 0.3
ALIGNMENT_WEIGHT = 2.0
NUM_CLUSTERS = 4
NUM_SUB_RELATIONS = 3
PATHS_PER_QUERY = 6


@pytest.fixture(scope="module")
def inputs():
    """An untrained model on a graph with two relations, and the arguments of its `PathLoss`."""
    triples = np.unique(generate_random_triples(0, 30, 2, 70), axis=0)
    names = Vocabulary([f"e{index}" for index in range(30)], ["a", "b"])
    graph = KnowledgeGraph("graph", names, triples, triples[:0], triples[:0])
    settings = oneshot.Settings(
        model="selfhier",
        layers=2,
        max_nodes=30,
        transe_steps=5,
        paths=PATHS_PER_QUERY,
        guidance_weight=GUIDANCE_WEIGHT,
        alignment_weight=ALIGNMENT_WEIGHT,
        clusters=NUM_CLUSTERS,
        sub_relations=NUM_SUB_RELATIONS,
    )
    model = build_model(settings, graph)
    context = build_context(graph, triples, settings)
    loss = SelfHierFamily().build_loss(model, settings, graph)
    loss.prepare_step(0, context)
    entity, relation, answer = triples[::20].T
    queries = context.sample_subgraphs(entity, relation)
    (encoded,) = build_scorer(model, settings, context).encode_queries(queries, context.entity_ids)
    return SimpleNamespace(
        model=model,
        path_loss=loss.path_loss,
        supervision=loss.preprocessor.build_supervision(model.accepted_triples),
        vocabulary=encoded.vocabulary,
        answers=list(answer[:, None]),
    )


def compute_cosine_distance(first, second):
    return 1 - first @ second / first.norm() / second.norm()


@pytest.mark.parametrize("smoothing", [0, 0.75])
@torch.no_grad()
def test_path_loss_matches_paper_formula(inputs, monkeypatch, smoothing):
    network_names = {network: name for name, network in inputs.model.networks.items()}
    outputs = {}
    relation_tokens = {}
    batches = []
    run_network = TeacherForcingBatch.run_network

    def record_call(batch, network, tokens, relations, cluster_ids=None):
        name = network_names[network]
        batches.append(batch)
        relation_tokens[name] = relations
        outputs[name] = run_network(batch, network, tokens, relations, cluster_ids)
        return outputs[name]

    monkeypatch.setattr(TeacherForcingBatch, "run_network", record_call)
    loss = replace(inputs.path_loss, label_smoothing=smoothing).compute_loss(
        inputs.model, inputs.supervision, inputs.vocabulary, inputs.answers, np.random.default_rng(0)
    )
    targets = batches[0].targets
    assert (relation_tokens["S"] // NUM_SUB_RELATIONS == targets.relations).all()

    def compute_cross_entropy(log_probs, target):
        return -(1 - smoothing) * log_probs[target] - smoothing * log_probs[log_probs > -1e8].mean()

    # Maps the 12 sub-relation tokens and the end token to the 4 relation tokens and the end token.
    sub_relation_matrix = torch.eye(5)[torch.arange(13) // NUM_SUB_RELATIONS]
    expected = 0
    for (query, path, hop), relation in np.ndenumerate(targets.relations):
        if hop > 0 and targets.relations[query, path, hop - 1] < 0:
            continue  # After the end token.
        position = 3 * path + hop

        # A target of -1 indexes the last token, which is the end token.
        log_probs = {name: output.relation_log_probs[query, position] for name, output in outputs.items()}
        losses = {
            name: compute_cross_entropy(log_probs[name], relation_tokens[name][query, path, hop])
            for name in "RESC"
        }
        relation_probs_s = log_probs["S"].exp() @ sub_relation_matrix
        # L_rs and L_ce are means over half of the positions, so they count twice as much as L_sc.
        alignment = 2 * compute_cosine_distance(log_probs["R"].exp(), relation_probs_s)
        alignment += compute_cosine_distance(log_probs["C"].exp(), relation_probs_s)

        if relation >= 0:
            log_probs = {name: output.entity_log_probs[query, position] for name, output in outputs.items()}
            entity = targets.entities[query, path, hop + 1]
            cluster_ids = inputs.supervision.hierarchy.cluster_ids[inputs.vocabulary.n_id[query]]
            for name in "RESC":
                target = cluster_ids[entity] if name == "C" else entity
                losses[name] += compute_cross_entropy(log_probs[name], target)
            cluster_matrix = torch.eye(NUM_CLUSTERS)[cluster_ids]
            cluster_probs_c = log_probs["C"].exp()
            alignment += 2 * compute_cosine_distance(cluster_probs_c, log_probs["E"].exp() @ cluster_matrix)
            alignment += compute_cosine_distance(cluster_probs_c, log_probs["S"].exp() @ cluster_matrix)

        guidance = losses["S"] + losses["C"]
        hop_loss = losses["R"] + losses["E"] + GUIDANCE_WEIGHT * guidance + ALIGNMENT_WEIGHT * alignment
        expected += hop_loss / PATHS_PER_QUERY / TYPICAL_PATH_TOKENS
    assert float(loss) == pytest.approx(float(expected), rel=1e-4)


def test_entity_corruption_replaces_only_intermediate_entities_and_excludes_them_from_loss(inputs):
    targets = inputs.path_loss.sample_targets(
        inputs.supervision, inputs.vocabulary, inputs.answers, np.random.default_rng(0)
    )
    batch = TeacherForcingBatch(
        inputs.vocabulary, targets, np.random.default_rng(0), entity_corruption_rate=0.9
    )
    is_replaced = batch.input_entities[..., 1:] != targets.entities[..., 1:-1]
    assert is_replaced.any()
    assert (targets.relations[..., 1:][is_replaced] >= 0).all()  # Another hop follows: it is not the answer.
    assert not batch.entity_weight.view(targets.relations.shape)[..., :-1][is_replaced].any()


def test_sum_by_relation_adds_sub_relations_and_keeps_end_token():
    probabilities = torch.tensor([[[1.0, 2, 4, 8, 16]]])
    assert sum_by_relation(probabilities, 2).tolist() == [[[3, 12, 16]]]


def test_sum_by_cluster_adds_entities_of_each_cluster():
    probabilities = torch.tensor([[[1.0, 2, 4, 8, 16]]])
    assert sum_by_cluster(probabilities, torch.tensor([[2, 0, 2, 0, 0]]), 3).tolist() == [[[26, 0, 5]]]


def test_parameter_groups_and_clip_groups_cover_each_parameter_once(inputs):
    expected_ids = sorted(map(id, inputs.model.parameters()))
    optimizer_groups = [group["params"] for group in inputs.model.get_parameter_groups()]
    for groups in (optimizer_groups, inputs.model.get_clip_groups()):
        assert sorted(id(parameter) for group in groups for parameter in group) == expected_ids
