import signal

import numpy as np
import pytest
import torch

import oneshot
from oneshot.data import load_dataset
from oneshot.models import ComplEx
from oneshot.runtime.device import CPU
from oneshot.training import MaskingRound
from oneshot.training.budget import Budget
from oneshot.training.complex_pretraining import ComplExTrainer
from tests.support.runs import SMALL_SETTINGS, InterruptingReporter, have_same_weights

EMBEDDING_SETTINGS = SMALL_SETTINGS | {"embedding_width": 16}


def to_real_table(table):
    return torch.cat([table.real, table.imag], dim=1)


def test_complex_log_odds_match_complex_arithmetic():
    generator = torch.Generator().manual_seed(0)
    entities = torch.randn(9, 3, dtype=torch.cfloat, generator=generator)
    relations = torch.randn(4, 3, dtype=torch.cfloat, generator=generator)
    model = ComplEx(to_real_table(entities), to_real_table(relations))
    entity = torch.tensor([2, 5])
    relation = torch.tensor([3, 0])
    candidate_ids = torch.tensor([8, 1, 2])
    expected = (entities[entity] * relations[relation] @ entities.conj().T).real.log_softmax(dim=1)
    torch.testing.assert_close(
        model.compute_log_odds(entity, relation, candidate_ids), expected[:, candidate_ids]
    )


def test_complex_trainer_fits_training_triples():
    graph = load_dataset("demo")
    trainer = ComplExTrainer(graph, hidden_channels=64, regularization_weight=0.003, seed=0, device=CPU)
    budget = Budget(max_steps=300, time_limit_minutes=None, start_time=0)
    assert len(list(trainer.train_steps(graph.train, budget))) == 300
    head, relation, tail = torch.from_numpy(graph.train[:500].T)
    log_odds = trainer.embeddings.compute_log_odds(head, relation, torch.arange(graph.num_entities))
    hits_at_10 = (log_odds.topk(10).indices == tail[:, None]).any(dim=1).float().mean()
    assert hits_at_10 > 0.9


def test_predictor_targets_exclude_pretraining_triples(tmp_path, monkeypatch):
    pretraining_triples = set()
    targets = set()
    train_steps = ComplExTrainer.train_steps
    get_targets = MaskingRound.get_targets

    def record_pretraining_triples(self, triples, budget):
        pretraining_triples.update(map(tuple, triples))
        return train_steps(self, triples, budget)

    def record_targets(self, query_indices, rng):
        result = get_targets(self, query_indices, rng)
        for source, relation, answer_ids in zip(*result, strict=True):
            targets.update((source, relation, answer) for answer in answer_ids)
        return result

    monkeypatch.setattr(ComplExTrainer, "train_steps", record_pretraining_triples)
    monkeypatch.setattr(MaskingRound, "get_targets", record_targets)
    run = oneshot.train("demo", out=tmp_path, hidden_share=0.01, **EMBEDDING_SETTINGS)
    assert pretraining_triples < set(map(tuple, run.graph.train))
    assert targets
    assert not pretraining_triples & targets


def test_run_with_embeddings_resumes_in_both_stages(tmp_path):
    uninterrupted = oneshot.train("demo", out=tmp_path / "uninterrupted", **EMBEDDING_SETTINGS)
    directory = tmp_path / "interrupted"
    pretraining_percentages = []

    class PretrainingInterrupter(InterruptingReporter):
        def count(self, task, done, total):
            pretraining_percentages.append(done)
            if done == 50:
                signal.raise_signal(signal.SIGINT)

    for _ in range(2):  # Once halfway through pretraining, and once at step 5 of the predictor.
        with pytest.raises(KeyboardInterrupt):
            oneshot.train(
                "demo", out=directory, resume=True, reporter=PretrainingInterrupter(5), **EMBEDDING_SETTINGS
            )
    assert len(pretraining_percentages) == EMBEDDING_SETTINGS["steps"]
    assert have_same_weights(
        uninterrupted, oneshot.train("demo", out=directory, resume=True, **EMBEDDING_SETTINGS)
    )
    assert oneshot.load(directory).evaluate(limit=50) == uninterrupted.evaluate(limit=50)


def test_run_with_embeddings_rejects_other_entities(tmp_path):
    run = oneshot.train("demo", out=tmp_path / "run", **EMBEDDING_SETTINGS | {"steps": 0})
    relation = run.graph.vocabulary.relations[0]
    pairs = np.random.default_rng(0).integers(30, size=(200, 2))
    (tmp_path / "other.tsv").write_text("".join(f"a{head}\t{relation}\ta{tail}\n" for head, tail in pairs))
    with pytest.raises(oneshot.OneshotError, match="entity embeddings"):
        run.evaluate(dataset=tmp_path / "other.tsv")
