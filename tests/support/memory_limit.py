"""Runs a command in a real process under RLIMIT_AS or RLIMIT_DATA."""

import multiprocessing
import os
import resource
import sys

import psutil
import torch

import oneshot.cli
from oneshot.training import Trainer
from tests.support.job_process import PRELOADED_MODULES, TIMEOUT_SECONDS

HEADROOM_BYTES = 10**9  # The limit exceeds what the process has mapped at its start by this much.
USAGE_FIELDS = {"RLIMIT_AS": "vms", "RLIMIT_DATA": "data"}


def run_under_memory_limit(limit_name, arguments, output_path):
    """Runs `oneshot ARGUMENTS`, in which training allocates more than the limit, and returns the exit status.

    Standard output and standard error are written to `output_path`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=_run_command, args=(limit_name, list(map(str, arguments)), output_path))
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    return process.exitcode


def _run_command(limit_name, arguments, output_path):
    with output_path.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    limit_id = getattr(resource, limit_name)
    used_bytes = getattr(psutil.Process().memory_info(), USAGE_FIELDS[limit_name])
    resource.setrlimit(limit_id, (used_bytes + HEADROOM_BYTES, resource.getrlimit(limit_id)[1]))
    Trainer.fit = lambda *_: torch.empty(2 * HEADROOM_BYTES, dtype=torch.uint8)
    sys.argv = ["oneshot", *arguments]
    oneshot.cli.main()
