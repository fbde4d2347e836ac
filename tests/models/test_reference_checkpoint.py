import gzip
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import oneshot
from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.families import build_model
from oneshot.features import GraphContext
from oneshot.inference.calibration import Calibration
from oneshot.models import Scorer, infer_settings, read_reference_checkpoint

NUM_GOLDEN_RELATIONS = 37
# The settings of each golden checkpoint that `infer_settings` cannot read from its tensors.
GOLDEN_SETTINGS = {
    "yago": {},
    "wn18rr_shape": {"activation": "identity", "shortcut": True, "concat": False},
    "nell_shape": {},
}


@pytest.mark.parametrize("name", GOLDEN_SETTINGS)
def test_reference_checkpoint_reproduces_golden_scores(shared_directory, name):
    cases = load_file(shared_directory / "golden/cases.safetensors")
    triples = cases["triples"].numpy()
    vocabulary = Vocabulary(
        [f"e{index}" for index in range(int(cases["num_entities"]))],
        [f"r{index}" for index in range(NUM_GOLDEN_RELATIONS)],
    )
    graph = KnowledgeGraph(name, vocabulary, train=triples, valid=triples[:0], test=triples[:0])
    state_dict = read_reference_checkpoint(shared_directory / f"golden/{name}.safetensors")
    settings = oneshot.Settings(model="paper", **infer_settings(state_dict), **GOLDEN_SETTINGS[name])
    model = build_model(settings, graph)
    model.load_state_dict(state_dict)

    context = GraphContext(triples, graph.num_entities, graph.num_relations, node_ratio=1.0)
    entity, relation = cases["queries"].numpy().T
    scores = Scorer(model, context).compute_scores_numpy(context.sample_subgraphs(entity, relation))
    np.testing.assert_allclose(scores, cases[f"scores.{name}"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("num_triples", "expected_metrics"),
    [
        # The expected values of the golden checkpoint.
        pytest.param(500, (0.266, 0.187, 0.411), marks=pytest.mark.slow),
        # Measured with oneshot 0.1.0, which reproduces the row above.
        (20, (0.258, 0.175, 0.45)),
    ],
)
def test_reference_checkpoint_reproduces_yago_metrics(
    shared_directory, tmp_path, monkeypatch, num_triples, expected_metrics
):
    # Calibration does not affect ranks, and would score more queries than the short case does.
    monkeypatch.setattr("oneshot.engine.train.fit_calibration", lambda *_: Calibration())
    source = shared_directory / "data/YAGO3-10-partial"
    dataset = tmp_path / "yago"
    dataset.mkdir()
    for split in ("train", "valid", "test"):
        shutil.copyfile(source / f"{split}.tsv.gz", dataset / f"{split}.tsv.gz")
    (dataset / "entities.txt").write_bytes(gzip.decompress((source / "entities.txt.gz").read_bytes()))
    shutil.copyfile(source / "reference_relation_order.txt", dataset / "relations.txt")

    weights = shared_directory / "golden/yago.safetensors"
    metrics = oneshot.train(dataset, out=tmp_path / "run", weights=weights, steps=0).evaluate(
        limit=num_triples
    )
    assert (metrics.mrr, metrics.hits_at_1, metrics.hits_at_10) == pytest.approx(expected_metrics, abs=0.005)


def test_read_reference_checkpoint_reads_pt_format(shared_directory, tmp_path):
    safetensors_path = shared_directory / "golden/yago.safetensors"
    torch.save({"model_state_dict": load_file(safetensors_path)}, tmp_path / "yago.pt")
    expected = read_reference_checkpoint(safetensors_path)
    torch.testing.assert_close(read_reference_checkpoint(tmp_path / "yago.pt"), expected)


def test_train_with_weights_requires_relation_order(shared_directory, tmp_path):
    weights = shared_directory / "golden/yago.safetensors"
    with pytest.raises(oneshot.OneshotError, match=r"relations\.txt"):
        oneshot.train("demo", out=tmp_path / "run", weights=weights, steps=0)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("content", [b"", b"not weights"])
@pytest.mark.parametrize("file_name", ["weights.pt", "weights.safetensors"])
def test_read_reference_checkpoint_rejects_other_formats(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(oneshot.OneshotError, match="neither"):
        read_reference_checkpoint(tmp_path / file_name)


def test_read_reference_checkpoint_rejects_other_models(tmp_path):
    save_file({"readout.weight": torch.zeros(1, 4)}, tmp_path / "best.safetensors")
    with pytest.raises(oneshot.OneshotError, match=r"has no tensor 'gate\.weight_hh_l0'.*--resume"):
        read_reference_checkpoint(tmp_path / "best.safetensors")
