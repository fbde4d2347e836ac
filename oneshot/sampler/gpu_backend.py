"""The GPU backend of `PPRSampler`, which processes as many seeds at a time as its memory budget allows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.gpu.ppr_chebyshev import ChebyshevSolver, unpack_keys
from oneshot.ops.gpu.ppr_push import ParallelPushSolver
from oneshot.ops.gpu.subgraph import GPUSubgraphExtractor
from oneshot.ops.local_boost import LocalBoost
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.ppr_push import LocalPushSolver
from oneshot.ops.subgraph import SubgraphBatch, SubgraphExtractor, estimate_edge_count
from oneshot.runtime.chunking import split_by_size
from oneshot.runtime.device import get_memory_budget

MAX_CHUNK_SIZE = 1024  # With this many seeds, the work outweighs the launch overhead on any graph.
BYTES_PER_EDGE = 80  # The temporaries of `GPUSubgraphExtractor`.


class GPUBackend:
    """Implements the methods of `CPUBackend` on a GPU. The graph is copied there on first use.

    Args:
        num_edges: The number of edges.
        num_nodes: The number of nodes.
        solver: The CPU solver, which supplies the preprocessed graph and selects the GPU algorithm.
        build_extractor: Is called when the first subgraph is sampled.
        device: The device of the computation and of the results.
    """

    def __init__(
        self,
        num_edges: int,
        num_nodes: int,
        solver: GaussSeidelSolver,
        build_extractor: Callable[[], SubgraphExtractor],
        device: torch.device,
    ) -> None:
        self.num_edges = num_edges
        self.num_nodes = num_nodes
        self.cpu_solver = solver
        self.device = device
        self._build_extractor = build_extractor
        self._solver_class = ParallelPushSolver if isinstance(solver, LocalPushSolver) else ChebyshevSolver

    def get_chunk_size(self, k: int) -> int:
        """Returns the number of seeds to process at a time, for subgraphs of `k` nodes."""
        num_edges = estimate_edge_count(k, self.num_nodes, self.num_edges)
        solver_bytes = self._solver_class.estimate_seed_bytes(self.num_nodes, k)
        return self._fit_chunk_size(solver_bytes + BYTES_PER_EDGE * num_edges)

    def compute_scores(self, seeds: np.ndarray) -> Tensor:
        """Computes the converged scores of `seeds` [B], shape [B, num_nodes]."""
        scores = torch.empty(len(seeds), self.num_nodes, dtype=torch.float32, device=self.device)
        # Both solvers compute converged scores by Chebyshev iteration.
        chunk_size = self._fit_chunk_size(ChebyshevSolver.estimate_seed_bytes(self.num_nodes, 0))
        for chunk in split_by_size(len(seeds), chunk_size):
            scores[chunk] = self._solver.compute_scores(seeds[chunk])
        return scores

    def find_top_nodes(self, seeds: np.ndarray, k: int) -> tuple[Tensor, Tensor]:
        """Returns the ids and scores of the top `k` nodes of `seeds`, [B, k], padded with -1 and 0."""
        keys = torch.empty(len(seeds), k, dtype=torch.int64, device=self.device)
        for chunk in split_by_size(len(seeds), self.get_chunk_size(k)):
            keys[chunk] = self._solver.find_top_keys(seeds[chunk], np.full_like(seeds[chunk], k), None)
        return unpack_keys(keys)

    def sample_subgraphs(
        self,
        seeds: np.ndarray,
        k: np.ndarray,
        max_edges: np.ndarray,
        score_multiplier: Tensor | LocalBoost | None,
    ) -> SubgraphBatch:
        """Samples one subgraph for each seed.

        Args:
            seeds: Node ids, shape [B].
            k: The maximum number of nodes of each subgraph, shape [B].
            max_edges: The maximum number of edges of each subgraph, shape [B].
            score_multiplier: Multiplies the scores for the selection of nodes only, shape [B, num_nodes].
        """

        def sample_chunk(chunk: slice) -> SubgraphBatch:
            multiplier: Any = None if score_multiplier is None else score_multiplier[chunk]
            if isinstance(multiplier, Tensor):
                multiplier = multiplier.to(self.device)
            n_id, ppr = unpack_keys(self._solver.find_top_keys(seeds[chunk], k[chunk], multiplier))
            if isinstance(multiplier, LocalBoost):
                ppr = ppr / multiplier.gather_factors(n_id.clamp(min=0))
            elif multiplier is not None:
                ppr = ppr / multiplier.gather(1, n_id.clamp(min=0))
            return self.extractor.extract_subgraphs(seeds[chunk], n_id, ppr, max_edges[chunk])

        chunks = split_by_size(len(seeds), self.get_chunk_size(int(k.max())))
        return SubgraphBatch.concatenate([sample_chunk(chunk) for chunk in chunks])

    def _fit_chunk_size(self, bytes_per_seed: float) -> int:
        """Returns the largest power of two of seeds that fits the memory budget, and at least 1."""
        max_seeds = int(np.clip(get_memory_budget(self.device) // bytes_per_seed, 1, MAX_CHUNK_SIZE))
        return 1 << (max_seeds.bit_length() - 1)  # The kernels read aligned rows fastest.

    @cached_property
    def _solver(self) -> ChebyshevSolver:
        return self._solver_class(self.cpu_solver, self.device)

    @cached_property
    def extractor(self) -> GPUSubgraphExtractor:
        """The index of the edges, on the device."""
        return GPUSubgraphExtractor(self._build_extractor(), self.device)
