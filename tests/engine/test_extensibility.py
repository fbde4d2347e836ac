"""A new model family and a new candidate feature work in every workflow without a change to the package."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import oneshot
from oneshot.cli.app import build_app
from oneshot.data import DEMO_QUERY
from oneshot.engine.families import MODEL_FAMILIES, ModelFamily, ProfileGNNFamily, build_model
from oneshot.engine.memory_plan import plan_memory
from oneshot.features import CandidateFeature
from oneshot.models import GatedRelationalConv, Predictor
from tests.support.runs import SMALL_SETTINGS, InterruptingReporter, have_same_weights

QUERY = dict(zip(("head", "relation"), DEMO_QUERY, strict=True))
INDEX_BYTES = 12_345


def count_outgoing_edges(context):
    counts = np.bincount(context.triples[:, 0], minlength=context.num_entities)
    return torch.as_tensor(counts, dtype=torch.float32, device=context.device)


class OutDegreeFeature(CandidateFeature):
    """The candidate's log out-degree, and its difference from that of the query entity."""

    name = "out_degree"
    num_channels = 2

    def compute_values(self, context, queries, candidate_ids):
        log_degree = context.get_index(count_outgoing_edges).log1p()
        difference = log_degree[candidate_ids] - log_degree[queries.entity_tensor, None]
        return torch.stack([log_degree[candidate_ids].expand_as(difference), difference], dim=2)

    def estimate_index_bytes(self, num_entities, num_triples):
        return INDEX_BYTES


class ToyGNN(Predictor):
    """Scores a candidate by a linear function of its final state and of `OutDegreeFeature`."""

    def __init__(self, num_relations, hidden_channels, attention_channels, num_layers):
        super().__init__(
            num_layers=num_layers, features=[OutDegreeFeature()], floats_per_node=hidden_channels
        )
        self.query_embedding = nn.Embedding(2 * num_relations, hidden_channels)
        self.convs = nn.ModuleList(
            GatedRelationalConv(num_relations, hidden_channels, attention_channels) for _ in range(num_layers)
        )
        self.state_readout = nn.Linear(hidden_channels, 1)
        self.feature_readout = nn.Linear(OutDegreeFeature.num_channels, 1)

    def forward(self, batch, candidate_embeddings):
        node_states = self.query_embedding(batch.relation)
        for conv, edges in zip(self.convs, batch.layout.layers, strict=True):
            node_states = conv(node_states, batch.relation, edges).tanh()
        feature_scores = self.feature_readout(batch.feature_values[OutDegreeFeature.name]).squeeze(2)
        node_scores = self.state_readout(node_states).squeeze(1)
        return feature_scores.index_put(
            (batch.layout.batch, batch.candidate_index), node_scores, accumulate=True
        )


class ToyFamily(ModelFamily):
    def build_model(self, settings, graph):
        return ToyGNN(graph.num_relations, settings.width, settings.attention, settings.layers)


class ExtraFeatureFamily(ProfileGNNFamily):
    def build_features(self, settings, graph):
        return [*super().build_features(settings, graph), OutDegreeFeature()]


@pytest.fixture(autouse=True)
def register_families(monkeypatch):
    monkeypatch.setitem(MODEL_FAMILIES, "toy", ToyFamily())
    monkeypatch.setitem(MODEL_FAMILIES, "extra-feature", ExtraFeatureFamily())


@pytest.mark.parametrize("model", ["toy", "extra-feature"])
def test_new_family_trains_loads_evaluates_predicts_and_explains(tmp_path, monkeypatch, model):
    settings = SMALL_SETTINGS | {"model": model, "steps": 40, "focus": 0}
    trained = oneshot.train("demo", out=tmp_path / "run", **settings)
    run = oneshot.load(tmp_path / "run")
    assert run.settings == trained.settings

    untrained = oneshot.Run(run.path, run.graph, run.settings, build_model(run.settings, run.graph))
    metrics = run.evaluate(limit=50)
    assert metrics.mrr == trained.evaluate(limit=50).mrr
    assert metrics.mrr > untrained.evaluate(limit=50).mrr

    predictions = run.predict(**QUERY, k=3)
    assert predictions.equals(trained.predict(**QUERY, k=3))
    explanations = run.explain(**QUERY, k=3, html=tmp_path / "explanation.html")
    assert [explanation.tail for explanation in explanations] == predictions["tail"].tolist()
    explained_scores = [explanation.score for explanation in explanations]
    assert explained_scores == pytest.approx(predictions["score"].tolist(), abs=1e-4)
    assert any(explanation.paths for explanation in explanations)

    # The scores depend on the new feature.
    monkeypatch.setattr(
        OutDegreeFeature, "compute_values", lambda _, __, queries, ids: torch.zeros(len(queries), len(ids), 2)
    )
    assert not np.allclose(run.predict(**QUERY, k=3)["score"], predictions["score"])


def test_new_family_resumes_exactly(tmp_path):
    settings = SMALL_SETTINGS | {"model": "toy", "focus": 0}
    uninterrupted = oneshot.train("demo", out=tmp_path / "uninterrupted", **settings)
    with pytest.raises(KeyboardInterrupt):
        oneshot.train("demo", out=tmp_path / "resumed", reporter=InterruptingReporter(5), **settings)
    resumed = oneshot.train("demo", out=tmp_path / "resumed", resume=True)
    assert have_same_weights(resumed, uninterrupted)


def test_new_family_is_available_in_cli_and_stores_only_its_settings(tmp_path):
    arguments = ["train", "--dataset", "demo", "--model", "toy", "--steps", "1", "--out", str(tmp_path)]
    result = CliRunner().invoke(build_app(), [*arguments, "--max-nodes", "30", "--set", "layers=2"])
    assert result.exit_code == 0, result.output
    stored_settings = json.loads((tmp_path / "run.json").read_bytes())["settings"]
    assert stored_settings["model"] == "toy"
    assert not stored_settings.keys() & {"votes", "readout", "beam"}


def test_new_family_can_be_tuned(tmp_path):
    settings = SMALL_SETTINGS | {"model": "toy", "steps": 2, "focus": 0}
    tuning = oneshot.tune("demo", out=tmp_path / "search", minutes=1e-6, **settings)
    run = oneshot.train("demo", out=tmp_path / "run", config=tuning.config, steps=0)
    assert isinstance(run.model, ToyGNN)


def test_new_feature_is_included_in_memory_plan(demo_run, monkeypatch):
    settings = demo_run.settings.with_overrides({"model": "extra-feature"})
    model = build_model(settings, demo_run.graph)
    peak_bytes = plan_memory(model, demo_run.graph, settings).peak_bytes
    monkeypatch.setattr(model.features[-1], "estimate_index_bytes", lambda *_: 0)
    peak_bytes_without_index = plan_memory(model, demo_run.graph, settings).peak_bytes
    assert peak_bytes == pytest.approx(peak_bytes_without_index + INDEX_BYTES, abs=1)
