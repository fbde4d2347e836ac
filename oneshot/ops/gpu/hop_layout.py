"""The GPU implementation of the node and edge order of `oneshot.ops.hop_layout`.

This module must be importable without Triton, since `oneshot.ops.hop_layout` always imports it.
"""

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.subgraph import SubgraphBatch
from oneshot.runtime.device import to_device

SORT_KEY_BITS = 31  # The non-negative range of int32.


def sort_by_hop(
    subgraphs: SubgraphBatch, edge_type: Tensor, num_relations: int, num_layers: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], np.ndarray, np.ndarray]:
    """Sorts a batch's nodes by hop and then by subgraph, and its edges by source.

    Inverse edges and self-loops are added. The host synchronizes once, to read the segment offsets.

    Args:
        subgraphs: B subgraphs on the GPU.
        edge_type: The relation of each edge of the whole graph, int32.
        num_relations: The number of relations, without inverses.
        num_layers: Nodes farther than this from their root get the hop `num_layers + 1`.

    Returns:
        The nodes' `(n_id, ppr, batch)`, the edges' `(source, target, relation)`, and the offsets of each
        (hop, subgraph) segment among the nodes and among the edges, both [(num_layers + 2) * B + 1].
    """
    from oneshot.ops.gpu.bfs import expand_frontier

    device = edge_type.device
    batch_size = len(subgraphs)
    num_nodes = len(subgraphs.n_id)
    node_start, edge_stop = to_device(np.stack([subgraphs.node_ptr[:-1], subgraphs.edge_ptr[1:]]), device)
    # `repeat_interleave` would assign all edges of a subgraph to one warp.
    edge_batch = torch.bucketize(torch.arange(len(subgraphs.e_id), device=device), edge_stop, right=True)
    edge_index = (subgraphs.edge_index + node_start.int().index_select(0, edge_batch)).contiguous()

    hop = subgraphs.ppr.new_full((num_nodes,), num_layers + 1)
    hop.index_fill_(0, node_start + subgraphs.root, 0)
    for level in range(num_layers):
        expand_frontier(hop, edge_index, level)
    batch = subgraphs.batch
    node_segment, node_order = batch.add(hop.long(), alpha=batch_size).sort(stable=True)

    nodes = torch.arange(num_nodes, dtype=torch.int32, device=device)
    sorted_index = torch.empty_like(nodes).scatter_(0, node_order, nodes)
    head, tail = sorted_index.index_select(0, edge_index.view(-1)).view(2, -1)
    forward_relation = edge_type[subgraphs.e_id]
    self_loop_relation = torch.full_like(nodes, 2 * num_relations)
    source = torch.cat([nodes, head, tail])
    target = torch.cat([nodes, tail, head])
    relation = torch.cat([self_loop_relation, forward_relation, forward_relation + num_relations])

    # The low bits of the key group a source's edges by relation, which saves atomic additions.
    relation_bits = SORT_KEY_BITS - num_nodes.bit_length()
    keys, edge_order = (relation & (2**relation_bits - 1)).add_(source, alpha=2**relation_bits).sort()
    source = keys >> relation_bits
    target = target.gather(0, edge_order)
    relation = relation.gather(0, edge_order)

    num_segments = (num_layers + 2) * batch_size
    node_ptr = torch.searchsorted(node_segment, torch.arange(num_segments + 1, device=device))
    edge_ptr = torch.searchsorted(source, node_ptr.int())
    host_node_ptr, host_edge_ptr = torch.stack([node_ptr, edge_ptr]).cpu().numpy()
    node_fields = (subgraphs.n_id[node_order], subgraphs.ppr[node_order], batch[node_order])
    return node_fields, (source, target, relation), host_node_ptr, host_edge_ptr
