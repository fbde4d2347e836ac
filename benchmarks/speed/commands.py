"""Times each command on one graph, in a new process."""

import tempfile
from collections.abc import Iterator

from benchmarks.measurement import measure_program
from benchmarks.speed.result import FeatureResult
from benchmarks.speed.workspace import (
    NUM_EVALUATED_TRIPLES,
    NUM_SELFHIER_STEPS,
    NUM_TRAINING_STEPS,
    Workspace,
    read_triples,
)

CLI_PROGRAM = "from oneshot.cli import main; main()"
IMPORT_FEATURE = "`import torch`"
NUM_COVERAGE_TRIPLES = 50
# The target for `predict` is relative to `import torch`, so both are the fastest of this many runs.
NUM_STARTUP_REPEATS = 3


def build_train_arguments(workspace: Workspace, run_name: str, num_steps: int) -> list[object]:
    """Returns the arguments of `oneshot train` for a new run directory in the workspace."""
    path_arguments = ["--dataset", workspace.graph_directory, "--out", workspace.directory / run_name]
    return ["train", *path_arguments, "--steps", num_steps, "--device", "cpu"]


def build_commands(workspace: Workspace) -> dict[str, list[object]]:
    """Returns the arguments of each command, by the name of its row."""
    first_query = read_triples(workspace.queries_path).iloc[0]
    query_arguments = [f"--head={first_query['head']}", f"--relation={first_query['relation']}"]
    run_path = workspace.gnn_run_path
    evaluate_arguments = ["--limit", NUM_EVALUATED_TRIPLES, "--device", "cpu"]
    batch_arguments = ["--queries", workspace.queries_path, "--out", workspace.directory / "out.csv"]
    coverage_arguments = ["--dataset", workspace.graph_directory, "--limit", NUM_COVERAGE_TRIPLES]
    train_gnn = build_train_arguments(workspace, "cli-gnn", NUM_TRAINING_STEPS)
    train_selfhier = build_train_arguments(workspace, "cli-selfhier", NUM_SELFHIER_STEPS)
    train_selfhier += ["--model", "selfhier", "--set", "verification=0"]
    return {
        f"train --steps {NUM_TRAINING_STEPS}": train_gnn,
        f"evaluate --limit {NUM_EVALUATED_TRIPLES}": ["evaluate", run_path, *evaluate_arguments],
        "predict": ["predict", run_path, *query_arguments],
        "predict --queries": ["predict", run_path, *batch_arguments],
        "predict --facts": ["predict", run_path, *query_arguments, "--facts", workspace.extra_triples_path],
        "explain": ["explain", run_path, *query_arguments],
        f"coverage --limit {NUM_COVERAGE_TRIPLES}": ["coverage", *coverage_arguments],
        f"train --model selfhier --steps {NUM_SELFHIER_STEPS}": train_selfhier,
        "explain, SelfHier": ["explain", workspace.selfhier_run_path, *query_arguments],
    }


def measure_commands(workspace: Workspace, include_first_use: bool) -> Iterator[FeatureResult]:
    """Yields the result of importing PyTorch, which is the lower bound of a command, and then each command's.

    Args:
        workspace: Contains the inputs, and the runs of `measure_python_api`.
        include_first_use: Also time some commands with an empty Numba cache, as after an installation.
    """
    import_seconds, import_bytes = min(measure_program("import torch") for _ in range(NUM_STARTUP_REPEATS))
    yield FeatureResult(IMPORT_FEATURE, "command", import_seconds, import_bytes, import_seconds)

    commands = build_commands(workspace)
    for name, arguments in commands.items():
        repeats = NUM_STARTUP_REPEATS if name == "predict" else 1
        seconds, peak_bytes = min(measure_program(CLI_PROGRAM, *arguments) for _ in range(repeats))
        yield FeatureResult(f"`{name}`", "command", seconds, peak_bytes, import_seconds)
    if not include_first_use:
        return

    first_use_commands = {"train": build_train_arguments(workspace, "cli-first-use", NUM_TRAINING_STEPS)}
    first_use_commands |= {name: commands[name] for name in ("predict", "explain", "explain, SelfHier")}
    for name, arguments in first_use_commands.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            seconds, peak_bytes = measure_program(CLI_PROGRAM, *arguments, NUMBA_CACHE_DIR=cache_directory)
        yield FeatureResult(f"`{name}`, first use", "command", seconds, peak_bytes, import_seconds)
