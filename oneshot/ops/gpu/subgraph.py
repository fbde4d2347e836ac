"""Extraction of induced subgraphs on a GPU, for all seeds of a chunk at once."""

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.indexing import expand_ranges
from oneshot.ops.subgraph import SubgraphBatch, SubgraphExtractor
from oneshot.runtime.device import to_device


class GPUSubgraphExtractor:
    """The GPU counterpart of `SubgraphExtractor`.

    Args:
        extractor: Supplies the adjacency lists. An edge's code is twice its id, plus one if the edge is
            listed under its tail.
        device: The device that the lists are copied to.
    """

    def __init__(self, extractor: SubgraphExtractor, device: torch.device) -> None:
        self.indptr = to_device(extractor.indptr, device)
        self.neighbors = to_device(extractor.neighbors.view(np.int32), device)
        self.edge_codes = to_device(extractor.edge_codes.view(np.int32), device)

    def extract_subgraphs(
        self, seeds: np.ndarray, n_id: Tensor, ppr: Tensor, max_edges: np.ndarray
    ) -> SubgraphBatch:
        """Extracts the subgraph that each seed's nodes induce.

        Args:
            seeds: Global node ids, shape [B].
            n_id: The global ids of each seed's nodes, padded on the right with -1, shape [B, K].
            ppr: Their scores, shape [B, K].
            max_edges: A subgraph with more edges keeps those whose endpoints have the largest product of
                scores. Shape [B].
        """
        device = n_id.device
        root = (n_id == to_device(seeds, device)[:, None]).int().argmax(dim=1)
        batch, local_id = (n_id >= 0).nonzero().T.contiguous()
        flat_n_id = n_id[batch, local_id]
        flat_ppr = ppr[batch, local_id]
        endpoints, edge_codes = self._find_induced_edges(flat_n_id, batch, len(seeds))

        boundaries = torch.arange(len(seeds) + 1, device=device)
        edge_batch = batch[endpoints[0]]
        offsets = [torch.searchsorted(batch, boundaries), torch.searchsorted(edge_batch, boundaries)]
        node_ptr, edge_ptr = torch.stack(offsets).cpu().numpy()
        edge_counts = np.diff(edge_ptr)
        if (edge_counts > max_edges).any():
            edge_stop = to_device(edge_ptr[:-1] + max_edges, device)
            edge_ptr = np.append(0, np.minimum(edge_counts, max_edges).cumsum())
            edge_scores = torch.mul(*flat_ppr.double()[endpoints])
            selected = _select_top_edges(edge_batch, edge_scores, edge_codes, edge_stop)
            endpoints = endpoints[:, selected]
            edge_codes = edge_codes[selected]
        is_listed_under_head = edge_codes & 1 == 0
        edge_index = local_id.int()[endpoints.where(is_listed_under_head, endpoints.flip(0))]
        e_id = (edge_codes >> 1).long()
        return SubgraphBatch(flat_n_id, flat_ppr, root, edge_index, e_id, node_ptr, edge_ptr)

    def _find_induced_edges(self, n_id: Tensor, batch: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """Finds the edges between nodes of the same subgraph.

        Args:
            n_id: The global ids of all subgraphs' nodes, shape [n].
            batch: The subgraph of each node, sorted, shape [n].
            batch_size: The number of subgraphs.

        Returns:
            The endpoints as indices into `n_id`, shape [2, E], and the edge codes, shape [E]. The edges are
            sorted by the first endpoint, which is the one that lists the edge.
        """
        device = n_id.device
        stride = len(self.indptr)
        # Maps (subgraph, global id) to an index into `n_id`, or to -1.
        node_lookup = torch.full((batch_size * stride,), -1, dtype=torch.int32, device=device)
        lookup_offset = batch * stride
        node_lookup.scatter_(
            0, lookup_offset + n_id, torch.arange(len(n_id), dtype=torch.int32, device=device)
        )
        node, entry = expand_ranges(self.indptr[n_id], self.indptr[n_id + 1])
        neighbor = node_lookup.gather(0, lookup_offset.gather(0, node).add_(self.neighbors.gather(0, entry)))
        del node_lookup  # Releases the largest tensor before the results are allocated.
        induced = (neighbor >= 0).nonzero()[:, 0]
        return torch.stack([node[induced], neighbor[induced]]), self.edge_codes[entry[induced]]


def _select_top_edges(
    edge_batch: Tensor, edge_scores: Tensor, edge_codes: Tensor, edge_stop: Tensor
) -> Tensor:
    """Returns the indices of the edges that are kept, in increasing order.

    The edges are sorted by subgraph, decreasing score and id. Those of subgraph b whose index in that order
    is below `edge_stop[b]` are kept. `edge_batch` must be sorted.
    """
    order = edge_codes.argsort()
    for key in (-edge_scores, edge_batch.int()):
        order = order[key[order].argsort(stable=True)]
    is_kept = torch.arange(len(order), device=order.device) < edge_stop[edge_batch]
    return torch.empty_like(is_kept).scatter_(0, order, is_kept).nonzero()[:, 0]
