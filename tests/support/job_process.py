"""Runs a command in a real process that a test can pause at a training step, signal and continue."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import oneshot.cli
from oneshot.training import Trainer

TIMEOUT_SECONDS = 300
# Each process is forked from a server that has imported these, which saves several seconds each time.
PRELOADED_MODULES = [
    __name__,
    "oneshot.engine.submit",
    "oneshot.engine.tune",
    "oneshot.report.plots",
    "oneshot.report.table_writer",
    "torch._dynamo",
]


class JobProcess:
    """A context manager for the process of `oneshot ARGUMENTS`, in the working directory `directory`.

    Args:
        directory: The working directory.
        arguments: The command line, without the program's name.
        pause_step: The process waits during this training step, counted from 1, until `wait_for_exit`.
        ignore_sighup: Whether the process starts with SIGHUP ignored, as under nohup.
        max_file_bytes: The limit on the size of a written file, which makes writes fail as on a full disk.
    """

    def __init__(self, directory, *arguments, pause_step=None, ignore_sighup=False, max_file_bytes=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        self._connection, child_connection = context.Pipe()
        self._pause_step = pause_step
        arguments = [str(argument) for argument in arguments]
        self._process = context.Process(
            target=_run_command,
            args=(child_connection, directory, arguments, pause_step, ignore_sighup, max_file_bytes),
        )
        self._process.start()
        child_connection.close()
        self._stderr_path = _get_stderr_path(directory, self._process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_until_paused(self):
        assert self._connection.poll(TIMEOUT_SECONDS), self.stderr
        try:
            self._connection.recv()
        except EOFError:
            raise AssertionError(f"The process ended before step {self._pause_step}: {self.stderr}") from None

    def send_signal(self, signal_number):
        os.kill(self._process.pid, signal_number)

    def wait_for_exit(self):
        """Lets a paused process continue, and returns its exit status."""
        self._connection.close()
        self._process.join(TIMEOUT_SECONDS)
        return self._process.exitcode


def _get_stderr_path(directory, process_id):
    return Path(directory, f"stderr-{process_id}.txt")


def _run_command(connection, directory, arguments, pause_step, ignore_sighup, max_file_bytes):
    import resource  # Only on POSIX systems.

    os.chdir(directory)
    with _get_stderr_path(directory, os.getpid()).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if ignore_sighup else signal.SIG_DFL)
    update_weights = Trainer._update_weights

    def pause_and_update_weights(self, loss):
        if self.state.step + 1 == pause_step and not connection.closed:
            connection.send("paused")
            connection.poll(TIMEOUT_SECONDS)
            connection.close()
        if max_file_bytes is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
        update_weights(self, loss)

    Trainer._update_weights = pause_and_update_weights
    sys.argv = ["oneshot", *arguments]
    oneshot.cli.main()
