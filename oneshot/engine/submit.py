"""The `submit` workflow: ten seeds on an OGB dataset, and the summary that the leaderboard asks for."""

import json
import os
import platform
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout

from oneshot.data import KnowledgeGraph, known_name, load_dataset
from oneshot.data.datasets.ogb import OGB_DATASETS
from oneshot.data.serialization import load_graph, save_graph
from oneshot.engine.config_loader import (
    choose_settings,
    collect_overrides,
    get_model_name,
)
from oneshot.engine.families import build_model, count_parameters, get_applicable_settings
from oneshot.engine.memory_plan import plan_memory
from oneshot.engine.migrations import get_task_defaults
from oneshot.engine.output_directory import check_directory_unused, check_same_task, hold_lock
from oneshot.engine.run import Run
from oneshot.engine.settings import Settings
from oneshot.engine.submission_data import check_evaluation_data
from oneshot.engine.train import train_graph
from oneshot.errors import OneshotError
from oneshot.evaluation.ogb_evaluator import OGBEvaluator
from oneshot.files import (
    TEMPORARY_FILE_PATTERN,
    PathLike,
    delete_matching_files,
    expand_path,
    wrap_read_errors,
    write_bytes_atomically,
)
from oneshot.ops.dispatch import has_triton
from oneshot.progress import Reporter
from oneshot.report.leaderboard import build_submission_summary, format_submission_summary
from oneshot.report.output_file import write_with_backup
from oneshot.runtime.device import resolve_device
from oneshot.runtime.signals import raise_on_termination

SEEDS = range(10)  # The leaderboard asks for the mean and standard deviation of ten runs.
MRR_TOLERANCE = 1e-6  # OGB's evaluator and oneshot's may differ only by rounding.
# The settings that have a command-line flag of their own. The others are given with --set.
SETTING_FLAGS = {
    "node_ratio": "--rv",
    "edge_ratio": "--re",
    "model": "--model",
    "max_nodes": "--max-nodes",
    "minutes": "--minutes",
    "steps": "--steps",
}


@dataclass(frozen=True)
class Submission:
    """The state of a submission after a call of `submit`.

    Attributes:
        path: The submission directory.
        missing: The seeds that are not finished, because they were left to other jobs.
        form: The content of `submission.json`, or None while a seed is missing.
    """

    path: Path
    missing: list[int]
    form: dict[str, Any] | None


@raise_on_termination()
def submit(
    dataset: PathLike,
    *,
    seeds: Iterable[int] = SEEDS,
    out: PathLike | None = None,
    config: PathLike | None = None,
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Submission:
    """Trains and evaluates seeds 0 to 9, and writes what OGB's leaderboard asks for.

    A second call resumes where the first stopped. Jobs that share `out` skip each other's seeds, and the last
    to finish writes the summary.

    Args:
        dataset: "ogbl-wikikg2", "ogbl-biokg", or a directory in the layout of either.
        seeds: The seeds for this job.
        out: The submission directory. Default: `runs/NAME-MODEL-submission`.
        config: As for `oneshot.train`.
        device: As for `oneshot.train`.
        data_dir: As for `oneshot.train`.
        reporter: Receives the progress. Without one, nothing is shown.
        **options: Any of the `Settings` except `seed`. A budget applies to each seed. `match_validation`
            must be False, unless `out` is a submission that oneshot 0.1.0 began.

    Returns:
        The submission directory, with the summary or the seeds that are still missing.
    """
    seeds = list(seeds)
    dataset_name = known_name(dataset)
    file_overrides, keyword_overrides = collect_overrides(config, options)
    if dataset_name not in OGB_DATASETS:
        raise OneshotError(f"submit is for {' and '.join(OGB_DATASETS)}, got the dataset {dataset}.")
    _check_seeds(seeds, keyword_overrides)
    reporter = reporter or Reporter()
    device = resolve_device(device)

    graph = load_dataset(dataset, data_dir=data_dir, progress=reporter.count)
    model_name = get_model_name([file_overrides, keyword_overrides])
    directory = expand_path(f"runs/{dataset_name}-{model_name}-submission" if out is None else out)
    saved_task = _read_json(directory / "task.json")
    former_defaults = get_task_defaults(saved_task) if saved_task.get("model") == model_name else {}
    overrides = ({"match_validation": False}, former_defaults, file_overrides, keyword_overrides)
    resolve_settings = partial(choose_settings, graph, dataset_name, *overrides)
    settings = resolve_settings(on_gpu=has_triton(device))
    if saved_task.get("batch_size", settings.batch_size) != settings.batch_size:
        # All seeds use the default batch of the kind of device that started the submission.
        settings = resolve_settings(on_gpu=not has_triton(device))
    if settings.match_validation and not former_defaults:
        raise OneshotError(
            "match_validation must be false in a submission, got true. OGB allows validation data only for "
            "tuning hyperparameters. Give --set match_validation=false."
        )
    settings = replace(settings, seed=0)
    model = build_model(settings, graph).to(device)
    plan_memory(model, graph, settings)  # Fail before writing anything.
    num_parameters = count_parameters(model, settings, graph)
    del model
    command = _format_command(dataset_name, config, keyword_overrides, device)
    graph, command = _open_submission_directory(directory, graph, settings, command)

    for message in graph.summary():
        reporter.note(message)
    num_pending_seeds = sum(not _is_seed_finished(directory, seed) for seed in seeds)
    reporter.note(_describe_workload(graph, settings, num_pending_seeds))
    for seed in seeds:
        # A seed whose lock another job holds is skipped.
        with suppress(Timeout), hold_lock(directory / f".seed-{seed}.lock"):
            delete_matching_files(directory, f".{_get_record_path(directory, seed).name}.*.part")
            if not _is_seed_finished(directory, seed):
                _run_seed(directory, graph, replace(settings, seed=seed), device, reporter)

    missing_seeds = [seed for seed in SEEDS if not _is_seed_finished(directory, seed)]
    if missing_seeds:
        return Submission(directory, missing_seeds, None)
    records = [_read_json(_get_record_path(directory, seed)) for seed in SEEDS]
    summary = build_submission_summary(dataset_name, command, records, num_parameters=num_parameters)
    _write_json(directory / "submission.json", summary)
    write_with_backup(directory / "submission.txt", format_submission_summary(summary).encode())
    return Submission(directory, [], summary)


def _check_seeds(seeds: list[int], overrides: dict[str, Any]) -> None:
    if "seed" in overrides:
        invalid_argument = f"seed={overrides['seed']}"
    elif not set(seeds) <= set(SEEDS):
        invalid_argument = f"seeds={seeds}"
    else:
        return
    raise OneshotError(
        f"A submission has the seeds 0 to 9, got {invalid_argument}. "
        "Choose some of them for this job with --seeds."
    )


def _open_submission_directory(
    directory: Path, graph: KnowledgeGraph, settings: Settings, command: str
) -> tuple[KnowledgeGraph, str]:
    """Creates the submission directory, or checks that the existing one has the same settings and data.

    Returns:
        `graph` with the negatives stored in the directory, and the command that created the directory. The
        run of each seed links to those negatives, so their gigabytes are copied at most once.
    """
    task = {"triples": graph.compute_fingerprint(), **get_applicable_settings(settings)}
    task_path = directory / "task.json"
    graph_directory = directory / "graph"
    # The lock is beside the directory, which must be empty or absent at first.
    lock_path = directory.absolute().with_name(f".{directory.absolute().name}.lock")
    with FileLock(lock_path):
        if not task_path.is_file():
            check_directory_unused(directory, None)
            directory.mkdir(exist_ok=True)
            _write_json(task_path, task | {"command": command})
        saved_task = _read_json(task_path)
        check_same_task(f"The submission in {directory}", task, saved_task)
        if not (graph_directory / "graph.json").is_file():
            # If the directory was deleted, the runs still have the data that their results are for.
            for metadata_path in directory.glob("seed-*/graph.json"):
                check_evaluation_data(directory, graph, load_graph(metadata_path.parent))
            graph_directory.mkdir(exist_ok=True)
            delete_matching_files(graph_directory, TEMPORARY_FILE_PATTERN)
            save_graph(graph, graph_directory)
        saved_graph = load_graph(graph_directory)
        check_evaluation_data(directory, graph, saved_graph)
    return replace(graph, negatives=saved_graph.negatives), saved_task["command"]


def _run_seed(
    directory: Path, graph: KnowledgeGraph, settings: Settings, device: torch.device, reporter: Reporter
) -> None:
    """Trains and evaluates `settings.seed`, resuming any earlier attempt."""
    reporter.note(f"Seed {settings.seed}.")
    run = train_graph(
        graph,
        [get_applicable_settings(settings)],
        dataset_name=None,  # The settings are complete, so no packaged config applies.
        output_directory=directory / f"seed-{settings.seed}",
        resume=True,
        device=device,
        reporter=reporter,
    )
    _evaluate_seed(run, _get_record_path(directory, settings.seed), reporter)


def _evaluate_seed(run: Run, record_path: Path, reporter: Reporter) -> None:
    """Adds the missing splits to a seed's record, and saves it after each."""
    record = _read_json(record_path) or {
        "parameters": count_parameters(run.model, run.settings, run.graph),
        "hardware": _describe_hardware(run.model.device),
        "settings": run.settings.to_dict(),
    }
    for split in ("valid", "test"):
        if f"{split}_mrr" in record:
            continue
        evaluator = OGBEvaluator(run.graph.name)
        metrics = run.evaluate(split, reporter=reporter, observer=evaluator.add_scores)
        if abs(metrics.mrr - evaluator.mrr) > MRR_TOLERANCE:
            raise OneshotError(
                f"ogb {evaluator.version} finds MRR {evaluator.mrr} on the {split} split, where oneshot "
                f"finds {metrics.mrr}."
            )
        record |= {f"{split}_mrr": evaluator.mrr, split: metrics.to_dict(), "ogb_version": evaluator.version}
        _write_json(record_path, record)
        reporter.note(f"Seed {run.settings.seed}: {split} MRR {evaluator.mrr:.4f}.")


def _get_record_path(directory: Path, seed: int) -> Path:
    return directory / f"seed-{seed}.json"


def _is_seed_finished(directory: Path, seed: int) -> bool:
    return "test_mrr" in _read_json(_get_record_path(directory, seed))


def _read_json(path: Path) -> dict[str, Any]:
    """Returns the object in the file `path`, or an empty dictionary if there is no such file."""
    with wrap_read_errors(path):
        return json.loads(path.read_bytes()) if path.exists() else {}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes_atomically(path, json.dumps(content, indent=2).encode())


def _format_command(
    dataset_name: str, config: PathLike | None, overrides: dict[str, Any], device: torch.device
) -> str:
    """Returns the shell command that reproduces the submission."""
    arguments = ["oneshot", "submit", "--dataset", dataset_name]
    if config:
        arguments += ["--config", os.fspath(config)]
    for name, value in overrides.items():
        if name in SETTING_FLAGS:
            arguments += [SETTING_FLAGS[name], str(value)]
        else:
            arguments += ["--set", f"{name}={value}"]
    return shlex.join([*arguments, "--device", device.type])


def _describe_workload(graph: KnowledgeGraph, settings: Settings, num_seeds: int) -> str:
    time_limit = f" of up to {settings.time_limit / 60:.2g} hours each" if settings.time_limit else ""
    num_answers = 2 * (len(graph.valid) + len(graph.test))
    return (
        f"Seeds to train: {num_seeds}{time_limit}. Each then ranks {num_answers:,} answers, which can take "
        "longer still."
    )


def _describe_hardware(device: torch.device) -> str:
    # Older versions of PyTorch lack get_capabilities.
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    cpu_name = capabilities.get("cpu_name", platform.machine()).strip()
    memory_gigabytes = psutil.virtual_memory().total / 2**30
    host = f"{cpu_name}, {torch.get_num_threads()} threads, {memory_gigabytes:.0f} GB of memory"
    if device.type != "cuda":
        return host
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GB); {host}"
