import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import oneshot
from oneshot import OneshotError
from oneshot.cli.commands.submit import parse_seeds
from oneshot.data import DEMO_QUERY

HEAD, RELATION = DEMO_QUERY


def test_train_on_demo_prints_explained_answer(run_cli):
    result = run_cli("train", "--dataset", "demo", "--steps", 3, "--set", "layers=2")
    assert result.exit_status == 0
    assert result.stdout.splitlines()[0] == "runs/demo-gnn"
    assert f"1. {HEAD} --" in result.stdout
    assert "2 layers" in result.stderr
    assert "validation MRR" in result.stderr


def test_evaluate_prints_json_or_table(run_cli, demo_run):
    expected = demo_run.evaluate("valid", side="tail", limit=20)
    arguments = ["evaluate", demo_run.path, "--split", "valid", "--side", "tail", "--limit", 20]
    assert json.loads(run_cli(*arguments, "--json").stdout) == expected.to_dict()
    table = run_cli(*arguments, "--by-relation").stdout
    assert all(text in table for text in [f"{expected.mrr:.3f}", *expected.by_relation])


def test_predict_prints_json(run_cli, demo_run):
    result = run_cli("predict", demo_run.path, "--head", HEAD, "--relation", RELATION, "-k", 4, "--json")
    assert json.loads(result.stdout) == demo_run.predict(head=HEAD, relation=RELATION, k=4).to_dict("records")


def test_datasets_lists_registered_names(run_cli, tmp_path):
    result = run_cli("datasets", "--data-dir", tmp_path)
    assert all(text in result.stdout for text in ("demo", "built in", "WN18RR"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["train", "--dataset", "demo", "--rv", 0], "node_ratio (--rv) must be above 0"),
        (["train", "--dataset", "demo", "--set", "width"], "KEY=VALUE"),
        (["train", "--dataset", "demo", "--set", "out=x"], "no setting"),
        (["train", "--dataset", "demo", "--config", "none.yaml"], "none.yaml"),
        (["train", "--dataset", "demo", "--device", "abacus"], "not available"),
        (["tune", "--dataset", "demo", "--set", "minutes=1"], "--trial-minutes"),
        (["evaluate", "nowhere"], "not a run directory"),
        (["evaluate", "RUN", "--side", "left"], "side must"),
        (["predict", "RUN", "--relation", RELATION], "--head or --tail"),
        (["predict", "RUN", "--head", HEAD[:-1], "--relation", RELATION], HEAD),
        (["predict", "RUN", "--head", HEAD, "--json", "--out", "answers.csv"], "must end in .json"),
    ],
)
def test_user_error_prints_one_line(run_cli, demo_run, arguments, expected_message):
    result = run_cli(*(demo_run.path if argument == "RUN" else argument for argument in arguments))
    assert result.exit_status == 1
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 1
    assert expected_message in result.stderr


@pytest.mark.parametrize(("flag", "expected_text"), [("--help", b"evaluate"), ("--version", b"oneshot ")])
def test_help_and_version_do_not_import_torch(flag, expected_text):
    command = [sys.executable, "-X", "importtime", "-m", "oneshot", flag]
    result = subprocess.run(command, capture_output=True, check=True)
    assert expected_text in result.stdout
    assert b"torch" not in result.stderr
    assert b"pandas" not in result.stderr


def test_version_matches_project_metadata(run_cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert oneshot.__version__ == project["version"]
    assert run_cli("--version") == (0, f"oneshot {project['version']}\n", "")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["coverage", "--dataset", "missing.tsv", "--plot"], "photo.png"),
        (["predict", "missing", "--out"], "notes.parquet"),
        (["proposed", "missing", "--out"], "notes.csv"),
        (["explain", "missing", "--relation", "r", "--html"], "index.html"),
    ],
)
def test_output_path_is_checked_before_inputs_are_read(run_cli, monkeypatch, tmp_path, arguments, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / name).write_text("my work")
    result = run_cli(*arguments, f"~/{name}")
    assert result.exit_status == 1
    assert "not an earlier result" in result.stderr
    assert (tmp_path / name).read_text() == "my work"


def test_coverage_prints_json_and_writes_plot(run_cli, tmp_path):
    result = run_cli(
        "coverage", "--dataset", "demo", "--limit", 20, "--ratio", 1, "--plot", "c.png", "--json"
    )
    assert result.exit_status == 0
    assert json.loads(result.stdout)["PPR"] == {"1.0": 1.0}
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_tune_prints_config_path(run_cli):
    result = run_cli(
        "tune", "--dataset", "demo", "--minutes", 1e-4, "--set", "steps=1", "--set", "max_nodes=9"
    )
    assert result.exit_status == 0
    assert result.stdout == "runs/demo-gnn-tune/config.yaml\n"
    assert "Trial 0" in result.stderr


def test_parse_seeds_expands_ranges():
    assert parse_seeds("0-2, 7,8 - 9") == [0, 1, 2, 7, 8, 9]


@pytest.mark.parametrize("text", ["", "10", "4-2", "1-2-3", "1,", "-1", "a"])
def test_parse_seeds_rejects_invalid_value(text):
    with pytest.raises(OneshotError, match="--seeds takes seeds from 0 to 9"):
        parse_seeds(text)
