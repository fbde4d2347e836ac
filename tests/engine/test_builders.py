import json
import shutil
from pathlib import Path

import pytest

import oneshot
from oneshot.engine.families import base
from oneshot.features import GraphContext
from tests.fixtures.format_v1 import outputs
from tests.support.graphs import generate_random_triples, write_dataset
from tests.support.runs import InterruptingReporter

FORMAT_V1_FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
MAX_NODES = 10


def copy_v1_run(name, directory, **changed_settings):
    path = shutil.copytree(FORMAT_V1_FIXTURES / name, directory)
    manifest = json.loads((path / "run.json").read_bytes())
    manifest["settings"] |= changed_settings
    (path / "run.json").write_text(json.dumps(manifest))
    return path


def write_random_dataset(directory, num_triples):
    triples = generate_random_triples(0, 200, 2, num_triples)
    return write_dataset(directory, train=triples[10:], valid=triples[:5], test=triples[5:10])


@pytest.fixture
def edge_limits(monkeypatch):
    """Makes small graphs get a derived edge limit, and records the limit of each sampling call."""
    monkeypatch.setattr(base, "EDGE_LIMIT_MIN_TRIPLES", 0)
    limits = []
    sample_subgraphs = GraphContext.sample_subgraphs

    def record_limit(context, entity, relation):
        limits.append(context.sampler.max_edges)
        return sample_subgraphs(context, entity, relation)

    monkeypatch.setattr(GraphContext, "sample_subgraphs", record_limit)
    return limits


@pytest.mark.parametrize("edge_ratio", [None, 0.25])
def test_derived_edge_limit_is_count_and_given_limit_is_ratio(tmp_path, edge_limits, edge_ratio):
    settings = {"steps": 2, "layers": 2, "max_nodes": MAX_NODES, "focus": 0, "edge_ratio": edge_ratio}
    oneshot.train(write_random_dataset(tmp_path / "data", 1000), out=tmp_path / "run", **settings)
    run = oneshot.load(tmp_path / "run")
    for num_triples in (100, 300, 3000):
        dataset = write_random_dataset(tmp_path / f"data-{num_triples}", num_triples)
        num_train_triples = len(oneshot.data.load_dataset(dataset).train)
        edge_limits.clear()
        run.evaluate(dataset=dataset)
        expected = int(0.25 * num_train_triples) if edge_ratio else min(16 * MAX_NODES, num_train_triples)
        assert set(edge_limits) == {expected}


def test_derived_edge_limit_of_v1_run_is_count(tmp_path, edge_limits):
    graph = oneshot.load(FORMAT_V1_FIXTURES / "gnn_finished").graph
    settings = {"max_nodes": 3, "edge_ratio": 16 * 3 / len(graph.train)}
    run = oneshot.load(copy_v1_run("gnn_finished", tmp_path / "run", **settings))
    relation = graph.vocabulary.relations[0]
    entities = graph.vocabulary.entities
    facts = [(head, relation, tail) for head in entities[:15] for tail in entities[15:30]]
    run.predict(head=entities[0], relation=relation, facts=facts)
    assert set(edge_limits) == {16 * 3}


def test_v1_run_resumes_with_its_rounded_hidden_share(tmp_path):
    """Version 1 trained with ten rounds for both 0.1, which the fixture has, and 0.104."""
    expected = json.loads((FORMAT_V1_FIXTURES / "gnn_interrupted.json").read_bytes())
    expected_losses = expected["resumed"]["losses"]
    path = copy_v1_run("gnn_interrupted", tmp_path / "run", hidden_share=0.104)
    num_steps = json.loads((path / "run.json").read_bytes())["settings"]["steps"]
    arguments = outputs.get_dataset_arguments(FORMAT_V1_FIXTURES, expected["provided_splits"])
    arguments |= {"out": path, "resume": True, "device": "cpu", "hidden_share": 0.104}

    # The second resume starts from a checkpoint of the current format.
    with pytest.raises(KeyboardInterrupt):
        oneshot.train(**arguments, reporter=InterruptingReporter(num_steps - 5))
    recorder = outputs.LossRecorder()
    oneshot.train(**arguments, reporter=recorder)
    assert len(recorder.losses) == 4
    assert recorder.losses == pytest.approx(
        {step: expected_losses[step] for step in recorder.losses}, rel=1e-3
    )
