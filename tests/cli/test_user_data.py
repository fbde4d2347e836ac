"""End-to-end tests of the commands, from a user's files to named answers."""

import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import oneshot
from oneshot.cli import main
from tests.support.graphs import generate_random_triples

# Names that a parser, a spreadsheet, a browser or a terminal might interpret.
ENTITIES = ["NA", "null", "nan", "None", "007", "7", "7.0", "1e3", "New York", "Paris, Texas", "北京"]
ENTITIES += ['"Heroes"', "Heroes", '"Weird Al', '12"', "<script>", "[red]", "=1+1", ":smile:", "\x1b[2J"]
RELATIONS = ["r", "r_inverse", "located in"]
TRIPLES = list(
    dict.fromkeys(
        (ENTITIES[head], RELATIONS[relation], ENTITIES[tail])
        for head, relation, tail in generate_random_triples(0, len(ENTITIES), len(RELATIONS), 220)
    )
)
SHORT_TRAINING_FLAGS = ["--steps", "2", "--set", "layers=2"]
ALL_ANSWERS_FLAGS = ["-k", 99, "--include-known"]

# Runs the CLI, and kills it after it has written only the start of the third checkpoint.
KILL_DURING_SAVE_SCRIPT = """
import os, signal, safetensors.torch, oneshot.cli

save_file = safetensors.torch.save_file
checkpoint_count = 0

def save_file_or_kill(tensors, path, metadata):
    global checkpoint_count
    save_file(tensors, path, metadata)
    if "last.safetensors" in path.name:
        checkpoint_count += 1
    if checkpoint_count == 3:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

safetensors.torch.save_file = save_file_or_kill
oneshot.cli.main()
"""


def write_rows(path, rows, delimiter="\t"):
    """Writes a delimited file without quoting, and returns `path`."""
    Path(path).write_text("".join(delimiter.join(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def trained_run_path(tmp_path_factory):
    """A run that `oneshot train` created from `TRIPLES`. Its input file has been deleted."""
    directory = tmp_path_factory.mktemp("user_data")
    dataset_path = write_rows(directory / "triples.tsv", TRIPLES)
    arguments = ["train", "--dataset", str(dataset_path), "--out", str(directory / "original")]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "argv", ["oneshot", *arguments, *SHORT_TRAINING_FLAGS])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert exit_info.value.code == 0
    dataset_path.unlink()
    return shutil.move(directory / "original", directory / "moved")


@pytest.fixture
def run_path(trained_run_path, tmp_path):
    """A copy of the trained run, in `run` under the test's working directory."""
    return shutil.copytree(trained_run_path, tmp_path / "run")


def test_predict_preserves_special_names(run_cli, run_path):
    queries = pd.DataFrame([(entity, relation) for entity in ENTITIES for relation in RELATIONS])
    queries.to_csv("queries.csv", sep=";", index=False, header=False)
    result = run_cli("predict", run_path, "--queries", "queries.csv", *ALL_ANSWERS_FLAGS, "--json")
    assert result.exit_status == 0
    rows = json.loads(result.stdout)
    assert len(rows) == len(RELATIONS) * len(ENTITIES) ** 2
    assert {(row["head"], row["relation"], row["tail"]) for row in rows if row["known"]} == set(TRIPLES)
    for name in ("007", "7", "NA", '"Heroes"'):
        result = run_cli("predict", run_path, "--head", name, "--relation", "r", "--json")
        assert json.loads(result.stdout)[0]["head"] == name


def test_output_formats_escape_special_names(run_cli, run_path):
    predict_arguments = ["predict", run_path, "--head", "=1+1", "--relation", "r", *ALL_ANSWERS_FLAGS]
    table = run_cli(*predict_arguments).stdout
    assert all(name.replace("\x1b", r"\x1b") in table for name in ENTITIES)

    queries_path = write_rows("queries.tsv", [["=1+1", "r"]])
    tsv_text = run_cli("predict", run_path, "--queries", queries_path, *ALL_ANSWERS_FLAGS).stdout
    assert "\x1b" not in tsv_text
    assert {row["head"] for row in csv.DictReader(io.StringIO(tsv_text), delimiter="\t")} == {"'=1+1"}

    assert run_cli(*predict_arguments, "--explain", "--out", "answers.xlsx") == (
        0,
        "",
        "Wrote answers.xlsx.\n",
    )
    _, *rows = openpyxl.load_workbook("answers.xlsx").active
    assert {row[2].value for row in rows} >= set(ENTITIES[:-1])
    assert "f" not in {cell.data_type for row in rows for cell in row}  # No cell is a formula.

    run_cli("explain", run_path, "--head", "<script>", "--relation", "r", "--html", "report.html")
    html = Path("report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in html
    assert "<script" not in html


@pytest.mark.parametrize("answers_path", ["answers.csv", "answers.tsv"])
def test_predict_accepts_saved_answers_as_queries(run_cli, run_path, answers_path):
    predict_arguments = ["predict", run_path, "--head", "=1+1", "--relation", "r", *ALL_ANSWERS_FLAGS]
    run_cli(*predict_arguments, "--out", answers_path)
    original_rows = json.loads(run_cli(*predict_arguments, "--json").stdout)
    result = run_cli("predict", run_path, "--queries", answers_path, "--include-known", "--json")
    assert json.loads(result.stdout) == [row | {"query": row["rank"]} for row in original_rows]


def test_predict_and_explain_combine_labels_facts_and_candidates(run_cli, run_path):
    labels_path = write_rows("labels.csv", [["id", "name"], ["007", "Bond"], ["new", "Novice"]], ",")
    facts_path = write_rows("facts.txt", [["new", "r", "Bond"]], " | ")
    candidates_path = write_rows("candidates.txt", [["Novice"]])
    arguments = [run_path, "--tail", "Bond", "--relation", "r_inverse"]
    arguments += ["--labels", labels_path, "--facts", facts_path, "--candidates", candidates_path]
    predict_result = run_cli("predict", *arguments, "--explain")
    assert predict_result.exit_status == 0
    assert len(predict_result.stdout.splitlines()) == 2
    assert "1 new entity: 'new'" in predict_result.stderr
    for result in (predict_result, run_cli("explain", *arguments)):
        assert "new (Novice)" in result.stdout
        assert "007 (Bond)" in result.stdout


def test_redirected_stdout_has_same_content_as_output_file(run_cli, run_path):
    arguments = ["predict", run_path, "--queries", write_rows("q.tsv", [["NA", "r"]]), *ALL_ANSWERS_FLAGS]
    with Path("redirected.tsv").open("w", encoding="utf-8") as file, redirect_stdout(file):
        run_cli(*arguments)
    run_cli(*arguments, "--out", "saved.tsv")
    assert b"\x1b[2J" in Path("saved.tsv").read_bytes()
    assert Path("redirected.tsv").read_bytes() == Path("saved.tsv").read_bytes()


def test_relation_labels_appear_in_tables_paths_and_report(run_cli):
    dataset_path = write_rows("triples.tsv", TRIPLES)
    labels = {"r": "knows", "r_inverse": "is known by", "located in": "lies in"}
    labels_path = write_rows("labels.tsv", labels.items())
    run_cli(
        "train", "--dataset", dataset_path, "--labels", labels_path, "--out", "run", *SHORT_TRAINING_FLAGS
    )
    assert "r (knows)" in run_cli("evaluate", "run", "--split", "valid", "--by-relation").stdout

    head, relation, tail = TRIPLES[0]
    label = labels[relation]
    query = ["run", "--head", head, "--relation", label, "--tail", tail]
    assert f"{relation} ({label})" in run_cli("predict", *query).stdout
    (row,) = json.loads(run_cli("predict", *query, "--explain", "--json").stdout)
    assert list(row.items())[:4] == [
        ("head", head),
        ("relation", relation),
        ("relation_label", label),
        ("tail", tail),
    ]
    assert row["path"] == f"{head} --{label}--> {tail}"

    assert f"--{relation} ({label})-->" in run_cli("explain", *query, "--html", "report.html").stdout
    assert f"<bdi>{relation} ({label})</bdi>" in Path("report.html").read_text(encoding="utf-8")
    (explanation,) = json.loads(run_cli("explain", *query, "--json").stdout)
    assert explanation["relation_label"] == label


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", *SHORT_TRAINING_FLAGS, "--dataset"],
        ["tune", "--minutes", 1e-4, "--set", "steps=1", "--set", "layers=2", "--dataset"],
        ["coverage", "--limit", 2, "--dataset"],
        ["evaluate", "run", "--dataset"],
        ["predict", "run", "--queries"],
        ["explain", "run", "--head", "NA", "--relation", "r", "-k", 1, "--facts"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_applies_reader_flags_and_reports_file_once(run_cli, run_path, arguments):
    triples = [triple for triple in TRIPLES if "北京" not in triple]
    table = pd.DataFrame(triples, columns=["départ", "lien", "arrivée"]).assign(état="sûr")
    table.loc[len(table)] = ["NA", "", "", "faux"]  # Invalid in every command, unless it is filtered out.
    table.iloc[:, ::-1].to_csv("export.csv", index=False, encoding="cp1252")
    reader_flags = ["--encoding", "cp1252", "--where", "état=sûr"]
    reader_flags += ["--columns", "head=départ,relation=lien,tail=arrivée"]
    result = run_cli(*arguments, "export.csv", *reader_flags)
    assert result.exit_status == 0, result.stderr
    (report,) = [line for line in result.stderr.splitlines() if "from export.csv" in line]
    assert all(title in report for title in ("départ", "lien", "arrivée"))


def test_predict_writes_nothing_if_any_query_is_invalid(run_cli, run_path):
    queries_path = write_rows("q.tsv", [["NA", "r"], ["New Yrok", "r"]])
    result = run_cli("predict", run_path, "--queries", queries_path, "--out", "answers.csv")
    assert result.exit_status == 1
    assert result.stdout == ""
    assert not Path("answers.csv").exists()
    assert result.stderr.startswith(
        "Error: q.tsv, line 2: The graph has no entity 'New Yrok'. Did you mean 'New York'"
    )


def test_predict_does_not_overwrite_input_files(run_cli, run_path):
    queries_path = write_rows("queries.tsv", [["NA", "r"]])
    for output_path in (queries_path, "run/history.csv", "run/run.json", "run/metrics.csv"):
        original_content = Path(output_path).read_bytes()
        assert run_cli("predict", run_path, "--queries", queries_path, "--out", output_path).exit_status == 1
        assert Path(output_path).read_bytes() == original_content


def test_train_reports_split_files_and_drops_their_overlap(run_cli):
    unseen_triples = [("nobody", "r", "NA"), ("NA", "unheard of", "7")]
    train_path = write_rows("a.tsv", TRIPLES[:160] * 2)
    valid_path = write_rows("b.tsv", TRIPLES[160:180])
    test_path = write_rows("c.tsv", TRIPLES[150:] + unseen_triples)
    split_flags = ["--dataset", train_path, "--valid", valid_path, "--test", test_path]
    result = run_cli("train", *split_flags, "--out", "run", *SHORT_TRAINING_FLAGS)
    num_test_triples = len(TRIPLES[180:]) + len(unseen_triples)
    for expected_note in (
        f"a: 21 entities, 4 relations; 160 train, 20 valid, {num_test_triples} test triples.",
        "Dropped 160 duplicate triples from train.",
        "Dropped 30 test triples also found in train or valid.",
        "Kept 1 test triple with an entity unseen in train.",
        "Kept 1 test triple with a relation unseen in train.",
    ):
        assert expected_note in result.stderr

    evaluate_arguments = ["evaluate", "run", "--by-relation", "--by-side"]
    metrics = json.loads(run_cli(*evaluate_arguments, "--json").stdout)
    assert metrics["queries"] == 2 * num_test_triples
    assert metrics["by_relation"]["unheard of"]["by_side"]["head"]["queries"] == 1
    assert "\n  head " in run_cli(*evaluate_arguments).stdout


def test_train_rereads_file_edited_with_same_size_and_mtime(run_cli):
    dataset_path = write_rows(Path("triples.tsv"), TRIPLES)
    original_run = oneshot.train(dataset_path, steps=0)
    original_stat = dataset_path.stat()
    dataset_path.write_bytes(dataset_path.read_bytes().replace(b"007", b"008"))
    os.utime(dataset_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    new_run = oneshot.train(dataset_path, steps=0)
    assert set(new_run.graph.vocabulary.entities) ^ set(ENTITIES) == {"007", "008"}
    result = run_cli("train", "--dataset", dataset_path, "--out", original_run.path, "--resume")
    assert "other triples" in result.stderr


@pytest.mark.parametrize(("node_ratio", "expected_status"), [(0, 1), (1e-9, 0), (1, 0), (1.5, 1)])
def test_isolated_entity_has_finite_scores_at_any_valid_ratio(run_cli, node_ratio, expected_status):
    train_path = write_rows("train.tsv", [*TRIPLES[1:], ("x", "r", "y")])
    test_path = write_rows("test.tsv", [("isolated", "r", "x")])
    split_flags = ["--dataset", train_path, "--test", test_path]
    result = run_cli("train", *split_flags, "--rv", node_ratio, "--out", "run", *SHORT_TRAINING_FLAGS)
    assert result.exit_status == expected_status
    if expected_status == 0:
        table = oneshot.load("run").predict(
            queries=[("isolated", "r"), ("x", "r")], graph="train", explain=True
        )
        assert np.isfinite(table[["score", "probability"]]).to_numpy().all()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_train_resumes_after_kill_during_save_with_stdin_closed(run_cli):
    dataset_path = write_rows("triples.tsv", TRIPLES)
    train_arguments = ["train", "--dataset", dataset_path, "--steps", "4", "--set", "layers=2"]
    close_stdin = ["sh", "-c", 'exec "$@" <&-', "sh"]
    python_command = [sys.executable, "-c", KILL_DURING_SAVE_SCRIPT]
    command = [*close_stdin, *python_command, *train_arguments, "--out", "killed"]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -signal.SIGKILL
    assert run_cli("predict", "killed", "--head", "NA", "--relation", "r").exit_status == 0
    assert "from step 1." in run_cli(*train_arguments, "--out", "killed", "--resume").stderr

    run_cli(*train_arguments, "--out", "uninterrupted")
    resumed_weights = load_file("killed/best.safetensors")
    expected_weights = load_file("uninterrupted/best.safetensors")
    assert all(torch.equal(resumed_weights[name], expected_weights[name]) for name in resumed_weights)


def test_moved_run_gives_same_predictions(tmp_path):
    dataset_path = write_rows(tmp_path / "triples.tsv", TRIPLES)
    trained_run = oneshot.train(dataset_path, out=tmp_path / "original", steps=2)
    dataset_path.unlink()
    moved_run = oneshot.load(shutil.move(trained_run.path, tmp_path / "moved"))
    expected = trained_run.predict(queries=TRIPLES)
    pd.testing.assert_frame_equal(moved_run.predict(queries=TRIPLES), expected, atol=1e-4)
    assert "cpu" not in (moved_run.path / "run.json").read_text()
