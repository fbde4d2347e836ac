"""Times every feature through the Python API and the command line, on Linux: python -m benchmarks.speed

It prints a table for each graph, and then each feature's growth from a synthetic graph to one of ten times
the size. Every graph is passed as a plain directory, so no tuned settings apply.
"""

import argparse
from pathlib import Path

from benchmarks.common import print_header
from benchmarks.measurement import run_in_new_process
from benchmarks.speed.roofline import Roofline
from benchmarks.speed.table import SYNTHETIC_PREFIX, measure_graph, print_growth_rows

DEFAULT_DATASETS = ["family", "WN18RR", "YAGO3-10-partial", "Hetionet-partial"]
GROWTH_FACTOR = 10


def main() -> None:
    """Prints the roofline rates, the table of each graph and the growth table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", default=DEFAULT_DATASETS)
    parser.add_argument(
        "--scale",
        type=float,
        default=0.01,
        help="The size of the smaller synthetic graph, as a fraction of ogbl-wikikg2. 0 skips both.",
    )
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--no-commands", action="store_true", help="Time only the Python API.")
    args = parser.parse_args()
    roofline = Roofline.measure_machine()
    print(
        f"Roofline: {roofline.bytes_per_second / 1e9:.0f} GB/s and "
        f"{roofline.flops_per_second / 1e9:.0f} GFLOP/s.",
        flush=True,
    )

    scales = [args.scale, GROWTH_FACTOR * args.scale] if args.scale else []
    synthetic_names = [f"{SYNTHETIC_PREFIX}{scale:g}" for scale in scales]
    include_commands = not args.no_commands
    results_by_graph = {}
    for index, name in enumerate(args.datasets + synthetic_names):
        include_first_use = index == 0  # Compiling the kernels takes the same time on every graph.
        results_by_graph[name] = run_in_new_process(
            measure_graph, name, args.data_dir, roofline, include_commands, include_first_use
        )
    if synthetic_names:
        small_name, large_name = synthetic_names
        print("\n### Growth at ten times the size, excluding imports\n")
        print_header("Feature", "Time", "Peak memory", "Baseline time")
        print_growth_rows(results_by_graph[small_name], results_by_graph[large_name])


if __name__ == "__main__":
    main()
