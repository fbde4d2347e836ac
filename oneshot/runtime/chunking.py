"""Splitting work into chunks, and running them in parallel on the CPU or sequentially on a GPU."""

import itertools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from oneshot.errors import OneshotError
from oneshot.runtime.device import CPU
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext
from oneshot.runtime.threads import parallel_map

Result = TypeVar("Result")


class DeviceOutOfMemoryError(OneshotError):
    """A single query does not fit the memory of the device."""


def split_evenly(count: int, max_size: int | None = None) -> list[slice]:
    """Splits `range(count)` into non-empty slices whose sizes differ by at most one.

    There is one slice for each of PyTorch's threads, or more if a slice would exceed `max_size`.
    """
    num_chunks = min(count, torch.get_num_threads())
    if max_size is not None:
        num_chunks = max(num_chunks, math.ceil(count / max_size))
    bounds = [count * index // max(num_chunks, 1) for index in range(num_chunks + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def split_by_size(count: int, size: int) -> list[slice]:
    """Splits `range(count)` into slices of `size` elements. The last one may be shorter."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def split_array(array: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Splits a non-empty array into the minimum number of nearly equal chunks of at most `max_size` rows."""
    return np.array_split(array, math.ceil(len(array) / max_size))


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports that a device has run out of memory."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    # The MPS backend has no exception class for it.
    return isinstance(error, RuntimeError) and "out of memory" in str(error)


class ChunkRunner:
    """Maps a function over chunks of queries: in the thread pool on the CPU, and sequentially on a GPU.

    Args:
        device: The device on which the function computes.
        chunk_size: The maximum number of queries in a chunk.

    Attributes:
        chunk_size: The current maximum. It is halved whenever a chunk runs out of GPU memory.
    """

    def __init__(self, device: torch.device, chunk_size: int) -> None:
        self.device = device
        self.chunk_size = chunk_size

    def map_chunks(
        self,
        function: Callable[[slice], Result],
        count: int,
        distributed: DistributedContext = SINGLE_PROCESS,
        max_size: int | None = None,
    ) -> list[Result]:
        """Calls `function` on consecutive chunks of this rank's part of `range(count)`.

        Args:
            function: Receives the slice of one chunk. A chunk that runs out of GPU memory is retried with a
                smaller size, so `function` must have no side effects before its last use of the device.
            count: The number of queries, over all ranks.
            distributed: Selects the queries of this rank.
            max_size: An additional limit on the chunk size, for this call only.

        Returns:
            The result of each chunk, in order.

        Raises:
            DeviceOutOfMemoryError: If the device runs out of memory with `chunk_size` at 1.
        """
        local_slice = distributed.get_local_slice(count)
        if self.device != CPU:
            return self._map_sequentially(function, local_slice, max_size)
        offset = local_slice.start
        chunks = split_evenly(local_slice.stop - offset, self._limit_chunk_size(max_size))
        return parallel_map(function, [slice(offset + chunk.start, offset + chunk.stop) for chunk in chunks])

    def _map_sequentially(
        self, function: Callable[[slice], Result], local_slice: slice, max_size: int | None
    ) -> list[Result]:
        """Runs one chunk at a time, and halves `chunk_size` after an out-of-memory error."""
        results = []
        start = local_slice.start
        while start < local_slice.stop:
            stop = min(start + self._limit_chunk_size(max_size), local_slice.stop)
            try:
                results.append(function(slice(start, stop)))
                start = stop
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.chunk_size == 1:
                    raise DeviceOutOfMemoryError(
                        f"The memory of {self.device} does not hold a single query. Try --device cpu; add "
                        "--resume to continue a training run there."
                    ) from error
                self.chunk_size //= 2
        return results

    def _limit_chunk_size(self, max_size: int | None) -> int:
        return self.chunk_size if max_size is None else min(self.chunk_size, max_size)
