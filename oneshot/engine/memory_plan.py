"""Estimates the peak host memory of a job, and the number of threads that fit into the available memory."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np
import psutil
import torch

from oneshot.data import KnowledgeGraph
from oneshot.engine.families import get_model_family
from oneshot.engine.settings import Settings
from oneshot.errors import OneshotError
from oneshot.features.candidate_features import FLOAT32_BYTES
from oneshot.formatting import format_memory_shortage
from oneshot.models import Predictor
from oneshot.models.micro_batch import MAX_MICRO_BATCH_BYTES, estimate_query_bytes
from oneshot.ops.subgraph import estimate_edge_count
from oneshot.runtime.distributed import get_torchrun_rank
from oneshot.runtime.memory import AvailableMemory, get_available_memory

# Together, these estimates are about 20% above the measured peaks on a synthetic graph of wikikg2's size.
LIBRARY_BYTES = 600e6
# The graph and its indexes, for training and for validation.
BYTES_PER_TRIPLE = 240
BYTES_PER_ENTITY = 200
# What each thread holds: its PPR state, and the subgraphs and activations of one chunk of queries.
THREAD_BYTES_PER_ENTITY = 100
BYTES_PER_SUBGRAPH_EDGE = 16
QUERIES_PER_CHUNK = 16  # The chunk size of the default PPR solver on the CPU.
ACTIVATION_SAFETY_FACTOR = 1.5
# The weights, their average, Adam's two moments, the last step's gradient, and two partial sums of the next.
# In addition, each chunk of a batch holds its own gradient until all are summed.
PARAMETER_COPIES = 7
THREAD_PARAMETER_COPIES = 2  # A micro-batch's gradient, and its sum with those of the earlier ones.


@dataclass(frozen=True)
class MemoryPlan:
    """The result of `plan_memory`.

    Attributes:
        peak_bytes: The estimated peak memory of the job with `num_threads` threads.
        num_threads: The largest number of threads, up to PyTorch's, that fits into the available memory.
    """

    peak_bytes: float
    num_threads: int


def plan_memory(
    model: Predictor, graph: KnowledgeGraph, settings: Settings, *, check: bool = True
) -> MemoryPlan:
    """Plans the memory of training, which is also an upper bound for evaluation.

    Args:
        model: The model, on the device that the job runs on. Only a CPU job is limited to fewer threads.
        graph: The graph to train on.
        settings: The settings of the run.
        check: Whether to raise an error if the job does not fit even with one thread.
    """
    num_triples = len(graph.train)
    family = get_model_family(settings.model)
    cost = family.estimate_cost(settings, graph)
    subgraph_bytes, subgraph_hint = _estimate_largest_subgraphs(model, graph, settings)
    # The relation tables of each layer are most of the parameters if the graph has many relations.
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    num_chunks = math.ceil(settings.batch_size / QUERIES_PER_CHUNK)
    num_parameter_copies = PARAMETER_COPIES + num_chunks + THREAD_PARAMETER_COPIES
    parameter_hint = "Lower --set batch_size." if num_chunks > PARAMETER_COPIES else family.parameter_hint
    # One more thread can also mean one more chunk.
    thread_bytes = subgraph_bytes + (THREAD_PARAMETER_COPIES + 1) * parameter_bytes
    base_bytes = LIBRARY_BYTES + BYTES_PER_TRIPLE * num_triples + BYTES_PER_ENTITY * graph.num_entities

    # The parts that a setting can reduce, each with the sentence that says how.
    reducible_parts = [
        (subgraph_hint, subgraph_bytes),
        (parameter_hint, num_parameter_copies * parameter_bytes),
    ]
    for feature in model.features:
        index_bytes = feature.estimate_index_bytes(graph.num_entities, num_triples)
        table_bytes = FLOAT32_BYTES * feature.count_parameters(graph.num_entities, graph.num_relations)
        reducible_parts.append((feature.disable_hint, index_bytes + table_bytes))
    reducible_parts += cost.bytes_by_hint.items()
    required_bytes = base_bytes + sum(num_bytes for _, num_bytes in reducible_parts)

    num_threads = torch.get_num_threads()
    if model.device.type == "cpu":
        available_bytes, limit_description = _get_job_memory(base_bytes + parameter_bytes)
        if check and required_bytes > available_bytes:
            hint, _ = max(reducible_parts, key=lambda part: part[1])
            if base_bytes >= available_bytes:
                hint = "The graph and the libraries alone need more. Add memory, or use fewer triples."
            shortage = format_memory_shortage("This job", required_bytes, available_bytes)
            raise OneshotError(f"{shortage}{limit_description} {hint}")
        num_extra_threads = (available_bytes - required_bytes) // thread_bytes
        num_threads = int(np.clip(1 + num_extra_threads, 1, num_threads))
    return MemoryPlan(required_bytes + (num_threads - 1) * thread_bytes, num_threads)


def _estimate_largest_subgraphs(
    model: Predictor, graph: KnowledgeGraph, settings: Settings
) -> tuple[float, str]:
    """Estimates one thread's memory for the relation with the largest subgraphs, and says how to lower it."""
    cost = get_model_family(settings.model).estimate_cost(settings, graph)
    estimates = [(_estimate_subgraph_bytes(model, graph, settings), cost.subgraph_hint)]
    for relation_name, ratios_by_side in settings.relation_ratios.items():
        for node_ratio, edge_ratio in ratios_by_side.values():
            relation_settings = replace(
                settings, node_ratio=node_ratio, max_nodes=None, edge_ratio=edge_ratio
            )
            hint = (
                f"Lower relation_ratios[{relation_name!r}], or replace all of them with --rv or --max-nodes."
            )
            estimates.append((_estimate_subgraph_bytes(model, graph, relation_settings), hint))
    return max(estimates, key=lambda estimate: estimate[0])


def _estimate_subgraph_bytes(model: Predictor, graph: KnowledgeGraph, settings: Settings) -> float:
    """Estimates the memory that one training thread holds for the queries of its chunk."""
    num_triples = len(graph.train)
    num_nodes = settings.get_subgraph_size(graph.num_entities)
    query_bytes = estimate_query_bytes(model, num_nodes, num_triples / graph.num_entities)
    query_bytes += get_model_family(settings.model).estimate_cost(settings, graph).extra_bytes_per_query
    # A micro-batch is a whole chunk if that fits the limit, and never less than one query.
    micro_batch_bytes = max(query_bytes, min(MAX_MICRO_BATCH_BYTES, QUERIES_PER_CHUNK * query_bytes))
    num_induced_edges = estimate_edge_count(num_nodes, graph.num_entities, num_triples)
    num_edges = min(settings.edge_ratio * num_triples, num_induced_edges)
    subgraph_bytes = QUERIES_PER_CHUNK * BYTES_PER_SUBGRAPH_EDGE * num_edges
    solver_bytes = THREAD_BYTES_PER_ENTITY * graph.num_entities
    return ACTIVATION_SAFETY_FACTOR * micro_batch_bytes + subgraph_bytes + solver_bytes


def _get_job_memory(allocated_bytes: float) -> AvailableMemory:
    """Returns this process's available memory, plus the part of `allocated_bytes` that it already holds."""
    local_world_size = 1 if get_torchrun_rank() is None else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    available = get_available_memory(local_world_size)
    resident_bytes = psutil.Process().memory_info().rss
    return available._replace(num_bytes=available.num_bytes + min(resident_bytes, allocated_bytes))
