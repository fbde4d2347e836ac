"""Command-line options, timing and table output that the benchmarks share."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from datetime import date
from pathlib import Path

import torch


def create_parser(description: str | None, datasets: list[str]) -> argparse.ArgumentParser:
    """Creates a parser with the options of every benchmark. `datasets` is the default of `--datasets`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--datasets", nargs="+", default=datasets)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    return parser


def measure_seconds(function: Callable[[], object], repeats: int) -> float:
    """Returns the median duration of `repeats` calls. The caller is responsible for any warm-up."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def print_header(*columns: str) -> None:
    """Prints the date and the environment, and then the header of a Markdown table."""
    num_threads = torch.get_num_threads()
    print(f"{date.today()}, {platform.machine()}, {num_threads} threads, torch {torch.__version__}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: str) -> None:
    """Prints one row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)
