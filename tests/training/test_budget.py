import time

import pytest

from oneshot.training.budget import Budget
from oneshot.training.lr_schedule import get_lr_multiplier


def run_until_spent(monkeypatch, budget, seconds_per_step):
    """Takes steps on a mock clock that starts at 0, and returns their number."""
    step = 0
    progress = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: step * seconds_per_step)
    while progress < 1:
        step += 1
        progress = budget.update_progress(step, progress)
    return step


@pytest.mark.parametrize("seconds_per_step", [0.1, 7, 25])
def test_budget_ends_last_step_before_deadline(monkeypatch, seconds_per_step):
    budget = Budget(max_steps=None, time_limit_minutes=1, start_time=0)
    elapsed_seconds = run_until_spent(monkeypatch, budget, seconds_per_step) * seconds_per_step
    assert 60 - 2 * seconds_per_step < elapsed_seconds <= 60 + 1e-6


@pytest.mark.parametrize(("seconds_per_step", "expected_steps"), [(0.1, 100), (2, 30)])
def test_budget_ends_at_earlier_of_step_and_time_limit(monkeypatch, seconds_per_step, expected_steps):
    budget = Budget(max_steps=100, time_limit_minutes=1, start_time=0)
    assert run_until_spent(monkeypatch, budget, seconds_per_step) == pytest.approx(expected_steps, abs=1)


def test_lr_multiplier_follows_warmup_stable_decay():
    multipliers = [get_lr_multiplier(progress) for progress in (0, 0.01, 0.02, 0.5, 0.75, 1)]
    assert multipliers == pytest.approx([0.1, 0.55, 1, 1, 0.5, 0])
