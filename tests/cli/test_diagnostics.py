"""How the command line reports warnings and failures."""

import errno
import os
import signal
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch

import oneshot
from oneshot.cli.app import COMMANDS
from oneshot.cli.progress import TerminalReporter
from oneshot.cli.streams import print_result
from tests.support.results import build_answer_table

requires_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def run_as_command(run_cli, monkeypatch):
    """A function that runs a function without arguments in place of a command."""

    def run_function(function, name="predict"):
        monkeypatch.setitem(COMMANDS, name, function)
        return run_cli(name)

    return run_function


def open_closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    return os.fdopen(write_descriptor, "w")


def test_each_warning_is_printed_once_as_plain_line(run_as_command):
    def warn_repeatedly():
        for message in ("first", "second \x1b[2J", "first"):
            warnings.warn(message, oneshot.OneshotWarning, stacklevel=1)

    assert run_as_command(warn_repeatedly) == (0, "", "Warning: first\nWarning: second \\x1b[2J\n")


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_out_of_memory_prints_advice_for_command(run_as_command, allocate):
    results = [run_as_command(lambda: allocate(2**58), name) for name in ("train", "predict")]
    for result in results:
        assert result.exit_status == 1
        assert len(result.stderr.splitlines()) == 1
        assert "out of memory" in result.stderr
    assert results[0].stderr != results[1].stderr


def test_unexpected_error_keeps_its_traceback(run_as_command):
    with pytest.raises(ZeroDivisionError):
        run_as_command(lambda: 1 / 0)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "expected_status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_signal_prints_one_line_and_removes_temporary_file(run_as_command, tmp_path, name, expected_status):
    def iter_parts():
        yield build_answer_table([("a", "r", "b")])
        signal.raise_signal(signal.Signals[name])

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # `nohup` would ignore it.
    try:
        result = run_as_command(lambda: oneshot.save_table(iter_parts(), "answers.parquet"))
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert result == (expected_status, "", f"Stopped by {name}.\n")
    assert list(tmp_path.iterdir()) == []


# Closing each stream below flushes it, as the interpreter does at exit, and must not raise.


def test_closed_stdout_pipe_exits_silently(run_cli):
    with open_closed_pipe() as pipe, redirect_stdout(pipe):
        assert run_cli("datasets") == (141, "", "")


@requires_full_device
def test_full_stdout_prints_one_line(run_cli):
    with Path("/dev/full").open("w") as device, redirect_stdout(device):
        assert run_cli("datasets") == (1, "", f"Error: {os.strerror(errno.ENOSPC)}: standard output\n")


def test_closed_stderr_pipe_does_not_stop_job(run_as_command):
    def report_and_print():
        with TerminalReporter() as reporter:
            reporter.note("Step 1")
        print_result("finished")

    with open_closed_pipe() as pipe, redirect_stderr(pipe):
        assert run_as_command(report_and_print) == (0, "finished\n", "")


def test_closed_stderr_keeps_messages_out_of_stdout(run_cli, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert run_cli("evaluate", "nowhere") == (1, "", "")


def test_only_first_torchrun_process_reports_warning_and_failure(run_as_command, monkeypatch, tmp_path):
    def warn_and_fail():
        warnings.warn("odd input", oneshot.OneshotWarning, stacklevel=1)
        raise oneshot.OneshotError("bad input")

    def lose_peer():
        raise RuntimeError("Connection closed by peer")

    results = []
    for local_rank, function in [(1, warn_and_fail), (0, warn_and_fail), (2, lose_peer)]:
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(local_rank) / "error.json"))
        results.append(run_as_command(function))
    assert results == [(1, "", "Warning: odd input\nError: bad input\n"), (1, "", ""), (1, "", "")]
