import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneshot.runtime.chunking import (
    ChunkRunner,
    DeviceOutOfMemoryError,
    split_array,
    split_by_size,
    split_evenly,
)
from oneshot.runtime.device import CPU
from oneshot.runtime.distributed import DistributedContext

# `ChunkRunner` never allocates on its device, so any device other than the CPU selects the sequential path.
ACCELERATOR = torch.device("meta")


def list_indices(chunk):
    return list(range(chunk.start, chunk.stop))


@pytest.mark.parametrize("split_range", [split_evenly, split_by_size])
@given(count=st.integers(0, 200), max_size=st.integers(1, 20))
def test_split_covers_range_within_size_limit(split_range, count, max_size):
    chunks = [list_indices(chunk) for chunk in split_range(count, max_size)]
    assert [index for chunk in chunks for index in chunk] == list(range(count))
    assert all(0 < len(chunk) <= max_size for chunk in chunks)


def test_split_array_balances_chunk_sizes():
    assert [len(chunk) for chunk in split_array(np.arange(10), max_size=4)] == [4, 3, 3]


@pytest.mark.parametrize("device", [CPU, ACCELERATOR])
def test_map_chunks_covers_local_slice_within_max_size(device):
    distributed = DistributedContext(rank=1, world_size=2)
    chunks = ChunkRunner(device, chunk_size=8).map_chunks(list_indices, 20, distributed, max_size=3)
    assert [index for chunk in chunks for index in chunk] == list(range(10, 20))
    assert max(map(len, chunks)) == 3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory")])
def test_map_chunks_halves_chunk_size_after_out_of_memory(error):
    def list_two_indices(chunk):
        if chunk.stop - chunk.start > 2:
            raise error
        return list_indices(chunk)

    runner = ChunkRunner(ACCELERATOR, chunk_size=8)
    assert runner.map_chunks(list_two_indices, 5) == [[0, 1], [2, 3], [4]]
    assert runner.chunk_size == 2


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        (torch.OutOfMemoryError("CUDA"), DeviceOutOfMemoryError, "does not hold a single query"),
        (RuntimeError("shape mismatch"), RuntimeError, "shape mismatch"),
    ],
)
def test_map_chunks_raises_unrecoverable_error(error, expected_type, expected_message):
    def raise_error(chunk):
        raise error

    with pytest.raises(expected_type, match=expected_message):
        ChunkRunner(ACCELERATOR, chunk_size=4).map_chunks(raise_error, 5)
