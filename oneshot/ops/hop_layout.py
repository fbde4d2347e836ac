"""Sorting a batch of subgraphs by hop, so that each GNN layer works on a prefix of the nodes and edges.

The *root* of a subgraph is the seed that it was sampled around, which is the source entity of its query. Any
other node has no state until a message reaches it. Layer l, counted from 0, therefore reads only the nodes
within l hops of their root, and writes only those within l + 1 hops.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.counts import counting_argsort
from oneshot.ops.dispatch import has_triton
from oneshot.ops.gpu.hop_layout import sort_by_hop as sort_by_hop_on_gpu
from oneshot.ops.jit import cpu_kernel
from oneshot.ops.subgraph import SubgraphBatch
from oneshot.runtime.device import to_device


@dataclass(frozen=True)
class LayerEdges:
    """The edges of one layer, for a batch of B graphs.

    Segment `hop * B + graph` holds the edges of one graph whose source is at that hop. No node belongs to two
    graphs, so threads can process graphs independently. On the CPU, edges with the same source and relation
    are adjacent, since they carry the same message.

    Attributes:
        source: The source of each edge, as an index into the nodes of the layout, int32 [num_edges].
        target: The target of each edge, likewise.
        relation: The relation of each edge, counting inverses and the self-loop, int32 [num_edges].
        ptr: The offsets of the segments, on the CPU, shape [num_segments + 1].
        num_targets: The number of nodes that the layer writes.
        batch: The graph of each node of the layout, shape [num_nodes].
        by_target: On a GPU, where the edges are sorted by source: the source, target and relation of the
            edges sorted by target. It also includes some edges whose source has not been reached.
        weight: A factor for each message, shape [num_edges], with respect to which a score can be
            differentiated.
    """

    source: Tensor
    target: Tensor
    relation: Tensor
    ptr: Tensor
    num_targets: int
    batch: Tensor
    by_target: tuple[Tensor, Tensor, Tensor] | None = None
    weight: Tensor | None = None

    @property
    def edge_batch(self) -> Tensor:
        """The graph of each edge, shape [num_edges]."""
        return self.batch[self.source]


@dataclass(frozen=True)
class HopLayout:
    """The nodes that messages can reach, sorted by hop and then by graph. Node g is the root of graph g.

    Attributes:
        n_id: The global id of each node, shape [num_nodes].
        ppr: The PPR score of each node, shape [num_nodes].
        batch: The graph of each node, shape [num_nodes].
        layers: The edges of each layer, which are a prefix of those of the next layer.
    """

    n_id: Tensor
    ppr: Tensor
    batch: Tensor
    layers: list[LayerEdges]


def build_hop_layout_reference(
    subgraphs: SubgraphBatch, edge_type: Tensor, num_relations: int, num_layers: int
) -> tuple[list[tuple[int, ...]], list[list[tuple[int, ...]]]]:
    """Computes the content of `build_hop_layout` in plain Python, with global node ids.

    Returns:
        The (graph, node) pairs in the order of the layout, and for each layer its sorted
        (graph, source, relation, target) tuples.
    """
    nodes = []
    layers: list[list[tuple[int, ...]]] = [[] for _ in range(num_layers)]
    for graph, subgraph in enumerate(subgraphs):
        n_id = subgraph.n_id.tolist()
        heads, tails = subgraph.n_id[subgraph.edge_index].tolist()
        edges = list(zip(heads, edge_type.cpu().numpy()[subgraph.e_id].tolist(), tails, strict=True))
        edges += [(tail, relation + num_relations, head) for head, relation, tail in edges]
        edges += [(node, 2 * num_relations, node) for node in n_id]
        hops = {n_id[subgraph.root]: 0}
        for hop, layer in enumerate(layers):
            active_edges = [edge for edge in edges if edge[0] in hops]
            layer.extend((graph, *edge) for edge in active_edges)
            hops = {target: hop + 1 for _, _, target in active_edges} | hops
        nodes += [(hops[node], graph, node) for node in n_id if node in hops]
    nodes.sort(key=lambda node: node[:2])
    return [node[1:] for node in nodes], [sorted(layer) for layer in layers]


def build_hop_layout(
    subgraphs: SubgraphBatch, edge_type: Tensor, num_relations: int, num_layers: int
) -> HopLayout:
    """Merges subgraphs into one graph sorted by hop, and adds inverse edges and self-loops.

    Args:
        subgraphs: One subgraph for each query.
        edge_type: The relation of every edge of the full graph, int32 [E].
        num_relations: R, not counting inverses. The inverse of relation r is r + R, and the self-loop is 2R.
        num_layers: The number of GNN layers. Nodes more hops than this from their root are omitted.

    Returns:
        The layout, on the device of `edge_type`.
    """
    num_graphs = len(subgraphs)
    on_gpu = has_triton(edge_type.device)
    sort_by_hop = sort_by_hop_on_gpu if on_gpu else _sort_by_hop_on_cpu
    nodes, edges, node_ptr, edge_ptr = sort_by_hop(subgraphs, edge_type, num_relations, num_layers)
    num_reachable = node_ptr[(num_layers + 1) * num_graphs]
    n_id, ppr, batch = (tensor[:num_reachable] for tensor in nodes)
    source, target, relation = edges
    inverse_relation = _invert_edge_relations(relation, num_relations) if on_gpu else None

    ptr = torch.from_numpy(edge_ptr)
    layers = []
    for layer in range(num_layers):
        num_source_segments = (layer + 1) * num_graphs
        num_target_segments = (layer + 2) * num_graphs
        by_target = None
        if inverse_relation is not None:
            # Every edge has an inverse, so inverting the list sorted by source gives one sorted by target.
            num_incoming = edge_ptr[num_target_segments]
            by_target = target[:num_incoming], source[:num_incoming], inverse_relation[:num_incoming]
        num_edges = edge_ptr[num_source_segments]
        layers.append(
            LayerEdges(
                source=source[:num_edges],
                target=target[:num_edges],
                relation=relation[:num_edges],
                ptr=ptr[: num_source_segments + 1],
                num_targets=int(node_ptr[num_target_segments]),
                batch=batch,
                by_target=by_target,
            )
        )
    return HopLayout(n_id, ppr, batch, layers)


def _invert_edge_relations(relation: Tensor, num_relations: int) -> Tensor:
    """Returns the inverse of each relation id. The self-loop is its own inverse."""
    inverse_ids = np.append(np.roll(np.arange(2 * num_relations), num_relations), 2 * num_relations)
    return to_device(inverse_ids.astype(np.int32), relation.device).index_select(0, relation)


def _sort_by_hop_on_cpu(
    subgraphs: SubgraphBatch, edge_type: Tensor, num_relations: int, num_layers: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], np.ndarray, np.ndarray]:
    """Sorts the nodes and edges by segment, with a counting sort. Unreachable nodes get hop `num_layers + 1`.

    Returns:
        The nodes' (n_id, ppr, batch), the edges' (source, target, relation), and the node offsets and the
        edge offsets of the segments.
    """
    num_graphs = len(subgraphs)
    num_nodes = len(subgraphs.n_id)
    head, tail = subgraphs.edge_index.cpu().numpy()
    root = subgraphs.root.cpu().numpy()
    relation = edge_type.index_select(0, subgraphs.e_id).cpu().numpy()
    graph_node_ptr = np.ascontiguousarray(subgraphs.node_ptr)
    graph_edge_ptr = np.ascontiguousarray(subgraphs.edge_ptr)
    graphs = head, tail, graph_node_ptr, graph_edge_ptr

    hop = np.full(num_nodes, num_layers + 1, np.int32)
    degree = np.ones(num_nodes, np.uint32)  # Starts at one, for the self-loop.
    node_counts, edge_counts = np.zeros((2, num_layers + 2, num_graphs), np.int64)
    _count_segments(*graphs, root, hop, degree, node_counts, edge_counts)
    node_ptr = np.append(0, node_counts.cumsum())
    edge_ptr = np.append(0, edge_counts.cumsum())

    node_cursor = node_ptr[:-1].reshape(-1, num_graphs).copy()  # [num_layers + 2, num_graphs]
    edge_cursor = edge_ptr[:-1].reshape(-1, num_graphs).copy()
    new_index = np.empty(num_nodes, np.int32)
    sorted_edges = np.empty((3, edge_ptr[-1]), np.int32)
    _fill_segments(
        *graphs, relation, num_relations, hop, degree, node_cursor, edge_cursor, new_index, sorted_edges
    )

    order = np.empty(num_nodes, np.int64)
    order[new_index] = np.arange(num_nodes)
    permutation = to_device(order, edge_type.device)
    node_tensors = subgraphs.n_id, subgraphs.ppr, subgraphs.batch
    nodes = tuple(tensor.index_select(0, permutation) for tensor in node_tensors)
    edges = tuple(to_device(row, edge_type.device) for row in sorted_edges)
    return nodes, edges, node_ptr, edge_ptr


@cpu_kernel
def _count_segments(
    head: np.ndarray,
    tail: np.ndarray,
    node_ptr: np.ndarray,
    edge_ptr: np.ndarray,
    root: np.ndarray,
    batch_hop: np.ndarray,
    batch_degree: np.ndarray,
    node_counts: np.ndarray,
    edge_counts: np.ndarray,
) -> None:
    """Computes each node's hop and out-degree in place, and counts the nodes and edges by [hop, graph]."""
    num_layers = len(node_counts) - 2
    for graph in range(len(root)):
        hop = batch_hop[node_ptr[graph] : node_ptr[graph + 1]]
        degree = batch_degree[node_ptr[graph] : node_ptr[graph + 1]]
        edges = range(np.uint64(edge_ptr[graph]), np.uint64(edge_ptr[graph + 1]))

        # Bellman-Ford relaxation works on the edge list, whereas a breadth-first search would need a CSR.
        hop[root[graph]] = 0
        for _ in range(num_layers):
            changed = False
            for edge in edges:
                head_node = np.uint32(head[edge])
                tail_node = np.uint32(tail[edge])
                head_hop = hop[head_node]
                tail_hop = hop[tail_node]
                if abs(head_hop - tail_hop) > 1:
                    hop[head_node] = min(head_hop, tail_hop + 1)
                    hop[tail_node] = min(tail_hop, head_hop + 1)
                    changed = True
            if not changed:
                break

        for edge in edges:
            degree[np.uint32(head[edge])] += 1
            degree[np.uint32(tail[edge])] += 1
        for node in range(len(hop)):
            node_counts[hop[node], graph] += 1
            edge_counts[hop[node], graph] += degree[node]


@cpu_kernel
def _fill_segments(
    head: np.ndarray,
    tail: np.ndarray,
    node_ptr: np.ndarray,
    edge_ptr: np.ndarray,
    edge_type: np.ndarray,
    num_relations: int,
    hop: np.ndarray,
    degree: np.ndarray,
    node_cursor: np.ndarray,
    edge_cursor: np.ndarray,
    new_index: np.ndarray,
    out: np.ndarray,
) -> None:
    """Writes each node's `new_index`, and the source, target and relation of each edge to the rows of `out`.

    The cursors hold the next output position of each [hop, graph] segment. The edges of a node are
    contiguous: first its self-loop, and then the others by relation.
    """
    next_position = np.empty(len(hop), np.uint64)  # Of each node's next outgoing edge.
    for graph in range(len(node_ptr) - 1):
        for node in range(node_ptr[graph], node_ptr[graph + 1]):
            start = edge_cursor[hop[node], graph]
            new_index[node] = node_cursor[hop[node], graph]
            out[1, start] = new_index[node]
            out[2, start] = 2 * num_relations
            next_position[node] = start + 1
            node_cursor[hop[node], graph] += 1
            edge_cursor[hop[node], graph] += degree[node]
            for position in range(np.uint64(start), np.uint64(start + degree[node])):
                out[0, position] = new_index[node]

        order = counting_argsort(edge_type[edge_ptr[graph] : edge_ptr[graph + 1]], num_relations)
        for direction, (source, target) in enumerate(((head, tail), (tail, head))):
            for local_edge in order:
                edge = np.uint64(edge_ptr[graph] + local_edge)
                source_node = np.uint64(node_ptr[graph] + source[edge])
                target_node = np.uint64(node_ptr[graph] + target[edge])
                relation = edge_type[edge] + direction * num_relations
                position = next_position[source_node]
                out[1, position] = new_index[target_node]
                out[2, position] = relation
                next_position[source_node] = position + np.uint64(1)
