"""Signals, concurrent jobs and failed writes, in real processes."""

import json
import os
import re
import signal

import pytest

import oneshot
from oneshot import OneshotError
from oneshot.engine.run_directory import RunDirectory
from oneshot.errors import OneshotWarning
from tests.support.graphs import generate_random_triples, write_dataset, write_small_wikikg2
from tests.support.job_process import JobProcess

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

SETTINGS = {"steps": 40, "layers": 2, "width": 32}  # The first validation is at step 5.
FLAGS = [argument for name, value in SETTINGS.items() for argument in ("--set", f"{name}={value}")]
TRAIN_ARGUMENTS = ["train", "--dataset", "data", *FLAGS]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_dataset(tmp_path / "data", train=generate_random_triples(0, 20, 2, 150))
    monkeypatch.chdir(tmp_path)


def list_hidden_files(directory):
    return [path.name for path in directory.rglob(".*")]


def read_step(run_path):
    return RunDirectory(run_path).load_checkpoint().training_state["step"]


@pytest.mark.parametrize(
    ("signal_names", "expected_status"),
    [(["SIGTERM", "SIGTERM"], 143), (["SIGHUP"], 129), (["SIGINT"], 130)],
)
def test_signal_saves_step_and_sets_exit_status(tmp_path, signal_names, expected_status):
    with JobProcess(tmp_path, *TRAIN_ARGUMENTS, "--out", "run", pause_step=3) as job:
        job.wait_until_paused()
        for name in signal_names:
            job.send_signal(getattr(signal, name))
        assert job.wait_for_exit() == expected_status
    assert "Saved at step 3." in job.stderr
    assert "Traceback" not in job.stderr
    assert list_hidden_files(tmp_path / "run") == []
    with pytest.warns(OneshotWarning, match="unfinished: .* at step 3, .* weights of step 3"):
        oneshot.load("run")


def test_second_job_is_locked_out_and_ignored_sighup_does_not_stop_first(tmp_path):
    with JobProcess(tmp_path, *TRAIN_ARGUMENTS, pause_step=1, ignore_sighup=True) as job:
        job.wait_until_paused()
        for arguments in (
            {"out": "runs/data-gnn"},
            {"out": "runs/data-gnn", "resume": True},
            {"resume": True},
        ):
            with pytest.raises(OneshotError, match="data-gnn is locked by another job"):
                oneshot.train("data", **arguments, **SETTINGS)
        assert oneshot.train("data", steps=0).path.name == "data-gnn-2"
        job.send_signal(signal.SIGHUP)
        assert job.wait_for_exit() == 0
    assert json.loads((tmp_path / "runs/data-gnn/run.json").read_text())["finished"]
    assert read_step(tmp_path / "runs/data-gnn") == 40


def test_killed_run_is_refused_and_leaves_no_stale_lock(tmp_path):
    with JobProcess(tmp_path, *TRAIN_ARGUMENTS, "--out", "run", pause_step=3) as job:
        job.wait_until_paused()
        job.send_signal(signal.SIGKILL)
        assert job.wait_for_exit() == -signal.SIGKILL
    with pytest.raises(OneshotError, match=r"no trained weights.*--resume"):
        oneshot.load("run")
    for name in (".last.safetensors.0123abcd-1-4567cdef.part", ".tmpAb12Cd"):
        (tmp_path / "run" / name).write_bytes(b"partial")
    oneshot.train("data", out="run", resume=True, steps=2)
    assert list_hidden_files(tmp_path / "run") == []
    assert oneshot.load("run").evaluate().queries > 0


def test_failed_write_names_file_and_keeps_checkpoint(tmp_path):
    oneshot.train("data", out="run", **SETTINGS | {"steps": 2})
    expected_weights = (tmp_path / "run/best.safetensors").read_bytes()
    with JobProcess(tmp_path, *TRAIN_ARGUMENTS, "--out", "run", "--resume", max_file_bytes=4096) as job:
        assert job.wait_for_exit() == 1
    assert re.fullmatch(r"Error: File too large: run/\w+\.safetensors.*", job.stderr.splitlines()[-1])
    assert "Traceback" not in job.stderr
    assert list_hidden_files(tmp_path / "run") == []
    assert (tmp_path / "run/best.safetensors").read_bytes() == expected_weights
    assert read_step(tmp_path / "run") == 2


def test_search_is_locked_and_resumes_after_sigterm(tmp_path):
    arguments = {"out": "search", "resume": True, "minutes": 1e-6, "steps": 2, "width": 32}
    flags = ["--out", "search", "--set", "steps=2", "--set", "width=32"]
    # The signal arrives in the last step of a trial, which must not let the search continue.
    with JobProcess(tmp_path, "tune", "--dataset", "data", *flags, pause_step=2) as job:
        job.wait_until_paused()
        with pytest.raises(OneshotError, match="search is locked by another job"):
            oneshot.tune("data", **arguments)
        job.send_signal(signal.SIGTERM)
        assert job.wait_for_exit() == 143
    # What a process leaves if it is killed while it appends to the journal.
    with (tmp_path / "search/trials.jsonl").open("a") as journal:
        journal.write('{"op_code":')
    (tmp_path / "search/trials.jsonl.lock").symlink_to("trials.jsonl")
    oneshot.tune("data", **arguments)
    assert oneshot.tune("data", **arguments).trials == 2
    assert sorted(path.name for path in (tmp_path / "search").iterdir()) == [
        "config.yaml",
        "trial-1",
        "trials.jsonl",
    ]


def test_submission_saves_seed_after_sigterm(tmp_path):
    write_small_wikikg2(tmp_path)
    flags = ["--dataset", "ogbl-wikikg2", "--data-dir", ".", "--out", "submission", *FLAGS]
    with JobProcess(tmp_path, "submit", *flags, pause_step=2) as job:
        job.wait_until_paused()
        job.send_signal(signal.SIGTERM)
        assert job.wait_for_exit() == 143
    assert "Saved at step 2. Run the same command again" in job.stderr
    assert read_step(tmp_path / "submission/seed-0") == 2
    assert list_hidden_files(tmp_path / "submission") == []
    assert not (tmp_path / "submission/seed-1").exists()
