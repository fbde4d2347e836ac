import numpy as np
import pytest
import torch

from oneshot.features import GraphContext
from oneshot.models import PaperPredictor
from oneshot.sampler import PPRSampler
from tests.support.graphs import NUM_RELATIONS, generate_random_triples
from tests.support.per_edge import compute_per_edge_scores


def compute_scores_and_gradients(scores, model):
    return [scores, *torch.autograd.grad(scores.sin().sum(), list(model.parameters()))]


@pytest.mark.parametrize(
    ("activation", "root_init", "residual", "concat", "readout"),
    [
        ("relu", "binary", False, True, "linear"),
        ("identity", "relation", True, False, "dot"),
        ("tanh", "relation", False, True, "dot"),
    ],
)
def test_paper_predictor_matches_per_edge_scores_and_gradients(
    activation, root_init, residual, concat, readout
):
    torch.manual_seed(0)
    model = PaperPredictor(
        NUM_RELATIONS,
        hidden_channels=5,
        attention_channels=3,
        num_layers=3,
        activation=activation,
        root_init=root_init,
        residual=residual,
        concat=concat,
        readout=readout,
    ).double()
    num_entities = 80
    triples = generate_random_triples(0, num_entities, NUM_RELATIONS, 110)
    entity = np.arange(5)
    relation = np.arange(5)

    context = GraphContext(triples, num_entities, NUM_RELATIONS, max_nodes=30)
    batch = model.build_batch(context, context.sample_subgraphs(entity, relation), context.entity_ids)
    actual = model(batch, model.embed_candidates(context, context.entity_ids))

    pyg_batch = PPRSampler(triples[:, ::2].T, triples[:, 1], num_entities, max_nodes=30)(entity)
    expected = compute_per_edge_scores(model, pyg_batch, torch.from_numpy(relation), num_entities)
    torch.testing.assert_close(
        compute_scores_and_gradients(actual, model), compute_scores_and_gradients(expected, model)
    )
