import json
from pathlib import Path

import pytest
import yaml

from oneshot import OneshotError, Settings
from oneshot.data import load_dataset
from oneshot.engine.config_loader import (
    PACKAGED_CONFIG_DIRECTORY,
    apply_overrides,
    check_overrides,
    choose_settings,
    collect_overrides,
    parse_assignments,
    read_config,
)

FORMAT_V1_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"


@pytest.fixture(scope="module")
def graph():
    return load_dataset("demo")


@pytest.mark.parametrize("path", sorted(PACKAGED_CONFIG_DIRECTORY.glob("*.yaml")), ids=lambda path: path.name)
def test_packaged_config_is_valid_for_its_model(graph, path):
    dataset_name, _, model_name = path.stem.rpartition("-")
    # Giving focus skips the sampling that would choose it.
    assert choose_settings(graph, dataset_name, {"model": model_name, "focus": 0}).model == model_name
    assert apply_overrides(Settings(), read_config(path)) != Settings()


def test_choose_settings_prefers_flags_then_file_then_packaged_config(graph):
    file_overrides = {"model": "paper", "layers": 3, "max_nodes": 50, "minutes": 2}
    settings = choose_settings(graph, "WN18RR", file_overrides, {"node_ratio": 0.5, "steps": 7})
    assert (settings.width, settings.layers) == (256, 3)
    assert (settings.node_ratio, settings.max_nodes, settings.minutes, settings.steps) == (0.5, None, None, 7)


def test_choose_settings_reads_inherited_config(graph):
    settings = choose_settings(graph, "FB15K237-20", {"model": "selfhier"})
    assert settings.focus == 1000  # From the config of gnn.
    assert settings.beam == 64


def test_gpu_default_has_larger_batch_and_same_number_of_queries(graph, monkeypatch):
    monkeypatch.setattr("oneshot.engine.defaults.TRIPLES_PER_BATCH_SCALE", len(graph.train) // 5)
    cpu_settings = choose_settings(graph, None, {"focus": 0})
    gpu_settings = choose_settings(graph, None, {"focus": 0}, on_gpu=True)
    assert gpu_settings.batch_size == 4 * cpu_settings.batch_size
    assert gpu_settings.learning_rate == 2 * cpu_settings.learning_rate
    assert gpu_settings.steps == cpu_settings.steps // 4
    timed_settings = choose_settings(graph, None, {"focus": 0, "minutes": 1}, on_gpu=True)
    assert (timed_settings.batch_size, timed_settings.steps) == (gpu_settings.batch_size, None)


@pytest.mark.parametrize(
    "overrides",
    [{"batch_size": 32}, {"learning_rate": 0.001}, {"steps": 100}, {"model": "paper"}, {"model": "selfhier"}],
)
def test_gpu_keeps_batch_of_explicit_settings_and_other_families(graph, monkeypatch, overrides):
    monkeypatch.setattr("oneshot.engine.defaults.TRIPLES_PER_BATCH_SCALE", 1)
    expected = choose_settings(graph, None, {"focus": 0}, overrides)
    assert choose_settings(graph, None, {"focus": 0}, overrides, on_gpu=True) == expected


def test_gpu_keeps_batch_on_small_graph(graph):
    expected = choose_settings(graph, None, {"focus": 0})
    assert choose_settings(graph, None, {"focus": 0}, on_gpu=True) == expected


def test_choose_settings_always_sets_budget(graph):
    assert choose_settings(graph, None).steps > 0


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"minutes": 1}, True),
        ({"steps": 9, "early_stop": True}, True),
        ({"steps": 9}, False),
        ({"early_stop": False}, False),
    ],
)
def test_early_stop_is_default_unless_steps_is_given(graph, overrides, expected):
    assert choose_settings(graph, None, {"focus": 0}, overrides).early_stop == expected


def test_focus_is_chosen_by_coverage_unless_given(graph):
    assert choose_settings(graph, None, {"max_nodes": 100}).focus > 0
    assert choose_settings(graph, None, {"node_ratio": 1}).focus == 0
    assert choose_settings(graph, None, {"max_nodes": 100, "focus": 0}).focus == 0
    assert choose_settings(graph, None, {"max_nodes": 100, "model": "paper"}).focus == 0


def test_parse_assignments_converts_numbers_and_booleans():
    overrides = parse_assignments(["learning_rate=1e-4", "steps = 1e3", "dropout=0", "concat=False"])
    assert overrides == {"learning_rate": 1e-4, "steps": 1000, "dropout": 0.0, "concat": False}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "big"}, "model must be one of gnn, paper, selfhier, got 'big'"),
        ({"readout": "dot"}, "readout is an option of --model paper only"),
        ({"model": "paper", "votes": False}, "votes is an option of --model gnn or selfhier only"),
        # The defaults of the other models are rejected as well.
        ({"readout": "linear"}, "readout is an option of --model paper only"),
        ({"beam": 32, "tried": {}}, "beam is an option of --model selfhier only"),
        ({"model": "paper", "votes": True}, "votes is an option of --model gnn or selfhier only"),
        (Settings().to_dict() | {"beam": 8}, "beam is an option of --model selfhier only"),
    ],
)
def test_check_overrides_rejects_unknown_model_and_settings_of_other_models(overrides, message):
    with pytest.raises(OneshotError, match=message):
        check_overrides(overrides)


@pytest.mark.parametrize("model_name", ["gnn", "paper", "selfhier"])
def test_config_may_list_defaults_of_other_models(graph, tmp_path, model_name):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(Settings(model=model_name, layers=3).to_dict()))
    settings = choose_settings(graph, None, *collect_overrides(config, {}))
    assert (settings.model, settings.layers) == (model_name, 3)


@pytest.mark.parametrize("model_name", ["gnn", "paper", "selfhier"])
def test_config_of_released_tune_is_accepted(graph, tmp_path, monkeypatch, model_name):
    # In 0.1.0, `tune` wrote the settings of its best run, except for these.
    omitted_names = {"minutes", "steps", "seed", "edge_ratio", "early_stop", "transe_steps"}
    saved = json.loads((FORMAT_V1_FIXTURES / f"{model_name}_finished" / "run.json").read_bytes())["settings"]
    config = {name: value for name, value in saved.items() if name not in omitted_names and value is not None}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("HOME", str(tmp_path))

    settings = choose_settings(graph, None, *collect_overrides("~/config.yaml", {}))
    assert config.items() <= settings.to_dict().items()
    other_option = {"beam": 32} if model_name == "paper" else {"readout": "linear"}
    with pytest.raises(OneshotError, match="is an option of --model"):
        check_overrides(*collect_overrides("~/config.yaml", other_option))
