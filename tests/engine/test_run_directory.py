import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import oneshot
from oneshot import OneshotError, Settings
from oneshot.data import DEMO_QUERY
from oneshot.engine.manifest import FORMAT_VERSION
from oneshot.engine.run_directory import RunDirectory

QUERY = dict(zip(("head", "relation"), DEMO_QUERY, strict=True))


@pytest.fixture
def copied_path(demo_run, tmp_path):
    return shutil.copytree(demo_run.path, tmp_path / "moved")


def test_load_of_moved_run_gives_same_predictions(demo_run, copied_path):
    assert oneshot.load(copied_path).predict(**QUERY).equals(demo_run.predict(**QUERY))


@pytest.mark.parametrize("name", ["run.json", "graph.json", "triples.safetensors", "best.safetensors"])
def test_load_names_truncated_file(copied_path, name):
    path = copied_path / name
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(OneshotError, match=f"{name} is missing or damaged"):
        oneshot.load(copied_path)


def test_load_rejects_ids_out_of_range(copied_path):
    path = copied_path / "triples.safetensors"
    save_file({split: triples + 10**6 for split, triples in load_file(path).items()}, path)
    with pytest.raises(OneshotError, match=r"triples\.safetensors is missing or damaged: .*ids"):
        oneshot.load(copied_path)


def test_load_rejects_newer_manifest(copied_path):
    (copied_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(OneshotError, match=r"format version 99.*Upgrade"):
        oneshot.load(copied_path)


def test_load_rejects_newer_weights(copied_path):
    path = copied_path / "best.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(weights, path, {"format_version": "99"})
    with pytest.raises(OneshotError, match=r"best\.safetensors has format version 99"):
        oneshot.load(copied_path)


@pytest.mark.parametrize(
    ("model", "expected_names"),
    [("gnn", {"votes"}), ("paper", {"readout"}), ("selfhier", {"votes", "beam"})],
)
def test_manifest_stores_only_settings_of_its_model(demo_run, tmp_path, model, expected_names):
    settings = Settings(model=model).with_overrides({"max_nodes": 9, "steps": 5, "max_hours": 1})
    run_directory = RunDirectory(tmp_path)
    run_directory.create_run(settings, demo_run.graph)
    manifest = json.loads(run_directory.manifest_path.read_bytes())
    assert manifest["format_version"] == FORMAT_VERSION
    assert manifest["settings"].keys() & {"votes", "readout", "beam"} == expected_names
    assert run_directory.load_settings() == settings


def test_artifact_is_saved_opened_and_deleted(tmp_path):
    run_directory = RunDirectory(tmp_path)
    table = torch.arange(6.0).view(2, 3).T  # Not contiguous.
    run_directory.save_artifact("tables", {"table": table})
    assert run_directory.has_artifact("tables")
    with run_directory.open_artifact("tables") as tensors:
        assert tensors["table"].equal(table)
    with (
        pytest.raises(OneshotError, match=r"tables\.safetensors is missing or damaged"),
        run_directory.open_artifact("tables") as tensors,
    ):
        tensors["missing"]
    run_directory.delete_artifact("tables")
    assert not run_directory.has_artifact("tables")
    assert not list(tmp_path.iterdir())


def test_tensor_files_have_same_permissions_as_manifest(demo_run):
    modes = {path.stat().st_mode for path in demo_run.path.glob("*.safetensors")}
    assert modes == {(demo_run.path / "run.json").stat().st_mode}
