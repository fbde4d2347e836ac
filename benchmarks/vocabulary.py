"""Times SelfHier with the subgraph vocabulary and with the full vocabulary: python -m benchmarks.vocabulary

It times a whole training step and the ranking of validation tails, with all other settings at their defaults.
`entity_tokens=table` gives the paper's entity tokens. All queries share those, so scoring the full vocabulary
is one matrix product.
"""

import statistics
import tempfile
import time
from pathlib import Path

import oneshot
from benchmarks.common import create_parser, measure_seconds, print_header, print_row

NUM_STEPS = 40
NUM_VALIDATION_TRIPLES = 128


class StepTimer(oneshot.Reporter):
    """Records the duration of each step, except the first and those after a validation and its checkpoint."""

    def __init__(self) -> None:
        self.durations: list[float] = []
        self._step_start_time: float | None = None

    def step(self, progress: float, step: int, loss: float, seconds_left: float | None) -> None:
        now = time.perf_counter()
        if self._step_start_time is not None:
            self.durations.append(now - self._step_start_time)
        self._step_start_time = now

    def validated(self, row: dict[str, float]) -> None:
        self._step_start_time = None


def measure_vocabulary(
    dataset: str, data_directory: Path | None, *, entity_tokens: str, vocabulary: str, repeats: int
) -> tuple[float, float]:
    """Returns the median milliseconds of a training step, and the milliseconds to decode one query."""
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output_directory:
        run = oneshot.train(
            dataset,
            out=output_directory,
            data_dir=data_directory,
            device="cpu",
            reporter=timer,
            model="selfhier",
            steps=NUM_STEPS,
            verification=0,
            entity_tokens=entity_tokens,
            vocabulary=vocabulary,
        )
    num_queries = len({(head, relation) for head, relation, _ in run.graph.valid[:NUM_VALIDATION_TRIPLES]})
    decoding_seconds = measure_seconds(
        lambda: run.evaluate("valid", side="tail", limit=NUM_VALIDATION_TRIPLES), repeats
    )
    return 1000 * statistics.median(timer.durations), 1000 * decoding_seconds / num_queries


def main() -> None:
    """Prints a row for each graph and type of entity token, in milliseconds."""
    args = create_parser(__doc__, ["NELL23K"]).parse_args()
    print_header(
        "Graph", "Entity tokens", "Step: full", "subgraph", "ratio", "Query: full", "subgraph", "ratio"
    )
    for dataset in args.datasets:
        for entity_tokens in ("gnn", "table"):
            options = {"entity_tokens": entity_tokens, "repeats": args.repeats}
            full_times = measure_vocabulary(dataset, args.data_dir, vocabulary="full", **options)
            subgraph_times = measure_vocabulary(dataset, args.data_dir, vocabulary="subgraph", **options)
            cells = []
            for full_time, subgraph_time in zip(full_times, subgraph_times, strict=True):
                cells += [f"{full_time:.1f}", f"{subgraph_time:.1f}", f"{full_time / subgraph_time:.1f}x"]
            print_row(dataset, entity_tokens, *cells)


if __name__ == "__main__":
    main()
