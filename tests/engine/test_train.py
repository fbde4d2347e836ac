import json
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import oneshot
from oneshot import OneshotError
from oneshot.engine import manifest, tensor_file
from oneshot.engine.memory_plan import plan_memory
from oneshot.ops import embedding_bag, gated_sum, gru, norm_residual
from oneshot.runtime.threads import use_num_threads
from tests.support.graphs import generate_random_triples, write_dataset
from tests.support.runs import SMALL_SETTINGS, InterruptingReporter, have_same_weights


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run with `SMALL_SETTINGS`. Tests modify only copies of its directory."""
    return oneshot.train("demo", out=tmp_path_factory.mktemp("finished"), **SMALL_SETTINGS)


def read_last_history_row(run_path):
    return pd.read_csv(run_path / "history.csv").iloc[-1]


def test_train_learns_demo_graph(demo_run):
    metrics = demo_run.evaluate()
    assert metrics.mrr > 0.6
    assert metrics.frequency_baseline_mrr < 0.2


@pytest.mark.parametrize("stores_reverses", [False, True])
def test_train_scores_at_chance_on_random_graph(tmp_path, stores_reverses):
    triples = generate_random_triples(0, 200, 3, 2000)
    copies = triples[:1200, ::-1] if stores_reverses else triples[:1200]
    train = np.vstack([triples[:1200], copies] * 2)
    dataset = write_dataset(tmp_path / "data", train=train, valid=triples[1200:1400], test=triples[1400:])
    run = oneshot.train(dataset, out=tmp_path / "run", steps=120, max_nodes=100, layers=2)
    assert run.evaluate().mrr == pytest.approx(np.mean(1 / np.arange(1, 198)), abs=0.015)
    # A leak into the training queries would not show in the test MRR, but would let the loss collapse.
    assert read_last_history_row(run.path)["loss"] > np.log(200) - 0.5


@pytest.mark.parametrize("model", ["gnn", "paper"])
def test_resume_matches_uninterrupted_run(tmp_path, model):
    options = SMALL_SETTINGS | {"model": model, "dropout": 0.1, "hidden_share": 0.005, "batch_size": 32}
    uninterrupted = oneshot.train("demo", out=tmp_path / "uninterrupted", **options)
    directory = tmp_path / "interrupted"
    for interrupt_step in (1, 7):
        with pytest.raises(KeyboardInterrupt):
            oneshot.train(
                "demo", out=directory, resume=True, reporter=InterruptingReporter(interrupt_step), **options
            )
        assert not have_same_weights(oneshot.load(directory), uninterrupted)
    assert have_same_weights(oneshot.train("demo", out=directory, resume=True), uninterrupted)
    other_seed_run = oneshot.train("demo", out=tmp_path / "other-seed", seed=1, **options)
    assert not have_same_weights(other_seed_run, uninterrupted)


def test_resume_extends_budget(finished_run, tmp_path):
    directory = shutil.copytree(finished_run.path, tmp_path / "run")
    assert have_same_weights(
        oneshot.train("demo", out=directory, resume=True, **SMALL_SETTINGS), finished_run
    )
    oneshot.train("demo", out=directory, resume=True, steps=20)
    assert read_last_history_row(directory)["step"] == 20
    with pytest.raises(OneshotError, match="already taken 20 steps"):
        oneshot.train("demo", out=directory, resume=True, steps=5)
    assert oneshot.train("demo", out=directory, resume=True, steps=None).settings.steps == 20


def test_resume_rejects_other_settings_and_triples(finished_run, tmp_path):
    directory = shutil.copytree(finished_run.path, tmp_path / "run")
    with pytest.raises(OneshotError, match="layers = 2"):
        oneshot.train("demo", out=directory, resume=True, layers=3)
    other_dataset = write_dataset(tmp_path / "other", train=generate_random_triples(0, 30, 2, 300))
    with pytest.raises(OneshotError, match="other triples"):
        oneshot.train(other_dataset, out=directory, resume=True)


def test_resume_rejects_newer_format_without_checkpoint(tmp_path):
    version = manifest.FORMAT_VERSION + 1
    manifest_text = json.dumps({"format_version": version, "settings": {}})
    (tmp_path / "run.json").write_text(manifest_text)
    with pytest.raises(OneshotError, match=f"has format version {version}"):
        oneshot.train("demo", out=tmp_path, resume=True, steps=0)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.json": manifest_text}


def test_train_does_not_depend_on_test_split(tmp_path):
    triples = generate_random_triples(0, 50, 3, 900)
    test_splits = {"first": triples[700:800], "second": triples[800:] + np.array([0, 0, 20])}
    runs = []
    for name, test in test_splits.items():
        dataset = write_dataset(tmp_path / name, train=triples[:600], valid=triples[600:700], test=test)
        runs.append(oneshot.train(dataset, out=tmp_path / f"run-{name}", **SMALL_SETTINGS))
    assert have_same_weights(*runs)
    assert runs[0].calibration.weights == pytest.approx(runs[1].calibration.weights, abs=1e-3)


def test_time_budget_fits_schedule_to_clock(tmp_path, monkeypatch):
    progress_values = []

    class ProgressRecorder(oneshot.Reporter):
        def step(self, progress, step, loss, seconds_left):
            progress_values.append(progress)

    monkeypatch.setattr(time, "monotonic", lambda: float(len(progress_values)))  # One second for each step.
    options = SMALL_SETTINGS | {"steps": None, "minutes": 0.5}
    oneshot.train("demo", out=tmp_path, reporter=ProgressRecorder(), **options)
    assert 27 <= len(progress_values) <= 30
    assert progress_values[-1] == 1
    assert progress_values[14] == pytest.approx(0.5, abs=0.05)


def test_train_reports_reduced_thread_count(tmp_path, monkeypatch):
    messages = []

    class NoteRecorder(oneshot.Reporter):
        def note(self, message):
            messages.append(message)

    def plan_one_thread(*arguments):
        return replace(plan_memory(*arguments), num_threads=1)

    monkeypatch.setattr("oneshot.engine.train.plan_memory", plan_one_thread)
    with use_num_threads(2):
        oneshot.train("demo", out=tmp_path, device="cpu", reporter=NoteRecorder(), steps=0)
    assert "Using 1 of 2 threads to fit in the available memory." in messages


def test_train_never_overwrites_existing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [oneshot.train("demo", steps=0).path.name for _ in range(2)] == ["demo-gnn", "demo-gnn-2"]
    assert oneshot.train("demo", resume=True).path.name == "demo-gnn-2"
    with pytest.raises(OneshotError, match="already holds a run"):
        oneshot.train("demo", out="runs/demo-gnn", steps=0)
    Path("runs/run.json").write_text('{"unrelated": true}')
    with pytest.raises(OneshotError, match="not an empty directory"):
        oneshot.train("demo", out="runs", steps=0, resume=True)


def test_full_disk_keeps_last_checkpoint(finished_run, tmp_path, monkeypatch):
    directory = shutil.copytree(finished_run.path, tmp_path / "run")

    def write_truncated_file(tensors, path, metadata):
        Path(path).write_bytes(bytes(100))
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "save_file", write_truncated_file)
        with pytest.raises(OSError, match=r"No space.*run/last\.safetensors"):
            oneshot.train("demo", out=directory, resume=True, steps=30)
    assert have_same_weights(oneshot.load(directory), finished_run)
    assert not list(directory.glob(".*"))
    oneshot.train("demo", out=directory, resume=True)
    assert read_last_history_row(directory)["step"] == 30


def test_train_prints_nothing_and_keeps_global_state(tmp_path, capfd):
    rng_state = torch.get_rng_state()
    num_threads = torch.get_num_threads()
    oneshot.train("demo", out=tmp_path, dropout=0.1, **SMALL_SETTINGS)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == num_threads
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("model", ["gnn", "paper"])
def test_reference_operators_train_same_model_as_kernels(tmp_path, monkeypatch, model):
    """A device without kernels runs the reference operators."""
    options = SMALL_SETTINGS | {"model": model, "steps": 3}
    kernel_run = oneshot.train("demo", out=tmp_path / "kernels", **options)
    for module in (embedding_bag, gated_sum, gru, norm_residual):
        monkeypatch.setattr(module, "has_cpu_kernels", lambda _: False)
    reference_run = oneshot.train("demo", out=tmp_path / "reference", **options)
    query = {"head": "Ada Marwick", "relation": "citizen of"}
    np.testing.assert_allclose(
        kernel_run.predict(**query)["score"], reference_run.predict(**query)["score"], atol=0.01
    )
