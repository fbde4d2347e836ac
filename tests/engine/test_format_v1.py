"""Directories written by commit 279b04d open, score and resume as they did there.

Use only the public API here, so that these tests pass unchanged through any restructuring.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import oneshot
from tests.fixtures.format_v1 import outputs

pytestmark = pytest.mark.default_sample_sizes

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
CONFIGURATIONS = ["gnn", "gnn_embeddings", "paper", "selfhier"]
FINISHED_RUNS = [f"{name}_finished" for name in CONFIGURATIONS]
INTERRUPTED_RUNS = [f"{name}_interrupted" for name in CONFIGURATIONS]

# Relative and absolute tolerances. Rounding depends on the CPU's vector width, and training amplifies it.
INFERENCE_TOLERANCE = 2e-4
LOSS_TOLERANCE = 1e-3
TRAINED_SCORE_TOLERANCE = 5e-3


@pytest.fixture(autouse=True)
def use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def read_expected(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


def assert_close(actual, expected, tolerance, location="result"):
    """Compares nested JSON values: floats within `tolerance`, others exactly. `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(actual[key], value, tolerance, f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_close(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


def assert_same_losses(actual, expected):
    assert actual == pytest.approx(expected, rel=LOSS_TOLERANCE)


def assert_same_predictions(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    assert_close(actual, expected, tolerance)


def sort_paths(explanations):
    """Orders each explanation's paths by their steps, because rounding can reorder paths of equal weight."""
    return [
        explanation | {"paths": sorted(explanation["paths"], key=get_path_key)}
        for explanation in explanations
    ]


def get_path_key(path):
    return [(step["head"], step["relation"], step["tail"], step["reversed"]) for step in path["steps"]]


@pytest.mark.parametrize("name", [*FINISHED_RUNS, *INTERRUPTED_RUNS, "gnn_provided_test"])
def test_stored_run_reproduces_outputs(name, tmp_path):
    expected = read_expected(name)
    run = oneshot.load(copy_fixture(name, tmp_path), device="cpu")
    predictions = outputs.collect_predictions(run, expected["graph"])
    assert_same_predictions(predictions, expected["predict"], INFERENCE_TOLERANCE)
    explanations = outputs.collect_explanations(run, expected["graph"])
    assert_close(sort_paths(explanations), sort_paths(expected["explain"]), INFERENCE_TOLERANCE)
    assert_close(outputs.collect_metrics(run), expected["evaluate"], INFERENCE_TOLERANCE)


@pytest.mark.parametrize("name", ["selfhier_finished", "selfhier_interrupted"])
def test_stored_run_reproduces_proposals(name, tmp_path):
    run = oneshot.load(copy_fixture(name, tmp_path), device="cpu")
    proposals = run.proposed().to_dict("records")
    assert proposals
    assert proposals == read_expected(name)["proposed"]


@pytest.mark.parametrize("name", [*INTERRUPTED_RUNS, "gnn_embeddings_pretraining"])
def test_interrupted_run_resumes_to_same_result(name, tmp_path):
    expected = read_expected(name)
    recorder = outputs.LossRecorder()
    dataset = outputs.get_dataset_arguments(FIXTURES, expected["provided_splits"])
    path = copy_fixture(name, tmp_path)
    oneshot.train(**dataset, out=path, resume=True, device="cpu", reporter=recorder)
    assert_same_losses(recorder.losses, expected["resumed"]["losses"])
    predictions = outputs.collect_predictions(oneshot.load(path, device="cpu"))
    assert_same_predictions(predictions, expected["resumed"]["predict"], TRAINED_SCORE_TOLERANCE)


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_training_from_scratch_reproduces_loss_curve(name, tmp_path):
    expected = read_expected(name)
    recorder = outputs.LossRecorder()
    dataset = outputs.get_dataset_arguments(FIXTURES, expected["provided_splits"])
    oneshot.train(**dataset, out=tmp_path / "run", device="cpu", reporter=recorder, **expected["settings"])
    assert len(recorder.losses) == 20
    assert_same_losses(recorder.losses, expected["losses"])


def test_stored_run_does_not_add_back_provided_test_split(tmp_path):
    run = oneshot.load(copy_fixture("gnn_provided_test", tmp_path), device="cpu")
    assert not run.predict(queries=FIXTURES / "data" / "test.tsv")["known"].any()
    # The valid split was generated from train.tsv, so it is added back.
    assert run.predict(queries=FIXTURES / "data" / "train.tsv")["known"].all()


def test_interrupted_search_resumes_with_its_completed_trial(tmp_path):
    expected = read_expected("tune_interrupted")
    path = copy_fixture("tune_interrupted", tmp_path)
    arguments = {"out": path, "resume": True, "minutes": 1e-6, "device": "cpu"} | expected["settings"]
    tuning = oneshot.tune(FIXTURES / "data", **arguments)
    assert tuning.trials == expected["trials"]
    assert tuning.valid_mrr == expected["valid_mrr"]
    assert tuning.config.is_file()


def test_interrupted_submission_resumes_to_same_result(tmp_path):
    expected = read_expected("submit_interrupted")
    recorder = outputs.LossRecorder()
    dataset = copy_fixture("ogbl_wikikg2", tmp_path)
    path = copy_fixture("submit_interrupted", tmp_path)
    arguments = {"out": path, "seeds": [0, 1], "device": "cpu"} | expected["settings"]
    submission = oneshot.submit(dataset, reporter=recorder, **arguments)
    assert submission.missing == expected["missing"]
    assert_same_losses(recorder.losses, expected["losses"])
    metrics = [outputs.collect_metrics(oneshot.load(path / f"seed-{seed}", device="cpu")) for seed in (0, 1)]
    assert_close(metrics, expected["evaluate"], TRAINED_SCORE_TOLERANCE)
