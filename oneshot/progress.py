"""Progress reporting from long-running jobs to their caller."""

import threading


class Reporter:
    """Receives the progress of a job. Every method does nothing; override those that you need."""

    def note(self, text: str) -> None:
        """Receives a one-sentence message about the data or the run."""

    def count(self, task: str, done: int, total: int | None) -> None:
        """Receives the progress of a countable task.

        Args:
            task: The name of the task.
            done: The number of finished units: bytes of a download, or answers of an evaluation.
            total: The number of all units, or None if it is unknown.
        """

    def step(self, progress: float, step: int, loss: float, seconds_left: float | None) -> None:
        """Receives the result of a training step.

        Args:
            progress: The used fraction of the training budget, from 0 to 1.
            step: The number of finished steps.
            loss: The training loss.
            seconds_left: The estimated remaining time, or None if it is unknown.
        """

    def validated(self, row: dict[str, float]) -> None:
        """Receives the row that a validation has added to the run's history."""


class ProgressCounter:
    """A thread-safe counter of finished work, which never calls its reporter concurrently.

    Args:
        reporter: Receives the count after every change, starting with zero.
        task: The name of the task.
        total: The number of all units of work.
    """

    def __init__(self, reporter: Reporter, task: str, total: int) -> None:
        self.reporter = reporter
        self.task = task
        self.total = total
        self.done = 0
        self._lock = threading.Lock()
        reporter.count(task, 0, total)

    def advance(self, count: int) -> None:
        """Adds `count` finished units and reports the new count."""
        with self._lock:
            self.done += count
            self.reporter.count(self.task, self.done, self.total)
