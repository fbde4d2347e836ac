"""A DataLoader of PPR subgraphs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from oneshot.sampler.ppr_sampler import PPRSampler, Seeds

if TYPE_CHECKING:
    from torch_geometric.data import Batch


class PPRLoader(DataLoader):
    """Iterates over mini-batches of seeds, and yields the `Batch` that a `PPRSampler` returns for each.

    Each batch also has `input_id` [B], the positions of its seeds in `seeds`, for looking up labels.

    Args:
        ppr_sampler: Samples the subgraphs.
        seeds: The node ids to iterate over. Default: every node.
        batch_size: The number of seeds in a batch.
        kwargs: Passed to `torch.utils.data.DataLoader`, such as `shuffle` and `num_workers`.
    """

    def __init__(
        self, ppr_sampler: PPRSampler, seeds: Seeds | None = None, batch_size: int = 32, **kwargs: Any
    ) -> None:
        if seeds is None:
            seeds = torch.arange(ppr_sampler.num_nodes)
        seed_ids = torch.atleast_1d(torch.as_tensor(seeds))
        input_ids: Any = range(len(seed_ids))
        super().__init__(input_ids, batch_size, collate_fn=_Collater(ppr_sampler, seed_ids), **kwargs)


class _Collater:
    """Samples one batch. It is a class rather than a closure, so that spawned workers can unpickle it."""

    def __init__(self, sampler: PPRSampler, seeds: Tensor) -> None:
        self.sampler = sampler
        self.seeds = seeds

    def __call__(self, input_ids: list[int]) -> "Batch":
        batch = self.sampler(self.seeds[input_ids])
        batch.input_id = torch.tensor(input_ids, device=self.sampler.device)
        return batch
