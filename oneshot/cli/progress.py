"""Progress on standard error: live bars in a terminal, and occasional plain lines in a log."""

import time
from datetime import datetime, timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from oneshot.cli.streams import escape_control_characters
from oneshot.progress import Reporter

LOG_INTERVAL_SECONDS = 60  # Without bars, progress is logged after this long without any message.
WARMUP_SECONDS = 10  # A task's rate is too noisy for a time estimate until it has run this long.


class TerminalReporter(Reporter):
    """Shows a job's progress. Bars are drawn only while it is used as a context manager.

    Args:
        show_bars: Whether to draw bars if standard error is a terminal. Pass False if results are printed
            during the job, since the bars would overwrite them.
    """

    def __init__(self, show_bars: bool = True) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._has_bars = show_bars and self._console.is_terminal
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._has_bars,
        )
        self._task_ids: dict[str, TaskID] = {}
        self._task_start_times: dict[str, float] = {}
        self._tasks_with_logged_estimate: set[str] = set()
        self._last_message_time = time.monotonic()
        self._training_seconds_left: float | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bars:
            self._bars.stop()

    def note(self, text: str) -> None:
        self._console.print(escape_control_characters(text))
        self._last_message_time = time.monotonic()

    def count(self, task: str, done: int, total: int | None) -> None:
        now = time.monotonic()
        elapsed_seconds = now - self._task_start_times.setdefault(task, now)
        seconds_left = None
        if done == total:
            del self._task_start_times[task]
            self._tasks_with_logged_estimate.discard(task)
        elif total == 1 and not self._has_bars:
            self.note(f"{task}.")  # A single long operation reports no further progress.
        elif total and done and elapsed_seconds > WARMUP_SECONDS:
            seconds_left = elapsed_seconds * (total - done) / done
            if seconds_left > LOG_INTERVAL_SECONDS and task not in self._tasks_with_logged_estimate:
                self._tasks_with_logged_estimate.add(task)
                self.note(f"{task}: {_format_end_estimate(seconds_left)}")
        detail = f"{done:,} of {total:,}" if total else f"{done:,}"
        self._show_progress(task, done, total, detail + _format_time_left(seconds_left))

    def step(self, progress: float, step: int, loss: float, seconds_left: float | None) -> None:
        if self._training_seconds_left is None and seconds_left is not None:
            self.note(_format_end_estimate(seconds_left))
        self._training_seconds_left = seconds_left
        detail = f"step {step:,}, loss {loss:.2f}{_format_time_left(seconds_left)}"
        self._show_progress("Training", progress, 1, detail)

    def validated(self, row: dict[str, float]) -> None:
        self.note(
            f"Step {row['step']:,}: loss {row['loss']:.3f}, validation MRR {row['valid_mrr']:.3f} "
            f"on {row['valid_queries']:,} queries{_format_time_left(self._training_seconds_left)}"
        )

    def _show_progress(self, task: str, done: float, total: float | None, detail: str) -> None:
        if task not in self._task_ids:
            self._task_ids[task] = self._bars.add_task(escape_control_characters(task), detail="")
        self._bars.update(
            self._task_ids[task], completed=done, total=total, detail=detail, visible=done != total
        )
        if not self._has_bars and time.monotonic() - self._last_message_time > LOG_INTERVAL_SECONDS:
            self.note(f"{task}: {detail}")


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _format_end_estimate(seconds_left: float) -> str:
    end_time = datetime.now() + timedelta(seconds=seconds_left)
    return f"Expected to end in about {_format_duration(seconds_left)}, at {end_time:%H:%M}."


def _format_time_left(seconds_left: float | None) -> str:
    return f", {_format_duration(seconds_left)} left" if seconds_left else ""
