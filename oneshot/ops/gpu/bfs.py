"""One level of a breadth-first search on a GPU."""

import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.dispatch import has_gpu_kernels
from oneshot.ops.gpu.launch import get_lane_ids, launch_kernel


def expand_frontier_reference(hop: Tensor, edge_index: Tensor, level: int) -> Tensor:
    """Defines the result of `expand_frontier` in plain PyTorch."""
    endpoint_hop = hop[edge_index]  # [2, num_edges]
    new_hop = endpoint_hop.masked_fill(endpoint_hop.flip(0) == level, level + 1)
    return hop.scatter_reduce_(0, edge_index.flatten().long(), new_hop.flatten(), "amin")


def expand_frontier(hop: Tensor, edge_index: Tensor, level: int) -> Tensor:
    """Lowers to `level + 1` the distance of each neighbor of a node at distance `level`.

    Args:
        hop: The distance of each node from its root, shape [num_nodes]. It is updated in place.
        edge_index: Contiguous undirected edges, shape [2, num_edges].
        level: The distance of the frontier.

    Returns:
        `hop`.
    """
    if not has_gpu_kernels(hop):
        return expand_frontier_reference(hop, edge_index, level)
    num_edges = edge_index.shape[1]
    launch_kernel(_expand_frontier_kernel, num_edges, 1, hop, edge_index, num_edges, level)
    return hop


@triton.jit(do_not_specialize=["num_edges", "level"])
def _expand_frontier_kernel(
    hop: tl.tensor, edge_index: tl.tensor, num_edges: tl.tensor, level: tl.tensor, LANES: tl.constexpr
) -> None:
    edge = get_lane_ids(LANES)
    # Padding lanes read the self-loop (0, 0), which never leaves the frontier.
    head = tl.load(edge_index + edge, edge < num_edges, 0)
    tail = tl.load(edge_index + num_edges + edge, edge < num_edges, 0)
    head_hop = tl.load(hop + head)
    tail_hop = tl.load(hop + tail)
    leaves_frontier = (tl.minimum(head_hop, tail_hop) == level) & (tl.maximum(head_hop, tail_hop) > level + 1)
    # All lanes that write to a node write the same value, so the store need not be atomic.
    tl.store(hop + tl.where(head_hop == level, tail, head), level + 1, leaves_frontier)
