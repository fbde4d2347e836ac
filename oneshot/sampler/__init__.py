"""Sampling one personalized-PageRank subgraph around each seed."""

from oneshot.sampler.ppr_loader import PPRLoader
from oneshot.sampler.ppr_sampler import PPRSampler

__all__ = ["PPRLoader", "PPRSampler"]
