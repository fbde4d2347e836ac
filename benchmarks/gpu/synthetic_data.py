"""The synthetic wikikg2, which one part of the GPU benchmark generates and several others read."""

from collections.abc import Iterator

import numpy as np

from benchmarks import synthetic_ogb
from benchmarks.gpu.job import Job, Measurement
from oneshot.data import KnowledgeGraph
from tests.support.synthetic_graph import NUM_RELATIONS, generate_wikidata_like_splits

SYNTHETIC_DATA_FILE = "wikikg2.npz"


def write_synthetic_wikikg2(job: Job) -> Iterator[Measurement]:
    """Generates the triples, and saves them in the job's work directory."""
    num_entities, splits = generate_wikidata_like_splits(2e-4 if job.tiny else 1)
    np.savez(job.work_directory / SYNTHETIC_DATA_FILE, num_entities=num_entities, **splits)
    yield Measurement("training triples", len(splits["train"]))


def load_synthetic_wikikg2(job: Job) -> KnowledgeGraph:
    """Reads the graph that `write_synthetic_wikikg2` saved."""
    splits = dict(np.load(job.work_directory / SYNTHETIC_DATA_FILE))
    num_entities = int(splits.pop("num_entities"))
    return synthetic_ogb.build_numbered_graph(num_entities, NUM_RELATIONS, **splits)
