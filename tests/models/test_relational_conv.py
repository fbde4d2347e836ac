import pytest
import torch

import oneshot
from oneshot.engine.families import MODEL_FAMILIES
from oneshot.engine.settings import get_setting_choices
from oneshot.models import GatedRelationalConv
from tests.support.graphs import NUM_RELATIONS, build_layout, generate_random_triples, write_dataset

REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def compute_edge_message(conv, source_state, relation, query_relation):
    relation_embedding = conv.relation_embedding.weight[relation]
    query_embedding = conv.relation_embedding.weight[query_relation]
    if conv.message == "drum":
        return source_state * query_embedding
    if conv.message == "nbfnet":
        return source_state * conv.relation_projection(query_embedding).view(-1, len(source_state))[relation]
    key = (
        conv.node_key(source_state) + conv.relation_key(relation_embedding) + conv.query_key(query_embedding)
    )
    gate = conv.gate(key.relu()).sigmoid()
    if conv.message == "gated":
        return gate * source_state * relation_embedding
    return gate * (source_state + relation_embedding)


@pytest.mark.parametrize("aggregation", get_setting_choices("aggregation"))
@pytest.mark.parametrize("message", get_setting_choices("message"))
def test_conv_matches_loop_over_edges(message, aggregation):
    torch.manual_seed(0)
    hidden_channels = 5
    layout = build_layout(generate_random_triples(0, 12, NUM_RELATIONS, 25), 12, [0, 1], num_layers=2)
    conv = GatedRelationalConv(NUM_RELATIONS, hidden_channels, 3, message, aggregation).double()
    query_relation = torch.tensor([4, 1])
    node_states = torch.randn(layout.layers[0].num_targets, hidden_channels).double()
    edges = layout.layers[1]

    messages_by_target = [[] for _ in range(edges.num_targets)]
    for source, relation, target in zip(edges.source, edges.relation, edges.target, strict=True):
        messages_by_target[target].append(
            compute_edge_message(conv, node_states[source], relation, query_relation[layout.batch[source]])
        )
    aggregated = [REDUCTIONS[aggregation](torch.stack(messages), 0) for messages in messages_by_target]
    expected = conv.output_linear(torch.stack(aggregated))
    torch.testing.assert_close(conv(node_states, query_relation, edges), expected)


@pytest.mark.parametrize("model", list(MODEL_FAMILIES))
@pytest.mark.parametrize("message", ["redgnn", "drum", "nbfnet"])
def test_unfused_message_trains_and_evaluates(tmp_path, model, message):
    # The demo graph would spend most of the time on validating and calibrating.
    triples = generate_random_triples(0, 40, NUM_RELATIONS, 220)
    dataset = write_dataset(
        tmp_path / "data", train=triples[:200], valid=triples[200:210], test=triples[210:]
    )
    settings = {"message": message, "aggregation": "max", "width": 32, "layers": 2, "max_nodes": 20}
    run = oneshot.train(dataset, out=tmp_path / "run", model=model, steps=1, **settings)
    convs = [module for module in run.model.modules() if isinstance(module, GatedRelationalConv)]
    assert [conv.message for conv in convs] == [message] * 2
    assert 0 < run.evaluate(limit=5).mrr <= 1
