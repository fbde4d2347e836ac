"""A weighted embedding bag: selected rows of a constant sparse matrix, times a learned table."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.ops.dispatch import has_cpu_kernels, has_gpu_kernels
from oneshot.ops.indexing import expand_ranges
from oneshot.ops.jit import cpu_kernel
from oneshot.ops.prefetch import PREFETCH_DISTANCE, prefetch_element
from oneshot.ops.simd import add_to_row, full_like_row, load_row, store_row, view_rows
from oneshot.runtime.device import to_device


class CSRMatrix(NamedTuple):
    """The arrays of a CSR matrix, as tensors on one device."""

    indptr: Tensor
    indices: Tensor
    data: Tensor

    @staticmethod
    def from_scipy(matrix: sp.csr_array, device: torch.device) -> "CSRMatrix":
        """Moves `matrix` to `device`, with float32 values."""
        return CSRMatrix(
            indptr=to_device(matrix.indptr, device),
            indices=to_device(matrix.indices, device),
            data=to_device(matrix.data.astype(np.float32, copy=False), device),
        )


def embedding_bag_reference(matrix: CSRMatrix, row_ids: Tensor, table: Tensor) -> Tensor:
    """Computes `embedding_bag` in plain PyTorch, on any device."""
    bag_index, entries = expand_ranges(matrix.indptr[row_ids], matrix.indptr[row_ids + 1])
    terms = matrix.data[entries, None] * table.index_select(0, matrix.indices[entries])
    return table.new_zeros(len(row_ids), table.shape[1]).index_add(0, bag_index, terms)


def embedding_bag(matrix: CSRMatrix, row_ids: Tensor, table: Tensor) -> Tensor:
    """Computes `matrix[row_ids] @ table`. Differentiable once, with respect to `table`.

    Args:
        matrix: The weights of each bag, shape [num_rows, num_embeddings].
        row_ids: The rows of `matrix` to use, shape [num_bags]. Repeats are allowed.
        table: The embeddings, shape [num_embeddings, channels].

    Returns:
        The weighted sums, shape [num_bags, channels].
    """
    if has_gpu_kernels(table):
        from oneshot.ops.gpu.embedding_bag import EmbeddingBagFunction

        return EmbeddingBagFunction.apply((*matrix, row_ids.contiguous()), table.contiguous())
    if not has_cpu_kernels(table):
        return embedding_bag_reference(matrix, row_ids, table)
    bag_arrays = [tensor.numpy() for tensor in (*matrix, row_ids)]
    return _EmbeddingBagFunction.apply(bag_arrays, table.contiguous())


class _EmbeddingBagFunction(torch.autograd.Function):
    """Runs `embedding_bag` on the CPU. `bag_arrays` holds indptr, indices, data and row_ids."""

    @staticmethod
    def forward(ctx: Any, bag_arrays: list[np.ndarray], table: Tensor) -> Tensor:
        row_ids = bag_arrays[-1]
        out = table.new_empty(len(row_ids), table.shape[1])
        _multiply_bags(*bag_arrays, view_rows(table), view_rows(out), False)
        ctx.bag_arrays = bag_arrays
        ctx.table_shape = table.shape
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[None, Tensor]:
        grad_table = grad_out.new_zeros(ctx.table_shape)
        _multiply_bags(*ctx.bag_arrays, view_rows(grad_table), view_rows(grad_out.contiguous()), True)
        return None, grad_table


@cpu_kernel
def _multiply_bags(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    row_ids: np.ndarray,
    table: np.ndarray,
    out: np.ndarray,
    transposed: bool,
) -> None:
    """Computes `out = matrix[row_ids] @ table` or, if `transposed`, `table += matrix[row_ids].T @ out`."""
    for bag in range(len(row_ids)):
        prefetch_element(indptr, row_ids[min(bag + 2 * PREFETCH_DISTANCE, len(row_ids) - 1)])
        upcoming_entry = indptr[row_ids[min(bag + PREFETCH_DISTANCE, len(row_ids) - 1)]]
        prefetch_element(indices, upcoming_entry)
        prefetch_element(data, upcoming_entry)
        entries = range(np.uint64(indptr[row_ids[bag]]), np.uint64(indptr[row_ids[bag] + 1]))
        if transposed:
            for entry in entries:
                add_to_row(table, np.uint32(indices[entry]), load_row(out, bag) * data[entry])
        else:
            bag_sum = full_like_row(out, 0)
            for entry in entries:
                bag_sum += load_row(table, np.uint32(indices[entry])) * data[entry]
            store_row(out, bag, bag_sum)
