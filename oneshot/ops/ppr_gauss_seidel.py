"""The default PPR solver: Gauss-Seidel sweeps with successive over-relaxation, one seed in each SIMD lane.

It solves for x = p / degree, whose update is an unweighted sum over neighbors. The 16 lanes of a node are one
cache line. Each lane has its own convergence test and is then frozen, so seeds never affect each other.
"""

import math

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros

from oneshot.ops.jit import cpu_kernel
from oneshot.ops.ppr import build_simple_graph, pack_keys
from oneshot.ops.simd import (
    abs_lanes,
    full_like_row,
    get_nonzero_mask,
    load_row,
    select_lanes,
    store_row,
    view_rows,
)

NUM_LANES = 16
MIN_SCORE = 1e-30  # A lower score counts as unreached. Subnormal float32 values, which are slow, are close.
FULL_TOLERANCE = 1e-4  # The relative update at which a node has converged, when all scores are requested.
# The same for the top k. A sweep divides the error by three, so the error is far below the last update.
TOP_K_TOLERANCE = 0.1
TOP_K_UNCONVERGED_RATIO = 0.01  # The fraction of the top k that may still be unconverged at the end.
MAX_UPDATE = 1e-3  # A node with a larger absolute update has not converged, whatever the tolerance.

# Bounds on the number of sweeps, as digits of error reduction. Convergence is tested only after the first.
_MIN_DIGITS = 3
_MAX_DIGITS = 100
_SAMPLED_RANK = 100  # The k-th score is estimated from a sample that holds about this many of the top k.
_RANK_MARGIN_FACTOR = 1.35  # Estimating the score at this multiple of k covers 3.5 standard deviations.
_RANK_MARGIN_OFFSET = 8  # An additional margin for small k.
_NUM_BISECTION_STEPS = 10  # Narrows the interval from MIN_SCORE to 1 down to a factor of 1.07.

_pack_key = cpu_kernel(pack_keys)


class GaussSeidelSolver:
    """A fast PPR solver with the arguments and methods of `PowerIterationSolver`.

    Internally, nodes are sorted by descending degree. A *position* is an index into that order.

    Attributes:
        chunk_size: The maximum number of seeds in one call.
        node_order: The node id at each position, shape [N].
        node_position: The position of each node id, shape [N].
        indptr: The CSR offsets of the undirected simple graph, by position, shape [N + 1].
        indices: The positions of the neighbors.
        degree: The degree at each position, at least one, float32 [N].
        relaxation: The over-relaxation factor.
        sweeps_per_digit: The number of sweeps that reduce the error tenfold.
    """

    chunk_size = NUM_LANES

    def __init__(self, edge_index: np.ndarray, num_nodes: int, restart: float) -> None:
        adjacency = build_simple_graph(edge_index, num_nodes)
        # Consecutive nodes of equal degree let the CPU predict the length of the loop over neighbors.
        self.node_order = np.argsort(-np.diff(adjacency.indptr), kind="stable")
        self.node_position = np.empty(num_nodes, np.uint32)
        self.node_position[self.node_order] = np.arange(num_nodes)
        adjacency = adjacency[self.node_order]
        self.indptr = adjacency.indptr.astype(np.uint32)
        self.indices = self.node_position[adjacency.indices]
        self.degree = np.maximum(np.diff(self.indptr), 1).astype(np.float32)
        self.restart = restart
        # Young's optimal factor for a Jacobi iteration of spectral radius 1 - restart.
        self.relaxation = 2 / (1 + math.sqrt(1 - (1 - restart) ** 2))
        error_ratio_per_sweep = max(self.relaxation - 1, 0.1)
        self.sweeps_per_digit = -1 / math.log10(error_ratio_per_sweep)

    def compute_scores(self, seeds: np.ndarray) -> np.ndarray:
        """Returns the converged scores for `seeds` [B], float32 of shape [B, N]."""
        k = np.full(NUM_LANES, len(self.node_order))
        x = self._solve_system(seeds, k, tolerance=FULL_TOLERANCE, unconverged_ratio=0.0)
        scores = np.maximum(x[:, : len(seeds)], 0) * self.degree[:, None]  # [N, B], by position
        return scores[self.node_position].T

    def find_candidates(
        self, seeds: np.ndarray, k: np.ndarray, score_multiplier: np.ndarray | None
    ) -> list[np.ndarray]:
        """Implements `PowerIterationSolver.find_candidates`, iterating only until the top `k` converge."""
        k = np.resize(k, NUM_LANES)
        x = self._solve_system(seeds, k, tolerance=TOP_K_TOLERANCE, unconverged_ratio=TOP_K_UNCONVERGED_RATIO)
        if score_multiplier is not None:
            _multiply_scores(x, score_multiplier, self.node_order)
        threshold = self._estimate_threshold(x, k * _RANK_MARGIN_FACTOR + _RANK_MARGIN_OFFSET)
        # The score of a seed is at least `restart`, so the seed always passes this threshold.
        threshold = np.minimum(threshold, self.restart / 2)
        keys = np.empty((NUM_LANES, len(x)), np.int64)
        while True:
            counts = _collect_keys(view_rows(x), x, self.degree, self.node_order, view_rows(threshold), keys)
            is_too_high = (counts < k) & (threshold > 0)
            if not is_too_high.any():
                return [keys[lane, : counts[lane]] for lane in range(len(seeds))]
            threshold[is_too_high] = 0

    def _solve_system(
        self, seeds: np.ndarray, k: np.ndarray, tolerance: float, unconverged_ratio: float
    ) -> np.ndarray:
        """Runs sweeps until every lane has converged.

        Args:
            seeds: Node ids, at most `NUM_LANES`.
            k: The number of top nodes of each lane, shape [NUM_LANES].
            tolerance: A node has converged if its update is at most this fraction of its score, or of the
                k-th score if that is larger.
            unconverged_ratio: A lane stops when its unconverged nodes are at most this fraction of `k`.

        Returns:
            The scores divided by the degrees, by position, shape [N, NUM_LANES].
        """
        # PyTorch aligns its allocations to cache lines, and NumPy does not.
        x = torch.zeros(len(self.node_order), NUM_LANES, dtype=torch.float32, device="cpu").numpy()
        source_index, source = self._build_source_term(seeds)
        damping = np.float32(1 - self.restart)
        relaxation = np.full(NUM_LANES, self.relaxation, np.float32)
        threshold, num_unconverged, num_above_threshold = np.zeros((3, NUM_LANES), np.float32)
        system = self.indptr, self.indices, self.degree, source_index, view_rows(source), damping
        state = [
            view_rows(array) for array in (x, relaxation, threshold, num_unconverged, num_above_threshold)
        ]

        num_untested_sweeps = math.ceil(_MIN_DIGITS * self.sweeps_per_digit)
        for sweep in range(math.ceil(_MAX_DIGITS * self.sweeps_per_digit)):
            test_convergence = sweep >= num_untested_sweeps
            if test_convergence:
                threshold[:] = self._estimate_threshold(x, k)
            _run_sweep(*system, *state, np.float32(tolerance), test_convergence)
            if test_convergence:
                has_converged = num_unconverged <= unconverged_ratio * np.minimum(k, num_above_threshold)
                relaxation[has_converged] = 0  # Freezes the lane.
                if not relaxation.any():
                    break
        return x

    def _build_source_term(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the restart term as a row index for each position [N], and a table of rows.

        Row 0 of the table is zero and serves all nodes that are not seeds, so the sweep needs no branch.
        """
        positions = self.node_position[seeds]
        lanes = np.arange(len(seeds))
        source_index = np.zeros(len(self.node_order), np.uint8)
        source_index[positions] = 1 + lanes
        is_isolated = self.indptr[positions] == self.indptr[positions + 1]
        restart_mass = np.where(is_isolated, 1, self.restart)
        source = np.zeros((1 + NUM_LANES, NUM_LANES), np.float32)
        source[source_index[positions], lanes] = restart_mass / (1 - self.restart)
        return source_index, source

    def _estimate_threshold(self, x: np.ndarray, rank: np.ndarray) -> np.ndarray:
        """Estimates for each lane a score just below that of `rank`, or zero if fewer nodes are reached."""
        threshold = np.zeros(NUM_LANES, np.float32)
        # Strides are powers of two, so that lanes with similar ranks share one pass.
        strides = 2 ** np.log2(np.maximum(rank / _SAMPLED_RANK, 1)).astype(np.int64)
        for stride in set(strides.tolist()):
            rank_then_score = (rank / stride).astype(np.float32)
            _bisect_threshold(view_rows(x), self.degree, stride, view_rows(rank_then_score))
            threshold = np.where(strides == stride, rank_then_score, threshold)
        return threshold


@cpu_kernel
def _run_sweep(
    indptr: np.ndarray,
    indices: np.ndarray,
    degree: np.ndarray,
    source_index: np.ndarray,
    source: np.ndarray,
    damping: float,
    x: np.ndarray,
    relaxation: np.ndarray,
    threshold: np.ndarray,
    num_unconverged: np.ndarray,
    num_above_threshold: np.ndarray,
    tolerance: float,
    test_convergence: bool,
) -> None:
    """Updates every row of `x` in place. With `test_convergence`, it also fills the two count vectors."""
    lane_relaxation = load_row(relaxation, 0)
    lane_threshold = load_row(threshold, 0)
    unconverged_count = full_like_row(x, 0)
    above_count = full_like_row(x, 0)
    for node in range(len(degree)):
        inflow = load_row(source, source_index[node])
        for entry in range(indptr[node], indptr[node + 1]):
            inflow += load_row(x, indices[entry])
        update = lane_relaxation * (inflow * (damping / degree[node]) - load_row(x, node))
        update = select_lanes(abs_lanes(update) < MIN_SCORE, 0, update)
        new_x = load_row(x, node) + update
        store_row(x, node, new_x)
        if test_convergence:
            score = new_x * degree[node]
            above_count += score > lane_threshold
            allowed_update = tolerance * select_lanes(score > lane_threshold, score, lane_threshold)
            allowed_update = select_lanes(allowed_update < MAX_UPDATE, allowed_update, MAX_UPDATE)
            unconverged_count += abs_lanes(update) * degree[node] > allowed_update
    store_row(num_unconverged, 0, unconverged_count)
    store_row(num_above_threshold, 0, above_count)


@cpu_kernel
def _multiply_scores(x: np.ndarray, score_multiplier: np.ndarray, node_order: np.ndarray) -> None:
    """Multiplies `x` [N, NUM_LANES], by position, in place by `score_multiplier` [B, N], by node id."""
    for position in range(len(node_order)):
        for lane in range(len(score_multiplier)):
            x[position, lane] *= score_multiplier[lane, node_order[position]]


@cpu_kernel
def _bisect_threshold(x: np.ndarray, degree: np.ndarray, stride: int, rank: np.ndarray) -> None:
    """Replaces each lane of `rank` by a score that at least `rank` of every `stride`-th node exceed.

    The bisection is geometric, over the interval from `lower_bound` to `lower_bound * ratio`.
    """
    lower_bound = full_like_row(x, MIN_SCORE)
    ratio = 1 / MIN_SCORE
    for _ in range(_NUM_BISECTION_STEPS):
        ratio = math.sqrt(ratio)
        midpoint = lower_bound * ratio
        count = full_like_row(x, 0)
        for node in range(stride // 2, len(degree), stride):
            count += load_row(x, node) * degree[node] > midpoint
        lower_bound = select_lanes(count < load_row(rank, 0), lower_bound, midpoint)
    store_row(rank, 0, select_lanes(lower_bound > MIN_SCORE, lower_bound, 0))


@cpu_kernel
def _collect_keys(
    x_rows: np.ndarray,
    x: np.ndarray,
    degree: np.ndarray,
    node_order: np.ndarray,
    threshold: np.ndarray,
    keys: np.ndarray,
) -> np.ndarray:
    """Writes the packed keys of each lane's nodes above its `threshold` to `keys`, and returns their counts.

    `x_rows` is the SIMD view of `x`.
    """
    counts = np.zeros(NUM_LANES, np.int64)
    for position in range(len(degree)):
        lane_mask = get_nonzero_mask(load_row(x_rows, position) * degree[position] > load_row(threshold, 0))
        while lane_mask:
            lane = trailing_zeros(lane_mask)
            keys[lane, counts[lane]] = _pack_key(node_order[position], x[position, lane] * degree[position])
            counts[lane] += 1
            lane_mask &= lane_mask - 1  # Clears the lowest set bit.
    return counts
