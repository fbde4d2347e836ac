import hashlib
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

from oneshot.data import DatasetStatus, known_name, list_datasets, load_dataset
from oneshot.data.datasets import catalog, download
from oneshot.data.datasets.published import PublishedDatasetSpec, load_published_specs
from oneshot.data.datasets.spec import DatasetSpec
from oneshot.errors import OneshotError, OneshotWarning

NUM_TRIPLES = {"train": 50, "valid": 6, "test": 4}


@pytest.fixture
def served_directory(server_url, write_split_files, monkeypatch):
    """Serves a directory on loopback as the only published dataset, Toy-1."""
    directory = write_split_files("server")
    train = (directory / "train.txt").rename(directory / "train_raw.txt").read_bytes()
    files = {"train_raw.txt": "blob:" + hashlib.sha1(b"blob %d\0" % len(train) + train).hexdigest()}
    files |= {
        name: hashlib.sha256((directory / name).read_bytes()).hexdigest()
        for name in ("valid.txt", "test.txt")
    }
    spec = PublishedDatasetSpec("Toy-1", server_url, files, NUM_TRIPLES, "train_raw.txt")
    monkeypatch.setattr(catalog, "load_published_specs", lambda: (spec,))
    return directory


def test_published_specs_are_pinned_and_have_unique_names():
    assert len(load_published_specs()) == 37
    for spec in load_published_specs():
        assert known_name(spec.name.lower().replace("-", "")) == spec.name
        assert re.match("https://.*/[0-9a-f]{40}/", spec.url)
        assert {spec.train, "valid.txt", "test.txt"} <= spec.files.keys()
        assert spec.num_triples.keys() == NUM_TRIPLES.keys()
        assert all(re.fullmatch("[0-9a-f]{64}|blob:[0-9a-f]{40}", digest) for digest in spec.files.values())


@pytest.mark.parametrize("source", ["./WN18RR", "WN18RR.tsv", "UMLS", None])
def test_known_name_returns_none_for_other_sources(source):
    assert known_name(source) is None


def test_local_directory_shadows_registered_name(write_file, write_split_files):
    write_file("demo/settings.yaml", "")
    assert known_name("demo") == "demo"
    write_split_files("demo")
    graph = load_dataset("demo")
    assert (known_name("demo"), graph.num_entities) == (None, 12)
    assert "not the named dataset demo" in graph.notes[0]


def test_load_dataset_searches_data_directory(served_directory, write_split_files, tmp_path, monkeypatch):
    registered_directory = write_split_files("data/toy_1")
    other_directory = write_split_files("data/My-Graph")
    write_split_files("flag/MYGRAPH")
    monkeypatch.setenv("ONESHOT_DATA", str(tmp_path / "data"))
    assert [load_dataset(name).name for name in ("toy1", "mygraph")] == ["Toy-1", "My-Graph"]
    assert load_dataset("mygraph", data_dir=tmp_path / "flag").name == "MYGRAPH"
    on_disk = [status for status in list_datasets() if status.path]
    assert on_disk == [
        DatasetStatus("Toy-1", registered_directory, True),
        DatasetStatus("My-Graph", other_directory, False),
    ]


def test_load_dataset_rejects_incomplete_published_dataset(write_file, rows, tmp_path):
    write_file("data/WN18RR/train.txt", rows)
    with pytest.raises(OneshotError, match="no test or valid file"):
        load_dataset("WN18RR", data_dir=tmp_path / "data")


@pytest.mark.parametrize("num_train_triples", [20, 52])
def test_published_counts_are_checked_for_files_placed_by_hand(
    served_directory, write_split_files, write_file, rows, get_named_triples, num_train_triples
):
    directory = write_split_files("data/Toy-1")
    write_file("data/Toy-1/train.txt", rows[:num_train_triples])
    message = rf"{num_train_triples} train triples instead of 50\. .* train_raw\.txt"
    with pytest.raises(OneshotError, match=message):
        load_dataset("Toy-1", data_dir="data")
    with pytest.warns(OneshotWarning, match=message):
        assert len(load_dataset(directory).train) == num_train_triples

    write_file("data/Toy-1/train_raw.txt", rows[:50])
    assert get_named_triples(load_dataset("Toy-1", data_dir="data"), "train") == rows[:50]
    (directory / "train.txt").unlink()
    assert list_datasets("data")[1].path.resolve() == directory


def test_published_train_count_includes_facts(served_directory, write_split_files, write_file, rows):
    write_split_files("data/Toy-1")
    write_file("data/Toy-1/facts.txt", rows[:30])
    write_file("data/Toy-1/train.txt", rows[30:50])
    assert len(load_dataset("Toy-1", data_dir="data").train) == 50


@pytest.mark.filterwarnings("error::oneshot.errors.OneshotWarning")
def test_name_with_suffix_is_not_checked(write_split_files):
    write_split_files("data/WN18RR-partial")
    assert len(load_dataset("WN18RR-partial", data_dir="data").train) == 50


def test_load_dataset_downloads_once(served_directory, rows, get_named_triples):
    calls = []
    for _ in range(2):
        assert get_named_triples(load_dataset("toy1", progress=lambda *call: calls.append(call))) == rows
    size = (served_directory / "train_raw.txt").stat().st_size
    assert (len(calls), calls[-1]) == (3, ("train.txt", size, size))


@pytest.mark.parametrize("file", ["train_raw.txt", "test.txt"])
@pytest.mark.parametrize("message", ["expected hash", "HTTP 404"])
def test_failed_download_leaves_no_dataset(
    served_directory, tmp_path, rows, get_named_triples, file, message
):
    valid_content = (served_directory / file).read_bytes()
    (served_directory / file).unlink()
    if message == "expected hash":
        (served_directory / file).write_bytes(valid_content[:-9])
    with pytest.raises(OneshotError, match=message):
        load_dataset("Toy-1")
    assert not any(status.path for status in list_datasets())
    assert not list(tmp_path.rglob("*.download"))
    (served_directory / file).write_bytes(valid_content)
    assert get_named_triples(load_dataset("Toy-1")) == rows


def test_download_does_not_overwrite_different_file(served_directory, write_file):
    existing_file = write_file("cache/datasets/Toy-1/valid.txt", "user content")
    with pytest.raises(OneshotError, match="not the published file"):
        load_dataset("Toy-1")
    assert existing_file.read_text() == "user content"


def test_second_job_waits_for_download(served_directory, rows, get_named_triples):
    downloaded_files = []
    is_downloading = threading.Event()
    may_continue = threading.Event()

    def pause_download(file_name, *sizes):
        downloaded_files.append(file_name)
        is_downloading.set()
        assert may_continue.wait(10)

    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(load_dataset, "Toy-1", progress=pause_download) for _ in range(2)]
        assert is_downloading.wait(10)
        wait(jobs, timeout=0.1)  # Without the lock, the second job would start its own download now.
        may_continue.set()
        assert [get_named_triples(job.result()) for job in jobs] == [rows, rows]
    assert downloaded_files == ["valid.txt", "test.txt", "train.txt"]


def test_download_uses_cache_if_data_directory_is_read_only(served_directory, tmp_path, monkeypatch):
    data_dir = tmp_path / "data"
    data_dir.mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: path != data_dir)  # Root ignores permission bits.
    load_dataset("Toy-1", data_dir=data_dir)
    assert list_datasets(data_dir)[1].path == tmp_path / "cache" / "datasets" / "Toy-1"


def test_download_times_out_on_unresponsive_server(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.02)
    monkeypatch.setattr(download, "_BACKOFF_FACTOR", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        spec = PublishedDatasetSpec("toy", f"http://127.0.0.1:{listener.getsockname()[1]}", {"a": ""}, {})
        with pytest.raises(OneshotError, match="timed out"):
            spec.download_files(tmp_path / "toy")


def test_new_dataset_family_needs_only_registry_entry(rows, monkeypatch):
    class ToyDatasetSpec(DatasetSpec):
        downloadable = False

        def load_graph(self, options, directory=None):
            return replace(load_dataset(rows), name=self.name)

    specs = [*catalog.get_dataset_specs(), ToyDatasetSpec("Toy-2")]
    monkeypatch.setattr(catalog, "get_dataset_specs", lambda: specs)
    assert known_name("toy2") == load_dataset("toy_2").name == "Toy-2"
    assert list_datasets()[-1] == DatasetStatus("Toy-2", None, False)
