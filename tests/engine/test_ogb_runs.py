"""Training, evaluation and submission on small synthetic datasets in the OGB layouts."""

import importlib
import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

import oneshot
from benchmarks.complex import compute_mrr as compute_complex_mrr
from oneshot.cli.app import build_app
from oneshot.data import load_dataset
from oneshot.data.datasets.ogb_pickle import read_arrays
from oneshot.engine.builders import build_edge_masker
from oneshot.evaluation import evaluator, ranking_task
from oneshot.evaluation.ogb_evaluator import OGBEvaluator
from oneshot.models import EmbeddingScoreFeature
from tests.support.graphs import write_small_biokg, write_small_wikikg2
from tests.support.ogb_layout import save_split

SETTINGS = {"steps": 3, "max_nodes": 20, "layers": 2, "width": 32}


@pytest.fixture
def data_directory(tmp_path):
    write_small_wikikg2(tmp_path / "data")
    write_small_biokg(tmp_path / "data")
    return tmp_path / "data"


class FirstStepInterrupter(oneshot.Reporter):
    def step(self, progress, step, loss, seconds_left):
        raise KeyboardInterrupt


def compute_official_mrr(run, split):
    """Computes OGB's MRR from `predict`, which scores all entities and never sees the negatives."""
    entities = run.graph.vocabulary.entities
    relations = run.graph.vocabulary.relations
    triples = getattr(run.graph, split)
    ogb_evaluator = OGBEvaluator(run.graph.name)
    tail_negatives, head_negatives = run.graph.negatives[split]
    tail_queries = [(entities[head], relations[relation], "?") for head, relation, _ in triples]
    head_queries = [("?", relations[relation], entities[tail]) for _, relation, tail in triples]
    for answer_column, queries, answers, negatives in (
        ("tail", tail_queries, triples[:, 2], tail_negatives),
        ("head", head_queries, triples[:, 0], head_negatives),
    ):
        table = run.predict(queries=queries, k=len(entities), include_known=True)
        # [num_triples, num_entities]
        scores = table.pivot(index="query", columns=answer_column, values="score")[entities].to_numpy()
        positive_scores = scores[np.arange(len(triples)), answers]
        ogb_evaluator.add_scores(positive_scores, np.take_along_axis(scores, negatives, axis=1))
    return ogb_evaluator.mrr


@pytest.mark.parametrize("name", ["ogbl-wikikg2", "ogbl-biokg"])
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="gnn"),
        pytest.param({"embedding_width": 8, "solver": "push"}, id="embeddings"),
        pytest.param({"model": "paper"}, id="paper"),
        pytest.param({"model": "selfhier", "beam": 4, "guesses": 4}, id="selfhier"),
    ],
)
def test_evaluate_matches_ogb_evaluator(data_directory, tmp_path, monkeypatch, name, overrides):
    trained = oneshot.train(name, data_dir=data_directory, out=tmp_path / "run", **SETTINGS | overrides)
    shutil.rmtree(data_directory)
    run = oneshot.load(trained.path.rename(tmp_path / "moved"))
    expected = pytest.approx(compute_official_mrr(run, "test"), abs=2e-4)
    assert run.evaluate().mrr == expected
    assert run.evaluate(limit=7).queries == 14
    monkeypatch.setattr(evaluator, "MAX_ROWS_PER_SHARED_QUERY", 1)
    monkeypatch.setattr(ranking_task, "ROW_CHUNK_SIZE", 2)
    assert run.evaluate().mrr == expected


def test_limit_ranks_sampled_triples_among_their_own_negatives(data_directory, tmp_path):
    run = oneshot.train(
        "ogbl-wikikg2", data_dir=data_directory, out=tmp_path / "run", embedding_width=8, **SETTINGS
    )
    indices = run.graph.select_held_out_indices("valid", 7)
    sampled_graph = replace(
        run.graph,
        valid=run.graph.valid[indices],
        negatives={"valid": run.graph.negatives["valid"][:, indices]},
    )
    sampled_run = oneshot.Run(run.path, sampled_graph, run.settings, run.model)
    assert run.evaluate("valid", limit=7).mrr == pytest.approx(sampled_run.evaluate("valid").mrr)
    embeddings = run.model.get_feature(EmbeddingScoreFeature).embeddings
    expected_mrr = compute_complex_mrr(embeddings, sampled_graph, "valid", None)
    assert compute_complex_mrr(embeddings, run.graph, "valid", 7) == pytest.approx(expected_mrr)


@pytest.mark.parametrize("match_validation", [False, True])
def test_edge_masker_masks_stored_reverse_with_its_triple(data_directory, match_validation):
    graph = load_dataset("ogbl-biokg", data_dir=data_directory)
    edge_masker = build_edge_masker(
        graph, oneshot.Settings(hidden_share=0.25, match_validation=match_validation)
    )
    train_triples = set(map(tuple, graph.train))
    all_targets = set()
    for round_index in range(4):
        visible_array, queries = edge_masker.split_edges(round_index)
        visible_triples = set(map(tuple, visible_array))
        targets = set(map(tuple, queries[queries[:, 1] < graph.num_relations]))
        assert visible_triples <= train_triples
        assert not visible_triples & (targets | {triple[::-1] for triple in targets})
        all_targets |= targets
    assert all_targets == train_triples


def test_predict_ranks_entities_of_relation_type_first(data_directory, tmp_path):
    run = oneshot.train("ogbl-biokg", data_dir=data_directory, out=tmp_path / "run", **SETTINGS)
    answers = run.predict(head="drug:003", relation="treats", k=30, include_known=True)
    assert answers["tail"].str.startswith("disease:").all()


def test_predict_infers_type_of_new_entity_from_its_relation(data_directory, tmp_path):
    run = oneshot.train("ogbl-biokg", data_dir=data_directory, out=tmp_path / "run", steps=0)
    query = {"head": "drug:003", "relation": "treats", "candidates": ["new drug", "new disease"]}
    table = run.predict(**query, facts=[("new drug", "treats", "new disease")])
    assert table["tail"][0] == "new disease"
    assert table["score"][1] < -900 < table["score"][0]


def test_train_does_not_depend_on_negatives(data_directory, tmp_path):
    def train_weights(output_directory):
        run = oneshot.train(
            "ogbl-wikikg2", data_dir=data_directory, out=output_directory, embedding_width=8, **SETTINGS
        )
        embeddings = run.model.get_feature(EmbeddingScoreFeature).embeddings
        return [embeddings.entity_embeddings, *run.model.parameters()]

    expected_weights = train_weights(tmp_path / "original")
    for split in ("valid", "test"):
        path = data_directory / f"ogbl_wikikg2/split/time/{split}.pt"
        arrays = read_arrays(path)
        save_split(path, arrays | {"tail_neg": arrays["tail_neg"] // 2, "padding": np.zeros(99)})
    actual_weights = train_weights(tmp_path / "modified")
    assert all(
        actual.equal(expected) for actual, expected in zip(actual_weights, expected_weights, strict=True)
    )


def test_submit_shares_seeds_among_jobs_and_reports_official_mrr(data_directory, tmp_path):
    output_directory = tmp_path / "submission"
    task = SETTINGS | {"data_dir": data_directory, "out": output_directory, "tried": {"layers": [4, 1]}}
    assert oneshot.submit("ogbl-wikikg2", seeds=[0, 7], **task).missing == [1, 2, 3, 4, 5, 6, 8, 9]
    with pytest.raises(oneshot.OneshotError, match=r"layers=2 \(requested 3\)"):
        oneshot.submit("ogbl-wikikg2", **task | {"layers": 3})
    finished_checkpoint = output_directory / "seed-7/last.safetensors"
    modification_time = finished_checkpoint.stat().st_mtime_ns

    with pytest.raises(KeyboardInterrupt):
        oneshot.submit("ogbl-wikikg2", reporter=FirstStepInterrupter(), **task)
    with FileLock(output_directory / ".seed-4.lock"):
        assert oneshot.submit("ogbl-wikikg2", **task).missing == [4]
    (output_directory / "submission.txt").write_text("Contact: Ada")
    with pytest.warns(oneshot.OneshotWarning, match="submission.backup-1.txt"):
        summary = oneshot.submit("ogbl-wikikg2", **task).form

    assert (output_directory / "submission.backup-1.txt").read_text() == "Contact: Ada"
    assert finished_checkpoint.stat().st_mtime_ns == modification_time
    assert summary == json.loads((output_directory / "submission.json").read_text())
    runs = [oneshot.load(output_directory / f"seed-{seed}") for seed in range(10)]
    assert [run.settings.seed for run in runs] == list(range(10))
    for split in ("valid", "test"):
        mrr_by_seed = [run.evaluate(split).mrr for run in runs]
        reported = summary[f"{split}_mrr"]
        assert reported["mean"] == pytest.approx(np.mean(mrr_by_seed), abs=1e-6)
        assert reported["std"] == pytest.approx(np.std(mrr_by_seed, ddof=1), abs=1e-6)
        assert reported["seeds"][1] == pytest.approx(compute_official_mrr(runs[1], split), abs=2e-4)
    assert summary["parameters"] == sum(parameter.numel() for parameter in runs[0].model.parameters())
    assert "layers: [1, 2*, 4]" in (output_directory / "submission.txt").read_text()


@pytest.mark.parametrize(("starts_on_gpu", "expected_batch_size"), [(True, 256), (False, 32)])
def test_submit_keeps_default_batch_of_first_device(
    data_directory, tmp_path, monkeypatch, starts_on_gpu, expected_batch_size
):
    monkeypatch.setattr("oneshot.engine.defaults.TRIPLES_PER_BATCH_SCALE", 1)
    submit_module = importlib.import_module("oneshot.engine.submit")
    seed_settings = []
    monkeypatch.setattr(submit_module, "_run_seed", lambda *arguments: seed_settings.append(arguments[2]))
    for on_gpu in (starts_on_gpu, not starts_on_gpu):
        monkeypatch.setattr(submit_module, "has_triton", lambda _, on_gpu=on_gpu: on_gpu)
        oneshot.submit("ogbl-wikikg2", seeds=[0], data_dir=data_directory, out=tmp_path / "out")
    assert [settings.batch_size for settings in seed_settings] == [expected_batch_size] * 2


def test_submit_stores_command_that_continues_submission(data_directory, tmp_path):
    task = SETTINGS | {
        "data_dir": data_directory,
        "out": tmp_path / "out",
        "embedding_width": 4,
        "votes": False,
    }
    oneshot.submit("ogbl-biokg", seeds=range(9), **task)
    command = json.loads((tmp_path / "out/task.json").read_text())["command"]
    path_arguments = ["--data-dir", data_directory, "--out", tmp_path / "out"]
    program, *arguments = shlex.split(command)
    result = CliRunner().invoke(build_app(), [*arguments, *map(str, path_arguments)])
    assert (program, result.exit_code) == ("oneshot", 0)
    assert f"Command: {command}\n" in result.stdout


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("demo", {}, "submit is for"),
        ("ogbl-biokg", {"seed": 3}, "--seeds"),
        ("ogbl-biokg", {"seeds": [10]}, "0 to 9"),
    ],
)
def test_submit_rejects_invalid_arguments(name, options, message):
    with pytest.raises(oneshot.OneshotError, match=message):
        oneshot.submit(name, **options)


def test_ogb_evaluator_does_not_start_version_check_thread():
    program = (
        "import threading; threading.Thread.start = None; "
        "from oneshot.evaluation.ogb_evaluator import OGBEvaluator; print(OGBEvaluator('ogbl-biokg').version)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).startswith("1.")


def test_resume_rewrites_only_changed_graph_files(data_directory, tmp_path):
    arguments = {"data_dir": data_directory, "out": tmp_path / "run", "resume": True} | SETTINGS
    entity = load_dataset("ogbl-wikikg2", data_dir=data_directory).vocabulary.entities[0]
    run = oneshot.train("ogbl-wikikg2", labels={entity: "First"}, **arguments)
    # The copy has no hard links, so linking the negatives again changes their inodes.
    directory = shutil.copytree(run.path, tmp_path / "copy")
    file_names = ["graph.json", "triples.safetensors", "valid_negatives.npy", "test_negatives.npy"]

    def find_rewritten_files(labels):
        inodes = {name: (directory / name).stat().st_ino for name in file_names}
        oneshot.train("ogbl-wikikg2", labels=labels, **arguments | {"out": directory})
        return [name for name in file_names if (directory / name).stat().st_ino != inodes[name]]

    assert find_rewritten_files(None) == []
    assert find_rewritten_files({entity: "Second"}) == ["graph.json"]
    assert oneshot.load(directory).graph.vocabulary.labels[entity] == "Second"
