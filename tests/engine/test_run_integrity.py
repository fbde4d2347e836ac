"""The status of a run, the checksums of its files, and recovery from missing weights."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import oneshot
from oneshot import OneshotError
from oneshot.engine.run_directory import RunDirectory
from oneshot.errors import OneshotWarning
from tests.support.graphs import generate_random_triples, write_dataset
from tests.support.runs import InterruptingReporter

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
SETTINGS = {"steps": 2, "layers": 2, "width": 32, "embedding_width": 4}
QUERY = {"head": "e0", "relation": "r0"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(
        tmp_path_factory.mktemp("input") / "data", train=generate_random_triples(0, 20, 2, 150)
    )


@pytest.fixture(scope="module")
def finished_run(dataset, tmp_path_factory):
    return oneshot.train(dataset, out=tmp_path_factory.mktemp("run"), **SETTINGS)


@pytest.fixture(scope="module")
def other_run(tmp_path_factory):
    """A run whose files have the same shapes as those of `finished_run`."""
    directory = tmp_path_factory.mktemp("other")
    dataset = write_dataset(directory / "data", train=generate_random_triples(1, 20, 2, 150))
    return oneshot.train(dataset, out=directory / "run", **SETTINGS)


@pytest.fixture
def run_path(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "run")


def load_without_warning(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", OneshotWarning)
        return oneshot.load(path)


def assert_has_checkpoint_weights(run):
    checkpoint = RunDirectory(run.path).load_checkpoint()
    torch.testing.assert_close(dict(run.model.state_dict()), checkpoint.averaged_weights, atol=0, rtol=0)


def write_zeros(path, keep_metadata):
    with safe_open(path, "pt") as file:
        metadata = file.metadata() if keep_metadata else None
    save_file({name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}, path, metadata)


def reverse_entities(run_path, keep_checksum):
    content = json.loads((run_path / "graph.json").read_bytes())
    content["vocabulary"]["entities"].reverse()
    if not keep_checksum:
        content.pop("checksum", None)
    (run_path / "graph.json").write_text(json.dumps(content))


@pytest.mark.parametrize("keep_metadata", [True, False])
@pytest.mark.parametrize("name", ["best", "embeddings", "triples"])
def test_load_rejects_zeroed_tensors(run_path, name, keep_metadata):
    write_zeros(run_path / f"{name}.safetensors", keep_metadata)
    with pytest.raises(OneshotError, match=rf"{name}\.safetensors is missing or damaged: .*checksum"):
        oneshot.load(run_path)


@pytest.mark.parametrize("name", ["best", "last"])
def test_resume_rejects_zeroed_weights_without_writing(dataset, run_path, name):
    write_zeros(run_path / f"{name}.safetensors", keep_metadata=True)
    manifest = (run_path / "run.json").read_bytes()
    with pytest.raises(OneshotError, match=rf"{name}\.safetensors is missing or damaged: .*checksum"):
        oneshot.train(dataset, out=run_path, resume=True, steps=4)
    assert (run_path / "run.json").read_bytes() == manifest


@pytest.mark.parametrize("keep_checksum", [True, False])
def test_load_rejects_reordered_vocabulary(run_path, keep_checksum):
    reverse_entities(run_path, keep_checksum)
    with pytest.raises(OneshotError, match=r"graph\.json is missing or damaged: .*checksum"):
        oneshot.load(run_path)


def test_load_rejects_edited_settings_but_accepts_crlf(run_path):
    path = run_path / "run.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert oneshot.load(run_path).settings.seed == 0
    path.write_bytes(path.read_bytes().replace(b'"seed": 0', b'"seed": 1'))
    with pytest.raises(OneshotError, match=r"run\.json is missing or damaged: .*checksum"):
        oneshot.load(run_path)


@pytest.mark.parametrize(
    "name", ["run.json", "graph.json", "triples.safetensors", "best.safetensors", "embeddings.safetensors"]
)
def test_load_rejects_file_of_other_run(run_path, other_run, name):
    shutil.copy(other_run.path / name, run_path)
    with pytest.raises(OneshotError, match=r"another run|checksum") as error_info:
        oneshot.load(run_path)
    assert name in str(error_info.value)


def test_resumed_version_1_run_gains_checksums(tmp_path):
    path = shutil.copytree(FIXTURES / "gnn_finished", tmp_path / "run")
    oneshot.train(FIXTURES / "data", out=path, resume=True)
    load_without_warning(path)
    reverse_entities(path, keep_checksum=False)
    with pytest.raises(OneshotError, match=r"graph\.json is missing or damaged: its checksum"):
        oneshot.load(path)


def test_deleted_best_weights_are_recovered_from_checkpoint(dataset, finished_run, run_path):
    (run_path / "best.safetensors").unlink()
    with pytest.warns(OneshotWarning, match=r"best\.safetensors is missing, .* step 2 from last"):
        assert_has_checkpoint_weights(oneshot.load(run_path))
    with pytest.warns(OneshotWarning, match=r"best\.safetensors is missing"):
        oneshot.train(dataset, out=run_path, resume=True)
    assert_has_checkpoint_weights(load_without_warning(run_path))


def test_run_without_any_weights_is_refused_and_restarts(dataset, finished_run, run_path):
    for name in ("best.safetensors", "last.safetensors"):
        (run_path / name).rename(run_path / f"backup-{name}")
    with pytest.raises(OneshotError, match=r"no trained weights.*--resume"):
        oneshot.load(run_path)
    oneshot.train(dataset, out=run_path, resume=True, **SETTINGS)
    assert oneshot.load(run_path).evaluate() == finished_run.evaluate()
    assert len(list(run_path.glob("backup-*"))) == 2


@pytest.mark.parametrize("is_legacy", [False, True])
def test_finished_run_opens_without_checkpoint_and_history(finished_run, tmp_path, is_legacy):
    source_path = FIXTURES / "gnn_finished" if is_legacy else finished_run.path
    path = shutil.copytree(source_path, tmp_path / "run", ignore=shutil.ignore_patterns("last.*", "*.csv"))
    assert load_without_warning(path).evaluate() == load_without_warning(source_path).evaluate()


def test_version_1_status_is_derived():
    with pytest.warns(OneshotWarning, match=r"unfinished: .* at step 12, .* weights of step 10"):
        oneshot.load(FIXTURES / "gnn_interrupted")
    with pytest.raises(OneshotError, match="no trained weights"):
        oneshot.load(FIXTURES / "gnn_embeddings_pretraining")
    assert load_without_warning(FIXTURES / "tune_interrupted" / "trial-0").settings.steps == 4


def test_zero_step_run_is_refused_until_it_is_trained(dataset, tmp_path):
    oneshot.train(dataset, out=tmp_path, steps=0, layers=2)
    run = oneshot.load(tmp_path)
    for call in (run.evaluate, lambda: run.predict(**QUERY), lambda: run.explain(**QUERY)):
        with pytest.raises(OneshotError, match="no trained weights: it was saved with steps=0"):
            call()

    untrained_weights = (tmp_path / "best.safetensors").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        oneshot.train(dataset, out=tmp_path, resume=True, steps=100, reporter=InterruptingReporter(2))
    # The state after a crash between the writes of last.safetensors and best.safetensors.
    (tmp_path / "best.safetensors").write_bytes(untrained_weights)
    with pytest.warns(OneshotWarning, match="weights of step 3"):
        assert_has_checkpoint_weights(oneshot.load(tmp_path))


def test_zero_step_run_with_initial_weights_is_finished(tmp_path, monkeypatch):
    dataset = write_dataset(tmp_path / "data", train=generate_random_triples(0, 20, 2, 150))
    (dataset / "relations.txt").write_text("r0\nr1\n")
    source_run = oneshot.train(dataset, out=tmp_path / "source", model="paper", steps=1, layers=2, width=32)
    weights = source_run.model.state_dict()
    monkeypatch.setattr("oneshot.engine.train.read_reference_checkpoint", lambda _: weights)
    oneshot.train(dataset, out=tmp_path / "run", weights="reference.pt", steps=0)
    assert load_without_warning(tmp_path / "run").evaluate() == source_run.evaluate()


def test_crash_after_any_write_leaves_run_that_opens_or_is_refused(dataset, tmp_path, monkeypatch):
    path = tmp_path / "run"
    snapshots = []
    replace_file = Path.replace

    def replace_and_copy_directory(source, target):
        result = replace_file(source, target)
        if target.parent == path and target.suffix in (".json", ".safetensors"):
            snapshots.append(shutil.copytree(path, tmp_path / f"snapshot-{len(snapshots)}"))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy_directory)
        oneshot.train(dataset, out=path, **SETTINGS | {"steps": 1})
        expected = oneshot.train(dataset, out=path, resume=True, steps=2, labels={"e0": "Origin"}).evaluate()

    outcomes = []
    for snapshot in snapshots:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            try:
                oneshot.load(snapshot)
                outcome = "unfinished" if caught_warnings else "finished"
            except OneshotError as error:
                outcome = "refused" if "no trained weights" in str(error) else str(error)
        if outcome not in outcomes[-1:]:
            outcomes.append(outcome)
    assert outcomes == ["refused", "unfinished", "finished", "unfinished", "finished"]
    assert oneshot.train(dataset, out=snapshots[-2], resume=True).evaluate() == expected


def test_load_accepts_weights_that_are_replaced_while_they_are_opened(finished_run, run_path, monkeypatch):
    map_file = torch.UntypedStorage.from_file

    def save_and_map_file(*arguments, **keywords):
        """Runs after safetensors has read the header, when it opens the path again for the tensors."""
        monkeypatch.setattr(torch.UntypedStorage, "from_file", map_file)
        RunDirectory(run_path).save_best_weights(finished_run.model, step=3)
        return map_file(*arguments, **keywords)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", save_and_map_file)
    assert RunDirectory(run_path).load_best_weights().step == 3


def test_restart_deletes_version_1_artifacts_and_keeps_renamed_ones(finished_run, tmp_path):
    ignore_weights = shutil.ignore_patterns("best.*", "last.*")
    path = shutil.copytree(FIXTURES / "gnn_embeddings_pretraining", tmp_path / "run", ignore=ignore_weights)
    backup_path = shutil.copy(finished_run.path / "embeddings.safetensors", path / "backup.safetensors")
    oneshot.train(FIXTURES / "data", out=path, resume=True, **SETTINGS)
    load_without_warning(path)
    assert backup_path.is_file()
