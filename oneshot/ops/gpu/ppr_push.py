"""The GPU implementation of `oneshot.ops.ppr_push`. In each round, all active nodes of all seeds push."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.gpu.ppr_chebyshev import ChebyshevSolver, select_top_keys
from oneshot.ops.gpu.push_round import PushGraph, allocate_slots, insert_nodes, push_round
from oneshot.ops.indexing import expand_ranges, flatten_id_lists
from oneshot.ops.local_boost import POOL_SIZE_FACTOR, LocalBoost
from oneshot.ops.ppr_push import LocalPushSolver, get_edge_budget
from oneshot.runtime.device import to_device

NUM_ROUNDS = 30
# A node is active when its residual per edge exceeds a threshold, which decreases geometrically from
# `INITIAL_THRESHOLD` to `FINAL_THRESHOLD_SCALE / edge_budget`.
INITIAL_THRESHOLD = 0.003
FINAL_THRESHOLD_SCALE = 0.05
BYTES_PER_NODE = 4  # `PushSlots.slot_index`.
BYTES_PER_SLOT = 100  # The other fields of `PushSlots`, and the temporaries of a round.


class ParallelPushSolver(ChebyshevSolver):
    """Finds the top nodes approximately, by local push. `compute_scores` still returns converged scores."""

    cpu_solver: LocalPushSolver

    @cached_property
    def component_nodes(self) -> Tensor:
        """The node positions, sorted by connected component and then by decreasing degree, [num_nodes]."""
        return to_device(self.cpu_solver.component_nodes.indices, self.device)

    @staticmethod
    def estimate_seed_bytes(num_nodes: int, k: int) -> float:
        return BYTES_PER_NODE * num_nodes + BYTES_PER_SLOT * (get_edge_budget(k) + k)

    def find_top_keys(
        self, seeds: np.ndarray, k: np.ndarray, score_multiplier: Tensor | LocalBoost | None
    ) -> Tensor:
        cpu_solver = self.cpu_solver
        position = self._get_positions(seeds)
        has_edges = cpu_solver.indptr[position] < cpu_solver.indptr[position + 1]
        host_budget = get_edge_budget(k) * has_edges
        # The k highest-degree nodes of the seed's component are candidates even if no push reaches them.
        component = cpu_solver.component[position]
        component_ptr = cpu_solver.component_nodes.indptr
        host_hub_start = component_ptr[component]
        host_hub_stop = np.minimum(component_ptr[component + 1], host_hub_start + k)
        seed_position, edge_budget, hub_start, hub_stop = to_device(
            np.stack([position, host_budget, host_hub_start, host_hub_stop]), self.device
        )

        hub_offset = 1 + int(host_budget.max())  # The hubs' slots follow those of the seed and the edges.
        graph = PushGraph(self.indptr, self.indices, self.degree)
        favored_offset = hub_offset + int(k.max())
        num_favored_slots = int(k.max()) if isinstance(score_multiplier, LocalBoost) else 0
        slots = allocate_slots(graph, seed_position, edge_budget, favored_offset + num_favored_slots)
        for threshold in _compute_thresholds(edge_budget):
            push_round(graph, slots, threshold, damping=1 - cpu_solver.restart)
        hub_seed, hub_index = expand_ranges(hub_start, hub_stop)
        hub_slot = (hub_offset - hub_start)[hub_seed] + hub_index
        insert_nodes(graph, slots, hub_seed, hub_slot, self.component_nodes[hub_index].int())
        if isinstance(score_multiplier, LocalBoost):
            favored_positions = [
                cpu_solver.list_favored_positions(position[row], k[row], score_multiplier, row)
                for row in range(len(seeds))
            ]
            favored_seed, favored_position = flatten_id_lists(favored_positions, self.device)
            favored_rank = torch.arange(len(favored_seed), device=self.device)
            favored_rank -= torch.searchsorted(favored_seed, favored_seed)
            favored_slot = insert_nodes(
                graph, slots, favored_seed, favored_offset + favored_rank, favored_position.int()
            )

        # The residual that does not restart is spread over the component in proportion to degree.
        spread_ratio = ((1 - cpu_solver.restart) / cpu_solver.volume[component]).astype(np.float32)
        spread_per_edge = to_device(spread_ratio, self.device) * (slots.residual * slots.degree).sum(dim=1)
        score_per_edge = cpu_solver.restart * (slots.estimate + slots.residual) + spread_per_edge[:, None]
        scores = score_per_edge * slots.degree  # [B, num_slots]
        n_id = self.node_order[slots.position]
        if isinstance(score_multiplier, LocalBoost):
            priority = scores.index_put((favored_seed, favored_slot.long()), scores.new_full((), torch.inf))
            pool, is_in_pool = _select_pool(priority, POOL_SIZE_FACTOR * k)
            n_id = n_id.gather(1, pool)
            scores = scores.gather(1, pool) * is_in_pool * score_multiplier.gather_factors(n_id)
        elif score_multiplier is not None:
            scores = scores * score_multiplier.gather(1, n_id)
        return select_top_keys(n_id, scores, torch.zeros_like(seed_position), k)


def _select_pool(priority: Tensor, pool_size: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns slot 0 and the other slots of highest `priority` [B, S], and which are within `pool_size`."""
    max_size = min(int(pool_size.max()), priority.shape[1] - 1)
    other_slots = 1 + priority[:, 1:].topk(max_size).indices
    pool = torch.nn.functional.pad(other_slots, (1, 0))
    rank = torch.arange(1 + max_size, device=priority.device)
    return pool, rank <= to_device(pool_size, priority.device)[:, None]


def _compute_thresholds(edge_budget: Tensor) -> Tensor:
    """Computes the threshold of each round for seeds with `edge_budget` [B], shape [NUM_ROUNDS, B]."""
    progress = torch.linspace(0, 1, NUM_ROUNDS, device=edge_budget.device)[:, None]
    total_decay = FINAL_THRESHOLD_SCALE / INITIAL_THRESHOLD / edge_budget.clamp(min=1)
    return INITIAL_THRESHOLD * total_decay**progress
