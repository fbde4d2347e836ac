"""The training loop, which all models share."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from oneshot.data.queries import AnswerIndex
from oneshot.errors import OneshotError
from oneshot.models import Predictor
from oneshot.progress import Reporter
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.device import CPU, allow_tf32
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext
from oneshot.runtime.signals import defer_signals, raise_for_signal
from oneshot.runtime.threads import call_in_parallel, run_single_threaded
from oneshot.training.budget import Budget
from oneshot.training.callback import Callback
from oneshot.training.checkpoint import Checkpoint, Checkpointer
from oneshot.training.early_stopping import should_save_as_best, should_stop_early
from oneshot.training.edge_masking import EdgeMasker, MaskingRound
from oneshot.training.gradients import compute_gradients
from oneshot.training.loss import Loss
from oneshot.training.lr_schedule import get_lr_multiplier
from oneshot.training.optimizer import (
    build_optimizer,
    get_optimizer_state,
    load_optimizer_state,
    set_learning_rate,
)
from oneshot.training.prefetch import SubgraphPrefetcher
from oneshot.training.state import TrainingState
from oneshot.training.validator import NUM_VALIDATIONS, Validator, should_validate
from oneshot.training.weight_average import WeightAverage

MAX_GRADIENT_NORM = 1.0  # Applies separately to each group of `Predictor.get_clip_groups`.
CHECKPOINT_INTERVAL_SECONDS = 60  # A killed run loses at most about this much training.
# Under a time budget, validations are skipped while they have taken more than this fraction of the time.
MAX_VALIDATION_TIME_RATIO = 0.2
EXIT_SECONDS = 2.5  # Reserved for the last checkpoint, the plot and the interpreter's shutdown.
RESERVED_VALIDATIONS = 2.5  # The last validation and the calibration take as long as this many validations.
MIN_USEFUL_STEPS = NUM_VALIDATIONS  # The user is warned if a time budget ends after fewer steps.


class TrainingDivergedError(OneshotError):
    """The loss or its gradient is no longer finite."""


@dataclass(frozen=True, kw_only=True)
class TrainerOptions:
    """The options of the optimizer and the budget. `Trainer.fit` needs at least one of the two limits.

    Attributes:
        learning_rate: The peak learning rate of the schedule.
        weight_decay: Adam's L2 penalty.
        seed: Determines the negatives and the dropout masks.
        allow_tf32: Whether matrix products on a GPU may use TensorFloat-32.
        max_steps: The limit in optimizer steps, or None.
        time_limit_minutes: The limit in wall-clock time, summed over all invocations, or None.
        early_stop: Whether to stop once the validation MRR has stopped rising.
    """

    learning_rate: float
    weight_decay: float = 0.0
    seed: int = 0
    allow_tf32: bool = False
    max_steps: int | None = None
    time_limit_minutes: float | None = None
    early_stop: bool = False

    @property
    def is_time_budgeted(self) -> bool:
        """Whether time alone is the budget, as opposed to a safety limit on a number of steps."""
        return self.max_steps is None

    def get_budget_options(self) -> dict[str, float | None]:
        """Returns the options that may change on resuming. The keys are part of the checkpoint format."""
        return {
            "time_limit_minutes": self.time_limit_minutes,
            "max_steps": self.max_steps,
            "early_stop": self.early_stop,
        }


class Trainer:
    """Trains a model within a budget, with periodic validation and checkpoints.

    It validates and keeps a running average of the weights, and never reads the test split. With a budget in
    steps, an interrupted and resumed run ends with the same weights as an uninterrupted one.

    Args:
        model: The model, on its device.
        loss: The loss of `model`.
        edge_masker: The source of training queries.
        validator: Measures the validation MRR.
        checkpointer: Stores checkpoints, the best weights and the history. Only the main process writes.
        options: The options of the optimizer and the budget.
        callbacks: Optional stages and loggers.
        reporter: Receives the progress.
        distributed: The processes that share each batch.

    Attributes:
        averaged_model: The running average of the weights of `model`.
        state: The counters and the validation history.
        budget: The clock of the current call of `fit`.
        resume_advice: The sentence that tells the user how to continue after a signal.
    """

    def __init__(
        self,
        model: Predictor,
        *,
        loss: Loss,
        edge_masker: EdgeMasker,
        validator: Validator,
        checkpointer: Checkpointer,
        options: TrainerOptions,
        callbacks: Sequence[Callback] = (),
        reporter: Reporter | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.model = model
        self.loss = loss
        self.edge_masker = edge_masker
        self.validator = validator
        self.checkpointer = checkpointer
        self.options = options
        self.callbacks = list(callbacks)
        self.reporter = reporter or Reporter()
        self.distributed = distributed

        self.optimizer = build_optimizer(model, options.weight_decay)
        self.state = TrainingState(budget_options=options.get_budget_options())
        self.budget = Budget(options.max_steps, options.time_limit_minutes, time.monotonic())
        self.resume_advice = "Add --resume to the same command to continue."
        self._weight_average = WeightAverage(model)
        self.averaged_model = self._weight_average.averaged_model
        self._clip_groups = model.get_clip_groups()
        self._validation_seconds = 0.0
        self._get_pending_signal: Callable[[], int] = lambda: 0

    def fit(self, start_time: float | None = None) -> None:
        """Trains to the end of the budget.

        Args:
            start_time: The `time.monotonic` value from which this invocation counts. Default: now.

        Raises:
            KeyboardInterrupt: After Ctrl-C, once the current step is finished and saved.
            Terminated: After SIGTERM or SIGHUP, likewise.
            TrainingDivergedError: If the loss or the gradient is not finite.
        """
        if start_time is None:
            start_time = time.monotonic()
        run_start_time = start_time - self.state.elapsed_seconds
        self.budget = Budget(self.options.max_steps, self.options.time_limit_minutes, run_start_time)
        with retain_freed_memory(), defer_signals() as self._get_pending_signal:
            try:
                for callback in self.callbacks:
                    callback.on_train_start(self)
                if self.options.max_steps != 0 and self.state.progress < 1:
                    self._run_training_loop()
                else:
                    # The budget is spent, but an earlier invocation may have stopped before validating.
                    if self.state.num_steps_since_validation > 0:
                        self._validate_model()
                    self._save_checkpoint_collectively()
                # A signal during the last step or validation must still stop the caller's remaining work.
                (signal_number,) = self.distributed.all_reduce_max(self._get_pending_signal())
                if signal_number:
                    self.raise_interrupt(signal_number=int(signal_number))
            finally:
                for callback in self.callbacks:
                    callback.on_train_end(self)

    def _run_training_loop(self) -> None:
        state = self.state
        budget = self.budget
        self._save_checkpoint_collectively()  # From here on, a killed run can be resumed.
        last_checkpoint_time = time.monotonic()
        budget.reserved_seconds = EXIT_SECONDS
        losses = self.train_steps()

        while state.progress < 1:
            for callback in self.callbacks:
                callback.on_step_start(self)
            loss = next(losses)

            previous_progress = state.progress
            validation_over_budget = (
                self._validation_seconds > MAX_VALIDATION_TIME_RATIO * budget.elapsed_seconds
            )
            local_progress = budget.update_progress(state.step, previous_progress)
            checkpoint_interval_passed = time.monotonic() - last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
            # Clocks and signals differ between ranks, so all use the maximum and make the same decisions.
            state.progress, skip_validation, checkpoint_due, signal_number = self.distributed.all_reduce_max(
                local_progress, validation_over_budget, checkpoint_interval_passed, self._get_pending_signal()
            )
            for callback in self.callbacks:
                callback.on_step_end(self, loss)
            self.reporter.step(state.progress, state.step, loss, budget.estimate_seconds_left(state.progress))

            validation_due = should_validate(state.step, previous_progress, state.progress)
            if skip_validation and self.options.is_time_budgeted and state.progress < 1:
                validation_due = False
            if validation_due:
                if signal_number:  # A scheduler may kill the process before the validation ends.
                    self._save_checkpoint_collectively()
                self._validate_model()
                self._check_early_stop()

            if checkpoint_due or validation_due or signal_number:
                self._save_checkpoint_collectively()
                last_checkpoint_time = time.monotonic()
            if signal_number:
                self.raise_interrupt(signal_number=int(signal_number))

        if self.options.is_time_budgeted and state.step < MIN_USEFUL_STEPS:
            self.reporter.note(
                f"The time ran out at step {state.step}, so the model is barely trained. Allow "
                "more minutes; the first use of a width also spends some seconds compiling."
            )

    def train_steps(self) -> Iterator[float]:
        """Takes optimizer steps indefinitely, and yields the mean loss of each.

        It neither validates nor saves, runs no callbacks, and leaves `state.progress` unchanged.
        """
        graph = self.edge_masker.graph
        known_answer_index, _ = call_in_parallel(
            partial(AnswerIndex.from_triples, graph.num_relations, graph.train),
            self.edge_masker.build_indexes,
        )
        while True:
            # No variable here holds the round, so that it is freed before the next one is built.
            yield from self._train_round(
                self.edge_masker.get_round(self.state.round_index), known_answer_index
            )
            self.loss.finish_round()
            self.state.round_index += 1
            self.state.batch_index = 0

    def _train_round(self, masking_round: MaskingRound, known_answer_index: AnswerIndex) -> Iterator[float]:
        """Takes one optimizer step for each remaining batch of `masking_round`, and yields its loss."""
        state = self.state
        self.model.build_indexes(masking_round.context)
        prefetcher = SubgraphPrefetcher(masking_round, self.distributed)
        for query_indices in masking_round.batches[state.batch_index :]:
            self.loss.prepare_step(state.step, masking_round.context)
            with allow_tf32() if self.options.allow_tf32 else nullcontext():
                loss = compute_gradients(
                    self.loss,
                    masking_round,
                    query_indices,
                    known_answer_index=known_answer_index,
                    sample_chunk=partial(prefetcher.sample_chunk, state.batch_index),
                    seed=self.options.seed,
                    step=state.step,
                    distributed=self.distributed,
                )
            if self.model.device == CPU:
                # Once woken, PyTorch's own threads would spin on the cores that the next step's chunks need.
                run_single_threaded(partial(self._update_weights, loss))
            else:
                self._update_weights(loss)
            if state.step == 0:
                # Loss.prepare_step may have initialized weights, with different rounding in each process.
                self.distributed.broadcast_tensors(
                    [*self.model.parameters(), *self.averaged_model.parameters()]
                )
            state.step += 1
            state.batch_index += 1
            state.loss_sum += loss
            yield loss

    def _update_weights(self, loss: float) -> None:
        """Clips the gradients, takes an optimizer step and updates the weight average."""
        gradient_norms = [
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
            for parameters in self._clip_groups
        ]
        gradient_norm = float(sum(gradient_norms))
        if not math.isfinite(loss + gradient_norm):
            raise TrainingDivergedError(
                f"Training diverged at step {self.state.step + 1}: the loss is {loss:g} and the gradient "
                f"norm is {gradient_norm:g}. Lower the learning_rate from {self.options.learning_rate:g}."
            )
        set_learning_rate(self.optimizer, self.options.learning_rate * get_lr_multiplier(self.state.progress))
        self.optimizer.step()
        self._weight_average.update_weights(self.state.step)

    def _validate_model(self) -> None:
        """Validates the averaged model, and saves it as the best unless it has become worse."""
        state = self.state
        start_time = time.monotonic()
        if self.model.device != CPU:
            self._save_checkpoint_collectively()  # Validation may run the GPU of any process out of memory.
        if state.num_validation_triples == 0:
            state.num_validation_triples = self.estimate_validation_size()
        self.validator.build_indexes(self.averaged_model)

        ranking_start_time = time.monotonic()
        metrics = self.validator.evaluate_model(self.averaged_model, state.num_validation_triples)
        is_best = should_save_as_best(state.history, metrics.mrr, metrics.queries)
        row = {
            "step": state.step,
            "seconds": round(self.budget.elapsed_seconds, 1),
            "loss": state.loss_sum / state.num_steps_since_validation,
            "valid_mrr": metrics.mrr,
            "valid_queries": metrics.queries,
            "kept": int(is_best),
        }
        state.history.append(row)
        state.loss_sum = 0.0

        def save_as_best() -> None:
            self.checkpointer.save_best_weights(self.averaged_model, state.step)
            self.checkpointer.save_metrics(metrics)

        if is_best:
            self.distributed.run_on_main_process(save_as_best)

        end_time = time.monotonic()
        self._validation_seconds += end_time - start_time
        self.budget.reserved_seconds = EXIT_SECONDS + RESERVED_VALIDATIONS * (end_time - ranking_start_time)
        for callback in self.callbacks:
            callback.on_validation_end(self, metrics)
        self.reporter.validated(row)

    def _check_early_stop(self) -> None:
        """Sets the progress to 1 if early stopping is enabled and the validation MRR has stopped rising."""
        if self.options.early_stop and self.state.progress < 1 and should_stop_early(self.state.history):
            self.reporter.note("Stopping early: the validation MRR no longer rises.")
            for callback in self.callbacks:
                callback.on_early_stop(self)
            self.state.progress = 1.0

    def estimate_validation_size(self) -> int:
        """Returns how many triples a validation can afford to rank, extrapolating from the steps so far."""
        num_training_queries = self.edge_masker.batch_size * self.state.step / max(self.state.progress, 1e-9)
        return self.validator.estimate_sample_size(num_training_queries, self.options.is_time_budgeted)

    def save_checkpoint(self) -> None:
        """Saves all that `resume` needs, and the history. Only the main process writes."""
        self.state.elapsed_seconds = self.budget.elapsed_seconds
        if not self.distributed.is_main_process:
            return
        checkpoint = Checkpoint(
            model_weights=self.model.state_dict(),
            averaged_weights=self.averaged_model.state_dict(),
            optimizer_state=get_optimizer_state(self.optimizer, self.model),
            training_state=self.state.to_dict(),
        )
        self.checkpointer.save_checkpoint(checkpoint)
        if not self.state.history:  # A run is usable before its first validation.
            self.checkpointer.save_best_weights(self.averaged_model, self.state.step)
        self.checkpointer.save_history(self.state.history)

    def _save_checkpoint_collectively(self) -> None:
        """Like `save_checkpoint`, but all processes wait for the write, and all raise its error."""
        self.distributed.run_on_main_process(self.save_checkpoint)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restores `checkpoint`. If the budget has changed, the progress is recomputed under the new one.

        Raises:
            OneshotError: If the run has already exceeded the new budget.
        """
        self.model.load_state_dict(checkpoint.model_weights)
        self.averaged_model.load_state_dict(checkpoint.averaged_weights)
        load_optimizer_state(self.optimizer, self.model, checkpoint.optimizer_state)
        self.state = TrainingState.from_dict(checkpoint.training_state)
        self.edge_masker.force_disjoint_rounds = self.state.has_disjoint_rounds
        for callback in self.callbacks:
            callback.on_resume(self)
        if self.state.budget_options != self.options.get_budget_options():
            self._apply_new_budget()

    def _apply_new_budget(self) -> None:
        state = self.state
        max_steps = self.options.max_steps
        time_limit_minutes = self.options.time_limit_minutes
        state.budget_options = self.options.get_budget_options()
        state.progress = 0.0
        if time_limit_minutes is not None:
            state.progress = state.elapsed_seconds / (60 * time_limit_minutes)
        if max_steps == 0:
            state.progress = 1.0
        elif max_steps is not None:
            state.progress = max(state.progress, state.step / max_steps)
        if state.progress >= 1 and state.step != max_steps:
            raise OneshotError(
                f"The run has already taken {state.step:,} steps and {state.elapsed_seconds / 60:.1f} "
                "minutes. A new budget includes these, so give a larger value of steps or minutes."
            )

    def is_interrupted(self) -> bool:
        """Returns whether this process has received a signal during `fit`. Long callbacks should poll it."""
        return self._get_pending_signal() != 0

    def raise_interrupt(self, location: str | None = None, signal_number: int | None = None) -> NoReturn:
        """Reports how to resume, and raises `KeyboardInterrupt` or `Terminated`. Save a checkpoint first.

        Args:
            location: Completes the message "Saved ...". Default: the current step.
            signal_number: The signal that stops the job. Default: the one that this process has received.
        """
        location = location or f"at step {self.state.step:,}"
        self.reporter.note(f"Saved {location}. {self.resume_advice}")
        raise_for_signal(signal_number or self._get_pending_signal() or signal.SIGINT)
