"""Measures the time and memory of one training run on a large graph: python -m benchmarks.scale --data-dir D

The first invocation converts the dataset, so run it again to measure a start from the converted files. Times
count from before the imports. The throughput excludes validation and the first step, which may compile
kernels.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

START_TIME = time.monotonic()

import oneshot  # noqa: E402
from oneshot.engine.config_loader import parse_assignments  # noqa: E402


def get_peak_bytes() -> int:
    """Returns the peak resident memory of this process, including memory-mapped files."""
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class TimelineReporter(oneshot.Reporter):
    """Prints each event with the elapsed time and the peak memory, and sums the durations of the steps."""

    def __init__(self) -> None:
        self.num_timed_steps = 0
        self.total_step_seconds = 0.0
        self._step_start_time = 0.0

    def note(self, text: str) -> None:
        elapsed_seconds = time.monotonic() - START_TIME
        print(f"{elapsed_seconds:6.1f} s, peak {get_peak_bytes() / 1e9:.1f} GB: {text}", flush=True)

    def step(self, progress: float, step: int, loss: float, seconds_left: float | None) -> None:
        if step == 1:
            self.note("The first step has ended.")
        else:
            self.num_timed_steps += 1
            self.total_step_seconds += time.monotonic() - self._step_start_time
        self._step_start_time = time.monotonic()

    def validated(self, row: dict[str, float]) -> None:
        self.note(f"Step {row['step']:,}: MRR {row['valid_mrr']:.3f} on {row['valid_queries']:,} queries.")
        self._step_start_time = time.monotonic()


def main() -> None:
    """Prints the timeline of a run, its training throughput and its metrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="ogbl-wikikg2")
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--rv", type=float, help="The setting node_ratio.")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--split", default="test")
    parser.add_argument("--limit", type=int, default=2000)
    args = parser.parse_args()
    reporter = TimelineReporter()
    overrides = {"node_ratio": args.rv, "minutes": args.minutes} | parse_assignments(args.set)
    with tempfile.TemporaryDirectory() as output_directory:
        run = oneshot.train(
            args.dataset,
            data_dir=args.data_dir,
            out=output_directory,
            device="cpu",
            reporter=reporter,
            **overrides,
        )
        num_queries = reporter.num_timed_steps * run.settings.batch_size
        queries_per_second = num_queries / reporter.total_step_seconds if num_queries else 0.0
        reporter.note(f"Trained at {queries_per_second:,.2f} queries per second.")
        reporter.note(str(run.evaluate(args.split, limit=args.limit).to_dict()))


if __name__ == "__main__":
    main()
