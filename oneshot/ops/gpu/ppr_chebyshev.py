"""Personalized PageRank over the whole graph on a GPU, by Chebyshev iteration with one seed per column.

Gauss-Seidel sweeps depend on the order of their updates, which a GPU cannot preserve. Chebyshev iteration
needs about twice as many steps, each of which is one sparse product. A seed's result is frozen when it first
passes its own convergence test, so the seeds of a chunk affect each other only through rounding.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.gpu.spmm import COOIndices, spmm
from oneshot.ops.ppr_gauss_seidel import (
    FULL_TOLERANCE,
    MAX_UPDATE,
    MIN_SCORE,
    TOP_K_TOLERANCE,
    TOP_K_UNCONVERGED_RATIO,
    GaussSeidelSolver,
)
from oneshot.runtime.device import to_device

# Iterations are counted in decimal digits of accuracy. A convergence test synchronizes with the host, so
# none is made before `MIN_DIGITS`.
MIN_DIGITS = 4
MAX_DIGITS = 100
STEPS_PER_SWEEP = 2  # Chebyshev steps that gain as much accuracy as one over-relaxed sweep.
BYTES_PER_SCORE = 48  # The iterates, their transposes, and the int64 keys of the top-k selection.
NODE_ID_BITS = 32  # A key holds the node id in its low bits, and the negated score bits above them.
NODE_ID_MASK = 2**NODE_ID_BITS - 1

# Maps the scores and their last updates to a result, and to the scores and updates that must converge.
Readout = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


class ChebyshevSolver:
    """Computes PPR scores on a GPU.

    Like `cpu_solver`, it stores the nodes by decreasing degree. A *position* is an index in that order.

    Args:
        cpu_solver: Supplies the graph and the restart probability.
        device: The device that the graph is copied to.
    """

    def __init__(self, cpu_solver: GaussSeidelSolver, device: torch.device) -> None:
        self.cpu_solver = cpu_solver
        self.device = device
        self.node_order = to_device(cpu_solver.node_order, device)
        self.degree = to_device(cpu_solver.degree, device)
        self.node_position = to_device(cpu_solver.node_position.view(np.int32), device)
        self.indptr = to_device(cpu_solver.indptr.view(np.int32), device)
        self.indices = to_device(cpu_solver.indices.view(np.int32), device)
        row = torch.repeat_interleave(self.indptr.diff(), output_size=len(self.indices))
        self.adjacency = COOIndices(row, self.indices)

    @staticmethod
    def estimate_seed_bytes(num_nodes: int, k: int) -> float:
        """Estimates the device memory that `find_top_keys` needs per seed."""
        return BYTES_PER_SCORE * (num_nodes + k)

    def compute_scores(self, seeds: np.ndarray) -> Tensor:
        """Computes the converged scores of `seeds` [B], shape [B, num_nodes]."""

        def read_all(scores: Tensor, update: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return scores, scores, update

        scores = self._iterate_until_converged(seeds, read_all, FULL_TOLERANCE, unconverged_ratio=0.0)
        return scores[:, self.node_position]

    def find_top_keys(self, seeds: np.ndarray, k: np.ndarray, score_multiplier: Tensor | None) -> Tensor:
        """Finds the highest-scoring nodes of each seed.

        Args:
            seeds: Node ids, shape [B].
            k: The number of nodes for each seed, shape [B].
            score_multiplier: Multiplies the scores before the selection, shape [B, num_nodes].

        Returns:
            The keys of `select_top_keys`, shape [B, max(k)]. Their scores include the multiplier.
        """
        seed_position = to_device(self._get_positions(seeds), self.device)
        multiplier = None if score_multiplier is None else score_multiplier[:, self.node_order]

        def read_top_k(scores: Tensor, update: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            ranking_scores = scores if multiplier is None else scores * multiplier
            keys = select_top_keys(self.node_order, ranking_scores, seed_position, k)
            position = self.node_position[keys & NODE_ID_MASK].long()
            is_node = keys < 0
            return keys, scores.gather(1, position) * is_node, update.gather(1, position) * is_node

        return self._iterate_until_converged(seeds, read_top_k, TOP_K_TOLERANCE, TOP_K_UNCONVERGED_RATIO)

    def _get_positions(self, seeds: np.ndarray) -> np.ndarray:
        return self.cpu_solver.node_position[seeds].astype(np.int64)

    def _iterate_until_converged(
        self, seeds: np.ndarray, readout: Readout, tolerance: float, unconverged_ratio: float
    ) -> Tensor:
        """Returns, for each seed, the result of `readout` at the first iterate that has converged.

        A seed has converged when at most `unconverged_ratio` of the nonzero scores that `readout` selects
        were last updated by more than `tolerance` times their value.
        """
        result = None
        is_converged = torch.zeros(len(seeds), 1, dtype=torch.bool, device=self.device)
        for iterate in self._iter_scores(seeds):
            latest_result, scores, update = readout(*iterate)
            result = latest_result if result is None else result.where(is_converged, latest_result)
            exceeds_tolerance = update.abs() > (tolerance * scores).clamp(MIN_SCORE, MAX_UPDATE)
            max_unconverged = unconverged_ratio * (scores > 0).sum(dim=1)
            is_converged |= (exceeds_tolerance.sum(dim=1) <= max_unconverged)[:, None]
            if is_converged.all():
                break
        assert result is not None
        return result

    def _iter_scores(self, seeds: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the scores and their last updates, [B, num_nodes] by position, once per digit gained."""
        cpu_solver = self.cpu_solver
        num_seeds = len(seeds)
        damping = 1 - cpu_solver.restart
        position = self._get_positions(seeds)
        # A walk from an isolated seed stays there, so that seed gets all the mass.
        is_isolated = cpu_solver.indptr[position] == cpu_solver.indptr[position + 1]
        seed_mass = np.where(is_isolated, 1, cpu_solver.restart) / cpu_solver.degree[position]
        source_index = to_device(position * num_seeds + np.arange(num_seeds), self.device)
        source = to_device(seed_mass.astype(np.float32), self.device)
        row_scale = damping / self.degree

        # The iterates are scores divided by degrees, shape [num_nodes, B].
        current, previous = self.degree.new_zeros(2, len(self.node_order), num_seeds)
        steps_per_digit = math.ceil(STEPS_PER_SWEEP * cpu_solver.sweeps_per_digit)
        omega = 1.0
        for step in range(1, MAX_DIGITS * steps_per_digit):
            # next = (1 - omega) * previous + omega * (source + row_scale * A @ current), over `previous`.
            previous.mul_(1 - omega)
            previous.view(-1).index_add_(0, source_index, source, alpha=omega)
            spmm(previous, self.adjacency, current, omega * row_scale)
            current, previous = previous, current
            # The Chebyshev recurrence for an iteration matrix of spectral radius `damping`.
            omega = 1 / (1 - damping**2 * (0.5 if step == 1 else omega / 4))
            if step % steps_per_digit == 0 and step >= MIN_DIGITS * steps_per_digit:
                scores = (current * self.degree[:, None]).T
                update = ((current - previous) * self.degree[:, None]).T
                yield scores.contiguous().masked_fill_(scores < MIN_SCORE, 0), update


def select_top_keys(n_id: Tensor, scores: Tensor, seed_column: Tensor, k: np.ndarray) -> Tensor:
    """Selects each row's seed and its `k - 1` highest-scoring other nodes.

    Args:
        n_id: Global node ids, shape [M] or [B, M].
        scores: Their float32 scores, with zero for unreached nodes, shape [B, M].
        seed_column: The column of each row's seed, shape [B].
        k: The number of nodes for each row, shape [B].

    Returns:
        Sorted keys in the format of `oneshot.ops.ppr.pack_keys`, shape [B, max(k)]. Negative keys are nodes,
        and the others are padding.
    """
    keys = n_id - (scores.view(torch.int32).long() << NODE_ID_BITS)
    seed_keys = keys.gather(1, seed_column[:, None])
    keys.scatter_(1, seed_column[:, None], 0)
    other_keys = keys.topk(int(k.max()) - 1, largest=False).values
    rank = torch.arange(other_keys.shape[1], device=keys.device)
    other_keys.masked_fill_(rank >= to_device(k - 1, keys.device)[:, None], 0)
    return torch.cat([seed_keys, other_keys], dim=1).sort().values


def unpack_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the node ids and scores in the result of `select_top_keys`, with -1 and 0 for padding."""
    n_id = (keys & NODE_ID_MASK).masked_fill_(keys >= 0, -1)
    scores = (-(keys >> NODE_ID_BITS)).int().view(torch.float32)
    return n_id, scores
