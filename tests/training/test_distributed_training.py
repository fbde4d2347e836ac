"""Compares two gloo processes on the loopback interface with a single process."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import oneshot
from oneshot.errors import OneshotWarning
from oneshot.runtime.threads import use_num_threads
from tests.support import distributed_jobs
from tests.support.distributed_jobs import BASE_SETTINGS, INJECTED_ERROR, SETTINGS_BY_JOB
from tests.support.runs import InterruptingReporter

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface"),
    pytest.mark.default_sample_sizes,
]


@dataclass(frozen=True)
class JobOutput:
    directory: Path
    results_by_rank: list[dict]
    stderr: str


def run_torchrun(directory, *arguments, expected_status=0):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch_arguments = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    process = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *map(str, [*launch_arguments, *arguments])],
        cwd=directory,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == expected_status, process.stderr
    return process


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    with use_num_threads(1), pytest.raises(KeyboardInterrupt):
        oneshot.train(
            "demo",
            out=directory / "started-in-one-process",
            reporter=InterruptingReporter(3),
            **BASE_SETTINGS,
        )
    process = run_torchrun(directory, distributed_jobs.__file__, expected_status=1)
    result_paths = [directory / f"rank-{rank}.json" for rank in (0, 1)]
    assert all(path.is_file() for path in result_paths), process.stderr
    return JobOutput(directory, [json.loads(path.read_text()) for path in result_paths], process.stderr)


def read_history(run_path):
    return pd.read_csv(run_path / "history.csv").drop(columns="seconds")


def assert_same_run(actual_path, expected_path):
    """Compares the histories and checkpoints. Adam's first moments are a running sum of the gradients."""
    actual_tensors = load_file(actual_path / "last.safetensors")
    expected_tensors = load_file(expected_path / "last.safetensors")
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=1e-5, rtol=1e-4)
    pd.testing.assert_frame_equal(read_history(actual_path), read_history(expected_path), atol=1e-4)


@pytest.mark.parametrize("job_name", SETTINGS_BY_JOB)
def test_two_processes_match_gradients_and_metrics_of_one(jobs, tmp_path, job_name):
    with use_num_threads(2):
        single_process_run = oneshot.train("demo", out=tmp_path, **BASE_SETTINGS | SETTINGS_BY_JOB[job_name])
    assert_same_run(single_process_run.path, jobs.directory / job_name)
    expected_metrics = oneshot.load(jobs.directory / job_name).evaluate(limit=25).to_dict()
    for results in jobs.results_by_rank:
        assert results[job_name] == pytest.approx(expected_metrics, abs=1e-9)


def test_run_resumes_with_different_world_size(jobs):
    assert_same_run(jobs.directory / "started-in-one-process", jobs.directory / "gnn")
    assert [results["sigint"] for results in jobs.results_by_rank] == [["KeyboardInterrupt"]] * 2
    with use_num_threads(1):
        oneshot.train("demo", out=jobs.directory / "interrupted", resume=True)
    assert_same_run(jobs.directory / "interrupted", jobs.directory / "gnn")


def test_sigterm_in_one_rank_saves_and_stops_all_ranks(jobs):
    assert [results["sigterm"] for results in jobs.results_by_rank] == [["Terminated", 143]] * 2
    with pytest.warns(OneshotWarning, match="unfinished: its last checkpoint is at step 3"):
        oneshot.load(jobs.directory / "terminated")
    assert not list((jobs.directory / "terminated").glob(".*"))


def test_full_disk_is_raised_on_all_ranks(jobs):
    assert [results["full_disk"] for results in jobs.results_by_rank] == ["full-disk/last.safetensors"] * 2


def test_time_budget_stops_all_ranks_with_same_weights(jobs):
    rank_zero, rank_one = jobs.results_by_rank
    assert rank_zero["time_budget"] == rank_one["time_budget"]
    assert [path.name for path in (jobs.directory / "runs").iterdir()] == ["demo-gnn"]


def test_only_rank_zero_reports(jobs):
    rank_zero, rank_one = jobs.results_by_rank
    assert rank_zero["num_notes"] > 0
    assert rank_one["num_notes"] == 0


def test_rank_zero_error_is_raised_on_all_ranks(jobs):
    rank_zero, rank_one = jobs.results_by_rank
    assert "already holds a run" in rank_zero["existing_run_error"]
    assert rank_one["existing_run_error"] == rank_zero["existing_run_error"]


def test_error_in_one_rank_ends_job(jobs):
    assert f"ArithmeticError: {INJECTED_ERROR}" in jobs.stderr


def test_commands_print_once_under_torchrun(tmp_path):
    train = run_torchrun(
        tmp_path, "-m", "oneshot", "train", "--dataset", "demo", "--steps", 2, "--out", "run"
    )
    assert train.stdout.splitlines()[0] == "run"
    assert train.stdout.count("1. Ada") == 1
    assert train.stderr.count("on 2 processes") == 1
    evaluate = run_torchrun(tmp_path, "-m", "oneshot", "evaluate", "run", "--limit", 9, "--json")
    expected_metrics = oneshot.load(tmp_path / "run").evaluate(limit=9).to_dict()
    assert json.loads(evaluate.stdout) == pytest.approx(expected_metrics)
