"""How format version 1 is converted. test_format_v1.py checks the scores of the converted runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import oneshot
from oneshot.engine.families import build_model
from oneshot.engine.manifest import FORMAT_VERSION
from oneshot.engine.migrations import migrate_graph_metadata
from oneshot.engine.run_directory import RunDirectory
from tests.fixtures.format_v1 import outputs

pytestmark = pytest.mark.default_sample_sizes

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
INTERRUPTED_RUNS = [
    "gnn_interrupted",
    "gnn_embeddings_interrupted",
    "paper_interrupted",
    "selfhier_interrupted",
]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_load_does_not_write_to_version_1_run(name, tmp_path):
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    run = oneshot.load(path, device="cpu")
    vocabulary = run.graph.vocabulary
    run.predict(head=vocabulary.entities[0], relation=vocabulary.relations[0])
    assert read_files(path) == read_files(FIXTURES / name)


@pytest.mark.parametrize("name", INTERRUPTED_RUNS)
def test_migrated_optimizer_state_matches_parameter_names_and_shapes(name):
    run_directory = RunDirectory(FIXTURES / name)
    model = build_model(run_directory.load_settings(), run_directory.load_graph())
    checkpoint = run_directory.load_checkpoint()
    expected_shapes = {}
    for parameter_name, parameter in model.named_parameters():
        expected_shapes[f"{parameter_name}/exp_avg"] = parameter.shape
        expected_shapes[f"{parameter_name}/exp_avg_sq"] = parameter.shape
        expected_shapes[f"{parameter_name}/step"] = torch.Size()
    assert {key: tensor.shape for key, tensor in checkpoint.optimizer_state.items()} == expected_shapes


@pytest.mark.parametrize("name", ["gnn_embeddings_pretraining", "selfhier_interrupted"])
def test_resume_leaves_valid_run_after_every_write(name, tmp_path, monkeypatch):
    """A crash leaves the directory as it was after some atomic replacement, so each of those is checked."""
    path = shutil.copytree(FIXTURES / name, tmp_path / name)
    provided_splits = json.loads((FIXTURES / f"{name}.json").read_bytes())["provided_splits"]
    dataset = outputs.get_dataset_arguments(FIXTURES, provided_splits)
    snapshots = {}
    replace_file = Path.replace

    def replace_and_copy_directory(source, target):
        result = replace_file(source, target)
        if target.parent == path and target.name not in snapshots:  # Only the first write changes the format.
            snapshots[target.name] = shutil.copytree(path, tmp_path / f"after-{target.name}")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_and_copy_directory)
        expected = oneshot.train(**dataset, out=path, resume=True, device="cpu").model.state_dict()
    # The manifest comes first, so that an older release refuses the directory instead of misreading it.
    assert next(iter(snapshots)) == "run.json"
    assert json.loads((path / "run.json").read_bytes())["format_version"] == FORMAT_VERSION
    assert {"last.safetensors", "best.safetensors"} <= snapshots.keys()

    for snapshot in snapshots.values():
        run_directory = RunDirectory(snapshot)
        model = build_model(run_directory.load_settings(), run_directory.load_graph())
        run_directory.load_best_weights().load_into(model)
        model.load_state_dict(run_directory.load_checkpoint().model_weights)

    # This snapshot has a version 2 checkpoint, and best weights in version 1.
    mixed_path = snapshots["last.safetensors"]
    assert read_files(mixed_path)["best.safetensors"] == read_files(FIXTURES / name)["best.safetensors"]
    actual = oneshot.train(**dataset, out=mixed_path, resume=True, device="cpu").model.state_dict()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("own_split", "notes", "expected"),
    [
        (
            True,
            ["Held out 5,000 valid triples and 5,000 test triples, with a fixed seed."],
            ["valid", "test"],
        ),
        (True, ["Found no duplicates.", "Held out 1 valid triple, with a fixed seed."], ["valid"]),
        (True, ["Held out 7 test triples, with a fixed seed."], ["test"]),
        (True, ["Found no duplicates."], []),
        (True, ["Held out 7 test triples, with a fixed seed."] * 2, []),
        (False, ["Held out 7 test triples, with a fixed seed."], []),
    ],
)
def test_migrate_graph_metadata_infers_generated_splits_from_notes(own_split, notes, expected):
    assert migrate_graph_metadata({"own_split": own_split, "notes": notes})["generated_splits"] == expected
