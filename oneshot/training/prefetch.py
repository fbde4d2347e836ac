"""Subgraph sampling for the batches of a masking round."""

import numpy as np

from oneshot.features import SampledQueries
from oneshot.runtime.device import CPU
from oneshot.runtime.distributed import DistributedContext
from oneshot.training.edge_masking import MaskingRound


class SubgraphPrefetcher:
    """Samples subgraphs for several batches at once on a GPU, which one batch would leave mostly idle.

    On the CPU, each thread samples its own chunk on demand.

    Args:
        masking_round: The round whose batches are sampled.
        distributed: Selects this process's slice of each batch.
    """

    def __init__(self, masking_round: MaskingRound, distributed: DistributedContext) -> None:
        self.masking_round = masking_round
        self.distributed = distributed
        self._prefetched: dict[int, SampledQueries] = {}

    def sample_chunk(self, batch_index: int, chunk: slice) -> SampledQueries:
        """Returns the queries `batches[batch_index][chunk]` with their subgraphs.

        `chunk` must come from the context's `ChunkRunner`. Prefetching happens only if at least two local
        slices fit in one chunk, so in that case `chunk` is this process's whole slice of the batch.
        """
        context = self.masking_round.context
        batch = self.masking_round.batches[batch_index]
        local_slice = self.distributed.get_local_slice(len(batch))
        num_batches = context.chunk_runner.chunk_size // (local_slice.stop - local_slice.start)
        if context.device == CPU or num_batches < 2:
            self._prefetched = {}
            return self._sample_subgraphs(batch[chunk])
        if batch_index not in self._prefetched:
            self._prefetch_batches(batch_index, num_batches)
        return self._prefetched[batch_index]

    def _prefetch_batches(self, first_index: int, num_batches: int) -> None:
        self._prefetched = {}  # Free the previous subgraphs before sampling more.
        batches = self.masking_round.batches[first_index : first_index + num_batches]
        local_batches = [batch[self.distributed.get_local_slice(len(batch))] for batch in batches]
        queries = self._sample_subgraphs(np.concatenate(local_batches))
        start = 0
        for batch_index, local_batch in enumerate(local_batches, first_index):
            self._prefetched[batch_index] = queries[start : start + len(local_batch)]
            start += len(local_batch)

    def _sample_subgraphs(self, query_indices: np.ndarray) -> SampledQueries:
        entity, relation = self.masking_round.targets.unique_queries[:, query_indices]
        return self.masking_round.context.sample_subgraphs(entity, relation)
