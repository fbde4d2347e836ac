"""The Triton implementation of `oneshot.ops.embedding_bag`.

Each lane reduces one whole bag. A bag has at most one entry per relation, so no lane is much slower than the
others.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.gpu.launch import (
    COLUMN_BLOCK_SIZE,
    allocate_replicas,
    flush_rows,
    get_lane_ids,
    launch_kernel,
    load_rows,
    store_rows,
)


class EmbeddingBagFunction(torch.autograd.Function):
    """Multiplies selected rows of a CSR matrix by a dense table, with a gradient for the table."""

    @staticmethod
    def forward(ctx: Any, bags: tuple[Tensor, ...], table: Tensor) -> Tensor:
        """Computes `matrix[row_ids] @ table`.

        Args:
            ctx: The autograd context.
            bags: The matrix's `indptr`, `indices` and `data`, followed by `row_ids` [num_bags].
            table: Contiguous embeddings, shape [num_embeddings, channels].

        Returns:
            Shape [num_bags, channels].
        """
        row_ids = bags[-1]
        out = table.new_empty(len(row_ids), table.shape[1])
        _launch_embedding_bag(bags, table[None], out, transposed=False)
        ctx.bags = bags
        ctx.table_shape = table.shape
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[None, Tensor]:
        """Computes the table's gradient, `matrix[row_ids].T @ grad_out`."""
        grad_table = allocate_replicas(grad_out.new_empty(ctx.table_shape))
        _launch_embedding_bag(ctx.bags, grad_table, grad_out.contiguous(), transposed=True)
        return None, grad_table.sum(dim=0)


def _launch_embedding_bag(bags: tuple[Tensor, ...], tables: Tensor, out: Tensor, transposed: bool) -> None:
    """Launches the kernel on `tables` [num_replicas, num_embeddings, channels] and `out` [bags, channels]."""
    num_bags, channels = out.shape
    launch_kernel(
        _embedding_bag_kernel,
        num_bags,
        COLUMN_BLOCK_SIZE,
        *(*bags, tables, out, num_bags, *tables.shape),
        num_column_blocks=triton.cdiv(channels, COLUMN_BLOCK_SIZE),
        BLOCK=COLUMN_BLOCK_SIZE,
        TRANSPOSED=transposed,
    )


@triton.jit(do_not_specialize=["num_bags", "num_replicas", "num_embeddings"])
def _embedding_bag_kernel(
    indptr: tl.tensor, indices: tl.tensor, data: tl.tensor, row_ids: tl.tensor,
    table: tl.tensor, out: tl.tensor,
    num_bags: tl.tensor, num_replicas: tl.tensor, num_embeddings: tl.tensor, channels: tl.tensor,
    BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """Reads `table` and writes `out`. If `TRANSPOSED`, reads `out` and adds to the replicas of `table`."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bag = get_lane_ids(LANES)
    bag_mask = bag < num_bags
    row = tl.load(row_ids + bag, bag_mask, 0)
    start = tl.load(indptr + row, bag_mask, 0)
    bag_size = (tl.load(indptr + row + 1, bag_mask, 0) - start).to(tl.int32)
    tile = tl.zeros([LANES, BLOCK], tl.float32)
    if TRANSPOSED:
        tile = load_rows(out, bag, bag_mask, column, channels)
    max_bag_size = tl.max(bag_size)
    i = 0
    while i < max_bag_size:  # Triton's interpreter does not support `range` with a loaded bound.
        entry_mask = i < bag_size
        index = tl.load(indices + start + i, entry_mask, 0)
        weight = tl.load(data + start + i, entry_mask, 0.0)[:, None]
        if TRANSPOSED:
            replica_row = bag % num_replicas * num_embeddings + index
            flush_rows(table, replica_row, entry_mask, column, channels, tile * weight)
        else:
            tile += load_rows(table, index, entry_mask, column, channels) * weight
        i += 1
    if not TRANSPOSED:
        store_rows(out, bag, bag_mask, column, channels, tile)
