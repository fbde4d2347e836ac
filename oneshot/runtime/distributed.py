"""Collective operations between the processes of a torchrun job."""

import atexit
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from oneshot.runtime.signals import Terminated

Result = TypeVar("Result")

# Other ranks block in a Gloo collective while rank 0 runs a long stage, such as pretraining. Gloo detects a
# process that dies immediately, whatever the timeout.
CPU_COLLECTIVE_TIMEOUT = timedelta(days=1)
# NCCL detects a dead process on another machine only by this timeout. Its collectives wait for one step.
GPU_COLLECTIVE_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in a job. With one process, every collective is a no-op.

    All processes must call `barrier`, `all_reduce_sum`, `all_reduce_max`, `broadcast_tensors` and
    `run_on_main_process` in the same order.

    Attributes:
        rank: The index of this process.
        world_size: The number of processes.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that writes files and reports progress."""
        return self.rank == 0

    @property
    def cpu_group(self) -> Any:
        """The process group for CPU tensors and Python objects. Other tensors use the default group."""
        return _get_cpu_group(dist.group.WORLD)

    def get_local_slice(self, count: int) -> slice:
        """Returns the part of `range(count)` that belongs to this rank."""
        start = count * self.rank // self.world_size
        stop = count * (self.rank + 1) // self.world_size
        return slice(start, stop)

    def barrier(self) -> None:
        """Blocks until every rank has made this call."""
        self.all_reduce_max(0)  # Any collective synchronizes the ranks, and this one never uses a GPU.

    def all_reduce_sum(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the sum of each tensor over all ranks, using a single collective."""
        if self.world_size == 1:
            return tensors
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(buffer, group=self._get_group(buffer))
        flat_sums = buffer.split([tensor.numel() for tensor in tensors])
        return [flat_sum.view(tensor.shape) for flat_sum, tensor in zip(flat_sums, tensors, strict=True)]

    def all_reduce_max(self, *values: float) -> list[float]:
        """Returns the maximum of each value over all ranks, so that ranks agree on clock-based decisions."""
        if self.world_size == 1:
            return list(values)
        buffer = torch.from_numpy(np.array(values, np.float64))
        dist.all_reduce(buffer, dist.ReduceOp.MAX, self.cpu_group)
        return buffer.tolist()

    def broadcast_tensors(self, tensors: list[Tensor]) -> None:
        """Overwrites `tensors` in place with those of rank 0."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0, self._get_group(tensor))

    def run_on_main_process(self, function: Callable[[], Result]) -> Result:
        """Calls `function` on rank 0 only. Every rank waits, and returns its result or raises its error."""
        if self.world_size == 1:
            return function()
        result: Any = None
        error: BaseException | None = None
        if self.is_main_process:
            try:
                result = function()
            except (Exception, KeyboardInterrupt, Terminated) as raised_error:
                error = raised_error
        message = [result, error]
        dist.broadcast_object_list(message, 0, self.cpu_group)
        if not self.is_main_process:  # Rank 0 keeps the original objects, and so the traceback.
            result, error = message
        if error is not None:
            raise error
        return result

    def _get_group(self, tensor: Tensor) -> Any:
        return self.cpu_group if tensor.device.type == "cpu" else None


SINGLE_PROCESS = DistributedContext()


def get_torchrun_rank() -> int | None:
    """Returns the rank of this process if torchrun started several processes, and None otherwise."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return int(os.environ["RANK"])
    return None


def init_distributed(device: torch.device) -> DistributedContext:
    """Initializes the process groups of a torchrun job. They last until the program exits.

    Args:
        device: The device of this process. It selects the backend: NCCL for CUDA, and Gloo otherwise.

    Returns:
        The context of this process, or `SINGLE_PROCESS` if torchrun did not start several.
    """
    if get_torchrun_rank() is None:
        return SINGLE_PROCESS
    is_cuda = device.type == "cuda"
    if is_cuda:
        torch.cuda.set_device(device)
    # A second initialization would reuse the keys in torchrun's store, and could hang.
    if not dist.is_initialized():
        timeout = GPU_COLLECTIVE_TIMEOUT if is_cuda else CPU_COLLECTIVE_TIMEOUT
        dist.init_process_group("nccl" if is_cuda else "gloo", timeout=timeout)
        # Destroying an NCCL group waits for the other ranks, so it would hang after an error in this one.
        group_to_destroy = _get_cpu_group(dist.group.WORLD) if is_cuda else None
        atexit.register(destroy_distributed, group_to_destroy)
    _get_cpu_group(dist.group.WORLD)  # Creating a group is a collective, so all ranks do it here.
    return DistributedContext(dist.get_rank(), dist.get_world_size())


def destroy_distributed(group: Any = None) -> None:
    """Destroys `group`, or all groups if it is None, which is safe only after every rank has succeeded."""
    if dist.is_initialized():
        dist.destroy_process_group(group)


@functools.cache
def _get_cpu_group(world_group: Any) -> Any:
    """Returns the Gloo group that accompanies `world_group`, creating it on the first call."""
    # A group that is still referenced at interpreter shutdown keeps its threads, which abort the process.
    atexit.register(_get_cpu_group.cache_clear)
    return dist.new_group(backend="gloo", timeout=CPU_COLLECTIVE_TIMEOUT)
