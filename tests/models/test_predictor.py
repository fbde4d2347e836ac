"""The contract of `Predictor`, and how `ProfileGNN` handles any list of candidate features."""

import copy

import numpy as np
import pytest
import torch

from oneshot.features import (
    CandidateFeature,
    DegreeFeature,
    GraphContext,
    RegressionFeature,
    SimilarityFeature,
    build_default_features,
    repeat_query_on_subgraphs,
)
from oneshot.models import (
    ComplEx,
    EmbeddingScoreFeature,
    PaperPredictor,
    ProfileGNN,
    Scorer,
    get_micro_batch_size,
)
from oneshot.ops.subgraph import SubgraphBatch
from tests.support.graphs import NUM_RELATIONS, generate_random_triples

NUM_ENTITIES = 40
MODEL_SIZES = {"hidden_channels": 32, "attention_channels": 8, "num_layers": 2}


class IdFeature(CandidateFeature):
    """Two query-independent channels computed from the candidate's id."""

    name = "id"
    num_channels = 2

    def __init__(self, is_stacked):
        self.is_stacked = is_stacked

    def compute_values(self, context, queries, candidate_ids):
        return torch.stack([candidate_ids.sin(), candidate_ids.cos()], dim=1).unsqueeze(0)

    def normalize_values(self, values):
        return values / 2


def build_profile_gnn(features=None, **options):
    if features is None:
        embedding_feature = EmbeddingScoreFeature(8)
        generator = torch.Generator().manual_seed(0)
        embedding_feature.embeddings = ComplEx(
            torch.randn(NUM_ENTITIES, 8, generator=generator),
            torch.randn(2 * NUM_RELATIONS, 8, generator=generator),
        )
        features = [*build_default_features(), embedding_feature, SimilarityFeature(), RegressionFeature(8)]
    return ProfileGNN(NUM_RELATIONS, features=features, **MODEL_SIZES, **options)


def build_paper_predictor(**options):
    return PaperPredictor(
        NUM_RELATIONS,
        activation="relu",
        root_init="relation",
        residual=False,
        concat=True,
        readout="linear",
        **MODEL_SIZES,
        **options,
    )


@pytest.fixture(scope="module")
def context():
    triples = generate_random_triples(0, NUM_ENTITIES, NUM_RELATIONS, 100)
    return GraphContext(triples, NUM_ENTITIES, NUM_RELATIONS, type_affinity_weight=5.0, max_nodes=10)


@pytest.fixture(scope="module")
def queries(context):
    return context.sample_subgraphs(entity=np.arange(4), relation=np.array([0, 5, 2, 3]))


@pytest.mark.parametrize("message", ["gated", "nbfnet"])
@pytest.mark.parametrize("build_model", [build_profile_gnn, build_paper_predictor])
def test_reset_parameters_matches_constructor_for_same_seed(build_model, message):
    torch.manual_seed(0)
    expected = build_model(message=message)
    model = copy.deepcopy(expected)
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    torch.manual_seed(0)
    model.reset_parameters()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("build_model", [build_profile_gnn, build_paper_predictor])
def test_scores_do_not_depend_on_other_candidates_or_queries(build_model, context, queries):
    scorer = Scorer(build_model(), context)
    expected = scorer.compute_scores(queries)
    candidate_ids = queries[1:2].subgraphs.n_id.long().unique()
    torch.testing.assert_close(
        scorer.compute_scores(queries[1:2], candidate_ids), expected[1:2, candidate_ids]
    )


@pytest.mark.parametrize("build_model", [build_profile_gnn, build_paper_predictor])
def test_scores_do_not_depend_on_candidate_blocks(build_model, context, queries, monkeypatch):
    model = build_model()
    expected = Scorer(model, context).compute_scores(queries)
    monkeypatch.setattr("oneshot.models.scorer.EMBEDDING_BLOCK_SIZE", 9)
    monkeypatch.setattr("oneshot.models.scorer.MIN_CANDIDATE_BLOCK_SIZE", 7)
    monkeypatch.setattr("oneshot.models.scorer.CANDIDATES_PER_SUBGRAPH_NODE", 0)
    torch.testing.assert_close(Scorer(model, context).compute_scores(queries), expected)


def test_repeat_query_on_subgraphs_reproduces_scores(context, queries):
    model = build_profile_gnn()
    query = queries[:1]
    candidate_embeddings = model.embed_candidates(context, context.entity_ids)
    batch = model.build_batch(context, query, context.entity_ids)
    subgraphs = SubgraphBatch.from_list(list(query.subgraphs) * 3)
    repeated_batch = repeat_query_on_subgraphs(batch, context, subgraphs, context.entity_ids)
    expected = model(batch, candidate_embeddings).expand(3, -1)
    torch.testing.assert_close(model(repeated_batch, candidate_embeddings), expected)


def test_profile_gnn_scores_stacked_and_separate_features_equally(context, queries):
    stacked_model = build_profile_gnn([IdFeature(is_stacked=True)])
    separate_model = build_profile_gnn([IdFeature(is_stacked=False)])
    state_dict = stacked_model.state_dict()
    # The PPR score is the last input of the stacked model, and the first input of the separate one.
    state_dict["feature_projection.weight"] = state_dict["feature_projection.weight"].roll(1, dims=1)
    separate_model.load_state_dict(state_dict)
    expected = Scorer(stacked_model, context).compute_scores(queries)
    torch.testing.assert_close(Scorer(separate_model, context).compute_scores(queries), expected)


def test_profile_gnn_scores_without_features(context, queries):
    scores = Scorer(build_profile_gnn(features=[]), context).compute_scores(queries)
    assert scores.shape == (len(queries), NUM_ENTITIES)
    assert scores.isfinite().all()


def test_predictor_rejects_duplicate_feature_names():
    with pytest.raises(ValueError, match="unique names"):
        build_profile_gnn([DegreeFeature(), DegreeFeature()])


def test_deepcopy_of_model_shares_features():
    model = build_profile_gnn()
    assert copy.deepcopy(model).get_feature(EmbeddingScoreFeature) is model.get_feature(EmbeddingScoreFeature)


def test_micro_batch_size_accounts_for_features(context):
    num_candidates = 1_000_000
    default_model = build_profile_gnn(build_default_features())
    similarity_model = build_profile_gnn([*build_default_features(), SimilarityFeature()])
    assert get_micro_batch_size(default_model, context, num_candidates) == 8
    assert get_micro_batch_size(similarity_model, context, num_candidates) == 3
