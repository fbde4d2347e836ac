"""How many queries fit in memory in one forward and backward pass."""

import numpy as np

from oneshot.features import GraphContext
from oneshot.features.candidate_features import FLOAT32_BYTES
from oneshot.models.predictor import Predictor
from oneshot.ops.dispatch import has_triton
from oneshot.ops.subgraph import estimate_edge_count
from oneshot.runtime.device import CPU, get_memory_budget

MAX_MICRO_BATCH_BYTES = 400e6  # The memory limit of one CPU thread, unless a single query needs more.
SCORE_BYTES_PER_CANDIDATE = 28  # One query's scores, and the copies that the loss or the ranking makes.
GPU_LAYOUT_BYTES_PER_EDGE = 150  # The temporary tensors that sort one query's edges by hop.
# Each triple gives two directed edges, and subgraphs are about twice as dense as the whole graph.
SUBGRAPH_EDGES_PER_TRIPLE = 4


def get_micro_batch_size(
    model: Predictor, context: GraphContext, num_candidates: int = 0, extra_bytes_per_query: float = 0
) -> int:
    """Returns the number of queries that one CPU thread, or one GPU, passes through the model at a time.

    Args:
        model: The model, on the context's device.
        context: The message-passing graph.
        num_candidates: The number of candidates that each query scores. 0 means that the candidates are
            about the nodes of the micro-batch's subgraphs.
        extra_bytes_per_query: The memory that each query needs in addition to the GNN and its features.

    Returns:
        The context's chunk size, or fewer if that many queries exceed the memory limit, but at least 1.
    """
    num_nodes = context.max_subgraph_nodes
    chunk_size = context.chunk_runner.chunk_size
    triples_per_entity = context.num_triples / context.num_entities
    bytes_per_query = estimate_query_bytes(model, num_nodes, triples_per_entity) + extra_bytes_per_query

    available_bytes = MAX_MICRO_BATCH_BYTES
    if has_triton(context.device):
        available_bytes = get_memory_budget(context.device)
        # Micro-batches are large on a GPU, and each query scores the nodes of all their subgraphs.
        num_candidates = num_candidates or min(chunk_size * num_nodes, context.num_entities)
        num_edges = estimate_edge_count(num_nodes, context.num_entities, context.num_triples)
        bytes_per_query += GPU_LAYOUT_BYTES_PER_EDGE * num_edges

    bytes_per_query += SCORE_BYTES_PER_CANDIDATE * num_candidates
    bytes_per_query += sum(feature.estimate_bytes(context, num_candidates) for feature in model.features)
    # The estimate is 0 for a model that does not set `floats_per_node`.
    return int(np.clip(available_bytes // max(bytes_per_query, 1), 1, chunk_size))


def estimate_query_bytes(model: Predictor, num_nodes: int, triples_per_entity: float) -> float:
    """Estimates the memory of the activations that message passing stores for one query.

    Args:
        model: The model, on the device where it will run.
        num_nodes: The number of nodes in the query's subgraph.
        triples_per_entity: The number of triples divided by the number of entities in the whole graph.
    """
    floats_per_node = model.floats_per_node
    has_kernels = model.device == CPU or has_triton(model.device)
    if not (model.has_fused_layers and has_kernels):
        edges_per_node = round(SUBGRAPH_EDGES_PER_TRIPLE * triples_per_entity)
        floats_per_node *= 1 + edges_per_node
    return FLOAT32_BYTES * num_nodes * model.num_layers * floats_per_node
