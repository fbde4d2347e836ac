"""What `submit` accepts and reports. Training is replaced by fixed results."""

import importlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import oneshot
from oneshot.data import load_dataset
from oneshot.data.datasets.ogb_pickle import read_arrays
from oneshot.engine import submission_data
from oneshot.engine.config_loader import list_searched_defaults
from oneshot.engine.families import build_model
from tests.support.graphs import write_small_wikikg2
from tests.support.ogb_layout import save_split

FORMAT_V1_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
submit_module = importlib.import_module("oneshot.engine.submit")


@pytest.fixture(autouse=True)
def skip_training(monkeypatch):
    def write_record(directory, graph, settings, device, reporter):
        record = {
            "valid_mrr": 0.5,
            "test_mrr": 0.5,
            "hardware": "CPU",
            "ogb_version": "1.3.6",
            "parameters": 0,
        }
        (directory / f"seed-{settings.seed}.json").write_text(
            json.dumps(record | {"settings": settings.to_dict()})
        )

    monkeypatch.setattr(submit_module, "_run_seed", write_record)


@pytest.fixture
def new_task(tmp_path):
    """The arguments of `submit` for a new directory."""
    write_small_wikikg2(tmp_path)
    return {"dataset": tmp_path / "ogbl_wikikg2", "out": tmp_path / "out", "max_nodes": 20, "layers": 2}


@pytest.fixture
def legacy_task(tmp_path):
    """The arguments of `submit` for a directory that oneshot 0.1.0 began."""
    settings = json.loads((FORMAT_V1_FIXTURES / "submit_interrupted.json").read_bytes())["settings"]
    return settings | {
        "dataset": shutil.copytree(FORMAT_V1_FIXTURES / "ogbl_wikikg2", tmp_path / "ogbl_wikikg2"),
        "out": shutil.copytree(FORMAT_V1_FIXTURES / "submit_interrupted", tmp_path / "out"),
        "device": "cpu",
    }


@pytest.mark.parametrize("model", ["gnn", "paper"])
def test_submit_disables_match_validation_and_rejects_true(new_task, model):
    with pytest.raises(oneshot.OneshotError, match="match_validation must be false"):
        oneshot.submit(**new_task, model=model, match_validation=True)
    assert not new_task["out"].exists()
    assert oneshot.submit(**new_task, model=model).form["settings"]["match_validation"] is False


def test_submit_keeps_match_validation_of_legacy_submission(legacy_task):
    with pytest.raises(oneshot.OneshotError, match=r"match_validation=True \(requested False\)"):
        oneshot.submit(**legacy_task, match_validation=False)
    oneshot.submit(**legacy_task, seeds=[1], match_validation=True)
    oneshot.submit(**legacy_task, seeds=[2])
    record = json.loads((legacy_task["out"] / "seed-2.json").read_bytes())
    assert record["settings"]["match_validation"] is True


def change_last_id(dataset, split, key):
    path = dataset / f"split/time/{split}.pt"
    arrays = read_arrays(path)
    arrays[key].flat[-1] ^= 1
    # The padding changes the file size, so the dataset is converted again within the same second.
    save_split(path, arrays | {"padding": np.zeros(99)})


@pytest.mark.parametrize("task_fixture", ["new_task", "legacy_task"])
@pytest.mark.parametrize(
    ("split", "key", "description"),
    [
        ("test", "tail", "test triples"),
        ("test", "head_neg", "test negatives"),
        ("valid", "tail_neg", "valid negatives"),
    ],
)
def test_submit_rejects_changed_evaluation_data(request, task_fixture, split, key, description):
    task = request.getfixturevalue(task_fixture)
    oneshot.submit(**task, seeds=[0])
    change_last_id(task["dataset"], split, key)
    with pytest.raises(oneshot.OneshotError, match=f"other {description}"):
        oneshot.submit(**task)


def test_submit_compares_with_runs_if_shared_graph_is_deleted(legacy_task):
    shutil.rmtree(legacy_task["out"] / "graph")
    change_last_id(legacy_task["dataset"], "test", "tail")
    with pytest.raises(oneshot.OneshotError, match="other test triples"):
        oneshot.submit(**legacy_task)


def test_submit_never_compares_linked_negatives(new_task, monkeypatch):
    monkeypatch.delattr(submission_data, "_have_same_values")
    oneshot.submit(**new_task, seeds=[0])
    assert oneshot.submit(**new_task).missing == []


def test_submit_compares_copied_negatives_once(legacy_task, monkeypatch):
    oneshot.submit(**legacy_task, seeds=[0])
    monkeypatch.delattr(submission_data, "_have_same_values")
    assert oneshot.submit(**legacy_task).missing == []


def read_form_fields(submission):
    return dict(line.split(": ", 1) for line in (submission.path / "submission.txt").read_text().splitlines())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"steps": 3, "focus": 0}, ""),
        ({"steps": 3, "model": "paper"}, ""),
        ({"minutes": 1, "focus": 0}, "epochs: [early-stop*], "),
        ({"steps": 3, "tried": {"focus": [9]}}, "focus: [9.0, 50.0*], "),
        (
            {"steps": 3, "focus": 0, "relation_ratios": {"P5": {"tail": [0.1, 1]}}},
            "relation_ratios: [node and edge ratio per relation and side*], ",
        ),
    ],
)
def test_form_lists_what_validation_chose(new_task, settings, expected):
    fields = read_form_fields(oneshot.submit(**new_task | settings))
    assert fields["Tuned hyper-parameters"] == f"{expected}checkpoint: [selected by validation MRR*]"
    assert (fields["External data"], fields["Officiality"]) == ("No", "Unofficial")
    assert fields["Use of validation data"].startswith("Only the tuned")


def test_form_discloses_validation_use_of_legacy_submission(legacy_task):
    fields = read_form_fields(oneshot.submit(**legacy_task))
    assert "match_validation=true" in fields["Use of validation data"]


@pytest.mark.parametrize("dataset_name", ["ogbl-biokg", "ogbl-wikikg2"])
@pytest.mark.parametrize("model", ["gnn", "paper", "selfhier"])
def test_validation_chooses_no_default_that_form_would_omit(dataset_name, model):
    assert list_searched_defaults(dataset_name, {"model": model}) == {}


@pytest.mark.parametrize(
    ("settings", "num_pretrained_parameters"),
    [
        ({"embedding_width": 4}, (400 + 2 * 3) * 4),
        ({"model": "selfhier"}, (400 + 3) * 64),
        ({"model": "selfhier", "embedding_width": 4}, (400 + 2 * 3) * 4 + (400 + 3) * 64),
        ({"model": "selfhier", "transe_steps": 0}, 0),
        ({"model": "selfhier", "sub_relations": 0, "clusters": 0}, 0),
    ],
)
def test_form_counts_parameters_of_all_stages(new_task, settings, num_pretrained_parameters):
    form = oneshot.submit(**new_task, focus=0, **settings).form
    model = build_model(oneshot.Settings(**form["settings"]), load_dataset(new_task["dataset"]))
    num_model_parameters = sum(parameter.numel() for parameter in model.parameters())
    assert form["parameters"] == num_model_parameters + num_pretrained_parameters
