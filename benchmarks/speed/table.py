"""Prints the table of one graph, and the rows of the growth table."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.common import print_header, print_row
from benchmarks.measurement import measure_call
from benchmarks.speed.commands import IMPORT_FEATURE, measure_commands
from benchmarks.speed.python_api import measure_python_api
from benchmarks.speed.result import FeatureResult
from benchmarks.speed.roofline import Roofline
from benchmarks.speed.workspace import Workspace
from benchmarks.synthetic_ogb import generate_graph
from oneshot.data import load_dataset

SYNTHETIC_PREFIX = "synthetic-"  # Followed by the size, as a fraction of ogbl-wikikg2.
MAX_SECONDS_AS_MILLISECONDS = 0.9995  # A longer duration would round to 1e+03 ms.


def format_duration(seconds: float) -> str:
    """Formats a duration with three significant digits, in seconds or milliseconds."""
    if seconds >= MAX_SECONDS_AS_MILLISECONDS:
        return f"{seconds:.3g} s"
    return f"{1000 * seconds:.3g} ms"


def print_result(result: FeatureResult) -> None:
    """Prints one row of a graph's table."""
    baseline_cell = ""
    if result.baseline is not None:
        baseline_cell = f"{result.baseline.name}, {result.baseline.seconds / result.seconds:.1f}x our time"
    print_row(
        result.feature,
        format_duration(result.seconds),
        result.unit,
        f"{result.peak_bytes / 1e9:.2f}",
        f"{result.seconds / result.bound_seconds:,.1f}",
        baseline_cell,
    )


def measure_graph(
    name: str,
    data_directory: Path | None,
    roofline: Roofline,
    include_commands: bool,
    include_first_use: bool,
) -> dict[str, FeatureResult]:
    """Measures all features on one graph, and prints its table. Call it in a new process.

    Args:
        name: A dataset name, or `SYNTHETIC_PREFIX` followed by a scale.
        data_directory: The directory of the named datasets.
        roofline: The peak rates of this machine.
        include_commands: Time the command line as well as the Python API.
        include_first_use: Also time some commands with an empty Numba cache.

    Returns:
        The results by feature, excluding the time and memory of the imports.
    """
    import_seconds = 0.0  # The times of the Python API include no imports.
    _, import_bytes = measure_call(lambda: None)
    if name.startswith(SYNTHETIC_PREFIX):
        graph = generate_graph(float(name.removeprefix(SYNTHETIC_PREFIX)))
    else:
        graph = load_dataset(name, data_dir=data_directory)
    print(f"\n### {name}: {graph.num_entities:,} entities, {len(graph.train):,} triples\n")
    print_header("Feature", "Time", "Per", "Peak GB", "Time / roofline bound", "Baseline")

    net_results = {}
    with tempfile.TemporaryDirectory() as temporary_path:
        workspace = Workspace(Path(temporary_path))
        workspace.write_inputs(graph)
        del graph  # Otherwise it would count toward every peak.
        results = measure_python_api(workspace, roofline)
        if include_commands:
            results = itertools.chain(results, measure_commands(workspace, include_first_use))
        for result in results:
            print_result(result)
            if result.feature == IMPORT_FEATURE:  # It precedes all commands.
                import_seconds = result.seconds
                import_bytes = result.peak_bytes
            else:
                net_results[result.feature] = replace(
                    result,
                    seconds=result.seconds - import_seconds,
                    peak_bytes=result.peak_bytes - import_bytes,
                )
    return net_results


def print_growth_rows(
    small_results: dict[str, FeatureResult], large_results: dict[str, FeatureResult]
) -> None:
    """Prints the ratios of time, peak memory and baseline time, for each feature that both graphs have."""
    for feature, small in small_results.items():
        large = large_results.get(feature)
        if large is None:
            continue
        baseline_cell = ""
        if small.baseline is not None and large.baseline is not None:
            baseline_cell = f"{large.baseline.seconds / small.baseline.seconds:.1f}x"
        time_ratio = large.seconds / small.seconds
        memory_ratio = large.peak_bytes / small.peak_bytes
        print_row(feature, f"{time_ratio:.1f}x", f"{memory_ratio:.1f}x", baseline_cell)
