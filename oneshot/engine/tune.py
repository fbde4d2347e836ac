"""The `tune` workflow, the paper's two-level search: first the predictor, then the sampler's ratios."""

import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import torch
import yaml
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalStorage
from optuna.trial import TrialState

from oneshot.data import KnowledgeGraph, known_name, load_dataset
from oneshot.engine.builders import build_trainer
from oneshot.engine.config_loader import choose_settings, collect_overrides, list_searched_defaults
from oneshot.engine.families import build_model, get_applicable_settings, get_model_family
from oneshot.engine.memory_plan import plan_memory
from oneshot.engine.migrations import get_task_defaults
from oneshot.engine.output_directory import check_directory_unused, check_same_task, open_output_directory
from oneshot.engine.ratio_search import search_ratios, select_searched_ratios
from oneshot.engine.run import load
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.search_journal import open_journal
from oneshot.engine.settings import Settings
from oneshot.errors import OneshotError
from oneshot.evaluation import Metrics
from oneshot.files import TEMPORARY_FILE_PATTERN, PathLike, delete_matching_files
from oneshot.progress import Reporter
from oneshot.report.output_file import write_with_backup
from oneshot.runtime.device import resolve_device
from oneshot.runtime.signals import raise_on_termination
from oneshot.runtime.threads import use_num_threads
from oneshot.training import Callback, Trainer, TrainingDivergedError
from oneshot.training.validator import NUM_VALIDATIONS

JOURNAL_FILE = "trials.jsonl"
PREDICTOR_STUDY = "predictor"
PREDICTOR_TIME_RATIO = 0.85  # The fraction of the time for the first level. The ratio search gets the rest.
NUM_FULL_TRIALS = 10  # By default, the first level has time for this many unpruned trials.
MIN_TRIAL_MINUTES = 0.1  # The lower limit of the default budget of a trial.
NUM_RANDOM_TRIALS = 5  # The TPE sampler draws at random until it has this many results.
NUM_UNPRUNED_TRIALS = 2  # Pruning starts once this many trials have completed.
NUM_UNPRUNED_VALIDATIONS = NUM_VALIDATIONS // 4  # No trial is pruned in the first quarter of its budget.


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`.

    Attributes:
        config: The YAML file to pass to `train`.
        valid_mrr: The best trial's MRR on the validation sample, before the ratios were searched.
        trials: The number of predictors that were tried, including pruned ones.
    """

    config: Path
    valid_mrr: float
    trials: int


@raise_on_termination()
def tune(
    dataset: Any,
    *,
    minutes: float = 60,
    trial_minutes: float | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    columns: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    where: str | Sequence[str] | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Tuning:
    """Searches for settings on the validation split, and writes them as a config.

    Args:
        dataset: As for `oneshot.train`.
        minutes: The budget of the whole search, including earlier invocations.
        trial_minutes: The budget of one predictor. Default: about a twelfth of `minutes`.
        out: The search directory, which must be new or empty. Default: a new directory under `runs/`.
        config: A YAML file of settings to start from.
        resume: Continue the search in `out`.
        device: As for `oneshot.train`.
        data_dir, columns, header, encoding, where: As for `oneshot.train`.
        reporter: Receives the progress. Without one, nothing is shown.
        **options: Settings that are fixed, and so not searched. `steps` replaces `trial_minutes`.

    Returns:
        The path of the config, and a summary of the search.

    Example:
        >>> tuning = tune("demo", minutes=5)  # doctest: +SKIP
        >>> run = train("demo", config=tuning.config)  # doctest: +SKIP
    """
    if not minutes > 0:
        raise OneshotError(f"minutes must be above 0, got {minutes}.")
    if trial_minutes is None:
        trial_minutes = max(PREDICTOR_TIME_RATIO * minutes / NUM_FULL_TRIALS, MIN_TRIAL_MINUTES)
    reporter = reporter or Reporter()
    device = resolve_device(device)
    graph = load_dataset(
        dataset,
        data_dir=data_dir,
        columns=columns,
        header=header,
        encoding=encoding,
        where=where,
        progress=reporter.count,
    )
    for message in graph.summary():
        reporter.note(message)

    overrides = collect_overrides(config, options)
    file_overrides, fixed_overrides = overrides
    with (
        open_output_directory(out, graph.name, overrides, resume=resume, suffix="-tune") as directory,
        _silence_optuna(),
    ):
        saved_defaults = _check_search_directory(directory, resume)
        trial_overrides: dict[str, Any] = {"minutes": trial_minutes, "relation_ratios": {}}
        base_settings = choose_settings(
            graph, known_name(dataset), saved_defaults, file_overrides, trial_overrides, fixed_overrides
        )
        if base_settings.steps == 0:
            raise OneshotError("steps must be at least 1 for a trial, got 0.")
        open_study = partial(_open_study, open_journal(directory / JOURNAL_FILE), base_settings.seed)
        study = open_study(PREDICTOR_STUDY)
        search = _PredictorSearch(study, graph, base_settings, directory, device, reporter)
        tuned_config = _run_search(search, open_study, 60 * minutes, file_overrides, fixed_overrides)
        # The config gives `focus` a value, so only `tried` tells a submission that validation chose it.
        model = {"model": base_settings.model}
        searched_defaults = list_searched_defaults(known_name(dataset), model, *overrides)
        tuned_config["tried"] = searched_defaults | tuned_config["tried"]
        config_path = directory / "config.yaml"
        content = yaml.safe_dump(tuned_config, sort_keys=False, allow_unicode=True, encoding="utf-8")
        write_with_backup(config_path, content)
        return Tuning(config_path, study.best_value, len(study.trials))


def _run_search(
    search: "_PredictorSearch",
    open_study: Callable[[str], optuna.Study],
    budget_seconds: float,
    file_names: Collection[str],
    fixed_names: Collection[str],
) -> dict[str, Any]:
    """Runs both levels, and returns the contents of config.yaml.

    Args:
        search: The first level.
        open_study: Creates or reopens the Optuna study with a given name.
        budget_seconds: The time for both levels, including earlier invocations.
        file_names: The settings that the user's config file gives.
        fixed_names: The settings that the user fixed, which neither level changes.
    """
    study = search.study
    base_settings = search.base_settings
    search_space = {
        name: distribution
        for name, distribution in get_model_family(base_settings.model).get_search_space().items()
        if name not in fixed_names
    }
    searched_ratios = select_searched_ratios(fixed_names)
    search.run_trials(search_space, (PREDICTOR_TIME_RATIO if searched_ratios else 1) * budget_seconds)
    best_number = study.best_trial.number
    best_run = load(search.get_trial_path(best_number), device=search.device)
    relation_ratios = base_settings.relation_ratios
    if searched_ratios:
        search.reporter.note(f"Searching the ratios for each relation, with trial {best_number} frozen.")
        deadline = search.start_time + budget_seconds
        try:
            relation_ratios = search_ratios(best_run, open_study, deadline, searched_ratios)
        finally:
            search.save_elapsed_time()

    searched_values = {
        name: sorted({trial.params.get(name, getattr(base_settings, name)) for trial in study.trials})
        for name in search_space
    }
    tuned_config = _select_config_settings(best_run.settings, {*file_names, *fixed_names})
    return tuned_config | {"relation_ratios": relation_ratios, "tried": base_settings.tried | searched_values}


class _PredictorSearch:
    """Trains one predictor after another, and keeps only the run directory of the best.

    The study's user attributes (`task`, `seconds`, `validation_size`) hold the state for resuming.

    Attributes:
        start_time: The `time.monotonic` value at which the search would have started if it had never been
            interrupted.
    """

    def __init__(
        self,
        study: optuna.Study,
        graph: KnowledgeGraph,
        base_settings: Settings,
        directory: Path,
        device: torch.device,
        reporter: Reporter,
    ) -> None:
        self.study = study
        self.graph = graph
        self.directory = directory
        self.device = device
        self.reporter = reporter

        task = {"triples": graph.compute_fingerprint(), **get_applicable_settings(base_settings)}
        saved_task = study.user_attrs.get("task", task)
        # Trials are comparable only under one budget, so a resumed search keeps its first trial budget.
        trial_budget = {"minutes": saved_task["minutes"]}
        check_same_task(f"The search in {directory}", task | trial_budget, saved_task)
        study.set_user_attr("task", saved_task)
        self.base_settings = base_settings.with_overrides(trial_budget)
        self.start_time = time.monotonic() - study.user_attrs.get("seconds", 0)

    def get_trial_path(self, trial_number: int) -> Path:
        return self.directory / f"trial-{trial_number}"

    def save_elapsed_time(self) -> None:
        self.study.set_user_attr("seconds", time.monotonic() - self.start_time)

    def run_trials(self, search_space: dict[str, BaseDistribution], budget_seconds: float) -> None:
        """Tries the base settings, then samples of `search_space` while there is time for a whole trial."""
        self._delete_inferior_trials()  # An interrupted trial leaves its directory.
        longest_trial_seconds = 60 * (self.base_settings.minutes or 0)
        while True:
            trial_start_time = time.monotonic()
            is_baseline = not self.study.get_trials(states=[TrialState.COMPLETE])
            has_time = trial_start_time + longest_trial_seconds <= self.start_time + budget_seconds
            if not is_baseline and not (search_space and has_time):
                return

            trial = self.study.ask({} if is_baseline else search_space)
            try:
                mrr = self._train_trial(trial)
                self.study.tell(trial, mrr)
                outcome = f"validation MRR {mrr:.3f}"
            except (optuna.TrialPruned, TrainingDivergedError):
                self.study.tell(trial, state=TrialState.PRUNED)
                outcome = "pruned"
                if is_baseline:
                    raise
            finally:
                self.save_elapsed_time()
            longest_trial_seconds = max(longest_trial_seconds, time.monotonic() - trial_start_time)

            self._delete_inferior_trials()
            self.reporter.note(f"Trial {trial.number} ({_format_trial_settings(trial)}): {outcome}.")
            elapsed_seconds = time.monotonic() - self.start_time
            self.reporter.count("Seconds of search", int(elapsed_seconds), int(budget_seconds))

    def _train_trial(self, trial: optuna.Trial) -> float:
        """Trains a predictor with the settings of `trial`, and returns the MRR of its best weights."""
        settings = self.base_settings.with_overrides(trial.params)
        try:
            model = build_model(settings, self.graph).to(self.device)
            memory_plan = plan_memory(model, self.graph, settings)
        except OneshotError:
            if trial.params:  # Only the sampled settings are too large, so the search can continue.
                raise optuna.TrialPruned from None
            raise

        run_directory = RunDirectory(self.get_trial_path(trial.number))
        run_directory.path.mkdir()
        run_directory.create_run(settings, self.graph)
        trainer = build_trainer(
            model, self.graph, settings, run_directory, extra_callbacks=[_PruningCallback(trial)]
        )
        # All trials validate on the sample that the first one chose.
        trainer.state.num_validation_triples = self.study.user_attrs.get("validation_size", 0)
        with use_num_threads(memory_plan.num_threads):
            trainer.fit()
        run_directory.mark_finished()
        self.study.set_user_attr("validation_size", trainer.state.num_validation_triples)
        return next(row["valid_mrr"] for row in reversed(trainer.state.history) if row["kept"])

    def _delete_inferior_trials(self) -> None:
        has_result = bool(self.study.get_trials(states=[TrialState.COMPLETE]))
        best_number = self.study.best_trial.number if has_result else None
        for trial in self.study.get_trials(deepcopy=False):
            path = self.get_trial_path(trial.number)
            if trial.number != best_number and path.exists():
                shutil.rmtree(path)


class _PruningCallback(Callback):
    """Stops a trial whose validation MRR is below the median of the others at the same progress."""

    def __init__(self, trial: optuna.Trial) -> None:
        self.trial = trial

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        progress = trainer.state.progress
        validation_number = int(progress * NUM_VALIDATIONS)
        if validation_number == 0:  # The early validations are at fixed steps, which trials do not share.
            return
        self.trial.report(metrics.mrr, validation_number)
        if progress < 1 and self.trial.should_prune():
            raise optuna.TrialPruned


def _check_search_directory(directory: Path, resume: bool) -> dict[str, Any]:
    """Checks that `directory` is unused unless its search is resumed, and deletes its temporary files.

    Returns:
        The `model` setting and any former defaults of the resumed search, or {} for a new one.
    """
    journal_path = directory / JOURNAL_FILE
    has_journal = journal_path.is_file()
    if not (resume and has_journal):
        check_directory_unused(directory, "a search" if has_journal else None)
    delete_matching_files(directory, TEMPORARY_FILE_PATTERN)
    if not has_journal:
        return {}
    saved_task = _open_study(open_journal(journal_path), 0, PREDICTOR_STUDY).user_attrs.get("task")
    return {"model": saved_task["model"], **get_task_defaults(saved_task)} if saved_task else {}


def _open_study(storage: JournalStorage, seed: int, study_name: str) -> optuna.Study:
    pruner = optuna.pruners.MedianPruner(
        n_startup_trials=NUM_UNPRUNED_TRIALS, n_warmup_steps=NUM_UNPRUNED_VALIDATIONS
    )
    study = optuna.create_study(
        storage=storage, study_name=study_name, direction="maximize", pruner=pruner, load_if_exists=True
    )
    # The seed includes the number of trials, so that a resumed search does not repeat its first trials.
    sampler_seed = (seed + len(study.trials)) % 2**32
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=NUM_RANDOM_TRIALS, seed=sampler_seed)
    return study


def _select_config_settings(settings: Settings, user_setting_names: Collection[str]) -> dict[str, Any]:
    """Returns the settings for config.yaml, which leaves the budget and the seed to `train`.

    It also leaves out defaults that are derived from settings that `train` may change, unless the user gave
    them, as `user_setting_names` says.
    """
    derived_names = get_model_family(settings.model).derived_setting_names.difference(user_setting_names)
    excluded_names = {"minutes", "steps", "seed", *derived_names}
    return {
        name: value
        for name, value in get_applicable_settings(settings).items()
        if name not in excluded_names and value is not None
    }


def _format_trial_settings(trial: optuna.Trial) -> str:
    if not trial.params:
        return "the settings given"
    return ", ".join(
        f"{name} {value:.2g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in trial.params.items()
    )


@contextmanager
def _silence_optuna() -> Iterator[None]:
    """Hides Optuna's informational log messages inside the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
