import errno
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pytest

import oneshot
from oneshot import OneshotError
from oneshot.engine.output_directory import check_same_task, open_output_directory
from tests.support.graphs import generate_random_triples, write_dataset, write_small_wikikg2

PAPER_SETTINGS = {"model": "paper", "readout": "linear", "steps": 1, "layers": 2, "width": 32}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_dataset(tmp_path / "data", train=generate_random_triples(0, 20, 2, 150))
    monkeypatch.chdir(tmp_path)


def omit_model(settings):
    return {name: value for name, value in settings.items() if name != "model"}


def test_concurrent_jobs_get_different_default_directories():
    num_jobs = 8
    barrier = Barrier(num_jobs, timeout=60)

    def choose_directory(_):
        barrier.wait()
        with open_output_directory(None, "graph", [], resume=False) as path:
            barrier.wait()
            return path

    with ThreadPoolExecutor(num_jobs) as pool:
        assert len(set(pool.map(choose_directory, range(num_jobs)))) == num_jobs
    assert not list(Path("runs").iterdir())


def test_file_system_without_locks_gives_error_that_names_directory(monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks available")))
    with pytest.raises(OneshotError, match=r"run cannot be locked: No locks available.*--out"):
        oneshot.train("data", out="run", steps=0)


def test_resume_without_model_finds_run_and_accepts_its_settings():
    path = oneshot.train("data", **PAPER_SETTINGS).path
    assert (
        oneshot.train("data", out=path, resume=True, **omit_model(PAPER_SETTINGS)).settings.model == "paper"
    )
    assert oneshot.train("data", resume=True).path == path
    default_path = oneshot.train("data", steps=0).path
    assert oneshot.train("data", resume=True).path == default_path
    assert oneshot.train("data", resume=True, readout="linear").path == path
    with pytest.raises(OneshotError, match="readout is an option of --model paper"):
        oneshot.train("data", out=default_path, resume=True, readout="linear")


def test_search_resumes_without_model_and_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("settings.yaml").write_text("dropout: 0.125")
    arguments = {"minutes": 1e-6, "out": "~/search", "config": "~/settings.yaml"}
    assert oneshot.tune("~/data", **arguments, **PAPER_SETTINGS).config == tmp_path / "search/config.yaml"
    tuning = oneshot.tune("~/data", resume=True, **arguments, **omit_model(PAPER_SETTINGS))
    assert tuning.trials == 1
    assert "dropout: 0.125" in tuning.config.read_text()


def test_resumed_search_keeps_edited_config_and_copied_trial():
    arguments = {"minutes": 1e-6, "out": "search", "resume": True, **PAPER_SETTINGS}
    config_path = oneshot.tune("data", **arguments).config
    tuned_config = config_path.read_text()
    config_path.write_text("layers: 7")
    copied_path = shutil.copytree("search/trial-0", Path("search/trial-0-copy"))
    with pytest.warns(oneshot.OneshotWarning, match=r"config\.backup-1\.yaml"):
        oneshot.tune("data", **arguments)
    oneshot.tune("data", **arguments)
    assert config_path.read_text() == tuned_config
    assert [path.read_text() for path in Path("search").glob("*backup*")] == ["layers: 7"]
    assert copied_path.is_dir()


def test_submit_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_small_wikikg2(tmp_path)
    submission = oneshot.submit("~/ogbl_wikikg2", seeds=[], out="~/submission", steps=1)
    assert submission.path == tmp_path / "submission"
    assert (submission.path / "task.json").is_file()


def test_check_same_task_names_saved_and_requested_values():
    check_same_task("The search", {"layers": 2}, {"layers": 2, "beam": 32})
    with pytest.raises(OneshotError, match=r"The search was created with layers=2 \(requested 3\)"):
        check_same_task("The search", {"layers": 3}, {"layers": 2})
