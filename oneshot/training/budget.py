"""Conversion of a limit in steps or in wall-clock time to progress from 0 to 1."""

import time
from typing import NamedTuple

MIN_ESTIMATE_SECONDS = 1  # The step rate over a shorter time is too noisy for an estimate.


class _ProgressSample(NamedTuple):
    time: float
    progress: float


class Budget:
    """Tracks which fraction of its steps or of its time a run has spent.

    With both limits, progress follows the one that runs out first.

    Args:
        max_steps: The limit in steps, or None.
        time_limit_minutes: The limit in minutes, or None.
        start_time: The `time.monotonic` value at which the run would have started if it had never been
            interrupted.

    Attributes:
        reserved_seconds: Time to leave unused before the deadline, for the work after the last step.
    """

    def __init__(self, max_steps: int | None, time_limit_minutes: float | None, start_time: float) -> None:
        self.max_steps = max_steps
        self.start_time = start_time
        self.deadline = None if time_limit_minutes is None else start_time + 60 * time_limit_minutes
        self.reserved_seconds = 0.0
        self._num_timed_steps = 0
        self._first_sample: _ProgressSample | None = None

    @property
    def elapsed_seconds(self) -> float:
        """The time spent on the run, including earlier invocations."""
        return time.monotonic() - self.start_time

    def update_progress(self, step: int, previous_progress: float) -> float:
        """Computes the progress after a step. Call it once for each step.

        The time scale starts at the first call, so that compiling the kernels uses up time but none of the
        learning rate schedule. It ends one step and `reserved_seconds` before the deadline.

        Args:
            step: Number of steps taken so far.
            previous_progress: The progress before the last step.

        Returns:
            The new progress, from `previous_progress` to 1.
        """
        now = time.monotonic()
        progress = previous_progress
        if self.max_steps is not None:
            progress = max(step / self.max_steps, progress)
        if self._first_sample is None:
            self._first_sample = _ProgressSample(now, progress)
        if self.deadline is None:
            return min(progress, 1.0)

        first = self._first_sample
        timed_seconds = now - first.time
        seconds_per_step = timed_seconds / max(self._num_timed_steps, 1)
        self._num_timed_steps += 1
        available_seconds = self.deadline - self.reserved_seconds - seconds_per_step - first.time
        if available_seconds <= 0:
            return 1.0
        time_progress = first.progress + (1 - first.progress) * timed_seconds / available_seconds
        return min(max(progress, time_progress), 1.0)

    def estimate_seconds_left(self, progress: float) -> float | None:
        """Returns the expected time from `progress` to the end, or None until the step rate is known."""
        now = time.monotonic()
        estimates = []
        if self.deadline is not None:
            estimates.append(max(self.deadline - now, 0))
        if self.max_steps is not None:
            first = self._first_sample
            if first is None or now - first.time < MIN_ESTIMATE_SECONDS or progress <= first.progress:
                return None
            estimates.append((now - first.time) * (1 - progress) / (progress - first.progress))
        return min(estimates)
