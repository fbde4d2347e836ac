import time
from dataclasses import replace

import numpy as np
import optuna
import pytest
import yaml

import oneshot
from oneshot.data import load_dataset
from oneshot.engine import ratio_search
from oneshot.engine.builders import build_context
from oneshot.engine.config_loader import apply_overrides
from oneshot.engine.families import MODEL_FAMILIES
from tests.support.graphs import generate_random_triples, write_dataset, write_planted_rule_dataset

FIXED_SETTINGS = {"steps": 8, "max_nodes": 40, "width": 32}


class TrialInterrupter(oneshot.Reporter):
    """Interrupts a search after its fourth trial."""

    def note(self, text):
        if text.startswith("Trial 3 "):
            raise KeyboardInterrupt


def test_tune_resumes_and_writes_trainable_config(tmp_path):
    directory = tmp_path / "search"
    baseline = oneshot.tune("demo", minutes=1e-4, out=directory, **FIXED_SETTINGS)
    assert baseline.trials == 1
    with pytest.raises(oneshot.OneshotError, match="already holds a search"):
        oneshot.tune("demo", out=directory, **FIXED_SETTINGS)
    with pytest.raises(oneshot.OneshotError, match=r"max_nodes=40 \(requested 9\)"):
        oneshot.tune("demo", out=directory, resume=True, **FIXED_SETTINGS | {"max_nodes": 9})

    with pytest.raises(KeyboardInterrupt):
        oneshot.tune("demo", out=directory, resume=True, reporter=TrialInterrupter(), **FIXED_SETTINGS)
    tuning = oneshot.tune("demo", minutes=1e-4, out=directory, resume=True, **FIXED_SETTINGS)
    assert tuning.trials == 4
    assert tuning.valid_mrr >= baseline.valid_mrr

    (best_trial_path,) = directory.glob("trial-*")
    run = oneshot.train("demo", out=tmp_path / "run", config=tuning.config, steps=8)
    assert replace(run.settings, tried={}) == oneshot.load(best_trial_path).settings
    assert run.settings.layers in run.settings.tried["layers"]
    assert "steps" not in yaml.safe_load(tuning.config.read_text())


@pytest.mark.parametrize(
    ("fixed_settings", "expected_ratios"),
    [
        ({"max_nodes": 5}, [0.25, None]),
        ({"edge_ratio": 0.5}, [None, 0.5]),
        ({"node_ratio": 0.5, "edge_ratio": 0.5}, None),
        ({"relation_ratios": {"r0": {"head": [0.5, 0.25]}}}, None),
    ],
)
def test_tune_keeps_fixed_ratios(tmp_path, monkeypatch, fixed_settings, expected_ratios):
    tried_ratios = []

    def reward_any_trial(self, relation, ratios):
        if np.isnan(ratios).all():
            return np.zeros(4)
        tried_ratios.append(ratios)
        return np.ones(4)

    monkeypatch.setattr(ratio_search._RatioSearch, "_compute_reciprocal_ranks", reward_any_trial)
    monkeypatch.setattr(ratio_search, "MIN_QUERIES", 1)
    monkeypatch.setattr(ratio_search, "MAX_TRIALS", 2)
    monkeypatch.setattr(MODEL_FAMILIES["gnn"], "get_search_space", dict)
    dataset = write_dataset(tmp_path / "data", train=generate_random_triples(0, 20, 1, 150))
    tuning = oneshot.tune(dataset, out=tmp_path / "search", steps=1, layers=2, width=32, **fixed_settings)
    config = yaml.safe_load(tuning.config.read_text())
    assert {name: config[name] for name in fixed_settings} == fixed_settings
    if expected_ratios is None:
        assert tried_ratios == []
        return
    assert config["relation_ratios"]["r0"]["tail"] in tried_ratios
    for values, expected in zip(zip(*tried_ratios, strict=True), expected_ratios, strict=True):
        assert len(set(values)) > 1 if expected is None else set(values) == {expected}


@pytest.mark.parametrize("model", MODEL_FAMILIES)
def test_search_space_bounds_are_valid_settings(model):
    for name, distribution in MODEL_FAMILIES[model].get_search_space().items():
        for value in getattr(distribution, "choices", None) or (distribution.low, distribution.high):
            settings = apply_overrides(oneshot.Settings(model=model), {name: value})
            assert getattr(settings, name) == value


def test_search_ratios_enlarges_subgraphs_that_miss_answers(tmp_path, monkeypatch):
    # The similarity features would find answers outside the subgraph.
    run = oneshot.train("demo", out=tmp_path, steps=100, max_nodes=150, votes=False)
    monkeypatch.setattr(ratio_search, "MAX_TRIALS", 8)
    small_settings = run.settings.with_overrides({"max_nodes": 30})
    small_subgraph_run = oneshot.Run(run.path, run.graph, small_settings, run.model)
    storage = optuna.storages.InMemoryStorage()
    sampler = optuna.samplers.RandomSampler(0)

    def open_study(name):
        return optuna.create_study(
            storage=storage, sampler=sampler, study_name=name, direction="maximize", load_if_exists=True
        )

    relation_ratios = ratio_search.search_ratios(small_subgraph_run, open_study, time.monotonic() + 600)
    tuned_settings = small_settings.with_overrides({"relation_ratios": relation_ratios})
    tuned_metrics = oneshot.Run(run.path, run.graph, tuned_settings, run.model).evaluate()
    baseline_metrics = small_subgraph_run.evaluate()
    assert tuned_metrics.coverage > baseline_metrics.coverage + 0.03
    assert tuned_metrics.mrr > baseline_metrics.mrr + 0.005


def test_relation_ratios_apply_to_one_side_only():
    graph = load_dataset("demo")
    overrides = {"relation_ratios": {"speaks": {"head": [0.01, 0.001]}}}
    settings = oneshot.Settings(max_nodes=50).with_overrides(overrides)
    speaks = graph.vocabulary.relation_id("speaks")
    relation = np.array([speaks, speaks + graph.num_relations])
    queries = build_context(graph, graph.train, settings).sample_subgraphs(graph.test[[0, 0], 0], relation)
    tail_subgraph, head_subgraph = queries.subgraphs
    assert len(tail_subgraph.n_id) == 50
    assert len(head_subgraph.n_id) == 12
    assert len(head_subgraph.e_id) == 8
    assert settings.with_overrides({"max_nodes": 9}).relation_ratios == {}


def test_tune_lists_chosen_focus_as_tried(tmp_path):
    dataset, _ = write_planted_rule_dataset(tmp_path / "data")
    tuning = oneshot.tune(dataset, minutes=1e-4, out=tmp_path / "search", **FIXED_SETTINGS | {"steps": 2})
    assert yaml.safe_load(tuning.config.read_text())["tried"]["focus"] == [0, 50]
