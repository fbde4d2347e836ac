"""Helpers for tests that train, interrupt and compare runs."""

import signal

import torch
from safetensors.torch import load_file

from oneshot.progress import Reporter

# Each width compiles its own kernels, so tests share this one.
SMALL_SETTINGS = {"steps": 12, "max_nodes": 30, "layers": 2, "width": 32}


class InterruptingReporter(Reporter):
    """Raises SIGINT, as Ctrl-C does, when training reports step `interrupt_step`."""

    def __init__(self, interrupt_step):
        self.interrupt_step = interrupt_step

    def step(self, progress, step, loss, seconds_left):
        if step == self.interrupt_step:
            signal.raise_signal(signal.SIGINT)


def have_same_weights(run_a, run_b):
    """Returns whether two runs have identical best weights, last weights and optimizer state."""
    for file_name in ("best.safetensors", "last.safetensors"):
        tensors_a = load_file(run_a.path / file_name)
        tensors_b = load_file(run_b.path / file_name)
        if tensors_a.keys() != tensors_b.keys():
            return False
        if not all(torch.equal(tensors_a[key], tensors_b[key]) for key in tensors_a):
            return False
    return True
