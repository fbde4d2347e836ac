"""The parts of the GPU benchmark, by the names that `--parts` accepts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from benchmarks.gpu import checks, synthetic_data, targets
from benchmarks.gpu.job import Job, Measurement


class Part(NamedTuple):
    """A function that yields measurements, and the timeout of its process."""

    function: Callable[[Job], Iterator[Measurement]]
    timeout_seconds: float


SYNTHETIC_DATA_PART = "stand-in"  # The wikikg2 parts read the file that this part writes.

# These measure no times, so they run concurrently.
UNTIMED_PARTS = {
    "kernels": Part(checks.check_kernels, 180),
    "sampler": Part(checks.check_sampler, 180),
    "models": Part(checks.check_models, 180),
    "runs": Part(checks.check_runs, 180),
    SYNTHETIC_DATA_PART: Part(synthetic_data.write_synthetic_wikikg2, 180),
}
TIMED_PARTS = {
    "operator": Part(targets.measure_operator, 50),
    "wn18rr": Part(targets.measure_wn18rr_run, 120),
    "wikikg2-rv": Part(
        partial(targets.measure_wikikg2_steps, overrides={"node_ratio": 0.1}, target_throughput=300), 90
    ),
    "wikikg2-2000": Part(
        partial(targets.measure_wikikg2_steps, overrides={"max_nodes": 2000}, target_throughput=20_000), 90
    ),
    "paper-step": Part(targets.measure_paper_step, 40),
    "wn18rr-steps": Part(targets.measure_wn18rr_steps, 40),
    "wikikg2-256": Part(
        partial(targets.measure_wikikg2_steps, overrides={"max_nodes": 2000, "batch_size": 256}), 90
    ),
    "wikikg2-chunk": Part(checks.check_full_chunk, 60),
    "wikikg2-run": Part(targets.measure_wikikg2_run, 120),
    "selfhier-steps": Part(targets.measure_selfhier_steps, 60),
}
PARTS = UNTIMED_PARTS | TIMED_PARTS
