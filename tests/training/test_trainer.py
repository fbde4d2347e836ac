import gc
import weakref

import pytest
import torch

from oneshot import Settings
from oneshot.data import load_dataset
from oneshot.engine.builders import build_trainer
from oneshot.engine.families import build_model
from oneshot.engine.run_directory import RunDirectory
from oneshot.training import Callback, TrainingDivergedError
from oneshot.training.optimizer import build_optimizer, get_optimizer_state, load_optimizer_state
from tests.support.runs import SMALL_SETTINGS


class RecordingCallback(Callback):
    def __init__(self):
        self.events = []

    def on_resume(self, trainer):
        self.events.append(("resume", trainer.state.step))

    def on_train_start(self, trainer):
        self.events.append(("train_start", trainer.state.step))

    def on_step_start(self, trainer):
        self.events.append(("step_start", trainer.state.step))

    def on_step_end(self, trainer, loss):
        self.events.append(("step_end", trainer.state.step))

    def on_validation_end(self, trainer, metrics):
        self.events.append(("validation_end", trainer.state.step))

    def on_train_end(self, trainer):
        self.events.append(("train_end", trainer.state.step))


@pytest.fixture(scope="module")
def graph():
    return load_dataset("demo")


def make_trainer(graph, directory, callbacks=(), **overrides):
    settings = Settings().with_overrides(SMALL_SETTINGS | overrides)
    model = build_model(settings, graph)
    return build_trainer(model, graph, settings, RunDirectory(directory), extra_callbacks=callbacks)


def test_trainer_calls_hooks_in_order(graph, tmp_path):
    callback = RecordingCallback()
    make_trainer(graph, tmp_path, [callback], steps=1).fit()
    resumed = make_trainer(graph, tmp_path, [callback], steps=1)
    resumed.resume(RunDirectory(tmp_path).load_checkpoint())
    resumed.fit()
    assert callback.events == [
        ("train_start", 0),
        ("step_start", 0),
        ("step_end", 1),
        ("validation_end", 1),
        ("train_end", 1),
        ("resume", 1),
        ("train_start", 1),
        ("train_end", 1),
    ]


def test_trainer_raises_on_non_finite_loss_and_ends_callbacks(graph, tmp_path):
    callback = RecordingCallback()
    trainer = make_trainer(graph, tmp_path, [callback])
    with torch.no_grad():
        next(trainer.model.parameters()).fill_(torch.nan)
    with pytest.raises(TrainingDivergedError, match=r"diverged at step 1.* Lower the learning_rate"):
        trainer.fit()
    assert callback.events[-1] == ("train_end", 0)


def test_trainer_frees_context_before_building_next_round(graph, tmp_path):
    trainer = make_trainer(graph, tmp_path, hidden_share=0.001)
    build_context = trainer.edge_masker.build_context
    context_references = []

    def check_and_build_context(triples):
        gc.collect()
        assert all(reference() is None for reference in context_references)
        context = build_context(triples)
        context_references.append(weakref.ref(context))
        return context

    trainer.edge_masker.build_context = check_and_build_context
    losses = trainer.train_steps()
    while len(context_references) < 2:
        next(losses)


def test_optimizer_state_is_restored_by_parameter_name():
    class TwoParameterModel(torch.nn.Module):
        def __init__(self, names):
            super().__init__()
            for name in names:
                self.register_parameter(name, torch.nn.Parameter(torch.zeros(3)))

        def get_parameter_groups(self):
            return [{"params": list(self.parameters()), "lr_multiplier": 1.0}]

    model = TwoParameterModel(["first", "second"])
    optimizer = build_optimizer(model, weight_decay=0)
    model.first.grad = torch.ones(3)
    model.second.grad = -torch.ones(3)
    optimizer.step()

    reordered_model = TwoParameterModel(["second", "first"])
    restored = build_optimizer(reordered_model, weight_decay=0)
    load_optimizer_state(restored, reordered_model, get_optimizer_state(optimizer, model))
    torch.testing.assert_close(restored.state[reordered_model.first], optimizer.state[model.first])
    torch.testing.assert_close(restored.state[reordered_model.second], optimizer.state[model.second])
