"""Subgraph containers, and extraction of the subgraph that a set of nodes induces."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.jit import cpu_kernel
from oneshot.ops.prefetch import PREFETCH_DISTANCE, prefetch_element
from oneshot.runtime.device import to_device

# The top nodes of a seed have up to about this many times the graph's mean number of edges for each node.
_SUBGRAPH_DENSITY_FACTOR = 4


@dataclass(frozen=True)
class Subgraph:
    """The subgraph of one seed, in NumPy arrays.

    Attributes:
        n_id: The global id of each node, shape [num_nodes].
        ppr: The PPR score of each node, shape [num_nodes].
        root: The index of the seed in `n_id`.
        edge_index: The edges, as indices into `n_id`, shape [2, num_edges].
        e_id: The global id of each edge, shape [num_edges].
    """

    n_id: np.ndarray
    ppr: np.ndarray
    root: int
    edge_index: np.ndarray
    e_id: np.ndarray


@dataclass(frozen=True)
class SubgraphBatch:
    """The concatenated fields of B subgraphs, on one device. Iterating yields each `Subgraph` on the CPU.

    Unlike in a PyG `Batch`, `root` and `edge_index` stay local to their subgraph, so slices are views.

    Attributes:
        node_ptr: The offsets of the subgraphs in `n_id` and `ppr`, shape [B + 1].
        edge_ptr: The offsets of the subgraphs in `edge_index` and `e_id`, shape [B + 1].
    """

    n_id: Tensor
    ppr: Tensor
    root: Tensor
    edge_index: Tensor
    e_id: Tensor
    node_ptr: np.ndarray
    edge_ptr: np.ndarray

    @staticmethod
    def from_list(subgraphs: Sequence[Subgraph]) -> "SubgraphBatch":
        """Builds a batch on the CPU from one or more subgraphs."""
        return SubgraphBatch(
            n_id=torch.from_numpy(np.hstack([subgraph.n_id for subgraph in subgraphs])),
            ppr=torch.from_numpy(np.hstack([subgraph.ppr for subgraph in subgraphs])),
            root=torch.from_numpy(np.array([subgraph.root for subgraph in subgraphs])),
            edge_index=torch.from_numpy(np.hstack([subgraph.edge_index for subgraph in subgraphs])),
            e_id=torch.from_numpy(np.hstack([subgraph.e_id for subgraph in subgraphs])),
            node_ptr=np.cumsum([0, *(len(subgraph.n_id) for subgraph in subgraphs)]),
            edge_ptr=np.cumsum([0, *(len(subgraph.e_id) for subgraph in subgraphs)]),
        )

    @staticmethod
    def concatenate(batches: Sequence["SubgraphBatch"]) -> "SubgraphBatch":
        """Concatenates one or more batches that are on the same device."""
        if len(batches) == 1:
            return batches[0]
        fields = zip(*(batch._tensors for batch in batches), strict=True)
        n_id, ppr, root, edge_index, e_id = (torch.cat(tensors, dim=-1) for tensors in fields)
        node_ptr = np.hstack([0, *(np.diff(batch.node_ptr) for batch in batches)]).cumsum()
        edge_ptr = np.hstack([0, *(np.diff(batch.edge_ptr) for batch in batches)]).cumsum()
        return SubgraphBatch(n_id, ppr, root, edge_index, e_id, node_ptr, edge_ptr)

    def to(self, device: torch.device) -> "SubgraphBatch":
        """Returns the batch with its tensors on `device`."""
        n_id, ppr, root, edge_index, e_id = (tensor.to(device) for tensor in self._tensors)
        return SubgraphBatch(n_id, ppr, root, edge_index, e_id, self.node_ptr, self.edge_ptr)

    @cached_property
    def batch(self) -> Tensor:
        """The subgraph of each node, shape [num_nodes]."""
        sizes = to_device(np.diff(self.node_ptr), self.n_id.device)
        return torch.repeat_interleave(sizes, output_size=len(self.n_id))

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, index: slice) -> "SubgraphBatch":
        start, stop, _ = index.indices(len(self))
        node_ptr = self.node_ptr[start : stop + 1]
        edge_ptr = self.edge_ptr[start : stop + 1]
        nodes = slice(node_ptr[0], node_ptr[-1])
        edges = slice(edge_ptr[0], edge_ptr[-1])
        return SubgraphBatch(
            n_id=self.n_id[nodes],
            ppr=self.ppr[nodes],
            root=self.root[index],
            edge_index=self.edge_index[:, edges],
            e_id=self.e_id[edges],
            node_ptr=node_ptr - node_ptr[0],
            edge_ptr=edge_ptr - edge_ptr[0],
        )

    def __iter__(self) -> Iterator[Subgraph]:
        n_id, ppr, roots, edge_index, e_id = (tensor.cpu().numpy() for tensor in self._tensors)
        node_slices = itertools.starmap(slice, itertools.pairwise(self.node_ptr))
        edge_slices = itertools.starmap(slice, itertools.pairwise(self.edge_ptr))
        for root, nodes, edges in zip(roots.tolist(), node_slices, edge_slices, strict=True):
            yield Subgraph(n_id[nodes], ppr[nodes], root, edge_index[:, edges], e_id[edges])

    @property
    def _tensors(self) -> tuple[Tensor, ...]:
        return self.n_id, self.ppr, self.root, self.edge_index, self.e_id


def estimate_edge_count(k: int, num_nodes: int, num_edges: int) -> float:
    """Estimates an upper bound on the number of edges among the top `k` nodes of a seed.

    Args:
        k: The number of nodes in the subgraph.
        num_nodes: The number of nodes in the full graph.
        num_edges: The number of edges in the full graph.
    """
    return min(_SUBGRAPH_DENSITY_FACTOR * k / num_nodes, 1) * num_edges


def extract_subgraph_reference(
    edge_index: np.ndarray, seed: int, n_id: np.ndarray, ppr: np.ndarray, max_edges: int
) -> Subgraph:
    """Computes one result of `SubgraphExtractor.extract_subgraphs` in plain NumPy, with `e_id` sorted."""
    e_id = np.flatnonzero(np.isin(edge_index, n_id).all(axis=0))
    local_edge_index = (edge_index[:, e_id, None] == n_id).argmax(axis=2)
    edge_score = ppr[local_edge_index].prod(axis=0, dtype=np.float64)
    selected = np.sort(np.argsort(-edge_score, kind="stable")[:max_edges])
    return Subgraph(n_id, ppr, n_id.tolist().index(seed), local_edge_index[:, selected], e_id[selected])


class SubgraphExtractor:
    """Extracts induced subgraphs, using an adjacency list that stores each edge once.

    An edge is stored under its endpoint of lower degree. Hubs are in most subgraphs, and this leaves their
    lists almost empty.

    Args:
        edge_index: The edges of the full graph, shape [2, E].
        num_nodes: The number of nodes N.

    Attributes:
        indptr: The CSR offsets of each node's list, shape [N + 1].
        neighbors: The other endpoint of each stored edge, uint32 [E].
        edge_codes: `2 * e_id` of each stored edge, plus one if it is stored under its tail, uint32 [E].
    """

    def __init__(self, edge_index: np.ndarray, num_nodes: int) -> None:
        head, tail = edge_index
        degree = np.bincount(edge_index.ravel(), minlength=num_nodes)
        self.indptr, self.neighbors, self.edge_codes = _build_adjacency_lists(head, tail, degree)

    def extract_subgraphs(
        self, seeds: np.ndarray, top_nodes: list[tuple[np.ndarray, np.ndarray]], max_edges: np.ndarray
    ) -> list[Subgraph]:
        """Extracts the subgraph that the top nodes of each seed induce.

        Args:
            seeds: Global node ids, shape [B].
            top_nodes: For each seed, the global ids of its nodes, which include the seed, and their scores.
            max_edges: The edge limit of each subgraph, shape [B]. The edges with the largest product of their
                endpoints' scores are kept, and ties go to the lower edge id.
        """
        local_index = np.full(len(self.indptr) - 1, -1, np.int32)
        subgraphs = []
        for seed, (n_id, ppr), edge_limit in zip(seeds, top_nodes, max_edges, strict=True):
            edge_index, e_id = _find_induced_edges(
                self.indptr, self.neighbors, self.edge_codes, n_id, local_index
            )
            if len(e_id) > edge_limit:
                edge_score = ppr[edge_index].prod(axis=0, dtype=np.float64)
                selected = _select_top_edges(edge_score, e_id, edge_limit)
                edge_index = edge_index.take(selected, axis=1)
                e_id = e_id[selected]
            root = int(np.argmax(n_id == seed))
            subgraphs.append(Subgraph(n_id, ppr, root, edge_index, e_id))
        return subgraphs


def _select_top_edges(edge_score: np.ndarray, e_id: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of the first `count` edges by descending score, and then by ascending id."""
    threshold = np.partition(edge_score, -count)[-count]
    candidates = np.flatnonzero(edge_score >= threshold)
    order = np.lexsort((e_id[candidates], -edge_score[candidates]))
    return candidates[order[:count]]


@cpu_kernel
def _build_adjacency_lists(head: np.ndarray, tail: np.ndarray, degree: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns `indptr`, `neighbors` and `edge_codes` of `SubgraphExtractor`."""
    # Counts are shifted by two, so that `indptr[node + 1]` is the write cursor and ends as the next offset.
    indptr = np.zeros(len(degree) + 2, np.int64)
    for edge in range(len(head)):
        node = tail[edge] if degree[tail[edge]] < degree[head[edge]] else head[edge]
        indptr[node + 2] += 1
    for i in range(len(degree)):
        indptr[i + 2] += indptr[i + 1]

    neighbors = np.empty(len(head), np.uint32)
    edge_codes = np.empty(len(head), np.uint32)
    for edge in range(len(head)):
        is_reversed = degree[tail[edge]] < degree[head[edge]]
        node, neighbor = (tail[edge], head[edge]) if is_reversed else (head[edge], tail[edge])
        neighbors[indptr[node + 1]] = neighbor
        edge_codes[indptr[node + 1]] = 2 * edge + is_reversed
        indptr[node + 1] += 1
    return indptr[:-1], neighbors, edge_codes


@cpu_kernel
def _find_induced_edges(
    indptr: np.ndarray,
    neighbors: np.ndarray,
    edge_codes: np.ndarray,
    n_id: np.ndarray,
    local_index: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the local `edge_index` and the `e_id` of the edges among `n_id`.

    `local_index` [N] is a buffer that is -1 everywhere, both before and after the call.
    """
    num_entries = 0
    for node in range(len(n_id)):
        local_index[n_id[node]] = node
        num_entries += indptr[n_id[node] + 1] - indptr[n_id[node]]

    edge_node = np.empty(num_entries + 1, np.uint32)
    edge_entry = np.empty(num_entries + 1, np.uint32)
    num_edges = 0
    for node in range(len(n_id)):
        prefetch_element(neighbors, indptr[n_id[min(node + PREFETCH_DISTANCE, len(n_id) - 1)]])
        for entry in range(indptr[n_id[node]], indptr[n_id[node] + 1]):
            # Branch-free append: the entry is overwritten unless the neighbor is in the subgraph.
            edge_node[num_edges] = node
            edge_entry[num_edges] = entry
            num_edges += local_index[neighbors[entry]] >= 0

    edge_index = np.empty((2, num_edges), np.int32)
    e_id = np.empty(num_edges, np.int64)
    for edge in range(num_edges):
        edge_code = edge_codes[edge_entry[edge]]
        local_neighbor = local_index[neighbors[edge_entry[edge]]]
        is_reversed = edge_code & 1  # Used as a row index, which restores the direction without a branch.
        e_id[edge] = edge_code >> 1
        edge_index[is_reversed, edge] = edge_node[edge]
        edge_index[1 - is_reversed, edge] = local_neighbor

    for node in range(len(n_id)):
        local_index[n_id[node]] = -1
    return edge_index, e_id
