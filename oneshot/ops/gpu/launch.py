"""The launcher and the device functions that the Triton kernels share.

A kernel works on tiles of shape [LANES, columns], in which each lane holds one row of a table.

A kernel over edges assigns `EDGES_PER_LANE` consecutive edges to each lane. The lane accumulates them while
they have the same output row, and then adds the sum to that row atomically. All lanes therefore do the same
amount of work, whatever the degree distribution. The result is correct for edges in any order, and sorted
edges need the fewest atomic additions.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

EDGES_PER_LANE = tl.constexpr(16)
TILE_SIZE = 256  # Floats in one warp's tile. With more, the backward pass of `gated_sum` spills registers.
COLUMN_BLOCK_SIZE = 32  # Columns of a tile, in kernels that split tables of any width into column blocks.
# These bound the memory of `allocate_replicas`, and the time to sum its result.
MAX_REPLICAS = 256
MAX_REPLICATED_FLOATS = 2**20


def launch_kernel(
    kernel: Any,
    num_lanes: int,
    tile_columns: int,
    *arguments: Any,
    num_column_blocks: int = 1,
    **constants: float,
) -> None:
    """Launches a kernel on the device of its first argument. Does nothing if `num_lanes` is zero.

    Args:
        kernel: A Triton function with a constant parameter `LANES`, which receives the lanes per tile.
        num_lanes: The number of lanes. It is rounded up to whole tiles, so the kernel must mask the padding.
        tile_columns: The number of columns of a tile, a power of two.
        *arguments: The kernel's positional arguments, of which the first is a tensor.
        num_column_blocks: The size of the grid's second axis.
        **constants: The kernel's other compile-time constants.
    """
    if num_lanes == 0:
        return
    lanes_per_tile = max(TILE_SIZE // tile_columns, 1)
    num_warps = max(tile_columns // TILE_SIZE, 1)
    grid = (triton.cdiv(num_lanes, lanes_per_tile), num_column_blocks)
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants, LANES=lanes_per_tile, num_warps=num_warps)


def count_edge_lanes(num_edges: int) -> int:
    """Returns the number of lanes that cover `num_edges` edges."""
    return triton.cdiv(num_edges, EDGES_PER_LANE.value)


def allocate_replicas(table: Tensor) -> Tensor:
    """Allocates zeroed gradient accumulators of shape [num_replicas, *table.shape].

    Different lanes add to different replicas, which reduces the contention of atomic additions on a small
    table. The caller sums over the first axis.
    """
    num_replicas = min(max(MAX_REPLICATED_FLOATS // table.numel(), 1), MAX_REPLICAS)
    return table.new_zeros(num_replicas, *table.shape)


def try_launch(device: torch.device) -> None:
    """Launches a trivial kernel, which raises any error that prevents Triton from running on `device`."""
    launch_kernel(_probe_kernel, 1, TILE_SIZE, torch.empty(1, device=device))


@triton.jit
def _probe_kernel(out: tl.tensor, LANES: tl.constexpr) -> None:
    tl.store(out, 0.0)


@triton.jit
def get_lane_ids(LANES: tl.constexpr) -> tl.tensor:
    """Returns the global indices of this program's lanes, [LANES]."""
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)


@triton.jit
def get_row_pointers(
    table: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.tensor
) -> Any:
    """Addresses one row of a table for each lane.

    Args:
        table: A pointer to a contiguous table.
        row: The row of each lane, [LANES].
        mask: Whether each lane is active, [LANES].
        column: The columns of the tile, which may exceed `width`, [columns].
        width: The number of columns of `table`.

    Returns:
        The pointers and the mask of those that may be accessed, both [LANES, columns].
    """
    pointers = (table + row.to(tl.int64) * width)[:, None] + column[None, :]
    return pointers, mask[:, None] & (column < width)[None, :]


@triton.jit
def load_rows(table: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.tensor) -> Any:
    """Loads the tile that `get_row_pointers` addresses, with zeros in masked lanes and beyond `width`."""
    pointers, tile_mask = get_row_pointers(table, row, mask, column, width)
    return tl.load(pointers, tile_mask, 0.0)


@triton.jit
def store_rows(
    table: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    """Stores `tile` in the rows that `get_row_pointers` addresses."""
    pointers, tile_mask = get_row_pointers(table, row, mask, column, width)
    tl.store(pointers, tile, tile_mask)


@triton.jit
def flush_rows(
    table: tl.tensor, row: tl.tensor, mask: tl.tensor, column: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    """Atomically adds the lanes of `tile` in `mask` to their rows. Returns `tile` with those lanes zeroed."""
    pointers, tile_mask = get_row_pointers(table, row, mask, column, width)
    tl.atomic_add(pointers, tile, tile_mask, sem="relaxed")
    return tl.where(mask[:, None], 0.0, tile)


@triton.jit
def load_segment_ids(ids: tl.tensor, edge: tl.tensor, num_edges: tl.tensor) -> Any:
    """Loads `ids[edge]` for each lane, and detects where the lane must flush its accumulator.

    Returns:
        The ids, and whether each edge ends a segment: the next edge has another id or belongs to another
        lane. Both have shape [LANES].
    """
    current_id = tl.load(ids + edge, edge < num_edges, 0)
    has_next = (edge + 1 < num_edges) & ((edge + 1) % EDGES_PER_LANE != 0)
    next_id = tl.load(ids + edge + 1, has_next, -1)
    return current_id, (current_id != next_id) & (edge < num_edges)


@triton.jit
def apply_relu(x: tl.tensor) -> tl.tensor:
    """Computes ReLU. Unlike `tl.maximum`, it propagates NaN, which the check of the scores must see."""
    return tl.where(x < 0, 0.0, x)
