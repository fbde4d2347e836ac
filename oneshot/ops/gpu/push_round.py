"""One round of the parallel push of `oneshot.ops.gpu.ppr_push`.

The kernels take three launches and no host synchronization. A program works on the slots of one seed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from oneshot.ops.dispatch import has_gpu_kernels
from oneshot.ops.indexing import expand_ranges

BLOCK_SIZE = 1024  # The slots that a program processes at a time.
NUM_WARPS = 4
PROGRAMS_PER_SEED = 4  # In the kernels that follow edges, whose slots are independent of each other.


class PushGraph(NamedTuple):
    """A symmetric CSR adjacency in int32, and each node's float32 degree, which is at least 1."""

    indptr: Tensor
    indices: Tensor
    degree: Tensor


class PushSlots(NamedTuple):
    """The estimates and residuals of B seeds.

    Each seed has a row of S slots. Slot 0 holds the seed, and each edge that is pushed along takes the next
    free slot. A node's values are kept in the first slot that it was inserted in. Its other slots have degree
    zero and receive no mass.

    Attributes:
        position: The node of each slot, int32 [B, S].
        degree: That node's degree, shape [B, S].
        estimate: The mass that the slot has pushed, divided by its degree, shape [B, S].
        residual: The mass that the slot still holds, divided by its degree, shape [B, S].
        slot_index: The slot of each node, or S if it has none, int32 [B, num_nodes].
        num_used: The number of slots that each seed has taken, int32 [B].
        max_used: The number of slots that each seed may take, which bounds its edges, int32 [B].
    """

    position: Tensor
    degree: Tensor
    estimate: Tensor
    residual: Tensor
    slot_index: Tensor
    num_used: Tensor
    max_used: Tensor


def allocate_slots(graph: PushGraph, seed_position: Tensor, edge_budget: Tensor, num_slots: int) -> PushSlots:
    """Allocates `num_slots` slots for each seed, and gives the seed a residual mass of 1.

    Args:
        graph: The graph.
        seed_position: The node of each seed, shape [B].
        edge_budget: The number of edges that each seed may push along, below `num_slots`, shape [B].
        num_slots: The number of slots S of each seed.
    """
    num_seeds = len(seed_position)
    slots = PushSlots(
        position=graph.indices.new_zeros(num_seeds, num_slots),
        degree=graph.degree.new_zeros(num_seeds, num_slots),
        estimate=graph.degree.new_zeros(num_seeds, num_slots),
        residual=graph.degree.new_zeros(num_seeds, num_slots),
        slot_index=graph.indices.new_full((num_seeds, len(graph.degree)), num_slots),
        num_used=graph.indices.new_ones(num_seeds),
        max_used=edge_budget.int() + 1,
    )
    seed_index = torch.arange(num_seeds, device=seed_position.device)
    insert_nodes(graph, slots, seed_index, torch.zeros_like(seed_index), seed_position.int())
    slots.residual[:, 0] = slots.degree[:, 0].reciprocal()
    return slots


def insert_nodes(
    graph: PushGraph, slots: PushSlots, seed_index: Tensor, free_slot: Tensor, position: Tensor
) -> Tensor:
    """Inserts nodes, which may repeat, in unused slots.

    Args:
        graph: The graph.
        slots: Updated in place, except for `num_used`.
        seed_index: The seed that each node is inserted for, shape [n].
        free_slot: A distinct unused slot of that seed for each node, shape [n].
        position: The nodes, int32 [n].

    Returns:
        The slot that holds each node's values, shape [n].
    """
    key = position.add(seed_index, alpha=len(graph.degree))
    slot = slots.slot_index.view(-1).scatter_reduce_(0, key, free_slot.int(), "amin").gather(0, key)
    slots.position[seed_index, free_slot] = position
    slots.degree[seed_index, free_slot] = graph.degree.index_select(0, position) * (slot == free_slot)
    return slot


def push_round_reference(graph: PushGraph, slots: PushSlots, threshold: Tensor, damping: float) -> None:
    """Defines the result of `push_round` in plain PyTorch."""
    seed_index, slot = (slots.residual > threshold[:, None]).nonzero().T.contiguous()
    free_slots = (slots.max_used - slots.num_used)[seed_index]
    num_edges = slots.degree[seed_index, slot].long()
    num_edges *= num_edges <= free_slots
    edge_offset = num_edges.cumsum(0) - num_edges
    edge_offset = edge_offset - edge_offset[torch.searchsorted(seed_index, seed_index)]  # Within each seed.
    num_edges *= edge_offset + num_edges <= free_slots

    mass = slots.residual[seed_index, slot] * (num_edges > 0)
    slots.estimate[seed_index, slot] += mass
    slots.residual[seed_index, slot] -= mass

    edge_start = graph.indptr[slots.position[seed_index, slot]]
    sender, edge = expand_ranges(edge_start, edge_start + num_edges)
    free_slot = (slots.num_used[seed_index] + edge_offset - edge_start)[sender] + edge
    neighbor = graph.indices[edge]
    neighbor_slot = insert_nodes(graph, slots, seed_index[sender], free_slot, neighbor)
    received_mass = damping * mass[sender] / graph.degree[neighbor]
    slots.residual.index_put_((seed_index[sender], neighbor_slot.long()), received_mass, accumulate=True)
    slots.num_used.index_add_(0, seed_index, num_edges.int())


def push_round(graph: PushGraph, slots: PushSlots, threshold: Tensor, damping: float) -> None:
    """Pushes the residuals that exceed a threshold to their neighbors.

    A node pushes only if its edges fit in the slots that the seed's earlier active nodes leave free. Hubs
    that exceed all the free slots are skipped first, so that they do not block later nodes.

    Args:
        graph: The graph.
        slots: Updated in place.
        threshold: The residual per edge above which a node of each seed is active, shape [B].
        damping: The fraction of the pushed mass that reaches the neighbors.
    """
    if not has_gpu_kernels(slots.residual):
        push_round_reference(graph, slots, threshold, damping)
        return
    num_seeds, num_slots = slots.position.shape
    # For each node that pushes, in slot order: its first new slot, its first edge and its mass per edge.
    senders = [torch.empty_like(table) for table in (slots.position, slots.position, slots.residual)]
    sent_mass = torch.empty_like(slots.residual)  # The mass that arrives along the edge of each new slot.
    counts = slots.num_used.new_empty(num_seeds, 2)  # The first new slot, and the number of senders.
    state = (slots.position, slots.degree, slots.residual, slots.num_used, counts, num_slots)
    lookup = (sent_mass, slots.slot_index, len(graph.degree))
    options = {"BLOCK": BLOCK_SIZE, "num_warps": NUM_WARPS}
    edge_grid = (num_seeds, PROGRAMS_PER_SEED)
    with torch.cuda.device_of(threshold):
        _select_senders_kernel[num_seeds,](
            *state, *senders, slots.estimate, slots.max_used, threshold, graph.indptr, **options
        )
        _claim_slots_kernel[edge_grid](*state, *lookup, *senders, graph.indices, **options)
        _deliver_mass_kernel[edge_grid](*state, *lookup, graph.degree, damping, **options)


@triton.jit(do_not_specialize=["num_slots", "threshold"])
def _select_senders_kernel(
    position: tl.tensor, degree: tl.tensor, residual: tl.tensor, num_used: tl.tensor, counts: tl.tensor,
    num_slots: tl.tensor, sender_slot: tl.tensor, sender_edge: tl.tensor, sender_mass: tl.tensor,
    estimate: tl.tensor, max_used: tl.tensor, threshold: tl.tensor, indptr: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the nodes that push, moves their residuals to their estimates, and reserves their new slots."""
    seed = tl.program_id(0)
    row = seed.to(tl.int64) * num_slots
    first_new_slot = tl.load(num_used + seed)
    free_slots = tl.load(max_used + seed) - first_new_slot
    min_residual = tl.load(threshold + seed)
    requested_edges = 0
    accepted_edges = 0
    num_senders = 0
    start = 0
    # Triton's interpreter cannot take a range up to a loaded value.
    while (start < first_new_slot) & (requested_edges < free_slots):
        slot = start + tl.arange(0, BLOCK)
        mass = tl.load(residual + row + slot, slot < first_new_slot, 0.0)
        num_edges = tl.load(degree + row + slot, mass > min_residual, 0.0).to(tl.int32)
        num_edges = tl.where(num_edges <= free_slots, num_edges, 0)
        edge_stop = requested_edges + tl.cumsum(num_edges)
        is_sender = (num_edges > 0) & (edge_stop <= free_slots)

        sender = row + num_senders + tl.cumsum(is_sender.to(tl.int32)) - 1
        node = tl.load(position + row + slot, is_sender, 0)
        tl.store(sender_slot + sender, first_new_slot + edge_stop - num_edges, is_sender)
        tl.store(sender_edge + sender, tl.load(indptr + node, is_sender, 0), is_sender)
        tl.store(sender_mass + sender, mass, is_sender)
        tl.store(estimate + row + slot, tl.load(estimate + row + slot, is_sender, 0.0) + mass, is_sender)
        tl.store(residual + row + slot, 0.0, is_sender)

        requested_edges += tl.sum(num_edges)
        accepted_edges += tl.sum(tl.where(is_sender, num_edges, 0))
        num_senders += tl.sum(is_sender.to(tl.int32))
        start += BLOCK
    tl.store(counts + 2 * seed, first_new_slot)
    tl.store(counts + 2 * seed + 1, num_senders)
    tl.store(num_used + seed, first_new_slot + accepted_edges)


@triton.jit(do_not_specialize=["num_slots", "num_nodes"])
def _claim_slots_kernel(
    position: tl.tensor, degree: tl.tensor, residual: tl.tensor, num_used: tl.tensor, counts: tl.tensor,
    num_slots: tl.tensor, sent_mass: tl.tensor, slot_index: tl.tensor, num_nodes: tl.tensor,
    sender_slot: tl.tensor, sender_edge: tl.tensor, sender_mass: tl.tensor, indices: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the neighbor and the sent mass of each new slot, and lowers each neighbor's `slot_index`."""
    seed = tl.program_id(0).to(tl.int64)
    row = seed * num_slots
    stop = tl.load(num_used + seed)
    num_senders = tl.load(counts + 2 * seed + 1)
    start = tl.load(counts + 2 * seed) + tl.program_id(1) * BLOCK
    while start < stop:
        slot = start + tl.arange(0, BLOCK)
        is_new = slot < stop
        # A binary search for the last sender whose first new slot is at most `slot`.
        sender = tl.zeros([BLOCK], tl.int32)
        num_candidates = num_senders
        while num_candidates > 1:
            half = num_candidates // 2
            sender += tl.where(tl.load(sender_slot + row + sender + half) <= slot, half, 0)
            num_candidates -= half
        edge = tl.load(sender_edge + row + sender) + slot - tl.load(sender_slot + row + sender)
        neighbor = tl.load(indices + edge, is_new, 0)
        tl.store(position + row + slot, neighbor, is_new)
        tl.store(sent_mass + row + slot, tl.load(sender_mass + row + sender), is_new)
        tl.atomic_min(slot_index + seed * num_nodes + neighbor, slot, is_new, sem="relaxed")
        start += tl.num_programs(1) * BLOCK


@triton.jit(do_not_specialize=["num_slots", "num_nodes"])
def _deliver_mass_kernel(
    position: tl.tensor, degree: tl.tensor, residual: tl.tensor, num_used: tl.tensor, counts: tl.tensor,
    num_slots: tl.tensor, sent_mass: tl.tensor, slot_index: tl.tensor, num_nodes: tl.tensor,
    node_degree: tl.tensor, damping: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the mass of each new slot to the slot that holds its node. This needs the final `slot_index`."""
    seed = tl.program_id(0).to(tl.int64)
    row = seed * num_slots
    stop = tl.load(num_used + seed)
    start = tl.load(counts + 2 * seed) + tl.program_id(1) * BLOCK
    while start < stop:
        slot = start + tl.arange(0, BLOCK)
        is_new = slot < stop
        neighbor = tl.load(position + row + slot, is_new, 0)
        neighbor_slot = tl.load(slot_index + seed * num_nodes + neighbor, is_new, 0)
        neighbor_degree = tl.load(node_degree + neighbor, is_new, 1.0)
        tl.store(degree + row + slot, neighbor_degree, is_new & (neighbor_slot == slot))
        received_mass = damping * tl.load(sent_mass + row + slot, is_new, 0.0) / neighbor_degree
        tl.atomic_add(residual + row + neighbor_slot, received_mass, is_new, sem="relaxed")
        start += tl.num_programs(1) * BLOCK
