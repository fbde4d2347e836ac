"""The `train` workflow, which starts or resumes a run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from oneshot.data import KnowledgeGraph, known_name, load_dataset
from oneshot.engine.builders import build_trainer
from oneshot.engine.config_loader import apply_overrides, check_overrides, choose_settings, collect_overrides
from oneshot.engine.families import build_model, build_scorer, count_parameters
from oneshot.engine.memory_plan import MemoryPlan, plan_memory
from oneshot.engine.output_directory import check_directory_unused, open_output_directory
from oneshot.engine.run import Run
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.settings import Settings
from oneshot.errors import OneshotError
from oneshot.files import PathLike, expand_path, wrap_read_errors
from oneshot.inference.calibration import Calibration, fit_calibration
from oneshot.models import Predictor
from oneshot.models.reference_checkpoint import infer_settings, read_reference_checkpoint
from oneshot.ops.dispatch import get_triton_error, has_triton
from oneshot.progress import Reporter
from oneshot.runtime.device import CPU, resolve_device
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext, init_distributed
from oneshot.runtime.signals import Terminated, raise_on_termination
from oneshot.runtime.threads import use_num_threads
from oneshot.training import Trainer
from oneshot.training.tensorboard import TensorBoardLogger

BUDGET_SETTING_NAMES = ("minutes", "steps", "max_hours", "early_stop")  # Only these may change on resuming.
CALIBRATION_MARGIN_SECONDS = 1  # Calibration ends this long before the end of a budget in minutes.


@raise_on_termination()
def train(
    dataset: Any,
    *,
    valid: Any = None,
    test: Any = None,
    labels: Any = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    weights: PathLike | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    columns: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    where: str | Sequence[str] | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Run:
    """Trains a model and saves it in a run directory. Under torchrun, all processes share the job.

    Args:
        dataset: A dataset name, a directory, one triples file, a DataFrame, a list of triples or a PyG
            `Data`.
        valid: Validation triples to go with one file, DataFrame or list. By default they are split off.
        test: Test triples, likewise.
        labels: A file, DataFrame or mapping of entities and their readable labels, which the run stores.
        out: The run directory, which must be new or empty. Default: a new directory under `runs/`.
        config: A YAML file of settings.
        weights: A checkpoint of the paper's reference implementation, to initialize the model from.
        resume: Continue the run in `out` (default: the latest for this dataset and model), if it has a
            checkpoint. Its settings stay as they were, but its budget may change.
        tensorboard: Also log to the run's `tensorboard` directory, which needs that package.
        device: The device to train on. "auto" is a CUDA GPU if there is one, and otherwise the CPU.
        data_dir: Where named datasets are stored; see `oneshot.data.load_dataset`.
        columns: The order of the columns of a table; see `oneshot.data.load_dataset`.
        header: Whether a table has a header row; see `oneshot.data.load_dataset`.
        encoding: The encoding of the text files; see `oneshot.data.load_dataset`.
        where: Conditions that select the rows of a table; see `oneshot.data.load_dataset`.
        reporter: Receives the progress. Without one, nothing is shown.
        **options: Any of the `Settings`, such as `model`, `minutes`, `steps`, `seed` or `max_nodes`.

    Returns:
        The finished run, with its best weights loaded.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once a checkpoint is saved.
        SystemExit: After SIGTERM or SIGHUP, likewise. Its code is 143 or 129.

    Example:
        >>> run = train("demo", minutes=0.5)  # doctest: +SKIP
        >>> run.predict(head="Ada Marwick", relation="citizen of")  # doctest: +SKIP
    """
    device = resolve_device(device)
    distributed = init_distributed(device)
    if reporter is None or not distributed.is_main_process:
        reporter = Reporter()

    overrides = collect_overrides(config, options)
    initial_weights = read_reference_checkpoint(expand_path(weights)) if weights else None
    if initial_weights:
        overrides.insert(0, {"model": "paper"} | infer_settings(initial_weights))
    if not resume:  # When resuming, the saved run determines the model, and so which settings are valid.
        check_overrides(*overrides)

    graph = load_dataset(
        dataset,
        valid=valid,
        test=test,
        labels=labels,
        data_dir=data_dir,
        columns=columns,
        header=header,
        encoding=encoding,
        where=where,
        progress=reporter.count,
    )
    for message in graph.summary():
        reporter.note(message)
    return train_graph(
        graph,
        overrides,
        dataset_name=known_name(dataset),
        output_directory=out,
        resume=resume,
        device=device,
        reporter=reporter,
        initial_weights=initial_weights,
        tensorboard=tensorboard and distributed.is_main_process,
        distributed=distributed,
    )


def train_graph(
    graph: KnowledgeGraph,
    overrides: Sequence[dict[str, Any]],
    *,
    dataset_name: str | None,
    output_directory: PathLike | None,
    resume: bool,
    device: torch.device,
    reporter: Reporter,
    initial_weights: dict[str, Tensor] | None = None,
    tensorboard: bool = False,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Run:
    """Runs `train` on a loaded graph. The time budget starts here.

    Args:
        graph: The graph to train on.
        overrides: The user's settings, in ascending order of precedence.
        dataset_name: The registered name of `graph`, which selects its packaged config, or None.
        output_directory: The run directory, or None for the default.
        resume: Whether to continue from the checkpoint in the run directory, if there is one.
        device: The device to train on.
        reporter: Receives the progress.
        initial_weights: The result of `read_reference_checkpoint`, or None.
        tensorboard: Whether this process logs to TensorBoard.
        distributed: The processes that share the job.
    """
    start_time = time.monotonic()
    with ExitStack() as stack:
        directory_context = open_output_directory(output_directory, graph.name, overrides, resume=resume)
        path = distributed.run_on_main_process(lambda: stack.enter_context(directory_context))
        run_directory = RunDirectory(path)
        has_checkpoint = distributed.run_on_main_process(partial(_check_run_directory, run_directory, resume))
        if has_checkpoint:
            settings = _get_resumed_settings(run_directory, overrides)
            graph = _merge_saved_graph(graph, run_directory)
        else:
            if run_directory.is_run():  # The run starts again, by default with the same model.
                overrides = [{"model": run_directory.load_settings().model}, *overrides]
            settings = choose_settings(graph, dataset_name, *overrides, on_gpu=has_triton(device))

        loggers = [TensorBoardLogger(path / "tensorboard")] if tensorboard else []
        model = build_model(settings, graph)
        if initial_weights:
            _load_initial_weights(model, initial_weights, graph)
        model.to(device)
        memory_plan = plan_memory(model, graph, settings)
        trainer = build_trainer(
            model,
            graph,
            settings,
            run_directory,
            reporter=reporter,
            distributed=distributed,
            extra_callbacks=loggers,
        )
        if resume:  # `submit` always resumes, and has no --resume.
            trainer.resume_advice = "Run the same command again to continue."
        if has_checkpoint:
            with wrap_read_errors(run_directory.checkpoint_path):
                trainer.resume(run_directory.load_checkpoint())
            run_directory.read_best_weights_file()  # Reports a damaged file before training, not after it.
            write_run_files = partial(run_directory.continue_run, settings, graph.vocabulary)
        else:
            write_run_files = partial(run_directory.create_run, settings, graph, bool(initial_weights))
        distributed.barrier()  # Every process reads the directory before one writes to it.
        distributed.run_on_main_process(write_run_files)
        for message in _describe_job(trainer, graph, settings, run_directory, memory_plan):
            reporter.note(message)

        with use_num_threads(memory_plan.num_threads):
            calibration = _fit_and_finalize(trainer, graph, settings, run_directory, start_time)
    model.zero_grad()
    return Run(path, graph, settings, model, calibration)


def describe_device(device: torch.device) -> list[str]:
    """Returns a message that says what runs on `device`, or none for the CPU."""
    if device == CPU:
        return []
    if has_triton(device):
        return [f"Running on {device}."]
    reason = f" ({get_triton_error(device)})" if device.type == "cuda" else ""
    return [f"Running on {device}, without Triton's kernels{reason}. --device cpu may be faster."]


def _fit_and_finalize(
    trainer: Trainer,
    graph: KnowledgeGraph,
    settings: Settings,
    run_directory: RunDirectory,
    start_time: float,
) -> Calibration:
    """Trains, loads the best weights into `trainer.model` in every process, and returns their calibration."""
    distributed = trainer.distributed
    try:
        trainer.fit(start_time)
    except (KeyboardInterrupt, Terminated):
        if distributed.is_main_process:
            _save_training_curve(trainer, run_directory)
        raise
    calibration = distributed.run_on_main_process(
        partial(_finalize_run, trainer, graph, settings, run_directory)
    )
    if not distributed.is_main_process:
        run_directory.load_best_weights().load_into(trainer.model)
    return calibration


def _finalize_run(
    trainer: Trainer, graph: KnowledgeGraph, settings: Settings, run_directory: RunDirectory
) -> Calibration:
    """Plots the history, loads and calibrates the best weights, and marks the run as finished."""
    deadline = None
    if settings.minutes is not None:
        seconds_left = 60 * settings.minutes - trainer.state.elapsed_seconds
        deadline = time.monotonic() + seconds_left - CALIBRATION_MARGIN_SECONDS
    _save_training_curve(trainer, run_directory)
    weights = run_directory.load_best_weights()
    weights.load_into(trainer.model)
    calibration = weights.calibration
    if calibration is None:
        scorer = build_scorer(trainer.model, settings, trainer.validator.context)
        num_queries = 2 * trainer.state.num_validation_triples
        calibration = fit_calibration(scorer, graph, num_queries, deadline)
        run_directory.save_best_weights(trainer.model, weights.step, calibration)
    run_directory.mark_finished()
    return calibration


def _save_training_curve(trainer: Trainer, run_directory: RunDirectory) -> None:
    from oneshot.report.plots import plot_history  # Matplotlib is slow to import.

    plot_history(trainer.state.history, run_directory.curve_path)


def _check_run_directory(run_directory: RunDirectory, resume: bool) -> bool:
    """Checks that the job may write to the directory, and returns whether it continues from a checkpoint.

    Only a resumed run that has no weights may be overwritten. Temporary files of killed jobs are deleted.
    """
    is_run = run_directory.is_run()
    has_checkpoint = resume and run_directory.has_checkpoint()
    if has_checkpoint or (resume and is_run):
        run_directory.load_manifest()  # A newer format may have other file names, so this check comes first.
        if not has_checkpoint and run_directory.has_best_weights():
            raise OneshotError(
                f"{run_directory.path} cannot be resumed without its {run_directory.checkpoint_path.name}. "
                "Choose another --out."
            )
    else:
        check_directory_unused(run_directory.path, "a run" if is_run else None)
    run_directory.delete_temporary_files()
    return has_checkpoint


def _merge_saved_graph(graph: KnowledgeGraph, run_directory: RunDirectory) -> KnowledgeGraph:
    """Checks that the saved run has the data of `graph`, and adds the labels that only the run has."""
    saved_graph = run_directory.load_graph()
    if not saved_graph.has_same_data(graph):
        raise OneshotError(
            f"{run_directory.path} was trained on other triples than those of {graph.name}. "
            "Choose another --out."
        )
    vocabulary = replace(
        graph.vocabulary,
        labels=saved_graph.vocabulary.labels | graph.vocabulary.labels,
        relation_labels=saved_graph.vocabulary.relation_labels | graph.vocabulary.relation_labels,
    )
    return replace(graph, vocabulary=vocabulary)


def _get_resumed_settings(run_directory: RunDirectory, overrides: Sequence[dict[str, Any]]) -> Settings:
    """Applies `overrides` to the saved settings, and checks that they change only the budget."""
    saved_settings = run_directory.load_settings()
    settings = saved_settings
    for override in overrides:
        if "steps" in override:  # As in a new run, an explicit number of steps disables early stopping.
            override = {"early_stop": False} | override
        settings = apply_overrides(settings, override)
    saved_values = saved_settings.to_dict()
    for name, value in settings.to_dict().items():
        if name not in BUDGET_SETTING_NAMES and value != saved_values[name]:
            raise OneshotError(
                f"{run_directory.path} has {name} = {saved_values[name]}; resuming cannot change it to "
                f"{value}. Only {', '.join(BUDGET_SETTING_NAMES)} may change."
            )
    return settings


def _load_initial_weights(model: Predictor, weights: dict[str, Tensor], graph: KnowledgeGraph) -> None:
    """Loads a reference checkpoint into `model`, after checking that it fits the relations of `graph`."""
    if not graph.fixed_relation_order:
        raise OneshotError(
            "The reference checkpoint in --weights holds no relation names, so the dataset must be a "
            "directory whose relations.txt lists the relations in the order that they were trained with."
        )
    num_relations = len(weights["layers.0.relation_embedding.weight"]) // 2  # The table includes inverses.
    if num_relations != graph.num_relations:
        raise OneshotError(
            f"The weights are for {num_relations} relations, but {graph.name} has {graph.num_relations}."
        )
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise OneshotError("The weights do not fit the model that the given settings describe.") from error


def _describe_job(
    trainer: Trainer,
    graph: KnowledgeGraph,
    settings: Settings,
    run_directory: RunDirectory,
    memory_plan: MemoryPlan,
) -> list[str]:
    """Returns the messages that are shown before the first step."""
    num_parameters = count_parameters(trainer.model, settings, graph)
    subgraph_size = settings.get_subgraph_size(graph.num_entities)
    messages = [
        f"Model {settings.model}: {num_parameters:,} parameters, {settings.layers} layers, subgraphs of up "
        f"to {subgraph_size:,} entities; about {memory_plan.peak_bytes / 1e9:.1f} GB of memory."
    ]

    plan = f"Training for {_describe_budget(settings, trainer.state.elapsed_seconds)}"
    if trainer.distributed.world_size > 1:
        plan += f" on {trainer.distributed.world_size} processes"
    plan += f" into {run_directory.path}"
    if trainer.state.step > 0:
        plan += f", from step {trainer.state.step:,}"
    messages.append(f"{plan}.")
    if settings.steps and settings.max_hours:
        messages.append("Give --minutes to choose the time yourself.")

    messages += describe_device(trainer.model.device)
    available_threads = torch.get_num_threads()
    if memory_plan.num_threads < available_threads:
        messages.append(
            f"Using {memory_plan.num_threads} of {available_threads} threads to fit in the available memory."
        )
    return messages


def _describe_budget(settings: Settings, elapsed_seconds: float) -> str:
    if settings.steps is None:
        return f"{settings.time_limit:g} minutes"
    if not settings.max_hours:
        return f"{settings.steps:,} steps"
    end = datetime.now() + timedelta(hours=settings.max_hours, seconds=-elapsed_seconds)
    return (
        f"{settings.steps:,} steps or {settings.max_hours:g} hours (until {end:%a %H:%M}), whichever is less,"
    )
