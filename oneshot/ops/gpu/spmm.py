"""Sparse-dense matrix products, for PPR on a GPU."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.dispatch import has_gpu_kernels
from oneshot.ops.gpu.launch import (
    COLUMN_BLOCK_SIZE,
    EDGES_PER_LANE,
    count_edge_lanes,
    flush_rows,
    get_lane_ids,
    launch_kernel,
    load_rows,
    load_segment_ids,
)


class COOIndices(NamedTuple):
    """The nonzero entries of a binary matrix, sorted by row.

    Attributes:
        row: The row of each entry, int32 [num_entries].
        column: The column of each entry, int32 [num_entries].
    """

    row: Tensor
    column: Tensor


def spmm_reference(out: Tensor, indices: COOIndices, x: Tensor, scale: Tensor | None) -> Tensor:
    """Defines the result of `spmm` in plain PyTorch."""
    values = x[indices.column]  # [num_entries, channels]
    if scale is not None:
        values = values * scale[indices.row, None]
    return out.index_add_(0, indices.row, values)


def spmm(out: Tensor, indices: COOIndices, x: Tensor, scale: Tensor | None = None) -> Tensor:
    """Adds `scale[row] * x[column]` to `out[row]` for each entry of a binary matrix.

    Args:
        out: The contiguous accumulator, shape [num_rows, channels]. It is updated in place.
        indices: The entries of the matrix.
        x: Shape [num_columns, channels].
        scale: A factor for each row, shape [num_rows], or None for 1.

    Returns:
        `out`.
    """
    if not has_gpu_kernels(x):
        return spmm_reference(out, indices, x, scale)
    num_entries = len(indices.row)
    channels = x.shape[1]
    launch_kernel(
        _spmm_kernel,
        count_edge_lanes(num_entries),
        COLUMN_BLOCK_SIZE,
        *(out, indices.row, indices.column, x.contiguous(), scale, num_entries, channels),
        num_column_blocks=triton.cdiv(channels, COLUMN_BLOCK_SIZE),
        BLOCK=COLUMN_BLOCK_SIZE,
    )
    return out


@triton.jit(do_not_specialize=["num_entries"])
def _spmm_kernel(
    out: tl.tensor, rows: tl.tensor, columns: tl.tensor, x: tl.tensor, scale: tl.tensor,
    num_entries: tl.tensor, channels: tl.tensor,
    BLOCK: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_entry = get_lane_ids(LANES) * EDGES_PER_LANE
    accumulator = tl.zeros([LANES, BLOCK], tl.float32)
    for i in range(EDGES_PER_LANE):
        entry = first_entry + i
        mask = entry < num_entries
        row, is_row_end = load_segment_ids(rows, entry, num_entries)
        column = tl.load(columns + entry, mask, 0)
        values = load_rows(x, column, mask, channel, channels)
        if scale is not None:
            values *= tl.load(scale + row, mask, 0.0)[:, None]
        accumulator = flush_rows(out, row, is_row_end, channel, channels, accumulator + values)
