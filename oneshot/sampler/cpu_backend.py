"""Sampling on the CPU, with chunks of seeds distributed over the thread pool."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.local_boost import LocalBoost
from oneshot.ops.ppr import PowerIterationSolver, select_top_nodes
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.subgraph import Subgraph, SubgraphBatch, SubgraphExtractor
from oneshot.runtime.chunking import split_evenly
from oneshot.runtime.threads import locked_cached_property, parallel_map


class CPUBackend:
    """Implements `PPRSampler` on the CPU. The sampler has already validated all arguments.

    Args:
        num_nodes: The number of nodes N.
        solver: The PPR solver for this graph.
        build_extractor: Is called when the first subgraph is sampled.
    """

    def __init__(
        self,
        num_nodes: int,
        solver: GaussSeidelSolver | PowerIterationSolver,
        build_extractor: Callable[[], SubgraphExtractor],
    ) -> None:
        self.num_nodes = num_nodes
        self.solver = solver
        self._build_extractor = build_extractor

    def get_chunk_size(self, k: int) -> int:
        """Returns the most efficient number of seeds to sample at a time. On the CPU it ignores `k`."""
        return self.solver.chunk_size

    def compute_scores(self, seeds: np.ndarray) -> Tensor:
        """Returns the converged scores for `seeds` [B], shape [B, N]."""
        rows = self._map_seed_chunks(lambda chunk: self.solver.compute_scores(seeds[chunk]), len(seeds))
        return torch.from_numpy(np.array(rows, np.float32).reshape(-1, self.num_nodes))

    def find_top_nodes(self, seeds: np.ndarray, k: int) -> tuple[Tensor, Tensor]:
        """Returns the ids and scores of each seed's top `k` nodes, [B, k] each, padded with -1 and 0."""
        k_per_seed = np.full_like(seeds, k)
        top_nodes = self._map_seed_chunks(
            lambda chunk: self._select_nodes(seeds[chunk], k_per_seed[chunk]), len(seeds)
        )
        padded_n_id = np.full((len(seeds), k), -1)
        padded_ppr = np.zeros((len(seeds), k), np.float32)
        for row, (n_id, ppr) in enumerate(top_nodes):
            padded_n_id[row, : len(n_id)] = n_id
            padded_ppr[row, : len(n_id)] = ppr
        return torch.from_numpy(padded_n_id), torch.from_numpy(padded_ppr)

    def sample_subgraphs(
        self,
        seeds: np.ndarray,
        k: np.ndarray,
        max_edges: np.ndarray,
        score_multiplier: Tensor | LocalBoost | None,
    ) -> SubgraphBatch:
        """Samples the subgraph of each seed.

        Args:
            seeds: Node ids, shape [B].
            k: The node limit of each subgraph, shape [B].
            max_edges: The edge limit of each subgraph, shape [B].
            score_multiplier: Factors on the scores that affect only the selection of nodes, shape [B, N].
                Only the push solver takes a `LocalBoost`.
        """
        extractor = self.extractor
        multiplier = (
            score_multiplier.cpu().numpy() if isinstance(score_multiplier, Tensor) else score_multiplier
        )

        def sample_chunk(chunk: slice) -> list[Subgraph]:
            chunk_multiplier = None if multiplier is None else multiplier[chunk]
            top_nodes = self._select_nodes(seeds[chunk], k[chunk], chunk_multiplier)
            return extractor.extract_subgraphs(seeds[chunk], top_nodes, max_edges[chunk])

        return SubgraphBatch.from_list(self._map_seed_chunks(sample_chunk, len(seeds)))

    @locked_cached_property
    def extractor(self) -> SubgraphExtractor:
        """The index of the edges."""
        return self._build_extractor()

    def _select_nodes(
        self, seeds: np.ndarray, k: np.ndarray, score_multiplier: Any = None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the ids of each seed's top nodes, and their scores without the multiplier."""
        candidates = self.solver.find_candidates(seeds, k, score_multiplier)
        top_nodes = []
        for row, keys in enumerate(candidates):
            n_id, ppr = select_top_nodes(keys, k[row], seeds[row])
            if isinstance(score_multiplier, LocalBoost):
                factors = score_multiplier[row : row + 1].gather_factors(torch.from_numpy(n_id)[None])
                ppr = ppr / factors[0].numpy()
            elif score_multiplier is not None:
                ppr = ppr / score_multiplier[row][n_id]
            top_nodes.append((n_id, ppr))
        return top_nodes

    def _map_seed_chunks(self, function: Callable[[slice], Iterable[Any]], num_seeds: int) -> list[Any]:
        """Calls `function` on chunks of the seeds in parallel, and concatenates the results."""
        chunk_results = parallel_map(function, split_evenly(num_seeds, self.solver.chunk_size))
        return [result for results in chunk_results for result in results]
