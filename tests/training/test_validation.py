import pandas as pd
import pytest

import oneshot
from oneshot.training import early_stopping, validator
from oneshot.training.early_stopping import should_save_as_best, should_stop_early
from oneshot.training.validator import should_validate
from tests.support.graphs import generate_random_triples, write_dataset


def make_history(mrr_by_step):
    return [{"step": step, "valid_mrr": mrr} for step, mrr in mrr_by_step.items()]


def read_last_validated_step(run):
    return pd.read_csv(run.path / "history.csv")["step"].max()


@pytest.mark.parametrize(
    ("max_steps", "early_steps"), [(8, []), (800, []), (4000, [250]), (80_000, [250, 500, 1000, 2000, 4000])]
)
def test_should_validate_adds_early_validations_to_long_runs(max_steps, early_steps):
    validated_steps = [
        step
        for step in range(1, max_steps + 1)
        if should_validate(step, (step - 1) / max_steps, step / max_steps)
    ]
    assert validated_steps == early_steps + [max_steps * number // 8 for number in range(1, 9)]


def test_should_stop_early_only_long_after_best_mrr():
    assert should_stop_early(make_history({500: 0.4, 1000: 0.5, 3000: 0.49}))
    assert not should_stop_early(make_history({500: 0.4, 1000: 0.5, 2900: 0.3}))
    assert not should_stop_early(make_history({500: 0.4, 1000: 0.3, 9000: 0.41}))
    assert not should_stop_early(make_history({10: 0.4, 80: 0.3}))


def test_should_save_as_best_tolerates_sampling_noise():
    assert should_save_as_best(make_history({1: 0.5}), mrr=0.499, num_queries=2500)
    assert not should_save_as_best(make_history({1: 0.5, 2: 0.4}), mrr=0.49, num_queries=2500)


@pytest.mark.parametrize("early_stop", [True, False])
def test_early_stop_ends_flat_run_until_budget_changes(tmp_path, monkeypatch, early_stop):
    monkeypatch.setattr(validator, "FIRST_VALIDATION_STEP", 2)
    monkeypatch.setattr(early_stopping, "MIN_BEST_STEP", 4)
    triples = generate_random_triples(0, 40, 2, 300)
    dataset = write_dataset(
        tmp_path / "data", train=triples[:200], valid=triples[200:250], test=triples[250:]
    )
    options = {"steps": 48, "layers": 1, "learning_rate": 0, "early_stop": early_stop}
    for resume in (False, True):
        run = oneshot.train(dataset, out=tmp_path / "run", resume=resume, **options)
        assert read_last_validated_step(run) == (12 if early_stop else 48)
    run = oneshot.train(dataset, out=tmp_path / "run", resume=True, steps=48)
    assert read_last_validated_step(run) == 48
