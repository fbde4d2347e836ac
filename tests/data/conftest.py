import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from oneshot.data.graph import SPLITS


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    """Gives each test its own working directory and cache directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ONESHOT_DATA", raising=False)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture
def server_url(tmp_path):
    """The loopback URL of an HTTP server for the directory `tmp_path / "server"`."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "server")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text, bytes or tab-delimited rows under `tmp_path`, and returns the path."""

    def write_file(name, content):
        if isinstance(content, list):
            content = "".join("\t".join(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def rows():
    """Sixty triples over twelve entities and two relations. None is the reverse of another."""
    return [[f"e{i}", f"r{step % 2}", f"e{(i + step) % 12}"] for i in range(12) for step in range(1, 6)]


@pytest.fixture
def write_split_files(write_file, rows):
    """A function that writes `rows` as a dataset directory with splits of 50, 6 and 4 triples."""

    def write_split_files(directory_name):
        for split, split_rows in (("train", rows[:50]), ("valid", rows[50:56]), ("test", rows[56:])):
            path = write_file(f"{directory_name}/{split}.txt", split_rows)
        return path.parent

    return write_split_files


@pytest.fixture
def get_named_triples():
    """A function that converts the given splits of a graph, or all of them, to rows of names."""

    def get_named_triples(graph, *splits):
        entities = graph.vocabulary.entities
        relations = graph.vocabulary.relations
        triples = [row for split in splits or SPLITS for row in getattr(graph, split)]
        return [[entities[head], relations[relation], entities[tail]] for head, relation, tail in triples]

    return get_named_triples
