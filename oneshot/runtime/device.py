"""Device selection, host-to-device transfer, the GPU memory budget and matmul precision."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from oneshot.errors import OneshotError
from oneshot.runtime.distributed import get_torchrun_rank

CPU = torch.device("cpu")
# The sampler and the model may each use this fraction of the free memory. The graph's tensors get the rest.
MEMORY_BUDGET_RATIO = 0.3


def resolve_device(name: str | torch.device) -> torch.device:
    """Returns the device that `name` refers to, with its index.

    Args:
        name: A PyTorch device, or "auto" for CUDA if it is available and the CPU otherwise. Under torchrun,
            "cuda" is the GPU of the local rank.

    Raises:
        OneshotError: If no tensor can be created on the device.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name) == "cuda" and get_torchrun_rank() is not None:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OneshotError(f"The device {str(name)!r} is not available here. Try --device cpu.") from error
    return probe.device


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Converts `array` to a tensor: a view on the CPU, and a non-blocking copy on a CUDA device."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


@functools.cache
def get_memory_budget(device: torch.device) -> float:
    """Returns the bytes that the sampler or the model may allocate on a CUDA device.

    The budget is a fraction of the memory that was free at the first call for `device`.
    """
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return MEMORY_BUDGET_RATIO * (free_bytes + cached_bytes)


@contextmanager
def allow_tf32() -> Iterator[None]:
    """Makes CUDA matmuls multiply in TF32 and accumulate in float32. The CPU is unaffected."""
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision
