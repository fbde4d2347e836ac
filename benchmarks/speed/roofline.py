"""Roofline bounds: the time that a job's memory traffic and arithmetic take at this machine's peak rates."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import measure_seconds
from oneshot.features import GraphContext
from oneshot.models import Predictor
from oneshot.ops.indexing import get_unique_ids
from oneshot.ops.ppr_gauss_seidel import GaussSeidelSolver
from oneshot.ops.ppr_push import LocalPushSolver, get_edge_budget
from oneshot.sampler import PPRSampler

NUM_COPIED_FLOATS = 2**25  # 128 MiB, so that the copy runs from main memory.
MATRIX_SIZE = 1024
NUM_SWEEPS = 10  # The assumed number of Gauss-Seidel sweeps for one seed.
BYTES_PER_SWEPT_ENTRY = 4  # One float for each endpoint of each edge.
BYTES_PER_PUSHED_EDGE = 12  # Three 32-bit values.
ROWS_PER_MESSAGE = 2  # A message reads the state of its source and updates that of its target.
PASSES_PER_TRAINING_STEP = 3  # The backward pass costs two forward passes.
NUM_SAMPLE_QUERIES = 16


@dataclass(frozen=True)
class Roofline:
    """The peak rates of this machine. All estimates are in seconds.

    Attributes:
        bytes_per_second: Bytes read or written per second in a large copy.
        flops_per_second: Floating-point operations per second in a large matrix product.
    """

    bytes_per_second: float
    flops_per_second: float

    @classmethod
    def measure_machine(cls) -> Self:
        """Measures both rates on all of PyTorch's threads."""
        buffers = torch.rand(2, NUM_COPIED_FLOATS)
        matrix = torch.rand(MATRIX_SIZE, MATRIX_SIZE)
        copy_seconds = measure_seconds(lambda: buffers[0].copy_(buffers[1]), repeats=5)
        matmul_seconds = measure_seconds(lambda: matrix @ matrix, repeats=9)
        return cls(buffers.nbytes / copy_seconds, 2 * MATRIX_SIZE**3 / matmul_seconds)

    def estimate_transfer(self, num_bytes: float) -> float:
        """Estimates the time to read or write `num_bytes` once."""
        return num_bytes / self.bytes_per_second

    def estimate_sampling(self, sampler: PPRSampler) -> float:
        """Estimates the time of personalized PageRank for one seed, by pushing or by sweeps."""
        solver = sampler.solver
        if isinstance(solver, LocalPushSolver):
            return self.estimate_transfer(BYTES_PER_PUSHED_EDGE * get_edge_budget(sampler.k))
        if isinstance(solver, GaussSeidelSolver):
            return self.estimate_transfer(BYTES_PER_SWEPT_ENTRY * NUM_SWEEPS * len(solver.indices))
        raise TypeError(f"sampler must use the push or sweeps solver, got {type(solver).__name__}")

    def estimate_query(
        self, model: Predictor, context: GraphContext, queries: np.ndarray, *, is_training: bool
    ) -> float:
        """Estimates the time of one query: sampling, matrix products and the memory traffic of messages.

        Args:
            model: The predictor.
            context: The message-passing graph.
            queries: Entity, relation (counting inverses) and answer ids, shape [num_queries, 3]. The estimate
                is the mean over the first `NUM_SAMPLE_QUERIES`.
            is_training: Include the backward pass, and score only the entities of the subgraphs.
        """
        entity, relation = queries[:NUM_SAMPLE_QUERIES, :2].T.copy()
        sampled_queries = context.sample_subgraphs(entity, relation)
        if is_training:
            candidate_ids = get_unique_ids(context.num_entities, sampled_queries.subgraphs.n_id)
        else:
            candidate_ids = context.entity_ids
        batch = model.build_batch(context, sampled_queries, candidate_ids)
        candidate_embeddings = model.embed_candidates(context, candidate_ids)
        with torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
            model(batch, candidate_embeddings)

        num_messages = sum(len(edges.source) for edges in batch.layout.layers)
        message_bytes = ROWS_PER_MESSAGE * num_messages * candidate_embeddings[0].nbytes
        arithmetic_seconds = flop_counter.get_total_flops() / self.flops_per_second
        forward_seconds = arithmetic_seconds + self.estimate_transfer(message_bytes)
        num_passes = PASSES_PER_TRAINING_STEP if is_training else 1
        return self.estimate_sampling(context.sampler) + num_passes * forward_seconds / len(sampled_queries)
