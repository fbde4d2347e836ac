import numpy as np
import torch

from oneshot.features import GraphContext, build_default_features, build_query_batch


def test_default_features_match_definitions():
    # Entities 0 to 2 form the largest component, and entities 3 and 4 form another.
    triples = np.array([[0, 0, 1], [2, 0, 1], [3, 0, 4]])
    context = GraphContext(triples, 5, 1, type_affinity_weight=3.0, node_ratio=1.0)
    queries = context.sample_subgraphs(entity=np.array([0, 4]), relation=np.array([0, 1]))
    batch = build_query_batch(
        context, queries, context.entity_ids, num_layers=1, features=build_default_features()
    )

    counts = torch.tensor([[0.0, 2, 0, 0, 1], [1, 0, 1, 1, 0]])
    degree = torch.tensor([[1.0, 2, 1, 1, 1]])
    score_multiplier = torch.tensor([[1.0, 1, 1, 1, 4], [4, 1, 4, 1, 1]])
    expected = {
        "frequency": torch.stack([counts.log1p(), counts.sign()], dim=2),
        "degree": (degree.log1p() / 2 - 1).unsqueeze(2),
        "type_affinity": (score_multiplier.log() / 2).unsqueeze(2),
        "component": torch.tensor([[0.0, 0, 0, 0, 0], [1, 1, 1, 0, 0]]).unsqueeze(2),
    }
    torch.testing.assert_close(batch.feature_values, expected)
    assert batch.source_outside_component.tolist() == [0, 1]
